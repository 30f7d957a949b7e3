"""`kimi-k3 bench ops`: each call site of a decode step alone, beside torch."""

import argparse
import json
from pathlib import Path

from kimi_k3_vl import routing
from kimi_k3_vl.bench import REAL_SIZE
from kimi_k3_vl.config import machine
from kimi_k3_vl.config.deployment import Deployment
from kimi_k3_vl.config.model import ModelConfig
from kimi_k3_vl.errors import ConfigError
from kimi_k3_vl.weights.locate import locate

_COLUMNS = {
    "site": "<16", "op": "<13", "calls": ">6", "mb": ">9.2f", "us": ">8.1f", "tb_per_s": ">10.2f",
    "torch_us": ">10.1f", "torch_tb_per_s": ">16.2f", "torch": ">11",
}  # fmt: skip


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--target", default=routing.TARGETS[0], choices=routing.TARGETS)
    parser.add_argument("--steps", default="1x1,8x1", help="as in `bench step`, without prefills")
    parser.add_argument("--context", type=int, default=1024, help="tokens of each request")
    parser.add_argument("--layers", type=int, default=24, help="how many to build, at 1 GB each")
    parser.add_argument("--model", default=REAL_SIZE, metavar="DIR", help="another config's folder")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the rows here")


def run(args: argparse.Namespace) -> int:
    import torch  # The import is deferred, since `bench serve` does not need torch.

    from kimi_k3_vl.bench.sites import measure_sites
    from kimi_k3_vl.bench.step import RankBench, Shape

    if args.layers < 1:
        raise ConfigError(f"--layers must be 1 or more, not {args.layers}")
    config = ModelConfig.load(locate(args.model)).first_layers(args.layers)
    shapes = [Shape.parse(text, args.context, config) for text in args.steps.split(",")]
    if any(shape.prefills for shape in shapes):
        raise ConfigError("--steps: a prefill has no call sites; `bench step` gives its kernels")
    if not torch.cuda.is_available():
        raise ConfigError("the benchmark needs a CUDA GPU")
    rows = []
    with torch.inference_mode():
        arch = machine.local_arch()
        bench = RankBench(Deployment(config, routing.target_mapping(args.target), arch))
        for shape in shapes:
            step = f"{shape.requests}x{shape.tokens}@{shape.context}"
            print(f"\n{args.target}, {step}, {config.num_layers} layers", end=", ")
            print(torch.cuda.get_device_name())
            print("".join(format(name, form.split(".")[0]) for name, form in _COLUMNS.items()))
            for row in measure_sites(bench, shape):
                print("".join(format(row[name], form) for name, form in _COLUMNS.items()))
                rows.append({"target": args.target, "step": step, **row})
    if args.json:
        args.json.write_text(json.dumps(rows, indent=1) + "\n")
    return 0
