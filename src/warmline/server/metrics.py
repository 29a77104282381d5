"""Prometheus metrics under vLLM's names, so that its dashboards work."""

import shutil
import time
from collections.abc import Callable
from pathlib import Path

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, generate_latest

from warmline.engine.scheduler import Scheduler
from warmline.outputs import RequestOutput
from warmline.runtime.host import Host
from warmline.runtime.options import Options
from warmline.server.catalog import ServedModel
from warmline.server.model_pool import ModelPool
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
_GAUGES = {
    "num_requests_running": "Sequences in the batch.",
    "num_requests_waiting": "Sequences in the queue, and requests on their way to it.",
    "kv_cache_usage_perc": "Blocks in use; 1 is all.",
}


class Metrics:
    """No label names a user, so whoever scrapes them learns nothing of one."""

    def __init__(
        self, host: Host, pool: ModelPool, preparation: PreparationPools, options: Options
    ) -> None:
        self._pool, self._preparation = pool, preparation
        self._models: dict[str, ServedModel] = {}
        self._registry = registry = CollectorRegistry()
        labels = ["model_name"]
        self._gauges = {
            name: Gauge(f"vllm:{name}", help, labels, registry=registry)
            for name, help in _GAUGES.items()
        }
        self._counters = {
            name: Counter(f"vllm:{name}", help, labels, registry=registry)
            for name, help in _COUNTERS.items()
        }
        self._histograms = {
            name: Histogram(f"vllm:{name}", help, labels, registry=registry, buckets=_SECONDS)
            for name, help in _HISTOGRAMS.items()
        }
        self._successes = Counter(
            "vllm:request_success",
            "Finished replies.",
            [*labels, "finished_reason"],
            registry=registry,
        )
        self._errors = Counter(
            "warmline:request_errors", "Requests that failed.", ["status"], registry=registry
        )
        # Only two series per adapter, since there may be thousands.
        self._adapter_requests, self._adapter_tokens = (
            Counter(f"warmline:adapter_{name}", help, ["adapter"], registry=registry)
            for name, help in (("requests", "Finished requests."), ("tokens", "Generated tokens."))
        )
        for name, (help, read) in self._server_gauges(host, options).items():
            Gauge(f"warmline:{name}", help, registry=registry).set_function(read)
        host.disk.size()  # so that the first scrape finds it measured

    def _server_gauges(
        self, host: Host, options: Options
    ) -> dict[str, tuple[str, Callable[[], float]]]:
        pool, transcripts = self._pool, options.transcripts_file

        def schedulers() -> list[Scheduler]:
            return [each.loaded.engine.scheduler for each in pool.loaded if each.loaded]

        return {
            "models_loaded": ("Models in memory.", lambda: len(pool.loaded)),
            "model_loads": ("Times that one was loaded.", lambda: pool.loads),
            "memory_planned_bytes": (
                "What the loaded models may take of the budget.",
                lambda: sum(each.size for each in pool.loaded),
            ),
            "adapters_registered": (
                "Adapters that can be named.",
                lambda: sum(len(model.adapter_names) for model in self._models.values()),
            ),
            "adapters_resident": (
                "Adapters in memory.",
                lambda: sum(each.lora_slots.resident for each in schedulers()),
            ),
            "adapters_paged_in": (
                "Times that one was read into memory.",
                lambda: sum(each.lora_slots.page_ins for each in schedulers()),
            ),
            "disk_cache_bytes": ("KV cache blocks on disk.", host.disk.size),
            "disk_cache_failures": ("Writes to it that failed.", lambda: host.disk.failures),
            "transcripts_bytes": (
                "Sessions and stored responses.",
                lambda: transcripts.stat().st_size if transcripts.exists() else 0,
            ),
            "disk_free_bytes": ("Left where they are stored.", lambda: _free_space(transcripts)),
        }

    def add_model(self, model: ServedModel) -> None:
        """So that its series are listed before they first change."""
        self._models[model.name] = model
        for metric in (*self._counters.values(), *self._histograms.values()):
            metric.labels(model.name)

    def record_status(self, status: int) -> None:
        if status >= 400:
            self._errors.labels(status).inc()

    def forget_adapter(self, name: str) -> None:
        self._adapter_requests.remove(name)
        self._adapter_tokens.remove(name)

    def record(self, model: str, output: RequestOutput, tokens_before: int) -> None:
        """`tokens_before` were in the request's earlier outputs."""
        tokens = sum(len(reply.token_ids) for reply in output.outputs)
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

    def record_unread(self, model: str, tokens: int) -> None:
        """Generated for a client that hung up, or never read them."""
        self._counters["generation_tokens"].labels(model).inc(max(0, tokens))

    def text(self) -> bytes:
        for name, model in self._models.items():
            running, waiting, usage = 0, self._preparation.pending[name], 0.0
            if model.loaded:
                scheduler = model.loaded.engine.scheduler
                running, waiting = len(scheduler.running), waiting + len(scheduler.waiting)
                blocks = scheduler.kv_cache.full.pool
                usage = 1 - blocks.available / blocks.size if blocks.size else 0
            elif resident := self._pool.residents.get(model):
                waiting += resident.leases
            for gauge, value in zip(self._gauges.values(), (running, waiting, usage), strict=True):
                gauge.labels(name).set(value)
        return generate_latest(self._registry)


def _free_space(file: Path) -> int:
    return shutil.disk_usage(next(folder for folder in file.parents if folder.exists())).free
