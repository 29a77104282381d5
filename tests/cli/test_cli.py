import json
import signal
import subprocess

import numpy as np
import pytest
import torch

from checks import SMOLLM, greedy, reference_model
from commands import COMMAND, GREEDY, texts, warmline
from warmline.inputs.calibration_text import DOCUMENT


def test_generate_streams_one_prompt(smollm):
    expected = smollm.generate("Roses are", greedy(8))[0].outputs[0].text
    command = [*COMMAND, "generate", SMOLLM, "Roses are", *GREEDY]
    assert subprocess.check_output(command, text=True) == expected + "\n"


def test_a_mistake_is_one_line_and_an_exit_code(llama):
    done = subprocess.run([*COMMAND, "generate", llama], capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (2, "", 1)


def test_prompt_files_as_people_save_them(llama, llm, tmp_path):
    prompts = ["één", "two\u2028lines", "3"]
    expected = [result.outputs[0].text for result in llm.generate(prompts, greedy(8))]
    records = [json.dumps({"id": 0, "prompt": prompt}, ensure_ascii=False) for prompt in prompts]
    for name, lines in (("a.txt", prompts), ("a.jsonl", records)):
        (tmp_path / name).write_text("\n \n".join(lines), encoding="utf-8-sig", newline="\r\n")
        assert texts(warmline("generate", llama, "--file", tmp_path / name, *GREEDY)) == expected
    assert (
        texts(warmline("generate", llama, "-f", "-", *GREEDY, stdin="\n".join(records))) == expected
    )


def test_a_line_has_its_own_settings(llama, llm, tmp_path):
    messages = [{"role": "user", "content": "Hi"}]
    (tmp_path / "a.jsonl").write_text(json.dumps({"messages": messages, "max_tokens": 3}))
    printed = warmline("generate", llama, "--file", tmp_path / "a.jsonl", *GREEDY)
    assert texts(printed) == [llm.chat(messages, greedy(3))[0].outputs[0].text]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b'"ok"\n{"prompt": ', "line 2"),
        (b'{"prompt": "a", "temp": 1}', "'temp'"),
        (b'"ok"\n\n{"prompt": ""}', "line 3: the prompt is empty"),
        ('"ok"'.encode("utf-16"), "UTF-8"),
    ],
)
def test_a_bad_file_is_named(llama, tmp_path, content, cause):
    (tmp_path / "a.jsonl").write_bytes(content)
    assert cause in warmline("generate", llama, "--file", tmp_path / "a.jsonl", code=2)


def test_chat_remembers(smollm):
    turns = "My name is Ada.\nWhat is my name?\n"
    messages = []
    for turn in turns.splitlines():
        messages.append({"role": "user", "content": turn})
        reply = smollm.chat(messages, greedy(8))[0].outputs[0].text
        messages.append({"role": "assistant", "content": reply})
    expected = "".join(message["content"] + "\n" for message in messages[1::2])
    assert warmline("chat", SMOLLM, *GREEDY, stdin=turns) == expected


def test_ctrl_c_stops_generating(smollm):
    command = [*COMMAND, "generate", SMOLLM, "Count:", "--ignore-eos"]
    with subprocess.Popen(
        command,
        stdout=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(
            signal.SIGINT, signal.SIG_DFL
        ),  # a background job ignores it
        stderr=subprocess.PIPE,
    ) as process:
        process.stdout.read(1)
        process.send_signal(signal.SIGINT)
        _, errors = process.communicate(timeout=20)
    assert process.returncode == 130
    assert b"Traceback" not in errors


def test_inspect(llama):
    flags = ("--precision", "mlp=bfloat16", "--keep-in-fp32", "lm_head", "--max-model-len", "99")
    report = json.loads(warmline("inspect", llama, "--json", *flags))
    assert report["precision"]["model.layers.0.mlp.up_proj"] == "bfloat16"
    assert (report["precision"]["lm_head"], report["max_model_len"]) == ("float32", 99)
    assert report["instruction_set"] in warmline("inspect", llama)


def test_bench(llama):
    rates = json.loads(
        warmline("bench", llama, "--prompt-tokens", "64", "--repeats", "2", "--json")
    )
    assert {name: len(runs) for name, runs in rates.items()} == dict.fromkeys(
        ["prompt", "1 stream", "4 streams", "16 streams"], 2
    )


def test_quality_equals_torch(llama, llm, tmp_path):
    (tmp_path / "text").write_text(DOCUMENT)
    flags = ("--dtype", "bfloat16", "--kv-cache-dtype", "float32", "--chunk-tokens", "200")
    report = json.loads(
        warmline("quality", llama, tmp_path / "text", *flags, "--max-chunks", "1", "--json")
    )

    tokens, model = torch.tensor(llm._loaded.encode(DOCUMENT)[:200]), reference_model(llama)
    with torch.no_grad():
        exact = model(tokens[None]).logits[0, 100:-1].log_softmax(-1)
        for matrix in (parameter for parameter in model.parameters() if parameter.ndim == 2):
            matrix.copy_(matrix.bfloat16())
        rounded = model(tokens[None]).logits[0, 100:-1].log_softmax(-1)
    divergence = (exact.exp() * (exact - rounded)).sum(-1).mean().item()
    perplexity = np.exp(-exact[range(99), tokens[101:]].mean().item())
    assert report["kl_divergence"] == pytest.approx(divergence, rel=0.02)
    assert report["float32_perplexity"] == pytest.approx(perplexity, rel=1e-3)


def test_quality_keeps_no_float32_weights_and_takes_no_adapter(llama, tmp_path):
    command = ("quality", llama, "-", "--state-dir", tmp_path)
    warmline(*command, stdin=DOCUMENT[:200])
    kept = sum(file.stat().st_size for file in tmp_path.rglob("*") if file.is_file())
    assert 0 < kept < 4 * reference_model(llama).num_parameters()
    assert "base model" in warmline(*command, "--lora-modules", "a=b", code=2)


def test_a_chat_session_is_kept_and_managed(llama, tmp_path):
    state = ("--state-dir", tmp_path)
    for line in ("\ufefféén\r\n", "two"):
        warmline("chat", llama, "--session", "a/b", *state, *GREEDY, stdin=line)
    exported = warmline("sessions", "export", "a/b", *state)
    assert [m["content"] for m in json.loads(exported)["messages"][::2]] == ["één", "two"]
    warmline("sessions", "import", "-", "--id", "copy", *state, stdin=exported)
    anthropics = json.dumps({"system": "Be brief.", "messages": []})
    assert "not both" in warmline("sessions", "import", "-", *state, stdin=anthropics, code=2)
    warmline("sessions", "rewind", "copy", *state)
    warmline("sessions", "delete", "a/b", *state)
    listed = json.loads(warmline("sessions", "list", "--json", *state))
    assert [(session["id"], session["message_count"]) for session in listed] == [("copy", 2)]
    assert "no session 'a/b'" in warmline("sessions", "show", "a/b", *state, code=2)
