"""How each byte-level vocabulary splits text before merging, by its `tokenizer.ggml.pre`.

A GGUF holds only the rule's name. These are the rules of the original tokenizer.json files.
"""

from dataclasses import dataclass, replace
from types import MappingProxyType


@dataclass(frozen=True)
class PreTokenizer:
    patterns: tuple[str, ...]  # each splits the pieces that the one before it left
    ignores_merges: bool = False  # a piece that is itself a token is taken whole
    # These two hold where the file does not say.
    is_nfc: bool = False
    adds_bos: bool = False


_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_DIGIT, _THREE_DIGITS = r"\p{N}", r"\p{N}{1,3}"


def _like_gpt4(number: str, letter: str = r"\p{L}") -> tuple[str]:
    return (
        rf"{_CONTRACTION}|{_LEAD}[{letter}]+|{number}| ?[^\s{letter}\p{{N}}]+[\r\n]*|{_SPACES}",
    )


def _like_gpt4o(number: str, ending: str = "") -> tuple[str]:
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{ending}|{_LEAD}{_UPPER}+{_LOWER}*{ending}"
    return (rf"{words}|{number}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}",)


_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_GPT4 = PreTokenizer(_like_gpt4(_THREE_DIGITS))
_CJK = "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+"
# DeepSeek lists the letters that have a case, as Unicode 12 had them, but for a few blocks.
_CASED = r"[\p{Lu}\p{Ll}\p{Lt}&&[^\x{10D0}-\x{10FF}\x{1D400}-\x{1D7FF}\x{16E40}-\x{16E7F}]]"
_DEEPSEEK = (
    r"[\r\n]",
    rf"\s?{_CASED}+",
    "\\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-\u3002]+",
    r"\s+$",
    _CJK,
    _DIGIT,
)
_DEEPSEEK_V3 = (
    _THREE_DIGITS,
    "[\u4e00-\u9fa5\u3040-\u30ff]+",
    r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|"
    + _SPACES,
)

_RULES = {
    "gpt-2 phi-2 roberta-bpe granite-docling": PreTokenizer((_GPT2,)),
    "olmo mpt modern-bert": PreTokenizer((_GPT2,), is_nfc=True),
    "smollm starcoder refact": PreTokenizer((_DIGIT, _GPT2)),
    "dbrx chatglm-bpe": _GPT4,
    "glm4 smaug-bpe": replace(_GPT4, ignores_merges=True),
    "llama-bpe llama3 llama-v3 lfm2": replace(_GPT4, ignores_merges=True, adds_bos=True),
    "qwen2 deepseek-r1-qwen": PreTokenizer(_like_gpt4(_DIGIT), is_nfc=True),
    "qwen35": PreTokenizer(_like_gpt4(_DIGIT, r"\p{L}\p{M}")),
    "tekken pixtral": PreTokenizer(_like_gpt4o(_DIGIT), ignores_merges=True, adds_bos=True),
    "gpt-4o": PreTokenizer(_like_gpt4o(_THREE_DIGITS, f"{_CONTRACTION}?"), ignores_merges=True),
    "deepseek-llm": PreTokenizer(_DEEPSEEK),
    "deepseek-coder": PreTokenizer((r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _CJK, _DIGIT)),
    "deepseek-v3": PreTokenizer(_DEEPSEEK_V3),
}
PRE_TOKENIZERS = MappingProxyType(
    {name: rule for names, rule in _RULES.items() for name in names.split()}
)
