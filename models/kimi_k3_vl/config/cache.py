"""The shapes and sizes of one rank's caches. The hosts, dry run and memory plan read them."""

import math
from dataclasses import dataclass

from kimi_k3_vl.config.deployment import TOKENS_PER_PAGE, Deployment, Stage

RECORD_PLANES = 6  # KDA records a verified row's raw q, k and v, its key, decay and innovation.
LSE_COLUMNS = 8  # Between ranks, this many values after a latent carry its log-sum-exp.
MAX_ABSORBED_TOKENS = 176  # From this many new tokens on, MLA's expanded form is always faster.
MAX_SHARDED_APPENDS = 4  # Over a sharded cache, this many prompts are absorbed together.
_ALIGNMENT = 16
_FP32 = 4
_ITEM_BYTES = {"float32": 4, "bfloat16": 2, "float8_e4m3fn": 1}


@dataclass(frozen=True)
class CacheSpec:
    """A slot holds a request's state and convolution window in each KDA layer of the stage. A page
    holds 64 tokens' latents in each MLA layer, and on the last stage the drafter's keys and values.
    """

    is_kda: tuple[bool, ...]
    dtype: str  # The KDA state and the records are float32 whatever this is.
    page_dtype: str  # This is MLA's alone: the drafter's pages are in `dtype`.
    state: tuple[int, int, int]  # heads, value, key
    conv: tuple[int, int]  # channels, taps - 1
    record: tuple[int, int]  # planes, channels
    page: tuple[int, int]  # this rank's tokens, latent and shared key
    dcp_size: int  # This many ranks share the 64 tokens of a page.
    draft_page: tuple[int, ...]  # layers, heads, key and value, tokens, head width

    @classmethod
    def of(cls, deployment: Deployment, stage: Stage | None = None) -> "CacheSpec":
        """Without a stage, it describes all layers."""
        config, drafter, ranks = deployment.config, deployment.drafter, deployment.mapping.tp_size
        stage = stage or Stage(0, range(config.num_layers), True)
        heads, dim = config.kda_heads // ranks, config.kda_head_dim
        dcp_size = deployment.mapping.dcp_size
        draft_page: tuple[int, ...] = (0,)
        if drafter and stage.is_last:
            kv_heads = drafter.local_heads(ranks)[1]
            draft_page = len(drafter.windows), kv_heads, 2, TOKENS_PER_PAGE, drafter.head_dim
        return cls(
            is_kda=config.is_kda[stage.layers.start : stage.layers.stop],
            dtype=deployment.dtype,
            page_dtype="float8_e4m3fn" if deployment.kv_dtype == "fp8" else deployment.dtype,
            state=(heads, dim, dim),
            conv=(3 * heads * dim, config.conv_taps - 1),
            record=(RECORD_PLANES, heads * dim),
            page=(-(-TOKENS_PER_PAGE // dcp_size), config.kv_rank + config.rope_dim),
            dcp_size=dcp_size,
            draft_page=draft_page,
        )

    @property
    def kda_layers(self) -> int:
        return sum(self.is_kda)

    @property
    def mla_layers(self) -> int:
        return len(self.is_kda) - self.kda_layers

    @property
    def page_stride(self) -> int:
        """A page table counts single layers' pages, so its entries are multiples of this."""
        return max(1, self.mla_layers)

    @property
    def itemsize(self) -> int:
        return _ITEM_BYTES[self.dtype]

    @property
    def conv_offset(self) -> int:
        """In a layer's part of a slot, the window begins at this byte, after the state."""
        return _aligned(math.prod(self.state) * _FP32)

    @property
    def kda_layer_bytes(self) -> int:
        return self.conv_offset + _aligned(math.prod(self.conv) * self.itemsize)

    @property
    def slot_bytes(self) -> int:
        return self.kda_layers * self.kda_layer_bytes

    @property
    def token_bytes(self) -> int:
        """A token takes this much in one MLA layer, on a rank that holds it."""
        return self.page[1] * _ITEM_BYTES[self.page_dtype]

    @property
    def page_bytes(self) -> int:
        latents = self.mla_layers * self.page[0] * self.token_bytes
        return latents + math.prod(self.draft_page) * self.itemsize

    @property
    def page_format(self) -> str:
        """How the MLA cache is held, for people to read."""
        holders = f"sharded over {self.dcp_size} ranks" if self.dcp_size > 1 else "on every rank"
        return f"{self.page_dtype}, {holders}"

    @property
    def record_bytes(self) -> int:
        """What one verified row leaves in all KDA layers until it is accepted or dropped."""
        return self.kda_layers * math.prod(self.record) * _FP32


def _aligned(size: int) -> int:
    return -(-size // _ALIGNMENT) * _ALIGNMENT
