"""How a model marks its reasoning, and whether a reply has any."""

from dataclasses import dataclass, replace
from typing import Literal, Self

from warmline.inputs.grammar import Grammar, Spell, quote


@dataclass(frozen=True)
class Reasoning:
    state: Literal["never", "maybe", "begun"] = "never"  # at the start of the reply
    opener: str = "<think>"
    closer: str = "</think>"
    label: str = ""  # follows the opener

    @classmethod
    def of(cls, prompt: str, template: str, is_continued: bool) -> Self:
        style = cls(opener="<|channel>", closer="<channel|>", label="thought")  # Gemma 4's
        style = style if style.closer in template else cls()
        if prompt.rstrip().endswith(style.opener + style.label) and style.opener in template:
            return replace(style, state="begun")
        is_over = is_continued or prompt.rstrip().endswith(style.closer)
        return replace(
            style, state="maybe" if style.closer in template and not is_over else "never"
        )

    @property
    def markers(self) -> list[str]:
        return [] if self.state == "never" else [self.opener, self.closer]

    def before(self, answer: Grammar, spell: Spell) -> Grammar:
        """Leaves the reasoning free."""
        if self.state == "never":
            return answer
        end = spell(self.closer)
        # Text is matched lazily up to the marker. A special token ends it anyway.
        rule = f"thought{'[lazy]' if end == quote(self.closer) else ''}: /(.|\\n)*/ {end}"
        thought = "thought /\\n{1,2}/?"
        opening = thought if self.state == "begun" else f"({spell(self.opener)} {thought})?"
        return answer.inside(f"start: {opening} @inner\n{rule}")
