"""Absorbed MLA attention of a few tokens a request over the paged cache, with values and gate."""

from typing import Any

import torch
from torch import Tensor

from kimi_k3_vl.batch import MlaCache
from kimi_k3_vl.ops.core.launch import multiprocessors, run_cuda
from kimi_k3_vl.ops.core.op import Cell, Op, RandomInputs
from kimi_k3_vl.ops.mla.paging import (
    WHOLE,
    example_paging,
    new_tokens,
    paged_attention,
    require_paged,
    row_slices,
)
from kimi_k3_vl.ops.mla.splits import attend_splits, gated_values

_RAGGED = {"lengths": [700, 11, 4100, 64, 129], "contexts": (33, 11, 70), "each": 3, "heads": 6}


class MlaDecode(Op):
    """`absorbed` [tokens, heads, kv_rank] and `q_pe` [tokens, heads, rope_dim] are the two parts
    of the queries of each request's last tokens. The leading requests have `contexts` tokens, and
    the others all have as many. `v_up` is [heads, v_dim, kv_rank]. Returns [tokens, heads * v_dim],
    in `out` if that is given.

    With `portable`, Hopper runs the `mma.sync` form that Blackwell always does. The kernel reads
    all but this step's rows before its predecessor ends.
    """

    MUTATES = ("out",)
    RMS_ULPS = 2  # The kernel also rounds the attention weights.
    CELLS = (
        Cell("the real step", lengths=[1024], heads=6),
        Cell("lengths around a page's end", lengths=[1, 63, 64, 65, 700, 2049, 5, 128], heads=6),
        Cell("a long context", lengths=[131072 + 3], heads=6),
        Cell("the widest step", lengths=list(range(200, 2120, 15)), heads=6),
        Cell("more requests than multiprocessors", lengths=list(range(1, 450, 3)), heads=6),
        Cell("one long context among short ones", lengths=[3] * 40 + [50_001, 70], heads=12),
        Cell("long contexts, in several waves", lengths=[16_001] * 39 + [70], heads=12),
        Cell("drafts, which attend causally", lengths=[8, 67, 1030], heads=6, each=8),
        Cell("drafts that fill part of a tile", lengths=[1027], heads=3, each=7),
        Cell("drafts in the real step", lengths=[1024], heads=6, each=8),
        Cell("drafts in several narrow tiles", lengths=[16_001, 3], heads=7, each=3),
        Cell("drafts at 12 heads, in long splits", lengths=[40_003, 8, 9_217], heads=12, each=8),
        Cell("the longest block of drafts", lengths=[140], heads=6, each=16),
        Cell("one draft, across a page's end", lengths=[65, 2, 30_000], heads=6, each=2),
        Cell("one head a rank", lengths=[90, 3], heads=1, each=3),
        Cell("all the heads on one rank", lengths=[3000, 1], heads=96),
        Cell("short appends, and then drafts", **_RAGGED),
        Cell("an append of several waves", lengths=[9_000], contexts=(250,), heads=12),
        Cell("Blackwell's form", lengths=[30_001, 12], heads=12, each=8, portable=True),
        Cell("FP8", lengths=[1, 64, 65, 60_001], heads=6, fp8=True),
        Cell("FP8, at 12 heads", lengths=[1, 64, 65, 60_001], heads=12, fp8=True),
        Cell("FP8, with drafts", lengths=[8, 67, 60_001], heads=6, each=8, fp8=True),
        Cell("FP8, in Blackwell's form", fp8=True, portable=True, **_RAGGED),
        Cell("12 heads", lengths=[300, 20], heads=12),
    )

    def launch(
        self, absorbed: Tensor, q_pe: Tensor, gate: Tensor, v_up: Tensor, scale: float,
        cache: MlaCache, page_table: Tensor, kv_lens: Tensor, contexts: tuple[int, ...] = (),
        out: Tensor | None = None, portable: bool = False,
    ) -> Tensor:  # fmt: skip
        sums, lse = attend_splits(
            absorbed, q_pe, scale, cache, page_table, kv_lens, contexts, WHOLE, portable
        )
        out, sms = gate.new_empty(gate.shape) if out is None else out, multiprocessors(gate.device)
        run_cuda("mla_output", gate.device, sums, lse, kv_lens, contexts, v_up, gate, out, sms)
        return out

    def reference(
        self, absorbed: Tensor, q_pe: Tensor, gate: Tensor, v_up: Tensor, scale: float,
        cache: MlaCache, page_table: Tensor, kv_lens: Tensor, contexts: tuple[int, ...] = (),
        out: Tensor | None = None, portable: bool = False,
    ) -> Tensor:  # fmt: skip
        queries, rank = scale * torch.cat([absorbed, q_pe], -1).float(), absorbed.shape[2]
        each = row_slices(new_tokens(contexts, len(kv_lens), len(queries)))
        latents = [
            paged_attention(
                queries[rows].transpose(0, 1), cache, pages, length, lambda x: (x, x[:, :rank])
            )[0]
            for rows, pages, length in zip(each, page_table, kv_lens.tolist(), strict=True)
        ]
        return gated_values(torch.cat(latents, 1), gate, v_up, out)

    def is_valid(
        self, absorbed: Tensor, q_pe: Tensor, gate: Tensor, v_up: Tensor, scale: float,
        cache: MlaCache, page_table: Tensor, kv_lens: Tensor, contexts: tuple[int, ...] = (),
        *_: Any, **__: Any,
    ) -> None:  # fmt: skip
        require_paged(cache, page_table, kv_lens, contexts, len(absorbed))

    def example(
        self, draw: RandomInputs, lengths: list[int], heads: int, each: int = 1,
        contexts: tuple[int, ...] = (), fp8: bool = False, portable: bool = False,
    ) -> dict[str, Any]:  # fmt: skip
        tokens = sum(contexts) + each * (len(lengths) - len(contexts))
        return {
            "absorbed": draw.normal(tokens, heads, 512),
            "q_pe": draw.normal(tokens, heads, 192)[..., 128:],
            "gate": draw.normal(tokens, 8 + heads * 128)[:, 8:],
            "v_up": draw.matrix(heads, 128, 512),
            "scale": 192**-0.5,
            **example_paging(draw, lengths, fp8),
            "contexts": contexts,
            "portable": portable,
        }


mla_decode = MlaDecode()
