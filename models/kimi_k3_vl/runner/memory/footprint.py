"""The bytes that each part of one rank takes, from the configs alone. Imports no torch.

Weights, slots and pages are exact. The rest are upper estimates.
"""

import math

from kimi_k3_vl.config.deployment import TOKENS_AT_ONCE, TOKENS_PER_PAGE, Deployment
from kimi_k3_vl.config.options import CudaGraphConfig
from kimi_k3_vl.config.requirements import MXFP4_GROUP
from kimi_k3_vl.config.vision import VisionConfig

_FP32 = 4
_MXFP4_BLOCK_BYTES = MXFP4_GROUP // 2 + 1
_SMALL_ROWS, _WIDE_ROWS = 8, 64  # of the targets' two sets of exchanges
_GRAPH_BYTES_A_LAYER = 160 << 10  # what the driver keeps for a layer's launches in one graph
_SAMPLER_COPIES = 16  # of the logits: sorting them and summing in fp64 is the worst case
_RECORD_PLANES = 6  # what a KDA layer keeps of a verified row, for each channel
_KDA_COPIES = 12  # of a prefilled row's channels: its projections, its chunk's operands, its output
_TOWER_SPAN = 4096  # patches that pass through a block's projections together


class Footprint:
    """Of the rank that holds the most."""

    def __init__(self, deployment: Deployment) -> None:
        config = self._config = deployment.config
        self._ranks, self._drafter = deployment.mapping.tp_size, deployment.drafter
        self._item = _FP32 if deployment.dtype == "float32" else 2
        self._kda_heads = config.kda_heads // self._ranks
        self._mla_heads = config.mla_heads // self._ranks
        self._kda_layers = sum(config.is_kda)
        self._mla_layers = config.num_layers - self._kda_layers
        self._latents = config.q_rank + config.kv_rank + config.rope_dim
        moe_tp, moe_ep = deployment.mapping.expert_split
        self._experts = math.ceil(config.num_experts / moe_ep)
        self._expert_blocks = math.ceil(config.expert_width // MXFP4_GROUP / moe_tp)

    def weights(self) -> int:
        config, hidden = self._config, self._config.hidden_size
        dense_layers = min(config.dense_layers, config.num_layers)
        return (
            self._item * hidden * (config.vocab_size + 1 + self._share(config.vocab_size))
            + config.num_layers * 2 * hidden * (_FP32 + self._item)
            + self._kda_layers * self._kda()
            + self._mla_layers * self._mla()
            + dense_layers * self._mlp(config.dense_width)
            + (config.num_layers - dense_layers) * self._moe()
        )

    def slot(self) -> int:
        """One request's state and convolution window in every KDA layer."""
        dim, taps = self._config.kda_head_dim, self._config.conv_taps
        parts = dim * _FP32, 3 * (taps - 1) * self._item
        return self._kda_layers * sum(_round_up(self._kda_heads * dim * p, 16) for p in parts)

    def page(self) -> int:
        """The rows of every MLA layer, and the drafter's keys and values."""
        row = max(1, self._mla_layers) * (self._config.kv_rank + self._config.rope_dim)
        if drafter := self._drafter:
            row += len(drafter.windows) * 2 * drafter.local_heads(self._ranks)[1] * drafter.head_dim
        return TOKENS_PER_PAGE * row * self._item

    def workspaces(self) -> int:
        """The buffers of the decode path's exchanges."""
        config = self._config
        shares = sum(map(self._share, (config.vocab_size, config.latent_size, config.num_experts)))
        gathered = self._ranks * (_FP32 * shares + self._item * self._share(self._latents))
        reduced = 2 * self._reduction(config.hidden_size) + self._reduction(config.latent_size)
        drafting = 3 * self._reduction(config.hidden_size) if self._drafter else 0
        return (_SMALL_ROWS + _WIDE_ROWS) * gathered + reduced + drafting

    def drafter(self) -> int:
        """Its weights. It has no embedding or head of its own."""
        if not (drafter := self._drafter):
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
        rows = tokens if tokens <= _WIDE_ROWS else math.ceil(tokens / self._ranks)
        bank = self._item * rows * (config.num_attn_res_blocks + 4) * config.hidden_size
        each = self._item * (config.hidden_size + 3 * config.latent_size)
        each += 2 * _FP32 * (config.latent_size + config.num_experts)
        routed = config.top_k * (config.latent_size + MXFP4_GROUP * self._expert_blocks)
        # Attention may expand a whole span of cached tokens, however short the step.
        expanded = self._mla_heads * (config.nope_dim + config.rope_dim + config.v_dim)
        span = TOKENS_AT_ONCE * (2 * config.kv_rank + expanded)
        attention = tokens * _KDA_COPIES * self._kda_heads * config.kda_head_dim + span
        scratch = self._item * max(min(tokens, TOKENS_AT_ONCE) * routed, attention)
        verifying = 0
        if drafter := self._drafter:
            each += self._item * len(drafter.taps) * config.hidden_size
            record = _RECORD_PLANES * _FP32 * self._kda_heads * config.kda_head_dim
            rows = requests * drafter.lookahead
            verifying = rows * self._kda_layers * record + self._logits(2 * rows)
        return bank + tokens * each + scratch + verifying + _SAMPLER_COPIES * self._logits(requests)

    def graphs(self, settings: CudaGraphConfig | None, requests: int) -> int:
        """Each keeps its launches and its logits. They share the activations of the largest."""
        if settings is None or settings.batch_sizes == []:
            return 0
        sizes = settings.batch_sizes
        rows = min(requests, max(sizes or [settings.max_batch_size or _WIDE_ROWS]))
        count = len(sizes) if sizes else min(rows, 8) + rows // 8
        each = _GRAPH_BYTES_A_LAYER * self._config.num_layers + self._logits(rows)
        if self._drafter:  # Each size has a second graph, which verifies and drafts.
            return 2 * count * each + self.activations(rows * self._drafter.lookahead, rows)
        return count * each + self.activations(rows, 0)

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
        """A small step sends whole rows to every rank, and a wide one sends shares twice."""
        return (
            self._item * self._ranks * (_SMALL_ROWS * width + 2 * _WIDE_ROWS * self._share(width))
        )

    def _logits(self, rows: int) -> int:
        return _FP32 * rows * self._config.vocab_size

    def _share(self, width: int) -> int:
        return _round_up(width, 8 * self._ranks) // self._ranks


def _round_up(size: int, step: int) -> int:
    return -(-size // step) * step
