"""Finds a deployment's kernels by running it on the meta device, and makes them ready."""

import functools
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from kimi_k3_vl import routing
from kimi_k3_vl.batch import Batch, KdaCache, MlaCache
from kimi_k3_vl.config.cache import CacheSpec
from kimi_k3_vl.config.deployment import Deployment
from kimi_k3_vl.config.requirements import MXFP4_GROUP
from kimi_k3_vl.config.thresholds import MAX_SMALL_TOKENS, MAX_WIDE_TOKENS, TOKEN_TILES
from kimi_k3_vl.distributed.backends.loopback import Loopback
from kimi_k3_vl.ops.core import build
from kimi_k3_vl.ops.core.launch import recording
from kimi_k3_vl.ops.core.self_check import require_checked
from kimi_k3_vl.ops.kda.kda_commit import kda_commit
from kimi_k3_vl.ops.sampling.sample import sample
from kimi_k3_vl.ops.spec.accept import accept
from kimi_k3_vl.ops.spec.draft_paging import DraftCache, DraftRows
from kimi_k3_vl.weights.synthetic import SyntheticWeights

_META = torch.device("meta")
# These are the ends of the ranges within which each op keeps its kernels.
_TOKEN_COUNTS = (1, MAX_SMALL_TOKENS + 1, *TOKEN_TILES)
_LONG_PROMPT = 2 * MAX_WIDE_TOKENS


def load_kernels(
    model_class: Any, deployment: Deployment, peer_memory: bool, device: torch.device
) -> None:
    """Builds and loads the model's and the drafter's kernels, and checks those that have never run
    on this kind of GPU. A host calls it before the weights, so that a fault shows at once."""
    if device.type != "cuda":
        return
    kernels = kernels_of(model_class, deployment, peer_memory)
    build.build(kernels, deployment.arch)
    for kernel in kernels:
        build.load(kernel, deployment.arch)
    require_checked(kernels, device)


@functools.cache
def kernels_of(
    model_class: Any, deployment: Deployment, peer_memory: bool
) -> frozenset[build.Kernel]:
    # One layer of each kind, on one stage, launches all that the whole stack does.
    config, kinds = deployment.config, sorted(set(deployment.config.is_kda))
    dense = min(config.dense_layers, 1) if config.dense_layers < config.num_layers else 2
    config = replace(config, is_kda=(kinds[0], kinds[-1]), dense_layers=dense)
    mapping = replace(deployment.mapping, pp_size=1, pp_partition=None)
    deployment, weights = (
        replace(deployment, config=config, mapping=mapping),
        SyntheticWeights(config),
    )
    # Ranks differ only in their slice of the experts, and only where the slices are uneven.
    moe_tp, moe_ep = mapping.expert_split
    uneven = config.expert_width % (MXFP4_GROUP * moe_tp)
    with recording() as launched:
        for rank in range(0, mapping.tp_size, moe_ep) if uneven else [0]:
            comm = _ShapesOnly(mapping.tp_size, peer_memory, rank)
            model = model_class(deployment, weights, comm, _META)
            _run_model(model, deployment)
        if deployment.drafter:
            _run_drafter(model, deployment)
        sample(torch.empty(1, 1, device=_META), torch.empty(1, 5, device=_META))
    return frozenset(launched)


class _ShapesOnly(Loopback):
    """A real rank's collectives are the host's, and launch no kernel of ours."""

    def reduce_scatter(self, x: Tensor) -> Tensor:
        return x[0]

    def all_gather(self, x: Tensor, out: Tensor | None = None) -> Tensor:
        return x.new_empty(self.size, *x.shape) if out is None else out


def _run_model(model: Any, deployment: Deployment) -> None:
    spec = CacheSpec.of(deployment)

    def step(batch: Batch) -> None:
        records = torch.empty(1, batch.num_tokens, *spec.record, device=_META)
        state = torch.empty(1, *spec.state, device=_META)
        kda = KdaCache(model.no_rows.new_empty(1, *spec.conv), state, records[0])
        mla = MlaCache(state.new_empty(1, *spec.page, dtype=getattr(torch, spec.page_dtype)))
        for forward in (model.forward, model.forward_generic):
            output = forward(batch, [kda if is_kda else mla for is_kda in spec.is_kda])
            output.logits(batch)
            output.head.shard(output.hidden)
        if batch.verifies and spec.kda_layers:
            kda_commit(records, [kda], batch.state_slots, batch.state_slots)

    for tokens in _TOKEN_COUNTS:
        step(_batch((1,) * tokens))
        if deployment.speculation:
            step(_batch((tokens,)))
    for tokens in (*_TOKEN_COUNTS, _LONG_PROMPT):
        for cached in (0, _LONG_PROMPT):
            step(_batch((tokens,), (cached,)))


def _run_drafter(model: Any, deployment: Deployment) -> None:
    config, most = deployment.drafter, MAX_SMALL_TOKENS + 1
    assert config
    shared = model.comm, model.embedding, model.head, most, deployment.arch
    drafter = routing.drafter_class(model)(config, SyntheticWeights(model.config), *shared)
    cache = DraftCache(model.no_rows.new_empty(1, *CacheSpec.of(deployment).draft_page), 1)
    for requests in (1, most):
        batch = _batch((1,) * requests)
        ids = drafter.draft(batch.input_ids, cache, DraftRows(batch.page_table, batch.kv_lens))
        accept(ids, ids, batch.kv_lens)
        aux_hidden = model.no_rows.new_empty(requests, len(config.taps) * config.hidden_size)
        drafter.write_context_kv(aux_hidden, batch, cache, batch.kv_lens)


def _batch(seq_lens: tuple[int, ...], cached_lens: tuple[int, ...] = ()) -> Batch:
    ids = torch.empty(sum(seq_lens), dtype=torch.int32, device=_META)
    column, table = ids[: len(seq_lens)], ids.new_empty(len(seq_lens), MAX_WIDE_TOKENS)
    return Batch(ids, seq_lens, cached_lens, column, table, column)
