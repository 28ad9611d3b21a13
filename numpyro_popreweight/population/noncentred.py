"""Solving a non-centred site, such as ``theta = mu + tau * eta``, for its per-event latent."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.scipy.special import logit

from ..compiler.graph import Node, apply

# For each operation and each operand in turn: the operand, given the result and the other operand.
_INVERSES: dict[str, tuple[Callable[..., Any], ...]] = {
    "add": (lambda y, b: y - b, lambda y, a: y - a),
    "sub": (lambda y, b: y + b, lambda y, a: a - y),
    "mul": (lambda y, b: y / b, lambda y, a: y / a),
    "div": (lambda y, b: y * b, lambda y, a: a / y),
    "neg": (jnp.negative,),
    "exp": (jnp.log,),
    "log": (jnp.exp,),
    "logistic": (logit,),
}


def invert(site: Node, latent: Node, value: Node) -> tuple[Node, Node] | None:
    """The latent at which ``site`` equals ``value``, and the log Jacobian of each element; None if there is no rule."""
    steps, others = [], []
    while site != latent:
        sides = [side for side, operand in enumerate(site.operands) if latent.name in operand.inputs]
        if site.op not in _INVERSES or len(sides) != 1 or site.operands[sides[0]].shape != site.shape:
            return None
        steps.append(_INVERSES[site.op][sides[0]])
        others.append([operand for side, operand in enumerate(site.operands) if side != sides[0]])
        site = site.operands[sides[0]]

    def solve(value: Any, others: list[list[Any]]) -> tuple[Any, Any]:
        log_jacobian = jnp.zeros_like(value)
        for step, other in zip(steps, others, strict=True):
            value, slope = jax.jvp(lambda y: step(y, *other), (value,), (jnp.ones_like(value),))  # noqa: B023
            log_jacobian += jnp.log(jnp.abs(slope))
        return value, log_jacobian

    return apply(solve, value, others)
