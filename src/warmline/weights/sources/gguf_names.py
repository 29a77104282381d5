"""Picks one quantisation from the GGUF files of a folder or repository, by their names."""

import re
from collections.abc import Iterable

from warmline.errors import LoadError

DEFAULT_QUANTIZATION = "Q4_K_M"

_SHARD = re.compile(r"-\d{5}-of-(\d{5})(?=\.gguf$)", re.IGNORECASE)
# "UD-" marks Unsloth's dynamic mixes.
_QUANTIZATION = re.compile(
    r"(?<![A-Z0-9])(?:UD-)?(?:[IT]?Q\d(?:_[A-Z0-9]{1,3})*|B?FP?(?:16|32)|(?:MX|NV)FP4(?:_MOE)?)"
    r"(?![A-Z0-9])"
)
# Published beside a model, but not one: its vision tower, its importance matrix, a draft head.
_COMPANION = re.compile(r"mmproj|^(mtp|eagle3|dflash)-")
_MMPROJ_TYPES = ("F16", "FP16", "BF16", "F32", "FP32", "", "Q8_0")


def list_models(names: Iterable[str]) -> list[str]:
    """The file of each model; of a split one, its first shard."""
    ggufs = (name for name in names if name.lower().endswith(".gguf"))
    return sorted({shards_of(name)[0] for name in ggufs if _is_model(name)})


def shards_of(name: str) -> list[str]:
    if not (split := _SHARD.search(name)):
        return [name]
    numbers = range(1, max(int(split[1]), 1) + 1)
    return [_SHARD.sub(f"-{number:05}-of-{split[1]}", name) for number in numbers]


def choose_model(models: list[str], tag: str | None, where: str) -> str:
    """`tag` is a quantisation or a file's name, in any letter case."""
    if not tag and len(models) == 1:
        return models[0]
    wanted = (tag or DEFAULT_QUANTIZATION).upper()
    matches = (
        [m for m in models if wanted in _spellings(m)]
        or [m for m in models if quantization_of(m) == wanted]
        or [m for m in models if quantization_of(m) == f"UD-{wanted}"]
    )
    if len(matches) == 1:
        return matches[0]
    choices = [tag_of(model, models) for model in matches or models]
    raise LoadError(
        f"{where} has {'several GGUFs' if matches else 'no GGUF'} in {wanted}; name one of "
        f"{', '.join(choices)}, as in {where}:{choices[0]}"
    )


def tag_of(model: str, models: list[str]) -> str:
    """Its quantisation, unless another of `models` has that too."""
    label = quantization_of(model)
    return label if label and [*map(quantization_of, models)].count(label) == 1 else model


def choose_mmproj(names: Iterable[str], model: str) -> str | None:
    """The most precise that is named after this model, or else after none."""

    def words(name: str) -> str:
        stem = _QUANTIZATION.sub("", name.rpartition("/")[2].upper().removesuffix(".GGUF"))
        return re.sub("MMPROJ|MODEL|[^A-Z0-9]", "", stem)

    found = [
        (-len(words(name)), _MMPROJ_TYPES.index(quantization_of(name)), name)
        for name in names
        if re.fullmatch(r"(?!\.)[^/]*mmproj[^/]*\.gguf", name, re.IGNORECASE)
        and quantization_of(name) in _MMPROJ_TYPES
        and words(name) in words(model)
    ]
    return min(found)[2] if found else None


def _spellings(name: str) -> set[str]:
    return {s.upper() for shard in shards_of(name) for s in (shard, shard.rpartition("/")[2])}


def quantization_of(name: str) -> str:
    """The last one in the path: a subfolder's name counts if the file's has none."""
    found: list[str] = _QUANTIZATION.findall(name.upper())
    return found[-1] if found else ""


def _is_model(name: str) -> bool:
    file = name.rpartition("/")[2].lower()
    is_importance_matrix = "imatrix" in file and not quantization_of(file)
    # macOS leaves a hidden "._" twin of each file on other file systems.
    return not (file.startswith(".") or _COMPANION.search(file) or is_importance_matrix)
