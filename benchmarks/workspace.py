"""The folder where peers are built and their models converted, each step done once."""

import shutil
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

import platformdirs

WORKSPACE = platformdirs.user_cache_path("warmline-peers")
TORCH = "torch==2.13.0"


def run(*command: str | Path) -> str:
    """Run a command and return all that it printed, which is shown only if it fails."""
    done = subprocess.run(
        command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, errors="replace"
    )
    if done.returncode:
        sys.exit(f"{done.stdout[-4000:]}\nfailed: {' '.join(map(str, command))}")
    return done.stdout


def once(target: Path, make: Callable[[Path], object]) -> Path:
    """Make `target` unless an earlier run finished it."""
    finished = target.with_name(target.name + ".done")
    if not finished.exists():
        print(f"preparing {target}", file=sys.stderr)
        shutil.rmtree(target, ignore_errors=True)
        target.parent.mkdir(parents=True, exist_ok=True)
        make(target)
        finished.touch()
    return target


def make_environment(folder: Path, *packages: str) -> None:
    run(sys.executable, "-m", "venv", folder)
    run(folder / "bin/pip", "install", *packages)
