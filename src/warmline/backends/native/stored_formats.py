"""The kernels' side of each stored format. csrc/kernels/block_format.h has their layout."""

from functools import cache

from warmline.backends.native import _native
from warmline.weights.formats.format import WeightFormat
from warmline.weights.formats.ggml import code_table
from warmline.weights.formats.grouped import GroupedFormat


@cache
def native_format(format: WeightFormat) -> _native.StoredFormat:
    if not isinstance(format, GroupedFormat):
        return _native.StoredFormat(format.name, code_table(format))
    scales = _native.Format[format.scale_dtype]
    return _native.StoredFormat(
        format.block_inputs, format.bits, format.has_zero_points, scales, format.is_fp8
    )
