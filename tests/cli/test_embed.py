"""`warmline embed`."""

import json

import numpy as np
import pytest

from commands import warmline
from encoders import TEXTS, save_model, vectors
from warmline import LLM
from warmline.tools.batch import embedding

LINES = ["Tides", 'a "ferry", late', "Grüße 🙂", "the coast", "noon"]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_model("bert", tmp_path_factory.mktemp("bert"))


@pytest.fixture(scope="module")
def expected(model):
    with LLM(model, threads=1) as llm:
        return vectors(llm.embed(LINES))


@pytest.fixture(autouse=True)
def small_batches(monkeypatch, tmp_path):
    monkeypatch.setattr(embedding, "BATCH_ROWS", 2)
    monkeypatch.chdir(tmp_path)


def embed(model, *arguments, **options):
    return warmline("embed", model, "--threads", 1, *arguments, **options)


@pytest.mark.parametrize(
    ("name", "text", "flags"),
    [
        ("in.txt", "\ufeff" + "\r\n".join(LINES) + "\r\n\r\n", ()),
        ("in.jsonl", "".join(json.dumps({"id": 1, "text": line}) + "\n" for line in LINES), ()),
        ("in.json", json.dumps(LINES), ()),
        ("in.tsv", "".join(f"7\t{line}\n" for line in ["Body", *LINES]), ("--column", "body")),
    ],
)
def test_any_file_gives_the_vectors_in_order(model, expected, tmp_path, name, text, flags):
    (tmp_path / name).write_bytes(text.encode())
    embed(model, "-f", name, "-o", "out.npy", *flags)
    assert np.array_equal(np.load("out.npy"), expected)


def test_json_lines_keep_each_rows_fields(model, expected, tmp_path):
    (tmp_path / "in.csv").write_text("id,text\n7,Tides\n")
    embed(model, "-f", "in.csv", "-o", "out.jsonl", "--dimensions", 5)
    record = json.loads((tmp_path / "out.jsonl").read_text())
    assert record == {"id": "7", "text": "Tides", "embedding": expected[0, :5].tolist()}
    for printed in (embed(model, "Tides"), embed(model, "-f", "-", stdin="Tides\n")):
        assert json.loads(printed) == {"text": "Tides", "embedding": expected[0].tolist()}


def test_a_bad_row_is_named_before_any_runs_and_the_old_output_stays(model, tmp_path):
    (tmp_path / "in.txt").write_text("\n".join([*LINES, " ".join(TEXTS[3].split() * 2)]))
    (tmp_path / "out.npy").write_text("old")
    error = embed(model, "-f", "in.txt", "-o", "out.npy", code=2)
    assert "in.txt, line 6: prompt is too long" in error
    assert "--truncate" in error
    assert (tmp_path / "out.npy").read_text() == "old"
    embed(model, "-f", "in.txt", "-o", "out.npy", "--truncate")
    assert np.load("out.npy").shape == (6, 72)
    assert sorted(file.name for file in tmp_path.iterdir()) == ["in.txt", "out.npy"]


def test_mistakes(model, llama, tmp_path):
    (tmp_path / "in.jsonl").write_text('{"body": "a"}\n')
    assert "--column" in embed(model, "-f", "in.jsonl", code=2)
    assert "is the input" in embed(model, "-f", "in.jsonl", "-o", "in.jsonl", code=2)
    assert ".jsonl or .npy" in embed(model, "a", "-o", "out.csv", code=2)
    assert "--file" in embed(model, code=2)
    assert "runner" in embed(llama, "a", code=2)
