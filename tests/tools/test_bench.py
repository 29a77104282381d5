"""`warmline bench`'s sweep and its table."""

import json
import math
import re

import pytest

import prequantized
import tiny
from commands import warmline
from gguf_files import Contents
from warmline import LLM
from warmline.cli import bench
from warmline.runtime.options import Options
from warmline.tools.bench.profile import Ceilings, ceiling_rate
from warmline.tools.bench.speed import Load

QUICK = ("--prompt-tokens", "32", "--streams", "2", "--new-tokens", "2", "--repeats", "1")


@pytest.mark.parametrize(
    ("options", "counts"),
    [
        ({}, [1, 2, 4, 6, 8, 14]),
        ({"threads": 5}, [1, 2, 4, 5]),
        ({"tensor_parallel_size": 2}, [1, 2, 3, 4, 7]),
    ],
)
def test_a_sweep_has_the_default_and_ends_at_all_cores(options, counts, monkeypatch):
    monkeypatch.setattr(bench, "all_cores", lambda: 14)
    monkeypatch.setattr(bench, "usable_cores", lambda: 6)
    assert bench._thread_counts(Options(**options), is_sweep=True) == counts


def test_a_sweep_prints_a_table_to_post(llama):
    flags = (*QUICK, "--threads-sweep", "--threads", "2")
    printed = warmline("bench", llama, *flags)
    titles, _, *rows = (line.split("|")[1:-1] for line in re.findall(r"(?m)^\|.*", printed))
    assert [title.strip() for title in titles] == ["Threads", "prompt", "2 streams"]
    assert [int(row[0]) for row in rows] == [1, 2]
    assert all(float(cell.split()[0]) > 0 for row in rows for cell in row[1:])
    assert re.search(rf"- {llama.name}: .* MB, .*% int8", printed)
    assert str(llama.parent) not in printed
    rates = json.loads(warmline("bench", llama, *flags, "--json"))
    assert list(rates["threads"]) == ["1", "2"]
    assert rates["threads"]["2"]["prompt"] == rates["prompt"]


def test_a_gguf_is_named_with_its_formats_and_can_be_profiled(tmp_path):
    source = tiny.save_llama(tmp_path / "float", **prequantized.SIZES)
    file = Contents(source).write(tmp_path / "model.gguf", "Q8_0")
    printed = warmline("bench", file, *QUICK, "--threads", "1", "--profile")
    assert re.search(r"- model\.gguf: .* MB, \d+% q8_0", printed)
    assert re.search(r"head +[\d.]+% +\d+%", printed)


def test_a_prompts_ceiling_counts_one_row_for_what_follows_the_last_attention(llama):
    config = json.loads((llama / "config.json").read_text())
    hidden, layers = config["hidden_size"], config["num_hidden_layers"]
    heads, kv_heads = config["num_attention_heads"], config["num_key_value_heads"]
    before = hidden * (heads + 2 * kv_heads) * config["head_dim"]
    after = hidden * (heads * config["head_dim"] + 3 * config["intermediate_size"])
    products = 32 * (layers * (before + after) - after) + after + hidden * config["vocab_size"]
    with LLM(llama) as llm:
        rate = ceiling_rate(llm, Load(1, 32, 0), Ceilings(math.inf, products_a_second=1))
    assert rate == pytest.approx(32 / products)
