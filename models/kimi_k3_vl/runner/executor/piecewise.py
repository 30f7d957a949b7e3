"""Piecewise CUDA graphs, of steps that hold prompts.

Only attention depends on how a step's tokens divide into requests. So the forward pass is captured
for a padded number of tokens, in the pieces between its attention calls. A replay alternates those
pieces with eager attention over the real rows, and padding rows touch no cache.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from kimi_k3_vl.batch import Attention, Batch, Caches, KdaCache, MlaCache, Padding
from kimi_k3_vl.layers.output import ModelOutput
from kimi_k3_vl.runner.executor.graphs import CAPTURE_MODE, Graphs

Outputs = dict[int, ModelOutput]  # There is one for each rank of the stage in this process.


@dataclass(frozen=True)
class _Break:
    attention: Attention
    rank: int
    layer: int
    inputs: list[Tensor]
    out: Tensor


class PiecewiseGraph:
    def __init__(
        self, graphs: Graphs, forward: Callable[[Batch], Outputs], batch: Batch, real_rows: Tensor,
        caches: Mapping[int, Caches],
    ) -> None:  # fmt: skip
        """`batch` is one prompt of the padded length, and `forward` runs it on `caches`."""
        places = {id(c): (r, layer) for r, each in caches.items() for layer, c in enumerate(each)}
        self._pieces: list[torch.cuda.CUDAGraph] = []
        self._breaks: list[_Break] = []

        def begin() -> None:
            self._pieces.append(torch.cuda.CUDAGraph())
            self._pieces[-1].capture_begin(graphs.pool, capture_error_mode=CAPTURE_MODE)

        def cut(attention: Attention, cache: KdaCache | MlaCache, *inputs: Tensor) -> Tensor:
            self._pieces[-1].capture_end()
            # Attention leaves padding rows as they were, and loopback sums them with real rows. So
            # all layers and buckets share one buffer for each width, which starts as zeros.
            (rank, layer), width = places[id(cache)], attention.out_proj.shape[1]
            out = graphs.static_rows((rank, width), inputs[0], width)
            borrowed = list(map(_borrow, inputs))
            self._breaks.append(_Break(attention, rank, layer, borrowed, out))
            begin()
            return out

        graphs.warm_up(lambda: iter([forward(batch)]))
        with torch.cuda.stream(graphs.stream):
            begin()
            outputs = forward(replace(batch, padding=Padding(real_rows, cut)))
            self._pieces[-1].capture_end()
        self._outputs = {
            rank: replace(each, hidden=_borrow(each.hidden), aux_hidden=_borrow(each.aux_hidden))
            for rank, each in outputs.items()
        }

    def replay(self, batch: Batch, caches: Mapping[int, Caches]) -> Outputs:
        """The outputs end in padding rows, and are valid until another graph's replay."""
        rows = batch.num_tokens
        for piece, call in zip(self._pieces, self._breaks, strict=False):
            piece.replay()
            inputs = [x[:rows] for x in call.inputs]
            call.attention.attend(
                *inputs, batch, caches[call.rank][call.layer], out=call.out[:rows]
            )
        self._pieces[-1].replay()
        return self._outputs


def _borrow(x: Tensor) -> Tensor:
    """A view that does not keep its memory from the graphs' pool, so that later layers and other
    graphs reuse it. A replay has the same values there at the same moment as the capture had."""
    storage = x.untyped_storage()
    alias = torch._C._construct_storage_from_data_pointer(
        storage.data_ptr(), x.device, storage.nbytes()
    )
    return torch.empty(0, dtype=x.dtype, device=x.device).set_(
        alias, x.storage_offset(), x.shape, x.stride()
    )
