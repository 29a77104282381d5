"""Resolves the user's options, once, into a small frozen config for each part of the engine."""

import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from warmline.backends.memory import MemoryConfig
from warmline.backends.plan import BackendConfig
from warmline.engine.kv_cache.manager import KVCacheConfig
from warmline.engine.lora_slots import LoRASlotConfig
from warmline.engine.scheduler import SchedulerConfig
from warmline.errors import check_choice
from warmline.inputs.media import MAX_IMAGES, MediaConfig
from warmline.inputs.named_formats import ParserConfig
from warmline.runtime.options import Options
from warmline.spec_decode.loading import SpeculativeConfig
from warmline.storage.disk_cache import DiskCacheConfig
from warmline.weights.precision import PrecisionConfig


@dataclass(frozen=True)
class RuntimeConfig:
    """Only `runtime/` holds the whole of it. It hands each part its own."""

    precision: PrecisionConfig
    backend: BackendConfig
    memory: MemoryConfig
    kv_cache: KVCacheConfig
    disk_cache: DiskCacheConfig
    scheduler: SchedulerConfig
    lora_slots: LoRASlotConfig
    parsers: ParserConfig
    speculative: SpeculativeConfig
    packed_weights_folder: Path
    media: MediaConfig

    @classmethod
    def resolve(cls, options: Options) -> Self:
        sequences, rows = options.max_num_seqs, options.max_num_batched_tokens
        slots, weights_folder = options.resident_adapters, options.cache_dir / "weights"
        dtype = options.dtype.replace("auto", "bfloat16" if options.device == "cuda" else "int8")
        keeps_stored = options.dtype == "auto"
        overrides = (
            *(options.precision or {}).items(),
            *((pattern, "float32") for pattern in options.keep_in_fp32),
        )
        return cls(
            PrecisionConfig(dtype, overrides, keeps_stored),
            _backend_config(options),
            MemoryConfig(options.kv_cache_memory_bytes, options.max_model_len, sequences, rows),
            KVCacheConfig(options.enable_prefix_caching, rows),
            disk_cache_config(options),
            SchedulerConfig(sequences, rows, options.num_scheduler_steps),
            LoRASlotConfig(options.max_loras or slots, slots),
            ParserConfig(options.tool_call_parser, options.reasoning_parser),
            SpeculativeConfig(
                options.speculative_model,
                options.num_speculative_tokens,
                PrecisionConfig(dtype, (), keeps_stored),  # the overrides name the target's modules
                weights_folder,
            ),
            weights_folder,
            _media_config(options),
        )

    def for_whole_sequences(self, context_length: int) -> Self:
        """An encoder's step must have room for its longest sequence."""
        scheduler = replace(self.scheduler, chunks_prefill=False)
        rows = scheduler.most_rows(context_length)
        backend = replace(self.backend, max_num_batched_tokens=rows)
        return replace(self, scheduler=scheduler, backend=backend)


def disk_cache_config(options: Options) -> DiskCacheConfig:
    max_bytes = options.disk_cache_bytes if options.enable_prefix_caching else 0
    return DiskCacheConfig(options.cache_dir / "blocks", max_bytes)


def _media_config(options: Options) -> MediaConfig:
    folder = options.allowed_local_media_path
    return MediaConfig(
        (options.limit_mm_per_prompt or {}).get("image", MAX_IMAGES),
        Path(folder).expanduser().absolute() if folder else None,
        tuple(options.allowed_media_domains),
    )


def _backend_config(options: Options) -> BackendConfig:
    kind, is_cuda = os.environ.get("WARMLINE_BACKEND") or "native", options.device == "cuda"
    check_choice("WARMLINE_BACKEND", kind, ("native", "torch"))
    follows_weights = options.kv_cache_dtype == "auto" and options.dtype == "float32"
    return BackendConfig(
        kind="torch" if is_cuda else kind,
        device="cuda" if is_cuda else "cpu",
        threads=options.threads,
        ranks=options.tensor_parallel_size,
        are_ranks_local=options.distributed_executor_backend == "mp",
        kv_cache_dtype="float32" if follows_weights else options.kv_cache_dtype,
        max_num_seqs=options.max_num_seqs,
        max_num_batched_tokens=options.max_num_batched_tokens,
        lora_slots=options.resident_adapters,
    )
