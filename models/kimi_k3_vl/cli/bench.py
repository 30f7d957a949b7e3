"""`kimi-k3 bench`: the time of a step and of its call sites, and what a server's clients see."""

import argparse
import json
import math
from pathlib import Path
from typing import Any

from kimi_k3_vl import routing
from kimi_k3_vl.bench import REAL_SIZE
from kimi_k3_vl.cli import bench_ops
from kimi_k3_vl.cli.client import add_server_arguments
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
    step.add_argument(
        "--pp",
        "--pp_size",
        type=_count,
        default=1,
        metavar="N",
        help="pipeline stages, timed in turn",
    )
    step.add_argument("--context", type=int, default=1024, help="tokens of each request")
    step.add_argument("--model", default=REAL_SIZE, metavar="DIR", help="another config's folder")
    step.add_argument(
        "--collectives", action="store_true", help="exchange as ranks without peer memory do"
    )
    step.add_argument(
        "--set",
        action="append",
        default=[],
        metavar="PATH=VALUE",
        help="kv_cache_config.dtype, decode_context_parallel_size or pp_partition",
    )
    step.add_argument("--json", type=Path, metavar="FILE", help="also write the rows here")
    sites = benchmarks.add_parser("ops", help="each call site of a step, beside torch")
    bench_ops.add_arguments(sites)
    serve = benchmarks.add_parser("serve", help="a running server, as streaming clients see it")
    add_server_arguments(serve)
    serve.add_argument("--random-input-len", type=_count, default=1024, metavar="N")
    serve.add_argument("--random-output-len", type=_count, default=128, metavar="N")
    serve.add_argument("--max-concurrency", type=_count, default=1, metavar="N")
    serve.add_argument("--num-prompts", type=_count, metavar="N", help="default: 5 for each client")
    serve.add_argument("--temperature", type=float, default=0.0)
    serve.add_argument("--top-p", type=float, default=1.0)
    serve.add_argument("--json", type=Path, metavar="FILE", help="also write the results here")
    agent = benchmarks.add_parser("agent", help="a running server, under agents' conversations")
    add_server_arguments(agent)
    for flag, default, meaning in (
        ("--conversations", 16, "how many run at once"),
        ("--context", 65536, "tokens of each, prefilled before the timing starts"),
        ("--turns", 4, "turns of each"),
        ("--input-len", 1024, "new tokens that a turn appends"),
        ("--output-len", 200, "tokens of a reply"),
    ):
        agent.add_argument(
            flag, type=_count, default=default, metavar="N", help=f"{meaning} (default: {default})"
        )
    agent.add_argument(
        "--stagger", type=_seconds, default=0.3, help="seconds between starts (default: 0.3)"
    )
    agent.add_argument("--json", type=Path, metavar="FILE", help="also write the results here")


def run(args: argparse.Namespace) -> int:
    if args.json and not args.json.parent.is_dir():
        raise ConfigError(f"--json: there is no folder {args.json.parent}")
    runs = {"step": _run_step, "ops": bench_ops.run, "serve": _run_serve, "agent": _run_agent}
    return runs[args.benchmark](args)


def _run_serve(args: argparse.Namespace) -> int:
    from kimi_k3_vl.bench.serve import measure

    clients = args.max_concurrency
    sizes = args.random_input_len, args.random_output_len, args.num_prompts or 5 * clients, clients
    sampling = {"temperature": args.temperature, "top_p": args.top_p}
    return _report(args, measure(_url(args), *sizes, args.api_key, **sampling))


def _run_agent(args: argparse.Namespace) -> int:
    from kimi_k3_vl.bench.agent import Workload, measure

    load = Workload(
        args.conversations, args.context, args.turns, args.input_len, args.output_len, args.stagger
    )
    return _report(args, measure(_url(args), load, args.api_key))


def _url(args: argparse.Namespace) -> str:
    return (
        f"http://[{args.host}]:{args.port}"
        if ":" in args.host
        else f"http://{args.host}:{args.port}"
    )


def _report(args: argparse.Namespace, result: dict[str, Any]) -> int:
    for name, value in result.items():
        print(f"{name:24}{round(value, 3):>12}")
    if args.json:
        args.json.write_text(json.dumps(result, indent=1) + "\n")
    return 0


def _run_step(args: argparse.Namespace) -> int:
    import torch  # late, since the client of `bench serve` does not need it

    from kimi_k3_vl.bench.cycle import drafters_for
    from kimi_k3_vl.bench.pipeline import deployment_for, measure, options_for
    from kimi_k3_vl.bench.step import Shape

    directory = locate(args.model)
    config = ModelConfig.load(directory)
    texts = args.steps or ("1x8,8x8" if args.drafter else "1x1,8x1")
    steps = [Shape.parse(text, args.context, config) for text in texts.split(",")]
    drafters = args.drafter and list(drafters_for(locate(args.drafter), args.target, config, steps))
    options_for(args.target, args.pp, args.set)  # A bad option is named even without a GPU.
    if not torch.cuda.is_available():
        raise ConfigError("the benchmark needs a CUDA GPU; a real-size rank needs 110 GB of it")
    with torch.inference_mode():
        deployment = deployment_for(
            args.target, directory, args.pp, drafters[0] if drafters else None, args.set
        )
        rows = measure(deployment, steps, drafters or [], peer_memory=not args.collectives)
    columns = (*(_CYCLE_COLUMNS if drafters else _COLUMNS), *["stage_ms"] * (args.pp > 1))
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


def _seconds(text: str) -> float:
    if not 0 <= float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"{text!r} is not a time of 0 seconds or more")
    return float(text)
