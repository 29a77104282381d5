"""The models that requests may name. A name is only ever compared with these, never opened."""

import asyncio
import difflib
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from warmline.errors import InputError
from warmline.runtime.loaded_model import LoadedModel
from warmline.runtime.options import Options
from warmline.server.failures import Failure
from warmline.weights.sources.inventory import StoredModel, plain_name, stored_models


@dataclass(eq=False)
class ServedModel:
    source: str  # as `LLM` takes it
    names: Sequence[str]
    options: Options
    keep_alive: float | None = None  # seconds; None for the server's
    loaded: LoadedModel | None = None
    context_length: int | None = None  # known once it has been loaded
    does_both: bool = False  # a decoder with pooling files, which is loaded to embed or to generate

    @property
    def name(self) -> str:
        return self.names[0]

    @property
    def adapter_names(self) -> Collection[str]:
        loaded = self.loaded
        return loaded.adapters.by_name if loaded else self.options.lora_modules or {}


class Choice(NamedTuple):
    """What a request's `model` stands for."""

    name: str  # to answer under
    base: ServedModel
    adapter: str | None = None


class Catalog:
    def __init__(self, models: Sequence[ServedModel], options: Options) -> None:
        """With no `models`, it follows what is on disk, and gives each the same `options`."""
        self.models = list(models)
        self._options, self._follows_disk = options, not models
        counts = Counter(choice.name for choice in self.choices())
        if repeated := [name for name, count in counts.items() if count > 1]:
            raise InputError(
                f"{repeated[0]!r} is the name of two models or adapters, so one can't have it"
            )
        if self._follows_disk:
            self._follow(stored_models())

    def choices(self) -> list[Choice]:
        """Each base model, then its adapters."""
        return [
            choice
            for model in self.models
            for choice in (
                *(Choice(name, model) for name in model.names),
                *(Choice(name, model, name) for name in model.adapter_names),
            )
        ]

    def get(self, name: str) -> Choice | None:
        """By its exact name, or else as Ollama's clients spell it."""
        for model in self.models:
            if name in model.names or name in model.adapter_names:
                return Choice(name, model, None if name in model.names else name)
        plain = plain_name(name)
        alike = (choice for choice in self.choices() if plain_name(choice.name) == plain)
        return next((choice._replace(name=name) for choice in alike), None)

    async def find(self, name: str | None) -> Choice:
        if not name and self.models and not (self._follows_disk and len(self.models) > 1):
            return Choice(self.models[0].name, self.models[0])
        if name and not self.get(name):
            await self.refresh()
        if name and (choice := self.get(name)):
            return choice
        names = [choice.name for choice in self.choices()]
        nearest = difflib.get_close_matches((name or "")[:200], names, n=5, cutoff=0)
        have = f"this server has {', '.join(map(repr, nearest)) or 'no models'}"
        if not name:
            raise Failure(400, f"name a model; {have}", param="model")
        message = f"the model {name!r:.200} does not exist; {have}"
        raise Failure(404, message, "model_not_found", "model")

    async def refresh(self) -> None:
        if self._follows_disk:
            self._follow(await asyncio.to_thread(stored_models))

    def add(self, stored: StoredModel) -> None:
        if stored.kind == "model" and not self.get(stored.name):
            self.models = [*self.models, ServedModel(stored.source, [stored.name], self._options)]

    def remove(self, model: ServedModel) -> None:
        self.models = [other for other in self.models if other is not model]

    def _follow(self, stored: list[StoredModel]) -> None:
        sources = {each.source for each in stored}
        self.models = [model for model in self.models if model.source in sources]
        for each in stored:
            self.add(each)
