"""`generate` and `run-batch` on files: tables, templates, schemas, bad rows and resuming."""

import csv
import io
import json
import os
import random
import subprocess
import time
import tracemalloc
from contextlib import closing

import pytest

from checks import greedy
from commands import COMMAND, GREEDY, texts, warmline
from warmline.errors import InputError
from warmline.tools.batch.journal import Journal
from warmline.tools.batch.rows import Row, RowFile
from warmline.tools.batch.runner import open_journal
from warmline.tools.batch.template import Template
from warmline.tools.batch.writers import inert

HEADER = ["Ticket ID", "Customer", "Body"]
TICKETS = [
    ["1", "Müller", "No power; none at all"],
    ["2", "O'Neil, Pat", 'It says "error"\nand stops'],
    ["3", "Zoë", "Price in €?"],
]


def as_csv(rows, delimiter=",", **dialect):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, lineterminator="\n", **dialect).writerows(rows)
    return text.getvalue()


def read_csv(file, delimiter=","):
    with file.open(encoding="utf-8-sig", newline="") as lines:
        return list(csv.DictReader(lines, delimiter=delimiter))


@pytest.fixture
def tickets(tmp_path):
    (tmp_path / "tickets.csv").write_text(as_csv([HEADER, *TICKETS]), "utf-8")
    return tmp_path / "tickets.csv"


CLEAN = as_csv([HEADER, *TICKETS])
SAVED = {
    "semicolons": (as_csv([HEADER, *TICKETS], ";"), "UTF-8"),
    "declared delimiter": ("sep=;\n" + as_csv([HEADER, *TICKETS], ";"), "UTF-8"),
    "byte-order mark and CRLF": ("\ufeff" + CLEAN.replace("\n", "\r\n"), "UTF-8"),
    "old Mac line ends": (CLEAN.replace("\n", "\r"), "UTF-8"),
    "Windows code page": (CLEAN, "cp1252"),
    "Unicode Text": (as_csv([HEADER, *TICKETS], "\t"), "utf-16"),
    "empty rows": (as_csv([[], HEADER, ["", "", ""], *TICKETS, [], ["", " ", ""]]), "UTF-8"),
    "titles": (as_csv([["Body", "", ""], ["Exported", "May"], [], HEADER, *TICKETS]), "UTF-8"),
    "joined files": (as_csv([HEADER, TICKETS[0]]) + as_csv([HEADER, *TICKETS[1:]]), "UTF-8"),
    "all quoted": (as_csv([HEADER, *TICKETS], quoting=csv.QUOTE_ALL), "UTF-8"),
    "typed with spaces": (
        as_csv([HEADER, *TICKETS], quoting=csv.QUOTE_ALL).replace('","', '", "'),
        "UTF-8",
    ),
}


@pytest.mark.parametrize("how", SAVED)
def test_tables_as_people_save_them(tmp_path, how):
    text, encoding = SAVED[how]
    (tmp_path / "a.csv").write_bytes(text.encode(encoding))
    rows = list(RowFile(tmp_path / "a.csv", ["body"], encoding))
    assert [(row.fields, row.problem) for row in rows] == [
        (dict(zip(HEADER, cells, strict=True)), None) for cells in TICKETS
    ]


def test_any_table_is_read_back(tmp_path, any_seed):
    chance = random.Random(any_seed)
    pieces = [",", ";", "\t", "|", '"', "\n", " ", "é", "Body", "字", "\u2028", "="]
    for _ in range(100):
        header = ["Body", "Notes, too", "Wer; wann"][: chance.randint(1, 3)]
        chance.shuffle(header)
        rows = [
            ["a" + "".join(chance.choices(pieces, k=chance.randint(0, 6))) + "z" for _ in header]
            for _ in range(chance.randint(1, 8))
        ]
        text = as_csv([header, *rows], chance.choice(",;\t"))
        (tmp_path / "a.csv").write_text(text, "utf-8")
        found = [list(row.fields.values()) for row in RowFile(tmp_path / "a.csv", ["Body"])]
        assert found == rows, text


@pytest.mark.parametrize(
    ("content", "flags", "cause"),
    [
        (CLEAN.encode("cp1252"), ("--column", "Body"), "--encoding cp1252"),
        (CLEAN.encode("utf-16"), ("--column", "Body"), "utf-16"),
        (CLEAN.encode(), (), "--column or --template; its columns seem to be 'Ticket ID'"),
        (CLEAN.encode(), ("--template", "{Text}"), "no column 'Text'"),
        (CLEAN.encode(), ("--template", "Classify"), "names no column"),
        (b'id,Body\n1,ok\n2,"open\n3,x\n', ("--column", "Body"), "line 3: the row can't be read"),
        (b"Body,body\na,b\n", ("--column", "Body"), "two columns named"),
        (b"id,Body\n", ("--column", "Body"), "no rows"),
    ],
)
def test_a_table_in_doubt_names_the_cause(tmp_path, content, flags, cause):
    (tmp_path / "a.csv").write_bytes(content)
    command = ("generate", "no model", "-f", tmp_path / "a.csv", "-o", tmp_path / "b.csv", *flags)
    assert cause in warmline(*command, code=2)
    assert [file.name for file in tmp_path.iterdir()] == ["a.csv"]


def test_a_table_comes_out_with_its_answers(llama, llm, tmp_path):
    (tmp_path / "a.csv").write_text(as_csv([HEADER, *TICKETS], ";"), "utf-8-sig")
    flags = ("--template", '{customer} wrote {{ Body }}. Say {"a": 1}', "--system", "Be brief.")
    warmline("generate", llama, "-f", tmp_path / "a.csv", "-o", tmp_path / "b.csv", *flags, *GREEDY)

    system = {"role": "system", "content": "Be brief."}
    asked = [f'{customer} wrote {body}. Say {{"a": 1}}' for _, customer, body in TICKETS]
    replies = llm.chat([[system, {"role": "user", "content": text}] for text in asked], greedy(8))
    rows = read_csv(tmp_path / "b.csv", ";")
    assert [[row[name] for name in HEADER] for row in rows] == TICKETS
    assert [row["answer"] for row in rows] == [inert(r.outputs[0].text) for r in replies]
    assert (tmp_path / "b.csv").read_bytes().startswith("\ufeff".encode())
    assert sorted(file.name for file in tmp_path.glob("b.*")) == ["b.csv"]


def test_a_schemas_fields_become_columns_and_never_formulas(llama, tickets, tmp_path):
    fields = {"Customer": {"const": "=1+1"}, "score": {"const": -2}, "tags": {"const": ["é"]}}
    schema = {"properties": fields, "required": list(fields), "additionalProperties": False}
    (tmp_path / "schema.json").write_text(json.dumps(schema | {"type": "object"}), "utf-8-sig")
    command = ("generate", llama, "-f", tickets, "--column", "Body", "--temperature", "0")
    command += ("--schema", tmp_path / "schema.json")
    warmline(*command, "-o", tmp_path / "b.csv")
    for row, ticket in zip(read_csv(tmp_path / "b.csv"), TICKETS, strict=True):
        found = [row[name] for name in ("Customer", "Customer_2", "score", "tags", "error")]
        assert found == [ticket[1], "'=1+1", "-2", '["é"]', ""]
    first = json.loads(warmline(*command, "--json").split("\n")[0])
    assert (first["Customer_2"], first["score"], first["tags"]) == ("=1+1", -2, ["é"])
    assert "leave out --stop" in warmline(*command, "--stop", "score", code=2)

    command += ("-o", tmp_path / "c.csv")
    assert "3 of 3 rows failed" in warmline(*command, "--max-tokens", "2", code=2)
    warmline(*command, "--resume")
    assert (tmp_path / "c.csv").read_bytes() == (tmp_path / "b.csv").read_bytes()


def test_a_row_may_override_the_schema(llama, tmp_path):
    (tmp_path / "schema.json").write_text('{"properties": {"label": {}}}')
    row = '{"prompt": "Hi", "structured_outputs": {"choice": ["no"]}}'
    printed = warmline(
        "generate", llama, "-f", "-", "--schema", tmp_path / "schema.json", stdin=row
    )
    assert (json.loads(printed)["label"], json.loads(printed)["answer"]) == (None, "no")


@pytest.mark.parametrize("text", ["=A1", " +x", "-1+cmd|' /C x'!A0", "@SUM(1)", "\t=1", "\uff1d1"])
def test_what_starts_like_a_formula_is_made_text(text):
    assert inert(text) == f"'{text}"


def test_bad_rows_are_reported_and_alone_run_again(llama, tmp_path):
    rows = [["1", "Roses"], ["2", ""], ["3", "a", "b"], ["4", "word " * 9000], ["5", "Violets"]]
    source, output = tmp_path / "a.csv", tmp_path / "b.csv"
    command = ("generate", llama, "-f", source, "-o", output, *GREEDY)
    source.write_text(as_csv([["id", "prompt"], *rows]))
    assert "3 of 5 rows failed" in warmline(*command, code=2)
    first = read_csv(output)
    causes = ["", "nothing in 'prompt'", "more cells", "prompt is too long", ""]
    assert all(cause in row["error"] for cause, row in zip(causes, first, strict=True))
    assert [bool(row["finish_reason"]) for row in first] == [True, False, False, False, True]

    assert "--resume" in warmline(*command, code=2)
    source.write_text(as_csv([["id", "prompt"], *([id, "Roses"] for id, *_ in rows)]))
    warmline(*command, "--resume")
    assert {row["answer"] for row in read_csv(output)} == {first[0]["answer"]}
    whole = output.read_bytes()
    warmline("generate", "no model", *command[2:], "--resume")
    assert output.read_bytes() == whole
    assert "is the input" in warmline("generate", llama, "-f", source, "-o", source, code=2)


def test_a_killed_run_resumes_with_no_row_lost_or_repeated(llama, tmp_path):
    source, output = tmp_path / "a.txt", tmp_path / "b.jsonl"
    source.write_text("".join(f"Row {number} is\n" for number in range(400)))
    command = ("generate", llama, "-f", source, "--max-num-seqs", "4", *GREEDY)
    with subprocess.Popen([*COMMAND, *map(str, command), "-o", output]) as process:
        while not (output.exists() and output.stat().st_size):
            time.sleep(0.005)
        process.kill()
    assert output.read_bytes().count(b"\n") < 400
    with output.open("ab") as cut:
        cut.write(b'{"prompt": "Row')
    warmline(*command, "-o", output, "--resume")
    warmline(*command, "-o", tmp_path / "whole.jsonl")
    assert output.read_bytes() == (tmp_path / "whole.jsonl").read_bytes()


def test_a_row_that_has_moved_keeps_its_answer(tmp_path):
    with closing(Journal(tmp_path / "journal")) as journal:
        for number, asked in enumerate(["bad", "a", "b", "a"], 1):
            journal.add(Row("", {}), asked, "")
            journal.record(number, {"answer": number}, has_failed=asked == "bad")
    with closing(Journal(tmp_path / "journal")) as journal:
        for asked in "abaa":
            journal.add(Row("", {}), asked, "")
        assert journal.queue_unanswered() == 1
        assert [record["answer"] for _, record in journal.due()] == [2, 3, 4]


def test_ctrl_c_says_how_to_go_on(tmp_path, capsys):
    with pytest.raises(KeyboardInterrupt), open_journal(None, tmp_path / "b.csv", False) as journal:
        journal.add(Row("", {}), "a", "")
        journal.queue_unanswered()
        journal.record(1, {}, has_failed=False)
        raise KeyboardInterrupt
    assert "--resume" in capsys.readouterr().err
    assert (tmp_path / "b.csv.resume").exists()


def test_rows_that_share_a_prefix_run_together():
    journal, preamble = Journal(None), "Answer from this text. " * 40
    for number, document in enumerate("abacb"):
        journal.add(Row("", {}), "", f"{preamble}{document * 300} Question {number}?")
    assert [journal.queued(p)[0] for p in range(journal.queue_unanswered())] == [1, 3, 2, 5, 4]


def test_rows_are_not_kept_in_memory(tmp_path):
    (tmp_path / "a.csv").write_text(as_csv([["id", "text"], *[["1", "word " * 200]] * 5000]))
    journal = Journal(None)
    tracemalloc.start()
    for row in RowFile(tmp_path / "a.csv"):
        journal.add(row, "", row.fields["text"])
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert journal.row_count == 5000
    assert peak < (tmp_path / "a.csv").stat().st_size / 2


def test_a_table_on_standard_input(llama):
    assert "--column" in warmline("generate", llama, "-f", "-", stdin=CLEAN, code=2)
    printed = warmline("generate", llama, "-f", "-", "--column", "Body", *GREEDY, stdin=CLEAN)
    assert [row["Body"] for row in csv.DictReader(io.StringIO(printed))] == [t[2] for t in TICKETS]


def test_piped_text_joins_the_prompt(llama, llm):
    (reply,) = llm.chat([{"role": "user", "content": "Notes.\n\nSummarise"}], greedy(8))
    command = ("generate", llama, "--chat", "Summarise", "--json", *GREEDY)
    assert texts(warmline(*command, stdin="Notes.\n")) == [reply.outputs[0].text]
    assert "Notes" not in warmline(*command, "--no-stdin", stdin="Notes.\n")


def test_output_is_utf8_whatever_the_locale(llama):
    done = subprocess.run(
        [*COMMAND, "generate", llama, "-f", "-", *GREEDY],
        input="Grüße 🙂".encode(),
        capture_output=True,
        env=os.environ | {"PYTHONIOENCODING": "cp1252"},
    )
    assert json.loads(done.stdout.decode())["prompt"] == "Grüße 🙂"


def test_prompts_as_pandas_exports_them(llama, tmp_path):
    records = [
        {"prompt": "Roses", "max_tokens": 3.0, "remarks": "a", "answer": "red"},
        {"prompt": "Violets", "max_tokens": float("nan"), "remarks": None, "answer": "blue"},
    ]
    source, output = tmp_path / "a.json", tmp_path / "b.jsonl"
    source.write_text(json.dumps(records, indent=2))
    warmline("generate", llama, "-f", source, "-o", output, *GREEDY)
    found = [json.loads(line) for line in output.read_bytes().splitlines()]
    assert [len(record["outputs"][0]["token_ids"]) for record in found] == [3, 8]
    assert [(record["remarks"], record["answer"]) for record in found] == [
        ("a", "red"),
        (None, "blue"),
    ]
    assert found[0]["answer_2"] == found[0]["outputs"][0]["text"]
    source.write_text('{"prompt": "Roses", "max_token": 3}')
    assert "did you mean 'max_tokens'" in warmline("generate", llama, "-f", source, code=2)


def test_a_cell_is_never_read_as_a_template():
    assert Template.parse("{a} {b}").render({"A": "{b}", "b": 2}) == "{b} 2"
    with pytest.raises(InputError, match="no field 'b'"):
        Template.parse("{b}").render({"a": 1})


def test_openai_batch_files(llama, llm, tmp_path):
    messages, settings = [{"role": "user", "content": "Hi"}], {"temperature": 0, "max_tokens": 8}
    requests = [
        (
            "/v1/chat/completions",
            {"model": "gpt-4o-mini", "messages": messages, "ignore_eos": True},
        ),
        ("/v1/completions", {"prompt": "Roses", "ignore_eos": True}),
        ("/v1/chat/completions", {"messages": []}),
        ("/v1/sessions", {}),
    ]
    lines = [
        json.dumps({"custom_id": str(id), "method": "POST", "url": url, "body": body | settings})
        for id, (url, body) in enumerate(requests)
    ]
    source, output = tmp_path / "a.jsonl", tmp_path / "b.jsonl"
    source.write_text("\n".join([*lines, "{"]))
    assert "3 of 5" in warmline("run-batch", llama, "-i", source, "-o", output, code=2)
    chat, text, refused, *unread = map(json.loads, output.read_bytes().splitlines())
    assert [each["custom_id"] for each in (chat, text, refused, *unread)] == [*"0123", None]
    (choice,) = chat["response"]["body"]["choices"]
    assert choice["message"]["content"] == llm.chat(messages, greedy(8))[0].outputs[0].text
    (choice,) = text["response"]["body"]["choices"]
    assert choice["text"] == llm.generate("Roses", greedy(8))[0].outputs[0].text
    assert refused["response"]["status_code"] == 400
    assert [each["error"]["code"] for each in unread] == ["invalid_request"] * 2
