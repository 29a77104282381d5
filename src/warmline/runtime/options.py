"""The options of loading a model: `LLM`'s keywords, and the flags of every command."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from os import PathLike
from pathlib import Path
from typing import Any, Self, TypeVar

import platformdirs

from warmline.errors import InputError, check_choice, check_integer
from warmline.runtime.option_values import (
    parse_domains,
    parse_generation_overrides,
    parse_media_limits,
    parse_processor_overrides,
    parse_size,
    parse_speculative_config,
    read_chat_template,
)

BUILT_IN_DRAFTERS = ("ngram", "none", "mtp")
SIZES = ("kv_cache_memory_bytes", "disk_cache_bytes")
DTYPES = ("int4", "int8", "bfloat16", "float16", "float32")

T = TypeVar("T")


def _option(default: T, help: str) -> T:
    return field(default=default, metadata={"help": help})


@dataclass(frozen=True, kw_only=True)
class Options:
    dtype: str = _option(
        "auto",
        "Weights: auto (as stored if quantised, else int8; bfloat16 on a GPU), int8, int4, "
        "bfloat16, float16 or float32.",
    )
    keep_in_fp32: Sequence[str] = _option((), "A pattern of modules to keep in float32.")
    precision: Mapping[str, str] | None = _option(None, "PATTERN=DTYPE, for some modules.")
    kv_cache_dtype: str = _option("auto", "auto (16 bits; float32 when dtype is), int8 or float32.")
    device: str = _option("auto", "auto (the CPU), cpu or cuda.")
    threads: int | None = _option(None, "Per rank. By default, its share of the usable cores.")
    max_model_len: int | None = _option(None, "Most tokens in a prompt and its reply together.")
    max_num_seqs: int = _option(64, "Most sequences that run at once.")
    max_num_batched_tokens: int = _option(512, "Most tokens computed in one step.")
    kv_cache_memory_bytes: int | None = _option(
        None, "Such as 2GB. By default, a quarter of free memory."
    )
    enable_prefix_caching: bool = _option(True, "Reuse what earlier requests computed.")
    num_scheduler_steps: int | None = _option(None, "Decode passes per step; adaptive by default.")
    lora_modules: Mapping[str, str | Path] | None = _option(None, "NAME=FOLDER or hub id.")
    max_loras: int | None = _option(
        None, "Most adapters in one batch; by default, no fewer than its sequences."
    )
    max_cpu_loras: int | None = _option(
        None, "Most adapters in memory; by default, max_num_seqs or 64."
    )
    max_lora_rank: int | None = _option(None, "Refuse adapters of a higher rank.")
    enable_lora: bool = _option(True, "For vLLM's sake: adapters are always enabled.")
    speculative_model: str | Path = _option("ngram", "ngram, none, mtp, or a draft model or head.")
    num_speculative_tokens: int | None = _option(
        None, "Draft tokens per step; adaptive by default."
    )
    speculative_config: Mapping[str, Any] | str | None = _option(None, "Those two, as in vLLM.")
    tensor_parallel_size: int = _option(1, "Ranks, each with its share of the weights.")
    distributed_executor_backend: str = _option("mp", "Where ranks run: mp (this host) or ray.")
    tool_call_parser: str | None = _option(None, "The calls' format, if not the template's.")
    reasoning_parser: str | None = _option(None, "The reasoning's format, if not the template's.")
    state_dir: str | Path | None = _option(None, "Where sessions and caches are kept.")
    disk_cache_bytes: int = _option(10**10, "The disk cache's cap, such as 2GB; 0 is off.")
    load_format: str = _option("auto", "auto, or dummy: random weights, for benchmarks.")
    runner: str = _option("auto", "auto, generate, or pooling: embed with any model.")
    revision: str | None = _option(None, "A hub model's branch, tag or commit.")
    tokenizer: str | Path | None = _option(None, "A folder or hub id, in place of the model's own.")
    chat_template: str | None = _option(None, "A Jinja template's file or text, likewise.")
    override_generation_config: Mapping[str, Any] | None = _option(
        None, "Default sampling settings, as JSON."
    )
    mmproj: str | Path | None = _option(
        None, "A GGUF's vision file; by default, the one beside it."
    )
    limit_mm_per_prompt: Mapping[str, int] | None = _option(None, 'Most images, as {"image": 4}.')
    mm_processor_kwargs: Mapping[str, Any] | None = _option(
        None, "Image processor settings, as JSON."
    )
    allowed_local_media_path: str | Path | None = _option(None, "A folder for images' file: URLs.")
    allowed_media_domains: Sequence[str] = _option((), "A host from which to fetch images.")

    @classmethod
    def from_keywords(cls, keywords: Mapping[str, Any]) -> Self:
        known = [option.name for option in fields(cls)]
        if unknown := [name for name in keywords if name not in known]:
            raise InputError(f"unknown option {unknown[0]!r}; the options are {', '.join(known)}")
        given = {name: value for name, value in keywords.items() if value is not None}
        given |= {n: parse_size(n, given[n]) for n in SIZES if isinstance(given.get(n), str)}
        return cls(**given)

    def __post_init__(self) -> None:
        if self.speculative_config is not None:
            for name, value in parse_speculative_config(self.speculative_config).items():
                if getattr(self, name) not in (getattr(Options, name), value):
                    raise InputError(f"{name} and speculative_config disagree; give one of them")
                object.__setattr__(self, name, value)
            object.__setattr__(self, "speculative_config", None)
        if self.chat_template is not None:
            object.__setattr__(self, "chat_template", read_chat_template(self.chat_template))
        if self.override_generation_config is not None:
            overrides = parse_generation_overrides(self.override_generation_config)
            object.__setattr__(self, "override_generation_config", overrides)
        self._parse_media()
        check_choice("dtype", self.dtype, ("auto", *DTYPES))
        check_choice("kv_cache_dtype", self.kv_cache_dtype, ("auto", "int8", "float32"))
        check_choice("device", self.device, ("auto", "cpu", "cuda"))
        check_integer("tensor_parallel_size", self.tensor_parallel_size, 1, 256)
        check_choice(
            "distributed_executor_backend", self.distributed_executor_backend, ("mp", "ray")
        )
        check_choice("runner", self.runner, ("auto", "generate", "pooling"))
        check_choice("load_format", self.load_format, ("auto", "dummy"))
        check_choice("enable_prefix_caching", self.enable_prefix_caching, (True, False))
        for name, most in {
            "threads": 1024,
            "max_model_len": 2**24,
            "max_num_seqs": 2**16,
            "max_num_batched_tokens": 2**20,
            "kv_cache_memory_bytes": 2**50,
            "num_scheduler_steps": 2**16,
            "num_speculative_tokens": 64,
            "max_loras": 2**16,
            "max_cpu_loras": 2**16,
            "max_lora_rank": 2**16,
        }.items():
            if getattr(self, name) is not None:
                check_integer(name, getattr(self, name), 1, most)
        check_integer("disk_cache_bytes", self.disk_cache_bytes, 0, 2**60)
        if isinstance(self.keep_in_fp32, str):
            object.__setattr__(self, "keep_in_fp32", [self.keep_in_fp32])
        if not isinstance(self.keep_in_fp32, Collection):
            raise InputError("keep_in_fp32 must be a list of module patterns")
        for name in (
            "state_dir",
            "speculative_model",
            "revision",
            "tokenizer",
            "allowed_local_media_path",
            "mmproj",
        ):
            if not isinstance(getattr(self, name), str | PathLike | None):
                raise InputError(f"{name} must be text, not {getattr(self, name)!r:.80}")
        if not isinstance(self.precision or {}, Mapping):
            raise InputError("precision must map module patterns to dtypes")
        for pattern, dtype in (self.precision or {}).items():
            check_choice(f"precision[{pattern!r}]", dtype, DTYPES)
        if not isinstance(self.lora_modules or {}, Mapping):
            raise InputError("lora_modules must map names to folders or hub ids")
        if (self.max_loras or 0) > self.resident_adapters:
            raise InputError("max_cpu_loras must be at least max_loras")

    def _parse_media(self) -> None:
        if isinstance(self.mmproj, str | PathLike):  # so that a rank finds it from any folder
            object.__setattr__(self, "mmproj", Path(self.mmproj).expanduser().absolute())
        for name, parse in (
            ("limit_mm_per_prompt", parse_media_limits),
            ("mm_processor_kwargs", parse_processor_overrides),
            ("allowed_media_domains", parse_domains),
        ):
            if getattr(self, name) is not None:
                object.__setattr__(self, name, parse(getattr(self, name)))

    def for_generation(self) -> Self:
        """For a caller that wants only text, which a decoder gives even if it has pooling files."""
        return replace(self, runner="generate") if self.runner == "auto" else self

    @property
    def resident_adapters(self) -> int:
        return self.max_cpu_loras or max(64, self.max_loras or self.max_num_seqs)

    @property
    def cache_dir(self) -> Path:
        """For files that can be rebuilt."""
        return Path(self.state_dir or platformdirs.user_cache_path("warmline")).expanduser()

    @property
    def transcripts_file(self) -> Path:
        folder = Path(self.state_dir or platformdirs.user_data_path("warmline")).expanduser()
        return folder / "sessions.sqlite"
