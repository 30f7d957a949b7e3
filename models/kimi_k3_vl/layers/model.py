"""The text model, on the generic path."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from kimi_k3_vl.batch import Batch, Caches
from kimi_k3_vl.config import requirements
from kimi_k3_vl.config.deployment import Deployment
from kimi_k3_vl.distributed.communicator import Communicator
from kimi_k3_vl.distributed.sequence_parallel import rows_for
from kimi_k3_vl.layers.attn_res import AttnResNorm, AuxLayers, ResidualStream, fusion
from kimi_k3_vl.layers.kda import Kda
from kimi_k3_vl.layers.mla import Mla
from kimi_k3_vl.layers.mlp import DenseMlp
from kimi_k3_vl.layers.moe import LatentMoe
from kimi_k3_vl.layers.output import LmHead, ModelOutput
from kimi_k3_vl.ops.comm.lamport import Inbox
from kimi_k3_vl.ops.core.maths import rms_norm
from kimi_k3_vl.ops.norm.attn_res import Tap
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
    """One rank's part of one pipeline stage. Building it and running it are collective over `comm`,
    which is the stage's tensor-parallel group."""

    name = "generic"
    open_shard: Callable[..., Shard] = Shard

    def __init__(
        self, deployment: Deployment, weights: WeightSource, comm: Communicator,
        device: torch.device, stage: int = 0,
    ) -> None:  # fmt: skip
        requirements.check(deployment)
        shard, drafter = self.open_shard(deployment, weights, comm, device), deployment.drafter
        weights.verify()
        self.config, self.comm, self.fusion = deployment.config, comm, fusion()
        self.stage, self.dcp_size = deployment.stages[stage], deployment.mapping.dcp_size
        self.aux_layers = AuxLayers(drafter.taps, drafter.mixture) if drafter else AuxLayers()
        # This has the activations' width, type and device. It stands in for what a stage lacks.
        self.no_rows = torch.empty(0, self.config.hidden_size, dtype=shard.dtype, device=device)
        self.embedding = self.head = self.no_rows
        if self.stage.is_first or (self.stage.is_last and drafter):
            self.embedding = shard.replicated("model.embed_tokens.weight")
        if self.stage.is_first:
            # The first layer's blend has one source, so only its norm is left.
            self.first_norm = shard.replicated("model.layers.0.input_layernorm.weight")
        self.layers = [Layer.load(shard, i, comm) for i in shard.with_progress(self.stage.layers)]
        if self.stage.is_last:
            self.head = shard.shard_padded("lm_head.weight")

    def forward(self, batch: Batch, caches: Caches, incoming: Tensor | None = None) -> ModelOutput:
        """`incoming` is the `hidden` that this rank's counterpart in the stage before gave."""
        return self.forward_generic(batch, caches, incoming)

    def forward_generic(
        self, batch: Batch, caches: Caches, incoming: Tensor | None = None
    ) -> ModelOutput:
        config, layers = self.config, self.stage.layers
        rows = rows_for(self.comm, batch.num_tokens, self.no_rows)
        stream = ResidualStream(config, self.aux_layers, len(rows.own), self.no_rows)
        form = self.fusion.form(len(rows.own), sharded=len(rows.own) < len(rows.x))

        def update(blend: AttnResNorm, tap: Tap | None = None) -> None:
            rows.all_gather(stream.add(Inbox.of(rows.reduce()), blend, form, tap))

        if incoming is None:
            torch.index_select(self.embedding, 0, batch.input_ids, out=rows.x)
            if batch.images:
                rows.x[batch.images.rows] = batch.images.embeddings.to(rows.x.dtype)
            rows.all_gather(rms_norm(stream.embedded.copy_(rows.own), self.first_norm, config.eps))
        else:
            rows.all_gather(stream.unpack(incoming, layers.start))
        cache: Any  # A layer's cache is of its attention's kind.
        for index, layer, cache in zip(layers, self.layers, caches, strict=True):
            layer.attention(rows.x, batch, cache, out=rows.x)
            update(layer.after_attention)
            if isinstance(layer.feed_forward, DenseMlp):
                layer.feed_forward(rows.x, out=rows.x)
            else:
                layer.feed_forward(rows.x, out=rows.x, real_rows=batch.real_rows)
            update(layer.after_feed_forward, stream.tap_after(index))
        head = LmHead(self.head, config.vocab_size, self.comm)
        if not self.stage.is_last:
            return ModelOutput(stream.pack(rows.own, layers.stop), self.no_rows, head)
        return ModelOutput(rows.x, rows.gathered(stream.aux_hidden.flatten(1)), head)
