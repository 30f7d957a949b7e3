"""The text model's tensors as they are published: name, shape and dtype."""

from collections.abc import Iterator

import torch

from kimi_k3_vl.config.model import ModelConfig
from kimi_k3_vl.config.requirements import MXFP4_GROUP

Entry = tuple[str, tuple[int, ...], torch.dtype]

VISION_PREFIXES = ("vision_tower.", "mm_projector.")


def text_tensors(config: ModelConfig, experts: bool = True) -> Iterator[Entry]:
    root, hidden = config.tensor_prefix, config.hidden_size
    yield _weight(f"{root}model.embed_tokens", config.vocab_size, hidden)
    yield _weight(f"{root}lm_head", config.vocab_size, hidden)
    yield from _attn_res(f"{root}model.output_attn_res", f"{root}model.norm", hidden)
    for index, is_kda in enumerate(config.is_kda):
        layer = f"{root}model.layers.{index}"
        yield from _attn_res(f"{layer}.self_attention_res", f"{layer}.input_layernorm", hidden)
        yield from _attn_res(f"{layer}.mlp_res", f"{layer}.post_attention_layernorm", hidden)
        yield from (_kda if is_kda else _mla)(f"{layer}.self_attn", config)
        if index < config.dense_layers:
            yield from _glu(f"{layer}.mlp", hidden, config.dense_width)
            continue
        yield from _moe(f"{layer}.block_sparse_moe", config)
        for expert in range(config.num_experts if experts else 0):
            yield from _expert(f"{layer}.block_sparse_moe.experts.{expert}", config)


def mxfp4_tensors(name: str, rows: int, columns: int) -> tuple[Entry, Entry]:
    return (
        (f"{name}.weight_packed", (rows, columns // 2), torch.uint8),
        (f"{name}.weight_scale", (rows, columns // MXFP4_GROUP), torch.uint8),
    )


def _weight(name: str, *shape: int, dtype: torch.dtype = torch.bfloat16) -> Entry:
    return f"{name}.weight", shape, dtype


def _attn_res(blend: str, norm: str, hidden: int) -> Iterator[Entry]:
    yield _weight(f"{blend}_norm", hidden)
    yield _weight(f"{blend}_proj", 1, hidden)
    yield _weight(norm, hidden)


def _glu(name: str, hidden: int, width: int) -> Iterator[Entry]:
    yield _weight(f"{name}.gate_proj", width, hidden)
    yield _weight(f"{name}.up_proj", width, hidden)
    yield _weight(f"{name}.down_proj", hidden, width)


def _kda(name: str, config: ModelConfig) -> Iterator[Entry]:
    hidden, heads, dim = config.hidden_size, config.kda_heads, config.kda_head_dim
    for part in "qkvg":
        yield _weight(f"{name}.{part}_proj", heads * dim, hidden)
    for part in "qkv":
        yield _weight(f"{name}.{part}_conv1d", heads * dim, 1, config.conv_taps, dtype=torch.float)
    yield _weight(f"{name}.f_a_proj", dim, hidden)
    yield _weight(f"{name}.f_b_proj", heads * dim, dim)
    yield _weight(f"{name}.b_proj", heads, hidden)
    # It is stored with a value for each head, and padded with zeros.
    yield f"{name}.A_log", (-(-heads // 128) * 128,), torch.float
    yield f"{name}.dt_bias", (heads * dim,), torch.float
    yield _weight(f"{name}.o_norm", dim, dtype=torch.float)
    yield _weight(f"{name}.o_proj", hidden, heads * dim)


def _mla(name: str, config: ModelConfig) -> Iterator[Entry]:
    hidden, heads = config.hidden_size, config.mla_heads
    yield _weight(f"{name}.q_a_proj", config.q_rank, hidden)
    yield _weight(f"{name}.q_a_layernorm", config.q_rank)
    yield _weight(f"{name}.q_b_proj", heads * (config.nope_dim + config.rope_dim), config.q_rank)
    yield _weight(f"{name}.kv_a_proj_with_mqa", config.kv_rank + config.rope_dim, hidden)
    yield _weight(f"{name}.kv_a_layernorm", config.kv_rank)
    yield _weight(f"{name}.kv_b_proj", heads * (config.nope_dim + config.v_dim), config.kv_rank)
    yield _weight(f"{name}.g_proj", heads * config.v_dim, hidden)
    yield _weight(f"{name}.o_proj", hidden, heads * config.v_dim)


def _moe(name: str, config: ModelConfig) -> Iterator[Entry]:
    hidden, latent = config.hidden_size, config.latent_size
    yield _weight(f"{name}.gate", config.num_experts, hidden)
    yield f"{name}.gate.e_score_correction_bias", (config.num_experts,), torch.float
    yield _weight(f"{name}.routed_expert_down_proj", latent, hidden)
    yield _weight(f"{name}.routed_expert_norm", latent)
    yield _weight(f"{name}.routed_expert_up_proj", hidden, latent)
    yield from _glu(f"{name}.shared_experts", hidden, config.shared_width)


def _expert(name: str, config: ModelConfig) -> Iterator[Entry]:
    yield from mxfp4_tensors(f"{name}.w1", config.expert_width, config.latent_size)
    yield from mxfp4_tensors(f"{name}.w3", config.expert_width, config.latent_size)
    yield from mxfp4_tensors(f"{name}.w2", config.latent_size, config.expert_width)
