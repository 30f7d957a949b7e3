"""The targets beside vLLM's Hopper kernels, in one run on one GPU.

    python benchmarks/peer/pack.py .cache/peer        # once; needs no GPU
    python benchmarks/versus.py .cache/peer --json results.json

Each side runs in processes of its own, one after the other, since either nearly fills the GPU.
"""

import argparse
import gc
import importlib
import json
import multiprocessing
import subprocess
import sys
import tempfile
from collections.abc import Iterator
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


def run_peer(peer: Path, plan: dict[str, list[str]], result: Path) -> None:
    """The peer's own `main`, for each layout. It is imported once, as that is slow."""
    sys.path.insert(0, str(peer))
    rank_step, rows = importlib.import_module("rank_step"), {}
    for target, steps in plan.items():
        sys.argv[1:] = ["--layout", LAYOUTS[target][0], "--steps", ",".join(steps)]
        sys.argv += ["--json", str(result)]
        rank_step.main()
        measured = json.loads(result.read_text())
        rows |= {f"{target} {step}": row for step, row in zip(steps, measured, strict=True)}
        gc.collect()
    result.write_text(json.dumps(rows))


def run_ours(target: str, steps: list[str], result: Path) -> list[Row]:
    command = [sys.executable, "-m", "kimi_k3_vl.cli.main", "bench", "step", "--target", target]
    options = ["--pp", str(LAYOUTS[target][1]), "--steps", ",".join(steps), "--json", str(result)]
    subprocess.run(command + options, check=True)
    return json.loads(result.read_text())


def compare(peer: Path, plan: dict[str, list[str]]) -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as scratch:
        result = Path(scratch, "rows.json")
        process = multiprocessing.Process(target=run_peer, args=(peer, plan, result))
        process.start()
        process.join()
        if process.exitcode:
            sys.exit("the peer failed")
        theirs = json.loads(result.read_text())
        for target, steps in plan.items():
            for step, row in zip(steps, run_ours(target, steps, result), strict=True):
                yield row | {"label": step, "peer": theirs[f"{target} {step}"]}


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
    plan = {target: (args.steps or STEPS[target]).split(",") for target in args.targets}
    for row in compare(args.peer.resolve(), plan):
        rows.append(row)
        if args.json:  # now, so that an interrupted run keeps its finished targets
            args.json.write_text(json.dumps(rows, indent=1) + "\n")
    print_table(rows)


if __name__ == "__main__":
    main()
