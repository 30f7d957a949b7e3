"""The last stage. It turns hidden states into tokens, drafts, and tells the other stages."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from kimi_k3_vl.batch import Batch
from kimi_k3_vl.config.graphs import batch_sizes
from kimi_k3_vl.distributed.ranks import Channel, Ranks
from kimi_k3_vl.layers.model import KimiK3
from kimi_k3_vl.runner.executor.inputs import LAST_TOKEN, LENGTH, fill
from kimi_k3_vl.runner.executor.piecewise import Outputs
from kimi_k3_vl.runner.executor.setup import Setup
from kimi_k3_vl.runner.executor.stage import StageRunner
from kimi_k3_vl.runner.sampling.prompt_logprobs import score_prompt
from kimi_k3_vl.runner.sampling.sampler import DRAWS_WIDTH, SamplerOutput, draw_ahead
from kimi_k3_vl.runner.scheduler.output import Capacity, SamplingMode, SchedulerOutput
from kimi_k3_vl.runner.spec.decoder import SpecDecoder, Verdict
from kimi_k3_vl.runner.transfer import Download


@dataclass(frozen=True)
class Sampling:
    """What only rank 0 knows of how to sample a step."""

    # It is given the logits, and the ids of the generation rows if they have drafts.
    choose: Callable[[Tensor, Download | None], SamplerOutput]
    draws: list[list[float]] = field(default_factory=list)  # See `draws_ahead`.


@dataclass(frozen=True)
class StepOutput:
    """It is on the device, and may end in padding rows. Only rank 0's `choice` is complete."""

    choice: SamplerOutput | None
    kept: Tensor | None  # Each generation request keeps this many rows, if it had drafts.
    scores: list[Download]  # There is one for each of the plan's `scored`.


class LastStage(StageRunner):
    def __init__(
        self, setup: Setup, models: dict[int, KimiK3], ranks: Ranks, capacity: Capacity
    ) -> None:
        super().__init__(setup, models, ranks, capacity)
        self.spec_decoder, rows, device = None, capacity.slots, ranks.device
        if capacity.drafting:
            self.spec_decoder = SpecDecoder(setup, self)
            rows += capacity.drafting.requests * capacity.drafting.rows
        self._chosen = torch.zeros(rows, dtype=torch.int32, device=device)
        self._draws = torch.ones(capacity.slots, DRAWS_WIDTH, dtype=torch.float64, device=device)
        # All graphs leave their logits here, and so keep none of their own.
        self._logits = torch.empty(rows, setup.deployment.config.vocab_size, device=device)
        self._scores: list[Download] = []

    def capture(self) -> None:
        super().capture()
        if self.spec_decoder and self.capacity.drafting:
            self.spec_decoder.capture(batch_sizes(self._config, self.capacity.drafting.requests))

    def execute(
        self, plan: SchedulerOutput, images: Tensor | None, sampling: Sampling | None
    ) -> StepOutput:
        batch, phases = self.start(plan, images)
        choice, verdict, self._scores = None, None, []
        if plan.mode is SamplingMode.SAMPLED and sampling:
            fill(self._draws, sampling.draws)
        if plan.mode in (None, SamplingMode.GUIDED):
            drafts = Download([batch.input_ids[batch.num_ctx_tokens :]]) if plan.mode else None
            logits = next(phases)
            if sampling:
                choice = sampling.choose(logits, drafts)
                self._chosen[: len(logits)] = choice.tokens
        if plan.mode:
            drawn, verdict = next(phases)
            choice = choice or drawn
        elif plan.sampled:
            self.ranks.broadcast(self._chosen)
        if plan.sampled:
            self._carry(plan, batch, verdict)
        self.copy_slots(plan.saves)
        return StepOutput(choice, verdict and verdict.kept, self._scores)

    def phases(self, plan: SchedulerOutput, batch: Batch, outputs: Outputs) -> Iterator[Any]:
        """Unless the tokens are chosen inside a graph, this first yields the logits, and finds the
        tokens in `_chosen` when it is resumed. With drafts, it ends on the choice and the
        verdict."""
        spec, ranks = self.spec_decoder, self.ranks
        if spec:
            spec.write_context_kv(batch, outputs)
        self._scores += [score_prompt(ranks, outputs, batch, prompt) for prompt in plan.scored]
        if spec and plan.mode is SamplingMode.GREEDY:
            best = spec.argmax(outputs)
            yield SamplerOutput(best.ids, best.logits), spec.accept(batch, best.ids)
            return
        gathered = ranks.run(lambda comm: outputs[comm.rank].logits(batch))[0]
        logits, choice = self._logits[: len(gathered)].copy_(gathered), None
        chosen = self._chosen[: len(logits)]
        if plan.mode is SamplingMode.SAMPLED:
            choice = draw_ahead(
                logits, self._draws[: len(batch.kv_lens)], batch.kv_lens - plan.width
            )
            chosen.copy_(choice.tokens)
        else:
            yield logits
        if spec and plan.mode:
            # Every rank takes rank 0's tokens, since ranks that chose differently would diverge.
            ranks.broadcast(chosen)
            yield choice, spec.accept(batch, chosen[batch.num_contexts :])

    def _carry(self, plan: SchedulerOutput, batch: Batch, verdict: Verdict | None) -> None:
        """Leaves each sampled row's new length and token, and any drafts, in every stage's
        slots."""
        carried, rows, contexts = self.inputs.carried, len(plan.rows), len(plan.contexts)
        state = torch.stack([batch.kv_lens[:rows], self._chosen[:rows]], 1)
        if verdict:
            state[contexts:, LENGTH] -= verdict.dropped[: rows - contexts]
            state[contexts:, LAST_TOKEN] = verdict.tokens[: rows - contexts]
        slots = batch.state_slots[plan.unfinished : rows]
        carried[slots, : LAST_TOKEN + 1] = state[plan.unfinished :]
        if self.spec_decoder and plan.draft_next:
            self.spec_decoder.draft(slots, max(row.end for row in plan.sampled))
        feedback = carried.index_select(0, slots) if self._last else carried
        for stage in range(self._last):
            self.ranks.links.send(feedback, Channel.FEEDBACK, self._last, stage)
