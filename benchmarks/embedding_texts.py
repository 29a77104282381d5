"""The texts that embedding models are timed and checked on. None is in the calibration sample."""

import argparse
import inspect
import random
import re
import textwrap
from pydoc_data.topics import topics

from tokenizers import Tokenizer

# Model-written, in a dozen languages, with some texts that are hardly language at all.
OTHERS = (
    "La bibliothèque ferme à dix-huit heures, sauf le jeudi, où elle reste ouverte plus tard.",
    "Wie viel kostet eine Fahrkarte nach München, und wo muss ich umsteigen?",
    "El médico le recomendó descansar una semana y beber mucha agua.",
    "Il ponte è stato chiuso per lavori, quindi conviene passare dal centro.",
    "A reunião foi adiada para sexta-feira por causa da greve dos transportes.",
    "Pociąg do Krakowa odjeżdża z peronu trzeciego o ósmej rano.",
    "Yarın hava yağmurlu olacak, şemsiyeni yanına almayı unutma.",  # noqa: RUF001
    "Библиотека закрывается в шесть часов, поэтому книги лучше вернуть утром.",
    "Το μουσείο είναι κλειστό τις Δευτέρες και τις αργίες.",  # noqa: RUF001
    "تقع المكتبة بجانب محطة القطار وتفتح أبوابها في التاسعة صباحا.",
    "कल बारिश होने की संभावना है, इसलिए छाता साथ ले जाएँ।",
    "这家餐厅的饺子很有名，周末需要提前预订。",  # noqa: RUF001
    "駅までの道を教えていただけますか。",
    "내일 회의는 오후 세 시로 변경되었습니다.",
    *("", "a", "?", "hello", "weather tomorrow", "🙂🙂🙂", "404", "3.14159 2.71828 1.41421"),
    *("https://example.org/a?b=c&d=e", "ha " * 60, "-" * 80, "WHY IS THE PRINTER OFFLINE AGAIN"),
)


def _words() -> list[str]:
    """Of Python's language reference, which every installation has."""
    return re.sub(r"[-=*+|~]{3,}", " ", " ".join(topics.values())).split()


def mixed_lengths(tokenizer: Tokenizer, count: int, least: int, most: int) -> list[str]:
    """Prose, with lengths in tokens spread evenly over the range, in random order."""
    rng, words, texts = random.Random(0), _words(), []
    for index in range(count):
        start = rng.randrange(len(words) - most)
        text = " ".join(words[start : start + most])
        length = least + index * (most - least) // max(count - 1, 1)
        texts.append(text[: tokenizer.encode(text).offsets[length - 2][1]])
    rng.shuffle(texts)
    return texts


def code(count: int) -> list[str]:
    functions = inspect.getmembers(argparse.ArgumentParser, inspect.isfunction)
    return [textwrap.dedent(inspect.getsource(function))[:300] for _, function in functions[:count]]


def retrieval(queries: int, passages: int) -> tuple[list[str], list[str]]:
    """Passages of 30 words that don't overlap, and queries of 8 from anywhere."""
    rng, words = random.Random(0), _words()
    pieces = dict.fromkeys(" ".join(words[at : at + 30]) for at in range(0, len(words), 30))
    starts = rng.sample(range(len(words) - 8), queries)
    return [" ".join(words[at : at + 8]) for at in starts], rng.sample([*pieces], passages)
