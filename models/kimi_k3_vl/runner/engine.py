"""Rank 0's loop body: take requests, schedule a step, run it, sample, and stop what is done."""

import atexit
import logging
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from torch import Tensor

from kimi_k3_vl.config.options import Options
from kimi_k3_vl.errors import GenerationError
from kimi_k3_vl.runner.executor.last_stage import Sampling
from kimi_k3_vl.runner.images import image_rows
from kimi_k3_vl.runner.intake import Intake
from kimi_k3_vl.runner.launch import join_world, make_setup, start_worker
from kimi_k3_vl.runner.request import Request, Token
from kimi_k3_vl.runner.sampling.prompt_logprobs import read_scores
from kimi_k3_vl.runner.sampling.sampler import (
    AsyncOutput,
    SamplerOutput,
    SamplingRow,
    choose,
    draws_ahead,
    sampling_mode,
)
from kimi_k3_vl.runner.scheduler.output import SamplingMode, SchedulerOutput
from kimi_k3_vl.runner.scheduler.running import RunningRequest
from kimi_k3_vl.runner.scheduler.scheduler import Policy, Scheduler
from kimi_k3_vl.runner.summary import summary
from kimi_k3_vl.runner.text import append_token
from kimi_k3_vl.runner.transfer import Download
from kimi_k3_vl.weights.locate import locate

logger = logging.getLogger(__name__)

Results = list[tuple[Request, Token | GenerationError]]

_REPORT_SECONDS = 30


@dataclass(frozen=True)
class SubmittedStep:
    """The stages in other processes have been told of it, but this process has not launched it."""

    plan: SchedulerOutput
    seqs: list[RunningRequest]
    images: Tensor | None


@dataclass(frozen=True)
class InflightStep:
    """Every stage has launched it, but its results have not been read."""

    plan: SchedulerOutput
    seqs: list[RunningRequest]
    sample: AsyncOutput
    scores: list[Download]


class Engine:
    """One thread at a time may call `add`, `abort` and `step`. Any thread may call `prepare`."""

    def __init__(self, model: str | Path, options: Options) -> None:
        self.directory, self.options = locate(model), options
        world, start = join_world(self.directory, options), time.monotonic()
        setup = make_setup(self.directory, options)
        self.config = setup.deployment.config
        self.intake = Intake(self.directory, self.config, options)
        self.tokenizer, self.images = self.intake.tokenizer, self.intake.images
        logger.info("loading %s", self.directory)
        self.worker = start_worker(setup)
        self.capacity = self.intake.capacity = self.worker.capacity
        self.prepare = self.intake.prepare
        policy = Policy(
            options.pipeline_parallel_size, options.enable_chunked_prefill,
            not options.disable_overlap_scheduler, options.max_prefill_tokens_while_decoding,
        )  # fmt: skip
        self.scheduler = Scheduler(self.capacity, policy)
        self._submitted: deque[SubmittedStep] = deque()
        self._inflight: InflightStep | None = None
        self._results: Results = []
        self._drained = True  # The earlier stages have taken in all feedback.
        self._closed, self._reported = False, (time.monotonic(), 0)
        self.in_step = False  # It stays true if a step is cut short, as the ranks then disagree.
        if world:
            atexit.register(self.close)  # Otherwise the other ranks would wait for ever.
        logger.info(
            "loaded in %.0f s\n%s",
            time.monotonic() - start,
            summary(self.worker, options, bool(self.tokenizer)),
        )

    def add(self, request: Request) -> None:
        self.scheduler.add(request)

    def abort(self, request: Request) -> None:
        self._remove(request)
        if not (self.in_step or self._closed):
            with self._stepping():
                self._drain_if_idle()

    def step(self) -> Results:
        """Keeps a step submitted for each stage, launches the oldest here, and returns the results
        of the one before it while they run.

        A request is gone after its error, or after a token that has a finish reason.
        """
        if self._closed or self.in_step:
            state = "has been shut down" if self._closed else "failed in an earlier step"
            raise GenerationError(f"the engine {state}")
        with self._stepping():
            while len(self._submitted) < self.options.pipeline_parallel_size and self._submit():
                pass
            launched = bool(self._submitted)
            if launched:
                self._launch()
            if not launched or self.options.disable_overlap_scheduler:
                self._process_outputs()
            self._drain_if_idle()
        if time.monotonic() > self._reported[0] + _REPORT_SECONDS:
            self._report()
        results, self._results = self._results, []
        return results

    def close(self) -> None:
        if self._closed:
            return
        self._closed = True
        atexit.unregister(self.close)
        self._report()
        if self.in_step:
            self.worker.ranks.abort()
            return
        for request in [*self.scheduler.running, *self.scheduler.waiting]:
            self._remove(request)
        self._drain_if_idle()
        self._inflight = None
        self.worker.ranks.publish(None)
        self.worker.ranks.deliver()
        self.worker.close()

    @contextmanager
    def _stepping(self) -> Iterator[None]:
        self.in_step = True
        with self.worker.on_device():
            yield
        self.in_step = False

    def _remove(self, request: Request) -> None:
        self.scheduler.remove(request)
        request.images = ()  # The caller may keep the request for long.

    def _submit(self) -> bool:
        """Schedules a step and starts it on the earlier stages. Returns whether there was one."""
        plan, seqs = self.scheduler.schedule()
        if not seqs:
            return False
        owners = zip(plan.contexts, (seq.request for seq in seqs), strict=False)
        images, failures = image_rows(owners, self._encode_image)
        for request, error in failures.items():
            self._remove(request)
            self._results.append((request, error))
        if images:
            plan = replace(plan, image_rows=images.rows.tolist())
        if plan.width > 1:
            mode = sampling_mode([seq.request for seq in seqs])
            plan = replace(plan, mode=SamplingMode.GUIDED if plan.contexts else mode)
        embeddings = self.worker.submit(plan, images.embeddings if images else None)
        self._submitted.append(SubmittedStep(plan, seqs, embeddings))
        return True

    def _encode_image(self, patches: Tensor) -> Tensor:
        # The last stage's other ranks would spin under a deadline while the tower runs.
        while self._submitted:
            self._launch()
        return self.worker.encode_image(patches)

    def _launch(self) -> None:
        step = self._submitted.popleft()
        plan, contexts = step.plan, len(step.plan.contexts)

        def sample(logits: Tensor, drafts: Download | None) -> SamplerOutput:
            """Grammars and penalties need the last token, so this first reads the step before."""
            self._process_outputs()
            requests = self._sampled_requests(step)
            ids = drafts.wait()[0].view(-1, plan.width).tolist() if drafts else []
            rows = [SamplingRow(r) if r else None for r in requests[: contexts if drafts else None]]
            for request, fed in zip(requests[contexts:], ids, strict=False):
                ends = range(1, 1 + plan.width)
                rows += [SamplingRow(request, fed[1:end]) if request else None for end in ends]
            return choose(logits, rows)

        pairs = zip(step.seqs, plan.rows, strict=True) if plan.mode is SamplingMode.SAMPLED else ()
        draws = [draws_ahead(seq.request, row.end) for seq, row in pairs]
        output = self.worker.execute(plan, step.images, Sampling(sample, draws))
        assert output and output.choice
        requests = self._sampled_requests(step)
        results = AsyncOutput(output.choice, requests, plan.width, output.kept, contexts)
        self._process_outputs()
        self._inflight, self._drained = InflightStep(plan, step.seqs, results, output.scores), False

    def _sampled_requests(self, step: SubmittedStep) -> list[Request | None]:
        holds, first = self.scheduler.holds, step.plan.unfinished
        return [s.request if row >= first and holds(s) else None for row, s in enumerate(step.seqs)]

    def _drain_if_idle(self) -> None:
        """No caller steps an idle engine, so no rank may be left waiting for another."""
        if self.scheduler.running:
            return
        while self._submitted:
            self._launch()
        if self.options.pipeline_parallel_size > 1 and not self._drained:
            self._drained, empty = True, SchedulerOutput([], [])
            self.worker.submit(empty)
            self.worker.execute(empty)

    def _process_outputs(self) -> None:
        step, self._inflight = self._inflight, None
        if step is None:
            return
        for prompt, scores in zip(step.plan.scored, step.scores, strict=True):
            if self.scheduler.holds(seq := step.seqs[prompt.context]):
                known, start = (
                    seq.request.prompt_logprobs,
                    step.plan.contexts[prompt.context].cached,
                )
                known += read_scores(scores)[len(known) - start :]
        for index, (row, seq) in enumerate(zip(step.plan.rows, step.seqs, strict=True)):
            if not self.scheduler.holds(seq):
                continue
            request, failed, ended = seq.request, False, False
            for result in step.sample.results(index):
                if isinstance(result, Token):
                    result = append_token(request, result)
                    ended = bool(result.finish_reason)
                else:
                    failed = True
                self._results.append((request, result))
                if ended:
                    break
            if not failed:
                is_prompt = index < len(step.plan.contexts)
                self.scheduler.commit(seq, row.end if is_prompt else len(request.tokens) - 1)
            if failed or ended:
                self._remove(request)

    def _report(self) -> None:
        acceptance = self.scheduler.acceptance
        if acceptance.cycles > self._reported[1]:
            logger.info("since the start: %s", acceptance)
        self._reported = time.monotonic(), acceptance.cycles
