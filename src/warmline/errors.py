"""What Warmline raises."""

from collections.abc import Collection, Sequence
from importlib.util import find_spec
from numbers import Integral, Real


class InputError(ValueError):
    """A caller's mistake. The message names the cause."""

    outputs: Sequence[object] = ()  # if it came in mid-batch: each result, or None


class LoadError(InputError):
    """A model that can't be loaded as asked."""


class ContextLengthError(InputError):
    """A prompt that leaves no room in the context."""


class NotFoundError(InputError):
    """A name that nothing is stored under."""


class ConflictError(InputError):
    """A session that already exists, or that another turn changed first."""


class StorageError(OSError):
    """Transcripts could not be read or written, as when the disk is full."""


class EngineError(RuntimeError):
    """A valid request that the engine could not finish."""

    outputs: Sequence[object] = ()  # each result of the batch, or None


def require_extra(needer: str, extra: str, *modules: str) -> None:
    if missing := [module for module in modules if find_spec(module) is None]:
        raise LoadError(
            f"{needer} needs {missing[0]}: in Warmline's checkout, run pip install '.[{extra}]'"
        )


def check_integer(name: str, value: object, least: int, most: int = 2**31 - 1) -> None:
    if (
        isinstance(value, bool)
        or not isinstance(value, Integral)
        or not least <= int(value) <= most
    ):
        raise InputError(f"{name} must be an integer from {least:,} to {most:,}, not {value!r:.80}")


def check_number(name: str, value: object, least: float, most: float) -> None:
    if isinstance(value, bool) or not isinstance(value, Real) or value != value:
        raise InputError(f"{name} must be a number, not {value!r:.80}")
    if value < least or not value <= most:
        raise InputError(f"{name} must be from {least:g} to {most:g}, not {value!r:.80}")


def check_choice(name: str, value: object, choices: Collection[object]) -> None:
    if value not in list(choices):
        raise InputError(f"{name} must be one of {', '.join(map(str, choices))}, not {value!r:.80}")
