"""Reads the files that sentence-transformers saves beside a model: modules.json and its modules."""

import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from warmline.errors import LoadError
from warmline.models.family import Config
from warmline.models.pooling import SIMILARITIES, Dense, LayerNorm, PoolingConfig
from warmline.program.ops import ActivationKind
from warmline.weights.sources.files import Files, read_any_json, read_json

MODULES = "modules.json"
_MODEL_CONFIG, _TRANSFORMER_CONFIG = (
    "config_sentence_transformers.json",
    "sentence_bert_config.json",
)

_MODE_FLAGS = {  # as older versions save the modes, in the order of their concatenation
    "cls_token": "cls",
    "max_tokens": "max",
    "mean_tokens": "mean",
    "mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "weightedmean_tokens": "weightedmean",
    "lasttoken": "lasttoken",
}
_ACTIVATIONS: Mapping[str, ActivationKind] = {
    "Identity": "none",
    "Tanh": "tanh",
    "Sigmoid": "sigmoid",
    "GELU": "gelu",
    "ReLU": "relu",
    "SiLU": "silu",
}
_HARMLESS_ARGUMENTS = {"trust_remote_code", "padding_side", "use_fast", "model_max_length"}


class _Module(NamedTuple):
    kind: str  # the name of its class
    path: str  # its subfolder


def fetch_modules(files: Files) -> None:
    architectures = str(read_json(files.folder / "config.json").get("architectures"))
    if re.search(r"(?<!LMHead)Model'", architectures):  # with no head, it is likely to have modules
        files.expect(MODULES)
    files.fetch(MODULES, _MODEL_CONFIG, _TRANSFORMER_CONFIG)
    modules = _modules(files.folder)
    files.fetch(*(f"{module.path}/config.json" for module in modules if module.path))
    for module in modules:
        if module.kind in ("Pooling", "Dense", "LogitScore"):
            files.expect(f"{module.path}/config.json", is_vital=True)


def module_weights(files: Files) -> dict[str, str]:
    """From a module's subfolder to its file."""
    weighted = [m.path for m in _modules(files.folder) if m.kind in ("Dense", "LayerNorm")]
    for path in weighted:
        if not files.has(f"{path}/model.safetensors"):
            raise LoadError(
                f"the module {path:.80} has no model.safetensors. Pickled weights (.bin) can run "
                "code, so they are never read: save the model again with sentence-transformers"
            )
    return {path: f"{path}/model.safetensors" for path in weighted}


def read_pooling_config(folder: Path) -> PoolingConfig:
    """Without modules.json, it has only what the model's and the tokenizer's configs say."""
    model = _config(folder, _MODEL_CONFIG)
    transformer = _config(folder, _TRANSFORMER_CONFIG)
    _check_arguments(transformer)
    prompts = {name: str(text or "") for name, text in model.section("prompts").fields.items()}
    pooling = PoolingConfig(
        task="classify" if model.get("model_type") == "CrossEncoder" else None,
        dimensions=model.size("truncate_dim") if model.get("truncate_dim") else None,
        prompts=prompts,
        default_prompt=prompts.get(str(model.get("default_prompt_name")), ""),
        max_length=_max_length(folder, transformer),
        lowercase=transformer.flag("do_lower_case", False),
        score_activation=_score_activation(folder, model),
        similarity=model.choice("similarity_fn_name", SIMILARITIES),
    )
    if "message" in transformer.section("modality_config").fields:
        variables = transformer.section("processing_kwargs").section("chat_template").fields
        pooling = replace(pooling, chat_variables=variables)
    for module in _modules(folder):
        pooling = _with_module(pooling, module, _config(folder, f"{module.path}/config.json"))
    return pooling


def _check_arguments(transformer: Config) -> None:
    """sentence-transformers hands these to transformers, where they override the model's files."""
    for name in ("config_args", "config_kwargs", "tokenizer_args", "processor_kwargs"):
        if transformer.section(name).fields.keys() - _HARMLESS_ARGUMENTS:
            raise transformer.refuse(name, "move them to config.json or the tokenizer's files")


def _with_module(pooling: PoolingConfig, module: _Module, config: Config) -> PoolingConfig:
    takes_layers = pooling.modes and not pooling.normalize
    for name in ("module_input_name", "module_output_name"):
        if module.kind in ("Dense", "Normalize"):
            config.choice(name, ("sentence_embedding", "scores"))
    match module.kind:
        case "Transformer" if not module.path:
            return pooling
        case "Dropout":
            return pooling
        case "Pooling" if not pooling.modes:
            flagged = [m for flag, m in _MODE_FLAGS.items() if config.get(f"pooling_mode_{flag}")]
            named = config.get("pooling_mode", flagged or "mean")
            modes = tuple(map(str, named if isinstance(named, list) else [named]))
            return replace(pooling, modes=modes, include_prompt=config.flag("include_prompt", True))
        case "Dense" if takes_layers and not config.get("use_residual"):
            activation = _activation(config, "activation_function", "Tanh")
            width, has_bias = config.size("out_features"), config.flag("bias", True)
            dense = Dense(f"{module.path}.linear", width, has_bias, activation)
            return replace(pooling, layers=(*pooling.layers, dense))
        case "LayerNorm" if takes_layers:
            return replace(pooling, layers=(*pooling.layers, LayerNorm(f"{module.path}.norm")))
        case "Normalize":
            return replace(pooling, normalize=True)
        case "LogitScore":
            names = ["true_token_id"] + ["false_token_id"] * (
                config.get("false_token_id") is not None
            )
            answers = tuple(config.size(name, least=0) for name in names)
            return replace(pooling, task="score", answers=answers)
    raise LoadError(
        f"{MODULES} has the module {module.kind:.80} in {module.path or '.':.80}, which is not "
        "supported there. A Transformer may be followed by Pooling, then Dense layers with no "
        "residual or LayerNorm, then Normalize; or by LogitScore"
    )


def _modules(folder: Path) -> list[_Module]:
    modules = []
    listed = read_any_json(folder / MODULES, [])
    for entry in listed if isinstance(listed, list) else [listed]:
        fields = entry if isinstance(entry, dict) else {}
        kind, path = fields.get("type"), fields.get("path", "")
        if not (isinstance(kind, str) and isinstance(path, str)) or path == ".." or "/" in path:
            raise LoadError(f"each of {folder / MODULES} needs a type, and a subfolder as its path")
        modules.append(_Module(kind.rpartition(".")[2], path))
    return modules


def _config(folder: Path, name: str) -> Config:
    return Config(read_json(folder / name.lstrip("/")), file=name)


def _max_length(folder: Path, transformer: Config) -> int | None:
    for name in ("tokenizer_args", "processor_kwargs"):
        if (arguments := transformer.section(name)).get("model_max_length"):
            return arguments.size("model_max_length")
    if transformer.get("max_seq_length"):
        return transformer.size("max_seq_length")
    length: Any = read_json(folder / "tokenizer_config.json").get("model_max_length")
    return length if type(length) is int and length > 0 else None


def _score_activation(folder: Path, model: Config) -> ActivationKind:
    """Versions of sentence-transformers have kept it in three places."""
    config = _config(folder, "config.json")
    for where, name in (
        (model, "activation_fn"),
        (config.section("sentence_transformers"), "activation_fn"),
        (config, "sbert_ce_default_activation_function"),
    ):
        if where.get(name):
            return _activation(where, name, "", ("Identity", "Sigmoid", "Tanh"))
    return "sigmoid"


def _activation(
    config: Config, name: str, default: str, known: tuple[str, ...] = tuple(_ACTIVATIONS)
) -> ActivationKind:
    if (found := str(config.get(name, default)).rpartition(".")[2]) not in known:
        raise config.refuse(name, f"the supported ones are {', '.join(known)}")
    return _ACTIVATIONS[found]
