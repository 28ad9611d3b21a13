"""Compiled code that is kept across calls, shared between threads and tuned for the processor."""

import threading
from collections.abc import Callable, Hashable
from functools import cache, lru_cache, partial
from typing import Any

import jax
import numpy as np

from .graph import Node, evaluate, placeholders

_ROWS_PER_CALL = 4096


class _Executable:
    def __init__(self, function: Callable[..., Any]) -> None:
        self._function, self._lock = function, threading.Lock()
        self._compiled: Any = None

    def ready(self, arguments: Any) -> Any:
        with self._lock:
            self._compiled = self._compiled or jax.jit(self._function).lower(*arguments).compile(compiler_options())
        return self._compiled


@lru_cache(maxsize=64)
def _executable(function: Callable[..., Any], settings: tuple[Any, ...], signature: Hashable) -> _Executable:
    return _Executable(partial(function, **dict(settings)))


def compiled(function: Callable[..., Any], *arguments: Any, **settings: Hashable) -> Callable[..., Any]:
    """``function`` compiled for arguments of these shapes, with its keyword arguments fixed.

    Unlike ``jax.jit``'s, this cache outlives ``jax.clear_caches()``, and two threads never compile the same thing.
    """
    leaves, tree = jax.tree.flatten(arguments)
    signature = tree, tuple((leaf.shape, leaf.dtype) for leaf in leaves), jax.config.jax_enable_x64
    return _executable(function, tuple(settings.items()), signature).ready(arguments)


def run(function: Callable[..., Any], *arguments: Any, **settings: Hashable) -> Any:
    """Call the `compiled` function."""
    return compiled(function, *arguments, **settings)(*arguments)


@cache
def compiler_options() -> dict[str, Any]:
    """XLA keeps to 256-bit vectors unless told. The option is ignored by processors that have no wider ones."""
    return {"xla_cpu_prefer_vector_width": 512} if jax.default_backend() == "cpu" else {}


def for_each_sample(output: Node, table: dict[str, np.ndarray], size: int) -> np.ndarray:
    """Compute a node for each row of a table, in blocks of one length, so that it is compiled once."""
    columns = {name: np.asarray(table[name], node.dtype) for name, node in placeholders(output, "sample").items()}
    blocks = [{name: padded(x[start:], _ROWS_PER_CALL) for name, x in columns.items()} for start in range(0, size, _ROWS_PER_CALL)]
    return np.concatenate([run(_on_samples, block, output=output) for block in blocks])[:size]


def for_each_draw(outputs: tuple[Node, ...], hyper: dict[str, np.ndarray], size: int) -> tuple[jax.Array, ...]:
    """Compute nodes for ``size`` hyper draws. A few go at a time, because each may need a large grid."""
    needed = {name: padded(hyper[name], size).astype(x.dtype) for name, x in placeholders(outputs, "hyper").items()}
    return run(_on_draws, needed, outputs=outputs, size=size)


def padded(array: np.ndarray, size: int) -> np.ndarray:
    """The first ``size`` rows. The last row fills any gap, since made-up values could give NaN."""
    return array[:size] if len(array) >= size else array.take(np.arange(size), axis=0, mode="clip")


def _on_samples(block: dict[str, Any], *, output: Node) -> Any:
    return jax.vmap(lambda row: evaluate(output, sample=row), axis_size=_ROWS_PER_CALL)(block)


def _on_draws(hyper: dict[str, Any], *, outputs: tuple[Node, ...], size: int) -> Any:
    return jax.lax.map(lambda draw: evaluate(outputs, hyper=draw[0]), (hyper, np.arange(size)), batch_size=min(size, 32))
