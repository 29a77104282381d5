"""From a blueprint to a warm backend, and to the scheduler that drives it."""

import logging
from array import array
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

from warmline.backends.distributed import mp_executor
from warmline.backends.distributed.backend import GroupBackend
from warmline.backends.distributed.rank import Handle
from warmline.backends.memory import MemoryPlan
from warmline.backends.plan import LocalBackend, Place, Supplies
from warmline.engine.kv_cache.block_store import Tier
from warmline.engine.kv_cache.groups import PassingBlocks
from warmline.engine.kv_cache.manager import Cache
from warmline.engine.lora_slots import AdapterPool
from warmline.engine.scheduler import Scheduler
from warmline.engine.step import Backend, Entry, Settings, Step
from warmline.errors import require_extra
from warmline.inputs.calibration_text import calibration_samples
from warmline.runtime.loader import Blueprint
from warmline.runtime.options import Options
from warmline.spec_decode.draft_state import RINGS, Rings
from warmline.spec_decode.drafter import Drafter
from warmline.spec_decode.model_drafter import NetworkDrafter
from warmline.spec_decode.ngram import LookupDrafter
from warmline.spec_decode.speculator import Speculator
from warmline.storage.disk_cache import DiskCache
from warmline.system.machine import usable_cores

logger = logging.getLogger("warmline")


def load_backend(blueprint: Blueprint) -> Backend:
    options, context_length = blueprint.options, blueprint.facts.context_length
    blueprint.memory.check()
    # Warnings, since they must be seen by a program that has not set logging up.
    if options.dtype == "auto":
        logger.warning("dtype auto chose %s weights for %s", options.weights_dtype, blueprint.name)
    if context_length < blueprint.program.context_length:
        logger.warning(
            "the cache limits a sequence to %d tokens, of this model's %d",
            context_length,
            blueprint.program.context_length,
        )
    is_alone = options.tensor_parallel_size == 1 and options.distributed_executor_backend == "mp"
    backend = _load_share(blueprint, None) if is_alone else _load_group(blueprint)
    # One real step, so that the first request pays for no page faults or thread starts.
    rows = min(4, options.max_num_batched_tokens, context_length)
    tokens, settings = array("i", [0] * rows), Settings(temperature=1, logprobs=1)
    blocks, passing = blueprint.tables(rows)
    backend.submit(
        Step.of([Entry(tokens, blocks, 0, rows, rows, 0, settings, passing, drafts=rows - 1)])
    )
    backend.result()
    return backend


def make_scheduler(blueprint: Blueprint, backend: Backend, disk: DiskCache) -> Scheduler:
    options, memory = blueprint.options, blueprint.memory
    rows, keeps = options.max_num_batched_tokens, options.enable_prefix_caching
    passing = PassingBlocks(
        Tier(memory.passing_blocks, True, disk, backend), blueprint.reach, rows, keeps
    )
    cache = Cache(Tier(memory.blocks, False, disk, backend), passing, keeps)

    drafters: list[Drafter] = [] if options.speculative_model == "none" else [LookupDrafter()]
    if blueprint.drafter:
        rings = Rings(blueprint.ring_blocks) if blueprint.ring_blocks else None
        network = NetworkDrafter(blueprint.drafter, backend, rows, rings)
        network.warm_up()
        # A fixed length means the named drafter alone.
        drafters = [network] if options.num_speculative_tokens else [*drafters, network]
    speculator = Speculator(drafters, options.num_speculative_tokens)
    return Scheduler(cache, AdapterPool(backend, options), speculator, options)


def _load_share(blueprint: Blueprint, place: Place | None) -> LocalBackend:
    positions = min([1024, *(table.shape[0] for table in blueprint.program.position_tables)])
    samples = calibration_samples(
        blueprint.tokenizer, blueprint.template, blueprint.facts.vocabulary, positions
    )
    folder, draft_blocks = blueprint.options.cache_dir / "weights", RINGS * blueprint.ring_blocks
    supplies = Supplies(
        blueprint.memory, draft_blocks, samples, folder, blueprint.adapter_reader, place
    )
    return blueprint.plans[place.rank if place else 0].load(supplies)


def _load_rank(
    model: str | Path, options: Options, memory: MemoryPlan, place: Place
) -> LocalBackend:
    """In the rank's own process."""
    logger.setLevel(logging.ERROR)  # the driver has given the same warnings
    return _load_share(Blueprint(model, options, memory=memory), place)


def _load_group(blueprint: Blueprint) -> GroupBackend:
    options, ranks = blueprint.options, blueprint.options.tensor_parallel_size
    model: str | Path = blueprint.folder
    launch: Callable[[], list[Handle]] = partial(mp_executor.launch, ranks)
    if options.distributed_executor_backend == "ray":
        require_extra("the ray executor", "ray", "ray", "torch")
        from warmline.backends.distributed import ray_executor

        launch = partial(ray_executor.launch, ranks, options.threads, options.device == "cuda")
        model = model if Path(blueprint.name).expanduser().is_dir() else blueprint.name
    elif options.device != "cuda" and ranks * (options.threads or 1) > usable_cores():
        logger.warning(
            "%d ranks need more threads than the %d usable cores, so they will wait for each other",
            ranks,
            usable_cores(),
        )
    theirs = replace(options.anchored(), lora_modules=None)
    return GroupBackend(
        launch, partial(_load_rank, model, theirs, blueprint.memory), blueprint.plans
    )
