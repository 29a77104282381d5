"""All that a new machine can tell us, offline and in under ten minutes: `make survey`.

It sweeps the threads on a dense model and a mixture, both random Q4_K_M GGUFs at real widths.
With a GPU, it then runs the CUDA tests and benchmark. A part that overruns its time is stopped.
"""

import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from random_gguf import SHAPES, write

SECONDS = 570
LAYERS = {"qwen3-4b": 12, "qwen3-30b-a3b": 4}  # about a gigabyte each, to be larger than any cache
ROOT = Path(__file__).parents[1]
# The tests of every family would take the whole ten minutes, compiling.
CUDA_TESTS = ("tests/backends/torch", "-k", "not (each_family or compiles) or qwen3_5 or llama")


def run(title: str, arguments: list[str], seconds: float) -> bool:
    """Whether it passed in time."""
    print(f"\n## {title}\n", flush=True)
    command, offline = [sys.executable, *arguments], os.environ | {"HF_HUB_OFFLINE": "1"}
    with subprocess.Popen(command, cwd=ROOT, env=offline) as process:
        try:
            return process.wait(seconds) == 0
        except subprocess.TimeoutExpired:
            process.send_signal(signal.SIGINT)  # on which pytest reports what it has
            time.sleep(2)
            process.kill()
            print(f"\nStopped after {seconds:.0f} seconds.", flush=True)
            return False


def main() -> None:
    deadline, passed = time.monotonic() + SECONDS, []
    with tempfile.TemporaryDirectory() as folder:
        parts = {}
        for shape, layers in LAYERS.items():
            write(file := Path(folder, f"{shape}-{layers}-layers.gguf"), SHAPES[shape], layers)
            flags = ("--threads-sweep", "--repeats", "3", "--state-dir", folder)
            parts[f"Threads: {shape}"] = ["-m", "warmline", "bench", str(file), *flags]
        if has_gpu := shutil.which("nvidia-smi"):
            parts["CUDA benchmark"] = ["benchmarks/gpu.py"]
            parts["CUDA tests"] = ["-m", "pytest", *CUDA_TESTS]
        for index, (title, arguments) in enumerate(parts.items()):
            share = (deadline - time.monotonic()) / (len(parts) - index)
            passed.append(run(title, arguments, share))
    if not has_gpu:
        print("\nThe CUDA checks did not run: nvidia-smi is not on the path.")
    sys.exit(not all(passed))


if __name__ == "__main__":
    main()
