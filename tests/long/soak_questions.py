"""What the soak asks of each model, and how it reads the answers."""

import asyncio
import json
from typing import NamedTuple

from assortment import signed
from vision import asked, picture
from warmline.inputs.calibration_text import DOCUMENT

STAYING = ("gguf", "tuned", "mixture", "vision")  # "hybrid" is unloaded whenever it is idle


class Question(NamedTuple):
    path: str
    body: dict
    answer: object = None


def random_text(rng, longest=300):
    start = rng.choice([0, 0, rng.randrange(1000)])
    return DOCUMENT[start : start + rng.randrange(20, longest)]


def random_message(rng, model, longest=300):
    count = rng.choice([1, 1, 2]) if model == "vision" else 0
    pictures = [picture(rng.randrange(8), rng.choice([30, 50])) for _ in range(count)]
    return asked(*pictures, random_text(rng, longest))


def random_question(rng, model):
    text, most = random_text(rng), rng.randrange(8, 64)
    chat = {"messages": [random_message(rng, model)], "max_tokens": most}
    plain = {"messages": [{"role": "user", "content": text}], "max_tokens": most}
    seeded = {"seed": rng.randrange(1000), "temperature": 1}
    words = {"structured_outputs": {"regex": "[a-z ]{40}"}}
    response = {"input": text, "max_output_tokens": most, "store": False}
    kinds = [
        ("/v1/chat/completions", chat | seeded | {"n": 2, "logprobs": True}),
        ("/v1/chat/completions", chat | seeded | words | {"logprobs": True}),
        ("/v1/completions", seeded | {"prompt": text, "max_tokens": most, "logprobs": 20}),
        ("/v1/messages", plain | {"temperature": 0}),
        ("/v1/responses", response | {"temperature": 0}),
    ]
    if model == "embedder":
        texts = [random_text(rng) for _ in range(rng.randrange(1, 9))]
        kinds = [
            ("/v1/embeddings", {"input": texts}),
            ("/v1/rerank", {"query": text, "documents": texts}),
        ]
    path, body = rng.choice(kinds[:2] if model == "vision" else kinds)
    return Question(path, body | {"model": model})


def random_conversation(rng, model):
    """The bodies of a session's turns."""
    settings = {"model": model, "max_tokens": 12, "logprobs": True, "temperature": 1}
    return [
        settings | {"messages": [random_message(rng, model, 50)], "seed": seed} for seed in range(3)
    ]


async def converse(client, user, turns):
    """The answers and the transcript of a new session. All users give theirs the same id."""

    async def send(method, path, body=None):
        request = client.build_request(method, path, json=body, headers=signed(user))
        while (reply := await client.send(request)).status_code == 429:
            await asyncio.sleep(0.2)
        return reply.raise_for_status()

    await send("POST", "/v1/sessions", {"id": "mine"})
    try:
        replies = [
            await send("POST", "/v1/chat/completions", turn | {"session_id": "mine"})
            for turn in turns
        ]
        stored = (await send("GET", "/v1/sessions/mine")).json()["messages"]
    finally:
        await send("DELETE", "/v1/sessions/mine")
    return [read_answer(reply.text) for reply in replies], stored


def read_answer(reply):
    """The text, log probabilities and ending of each choice, streamed or not, by any route."""
    lines = [line[6:] for line in reply.split("\n") if line.startswith("data: {")]
    said = {}

    def add(key, items):
        said.setdefault(key, []).extend(items)

    for event in map(json.loads, lines or [reply]):
        if event.get("error"):
            raise ValueError(event["error"])
        add("pooled", [*event.get("data", ()), *event.get("results", ())])
        for choice in event.get("choices", ()):
            index, scores = choice["index"], choice.get("logprobs") or {}
            message = choice.get("message") or choice.get("delta") or {}
            add((index, "text"), choice.get("text") or message.get("content") or "")
            add((index, "scores"), scores.get("top_logprobs") or scores.get("content") or ())
            add((index, "end"), filter(None, [choice["finish_reason"]]))
        if event.get("type") in ("message", "content_block_delta", "message_delta"):
            for part in event.get("content", [event.get("delta")]):
                add("text", part.get("text", ""))
            add("end", filter(None, [event.get("delta", event).get("stop_reason")]))
        if (response := event.get("response", event)).get("status") in ("completed", "incomplete"):
            add("text", (part["text"] for item in response["output"] for part in item["content"]))
            add("end", [response["status"]])
    return {key: items for key, items in said.items() if items}
