"""`kimi-k3 sync-targets`: carry each original's edits into its copies, then check for drift."""

import argparse
import sys

from kimi_k3_vl.tooling import drift, sync
from kimi_k3_vl.tooling.checkout import Checkout


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--check", action="store_true", help="report drift and change nothing")


def run(args: argparse.Namespace) -> int:
    checkout = Checkout.find()
    if not args.check:
        edits = sync.plan(checkout.targets)
        sync.apply(edits)
        for path, lines in edits.items():
            print("removed" if lines is None else "wrote", path.relative_to(checkout.root))
    if problems := drift.check(checkout.targets):
        print("\n".join(problems).replace(f"{checkout.root}/", ""), file=sys.stderr)
        return 1
    print("every copy matches its original")
    return 0
