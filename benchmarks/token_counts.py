"""The decode step at every count from 1 to 64 tokens. Fails if a count is over 5% slower than a
larger one.

    python benchmarks/token_counts.py [--target NAME]
"""

import argparse
import sys

import torch

from kimi_k3_vl import routing
from kimi_k3_vl.bench import REAL_SIZE
from kimi_k3_vl.bench.pipeline import deployment_for
from kimi_k3_vl.bench.step import RankBench, Shape


def measure(bench: RankBench) -> float:
    """The most by which a count is slower than a larger one, as a ratio."""
    times = [bench.time(Shape(count), repeats=3) for count in range(1, 65)]
    print(*(f"{count}: {ms:.2f}" for count, ms in enumerate(times, 1)), sep=", ")
    ratio, count = max((ms / min(times[n:]), n) for n, ms in enumerate(times[:-1], 1))
    print(f"at worst, {count} tokens take {ratio:.3f} times as long as a larger count")
    return ratio


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--target", choices=routing.TARGETS, default="tp16_moetp4ep4")
    parser.add_argument("--pp", type=int, default=1, help="stages, of which the first is timed")
    args = parser.parse_args()
    with torch.inference_mode():
        bench = RankBench(deployment_for(args.target, REAL_SIZE, args.pp))
        sys.exit(measure(bench) > 1.05)


if __name__ == "__main__":
    main()
