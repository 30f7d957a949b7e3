"""One MPI rank of a target, which fails unless every kind of step matches the oracle."""

import sys
import time
import types

from kimi_k3_vl.cli.imports import without_collection

with without_collection():
    import torch
    import torch.distributed as dist

    from kimi_k3_vl import routing
    from kimi_k3_vl.config import thresholds
    from kimi_k3_vl.distributed import peer_memory
    from kimi_k3_vl.distributed.backends import mpi, mpi_world, nccl
    from kimi_k3_vl.distributed.context import ParallelContext
    from tests.targets.support import CPU, GPU, Cluster, assert_matches_oracle

LATE_RANK = 5


def through_gloo(world):
    """The NCCL communicator's own code, on the one backend that needs no GPU a rank."""
    start = dist.init_process_group
    dist.init_process_group = lambda _, **options: start("gloo", **options)
    nccl.start(world)
    context = ParallelContext(routing.target_mapping("tp16_moetp4ep4"), world.rank)
    return nccl.NcclCommunicator(context, world.allgather), "tiny", CPU


def through_ipc(world):
    comm = mpi._MpiCommunicator(world)
    comm.peer_memory = peer_memory.available(GPU, world.rank, world.allgather, "auto")
    assert comm.peer_memory
    if world.rank == LATE_RANK:
        comm.yield_rank = lambda: (torch.cuda.synchronize(), time.sleep(0.02))
    return comm, "heads128", GPU


def main(way):
    thresholds.MAX_ONE_SHOT_BYTES = 0  # Steps of over 8 tokens then take two shots.
    world = mpi_world.World()
    with world.together(), torch.no_grad():
        comm, case, device = {"gloo": through_gloo, "ipc": through_ipc}[way](world)
        ranks = types.SimpleNamespace(device=device, run=lambda work: [work(comm)])
        cluster = Cluster.of_oracle(
            case, routing.target_mapping("tp16_moetp4ep4"), device, ranks=ranks
        )
        step = cluster.step

        def step_and_compare_ranks(plan):
            logits = step(plan)
            assert len(set(world.allgather(logits.cpu().numpy().tobytes()))) == 1
            return logits

        cluster.step = step_and_compare_ranks
        assert_matches_oracle(cluster, case)
        print("matches", flush=True)


if __name__ == "__main__":
    main(sys.argv[1])
