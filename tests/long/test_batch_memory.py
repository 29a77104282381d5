"""`warmline generate` on a table of 100,000 rows, in memory that stays level."""

import csv
import random
import time

import psutil

from checks import greedy
from commands import COMMAND
from warmline.inputs.calibration_text import DOCUMENT
from warmline.tools.batch.writers import inert

ROWS = 100_000


def test_memory_does_not_grow_with_the_table(llama, llm, tmp_path):
    rng, words = random.Random(0), [word for word in DOCUMENT.split() if word.isalpha()]
    bodies = [" ".join(rng.sample(words, 8)) for _ in range(ROWS)]

    def peak_megabytes(count):
        source, output, peak = tmp_path / "in.csv", tmp_path / f"{count}.csv", 0
        with source.open("w", encoding="utf-8", newline="") as file:
            # The notes make the table far larger than the growth that is allowed.
            rows = ((id, body, "note " * 200) for id, body in enumerate(bodies[:count]))
            csv.writer(file).writerows([("id", "Body", "Notes"), *rows])
        flags = ["-f", source, "-o", output, "--template", "Classify: {Body}", "--threads", "1"]
        flags += ["--temperature", "0", "--max-tokens", "2", "--ignore-eos"]
        # A cache becomes resident as it fills, so both are small enough for either run to fill.
        flags += ["--kv-cache-memory-bytes", "8MB", "--disk-cache-bytes", "8MB"]
        with psutil.Popen([*COMMAND, "generate", llama, *flags]) as process:
            while process.poll() is None:
                peak = max(peak, process.memory_info().rss / 1e6)
                time.sleep(0.05)
        assert process.returncode == 0
        print(f"\n{count:,} rows, {source.stat().st_size / 1e6:.0f} MB: a peak of {peak:.0f} MB")
        return peak

    assert peak_megabytes(ROWS) < peak_megabytes(ROWS // 10) + 10
    with (tmp_path / f"{ROWS}.csv").open(encoding="utf-8", newline="") as file:
        found = [(int(row["id"]), row["answer"]) for row in csv.DictReader(file)]
    assert [id for id, _ in found] == [*range(ROWS)]
    chats = [[{"role": "user", "content": f"Classify: {body}"}] for body in bodies[::9999]]
    expected = [inert(output.outputs[0].text) for output in llm.chat(chats, greedy(2))]
    assert [answer for _, answer in found[::9999]] == expected
