"""From a model's name to a warm backend, with every check made before memory is spent."""

import logging
from array import array
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from heapq import nlargest
from pathlib import Path
from typing import Any

from warmline.backends.native.adapters import AdapterLayout
from warmline.backends.native.backend import NativeBackend
from warmline.backends.native.plan import NativePlan
from warmline.drafters.files import read_drafter
from warmline.drafters.lookup import LookupDrafter
from warmline.drafters.network import NetworkDrafter
from warmline.engine.drafter import Drafter
from warmline.engine.request import ModelFacts
from warmline.engine.speculator import Speculator
from warmline.engine.step import Backend, Entry, Settings, Step
from warmline.errors import InputError, LoadError
from warmline.models import family_of
from warmline.models.family import Config, Family
from warmline.options import Options
from warmline.program.ops import Program, Value
from warmline.progress import track
from warmline.sampling_params import SamplingParams
from warmline.text.calibration_text import calibration_samples
from warmline.text.chat_template import ChatTemplate, read_templates
from warmline.text.grammar import GrammarCompiler
from warmline.text.tokenizer import Tokenizer, special_tokens
from warmline.weights.adapters import CONFIG, WEIGHTS, Adapter, AdapterReader, about_adapter
from warmline.weights.checkpoint import (
    QUANTIZED_ADVICE,
    Checkpoint,
    RandomCheckpoint,
    SafetensorsCheckpoint,
    stored_tensors,
)
from warmline.weights.folder import find_folder, find_model, read_json
from warmline.weights.network import Network
from warmline.weights.precision import plan_precision

logger = logging.getLogger("warmline")


class Blueprint:
    """A model's files, read and checked, and its plans. Holds no weights."""

    def __init__(
        self,
        model: str | Path,
        options: Options,
        keeps: Callable[[Program], Mapping[str, Value]] | None = None,
    ) -> None:
        """`keeps` names values of the model for its blocks to carry, as a head's `reads` do."""
        self.name, self.options = str(model), options
        is_dummy = options.load_format == "dummy"
        self.folder = find_model(model, options.revision, with_weights=not is_dummy)
        self.config = Config(read_json(self.folder / "config.json"), options.max_model_len)
        if self.config.get("quantization_config") or self.config.get("quantization"):
            raise LoadError(f"{model} has a quantization_config: {QUANTIZED_ADVICE}")
        family = family_of(self.config)
        self.program = family.trace(self.config)
        self.checkpoint: Checkpoint = RandomCheckpoint() if is_dummy else self._checkpoint(family)
        modules = self.program.modules
        self.precision = plan_precision(modules, self.checkpoint, options, family.keep_in_fp32)
        self.tokenizer, self.template = self._read_text_files()

        self._adapter_reader = AdapterReader(self.program, self.checkpoint, family.base_prefix)
        named = [*(options.lora_modules or {}).items()]
        self.adapters = [self.read_adapter(*pair) for pair in track(named, "Checking adapters")]

        target = Network(self.folder, (self.program,), self.checkpoint, self.precision)
        self.drafter, kept = None, keeps(self.program) if keeps else {}
        if options.speculative_model not in ("ngram", "none"):
            self.drafter = read_drafter(options.speculative_model, target, self.tokenizer, options)
            kept = self.drafter.reads
        self.plan = NativePlan(
            replace(target, programs=(self.program.keeping(kept),)),
            self.drafter.network if self.drafter else None,
            self._resident_bytes(self.adapters),
            options,
        )
        self.facts = self._facts(read_json(self.folder / "generation_config.json"))

    def _checkpoint(self, family: Family) -> Checkpoint:
        stored, declared = stored_tensors(self.folder), self.program.tensors
        checkpoint = SafetensorsCheckpoint(self.folder, stored, declared, family.base_prefix)
        if unused := checkpoint.unused:
            logger.warning(
                "config.json has no use for %d of the tensors, such as %s", len(unused), unused[0]
            )
        return checkpoint

    def _read_text_files(self) -> tuple[Tokenizer, ChatTemplate]:
        config = {
            name: value
            for file in ("special_tokens_map.json", "chat_template.json", "tokenizer_config.json")
            for name, value in read_json(self.folder / file).items()
            if value is not None
        }
        special = special_tokens(config)
        templates = read_templates(self.folder, config.get("chat_template"))
        return Tokenizer(self.folder / "tokenizer.json", special), ChatTemplate(templates, special)

    def read_adapter(self, name: str, source: str | Path) -> Adapter:
        """Checks all of it, and keeps none of its weights."""
        if not isinstance(name, str) or not 0 < len(name) <= 256 or not name.isprintable():
            raise InputError(
                f"an adapter's name is 1 to 256 printable characters, not {name!r:.80}"
            )
        try:
            folder = find_folder(source, None, (CONFIG, WEIGHTS))
            contents = self._adapter_reader.read(folder)
            rank = max((p.up.shape[1] for p in contents.patches if p.up is not None), default=0)
            if rank > (self.options.max_lora_rank or rank):
                raise LoadError(f"its rank of {rank} is above max_lora_rank")
        except InputError as error:
            raise about_adapter(name, error) from error
        base = contents.config.base_model
        # Only a warning: the same weights go by many names.
        if base and Path(base).name.lower() != Path(self.name).name.lower():
            logger.warning("the adapter %r was trained on %s, not on %s", name, base, self.name)
        size = AdapterLayout(contents.patches, self.precision).arrays.size
        return Adapter(name, str(source), folder, contents.digest, contents.checksum, size)

    def check_room_for(self, adapters: Iterable[Adapter]) -> None:
        replace(self.plan.memory, adapters=self._resident_bytes(adapters)).check()

    def _resident_bytes(self, adapters: Iterable[Adapter]) -> int:
        return sum(nlargest(self.options.resident_adapters, (a.size for a in adapters)))

    def _facts(self, generation: Mapping[str, Any]) -> ModelFacts:
        vocabulary = self.program.logits.width
        special = self.tokenizer.special
        ends: list[Any] = [self.tokenizer.id_of(special.get(f"{n}_token")) for n in ("eos", "eot")]
        for listed in (generation.get("eos_token_id"), self.config.get("eos_token_id")):
            ends += listed if isinstance(listed, list) else [listed]
        eos_tokens = frozenset(t for t in ends if isinstance(t, int) and 0 <= t < vocabulary)
        try:
            defaults = SamplingParams.from_generation_config(generation)
        except InputError as error:
            raise LoadError(f"in {self.folder / 'generation_config.json'}, {error}") from error
        return ModelFacts(
            tokenizer=self.tokenizer,
            vocabulary=vocabulary,
            context_length=min(self.program.context_length, self.plan.memory.cache_tokens),
            eos_tokens=eos_tokens,
            grammars=GrammarCompiler(self.tokenizer, vocabulary, eos_tokens),
            defaults=defaults,
        )

    def load_backend(self) -> NativeBackend:
        self.plan.memory.check()
        # Warnings, since they must be seen by a program that has not set logging up.
        if self.options.dtype == "auto":
            logger.warning("dtype auto chose int8 weights for %s", self.name)
        if self.facts.context_length < self.program.context_length:
            logger.warning(
                "the cache limits a sequence to %d tokens, of this model's %d",
                self.facts.context_length,
                self.program.context_length,
            )
        positions = min([1024, *(t.shape[0] for t in self.program.position_tables)])
        samples = calibration_samples(
            self.tokenizer, self.template, self.facts.vocabulary, positions
        )
        folder = self.options.cache_dir / "weights"
        backend = NativeBackend(self.plan, samples, folder, self._adapter_reader)
        # One real step, so that the first request pays for no page faults or thread starts.
        rows = min(4, self.options.max_num_batched_tokens, self.facts.context_length)
        tokens, settings = array("i", [0] * rows), Settings(temperature=1, logprobs=1)
        entry = Entry(tokens, array("i", [0]), 0, rows, rows, 0, settings, drafts=rows - 1)
        backend.submit(Step.of([entry]))
        backend.result()
        return backend

    def speculator(self, backend: Backend) -> Speculator:
        options = self.options
        drafters: list[Drafter] = [] if options.speculative_model == "none" else [LookupDrafter()]
        if self.drafter:
            network = NetworkDrafter(self.drafter, backend, options.max_num_batched_tokens)
            network.warm_up()
            # A fixed length means the named drafter alone.
            drafters = [network] if options.num_speculative_tokens else [*drafters, network]
        return Speculator(drafters, options.num_speculative_tokens)
