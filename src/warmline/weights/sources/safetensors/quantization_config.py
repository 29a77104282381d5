"""Reads a `quantization_config` as the schemes that its modules may have, or refuses it by name.

Which module has which scheme is left to its tensors, whose types and shapes fit only one. So no
ignore list or pattern of targets is matched: their module names vary with the library's version.
Schemes for activations and the KV cache are not read. They only add rounding, for the sake of
a GPU's kernels, and the weights mean the same without them.
"""

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, TypeVar

from warmline.errors import LoadError
from warmline.weights.sources.files import read_json

T = TypeVar("T")
Layout = Literal["gptq", "gptq_v2", "awq", "packed_int", "int8", "fp8", "mxfp4"]

# Where a quantiser left its settings, before config.json had a place for them.
_SIDE_FILES = {
    "quantize_config.json": "gptq",
    "quant_config.json": "awq",
    "hf_quant_config.json": "modelopt",
}
# Settings that change what a module computes, under any method.
_UNIMPLEMENTED = re.compile(r"rotation|hadamard|transform_|sparsity|adapter|is_marlin|_semantics")
_COMPRESSED_FORMATS = (
    "pack-quantized",
    "int-quantized",
    "float-quantized",
    "naive-quantized",
    "mxfp4-pack-quantized",
)


@dataclass(frozen=True)
class Scheme:
    layout: Layout
    bits: int
    group_size: int | None  # inputs that share a scale; None for the whole row
    group_rows: int | None = 1  # rows that share it; None for all
    has_zero_points: bool = False
    has_act_order: bool = False  # then g_idx must say which inputs are in each group


MXFP4 = Scheme("mxfp4", 4, 32)


@dataclass(frozen=True)
class _Settings:
    """One JSON object of a quantiser's config. A field that is null counts as absent."""

    where: str
    fields: Mapping[str, Any]

    def get(self, name: str, default: Any = None) -> Any:
        return default if self.fields.get(name) is None else self.fields[name]

    def spelling(self, *names: str) -> str:
        """Of a field that libraries name differently."""
        return next((name for name in names if self.get(name) is not None), names[0])

    def choice(self, name: str, known: tuple[T, ...], default: T | None = None) -> T:
        value = self.get(name, default)
        if (value := value.lower() if isinstance(value, str) else value) not in known:
            raise self.refuse(name, f"Warmline supports {', '.join(map(str, known))}")
        return known[known.index(value)]

    def section(self, name: str) -> "_Settings":
        if not isinstance(fields := self.get(name, {}), Mapping):
            raise self.refuse(name, "it must be an object")
        return _Settings(f"{self.where}.{name}", fields)

    def with_overrides(self, name: str) -> Iterator["_Settings"]:
        """These settings, and then as each entry of a per-module table changes them."""
        yield self
        table = self.section(name)
        for pattern in table.fields:
            # A module that is left as floats has no settings, or 16 bits.
            if table.get(pattern) and (own := table.section(pattern)).get("bits") not in (16, 32):
                yield _Settings(own.where, {**self.fields, **own.fields})

    def group_size(self, name: str, default: int | None = None) -> int | None:
        size = self.get(name, default)
        if type(size) is not int or not (size == -1 or 0 < size < 2**31):
            raise self.refuse(name, "it must be a positive integer, or -1 for whole rows")
        return None if size == -1 else size

    def block(self, name: str) -> tuple[int, int]:
        """Its inputs, then its rows."""
        match self.get(name):
            case [int(rows), int(inputs)] if 0 < rows < 2**31 and 0 < inputs < 2**31:
                return inputs, rows
        raise self.refuse(name, "it must be two positive integers")

    def refuse(self, name: str, reason: str) -> LoadError:
        found = (
            f"lacks {name}" if self.get(name) is None else f"has {name} = {self.get(name)!r:.80}"
        )
        return LoadError(
            f"{self.where} {found}: {reason}. "
            "Use another quantisation of this model, or the original"
        )


def read_schemes(folder: Path) -> tuple[Scheme, ...]:
    """Empty if the checkpoint's weights are not quantised. Reads no weights."""
    if (settings := _find_settings(folder)) is None:
        return ()
    read = _METHODS[settings.choice("quant_method", tuple(_METHODS))]
    for name, value in settings.fields.items():
        # Zeros that are stored like any other weight need nothing of us.
        is_dense = (
            name == "sparsity_config" and settings.section(name).get("format", "dense") == "dense"
        )
        if value and _UNIMPLEMENTED.search(name) and not is_dense:
            raise settings.refuse(name, "it changes the arithmetic, and is not implemented")
    # Where two fit the same tensors, the one with zero points is right for both.
    return tuple(sorted(dict.fromkeys(read(settings)), key=lambda s: not s.has_zero_points))


def _find_settings(folder: Path) -> _Settings | None:
    config = _Settings("config.json", read_json(folder / "config.json"))
    if config.get("quantization") and not config.section("quantization_config").get("quant_method"):
        raise config.refuse("quantization", "MLX's quantised checkpoints are not supported")
    for outer in (config, config.section("text_config")):
        name = outer.spelling("quantization_config", "compression_config")
        if outer.get(name):
            return _Settings(name, outer.section(name).fields)
    for file, method in _SIDE_FILES.items():
        if fields := read_json(folder / file):
            return _Settings(file, {"quant_method": method, **fields})
    return None


def _gptq(settings: _Settings) -> Iterator[Scheme]:
    for own in settings.with_overrides("dynamic"):
        own.choice("pack_dtype", ("int32",), "int32")
        layouts: tuple[Layout, ...] = ("gptq", "gptq_v2")
        yield Scheme(
            own.choice(own.spelling("checkpoint_format", "format"), layouts, "gptq"),
            own.choice("bits", (2, 3, 4, 8)),
            own.group_size("group_size", 128),
            has_zero_points=not own.choice("sym", (True, False), False),
            has_act_order=own.choice("desc_act", (True, False), False),
        )


def _awq(settings: _Settings) -> Iterator[Scheme]:
    for own in settings.with_overrides("dynamic"):
        own.choice(own.spelling("version", "format", "checkpoint_format"), ("gemm",), "gemm")
        if own.get("backend") == "llm-awq":
            raise own.refuse("backend", "Warmline supports AutoAWQ's GEMM layout")
        bits = own.choice(own.spelling("bits", "w_bit"), (4,), 4)
        group_size = own.group_size(own.spelling("group_size", "q_group_size"), 128)
        yield Scheme("awq", bits, group_size, has_zero_points=True)


def _auto_round(settings: _Settings) -> Iterator[Scheme]:
    layouts: dict[str, Layout] = {
        "auto_round:auto_gptq": "gptq",
        "auto_round:gptqmodel": "gptq_v2",
        "auto_round": "gptq_v2",
        "auto_round:auto_awq": "awq",
    }
    layout = layouts[settings.choice("packing_format", tuple(layouts))]
    for own in settings.with_overrides("extra_config"):
        own.choice("data_type", ("int", "int_sym", "int_asym"), "int")
        bits = own.choice("bits", (4,) if layout == "awq" else (2, 3, 4, 8))
        is_symmetric = own.choice("sym", (True, False), False)
        yield Scheme(layout, bits, own.group_size("group_size"), has_zero_points=not is_symmetric)


def _fp8(settings: _Settings) -> Iterator[Scheme]:
    settings.choice("fmt", ("e4m3",), "e4m3")
    settings.choice("expert_dtype", ("fp8",), "fp8")
    if settings.get("weight_block_size"):
        yield Scheme("fp8", 8, *settings.block("weight_block_size"))
    yield Scheme("fp8", 8, None, None)


def _compressed_tensors(settings: _Settings) -> Iterator[Scheme]:
    groups = settings.section("config_groups")
    for group in map(groups.section, groups.fields):
        if not group.get("weights"):
            continue
        stored_as = (group if group.get("format") else settings).choice(
            "format", _COMPRESSED_FORMATS
        )
        weights = group.section("weights")
        strategy = weights.choice("strategy", ("tensor", "channel", "group", "block"))
        if strategy == "block":
            sharing: tuple[int | None, int | None] = weights.block("block_structure")
        elif strategy == "group":
            sharing = weights.group_size("group_size"), 1
        else:
            sharing = None, 1 if strategy == "channel" else None
        is_float = weights.choice("type", ("int", "float"), "int") == "float"
        is_symmetric = weights.choice("symmetric", (True,) if is_float else (True, False), True)
        has_act_order = weights.get("actorder") in (True, "group", "dynamic")
        if stored_as == "mxfp4-pack-quantized":
            weights.choice("group_size", (32,))
            yield MXFP4
        elif is_float:
            yield Scheme("fp8", weights.choice("num_bits", (8,), 8), *sharing, False, has_act_order)
        elif stored_as == "pack-quantized":
            bits = weights.choice("num_bits", (2, 4, 8), 8)
            yield Scheme("packed_int", bits, *sharing, not is_symmetric, has_act_order)
        else:  # a byte each, however few of its bits are used
            weights.choice("num_bits", (2, 3, 4, 5, 6, 7, 8), 8)
            yield Scheme("int8", 8, *sharing, not is_symmetric, has_act_order)


_METHODS: Mapping[str, Callable[[_Settings], Iterator[Scheme]]] = {
    "auto-round": _auto_round,
    "awq": _awq,
    "compressed-tensors": _compressed_tensors,
    "fp8": _fp8,
    "gptq": _gptq,
    "mxfp4": lambda settings: iter([MXFP4]),
}
