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
from kimi_k3_vl.layers.attn_res import ResidualStream
from kimi_k3_vl.layers.aux_hidden import AuxHiddenStates
from kimi_k3_vl.layers.mlp import DenseMlp
from kimi_k3_vl.layers.model import KimiK3, last_rows
from kimi_k3_vl.ops.comm.gather import gather
from kimi_k3_vl.ops.comm.push import push
from kimi_k3_vl.ops.gemm.gemv import gemv
from kimi_k3_vl.ops.kda.kda_decode import kda_decode
from kimi_k3_vl.ops.kda.kda_verify import kda_verify
from kimi_k3_vl.ops.mla.mla_append import mla_append
from kimi_k3_vl.ops.mla.mla_decode import mla_decode
from kimi_k3_vl.ops.moe.experts import experts
from kimi_k3_vl.ops.moe.latent_norm import latent_norm
from kimi_k3_vl.ops.moe.select_experts import select_experts
from kimi_k3_vl.ops.moe.situ import situ
from kimi_k3_vl.ops.norm.attn_res import attn_res
from kimi_k3_vl.ops.norm.embed_norm import embed_norm
from kimi_k3_vl.weights.checkpoint import WeightSource

from .decode_attention import attend_any_rows, attend_drafts, attend_one_token_each
from .decode_comm import Exchanges
from .decode_gemv import Project, dense_mlp, project_small, project_wide
from .decode_moe import latent_moe
from .weights import open_shard

OPS = (
    attn_res, embed_norm, experts, gather, gemv, kda_decode, kda_verify, latent_norm, mla_append,
    mla_decode, push, select_experts, situ,
)  # fmt: skip


class StepKind(enum.Enum):
    DECODE = "decode"  # up to 8 requests of one token
    WIDE = "wide"  # 9 to 64 of them
    VERIFY = "verify"  # up to 8 tokens, of requests with drafts
    WIDE_VERIFY = "wide verify"  # 9 to 64 of them
    SHORT_PREFILL = "short prefill"  # up to 8 tokens, of which some are a prompt's
    GENERIC = "generic"


def classify(batch: Batch) -> StepKind:
    """From host counts alone, so that capture, replay and all ranks agree."""
    small = batch.num_tokens <= MAX_SMALL_TOKENS
    if batch.num_contexts:
        return StepKind.SHORT_PREFILL if small and batch.images is None else StepKind.GENERIC
    if batch.num_tokens > MAX_WIDE_TOKENS:
        return StepKind.GENERIC
    if batch.verifies:
        return StepKind.VERIFY if small else StepKind.WIDE_VERIFY
    return StepKind.DECODE if small else StepKind.WIDE


@dataclass(frozen=True)
class Step:
    """All that differs between the kinds of step on the decode path."""

    project: Project
    exchanges: Exchanges
    attend: Callable[..., Tensor]


class DecodeModel(KimiK3):
    open_shard = staticmethod(open_shard)

    def __init__(
        self, deployment: Deployment, weights: WeightSource, comm: Communicator,
        device: torch.device,
    ) -> None:  # fmt: skip
        super().__init__(deployment, weights, comm, device)
        small, wide = (Exchanges.create(self, n) for n in (MAX_SMALL_TOKENS, MAX_WIDE_TOKENS))
        self._steps = {
            StepKind.DECODE: Step(project_small, small, attend_one_token_each),
            StepKind.WIDE: Step(project_wide, wide, attend_one_token_each),
            StepKind.VERIFY: Step(project_small, small, attend_drafts),
            StepKind.WIDE_VERIFY: Step(project_wide, wide, attend_drafts),
            StepKind.SHORT_PREFILL: Step(project_small, small, attend_any_rows),
        }

    def forward(self, batch: Batch, caches: Caches, aux: AuxHiddenStates | None = None) -> Tensor:
        kind = classify(batch)
        if kind is StepKind.GENERIC:
            return self.forward_generic(batch, caches, aux)
        return self.forward_decode(self._steps[kind], batch, caches, aux)

    def forward_decode(
        self, step: Step, batch: Batch, caches: Caches, aux: AuxHiddenStates | None
    ) -> Tensor:
        project, exchanges, tokens = step.project, step.exchanges, batch.num_tokens
        stream = ResidualStream(self.config, tokens, self.embedding)
        x = embed_norm(
            batch.input_ids, self.embedding, self.first_norm, self.config.eps, stream.embedded
        )
        for index, (layer, cache) in enumerate(zip(self.layers, caches, strict=True)):
            feed_forward = layer.feed_forward
            heads = step.attend(project, exchanges, layer.attention, x, batch, cache)
            project("attention_out", heads, layer.attention.out_proj, exchanges.attention.outbox)
            x = stream.add(exchanges.attention.to_sum(tokens), layer.after_attention)
            if isinstance(feed_forward, DenseMlp):
                dense_mlp(project, feed_forward, x, exchanges.feed_forward.outbox)
            else:
                latent_moe(project, exchanges, feed_forward, x)
            tap = aux.after(index) if aux else None
            x = stream.add(exchanges.feed_forward.to_sum(tokens), layer.after_feed_forward, tap=tap)
        x = last_rows(x, batch)
        if aux:
            return project("head", x, self.head, fp32=True)
        project("head", x, self.head, exchanges.logits.outbox, fp32=True)
        return gather(exchanges.logits.gathered(len(x)))[:, : self.config.vocab_size]


# >>> tp16_moetp16ep1: its name (replaces 2 lines)
class Tp16Moetp16Ep1(DecodeModel):
    name = "tp16_moetp16ep1"
    # <<< tp16_moetp16ep1
