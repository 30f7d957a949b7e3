"""MLA over a whole sequence in fp64. It shares no code with the layer or its ops."""

import torch
import torch.nn.functional as F


def plain_mla(shard, name, stored=lambda rows: rows):
    """A function of [tokens, hidden]. `stored` gives what a cache would return for its rows."""
    config = shard.config

    def weight(part):
        return shard.replicated(f"{name}.{part}.weight").double()

    def norm(x, part):
        return F.rms_norm(x, x.shape[1:], weight(part), 1e-6)

    def heads(x):
        return x.unflatten(1, (config.mla_heads, -1)).transpose(0, 1)

    def attend(x):
        x = x.double()
        q = heads(norm(x @ weight("q_a_proj").T, "q_a_layernorm") @ weight("q_b_proj").T)
        latent, shared = (x @ weight("kv_a_proj_with_mqa").T).tensor_split([config.kv_rank], 1)
        latent, shared = stored(norm(latent, "kv_a_layernorm")), stored(shared)
        keys, values = heads(latent @ weight("kv_b_proj").T).tensor_split([config.nope_dim], 2)
        keys = torch.cat([keys, shared.expand(len(keys), -1, -1)], 2)
        out = F.scaled_dot_product_attention(q, keys, values, is_causal=True)
        return (out.transpose(0, 1).flatten(1) * (x @ weight("g_proj").T).sigmoid()) @ weight(
            "o_proj"
        ).T

    return attend


def rounded_to_e4m3(x):
    """To the nearest number with three bits of mantissa, ties to even, and at most 448."""
    step = 2.0 ** (x.abs().log2().floor().clamp(min=-6) - 3)
    return ((x / step).round() * step).clamp(-448, 448)
