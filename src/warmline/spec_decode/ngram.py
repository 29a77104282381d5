"""N-gram drafting (prompt lookup): copies what followed the last tokens earlier in the text.

It searches the caller's predicted output too.
"""

import operator
from bisect import bisect_right
from collections.abc import Iterable
from weakref import WeakKeyDictionary

from warmline.engine.sequence import Sequence
from warmline.spec_decode.drafter import Draft
from warmline.spec_decode.estimates import Confidence

# A draft token's confidence bucket is the longest of these n-gram lengths that matches before it.
_LENGTHS = (1, 2, 3, 4, 6, 9, 14, 24)
_RESUMED = len(_LENGTHS)  # one more bucket: a copy that goes on after an edited token
_PRIORS = (0.15, 0.3, 0.45, 0.6, 0.75, 0.85, 0.9, 0.95, 0.6)  # acceptance rates, by bucket
_COPYING = 6  # matching tokens, from which the model is taken to be copying


class NgramDrafter:
    def __init__(self) -> None:
        # A character a token, so that `rfind` does the searching.
        self._texts: WeakKeyDictionary[Sequence, str] = WeakKeyDictionary()
        # How far back the source of the last copy lay, in tokens.
        self._distances: WeakKeyDictionary[Sequence, int] = WeakKeyDictionary()

    def prior(self, confidence: Confidence) -> float:
        return 0.5 if confidence is None else _PRIORS[confidence]

    def extend_seconds(self, drafts: int) -> float:
        return 0

    def prefill_seconds(self, sequence: Sequence) -> float:
        return 0

    def extend(self, drafts: list[Draft]) -> None:
        for draft in drafts:
            text, predicted = self._text(draft.sequence)
            matched, start = _longest_match(text, predicted)
            resumed = self._resumed(draft.sequence, text, matched, start)
            if resumed:
                matched, start = _COPYING, resumed
            following = text[start : start + draft.room] if matched else ""
            if start < predicted:
                following = following[: predicted - start]
            else:  # a match that runs into the text's end goes on with what was just drafted
                following = (following * draft.room)[: draft.room]
            for index, token in enumerate(map(ord, following)):
                confidence = bisect_right(_LENGTHS, matched + index) - 1
                draft.add(token, _RESUMED if resumed and not index else confidence)
                if token in draft.sequence.stop_tokens:
                    break
            draft.room = 0

    def _resumed(self, sequence: Sequence, text: str, matched: int, start: int) -> int:
        """Where the last copy goes on, if all but a token or two still agree with it; or 0."""
        if matched >= _COPYING:
            self._distances[sequence] = len(text) - start
        elif distance := self._distances.get(sequence):
            source = reversed(text[:-distance][-_COPYING - 2 :])
            if sum(map(operator.eq, reversed(text), source)) >= _COPYING:
                return len(text) - distance
        return 0

    def _text(self, sequence: Sequence) -> tuple[str, int]:
        """The text to search: the prompt's end, the prediction, then the sequence's tokens.

        Also returns the index at which those tokens start.
        """
        length = sequence.settings.prompt_length
        lead = (
            sequence.tokens[max(0, length - _LENGTHS[-1]) : length] if sequence.prediction else ()
        )
        predicted = len(lead) + len(sequence.prediction)
        text = self._texts.get(sequence) or _spell([*lead, *sequence.prediction])
        text = self._texts[sequence] = text + _spell(sequence.tokens[len(text) - predicted :])
        return text, predicted


def _longest_match(text: str, predicted: int) -> tuple[int, int]:
    """The length of the longest suffix that occurs earlier, and the index after that occurrence."""
    found = (0, 0)
    for length in _LENGTHS:
        ending = text[-length:]
        at = text.rfind(ending, 0, max(predicted - 1, 0))
        at = at if at >= 0 else text.rfind(ending, predicted, -1)
        if at < 0 or length > len(text) - predicted:
            break
        found = (length, at + length)
    return found


def _spell(tokens: Iterable[int]) -> str:
    # Past the last code point, which no vocabulary reaches, drafts would only be wrong.
    return "".join([chr(token % 0x110000) for token in tokens])
