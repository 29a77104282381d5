"""OpenVINO GenAI, in an environment of its own."""

import json
from pathlib import Path

from warmline.measure.speed import Load
from workspace import TORCH, make_environment, once, run

PACKAGES = (TORCH, "openvino-genai==2026.4.1.0", "optimum-intel[openvino]", "nncf")


class OpenVino:
    name = "OpenVINO"

    def __init__(self, workspace: Path, checkpoint: Path, label: str, threads: int) -> None:
        home = workspace / "openvino"
        self._threads = str(threads)
        self._programs = once(home / "environment", _install) / "bin"
        self._model = once(
            home / f"{label}.int8",
            lambda folder: run(
                *(self._programs / "optimum-cli", "export", "openvino", "--model", checkpoint),
                *("--task", "text-generation-with-past", "--weight-format", "int8", folder),
            ),
        )

    def speeds(self, loads: tuple[Load, ...]) -> list[float]:
        worker = Path(__file__).with_name("openvino_worker.py")
        printed = run(
            self._programs / "python", worker, self._model, self._threads, json.dumps(loads)
        )
        return list(json.loads(printed.splitlines()[-1]))


def _install(folder: Path) -> None:
    make_environment(folder, *PACKAGES)
    run(folder / "bin/pip", "uninstall", "--yes", "torchvision")  # breaks beside a CPU torch
    run(folder / "bin/opt_in_out", "--opt_out")  # of telemetry
