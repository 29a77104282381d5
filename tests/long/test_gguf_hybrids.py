"""Latent attention and the hybrids, through llama.cpp's converter: their other layouts and uses."""

import json
import random

import numpy as np
import pytest
from test_gguf_families import PROMPT, VOCABULARY, assert_equals_transformers, save_wide

import tiny
from checks import bits, greedy, prompt_table
from converter import conversion, convert, needs_llama_cpp, quantize
from families import DEEPSEEK_MOE, FULL, RECURRENT
from mtp import add_mtp_layer, assert_drafts, donor_fields
from tuning import save_adapter
from warmline import LLM
from workloads import ALONE

pytestmark = needs_llama_cpp


def test_granite_4_without_experts_does(tmp_path):
    dense = {"num_local_experts": 0, "num_experts_per_tok": 0, "shared_intermediate_size": 256}
    assert_equals_transformers(save_wide("granitemoehybrid", tmp_path / "model", **dense), tmp_path)


def test_nemotron_without_experts_does(tmp_path, monkeypatch):
    # transformers would fill in a number of experts, by which the converter tells a mixture.
    read = staticmethod(lambda folder, *_, **__: json.loads((folder / "config.json").read_text()))
    monkeypatch.setattr(conversion().ModelBase, "load_hparams", read)
    kinds = [RECURRENT, "mlp", FULL]
    folder = save_wide("nemotron_h", tmp_path / "model", layers_block_type=kinds)
    published = {"hybrid_override_pattern": "M-*", "num_hidden_layers": 3}
    unused = dict.fromkeys([*DEEPSEEK_MOE, "layers_block_type"])
    tiny.edit_json(folder / "config.json", **unused | published)
    assert_equals_transformers(folder, tmp_path)


@pytest.mark.parametrize(
    ("name", "fused"),
    [("deepseek_v2", "kv_b_proj"), ("qwen3_next", "qkvz")],
)
def test_files_from_before_the_converter_split_a_matrix_do(name, fused, tmp_path, monkeypatch):
    folder = save_wide(name, tmp_path / "model", q_lora_rank=None)  # as in DeepSeek-V2-Lite
    architecture = json.loads((folder / "config.json").read_text())["architectures"][0]
    model_class = conversion().get_model_class(architecture)
    modify = model_class.modify_tensors

    def leave_whole(self, values, name, layer):
        return (
            [(self.map_tensor_name(name), values)]
            if fused in name
            else modify(self, values, name, layer)
        )

    monkeypatch.setattr(model_class, "modify_tensors", leave_whole)
    writer = conversion().base.gguf.GGUFWriter
    monkeypatch.setattr(writer, "add_key_length_mla", writer.add_key_length)
    monkeypatch.setattr(writer, "add_value_length_mla", writer.add_value_length)
    add_rank = writer.add_kv_lora_rank  # llama.cpp wants the queries' too, but for 27 layers
    monkeypatch.setattr(
        writer, "add_kv_lora_rank", lambda self, n: (add_rank(self, n), self.add_q_lora_rank(0))
    )
    assert_equals_transformers(folder, tmp_path)


@pytest.mark.parametrize("name", ["glm4_moe", "glm4_moe_lite", "qwen3_next"])
def test_an_mtp_layer_drafts(name, tmp_path):
    folder = save_wide(name, tmp_path / "model")
    draft = add_mtp_layer(name, folder, save_wide(name, tmp_path / "donor", **donor_fields(name)))
    assert_drafts(convert(folder, tmp_path / "model.gguf"), draft, PROMPT)


@pytest.mark.parametrize(
    "name", ["deepseek_v3", "glm4", "granitemoehybrid", "nemotron_h", "lfm2_moe", "qwen3_next"]
)
def test_as_stored_is_near_its_decoded_weights_and_exact_with_every_feature(name, tmp_path):
    folder = save_wide(name, tmp_path / "model")
    exact = convert(folder, tmp_path / "model.gguf", *["--no-mtp"] * (name == "qwen3_next"))
    file, tables = quantize(exact), []
    for model, dtype in ((exact, "float32"), (file, "float32"), (file, "auto")):
        with LLM(model, dtype=dtype, threads=1) as llm:
            tables.append(prompt_table(llm, PROMPT))
    of_weights, of_activations = np.median(np.abs(np.diff(tables, axis=0)), axis=(1, 2))
    assert 0 < of_activations < of_weights / 2

    targets = ["kv_b_proj", "in_proj", "in_proj_qkvz", "o_proj"]
    shared = {"lora_modules": {"a": save_adapter(folder, tmp_path / "a", target_modules=targets)}}
    prompts = [random.Random(n).choices(range(VOCABULARY), k=n) for n in (3, 20, 70)]
    results = []
    for options in (ALONE, {"max_num_batched_tokens": 24, "tensor_parallel_size": 2}):
        with LLM(file, **shared, **options) as llm:
            results.append(
                [*map(bits, llm.generate(prompts, greedy(9, logprobs=3), [None, *"aa"]))]
            )
    assert results[0] == results[1]
