"""A DFlash or DSpark drafter: it reads the target's taps, and proposes a block in one pass."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from kimi_k3_vl.batch import Batch
from kimi_k3_vl.config.drafter import DrafterConfig
from kimi_k3_vl.distributed.communicator import Communicator
from kimi_k3_vl.distributed.exchange import OneShot
from kimi_k3_vl.ops.comm.lamport import Inbox
from kimi_k3_vl.ops.core.maths import linear_fp32
from kimi_k3_vl.ops.moe.situ import situ
from kimi_k3_vl.ops.norm.add_norm import add_norm
from kimi_k3_vl.ops.norm.embed_norm import embed_norm
from kimi_k3_vl.ops.spec.draft_append import Rope, draft_append
from kimi_k3_vl.ops.spec.draft_attend import draft_attend
from kimi_k3_vl.ops.spec.draft_paging import DraftCache, DraftRows
from kimi_k3_vl.ops.spec.global_argmax import Argmax, global_argmax
from kimi_k3_vl.ops.spec.local_argmax import CANDIDATE_WIDTH, local_argmax
from kimi_k3_vl.weights.checkpoint import WeightSource
from kimi_k3_vl.weights.drafter import DrafterLayer, DrafterShard
from kimi_k3_vl.weights.shard import pad_to

_NO_CLAMPS = 2.0**20, 2.0**20  # with which SiTU is SwiGLU


@dataclass(frozen=True)
class Products:
    """The drafter's matrix products on the generic path. Each call names its site."""

    comm: Communicator

    def project(self, site: str, x: Tensor, weight: Tensor, fp32: bool = False) -> Tensor:
        return linear_fp32(x, weight) if fp32 else F.linear(x, weight)

    def reduce(self, site: str, x: Tensor, weight: Tensor) -> Inbox:
        """Parts that add up to the sum of every rank's product."""
        return Inbox.of(self.comm.all_reduce(F.linear(x, weight)))


class Drafter:
    """One rank's part, for at most `requests` at once. Building it and running it are collective.

    `embedding` and `head` are the target's. A target overrides `classify`, and chooses its
    tilings by `arch`.
    """

    def __init__(
        self, config: DrafterConfig, weights: WeightSource, comm: Communicator, embedding: Tensor,
        head: Tensor, requests: int, arch: str = "cpu",
    ) -> None:  # fmt: skip
        self.config, self.comm, self.embedding, self.head = config, comm, embedding, head
        self.arch = arch
        shard, device = DrafterShard(config, weights, comm.rank, comm.size, head), head.device
        names = [f"layers.{index}" for index in range(len(config.windows))]
        self.fc = shard.shard_padded("fc", axis=1)
        self.hidden_norm = shard.replicated("hidden_norm")
        self.layers = [DrafterLayer.load(shard, name) for name in names]
        self.norm = shard.replicated("norm")
        self.head_norms = torch.stack(
            [shard.replicated(f"{name}.self_attn.{part}_norm") for name in names for part in "qk"]
        ).unflatten(0, (-1, 2))
        # A copy, so that one product gives the context's keys and values in every layer.
        queries = config.local_heads(comm.size)[0] * config.head_dim
        self.context_kv = torch.cat([layer.qkv[queries:] for layer in self.layers])
        self.markov: tuple[Tensor, Tensor] | None = None
        if config.markov_rank:
            self.markov = (
                shard.replicated("markov_head.markov_w1"),
                shard.shard_padded("markov_head.markov_w2"),
            )
        self.rope = Rope(torch.tensor(config.frequencies, device=device), config.amplitude)
        self._masks = torch.full(
            (requests, config.block - 1), config.mask_token, dtype=torch.int32, device=device
        )
        # Two, since no exchange may follow itself.
        self._candidates = [
            OneShot(comm, requests * config.lookahead, CANDIDATE_WIDTH, torch.float32, device)
            for _ in range(2)
        ]

    def classify(self, rows: int) -> Products:
        """How a pass over this many rows multiplies. Each pass asks once."""
        return Products(self.comm)

    def context(self, products: Products, aux_hidden: Tensor) -> Tensor:
        share = self.fc.shape[1]
        mine = aux_hidden[:, self.comm.rank * share :][:, :share]
        mine = mine if mine.shape[1] == share else pad_to(mine, share, 1)
        summed = products.reduce("fc", mine, self.fc)
        return add_norm(summed, None, self.hidden_norm, self.config.eps)

    def write_context_kv(
        self, aux_hidden: Tensor, batch: Batch, cache: DraftCache, starts: Tensor
    ) -> None:
        """Caches all rows of a step, in which each request began at its entry of `starts`."""
        products = self.classify(len(aux_hidden))
        projected = products.project(
            "context_kv", self.context(products, aux_hidden), self.context_kv
        )
        projected = projected.view(len(aux_hidden), len(self.layers), -1, self.config.head_dim)
        groups = [(slice(request, request + 1), rows) for request, rows, _ in batch.contexts()]
        if batch.num_contexts < len(starts):
            groups.append((slice(batch.num_contexts, None), slice(batch.num_ctx_tokens, None)))
        for requests, rows in groups:
            places = DraftRows(batch.page_table[requests], starts[requests])
            draft_append(
                projected[rows], self.head_norms, self.config.eps, self.rope, cache, places
            )

    def block(
        self, products: Products, anchors: Tensor, cache: DraftCache, rows: DraftRows
    ) -> Tensor:
        """The normed output of each request's anchor and masks.

        Their keys and values pass through the cache, where the context's later replace them.
        """
        config, eps = self.config, self.config.eps
        ids = torch.cat([anchors[:, None], self._masks[: len(anchors)]], 1).flatten()
        residual = self.head.new_empty(len(ids), config.hidden_size)
        norms = [*(layer.input_norm for layer in self.layers), self.norm]
        x = embed_norm(ids, self.embedding, norms[0], eps, residual)
        for index, (layer, window) in enumerate(zip(self.layers, config.windows, strict=True)):
            own, head_norms = cache.layer(index), self.head_norms[index : index + 1]
            qkv = products.project("qkv", x, layer.qkv).view(len(x), 1, -1, config.head_dim)
            queries = draft_append(qkv, head_norms, eps, self.rope, own, rows)
            heads = draft_attend(queries, own, rows, window).flatten(1)
            x = add_norm(
                products.reduce("out", heads, layer.out_proj), residual, layer.mlp_norm, eps
            )
            inner = situ(products.project("gate_up", x, layer.gate_up), _NO_CLAMPS)
            x = add_norm(
                products.reduce("down", inner, layer.down), residual, norms[index + 1], eps
            )
        return x

    def draft(self, anchors: Tensor, cache: DraftCache, rows: DraftRows) -> Tensor:
        """int32 [requests, 1 + drafts]: each anchor, and the greedy drafts that follow it."""
        config, requests = self.config, len(anchors)
        slots = slice(config.first_slot, config.first_slot + config.drafts)
        products = self.classify(requests * config.block)
        hidden = self.block(products, anchors, cache, rows)
        logits = products.project("head", hidden, self.head, fp32=True)
        if self.markov is None:
            drafts = self.argmax(logits).ids.view(requests, -1)[:, slots]
            return torch.cat([anchors[:, None], drafts], 1)
        (table, readout), products = self.markov, self.classify(requests)
        chain, previous = [anchors], table.index_select(0, anchors)
        for turn, base in enumerate(logits.unflatten(0, (requests, -1))[:, slots].unbind(1)):
            bias = products.project("markov", previous, readout, fp32=True)
            ids, _, embedded = self.argmax(base, bias, table, turn)
            assert embedded is not None
            chain, previous = [*chain, ids], embedded
        return torch.stack(chain, 1)

    def argmax(
        self, logits: Tensor, bias: Tensor | None = None, table: Tensor | None = None, turn: int = 0
    ) -> Argmax:
        """Over the whole vocabulary, from each rank's share. `turn` counts consecutive calls."""
        exchange, first_id = self._candidates[turn % 2], self.comm.rank * logits.shape[1]
        local_argmax(logits, bias, first_id, self.config.vocab_size, exchange.outbox)
        return global_argmax(exchange.gathered(len(logits)), table)
