"""Lists a drafter's tensors, from safetensors or from the pickles of the first draft heads."""

import os
from collections.abc import Mapping
from hashlib import sha256
from pathlib import Path

from warmline.errors import LoadError, require_extra
from warmline.weights.sources.safetensors import StoredTensor, list_tensors, stored_tensors

_PICKLES = ("pytorch_model.bin", "medusa_lm_head.pt")


def drafter_tensors(folder: Path, cache: Path) -> Mapping[str, StoredTensor]:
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
