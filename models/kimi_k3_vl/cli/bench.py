"""`kimi-k3 bench`: the time of a step and of its call sites, and what a server's clients see."""

import argparse
import asyncio
import json
import os
from pathlib import Path

from kimi_k3_vl import routing
from kimi_k3_vl.bench import REAL_SIZE
from kimi_k3_vl.cli import bench_ops
from kimi_k3_vl.config.model import ModelConfig
from kimi_k3_vl.errors import ConfigError
from kimi_k3_vl.weights.locate import locate

_COLUMNS = (
    "target", "step", "context", "ms", "floor_ms", "experts_per_layer", "launches", "resident_gb"
)  # fmt: skip
_CYCLE_COLUMNS = (
    "target", "step", "context", "verify_ms", "cycle_ms", "ratio", "sampled_ms", "launches"
)  # fmt: skip


def add_arguments(parser: argparse.ArgumentParser) -> None:
    benchmarks = parser.add_subparsers(dest="benchmark", required=True)
    step = benchmarks.add_parser("step", help="one rank's step, in loopback")
    step.add_argument("--target", required=True, choices=routing.TARGETS)
    step.add_argument(
        "--steps",
        help="RxT is R requests of T tokens; RxT@N has a context of N "
        "(default: 1x1,8x1, or 1x8,8x8 with a drafter)",
    )
    step.add_argument(
        "--drafter",
        nargs="?",
        const=REAL_SIZE / "drafter",
        metavar="DIR",
        help="time whole cycles, with random weights of this config (default: RedHatAI's shape)",
    )
    step.add_argument("--context", type=int, default=1024, help="tokens of each request")
    step.add_argument("--model", default=REAL_SIZE, metavar="DIR", help="another config's folder")
    step.add_argument(
        "--collectives", action="store_true", help="exchange as ranks without peer memory do"
    )
    step.add_argument("--json", type=Path, metavar="FILE", help="also write the rows here")
    sites = benchmarks.add_parser("ops", help="each call site of a step, beside torch")
    bench_ops.add_arguments(sites)
    serve = benchmarks.add_parser("serve", help="a running server, as streaming clients see it")
    serve.add_argument("--host", default="localhost")
    serve.add_argument("--port", type=int, default=8000)
    serve.add_argument("--api_key", "--api-key", default=os.environ.get("KIMI_K3_API_KEY"))
    serve.add_argument("--random-input-len", type=_count, default=1024, metavar="N")
    serve.add_argument("--random-output-len", type=_count, default=128, metavar="N")
    serve.add_argument("--max-concurrency", type=_count, default=1, metavar="N")
    serve.add_argument("--num-prompts", type=_count, metavar="N", help="default: 5 for each client")
    serve.add_argument("--temperature", type=float, default=0.0)
    serve.add_argument("--top-p", type=float, default=1.0)
    serve.add_argument("--json", type=Path, metavar="FILE", help="also write the results here")


def run(args: argparse.Namespace) -> int:
    if args.json and not args.json.parent.is_dir():
        raise ConfigError(f"--json: there is no folder {args.json.parent}")
    return {"step": _run_step, "ops": bench_ops.run, "serve": _run_serve}[args.benchmark](args)


def _run_serve(args: argparse.Namespace) -> int:
    from kimi_k3_vl.bench.serve import measure

    host, clients = f"[{args.host}]" if ":" in args.host else args.host, args.max_concurrency
    sizes = args.random_input_len, args.random_output_len, args.num_prompts or 5 * clients, clients
    sampling = {"temperature": args.temperature, "top_p": args.top_p}
    result = asyncio.run(measure(f"http://{host}:{args.port}", *sizes, args.api_key, **sampling))
    for name, value in result.items():
        print(f"{name:24}{round(value, 3):>12}")
    if args.json:
        args.json.write_text(json.dumps(result, indent=1) + "\n")
    return 0


def _run_step(args: argparse.Namespace) -> int:
    import torch  # late, since the client of `bench serve` does not need it

    from kimi_k3_vl.bench.cycle import CycleBench, drafters_for
    from kimi_k3_vl.bench.step import Shape

    config = ModelConfig.load(locate(args.model))
    texts = args.steps or ("1x8,8x8" if args.drafter else "1x1,8x1")
    steps = [Shape.parse(text, args.context, config) for text in texts.split(",")]
    drafters = args.drafter and list(drafters_for(locate(args.drafter), args.target, config, steps))
    if not torch.cuda.is_available():
        raise ConfigError("the benchmark needs a CUDA GPU; a real-size rank needs 110 GB of it")
    with torch.inference_mode():
        bench = CycleBench(args.target, config, peer_memory=not args.collectives)
        rows = bench.measure_cycles(steps, drafters) if drafters else bench.measure(steps)
    columns = _CYCLE_COLUMNS if drafters else _COLUMNS
    print(*columns, sep="\t")
    for row in rows:
        print(*(row[column] for column in columns), sep="\t")
    if args.json:
        args.json.write_text(json.dumps(rows, indent=1) + "\n")
    return 0


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of 1 or more")
    return int(text)
