"""Compiled code that is kept across calls, shared between threads and tuned for the processor."""

import threading
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from functools import lru_cache, partial
from typing import Any

import jax
from jax.stages import Compiled

from ..compiler.tracing import TRACING


@dataclass
class _Slot:
    lock: threading.Lock = field(default_factory=threading.Lock)
    code: Compiled | None = None


@lru_cache(maxsize=64)
def _slot(*key: Hashable) -> _Slot:
    return _Slot()


def compiled(
    function: Callable[..., Any], *arguments: Any, optimise: bool = True, strict: bool = False, **settings: Hashable
) -> Compiled:
    """``function`` compiled for arguments of these shapes, with its keyword arguments fixed.

    Unlike ``jax.jit``'s, this cache outlives ``jax.clear_caches()``, and two threads never compile the same thing.
    """
    leaves, tree = jax.tree.flatten(arguments)
    signature = tree, tuple((leaf.shape, leaf.dtype) for leaf in leaves), jax.config.jax_enable_x64
    slot = _slot(function, tuple(settings.items()), optimise, signature)
    with slot.lock:
        slot.code = slot.code or compile_now(
            partial(function, **settings), *arguments, optimise=optimise, strict=strict
        )
    return slot.code


def run(function: Callable[..., Any], *arguments: Any, **settings: Any) -> Any:
    """Call the `compiled` function."""
    return compiled(function, *arguments, **settings)(*arguments)


def compile_now(function: Callable[..., Any], *arguments: Any, optimise: bool = True, strict: bool = False) -> Compiled:
    """Compile with our options or, if XLA refuses them and this is not ``strict``, with its own."""
    with TRACING:
        lowered = jax.jit(function).lower(*arguments)
    try:
        return lowered.compile(compiler_options(optimise))
    except jax.errors.JaxRuntimeError:
        if strict:
            raise
        return lowered.compile()


def compiler_options(optimise: bool) -> dict[str, Any]:
    """On a CPU: its widest vectors, and one thread for each call, since each core has a call of its own."""
    options = {"xla_cpu_prefer_vector_width": 512, "xla_disable_hlo_passes": "cpu-parallel-task-assigner"}
    return options | {"xla_backend_optimization_level": 2 * optimise} if jax.default_backend() == "cpu" else {}
