"""Embedding lookup with the first layer's input norm."""

from typing import Any

import torch
from torch import Tensor

from kimi_k3_vl.ops.core.launch import run_cuda
from kimi_k3_vl.ops.core.maths import rms_norm
from kimi_k3_vl.ops.core.op import Cell, Op, RandomInputs, require


class EmbedNorm(Op):
    """Writes `table[ids]` to `embedded` [tokens, hidden], and returns its norm."""

    MUTATES = ("embedded",)
    CELLS = (
        Cell("the real table, past 2^31 bytes", tokens=8, vocab=163840, hidden=7168),
        Cell("one token", tokens=1, vocab=512, hidden=7168),
        Cell("the narrowest model, in a wide step", tokens=64, vocab=100, hidden=128),
    )

    def launch(
        self, ids: Tensor, table: Tensor, norm: Tensor, eps: float, embedded: Tensor
    ) -> Tensor:
        normed = torch.empty_like(embedded)
        run_cuda("embed_norm", ids.device, ids, table, norm, eps, embedded, normed)
        return normed

    def reference(
        self, ids: Tensor, table: Tensor, norm: Tensor, eps: float, embedded: Tensor
    ) -> Tensor:
        return rms_norm(embedded.copy_(table[ids]), norm, eps)

    def is_valid(self, ids: Tensor, table: Tensor, *_: Any, **__: Any) -> None:
        require(((ids >= 0) & (ids < len(table))).all(), "a token id is outside the vocabulary")

    def example(self, draw: RandomInputs, tokens: int, vocab: int, hidden: int) -> dict[str, Any]:
        return {
            "ids": draw.integers(vocab * 9 // 10, vocab, tokens, dtype=torch.int32),
            "table": draw.normal(vocab, hidden),
            "norm": draw.normal(hidden),
            "eps": 1e-5,
            "embedded": draw.normal(tokens, hidden),
        }


embed_norm = EmbedNorm()
