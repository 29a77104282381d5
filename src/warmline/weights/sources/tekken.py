"""Mistral's tekken.json: a tiktoken vocabulary, and a version number that stands for a template."""

from base64 import b64decode
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import decoders, pre_tokenizers, processors
from tokenizers.models import BPE

from warmline.errors import LoadError
from warmline.inputs.tokenizer import BYTE_OF_LETTER, Tokenizer
from warmline.weights.sources.files import read_json

MAX_SPECIAL_TOKENS = 2**16

_NAMED = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>", "pad_token": "<pad>"}
# Files of version 7 or older may list no special tokens, and then have these.
_EARLY_SPECIAL_TOKENS = (
    *("<unk>", "<s>", "</s>", "[INST]", "[/INST]", "[AVAILABLE_TOOLS]", "[/AVAILABLE_TOOLS]"),
    *("[TOOL_RESULTS]", "[/TOOL_RESULTS]", "[TOOL_CALLS]", "[IMG]", "<pad>", "[IMG_BREAK]"),
    *("[IMG_END]", "[PREFIX]", "[MIDDLE]", "[SUFFIX]", "[SYSTEM_PROMPT]", "[/SYSTEM_PROMPT]"),
    "[TOOL_CONTENT]",
)

# The template is put together from the parts of one version. Line breaks are only for reading.
_TEMPLATE = """
{{ bos_token }}
{% set users = namespace(at=[]) %}
{% for m in messages %}
{% if m.role == "user" %}{% set users.at = users.at + [loop.index] %}{% endif %}
{% endfor %}
{% for m in messages %}
{% if m.role == "user" %}
{% if tools and loop.index == users.at|<tools_at> %}
[AVAILABLE_TOOLS]{{ tools|tojson }}[/AVAILABLE_TOOLS]
{% endif %}
[INST]<before_user>{{ m.content }}[/INST]
{% elif m.role == "assistant" %}
<thought>{{ m.content.rstrip(" ") }}
{% for call in m.tool_calls or [] %}<call>{% endfor %}
{{ eos_token }}
{% elif m.role == "tool" %}
[TOOL_RESULTS]<result>[/TOOL_RESULTS]
{% else %}
<system>
{% endif %}
{% endfor %}
"""
_NAME, _ARGUMENTS = "{{ call.function.name }}", "{{ call.function.arguments|tojson }}"
# What each version changed.
_VERSIONS = {
    3: {
        "tools_at": "last",
        "before_user": """{% if loop.index == users.at|last %}
{% for s in messages if s.role == "system" %}{{ s.content ~ "\\n\\n" }}{% endfor %}{% endif %}""",
        "system": "",
        "thought": "",
        "call": """{{ "[TOOL_CALLS][" if loop.first else ", " }}
{{ {"name": call.function.name, "arguments": call.function.arguments, "id": call.id}|tojson }}
{{ "]" if loop.last }}""",
        "result": '{{ {"content": m.content, "call_id": m.tool_call_id}|tojson }}',
    },
    7: {
        "before_user": "",
        "system": "[SYSTEM_PROMPT]{{ m.content }}[/SYSTEM_PROMPT]",
        "result": "{{ m.tool_call_id }}[TOOL_CONTENT]{{ m.content }}",
    },
    11: {"call": f"[TOOL_CALLS]{_NAME}[CALL_ID]{{{{ call.id }}}}[ARGS]{_ARGUMENTS}"},
    13: {
        "tools_at": "first",
        "call": f"[TOOL_CALLS]{_NAME}[ARGS]{_ARGUMENTS}",
        "result": "{{ m.content }}",
    },
}
_THOUGHT = "{% if m.reasoning_content %}[THINK]{{ m.reasoning_content }}[/THINK]{% endif %}"


def read_tekken(file: Path) -> tuple[Tokenizer, dict[str, str]]:
    """The tokenizer, and its chat template as "default", if the version is one that we know."""
    fields = read_json(file)
    try:
        special = _special_tokens(fields)
        inner = _byte_level_bpe(fields, special)
        version = int(fields["config"]["version"].removeprefix("v"))
    except Exception as error:  # the tokenizers library raises no narrower type
        raise LoadError(f"{file} can't be read ({error!r:.200}); download it again") from error
    tokenizer = Tokenizer(inner, _NAMED, file.read_bytes())
    if version not in _VERSIONS:
        return tokenizer, {}
    parts = {k: v for since, new in _VERSIONS.items() if since <= version for k, v in new.items()}
    template = _TEMPLATE
    for name, part in (parts | ({"thought": _THOUGHT} if "[THINK]" in special else {})).items():
        template = template.replace(f"<{name}>", part)
    return tokenizer, {"default": template.replace("\n", "")}


def _special_tokens(fields: dict[str, Any]) -> list[str]:
    """They take the first ids, padded with placeholders."""
    listed = {token["rank"]: token["token_str"] for token in fields.get("special_tokens") or ()}
    named = listed or dict(enumerate(_EARLY_SPECIAL_TOKENS))
    if (count := fields["config"]["default_num_special_tokens"]) > MAX_SPECIAL_TOKENS:
        raise ValueError(f"it has more than {MAX_SPECIAL_TOKENS:,} special tokens")
    return [named.get(id, f"<SPECIAL_{id}>") for id in range(count)]


def _byte_level_bpe(fields: dict[str, Any], special: list[str]) -> Any:
    config, letters = fields["config"], {byte: letter for letter, byte in BYTE_OF_LETTER.items()}
    entries = fields["vocab"][: config["default_vocab_size"] - len(special)]
    words = [b64decode(e["token_bytes"]).decode("latin-1").translate(letters) for e in entries]
    ranks = {word: rank for rank, word in enumerate(words)}
    # tiktoken merges the pair whose result has the lowest rank, so any split of a word is a merge.
    merges = []
    for word in words:
        cuts = [(word[:cut], word[cut:]) for cut in range(1, len(word)) if word[:cut] in ranks]
        pairs = [pair for pair in cuts if pair[1] in ranks]
        merges += sorted(pairs, key=lambda pair: ranks[pair[0]])
    vocabulary = {word: id for id, word in enumerate(special + words)}
    inner = tokenizers.Tokenizer(BPE(vocabulary, merges, ignore_merges=True))
    inner.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(tokenizers.Regex(config["pattern"]), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    inner.decoder = decoders.ByteLevel()
    inner.post_processor = processors.TemplateProcessing(
        "<s> $A", special_tokens=[("<s>", vocabulary["<s>"])]
    )
    inner.add_special_tokens(special)
    return inner
