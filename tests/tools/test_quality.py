"""`warmline quality` holds two models, and plans for both."""

import pytest

from commands import warmline
from warmline.inputs.calibration_text import DOCUMENT
from warmline.runtime.loader import ModelPlan
from warmline.runtime.options import Options
from warmline.tools.quality import fit_together, for_scoring


def test_quality_plans_for_both_of_its_models(llama, tmp_path, monkeypatch):
    (tmp_path / "text").write_text(DOCUMENT)
    each = ModelPlan(llama, Options(dtype="float32", kv_cache_memory_bytes=10**7)).memory.total
    monkeypatch.setattr("warmline.backends.native.plan.free_memory", lambda: each)
    monkeypatch.setattr("warmline.cli.quality.LoadedModel", None)  # nothing may be loaded
    assert "at once" in warmline("quality", llama, tmp_path / "text", code=2)


def test_quality_does_not_warn_of_the_small_cache_that_it_chose(llama, tmp_path, caplog):
    (tmp_path / "text").write_text(DOCUMENT)
    command = ("quality", llama, tmp_path / "text", "--chunk-tokens", 32, "--max-chunks", 1)
    assert warmline(*command) == warmline(*command, "--max-model-len", 512)
    assert "the cache limits" not in caplog.text


@pytest.mark.parametrize("name", ["llama", "gemma3", "qwen3_5"])
def test_quality_takes_a_cache_for_one_chunk(name, family_folder):
    (options,) = fit_together(family_folder(name), [for_scoring(Options())], 200)
    memory = ModelPlan(family_folder(name), options).memory
    assert memory.cache_tokens >= 200
    assert memory.cache < ModelPlan(family_folder(name), Options()).memory.cache / 10
