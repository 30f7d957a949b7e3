"""`kimi-k3 explain`: each routing criterion, then the target or what to set. Imports no torch."""

import argparse
import sys

from kimi_k3_vl import machine, routing
from kimi_k3_vl.config import ConfigError, ModelConfig
from kimi_k3_vl.demo import locate
from kimi_k3_vl.options import Options

_SIZES = {
    "tensor_parallel_size": ("--tp", "--tp_size"),
    "pipeline_parallel_size": ("--pp", "--pp_size"),
    "moe_tensor_parallel_size": ("--moe-tp",),
    "moe_expert_parallel_size": ("--ep", "--ep_size"),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", required=True, metavar="DIR", help="a folder with config.json")
    parser.add_argument("--config", metavar="YAML", help="the options that `serve` would be given")
    for option, flags in _SIZES.items():
        parser.add_argument(*flags, dest=option, type=int, metavar="N", help=option)
    parser.add_argument(
        "--attention-dp", action=argparse.BooleanOptionalAction, help="enable_attention_dp"
    )
    parser.add_argument(
        "--set", action="append", default=[], metavar="PATH=VALUE", help="any other option"
    )
    parser.add_argument("--sm", metavar="MAJOR.MINOR", help="or cpu (default: this machine's)")


def run(args: argparse.Namespace) -> int:
    flags = {option: getattr(args, option) for option in _SIZES}
    flags["enable_attention_dp"] = args.attention_dp
    try:
        options = Options.load(args.config, flags, args.set)
        mode = routing.read_mode(options.modeling_v2)
        arch = machine.local_arch() if args.sm is None else machine.parse_arch(args.sm)
        config = ModelConfig.load(locate(args.model))
        deployment = options.deployment(config, arch, locate)
    except ConfigError as error:
        print(f"no target matches: {error}", file=sys.stderr)
        return 1
    decision = routing.route(deployment)
    print(f"architecture: {config.architecture}")
    if deployment.drafter:
        print(f"drafter: {deployment.drafter}")
    print(decision.explanation())
    if decision.target is None:
        return 1
    if mode == "off":
        print(f"routing is off: set {routing.MODE_VARIABLE}=require to serve through this target")
    return 0
