"""Images on each chat API."""

import json

import anthropic
import openai
import pytest

from serving import MODEL, serving
from vision import asked, file_of, picture, url_of
from warmline.server.body_limits import MAX_TEXT_BYTES

URL = url_of(picture(1))
SOURCE = {"type": "base64", "media_type": "image/png", "data": URL.partition(",")[2]}
QUESTION = "What is this?"


@pytest.fixture(scope="module")
def server(vision_folder, tmp_path_factory):
    options = {"state_dir": tmp_path_factory.mktemp("images"), "limit_mm_per_prompt": {"image": 2}}
    with serving(vision_folder("idefics3"), threads=1, **options) as server:
        yield server


def by_chat(server, messages):
    reply = server.openai.chat.completions.create(
        model=MODEL, messages=messages, max_tokens=6, temperature=0
    )
    return reply.usage.prompt_tokens, reply.choices[0].message.content


def by_responses(server, items):
    reply = server.openai.responses.create(
        model=MODEL, input=items, max_output_tokens=6, temperature=0
    )
    return reply.usage.input_tokens, reply.output_text


def by_messages(server, messages):
    count = server.anthropic.messages.count_tokens(model=MODEL, messages=messages)
    reply = server.anthropic.messages.create(
        model=MODEL, messages=messages, max_tokens=6, extra_body={"temperature": 0}
    )
    return count.input_tokens, "".join(block.text for block in reply.content)


def test_each_api_shows_the_model_the_same_image(server):
    expected = by_chat(server, [asked(picture(1), QUESTION)])
    assert expected[0] > 80
    assert expected != by_chat(server, [asked(picture(2), QUESTION)])
    parts = [{"type": "input_image", "image_url": URL}, {"type": "input_text", "text": QUESTION}]
    assert by_responses(server, [{"role": "user", "content": parts}]) == expected
    blocks = [{"type": "image", "source": SOURCE}, {"type": "text", "text": QUESTION}]
    assert by_messages(server, [{"role": "user", "content": blocks}]) == expected
    message = {"role": "user", "content": QUESTION, "images": [SOURCE["data"]]}
    body = {"model": MODEL, "messages": [message], "stream": False}
    reply = server.http.post(
        "/api/chat", json=body | {"options": {"num_predict": 6, "temperature": 0}}
    )
    assert reply.json()["message"]["content"] == expected[1]


@pytest.mark.parametrize("escapes", [{}, {"/": r"\/"}, {"+": r"\u002B"}])
def test_photos_may_fill_a_larger_body_than_text_may(server, escapes):
    photos = [picture(seed, 1500, 1000) for seed in (1, 2)]
    expected = by_chat(server, [asked(*photos, QUESTION)])[1]
    message = asked(*(file_of(photo, "BMP") for photo in photos), QUESTION)
    body = json.dumps({"messages": [message], "max_tokens": 6, "temperature": 0})
    assert len(body) > MAX_TEXT_BYTES
    reply = server.http.post("/v1/chat/completions", content=body.translate(str.maketrans(escapes)))
    assert reply.json()["choices"][0]["message"]["content"] == expected


def test_a_placeholder_in_text_stays_text(server):
    short, _ = by_chat(server, [asked(picture(1), "Is  a tag?")])
    assert by_chat(server, [asked(picture(1), "Is <image> a tag?")])[0] > short + 1


def test_a_tool_may_give_an_image(server):
    opening, function = {"role": "user", "content": QUESTION}, {"name": "look", "arguments": "{}"}
    call = {
        "role": "assistant",
        "tool_calls": [{"id": "a", "type": "function", "function": function}],
    }
    result = asked(picture(1)) | {"role": "tool", "tool_call_id": "a"}
    expected = by_chat(server, [opening, call, result])
    assert expected[0] > by_chat(server, [opening, call, result | {"content": "A cat."}])[0] + 80

    output = [{"type": "input_image", "image_url": URL}]
    items = [
        {"type": "function_call", "call_id": "a", **function},
        {"type": "function_call_output", "call_id": "a", "output": output},
    ]
    assert by_responses(server, [opening, *items]) == expected
    use = {"type": "tool_use", "id": "a", "name": "look", "input": {}}
    given = {"type": "tool_result", "tool_use_id": "a"}
    given["content"] = [{"type": "image", "source": SOURCE}]
    turns = [{"role": "assistant", "content": [use]}, {"role": "user", "content": [given]}]
    assert by_messages(server, [opening, *turns]) == expected


def test_a_stored_response_keeps_its_image(server):
    responses, settings = server.openai.responses, {"model": MODEL, "max_output_tokens": 2}
    content = [{"type": "input_image", "image_url": URL}]
    first = responses.create(input=[{"role": "user", "content": content}], **settings)
    second = responses.create(input="Why?", previous_response_id=first.id, **settings)
    assert second.usage.input_tokens_details.cached_tokens > first.usage.input_tokens - 16
    assert responses.input_items.list(first.id).data[0].content[0].image_url == URL


def test_bad_images_get_a_400(server):
    own = {"type": "image_url", "image_url": {"url": f"{server.url}/health"}}
    for message, problem in [
        (asked(file_of(picture(1))[:-99]), "cut short"),
        (asked(*[picture(1)] * 3), "limit_mm_per_prompt allows 2"),
        ({"role": "user", "content": [own]}, "allowed_media_domains"),
        (asked(picture(1)) | {"role": "system"}, "images are not supported here"),
    ]:
        with pytest.raises(openai.BadRequestError, match=problem):
            by_chat(server, [message])
    pdf = {"type": "document", "source": SOURCE | {"media_type": "application/pdf"}}
    with pytest.raises(anthropic.BadRequestError, match="must be text"):
        by_messages(server, [{"role": "user", "content": [pdf]}])
