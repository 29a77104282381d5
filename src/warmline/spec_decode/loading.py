"""Reads a draft model or a head, and checks it against its target."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from hashlib import sha256
from pathlib import Path
from types import MappingProxyType

import numpy as np
from numpy.typing import NDArray

from warmline.errors import InputError, LoadError, require_extra
from warmline.inputs.tokenizer import Tokenizer, read_tokenizer
from warmline.models import read_family
from warmline.models.family import Config
from warmline.program.ops import Tensor, Value
from warmline.program.program import Program
from warmline.spec_decode.heads import eagle, eagle3, medusa, mlp_speculator, mtp
from warmline.spec_decode.heads.head import HeadSource
from warmline.weights.checkpoint import Checkpoint
from warmline.weights.fused import Unfuser
from warmline.weights.network import Network
from warmline.weights.precision import PrecisionConfig, plan_precision
from warmline.weights.sources.files import read_json
from warmline.weights.sources.folder import stored_naming
from warmline.weights.sources.safetensors import (
    SafetensorsCheckpoint,
    StoredTensor,
    list_tensors,
    stored_tensors,
)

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

_PICKLES = ("pytorch_model.bin", "medusa_lm_head.pt")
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
    speculative: SpeculativeConfig, folder: Path, target: Network, tokenizer: Tokenizer
) -> DraftNetwork:
    """`folder` has the drafter's files, or is its GGUF. For MTP it is the target's own."""
    name, dtypes = speculative.model, speculative.precision
    try:
        config, tensors = (
            Config(read_json(folder / "config.json")),
            _tensors(folder, speculative.folder),
        )
        named = {
            _PREFIX.sub("", n).replace("midlayer.", "layers.0."): t for n, t in tensors.items()
        }
        named = mtp.with_qwen_names(named)
        # A model that has a head of its own is still a draft model for another.
        named = {n: t for n, t in named.items() if n.startswith("mtp.") == (name == "mtp")}
        if name == "mtp" and not named:
            raise LoadError("this model's checkpoint has no mtp tensors")
        source = HeadSource(config, named, target.programs[0])
        if kind := next((kind for kind, head in HEADS.items() if head.is_in(source)), None):
            return _read_head(kind, folder, source, target, dtypes)
        return _read_model(folder, config, tensors, target.programs[0], tokenizer, dtypes)
    except InputError as error:
        raise LoadError(f"the drafter {name} can't be used: {error}") from error


def _read_head(
    kind: str, folder: Path, source: HeadSource, target: Network, dtypes: PrecisionConfig
) -> DraftNetwork:
    head = HEADS[kind].trace(source)
    if size := eagle.layer_config(source).get("vocab_size"):
        _check_vocabulary(size, target.programs[0])
    network = Network(
        folder, tuple(head.programs), target.checkpoint, {}, frozenset(source.borrowed), True
    )
    declared = [t for module in network.modules for t in (*module.weights, *module.biases)]
    unfuser = Unfuser(declared, lambda tensor: tensor.name in source.tensors)
    used = {tensor.name for tensor in unfuser.stored}
    has_copies = source.config.flag("tie_weights", False)
    for name in () if has_copies else source.tensors:
        if name not in used and not _NOT_WEIGHTS.fullmatch(name):
            raise LoadError(f"its layout is not known: {kind} has no place for the tensor {name}")
    checkpoint = unfuser.wrap(SafetensorsCheckpoint(folder, source.tensors, unfuser.stored, ""))
    own = plan_precision(network.modules, checkpoint, dtypes, ("mlp.gate", "shared_expert_gate"))
    precision = {**target.precision, **own}
    network = replace(network, checkpoint=checkpoint, precision=MappingProxyType(precision))
    most = UNLIMITED if head.repeats_last else len(head.programs)
    return DraftNetwork(kind, network, head.reads, most)


def _read_model(
    folder: Path,
    config: Config,
    tensors: Mapping[str, StoredTensor],
    target: Program,
    tokenizer: Tokenizer,
    dtypes: PrecisionConfig,
) -> DraftNetwork:
    try:
        family, config = read_family(config)
    except LoadError as error:
        raise LoadError(
            f"its layout is not that of {', '.join(HEADS)} or a model: {error}"
        ) from error
    own_tokenizer = read_tokenizer(folder / "tokenizer.json", {})
    if (
        own_tokenizer.is_present
        and tokenizer.is_present
        and not own_tokenizer.agrees_with(tokenizer)
    ):
        raise LoadError("it has another tokenizer than the model")
    stored = family.trace(config).renamed(stored_naming(tensors))
    if not own_tokenizer.is_present:
        _check_vocabulary(stored.logits.width, target)
    unfuser = Unfuser(stored.tensors)
    checkpoint = unfuser.wrap(
        SafetensorsCheckpoint(folder, tensors, unfuser.stored, family.base_prefix)
    )
    # The same tokenizer may be padded to another size.
    program = family.trace(Config({**config.fields, "vocab_size": target.logits.width}))
    # It may prefill long after the target, when the sliding-window blocks have been released.
    program = program.renamed(stored_naming(tensors)).with_full_kv_cache()
    checkpoint = _Resized(checkpoint, stored)
    precision = plan_precision(program.modules, checkpoint, dtypes, family.keep_in_fp32)
    positions = min((table.shape[0] for table in program.position_tables), default=UNLIMITED)
    return DraftNetwork(
        "model", Network(folder, (program,), checkpoint, precision), positions=positions
    )


def _check_vocabulary(size: object, target: Program) -> None:
    """Where there is no tokenizer to compare."""
    if not isinstance(size, int) or abs(size - target.logits.width) > MOST_PADDING:
        raise LoadError(f"it is for another tokenizer, of {size!r:.20} tokens")


class _Resized(Checkpoint):
    """Gives a tensor fewer rows than are stored, or more, as zeros."""

    def __init__(self, checkpoint: Checkpoint, program: Program) -> None:
        self._inner, self._stored = checkpoint, {t.name: t for t in program.tensors}
        self.files = checkpoint.files

    def digest(self) -> bytes:
        return self._inner.digest()

    def stored_name(self, tensor: Tensor) -> str:
        return self._inner.stored_name(tensor)

    def dtype(self, tensor: Tensor) -> str:
        return self._inner.dtype(tensor)

    def read_stored(self, whole: Tensor, start: int, stop: int) -> NDArray[np.float32]:
        stored = self._stored[whole.name]
        values = np.zeros((stop - start, *whole.shape[1:]), np.float32)
        if start < (end := min(stop, stored.shape[0])):
            values[: end - start] = self._inner.read_stored(stored, start, end)
        return values


def _tensors(folder: Path, cache: Path) -> dict[str, StoredTensor]:
    if (medusas := folder / "medusa_lm_head.safetensors").exists():
        return list_tensors(medusas)
    pickles = [folder / name for name in _PICKLES if (folder / name).exists()]
    if pickles and not any(folder.glob("*.safetensors")):
        return list_tensors(_unpickled(pickles[0], cache))
    return stored_tensors(folder)


def _unpickled(file: Path, cache: Path) -> Path:
    """The original Medusa and EAGLE heads are pickles. `weights_only` runs none of their code."""
    stat = file.stat()
    stamp = repr((file, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns))
    copy = cache / f"{sha256(stamp.encode()).hexdigest()[:32]}.safetensors"
    if copy.exists():
        return copy
    require_extra(f"{file.name}, a pickle,", "torch", "torch")
    import torch
    from safetensors.torch import save_file

    try:
        loaded = torch.load(file, map_location="cpu", weights_only=True)
        tensors = {name: tensor.contiguous().clone() for name, tensor in loaded.items()}
    except Exception as error:  # torch raises no narrower type
        raise LoadError(f"{file} is damaged, or holds more than tensors") from error
    cache.mkdir(mode=0o700, parents=True, exist_ok=True)
    partial = copy.with_suffix(f".{os.getpid()}.partial")
    save_file(tensors, partial)
    return partial.replace(copy)
