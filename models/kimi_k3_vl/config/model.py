"""The text model's dimensions, read from a checkpoint's `config.json`. Imports no torch."""

import json
import math
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field

from kimi_k3_vl.config.schema import Count, Natural, Positive, Schema, refusal
from kimi_k3_vl.errors import ConfigError

ARCHITECTURES = ("KimiK3ForConditionalGeneration", "KimiLinearForCausalLM")


class _LinearAttention(Schema):
    num_heads: Count
    head_dim: Count
    short_conv_kernel_size: Annotated[Count, Field(ge=2)]
    gate_lower_bound: Annotated[float, Field(strict=True, lt=0, allow_inf_nan=False)]
    kda_layers: list[Count]  # Both lists count from 1.
    full_attn_layers: list[Count]
    use_full_rank_gate: Literal[True] = True


class _Text(Schema):
    vocab_size: Count
    hidden_size: Count
    num_hidden_layers: Count
    max_position_embeddings: Count
    eos_token_id: Any = None
    rms_norm_eps: Positive
    attn_res_block_size: Count
    linear_attn_config: _LinearAttention
    num_attention_heads: Count
    q_lora_rank: Count
    kv_lora_rank: Count
    qk_nope_head_dim: Count
    qk_rope_head_dim: Count
    v_head_dim: Count
    first_k_dense_replace: Natural
    intermediate_size: Count
    num_experts: Count
    num_experts_per_token: Count
    num_shared_experts: Count
    routed_expert_hidden_size: Count
    moe_intermediate_size: Count
    routed_scaling_factor: Positive
    activation_situ_beta: Positive
    activation_situ_linear_beta: Positive
    hidden_act: Literal["situ"] = "situ"
    mla_use_nope: Literal[True] = True
    mla_use_output_gate: Literal[True] = True
    latent_moe_use_norm: Literal[True] = True
    moe_renormalize: Literal[True] = True
    moe_router_activation_func: Literal["sigmoid"] = "sigmoid"
    topk_method: Literal["noaux_tc"] = "noaux_tc"
    num_expert_group: Literal[1] = 1
    topk_group: Literal[1] = 1
    moe_layer_freq: Literal[1] = 1
    num_nextn_predict_layers: Literal[0] = 0
    tie_word_embeddings: Literal[False] = False


class _Mxfp4Weights(Schema):
    group_size: Literal[32] = 32
    num_bits: Literal[4] = 4
    symmetric: Literal[True] = True


class _Mxfp4Group(Schema):
    weights: _Mxfp4Weights | None = None
    input_activations: None = None


class _Mxfp4(Schema):
    config_groups: dict[str, _Mxfp4Group] | None = None
    kv_cache_scheme: None = None


def read_json(path: Path) -> dict[str, Any]:
    """A JSON object in UTF-8, UTF-16 or UTF-32, with or without a byte order mark."""
    try:
        content = json.loads(path.read_bytes())
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(content, dict):
        raise ConfigError(f"{path} must hold a JSON object, not {type(content).__name__}")
    return content


@dataclass(frozen=True)
class ModelConfig:
    architecture: str
    quantization: str  # "mxfp4", "none", or the checkpoint's own name for another scheme
    tensor_prefix: str
    vocab_size: int
    hidden_size: int
    max_positions: int
    eos_token_ids: tuple[int, ...]
    eps: float
    attn_res_block_size: int
    is_kda: tuple[bool, ...]  # one entry a layer; the others are MLA
    kda_heads: int
    kda_head_dim: int
    conv_taps: int
    decay_bound: float
    mla_heads: int
    q_rank: int
    kv_rank: int
    nope_dim: int
    rope_dim: int
    v_dim: int
    dense_layers: int
    dense_width: int
    num_experts: int
    top_k: int
    latent_size: int
    expert_width: int
    shared_width: int
    routed_scale: float
    situ_clamps: tuple[float, float]  # of the gate, and of the up branch
    raw: dict[str, Any] = field(compare=False, repr=False)  # the whole of config.json

    @property
    def num_layers(self) -> int:
        return len(self.is_kda)

    @property
    def num_attn_res_blocks(self) -> int:
        return math.ceil(self.num_layers / self.attn_res_block_size)

    def first_layers(self, count: int) -> "ModelConfig":
        return replace(self, is_kda=self.is_kda[:count])

    @classmethod
    def load(cls, directory: str | Path) -> "ModelConfig":
        path = Path(directory, "config.json")
        raw = read_json(path)
        try:
            return cls.from_dict(raw)
        except ConfigError as error:
            raise ConfigError(f"{path}: {error}") from None

    @classmethod
    def from_dict(cls, raw: dict[str, Any]) -> "ModelConfig":
        architecture = _architecture(raw)
        section = "text_config" if "text_config" in raw else ""
        prefix = section and f"{section}."
        text = _Text.parse(raw, section)
        kda = text.linear_attn_config
        if raw.get("tie_word_embeddings"):
            raise refusal("tie_word_embeddings", True, "only false is implemented")
        if (top_k := text.num_experts_per_token) > text.num_experts:
            rule = f"there are {text.num_experts} experts"
            raise refusal(f"{prefix}num_experts_per_token", top_k, rule)
        return cls(
            architecture=architecture,
            quantization=_quantization(raw, "" if "quantization_config" in raw else prefix),
            tensor_prefix="language_model." if section else "",
            vocab_size=text.vocab_size,
            hidden_size=text.hidden_size,
            max_positions=text.max_position_embeddings,
            eos_token_ids=_eos_ids(raw.get("eos_token_id", text.eos_token_id)),
            eps=text.rms_norm_eps,
            attn_res_block_size=text.attn_res_block_size,
            is_kda=_layer_kinds(text, prefix),
            kda_heads=kda.num_heads,
            kda_head_dim=kda.head_dim,
            conv_taps=kda.short_conv_kernel_size,
            decay_bound=kda.gate_lower_bound,
            mla_heads=text.num_attention_heads,
            q_rank=text.q_lora_rank,
            kv_rank=text.kv_lora_rank,
            nope_dim=text.qk_nope_head_dim,
            rope_dim=text.qk_rope_head_dim,
            v_dim=text.v_head_dim,
            dense_layers=text.first_k_dense_replace,
            dense_width=text.intermediate_size,
            num_experts=text.num_experts,
            top_k=top_k,
            latent_size=text.routed_expert_hidden_size,
            expert_width=text.moe_intermediate_size,
            shared_width=text.num_shared_experts * text.moe_intermediate_size,
            routed_scale=text.routed_scaling_factor,
            situ_clamps=(text.activation_situ_beta, text.activation_situ_linear_beta),
            raw=raw,
        )


def _architecture(raw: dict[str, Any]) -> str:
    names = raw.get("architectures")
    if not isinstance(names, list) or not names or names[0] not in ARCHITECTURES:
        raise refusal("architectures", names, f"it must start with {' or '.join(ARCHITECTURES)}")
    return names[0]


def _quantization(raw: dict[str, Any], prefix: str) -> str:
    path = f"{prefix}quantization_config"
    if not (settings := (raw["text_config"] if prefix else raw).get("quantization_config")):
        return "none"
    if not isinstance(settings, dict):
        raise refusal(path, settings, "it must hold keys and values")
    method, form = settings.get("quant_method"), settings.get("format")
    if (method, form) != ("compressed-tensors", "mxfp4-pack-quantized"):
        return f"{method} ({form or 'no format'})"
    _Mxfp4.parse({path: settings}, path)
    return "mxfp4"


def _eos_ids(value: Any) -> tuple[int, ...]:
    ids = [] if value is None else value if isinstance(value, list) else [value]
    if any(type(token) is not int for token in ids):
        raise refusal("eos_token_id", value, "it must be one id or a list")
    return tuple(ids)


def _layer_kinds(text: _Text, prefix: str) -> tuple[bool, ...]:
    """The lists may name layers past the end of a model that was cut short."""
    kda = set(text.linear_attn_config.kda_layers)
    mla = set(text.linear_attn_config.full_attn_layers)
    layers = range(1, text.num_hidden_layers + 1)
    for number in layers:
        if (number in kda) == (number in mla):
            raise ConfigError(
                f"layer {number} must be in exactly one of {prefix}linear_attn_config's "
                "kda_layers and full_attn_layers"
            )
    return tuple(number in kda for number in layers)
