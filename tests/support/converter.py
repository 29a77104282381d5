"""GGUFs made by llama.cpp's own converter and quantiser, from the checkout that LLAMA_CPP names."""

import functools
import importlib
import json
import os
import runpy
import shutil
import subprocess
import sys
from contextlib import nullcontext
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from gguf_files import add_vocabulary

LLAMA_CPP = Path(os.environ.get("LLAMA_CPP", ""))
needs_llama_cpp = pytest.mark.skipif(
    "LLAMA_CPP" not in os.environ, reason="set LLAMA_CPP to a built checkout of llama.cpp"
)


@functools.cache
def _checkout_gguf():
    """The converter needs the checkout's `gguf` package, which is newer than the released one."""
    for name in [name for name in sys.modules if name.partition(".")[0] == "gguf"]:
        del sys.modules[name]
    sys.path[:0] = [str(LLAMA_CPP / "gguf-py"), str(LLAMA_CPP)]
    import gguf

    return gguf


def conversion():
    """The converter's own package."""
    _checkout_gguf()
    return importlib.import_module("conversion")


def _run(script, config_folder, *arguments, keeps_vocabulary=False):
    """In this process, as imports take longer than converting. It knows no tiny tokenizer."""
    architecture = json.loads((config_folder / "config.json").read_text())["architectures"][0]
    model_class = conversion().get_model_class(architecture)
    tiny_vocabulary = mock.patch.object(
        getattr(model_class, "Ministral3Model", model_class),  # to which Mistral 3 delegates
        "set_vocab",
        lambda self: add_vocabulary(self.gguf_writer, config_folder),
    )
    with (
        mock.patch.object(sys, "argv", [script, "--outtype", "f32", *map(str, arguments)]),
        mock.patch.multiple(model_class, no_mtp=False, mtp_only=False),  # or flags would linger
        nullcontext() if keeps_vocabulary else tiny_vocabulary,
    ):
        runpy.run_path(str(LLAMA_CPP / script), run_name="__main__")


def convert(folder, file, *flags, **options):
    _run("convert_hf_to_gguf.py", folder, folder, "--outfile", file, *flags, **options)
    return file


def convert_mmproj(folder, file):
    conversion()
    script = LLAMA_CPP / "convert_hf_to_gguf.py"
    flags = (script, folder, "--mmproj", "--outtype", "f32", "--outfile", file)
    with mock.patch.object(sys, "argv", [*map(str, flags)]):
        runpy.run_path(str(script), run_name="__main__")
    return file


def convert_adapter(adapter, base, file):
    _run("convert_lora_to_gguf.py", base, adapter, "--base", base, "--outfile", file)
    return file


def quantize(file, kind="Q4_K_M"):
    quantized = file.with_suffix(f".{kind}.gguf")
    command = [LLAMA_CPP / "build/bin/llama-quantize", file, quantized, kind, "1"]
    subprocess.run(command, check=True, capture_output=True)
    return quantized


def decoded_copy(folder, quantized, copy, *flags):
    """The checkpoint with the GGUF's decoded weights, made with none of Warmline's mapping.

    A checkpoint whose every weight is its own number is converted, to show where each one goes.
    """
    gguf, file = _checkout_gguf(), shutil.copytree(folder, copy) / "model.safetensors"
    tensors = load_file(file)
    weights = np.concatenate([tensor.ravel() for tensor in tensors.values()])
    assert len(weights) <= 2**24  # beyond which float32 can't count

    def save(flat):
        parts = np.split(flat, np.cumsum([tensor.size for tensor in tensors.values()])[:-1])
        shaped = {
            n: part.reshape(t.shape) for (n, t), part in zip(tensors.items(), parts, strict=True)
        }
        save_file(shaped, file, {"format": "pt"})

    save(np.arange(len(weights), dtype=np.float32))
    numbered = gguf.GGUFReader(convert(copy, copy / "numbered.gguf", *flags))
    numbers = {tensor.name: tensor.data.ravel() for tensor in numbered.tensors}
    for tensor in gguf.GGUFReader(quantized).tensors:
        if tensor.tensor_type != gguf.GGMLQuantizationType.F32:
            decoded = gguf.dequantize(tensor.data, tensor.tensor_type).ravel()
            weights[numbers[tensor.name].astype(int)] = decoded
    save(weights)
    (copy / "numbered.gguf").unlink()
    return copy
