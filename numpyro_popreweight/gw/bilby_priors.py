"""bilby's descriptions of priors, which come as JSON or as text, in one form. None of it is run."""

import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

_CALL = re.compile(r"(?:\w+\.)*(\w+)\((.*)\)", re.DOTALL)
_NUMBER = r"[-+]?(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?"


class Described(NamedTuple):
    """The class of a prior or of a cosmology, and its arguments by name, without units."""

    kind: str
    arguments: dict[str, Any]

    def spans(self, low: float, high: float) -> bool:
        """Whether these are its limits, to the digits that people type for π."""
        ends = self.arguments.get("minimum", low), self.arguments.get("maximum", high)
        return all(isinstance(x, int | float) for x in ends) and np.allclose(ends, (low, high), atol=2e-3)


def described(priors: Mapping[str, Any]) -> dict[str, Described]:
    """Each parameter's prior. A bare number says that it was fixed."""
    return {name: _as_prior(_value(prior)) for name, prior in priors.items() if not name.startswith("__")}


def _as_prior(value: Any) -> Described:
    if isinstance(value, Described):
        return value
    return Described("DeltaFunction" if isinstance(value, int | float) else str(value), {})


def _value(stored: Any) -> Any:
    if isinstance(stored, str):
        return _from_text(stored.strip())
    if not isinstance(stored, Mapping):
        return stored
    if "__astropy_quantity__" in stored or "__array__" in stored:
        return _value(stored.get("value", stored.get("content")))
    # A cosmology has its arguments beside its class, and the class is nested in newer files.
    kind = stored.get("cosmology", stored).get("__name__", "unknown")
    return Described(kind, {name: _value(x) for name, x in stored.get("kwargs", stored).items()})


def _from_text(text: str) -> Any:
    text = re.sub(r"np\.(?:float|int)\d+\(([^()]*)\)", r"\1", text).removeprefix("<Quantity ")
    if call := _CALL.fullmatch(text):
        pairs = (argument.partition("=") for argument in _arguments(call[2]))
        # An argument with no name is kept under its own text, so that it is not mistaken for a default.
        return Described(call[1], {name.strip(): _from_text(value.strip()) for name, _, value in pairs})
    if text.startswith("["):
        return [float(x) for x in re.findall(_NUMBER, text.partition("]")[0])]
    with suppress(ValueError):
        return float(re.sub(r" (km|K|eV|Mpc)\b.*", "", text))
    return {"None": None, "np.pi": np.pi}.get(text, text.strip("'\""))


def _arguments(text: str) -> Iterator[str]:
    """Split at the commas that are in no bracket and no quotation."""
    start = depth = 0
    for token in re.finditer(r"""'[^']*'|"[^"]*"|[][(),]""", text + ","):
        depth += (token[0] in "([") - (token[0] in ")]")
        if token[0] == "," and not depth:
            if argument := text[start : token.start()].strip():
                yield argument
            start = token.end()
