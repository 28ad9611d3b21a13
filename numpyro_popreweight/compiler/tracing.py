"""Tracing users' functions, at a precision that need not be theirs."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import Any

import jax
import numpy as np

from ..errors import InputError
from .graph import Node, ancestry, apply, placeholder

_borrowed = ContextVar("borrowed", default=False)
_PROBE = 1013  # A number of samples that no other axis is likely to have.


@contextmanager
def precision(dtype: Any, forget: bool = False) -> Iterator[None]:
    """Compute in ``dtype``, in this thread only. ``forget`` is `trace`'s cure, for code that JAX traces by itself."""
    double = np.dtype(dtype) == np.float64
    borrowed = _borrowed.get() or double != jax.config.jax_enable_x64
    token = _borrowed.set(borrowed)
    try:
        with jax.enable_x64(double):
            if forget and borrowed:
                jax.clear_caches()
            yield
    finally:
        _borrowed.reset(token)
        if forget and borrowed:
            jax.clear_caches()


def trace(function: Callable[..., Any], *arguments: Any) -> Any:
    """`graph.apply` for a function that may close over NumPy arrays.

    JAX remembers each such array at the precision of its first use. After a fit in float32, a trace in
    float64 would fail or silently lose digits, and the user's next fit likewise. Clearing JAX's caches is the
    only cure, and it makes the user's own code compile again, so it is done only on these symptoms.
    """
    try:
        outputs = apply(function, *arguments)
        stale = any(node.dtype.itemsize != jax.dtypes.canonicalize_dtype(float).itemsize for node in _arrays(outputs))
    except TypeError as error:
        if isinstance(error, jax.errors.JAXTypeError):
            raise
        stale = True
    if stale:
        jax.clear_caches()
        outputs = apply(function, *arguments)
    if _borrowed.get() and any(node.source and node.source() is not None for node in _arrays(outputs)):
        jax.clear_caches()
    return outputs


def trace_per_sample(
    function: Callable[..., Any], sample: dict[str, Node], shared: dict[str, Node], *rest: Any
) -> Node:
    """The scalar ``function(sample | shared, *rest)``, whether it is written for one sample or for arrays of them."""
    block = {name: placeholder("sample", name, (_PROBE, *node.shape), node.dtype) for name, node in sample.items()}
    on_arrays = None
    with suppress(TypeError, ValueError, IndexError):  # Any real fault is raised again below.
        on_arrays = trace(function, shared | block, *rest)
    if not isinstance(on_arrays, Node) or on_arrays.shape != (_PROBE,):
        result = trace(function, shared | sample, *rest)
        if not isinstance(result, Node) or result.shape:
            raise InputError(f"it must return one number per sample, not {getattr(result, 'shape', result)}.")
        return result
    for node in ancestry(on_arrays):
        across_samples = node.op.startswith(("cum", "sort", "rev")) and node.shape == (_PROBE,)
        if "sample" in node.kinds and (across_samples or not node.shape or np.prod(node.shape) % _PROBE):
            raise InputError(
                f"it combines different samples (in a {node.op!r}), so it is not a density of one sample. "
                "Remove any sum, mean or maximum over samples: the density need not be normalised."
            )

    def on_one(sample: dict[str, Any], shared: dict[str, Any], *rest: Any) -> Any:
        return function(shared | {name: value[None] for name, value in sample.items()}, *rest).reshape(())

    return trace(on_one, sample, shared, *rest)


def _arrays(outputs: Any) -> list[Node]:
    return [node for node in ancestry(outputs) if node.source and node.dtype.kind in "fi"]
