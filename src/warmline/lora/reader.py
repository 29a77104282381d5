"""Reads PEFT folders as they are, and matches their tensors to a model's modules."""

import json
import logging
import re
from collections import defaultdict
from dataclasses import dataclass
from hashlib import sha256
from pathlib import Path

import numpy as np
from safetensors import SafetensorError, deserialize
from xxhash import xxh3_128_digest

from warmline.errors import LoadError
from warmline.lora.adapter import Adapter
from warmline.lora.patch import Array, Patch, row_runs
from warmline.lora.peft_config import PeftConfig
from warmline.program.ops import Embed, Linear, Module, Norm
from warmline.program.program import Program
from warmline.weights.checkpoint import Checkpoint
from warmline.weights.sources.hub import read_json

logger = logging.getLogger("warmline")

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"

_DTYPES = {"BF16": "bfloat16", "F16": "float16", "F32": "float32", "F64": "float64"}
# What follows a module's name in a tensor's, and the field of `Patch` that it fills.
_ROLES = {
    "lora_A.weight": "down",
    "lora_B.weight": "up",
    "lora_B.bias": "up_bias",
    "lora_embedding_A": "down",
    "lora_embedding_B": "up",
    "lora_magnitude_vector": "magnitude",
    "lora_magnitude_vector.weight": "magnitude",
    "base_layer.weight": "base_weight",
    "base_layer.bias": "bias",
    "weight": "weight",
    "bias": "bias",
}
_KEY = re.compile(rf"(.+?)\.({'|'.join(map(re.escape, _ROLES))})")
# What peft and composite models add to a checkpoint's names.
_WRAPPING = re.compile(r"^base_model\.model\.|language_model\.|\.default\b|\.modules_to_save\b")
# Unused at inference: the frozen copy of a `modules_to_save` module, and VeLoRA's projection.
_FOR_TRAINING = re.compile(r"\.original_module\.|\.lora_velora_embed\b")
# The parts of a composite model that text never passes through.
_OTHER_MODALITIES = re.compile(
    r"\b(visual|(vision|audio)_tower|embed_(vision|audio)|multi_modal_projector)\."
)


@dataclass(frozen=True)
class AdapterContents:
    config: PeftConfig
    patches: list[Patch]  # in the order that the model runs them
    digest: bytes
    checksum: bytes


class AdapterReader:
    def __init__(self, program: Program, checkpoint: Checkpoint, base_prefix: str) -> None:
        self._checkpoint = checkpoint
        self._modules = [m for m in program.modules if isinstance(m, Embed | Linear | Norm)]
        plain = {_WRAPPING.sub("", module.name): module for module in self._modules}
        self._named = {name.removeprefix(base_prefix): m for name, m in plain.items()} | plain
        self._named |= {module.name: module for module in self._modules}

    def read_again(self, adapter: Adapter) -> list[Patch]:
        """For a LoRA slot, perhaps on another rank than the one that registered it."""
        return self.read(adapter.folder, adapter).patches

    def read(self, folder: Path, known: Adapter | None = None) -> AdapterContents:
        """A `known` adapter is not checked again, but is refused if its files have changed."""
        if not (folder / CONFIG).is_file():
            raise LoadError(f"{folder} has no {CONFIG}; name a folder that peft saved")
        if not (folder / WEIGHTS).is_file():
            raise LoadError(
                f"{folder} has no {WEIGHTS}. Pickled weights (.bin) can run code, so they are "
                "never read: save the adapter again with safe_serialization=True"
            )
        fields = read_json(folder / CONFIG)
        try:
            stored = (folder / WEIGHTS).read_bytes()
            settings = json.dumps(fields).encode()
            checksum = xxh3_128_digest(settings) + xxh3_128_digest(stored)
            digest = known.digest if known else sha256(settings + sha256(stored).digest()).digest()
            if known and known.checksum != checksum:
                raise LoadError(f"the files in {folder} have changed; load it again")
            tensors = deserialize(stored)  # type: ignore[no-untyped-call]
        except (OSError, SafetensorError) as error:
            raise LoadError(f"{folder / WEIGHTS} is truncated or damaged ({error})") from error
        del stored

        config = PeftConfig(fields)
        parts: defaultdict[str, dict[str, Array]] = defaultdict(dict)
        trained_as: dict[str, str] = {}  # the config's patterns go by these names
        if not known and any(_OTHER_MODALITIES.search(key) for key, _ in tensors):
            logger.warning("%s also adapts image or audio layers, which text does not use", folder)
        for key, tensor in tensors:
            if _FOR_TRAINING.search(key) or _OTHER_MODALITIES.search(key):
                continue
            module, role = self._place(key)
            if role == "down":
                trained_as[module.name] = key.removeprefix("base_model.model.").partition(".lora_")[
                    0
                ]
            if tensor["dtype"] not in _DTYPES:
                raise LoadError(f"{key} is stored as {tensor['dtype']}, not as floats")
            values = np.frombuffer(tensor["data"], _DTYPES[tensor["dtype"]])
            values = values.astype(np.float32, copy=False).reshape(tensor["shape"])
            if not known and not np.isfinite(values).all():
                raise LoadError(f"{key} has values that are not finite")
            first = parts[module.name].setdefault(role, values)
            if first is not values and not np.array_equal(first, values):
                raise LoadError(f"{key} is there twice, with different values")
        if not parts:
            raise LoadError(f"{folder / WEIGHTS} has no tensors")
        self._share_base_weights(parts)
        patches = [
            self._patch(m, parts[m.name], config, trained_as.get(m.name, m.name))
            for m in self._modules
            if m.name in parts
        ]
        return AdapterContents(config, patches, digest, checksum)

    def _place(self, key: str) -> tuple[Module, str]:
        match = _KEY.fullmatch(_WRAPPING.sub("", key))
        if not match or match[1] not in self._named:
            raise LoadError(f"{key:.200} matches no module; is it for another base model?")
        return self._named[match[1]], _ROLES[match[2]]

    def _share_base_weights(self, parts: defaultdict[str, dict[str, Array]]) -> None:
        """peft loads these into the base model, where a tied module sees them too."""
        stored_name = self._checkpoint.stored_name
        for name in [name for name, roles in parts.items() if "base_weight" in roles]:
            weight, shared = parts[name].pop("base_weight"), stored_name(self._named[name].weight)
            for module in self._modules:
                if stored_name(module.weight) == shared:
                    parts[module.name].setdefault("weight", weight)

    def _patch(
        self, module: Module, parts: dict[str, Array], config: PeftConfig, trained_as: str
    ) -> Patch:
        tensor, width = module.weight, module.channels
        shapes = {"weight": tensor.shape[::-1] if tensor.transposed else tensor.shape}
        shapes |= {"bias": (width,)} if module.bias else {}
        is_low_rank = not isinstance(module, Norm) and parts.keys() - {"weight", "bias"}
        if is_low_rank:
            rank = config.rank(trained_as)
            inputs = tensor.shape[0 if isinstance(module, Embed) else 1]
            shapes |= {"down": (rank, inputs), "up": (width, rank), "up_bias": (width,)}
            shapes |= {"magnitude": (width,)} if config.is_dora else {}
            if missing := shapes.keys() - parts.keys() - {"weight", "bias", "up_bias"}:
                raise LoadError(f"{module.name} lacks its {_peft_name(min(missing))}")
        for role, values in parts.items():
            _check_shape(f"{module.name}.{_peft_name(role)}", values, shapes.get(role))

        if is_low_rank:
            scaling = config.scaling(trained_as, rank)
            parts |= {role: parts[role] * scaling for role in parts.keys() & {"up", "up_bias"}}
            parts["down"] = parts["down"].T if isinstance(module, Embed) else parts["down"]
        if "weight" in parts:
            weight = parts.pop("weight").T if tensor.transposed else parts.pop("weight")
            weight = weight + np.float32(tensor.plus) if tensor.plus else weight
            # peft saves whole embeddings beside any adapter that touches them, changed or not.
            read = self._checkpoint.read
            if not all(np.array_equal(weight[r], read(tensor, r)) for r in row_runs(module)):
                parts["weight"] = weight
        return Patch(module, **parts)


def _check_shape(name: str, values: Array, expected: tuple[int, ...] | None) -> None:
    if expected is None:
        raise LoadError(f"neither this model nor {CONFIG} has a place for {name}")
    if values.shape != expected:
        raise LoadError(
            f"{name} has shape {list(values.shape)}, where this model and {CONFIG} imply "
            f"{list(expected)}; is it for another base model?"
        )


def _peft_name(role: str) -> str:
    return role if role in _ROLES else next(name for name in _ROLES if _ROLES[name] == role)
