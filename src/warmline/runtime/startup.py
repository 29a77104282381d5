"""From a blueprint to a warm backend, and to the scheduler that drives it."""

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
from warmline.backends.plan import LoadContext, LocalBackend, RankInfo
from warmline.engine.kv_cache.block_store import BlockStore
from warmline.engine.kv_cache.groups import PassingBlocks
from warmline.engine.kv_cache.manager import Cache
from warmline.engine.lora_slots import LoRASlots
from warmline.engine.scheduler import Scheduler
from warmline.engine.step import Backend, Entry, Settings, Step
from warmline.errors import require_extra
from warmline.inputs.calibration_text import calibration_samples
from warmline.runtime.loader import ModelPlan
from warmline.runtime.options import Options
from warmline.spec_decode.draft_state import DRAFT_STATE_BUFFERS, DraftStateBuffers
from warmline.spec_decode.drafter import Drafter
from warmline.spec_decode.model_drafter import ModelDrafter
from warmline.spec_decode.ngram import NgramDrafter
from warmline.spec_decode.speculator import Speculator
from warmline.storage.disk_cache import DiskCache
from warmline.system.machine import usable_cores

logger = logging.getLogger("warmline")


def load_backend(plan: ModelPlan) -> Backend:
    options, context_length = plan.options, plan.model_config.context_length
    plan.memory.check()
    # Warnings, since they must be seen by a program that has not set logging up.
    if options.dtype == "auto":
        logger.warning("dtype auto chose %s weights for %s", options.weights_dtype, plan.name)
    if context_length < plan.program.context_length:
        logger.warning(
            "the cache limits a sequence to %d tokens, of this model's %d",
            context_length,
            plan.program.context_length,
        )
    is_alone = options.tensor_parallel_size == 1 and options.distributed_executor_backend == "mp"
    backend = _load_share(plan, None) if is_alone else _load_group(plan)
    # One real step, so that the first request pays for no page faults or thread starts.
    rows = min(4, options.max_num_batched_tokens, context_length)
    tokens, settings = array("i", [0] * rows), Settings(temperature=1, logprobs=1)
    blocks, passing = plan.tables(rows)
    backend.submit(
        Step.of([Entry(tokens, blocks, 0, rows, rows, 0, settings, passing, drafts=rows - 1)])
    )
    backend.result()
    return backend


def make_scheduler(plan: ModelPlan, backend: Backend, disk: DiskCache) -> Scheduler:
    options, memory = plan.options, plan.memory
    rows, keeps = options.max_num_batched_tokens, options.enable_prefix_caching
    passing = PassingBlocks(
        BlockStore(memory.passing_blocks, True, disk, backend), plan.reach, rows, keeps
    )
    cache = Cache(BlockStore(memory.blocks, False, disk, backend), passing, keeps)

    drafters: list[Drafter] = [] if options.speculative_model == "none" else [NgramDrafter()]
    if plan.drafter:
        rings = DraftStateBuffers(plan.ring_blocks) if plan.ring_blocks else None
        network = ModelDrafter(plan.drafter, backend, rows, rings)
        network.warm_up()
        # A fixed length means the named drafter alone.
        drafters = [network] if options.num_speculative_tokens else [*drafters, network]
    speculator = Speculator(drafters, options.num_speculative_tokens)
    return Scheduler(cache, LoRASlots(backend, options), speculator, options)


def _load_share(plan: ModelPlan, place: RankInfo | None) -> LocalBackend:
    positions = min([1024, *(table.shape[0] for table in plan.program.position_tables)])
    samples = calibration_samples(
        plan.tokenizer, plan.template, plan.model_config.vocabulary, positions
    )
    folder, draft_blocks = (
        plan.options.cache_dir / "weights",
        DRAFT_STATE_BUFFERS * plan.ring_blocks,
    )
    context = LoadContext(plan.memory, draft_blocks, samples, folder, plan.adapter_reader, place)
    return plan.rank_plans[place.rank if place else 0].load(context)


def _load_rank(
    model: str | Path, options: Options, memory: MemoryPlan, place: RankInfo
) -> LocalBackend:
    """In the rank's own process."""
    logger.setLevel(logging.ERROR)  # the driver has given the same warnings
    return _load_share(ModelPlan(model, options, memory=memory), place)


def _load_group(plan: ModelPlan) -> DistributedBackend:
    options, ranks = plan.options, plan.options.tensor_parallel_size
    model: str | Path = plan.folder
    launch: Callable[[], list[Handle]] = partial(mp_executor.launch, ranks)
    if options.distributed_executor_backend == "ray":
        require_extra("the ray executor", "ray", "ray", "torch")
        from warmline.backends.distributed import ray_executor

        launch = partial(ray_executor.launch, ranks, options.threads, options.device == "cuda")
        model = model if Path(plan.name).expanduser().is_dir() else plan.name
    elif options.device != "cuda" and ranks * (options.threads or 1) > usable_cores():
        logger.warning(
            "%d ranks need more threads than the %d usable cores, so they will wait for each other",
            ranks,
            usable_cores(),
        )
    theirs = replace(options.anchored(), lora_modules=None)
    return DistributedBackend(
        launch, partial(_load_rank, model, theirs, plan.memory), plan.rank_plans
    )
