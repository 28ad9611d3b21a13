"""A log likelihood as a sum of terms, each with its coefficient."""

from collections.abc import Callable, Iterator
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from ..compiler.graph import Node, ancestry, apply
from .host import Host
from .views import data_of, is_move, origins


def terms_of(
    total: Node, constants: Host, is_term: Callable[[Node, np.ndarray], bool] = lambda *_: False
) -> tuple[dict[Node, np.ndarray], dict[Node, list[Node]]]:
    """The terms with the coefficient of each element, and for every node on the way those that it is added into.

    A cut, such as ``where(too_noisy, -inf, x)``, counts as ``x``. ``is_term`` stops the search early.
    """
    coefficients, terms = {total: np.ones(total.shape)}, {}
    parents: dict[Node, list[Node]] = {total: []}
    for node in reversed(ancestry(total)):
        if node not in coefficients or not node.kinds or not coefficients[node].any():
            continue
        coefficient = coefficients.pop(node)
        shares = [] if is_term(node, coefficient) else list(_shares(node, coefficient, constants))
        if not shares:
            terms[node] = coefficient
        for operand, share in shares:
            coefficients[operand] = coefficients.get(operand, 0) + _fitted(share, operand.shape)
            parents.setdefault(operand, []).append(node)
    return terms, parents


def guarded(node: Node) -> int | None:
    """Which operand this is, unless a cut, a floor or a test for NaN puts a constant in its place."""
    varying = [side for side, x in enumerate(node.operands) if x.kinds and x.is_float]
    if node.op == "select_n" and node.operands[0].kinds and len(node.operands) == 3 and len(varying) == 1:
        return varying[0]
    return varying[0] if node.op in ("max", "min", "clamp") and len(varying) == 1 else None


def _shares(node: Node, coefficient: np.ndarray, constants: Host) -> Iterator[tuple[Node, np.ndarray]]:
    """What the operands of a linear operation count for."""
    operands = node.operands
    signs = {"add": (1, 1), "add_any": (1, 1), "sub": (1, -1), "neg": (-1,), "convert_element_type": (1,)}.get(node.op)
    if signs and operands[0].is_float:
        yield from ((x, sign * coefficient) for x, sign in zip(operands, signs, strict=True))
    elif (side := guarded(node)) is not None:
        yield operands[side], coefficient
    elif node.op == "select_n" and not operands[0].kinds:
        (chosen,) = constants(operands[:1])
        yield from ((x, coefficient * (chosen == case)) for case, x in enumerate(operands[1:]))
    elif node.op in ("mul", "div") and not operands[1].kinds:
        with np.errstate(all="ignore"):
            yield operands[0], coefficient * constants(operands[1:])[0].astype(float) ** (1 if node.op == "mul" else -1)
    elif node.op == "mul" and not operands[0].kinds:
        yield operands[1], coefficient * constants(operands[:1])[0]
    elif node.op == "reduce_sum":
        yield operands[0], np.expand_dims(coefficient, tuple(node.params["axes"]))
    elif is_move(node):
        moved, starts = origins(node, constants)
        flat = np.bincount(moved.ravel() + 1, coefficient.ravel(), starts[-1] + 1)[1:]
        parts = np.split(flat, starts[1:-1])
        yield from ((x, part.reshape(x.shape)) for x, part in zip(data_of(node), parts, strict=True))


def _fitted(share: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Added up along the axes that an operand was broadcast to, and repeated along those that were summed."""
    if not shape:
        return np.asarray(np.sum(share))
    return np.broadcast_to(share.sum(tuple(axis for axis, n in enumerate(shape) if n == 1), keepdims=True), shape)


def combined(terms: dict[Node, Any], shape: tuple[int, ...] = ()) -> Node:
    """The sum of terms with their coefficients: as one number, or element by element in this shape."""

    def add(values: list[Array]) -> Array:
        total = jnp.zeros(shape)
        for x, c in zip(values, terms.values(), strict=True):
            scaled = x if np.all(abs(c) == 1) else x * np.asarray(abs(c), x.dtype)
            scaled = scaled.reshape(shape) if scaled.size == total.size else scaled.sum()
            total = total - scaled if np.all(c < 0) else total + scaled  # What is subtracted is no event's sum.
        return total

    return apply(add, list(terms))


def is_one_number(node: Node) -> bool:
    """Whether it is, however it is broadcast."""
    while node.size > 1 and is_move(node) and len(data_of(node)) == 1:
        node = node.operands[0]
    return node.size == 1
