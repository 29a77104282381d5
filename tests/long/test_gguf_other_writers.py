"""What the converters of Ollama and of earlier llama.cpp record differently for one model."""

import pytest
from test_gguf_families import PROMPT, save_wide

from checks import bits, greedy
from converter import conversion, convert, needs_llama_cpp
from families import YARN
from warmline import LLM

pytestmark = needs_llama_cpp


def ollamas_glm(keys, tensors):
    for part in ("attention.key_length", "attention.value_length"):
        keys[part], keys[f"{part}_mla"] = keys[f"{part}_mla"], keys[part]
    keys["attention.head_count_kv"] = keys["attention.head_count"]
    return "glm4moelite"


def ollamas_olmo(keys, tensors):
    keys["rope.scaling.attn_factor"] = keys.pop("rope.scaling.yarn_attn_factor")
    return "olmo3"


def ollamas_lfm2(keys, tensors):
    keys["feed_forward_length"] += 128
    tensors["output_norm.weight"] = tensors.pop("token_embd_norm.weight")


def ollamas_nemotron(keys, tensors):
    del keys["moe_latent_size"]
    for name in [name for name in tensors if "latent" in name]:
        tensors[name.replace("_down", "_in").replace("_up", "_out")] = tensors.pop(name)


def first_glm4(keys, tensors):
    del keys["rope.dimension_count"]


def first_qwen2_moe(keys, tensors):
    keys["feed_forward_length"] = keys.pop("expert_shared_feed_forward_length")
    del keys["expert_feed_forward_length"]


def rewritten(file, change):
    """`change` gets the architecture's own keys and the tensors, and may return its new name."""
    gguf = conversion().base.gguf
    reader = gguf.GGUFReader(file)
    fields = {key: field.contents() for key, field in reader.fields.items()}
    old, tensors = fields["general.architecture"], {t.name: t.data for t in reader.tensors}
    keys = {k.removeprefix(f"{old}."): v for k, v in fields.items() if k.startswith(f"{old}.")}
    new = change(keys, tensors) or old
    writer = gguf.GGUFWriter(other := file.with_name("other.gguf"), new)
    kept = {key: value for key, value in fields.items() if key.startswith("tokenizer.")}
    for key, value in (kept | {f"{new}.{key}": value for key, value in keys.items()}).items():
        writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, values in tensors.items():
        writer.add_tensor(name, values)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return other


@pytest.mark.parametrize(
    ("name", "fields", "change"),
    [
        ("glm4_moe_lite", {}, ollamas_glm),
        ("olmo3", {"rope_scaling": YARN | {"attention_factor": 1.5}}, ollamas_olmo),
        ("lfm2", {}, ollamas_lfm2),
        ("nemotron_h", {}, ollamas_nemotron),
        ("glm4", {}, first_glm4),
        ("qwen2_moe", {}, first_qwen2_moe),
    ],
)
def test_the_bits_are_those_of_todays_converter(name, fields, change, tmp_path):
    folder = save_wide(name, tmp_path / "model", **fields)
    usual = convert(folder, tmp_path / "model.gguf", *["--no-mtp"] * (name == "glm4_moe_lite"))
    results = []
    for file in (usual, rewritten(usual, change)):
        with LLM(file, dtype="float32", threads=1) as llm:
            results.append(bits(llm.generate(PROMPT, greedy(3, logprobs=5))[0]))
    assert results[0] == results[1]
