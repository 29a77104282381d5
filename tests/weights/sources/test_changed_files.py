"""A model's file is replaced, overwritten or cut short while it is in use."""

import os
import shutil

import numpy as np
import pytest

from checks import bits, greedy
from gguf_files import Contents
from tuning import save_adapter
from warmline import LLM, LoadError
from warmline.runtime.loader import ModelPlan
from warmline.runtime.options import Options

PROMPT, SCORED = [*range(5, 40)], greedy(3, logprobs=3)


def cut(file):
    os.truncate(file, 100)


def overwrite(file):
    with file.open("r+b") as opened:
        opened.seek(-64, os.SEEK_END)
        opened.write(bytes(32))
    os.utime(file, ns=(0, file.stat().st_mtime_ns + 10**9))  # for clocks that tick slowly


def replace(file):
    overwrite(other := shutil.copy(file, file.with_name("other")))
    other.replace(file)


@pytest.fixture
def gguf(llama, tmp_path):
    return Contents(llama).write(tmp_path / "model.gguf")


@pytest.mark.parametrize("change", [cut, overwrite])
def test_a_gguf_that_changes_while_it_loads_is_refused(change, gguf):
    plan = ModelPlan(gguf, Options())
    change(gguf)
    with pytest.raises(LoadError, match="has changed since it was opened"):
        plan.checkpoint.digest()
    for tensor in plan.program.tensors:
        with pytest.raises(LoadError, match="has changed since it was opened"):
            plan.checkpoint.read(tensor)


@pytest.mark.parametrize("change", [replace, os.remove])
def test_a_gguf_that_loses_its_name_is_still_read_and_cached_as_itself(change, gguf):
    plan, before = (ModelPlan(gguf, Options()) for _ in range(2))
    stamp, digest = before.checkpoint.stamp, before.checkpoint.digest()
    values = [*map(before.checkpoint.read, before.program.tensors)]
    change(gguf)
    assert (plan.checkpoint.stamp, plan.checkpoint.digest()) == (stamp, digest)
    assert all(map(np.array_equal, map(plan.checkpoint.read, plan.program.tensors), values))


@pytest.mark.parametrize("change", [cut, overwrite, replace, os.remove])
def test_safetensors_that_change_while_they_load_are_refused(change, folder):
    plan = ModelPlan(folder, Options())
    stamp = ModelPlan(folder, Options()).checkpoint.stamp
    change(folder / "model.safetensors")
    assert plan.checkpoint.stamp == stamp
    with pytest.raises(LoadError, match=r"has changed since|can't be read"):
        plan.checkpoint.digest()


def test_a_loaded_model_outlives_its_file_and_refuses_an_adapter_that_needs_it(
    gguf, llama, tmp_path
):
    adapter = save_adapter(llama, tmp_path / "dora", target_modules=["q_proj"], use_dora=True)
    with LLM(gguf, threads=1, enable_prefix_caching=False, max_loras=1) as llm:
        expected = bits(llm.generate(PROMPT, SCORED)[0])
        cut(gguf)
        with pytest.raises(LoadError, match="has changed since it was opened"):
            llm.load_adapter("dora", adapter)
            llm.generate(PROMPT, SCORED, "dora")
        assert bits(llm.generate(PROMPT, SCORED)[0]) == expected
