"""The text model's dimensions, read from a checkpoint's `config.json`. Imports no torch."""

import json
import math
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from kimi_k3_vl.errors import ConfigError

ARCHITECTURES = ("KimiK3ForConditionalGeneration", "KimiLinearForCausalLM")

# Switches that change the maths, with the one value that is implemented. One that is absent is
# taken to have that value.
_SWITCHES: dict[str, Any] = {
    "hidden_act": "situ",
    "mla_use_nope": True,
    "mla_use_output_gate": True,
    "linear_attn_config.use_full_rank_gate": True,
    "latent_moe_use_norm": True,
    "moe_renormalize": True,
    "moe_router_activation_func": "sigmoid",
    "topk_method": "noaux_tc",
    "num_expert_group": 1,
    "topk_group": 1,
    "moe_layer_freq": 1,
    "num_nextn_predict_layers": 0,
    "tie_word_embeddings": False,
}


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
        nested = "text_config" in raw
        text = Section(raw, "text_config." if nested else "")
        text.require(_SWITCHES)
        if raw.get("tie_word_embeddings"):
            raise ConfigError("tie_word_embeddings is true; only false is implemented")
        config = cls(
            architecture=architecture,
            quantization=_quantization(Section(raw, "") if "quantization_config" in raw else text),
            tensor_prefix="language_model." if nested else "",
            vocab_size=text.count("vocab_size"),
            hidden_size=text.count("hidden_size"),
            max_positions=text.count("max_position_embeddings"),
            eos_token_ids=_eos_ids(raw.get("eos_token_id", text.get("eos_token_id"))),
            eps=text.number("rms_norm_eps"),
            attn_res_block_size=text.count("attn_res_block_size"),
            is_kda=_layer_kinds(text),
            kda_heads=text.count("linear_attn_config.num_heads"),
            kda_head_dim=text.count("linear_attn_config.head_dim"),
            conv_taps=text.count("linear_attn_config.short_conv_kernel_size", least=2),
            decay_bound=text.number("linear_attn_config.gate_lower_bound", sign=-1),
            mla_heads=text.count("num_attention_heads"),
            q_rank=text.count("q_lora_rank"),
            kv_rank=text.count("kv_lora_rank"),
            nope_dim=text.count("qk_nope_head_dim"),
            rope_dim=text.count("qk_rope_head_dim"),
            v_dim=text.count("v_head_dim"),
            dense_layers=text.count("first_k_dense_replace", least=0),
            dense_width=text.count("intermediate_size"),
            num_experts=text.count("num_experts"),
            top_k=text.count("num_experts_per_token"),
            latent_size=text.count("routed_expert_hidden_size"),
            expert_width=text.count("moe_intermediate_size"),
            shared_width=text.count("num_shared_experts") * text.count("moe_intermediate_size"),
            routed_scale=text.number("routed_scaling_factor"),
            situ_clamps=(
                text.number("activation_situ_beta"),
                text.number("activation_situ_linear_beta"),
            ),
            raw=raw,
        )
        if config.top_k > config.num_experts:
            raise text.error(
                "num_experts_per_token", config.top_k, f"there are {config.num_experts} experts"
            )
        return config


@dataclass(frozen=True)
class Section:
    """Typed access to the keys under `prefix`, with errors that give a key's whole path."""

    raw: dict[str, Any]
    prefix: str

    def get(self, key: str, default: Any = None) -> Any:
        value: Any = self.raw
        for part in (self.prefix + key).split("."):
            if not isinstance(value, dict) or part not in value:
                return default
            value = value[part]
        return value

    def error(self, key: str, value: Any, rule: str) -> ConfigError:
        found = "missing" if value is None else json.dumps(value)
        return ConfigError(f"{self.prefix}{key} is {found}; {rule}")

    def require(self, switches: dict[str, Any]) -> None:
        """Each key must be absent, or have the one value that is implemented."""
        for key, implemented in switches.items():
            if (value := self.get(key, implemented)) != implemented:
                raise self.error(key, value, f"only {json.dumps(implemented)} is implemented")

    def count(self, key: str, least: int = 1) -> int:
        value = self.get(key)
        if type(value) is not int or value < least:
            raise self.error(key, value, f"it must be an integer of at least {least}")
        return value

    def number(self, key: str, sign: int = 1) -> float:
        value = self.get(key)
        if type(value) not in (int, float) or not 0 < sign * value < math.inf:
            raise self.error(
                key, value, f"it must be a number {'above' if sign > 0 else 'below'} 0"
            )
        return float(value)


def _architecture(raw: dict[str, Any]) -> str:
    names = raw.get("architectures")
    if not isinstance(names, list) or not names or names[0] not in ARCHITECTURES:
        raise Section(raw, "").error(
            "architectures", names, f"it must start with {' or '.join(ARCHITECTURES)}"
        )
    return names[0]


def _quantization(section: Section) -> str:
    if not section.get("quantization_config"):
        return "none"
    method, form = (section.get(f"quantization_config.{key}") for key in ("quant_method", "format"))
    if (method, form) != ("compressed-tensors", "mxfp4-pack-quantized"):
        return f"{method} ({form})" if form else f"{method} (no format)"
    group = "quantization_config.config_groups.group_0"
    section.require(
        {
            f"{group}.weights.group_size": 32,
            f"{group}.weights.num_bits": 4,
            f"{group}.weights.symmetric": True,
            f"{group}.input_activations": None,
            "quantization_config.kv_cache_scheme": None,
        }
    )
    return "mxfp4"


def _eos_ids(value: Any) -> tuple[int, ...]:
    ids = [] if value is None else value if isinstance(value, list) else [value]
    if any(type(token) is not int for token in ids):
        raise ConfigError(f"eos_token_id is {json.dumps(value)}; it must be one id or a list")
    return tuple(ids)


def _layer_kinds(text: Section) -> tuple[bool, ...]:
    """The config's lists count from 1. They may name layers past the end of a model cut short."""
    listed = []
    for key in ("linear_attn_config.kda_layers", "linear_attn_config.full_attn_layers"):
        numbers = text.get(key)
        if not isinstance(numbers, list) or any(type(n) is not int or n < 1 for n in numbers):
            raise text.error(key, numbers, "it must be a list of layer numbers, counted from 1")
        listed.append(set(numbers))
    kda, mla = listed
    layers = range(1, text.count("num_hidden_layers") + 1)
    for number in layers:
        if (number in kda) == (number in mla):
            raise ConfigError(
                f"layer {number} must be in exactly one of {text.prefix}linear_attn_config's "
                "kda_layers and full_attn_layers"
            )
    return tuple(number in kda for number in layers)
