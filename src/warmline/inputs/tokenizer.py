"""The checkpoint's tokenizer, and the bytes that each token stands for."""

import json
import re
from collections.abc import Mapping
from functools import cached_property
from hashlib import sha256
from pathlib import Path
from typing import Any, NamedTuple

import tokenizers
from tokenizers.models import BPE

from warmline.errors import InputError, LoadError

# Byte-level vocabularies spell a printable byte as itself, and the rest as letters from U+0100 up.
_PRINTABLE = (*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100))
BYTE_OF_LETTER = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(0x100 + index): byte
    for index, byte in enumerate(byte for byte in range(256) if byte not in _PRINTABLE)
}
_FALLBACK_BYTE = re.compile("<0x([0-9A-F]{2})>")
# No real text has tokens this long on average, so longer text need not be tokenized.
MAX_CHARACTERS_PER_TOKEN = 128


class Frame(NamedTuple):
    """The special tokens that a tokenizer puts around one text, and around a pair."""

    single: tuple[list[int], ...]  # before and after
    pair: tuple[list[int], ...]  # before, between and after
    second_type: int | None  # how many of those between are of type 0; None if all tokens are


def special_tokens(tokenizer_config: Mapping[str, Any]) -> dict[str, str]:
    """From names such as `bos_token` to their text."""
    extra = tokenizer_config.get("extra_special_tokens")
    fields = {name: token for name, token in tokenizer_config.items() if name.endswith("_token")}
    fields |= extra if isinstance(extra, dict) else {}
    named = {
        name: token.get("content") if isinstance(token, dict) else token
        for name, token in fields.items()
    }
    return {name: token for name, token in named.items() if isinstance(token, str)}


class Tokenizer:
    def __init__(self, inner: Any, special: Mapping[str, str], definition: bytes) -> None:
        """`inner` is the library's tokenizer, or None for a model that takes only token ids.

        `definition` is any bytes that differ between tokenizers that give different ids.
        """
        self.is_present = inner is not None
        self.digest = sha256(definition).hexdigest() if self.is_present else ""
        self._inner = inner if self.is_present else tokenizers.Tokenizer(BPE())
        # A tokenizer saved after training may carry these.
        self._inner.no_truncation()
        self._inner.no_padding()
        self._added = self._inner.get_added_tokens_decoder()
        self.special_ids = frozenset(id for id, token in self._added.items() if token.special)
        self.special = special
        self.bos_id = self.id_of(special.get("bos_token"))
        decoder = self._inner.decoder
        self._decoders = decoder.__getstate__().decode() if decoder else ""
        self._bytes: dict[int, bytes] = {}

    @property
    def size(self) -> int:
        """Without the tokens that were added after training, which may have no embedding."""
        size: int = self._inner.get_vocab_size(with_added_tokens=False)
        return size

    def id_of(self, token: str | None) -> int | None:
        id: int | None = self._inner.token_to_id(token) if token else None
        return id

    def _encodings(self, texts: list[str], add_special_tokens: bool) -> list[Any]:
        if not self.is_present:
            raise InputError(
                "this model's tokenizer.json is missing, so it takes only token ids; "
                "transformers' AutoTokenizer writes that file with save_pretrained"
            )
        try:
            "".join(texts).encode()
        except UnicodeEncodeError as error:
            raise InputError(f"the text is not valid Unicode: {error}") from error
        # The batch call releases the GIL, so a long text does not stall the engine.
        return list(self._inner.encode_batch_fast(texts, add_special_tokens=add_special_tokens))

    def encode_batch(self, texts: list[str]) -> list[list[int]]:
        """Without special tokens."""
        return [encoding.ids for encoding in self._encodings(texts, False)]

    def start_of(self, text: str, tokens: int) -> str:
        """As much of it as that many tokens cover."""
        text = text[: MAX_CHARACTERS_PER_TOKEN * tokens]
        if len(self.encode(text, add_special_tokens=False)) <= tokens:
            return text
        return text[: self._inner.encode(text, add_special_tokens=False).offsets[tokens - 1][1]]

    @cached_property
    def frame(self) -> Frame:
        def around_texts(encoding: Any) -> tuple[list[int], ...]:
            parts: list[list[int]] = [[]]
            for id, text in zip(encoding.ids, encoding.sequence_ids, strict=True):
                if text is None:
                    parts[-1].append(id)
                elif text == len(parts) - 1:
                    parts.append([])
            return (*parts, [], [])

        pair = self._inner.encode("a", "b")
        between, second_type = around_texts(pair)[1], None
        if 1 in pair.type_ids and 1 in pair.sequence_ids:
            second_type = len(between) + pair.type_ids.index(1) - pair.sequence_ids.index(1)
        return Frame(around_texts(self._inner.encode("a"))[:2], around_texts(pair)[:3], second_type)

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        (encoding,) = self._encodings([text], add_special_tokens)
        ids: list[int] = encoding.ids
        # A chat template may have written the BOS token that the tokenizer adds too.
        doubled = ids[:2] == [self.bos_id] * 2 and encoding.special_tokens_mask[:2] == [1, 0]
        return ids[1:] if doubled else ids

    def encode_fragment(self, text: str) -> list[int]:
        """Tokens whose bytes are exactly the text's, without the space that some tokenizers add."""
        spelled = text.encode()
        for lead in ("", "\n"):
            ids = self.encode(lead + text, add_special_tokens=False)
            while ids and len(b"".join(map(self.token_bytes, ids[1:]))) >= len(spelled):
                del ids[0]
            if b"".join(map(self.token_bytes, ids)) == spelled:
                break
        return ids

    def agrees_with(self, other: "Tokenizer") -> bool:
        """On all but added tokens, which models of one family often name differently."""
        added = self._added.keys() | other._added.keys()
        ours, theirs = (t._inner.get_vocab(with_added_tokens=False) for t in (self, other))
        return all(id in added for _, id in ours.items() ^ theirs.items())

    def decode(self, ids: list[int]) -> str:
        text: str = self._inner.decode(ids, skip_special_tokens=False)
        return text

    def token_bytes(self, id: int) -> bytes:
        """As in the middle of a text. Empty for an id that only pads the vocabulary."""
        if id not in self._bytes:
            self._bytes[id] = self._spell(id)
        return self._bytes[id]

    def token_text(self, id: int) -> str:
        return self.token_bytes(id).decode(errors="replace")

    def _spell(self, id: int) -> bytes:
        token: str | None = self._inner.id_to_token(id)
        if token is None:
            return b""
        if '"ByteLevel"' in self._decoders:
            if id in self._added or not all(letter in BYTE_OF_LETTER for letter in token):
                return token.encode()
            return bytes(BYTE_OF_LETTER[letter] for letter in token)
        if '"ByteFallback"' in self._decoders and (byte := _FALLBACK_BYTE.fullmatch(token)):
            return bytes.fromhex(byte[1])
        # Decoders trim the space before a text's first word, so put another token first.
        decoder = self._inner.decoder
        text: str = decoder.decode(["a", token])[1:] if decoder else f" {token}"
        return text.encode()


def read_tokenizer(file: Path, special: Mapping[str, str]) -> Tokenizer:
    """From a tokenizer.json, which may be absent."""
    if not file.exists():
        return Tokenizer(None, special, b"")
    try:
        saved = file.read_bytes()
        inner = tokenizers.Tokenizer.from_str(saved.decode("utf-8-sig"))
    except Exception as error:  # the library raises no narrower type
        raise LoadError(f"{file} can't be read ({error}); download or copy it again") from error
    declared = _add_declared_tokens(inner, file, special)
    return Tokenizer(inner, special, saved + "".join(map(repr, declared)).encode())


def _add_declared_tokens(inner: Any, file: Path, special: Mapping[str, str]) -> list[Any]:
    """Adds the tokens that only tokenizer_config.json declares, and takes its flags for the rest.

    Unlike transformers, it gives no new id to a token that is only named: no weights would fit it.
    """
    beside = file.with_name("tokenizer_config.json")
    known = {token.content: token for token in inner.get_added_tokens_decoder().values()}
    try:
        config = json.loads(beside.read_bytes()) if beside.exists() else {}
        declared = config.get("added_tokens_decoder") or {}
        tokens = [tokenizers.AddedToken(**declared[id]) for id in sorted(declared, key=int)]
        tokens = [token for token in tokens if repr(token) != repr(known.get(token.content))]
        for token in tokens:
            token.special = token.special or token.content in special.values()
        taken = known.keys() | {token.content for token in tokens}
        listed = config.get("extra_special_tokens") or config.get("additional_special_tokens") or []
        tokens += [
            tokenizers.AddedToken(text, special=True)
            for text in (*special.values(), *(listed if isinstance(listed, list) else ()))
            if isinstance(text, str) and text not in taken and inner.token_to_id(text) is not None
        ]
    except (OSError, ValueError, TypeError, AttributeError) as error:
        raise LoadError(f"the tokens in {beside} can't be read: {error}") from error
    if tokens:
        inner.add_tokens(tokens)
    return tokens
