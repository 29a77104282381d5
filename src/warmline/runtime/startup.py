"""From a model's plan to a warm backend, and to the engine that drives it."""

import logging
from array import array
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

from warmline.backends.distributed import mp_executor
from warmline.backends.distributed.backend import DistributedBackend
from warmline.backends.distributed.rank import Handle
from warmline.backends.memory import MemoryPlan
from warmline.backends.plan import LoadContext, LocalBackend, RankInfo, ThreadPools
from warmline.engine.encoder import ImageEncoder
from warmline.engine.kv_cache.block_store import BlockStore
from warmline.engine.kv_cache.manager import KVCacheManager, NoKVCache
from warmline.engine.loop import Engine
from warmline.engine.lora_slots import LoRASlots
from warmline.engine.scheduler import Scheduler
from warmline.engine.step import Backend, Entry, Settings, Step
from warmline.errors import require_extra
from warmline.inputs.calibration_text import calibration_samples
from warmline.program.ops import CacheGroup
from warmline.runtime.host import Host
from warmline.runtime.loader import ModelPlan
from warmline.runtime.options import Options
from warmline.spec_decode.draft_state import DRAFT_STATE_BUFFERS, DraftStateBuffers
from warmline.spec_decode.drafter import Drafter
from warmline.spec_decode.model_drafter import ModelDrafter
from warmline.spec_decode.ngram import NgramDrafter
from warmline.spec_decode.speculator import Speculator
from warmline.system.fair_lock import FairLock
from warmline.system.machine import usable_cores

logger = logging.getLogger("warmline")


def load_backend(plan: ModelPlan, host: Host) -> Backend:
    config, context_length = plan.config.backend, plan.model_config.context_length
    plan.memory.check()
    # Warnings, since they must be seen by a program that has not set logging up.
    is_float = not any(plan.checkpoint.format(module.weight) for module in plan.program.modules)
    if plan.options.dtype == "auto" and is_float:
        logger.warning("dtype auto chose %s weights for %s", plan.config.precision.dtype, plan.name)
    if context_length < plan.program.context_length:
        logger.warning(
            "the cache limits a sequence to %d tokens, of this model's %d",
            context_length,
            plan.program.context_length,
        )
    backend = (
        _load_shard(plan, None, host.thread_pools) if _is_in_process(plan) else _load_ranks(plan)
    )
    _warm_up(backend, min(4, config.max_num_batched_tokens, context_length), plan.pools)
    return backend


def start_engine(plan: ModelPlan, backend: Backend, host: Host) -> Engine:
    config, num_blocks = plan.config, plan.memory.num_blocks
    speculator = _speculator(plan, backend)
    stores = {
        group: BlockStore(group, num_blocks[group], host.disk, backend) for group in CacheGroup
    }
    manager = NoKVCache if plan.program.needs_whole_sequences else KVCacheManager
    kv_cache = manager(stores, plan.window_specs, config.kv_cache)
    scheduler = Scheduler(kv_cache, LoRASlots(backend, config.lora_slots), config.scheduler)
    # Ranks have threads of their own, and one that hangs must not stop other models.
    cores = host.cores if _is_in_process(plan) else FairLock()
    is_caching, rows = config.kv_cache.enable_prefix_caching, config.backend.max_num_batched_tokens
    encoder = ImageEncoder(backend, cores, host.disk, is_caching, rows)
    return Engine(backend, scheduler, speculator, cores, encoder)


def _is_in_process(plan: ModelPlan) -> bool:
    return plan.config.backend.ranks == 1 and plan.config.backend.are_ranks_local


def _warm_up(backend: Backend, rows: int, pools: bool) -> None:
    """One real step, so that the first request pays for no page faults or thread starts."""
    tokens, tables = array("i", [0] * rows), [[0] for _ in CacheGroup]
    settings = Settings(temperature=1, logprobs=1)
    entry = Entry(tokens, tables, 0, rows, rows, 0, settings, drafts=rows - 1)
    if pools:
        entry = Entry(tokens, tables, 0, rows, settings=Settings(pooled_from=0))
    backend.submit(Step.of([entry]))
    backend.result()


def _speculator(plan: ModelPlan, backend: Backend) -> Speculator:
    config = plan.config.speculative
    drafters: list[Drafter] = [] if config.model == "none" else [NgramDrafter()]
    if plan.drafter:
        blocks, rows = plan.draft_buffer_blocks, plan.config.backend.max_num_batched_tokens
        drafter = ModelDrafter(
            plan.drafter, backend, rows, DraftStateBuffers(blocks) if blocks else None
        )
        drafter.warm_up()
        # With a fixed number of draft tokens, n-gram lookup does not compete with the drafter.
        drafters = [drafter] if config.num_speculative_tokens else [*drafters, drafter]
    return Speculator(drafters, config.num_speculative_tokens)


def _load_shard(plan: ModelPlan, rank_info: RankInfo | None, pools: ThreadPools) -> LocalBackend:
    positions = min([1024, *(table.shape[0] for table in plan.program.position_tables)])
    vocabulary, by_line = plan.model_config.vocabulary, plan.program.needs_whole_sequences
    context = LoadContext(
        num_blocks=plan.memory.num_blocks,
        draft_state_blocks=DRAFT_STATE_BUFFERS * plan.draft_buffer_blocks,
        usable_memory=plan.memory.free - plan.memory.adapters,
        samples=partial(
            calibration_samples, plan.tokenizer, plan.own_template, vocabulary, positions, by_line
        ),
        folder=plan.config.packed_weights_folder,
        adapter_reader=plan.adapter_reader,
        rank_info=rank_info,
        thread_pools=pools,
        tower=lambda: plan.vision.network,
    )
    return plan.rank_plans[rank_info.rank if rank_info else 0].load(context)


def _load_rank(
    model: str | Path, options: Options, memory: MemoryPlan, rank_info: RankInfo
) -> LocalBackend:
    """In the rank's own process."""
    logger.setLevel(logging.ERROR)  # the driver has given the same warnings
    return _load_shard(ModelPlan(model, options, memory=memory), rank_info, {})


def _load_ranks(plan: ModelPlan) -> DistributedBackend:
    config = plan.config.backend
    launch: Callable[[], list[Handle]] = partial(mp_executor.launch, config.ranks)
    if not config.are_ranks_local:
        require_extra("the ray executor", "ray", "ray", "torch")
        from warmline.backends.distributed import ray_executor

        launch = partial(ray_executor.launch, config.ranks, config.threads, config.device == "cuda")
    elif config.device == "cpu" and config.ranks * (config.threads or 1) > usable_cores():
        logger.warning(
            "%d ranks need more threads than the %d usable cores, so they will wait for each other",
            config.ranks,
            usable_cores(),
        )
    model, options = plan.portable()
    options = replace(options, lora_modules=None)  # each is sent when it gets a LoRA slot
    return DistributedBackend(
        launch, partial(_load_rank, model, options, plan.memory), plan.rank_plans
    )
