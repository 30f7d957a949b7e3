"""The target's forward pass: one decision a step, then the decode path or the generic one."""

import enum
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from kimi_k3_vl.batch import Batch, Caches
from kimi_k3_vl.config.deployment import Deployment
from kimi_k3_vl.config.thresholds import MAX_WIDE_TOKENS
from kimi_k3_vl.distributed.communicator import Communicator
from kimi_k3_vl.distributed.exchange import OneShot
from kimi_k3_vl.layers.attn_res import ResidualStream
from kimi_k3_vl.layers.mlp import DenseMlp
from kimi_k3_vl.layers.model import KimiK3
from kimi_k3_vl.layers.output import LmHead, ModelOutput
from kimi_k3_vl.ops.comm.gather import gather
from kimi_k3_vl.ops.norm.embed_norm import embed_norm
from kimi_k3_vl.weights.checkpoint import WeightSource

from .decode_attention import attend_any_rows, attend_drafts, attend_one_token_each
from .decode_comm import Exchanges
from .decode_gemv import Project, dense_mlp
from .decode_moe import Route, latent_moe, route_one_token, route_tokens
from .weights import open_shard


class StepKind(enum.Enum):
    DECODE = "decode"  # Each request has one token.
    VERIFY = "verify"  # Each request has a token and its drafts.
    SHORT_PREFILL = "short prefill"  # Some of the tokens are a prompt's.
    GENERIC = "generic"  # The step is too long for the decode path, or has images.


def classify(batch: Batch) -> StepKind:
    """It reads only the host's counts, so that capture, replay and all ranks agree."""
    if batch.num_tokens > MAX_WIDE_TOKENS or batch.images:
        return StepKind.GENERIC
    if batch.num_contexts:
        return StepKind.SHORT_PREFILL
    return StepKind.VERIFY if batch.verifies else StepKind.DECODE


_ATTEND = {
    StepKind.DECODE: attend_one_token_each,
    StepKind.VERIFY: attend_drafts,
    StepKind.SHORT_PREFILL: attend_any_rows,
}


@dataclass(frozen=True)
class DecodeHead(LmHead):
    project: Project
    exchange: OneShot

    def shard(self, x: Tensor) -> Tensor:
        return self.project("head", x, self.weight, fp32=True)

    def __call__(self, x: Tensor) -> Tensor:
        self.project("head", x, self.weight, self.exchange.outbox, fp32=True)
        return gather(self.exchange.gathered(len(x)))[:, : self.vocab_size]


class DecodeModel(KimiK3):
    open_shard = staticmethod(open_shard)

    def __init__(
        self, deployment: Deployment, weights: WeightSource, comm: Communicator,
        device: torch.device, stage: int = 0,
    ) -> None:  # fmt: skip
        self.project = Project(deployment.arch)
        super().__init__(deployment, weights, comm, device, stage)
        self._exchanges = Exchanges.by_tokens(self)

    def forward(self, batch: Batch, caches: Caches, incoming: Tensor | None = None) -> ModelOutput:
        kind = classify(batch)
        if kind is StepKind.GENERIC:
            return self.forward_generic(batch, caches, incoming)
        route = route_one_token if batch.num_tokens == 1 else route_tokens
        return self.forward_decode(_ATTEND[kind], route, batch, caches, incoming)

    def forward_decode(
        self, attend: Callable[..., Tensor], route: Route, batch: Batch, caches: Caches,
        incoming: Tensor | None,
    ) -> ModelOutput:  # fmt: skip
        config, layers, tokens = self.config, self.stage.layers, batch.num_tokens
        project, exchanges = self.project, self._exchanges[tokens]
        stream = ResidualStream(config, self.aux_layers, tokens, self.no_rows)
        if incoming is None:
            ids = batch.input_ids
            x = embed_norm(ids, self.embedding, self.first_norm, config.eps, stream.embedded)
        else:
            x = stream.unpack(incoming, layers.start)
        for index, layer, cache in zip(layers, self.layers, caches, strict=True):
            feed_forward = layer.feed_forward
            heads = attend(project, exchanges, layer.attention, x, batch, cache)
            project("attention_out", heads, layer.attention.out_proj, exchanges.attention.outbox)
            x = stream.add(exchanges.attention.to_sum(tokens), layer.after_attention)
            if isinstance(feed_forward, DenseMlp):
                dense_mlp(project, feed_forward, x, exchanges.feed_forward.outbox)
            else:
                latent_moe(project, exchanges, route, feed_forward, x, batch.real_rows)
            summed = exchanges.feed_forward.to_sum(tokens)
            x = stream.add(summed, layer.after_feed_forward, tap=stream.tap_after(index))
        head = DecodeHead(self.head, config.vocab_size, self.comm, project, exchanges.logits)
        hidden = x if self.stage.is_last else stream.pack(x, layers.stop)
        return ModelOutput(hidden, stream.aux_hidden.flatten(1), head)


# >>> tp16_moetp16ep1: its name (replaces 2 lines)
class Tp16Moetp16Ep1(DecodeModel):
    name = "tp16_moetp16ep1"
    # <<< tp16_moetp16ep1
