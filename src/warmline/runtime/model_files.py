"""The files of a model, and of the drafter and tokenizer that its options name."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from warmline.errors import LoadError
from warmline.models import read_family
from warmline.models.family import Config
from warmline.runtime.options import BUILT_IN_DRAFTERS, Options
from warmline.weights.sources.locate import Location, Preview, locate
from warmline.weights.sources.selection import select_drafter, select_model, select_tokenizer


@dataclass(frozen=True)
class ModelFiles:
    name: str  # as the user gave it
    model: Location
    drafter: Location | None
    tokenizer: Location | None

    @classmethod
    def find(cls, name: str | Path, options: Options) -> Self:
        """Fetches configs and tokenizers, but no weights."""
        is_dummy = options.load_format == "dummy"
        model = locate(name, select_model, options.revision, needs_weights=not is_dummy)
        if model.download and model.path.is_dir():  # spares fetching a header for every shard
            read_family(Config(model.open().config()))
        drafter = tokenizer = None
        if options.speculative_model not in BUILT_IN_DRAFTERS:
            try:
                drafter = locate(options.speculative_model, select_drafter)
            except LoadError as error:
                raise LoadError(
                    f"the drafter {options.speculative_model} can't be used: {error}"
                ) from error
        if options.tokenizer:
            tokenizer = locate(options.tokenizer, select_tokenizer)
        return cls(str(name), model.preview() if is_dummy else model, drafter, tokenizer)

    @property
    def needs_download(self) -> bool:
        return bool(self.model.download or (self.drafter and self.drafter.download))

    def preview(self) -> Self:
        """Enough to plan with, but not to run."""
        drafter = self.drafter and self.drafter.preview()
        return replace(self, model=self.model.preview(), drafter=drafter)

    @property
    def download_bytes(self) -> int:
        """Of the weights that a preview stands in for."""
        return sum(preview.size for preview in self._previews)

    def with_hub_names(self, message: str) -> str:
        """A preview's temporary folder would mean nothing to a user."""
        for preview in self._previews:
            message = message.replace(preview.folder.name, preview.repository)
        return message

    @property
    def _previews(self) -> list[Preview]:
        return [found.stand_in for found in (self.model, self.drafter) if found and found.stand_in]

    def downloaded(self) -> Self:
        drafter = self.drafter and self.drafter.downloaded()
        return replace(self, model=self.model.downloaded(), drafter=drafter)

    def pinned(self, options: Options) -> Options:
        """With `model.pinned`, these name the same files from any process on any host."""
        return replace(
            options,
            revision=None,
            speculative_model=self.drafter.pinned if self.drafter else options.speculative_model,
            tokenizer=self.tokenizer.pinned if self.tokenizer else None,
        )
