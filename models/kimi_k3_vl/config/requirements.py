"""What the model and its kernels need of a deployment, whichever target runs them. No torch."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

from kimi_k3_vl.config.deployment import TOKENS_PER_PAGE, Deployment, Mapping
from kimi_k3_vl.config.drafter import DrafterConfig
from kimi_k3_vl.config.model import ModelConfig
from kimi_k3_vl.errors import ConfigError

GPU_ARCHS = ("sm_90", "sm_100", "sm_103")
MAX_GPU_RANKS = 32
MXFP4_GROUP = 32  # This many values share a scale, so an expert cannot be cut inside a group.


@dataclass(frozen=True)
class Criterion:
    """One condition on a deployment. `remedy` says what to set when it is not met."""

    setting: str
    value: object
    met: bool
    remedy: str

    def __str__(self) -> str:
        value = str(self.value).lower() if isinstance(self.value, bool) else self.value
        found = f"{self.setting} is {'unset' if value is None else value}"
        return found if self.met else f"{found}; {self.remedy}"


def check(deployment: Deployment) -> None:
    """Raise `ConfigError` unless the generic model can run `deployment`."""
    enforce(criteria(deployment))


def enforce(conditions: Iterable[Criterion]) -> None:
    if unmet := [str(criterion) for criterion in conditions if not criterion.met]:
        raise ConfigError("\n".join(unmet))


def criteria(deployment: Deployment) -> Iterator[Criterion]:
    config, arch = deployment.config, deployment.arch
    on_gpu = arch != "cpu"
    yield Criterion(
        "device",
        arch,
        arch in ("cpu", *GPU_ARCHS),
        f"use a GPU of architecture {' or '.join(GPU_ARCHS)}, or the CPU",
    )
    yield Criterion(
        "quantization",
        config.quantization,
        config.quantization == "mxfp4",
        "use an MXFP4 checkpoint (compressed-tensors, mxfp4-pack-quantized)",
    )
    yield one_of("dtype", deployment.dtype, "bfloat16", *(() if on_gpu else ("float32",)))
    yield one_of("kv_cache_config.dtype", deployment.kv_dtype, "auto", deployment.dtype, "fp8")
    yield one_of("kv_cache_config.mamba_ssm_cache_dtype", deployment.state_dtype, "float32")
    yield one_of("kv_cache_config.tokens_per_block", deployment.tokens_per_block, TOKENS_PER_PAGE)
    if not on_gpu:
        yield _multiple("routed_expert_hidden_size", config.latent_size, MXFP4_GROUP)
    yield _multiple("moe_intermediate_size", config.expert_width, MXFP4_GROUP)
    yield Criterion(
        "v_head_dim",
        config.v_dim,
        config.v_dim <= config.nope_dim + config.rope_dim,
        "use a checkpoint whose values are no wider than its keys",
    )
    yield from _sharding(config, deployment.mapping)
    if on_gpu:
        yield from _kernels(config, deployment.mapping)
    if deployment.drafter:
        yield from _drafter(deployment.drafter, deployment.mapping.tp_size, on_gpu)


def can_split(deployment: Deployment) -> bool:
    """Whether each rank's part of the model is defined, whatever else stands in the way."""
    mapping = replace(deployment.mapping, attention_dp=False)
    drafter = _drafter(deployment.drafter, mapping.tp_size, False) if deployment.drafter else ()
    return all(each.met for each in (*_sharding(deployment.config, mapping), *drafter))


def layout(deployment: Deployment, wanted: Mapping) -> Iterator[Criterion]:
    """A target's conditions on the mapping: it is `wanted`, and cuts the experts evenly."""
    config, mapping = deployment.config, deployment.mapping
    moe_tp, moe_ep = wanted.expert_split
    yield one_of("tensor_parallel_size", mapping.tp_size, wanted.tp_size)
    # The default split is a host's own choice, and hosts differ, so it never selects a target.
    split = _split(mapping) if mapping.moe_tp_size or mapping.moe_ep_size else None
    yield Criterion(
        "expert split",
        f"moe_tp {split[0]}, moe_ep {split[1]}" if split else _as_given(mapping),
        split == (moe_tp, moe_ep),
        f"set moe_tensor_parallel_size to {moe_tp} and moe_expert_parallel_size to {moe_ep}",
    )
    yield _multiple("num_experts", config.num_experts, moe_ep)
    yield _multiple("moe_intermediate_size", config.expert_width, MXFP4_GROUP * moe_tp)


def one_of(setting: str, value: object, *allowed: object) -> Criterion:
    names = " or ".join(str(choice).lower() for choice in allowed)
    return Criterion(setting, value, value in allowed, f"set it to {names}")


def _sharding(config: ModelConfig, mapping: Mapping) -> Iterator[Criterion]:
    layers, stages = config.num_layers, mapping.pp_size
    remedy = f"set it to at most {layers}, the number of layers"
    yield Criterion("pipeline_parallel_size", stages, stages <= layers, remedy)
    if (counts := mapping.pp_partition) is not None:
        yield Criterion(
            "pp_partition",
            list(counts),
            len(counts) == stages and sum(counts) == layers,
            f"give a count of layers for each of the {stages} stages, {layers} in all",
        )
    yield Criterion(
        "decode_context_parallel_size",
        mapping.dcp_size,
        mapping.tp_size % mapping.dcp_size == 0,
        f"set it to a divisor of tensor_parallel_size ({mapping.tp_size})",
    )
    yield one_of("enable_attention_dp", mapping.attention_dp, False)
    for setting, heads in (
        ("linear_attn_config.num_heads", config.kda_heads),
        ("num_attention_heads", config.mla_heads),
    ):
        yield Criterion(
            setting,
            heads,
            heads % mapping.tp_size == 0,
            f"set tensor_parallel_size ({mapping.tp_size}) to a divisor of it",
        )
    if (split := _split(mapping)) is None:
        yield Criterion(
            "expert split",
            _as_given(mapping),
            False,
            "set moe_tensor_parallel_size and moe_expert_parallel_size so that their product is "
            f"tensor_parallel_size ({mapping.tp_size})",
        )
        return
    for setting, size, most, reason in (
        ("moe_tensor_parallel_size", split[0], config.expert_width // MXFP4_GROUP, "32-wide slice"),
        ("moe_expert_parallel_size", split[1], config.num_experts, "expert"),
    ):
        remedy = f"set it to at most {most}, so that each rank holds at least one {reason}"
        yield Criterion(setting, size, size <= most, remedy)


def _kernels(config: ModelConfig, mapping: Mapping) -> Iterator[Criterion]:
    remedy = "the GPU kernels need {}; use another checkpoint, or the CPU"
    for setting, value, built in (
        ("linear_attn_config.head_dim", config.kda_head_dim, 128),
        ("linear_attn_config.short_conv_kernel_size", config.conv_taps, 4),
        ("kv_lora_rank", config.kv_rank, 512),
        ("qk_nope_head_dim", config.nope_dim, 128),
        ("qk_rope_head_dim", config.rope_dim, 64),
        ("v_head_dim", config.v_dim, 128),
    ):
        yield Criterion(setting, value, value == built, remedy.format(built))
    for setting, value, step, most in (
        ("q_lora_rank", config.q_rank, 8, 8192),
        ("hidden_size", config.hidden_size, 128, 16384),
        ("routed_expert_hidden_size", config.latent_size, 128, 16384),
        ("num_experts", config.num_experts, 1, 1024),
        ("num_experts_per_token", config.top_k, 1, 32),
    ):
        rule = f"at most {most}" if step == 1 else f"a multiple of {step}, at most {most}"
        yield Criterion(setting, value, value % step == 0 and value <= most, remedy.format(rule))
    yield Criterion(
        "linear_attn_config.gate_lower_bound",
        config.decay_bound,
        config.decay_bound >= -5,
        remedy.format("at least -5"),
    )
    yield Criterion(
        "tensor_parallel_size",
        mapping.tp_size,
        mapping.tp_size <= MAX_GPU_RANKS,
        f"set it to at most {MAX_GPU_RANKS}, the most that the GPU kernels exchange between",
    )
    if TOKENS_PER_PAGE % mapping.dcp_size:
        remedy = "the GPU kernels share a page evenly; set it to a power of two"
        yield Criterion("decode_context_parallel_size", mapping.dcp_size, False, remedy)


def _drafter(drafter: DrafterConfig, ranks: int, on_gpu: bool) -> Iterator[Criterion]:
    heads, kv_heads, remedy = drafter.heads, drafter.kv_heads, f"set tensor_parallel_size ({ranks})"
    yield Criterion(
        "the drafter's num_attention_heads",
        heads,
        heads % ranks == 0,
        f"{remedy} to a divisor of it",
    )
    yield Criterion(
        "the drafter's num_key_value_heads",
        kv_heads,
        kv_heads % ranks == 0 or ranks % kv_heads == 0,
        f"{remedy} to a divisor or a multiple of it",
    )
    if on_gpu:
        remedy = "the GPU kernels need {}; use another drafter, or the CPU"
        dim, rank = drafter.head_dim, drafter.markov_rank
        yield Criterion("the drafter's head_dim", dim, dim in (64, 128), remedy.format("64 or 128"))
        yield Criterion(
            "the drafter's markov_rank", rank, rank % 8 == 0, remedy.format("a multiple of 8")
        )


def _multiple(setting: str, value: int, step: int) -> Criterion:
    remedy = f"use a checkpoint in which it is a multiple of {step}"
    return Criterion(setting, value, value % step == 0, remedy)


def _split(mapping: Mapping) -> tuple[int, int] | None:
    try:
        return mapping.expert_split
    except ConfigError:
        return None


def _as_given(mapping: Mapping) -> str | None:
    if mapping.moe_tp_size is None and mapping.moe_ep_size is None:
        return None
    return f"moe_tp {mapping.moe_tp_size or 'unset'}, moe_ep {mapping.moe_ep_size or 'unset'}"
