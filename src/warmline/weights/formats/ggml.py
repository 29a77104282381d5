"""GGML's block formats, which GGUF files hold. The `gguf` package is their reference decoder."""

from functools import partial

import numpy as np
from numpy.typing import NDArray

from warmline.weights.formats.format import WeightFormat

_TYPES = {  # GGML's type id: name, inputs per block, bytes per block
    2: ("q4_0", 32, 18),
    3: ("q4_1", 32, 20),
    6: ("q5_0", 32, 22),
    7: ("q5_1", 32, 24),
    8: ("q8_0", 32, 34),
    10: ("q2_k", 256, 84),
    11: ("q3_k", 256, 110),
    12: ("q4_k", 256, 144),
    13: ("q5_k", 256, 176),
    14: ("q6_k", 256, 210),
    16: ("iq2_xxs", 256, 66),
    17: ("iq2_xs", 256, 74),
    18: ("iq3_xxs", 256, 98),
    19: ("iq1_s", 256, 50),
    20: ("iq4_nl", 32, 18),
    21: ("iq3_s", 256, 110),
    22: ("iq2_s", 256, 82),
    23: ("iq4_xs", 256, 136),
    29: ("iq1_m", 256, 56),
    34: ("tq1_0", 256, 54),
    35: ("tq2_0", 256, 66),
    39: ("mxfp4", 32, 17),
    40: ("nvfp4", 64, 36),
}


def _decode(type_id: int, blocks: NDArray[np.uint8]) -> NDArray[np.float32]:
    import gguf  # slow to import, and the native kernels do without it

    values = gguf.dequantize(np.ascontiguousarray(blocks), gguf.GGMLQuantizationType(type_id))
    return np.asarray(values, np.float32)


def code_table(format: WeightFormat) -> list[int]:
    """The values that a format's codes pick from, one or several each. Empty if it has none."""
    if not format.name.startswith(("iq", "mxfp", "nvfp")):
        return []
    import gguf

    decoder = getattr(gguf.quants, format.name.upper().replace("IQ4_XS", "IQ4_NL"))
    decoder.init_grid()
    table = decoder.kvalues if decoder.grid is None else decoder.grid.ravel()
    return [*map(int, table)]


GGML_FORMATS = {  # by type id; GGML's float types are not formats
    type_id: WeightFormat(name, inputs, size, partial(_decode, type_id))
    for type_id, (name, inputs, size) in _TYPES.items()
}
MXFP4 = GGML_FORMATS[39]
