"""The AMX kernels, on a model of the tile instructions, so that any x86 machine can test them."""

import os
import subprocess
from pathlib import Path

import pytest

from warmline.backends.native import _native

HERE = Path(__file__).parent
FLAGS = "-std=c++20 -Og -mavx2 -mfma -mf16c -ffp-contract=off -fno-strict-aliasing"


@pytest.mark.skipif(
    not any("avx" in isa for isa in _native.instruction_sets()), reason="needs AVX2"
)
def test_tiles_give_the_bits_of_vectors(tmp_path):
    program, source = tmp_path / "compare_amx", HERE / "compare_amx.cpp"
    compiler = [os.environ.get("CXX", "c++"), *FLAGS.split(), f"-I{HERE.parents[1] / 'csrc'}"]
    subprocess.run([*compiler, source, "-o", program], check=True)
    result = subprocess.run([program], capture_output=True, text=True)
    assert result.stdout.endswith(" cases, 0 failures\n"), result.stdout + result.stderr
