"""llama.cpp, built for this machine from the copy in the llama-cpp-python source package."""

import json
import re
import socket
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from hashlib import sha256
from pathlib import Path

import httpx

from peer_llamacpp_server import LlamaServer
from warmline.measure.speed import Load
from workspace import TORCH, make_environment, once, run

SOURCE_PACKAGE = "llama-cpp-python==0.3.38"
PROGRAMS = ("llama-quantize", "llama-batched-bench", "llama-perplexity", "llama-server")


class LlamaCpp:
    name = "llama.cpp"

    def __init__(self, workspace: Path, checkpoint: Path, label: str, threads: int) -> None:
        home = workspace / "llama.cpp"
        self._threads = str(threads)
        self.source = once(home / "source", _fetch_source) / "vendor/llama.cpp"
        self._programs = once(home / "build", self._build) / "bin"
        converter = once(
            home / "converter",
            lambda folder: make_environment(folder, TORCH, "transformers", "sentencepiece"),
        )
        self._python, self._checkpoint = converter / "bin/python", checkpoint
        self._float32 = once(
            home / f"{label}.f32.gguf",
            lambda file: run(
                *(self._python, self.source / "convert_hf_to_gguf.py", checkpoint),
                *("--outtype", "f32", "--outfile", file),
            ),
        )
        self._q8_0 = once(
            home / f"{label}.q8_0.gguf",
            lambda file: run(self._programs / "llama-quantize", self._float32, file, "Q8_0"),
        )

    def speeds(self, loads: tuple[Load, ...]) -> list[float]:
        return [self._speed(load) for load in loads]

    def _speed(self, load: Load) -> float:
        # The load runs twice, and the second counts: the first pays for page faults.
        printed = run(
            *(self._programs / "llama-batched-bench", "-m", self._q8_0, "-c", "2048"),
            *("-t", self._threads, "-tb", self._threads, "--output-format", "jsonl"),
            *("-npp", str(load.prompt_tokens), "-ntg", str(load.new_tokens or 1)),
            *("-npl", f"{load.streams},{load.streams}"),
        )
        result = json.loads(re.findall(r'\{"n_kv_max.*\}', printed)[-1])
        return float(result["speed_tg" if load.new_tokens else "speed_pp"])

    def accuracy(self, text: Path, chunks: int) -> tuple[float, float]:
        """Q8_0's mean KL from llama.cpp's float32, and that one's perplexity."""
        key = sha256(text.read_bytes()).hexdigest()[:12]
        report = self._q8_0.with_suffix(f".{key}.{chunks}.txt")
        perplexity = (self._programs / "llama-perplexity", "-t", self._threads, "-c", "512")

        def measure(file: Path) -> None:
            logits = file.with_suffix(".logits")
            shared = ("--chunks", str(chunks), "--kl-divergence-base", logits)
            run(*perplexity, *shared, "-m", self._float32, "-f", text, "--no-escape")
            file.write_text(run(*perplexity, *shared, "-m", self._q8_0, "--kl-divergence"))
            logits.unlink()

        printed = once(report, measure).read_text()
        divergence, exact = (
            float(re.findall(rf"Mean +{name} *: *(\S+)", printed)[0])
            for name in ("KLD", r"PPL\(base\)")
        )
        return divergence, exact

    @contextmanager
    def serving(
        self, slots: int, adapters: Sequence[Path] = (), draft: "LlamaCpp | None" = None
    ) -> Iterator[LlamaServer]:
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        command = [self._programs / "llama-server", "-m", self._q8_0, "-t", self._threads]
        command += ["--port", str(port), "-np", str(slots), "-c", "4096", "--cache-ram", "0"]
        for folder in adapters:
            converter = (self._python, self.source / "convert_lora_to_gguf.py", folder)
            run(
                *converter,
                "--base",
                self._checkpoint,
                "--outtype",
                "f16",
                "--outfile",
                folder / "gguf",
            )
            command += ["--lora", folder / "gguf"]
        if draft:
            command += ["--spec-type", "draft-simple", "-md", draft._q8_0]
        with (
            subprocess.Popen(
                command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
            ) as server,
            httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=600) as client,
        ):
            try:
                while not _is_up(client):
                    if server.poll() is not None:
                        sys.exit(f"failed: {' '.join(map(str, command))}")
                    time.sleep(0.2)
                yield LlamaServer(client)
            finally:
                server.kill()

    def _build(self, folder: Path) -> None:
        options = ("-DCMAKE_BUILD_TYPE=Release", "-DGGML_NATIVE=ON", "-DLLAMA_OPENSSL=OFF")
        run("cmake", "-S", self.source, "-B", folder, *options)
        run("cmake", "--build", folder, "--parallel", self._threads, "--target", *PROGRAMS)


def _is_up(client: httpx.Client) -> bool:
    try:
        return client.get("/health").is_success
    except httpx.TransportError:
        return False


def _fetch_source(folder: Path) -> None:
    folder.mkdir()
    pip = (sys.executable, "-m", "pip", "download", "--no-deps", "--no-binary", "llama-cpp-python")
    run(*pip, "--dest", folder, SOURCE_PACKAGE)
    run("tar", "-xf", next(folder.glob("*.tar.gz")), "-C", folder, "--strip-components=1")
    # A submodule's pointer, which makes CMake look for a repository that is not there.
    (folder / "vendor/llama.cpp/.git").unlink(missing_ok=True)
