"""Publishers' own config.json files, from the folder of *.json that PUBLISHED_CONFIGS names.

`save_pretrained` fills in and renames fields, so the tiny checkpoints never show what Warmline
makes of the originals. Here each keeps its own text, and only its sizes shrink.
"""

import json
import math
import os
import random
import re
from pathlib import Path

import pytest
import torch
import transformers

import tiny
from checks import greedy, largest_error, reference_model
from warmline import LLM
from warmline.models import read_family
from warmline.models.family import Config

FOLDER = os.environ.get("PUBLISHED_CONFIGS")
FILES = sorted(Path(FOLDER).glob("*.json")) if FOLDER else []
PROMPT = tiny.random_tokens(random.Random(0), 40)
MOST = {  # for the fields that a config has
    **dict.fromkeys(["vocab_size", "vocab_size_per_layer_input"], tiny.VOCABULARY),
    **dict.fromkeys(["intermediate_size", "moe_intermediate_size"], 24),
    **dict.fromkeys(["num_experts", "num_local_experts"], 10),
    **dict.fromkeys(["shared_expert_intermediate_size", "hidden_size_per_layer_input"], 8),
    **dict.fromkeys(["linear_key_head_dim", "linear_value_head_dim", "sliding_window"], 12),
    **dict.fromkeys(["n_routed_experts", "kv_lora_rank", "q_lora_rank", "moe_latent_size"], 24),
    **dict.fromkeys(["moe_shared_expert_intermediate_size", "shared_intermediate_size"], 8),
    **dict.fromkeys(["mamba_head_dim", "mamba_d_head", "ssm_state_size"], 2),
    **dict.fromkeys(["pad_token_id", "bos_token_id"], 0),
}


def text_fields(file):
    fields = json.loads(file.read_text())
    text = {"tie_word_embeddings": True} if fields.get("tie_word_embeddings") else {}
    text |= fields.get("text_config", fields)
    return {name: value for name, value in text.items() if name != "quantization_config"}


def shrunk(fields):
    small = {n: min(fields[n], most) for n, most in MOST.items() if fields.get(n) is not None}
    small["hidden_size"] = 4 * fields["num_attention_heads"]
    layers = small["num_hidden_layers"] = 8 if fields["model_type"] == "nemotron_h" else 6
    if fields.get("num_kv_shared_layers"):
        layers = small["num_hidden_layers"] = 2 * fields["layer_types"].index("full_attention") + 2
        small["num_kv_shared_layers"] = layers // 2
    for name in fields.keys() & {"layer_types", "layers_block_type", "hybrid_override_pattern"}:
        small[name] = fields[name][:layers]
    if "short_factor" in (fields.get("rope_scaling") or {}):  # one for each pair of channels
        small["hidden_size"] = 2 * fields["hidden_size"] // fields["num_attention_heads"]
        small |= {"num_attention_heads": 2, "num_key_value_heads": 1}
    elif "head_dim" in fields and not re.search("mrope_section|kv_lora_rank", str(fields)):
        small |= {"head_dim": 16} | ({"global_head_dim": 32} if "global_head_dim" in fields else {})
    return fields | small


@pytest.mark.parametrize("file", FILES, ids=lambda file: file.stem)
def test_the_full_size_has_transformers_weights(file):
    family, config = read_family(Config(json.loads(file.read_text())))
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(
            transformers.AutoConfig.for_model(**text_fields(file))
        )
    program = family.trace(config)
    theirs = sum(tensor.numel() for tensor in model.state_dict().values())
    ours = sum(math.prod(tensor.shape) for tensor in program.tensors if tensor.fill is None)
    assert ours == theirs


@pytest.mark.parametrize("file", FILES, ids=lambda file: file.stem)
def test_a_shrunk_model_equals_transformers(file, tmp_path):
    fields = shrunk(text_fields(file))
    config = transformers.AutoConfig.for_model(**json.loads(json.dumps(fields)))
    tiny.save(tmp_path, transformers.AutoModelForCausalLM.from_config, config)
    (tmp_path / "config.json").write_text(json.dumps(fields))
    with LLM(tmp_path, dtype="float32", threads=1, kv_cache_memory_bytes=10**8) as llm:
        (result,) = llm.generate(PROMPT, greedy(2, logprobs=5, prompt_logprobs=5))
    assert largest_error(result, reference_model(tmp_path)) < 5e-3
