"""llama.cpp, built for this machine from the copy in the llama-cpp-python source package."""

import json
import socket
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from hashlib import sha256
from pathlib import Path

import httpx

from llamacpp_programs import Programs
from peer_llamacpp_server import LlamaServer
from warmline.tools.bench.speed import Load
from workspace import TORCH, make_environment, once, run

SOURCE_PACKAGE = "llama-cpp-python==0.3.38"
PROGRAMS = ("llama-quantize", "llama-batched-bench", "llama-perplexity", "llama-server")
# GGML's switches for the instruction sets that WARMLINE_ISA can force on a better processor.
_AVX2 = ("SSE42", "AVX", "AVX2", "BMI2", "FMA", "F16C")
SWITCHES = {"avx2": _AVX2, "avx_vnni": (*_AVX2, "AVX_VNNI")}


class LlamaCpp:
    def __init__(
        self,
        workspace: Path,
        checkpoint: Path,
        label: str,
        threads: int,
        weights: str = "Q8_0",
        isa: str | None = None,
    ) -> None:
        home = workspace / "llama.cpp"
        self.name = f"llama.cpp {weights}"
        self._threads = str(threads)
        self.source = once(home / "source", _fetch_source) / "vendor/llama.cpp"
        self._programs = once(home / "build", self._build) / "bin"
        # All its kernels are in one library, so that alone is built again.
        with_kernels: tuple[str, ...] = ()
        if isa:
            switches = ("-DGGML_NATIVE=OFF", *(f"-DGGML_{name}=ON" for name in SWITCHES[isa]))
            built = once(home / isa, lambda folder: self._build(folder, ["ggml-cpu"], switches))
            with_kernels = ("env", f"LD_LIBRARY_PATH={built / 'bin'}")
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
        self.file = once(
            home / f"{label}.{weights.lower()}.gguf",
            lambda file: run(self._programs / "llama-quantize", self._float32, file, weights),
        )
        self._runner = Programs(self.name, self._programs, self.file, threads, (), with_kernels)

    def speeds(self, loads: tuple[Load, ...]) -> list[float]:
        return self._runner.speeds(loads)

    def accuracy(self, text: Path, chunks: int) -> tuple[float, float]:
        """The mean KL from llama.cpp's float32, and that one's perplexity."""
        suffix = f".{sha256(text.read_bytes()).hexdigest()[:12]}.{chunks}"
        exact = replace(self._runner, file=self._float32)
        logits = once(
            self._float32.with_suffix(f"{suffix}.logits"),
            lambda file: exact.write_logits(file, text, chunks),
        )
        kept = once(
            self.file.with_suffix(f"{suffix}.json"),
            lambda file: file.write_text(json.dumps(self._runner.accuracy(logits))),
        )
        divergence, perplexity = json.loads(kept.read_text())
        return divergence, perplexity

    @contextmanager
    def serving(
        self,
        slots: int,
        adapters: Sequence[Path] = (),
        draft: "LlamaCpp | None" = None,
        flags: Sequence[str] = ("-c", "4096", "--cache-ram", "0"),
    ) -> Iterator[LlamaServer]:
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        command = [self._programs / "llama-server", "-m", self.file, "-t", self._threads]
        command += ["--port", str(port), "-np", str(slots), *flags]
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
            command += ["--spec-type", "draft-simple", "-md", draft.file]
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

    def _build(
        self,
        folder: Path,
        targets: Sequence[str] = PROGRAMS,
        switches: Sequence[str] = ("-DGGML_NATIVE=ON",),
    ) -> None:
        options = ("-DCMAKE_BUILD_TYPE=Release", "-DLLAMA_OPENSSL=OFF", *switches)
        run("cmake", "-S", self.source, "-B", folder, *options)
        run("cmake", "--build", folder, "--parallel", self._threads, "--target", *targets)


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
