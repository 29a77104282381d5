"""Rebuilds a model's tokenizer from the vocabulary in its GGUF, and finds its end tokens."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any

import tokenizers
from tokenizers import AddedToken, Regex, decoders, normalizers, pre_tokenizers, processors
from tokenizers.models import BPE, Unigram

from warmline.errors import LoadError
from warmline.inputs.tokenizer import Tokenizer
from warmline.inputs.wordpiece import wordpiece
from warmline.weights.sources.gguf.pre_tokenizers import PRE_TOKENIZERS

NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED, BYTE = range(1, 7)  # a token's type

_PREFIX = "tokenizer.ggml."
_SPACE = "\u2581"  # as SentencePiece writes it
_SPECIAL = {  # transformers' names for special tokens, and the keys that may hold their ids
    "bos": ("bos",),
    "eos": ("eos",),
    "eot": ("eot",),
    "eom": ("eom",),
    "unk": ("unknown", "unk"),
    "pad": ("padding",),
    "sep": ("seperator",),  # as GGUF spells it
    "mask": ("mask",),
    "fim_prefix": ("fim_pre", "prefix"),
    "fim_suffix": ("fim_suf", "suffix"),
    "fim_middle": ("fim_mid", "middle"),
}
# generation_config.json may list several end tokens, but the converter keeps only one.
_ENDS = (
    *("<|endoftext|>", "<|end_of_text|>", "<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|end|>"),
    *("<end_of_turn>", "<turn|>", "<|tool_response>", "<eos>", "<|return|>", "<|call|>"),
)
_GLM_ENDS = ("<|user|>", "<|observation|>")
# Each changes the text before it is split, and is supported in one kind of tokenizer.
_NORMALIZERS = {
    **dict.fromkeys(("normalizer.lowercase", "normalizer.strip_accents"), "bert"),
    **dict.fromkeys(("precompiled_charsmap", "remove_extra_whitespaces"), "t5"),
}


class Vocabulary:
    def __init__(
        self, metadata: Mapping[str, Any], size: int | None = None, default_rule: str = ""
    ) -> None:
        """Tokens past `size` have no embedding; Ollama lists some, for images."""
        self._keys = {k.removeprefix(_PREFIX): v for k, v in metadata.items() if _PREFIX in k}
        self._architecture, self._default_rule = metadata.get("general.architecture"), default_rule
        if self._architecture == "gemma4":  # it needs one, though the first files say otherwise
            self._keys["add_bos_token"] = True
        self._tokens: list[str] = self._list("tokens", str)[:size]
        self._types: list[int] = self._list("token_type", int) or [NORMAL] * len(self._tokens)
        if len(self._types) < len(self._tokens):
            raise LoadError(f"the GGUF's {_PREFIX}token_type is shorter than its list of tokens")

    def end_tokens(self) -> list[int]:
        named = (self._special_ids.get(name) for name in ("eos", "eot", "eom"))
        known = {text: self._ids[text] for text in _ENDS if text in self._ids}
        if "<|return|>" in known:  # in the harmony format, a reply is several messages
            known.pop("<|end|>", None)
        if "[gMASK]" in self._ids:  # GLM ends its turn by starting the next one
            known |= {text: self._ids[text] for text in _GLM_ENDS if text in self._ids}
        listed = self._list("eos_token_ids", int)  # Ollama's
        return sorted({id for id in (*named, *listed, *known.values()) if id is not None})

    def tokenizer(self) -> Tokenizer:
        model = self._keys.get("model", "none")
        if model in ("none", "no_vocab"):
            return Tokenizer(None, {}, b"")
        unsupported = (key for key, kind in _NORMALIZERS.items() if kind != model)
        if key := next(filter(self._keys.get, unsupported), None):
            raise LoadError(f"the GGUF sets {_PREFIX}{key}, which is not supported")
        merges, adds_bos = self._list("merges", str), True
        if "gemma4" in (model, self._keys.get("pre")):
            inner = self._sentencepiece(_pairs(merges), has_space_prefix=False)
        elif model == "llama":
            is_gemma = str(self._architecture).startswith("gemma")  # Ollama's files don't say
            inner = self._sentencepiece(self._merges_by_score(), has_space_prefix=not is_gemma)
        elif model == "gpt2":
            inner, adds_bos = self._byte_level(_pairs(merges))
        elif model == "bert":
            inner = self._wordpiece()
        elif model == "t5":
            inner = self._unigram()
        else:
            raise LoadError(
                f"the GGUF's tokenizer is of the kind {model!r:.80}; "
                "the supported ones are gpt2, llama, gemma4, bert and t5"
            )
        if model != "bert":
            strips = model == "llama" and self._architecture == "phi3"
            inner.add_tokens(self._added_tokens(strips))
            inner.post_processor = self._post_processor(adds_bos, adds_eos=model == "t5")
        special = {f"{name}_token": self._tokens[id] for name, id in self._special_ids.items()}
        settings = [item for item in sorted(self._keys.items()) if not isinstance(item[1], list)]
        definition = "\n".join([repr((settings, self._types)), *self._tokens, *merges])
        return Tokenizer(inner, special, definition.encode())

    def _byte_level(self, merges: list[tuple[str, ...]]) -> tuple[Any, bool]:
        name = str(self._keys.get("pre") or "default")
        if name == "default":  # which early Llama 3 files have
            is_llama3 = self._ids.get("<|eot_id|>") == 128009
            name = self._default_rule or ("llama-bpe" if is_llama3 else name)
        if name == "refact" and "<|start_of_role|>" in self._ids:
            name = "gpt-2"  # the converter takes Granite 3's rule for Refact's, which splits digits
        if (rule := PRE_TOKENIZERS.get(name)) is None:
            raise LoadError(
                f"the GGUF's rule for splitting text ({_PREFIX}pre) is {name!r:.80}, which is not "
                "known; name the original model as `tokenizer`"
            )
        inner = self._bpe(merges, ignore_merges=rule.ignores_merges)
        if self._keys.get("normalizer.nfc", rule.is_nfc):
            inner.normalizer = normalizers.NFC()
        splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in rule.patterns]
        as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        inner.pre_tokenizer = pre_tokenizers.Sequence([*splits, as_bytes])
        inner.decoder = decoders.ByteLevel()
        return inner, rule.adds_bos

    def _sentencepiece(self, merges: list[tuple[str, ...]], has_space_prefix: bool) -> Any:
        unknown = self._tokens[self._types.index(UNKNOWN)] if UNKNOWN in self._types else None
        inner = self._bpe(merges, unk_token=unknown, fuse_unk=True, byte_fallback=True)
        # Mistral's tokenizers that have [INST] put no space after a special token.
        usual = "first" if "[INST]" in self._ids else "always"
        scheme = self._keys.get("metaspace.prepend_scheme", usual)
        if not self._keys.get("add_space_prefix", has_space_prefix):
            scheme = "never"
        if scheme == "first":
            inner.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
        else:
            prefix = [normalizers.Prepend(_SPACE)] * (scheme == "always")
            inner.normalizer = normalizers.Sequence([*prefix, normalizers.Replace(" ", _SPACE)])
        steps = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
        inner.decoder = decoders.Sequence(steps + [decoders.Strip(" ", 1)] * (scheme != "never"))
        return inner

    def _wordpiece(self) -> Any:
        """The converter marks the pieces that start a word, where BERT marks the others."""

        def spelled(text: str, id: int) -> str:
            if text.startswith(_SPACE):
                return text[1:]
            is_special = self._types[id] != NORMAL or text[0] + text[-1] == "[]"
            return text if is_special else f"##{text}"

        ids = {spelled(text, id): id for text, id in self._ids.items()}
        texts, named = {id: text for text, id in ids.items()}, self._special_ids
        roles = {"cls": "bos", "sep": "sep", "unk": "unk", "pad": "pad", "mask": "mask"}
        special = {f"{a}_token": texts[named[b]] for a, b in roles.items() if named.get(b) in texts}
        settings = {
            "do_lower_case": self._keys.get("normalizer.lowercase", True),
            "strip_accents": self._keys.get("normalizer.strip_accents"),
        }
        return wordpiece(ids, special, settings)

    def _unigram(self) -> Any:
        """SentencePiece's other algorithm, as XLM-RoBERTa has it."""
        unknown = self._types.index(UNKNOWN) if UNKNOWN in self._types else None
        pieces = zip(self._tokens, map(float, self._scores()), strict=False)
        try:
            inner = tokenizers.Tokenizer(Unigram([*pieces], unknown))
            if rules := self._list("precompiled_charsmap", int):
                inner.normalizer = normalizers.Precompiled(bytes(byte & 255 for byte in rules))
        except Exception as error:  # the library raises no narrower type
            raise LoadError(f"the GGUF's tokenizer can't be built: {error!s:.200}") from error
        splits = [pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace()]
        inner.pre_tokenizer, inner.decoder = pre_tokenizers.Sequence(splits), decoders.Metaspace()
        return inner

    def _scores(self) -> list[Any]:
        if len(scores := self._list("scores", float, int)) < len(self._tokens):
            raise LoadError(f"the GGUF's {_PREFIX}scores is shorter than its list of tokens")
        return scores

    def _merges_by_score(self) -> list[tuple[str, ...]]:
        """SentencePiece joins the neighbours whose joined piece scores highest, however it splits.

        Among equal scores it takes the leftmost pair, so a longer left part goes first.
        """
        scores = self._scores()
        pieces = {t: scores[id] for t, id in self._ids.items() if self._types[id] == NORMAL}
        if len(set(pieces.values())) == 1:
            # Converted from tokenizer.json, which has no scores. Runs of spaces are merged last.
            pieces = {t: -self._ids[t] if t.strip(_SPACE) else -1e9 for t in pieces}
        ranked = sorted(
            (-score, -cut, -len(piece), piece)
            for piece, score in pieces.items()
            for cut in range(1, min(len(piece), 256))
            if piece[:cut] in pieces and piece[cut:] in pieces
        )
        return [(piece[:-back], piece[-back:]) for _, back, _, piece in ranked]

    def _bpe(self, merges: list[Any], **options: Any) -> Any:
        try:
            return tokenizers.Tokenizer(BPE(self._ids, merges, **options))
        except Exception as error:  # the library raises no narrower type
            raise LoadError(f"the GGUF's merges don't fit its tokens: {error!s:.200}") from error

    def _added_tokens(self, strips: bool) -> list[Any]:
        """Matched whole, before the text is split. Phi-3's take the whitespace after them too."""
        ends, types = set(self.end_tokens()), self._types
        whole = {UNKNOWN, CONTROL, USER_DEFINED}
        return [
            AddedToken(
                text,
                special=types[id] != USER_DEFINED or id in ends,
                normalized=False,
                rstrip=strips and text not in ("<unk>", "<s>", "<|endoftext|>"),
            )
            for text, id in self._ids.items()
            if types[id] in whole or id in ends
        ]

    def _post_processor(self, adds_bos: bool, adds_eos: bool) -> Any:
        added = {
            name: self._special_ids[name]
            for name, default in (("bos", adds_bos), ("eos", adds_eos))
            if self._keys.get(f"add_{name}_token", default) and name in self._special_ids
        }
        single = [part for part in ("bos", "$A", "eos") if part == "$A" or part in added]
        end = ["eos"] * ("eos" in added)
        is_doubled = end and self._tokens[added["eos"]] == "</s>"  # as RoBERTa parts a pair
        pair = [*single, *(end if is_doubled else ()), "$B", *end]
        return processors.TemplateProcessing(single, pair, special_tokens=[*added.items()])

    @cached_property
    def _ids(self) -> dict[str, int]:
        """Without the placeholders that pad the vocabulary to the embedding's size."""
        listed = enumerate(zip(self._tokens, self._types, strict=False))
        return {text: id for id, (text, kind) in listed if kind != UNUSED and text}

    @cached_property
    def _special_ids(self) -> dict[str, int]:
        found = (
            (name, self._keys.get(f"{key}_token_id"))
            for name, keys in _SPECIAL.items()
            for key in reversed(keys)
        )
        return {name: id for name, id in found if type(id) is int and 0 <= id < len(self._tokens)}

    def _list(self, key: str, *kinds: type) -> list[Any]:
        values = self._keys.get(key, [])
        if not isinstance(values, list) or (values and type(values[0]) not in kinds):
            raise LoadError(f"the GGUF's {_PREFIX}{key} must be a list of {kinds[0].__name__}")
        return values


def _pairs(merges: list[str]) -> list[tuple[str, ...]]:
    return [*map(tuple, map(str.split, merges, [" "] * len(merges)))]
