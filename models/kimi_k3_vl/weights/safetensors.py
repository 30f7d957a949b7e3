"""Reading parts of stored tensors: on several threads, through a bounded amount of host memory.

Files are read with `pread` and never mapped, since a mapping keeps every touched page resident.
"""

import collections
import functools
import json
import math
import os
import weakref
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from kimi_k3_vl.weights.locate import shard_paths

# An index slices the leading axes with a step of one, and () takes the whole tensor.
Index = tuple[slice, ...]

DTYPE_NAMES = {torch.bfloat16: "BF16", torch.float32: "F32", torch.uint8: "U8"}
THREADS = 8

_PIECE_BYTES = 2 << 20  # One read takes this much of a file.
_UPLOAD_BYTES = 32 << 20  # One copy to a GPU takes this much.
_UPLOADS_IN_FLIGHT = 4


class CheckpointError(ValueError):
    """A checkpoint that does not hold what its config describes."""


class ShardFile:
    def __init__(self, path: Path) -> None:
        self.path, self._descriptor = path, os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self._descriptor)

    def read_into(self, out: np.ndarray, offset: int) -> None:
        rest = out.data.cast("B")
        while rest:
            try:
                count = os.preadv(self._descriptor, [rest], offset)
            except OSError as error:
                raise CheckpointError(f"cannot read {self.path}: {error.strerror}") from None
            if not count:
                raise CheckpointError(f"{self.path} was cut short while it was being read")
            rest, offset = rest[count:], offset + count


class FileTensor(NamedTuple):
    dtype: str
    shape: tuple[int, ...]
    file: ShardFile
    offset: int

    def read_into(self, out: np.ndarray, rows: range, columns: Index) -> None:
        """`out` is the part's bytes, with a last axis for those of one element."""
        shape = len(rows), *self.shape[1:], out.shape[-1]
        whole = out if out.shape == shape else np.empty(shape, np.uint8)
        self.file.read_into(whole, self.offset + rows.start * math.prod(shape[1:]))
        if whole is not out:
            out[:] = whole[:, *columns]


class HostTensor:
    """A tensor or a lazy safetensors slice that the host has opened."""

    def __init__(self, source: Any) -> None:
        self._source = source
        if isinstance(source, Tensor):
            self.dtype = DTYPE_NAMES.get(source.dtype, str(source.dtype))
            self.shape = tuple(source.shape)
        else:
            self.dtype, self.shape = source.get_dtype(), tuple(source.get_shape())

    def read_into(self, out: np.ndarray, rows: range, columns: Index) -> None:
        out[:] = _bytes_of(self._source[rows.start : rows.stop, *columns].detach().cpu()).numpy()


Stored = FileTensor | HostTensor


def open_folder(directory: Path) -> dict[str, Stored]:
    """Reads the shards' headers only."""
    tensors: dict[str, Stored] = {}
    paths = shard_paths(directory)
    if paths == [directory / "model.safetensors"] and not paths[0].exists():
        raise CheckpointError(
            f"{directory} holds neither model.safetensors.index.json nor model.safetensors"
        )
    for path in paths:
        for name, tensor in _header(path):
            if tensors.setdefault(name, tensor) is not tensor:
                raise CheckpointError(f"{name} is in {path.name} and in an earlier shard")
    return tensors


def read_parts(tensors: Sequence[Stored], index: Index, out: Tensor) -> None:
    """Fills `out[i]` with `tensors[i][index]`. They have one shape, and `out`'s dtype."""
    if out.is_meta or not out.numel():
        return
    shape = tensors[0].shape
    rows = range(shape[0])[index[0] if index else slice(None)]
    piece_rows = max(1, _PIECE_BYTES // (math.prod(shape[1:]) * out.itemsize))

    def fill(host: np.ndarray, first: int) -> None:
        """Reads into `host` from row `first` on, as if the tensors were concatenated."""
        pieces, done = [], 0
        while done < len(host):
            tensor, row = divmod(first + done, len(rows))
            part = rows[row : row + min(piece_rows, len(host) - done)]
            pieces.append((tensors[tensor], host[done : done + len(part)], part))
            done += len(part)

        def read(share: int, shares: int) -> None:
            for tensor, place, part in pieces[share::shares]:
                tensor.read_into(place, part, index[1:])

        threads = min(THREADS, len(host) // piece_rows)
        if threads > 1:
            list(_pool().map(read, range(threads), [threads] * threads))
        else:
            read(0, 1)

    target = _bytes_of(out.flatten(0, 1))
    if out.device.type == "cpu":
        return fill(target.numpy(), 0)
    # Uploads are asynchronous, so reading the next piece overlaps the copy of the last one.
    uploads: collections.deque[torch.cuda.Event] = _uploads(out.device)
    step = max(1, _UPLOAD_BYTES // target[0].numel())
    for first in range(0, len(target), step):
        if len(uploads) == _UPLOADS_IN_FLIGHT:
            uploads.popleft().synchronize()
        place = target[first : first + step]
        host = torch.empty(place.shape, dtype=torch.uint8, device="cpu", pin_memory=True)
        fill(host.numpy(), first)
        place.copy_(host, non_blocking=True)
        uploads.append(torch.cuda.current_stream(out.device).record_event())


@functools.cache
def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(THREADS, "read-weights")


@functools.cache
def _uploads(device: torch.device) -> collections.deque[torch.cuda.Event]:
    return collections.deque()


def _bytes_of(x: Tensor) -> Tensor:
    return x[..., None].view(torch.uint8)


def _header(path: Path) -> Iterator[tuple[str, FileTensor]]:
    try:
        with safe_open(path, framework="numpy"), path.open("rb") as stream:
            # The library has validated the header, but does not tell where a tensor lies.
            header = json.loads(stream.read(int.from_bytes(stream.read(8), "little")))
            file, start = ShardFile(path), stream.tell()
    except (OSError, SafetensorError) as error:
        raise CheckpointError(f"cannot read {path}: {error}") from None
    header.pop("__metadata__", None)
    for name, entry in header.items():
        offset = start + entry["data_offsets"][0]
        yield name, FileTensor(entry["dtype"], tuple(entry["shape"]), file, offset)
