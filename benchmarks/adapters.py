"""Sixteen streams on sixteen adapters, beside llama.cpp and peft; then paging over 2,000."""

import argparse
import json
import tempfile
import time
from pathlib import Path

import numpy as np
import peft
import psutil
import torch
import transformers
from safetensors.numpy import save_file

from models import MEDIUM
from peer_llamacpp import LlamaCpp
from report import print_row, spread
from warmline import LLM, SamplingParams
from warmline.runtime.loader import ModelPlan
from warmline.runtime.options import Options
from warmline.system.machine import usable_cores
from warmline.tools.bench.speed import Load, tokens_a_second
from workspace import WORKSPACE

LOAD = Load(streams=16, prompt_tokens=16, new_tokens=24)
ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]
TARGETS = {"attention": ATTENTION, "all linears": [*ATTENTION, "gate_proj", "up_proj", "down_proj"]}
PLAIN = {"enable_prefix_caching": False, "speculative_model": "none"}
RANDOM = np.random.default_rng(0)


def write_adapters(root: Path, model: ModelPlan, count: int, rank: int, targets: list[str]) -> dict:
    """Random float32 ones, each with contents of its own."""
    tensors = {
        f"base_model.model.{m.name}.lora_{part}.weight": RANDOM.normal(0, 0.01, shape).astype("f")
        for m in model.program.modules
        if m.name.rpartition(".")[2] in targets
        for part, shape in (("A", (rank, m.weight.shape[1])), ("B", (m.weight.shape[0], rank)))
    }
    config = {"peft_type": "LORA", "r": rank, "lora_alpha": rank, "target_modules": targets}
    folders = {f"a{index}": root / f"a{index}" for index in range(count)}
    for folder in folders.values():
        folder.mkdir(parents=True)
        RANDOM.shuffle(tensors[min(tensors)], axis=1)
        save_file(tensors, folder / "adapter_model.safetensors")
        (folder / "adapter_config.json").write_text(json.dumps(config))
    return folders


class Peft:
    def __init__(self, folders: dict[str, Path]) -> None:
        base = transformers.AutoModelForCausalLM.from_pretrained(MEDIUM, dtype=torch.float32)
        (name, folder), *others = folders.items()
        self._model = peft.PeftModel.from_pretrained(base, folder, name)
        for name, folder in others:
            self._model.load_adapter(folder, name)

    @torch.inference_mode()
    def speed(self, names: list[str]) -> float:
        tokens, cache = torch.randint(1000, (LOAD.streams, LOAD.prompt_tokens)), None
        names = names or ["__base__"] * LOAD.streams
        for step in range(1 + LOAD.new_tokens):
            if step == 1:
                started = time.perf_counter()
            output = self._model(tokens, past_key_values=cache, adapter_names=names)
            tokens, cache = output.logits[:, -1:].argmax(-1), output.past_key_values
        return LOAD.streams * LOAD.new_tokens / (time.perf_counter() - started)


def mixed_batches(folders: dict[str, Path], peer: LlamaCpp, title: str, rounds: int) -> None:
    names, torch_peer = list(folders), Peft(folders)
    with (
        LLM(MEDIUM, dtype="int8", lora_modules=folders, **PLAIN) as llm,
        peer.serving(LOAD.streams, adapters=list(folders.values())) as server,
    ):
        engines = {
            "Warmline, int8": lambda names: tokens_a_second(llm, LOAD, RANDOM, names),
            "llama.cpp's server, Q8_0": lambda names: server.speed(LOAD, bool(names)),
            "peft, float32": torch_peer.speed,
        }
        rates = np.array([[[f([]), f(names)] for f in engines.values()] for _ in range(rounds)])
    print_row(f"Rank 16, {title}", "Base model", "16 adapters", "Share kept", is_header=True)
    for name, (base, tuned) in zip(engines, rates.transpose(1, 2, 0), strict=True):
        print_row(name, spread(base, 0), spread(tuned, 0), spread(tuned / base))


def paging(folders: dict[str, Path], rounds: int) -> None:
    """Requests of 32 tokens in and 32 out, 16 at a time."""

    def rate(count: int) -> float:
        weights = 1 / np.arange(1, count + 1)
        names = [f"a{i}" for i in RANDOM.choice(count, 96, p=weights / weights.sum())]
        params = SamplingParams(max_tokens=32, temperature=0, ignore_eos=True)
        started = time.perf_counter()
        llm.generate(RANDOM.integers(49152, size=(96, 32)), params, names, use_tqdm=False)
        return 1 / (time.perf_counter() - started)

    print_row("Paging, with 64 resident", "Median (range)", is_header=True)
    options = {"max_cpu_loras": 64, "max_num_seqs": 16, **PLAIN}
    with LLM(MEDIUM, dtype="int8", lora_modules=dict([*folders.items()][:64]), **options) as llm:
        rate(64)
        before = psutil.Process().memory_info().rss
        for name in list(folders)[64:]:
            llm.load_adapter(name, folders[name])
        shares = [rate(len(folders)) / rate(16) for _ in range(rounds)]
        growth = psutil.Process().memory_info().rss - before
    print_row(f"Speed over {len(folders):,} adapters, as a share of that over 16", spread(shares))
    print_row("Resident MB more than with 64 registered", f"{growth / 1e6:.0f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["paging", "mixed"], help="paging, mixed")
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    model = ModelPlan(MEDIUM, Options())
    with tempfile.TemporaryDirectory() as scratch:
        if "paging" in arguments.parts:
            small = write_adapters(Path(scratch, "small"), model, 2000, 8, ["q_proj", "v_proj"])
            paging(small, arguments.rounds)
        for title, targets in TARGETS.items() if "mixed" in arguments.parts else ():
            peer = LlamaCpp(WORKSPACE, model.source.path, Path(MEDIUM).name, usable_cores())
            folders = write_adapters(Path(scratch, title), model, 16, 16, targets)
            mixed_batches(folders, peer, title, arguments.rounds)


if __name__ == "__main__":
    main()
