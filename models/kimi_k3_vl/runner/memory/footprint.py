"""The bytes that each part of one rank takes, from the configs alone. Imports no torch.

Weights, slots and pages are exact. The rest are upper estimates.
"""

import math

from kimi_k3_vl.config.cache import LSE_COLUMNS, MAX_ABSORBED_TOKENS, MAX_SHARDED_APPENDS, CacheSpec
from kimi_k3_vl.config.deployment import (
    EXPANDED_AT_ONCE,
    TOKENS_AT_ONCE,
    TOKENS_PER_PAGE,
    Deployment,
    Stage,
)
from kimi_k3_vl.config.graphs import batch_sizes, token_buckets
from kimi_k3_vl.config.options import Options
from kimi_k3_vl.config.requirements import MXFP4_GROUP
from kimi_k3_vl.config.thresholds import MAX_WIDE_TOKENS, one_shot_rows
from kimi_k3_vl.config.vision import VisionConfig

_FP32 = 4
_MXFP4_BLOCK_BYTES = MXFP4_GROUP // 2 + 1
_GRAPH_BYTES_A_LAYER = 160 << 10  # The driver keeps this much for a layer's launches in one graph.
_SAMPLER_COPIES = 6  # Gathering, masking, scoring and returning the logits take this many copies.
_KDA_COPIES = (
    12  # A prefilled row's projections, operands and output are this many of its channels.
)
_SAMPLING_MODES = 3  # The last stage has a graph for each way of choosing among drafts.
_MULTIPROCESSORS = 148  # No supported GPU has more.
_TOWER_SPAN = 4096  # This many patches pass through a block's projections together.


class Footprint:
    """It describes the rank of a stage that holds the most. Without a stage, it takes all
    layers."""

    def __init__(
        self, deployment: Deployment, stage: Stage | None = None, max_concurrency: int | None = None
    ) -> None:
        self._max_concurrency = max_concurrency
        config = self._config = deployment.config
        self.stage = stage = stage or Stage(0, range(config.num_layers), True)
        self.cache, self._deployment = CacheSpec.of(deployment, stage), deployment
        self._ranks, self._drafter = deployment.mapping.tp_size, deployment.drafter
        self._item = _FP32 if deployment.dtype == "float32" else 2
        self._kda_heads = config.kda_heads // self._ranks
        self._mla_heads = config.mla_heads // self._ranks
        self._latents = config.q_rank + config.kv_rank + config.rope_dim
        moe_tp, moe_ep = deployment.mapping.expert_split
        self._experts = math.ceil(config.num_experts / moe_ep)
        self._expert_blocks = math.ceil(config.expert_width // MXFP4_GROUP / moe_tp)

    def weights(self) -> int:
        config, hidden, stage = self._config, self._config.hidden_size, self.stage
        dense_layers = len(range(stage.layers.start, min(config.dense_layers, stage.layers.stop)))
        embeds = stage.is_first or (stage.is_last and self._drafter is not None)
        ends = (
            embeds * config.vocab_size
            + stage.is_first
            + stage.is_last * self._share(config.vocab_size)
        )
        return (
            self._item * hidden * ends
            + len(stage.layers) * 2 * hidden * (_FP32 + self._item)
            + self.cache.kda_layers * self._kda()
            + self.cache.mla_layers * self._mla()
            + dense_layers * self._mlp(config.dense_width)
            + (len(stage.layers) - dense_layers) * self._moe()
        )

    def workspaces(self) -> int:
        """The buffers of the decode path's exchanges."""
        config = self._config
        shares = sum(map(self._share, (config.vocab_size, config.latent_size, config.num_experts)))
        gathered = self._ranks * (_FP32 * shares + self._item * self._share(self._latents))
        reduced = 2 * self._reduction(config.hidden_size) + self._reduction(config.latent_size)
        drafting = 3 * self._reduction(config.hidden_size) if self.drafter() else 0
        if self.cache.dcp_size > 1:
            gathered += self._item * config.mla_heads * self._exchanged_a_head()
        return MAX_WIDE_TOKENS * gathered + reduced + drafting

    def drafter(self) -> int:
        """Its weights. It has no embedding or head of its own."""
        if not (drafter := self._drafter) or not self.stage.is_last:
            return 0
        hidden, dim = drafter.hidden_size, drafter.head_dim
        heads, kv_heads = drafter.local_heads(self._ranks)
        # The rows of keys and values are held twice, and each layer has two norms.
        rows = 2 * dim * (heads + 2 * kv_heads) + 3 * self._share(drafter.mlp_width) + 2
        return self._item * (
            len(drafter.windows) * (rows * hidden + 2 * dim)
            + (self._share(len(drafter.taps) * hidden) + 2) * hidden
            + (drafter.vocab_size + self._share(drafter.vocab_size)) * drafter.markov_rank
        )

    def activations(self, tokens: int, requests: int) -> int:
        """The peak of a step, with its sampling."""
        config = self._config
        rows = tokens if tokens <= MAX_WIDE_TOKENS else math.ceil(tokens / self._ranks)
        bank = self._item * rows * (config.num_attn_res_blocks + 4) * config.hidden_size
        each = self._item * (config.hidden_size + 3 * config.latent_size)
        each += 2 * _FP32 * (config.latent_size + config.num_experts)
        routed = config.top_k * (config.latent_size + MXFP4_GROUP * self._expert_blocks)
        kda = tokens * _KDA_COPIES * self._kda_heads * config.kda_head_dim
        scratch = self._item * max(min(tokens, TOKENS_AT_ONCE) * routed, kda)
        scratch = max(scratch, self._mla_scratch(tokens, requests))
        if self._drafter:
            each += self._item * len(self._drafter.taps) * config.hidden_size
        return bank + tokens * each + scratch + self._in_flight(rows) + self._sampling(requests)

    def graphs(self, options: Options, requests: int, shared_gpu: bool) -> int:
        """Each keeps its launches. They share the activations of the largest."""
        settings, layers = options.cuda_graph_config, len(self.stage.layers)
        sizes = batch_sizes(settings, requests)
        buckets = token_buckets(settings, options.max_num_tokens, shared_gpu)
        count, tokens = len(sizes) + len(buckets), max([0, *sizes, *buckets])
        if self._drafter and sizes:
            drafting = self._drafting_requests(requests)
            count += len(batch_sizes(settings, drafting)) * (
                _SAMPLING_MODES if self.stage.is_last else 1
            )
            tokens = max(tokens, drafting * self._drafter.lookahead)
        if not tokens:
            return 0
        # Sampling runs inside a graph only when it has drafts.
        shared = self.activations(tokens, requests if self._drafter else 0)
        return count * layers * _GRAPH_BYTES_A_LAYER + shared + self._logits(max([0, *sizes]))

    def tower(self, vision: VisionConfig) -> int:
        width, inner = vision.width, vision.heads * vision.head_dim
        block = width * (2 + 4 * inner + 2 * vision.mlp_width)
        embedding = width * (3 * vision.patch**2 + math.prod(vision.table_shape) + 1)
        projector = 4 * width * (4 * width + vision.text_width) + vision.text_width
        return self._item * (embedding + vision.num_layers * block + projector)

    def image(self, vision: VisionConfig, patches: int) -> int:
        """The peak of encoding one image."""
        inner = vision.heads * vision.head_dim
        projected = vision.width + vision.text_width // 4  # four patches make a token
        kept = max(4 * vision.width, 2 * (vision.width + inner), projected)
        passing = 8 * max(vision.mlp_width, 2 * inner, 3 * vision.patch**2)
        return self._item * (patches * kept + min(patches, _TOWER_SPAN) * passing)

    def _mla_scratch(self, tokens: int, requests: int) -> int:
        """The larger of the two forms of attention. However short the step, the expanded form may
        hold keys and values for a whole span, and either form splits its keys into several waves
        of blocks, each of which leaves fp32 sums for a tile of query rows."""
        config, heads = self._config, self._mla_heads
        queries = heads * (config.nope_dim + config.rope_dim)
        own = tokens * (config.q_rank + queries + 2 * heads * config.v_dim)
        keys = EXPANDED_AT_ONCE * (heads * (config.nope_dim + config.v_dim) + config.rope_dim)
        rows = max(heads * (tokens + 128 * min(requests, 64)), 8 * _MULTIPROCESSORS * 128)
        expanded = self._item * keys + _FP32 * rows * (config.v_dim + 8)
        rows, copies = heads * tokens, self._item * config.kv_rank
        if (ranks := self.cache.dcp_size) > 1:
            # A span's pages are held as they are sent, gathered and ordered, and merged in fp32.
            span = EXPANDED_AT_ONCE + tokens + 2 * TOKENS_PER_PAGE * self._ranks
            expanded += span * self.cache.token_bytes * 5 // 2 + 2 * _FP32 * rows * config.v_dim
            # The group's heads attend for fewer tokens, whose rows are copied for the exchanges.
            drafts = (
                self._drafting_requests(requests) * self._drafter.drafts if self._drafter else 0
            )
            most = MAX_SHARDED_APPENDS * MAX_ABSORBED_TOKENS + requests + drafts
            rows, copies = (
                ranks * heads * min(tokens, most),
                2 * self._item * self._exchanged_a_head(),
            )
        sums = rows + 64 * (requests + 3 * _MULTIPROCESSORS)
        absorbed = copies * rows + _FP32 * sums * (config.kv_rank + 1)
        return self._item * own + max(expanded, absorbed)

    def _exchanged_a_head(self) -> int:
        """Over a sharded cache, a query goes out and a latent comes back with its log-sum-exp."""
        return 2 * self._config.kv_rank + self._config.rope_dim + LSE_COLUMNS

    def _drafting_requests(self, requests: int) -> int:
        assert self._drafter
        by_default = max(1, MAX_WIDE_TOKENS // (self._drafter.drafts + 1))
        return min(requests, self._max_concurrency or by_default)

    def _in_flight(self, rows: int) -> int:
        """The boundary's buffer on the way in, and a copy for each step that is on its way out."""
        deployment, stage = self._deployment, self.stage
        planes = 0 if stage.is_first else deployment.boundary_planes(stage.layers.start)
        if not stage.is_last:
            planes += (1 + deployment.mapping.pp_size) * deployment.boundary_planes(
                stage.layers.stop
            )
        return self._item * planes * rows * self._config.hidden_size

    def _sampling(self, requests: int) -> int:
        """With a drafter, this counts the records of drafts, which wait on every stage."""
        rows, records = requests, 0
        if self._drafter:
            verified = self._drafting_requests(requests) * self._drafter.lookahead
            copies = 1 if self.stage.is_last else 1 + self._deployment.mapping.pp_size
            rows, records = rows + verified, copies * verified * self.cache.record_bytes
        return records + self.stage.is_last * _SAMPLER_COPIES * self._logits(rows)

    def _kda(self) -> int:
        config, heads, dim = self._config, self._kda_heads, self._config.kda_head_dim
        rows = _round_up(4 * heads * dim + dim + heads, 8) + heads * dim
        vectors = heads * dim * (3 * config.conv_taps + 1) + heads + dim
        return self._item * (rows * config.hidden_size + heads * dim * dim) + _FP32 * vectors

    def _mla(self) -> int:
        config, heads = self._config, self._mla_heads
        rows = self._share(self._latents) + 2 * heads * config.v_dim
        queries = config.q_rank * (1 + heads * (config.nope_dim + config.rope_dim))
        keys_and_values = config.kv_rank * (1 + heads * (config.nope_dim + config.v_dim))
        return self._item * (rows * config.hidden_size + queries + keys_and_values)

    def _mlp(self, width: int) -> int:
        return self._item * 3 * self._share(width) * self._config.hidden_size

    def _moe(self) -> int:
        config, latent = self._config, self._share(self._config.latent_size)
        rows = 2 * latent + self._share(config.num_experts)
        blocks = 3 * self._experts * self._expert_blocks * config.latent_size
        return (
            self._item * (rows * config.hidden_size + latent)
            + _FP32 * config.num_experts
            + self._mlp(config.shared_width)
            + _MXFP4_BLOCK_BYTES * blocks
        )

    def _reduction(self, width: int) -> int:
        """A one-shot sum sends whole rows to every rank, and a two-shot sum sends shares twice."""
        rows = one_shot_rows(self._item * width, self._ranks)
        shares = 2 * MAX_WIDE_TOKENS * self._share(width) if rows < MAX_WIDE_TOKENS else 0
        return self._item * self._ranks * (rows * width + shares)

    def _logits(self, rows: int) -> int:
        return _FP32 * rows * self._config.vocab_size

    def _share(self, width: int) -> int:
        return _round_up(width, 8 * self._ranks) // self._ranks


def _round_up(size: int, step: int) -> int:
    return -(-size // step) * step
