"""What the loader asks of a model's files, whichever format they are in."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol

from warmline.inputs.chat_template import ChatTemplate
from warmline.inputs.tokenizer import Tokenizer
from warmline.models.family import Family
from warmline.models.pooling import PoolingConfig
from warmline.program.ops import Tensor
from warmline.program.program import Program
from warmline.weights.checkpoint import Checkpoint


class VisionSource(Protocol):
    """Files that may hold a vision tower: a model's folder, or a GGUF's mmproj."""

    def config(self) -> Mapping[str, Any]:
        """As config.json would have it, with its `vision_config`."""

    def processor_config(self) -> Mapping[str, Any]:
        """As preprocessor_config.json would have it."""

    def open_tower(self, tensors: Sequence[Tensor]) -> Checkpoint:
        """By the names that `models/vision/` gives them. A convolution is a matrix."""


class ModelSource(Protocol):
    """Everything is given in transformers' terms: its config fields, tensor names and layouts."""

    path: Path  # a folder or a file, from which another process can open the same model
    config_name: str  # what messages call its config

    def config(self) -> Mapping[str, Any]:
        """As config.json would have it."""

    def generation_config(self) -> Mapping[str, Any]:
        """As generation_config.json would have it: end tokens, and default sampling settings."""

    def pooling_config(self) -> PoolingConfig:
        """How texts become vectors or scores. With no modes and no task, the files don't say."""

    def tokenizer(self) -> Tokenizer: ...

    def chat_template(self, tokenizer: Tokenizer) -> ChatTemplate: ...

    def open_checkpoint(self, program: Program, family: Family) -> tuple[Program, Checkpoint]:
        """Checks the stored tensors against the program, which it returns under their names."""
