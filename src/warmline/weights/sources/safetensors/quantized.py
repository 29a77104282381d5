"""A quantised module's tensors (codes, scales, zero points), read as one matrix of blocks."""

import math
from abc import ABC, abstractmethod
from collections.abc import Container, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from warmline.errors import LoadError
from warmline.weights.formats.format import WeightFormat
from warmline.weights.formats.grouped import GroupedFormat, grouped_integers
from warmline.weights.sources.safetensors.bit_packing import take_codes
from warmline.weights.sources.safetensors.files import FLOAT_TYPES, FileTensor
from warmline.weights.sources.safetensors.quantization_config import Scheme


@dataclass(frozen=True)
class Parts:
    """A module's tensors, by the last part of their names."""

    module: str
    tensors: Mapping[str, FileTensor]

    def get(self, role: str, dtypes: Container[str], shape: tuple[int, ...]) -> FileTensor:
        if (tensor := self.tensors.get(role)) is None:
            raise LoadError(
                f"the tensor {self.module}.{role} is missing; check that the download is whole"
            )
        if tensor.dtype not in dtypes:
            raise tensor.refuse(f"is stored as {tensor.dtype}, which its scheme does not use")
        # A single scale is saved with no, one or two dimensions.
        if not math.prod(tensor.shape) == math.prod(shape) == 1:
            tensor.check_shape(shape)
        return tensor


class QuantizedMatrix(ABC):
    """Making one checks its tensors' types and shapes. Values are checked as they are read."""

    format: WeightFormat

    def __init__(self, parts: Parts, scheme: Scheme, outputs: int, inputs: int) -> None:
        self.name, self.scheme = f"{parts.module}.weight", scheme
        self.outputs, self.inputs = outputs, inputs

    @abstractmethod
    def blocks(self, start: int, stop: int) -> NDArray[np.uint8]:
        """These rows in `format`, with their columns in `input_order`."""

    def input_order(self) -> NDArray[np.int32] | None:
        return None

    def decode(self, start: int, stop: int) -> NDArray[np.float32]:
        values, order = self.format.decode(self.blocks(start, stop)), self.input_order()
        return values if order is None else values.take(np.argsort(order), axis=1)


class GroupedMatrix(QuantizedMatrix):
    """weight = scale * (code - zero point). Each quantiser's layout is a subclass."""

    format: GroupedFormat
    scales: FileTensor
    zeros: FileTensor | None = None
    g_idx: FileTensor | None = None  # each input's group, which act-order shuffles

    def __init__(self, parts: Parts, scheme: Scheme, outputs: int, inputs: int) -> None:
        super().__init__(parts, scheme, outputs, inputs)
        self.group_size = min(scheme.group_size or inputs, inputs)
        self.groups = math.ceil(inputs / self.group_size)
        self.find_tensors(parts)
        # Blocks must tile a row, so where its last group is short, each group is several blocks.
        block_inputs = math.gcd(self.group_size, inputs)
        if block_inputs * scheme.bits % 8:
            raise LoadError(f"{self.name} has groups that do not end on whole bytes")
        self.format = self.block_format(block_inputs)

    @abstractmethod
    def find_tensors(self, parts: Parts) -> None: ...

    @abstractmethod
    def read_codes(self, start: int, stop: int) -> NDArray[np.uint8]:
        """Each row as a little-endian stream of unsigned codes, which may end in padding."""

    @abstractmethod
    def read_scales(self, start: int, stop: int) -> NDArray[np.float32]:
        """[row, group]"""

    @abstractmethod
    def read_zeros(self, zeros: FileTensor, start: int, stop: int) -> NDArray[Any]:
        """[row, group], as unsigned codes."""

    def block_format(self, block_inputs: int) -> GroupedFormat:
        scale_dtype = FLOAT_TYPES[self.scales.dtype]
        return grouped_integers(
            self.scheme.bits, block_inputs, self.scheme.has_zero_points, scale_dtype
        )

    def input_order(self) -> NDArray[np.int32] | None:
        if self.g_idx is None or (np.diff(groups := self.g_idx.array()) >= 0).all():
            return None
        return np.argsort(groups, kind="stable").astype(np.int32)

    def blocks(self, start: int, stop: int) -> NDArray[np.uint8]:
        self._check_groups()
        codes, bits = self.read_codes(start, stop), self.scheme.bits
        if (order := self.input_order()) is not None:
            codes = take_codes(codes, order, bits)
        group_of_block = np.arange(0, self.inputs, self.format.block_inputs) // self.group_size
        scales, zeros = self.read_scales(start, stop)[:, group_of_block], None
        if self.zeros:
            zeros = self.read_zeros(self.zeros, start, stop)[:, group_of_block]
            if not self.scheme.has_zero_points and (zeros != 2 ** (bits - 1)).any():
                raise self.zeros.refuse("has zero points, but the config says it is symmetric")
        return self.format.encode_packed(codes[:, : self.inputs * bits // 8], scales, zeros)

    def _check_groups(self) -> None:
        if self.g_idx is None:
            return
        groups = np.sort(self.g_idx.array())
        is_unset = not self.scheme.has_act_order and groups[0] == groups[-1] == -1
        if not is_unset and (groups != np.arange(self.inputs) // self.group_size).any():
            raise self.g_idx.refuse(
                f"must put {self.group_size} inputs in each group from 0 to {self.groups - 1}; "
                f"it is uneven or out of range, with values from {groups[0]} to {groups[-1]}"
            )
