"""`kimi-k3 check --cluster` and start-up's short form, on ranks that are real processes."""

import json
import re
import socket
import sys
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace

import pytest

from kimi_k3_vl.cli.main import main
from kimi_k3_vl.distributed.backends import nccl
from tests.runner.processes import KIMI_K3, mpiexec, started

# Ranks 2 and 3 are the first stage, and ranks 0 and 1 the last.
CHECK = "check --cluster --tp_size 2 --pp_size 2 --set decode_context_parallel_size=2"
HOST = re.escape(f"({socket.gethostname()})")


def run_jobs(processes, *jobs):
    """The launcher's status, and the output of each job."""
    script = Path(__file__).with_name("link_script.py")
    with started([*mpiexec(processes), sys.executable, script, json.dumps(jobs)]) as process:
        output, _ = process.communicate(timeout=240)
    return process.returncode, re.split(r"(?<=status \d)\n", output)


def check_reports(status, healthy, corrupt, dropped):
    rows = re.findall(r"^(\S.*?)  +(\d+) +([\d.]+) +([\d.]+)", healthy, re.MULTILINE)
    for transfer in (
        "all-gather", "reduce-scatter", "all-reduce", "all-to-all",
        "forward send from stage 0 to 1", "feedback send from stage 1 to 0",
        "images send from stage 1 to 0",
    ):  # fmt: skip
        assert 64 * 7168 * 2 in {int(size) for name, size, *_ in rows if name == transfer}, healthy
    for _, size, microseconds, rate in rows:
        assert int(size) / float(microseconds) / 1e3 == pytest.approx(float(rate), 0.05, 0.006)
    assert healthy.endswith("every transfer delivered the right data\nstatus 0")
    blamed = re.findall(rf"rank (\d) {HOST} got wrong data from rank (\d)", corrupt)
    assert blamed == [("2", "3")] and corrupt.endswith("status 1")
    assert re.search(r"send within a stage +\d+ +FAIL", corrupt)
    assert status != 0
    hang = rf"rank 1 {HOST} gave up after 1 s .* forward send from stage 0 to 1 with rank 3"
    assert re.search(hang, dropped), dropped


def test_cpu_ranks_are_timed_and_a_corrupt_or_dead_link_is_named_by_its_pair():
    status, (wrong_size, *reports) = run_jobs(
        4, ["check --cluster --tp_size 8", None, None, None], [CHECK, None, None, None],
        [CHECK, "corrupt", 3, 2], [CHECK, "drop", 3, 1],
    )  # fmt: skip
    assert wrong_size.count("but MPI started 4 processes") == 1 and wrong_size.endswith("status 2")
    check_reports(status, *reports)


@pytest.mark.gpu
def test_nccl_and_peer_memory_on_one_gpu_are_timed_and_a_broken_link_is_named():
    status, reports = run_jobs(
        4, [f"{CHECK} --gpus_per_node 1 --set allreduce_strategy=mnnvl", None, None, None],
        [f"{CHECK} --gpus_per_node 1 --set allreduce_strategy=nccl", "corrupt", 3, 2],
        [f"{CHECK} --gpus_per_node 1 --set allreduce_strategy=nccl", "drop", 3, 1],
    )  # fmt: skip
    assert "4 MPI ranks over NCCL and peer memory" in reports[0], reports[0]
    assert "one-shot sum in peer memory" in reports[0] and "two-shot sum" in reports[0]
    check_reports(status, *reports)


@pytest.mark.multi_gpu(4)
def test_the_links_between_four_gpus_deliver_the_right_data():
    with started([*mpiexec(4), *KIMI_K3, *CHECK.split()]) as process:
        output, _ = process.communicate(timeout=240)
    assert process.returncode == 0 and f"{8192 * 7168 * 2}" in output, output


@pytest.mark.parametrize(
    ("option", "fault", "message"),
    [
        ("pipeline_parallel_size=2", "corrupt", rf"rank 0 {HOST} got wrong data from rank 1 "),
        ("tensor_parallel_size=2 --set allreduce_strategy=MNNVL", None, "mnnvl, but the ranks are"),
    ],
)
def test_start_up_stops_before_it_loads(option, fault, message):
    command = f"generate demo --ids 1 --set dtype=float32 --set {option}"
    status, (output,) = run_jobs(2, [command, fault, 1 if fault else None, 0])
    assert status != 0 and re.search(message, output), output
    assert "loaded in" not in output


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--cluster", "start it with mpirun or srun"),
        ("--cluster demo", "needs no model"),
        ("--config k3.yaml", "add --cluster"),
    ],
)
def test_a_misuse_says_what_to_do(flags, message, capsys):
    assert main(["check", *flags.split()]) == 2
    assert message in capsys.readouterr().err


def test_the_ranks_meet_at_the_address_and_port_that_are_set(monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    monkeypatch.setenv("MASTER_ADDR", "localhost")
    monkeypatch.setenv("MASTER_PORT", str(port))
    sent = []

    def world(rank):
        def broadcast(message=None):
            sent.extend([message] if message else [])
            return sent[0]

        shared = {"size": 2, "hosts": ["127.0.0.2", "127.0.0.3"], "deadline": nullcontext}
        return SimpleNamespace(rank=rank, broadcast=broadcast, **shared)

    first = nccl.rendezvous(world(0))
    nccl.rendezvous(world(1)).set("key", "value")
    assert sent == [("localhost", port)] and first.get("key") == b"value"
