"""`kimi-k3 check`: every op's cells against its reference, or the links of a cluster."""

import argparse
import os

import torch

from kimi_k3_vl.bench import REAL_SIZE
from kimi_k3_vl.cli import flags
from kimi_k3_vl.config.model import ModelConfig
from kimi_k3_vl.errors import ConfigError
from kimi_k3_vl.ops.core.launch import arch_of
from kimi_k3_vl.ops.core.op import all_ops
from kimi_k3_vl.ops.core.self_check import check_ops
from kimi_k3_vl.runner import launch
from kimi_k3_vl.tooling import former_names


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("ops", nargs="*", metavar="OP", help="check only these (default: all)")
    parser.add_argument(
        "--cluster",
        action="store_true",
        help="under mpirun or srun, check and time the links that the options would use instead",
    )
    flags.add_option_arguments(parser)


def run(args: argparse.Namespace) -> int:
    if args.cluster and args.ops:
        raise ConfigError(f"--cluster checks links and needs no model or op: remove {args.ops[0]}")
    if args.config and not args.cluster:
        raise ConfigError("--config describes a cluster: add --cluster")
    return _check_cluster(args) if args.cluster else _check_ops(args)


def _check_cluster(args: argparse.Namespace) -> int:
    """Only rank 0 prints and sets the status, so that a launcher does not cut its report short."""
    flags.start_logging(args)
    options = flags.read_options(args)
    os.environ.update(options.env_overrides)
    if not (world := launch.find_world()):
        raise ConfigError("--cluster needs a process for each rank: start it with mpirun or srun")
    from kimi_k3_vl.bench.links import LinkBench
    from kimi_k3_vl.distributed.backends.mpi import MpiRanks

    launch.require_agreement(world, options)
    if "tensor_parallel_size" not in options.model_fields_set:
        size = max(1, world.size // options.pipeline_parallel_size)
        options = options.model_copy(update={"tensor_parallel_size": size})
    if world.rank and world.size != options.mapping.world_size:
        return 0
    launch.require_size(world, options.mapping)

    def show(line: str) -> None:
        if world.rank == 0:
            print(line, flush=True)

    faults = []
    with world.together():
        has_gpu = world.allgather(options.dtype != "float32" and torch.cuda.is_available())
        if any(has_gpu) and not all(has_gpu):
            raise ConfigError(f"{world.name_of(has_gpu.index(False))} has no GPU, but others do")
        ranks = MpiRanks(world, all(has_gpu), options)
        show(f"{ranks.description}, on {', '.join(dict.fromkeys(world.hosts))}")
        if ranks.ranks_per_device > 1 or not all(has_gpu):
            show("the ranks do not each have a GPU, so these times are not a cluster's")
        show(f"{'transfer':36}{'bytes':>11}{'us':>11}{'GB/s':>9}  slowest pair")
        width = ModelConfig.load(REAL_SIZE).hidden_size
        for result in LinkBench(ranks).results(width, options.max_num_tokens):
            figures = f"{'FAIL':>11}"
            if not result.faults:
                rate = result.nbytes / result.seconds / 1e9
                figures = f"{result.seconds * 1e6:11.1f}{rate:9.2f}  {result.slowest}"
            show(f"{result.name:36}{result.nbytes:11}{figures}".rstrip())
            faults += result.faults
        show("\n".join(faults) or "every transfer delivered the right data")
        ranks.close()
    return 1 if faults and world.rank == 0 else 0


def _check_ops(args: argparse.Namespace) -> int:
    known = {op.name: op for op in all_ops()}
    renamed = {then: now for now, then in former_names.OPS.items()}
    names = [renamed.get(name, name) for name in args.ops]
    if unknown := [name for name in names if name not in known]:
        raise ConfigError(f"there is no op {unknown[0]!r}; the ops are {', '.join(known)}")
    if not torch.cuda.is_available():
        raise ConfigError("there is no CUDA GPU to check; a CPU runs the references themselves")
    device = torch.device("cuda", torch.cuda.current_device())
    waiting = {name: known[name] for name in names or known}
    print(f"{torch.cuda.get_device_name(device)} ({arch_of(device)})")
    print(f"{'op':18}{'cells':>9}{'seconds':>9}  result  has run on", flush=True)
    failures = []
    for outcome in check_ops(list(waiting.values()), device):
        op = waiting.pop(outcome.op.name)
        cells, result = f"{outcome.passed} of {len(op.CELLS)}", "FAIL" if outcome.failures else "ok"
        archs = ", ".join(op.ARCHS) or "none"
        print(f"{op.name:18}{cells:>9}{outcome.seconds:9.1f}  {result:8}{archs}", flush=True)
        failures += outcome.failures
    print(*failures or ["every cell matches its reference"], sep="\n")
    if waiting:
        print(f"a fault ended the run; for the rest, run: kimi-k3 check {' '.join(waiting)}")
    return 1 if failures else 0
