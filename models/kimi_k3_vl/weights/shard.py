"""Reading one rank's slices of the published tensors."""

import logging
import time
from collections.abc import Callable, Iterator, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from kimi_k3_vl.config.deployment import Deployment
from kimi_k3_vl.config.requirements import MXFP4_GROUP
from kimi_k3_vl.ops.comm.lamport import share_of
from kimi_k3_vl.ops.moe.mxfp4 import Experts, to_blocks
from kimi_k3_vl.weights.checkpoint import WeightSource
from kimi_k3_vl.weights.columns import Group, read_columns
from kimi_k3_vl.weights.manifest import mxfp4_tensors, text_tensors

_EXPERT_WEIGHTS_AT_ONCE = 1 << 28  # This bounds the scratch memory of repacking.
_REPORT_SECONDS = 5.0

logger = logging.getLogger(__name__)


class Shard:
    """Names are given without the checkpoint's prefix. bf16 tensors take the activations' dtype.

    Slicing columns is collective, so the ranks of a group must read their tensors in one order.
    """

    def __init__(
        self, deployment: Deployment, source: WeightSource, comm: Group, device: torch.device
    ) -> None:
        self.config, self.device = deployment.config, device
        self.rank, self.size = comm.rank, comm.size
        self.dcp_size = deployment.mapping.dcp_size
        self.dtype: torch.dtype = getattr(torch, deployment.dtype)
        self._source, self._comm = source, comm
        self._progress = _Progress()
        self._table = {entry[0]: entry[1:] for entry in text_tensors(self.config, experts=False)}
        moe_tp, moe_ep = deployment.mapping.expert_split
        self.experts = _part(self.config.num_experts, self.rank % moe_ep, moe_ep)
        groups = _part(self.config.expert_width // MXFP4_GROUP, self.rank // moe_ep, moe_tp)
        self._expert_slice = range(groups.start * MXFP4_GROUP, groups.stop * MXFP4_GROUP)
        self._moe_tp, self._moe_ep = moe_tp, moe_ep

    def with_progress(self, layers: range) -> Iterator[int]:
        """Yields the layers to load, while the group's first rank logs how far it has come."""
        for done, layer in enumerate(layers):
            if done and self.rank == 0 and self.device.type != "meta":
                self._progress.report(done, len(layers))
            yield layer

    def replicated(self, name: str, *index: slice) -> Tensor:
        """`index` slices either the rows or, after a slice of all rows, the columns."""
        name = self.config.tensor_prefix + name
        shape, stored = self._table[name]
        if len(index) == len(shape) == 2:
            source, comm = self._source, self._comm
            tensor = read_columns(source, comm, [name], shape, self.device, stored, index[1])[0]
        else:
            tensor = self._source.read(name, shape, self.device, stored, index)
        return self._progress.count(tensor.to(self.dtype) if stored == torch.bfloat16 else tensor)

    def shard_heads(self, name: str, axis: int = 0) -> Tensor:
        """This rank's heads, along an axis that the ranks divide exactly."""
        part = _part(self._length(name, axis), self.rank, self.size)
        return self.replicated(name, *[slice(None)] * axis, slice(part.start, part.stop))

    def shard_padded(self, *names: str, axis: int = 0) -> Tensor:
        lengths = {name: self._length(name, axis) for name in names}
        return read_share(self.replicated, lengths, axis, self.rank, self.size)

    def read_experts(self, name: str) -> Experts:
        latent, width = self.config.latent_size, self.config.expert_width
        at_once = max(1, _EXPERT_WEIGHTS_AT_ONCE * self._moe_tp // (latent * width))
        # Every rank must read as many experts, so one that has fewer reads its last one twice.
        ids = [*self.experts, self.experts[-1]][: -(-self.config.num_experts // self._moe_ep)]
        whole: list[Tensor] = []
        for start in range(0, len(ids), at_once):
            names = [f"{self.config.tensor_prefix}{name}.{i}" for i in ids[start : start + at_once]]
            gate, up = (self._rows(names, matrix, width, latent) for matrix in ("w1", "w3"))
            down = self._columns(names, "w2", latent, width)
            batch = Experts.from_blocks(torch.stack([gate, up], 1), down)
            parts = batch.gate_up, batch.down
            whole = whole or [x.new_empty(len(self.experts), *x.shape[1:]) for x in parts]
            for stack, part in zip(whole, parts, strict=True):
                place = stack[start : start + at_once]
                place.copy_(self._progress.count(part[: len(place)]))
        return Experts(*whole)

    def _rows(self, experts: Sequence[str], matrix: str, height: int, width: int) -> Tensor:
        index, parts = (slice(self._expert_slice.start, self._expert_slice.stop),), []
        for suffix, shape, stored in mxfp4_tensors(matrix, height, width):
            names = [f"{expert}.{suffix}" for expert in experts]
            parts.append(self._source.read_stack(names, shape, self.device, stored, index))
        return to_blocks(*parts)

    def _columns(self, experts: Sequence[str], matrix: str, height: int, width: int) -> Tensor:
        source, comm, inner, parts = self._source, self._comm, self._expert_slice, []
        for suffix, shape, stored in mxfp4_tensors(matrix, height, width):
            names, packing = [f"{expert}.{suffix}" for expert in experts], width // shape[1]
            columns = slice(inner.start // packing, inner.stop // packing)
            parts.append(
                read_columns(source, comm, names, shape, self.device, stored, columns, self._moe_ep)
            )
        return to_blocks(*parts)

    def _length(self, name: str, axis: int) -> int:
        return self._table[self.config.tensor_prefix + name][0][axis]


class _Progress:
    """Counts the bytes that a rank has kept, and logs them every few seconds."""

    def __init__(self) -> None:
        self._bytes = 0
        self._start = self._reported = time.monotonic()

    def count(self, tensor: Tensor) -> Tensor:
        self._bytes += tensor.nbytes
        return tensor

    def report(self, done: int, layers: int) -> None:
        if (now := time.monotonic()) - self._reported > _REPORT_SECONDS:
            self._reported, seconds, gigabytes = now, now - self._start, self._bytes / 1e9
            logger.info(
                "rank 0 has read %d of %d layers, %.1f GB at %.2f GB/s; about %.0f s are left",
                done, layers, gigabytes, gigabytes / seconds, seconds * (layers - done) / done,
            )  # fmt: skip


def read_share(
    read: Callable[..., Tensor], lengths: dict[str, int], axis: int, rank: int, ranks: int
) -> Tensor:
    """A rank's `share_of` the named tensors laid end to end, with zeros past the last."""
    share = share_of(sum(lengths.values()), ranks)
    start, pieces = rank * share, []
    for name, length in lengths.items():
        low, high = (min(max(edge, 0), length) for edge in (start, start + share))
        pieces.append(read(name, *[slice(None)] * axis, slice(low, high)))
        start -= length
    return pad_to(torch.cat(pieces, axis), share, axis)


def pad_to(x: Tensor, length: int, axis: int = 0) -> Tensor:
    return F.pad(x, (0, 0) * (x.ndim - 1 - axis) + (0, length - x.shape[axis]))


def _part(count: int, index: int, parts: int) -> range:
    return range(count * index // parts, count * (index + 1) // parts)
