"""The text model, on the generic path."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from kimi_k3_vl.batch import Batch, Caches, KdaCache
from kimi_k3_vl.config import requirements
from kimi_k3_vl.config.deployment import Deployment
from kimi_k3_vl.distributed.communicator import Communicator
from kimi_k3_vl.distributed.sequence_parallel import Update, rows_for
from kimi_k3_vl.dry_run import load_kernels
from kimi_k3_vl.layers.attn_res import AttnResNorm, ResidualStream, fusion
from kimi_k3_vl.layers.aux_hidden import AuxHiddenStates, AuxLayers, ModelOutput
from kimi_k3_vl.layers.kda import Kda
from kimi_k3_vl.layers.mla import Mla
from kimi_k3_vl.layers.mlp import DenseMlp
from kimi_k3_vl.layers.moe import LatentMoe
from kimi_k3_vl.ops.comm.lamport import Inbox
from kimi_k3_vl.ops.core.maths import linear_fp32, rms_norm
from kimi_k3_vl.ops.kda.kda_commit import kda_commit
from kimi_k3_vl.ops.kda.kda_verify import PLANES
from kimi_k3_vl.weights.checkpoint import WeightSource
from kimi_k3_vl.weights.shard import Shard


@dataclass(frozen=True)
class Layer:
    """Each sublayer, and the blend that its output is added at."""

    attention: Kda | Mla
    after_attention: AttnResNorm
    feed_forward: DenseMlp | LatentMoe
    after_feed_forward: AttnResNorm

    @classmethod
    def load(cls, shard: Shard, index: int, comm: Communicator) -> "Layer":
        config, name = shard.config, f"model.layers.{index}"
        attention, following = f"{name}.self_attn", f"model.layers.{index + 1}"
        if index + 1 == config.num_layers:
            last = AttnResNorm.load(shard, "model.output_attn_res", "model.norm")
        else:
            opens_block = (index + 1) % config.attn_res_block_size == 0
            blend, norm = f"{following}.self_attention_res", f"{following}.input_layernorm"
            last = AttnResNorm.load(shard, blend, norm, opens_block)
        return cls(
            Kda(shard, attention) if config.is_kda[index] else Mla(shard, attention, comm),
            AttnResNorm.load(shard, f"{name}.mlp_res", f"{name}.post_attention_layernorm"),
            DenseMlp(shard, f"{name}.mlp")
            if index < config.dense_layers
            else LatentMoe(shard, f"{name}.block_sparse_moe", comm),
            last,
        )


class KimiK3:
    """One rank's part of the model. Building it and running it are collective."""

    name = "generic"
    open_shard: Callable[..., Shard] = Shard

    def __init__(
        self, deployment: Deployment, weights: WeightSource, comm: Communicator,
        device: torch.device,
    ) -> None:  # fmt: skip
        requirements.check(deployment)
        shard = self.open_shard(deployment, weights, comm.rank, device)
        weights.verify()
        if device.type == "cuda":
            model_class: type = type(self)
            load_kernels(model_class, deployment, comm.peer_memory)
        self.config, self.comm, self.fusion = deployment.config, comm, fusion()
        self.embedding = shard.replicated("model.embed_tokens.weight")
        # The first layer's blend has one source, so only its norm is left.
        self.first_norm = shard.replicated("model.layers.0.input_layernorm.weight")
        self.layers = [Layer.load(shard, i, comm) for i in range(self.config.num_layers)]
        self.head = shard.shard_padded("lm_head.weight")

    def forward(self, batch: Batch, caches: Caches, aux: AuxHiddenStates | None = None) -> Tensor:
        """fp32 logits [requests, vocabulary] of each request's last token, on every rank. With the
        `aux` that `verify` passes, they are not gathered."""
        return self.forward_generic(batch, caches, aux)

    def verify(self, batch: Batch, caches: Caches, taps: AuxLayers) -> ModelOutput:
        """A step for a drafter. Rows with drafts enter the KDA pools only through `commit`."""
        config, records = self.config, None
        features = self.head.new_empty(batch.num_tokens, len(taps.layers), config.hidden_size)
        if batch.verifies and any(config.is_kda):
            width = config.kda_heads // self.comm.size * config.kda_head_dim
            shape = sum(config.is_kda), batch.num_tokens - batch.num_ctx_tokens, PLANES, width
            records = self.head.new_empty(shape, dtype=torch.float32)
            each = iter(records)
            caches = [
                dataclasses.replace(c, record=next(each)) if isinstance(c, KdaCache) else c
                for c in caches
            ]
        logits = self.forward(batch, caches, AuxHiddenStates(taps, features))
        return ModelOutput(logits, features.flatten(1), records)

    def commit(self, output: ModelOutput, batch: Batch, caches: Caches, kept: Tensor) -> None:
        """Keeps the first `kept` rows of each generation request. MLA needs only its length."""
        if output.records is not None:
            pools = [cache for cache in caches if isinstance(cache, KdaCache)]
            kda_commit(output.records, pools, batch.state_slots[batch.num_contexts :], kept)

    def forward_generic(
        self, batch: Batch, caches: Caches, aux: AuxHiddenStates | None = None
    ) -> Tensor:
        rows = rows_for(self.comm, batch.num_tokens, self.embedding)
        torch.index_select(self.embedding, 0, batch.input_ids, out=rows.x)
        if batch.images:
            rows.x[batch.images.rows] = batch.images.embeddings.to(rows.x.dtype)
        stream = ResidualStream(self.config, len(rows.own), self.embedding)
        form = self.fusion.form(len(rows.own), shared=len(rows.own) < len(rows.x))

        def update_at(blend: AttnResNorm) -> Update:
            return lambda reduced, tap: stream.add(Inbox.of(reduced), blend, form, tap)

        rows.all_gather(rms_norm(stream.embedded.copy_(rows.own), self.first_norm, self.config.eps))
        cache: Any  # A layer's cache is of its attention's kind.
        for index, (layer, cache) in enumerate(zip(self.layers, caches, strict=True)):
            layer.attention(rows.x, batch, cache, out=rows.x)
            rows.reduce(update_at(layer.after_attention))
            layer.feed_forward(rows.x, out=rows.x)
            rows.reduce(update_at(layer.after_feed_forward), aux.after(index) if aux else None)
        logits = linear_fp32(last_rows(rows.x, batch), self.head)
        if aux:
            return logits
        return self.comm.all_gather(logits).transpose(0, 1).flatten(1)[:, : self.config.vocab_size]


def last_rows(x: Tensor, batch: Batch) -> Tensor:
    """Each context's last row, and all that follow the contexts."""
    if batch.num_ctx_tokens == batch.num_contexts:
        return x
    lasts = [x[rows.stop - 1 : rows.stop] for _, rows, _ in batch.contexts()]
    return torch.cat([*lasts, x[batch.num_ctx_tokens :]])
