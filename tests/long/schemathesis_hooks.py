"""Steers schemathesis to each model and user, and keeps its requests off the network."""

import os
import random
import re

import schemathesis

# As in assortment.py, which needs torch, and so may not import where schemathesis is.
USERS = ("ada", "bob", "eve")
CHAT_MODELS = ("gguf", "tuned", "mixture", "vision", "gemma_vision")
SELDOM = ("hybrid", "embedder")  # one loads for each request, and the other can't chat

NAMES = {"model", "session_id", "previous_response_id", "adapter"}
TEXTS = dict.fromkeys(["prompt", "input", "query", "text_1", "text_2"], "Hi") | {
    "documents": ["Hi"]
}
NEEDED = {*TEXTS, "tokens", "lora_name"}
POOLING = re.compile("embed|rerank|score|classify")
ADDRESS = re.compile(r"\s*(https?:|ftp:|file:|hf\.co/)|.*://", re.IGNORECASE | re.DOTALL)
URL = os.environ["PICTURE_URL"]
DATA = URL.partition(",")[2]
SOURCE = {"type": "base64", "media_type": "image/png", "data": DATA}
PICTURED = {
    "/v1/chat/completions": {"content": [{"type": "image_url", "image_url": {"url": URL}}]},
    "/v1/messages": {"content": [{"type": "image", "source": SOURCE}]},
    "/v1/responses": {"content": [{"type": "input_image", "image_url": URL}]},
    "/api/chat": {"images": [DATA]},
}


@schemathesis.hook
def before_call(context, case, kwargs):
    chance = random.Random(ascii((case.path, case.path_parameters, case.query, case.body)))
    case.headers["authorization"] = f"Bearer key-of-{chance.choice(USERS)}"
    if "id" in case.path_parameters and chance.random() < 0.7:
        case.path_parameters["id"] = chance.choice("abc")
    if isinstance(case.body, dict) and chance.random() < 0.8:
        case.body = mostly_valid(case.path, case.body, chance)
    case.body = without_addresses(case.body)


def mostly_valid(path, body, chance):
    """One bad field hides the rest, so this keeps only a few."""
    names = sorted(body.keys() - NAMES)
    kept = {*chance.sample(names, min(3, len(names))), *NEEDED}
    models = ["embedder"] * 30 if POOLING.search(path) else CHAT_MODELS * 6
    valid = {"model": chance.choice([*models, *CHAT_MODELS, *SELDOM])}
    message = {"role": "user", "content": "Hi"}
    if "vision" in valid["model"]:
        message |= next((v for route, v in PICTURED.items() if path.startswith(route)), {})
    valid |= {"messages": [message], "max_tokens": 4, "max_output_tokens": 4}
    if POOLING.search(path):  # which refuses `messages`
        valid = {"model": valid["model"]}
        if chance.random() < 0.5:
            valid |= TEXTS
            kept -= TEXTS.keys()
    if path.startswith("/v1/responses") and chance.random() < 0.5:
        valid["input"] = [message]
        kept.remove("input")
    if path.startswith("/api/"):
        valid["options"] = {"num_predict": 4}
    if path.startswith("/v1/sessions"):
        valid["id"] = chance.choice("abc")
    if path == "/v1/chat/completions" and chance.random() < 0.2:
        valid["session_id"] = chance.choice("abc")
    if path == "/v1/load_lora_adapter":
        valid["lora_path"] = "tuned"
    return valid | {name: body[name] for name in names if name in kept}


def without_addresses(value):
    """The server is allowed to fetch nothing, but no request should have to rely on that."""
    if isinstance(value, dict):
        return {name: without_addresses(item) for name, item in value.items()}
    if isinstance(value, list):
        return [*map(without_addresses, value)]
    return URL if isinstance(value, str) and ADDRESS.match(value) else value


@schemathesis.check
def stream_did_not_fail(context, response, case):
    assert not any(kind in response.content for kind in (b'"api_error"', b'"server_error"'))
