"""Draft heads and models: their arithmetic, their layouts, and what is refused."""

import json
import re
import shutil

import pytest
import tokenizers
import torch
from safetensors.torch import load_file, save_file

import tiny
from checks import bits, greedy, reference_model
from commands import warmline
from drafting import PROMPT, draft_logprobs, drafts_of, save_head
from warmline import LLM, LoadError
from warmline.tools.drafter_training.heads import KINDS

WEIGHTS = "model.safetensors"


@pytest.mark.parametrize("family", ["llama", "gpt2"])
@pytest.mark.parametrize("kind", KINDS)
def test_a_head_equals_its_pytorch_version_also_after_a_disk_hit(kind, family, request, tmp_path):
    model = request.getfixturevalue(family)
    head, reference = save_head(model, kind, tmp_path), reference_model(model)
    for cached, rows in ((0, 17), (32, 512)):
        drafts, output = drafts_of(model, tmp_path, max_num_batched_tokens=rows)
        assert output.num_cached_tokens == cached
        for tokens, drafted in drafts:
            expected = draft_logprobs(reference, head, tokens, [token for token, _ in drafted])
            for row, (token, logprob) in zip(expected, drafted, strict=True):
                assert abs(row[token] - logprob) < 2e-3
                assert row.max() - logprob < 2e-3


def rewrite(folder, rename, file=WEIGHTS, save=save_file):
    tensors = {rename(name): values for name, values in load_file(folder / WEIGHTS).items()}
    (folder / WEIGHTS).unlink()
    save(tensors, folder / file)


def original_medusa(name):
    name = re.sub(r"blocks\.(\d)\.layers\.0", r"\1.0.linear", name)
    return re.sub(r"lm_heads\.(\d)", r"\1.1", name)


def as_speculators(folder):
    rewrite(folder, lambda name: name.replace("midlayer", "layers.0"))
    config = json.loads((folder / "config.json").read_text())
    outer = {"eagle_aux_hidden_state_layer_ids": config["eagle_aux_hidden_state_layer_ids"]}
    outer |= {"speculators_model_type": "eagle3", "transformer_layer_config": config}
    (folder / "config.json").write_text(json.dumps(outer))


def untied(folder):
    tensors = load_file(folder / WEIGHTS)
    for name in [name for name in tensors if name != "proj.0.weight"]:
        tensors |= {re.sub(r"\d", str(index), name): tensors[name].clone() for index in (1, 2)}
    save_file({f"speculator.{name}": values for name, values in tensors.items()}, folder / WEIGHTS)
    tiny.edit_json(folder / "config.json", tie_weights=False)


@pytest.mark.parametrize(
    ("kind", "change"),
    [
        ("medusa", lambda f: rewrite(f, original_medusa, "medusa_lm_head.pt", torch.save)),
        ("medusa", lambda f: rewrite(f, lambda name: f"medusa_heads.{original_medusa(name)}")),
        ("eagle", lambda f: rewrite(f, str, "pytorch_model.bin", torch.save)),
        ("eagle3", as_speculators),
        ("mlp_speculator", untied),
    ],
)
def test_other_published_layouts_draft_the_same(kind, change, llama, tmp_path):
    save_head(llama, kind, tmp_path)
    expected, _ = drafts_of(llama, tmp_path)
    change(tmp_path)
    assert drafts_of(llama, tmp_path)[0] == expected


@pytest.mark.parametrize("vocabulary", [400, 450])
def test_a_draft_model_padded_to_another_size(llama, llm, folder, vocabulary):
    model = reference_model(llama)
    model.resize_token_embeddings(vocabulary, mean_resizing=False)
    model.save_pretrained(folder)
    prompt, params = [402, *PROMPT], greedy(30, logprobs=1)
    with LLM(llama, speculative_model=folder, num_speculative_tokens=2) as drafted:
        (result,) = drafted.generate(prompt, params)
    assert bits(result) == bits(llm.generate(prompt, params)[0])
    assert result.metrics.num_accepted_tokens > 5


class Trap:
    def __init__(self, file):
        self.file = file

    def __reduce__(self):
        return open, (str(self.file), "w")


def test_bad_drafters_are_refused_by_name(llama, folder, tmp_path):
    def refused(drafter, cause):
        with pytest.raises(LoadError, match=f"drafter {re.escape(str(drafter))}.*{cause}"):
            LLM(llama, speculative_model=drafter)

    other = tokenizers.ByteLevelBPETokenizer()
    other.train_from_iterator(["other words"], 300, 1, show_progress=False)
    other.save(str(folder / "tokenizer.json"))
    refused(folder, "another tokenizer")
    wide, head = tiny.save_llama(tmp_path / "wide", hidden_size=96), tmp_path / "head"
    for kind in KINDS:
        save_head(wide, kind, head)
        refused(head, "hidden size of 96")
    save_head(llama, "medusa", head)
    tiny.edit_json(head / "config.json", vocab_size=32000)
    refused(head, "another tokenizer")
    save_head(llama, "medusa", head)
    rewrite(head, lambda name: name.replace("lm_heads.2", "extra"))
    refused(head, "no place for the tensor extra")
    rewrite(head, lambda name: f"unknown.{name}")
    refused(head, "layout")
    rewrite(head, str, "pytorch_model.bin", lambda _, f: torch.save(Trap(tmp_path / "ran"), f))
    refused(head, "more than tensors")
    assert not (tmp_path / "ran").exists()
    shutil.rmtree(head)
    refused(head, "no folder")


def test_the_plan_counts_the_drafter_and_is_refused_with_figures(llama, tmp_path, monkeypatch):
    save_head(llama, "eagle", tmp_path)
    plain, drafted = (
        json.loads(warmline("inspect", llama, "--json", "--speculative-model", drafter))
        for drafter in ("none", tmp_path)
    )
    assert (drafted["drafter"], drafted["drafter_reads"]) == ("eagle", "hidden")
    assert all(drafted["memory"][n] > plain["memory"][n] for n in ("drafter", "cache", "scratch"))
    monkeypatch.setattr("warmline.backends.native.plan.free_memory", lambda: 10**8)
    with pytest.raises(LoadError, match=r"drafter [\d.]+ MB.*100.0 MB is free"):
        LLM(llama, speculative_model=tmp_path)


def test_fit_drafter_learns_something(llama, tmp_path):
    (tmp_path / "prompts.txt").write_text("Hello\nHello\n")
    flags = ("-f", tmp_path / "prompts.txt", "--replies", "40", "--max-tokens", "40")
    printed = warmline("fit-drafter", llama, "-o", tmp_path / "head", *flags, "--epochs", "6")
    assert float(re.search(r"([\d.]+)%", printed)[1]) > 5  # by chance, it would be 0.25
    with LLM(llama, speculative_model=tmp_path / "head", num_speculative_tokens=1) as llm:
        (result,) = llm.chat([{"role": "user", "content": "Hello"}], greedy(40))
    assert result.metrics.num_accepted_tokens > 0
    assert "not empty" in warmline("fit-drafter", llama, "-o", tmp_path / "head", code=2)
