"""Absorbed MLA attention of a few tokens a request over the paged cache, with values and gate."""

from typing import Any

import torch
from torch import Tensor

from kimi_k3_vl.batch import MlaCache
from kimi_k3_vl.ops.core.launch import multiprocessors, run_cuda
from kimi_k3_vl.ops.core.op import Cell, Op, RandomInputs
from kimi_k3_vl.ops.mla.paging import by_row, example_paging, places, require_paged

_HEADS_PER_BLOCK = 8  # the columns of one mma


class MlaDecode(Op):
    """`absorbed` [tokens, heads, kv_rank] and `q_pe` [tokens, heads, rope_dim] are the two parts
    of the queries of each request's last tokens, of which all have as many. `v_up` is
    [heads, v_dim, kv_rank]. Returns [tokens, heads * v_dim].
    """

    RMS_ULPS = 2  # The kernel also rounds the attention weights.
    note = "Reads all but this step's rows before its predecessor ends."
    CELLS = (
        Cell("the real step", lengths=[1024], heads=6),
        Cell("lengths around a page's end", lengths=[1, 63, 64, 65, 700, 2049, 5, 128], heads=6),
        Cell("a long context", lengths=[131072 + 3], heads=6),
        Cell("the widest step", lengths=list(range(200, 1160, 15)), heads=6),
        Cell("drafts, which attend causally", lengths=[8, 67, 1030], heads=6, each=8),
        Cell("the longest block of drafts", lengths=[140], heads=6, each=16),
        Cell("one head a rank", lengths=[90, 3], heads=1),
        Cell("more heads than a block holds", lengths=[300, 20], heads=12),
    )

    def launch(
        self, absorbed: Tensor, q_pe: Tensor, gate: Tensor, v_up: Tensor, scale: float,
        cache: MlaCache, page_table: Tensor, kv_lens: Tensor,
    ) -> Tensor:  # fmt: skip
        (requests, heads, rank), device = absorbed.shape, absorbed.device
        blocks = requests * -(-heads // _HEADS_PER_BLOCK)
        splits = max(1, min(multiprocessors(device) // blocks, page_table.shape[1]))
        sums = torch.empty(requests, heads, splits, rank, dtype=torch.float32, device=device)
        lse = sums.new_empty(requests, heads, splits)
        out = gate.new_empty(gate.shape)
        run_cuda(
            "mla_attend", device, absorbed, q_pe, scale, cache.pages, cache.page_offset,
            page_table, kv_lens, sums, lse,
        )  # fmt: skip
        run_cuda("mla_output", device, sums, lse, kv_lens, v_up, gate, out)
        return out

    def reference(
        self, absorbed: Tensor, q_pe: Tensor, gate: Tensor, v_up: Tensor, scale: float,
        cache: MlaCache, page_table: Tensor, kv_lens: Tensor,
    ) -> Tensor:  # fmt: skip
        queries, latents = torch.cat([absorbed, q_pe], -1).float(), []
        page_table, kv_lens = by_row(page_table, kv_lens, len(queries))
        for query, pages, length in zip(queries, page_table, kv_lens.tolist(), strict=True):
            rows = cache.pages[places(cache, pages, 0, length)].float()
            latents.append((query @ rows.T * scale).softmax(-1) @ rows[:, : absorbed.shape[2]])
        values = torch.einsum("thc,hvc->thv", torch.stack(latents), v_up.float())
        return values.flatten(1).to(gate.dtype) * gate.sigmoid()

    def is_valid(
        self, absorbed: Tensor, q_pe: Tensor, gate: Tensor, v_up: Tensor, scale: float,
        cache: MlaCache, page_table: Tensor, kv_lens: Tensor,
    ) -> None:  # fmt: skip
        require_paged(cache, page_table, kv_lens, len(absorbed))

    def example(
        self, draw: RandomInputs, lengths: list[int], heads: int, each: int = 1
    ) -> dict[str, Any]:
        requests = each * len(lengths)
        return {
            "absorbed": draw.normal(requests, heads, 512),
            "q_pe": draw.normal(requests, heads, 192)[..., 128:],
            "gate": draw.normal(requests, 8 + heads * 128)[:, 8:],
            "v_up": draw.matrix(heads, 128, 512),
            "scale": 192**-0.5,
            **example_paging(draw, lengths),
        }


mla_decode = MlaDecode()
