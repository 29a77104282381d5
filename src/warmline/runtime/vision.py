"""A model's vision tower, planned but not loaded, and the places of images in its prompts."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from hashlib import sha256
from pathlib import Path
from typing import Any

import numpy as np

from warmline.errors import InputError, LoadError
from warmline.inputs.images import ImageChecker, ImageFile
from warmline.inputs.prompt_image import PromptImage
from warmline.inputs.tokenizer import Tokenizer
from warmline.models.family import Config
from warmline.models.vision import TOWERS
from warmline.models.vision.tower import Floats
from warmline.program.ops import Module
from warmline.program.vision import Tile
from warmline.weights.checkpoint import Checkpoint, RandomCheckpoint
from warmline.weights.network import Network
from warmline.weights.precision import PrecisionConfig, matches, plan_precision
from warmline.weights.sources.source import VisionSource

PREPROCESSING_VERSION = 1  # raise it with any change to the pixels that a tower is given


class Vision:
    def __init__(
        self,
        source: VisionSource,
        text: Config,
        tokenizer: Tokenizer,
        precision: PrecisionConfig,
        overrides: Mapping[str, Any],
        is_dummy: bool,
    ) -> None:
        """Raises a LoadError if the model can't see. `overrides` are for the image processor."""
        model = Config(source.config())
        if not model.get("vision_config"):
            raise LoadError("it has no vision tower")
        if (family := TOWERS.get(str(model.get("model_type")))) is None:
            raise model.refuse("model_type", f"the towers that run are {', '.join(TOWERS)}")
        processor = family.overridden(source.processor_config(), overrides)
        self.tower = tower = family(model, text, processor)
        if tower.spare_token and tokenizer.id_of(tower.token) is None:
            tower.token = tower.spare_token
        if (token := tokenizer.id_of(tower.token)) is None:
            raise LoadError(f"its tokenizer has no {tower.token}")
        self._token, program = token, tower.trace()
        tensors = [*program.tensors, *filter(None, [tower.position_table])]
        checkpoint: Checkpoint = RandomCheckpoint() if is_dummy else source.open_tower(tensors)
        plan = plan_precision(
            program.modules, checkpoint, _for_tower(precision, program.modules), tower.keep_in_fp32
        )
        self.network = Network(Path(), (program,), checkpoint, plan)
        self.checker = ImageChecker()
        self.max_bidirectional_tokens = 2**31  # that one step can compute together

    def without_own(self, precision: PrecisionConfig, text: Sequence[Module]) -> PrecisionConfig:
        """For the text model: less the patterns that only the tower's modules match."""
        own = self.network.modules
        kept = (o for o in precision.overrides if _matches(o[0], text) or not _matches(o[0], own))
        return replace(precision, overrides=tuple(kept))

    def expand(self, text: str, images: Sequence[ImageFile]) -> str:
        """Puts each image's tokens in place of its placeholder."""
        first, *rest = text.split(self.tower.placeholder)
        if len(rest) != len(images):
            raise InputError(
                f"there are {len(images)} images, but the prompt has {len(rest)} places for one, "
                f"which this model writes as {self.tower.placeholder}"
            )
        texts = (self.tower.layout(*image.size).text for image in images)
        return first + "".join(own + after for own, after in zip(texts, rest, strict=True))

    def has_places(self, tokens: list[int], images: Sequence[ImageFile]) -> bool:
        wanted = sum(self.tower.layout(*image.size).tokens for image in images)
        return tokens.count(self._token) == wanted

    def locate(self, tokens: list[int], images: Sequence[ImageFile]) -> tuple[PromptImage, ...]:
        """In the tokens of an expanded text."""
        tower, found = self.tower, np.flatnonzero(np.array(tokens) == self._token)
        layouts = [tower.layout(*image.size) for image in images]
        counts = [layout.tokens for layout in layouts]
        if len(found) != sum(counts):
            raise InputError(
                f"the images take {sum(counts):,} of the token {tower.token}, but the prompt has "
                f"{len(found):,}; beside an image, its text can't have that token"
            )
        if tower.is_bidirectional and max(counts) > self.max_bidirectional_tokens:
            raise InputError(
                f"this model reads an image's {max(counts):,} tokens in one step, which holds only "
                f"{self.max_bidirectional_tokens:,}; raise max_num_batched_tokens or "
                "kv_cache_memory_bytes"
            )
        each = np.split(found, np.cumsum(counts)[:-1])
        return tuple(
            PromptImage(
                digest=self._identity + image.digest,
                positions=positions,
                width=self.network.programs[0].result.width,
                token=self._token if tower.stand_in_token is None else tower.stand_in_token,
                grid=layout.grid,
                is_bidirectional=tower.is_bidirectional,
                tiles=partial(self._tiles, image),
            )
            for image, layout, positions in zip(images, layouts, each, strict=True)
        )

    def _tiles(self, image: ImageFile) -> list[Tile]:
        return self.tower.tiles(image.decode(), lambda: self._position_table)

    @cached_property
    def _position_table(self) -> Floats:
        assert self.tower.position_table
        return self.network.checkpoint.read(self.tower.position_table)

    @cached_property
    def _identity(self) -> bytes:
        """Of all but an image that decides its embeddings. It reads no weight."""
        network, tower = self.network, self.tower
        weights = (network.checkpoint.stamp, network.programs[0].ops, dict(network.precision))
        settings = (PREPROCESSING_VERSION, tower.config.fields, tower.processor.fields)
        return sha256(repr((weights, settings)).encode()).digest()


def _for_tower(precision: PrecisionConfig, modules: Sequence[Module]) -> PrecisionConfig:
    """A tower is bound by multiplying, so 4 bits would cost accuracy and gain no speed."""
    overrides = tuple(each for each in precision.overrides if _matches(each[0], modules))
    return replace(precision, dtype=precision.dtype.replace("int4", "int8"), overrides=overrides)


def _matches(pattern: str, modules: Sequence[Module]) -> bool:
    return any(matches(str(pattern), module.name) for module in modules)
