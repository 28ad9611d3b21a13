"""Functions that bring their own derivative rule, such as ``xlogy``, ``log_ndtr`` and a user's ``custom_jvp``."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.special import xlog1py, xlogy

from .graph import Node, apply, inline, rewrite

Binary = Callable[[Array, Array], Array]


def known_function(node: Node) -> Binary | None:
    """Which of the functions that we have a faster form of this is, going by what it computes."""
    if node.op != "custom_jvp_call" or len(node.operands) != 2 or not all(x.is_float for x in node.operands):
        return None
    for function in (jnp.logaddexp, xlogy, xlog1py):
        try:
            if apply(function, *node.operands) == node:
                return function
        except (TypeError, ValueError):  # The operands do not broadcast.
            return None
    return None


def open_calls(outputs: Any, all_of_them: bool = False) -> Any:
    """Put their bodies in the place of calls that act on samples. That keeps the values, but not the derivatives."""

    def rule(node: Node) -> Node:
        if node.op != "custom_jvp_call" or node.kinds <= {"hyper"} or (known_function(node) and not all_of_them):
            return node
        return open_calls(inline(node.params["call_jaxpr"], node.operands)[node.result], all_of_them)

    return rewrite(outputs, rule)


def slope(node: Node, position: int) -> Node:
    """An elementwise call's derivative in one operand, by its own rule."""

    def along(*values: Array) -> Array:
        x = values[position]
        return jax.jvp(lambda x: node.bind(*values[:position], x, *values[position + 1 :]), (x,), (jnp.ones_like(x),))[
            1
        ]

    return open_calls(apply(along, *node.operands))


@jax.custom_jvp
def with_slopes(value: Array, operands: list[Array], slopes: list[Array]) -> Array:
    """``value``, with these derivatives in these operands."""
    return value


@with_slopes.defjvp
def _with_slopes_jvp(primals: tuple[Any, ...], tangents: tuple[Any, ...]) -> tuple[Array, Any]:
    return with_slopes(*primals), sum(slope * step for slope, step in zip(primals[2], tangents[1], strict=True))
