"""The KL divergence from float32 of each of Warmline's formats, beside llama.cpp's."""

import argparse
from contextlib import ExitStack, closing
from pathlib import Path

from models import LARGE, MEDIUM
from peer_llamacpp import LlamaCpp
from report import print_row
from texts import standard_texts
from warmline.runtime.loaded_model import LoadedModel
from warmline.runtime.options import Options
from warmline.system.machine import usable_cores
from warmline.tools.quality import compare, cut_into_chunks, for_scoring
from workspace import WORKSPACE

OURS = {
    "int8": {"dtype": "int8"},
    "int8, int8 cache": {"dtype": "int8", "kv_cache_dtype": "int8"},
    "int4": {"dtype": "int4"},
}
THEIRS = ("Q8_0", "Q4_K_M", "Q4_0")


def measure(model: str, extra_texts: list[Path], chunks: int, stack: ExitStack) -> None:
    def load(**options: str) -> LoadedModel:
        return stack.enter_context(closing(LoadedModel(model, for_scoring(Options(**options)))))

    exact, ours = load(dtype="float32"), [load(**each) for each in OURS.values()]
    setup = (WORKSPACE, exact.plan.source.path, Path(model).name, usable_cores())
    peers = [LlamaCpp(*setup, weights) for weights in THEIRS]
    # Equal perplexities show that both engines scored the same tokens.
    print_row(model, *OURS, *THEIRS, "float32 perplexity in each", is_header=True)
    sizes = [
        *(each.plan.memory.weights for each in ours),
        *(peer.file.stat().st_size for peer in peers),
    ]
    print_row("MB", *(f"{size / 1e6:,.0f}" for size in sizes), "")
    texts = standard_texts(WORKSPACE, peers[0].source) | {text.name: text for text in extra_texts}
    for name, text in texts.items():
        tokens = exact.tokenizer.encode(text.read_text())
        found = compare(ours, exact, cut_into_chunks(tokens, 512)[:chunks])
        theirs, perplexities = zip(*(peer.accuracy(text, chunks) for peer in peers), strict=True)
        divergences = [*(quality.kl_divergence for quality in found), *theirs]
        agreement = f"{found[0].float32_perplexity:.2f}, {perplexities[0]:.2f}"
        print_row(name, *(f"{divergence:.4f}" for divergence in divergences), agreement)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=[MEDIUM, LARGE], help="hub ids or folders")
    parser.add_argument("--chunks", type=int, default=3, help="of 512 tokens a text")
    parser.add_argument("--text", type=Path, action="append", default=[], help="one more text")
    arguments = parser.parse_args()
    for model in arguments.models:
        with ExitStack() as stack:
            measure(model, arguments.text, arguments.chunks, stack)


if __name__ == "__main__":
    main()
