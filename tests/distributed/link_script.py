"""Runs `kimi-k3` commands in each process of one MPI job, each with a link broken on purpose.

`link_script.py JOBS` takes a JSON list of [command, fault, sender, receiver].
"""

import json
import os
import sys
import time
from contextlib import ExitStack
from unittest import mock

RANK = int(os.environ.get("PMI_RANK") or os.environ["OMPI_COMM_WORLD_RANK"])
# With these, NCCL takes ranks that share a GPU for separate hosts, and joins them over loopback.
os.environ |= {
    "NCCL_HOSTID": f"host-{RANK}",
    "NCCL_SOCKET_IFNAME": "lo",
    "NCCL_IB_DISABLE": "1",
    "NCCL_NET": "Socket",
}


def broken(links, fault, receiver):
    """This rank's sends to `receiver` are corrupted, or never made."""
    working = links.send

    def send(self, x, channel, source, target):
        if self._rank_of(target) != receiver:
            working(self, x, channel, source, target)
        elif fault == "corrupt":
            x = x.clone()
            x.view(-1)[-1] += 1
            working(self, x, channel, source, target)

    return mock.patch.object(links, "send", send)


def impatient(sender):
    """Only the wait for `sender` gets a short deadline, so that a slow machine trips no other."""
    from kimi_k3_vl.distributed.backends.mpi_world import World

    working = World.deadline

    def deadline(self, awaited, patience=1):
        return working(self, awaited, 1 / 60 if f"with rank {sender} " in awaited else patience)

    return mock.patch.object(World, "deadline", deadline)


def run(command, fault, sender, receiver):
    from kimi_k3_vl.cli.main import main
    from kimi_k3_vl.distributed.backends import mpi, nccl

    with ExitStack() as stack:
        if sender == RANK:
            for links in nccl.NcclLinks, mpi._MpiLinks:
                stack.enter_context(broken(links, fault, receiver))
        if fault == "drop" and receiver == RANK:
            stack.enter_context(impatient(sender))
        status = main(command.split())
    if RANK == 0:
        time.sleep(0.1)  # This lets the launcher forward an error first.
        print(f"status {status}", flush=True)


for job in json.loads(sys.argv[1]):
    run(*job)
