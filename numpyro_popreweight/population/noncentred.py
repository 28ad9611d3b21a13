"""Solving deterministic sites, such as ``mu + tau * eta`` or the parts of ``mu + z @ L.T``, for a per-event latent.

The way from the sites back to the latent is a series of steps, each elementwise or affine in one event's numbers.
"""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import logit

from ..compiler.graph import Node, ancestry, apply, evaluate, placeholder, replace
from .alignment import Alignment
from .axes import Axes, as_vectors, in_place, possible_axes

# For each operation and each operand in turn: the operand, given the result and the other operand.
_INVERSES: dict[str, tuple[Any, ...]] = {
    "add": (lambda y, b: y - b, lambda y, a: y - a),
    "sub": (lambda y, b: y + b, lambda y, a: a - y),
    "mul": (lambda y, b: y / b, lambda y, a: y / a),
    "div": (lambda y, b: y * b, lambda y, a: a / y),
    "neg": (jnp.negative,),
    "exp": (jnp.log,),
    "log": (jnp.exp,),
    "logistic": (logit,),
    "pow": (None, lambda y, a: jnp.log(y) / jnp.log(a)),
    **dict.fromkeys(("max", "min"), (lambda y, _: y,) * 2),
}
_FALSE_SLOPES = ("floor", "ceil", "round", "sign", "rem", "stop_gradient", "custom_")
_UNKNOWN = "the unknown of an affine map"


class Carrier(NamedTuple):
    """The sample site that has the distribution of some columns: a column's own, or the latent behind them."""

    columns: tuple[str, ...]
    axes: Axes
    elementwise: bool = True


class Solution(NamedTuple):
    """A latent as a function of columns."""

    carrier: Carrier
    values: dict[Node, Node]
    """The latent, and each array between it and the sites."""
    log_jacobian: Node
    """By event."""


class _Known(NamedTuple):
    """An array of the model, and its value as a function of the columns."""

    node: Node
    axes: Axes
    value: Node


def solve(model: Alignment, sites: dict[str, Node], latent: Node) -> Solution | None:
    """The latent at which these sites equal their columns; None if there is no rule."""
    known = [_Known(x, model.axes[n], apply(partial(model.as_site, n), model.input(n))) for n, x in sites.items()]
    values, log_slopes, elementwise = {x.node: x.value for x in known}, [], True
    while len(known) > 1 or known[0].node != latent:
        steps = ((i, step) for i, x in enumerate(known) if (step := _undo_elementwise(x, latent)))
        if found := next(steps, None):
            position, (solved, log_slope) = found
            known[position] = solved
        elif len({x.node for x in known}) == len(known) and (step := _undo_affine(model, known, latent)):
            solved, log_slope = step
            known, elementwise = [solved], False
        else:
            return None
        values[solved.node] = solved.value
        log_slopes.append(log_slope)
    log_jacobian = apply(lambda x: sum(x, jnp.zeros(model.batch)), log_slopes)
    return Solution(Carrier(tuple(sites), known[0].axes, elementwise), values, log_jacobian)


def _undo_elementwise(known: _Known, latent: Node) -> tuple[_Known, Node] | None:
    node = known.node
    sides = [side for side, operand in enumerate(node.operands) if latent.name in operand.inputs]
    if node.op not in _INVERSES or len(sides) != 1 or node.operands[sides[0]].shape != node.shape:
        return None
    if not _INVERSES[node.op][sides[0]] or (node.op in ("max", "min") and not _only_rounds_a_sigmoid(node)):
        return None

    def undo(result: Array, others: list[Array]) -> tuple[Array, Array]:
        value, slope = jax.jvp(lambda y: _INVERSES[node.op][sides[0]](y, *others), (result,), (jnp.ones_like(result),))
        return value, as_vectors(jnp.log(jnp.abs(slope)), known.axes).sum(-1)

    value, log_slope = apply(undo, known.value, [x for side, x in enumerate(node.operands) if side != sides[0]])
    return _Known(node.operands[sides[0]], known.axes, value), log_slope


def _only_rounds_a_sigmoid(node: Node) -> bool:
    """NumPyro keeps a sigmoid just clear of 0 and 1."""
    while node.op in ("max", "min"):
        limit, node = sorted(node.operands, key=lambda x: bool(x.kinds))
        with jax.ensure_compile_time_eval():
            if limit.kinds or np.any(abs(np.asarray(evaluate(limit)) - 0.5) < 0.5 - 1e-6):
                return False
    return node.op == "logistic"


def _undo_affine(model: Alignment, known: list[_Known], latent: Node) -> tuple[_Known, Node] | None:
    """Solve for an earlier array, of which the known ones are an affine map."""

    def joined(arrays: Sequence[Array]) -> Array:
        return jnp.concatenate([as_vectors(x, each.axes) for x, each in zip(arrays, known, strict=True)], -1)

    target = apply(joined, [x.value for x in known])
    unknown = placeholder("catalog", _UNKNOWN, target.shape, float)
    images = []
    for source, axes in _sources(model, [x.node for x in known], latent):
        stand_in = apply(partial(in_place, shape=source.shape, axes=axes), unknown)
        image = apply(joined, replace([x.node for x in known], {source: stand_in}))
        if latent.name not in image.inputs:
            images.append((source, axes, image))
    # An array that follows from the columns alone comes first. The events' data may depend on it.
    for source, axes, image in sorted(images, key=lambda found: "hyper" in found[2].kinds):
        if matrix := _matrix(model, image, unknown):
            offset = replace(image, {unknown: apply(partial(jnp.zeros, unknown.shape))})
            solved, log_slope = apply(_solve_linear, matrix, apply(jnp.subtract, target, offset))
            return _Known(source, axes, apply(partial(in_place, shape=source.shape, axes=axes), solved)), log_slope
    return None


def _sources(model: Alignment, known: list[Node], latent: Node) -> Iterator[tuple[Node, Axes]]:
    """The arrays from the latent onwards that have as many numbers as it, with each way that they may hold events."""
    for node in ancestry(known):
        if latent.name in node.inputs and node not in known and node.size == latent.size:
            for axes in possible_axes(node.shape, model.layout.size) if model.joint else [()]:
                yield node, axes


def _matrix(model: Alignment, image: Node, unknown: Node) -> Node | None:
    """The Jacobian, by event if it differs between them. None unless each event has an affine map of its own."""
    if not model.joint:
        return _constant_jacobian(image, unknown)
    row = placeholder("sample", _UNKNOWN, unknown.shape[1:], float)
    own = apply(jnp.stack, [model.own_element(image, (k,), {unknown: row}) for k in range(row.shape[0])])
    if unknown.name in own.inputs or not (matrix := _constant_jacobian(own, row)):
        return None
    return matrix if matrix.kinds <= {"hyper"} else _constant_jacobian(image, unknown)


def _constant_jacobian(image: Node, unknown: Node) -> Node | None:
    steps = [node for node in ancestry(image) if unknown.name in node.inputs]
    if not steps or any(not node.is_float or node.op.startswith(_FALSE_SLOPES) for node in steps):
        return None
    others = list(dict.fromkeys(x for node in steps for x in node.operands if unknown.name not in x.inputs))

    def jacobian(point: Array, values: list[Array]) -> Array:
        given = dict(zip(others, values, strict=True))
        return jax.jacfwd(lambda shift: evaluate(image, given | {unknown: point + shift}))(jnp.zeros(point.shape[-1]))

    matrix = apply(jacobian, unknown, others)
    return None if unknown.name in matrix.inputs else matrix


def _solve_linear(matrix: Array, target: Array) -> tuple[Array, Array]:
    """The solution and its log Jacobian, by Gram-Schmidt, which needs no pivots and which the compiler can follow."""
    size = matrix.shape[-1]
    done: list[tuple[Array, Array]] = []  # Each orthonormal row, and its coefficients in the rows of the matrix.
    log_slope = jnp.zeros(target.shape[:-1])
    for i, unit in enumerate(np.eye(size)):
        row, mix = jax.lax.index_in_dim(matrix, i, matrix.ndim - 2, keepdims=False), jnp.asarray(unit, matrix.dtype)
        for earlier, earlier_mix in done:
            overlap = (row * earlier).sum(-1, keepdims=True)
            row, mix = row - overlap * earlier, mix - overlap * earlier_mix
        length = jnp.sqrt((row**2).sum(-1, keepdims=True))
        done.append((row / length, mix / length))
        log_slope -= jnp.log(length).squeeze(-1)
    inverse = sum(jnp.expand_dims(row, -1) * jnp.expand_dims(mix, -2) for row, mix in done)
    return (inverse * jnp.expand_dims(target, -2)).sum(-1), log_slope
