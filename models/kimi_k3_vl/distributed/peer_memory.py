"""Peer memory between processes: CUDA IPC in a node, fabric handles in a wider NVLink domain.

`available` and `connect` are collective, and `allgather` takes one Python object a rank.
Shared buffers stay mapped until the process ends, since a peer may be writing to them at any time.
"""

import ctypes
import logging
import socket
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from kimi_k3_vl.errors import ConfigError

AllGather = Callable[[Any], list[Any]]

_HANDLE_BYTES = 64  # Both kinds of handle have this size.
_PATTERN = 0x4B335A00

logger = logging.getLogger(__name__)


class DriverError(RuntimeError):
    """A CUDA driver call failed."""


def _driver() -> Any:
    from cuda.bindings import driver

    return driver


def _call(name: str, *arguments: Any) -> Any:
    status, *results = getattr(_driver(), name)(*arguments)
    if status:
        raise DriverError(f"{name} gave {status.name}")
    return results[0] if results else None


def _bytes_of(handle: Any) -> bytes:
    """It reads by address, since some versions of the bindings give a handle's content no name."""
    return ctypes.string_at(handle.getPtr(), _HANDLE_BYTES)


class _Ipc:
    name = "CUDA IPC"

    def __init__(self, device: torch.device, size: int) -> None:
        self.address = int(_call("cuMemAlloc", size))
        self.handle = _bytes_of(_call("cuIpcGetMemHandle", self.address))

    def open(self, handle: bytes) -> int:
        theirs = _driver().CUipcMemHandle()
        ctypes.memmove(theirs.getPtr(), handle, _HANDLE_BYTES)
        lazy_peer_access = _driver().CUipcMem_flags.CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS
        return int(_call("cuIpcOpenMemHandle", theirs, lazy_peer_access))


class _Fabric:
    name = "NVLink fabric handles"

    def __init__(self, device: torch.device, size: int) -> None:
        driver = _driver()
        self._kind = driver.CUmemAllocationHandleType.CU_MEM_HANDLE_TYPE_FABRIC
        self._access, wanted = driver.CUmemAccessDesc(), driver.CUmemAllocationProp()
        for location in (self._access.location, wanted.location):
            location.type = driver.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
            location.id = device.index
        self._access.flags = driver.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
        wanted.type = driver.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        wanted.requestedHandleTypes = self._kind
        least = driver.CUmemAllocationGranularity_flags.CU_MEM_ALLOC_GRANULARITY_MINIMUM
        page = _call("cuMemGetAllocationGranularity", wanted, least)
        self._size = -(-size // page) * page
        allocation = _call("cuMemCreate", self._size, wanted, 0)
        self.address = self._map(allocation)
        self.handle = _bytes_of(_call("cuMemExportToShareableHandle", allocation, self._kind, 0))

    def open(self, handle: bytes) -> int:
        return self._map(_call("cuMemImportFromShareableHandle", handle, self._kind))

    def _map(self, allocation: Any) -> int:
        address = _call("cuMemAddressReserve", self._size, 0, 0, 0)
        _call("cuMemMap", address, self._size, 0, allocation, 0)
        _call("cuMemSetAccess", address, self._size, [self._access], 1)
        return int(address)


def available(device: torch.device, rank: int, allgather: AllGather, strategy: str) -> bool:
    """Whether every rank can write to every other's memory. It is tried, and all ranks agree.

    `rank` names this process in messages, and `strategy` is the option `allreduce_strategy`.
    """
    if strategy == "nccl":
        return False
    torch.cuda.synchronize(device)  # The driver's calls need this thread's context.
    transport, ranks = _transport(allgather), allgather(rank)
    words = torch.zeros(len(ranks), dtype=torch.int32, device=device)
    try:
        addresses = _share(transport, device, words.nbytes, allgather, rank)
    except DriverError as error:
        if strategy == "mnnvl":
            raise ConfigError(refusal(f"there is no {transport.name}, as {error}")) from None
        logger.info("Exchanges use general collectives: no %s, as %s", transport.name, error)
        return False
    buffers = [_wrap(address, words) for address in addresses]
    if lost := _lost_stores(buffers, ranks.index(rank), allgather):
        pairs = ", ".join(f"from rank {ranks[a]} to rank {ranks[b]}" for a, b in lost[:8])
        raise ConfigError(
            f"peer memory was mapped through {transport.name}, but {len(lost)} of the trial stores "
            f"did not arrive: {pairs}. Mend the link (PCIe ACS is a common cause), or set "
            "allreduce_strategy to nccl and NCCL_P2P_DISABLE to 1"
        )
    logger.info("Exchanges use peer memory, through %s", transport.name)
    return True


def refusal(cause: str) -> str:
    return f"allreduce_strategy is mnnvl, but {cause}; set it to auto or nccl"


def connect(inbox: Tensor, rank: int, allgather: AllGather) -> list[Tensor]:
    """`Communicator.connect`. `inbox` keeps its content, but moves to memory that can be shared."""
    addresses = _share(_transport(allgather), inbox.device, inbox.nbytes, allgather, rank)
    inboxes = [_wrap(address, inbox) for address in addresses]
    inbox.set_(inboxes[rank].copy_(inbox).untyped_storage(), 0, inbox.shape, inbox.stride())
    torch.cuda.synchronize(inbox.device)
    allgather(None)
    return [theirs[:, rank] for theirs in inboxes]


def _lost_stores(buffers: list[Tensor], own: int, allgather: AllGather) -> list[tuple[int, int]]:
    """Each rank's kernels store a word in every buffer. Returns the (writer, owner) that failed."""
    buffers[own].zero_()
    torch.cuda.synchronize(buffers[own].device)
    allgather(None)
    for buffer in buffers:
        buffer[own : own + 1].fill_(_PATTERN + own)
    torch.cuda.synchronize(buffers[own].device)
    allgather(None)
    return [
        (writer, owner)
        for owner, words in enumerate(allgather(buffers[own].tolist()))
        for writer, word in enumerate(words)
        if word != _PATTERN + writer
    ]


def _wrap(address: int, like: Tensor) -> Tensor:
    """Other ways to wrap an address would place a peer's memory on the peer's device."""
    storage = torch._C._construct_storage_from_data_pointer(address, like.device, like.nbytes)
    return like.new_empty(0).set_(storage).view(like.shape)


def _transport(allgather: AllGather) -> type[_Ipc | _Fabric]:
    return _Ipc if len(set(allgather(socket.gethostname()))) == 1 else _Fabric


def _share(
    transport: type[_Ipc | _Fabric],
    device: torch.device,
    size: int,
    allgather: AllGather,
    rank: int,
) -> list[int]:
    """The address here of each rank's new buffer. If any rank fails, all raise."""
    own, handle, addresses, failure = None, None, [], None
    try:
        own = transport(device, size)
        handle = own.handle
    except DriverError as error:
        failure = str(error)
    handles = allgather(handle)
    if own and all(handles):
        try:
            addresses = [own.address if h == own.handle else own.open(h) for h in handles]
        except DriverError as error:
            failure = str(error)
    for reason in filter(None, allgather(failure and f"{failure} on rank {rank}")):
        raise DriverError(reason)
    return addresses
