"""From a model's name to its precision, memory and backend plans, before any weight is loaded."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from heapq import nlargest
from pathlib import Path
from types import MappingProxyType

from warmline.backends.memory import MemoryBudget, MemoryPlan, plan_kv_cache, sum_over_ranks
from warmline.backends.native.plan import NativePlan
from warmline.backends.plan import BackendConfig, BackendPlan
from warmline.engine.kv_cache.spec import window_specs
from warmline.engine.request import ModelConfig
from warmline.engine.step import BLOCK_TOKENS
from warmline.errors import InputError, LoadError, require_extra
from warmline.inputs.chat_template import ChatTemplate
from warmline.inputs.grammar import GrammarCompiler
from warmline.inputs.pooling_prompts import QWEN3_RERANKER_TEMPLATE
from warmline.inputs.tokenizer import Tokenizer
from warmline.lora.adapter import Adapter
from warmline.lora.reader import AdapterReader
from warmline.models import read_family
from warmline.models.family import Config
from warmline.models.pooling import PoolingConfig, with_pooling
from warmline.program.ops import CacheGroup, Value
from warmline.program.program import Program
from warmline.runtime.adapter_loader import AdapterLoader
from warmline.runtime.config import RuntimeConfig
from warmline.runtime.generation_defaults import default_params, end_tokens, with_overrides
from warmline.runtime.model_files import ModelFiles
from warmline.runtime.options import Options
from warmline.runtime.short_texts import float_network
from warmline.runtime.vision import Vision
from warmline.spec_decode.draft_state import DRAFT_STATE_BUFFERS, buffer_blocks
from warmline.spec_decode.loading import read_drafter
from warmline.spec_decode.speculator import MAX_DRAFT_TOKENS
from warmline.system.progress import track
from warmline.weights.checkpoint import Checkpoint, RandomCheckpoint
from warmline.weights.network import Network
from warmline.weights.precision import plan_precision
from warmline.weights.sources.folder import FolderSource
from warmline.weights.sources.gguf.mmproj import MmprojSource
from warmline.weights.sources.source import VisionSource

# Chooses hidden states to store in the KV cache blocks, as draft heads read them, each by a name.
HiddenStates = Callable[[Program], Mapping[str, Value]]


class ModelPlan:
    """A model's files, read and checked, and its plans. Holds no weights."""

    def __init__(
        self,
        model: str | Path | ModelFiles,
        options: Options,
        keeps: HiddenStates | None = None,
        memory: MemoryPlan | None = None,
        budget: MemoryBudget | None = None,
    ) -> None:
        """A rank is given its driver's `memory`, so that all have the same number of blocks."""
        files = model if isinstance(model, ModelFiles) else _checked_download(model, options)
        self.files, self.name, self.options = files, files.name, options
        self.config = config = RuntimeConfig.resolve(options)
        self.budget = budget
        self.source = files.model.open()
        outer = Config(self.source.config(), options.max_model_len, self.source.config_name)
        family, self.hf_config = read_family(outer)
        traced = family.trace(self.hf_config)
        has_drafter = config.speculative.model not in ("ngram", "none")
        may_generate = options.runner == "auto" and traced.output == "logits"
        runner = "generate" if may_generate and has_drafter else options.runner
        pooling = PoolingConfig() if runner == "generate" else self.source.pooling_config()
        self.program, self.pooling = with_pooling(traced, family, self.hf_config, pooling, runner)
        # Whether only its files made it pool, so that runner="generate" would give text.
        self.could_generate = self.pools and may_generate
        if self.program.needs_whole_sequences:
            self.config = config = config.for_whole_sequences(self.program.context_length)
        self.checkpoint: Checkpoint = RandomCheckpoint()
        if options.load_format != "dummy":
            self.program, self.checkpoint = self.source.open_checkpoint(self.program, family)
        self.tokenizer, self.own_template = self._read_text_settings()
        modules, precision = self.program.modules, config.precision
        self._vision = self._plan_vision()
        if isinstance(self._vision, Vision):
            precision = self._vision.without_own(precision, modules)
        # What follows pooling runs once for each text, so quantising it would gain nothing.
        body = traced.without_head() if traced.output == "logits" else traced
        heads = [module.name for module in modules[len(body.modules) :] if self.pools]
        self.precision = plan_precision(
            modules, self.checkpoint, precision, (*family.keep_in_fp32, *heads)
        )
        self.template = self.own_template
        if options.chat_template:
            self.template = ChatTemplate({"default": options.chat_template}, self.tokenizer.special)
        self.pooling, self.pooling_template = self._with_reranker_prompt()

        target = Network(self.source.path, (self.program,), self.checkpoint, self.precision)
        self.drafter, kept = None, keeps(self.program) if keeps else {}
        if has_drafter:
            if self.pools:
                raise LoadError(f"{self.name} generates no tokens, so leave out speculative_model")
            path = (files.drafter or files.model).path
            self.drafter = read_drafter(config.speculative, path, target, self.tokenizer)
            kept = self.drafter.reads
        is_default = options.dtype == "auto" and config.backend.kind == "native"
        is_encoder = self.program.needs_whole_sequences
        self.for_short_texts = float_network(target) if is_default and is_encoder else None
        self.rank_plans = self._plan_ranks(replace(target, programs=(self.program.keeping(kept),)))

        self.adapter_reader = AdapterReader(self.program, self.checkpoint, family, self.hf_config)
        self.adapter_loader = AdapterLoader(
            self.adapter_reader,
            self.name,
            self.tokenizer,
            self.own_template,
            self._sharing_memory,
            options.max_lora_rank,
        )
        named = track([*(options.lora_modules or {}).items()], "Checking adapters")
        self.adapters = [self.adapter_loader.load(*pair) for pair in named]
        self.default_adapter = None  # for requests that name none
        if files.model.ollama and files.model.ollama.adapter:
            self.default_adapter = self.adapter_loader.load(self.name, files.model.pinned)

        self.window_specs = window_specs(self.program)
        self.draft_buffer_blocks = 0
        if self.rank_plans[0].draft_state_bytes:
            draft_tokens = config.speculative.num_speculative_tokens or MAX_DRAFT_TOKENS
            self.draft_buffer_blocks = buffer_blocks(draft_tokens)
        self.memory = memory or plan_kv_cache(
            self._needs(),
            self.program.context_length,
            self.window_specs,
            config.memory,
            is_shared=bool(budget and budget.is_shared),
        )
        if isinstance(self._vision, Vision):
            self._vision.max_bidirectional_tokens = self._longest_chunk()
        self.model_config = self._model_config(outer)
        self._configs_by_ends = {self.model_config.eos_tokens: self.model_config}

    @property
    def pools(self) -> bool:
        """Whether it ends in vectors, and so can't generate."""
        return self.program.output != "logits"

    @property
    def vision(self) -> Vision:
        """For a request that has images, which is refused if the model can't see."""
        if not isinstance(self._vision, Vision):
            raise InputError(f"images are not supported by {self.name}: {self._vision}")
        return self._vision

    @property
    def sees_images(self) -> bool:
        return isinstance(self._vision, Vision)

    def check_images(self, count: int) -> None:
        if self.vision:
            self.config.media.check_count(count)

    @property
    def whole_precision(self) -> Mapping[str, str]:
        """With the vision tower's modules."""
        tower = self.vision.network.precision if self.sees_images else {}
        return MappingProxyType({**self.precision, **tower})

    def model_config_for(self, adapter: Adapter | None) -> ModelConfig:
        """An adapter may add end tokens, which grammars must allow too."""
        base, added = self.model_config, adapter.eos_tokens if adapter else ()
        ends = base.eos_tokens | {token for token in added if token < base.vocabulary}
        if ends not in self._configs_by_ends:
            grammars = GrammarCompiler(self.tokenizer, base.vocabulary, ends)
            self._configs_by_ends[ends] = replace(base, eos_tokens=ends, grammars=grammars)
        return self._configs_by_ends[ends]

    def portable(self) -> tuple[str | Path, Options]:
        """A name and options that load these very files in another process, on any host."""
        return self.files.model.pinned, replace(
            self.files.pinned(self.options),
            precision=dict(self.options.precision or {}),
            lora_modules={adapter.name: adapter.pinned for adapter in self.adapters},
            state_dir=self.options.state_dir and self.options.cache_dir.resolve(),
        )

    def _plan_vision(self) -> Vision | str:
        """Or why there is none. A tower that can't run does not keep the text model from it."""
        options = self.options
        if self.pools or not self.config.media.max_images:
            return "it only embeds text" if self.pools else "limit_mm_per_prompt allows none"
        try:
            vision = Vision(
                self._vision_source(),
                self.hf_config,
                self.tokenizer,
                self.config.precision,
                options.mm_processor_kwargs or {},
                is_dummy=options.load_format == "dummy",
            )
            self.program = vision.tower.adapt(self.program)
        except LoadError as error:
            if options.mm_processor_kwargs or options.mmproj:
                raise
            return str(error)
        return vision

    def _vision_source(self) -> VisionSource:
        if named := self.options.mmproj:
            return MmprojSource(Path(named), self.hf_config)
        if isinstance(self.source, FolderSource):
            return self.source
        if found := self.files.model.find_mmproj():
            return MmprojSource(found, self.hf_config)
        raise LoadError("no mmproj file is beside it; if it has one, give that as mmproj")

    def _longest_chunk(self) -> int:
        """Of a prompt, that one step has the rows and the sliding-window blocks for."""
        spare = (
            self.memory.num_blocks[spec.group] - spec.window_blocks - 1
            for spec in self.window_specs
            if spec.group is CacheGroup.WINDOW
        )
        return min([self.config.backend.max_num_batched_tokens, *(n * BLOCK_TOKENS for n in spare)])

    def _plan_ranks(self, target: Network) -> list[BackendPlan]:
        config, ranks = self.config.backend, self.config.backend.ranks
        make: Callable[[Network, Network | None, BackendConfig], BackendPlan] = NativePlan
        if config.kind == "torch":
            require_extra("the torch backend", "torch", "torch")
            from warmline.backends.torch.plan import TorchPlan

            make = TorchPlan
        second = self.drafter.network if self.drafter else self.for_short_texts
        return [
            make(target.share(r, ranks), second and second.share(r, ranks), config)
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
        free = self.budget.size if self.budget else plans[0].free_memory()
        needs = replace(needs, free=free, drafter=needs.drafter + draft_state)
        if self.for_short_texts:
            needs = replace(needs, weights=needs.weights + needs.drafter, drafter=0)
        return self._with_adapters(needs, self.adapters)

    def memory_with(self, adapters: Iterable[Adapter]) -> MemoryPlan:
        """Refuses if it would not fit."""
        memory = self._with_adapters(self.memory, adapters)
        memory.check()
        return memory

    def _with_adapters(self, memory: MemoryPlan, adapters: Iterable[Adapter]) -> MemoryPlan:
        every = [adapter for adapter in (*adapters, self.default_adapter) if adapter]
        resident = nlargest(self.config.lora_slots.max_cpu_loras, (each.size for each in every))
        paging = max((each.paging_size for each in every), default=0)  # they page in one at a time
        return replace(memory, adapters=sum(resident), paging=paging)

    def _read_text_settings(self) -> tuple[Tokenizer, ChatTemplate]:
        """A `tokenizer` brings its own chat template, if it has one."""
        named = self.files.tokenizer.downloaded().open() if self.files.tokenizer else None
        tokenizer = (named or self.source).tokenizer()
        if named and tokenizer.size > (rows := self.program.vocabulary):
            raise LoadError(
                f"the tokenizer {self.options.tokenizer} has {tokenizer.size:,} tokens, but the "
                f"model has only {rows:,}"
            )
        if named and (template := named.chat_template(tokenizer)).sources:
            return tokenizer, template
        return tokenizer, self.source.chat_template(tokenizer)

    def _with_reranker_prompt(self) -> tuple[PoolingConfig | None, ChatTemplate]:
        """Qwen3-Reranker's first release is, by its files, any Qwen3; so each can be asked."""
        pooling, tokenizer = self.pooling, self.tokenizer
        ids = [tokenizer.id_of(token) for token in ("yes", "no", "<|im_start|>")]
        if self.hf_config.get("model_type") != "qwen3" or None in ids:
            return pooling, self.template
        pooling = pooling or PoolingConfig(task="score", answers=tuple(filter(None, ids[:2])))
        if pooling.task != "score" or pooling.chat_variables is not None:
            return pooling, self.template
        template = ChatTemplate({"default": QWEN3_RERANKER_TEMPLATE}, tokenizer.special)
        return replace(pooling, chat_variables={}), template

    def _model_config(self, outer: Config) -> ModelConfig:
        tokenizer, vocabulary = self.tokenizer, self.program.vocabulary
        own = self.source.generation_config()
        generation = with_overrides(own, self.options.override_generation_config or {})
        configs = (generation, outer.fields, self.hf_config.fields)
        try:
            defaults = default_params(generation, tokenizer)
            ends = end_tokens(tokenizer, tokenizer.special, configs)
        except InputError as error:
            where = "generation_config.json" if self.source.path.is_dir() else "default settings"
            raise LoadError(f"in the {where} of {self.name}, {error}") from error
        eos_tokens = frozenset(token for token in ends if token < vocabulary)
        return ModelConfig(
            tokenizer=tokenizer,
            vocabulary=vocabulary,
            context_length=min(self.program.context_length, self.memory.cache_tokens),
            eos_tokens=eos_tokens,
            grammars=GrammarCompiler(tokenizer, vocabulary, eos_tokens),
            defaults=defaults,
        )


def preview_plan(files: ModelFiles, options: Options) -> ModelPlan:
    """From the headers of weights that have not been downloaded. It can't be run."""
    preview = files.preview()
    try:
        return ModelPlan(preview, options)
    except LoadError as error:
        raise LoadError(preview.with_hub_names(str(error))) from error


def _checked_download(model: str | Path, options: Options) -> ModelFiles:
    """A model that won't run or fit is refused on its headers, before any weight is fetched."""
    files = ModelFiles.find(model, options)
    if files.needs_download:
        preview_plan(files, replace(options, lora_modules=None)).memory.check()
    return files.downloaded()
