"""The decode step at every count of tokens. It fails if, from 8 on, one more token adds over 12%,
or if a count is over 5% slower than a larger one.

    python benchmarks/token_counts.py [--target NAME]
"""

import argparse
import sys
from itertools import combinations

import torch

from kimi_k3_vl import routing
from kimi_k3_vl.bench import REAL_SIZE
from kimi_k3_vl.bench.pipeline import deployment_for
from kimi_k3_vl.bench.step import RankBench, Shape
from kimi_k3_vl.config.thresholds import MAX_SMALL_TOKENS, MAX_WIDE_TOKENS


def is_smooth(bench: RankBench) -> bool:
    times = {n: bench.time(Shape(n), repeats=3) for n in range(1, MAX_WIDE_TOKENS + 1)}
    print(*(f"{count}: {ms:.2f}" for count, ms in times.items()), sep=", ")
    rise, count = max((times[n] / times[n - 1], n) for n in times if n > MAX_SMALL_TOKENS)
    print(f"at worst, token {count} makes a step {rise:.3f} times as long")
    fall, count = max((times[n] / times[m], n) for n, m in combinations(times, 2))
    print(f"at worst, {count} tokens take {fall:.3f} times as long as a larger count")
    return rise <= 1.12 and fall <= 1.05


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--target", choices=routing.TARGETS, default="tp16_moetp4ep4")
    parser.add_argument("--pp", type=int, default=1, help="stages, of which the first is timed")
    args = parser.parse_args()
    with torch.inference_mode():
        bench = RankBench(deployment_for(args.target, REAL_SIZE, args.pp))
        sys.exit(not is_smooth(bench))


if __name__ == "__main__":
    main()
