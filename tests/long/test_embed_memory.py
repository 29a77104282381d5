"""`warmline embed` on 100,000 texts, in memory that stays level. EMBED_MODEL names a real model."""

import os
import random
import subprocess
import time

import numpy as np
import psutil

from commands import COMMAND
from encoders import save_model, vectors
from warmline import LLM
from warmline.inputs.calibration_text import DOCUMENT


def test_memory_does_not_grow_with_the_file(tmp_path):
    model = os.environ.get("EMBED_MODEL") or save_model("bert", tmp_path / "m", num_hidden_layers=1)
    rng, words = random.Random(0), [word for word in DOCUMENT.split()[:70] if word.isalpha()]
    texts = [" ".join(rng.sample(words, 8)) for _ in range(100_000)]
    (tmp_path / "in.txt").write_text("\n".join(texts))
    with LLM(model, threads=1) as llm:
        expected = vectors(llm.embed(texts[::9999]))

    output, sizes = tmp_path / "out.npy", []
    flags = ("-f", tmp_path / "in.txt", "-o", output, "--threads", "1")
    with psutil.Popen([*COMMAND, "embed", model, *flags], stdout=subprocess.DEVNULL) as process:
        while process.poll() is None:
            if output.with_name("out.npy.partial").exists():
                sizes.append(process.memory_info().rss / 1e6)
            time.sleep(0.1)
    early, peak = max(sizes[: len(sizes) // 5]), max(sizes)
    print(f"\n{early:.0f} MB in the first fifth, and {peak:.0f} MB at the peak")
    assert process.returncode == 0
    assert peak < early + 10
    assert np.array_equal(np.load(output)[::9999], expected)
