"""Files as people and other programs save them."""

import pytest
import tokenizers
import transformers

import tiny
from checks import bits, greedy
from tuning import save_adapter
from warmline import LLM, InputError, LoadError
from warmline.runtime.loader import ModelPlan
from warmline.runtime.options import Options
from warmline.system.text_files import read_text
from warmline.tools.batch.jobs import read_jobs

ASKED = [{"role": "user", "content": "Hi"}]


def save_as_on_windows(file, ending=""):
    file.write_text(file.read_text("utf-8") + ending, "utf-8-sig", newline="\r\n")


@pytest.mark.parametrize(("name", "line"), [("a.txt", "é"), ("a.jsonl", '{"prompt": "é"}')])
def test_prompt_files_that_were_joined(tmp_path, name, line):
    (tmp_path / name).write_bytes(f"{line}\r\n\r\n".encode("utf-8-sig") * 2)
    assert [job.prompt for job in read_jobs(tmp_path / name, greedy(1))] == ["é", "é"]


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("a.txt", "Prompt\nRoses are", "'Prompt' looks like a title"),
        ("a.csv", 'id,body\n1,"Roses, too"', "is a table"),
        ("a.txt", 'Monday\n{"prompt": "Roses are"}', "line 2 looks like JSON Lines"),
        ("a.txt", 'id,"Prompt"\n1,Roses are', "looks like a title"),
        ("a", "input\toutput\nRoses are\tred", "looks like a title"),
        ("a", '{"text": "Roses are"}', "an object with one of prompt"),
        ("a.json", '[\n  "Roses are",\n]', "not one JSON array"),
        ("a", 'Monday\n{"prompt": "Roses are"}', "line 1: 'Monday' is not one JSON value"),
    ],
)
def test_a_title_row_is_not_taken_for_a_prompt(tmp_path, name, text, cause):
    (tmp_path / name).write_text(text)
    with pytest.raises(InputError, match=cause):
        read_jobs(tmp_path / name, greedy(1))


@pytest.mark.parametrize(("name", "line"), [("a.txt", "Text, or a call"), ("a.jsonl", '"text"')])
def test_a_prompt_is_not_taken_for_a_title_row(tmp_path, name, line):
    (tmp_path / name).write_text(f"{line}\n{line}")
    assert len(read_jobs(tmp_path / name, greedy(1))) == 2


def test_a_text_is_the_same_whatever_blank_lines_surround_it(tmp_path):
    (tmp_path / "a.txt").write_text("\n \n  One\n\nTwo")
    save_as_on_windows(tmp_path / "a.txt", "\n \n")
    assert read_text(tmp_path / "a.txt") == "  One\n\nTwo"


def test_a_model_and_an_adapter_saved_on_windows(folder):
    (folder / "chat_template.jinja").write_text(tiny.TEMPLATE)
    adapters = {"tuned": save_adapter(folder, folder / "adapter")}

    def reply():
        with LLM(folder, lora_modules=adapters, threads=1) as llm:
            (result,) = llm.chat(ASKED, greedy(4, logprobs=1), adapter="tuned")
        return result.prompt_token_ids, bits(result)

    clean = reply()
    for file in folder.rglob("*.json"):
        save_as_on_windows(file, "\n\n")
    save_as_on_windows(folder / "chat_template.jinja", "\n")
    assert reply() == clean


def test_tokens_that_only_the_tokenizers_config_declares(folder):
    added = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json")).get_vocab_size()
    flags = {"lstrip": False, "rstrip": False, "normalized": False, "special": True}
    declared = {
        1: flags | {"content": "<|end|>", "rstrip": True},
        added: flags | {"content": "<call>", "special": False},
        added + 1: flags | {"content": "<image>"},
    }
    tiny.edit_json(
        folder / "tokenizer_config.json",
        tokenizer_class="PreTrainedTokenizerFast",
        added_tokens_decoder=declared,
        extra_special_tokens={"image_token": "<image>"},
        pad_token="h",
    )
    theirs = transformers.AutoTokenizer.from_pretrained(folder)
    ours = ModelPlan(folder, Options()).tokenizer
    text = "the <call><image> a<|end|>  b"
    assert ours.encode(text) == theirs.encode(text)
    assert ours.special == theirs.special_tokens_map
    assert ours.special_ids == set(theirs.all_special_ids)

    tiny.edit_json(folder / "tokenizer_config.json", added_tokens_decoder={"0": "text"})
    with pytest.raises(LoadError, match=r"tokenizer_config\.json"):
        ModelPlan(folder, Options())
