"""Rank 0's loop body: take requests, schedule a step, run it, sample, and stop what is done."""

import atexit
import logging
import time
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import Tensor

from kimi_k3_vl.config.deployment import TOKENS_PER_PAGE, Deployment
from kimi_k3_vl.config.options import Options
from kimi_k3_vl.errors import GenerationError
from kimi_k3_vl.runner.images import image_rows
from kimi_k3_vl.runner.intake import Intake
from kimi_k3_vl.runner.launch import join_world, make_setup, start_worker
from kimi_k3_vl.runner.request import Request, Token
from kimi_k3_vl.runner.sampling.sampler import (
    AsyncOutput,
    SamplerOutput,
    SamplingRow,
    choose,
    draws_ahead,
    sampling_mode,
)
from kimi_k3_vl.runner.scheduler.output import SamplingMode, SchedulerOutput
from kimi_k3_vl.runner.scheduler.scheduler import RunningRequest, Scheduler
from kimi_k3_vl.runner.text import append_token
from kimi_k3_vl.runner.transfer import Download
from kimi_k3_vl.weights.locate import locate

logger = logging.getLogger(__name__)

Results = list[tuple[Request, Token | GenerationError]]

_REPORT_SECONDS = 30


@dataclass(frozen=True)
class InflightStep:
    """A step whose results have not been read."""

    plan: SchedulerOutput
    seqs: list[RunningRequest]
    sample: AsyncOutput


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
        self.scheduler = Scheduler(self.capacity, options.enable_chunked_prefill)
        self._inflight: InflightStep | None = None
        self._closed, self._reported = False, (time.monotonic(), 0)
        self.in_step = False  # stays true if one is cut short, as the ranks are then out of step
        if world:
            atexit.register(self.close)  # or the other ranks would wait for ever
        logger.info(
            "loaded in %.0f s\n%s", time.monotonic() - start, self._summary(setup.deployment)
        )

    def add(self, request: Request) -> None:
        self.scheduler.add(request)

    def abort(self, request: Request) -> None:
        self.scheduler.remove(request)
        request.images = ()  # the caller may keep the request for long

    def step(self) -> Results:
        """Starts a step, and returns the results of the one before while it runs.

        A request is gone after its error, or after a token that has a finish reason.
        """
        if self._closed or self.in_step:
            state = "has been shut down" if self._closed else "failed in an earlier step"
            raise GenerationError(f"the engine {state}")
        self.in_step = True
        with self.worker.on_device():
            plan, seqs = self.scheduler.schedule()
            owners = zip(plan.contexts, (seq.request for seq in seqs), strict=False)
            images, failures = image_rows(owners, self.worker.encode_image)
            for request in failures:
                self.abort(request)
            launch = self._speculate if plan.width > 1 else self._run
            results = (
                launch(replace(plan, images=images), seqs) if seqs else self._process_outputs()
            )
            if self.options.disable_overlap_scheduler:
                results += self._process_outputs()
        self.in_step = False
        if time.monotonic() > self._reported[0] + _REPORT_SECONDS:
            self._report()
        return [*results, *failures.items()]

    def close(self) -> None:
        if not self._closed:
            self._closed, self._inflight = True, None
            atexit.unregister(self.close)
            self._report()
            if self.in_step:
                self.worker.ranks.abort()
            else:
                self.worker.close()

    def _run(self, plan: SchedulerOutput, seqs: list[RunningRequest]) -> Results:
        logits = self.worker.run(plan)
        # Grammars and penalties need the last token, so sampling is queued only after this.
        results, requests = self._process_outputs(), self._generating(seqs)
        choice = choose(logits, [SamplingRow(request) if request else None for request in requests])
        self._inflight = InflightStep(plan, seqs, AsyncOutput(choice, requests))
        self.worker.keep(choice.tokens)
        return results

    def _speculate(self, plan: SchedulerOutput, seqs: list[RunningRequest]) -> Results:
        results: Results = []

        def guide(drafted: Download, logits: Tensor) -> SamplerOutput:
            """Runs while the target verifies."""
            results.extend(self._process_outputs())
            pairs = zip(self._generating(seqs), drafted.wait()[0].tolist(), strict=False)
            rows = range(1, 1 + plan.width)
            turns = [SamplingRow(r, ids[1:row]) if r else None for r, ids in pairs for row in rows]
            return choose(logits, turns)

        plan = replace(plan, cycle=sampling_mode([seq.request for seq in seqs]))
        if plan.cycle is SamplingMode.SAMPLED:
            ahead = zip(seqs, plan.generations, strict=True)
            plan = replace(plan, draws=[draws_ahead(seq.request, row.end) for seq, row in ahead])
        choice, kept = self.worker.speculate(plan, guide)
        sample = AsyncOutput(choice, [seq.request for seq in seqs], plan.width, kept)
        results += self._process_outputs()
        self._inflight = InflightStep(plan, seqs, sample)
        return results

    def _generating(self, seqs: list[RunningRequest]) -> list[Request | None]:
        holds = self.scheduler.holds
        return [seq.request if holds(seq) and not seq.prefilling else None for seq in seqs]

    def _process_outputs(self) -> Results:
        step, self._inflight = self._inflight, None
        if step is None:
            return []
        results: Results = []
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
                results.append((request, result))
                if ended:
                    break
            if not failed:
                is_prompt = index < len(step.plan.contexts)
                self.scheduler.commit(seq, row.end if is_prompt else len(request.tokens) - 1)
            if failed or ended:
                self.abort(request)
        return results

    def _report(self) -> None:
        acceptance = self.scheduler.acceptance
        if acceptance.cycles > self._reported[1]:
            logger.info("since the start: %s", acceptance)
        self._reported = time.monotonic(), acceptance.cycles

    def _summary(self, deployment: Deployment) -> str:
        worker, capacity, ranks = self.worker, self.capacity, self.worker.ranks
        device, ops = "cpu", "torch references"
        if deployment.arch != "cpu":
            name, used = torch.cuda.get_device_name(ranks.device), torch.cuda.memory_allocated()
            device = f"{ranks.device} ({name}, {deployment.arch}, {used / 1e9:.1f} GB in use)"
            sizes = worker.graphs.sizes()
            ops = f"kernels, in CUDA graphs at batch sizes {sizes}" if sizes else "kernels"
        states = capacity.slots + capacity.snapshots
        size = capacity.pages * worker.layout.page_bytes + states * worker.layout.slot_bytes
        reuse = f"on, with {capacity.snapshots} snapshots" if capacity.snapshots else "off"
        overlap = "off" if self.options.disable_overlap_scheduler else "on"
        drafter = ""
        if capacity.drafting:
            drafter = f"  {deployment.drafter}, for up to {capacity.drafting.requests} requests\n"
        return (
            f"  target {worker.name} on {device} in {deployment.dtype}, {ranks.description}, "
            f"running {ops}\n{drafter}"
            f"  cache of {capacity.pages * TOKENS_PER_PAGE} tokens and {states} KDA states, "
            f"{size / 1e9:.2f} GB a rank; prefix reuse {reuse}\n"
            f"  max_seq_len {capacity.max_seq_len}, max_batch_size {capacity.slots}, "
            f"max_num_tokens {capacity.max_num_tokens}; overlap scheduler {overlap}\n"
            f"  prompts are {'text or token ids' if self.tokenizer else 'token ids: no tokenizer'}"
        )
