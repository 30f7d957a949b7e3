"""Handles between two ranks, with the bindings' real types and a stand-in for the driver."""

import ctypes
import logging
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from cuda.bindings import driver

from kimi_k3_vl.distributed import peer_memory
from kimi_k3_vl.errors import ConfigError

# The stand-in's device memory is the host's.
RANKS, GPU = 2, torch.device("cpu", 0)
IN_A_NODE, ACROSS_NODES = ("a", "a"), ("a", "b")
local = threading.local()


def handle_of(rank):
    return bytes([0, 200 + rank]) * 32  # It has zeros, and bytes past a signed char.


@pytest.fixture
def memory():
    """Entry [a][b] is what rank a gets when it maps rank b's buffer."""
    buffers = [torch.ones(1024, dtype=torch.int32) for _ in range(RANKS)]
    return [list(buffers) for _ in range(RANKS)]


@pytest.fixture
def opened(memory, monkeypatch):
    """The handles that each rank has opened."""
    opened, ok = [[] for _ in range(RANKS)], driver.CUresult.CUDA_SUCCESS

    def exporting(kind):
        def export(*_):
            handle = kind()
            ctypes.memmove(handle.getPtr(), handle_of(local.rank), 64)
            return ok, handle

        return export

    def open_handle(handle, _):
        content = handle if isinstance(handle, bytes) else ctypes.string_at(handle.getPtr(), 64)
        opened[local.rank].append(content)
        return ok, memory[local.rank][content[1] - 200].data_ptr()

    def allocate(*_):
        return ok, memory[local.rank][local.rank].data_ptr()

    def reserve(*_):
        owner = 1 - local.rank if opened[local.rank] else local.rank
        return ok, memory[local.rank][owner].data_ptr()

    monkeypatch.setattr(driver, "cuMemAlloc", allocate)
    monkeypatch.setattr(driver, "cuMemAddressReserve", reserve)
    for name in ("GetAllocationGranularity", "Create"):
        monkeypatch.setattr(driver, f"cuMem{name}", lambda *_: (ok, 4096))
    for name in ("cuMemMap", "cuMemSetAccess"):
        monkeypatch.setattr(driver, name, lambda *_: (ok,))
    for name in ("cuIpcOpenMemHandle", "cuMemImportFromShareableHandle"):
        monkeypatch.setattr(driver, name, open_handle)
    monkeypatch.setattr(driver, "cuIpcGetMemHandle", exporting(driver.CUipcMemHandle))
    monkeypatch.setattr(driver, "cuMemExportToShareableHandle", exporting(driver.CUmemFabricHandle))
    monkeypatch.setattr(torch.cuda, "synchronize", lambda _: None)
    return opened


def available_on_each(hosts, monkeypatch, strategy="auto"):
    barrier, values = threading.Barrier(RANKS, timeout=10), [None] * RANKS

    def allgather(value):
        values[local.rank] = value
        barrier.wait()
        everyone = list(values)
        barrier.wait()
        return everyone

    def run(rank):
        local.rank = rank
        return peer_memory.available(GPU, 8 + rank, allgather, strategy)

    monkeypatch.setattr(peer_memory.socket, "gethostname", lambda: hosts[local.rank])
    with ThreadPoolExecutor(RANKS) as pool:
        return list(pool.map(run, range(RANKS)))


@pytest.mark.parametrize(("hosts", "way"), [(IN_A_NODE, "CUDA IPC"), (ACROSS_NODES, "fabric")])
def test_each_rank_opens_the_others_whole_handle(opened, hosts, way, monkeypatch, caplog):
    with caplog.at_level(logging.INFO, peer_memory.__name__):
        assert available_on_each(hosts, monkeypatch) == [True, True]
    assert opened == [[handle_of(1)], [handle_of(0)]]
    assert way in caplog.text


@pytest.mark.parametrize("call", ["cuMemCreate", "cuMemImportFromShareableHandle"])
def test_one_ranks_failure_sends_all_to_the_general_collectives(opened, call, monkeypatch, caplog):
    working, refusal = getattr(driver, call), (driver.CUresult.CUDA_ERROR_NOT_PERMITTED, None)
    monkeypatch.setattr(driver, call, lambda *given: refusal if local.rank else working(*given))
    with caplog.at_level(logging.INFO, peer_memory.__name__):
        assert available_on_each(ACROSS_NODES, monkeypatch) == [False, False]
    assert f"{call} gave CUDA_ERROR_NOT_PERMITTED on rank 9" in caplog.text
    with pytest.raises(ConfigError, match=f"allreduce_strategy is mnnvl, but .*{call} gave"):
        available_on_each(ACROSS_NODES, monkeypatch, "mnnvl")


@pytest.mark.parametrize("hosts", [IN_A_NODE, ACROSS_NODES])
def test_a_mapping_whose_stores_are_lost_is_an_error_that_names_the_pair(
    opened, memory, hosts, monkeypatch
):
    memory[1][0] = torch.zeros(1024, dtype=torch.int32)
    with pytest.raises(ConfigError, match=r"did not arrive: from rank 9 to rank 8\. "):
        available_on_each(hosts, monkeypatch)
    assert available_on_each(hosts, monkeypatch, "nccl") == [False, False]
