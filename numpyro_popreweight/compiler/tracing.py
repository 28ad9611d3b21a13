"""Tracing users' functions, at a precision that need not be theirs."""

import gc
import math
import re
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from ..errors import InputError
from .graph import Node, ancestry, apply, placeholder

TRACING = threading.RLock()
"""One thread traces at a time. All share NumPyro's handlers, and the first to finish can then start compiling."""
_remembered: ContextVar[list[Node] | None] = ContextVar("remembered", default=None)
_MIXED_WIDTHS = re.compile(r"(?=.*(float|int|\b[fs]|x[fi])32)(?=.*(float|int|\b[fs]|x[fi])64)", re.DOTALL)
_PROBE = 1013  # A number of samples that no other axis is likely to have.


@contextmanager
def precision(dtype: DTypeLike) -> Iterator[None]:
    """Compute in ``dtype``, in this thread only.

    If that is not the user's own precision, and `trace` saw JAX take NumPy arrays from their code, JAX's caches are
    cleared on the way out. Their next fit would otherwise get those arrays at our precision.
    """
    double = np.dtype(dtype) == np.float64
    if double == jax.config.jax_enable_x64:
        yield
        return
    remembered: list[Node] = []
    token = _remembered.set(remembered)
    try:
        with jax.enable_x64(double):
            yield
    except jax.errors.JaxRuntimeError as error:
        if "Incorrect output dtype" not in str(error):
            raise
        raise InputError("The model's callback runs at your own precision. Call numpyro.enable_x64() first.") from error
    finally:
        _remembered.reset(token)
        if remembered:
            _forget()


def trace(function: Callable[..., Any], *arguments: Any) -> Any:
    """`graph.apply` for a function that may close over NumPy arrays.

    JAX remembers each such array at the precision of its first use. After a fit in float32, a trace in
    float64 would fail or silently lose digits. Clearing JAX's caches is the only cure, and it makes the user's own
    code compile again, so it is done only on these symptoms.
    """
    try:
        outputs = apply(function, *arguments)
        stale = any(map(_is_stale, _arrays(outputs)))
    except (TypeError, ValueError, jax.errors.JaxRuntimeError) as error:  # The last two, from work done eagerly.
        if not _MIXED_WIDTHS.search(str(error)) or isinstance(error, jax.errors.JAXTypeError | InputError):
            raise
        stale = True
    if stale:
        _forget()
        outputs = apply(function, *arguments)
    if any(node.source_width != node.dtype.itemsize for node in _arrays(outputs)):
        raise InputError(
            "JAX holds one of the model's NumPy arrays at another precision. Pass the model copies of its arrays, or "
            "call numpyro.enable_x64() before anything else."
        )
    if (remembered := _remembered.get()) is not None:
        remembered += [node for node in _arrays(outputs) if node.source and node.source() is not None]
    return outputs


def trace_per_sample(
    function: Callable[..., Array], sample: dict[str, Node], shared: dict[str, Node], *rest: Any
) -> tuple[Node, Callable[..., Array]]:
    """The scalar ``function(sample | shared, *rest)``, whether it is written for one sample or for arrays of them.

    It comes as a graph, and as a function of ``(sample, shared, *rest)``.
    """

    def on_one(sample: dict[str, Array], shared: dict[str, Array], *rest: Any) -> Array:
        return function(shared | sample, *rest)

    def on_array_of_one(sample: dict[str, Array], shared: dict[str, Array], *rest: Any) -> Array:
        return on_one({name: value[None] for name, value in sample.items()}, shared, *rest).reshape(())

    block = {name: placeholder("sample", name, (_PROBE, *node.shape), node.dtype) for name, node in sample.items()}
    on_arrays = None
    with suppress(TypeError, ValueError, IndexError):  # Any real fault is raised again below.
        on_arrays = trace(on_one, block, shared, *rest)
    if isinstance(on_arrays, Node) and on_arrays.shape == (_PROBE,):
        mixing = [node for node in ancestry(on_arrays) if _mixes_samples(node)]
        if not mixing:
            return trace(on_array_of_one, sample, shared, *rest), on_array_of_one
        if stray := [node.op for node in mixing if not _sums_a_vector(node)]:
            raise InputError(
                f"it combines different samples (in a {stray[0]!r}), so it is not a density of one sample. "
                "Remove any sum, mean or maximum over samples: the density need not be normalised."
            )
    result = trace(on_one, sample, shared, *rest)
    if not isinstance(result, Node) or result.shape:
        raise InputError(f"it must return one number per sample, not {getattr(result, 'shape', result)}.")
    return result, on_one


def _mixes_samples(node: Node) -> bool:
    def has_samples(x: Node) -> bool:
        return "sample" in x.kinds and math.prod(x.shape) % _PROBE == 0

    if node.op.startswith(("cum", "sort", "rev")) and node.shape == (_PROBE,):
        return has_samples(node)
    return any(map(has_samples, node.operands)) and not has_samples(node)


def _sums_a_vector(node: Node) -> bool:
    """Whether a function of one sample would do this too: reduce a whole array that has several numbers a sample."""
    return node.op.startswith("reduce_") and not node.shape and math.prod(node.operands[0].shape) > _PROBE


def _arrays(outputs: Any) -> list[Node]:
    return [node for node in ancestry(outputs) if node.source and node.dtype.kind in "fi"]


def _is_stale(array: Node) -> bool:
    """A narrow array may be the user's choice. At their own precision we take it to be, unless JAX is at odds."""
    expected = array.dtype if _remembered.get() is None else jax.dtypes.canonicalize_dtype(float)
    return array.source_width != expected.itemsize


def _forget() -> None:
    """JAX remembers an array for as long as anything refers to its copy, as a trace that failed does for ever."""
    with TRACING:
        jax.clear_caches()
        for finalizer in (thing for thing in gc.get_objects() if type(thing) is weakref.finalize):
            if (held := finalizer.peek()) and isinstance(held[0], jax.core.Tracer):
                finalizer.detach()
        gc.collect()
