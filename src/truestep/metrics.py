"""Prometheus metrics, under vLLM's names where it has them."""

import time
from functools import cache

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram

from truestep.request import Delta
from truestep.scheduling.sequence import Sequence

_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 150, 600)


class Metrics:
    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()

        def counter(name: str, help: str, *labels: str) -> Counter:
            return Counter(f"truestep:{name}", help, labels, registry=registry)

        def gauge(name: str, help: str, *labels: str) -> Gauge:
            return Gauge(f"truestep:{name}", help, labels, registry=registry)

        def seconds(name: str, help: str, *labels: str) -> Histogram:
            return Histogram(f"truestep:{name}_seconds", help, labels, registry=registry, buckets=_SECONDS)

        self.first_token = seconds("time_to_first_token", "From arrival to a choice's first token.")
        self.between_tokens = seconds("inter_token_latency", "Between a choice's tokens.")
        self.end_to_end = seconds("e2e_request_latency", "From arrival to a choice's end.")
        self.queue_time = seconds("request_queue_time", "From arrival to a choice's first step.")
        self._stage = cache(seconds("stage", "Time in each stage of a step.", "stage").labels)
        self.running = gauge("num_requests_running", "Choices that hold cache blocks.")
        self.waiting = gauge("num_requests_waiting", "Choices that are queued.")
        self.blocks = gauge("kv_cache_blocks", "Cache blocks: free, used, or cached for reuse.", "state")
        self.prompt_tokens = counter("prompt_tokens", "Prompt tokens, counted for each choice.")
        self.cache_hits = counter("prefix_cache_hits", "Prompt tokens that were not computed again.")
        self.computed_tokens = counter("computed_tokens", "Rows that went through the model.")
        self._steps = cache(counter("steps", "Steps, run op by op (eager) or as a graph.", "mode").labels)
        self.generated_tokens = counter("generation_tokens", "Tokens sampled.")
        self.preemptions = counter("num_preemptions", "Choices put back in the queue to make room.")
        self.anomalies = counter("anomalies", "Choices failed by NaN or Inf.")
        self._drafts = counter("spec_decode_num_drafts", "Times that a choice had guesses checked.")
        self._drafted = counter("spec_decode_num_draft_tokens", "Guessed tokens that were checked.")
        self._accepted = counter("spec_decode_num_accepted_tokens", "Guessed tokens that were right.")
        self._images = counter("images", "Images in prompts: encoded, or found in the cache.", "source")
        self.image_bytes = gauge("encoder_cache_bytes", "Memory that the embeddings of images take.")
        self.finished = counter("request_success", "Choices that ended, by reason.", "finished_reason")

    def record_image(self, cached: bool) -> None:
        self._images.labels("cache" if cached else "encoder").inc()

    def record_draft(self, drafted: int, accepted: int) -> None:
        if drafted:
            self._drafts.inc()
            self._drafted.inc(drafted)
            self._accepted.inc(accepted)

    def record_step(self, graphed: bool) -> None:
        self._steps("graph" if graphed else "eager").inc()

    def record_stage(self, stage: str, seconds: float) -> None:
        self._stage(stage).observe(seconds)


class Meter:
    """Records the metrics of one choice."""

    def __init__(self, metrics: Metrics, arrived: float) -> None:
        self._metrics = metrics
        self._arrived = arrived
        self._queued = True
        self._last_token: float | None = None

    def stepped(self, seq: Sequence, step_started: float) -> None:
        if self._queued:
            self._queued = False
            self._metrics.queue_time.observe(step_started - self._arrived)
            self._metrics.prompt_tokens.inc(len(seq.prompt_ids))
            self._metrics.cache_hits.inc(seq.reused or 0)

    def delivered(self, delta: Delta) -> None:
        metrics, now = self._metrics, time.perf_counter()
        if delta.token_ids:
            if self._last_token is None:
                metrics.first_token.observe(now - self._arrived)
            else:
                metrics.between_tokens.observe(now - self._last_token)
            metrics.generated_tokens.inc(len(delta.token_ids))
            self._last_token = now
        if delta.finish_reason:
            metrics.end_to_end.observe(now - self._arrived)
            metrics.finished.labels(delta.finish_reason).inc()
