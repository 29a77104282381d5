"""Matches an adapter's tensors to a model's modules, as peft would."""

import logging
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from warmline.errors import LoadError
from warmline.lora.adapter import Adapter
from warmline.lora.files import find_adapter, read_gguf_file, read_peft_folder
from warmline.lora.fused_modules import unfuse
from warmline.lora.patch import Array, Expert, Patch, row_runs
from warmline.lora.peft_config import PeftConfig
from warmline.lora.stacked_experts import unstack
from warmline.lora.trained_tokens import replace_rows
from warmline.models.family import Config, Family
from warmline.program.ops import Embed, Experts, Linear, Module, Norm
from warmline.program.program import Program
from warmline.weights.checkpoint import Checkpoint
from warmline.weights.sources.selection import ADAPTER_CONFIG

logger = logging.getLogger("warmline")

_Parts = defaultdict[str, dict[str, Array]]  # tensors, by module and then by role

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
    "trainable_tokens_delta": "token_rows",  # despite its name, the new rows themselves
    "weight": "weight",
    "bias": "bias",
}
_KEY = re.compile(rf"(.+?)\.({'|'.join(map(re.escape, _ROLES))})")
_STACKED_KEY = re.compile(r"(.+\.experts)(?:\.base_layer)*\.(lora_[AB]\.weight)")
# What peft and composite models add to a checkpoint's names.
_WRAPPING = re.compile(
    r"^base_model\.model\.|(language|text)_model\.|\.(default|modules_to_save|token_adapter)\b"
)
# Unused at inference: the frozen copy of a `modules_to_save` module, and VeLoRA's projection.
_FOR_TRAINING = re.compile(r"\.original_module\.|\.lora_velora_embed\b")
# The parts of a composite model that text never passes through.
_OTHER_MODALITIES = re.compile(
    r"\b(visual|(vision|audio)_tower|embed_(vision|audio)|multi_modal_projector"
    r"|vision_model|connector)\."
)


@dataclass(frozen=True)
class AdapterContents:
    config: PeftConfig
    patches: list[Patch]  # in the order that the model runs them
    rank: int  # the largest
    digest: bytes
    checksum: bytes


class AdapterReader:
    def __init__(
        self, program: Program, checkpoint: Checkpoint, family: Family, base_config: Config
    ) -> None:
        self._program, self._checkpoint, self._base_config = program, checkpoint, base_config
        self._base_prefix, self._spare = family.base_prefix, family.spare

    @cached_property
    def _modules(self) -> list[Module]:
        """Listed only once there is an adapter: a mixture has tens of thousands."""
        modules: list[Module] = []
        for module in self._program.modules:
            if isinstance(module, Experts):
                modules += Expert.each_of(module)
            elif isinstance(module, Embed | Linear | Norm):
                modules.append(module)
        return modules

    @cached_property
    def _named(self) -> dict[str, Module]:
        plain = {_plain(module.name): module for module in self._modules}
        short = {name.removeprefix(self._base_prefix): module for name, module in plain.items()}
        return short | plain | {module.name: module for module in self._modules}

    @cached_property
    def _mixtures(self) -> dict[str, list[Experts]]:
        """Each layer's projections, by the plain name of what holds its experts."""
        mixtures = defaultdict(list)
        for module in self._program.modules:
            if isinstance(module, Experts):
                name = _plain(module.name).partition(".*")[0]
                mixtures[name.removeprefix(self._base_prefix)].append(module)
        return mixtures

    @cached_property
    def _fused(self) -> dict[str, list[Module]]:
        """The modules that transformers has as one, by its plain name."""
        fused = defaultdict(list)
        for module in self._modules:
            if module.weight.fused_in:
                name = _plain(module.weight.fused_in.name).removesuffix(".weight")
                fused[name.removeprefix(self._base_prefix)].append(module)
        return fused

    def read_again(self, adapter: Adapter) -> list[Patch]:
        """For a LoRA slot, perhaps on another host than the one that registered it."""
        path = adapter.path
        if not path.exists():
            path, _ = find_adapter(adapter.pinned)
        return self.read(path, adapter).patches

    def read(self, path: Path, known: Adapter | None = None) -> AdapterContents:
        """A `known` adapter is not checked again, but is refused if its files have changed."""
        if path.is_dir():
            saved = read_peft_folder(path, known)
        else:
            saved = read_gguf_file(path, known, self._program, self._base_config)
        config = PeftConfig(saved.fields)
        parts, trained_as = self._sort_by_module(saved.tensors, config, known is not None)
        if not parts:
            raise LoadError(f"{path} has no tensors")
        adapted = [name for name in parts if "down" in parts[name]]
        # Either name will do, since transformers has renamed the modules of composite models.
        unwanted = [n for n in adapted if not any(map(config.targets, (trained_as[n], n)))]
        if config.ties_weights:  # peft then lists the embedding alone, and adapts its head too
            wanted = {self._named[name].weight.name for name in adapted if name not in unwanted}
            unwanted = [name for name in unwanted if self._named[name].weight.tied_to not in wanted]
        if unwanted and unwanted == adapted:
            raise LoadError(f"target_modules leaves out all of its modules, such as {unwanted[0]}")
        if unwanted and not known:
            logger.warning("%s leaves out %d modules that were trained", path, len(unwanted))
        for name in unwanted:
            del parts[name]
        ranks = [config.rank(trained_as[name]) for name in adapted if name in parts]

        tokens = self._take_trained_tokens(parts, config, trained_as)
        self._share_base_weights(parts)
        patches = []
        for module in (m for m in self._modules if m.name in parts or m.name in tokens):
            name = trained_as.get(module.name, module.name)
            fields = self._patch_fields(module, parts[module.name], config, name)
            if module.name in tokens:
                fields = replace_rows(module, fields, *tokens[module.name], self._checkpoint)
            patches.append(Patch(module, **fields))
        return AdapterContents(config, patches, max(ranks, default=0), saved.digest, saved.checksum)

    def _sort_by_module(
        self, tensors: Mapping[str, Array], config: PeftConfig, is_checked: bool
    ) -> tuple[_Parts, dict[str, str]]:
        """Also each module's name in training, which the config's patterns go by."""
        parts: _Parts = defaultdict(dict)
        trained_as = {}
        if not is_checked and any(map(_OTHER_MODALITIES.search, tensors)):
            logger.warning("an adapter's changes to image or audio layers are not applied")
        for key, values in tensors.items():
            if _FOR_TRAINING.search(key) or _OTHER_MODALITIES.search(key) or self._is_spare(key):
                continue
            if not is_checked and not np.isfinite(values).all():
                raise LoadError(f"{key} has values that are not finite")
            for module, role, part, name in self._place(key, values, config):
                if role in ("down", "token_rows"):
                    trained_as[module] = name
                first = parts[module].setdefault(role, part)
                if first is not part and not np.array_equal(first, part):
                    raise LoadError(f"{key} is there twice, with different values")
        return parts, trained_as

    def _take_trained_tokens(
        self, parts: _Parts, config: PeftConfig, trained_as: Mapping[str, str]
    ) -> dict[str, tuple[list[int], Array]]:
        """Ids and their new rows, by module. A tied head with none saved shares the embedding's."""
        tokens = {}
        for name in [name for name, roles in parts.items() if "token_rows" in roles]:
            module, rows = self._named[name], parts[name].pop("token_rows")
            if isinstance(module, Norm) or module.weight.transposed:
                raise LoadError(f"{name} is not an embedding or a head, so it has no tokens")
            ids = config.trained_tokens(trained_as[name], module.weight.shape[0])
            _check_shape(f"{name}.trainable_tokens_delta", rows, (len(ids), module.weight.shape[1]))
            tokens[name] = (ids, rows)
            for other in self._modules if isinstance(module, Embed) else ():
                if other.weight.tied_to == module.weight.name:
                    tokens.setdefault(other.name, (ids, rows))
        return tokens

    def _is_spare(self, key: str) -> bool:
        """Of a module that the program never runs, such as BERT's pooler."""
        match = _KEY.fullmatch(_plain(key))
        if not match or match[1] in self._named:
            return False
        return bool(re.fullmatch(self._spare, f"{match[1]}.weight"))

    def _place(
        self, key: str, values: Array, config: PeftConfig
    ) -> Iterator[tuple[str, str, Array, str]]:
        """Yields a module's name, a role, the values for it, and the module's name in training."""
        plain, trained = _plain(key), key.removeprefix("base_model.model.")
        stacked = _STACKED_KEY.fullmatch(plain.removeprefix(self._base_prefix))
        if stacked and stacked[1] in self._mixtures:
            for module, part, name in unstack(trained, values, self._mixtures[stacked[1]], config):
                yield module, _ROLES[stacked[2]], part, name
            return
        match = _KEY.fullmatch(plain)
        name = re.split(r"\.lora_|\.token_adapter", trained)[0]
        name += ".weight" if config.targets_parameter(f"{name}.weight") else ""
        if match and match[1] in self._named:
            yield self._named[match[1]].name, _ROLES[match[2]], values, name
        elif match and (fused := self._fused.get(match[1].removeprefix(self._base_prefix))):
            for each in fused:
                yield each.name, *unfuse(key, _ROLES[match[2]], values, each), name
        else:
            raise LoadError(f"{key:.200} matches no module; is it for another base model?")

    def _share_base_weights(self, parts: _Parts) -> None:
        """peft loads these into the base model, where a tied module sees them too."""
        stored_name = self._checkpoint.stored_name
        for name in [name for name, roles in parts.items() if "base_weight" in roles]:
            weight, shared = parts[name].pop("base_weight"), stored_name(self._named[name].weight)
            for module in self._modules:
                if stored_name(module.weight) == shared:
                    parts[module.name].setdefault("weight", weight)

    def _patch_fields(
        self, module: Module, parts: dict[str, Array], config: PeftConfig, trained_as: str
    ) -> dict[str, Array]:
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
                if isinstance(module, Expert):
                    raise LoadError(f"it replaces the expert {module.name}; merge it instead")
                parts["weight"] = weight
        return parts


def _plain(name: str) -> str:
    """The same for every name that a module has. transformers 5 renamed some."""
    name = _WRAPPING.sub("", name).replace(".block_sparse_moe.", ".mlp.")
    return name.replace(".router.layer", ".router").replace("backbone.", "model.")


def _check_shape(name: str, values: Array, expected: tuple[int, ...] | None) -> None:
    if expected is None:
        raise LoadError(f"neither this model nor {ADAPTER_CONFIG} has a place for {name}")
    if values.shape != expected:
        raise LoadError(
            f"{name} has shape {list(values.shape)}, where this model and {ADAPTER_CONFIG} imply "
            f"{list(expected)}; is it for another base model?"
        )


def _peft_name(role: str) -> str:
    return role if role in _ROLES else next(name for name in _ROLES if _ROLES[name] == role)
