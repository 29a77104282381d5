"""Prometheus metrics under vLLM's names, so that its dashboards work."""

import time
from collections.abc import Callable

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, generate_latest

from warmline.outputs import RequestOutput
from warmline.runtime.loaded_model import LoadedModel
from warmline.server.preparation import PreparationPools

_SECONDS = (0.01, 0.02, 0.04, 0.08, 0.15, 0.3, 0.5, 1, 2.5, 5, 10, 20, 40, 80, 160, 640, 2560)
_COUNTERS = {
    "prompt_tokens": "Prompt tokens, cached or not.",
    "generation_tokens": "Generated tokens.",
    "prefix_cache_queries": "Prompt tokens looked up in the cache.",
    "prefix_cache_hits": "Prompt tokens found in the cache, in memory or on disk.",
    "num_preemptions": "Times that a sequence gave up its blocks.",
    "spec_decode_num_draft_tokens": "Draft tokens that were verified.",
    "spec_decode_num_accepted_tokens": "Draft tokens that were accepted.",
}
_HISTOGRAMS = {
    "request_queue_time_seconds": "From arrival to the first step.",
    "time_to_first_token_seconds": "From arrival to the first token.",
    "request_time_per_output_token_seconds": "A request's mean time between tokens.",
    "e2e_request_latency_seconds": "From arrival to the last token.",
}


class Metrics:
    def __init__(self, loaded: LoadedModel, model: str, preparation: PreparationPools) -> None:
        self._model, scheduler = model, loaded.engine.scheduler
        self._registry = registry = CollectorRegistry()
        labels, pool = ["model_name"], scheduler.kv_cache.full.pool
        gauges: dict[str, tuple[str, Callable[[], float]]] = {
            "num_requests_running": ("Sequences in the batch.", lambda: len(scheduler.running)),
            "num_requests_waiting": (
                "Sequences in the queue, and requests on their way to it.",
                lambda: len(scheduler.waiting) + preparation.pending,
            ),
            "kv_cache_usage_perc": (
                "Blocks in use; 1 is all.",
                lambda: 1 - pool.available / pool.size,
            ),
        }
        for name, (help, read) in gauges.items():
            Gauge(f"vllm:{name}", help, labels, registry=registry).labels(model).set_function(read)
        self._counters = {
            name: Counter(f"vllm:{name}", help, labels, registry=registry)
            for name, help in _COUNTERS.items()
        }
        self._histograms = {
            name: Histogram(f"vllm:{name}", help, labels, registry=registry, buckets=_SECONDS)
            for name, help in _HISTOGRAMS.items()
        }
        for metric in (*self._counters.values(), *self._histograms.values()):
            metric.labels(model)  # so that it is listed before its first request
        self._successes = Counter(
            "vllm:request_success",
            "Finished replies.",
            [*labels, "finished_reason"],
            registry=registry,
        )
        self._add_adapter_metrics(loaded)

    def _add_adapter_metrics(self, loaded: LoadedModel) -> None:
        """Only two series per adapter, since there may be thousands."""
        registry, pool = self._registry, loaded.engine.scheduler.lora_slots
        gauges: dict[str, tuple[str, Callable[[], float]]] = {
            "registered": ("Adapters that can be named.", lambda: len(loaded.adapters.by_name)),
            "resident": ("Adapters in memory.", lambda: pool.resident),
            "paged_in": ("Times that one was read into memory.", lambda: pool.page_ins),
        }
        for name, (help, read) in gauges.items():
            Gauge(f"warmline:adapters_{name}", help, registry=registry).set_function(read)
        self._adapter_requests, self._adapter_tokens = (
            Counter(f"warmline:adapter_{name}", help, ["adapter"], registry=registry)
            for name, help in (("requests", "Finished requests."), ("tokens", "Generated tokens."))
        )

    def forget_adapter(self, name: str) -> None:
        self._adapter_requests.remove(name)
        self._adapter_tokens.remove(name)

    def record(self, output: RequestOutput, tokens_before: int) -> None:
        """`tokens_before` were in the request's earlier outputs."""
        model, tokens = self._model, sum(len(reply.token_ids) for reply in output.outputs)
        if output.adapter:
            self._adapter_tokens.labels(output.adapter).inc(tokens)
            self._adapter_requests.labels(output.adapter).inc(output.finished)
        counts, seconds = {"generation_tokens": tokens}, {}
        times, now = output.metrics, time.monotonic()
        first_token = times.first_token_time or now
        if not tokens_before:
            counts["prompt_tokens"] = counts["prefix_cache_queries"] = len(output.prompt_token_ids)
            counts["prefix_cache_hits"] = output.num_cached_tokens
            scheduled = times.first_scheduled_time or now
            seconds["request_queue_time_seconds"] = scheduled - times.arrival_time
            seconds["time_to_first_token_seconds"] = first_token - times.arrival_time
        if times.finished_time:
            counts["num_preemptions"] = times.num_preemptions
            counts["spec_decode_num_draft_tokens"] = times.num_draft_tokens
            counts["spec_decode_num_accepted_tokens"] = times.num_accepted_tokens
            seconds["e2e_request_latency_seconds"] = times.finished_time - times.arrival_time
            if (gaps := tokens_before + tokens - 1) > 0:
                decoding = times.finished_time - first_token
                seconds["request_time_per_output_token_seconds"] = decoding / gaps
        for name, count in counts.items():
            self._counters[name].labels(model).inc(count)
        for name, value in seconds.items():
            self._histograms[name].labels(model).observe(value)
        for reply in output.outputs:
            if reply.finish_reason:
                self._successes.labels(model, reply.finish_reason).inc()

    def record_unread(self, tokens: int) -> None:
        """Generated for a client that hung up, or never read them."""
        self._counters["generation_tokens"].labels(self._model).inc(max(0, tokens))

    def text(self) -> bytes:
        return generate_latest(self._registry)
