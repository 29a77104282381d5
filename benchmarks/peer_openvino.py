"""OpenVINO GenAI, in an environment of its own."""

import json
import subprocess
from pathlib import Path

from warmline.tools.bench.speed import Load
from workspace import TORCH, make_environment, once, run

PACKAGES = (TORCH, "openvino-genai==2026.4.1.0", "optimum-intel[openvino]", "nncf")
WORKER = Path(__file__).with_name("openvino_worker.py")
FORMATS = {"int8": (), "int4": ("--group-size", "64", "--ratio", "1.0")}


class OpenVino:
    def __init__(
        self, workspace: Path, checkpoint: Path, label: str, threads: int, weights: str
    ) -> None:
        home = workspace / "openvino"
        self.name = f"OpenVINO {weights}"
        programs = once(home / "environment", _install) / "bin"
        model = once(
            home / f"{label}.{weights}",
            lambda folder: run(
                *(programs / "optimum-cli", "export", "openvino", "--model", checkpoint),
                *("--task", "text-generation-with-past", "--weight-format", weights),
                *(*FORMATS[weights], folder),
            ),
        )
        # It stays warm between rounds, asleep on its input, and ends when that is closed.
        self._worker = subprocess.Popen(
            (programs / "python", WORKER, model, str(threads)),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )

    def speeds(self, loads: tuple[Load, ...]) -> list[float]:
        print(json.dumps(loads), file=self._worker.stdin, flush=True)
        return json.loads(self._worker.stdout.readline())

    def close(self) -> None:
        self._worker.communicate()


def _install(folder: Path) -> None:
    make_environment(folder, *PACKAGES)
    run(folder / "bin/pip", "uninstall", "--yes", "torchvision")  # breaks beside a CPU torch
    run(folder / "bin/opt_in_out", "--opt_out")  # of telemetry
