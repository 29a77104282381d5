"""From a model's name to its precision, memory and backend plans, before any weight is loaded."""

import logging
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from heapq import nlargest
from pathlib import Path
from typing import Any

from warmline.backends.memory import MemoryPlan, plan_kv_cache, sum_over_ranks
from warmline.backends.native.plan import NativePlan
from warmline.backends.plan import BackendConfig, BackendPlan
from warmline.engine.kv_cache.spec import window_specs
from warmline.engine.request import ModelConfig
from warmline.errors import InputError, LoadError, require_extra
from warmline.inputs.grammar import GrammarCompiler
from warmline.lora.adapter import Adapter, about_adapter
from warmline.lora.reader import CONFIG, WEIGHTS, AdapterReader
from warmline.models import read_family
from warmline.models.family import Config
from warmline.program.ops import Value
from warmline.program.program import Program
from warmline.runtime.config import RuntimeConfig
from warmline.runtime.options import Options
from warmline.sampling_params import SamplingParams
from warmline.spec_decode.draft_state import DRAFT_STATE_BUFFERS, buffer_blocks
from warmline.spec_decode.loading import read_drafter
from warmline.spec_decode.speculator import MAX_DRAFT_TOKENS
from warmline.system.progress import track
from warmline.weights.checkpoint import Checkpoint, RandomCheckpoint
from warmline.weights.network import Network
from warmline.weights.precision import plan_precision
from warmline.weights.sources.folder import FolderSource
from warmline.weights.sources.gguf.header import is_gguf
from warmline.weights.sources.gguf.source import GGUFSource
from warmline.weights.sources.hub import find_folder, find_model
from warmline.weights.sources.source import ModelSource

logger = logging.getLogger("warmline")

# Chooses hidden states to store in the KV cache blocks, as draft heads read them, each by a name.
HiddenStates = Callable[[Program], Mapping[str, Value]]


class ModelPlan:
    """A model's files, read and checked, and its plans. Holds no weights."""

    def __init__(
        self,
        model: str | Path,
        options: Options,
        keeps: HiddenStates | None = None,
        memory: MemoryPlan | None = None,
    ) -> None:
        """A rank is given its driver's `memory`, so that all have the same number of blocks."""
        self.name, self.options = str(model), options
        self.config = config = RuntimeConfig.resolve(options)
        is_dummy = options.load_format == "dummy"
        self.source: ModelSource = (
            GGUFSource(file.absolute())
            if isinstance(model, str | Path) and is_gguf(file := Path(model).expanduser())
            else FolderSource(find_model(model, options.revision, not is_dummy))
        )
        outer = Config(self.source.config(), options.max_model_len)
        family, self.hf_config = read_family(outer)
        self.program = family.trace(self.hf_config)
        self.checkpoint: Checkpoint = RandomCheckpoint()
        if not is_dummy:
            self.program, self.checkpoint = self.source.open_checkpoint(self.program, family)
        modules = self.program.modules
        self.precision = plan_precision(
            modules, self.checkpoint, config.precision, family.keep_in_fp32
        )
        self.tokenizer = self.source.tokenizer()
        self.template = self.source.chat_template(self.tokenizer)

        target = Network(self.source.path, (self.program,), self.checkpoint, self.precision)
        self.drafter, kept = None, keeps(self.program) if keeps else {}
        if config.speculative.model not in ("ngram", "none"):
            self.drafter = read_drafter(config.speculative, target, self.tokenizer)
            kept = self.drafter.reads
        self.rank_plans = self._plan_ranks(replace(target, programs=(self.program.keeping(kept),)))

        self.adapter_reader = AdapterReader(self.program, self.checkpoint, family.base_prefix)
        named = [*(options.lora_modules or {}).items()]
        self.adapters = [self.read_adapter(*pair) for pair in track(named, "Checking adapters")]

        self.window_specs = window_specs(self.program)
        self.draft_buffer_blocks = 0
        if self.rank_plans[0].draft_state_bytes:
            draft_tokens = config.speculative.num_speculative_tokens or MAX_DRAFT_TOKENS
            self.draft_buffer_blocks = buffer_blocks(draft_tokens)
        self.memory = memory or plan_kv_cache(
            self._needs(), self.program.context_length, self.window_specs, config.memory
        )
        self.model_config = self._model_config(outer, self.source.generation_config())

    def _plan_ranks(self, target: Network) -> list[BackendPlan]:
        config, ranks = self.config.backend, self.config.backend.ranks
        make: Callable[[Network, Network | None, BackendConfig], BackendPlan] = NativePlan
        if config.kind == "torch":
            require_extra("the torch backend", "torch", "torch")
            from warmline.backends.torch.plan import TorchPlan

            make = TorchPlan
        drafter = self.drafter.network if self.drafter else None
        return [
            make(target.share(r, ranks), drafter and drafter.share(r, ranks), config)
            for r in range(ranks)
        ]

    @property
    def _sharing_memory(self) -> list[BackendPlan]:
        """The ranks that draw on one pool of memory: all, or else the last, the largest shard."""
        is_local = self.config.backend.are_ranks_local
        return (
            self.rank_plans
            if is_local and self.rank_plans[0].shares_memory
            else self.rank_plans[-1:]
        )

    def _needs(self) -> MemoryPlan:
        plans = self._sharing_memory
        needs = sum_over_ranks([plan.needs for plan in plans])
        draft_state = (
            DRAFT_STATE_BUFFERS
            * self.draft_buffer_blocks
            * sum(plan.draft_state_bytes for plan in plans)
        )
        return replace(
            needs,
            free=plans[0].free_memory(),
            drafter=needs.drafter + draft_state,
            adapters=self._resident_bytes(self.adapters),
        )

    def read_adapter(self, name: str, source: str | Path) -> Adapter:
        """Validates every tensor, then drops them: a LoRA slot reads them again when needed."""
        if not isinstance(name, str) or not 0 < len(name) <= 256 or not name.isprintable():
            raise InputError(
                f"an adapter's name is 1 to 256 printable characters, not {name!r:.80}"
            )
        try:
            folder = find_folder(source, None, (CONFIG, WEIGHTS))
            contents = self.adapter_reader.read(folder)
            rank = max((p.up.shape[1] for p in contents.patches if p.up is not None), default=0)
            if rank > (self.options.max_lora_rank or rank):
                raise LoadError(f"its rank of {rank} is above max_lora_rank")
        except InputError as error:
            raise about_adapter(name, error) from error
        base = contents.config.base_model
        # Only a warning: the same weights go by many names.
        if base and Path(base).name.lower() != Path(self.name).name.lower():
            logger.warning("the adapter %r was trained on %s, not on %s", name, base, self.name)
        size = sum(plan.adapter_bytes(contents.patches) for plan in self._sharing_memory)
        return Adapter(name, str(source), folder, contents.digest, contents.checksum, size)

    def check_room_for(self, adapters: Iterable[Adapter]) -> None:
        replace(self.memory, adapters=self._resident_bytes(adapters)).check()

    def _resident_bytes(self, adapters: Iterable[Adapter]) -> int:
        return sum(nlargest(self.config.lora_slots.max_cpu_loras, (a.size for a in adapters)))

    def _model_config(self, outer: Config, generation: Mapping[str, Any]) -> ModelConfig:
        vocabulary = self.program.logits.width
        special = self.tokenizer.special
        ends: list[Any] = [self.tokenizer.id_of(special.get(f"{n}_token")) for n in ("eos", "eot")]
        for listed in (
            fields.get("eos_token_id")
            for fields in (generation, outer.fields, self.hf_config.fields)
        ):
            ends += listed if isinstance(listed, list) else [listed]
        eos_tokens = frozenset(t for t in ends if isinstance(t, int) and 0 <= t < vocabulary)
        try:
            defaults = SamplingParams.from_generation_config(generation)
        except InputError as error:
            raise LoadError(f"in {self.source.path / 'generation_config.json'}, {error}") from error
        return ModelConfig(
            tokenizer=self.tokenizer,
            vocabulary=vocabulary,
            context_length=min(self.program.context_length, self.memory.cache_tokens),
            eos_tokens=eos_tokens,
            grammars=GrammarCompiler(self.tokenizer, vocabulary, eos_tokens),
            defaults=defaults,
        )
