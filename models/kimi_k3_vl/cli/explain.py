"""`kimi-k3 explain`: each routing criterion, the target, and what fits. Imports no torch."""

import argparse
import sys

from kimi_k3_vl import routing
from kimi_k3_vl.config import machine, requirements
from kimi_k3_vl.config.model import ModelConfig
from kimi_k3_vl.config.options import Options
from kimi_k3_vl.config.topology import node_warning
from kimi_k3_vl.errors import ConfigError
from kimi_k3_vl.runner.memory.partition import partitioned
from kimi_k3_vl.runner.memory.plan import MemoryPlan
from kimi_k3_vl.weights.locate import locate_config

_SIZES = {
    "tensor_parallel_size": ("--tp", "--tp_size"),
    "pipeline_parallel_size": ("--pp", "--pp_size"),
    "moe_tensor_parallel_size": ("--moe-tp",),
    "moe_expert_parallel_size": ("--ep", "--ep_size"),
}
_CONTEXT_BYTES = 1 << 30  # what the driver, a CUDA context and NCCL take before a rank can look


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
    parser.add_argument(
        "--gpu-memory", metavar="GB", help="also plan the memory of such a GPU; or as in 143771MiB"
    )


def run(args: argparse.Namespace) -> int:
    flags = {option: getattr(args, option) for option in _SIZES}
    flags["enable_attention_dp"] = args.attention_dp
    memory = None if args.gpu_memory is None else machine.parse_memory(args.gpu_memory)
    try:
        options = Options.load(args.config, flags, args.set)
        mode = routing.read_mode(options.modeling_v2)
        arch = machine.local_arch() if args.sm is None else machine.parse_arch(args.sm)
        if memory and args.sm is None and arch == "cpu":
            arch = requirements.GPU_ARCHS[0]  # a plan is the same on each
        directory = locate_config(args.model)
        config = ModelConfig.load(directory)
        deployment = options.deployment(config, arch, locate_config)
    except ConfigError as error:
        print(f"no target matches: {error}", file=sys.stderr)
        return 1
    if memory and arch == "cpu":
        raise ConfigError("--gpu-memory plans for a GPU, but --sm is cpu")
    decision = routing.route(deployment)
    print(f"architecture: {config.architecture}")
    if deployment.drafter:
        print(f"drafter: {deployment.drafter}")
    print(decision.explanation())
    if decision.target is not None and mode == "off":
        print(f"routing is off: set {routing.MODE_VARIABLE}=require to serve through this target")
    if warning := node_warning(deployment, options.gpus_per_node):
        print(f"warning: {warning}")
    fits = True
    if memory and all(criterion.met for criterion in decision.shared):
        plan = partitioned(
            MemoryPlan(directory, options, deployment, max(0, memory - _CONTEXT_BYTES))
        )
        share = f"{_CONTEXT_BYTES / 1e9:.2f} of {memory / 1e9:.2f} GB"
        print(f"memory of a rank, with {share} left to CUDA and NCCL:\n{plan.table()}")
        fits = plan.fits
        print(f"it fits, with max_seq_len {plan.max_seq_len}" if fits else plan.refusal())
    return 0 if decision.target is not None and fits else 1
