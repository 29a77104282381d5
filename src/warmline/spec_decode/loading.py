"""Reads a draft model or a head, and checks it against its target."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from types import MappingProxyType

from warmline.errors import InputError, LoadError
from warmline.inputs.tokenizer import Tokenizer
from warmline.models import read_family
from warmline.models.family import Config
from warmline.program.ops import Tensor, Value
from warmline.program.program import Program
from warmline.spec_decode.head_files import drafter_tensors
from warmline.spec_decode.heads import eagle, eagle3, medusa, mlp_speculator, mtp
from warmline.spec_decode.heads.head import HeadSource
from warmline.spec_decode.resized_checkpoint import ResizedCheckpoint
from warmline.weights.checkpoint import Checkpoint
from warmline.weights.fused import Unfuser
from warmline.weights.network import Network
from warmline.weights.precision import PrecisionConfig, plan_precision
from warmline.weights.sources.files import read_json
from warmline.weights.sources.folder import FolderSource, stored_naming
from warmline.weights.sources.gguf.source import GGUFSource
from warmline.weights.sources.safetensors import (
    SafetensorsCheckpoint,
)
from warmline.weights.sources.source import ModelSource

# EAGLE-3 has all the tensors that EAGLE is known by, so it comes first.
HEADS = MappingProxyType(
    {
        "eagle3": eagle3,
        "eagle": eagle,
        "medusa": medusa,
        "mlp_speculator": mlp_speculator,
        "mtp": mtp,
    }
)
UNLIMITED = 2**31
MOST_PADDING = 512  # by which the sizes of one vocabulary differ

_PREFIX = re.compile(r"^(model|speculator|medusa_heads?)\.")
_NOT_WEIGHTS = re.compile(r"d2t|t2d|token_map|verifier_.*|.*\.inv_freq")


@dataclass(frozen=True)
class SpeculativeConfig:
    model: str | Path  # ngram, none, mtp, or a draft model or head
    num_speculative_tokens: int | None  # None to choose for each step
    precision: PrecisionConfig
    folder: Path  # for safetensors copies of pickled heads


@dataclass(frozen=True)
class DraftNetwork:
    kind: str
    network: Network
    reads: Mapping[str, Value] = field(default_factory=dict)  # the target's hidden states, by store
    max_draft_tokens: int = UNLIMITED
    positions: int = UNLIMITED


def read_drafter(
    speculative: SpeculativeConfig, path: Path, target: Network, tokenizer: Tokenizer
) -> DraftNetwork:
    """`path` is the drafter's folder or GGUF. For MTP it is the target's own."""
    reader = _DrafterReader(speculative, path, target, tokenizer)
    try:
        return reader.from_folder() if path.is_dir() else reader.from_gguf()
    except InputError as error:
        raise LoadError(f"the drafter {speculative.model} can't be used: {error}") from error


@dataclass(frozen=True)
class _DrafterReader:
    config: SpeculativeConfig
    path: Path
    target: Network
    tokenizer: Tokenizer  # the target's

    def from_folder(self) -> DraftNetwork:
        tensors, is_mtp = drafter_tensors(self.path, self.config.folder), self.config.model == "mtp"
        named = {
            _PREFIX.sub("", n).replace("midlayer.", "layers.0."): t for n, t in tensors.items()
        }
        named = mtp.with_qwen_names(named)
        # A model that has a head of its own is still a draft model for another.
        named = {n: t for n, t in named.items() if n.startswith("mtp.") == is_mtp}
        if is_mtp and not named:
            raise LoadError("this model's checkpoint has no mtp tensors")
        config = Config(read_json(self.path / "config.json"))
        source = HeadSource(config, named, self.target.programs[0])
        if not (kind := next((kind for kind, head in HEADS.items() if head.is_in(source)), None)):
            return self._model(FolderSource(self.path, tensors), stored_naming(tensors))

        def open_checkpoint(declared: list[Tensor]) -> Checkpoint:
            unfuser = Unfuser(declared, lambda tensor: tensor.name in named)
            used = {tensor.name for tensor in unfuser.stored}
            has_copies = config.flag("tie_weights", False)
            for name in () if has_copies else named:
                if name not in used and not _NOT_WEIGHTS.fullmatch(name):
                    raise LoadError(
                        f"its layout is not known: {kind} has no place for the tensor {name}"
                    )
            return unfuser.wrap(SafetensorsCheckpoint(self.path, named, unfuser.stored, ""))

        return self._head(kind, source, open_checkpoint)

    def from_gguf(self) -> DraftNetwork:
        file = GGUFSource(self.path)
        if self.config.model != "mtp" and not file.is_mtp_alone:
            return self._model(file, rename=str)
        source = HeadSource(Config(file.config()), file.mtp_tensors(), self.target.programs[0])
        if not mtp.is_in(source):
            raise LoadError(
                "this GGUF has no MTP layer; if its publisher has one apart, as mtp-NAME.gguf, "
                "give that file as speculative_model"
            )
        return self._head("mtp", source, file.open_mtp)

    def _head(
        self, kind: str, source: HeadSource, open_checkpoint: Callable[[list[Tensor]], Checkpoint]
    ) -> DraftNetwork:
        head, target = HEADS[kind].trace(source), self.target
        if size := eagle.layer_config(source).get("vocab_size"):
            _check_vocabulary(size, target.programs[0])
        network = Network(
            self.path, tuple(head.programs), target.checkpoint, {}, frozenset(source.borrowed), True
        )
        modules = network.modules
        checkpoint = open_checkpoint([t for m in modules for t in (*m.weights, *m.biases)])
        routers = ("mlp.gate", "shared_expert_gate")
        own = plan_precision(modules, checkpoint, self.config.precision, routers)
        precision = MappingProxyType({**target.precision, **own})
        network = replace(network, checkpoint=checkpoint, precision=precision)
        most = UNLIMITED if head.repeats_last else len(head.programs)
        return DraftNetwork(kind, network, head.reads, most)

    def _model(self, source: ModelSource, rename: Callable[[str], str]) -> DraftNetwork:
        """`rename` gives the names that the source has for a program's tensors."""
        try:
            family, config = read_family(Config(source.config()))
        except LoadError as error:
            raise LoadError(
                f"its layout is not that of {', '.join(HEADS)} or a model: {error}"
            ) from error
        own, target = source.tokenizer(), self.target.programs[0]
        if own.is_present and self.tokenizer.is_present and not own.agrees_with(self.tokenizer):
            raise LoadError("it has another tokenizer than the model")
        stored = family.trace(config)
        if not own.is_present:
            _check_vocabulary(stored.logits.width, target)
        stored, checkpoint = source.open_checkpoint(stored, family)
        # The same tokenizer may be padded to another size.
        program = family.trace(Config({**config.fields, "vocab_size": target.logits.width}))
        # It may prefill long after the target, when the sliding-window blocks have been released.
        program = program.renamed(rename).with_full_kv_cache()
        checkpoint = ResizedCheckpoint(checkpoint, stored)
        dtypes = self.config.precision
        precision = plan_precision(program.modules, checkpoint, dtypes, family.keep_in_fp32)
        positions = min((table.shape[0] for table in program.position_tables), default=UNLIMITED)
        network = Network(self.path, (program,), checkpoint, precision)
        return DraftNetwork("model", network, positions=positions)


def _check_vocabulary(size: object, target: Program) -> None:
    """Where there is no tokenizer to compare."""
    if not isinstance(size, int) or abs(size - target.logits.width) > MOST_PADDING:
        raise LoadError(f"it is for another tokenizer, of {size!r:.20} tokens")
