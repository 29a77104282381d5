"""`warmline inspect`."""

import json
import re
from collections import Counter

from warmline.backends.memory import size_text
from warmline.cli.flags import AsJson, Model, with_options
from warmline.program.ops import CacheGroup
from warmline.runtime.loader import preview_plan
from warmline.runtime.model_files import ModelFiles
from warmline.runtime.options import Options


@with_options
def inspect(model: Model, as_json: AsJson = False, *, options: Options) -> None:
    """Show whether a model will run and fit: its precision and memory plans.

    Nothing is loaded, and no weights are downloaded.
    """
    plan = preview_plan(ModelFiles.find(model, options), options)
    memory, drafter, missing = plan.memory, plan.drafter, plan.files.download_bytes
    summary = {
        "model": model,
        "architecture": plan.hf_config.get("model_type"),
        **plan.rank_plans[0].summary,
        "ranks": len(plan.rank_plans),
        "max_model_len": plan.model_config.context_length,
        "window_blocks": memory.num_blocks[CacheGroup.WINDOW],
        "recurrent_blocks": memory.num_blocks[CacheGroup.RECURRENT],
        "cache_tokens": memory.cache_tokens,
        "drafter": drafter.kind if drafter else options.speculative_model,
        "drafter_reads": "; ".join(drafter.reads if drafter else ()) or "tokens",
    }
    sizes = memory.parts | {"total": memory.total, "free": memory.free}
    if as_json:
        summary["download_bytes"] = missing
        summary["passing_blocks"] = sum(memory.num_blocks[1:])  # scripts may read this older name
        print(json.dumps(summary | {"memory": sizes, "precision": dict(plan.whole_precision)}))
    else:
        for name, value in summary.items():
            print(f"{name.replace('_', ' '):<17}{value}")
        print("\nMemory plan")
        for name, size in sizes.items():
            print(f"  {name:<9}{size_text(size):>10}")
        print("\nPrecision plan")
        kinds = Counter(
            (re.sub(r"\.\d+\.", ".*.", name), dtype) for name, dtype in plan.whole_precision.items()
        )
        for (pattern, dtype), count in kinds.items():
            print(f"  {dtype:<9}{count:>4}  {pattern}")
    memory.check()
    if not as_json:
        download = f", after a download of {size_text(missing)}" if missing else ""
        print(f"\nIt will run and fit{download}.")
