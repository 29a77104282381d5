"""Which files make up a model, a drafter, an adapter or a tokenizer.

Each function fetches the small files that it needs, and only names the weights.
"""

from collections.abc import Callable
from dataclasses import dataclass

from warmline.errors import LoadError
from warmline.weights.sources.files import INDEX, Files, read_json
from warmline.weights.sources.gguf_names import choose_mmproj, choose_model, list_models, shards_of
from warmline.weights.sources.sentence_transformers import fetch_modules, module_weights

ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"

_CONFIGS = (
    *("config.json", "generation_config.json"),
    *("quantize_config.json", "quant_config.json", "hf_quant_config.json"),
)
_VOCABULARIES = ("tokenizer.json", "tekken.json", "vocab.txt")
_TOKENIZER_SETTINGS = (
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
)
# In order of preference. The original Medusa and EAGLE heads are pickles.
_HEAD_WEIGHTS = ("medusa_lm_head.safetensors", "pytorch_model.bin", "medusa_lm_head.pt")


@dataclass(frozen=True)
class Wanted:
    name: str  # of the folder or repository, as the user gave it
    tag: str | None  # what followed its colon: a GGUF's quantisation or file name
    needs_weights: bool = True  # if not, a config alone will do


@dataclass(frozen=True)
class Selection:
    weights: tuple[str, ...] = ()
    file: str = ""  # the GGUF to open; empty to open the folder


Selector = Callable[[Files, Wanted], Selection]


def select_model(files: Files, wanted: Wanted) -> Selection:
    files.fetch("config.json")
    weights = () if wanted.tag else safetensors_of(files)
    if not weights and (gguf := _gguf(files, wanted)):
        mmproj = choose_mmproj(files.names(), gguf.file)
        return Selection((*gguf.weights, mmproj), gguf.file) if mmproj else gguf
    if not files.has("config.json") or (wanted.needs_weights and not weights):
        raise LoadError(_why_not_a_model(files, wanted.name))
    files.fetch(*_CONFIGS)
    files.expect("generation_config.json", is_vital=True)  # it lists the end tokens
    _fetch_tokenizer(files)
    if "vision_config" in read_json(files.folder / "config.json"):
        files.fetch("preprocessor_config.json", "processor_config.json")
    fetch_modules(files)
    weights += tuple(module_weights(files).values())
    return Selection(weights if wanted.needs_weights else ())


def select_drafter(files: Files, wanted: Wanted) -> Selection:
    weights = () if wanted.tag else safetensors_of(files) or _first_of(files, _HEAD_WEIGHTS)
    if not weights and (gguf := _gguf(files, wanted)):
        return gguf
    if not weights:
        raise LoadError(_why_not_a_model(files, wanted.name))
    files.expect("config.json")
    files.fetch(*_CONFIGS, "tokenizer.json")
    return Selection(weights)


def select_adapter(files: Files, wanted: Wanted) -> Selection:
    if (wanted.tag or not files.has(ADAPTER_WEIGHTS)) and (gguf := _gguf(files, wanted)):
        return gguf
    if not files.has(ADAPTER_CONFIG):
        kind = "is a whole model, with" if files.has("config.json") else "has"
        raise LoadError(f"{wanted.name} {kind} no {ADAPTER_CONFIG}; name a folder that peft saved")
    if not files.has(ADAPTER_WEIGHTS):
        raise LoadError(
            f"{wanted.name} has no {ADAPTER_WEIGHTS}. Pickled weights (.bin) can run code, so they "
            "are never read: save the adapter again with safe_serialization=True"
        )
    files.fetch(ADAPTER_CONFIG, "generation_config.json", "tokenizer.json")
    _fetch_tokenizer_settings(files)
    return Selection((ADAPTER_WEIGHTS,))


def select_tokenizer(files: Files, wanted: Wanted) -> Selection:
    if not _first_of(files, _VOCABULARIES):
        raise LoadError(f"{wanted.name} has no tokenizer.json to use as the tokenizer")
    _fetch_tokenizer(files)
    return Selection()


def select_anything(files: Files, wanted: Wanted) -> Selection:
    """For a download ahead of its use."""
    if files.has(ADAPTER_CONFIG) and not safetensors_of(files):
        return select_adapter(files, wanted)
    files.fetch("config.json")
    config = read_json(files.folder / "config.json")
    is_head = "medusa_num_heads" in config or config.get("num_hidden_layers") == 1
    may_be_pickle = is_head and not safetensors_of(files)
    return (select_drafter if may_be_pickle else select_model)(files, wanted)


def _is_plain_name(name: object) -> bool:
    return isinstance(name, str) and name not in ("", ".", "..") and not {"/", "\0"} & set(name)


def safetensors_of(files: Files) -> tuple[str, ...]:
    """The one file, or the shards that the index names, whatever they are called."""
    if files.has("model.safetensors"):
        return ("model.safetensors",)
    files.fetch(INDEX)
    shards = read_json(files.folder / INDEX).get("weight_map") or {}
    if not isinstance(shards, dict) or not all(map(_is_plain_name, shards.values())):
        raise LoadError(f"{files.folder / INDEX} must map tensors to files in its own folder")
    return tuple(sorted(set(shards.values())))


def _gguf(files: Files, wanted: Wanted) -> Selection | None:
    if not (models := list_models(files.names())):
        if wanted.tag:
            raise LoadError(f"{wanted.name} lists no GGUF files, so leave out :{wanted.tag}")
        return None
    if not wanted.tag:
        files.expect("model.safetensors")  # what happens to be cached may not be the default
    first = choose_model(models, wanted.tag, wanted.name)
    return Selection(tuple(shards_of(first)), first)


def _first_of(files: Files, names: tuple[str, ...]) -> tuple[str, ...]:
    return next(((name,) for name in names if files.has(name)), ())


def _fetch_tokenizer(files: Files) -> None:
    vocabulary = _first_of(files, _VOCABULARIES)
    files.fetch(*vocabulary)
    if not vocabulary:
        files.expect("tokenizer.json")
    _fetch_tokenizer_settings(files)


def _fetch_tokenizer_settings(files: Files) -> None:
    further = (name for name in files.names() if name.startswith("additional_chat_templates/"))
    files.fetch(*_TOKENIZER_SETTINGS, *further)
    files.expect("tokenizer_config.json")
    if "chat_template" not in read_json(files.folder / "tokenizer_config.json"):
        files.expect("chat_template.jinja")


def _why_not_a_model(files: Files, name: str) -> str:
    if files.has(ADAPTER_CONFIG):
        files.fetch(ADAPTER_CONFIG)
        base = read_json(files.folder / ADAPTER_CONFIG).get("base_model_name_or_path")
        return (
            f"{name} is a LoRA adapter, not a model. Name its base model, and add the adapter: "
            f"{base or 'MODEL'} --lora-modules NAME={name}"
        )
    names = files.names()
    if files.has("params.json") and any(n.startswith("consolidated") for n in names):
        return f"{name} is in Meta's or Mistral's own layout; name its transformers version"
    if files.has("model_index.json"):
        return f"{name} is a diffusers pipeline, not a language model"
    if files.has("manifests") and files.has("blobs"):
        return f"{name} is Ollama's store; set OLLAMA_MODELS to it, and name ollama://NAME:TAG"
    if not files.has("config.json"):
        inner = sorted(n.removesuffix("/config.json") for n in names if n.endswith("/config.json"))
        advice = f"its subfolder {inner[0]} has one" if inner else "name a model's folder"
        return f"{name} has no config.json and no GGUF: {advice}"
    lacks = f"{name} has neither model.safetensors nor {INDEX}"
    if any(n.endswith(".onnx") for n in names):
        return f"{lacks}. It is an ONNX export: name the model that it was made from"
    if any(n.endswith((".bin", ".pt", ".pth")) for n in names):
        return (
            f"{lacks}. Pickled weights (.bin, .pt) can run code, so they are never read: "
            "convert them to safetensors with transformers' save_pretrained"
        )
    return f"{lacks}; check that the download is whole"
