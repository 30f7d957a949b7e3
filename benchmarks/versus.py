"""The targets beside vLLM's Hopper kernels, in one run on one GPU.

    python benchmarks/peer/pack.py .cache/peer        # once; needs no GPU
    python benchmarks/versus.py .cache/peer --json results.json

For each target, the two sides run one after the other, since either nearly fills the GPU.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

# Each target has its name in the peer, and the pipeline stages that put it on 16 GPUs.
LAYOUTS = {
    "tp8_moetp8ep1": ("tp8ep1", 2),
    "tp16_moetp4ep4": ("tp4ep4", 1),
    "tp16_moetp16ep1": ("tp16ep1", 1),
}
_DECODE = "1x1,8x1,16x1,32x1,64x1,1x8,4x8,1x1@131072,16x1@65536,4x8@65536"
_PREFILL = "1x512,1x8192,1x2048@65536,1x8192@131072"
# The two TP16 targets differ only in their experts, so the second takes fewer steps.
STEPS = {
    "tp8_moetp8ep1": f"{_DECODE},{_PREFILL}",
    "tp16_moetp4ep4": f"{_DECODE},9x1,128x1,1x128,{_PREFILL}",
    "tp16_moetp16ep1": "1x1,8x1,64x1,1x8,1x8192",
}

Row = dict[str, Any]


def rows_of(*command: object) -> list[Row]:
    with tempfile.TemporaryDirectory() as scratch:
        result = Path(scratch, "rows.json")
        subprocess.run([sys.executable, *map(str, command), "--json", str(result)], check=True)
        return json.loads(result.read_text())


def compare(peer: Path, target: str, steps: str) -> list[Row]:
    layout, stages = LAYOUTS[target]
    theirs = rows_of(peer / "rank_step.py", "--layout", layout, "--steps", steps)
    bench = "-m", "kimi_k3_vl.cli.main", "bench", "step"
    ours = rows_of(*bench, "--target", target, "--pp", stages, "--steps", steps)
    return [
        row | {"label": step, "peer": other}
        for step, row, other in zip(steps.split(","), ours, theirs, strict=True)
    ]


def print_table(rows: list[Row]) -> None:
    print("\n| Target | Step | vLLM's kernels | Ours | Ratio | Floor | Experts a layer |")
    print("|---|---|--:|--:|--:|--:|--:|")
    for row in rows:
        ours, peer = row["ms"], row["peer"]
        print(
            f"| `{row['target']}` | `{row['label']}` | {peer['ms']:.2f} | {ours:.2f} "
            f"| {peer['ms'] / ours:.2f}× | {row['floor_ms']:.1f} "
            f"| {peer['experts_per_layer']} / {row['experts_per_layer']} |"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peer", type=Path, help="the folder that benchmarks/peer/pack.py wrote")
    parser.add_argument("--targets", nargs="+", choices=LAYOUTS, default=list(LAYOUTS))
    parser.add_argument("--steps", help="for every target (default: the published ones)")
    parser.add_argument("--json", type=Path, metavar="FILE", help="what chart.py reads")
    args = parser.parse_args()
    if not (args.peer / "humming.zip").exists():
        parser.error(f"{args.peer} holds no peer: run benchmarks/peer/pack.py {args.peer}")
    if args.json and not args.json.parent.is_dir():
        parser.error(f"--json: there is no folder {args.json.parent}")
    rows = []
    for target in args.targets:
        rows += compare(args.peer, target, args.steps or STEPS[target])
        if args.json:  # now, so that an interrupted run keeps its finished targets
            args.json.write_text(json.dumps(rows, indent=1) + "\n")
    print_table(rows)


if __name__ == "__main__":
    main()
