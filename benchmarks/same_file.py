"""Warmline against llama.cpp and ik_llama.cpp, on the same GGUF: starting, speed and accuracy.

    python benchmarks/same_file.py MODEL.Q4_K_M.gguf --llama-cpp BIN --ik-llama-cpp BIN \\
        --float MODEL.bf16.gguf --text prose.txt --text code.py

Each BIN is a folder of built programs: llama-batched-bench and llama-perplexity, and for llama.cpp
llama-completion too. ik_llama.cpp runs with -rtr, which repacks the weights as it loads them.
Its llama-batched-bench sends only token 0, which keeps a mixture on the same few experts: change
that to a random token before you build it.

With --dtype, Warmline's own format of the model runs in the same rounds. It is made from
--checkpoint, and then OpenVINO joins its peers; or else from the GGUF's decoded weights.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from contextlib import ExitStack, closing
from dataclasses import replace
from hashlib import sha256
from pathlib import Path

import numpy as np

import first_token
from compare import Matchup, Peer, compare
from llamacpp_programs import Programs, read_logits
from peer_openvino import OpenVino
from report import print_row, spread
from warmline import LLM
from warmline.runtime.loaded_model import LoadedModel
from warmline.runtime.options import Options
from warmline.system.machine import usable_cores
from warmline.tools.bench.speed import STANDARD_LOADS, Load
from warmline.tools.quality import _second_half, for_scoring
from workspace import WORKSPACE, once

PARTS = ("start", "speed", "accuracy")
LONG_LOADS = (Load(1, 8192, 0), Load(1, 8192, 24))
PROMPT = " the" * 500  # which fills a step's buffers


def peak_megabytes(*command: object) -> float:
    """A child's figure starts at its parent's, so this must come before any model is loaded."""
    quiet = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
    _, status, usage = os.wait4(subprocess.Popen([*map(str, command)], **quiet).pid, 0)
    if status:
        sys.exit(f"failed: {command}")
    return usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e6


def print_start(peer: Programs, rounds: int) -> None:
    file, completion = peer.file, peer.folder / "llama-completion"
    theirs = peak_megabytes(completion, "-m", file, "-p", PROMPT, "-n", 1, "-c", 1024, "-no-cnv")
    with tempfile.TemporaryDirectory() as state:
        command = (sys.executable, "-m", "warmline", "generate", file, PROMPT, "--no-chat")
        ours = peak_megabytes(*command, "--max-tokens", 1, "--state-dir", state)
    print_row("MB, with a 500-token prompt", "File", "Warmline", "llama.cpp", is_header=True)
    print_row("Resident", *(f"{size:,.0f}" for size in (file.stat().st_size / 1e6, ours, theirs)))

    seconds = np.array([first_token.one_round(completion, file) for _ in range(rounds)])
    print_row("To the first token", "Seconds", "Over llama.cpp", is_header=True)
    for name, each in zip(("llama.cpp", "First start", "Later start"), seconds.T, strict=True):
        print_row(name, spread(each), spread(each / seconds[:, 0]))


def print_speed(
    peers: list[Programs],
    dtype: str | None,
    checkpoint: Path | None,
    loads: tuple[Load, ...],
    rounds: int,
) -> None:
    file, threads = peers[0].file, peers[0].threads
    options = {"threads": threads, "enable_prefix_caching": False, "speculative_model": "none"}
    with ExitStack() as stack:
        matchups = [Matchup("Warmline", stack.enter_context(LLM(file, **options)), peers)]
        if dtype:
            its_peers: list[Peer] = [*peers]
            if checkpoint and loads == STANDARD_LOADS:  # its worker prefills in one step
                openvino = OpenVino(WORKSPACE, checkpoint, checkpoint.name, threads, dtype)
                its_peers.append(stack.enter_context(closing(openvino)))
            llm = stack.enter_context(LLM(checkpoint or file, dtype=dtype, **options))
            matchups.append(Matchup(f"Warmline {dtype}", llm, its_peers))
        compare(matchups, loads, rounds)


def divergence(model: LoadedModel, logits: Path) -> float:
    """As llama-perplexity finds it: a chunk opens as a text does, and rare tokens are left out."""
    opening, found = model.tokenizer.encode(""), []
    for tokens, exact in read_logits(logits):
        scores = _second_half(model, [*opening, *tokens[len(opening) :]])
        for theirs, ours in zip(exact, scores, strict=True):
            found.append((np.exp(theirs) * (theirs - ours))[theirs > -16].sum())
    return float(np.mean(found))


def print_accuracy(
    peers: list[Programs],
    dtype: str | None,
    checkpoint: Path | None,
    floats: Path,
    texts: list[Path],
    chunks: int,
) -> None:
    """The float model's logits come from llama.cpp, and are kept for later runs."""
    exact, options = replace(peers[0], file=floats), for_scoring(Options(threads=peers[0].threads))
    ours = {"Warmline": (peers[0].file, options)}
    if dtype:
        ours[f"Warmline {dtype}"] = (checkpoint or peers[0].file, replace(options, dtype=dtype))
    print_row("KL divergence", *ours, *(peer.name for peer in peers), is_header=True)
    with ExitStack() as stack:
        models = [stack.enter_context(closing(LoadedModel(*each))) for each in ours.values()]
        for text in texts:
            key = f"{floats.stem}.{sha256(text.read_bytes()).hexdigest()[:12]}.{chunks}"
            logits = once(
                WORKSPACE / f"{key}.logits",
                lambda file, text=text: exact.write_logits(file, text, chunks),
            )
            found = [divergence(model, logits) for model in models]
            found += [peer.accuracy(logits)[0] for peer in peers]
            print_row(text.name, *(f"{kl:.5f}" for kl in found))


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("file", type=Path)
    parser.add_argument("--llama-cpp", type=Path, required=True, metavar="BIN")
    parser.add_argument("--ik-llama-cpp", type=Path, metavar="BIN")
    parser.add_argument("--dtype", choices=("int8", "int4"), help="Warmline's own, to run as well")
    parser.add_argument("--checkpoint", type=Path, help="the model's float safetensors: a folder")
    parser.add_argument("--long", action="store_true", help="time 8,192 tokens, and what follows")
    parser.add_argument("--float", type=Path, help="the unquantised GGUF; without it, no accuracy")
    parser.add_argument("--text", type=Path, action="append", default=[], help="to score")
    parser.add_argument("--chunks", type=int, default=2, help="of 512 tokens a text")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--threads", type=int, default=usable_cores(), help="for speed")
    arguments = parser.parse_args()
    if bool(arguments.float) != bool(arguments.text):
        parser.error("--float and --text go together")
    if arguments.checkpoint and not arguments.dtype:
        parser.error("--checkpoint needs --dtype")

    setup = (arguments.file, arguments.threads)
    peers = [Programs("llama.cpp", arguments.llama_cpp, *setup)]
    if arguments.ik_llama_cpp:
        peers.append(Programs("ik_llama.cpp", arguments.ik_llama_cpp, *setup, ["-rtr"]))
    own_format = (arguments.dtype, arguments.checkpoint)
    print(f"### {arguments.file.name}, threads: {arguments.threads}")
    if "start" in arguments.only:
        print_start(peers[0], arguments.rounds)
    if "speed" in arguments.only:
        loads = LONG_LOADS if arguments.long else STANDARD_LOADS
        print_speed(peers, *own_format, loads, arguments.rounds)
    if "accuracy" in arguments.only and arguments.float:
        print_accuracy(peers, *own_format, arguments.float, arguments.text, arguments.chunks)


if __name__ == "__main__":
    main()
