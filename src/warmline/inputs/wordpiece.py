"""BERT's tokenizer, for checkpoints that have only its vocabulary: vocab.txt, or a GGUF's."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import AddedToken, decoders, normalizers, pre_tokenizers, processors
from tokenizers.models import WordPiece

from warmline.errors import LoadError
from warmline.inputs.tokenizer import Tokenizer, special_tokens

_SPECIAL = {f"{name}_token": f"[{name.upper()}]" for name in ("unk", "cls", "sep", "pad", "mask")}


def wordpiece(
    ids: Mapping[str, int], special: Mapping[str, str], settings: Mapping[str, Any]
) -> Any:
    """`special` and `settings` have the names of tokenizer_config.json."""
    special = _SPECIAL | dict(special)
    unknown, first, separator = (special[f"{name}_token"] for name in ("unk", "cls", "sep"))
    if missing := [token for token in (unknown, first, separator) if token not in ids]:
        raise LoadError(f"the WordPiece vocabulary lacks the token {missing[0]:.80}")
    inner = tokenizers.Tokenizer(WordPiece(dict(ids), unk_token=unknown))
    strips_accents = settings.get("strip_accents")
    inner.normalizer = normalizers.BertNormalizer(
        handle_chinese_chars=bool(settings.get("tokenize_chinese_chars", True)),
        strip_accents=None if strips_accents is None else bool(strips_accents),
        lowercase=bool(settings.get("do_lower_case", True)),
    )
    inner.pre_tokenizer, inner.decoder = pre_tokenizers.BertPreTokenizer(), decoders.WordPiece()
    inner.post_processor = processors.BertProcessing(
        (separator, ids[separator]), (first, ids[first])
    )
    known = [token for token in dict.fromkeys(special.values()) if token in ids]
    inner.add_tokens([AddedToken(token, special=True, normalized=False) for token in known])
    return inner


def read_wordpiece(file: Path, tokenizer_config: Mapping[str, Any]) -> Tokenizer:
    kind = str(tokenizer_config.get("tokenizer_class", "BertTokenizer")).removesuffix("Fast")
    if kind not in ("BertTokenizer", "DistilBertTokenizer", "MPNetTokenizer", "ElectraTokenizer"):
        return Tokenizer(None, {}, b"")  # such as Japanese BERT's, which splits words its own way
    try:
        lines = file.read_text("utf-8-sig").removesuffix("\n").split("\n")
    except (OSError, UnicodeError) as error:
        raise LoadError(f"{file} can't be read ({error}); download or copy it again") from error
    special = special_tokens(tokenizer_config)
    inner = wordpiece({token: id for id, token in enumerate(lines)}, special, tokenizer_config)
    return Tokenizer(inner, special, repr((lines, tokenizer_config)).encode())
