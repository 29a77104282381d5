"""tekken.json against Mistral's own library, on the vocabulary that it ships.

Needs `pip install mistral-common`.
"""

import json
from pathlib import Path

import pytest

from warmline.inputs.calibration_text import DOCUMENT
from warmline.inputs.chat_template import ChatTemplate, normalize_messages
from warmline.weights.sources.tekken import read_tekken

mistral_common = pytest.importorskip("mistral_common")

CALL = {"id": "abcDEF123", "function": {"name": "weather", "arguments": '{"city": "Köln"}'}}
PARAMETERS = {"type": "object", "properties": {"city": {"type": "string"}}}
FUNCTION = {"name": "weather", "description": "Today's.", "parameters": PARAMETERS}
TOOLS = [{"type": "function", "function": FUNCTION}]
MESSAGES = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": DOCUMENT + " 中文 🦀\r\n"},
    {"role": "assistant", "content": "Hello. "},
    {"role": "user", "content": "And the weather?"},
    {"role": "assistant", "content": None, "tool_calls": [CALL]},
    {"role": "tool", "content": "Rain.", "tool_call_id": CALL["id"], "name": "weather"},
]


@pytest.mark.parametrize("version", [3, 7, 11, 13])
def test_a_chats_ids_are_mistrals(version, tmp_path):
    """The later versions are made from the third, with the special tokens that they add."""
    from mistral_common.protocol.instruct.request import ChatCompletionRequest
    from mistral_common.tokens.tokenizers.mistral import MistralTokenizer
    from mistral_common.tokens.tokenizers.tekken import Tekkenizer

    shipped = Path(mistral_common.__file__).with_name("data") / "tekken_240718.json"
    fields = json.loads(shipped.read_bytes())
    fields["config"]["version"] = f"v{version}"
    if version > 7:
        texts = [token["token_str"] for token in Tekkenizer.DEPRECATED_SPECIAL_TOKENS]
        fields["special_tokens"] = [
            {"rank": rank, "token_str": text, "is_control": True}
            for rank, text in enumerate([*texts, "[ARGS]", "[CALL_ID]"])
        ]
    (file := tmp_path / "tekken.json").write_text(json.dumps(fields))
    theirs, (ours, sources) = MistralTokenizer.from_file(file), read_tekken(file)
    for length in (2, 4, 6):
        messages = MESSAGES[:length]
        request = ChatCompletionRequest(messages=messages, tools=TOOLS)
        text = ChatTemplate(sources, ours.special).render(normalize_messages(messages), tools=TOOLS)
        assert ours.encode(text) == theirs.encode_chat_completion(request).tokens
