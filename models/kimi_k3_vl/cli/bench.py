"""`kimi-k3 bench step`: the time of one rank's decode step."""

import argparse
import json
import re
from pathlib import Path

import torch

from kimi_k3_vl import routing
from kimi_k3_vl.bench import REAL_SIZE
from kimi_k3_vl.bench.step import RankBench
from kimi_k3_vl.config import ConfigError, ModelConfig

_COLUMNS = (
    "target", "step", "context", "ms", "floor_ms", "experts_per_layer", "launches", "resident_gb"
)  # fmt: skip


def add_arguments(parser: argparse.ArgumentParser) -> None:
    benchmarks = parser.add_subparsers(dest="benchmark", required=True)
    step = benchmarks.add_parser("step", help="one rank's decode step, in loopback")
    step.add_argument("--target", required=True, choices=routing.TARGETS)
    step.add_argument(
        "--steps", default="1x1,8x1", help="Rx1 is R requests; Rx1@N has its own context of N"
    )
    step.add_argument("--context", type=int, default=1024, help="tokens of each request")
    step.add_argument("--model", default=REAL_SIZE, metavar="DIR", help="another config's folder")
    step.add_argument(
        "--collectives", action="store_true", help="exchange as ranks without peer memory do"
    )
    step.add_argument("--json", type=Path, metavar="FILE", help="also write the rows here")


def run(args: argparse.Namespace) -> int:
    config = ModelConfig.load(args.model)
    steps = [_step(text, args.context, config) for text in args.steps.split(",")]
    if args.json and not args.json.parent.is_dir():
        raise ConfigError(f"--json: there is no folder {args.json.parent}")
    if not torch.cuda.is_available():
        raise ConfigError("the benchmark needs a CUDA GPU; a real-size rank needs 110 GB of it")
    rows = []
    with torch.inference_mode():
        bench = RankBench(args.target, config, peer_memory=not args.collectives)
        print(*_COLUMNS, sep="\t")
        for requests, context in steps:
            rows.append(bench.measure(requests, context))
            print(*(rows[-1][column] for column in _COLUMNS), sep="\t", flush=True)
            if args.json:
                args.json.write_text(json.dumps(rows, indent=1) + "\n")
    return 0


def _step(text: str, context: int, config: ModelConfig) -> tuple[int, int]:
    match = re.fullmatch(r"([1-9]\d*)x1(?:@(\d+))?", text.strip().lower())
    if not match:
        raise ConfigError(f"--steps: {text!r} is not a decode step such as 8x1 or 1x1@131072")
    context = int(match[2] or context)
    if not 1 <= context <= config.max_positions:
        raise ConfigError(f"a context of {context} is not between 1 and {config.max_positions}")
    return int(match[1]), context
