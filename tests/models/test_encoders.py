"""Encoders and pooling, against transformers and peft; and their bits, against themselves."""

import functools
import json
import random
import shutil
from array import array
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import peft
import pytest
import tokenizers
import torch
import transformers
from safetensors.numpy import load_file, save_file

import tiny
from checks import greedy
from commands import GREEDY, warmline
from encoders import (
    ENCODERS,
    TEXTS,
    dense_layer,
    hidden_states,
    load,
    save_model,
    save_modules,
    unit,
    vectors,
)
from serving import serving
from tuning import save_adapter
from warmline import LLM, PoolingParams
from warmline.backends.native import _native
from warmline.engine.step import Entry, Settings, Step
from warmline.runtime import loader

assert_close = functools.partial(np.testing.assert_allclose, atol=1e-4, rtol=0)
EXACT = {"dtype": "float32", "threads": 1}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    @functools.cache
    def save(name, labels=0):
        return save_model(name, tmp_path_factory.mktemp(name), labels)

    return save


@pytest.fixture(params=["native", "torch"])
def backend(request, monkeypatch):
    monkeypatch.setenv("WARMLINE_BACKEND", request.param)


@pytest.mark.parametrize("name", ENCODERS)
def test_an_encoder_with_no_modules_gives_the_mean_of_transformers_states(saved, name, backend):
    with LLM(saved(name), **EXACT) as llm:
        outputs = llm.embed(TEXTS)
    model = load(saved(name))
    assert max(len(output.prompt_token_ids) for output in outputs) > 256
    expected = [hidden_states(model, output.prompt_token_ids).mean(0) for output in outputs]
    assert_close(vectors(outputs), expected)


@pytest.mark.parametrize("name", [*list(ENCODERS)[:-1], "qwen3"])
def test_a_classifier_gives_transformers_probabilities(saved, name, backend):
    with LLM(saved(name, 3), **EXACT) as llm:
        outputs = llm.classify(TEXTS[:3])
    model = load(saved(name, 3), classifier=True)
    for output in outputs:
        with torch.no_grad():
            expected = model(torch.tensor([output.prompt_token_ids])).logits[0].softmax(0)
        assert_close(output.outputs.probs, expected)
        assert output.outputs.label == f"LABEL_{expected.argmax()}"


@pytest.mark.parametrize("limit", [None, 40, 41, 9])
def test_a_cross_encoder_reads_pairs_as_transformers_does(saved, limit, backend):
    folder = saved("bert", 1)
    pairs = [(a, b) for a in TEXTS[:3] for b in (*TEXTS[:2], "")]
    with LLM(folder, **EXACT) as llm:
        outputs = llm.score(*zip(*pairs, strict=True), truncate_prompt_tokens=limit)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    batch = tokenizer(pairs, padding=True, truncation=bool(limit), max_length=limit)
    assert [o.prompt_token_ids for o in outputs] == [[*filter(None, i)] for i in batch.input_ids]
    with torch.no_grad():
        logits = load(folder, classifier=True)(**batch.convert_to_tensors("pt")).logits
    assert_close([output.outputs.score for output in outputs], logits[:, 0].sigmoid())


POOLED = {
    "cls": lambda x, weights: x[0],
    "max": lambda x, weights: x.max(0),
    "mean": lambda x, weights: x.mean(0),
    "mean_sqrt_len_tokens": lambda x, weights: x.sum(0) / len(x) ** 0.5,
    "weightedmean": lambda x, weights: weights @ x / weights.sum(),
    "lasttoken": lambda x, weights: x[-1],
}


@pytest.mark.parametrize(
    ("name", "modes"),
    [("bert", [*POOLED]), ("bert", ["cls"]), ("qwen3", ["lasttoken"]), ("qwen3", ["weightedmean"])],
)
def test_modules_decide_pooling_dense_layers_and_prompts(saved, tmp_path, name, modes, backend):
    folder = shutil.copytree(saved(name), tmp_path / "model")
    dense = [(72 * len(modes), 50, "Tanh"), (50, 30, "Identity")]
    pooling = {"pooling_mode": modes, "include_prompt": False}
    save_modules(folder, pooling, dense, prompts={"query": "the sea:"})
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    with LLM(folder, **EXACT, max_num_batched_tokens=48) as llm:
        outputs = llm.embed(TEXTS[:3], PoolingParams(prompt_name="query"))
        short = llm.embed(TEXTS[:3], PoolingParams(prompt="the sea:", dimensions=7))
    model, skipped = load(folder), len(tokenizer.encode("the sea:")) - (name == "bert")
    for text, output in zip(TEXTS, outputs, strict=False):
        assert output.prompt_token_ids == tokenizer.encode(f"the sea:{text}").ids
        states = hidden_states(model, output.prompt_token_ids)
        weights = np.arange(1, len(states) + 1)
        x = np.concatenate([POOLED[mode](states[skipped:], weights[skipped:]) for mode in modes])
        x = dense_layer(folder, "3_Dense", np.tanh(dense_layer(folder, "2_Dense", x)))
        assert_close(output.outputs.embedding, unit(x))
    assert_close(vectors(short), unit(vectors(outputs)[:, :7]))


def test_a_decoder_with_pooling_files_both_embeds_and_generates(llama, folder, state, tmp_path):
    save_modules(folder, {"pooling_mode": "lasttoken"})
    adapter, hello = save_adapter(llama, tmp_path / "a"), [{"role": "user", "content": "Hi"}]

    def replies(llm):
        llm.load_adapter("early", adapter)
        outputs = llm.generate(["Roses"] * 2, greedy(8), [None, "early"])
        llm.load_adapter("late", adapter)
        outputs += [*llm.chat(hello, greedy(8), "late"), llm.session().send("Hi", greedy(8))]
        return [output.outputs[0].text for output in outputs]

    with LLM(llama, state_dir=state) as plain, LLM(folder, state_dir=state) as both:
        before, expected = vectors(both.embed("Tides")), replies(plain)
        assert replies(both) == expected
        assert np.array_equal(vectors(both.embed("Tides")), before)
    assert warmline("generate", folder, "Roses", *GREEDY) == f"{expected[0]}\n"
    with LLM(folder, speculative_model=llama) as drafted:
        assert drafted.generate("Roses", greedy(8))[0].outputs[0].text == expected[0]


def test_a_server_answers_both_kinds_of_request_with_such_a_decoder(folder):
    save_modules(folder, {"pooling_mode": "lasttoken"})
    with LLM(folder) as llm:
        text = llm.generate("Roses", greedy(8))[0].outputs[0].text
        vector = vectors(llm.embed("Tides"))[0].tolist()

    def ask(index):
        if index % 2:
            return http.post("/v1/embeddings", json={"input": "Tides"}).json()["data"][0][
                "embedding"
            ]
        body = {"prompt": "Roses", "max_tokens": 8, "temperature": 0, "ignore_eos": True}
        return http.post("/v1/completions", json=body).json()["choices"][0]["text"]

    with serving(folder) as host, ThreadPoolExecutor(4) as clients:
        http = host.http
        answers = list(clients.map(ask, range(8)))
        ask(1)
        chat = {"messages": [{"role": "user", "content": "Hi"}]}
        assert http.post("/tokenize", json=chat).json()["count"] > 0
        shown = http.post("/api/show", json={"model": "base"}).json()
        assert shown["capabilities"] == ["completion", "embedding"]
    assert answers[::2] == [text] * 4
    assert np.array_equal(np.float32(answers[1::2]), np.float32([vector] * 4))


def test_a_program_may_end_in_every_hidden_state(saved, monkeypatch, backend):
    def unpooled(program, family, config, pooling, runner):
        return program, replace(pooling, task="embed")

    monkeypatch.setattr(loader, "with_pooling", unpooled)
    rng = random.Random(0)
    texts = [array("i", tiny.random_tokens(rng, length)) for length in (1, 150, 17)]
    step = Step.of([Entry(ids, [], 0, len(ids), settings=Settings(pooled_from=0)) for ids in texts])
    with LLM(saved("bert"), **EXACT) as llm:
        llm._loaded.engine.backend.submit(step)
        outcomes = llm._loaded.engine.backend.result()
    for ids, outcome in zip(texts, outcomes, strict=True):
        assert_close(outcome.vectors, hidden_states(load(saved("bert")), list(ids)))


def test_qwen3_scores_yes_against_no_and_reads_the_query_once(tmp_path, backend):
    config = transformers.Qwen3Config(**tiny.TOKENS | tiny.LLAMA)
    folder = tiny.save(tmp_path, transformers.AutoModelForCausalLM.from_config, config)
    tiny.add_tokens(folder, ["<|im_start|>", "yes", "no"])
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    query, documents = "Why are there tides?", ["The Moon.", "A toll of $3.50", TEXTS[1]]
    with LLM(folder, **EXACT, disk_cache_bytes=0) as llm:
        outputs = llm.score(query, documents)
        (cut,) = llm.score(query, TEXTS[3], truncate_prompt_tokens=300)
        assert llm.generate("It still generates", use_tqdm=False)[0].outputs[0].token_ids
    start = (
        "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query "
        'and the Instruct provided. Note that the answer can only be "yes" or "no".<|im_end|>\n'
        "<|im_start|>user\n<Instruct>: Given a web search query, retrieve relevant passages that "
        f"answer the query\n<Query>: {query}\n<Document>: "
    )
    end = "<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n"
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    for document, output in zip(documents, outputs, strict=True):
        assert output.prompt_token_ids == tokenizer.encode(start + document + end).ids
        with torch.no_grad():
            logits = model(torch.tensor([output.prompt_token_ids])).logits[0, -1]
        answers = logits[[*map(tokenizer.token_to_id, ("yes", "no"))]]
        assert_close(output.outputs.score, answers.softmax(0)[0])
    shared = len(tokenizer.encode(start))
    assert sorted(output.num_cached_tokens > shared - 18 for output in outputs) == [0, 1, 1]
    assert len(cut.prompt_token_ids) == 300
    assert tokenizer.decode(cut.prompt_token_ids, False).endswith(end)


def test_each_text_has_its_own_adapter(saved, tmp_path, backend):
    torch.manual_seed(0)
    config = peft.LoraConfig(target_modules=["query", "dense"], init_lora_weights=False)
    tuned = peft.get_peft_model(load(saved("bert")), config).eval()
    tuned.save_pretrained(tmp_path)
    with LLM(saved("bert"), **EXACT, lora_modules={"tuned": tmp_path}) as llm:
        outputs = llm.embed([TEXTS[1]] * 2, adapter=["tuned", None])
    ids = outputs[0].prompt_token_ids
    expected = [hidden_states(model, ids).mean(0) for model in (tuned, load(saved("bert")))]
    assert np.abs(expected[0] - expected[1]).max() > 0.01
    assert_close(vectors(outputs), expected)


def test_short_texts_run_on_float_weights_by_default_with_their_adapters(saved, tmp_path):
    config = peft.LoraConfig(target_modules=["value", "dense"], init_lora_weights=False)
    peft.get_peft_model(load(saved("bert")), config).save_pretrained(tmp_path)
    found = {}
    for dtype in ("auto", "int8", "float32"):
        with LLM(saved("bert"), dtype=dtype, threads=1, lora_modules={"a": tmp_path}) as llm:
            found[dtype] = vectors(llm.embed([TEXTS[1], "tides", "the " * 50], adapter="a"))
    assert np.array_equal(found["auto"][0], found["int8"][0])
    errors = {name: np.abs(x - found["float32"])[1:].max(1) for name, x in found.items()}
    assert (errors["auto"] < errors["int8"] / 4).all()


@pytest.mark.parametrize("name", ["mpnet", "modernbert", "embeddinggemma"])
@pytest.mark.parametrize("dtype", ["auto", "float32"])
def test_bits_depend_on_neither_batch_nor_threads_nor_processor(saved, name, dtype, monkeypatch):
    rng = random.Random(name)
    texts = [tiny.random_tokens(rng, n) for n in (1, 2, 15, 16, 17, 63, 65, 129, 257, 390)]
    with LLM(saved(name), dtype=dtype, threads=1) as llm:
        alone = np.concatenate([vectors(llm.embed([text])) for text in texts])
    for instruction_set in _native.instruction_sets():
        monkeypatch.setenv("WARMLINE_ISA", instruction_set)
        rows, order = rng.choice([16, 200, 2000]), rng.sample(range(len(texts)), len(texts))
        with LLM(saved(name), dtype=dtype, threads=2, max_num_batched_tokens=rows) as llm:
            assert np.array_equal(vectors(llm.embed([texts[i] for i in order])), alone[order])


@pytest.mark.parametrize("name", ENCODERS)
def test_attention_in_16_bits_is_close_to_float32(saved, name):
    found = []
    for cache in ("auto", "float32"):
        with LLM(saved(name), dtype="float16", kv_cache_dtype=cache, threads=1) as llm:
            found.append(unit(vectors(llm.embed(TEXTS))))
    assert 0 < np.abs(found[0] - found[1]).max() < 5e-4


@pytest.mark.parametrize("name", ["mpnet", "modernbert"])
def test_ranks_give_the_same_bits(saved, name):
    found = []
    for ranks in (1, 2):
        with LLM(saved(name), tensor_parallel_size=ranks, threads=1) as llm:
            found.append(vectors(llm.embed(TEXTS)))
    assert np.array_equal(*found)


def test_the_first_bert_checkpoints_layout(saved, tmp_path):
    """A prefix, gamma and beta, the heads of pre-training, and vocab.txt alone."""
    folder = shutil.copytree(saved("bert"), tmp_path / "model")
    tensors = {"cls.predictions.bias": np.zeros(3, "f")}
    for name, tensor in load_file(folder / "model.safetensors").items():
        name = name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta")
        tensors[f"bert.{name}"] = tensor
    save_file(tensors, folder / "model.safetensors")
    vocabulary = json.loads((folder / "tokenizer.json").read_text())["model"]["vocab"]
    (folder / "vocab.txt").write_text("".join(f"{token}\n" for token in vocabulary))
    (folder / "tokenizer.json").unlink()
    with LLM(folder, **EXACT) as old, LLM(saved("bert"), **EXACT) as new:
        assert np.array_equal(vectors(old.embed(TEXTS)), vectors(new.embed(TEXTS)))


def test_nomics_own_config_names(saved, tmp_path):
    folder = shutil.copytree(saved("nomic_bert"), tmp_path / "model")
    published = {"n_embd": 72, "n_inner": 150, "n_layer": 2, "n_head": 3, "n_positions": 8192}
    published |= {"model_type": "nomic_bert", "vocab_size": tiny.VOCABULARY, "prenorm": False}
    (folder / "config.json").write_text(json.dumps(published | {"rotary_emb_base": 1000}))
    with LLM(folder, **EXACT) as old, LLM(saved("nomic_bert"), **EXACT) as new:
        assert np.array_equal(vectors(old.embed(TEXTS)), vectors(new.embed(TEXTS)))
