"""What is fixed for an engine's life: the model, its split over ranks, and the device."""

from dataclasses import dataclass
from itertools import accumulate, pairwise

from kimi_k3_vl.config.drafter import DrafterConfig
from kimi_k3_vl.config.model import ModelConfig
from kimi_k3_vl.errors import ConfigError

TOKENS_PER_PAGE = 64
TOKENS_AT_ONCE = 8192  # This bounds the scratch of the experts, and of attention's references.
EXPANDED_AT_ONCE = 65536  # MLA's prefill holds keys and values for this many tokens at a time.


@dataclass(frozen=True)
class Mapping:
    """A parallel layout, under TensorRT-LLM's names. `None` is an expert split left unset."""

    tp_size: int = 1
    pp_size: int = 1
    moe_tp_size: int | None = None
    moe_ep_size: int | None = None
    attention_dp: bool = False
    pp_partition: tuple[int, ...] | None = None  # Each stage has this many layers.
    dcp_size: int = 1  # This many consecutive ranks of a stage share one copy of the MLA cache.

    @property
    def world_size(self) -> int:
        return self.tp_size * self.pp_size

    @property
    def expert_split(self) -> tuple[int, int]:
        """(moe_tp, moe_ep). One size implies the other; with neither, experts are not sliced."""
        if self.moe_tp_size is None:
            moe_ep = self.moe_ep_size or self.tp_size
            moe_tp = self.tp_size // moe_ep
        else:
            moe_tp = self.moe_tp_size
            moe_ep = self.moe_ep_size or self.tp_size // moe_tp
        if moe_tp * moe_ep != self.tp_size:
            raise ConfigError(
                f"moe_tensor_parallel_size ({self.moe_tp_size or 'unset'}) times "
                f"moe_expert_parallel_size ({self.moe_ep_size or 'unset'}) must equal "
                f"tensor_parallel_size ({self.tp_size})"
            )
        return moe_tp, moe_ep


@dataclass(frozen=True)
class Stage:
    """A pipeline stage: the consecutive layers that one tensor-parallel group runs."""

    index: int
    layers: range
    is_last: bool

    @property
    def is_first(self) -> bool:
        return self.index == 0

    def __str__(self) -> str:
        return f"stage {self.index} (layers {self.layers.start} to {self.layers.stop - 1})"


@dataclass(frozen=True)
class Deployment:
    config: ModelConfig
    mapping: Mapping
    arch: str  # "cpu", or "sm_" and the compute capability, as in "sm_90"
    dtype: str = "bfloat16"  # of activations; "float32" runs on a CPU only
    kv_dtype: str = "auto"  # The MLA cache is in "fp8", or else in the activations' dtype.
    state_dtype: str = "float32"
    tokens_per_block: int = TOKENS_PER_PAGE
    block_reuse: bool = False
    speculation: str | None = None  # the `decoding_type`
    drafter: DrafterConfig | None = None  # unset in a host that brings its own

    @property
    def stages(self) -> list[Stage]:
        """The layers are split evenly until the memory plan has set `pp_partition`."""
        layers, count = self.config.num_layers, self.mapping.pp_size
        edges = [layers * index // count for index in range(count + 1)]
        if self.mapping.pp_partition:
            edges = list(accumulate(self.mapping.pp_partition, initial=0))
        return [Stage(i, range(*ends), i == count - 1) for i, ends in enumerate(pairwise(edges))]

    def boundary_planes(self, layer: int) -> int:
        """How many hidden vectors a token carries into a stage that begins at `layer`: the normed
        input, the block residuals with the running sum, and the drafter's taps so far."""
        taps = sum(tap < layer for tap in self.drafter.taps) if self.drafter else 0
        return 2 + -(-layer // self.config.attn_res_block_size) + taps


def pages_for(tokens: int) -> int:
    return -(-tokens // TOKENS_PER_PAGE)
