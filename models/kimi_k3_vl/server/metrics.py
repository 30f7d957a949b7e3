"""What `GET /metrics` reports."""

import time
from collections.abc import Iterator
from dataclasses import dataclass

from prometheus_client import CollectorRegistry, Counter, Histogram, Metric, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, InfoMetricFamily
from prometheus_client.registry import Collector

from kimi_k3_vl.config.cache import CacheSpec
from kimi_k3_vl.errors import GenerationError
from kimi_k3_vl.runner.engine import Engine
from kimi_k3_vl.runner.request import NO_TOKEN, Request, Token

_SECONDS = [step * 10**power / 1000 for power in range(6) for step in (1, 2, 3, 4, 5, 7)]


@dataclass
class Timing:
    queued: float
    last_token: float | None = None


class Metrics(Collector):
    def __init__(self, engine: Engine) -> None:
        self._engine, self.registry = engine, CollectorRegistry()
        self.registry.register(self)
        ProcessCollector(registry=self.registry)

        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(f"kimi_k3_{name}", meaning, labels, registry=self.registry)

        def seconds(name: str, meaning: str) -> Histogram:
            name = f"kimi_k3_{name}_seconds"
            return Histogram(name, meaning, buckets=_SECONDS, registry=self.registry)

        self.finished = counter("requests_finished", "Requests that have ended", "reason")
        self.refused = counter("requests_refused", "Calls that found the queue full")
        self.responses = counter("http_responses", "Calls that have ended", "route", "status")
        self._prompt = counter("prompt_tokens", "Tokens of prompts")
        self._cached = counter("cached_tokens", "Tokens of prompts that were reused")
        self._generated = counter("generation_tokens", "Tokens that were generated")
        self._first = seconds("time_to_first_token", "From queueing to the first token")
        self._between = seconds("inter_token_latency", "From one token to the next")
        self._whole = seconds("request_latency", "From queueing to the last token")

    def observe(self, request: Request, result: Token | GenerationError, timing: Timing) -> None:
        if not isinstance(result, Token):
            return self.finished.labels("error").inc()
        now = time.monotonic()
        if timing.last_token is None:
            self._first.observe(now - timing.queued)
            self._prompt.inc(request.prompt_len)
            self._cached.inc(request.cached_tokens or 0)
        else:
            self._between.observe(now - timing.last_token)
        timing.last_token = now
        self._generated.inc(result.id != NO_TOKEN)
        if result.finish_reason:
            self._whole.observe(now - timing.queued)
            self.finished.labels(result.finish_reason).inc()

    def collect(self) -> Iterator[Metric]:
        """The engine's own counts, read while it runs."""
        scheduler, capacity = self._engine.scheduler, self._engine.capacity
        for name, meaning, value in (
            ("requests_waiting", "Requests in the queue", len(scheduler.waiting)),
            ("requests_running", "Requests that hold a slot", len(scheduler.running)),
            ("slots", "The most requests that run at once", capacity.slots),
            ("pages", "MLA pages in the cache", capacity.pages),
            ("pages_used", "Pages that requests hold", capacity.pages - len(scheduler.pages.free)),
            ("pages_reusable", "Pages that a prompt could reuse", len(scheduler.pages.by_key)),
            ("snapshots", "KDA states that a prompt could reuse", len(scheduler.snapshots.by_key)),
        ):
            yield GaugeMetricFamily(f"kimi_k3_{name}", meaning, value)
        spec = CacheSpec.of(self._engine.worker.deployment)
        labels = {"dtype": spec.page_dtype, "decode_context_parallel_size": str(spec.dcp_size)}
        yield InfoMetricFamily("kimi_k3_cache", "How MLA's pages are held", labels)
        yield CounterMetricFamily(
            "kimi_k3_preemptions", "Times that a request gave up its pages", scheduler.preemptions
        )
        meaning = "Prompts that reused less of their prefix than they might have"
        misses = CounterMetricFamily("kimi_k3_prefix_misses", meaning, labels=["cause"])
        for cause, count in scheduler.cache.misses.items():
            misses.add_metric([cause], count)
        yield misses
        if capacity.drafting:
            tally = scheduler.acceptance
            for name, meaning, value in (
                ("draft_cycles", "Times that one request's drafts were verified", tally.cycles),
                ("draft_tokens_accepted", "Drafts that became output", tally.accepted),
                ("draft_tokens_rejected", "Drafts that did not", tally.rejected),
            ):
                yield CounterMetricFamily(f"kimi_k3_{name}", meaning, value)
            meaning = "Tokens a cycle, since the start"
            yield GaugeMetricFamily("kimi_k3_acceptance_length", meaning, tally.length)
        steps = CounterMetricFamily("kimi_k3_steps", "Forward passes", labels=["path"])
        for path, count in self._engine.worker.steps.items():
            steps.add_metric([path], count)
        yield steps
