"""Evaluating a graph so that what does not affect the result has no part in its gradient.

A branch that is not taken, or a sample outside the support, adds 0 × inf to a gradient, which is NaN. Here each
value is differentiated only where it acts on the result. Nothing else is dropped, so a finite gradient is right.
"""

from collections import Counter
from collections.abc import Mapping, Sequence

import jax.numpy as jnp
from jax import Array, lax

from .elements import ELEMENTWISE
from .graph import Node, evaluate

_LOOK_UPS = ("gather", "dynamic_slice")
_KEEP_INFINITIES = ("add", "sub", "mul", "neg", "log", "log1p", "square", "sqrt", "abs")

Mask = Array | bool


def evaluate_guarded(
    parts: tuple[Node, Node], steps: Sequence[Node], known: Mapping[Node, Array], event: Mapping[str, Array]
) -> tuple[Array, Array]:
    """A density's exponent and factor, by way of ``steps``, which come each after its operands."""
    needed = list(dict.fromkeys([*(x for node in steps for x in node.operands), *parts]))
    frozen = {node: lax.stop_gradient(x) for node, x in known.items()}
    values = dict(zip(needed, evaluate(needed, frozen, event=event), strict=True))
    alive = values[parts[0]] > -jnp.inf
    masks = _masks(parts, steps, values, alive)
    values |= known
    for node in steps:
        operands = [_only_where(masks.get((node, i), True), values[x]) for i, x in enumerate(node.operands)]
        values[node] = node.bind(*operands)
    return _only_where(alive, values[parts[0]]), _only_where(alive, values[parts[1]])


def _masks(
    parts: tuple[Node, Node], steps: Sequence[Node], values: Mapping[Node, Array], alive: Array
) -> dict[tuple[Node, int], Mask]:
    """Where each operand of each step acts on the result, for those that need a guard."""
    uses = Counter([*(x for node in steps for x in node.operands), *parts])
    in_a_chain = {node for node in steps if uses[node] == 1 and node.op not in _LOOK_UPS}
    acts: dict[Node, Mask] = dict.fromkeys(parts, alive)
    masks: dict[tuple[Node, int], Mask] = {}
    for node in reversed(steps):
        for position, operand in enumerate(node.operands):
            # A table is not guarded, which would copy it for each sample. What is looked up in it is.
            if node not in acts or node.op in _LOOK_UPS or "hyper" not in operand.kinds or not operand.is_float:
                continue
            here = _acts_on(node, position, values)
            aligned = node.op in ELEMENTWISE and node.shape == operand.shape
            mask = acts[node] & here if aligned else jnp.any(acts[node] & jnp.any(here))
            acts[operand] = acts[operand] | mask if operand in acts else mask
            if here is not True or operand not in in_a_chain:
                masks[node, position] = mask
        if node.op in _LOOK_UPS and node in acts:
            acts[node.operands[0]] = True
    return masks


def _acts_on(node: Node, position: int, values: Mapping[Node, Array]) -> Mask:
    """Where an operand has a part in the result of one step."""
    operand = values[node.operands[position]]
    if node.op == "select_n":
        return values[node.operands[0]] == position - 1
    if node.op in ("max", "min", "clamp"):
        return operand == values[node]
    return node.op in _KEEP_INFINITIES or ~jnp.isinf(operand)


def _only_where(mask: Mask, x: Array) -> Array:
    return x if mask is True else jnp.where(mask, x, lax.stop_gradient(x))
