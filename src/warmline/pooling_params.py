"""The settings of `embed`, `score` and `classify`."""

from dataclasses import dataclass

from warmline.errors import InputError, check_choice, check_integer


@dataclass(frozen=True, kw_only=True)
class PoolingParams:
    """A field left at None follows the model's own files."""

    dimensions: int | None = None  # keeps a vector's first ones, for Matryoshka models
    normalize: bool | None = None  # scales a vector to length 1
    use_activation: bool | None = None  # False gives a classifier's or a reranker's raw logits
    prompt_name: str | None = None  # one of the model's prompts, such as "query"
    prompt: str | None = None  # or this text: a prefix, or a chat reranker's instruction
    truncate_prompt_tokens: int | None = None  # keeps a text's first tokens; -1 is as many as fit

    def __post_init__(self) -> None:
        if self.dimensions is not None:
            check_integer("dimensions", self.dimensions, 1)
        if self.truncate_prompt_tokens not in (None, -1):
            check_integer(
                "truncate_prompt_tokens, unless it is -1,", self.truncate_prompt_tokens, 1
            )
        for name in ("normalize", "use_activation"):
            check_choice(name, getattr(self, name), (None, True, False))
        for name in ("prompt_name", "prompt"):
            if not isinstance(getattr(self, name), str | None):
                raise InputError(f"{name} must be text, not {getattr(self, name)!r:.80}")
        if self.prompt is not None and self.prompt_name is not None:
            raise InputError("give prompt or prompt_name, not both")
