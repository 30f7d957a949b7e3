"""A DFlash or DSpark drafter: it reads the target's taps, and proposes a block in one pass."""

import functools

import torch
import torch.nn.functional as F
from torch import Tensor

from kimi_k3_vl.batch import Batch
from kimi_k3_vl.config.deployment import TOKENS_PER_PAGE, Deployment
from kimi_k3_vl.config.drafter import DrafterConfig
from kimi_k3_vl.distributed.backends.loopback import Loopback
from kimi_k3_vl.distributed.communicator import Communicator
from kimi_k3_vl.distributed.exchange import OneShot
from kimi_k3_vl.layers.aux_hidden import AuxLayers
from kimi_k3_vl.ops.comm.lamport import Inbox, share_of
from kimi_k3_vl.ops.core import build as kernel_cache
from kimi_k3_vl.ops.core.launch import recording
from kimi_k3_vl.ops.core.maths import linear_fp32
from kimi_k3_vl.ops.moe.situ import situ
from kimi_k3_vl.ops.norm.add_norm import add_norm
from kimi_k3_vl.ops.norm.embed_norm import embed_norm
from kimi_k3_vl.ops.spec.accept import accept
from kimi_k3_vl.ops.spec.draft_append import Rope, draft_append
from kimi_k3_vl.ops.spec.draft_attend import draft_attend
from kimi_k3_vl.ops.spec.draft_paging import DraftCache, DraftRows
from kimi_k3_vl.ops.spec.global_argmax import Argmax, global_argmax
from kimi_k3_vl.ops.spec.local_argmax import CANDIDATE_WIDTH, local_argmax
from kimi_k3_vl.weights.checkpoint import WeightSource
from kimi_k3_vl.weights.drafter import DrafterLayer, DrafterShard
from kimi_k3_vl.weights.shard import pad_to
from kimi_k3_vl.weights.synthetic import SyntheticWeights

_NO_CLAMPS = 2.0**20, 2.0**20  # with which SiTU is SwiGLU


class Drafter:
    """One rank's part, for at most `requests` at once. Building it and running it are collective.

    `embedding` and `head` are the target's. A target overrides `project` and `reduce`.
    """

    def __init__(
        self, config: DrafterConfig, weights: WeightSource, comm: Communicator, embedding: Tensor,
        head: Tensor, requests: int,
    ) -> None:  # fmt: skip
        self.config, self.comm, self.embedding, self.head = config, comm, embedding, head
        self.taps = AuxLayers(config.taps, config.mixture)
        shard, device = DrafterShard(config, weights, comm, head), head.device
        names = [f"layers.{index}" for index in range(len(config.windows))]
        self.fc, self.hidden_norm = (
            shard.shard_padded("fc", axis=1),
            shard.replicated("hidden_norm"),
        )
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

    def project(self, site: str, x: Tensor, weight: Tensor, fp32: bool = False) -> Tensor:
        return linear_fp32(x, weight) if fp32 else F.linear(x, weight)

    def reduce(self, site: str, x: Tensor, weight: Tensor) -> Inbox:
        """Parts that add up to every rank's product."""
        return Inbox.of(self.comm.all_reduce(F.linear(x, weight)))

    def context(self, features: Tensor) -> Tensor:
        share = self.fc.shape[1]
        mine = features[:, self.comm.rank * share :][:, :share]
        mine = mine if mine.shape[1] == share else pad_to(mine, share, 1)
        return add_norm(self.reduce("fc", mine, self.fc), None, self.hidden_norm, self.config.eps)

    def write_context_kv(
        self, features: Tensor, batch: Batch, cache: DraftCache, starts: Tensor
    ) -> None:
        """Caches all rows of a step, in which each request began at its entry of `starts`."""
        projected = self.project("context_kv", self.context(features), self.context_kv)
        projected = projected.view(len(features), len(self.layers), -1, self.config.head_dim)
        groups = [(slice(request, request + 1), rows) for request, rows, _ in batch.contexts()]
        if batch.num_contexts < len(starts):
            groups.append((slice(batch.num_contexts, None), slice(batch.num_ctx_tokens, None)))
        for requests, rows in groups:
            places = DraftRows(batch.page_table[requests], starts[requests])
            draft_append(
                projected[rows], self.head_norms, self.config.eps, self.rope, cache, places
            )

    def block(self, anchors: Tensor, cache: DraftCache, rows: DraftRows) -> Tensor:
        """The normed output of each request's anchor and masks.

        Their keys and values pass through the cache, where the context's later replace them.
        """
        config, eps = self.config, self.config.eps
        ids = torch.cat([anchors[:, None], self._masks[: len(anchors)]], 1).flatten()
        residual = self.head.new_empty(len(ids), config.hidden_size)
        norms = [*(layer.input_norm for layer in self.layers), self.norm]
        x = embed_norm(ids, self.embedding, norms[0], eps, residual)
        for index, (layer, attention_window) in enumerate(
            zip(self.layers, config.windows, strict=True)
        ):
            own, head_norms = cache.layer(index), self.head_norms[index : index + 1]
            qkv = self.project("qkv", x, layer.qkv).view(len(x), 1, -1, config.head_dim)
            queries = draft_append(qkv, head_norms, eps, self.rope, own, rows)
            heads = draft_attend(queries, own, rows, attention_window).flatten(1)
            x = add_norm(self.reduce("out", heads, layer.out_proj), residual, layer.mlp_norm, eps)
            inner = situ(self.project("gate_up", x, layer.gate_up), _NO_CLAMPS)
            x = add_norm(self.reduce("down", inner, layer.down), residual, norms[index + 1], eps)
        return x

    def draft(self, anchors: Tensor, cache: DraftCache, rows: DraftRows) -> Tensor:
        """int32 [requests, 1 + drafts]: each anchor, and the greedy drafts that follow it."""
        config, requests = self.config, len(anchors)
        slots = slice(config.first_slot, config.first_slot + config.drafts)
        logits = self.project("head", self.block(anchors, cache, rows), self.head, fp32=True)
        if self.markov is None:
            drafts = self.argmax(logits).ids.view(requests, -1)[:, slots]
            return torch.cat([anchors[:, None], drafts], 1)
        table, readout = self.markov
        chain, previous = [anchors], table.index_select(0, anchors)
        for turn, base in enumerate(logits.unflatten(0, (requests, -1))[:, slots].unbind(1)):
            bias = self.project("markov", previous, readout, fp32=True)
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


def cache_shape(config: DrafterConfig, ranks: int) -> tuple[int, ...]:
    """Of one page."""
    return len(config.windows), config.local_heads(ranks)[1], 2, TOKENS_PER_PAGE, config.head_dim


def drafter_kernels(
    drafter_class: type[Drafter], deployment: Deployment, peer_memory: bool
) -> set[kernel_cache.Kernel]:
    """What a cycle launches beside the target's step, found by running it on the meta device."""
    config, ranks = deployment.drafter, deployment.mapping.tp_size
    assert config
    like = torch.empty(0, dtype=torch.bfloat16, device="meta")
    embedding = like.new_empty(config.vocab_size, config.hidden_size)
    head = like.new_empty(share_of(config.vocab_size, ranks), config.hidden_size)
    weights, comm = SyntheticWeights(deployment.config), Loopback(ranks, peer_memory)
    drafter = drafter_class(config, weights, comm, embedding, head, requests=9)
    cache = DraftCache(like.new_empty(1, *cache_shape(config, ranks)), 1)
    with recording() as launched:
        for requests in (1, 9):  # the most rows for a GEMV lie between these
            column = like.new_empty(requests, dtype=torch.int32)
            ids = drafter.draft(column, cache, DraftRows(column[:, None], column))
            accept(ids, ids, column)
            batch = Batch(column, (1,) * requests, (), column, column[:, None], column)
            features = like.new_empty(requests, len(config.taps) * config.hidden_size)
            drafter.write_context_kv(features, batch, cache, column)
    return set(launched)


@functools.cache
def load_drafter_kernels(
    drafter_class: type[Drafter], deployment: Deployment, peer_memory: bool
) -> None:
    kernels = drafter_kernels(drafter_class, deployment, peer_memory)
    kernel_cache.build(kernels, deployment.arch)
    for kernel in kernels:
        kernel_cache.load(kernel, deployment.arch)
