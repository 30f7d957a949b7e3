"""From a checkpoint and options to a loaded worker, with or without an MPI launcher."""

import atexit
import dataclasses
import importlib
import logging
import os
import signal
import sys
import threading
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

import torch

from kimi_k3_vl import routing
from kimi_k3_vl.config import requirements
from kimi_k3_vl.config.deployment import Mapping
from kimi_k3_vl.config.model import ModelConfig
from kimi_k3_vl.config.options import Options
from kimi_k3_vl.distributed.backends.in_process import InProcessRanks
from kimi_k3_vl.distributed.backends.loopback import LoopbackRank
from kimi_k3_vl.errors import ConfigError
from kimi_k3_vl.runner.executor.setup import Setup
from kimi_k3_vl.runner.executor.worker import Worker
from kimi_k3_vl.runner.layouts import node_warning
from kimi_k3_vl.runner.memory.plan import MemoryPlan
from kimi_k3_vl.weights.checkpoint import WeightSource
from kimi_k3_vl.weights.locate import locate

if TYPE_CHECKING:
    from kimi_k3_vl.distributed.backends.mpi_world import World

logger = logging.getLogger(__name__)

# Open MPI, MPICH and Slurm tell a process in these how many were started.
_SIZE_VARIABLES = ("OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS")

_world: "World | None" = None


def join_world(model: str | Path, options: Options) -> "World | None":
    """The MPI job, if a launcher started several processes. They must agree on the first engine.

    Returns on rank 0 only. The other ranks run its engines' steps here and exit when it does.
    """
    global _world
    os.environ.update(options.env_overrides)
    if _world or not (world := find_world()):
        return _world
    require_agreement(world, options, model)
    if world.rank:
        _follow(world)
    _world = world
    atexit.register(world.broadcast, None)  # Where a setup is expected, None means exit.
    return world


def find_world() -> "World | None":
    """Initialises MPI, if a launcher started several processes."""
    variable = next((name for name in _SIZE_VARIABLES if os.environ.get(name, "").isdigit()), None)
    if variable is None or int(os.environ[variable]) <= 1:
        return None
    try:
        importlib.import_module("mpi4py.MPI")
    except (ImportError, RuntimeError):
        raise ConfigError(
            f"{variable} is {os.environ[variable]}, but mpi4py finds no MPI library: put your "
            "cluster's on LD_LIBRARY_PATH, or run `pip install mpich`"
        ) from None
    from kimi_k3_vl.distributed.backends.mpi_world import World

    world = World()
    if world.size == 1:
        raise ConfigError(
            f"{variable} is {os.environ[variable]}, but MPI sees one process: use the mpirun of "
            "the MPI library that mpi4py loads, or give srun --mpi=pmix"
        )
    return world


def require_agreement(world: "World", options: Options, model: str | Path | None = None) -> None:
    """It is collective, and only rank 0 raises."""
    if difference := _difference(world.allgather(_settings(options, model))):
        if world.rank:
            sys.exit(0)  # A launcher could otherwise end rank 0 before it has said why.
        raise ConfigError(f"the ranks disagree: {difference}")


def require_size(world: "World", mapping: Mapping) -> None:
    if world.size != mapping.world_size:
        raise ConfigError(
            f"tensor_parallel_size is {mapping.tp_size} and pipeline_parallel_size is "
            f"{mapping.pp_size}, but MPI started {world.size} processes: start "
            f"{mapping.world_size}, one a rank"
        )


def make_setup(directory: Path, options: Options) -> Setup:
    """Routes, and refuses what cannot run, before anything is loaded."""
    if not directory.is_dir():
        raise ConfigError(f"{directory} is not a folder; give the path of a downloaded checkpoint")
    arch = "cpu"
    if options.dtype != "float32" and torch.cuda.is_available():
        arch = "sm_{}{}".format(*torch.cuda.get_device_capability())
    deployment = options.deployment(ModelConfig.load(directory), arch, locate)
    model_class = routing.resolve(deployment, routing.read_mode(options.modeling_v2))
    requirements.check(deployment)
    plan = MemoryPlan(directory, options, deployment, free=None)
    plan.check()  # This refuses the limits that no amount of memory would allow.
    if options.ignored_keys:
        logger.info("accepted without effect: %s", ", ".join(options.ignored_keys))
    if warning := node_warning(plan, options.gpus_per_node or _ranks_per_node()):
        logger.warning("%s", warning)
    return Setup(directory, options, deployment, model_class)


def start_worker(setup: Setup) -> Worker:
    world, mapping = _world, setup.options.mapping
    size = mapping.world_size
    if world and setup.options.loopback:
        raise ConfigError("loopback runs one rank alone: start it without an MPI launcher")
    if world:
        require_size(world, mapping)
    if world and world.busy:
        raise ConfigError("the MPI ranks run one engine at a time: shut the first one down")
    weights = setup.open_weights()
    setup.open_drafter()  # A fault in its files shows now, before the long load.
    if world:
        world.broadcast(setup)
        return _mpi_worker(world, setup, weights)
    device = torch.device("cpu")
    if setup.deployment.arch != "cpu":
        device = torch.device("cuda", torch.cuda.current_device())
        if size > 1 and not setup.options.loopback and torch.cuda.device_count() > 1:
            logger.warning("all %d ranks share %s; use mpirun to give each a GPU", size, device)
    peer_memory = setup.options.allreduce_strategy != "nccl"
    ranks = LoopbackRank if setup.options.loopback else InProcessRanks
    return Worker(setup, weights, ranks(mapping.tp_size, device, peer_memory, mapping.pp_size))


def _ranks_per_node() -> int | None:
    return _world.hosts.count(_world.hosts[0]) if _world else None


def _settings(options: Options, model: str | Path | None) -> dict[str, Any]:
    """All that decides this process's model and target. Each node fetches its own files here."""
    settings = {f"option {name}": value for name, value in options.model_dump().items()}
    if model is None:
        return settings
    try:
        settings["option modeling_v2"] = routing.read_mode(options.modeling_v2)
        config = dataclasses.asdict(ModelConfig.load(locate(model)))
        if options.speculative_config:
            locate(options.speculative_config.speculative_model)
    except ConfigError as error:
        return settings | {"the error": str(error)}
    return settings | {f"the checkpoint's {name}": value for name, value in config.items()}


def _difference(settings: list[dict[str, Any]]) -> str | None:
    for rank, theirs in enumerate(settings):
        for name in ("the error", *theirs):
            if (first := settings[0].get(name)) != theirs.get(name):
                return f"{name} is {first} on rank 0, but {theirs.get(name)} on rank {rank}"
    return None


def _mpi_worker(world: "World", setup: Setup, weights: WeightSource) -> Worker:
    from kimi_k3_vl.distributed.backends.mpi import MpiRanks
    from kimi_k3_vl.distributed.link_check import LinkCheck

    with world.together():
        ranks = MpiRanks(world, setup.deployment.arch != "cpu", setup.options)
        LinkCheck(ranks).require()
    return Worker(setup, weights, ranks)


def _follow(world: "World") -> NoReturn:
    # Launchers pass signals to every rank, and rank 0 needs the others while it drains.
    if threading.current_thread() is threading.main_thread():
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, signal.SIG_IGN)
    with world.together():
        while (setup := world.broadcast()) is not None:
            worker = _mpi_worker(world, setup, setup.open_weights())
            while (plan := world.next_message()) is not None:
                worker.execute(plan)
            worker.close()
    sys.exit(0)
