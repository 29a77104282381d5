"""Input past a stated limit is refused at little cost, whether it is just past or far past.

The limits of templates and grammars are in test_text.py and test_structured.py.
"""

import json
import shutil
import time

import pytest

import tiny
from checks import cheaply
from serving import serving
from tuning import save_adapter
from warmline import LLM, InputError, SamplingParams
from warmline.chat.conversation import MAX_TOOLS
from warmline.lora.peft_config import MAX_RANK
from warmline.models.family import MAX_LAYERS
from warmline.runtime.loaded_model import MAX_CHARACTERS_PER_TOKEN
from warmline.sampling_params import MAX_CHOICES, MAX_STOP_LENGTH, MAX_STOP_STRINGS, MAX_STOP_TOKENS
from warmline.server import body_limits
from warmline.server.body_limits import MAX_CONTAINERS, MAX_NESTING, MAX_TEXT_BYTES, MAX_VALUES
from warmline.server.served import MAX_LOGPROBS, MAX_SEQUENCES
from warmline.storage.transcripts import MAX_ID_LENGTH

CONTEXT = 2**15
ASKED = [{"role": "user", "content": "Hi"}]
TOOL = {"type": "function", "function": {"name": "f"}}


@pytest.fixture(scope="module")
def roomy(llama, tmp_path_factory):
    folder = shutil.copytree(llama, tmp_path_factory.mktemp("roomy") / "model")
    tiny.edit_json(folder / "config.json", max_position_embeddings=CONTEXT)
    return folder


@pytest.fixture(scope="module")
def llm(roomy):
    with LLM(roomy, threads=1) as llm:
        yield llm


@pytest.fixture(scope="module")
def server(roomy):
    with serving(roomy, threads=1) as server:
        yield server


def chat_of(text):
    return [{"role": "user", "content": text}]


# The limit, a call with that much input, and what its refusal says.
CALLS = {
    "tokens": (CONTEXT, lambda llm, n: llm.generate([5] * n), "context"),
    "text": (CONTEXT, lambda llm, n: llm.generate("~" * n), "context"),
    "chat": (CONTEXT, lambda llm, n: llm.chat(chat_of("~" * n)), "context"),
    "characters": (
        MAX_CHARACTERS_PER_TOKEN * CONTEXT,
        lambda llm, n: llm.generate("a" * n),
        "characters",
    ),
    "n": (MAX_CHOICES, lambda _, n: SamplingParams(n=n), "n must"),
    "stops": (MAX_STOP_STRINGS, lambda _, n: SamplingParams(stop=["a"] * n), "stop"),
    "stop": (MAX_STOP_LENGTH, lambda _, n: SamplingParams(stop="a" * n), "stop"),
    "stop_tokens": (MAX_STOP_TOKENS, lambda _, n: SamplingParams(stop_token_ids=[5] * n), "stop_"),
    "tools": (MAX_TOOLS, lambda llm, n: llm.chat(ASKED, tools=[TOOL] * n), "tools"),
    "session": (MAX_ID_LENGTH, lambda llm, n: llm.session("a" * n), "an id"),
    "adapter": (256, lambda llm, n: llm.load_adapter("a" * n, "."), "name"),
}


@pytest.mark.parametrize(("limit", "call", "cause"), CALLS.values(), ids=CALLS)
def test_a_call(llm, limit, call, cause):
    for size in (limit + 1, max(2 * limit, MAX_CHARACTERS_PER_TOKEN * CONTEXT - 100)):
        with cheaply(), pytest.raises(InputError, match=cause):
            call(llm, size)


@pytest.mark.parametrize(
    ("name", "limit"),
    [
        ("tensor_parallel_size", 256),
        ("threads", 1024),
        ("max_model_len", 2**24),
        ("max_num_seqs", 2**16),
        ("max_num_batched_tokens", 2**20),
        ("num_speculative_tokens", 64),
    ],
)
def test_an_option(llama, name, limit):
    for size in (limit + 1, 10**30):
        with cheaply(), pytest.raises(InputError, match=name):
            LLM(llama, **{name: size})


@pytest.mark.parametrize(
    ("family_name", "field", "limit"),
    [
        ("llama", "num_hidden_layers", MAX_LAYERS),
        ("gemma3", "num_hidden_layers", MAX_LAYERS),
        ("llama", "head_dim", 4096),
        ("mixtral", "num_local_experts", 4096),
    ],
)
def test_a_config(family_folder, tmp_path, family_name, field, limit):
    folder = shutil.copytree(family_folder(family_name), tmp_path / "model")
    for size in (limit + 2, 2**23, 10**30):
        tiny.edit_json(folder / "config.json", **{field: size})
        with cheaply(), pytest.raises(InputError, match=field):
            LLM(folder)


def test_an_adapters_rank(llm, roomy, tmp_path):
    save_adapter(roomy, tmp_path)
    for rank in (MAX_RANK + 1, 10**30):
        tiny.edit_json(tmp_path / "adapter_config.json", r=rank)
        with cheaply(), pytest.raises(InputError, match="the rank"):
            llm.load_adapter("a", tmp_path)


def filled(name, item, most=MAX_TEXT_BYTES, **fields):
    """Makes a body whose field lists that item as often as there is room for."""

    def make():
        start = json.dumps(fields | {name: []}).removesuffix("]}")
        count = min(most, (MAX_TEXT_BYTES - len(start) - 1) // (len(item) + 1))
        return f"{start}{','.join([item] * count)}]}}"

    return make


COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"
MESSAGE, MESSAGES = json.dumps(ASKED[0]), MAX_CONTAINERS // 2
NESTED = "[" * (MAX_NESTING - 1) + "]" * (MAX_NESTING - 1)
BODIES = {
    "nesting": (COMPLETIONS, filled("x", NESTED, 1), "nested"),
    "containers": (CHAT, filled("messages", "{}", MAX_CONTAINERS - 1), "objects and arrays"),
    "most_containers": (COMPLETIONS, filled("prompt", "[5]"), "objects and arrays"),
    "values": (COMPLETIONS, filled("prompt", "5", MAX_VALUES + 1), "values"),
    "n": (COMPLETIONS, filled("prompt", "5", 1, n=MAX_SEQUENCES + 1), "n: "),
    "prompts_times_n": (COMPLETIONS, filled("prompt", '"a"', 129, n=2), "prompts times n"),
    "prompts": (COMPLETIONS, filled("prompt", '"a"'), "prompts times n"),
    "logprobs": (COMPLETIONS, filled("prompt", "5", 1, logprobs=MAX_LOGPROBS + 1), "logprobs"),
    "tokens": (COMPLETIONS, filled("prompt", "  100"), "context"),
    "stop_tokens": (COMPLETIONS, filled("stop_token_ids", "10000", prompt="a"), "stop_token_ids"),
    "mistakes": (CHAT, filled("messages", '"a"'), "messages.0"),
    "messages": (CHAT, filled("messages", MESSAGE, MESSAGES), "context"),
    "responses": ("/v1/responses", filled("input", MESSAGE, MESSAGES), "context"),
    "anthropic": ("/v1/messages", filled("messages", MESSAGE, MESSAGES, max_tokens=1), "context"),
}


@pytest.mark.parametrize(("path", "make", "cause"), BODIES.values(), ids=BODIES)
def test_a_body(server, path, make, cause):
    body = make().encode()
    with cheaply():
        response = server.http.post(path, content=body)
    assert response.status_code == 400
    assert cause in response.json()["error"]["message"]


def test_a_body_of_unstated_length_that_is_too_large(server):
    with cheaply():
        response = server.http.post(CHAT, content=iter([b" " * 2**20] * 64))
    assert response.status_code == 413


def test_a_body_that_is_too_slow(server, monkeypatch):
    def halting():
        yield b"{"
        time.sleep(0.3)

    monkeypatch.setattr(body_limits, "BODY_SECONDS", 0.01)
    with cheaply():
        assert server.http.post(CHAT, content=halting()).status_code == 408
