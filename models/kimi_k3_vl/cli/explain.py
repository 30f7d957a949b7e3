"""`kimi-k3 explain`: each routing criterion, the target, and what fits. Imports no torch."""

import argparse
import os
import sys
from pathlib import Path

from kimi_k3_vl import routing
from kimi_k3_vl.cli import flags
from kimi_k3_vl.config import machine, requirements
from kimi_k3_vl.config.deployment import Deployment
from kimi_k3_vl.config.model import ModelConfig
from kimi_k3_vl.config.options import Options, read_values
from kimi_k3_vl.errors import ConfigError
from kimi_k3_vl.runner import layouts
from kimi_k3_vl.runner.memory.partition import partitioned
from kimi_k3_vl.runner.memory.plan import MemoryPlan
from kimi_k3_vl.weights.locate import locate_config

_SIZES = {
    "--tp": "tensor_parallel_size",
    "--pp": "pipeline_parallel_size",
    "--moe-tp": "moe_tensor_parallel_size",
    "--ep": "moe_expert_parallel_size",
}
_CONTEXT_BYTES = 1 << 30  # The driver, a CUDA context and NCCL take this before a rank can look.


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--model", required=True, help=f"{flags.MODEL_HELP}; only its configs are read"
    )
    for flag, option in _SIZES.items():
        parser.add_argument(flag, dest=option, type=int, metavar="N", help=option)
    parser.add_argument(
        "--attention-dp", dest="enable_attention_dp", action=argparse.BooleanOptionalAction
    )
    parser.add_argument("--sm", metavar="MAJOR.MINOR", help="or cpu (default: this machine's)")
    parser.add_argument(
        "--gpu-memory", metavar="GB", help="also plan the memory of such a GPU; or as in 143771MiB"
    )
    flags.add_option_arguments(parser)


def run(args: argparse.Namespace) -> int:
    """A faulty option is reported and left out, so that it hides no other obstacle."""
    memory = None if args.gpu_memory is None else machine.parse_memory(args.gpu_memory)
    given = flags.option_flags(args) | {option: getattr(args, option) for option in _SIZES.values()}
    faults: list[str] = []
    try:
        options, faults = Options.salvage(read_values(args.config, given, args.set))
        os.environ.update(options.env_overrides)
        arch = machine.local_arch() if args.sm is None else machine.parse_arch(args.sm)
        if memory and args.sm is None and arch == "cpu":
            arch = requirements.GPU_ARCHS[0]  # A plan is the same on each architecture.
        directory = locate_config(args.model)
        deployment = _deployment(directory, options, arch, faults)
    except ConfigError as error:
        _report([*faults, str(error)])
        return 1
    if memory and arch == "cpu":
        raise ConfigError("--gpu-memory plans for a GPU, but --sm is cpu")
    try:
        mode = routing.read_mode(options.modeling_v2)
    except ConfigError as error:
        mode = None
        faults.append(str(error))
    free = None if memory is None else max(0, memory - _CONTEXT_BYTES)
    plan = MemoryPlan(directory, options, deployment, free)

    print(f"architecture: {deployment.config.architecture}")
    if deployment.drafter:
        print(f"drafter: {deployment.drafter}")
    if options.ignored_keys:
        print(f"accepted without effect: {', '.join(options.ignored_keys)}")
    decision, unreachable = layouts.decision_with_advice(plan)
    print(decision.explanation(), *(f"  {line}" for line in unreachable), sep="\n")
    fits = _print_memory(plan, memory)
    if decision.target is None:
        _print_generic_path(plan, fits and all(each.met for each in decision.shared))
    elif mode == "off":
        print(f"routing is off: set {routing.MODE_VARIABLE}=require to serve through this target")
    if warning := layouts.node_warning(plan, options.gpus_per_node):
        print(f"warning: {warning}")
    _report(faults)
    return 0 if decision.target and fits and not faults else 1


def _deployment(directory: Path, options: Options, arch: str, faults: list[str]) -> Deployment:
    config = ModelConfig.load(directory)
    try:
        return options.deployment(config, arch, locate_config)
    except ConfigError as error:
        faults.append(str(error))
        return options.model_copy(update={"speculative_config": None}).deployment(config, arch)


def _print_memory(plan: MemoryPlan, memory: int | None) -> bool:
    """Whether the model fits. A layout that cannot be split at all has no plan."""
    if not requirements.can_split(plan.deployment):
        return False
    if memory:
        plan = partitioned(plan)
        share = f"{_CONTEXT_BYTES / 1e9:.2f} of {memory / 1e9:.2f} GB"
        print(f"memory of a rank, with {share} left to CUDA and NCCL:\n{plan.table()}")
    if not plan.fits:
        print(f"it does not fit: {plan.refusal()}")
    elif memory:
        print(f"it fits, with max_seq_len {plan.max_seq_len} and {plan.tokens} cached tokens")
    return plan.fits


def _print_generic_path(plan: MemoryPlan, serves: bool) -> None:
    if not serves:
        print("the generic path would not serve this either")
        return
    condition = " if it fits (see --gpu-memory)" if plan.free is None else ""
    print(f"the generic path would serve this layout{condition}, under modeling_v2 off or auto")
    if advice := layouts.new_target_advice(plan):
        print(advice)


def _report(faults: list[str]) -> None:
    sys.stdout.flush()
    for fault in faults:
        print(f"cannot be served: {fault}", file=sys.stderr)
