"""The package's error and warning, and the wording that their messages share."""

import importlib
import os
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from inspect import stack
from pathlib import Path
from types import ModuleType


class InputError(ValueError):
    """Input that cannot give a right answer. The message says what to change."""


class ReweightingWarning(UserWarning):
    """A result that its Monte Carlo error may spoil. The message says what to do."""


def warn(message: str) -> None:
    """Issue a `ReweightingWarning` at the line of the user's code that led here."""
    package = f"{Path(__file__).parent}{os.sep}"
    depth = next(i for i, frame in enumerate(stack(0)) if not frame.filename.startswith(package))
    warnings.warn(message, ReweightingWarning, stacklevel=depth + 1)


@contextmanager
def about(subject: str) -> Iterator[None]:
    """Start the message of any `InputError` with the event or file that it concerns."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{subject}: {error}") from error.__cause__


def listing(names: Iterable[object], most: int = 12) -> str:
    """Quote names for a message, and cut a long list short."""
    quoted = [repr(str(name)) for name in names]
    rest = f" and {len(quoted) - most} more" if len(quoted) > most else ""
    return (", ".join(quoted[:most]) or "none") + rest


def case_hint(wanted: Iterable[str], present: Iterable[str]) -> str:
    """A sentence for a name that is there in another letter case, or nothing."""
    folded = {name.casefold(): name for name in present}
    twins = [(folded[name.casefold()], name) for name in wanted if folded.get(name.casefold(), name) != name]
    return "".join(f" {there!r} differs from {name!r} only in letter case: rename it." for there, name in twins)


def require(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or say which extra brings it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        advice = f'In a clone of numpyro-popreweight, run: pip install ".[{extra}]"'
        raise ModuleNotFoundError(f"This needs {module.split('.')[0]}. {advice}", name=module) from error
