"""Prometheus metrics, under vLLM's names where it has them."""

import time
from bisect import bisect_left
from collections.abc import Iterable, Iterator
from functools import cache
from itertools import accumulate
from typing import Protocol

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram
from prometheus_client.core import HistogramMetricFamily
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 150, 600)


class _Prompted(Protocol):
    prompt_ids: list[int]


class _TokenLatency(Collector):
    """A histogram for one writer. The library's takes two locks a token, which would show in a step."""

    def __init__(self) -> None:
        self.counts, self.total, self._created = [0] * (len(_SECONDS) + 1), 0.0, time.time()

    def collect(self) -> Iterator[HistogramMetricFamily]:
        name, bounds = "truestep:inter_token_latency_seconds", map(floatToGoString, (*_SECONDS, float("inf")))
        buckets = list(zip(bounds, accumulate(self.counts), strict=True))
        family = HistogramMetricFamily(name, "Between a choice's tokens.", buckets, self.total)
        family.add_sample(f"{name}_created", {}, self._created)
        yield family


class _Registry(CollectorRegistry):
    def __init__(self) -> None:
        super().__init__()
        self.collectors: list[Collector] = []

    def register(self, collector: Collector) -> None:
        super().register(collector)
        self.collectors.append(collector)


class Metrics:
    def __init__(self) -> None:
        self.registry = registry = _Registry()

        def counter(name: str, help: str, *labels: str) -> Counter:
            return Counter(f"truestep:{name}", help, labels, registry=registry)

        def gauge(name: str, help: str, *labels: str) -> Gauge:
            return Gauge(f"truestep:{name}", help, labels, registry=registry)

        def seconds(name: str, help: str, *labels: str) -> Histogram:
            return Histogram(f"truestep:{name}_seconds", help, labels, registry=registry, buckets=_SECONDS)

        self.first_token = seconds("time_to_first_token", "From arrival to a choice's first token.")
        self._between_tokens = _TokenLatency()
        registry.register(self._between_tokens)
        self.end_to_end = seconds("e2e_request_latency", "From arrival to a choice's end.")
        self.queue_time = seconds("request_queue_time", "From arrival to a choice's first step.")
        self._stage = cache(seconds("stage", "Time in each stage of a step.", "stage").labels)
        self.running = gauge("num_requests_running", "Choices that hold cache blocks.")
        self.waiting = gauge("num_requests_waiting", "Choices that are queued.")
        self.blocks = gauge("kv_cache_blocks", "Cache blocks: free, used, or cached for reuse.", "state")
        self.prompt_tokens = counter("prompt_tokens", "Prompt tokens, counted for each choice.")
        self.cache_hits = counter("prefix_cache_hits", "Prompt tokens that were not computed again.")
        self.computed_tokens = counter("computed_tokens", "Rows that went through the model.")
        self._computed_prompts = counter("computed_prompt_tokens", "Rows of prompts, as each step ends.")
        self._steps = cache(counter("steps", "Steps, run op by op (eager) or as a graph.", "mode").labels)
        self.generated_tokens = counter("generation_tokens", "Tokens sampled.")
        self.preemptions = counter("num_preemptions", "Choices put back in the queue to make room.")
        self.anomalies = counter("anomalies", "Choices failed by NaN or Inf.")
        self._drafts = counter("spec_decode_num_drafts", "Times that a choice had draft tokens checked.")
        self._drafted = counter("spec_decode_num_draft_tokens", "Draft tokens that were checked.")
        self._accepted = counter("spec_decode_num_accepted_tokens", "Draft tokens that were accepted.")
        self._images = counter("images", "Images in prompts: encoded, or found in the cache.", "source")
        self.image_bytes = gauge("encoder_cache_bytes", "Memory that the embeddings of images take.")
        self.prompt_cache_bytes = counter(
            "prompt_cache_bytes", "Bytes read from the prompt cache on disk, or written to it.", "direction"
        )
        self.finished = counter("request_success", "Choices that ended, by reason.", "finished_reason")
        self._own_count = len(registry.collectors)

    def forget_parts(self) -> None:
        """Drop the metrics that an engine's optional parts added, so that the next engine's can add them."""
        while len(self.registry.collectors) > self._own_count:
            self.registry.unregister(self.registry.collectors.pop())

    def reset_gauges(self) -> None:
        """For a model that is unloaded. The gauges read its scheduler, and would keep that in memory."""
        blocks = [self.blocks.labels(state) for state in ("free", "used", "cached")]
        for gauge in (self.running, self.waiting, self.image_bytes, *blocks):
            gauge.set_function(lambda: 0)

    def record_image(self, cached: bool) -> None:
        self._images.labels("cache" if cached else "encoder").inc()

    def record_draft(self, drafted: int, accepted: int) -> None:
        if drafted:
            self._drafts.inc()
            self._drafted.inc(drafted)
            self._accepted.inc(accepted)

    def record_step(self, rows: int, seconds: float, graphed: bool) -> None:
        self._steps("graph" if graphed else "eager").inc()
        self.computed_tokens.inc(rows)
        self.record_stage("forward", seconds)

    def record_progress(self, computed: Iterable[tuple[_Prompted, range]], generated: int) -> None:
        """A step's tokens. `computed` has each sequence with the positions that it computed."""
        self.generated_tokens.inc(generated)
        for seq, rows in computed:
            if rows.start < len(seq.prompt_ids):
                self._computed_prompts.inc(min(rows.stop, len(seq.prompt_ids)) - rows.start)

    def record_stage(self, stage: str, seconds: float) -> None:
        self._stage(stage).observe(seconds)

    def record_start(self, queued: float, prompt_tokens: int, cached_tokens: int) -> None:
        self.queue_time.observe(queued)
        self.prompt_tokens.inc(prompt_tokens)
        self.cache_hits.inc(cached_tokens)

    def record_tokens(self, count: int, since_arrival: float, since_last: float | None) -> None:
        """One choice's tokens from one step. Those after the first took no time of their own."""
        latency = self._between_tokens
        latency.counts[0] += count - 1
        if since_last is None:
            self.first_token.observe(since_arrival)
        else:
            latency.counts[bisect_left(_SECONDS, since_last)] += 1
            latency.total += since_last

    def record_end(self, since_arrival: float, reason: str) -> None:
        self.end_to_end.observe(since_arrival)
        self.finished.labels(reason).inc()
