"""Compiled code that is kept across calls, shared between threads and tuned for the processor."""

import math
import threading
from collections.abc import Callable, Hashable
from functools import lru_cache, partial
from typing import Any

import jax
import numpy as np

from ..compiler.graph import Node, ancestry, evaluate, placeholders

_ROWS_PER_CALL, _NUMBERS_PER_CALL = 4096, 2**19
_WORTH_OPTIMISING = 20_000  # Numbers in a row. Below this, optimising takes longer than it saves.


class _Executable:
    def __init__(self, function: Callable[..., Any], optimise: bool) -> None:
        self._function, self._options, self._lock = function, compiler_options(optimise), threading.Lock()
        self._compiled: Any = None

    def ready(self, arguments: Any) -> Any:
        with self._lock:
            self._compiled = self._compiled or jax.jit(self._function).lower(*arguments).compile(self._options)
        return self._compiled


@lru_cache(maxsize=64)
def _executable(
    function: Callable[..., Any], settings: tuple[Any, ...], optimise: bool, signature: Hashable
) -> _Executable:
    return _Executable(partial(function, **dict(settings)), optimise)


def compiled(function: Callable[..., Any], *arguments: Any, optimise: bool = True, **settings: Hashable) -> Any:
    """``function`` compiled for arguments of these shapes, with its keyword arguments fixed.

    Unlike ``jax.jit``'s, this cache outlives ``jax.clear_caches()``, and two threads never compile the same thing.
    """
    leaves, tree = jax.tree.flatten(arguments)
    signature = tree, tuple((leaf.shape, leaf.dtype) for leaf in leaves), jax.config.jax_enable_x64
    return _executable(function, tuple(settings.items()), optimise, signature).ready(arguments)


def run(function: Callable[..., Any], *arguments: Any, **settings: Any) -> Any:
    """Call the `compiled` function."""
    return compiled(function, *arguments, **settings)(*arguments)


def compiler_options(optimise: bool = True) -> dict[str, Any]:
    """On a CPU: its widest vectors, and one thread for each call, since each core has a call of its own."""
    options = {"xla_cpu_prefer_vector_width": 512, "xla_disable_hlo_passes": "cpu-parallel-task-assigner"}
    return options | {"xla_backend_optimization_level": 2 * optimise} if jax.default_backend() == "cpu" else {}


def for_each_row(
    outputs: tuple[Node, ...], kind: str, table: dict[str, np.ndarray], size: int
) -> tuple[np.ndarray, ...]:
    """Compute nodes for ``size`` rows of one kind of input, in blocks of one length, so that it is compiled once."""
    if not outputs:
        return ()
    # A row may need a large grid of its own.
    largest = max(math.prod(node.shape) for node in ancestry(outputs))
    length = max(1, min(_ROWS_PER_CALL, _NUMBERS_PER_CALL // largest))
    columns = {name: np.asarray(table[name], node.dtype) for name, node in placeholders(outputs, kind).items()}
    blocks = (
        {name: padded(x[min(start, len(x) - 1) :], length) for name, x in columns.items()}
        for start in range(0, size, length)
    )
    settings = {"outputs": outputs, "kind": kind, "length": length, "optimise": largest > _WORTH_OPTIMISING}
    parts = [run(_on_block, block, **settings) for block in blocks]
    return tuple(np.concatenate(part)[:size] for part in zip(*parts, strict=True))


def padded(array: np.ndarray, size: int) -> np.ndarray:
    """The first ``size`` rows. The last row fills any gap, since made-up values could give NaN."""
    return array[:size] if len(array) >= size else array.take(np.arange(size), axis=0, mode="clip")


def _on_block(block: dict[str, Any], *, outputs: tuple[Node, ...], kind: str, length: int) -> Any:
    return jax.vmap(lambda row: evaluate(outputs, None, Node.bind, **{kind: row}), axis_size=length)(block)
