"""`warmline quality`."""

import json
from contextlib import closing
from dataclasses import asdict, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated

import typer

from warmline.cli.flags import AsJson, Model, with_options
from warmline.errors import InputError
from warmline.runtime.loaded_model import LoadedModel
from warmline.runtime.loader import ModelPlan
from warmline.runtime.options import Options
from warmline.system.text_files import read_text
from warmline.tools.quality import compare, cut_into_chunks, fit_together, for_scoring


@with_options
def quality(
    model: Model,
    file: Annotated[
        Path, typer.Argument(help="UTF-8 text like your users'; - for standard input.")
    ],
    chunk_tokens: Annotated[int, typer.Option(min=4, help="Tokens in each prefill.")] = 512,
    max_chunks: Annotated[int | None, typer.Option(min=1, help="Stop after this many.")] = None,
    as_json: AsJson = False,
    *,
    options: Options,
) -> None:
    """Compare the chosen precision with float32 on your text."""
    if options.lora_modules:
        raise InputError("quality measures the base model alone; leave out --lora-modules")
    text = read_text(file)
    options = for_scoring(options.for_generation())
    chosen = ModelPlan(model, options)
    tokens = chosen.tokenizer.encode(text)
    chosen.model_config.check_tokens(str(file), tokens)
    length = min(chunk_tokens, chosen.model_config.context_length)
    chunks = cut_into_chunks(tokens, length)[:max_chunks]
    if not chunks:
        raise InputError(f"{file} is too short to score")

    exact = replace(
        options, dtype="float32", precision=None, kv_cache_dtype="auto", kv_cache_memory_bytes=None
    )
    options, exact = fit_together(model, [options, exact], length)
    with (
        TemporaryDirectory() as scratch,  # float32 weights are too large to leave in the cache
        closing(LoadedModel(model, options)) as candidate,
        closing(LoadedModel(model, replace(exact, state_dir=scratch))) as reference,
    ):
        (result,) = compare([candidate], reference, chunks)
    if as_json:
        print(json.dumps(asdict(result)))
        return
    print(f"Against float32, over {result.tokens:,} tokens (the second half of each chunk)")
    print(f"  KL divergence        {result.kl_divergence:.5f}")
    print(f"  top-token agreement  {result.top_token_agreement:.1%}")
    print(
        f"  perplexity           {result.perplexity:.3f} (float32: {result.float32_perplexity:.3f})"
    )
