"""The target's forward pass: one decision a step, then the decode path or the generic one."""

import enum
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from kimi_k3_vl.batch import Batch, Caches
from kimi_k3_vl.config.deployment import Deployment
from kimi_k3_vl.config.thresholds import MAX_SMALL_TOKENS, MAX_WIDE_TOKENS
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
from .decode_gemv import Project, dense_mlp, project_small, project_wide
from .decode_moe import latent_moe
from .weights import open_shard


class StepKind(enum.Enum):
    DECODE = "decode"  # up to 8 requests of one token
    WIDE = "wide"  # 9 to 64 of them
    VERIFY = "verify"  # up to 8 tokens, of requests with drafts
    WIDE_VERIFY = "wide verify"  # 9 to 64 of them
    SHORT_PREFILL = "short prefill"  # up to 8 tokens, of which some are a prompt's
    WIDE_PREFILL = "wide prefill"  # 9 to 64 of them
    GENERIC = "generic"


def classify(batch: Batch) -> StepKind:
    """From host counts alone, so that capture, replay and all ranks agree."""
    if batch.num_tokens > MAX_WIDE_TOKENS or batch.images:
        return StepKind.GENERIC
    small = batch.num_tokens <= MAX_SMALL_TOKENS
    if batch.num_contexts:
        return StepKind.SHORT_PREFILL if small else StepKind.WIDE_PREFILL
    if batch.verifies:
        return StepKind.VERIFY if small else StepKind.WIDE_VERIFY
    return StepKind.DECODE if small else StepKind.WIDE


@dataclass(frozen=True)
class Step:
    """All that differs between the kinds of step on the decode path."""

    project: Project
    exchanges: Exchanges
    attend: Callable[..., Tensor]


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
        super().__init__(deployment, weights, comm, device, stage)
        small = Exchanges.create(self, MAX_SMALL_TOKENS, two_shot=False)
        wide = Exchanges.create(self, MAX_WIDE_TOKENS, two_shot=comm.peer_memory)
        self._steps = {
            StepKind.DECODE: Step(project_small, small, attend_one_token_each),
            StepKind.WIDE: Step(project_wide, wide, attend_one_token_each),
            StepKind.VERIFY: Step(project_small, small, attend_drafts),
            StepKind.WIDE_VERIFY: Step(project_wide, wide, attend_drafts),
            StepKind.SHORT_PREFILL: Step(project_small, small, attend_any_rows),
            StepKind.WIDE_PREFILL: Step(project_wide, wide, attend_any_rows),
        }

    def forward(self, batch: Batch, caches: Caches, incoming: Tensor | None = None) -> ModelOutput:
        kind = classify(batch)
        if kind is StepKind.GENERIC:
            return self.forward_generic(batch, caches, incoming)
        return self.forward_decode(self._steps[kind], batch, caches, incoming)

    def forward_decode(
        self, step: Step, batch: Batch, caches: Caches, incoming: Tensor | None
    ) -> ModelOutput:
        project, exchanges, tokens = step.project, step.exchanges, batch.num_tokens
        config, layers = self.config, self.stage.layers
        stream = ResidualStream(config, self.aux_layers, tokens, self.no_rows)
        if incoming is None:
            ids = batch.input_ids
            x = embed_norm(ids, self.embedding, self.first_norm, config.eps, stream.embedded)
        else:
            x = stream.unpack(incoming, layers.start)
        for index, layer, cache in zip(layers, self.layers, caches, strict=True):
            feed_forward = layer.feed_forward
            heads = step.attend(project, exchanges, layer.attention, x, batch, cache)
            project("attention_out", heads, layer.attention.out_proj, exchanges.attention.outbox)
            x = stream.add(exchanges.attention.to_sum(tokens), layer.after_attention)
            if isinstance(feed_forward, DenseMlp):
                dense_mlp(project, feed_forward, x, exchanges.feed_forward.outbox)
            else:
                latent_moe(project, exchanges, feed_forward, x, batch.real_rows)
            summed = exchanges.feed_forward.to_sum(tokens)
            x = stream.add(summed, layer.after_feed_forward, tap=stream.tap_after(index))
        head = DecodeHead(self.head, config.vocab_size, self.comm, project, exchanges.logits)
        hidden = x if self.stage.is_last else stream.pack(x, layers.stop)
        return ModelOutput(hidden, stream.aux_hidden.flatten(1), head)


# >>> tp8_moetp8ep1: its name (replaces 2 lines)
class Tp8Moetp8Ep1(DecodeModel):
    name = "tp8_moetp8ep1"
    # <<< tp8_moetp8ep1
