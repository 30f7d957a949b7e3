"""`kimi-k3 new-target`: a target for another parallel layout, copied from one that exists."""

import argparse
from pathlib import Path

from kimi_k3_vl.routing import TARGETS
from kimi_k3_vl.tooling import new_target, sync
from kimi_k3_vl.tooling.checkout import Checkout

# These sizes are the released model's. A layout that does not divide them can still serve other
# checkpoints.
_HEADS, _EXPERTS, _EXPERT_SLICES = 96, 896, 3072 // 32


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", type=_name, help="the layout, as in tp8_moetp2ep4")
    parser.add_argument(
        "--from",
        dest="source",
        type=_name,
        default=TARGETS[0],
        metavar="TARGET",
        help="the target to copy (default: %(default)s)",
    )


def run(args: argparse.Namespace) -> int:
    checkout = Checkout.find()
    edits = new_target.plan(checkout, args.name, args.source)
    sync.apply(edits)
    for path in edits:
        print("wrote", path.relative_to(checkout.root))
    mapping = new_target.parse_layout(args.name)
    moe_tp, moe_ep = mapping.expert_split
    for count, what, ways in (
        (_HEADS, "heads", mapping.tp_size),
        (_EXPERTS, "experts", moe_ep),
        (_EXPERT_SLICES, "32-wide slices of an expert", moe_tp),
    ):
        if count % ways:
            print(f"note: the released model's {count} {what} do not split {ways} ways, so")
            print("      routing will choose this target only for other checkpoints")
    print(f"now run its gate: pytest {checkout.gate(args.name).relative_to(checkout.root)}")
    return 0


def _name(text: str) -> str:
    """Also takes a target's path, which is what a shell's completion gives."""
    return Path(text.strip()).name.lower()
