"""The benchmarks' random-weight GGUFs load in llama.cpp, and spread tokens over their experts."""

import random
import runpy
import string
import subprocess
from pathlib import Path

import gguf
import pytest

from converter import LLAMA_CPP, needs_llama_cpp

pytestmark = needs_llama_cpp
TOOL = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks/random_gguf.py"))


@pytest.mark.parametrize("name", TOOL["SHAPES"])
def test_llama_cpp_runs_the_file_and_uses_every_expert(name, tmp_path):
    shape, model, counted = TOOL["SHAPES"][name], tmp_path / "model.gguf", tmp_path / "counts.gguf"
    TOOL["write"](model, shape, 2)
    text = tmp_path / "text"
    text.write_text("".join(random.Random(0).choices(string.ascii_lowercase, k=3000)))
    program = [LLAMA_CPP / "build/bin/llama-imatrix", "-m", model, "-f", text, "-o", counted]
    subprocess.run([*program, "-c", "512", "--chunks", "1", "--no-ppl", "-t", "1"], check=True)
    tensors = gguf.GGUFReader(counted).tensors
    layers = [t.data.ravel() for t in tensors if t.name.endswith("down_exps.weight.counts")]
    assert len(layers) == 2 * bool(shape.experts)
    for rows in layers:
        print(f"rows per expert: {rows.min():.0f} to {rows.max():.0f}, mean {rows.mean():.0f}")
        assert rows.mean() / 4 < rows.min() and rows.max() < 2.5 * rows.mean()
