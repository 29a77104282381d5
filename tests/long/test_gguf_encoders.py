"""Embedding models and rerankers from llama.cpp's converter, against the folders they came from."""

import random
import shutil
from unittest import mock

import numpy as np
import pytest
import transformers
from huggingface_hub import snapshot_download

import tiny
from converter import conversion, convert, needs_llama_cpp
from encoders import save_model, save_modules, vectors
from warmline import LLM, LoadError, PoolingParams
from warmline.inputs.calibration_text import DOCUMENT

pytestmark = needs_llama_cpp

EXACT = {"dtype": "float32", "threads": 1}
IDS = [random.Random(n).choices(range(2, 400), k=n) for n in (1, 30, 130)]
TEXTS = [
    *filter(None, DOCUMENT.splitlines()),
    "  two  spaces\tand [MASK] Ünïcödé ﬁ 🙂",
    "a\n\n    b",
]
# The converter knows Nomic BERT by its publisher's config.
NOMIC = {"n_positions": 8192, "activation_function": "swiglu", "rotary_emb_fraction": 1.0}
NOMIC |= {"rotary_emb_base": 1000, "rotary_emb_scale_base": None, "rotary_emb_interleaved": False}
NOMIC |= dict.fromkeys(
    ("causal", "prenorm", "qkv_proj_bias", "mlp_fc1_bias", "mlp_fc2_bias"), False
)
# A GGUF can say only that every sixth layer is global.
FIELDS = {"nomic_bert": NOMIC, "embeddinggemma": {"num_hidden_layers": 6, "layer_types": None}}


def saved(name, folder, labels=0):
    """With a byte-level tokenizer, which is the kind that `convert` writes for a tiny model."""
    save_model(name, folder, labels, **FIELDS.get(name, {}))
    shutil.copy(save_model("qwen3", folder.with_name("bpe")) / "tokenizer.json", folder)
    if labels:
        tiny.edit_json(folder / "config.json", id2label={i: f"class {i}" for i in range(labels)})
    return folder


@pytest.mark.parametrize(
    ("name", "mode"),
    [
        ("bert", "mean"),
        ("xlm-roberta", "cls"),
        ("distilbert", "mean"),
        ("modernbert", "cls"),
        ("nomic_bert", "mean"),
        ("embeddinggemma", "mean"),
        ("qwen3", "lasttoken"),
    ],
)
def test_vectors_are_the_folders(name, mode, tmp_path):
    folder, dense, flags = saved(name, tmp_path / "model"), [], []
    if name == "embeddinggemma":
        dense = [(72, 96, "Identity"), (96, 72, "Identity")]
        flags = ["--sentence-transformers-dense-modules"]
    if name == "qwen3":  # as Qwen3-Embedding has them
        tiny.edit_json(
            folder / "config.json", architectures=["Qwen3ForCausalLM"], tie_word_embeddings=True
        )
    save_modules(folder, {"pooling_mode": mode}, dense)
    # The converter's question of Nomic's tokenizer has no answer for a byte-level one.
    nomic = conversion().get_model_class("NomicBertModel")
    with mock.patch.object(nomic, "_is_tokenizer_xlmroberta", lambda self: False):
        file = convert(folder, tmp_path / "a.gguf", *flags)
    with LLM(folder, **EXACT) as original, LLM(file, **EXACT) as converted:
        assert np.allclose(vectors(converted.embed(IDS)), vectors(original.embed(IDS)), atol=1e-6)


@pytest.mark.parametrize("labels", [1, 3])
@pytest.mark.parametrize("name", ["xlm-roberta", "distilbert", "modernbert"])
def test_classes_are_the_folders(name, labels, tmp_path):
    folder = saved(name, tmp_path / "model", labels)
    with (
        LLM(folder, **EXACT) as original,
        LLM(convert(folder, tmp_path / "a.gguf"), **EXACT) as llm,
    ):
        assert [o.outputs for o in llm.classify(IDS)] == [o.outputs for o in original.classify(IDS)]


def test_a_bert_classifier_that_has_lost_its_pooler_is_refused(tmp_path):
    with pytest.raises(LoadError, match="drops BERT's pooler"):
        LLM(convert(saved("bert", tmp_path / "model", 1), tmp_path / "a.gguf"))


def test_qwen3s_reranker_keeps_two_rows_of_its_head(tmp_path):
    config = transformers.Qwen3Config(**tiny.TOKENS | tiny.LLAMA, tie_word_embeddings=True)
    make = transformers.AutoModelForCausalLM.from_config
    folder = tiny.save(tmp_path / "Qwen3-Reranker-tiny", make, config)
    tiny.add_tokens(folder, ["<|im_start|>", "yes", "no"])
    tiny.edit_json(folder / "tokenizer_config.json", tokenizer_class="PreTrainedTokenizerFast")
    with (
        LLM(folder, **EXACT) as original,
        LLM(convert(folder, tmp_path / "a.gguf"), **EXACT) as llm,
    ):
        assert "score" in llm.precision_plan
        found, expected = (each.score("tides", TEXTS[:3]) for each in (llm, original))
    assert [output.outputs for output in found] == [output.outputs for output in expected]


def download(name):
    return snapshot_download(name, allow_patterns=["*.json", "*.model", "model.safetensors"])


@pytest.mark.parametrize(
    ("name", "publisher"),
    [
        ("bert", "sentence-transformers/all-MiniLM-L6-v2"),
        ("xlm-roberta", "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"),
        ("modernbert", "answerdotai/ModernBERT-base"),
    ],
)
def test_real_vocabularies_give_the_original_ids(name, publisher, tmp_path):
    source = snapshot_download(publisher, allow_patterns=["token*.json", "special*", "*.model"])
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    small = {"hidden_size": 12, "vocab_size": len(tokenizer), "pad_token_id": 1}
    folder = save_model(name, tmp_path / "model", **small)
    shutil.copytree(source, folder, dirs_exist_ok=True, ignore=only_tokenizer)
    file = convert(folder, tmp_path / "a.gguf", keeps_vocabulary=True)
    with LLM(file, **EXACT) as llm:
        ours = llm._loaded.tokenizer
        before, between, after = ours.frame.pair
        texts = [text for text in TEXTS if name == "bert" or "[MASK]" not in text]
        assert [o.prompt_token_ids for o in llm.embed(texts)] == tokenizer(texts).input_ids
    first, second = ours.encode_batch(["one", "two"])
    assert before + first + between + second + after == tokenizer("one", "two").input_ids


def only_tokenizer(folder, names):
    return [name for name in names if not name.startswith(("token", "special", "sentencepiece"))]


def test_a_real_q8_0_file_runs_as_stored(tmp_path):
    folder = tmp_path / "model"
    shutil.copytree(download("sentence-transformers/all-MiniLM-L6-v2"), folder)
    file = convert(folder, tmp_path / "a.gguf", "--outtype", "q8_0", keeps_vocabulary=True)
    params = PoolingParams(truncate_prompt_tokens=-1)
    with LLM(folder, **EXACT) as original, LLM(file, threads=1) as llm:
        assert "q8_0" in llm.precision_plan.values()
        cosines = (vectors(llm.embed(TEXTS, params)) * vectors(original.embed(TEXTS))).sum(1)
    assert cosines.min() > 0.999
