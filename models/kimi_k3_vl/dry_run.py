"""Finding the kernels that a deployment launches, by running it on the meta device."""

import dataclasses
import functools
from typing import Any

import torch
from torch import Tensor

from kimi_k3_vl.batch import Batch, KdaCache, MlaCache
from kimi_k3_vl.config.deployment import TOKENS_PER_PAGE, Deployment
from kimi_k3_vl.distributed.backends.loopback import Loopback
from kimi_k3_vl.layers.aux_hidden import AuxLayers
from kimi_k3_vl.ops.core import build
from kimi_k3_vl.ops.core.launch import recording
from kimi_k3_vl.weights.synthetic import SyntheticWeights

_META = torch.device("meta")
_TOKEN_COUNTS = (1, 8, 9, 64)  # the ends of the ranges within which ops keep their kernels
_PROMPT = 128  # past them all


def kernels_of(model_class: Any, deployment: Deployment, peer_memory: bool) -> set[build.Kernel]:
    # One layer of each kind launches all that the whole stack does.
    config, kinds = deployment.config, sorted(set(deployment.config.is_kda))
    dense = min(config.dense_layers, 1) if config.dense_layers < config.num_layers else 2
    config = dataclasses.replace(config, is_kda=(kinds[0], kinds[-1]), dense_layers=dense)
    size, found = deployment.mapping.tp_size, set()
    # Ranks differ only in their slice of the experts, and only where the slices are uneven.
    moe_tp, moe_ep = deployment.mapping.expert_split
    uneven = config.expert_width % (32 * moe_tp)
    for rank in range(0, size, moe_ep) if uneven else [0]:
        model = model_class(
            dataclasses.replace(deployment, config=config), SyntheticWeights(config),
            Loopback(size, peer_memory, rank), _META,
        )  # fmt: skip
        caches = [_cache(model.embedding, is_kda, config, size) for is_kda in config.is_kda]
        with recording() as launched:
            for tokens in _TOKEN_COUNTS:
                column = torch.empty(tokens, dtype=torch.int32, device=_META)
                one = column[:1]
                batch = Batch(column, (1,) * tokens, (), column, column[:, None], column)
                model.forward(batch, caches)
                model.forward_generic(batch, caches)
                if deployment.speculation:
                    batch = Batch(column, (tokens,), (), one, one[:, None], one)
                    model.commit(
                        model.verify(batch, caches, AuxLayers((), True)), batch, caches, one
                    )
            prompt = column.new_empty(_PROMPT)
            model.forward(Batch(prompt, (_PROMPT,), (0,), one, column[None], one), caches)
        found.update(launched)
    return found


@functools.cache
def load_kernels(model_class: Any, deployment: Deployment, peer_memory: bool) -> None:
    """Before the weights, so that a missing compiler shows at once and no step waits for one."""
    kernels = kernels_of(model_class, deployment, peer_memory)
    build.build(kernels, deployment.arch)
    for kernel in kernels:
        build.load(kernel, deployment.arch)


def _cache(like: Tensor, is_kda: bool, config: Any, ranks: int) -> KdaCache | MlaCache:
    if not is_kda:
        return MlaCache(like.new_empty(1, TOKENS_PER_PAGE, config.kv_rank + config.rope_dim))
    heads, dim = config.kda_heads // ranks, config.kda_head_dim
    conv = like.new_empty(1, 3 * heads * dim, config.conv_taps - 1)
    return KdaCache(conv, like.new_empty(1, heads, dim, dim, dtype=torch.float32))
