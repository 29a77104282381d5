"""Models, as Ollama's /api/tags, /api/ps and /api/show describe them. No weights are loaded."""

import json
import math
from collections import Counter
from contextlib import suppress
from datetime import UTC, datetime
from hashlib import sha256

from warmline.chat.formats import formats_of
from warmline.errors import InputError
from warmline.inputs.fim import FimFormat
from warmline.runtime.loader import ModelPlan
from warmline.server.catalog import Choice
from warmline.server.wire import Json
from warmline.weights.sources.inventory import StoredModel, stored_as

FOREVER = 2**33  # as a time: in the year 2242, which every client can still parse


def timestamp(seconds: float) -> str:
    return datetime.fromtimestamp(min(seconds, FOREVER), UTC).isoformat()


def listed(choice: Choice, stored: list[StoredModel]) -> Json:
    found = stored_as(choice.base.source, stored)
    family = found.family if found else ""
    stamp = (choice.name, [*map(str, found.files)], found.modified) if found else choice.name
    return {
        "name": choice.name,
        "model": choice.name,
        "modified_at": timestamp(found.modified if found else 0),
        "size": found.size if found else 0,
        "digest": sha256(ascii(stamp).encode()).hexdigest(),
        "details": {
            "parent_model": choice.base.name if choice.adapter else "",
            "format": found.format if found else "",
            "family": family,
            "families": [family] if family else [],
            "parameter_size": found.parameter_size if found else "",
            "quantization_level": found.quantization if found else "",
        },
    }


def shown(choice: Choice, plan: ModelPlan, stored: list[StoredModel]) -> Json:
    entry, ollama = listed(choice, stored), plan.files.model.ollama
    family, sizes = str(plan.hf_config.get("model_type")), Counter[str]()
    for module in plan.program.modules:
        sizes[plan.precision[module.name]] += math.prod(module.weight.shape)
    tied = {module.weight.name: math.prod(module.weight.shape) for module in plan.program.modules}
    count = sum(tied.values())
    details = entry["details"] | {
        "family": family,
        "families": [family],
        "parameter_size": f"{count / 1e9:.1f}B" if count >= 1e9 else f"{count / 1e6:.2f}M",
        "quantization_level": entry["details"]["quantization_level"]
        or sizes.most_common(1)[0][0].upper(),
    }
    parameters = [
        f"{name} {json.dumps(value)}"
        for name, values in (ollama.parameters if ollama else {}).items()
        for value in (values if isinstance(values, list) else [values])
    ]
    return {
        "modelfile": f"FROM {choice.base.name}\n",
        "parameters": "\n".join(parameters),
        "template": plan.template.sources.get("default", ""),
        "system": ollama.system if ollama else "",
        "details": details,
        "model_info": {
            "general.architecture": family,
            "general.parameter_count": count,
            f"{family}.context_length": plan.model_config.context_length,
            f"{family}.embedding_length": plan.hf_config.get("hidden_size"),
            f"{family}.block_count": plan.hf_config.get("num_hidden_layers"),
        },
        "capabilities": _capabilities(plan, choice.base.does_both or plan.could_generate),
        "modified_at": entry["modified_at"],
    }


def _capabilities(plan: ModelPlan, does_both: bool) -> list[str]:
    if does_both:
        return ["completion", "embedding"]
    if plan.pools:
        return ["embedding"]
    found = ["completion", "vision"] if plan.sees_images else ["completion"]
    if plan.template.sources:
        found.append("tools")  # given as text, if the template has no place for them
        if formats_of(plan.template, plan.config.parsers).thinking.closer:
            found.append("thinking")
    with suppress(InputError):
        FimFormat(plan.tokenizer, lambda _: None)
        found.append("insert")
    return found
