"""One element of an array, computed without the rest of the array.

This takes one event's term out of a joint model's plate in constant time. It also unrolls short axes
(mixture components, small vectors), which would otherwise be the innermost loop and defeat SIMD.
"""

import math
from collections.abc import Callable, Mapping
from functools import cache, reduce
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from .calls import known_function, open_calls, slope, with_slopes
from .graph import Node, ancestry, apply, placeholders

Index = tuple[Any, ...]
"""One entry per axis: an int, or along an axis of events the node that holds the event's position on it."""
Element = Callable[[Node, Index], Node]

LONGEST_UNROLLED = 16
LONGEST_UNROLLED_IN_PLATE = 512

ELEMENTWISE = """abs acos acosh add add_any and asin asinh atan atan2 atanh bessel_i0e bessel_i1e cbrt ceil clamp
    convert_element_type copy cos cosh digamma div eq erf erf_inv erfc exp exp2 expm1 floor ge gt igamma igammac
    integer_pow is_finite le lgamma log log1p logistic lt max min mul ne neg nextafter not or polygamma pow
    regularized_incomplete_beta rem round rsqrt select_n sign sin sinh sqrt square stop_gradient sub tan tanh xor
    """.split()  # noqa: SIM905
_FOLDS = {
    "reduce_sum": lax.add,
    "reduce_prod": lax.mul,
    "reduce_max": lax.max,
    "reduce_min": lax.min,
    "reduce_and": lax.bitwise_and,
    "reduce_or": lax.bitwise_or,
}


def element_of(array: Node, index: Index = (), rows: Mapping[Node, tuple[int, Node]] | None = None) -> Node:
    """The scalar ``array[index]``.

    ``rows`` maps an input that holds all events to its event axis and to the input that holds this event's row.
    """

    @cache
    def element(node: Node, index: Index) -> Node:
        if rows and node in rows and isinstance(index[rows[node][0]], Node):
            axis, row = rows[node]
            return element(row, index[:axis] + index[axis + 1 :])
        rule = _RULES.get(node.op) if node.mixed or _in_plate(index) or node.op == "broadcast_in_dim" else None
        return (rule and rule(node, index, element)) or _look_up(node, index)

    # Working upwards keeps the recursion shallow.
    for node in ancestry(array):
        if node.mixed and math.prod(node.shape) == 1:
            element(node, (0,) * len(node.shape))
    return element(array, index)


def _in_plate(index: Index) -> bool:
    return any(isinstance(entry, Node) for entry in index)


def _too_long(length: int, index: Index) -> bool:
    return not 0 < length <= (LONGEST_UNROLLED_IN_PLATE if _in_plate(index) else LONGEST_UNROLLED)


def _look_up(node: Node, index: Index) -> Node:
    if not index:
        return node
    moving = {axis: entry for axis, entry in enumerate(index) if isinstance(entry, Node)}
    return apply(lambda x, moving: x[tuple(moving.get(axis, i) for axis, i in enumerate(index))], node, moving)


def _within(index: Index, shape: tuple[int, ...]) -> Index:
    """An index into an operand that is broadcast."""
    return tuple(0 if size == 1 else entry for entry, size in zip(index, shape, strict=False))


def _spread(entries: Mapping[int, Any], others: Index) -> Index:
    """An index that has ``entries`` at their axes, and ``others`` in order at the rest."""
    rest = iter(others)
    return tuple(entries[axis] if axis in entries else next(rest) for axis in range(len(entries) + len(others)))


def _moved(index: Index, axis: int, entry: int) -> Index:
    return (*index[:axis], entry, *index[axis + 1 :])


def _keeps_plate(operand: Node, node: Node, index: Index) -> bool:
    """Whether an operation leaves the length of the events' axis as it is."""
    return all(old == new for i, old, new in zip(index, operand.shape, node.shape, strict=True) if isinstance(i, Node))


def _elementwise(node: Node, index: Index, element: Element) -> Node:
    return node.on([element(x, _within(index, x.shape)) for x in node.operands], shape=())


def _broadcast(node: Node, index: Index, element: Element) -> Node:
    (x,) = node.operands
    return element(x, _within(tuple(index[axis] for axis in node.params["broadcast_dimensions"]), x.shape))


def _transpose(node: Node, index: Index, element: Element) -> Node:
    return element(node.operands[0], _spread(dict(zip(node.params["permutation"], index, strict=True)), ()))


def _reshape(node: Node, index: Index, element: Element) -> Node | None:
    (x,) = node.operands
    if node.op == "reshape" and node.params["dimensions"] is not None:
        return None
    strides = [math.prod(node.shape[axis + 1 :]) for axis in range(len(index))]
    offset = sum(entry * stride for entry, stride in zip(index, strides, strict=True) if not isinstance(entry, Node))
    source: list[Any] = [int(entry) for entry in np.unravel_index(offset, x.shape)]
    moving = {axis: entry for axis, entry in enumerate(index) if isinstance(entry, Node) and node.shape[axis] > 1}
    for axis in list(moving):
        if parts := _axes_within(x.shape, node.shape, axis):
            for part, digit in zip(parts, _digits(moving.pop(axis), [x.shape[i] for i in parts]), strict=True):
                source[part] = digit
    for axis in range(len(x.shape)):
        if (parts := _axes_within(node.shape, x.shape, axis)) and moving.keys() >= set(parts):
            digits = [moving.pop(part) for part in parts]
            (source[axis],) = placeholders(digits, "event").values()
            if digits != _digits(source[axis], [node.shape[i] for i in parts]):  # They lead to another event.
                return None
    return None if moving else element(x, tuple(source))


def _axes_within(shape: tuple[int, ...], other: tuple[int, ...], axis: int) -> list[int]:
    """The axes that a reshape makes of exactly one axis of the other shape, if there are such."""
    low, high = math.prod(other[axis + 1 :]), math.prod(other[axis:])
    inside = [i for i, n in enumerate(shape) if n > 1 and low <= math.prod(shape[i + 1 :]) <= high // n]
    return inside if math.prod(shape[i] for i in inside) == other[axis] else []


def _digits(position: Node, sizes: list[int]) -> list[Node]:
    """An event's position in each of some nested plates."""
    if len(sizes) == 1:
        return [position]
    return apply(lambda i: [i // math.prod(sizes[axis + 1 :]) % n for axis, n in enumerate(sizes)], position)


def _slice(node: Node, index: Index, element: Element) -> Node | None:
    (x,) = node.operands
    if not _keeps_plate(x, node, index):
        return None
    steps = zip(index, node.params["start_indices"], node.params["strides"] or [1] * len(index), strict=True)
    return element(x, tuple(i if isinstance(i, Node) else start + i * step for i, start, step in steps))


def _join(node: Node, index: Index, element: Element) -> Node | None:
    axis = node.params["axis" if node.op == "stack" else "dimension"]
    before, position, after = index[:axis], index[axis], index[axis + 1 :]
    if isinstance(position, Node):
        return None
    if node.op == "stack":
        return element(node.operands[position], before + after)
    part, position = [(x, i) for x in node.operands for i in range(x.shape[axis])][position]
    return element(part, (*before, position, *after))


def _fold(node: Node, index: Index, element: Element) -> Node | None:
    (x,), axes = node.operands, node.params["axes"]
    sizes = [x.shape[axis] for axis in axes]
    if _too_long(math.prod(sizes), index):
        return None
    terms = [element(x, _spread(dict(zip(axes, at, strict=True)), index)) for at in np.ndindex(*sizes)]
    return apply(lambda terms: reduce(_FOLDS[node.op], terms), terms)


def _dot(node: Node, index: Index, element: Element) -> Node | None:
    summed, batched = node.params["dimension_numbers"]
    sizes = [node.operands[0].shape[axis] for axis in summed[0]]
    if _too_long(math.prod(sizes), index):
        return None
    batch, split = len(batched[0]), len(node.operands[0].shape) - len(summed[0])
    free = index[batch:split], index[split:]

    def factor(side: int, at: Index) -> Node:
        entries = dict(zip((*batched[side], *summed[side]), index[:batch] + at, strict=True))
        return element(node.operands[side], _spread(entries, free[side]))

    pairs = [(factor(0, at), factor(1, at)) for at in np.ndindex(*sizes)]
    return apply(lambda pairs: reduce(lax.add, [a * b for a, b in pairs]).astype(node.dtype), pairs)


def _solve(node: Node, index: Index, element: Element) -> Node | None:
    """Forward substitution, which is how a multivariate normal whitens its argument."""
    matrix, right = node.operands
    *batch, row, column = index
    plain = [node.params[key] for key in ("left_side", "lower", "transpose_a", "unit_diagonal")] == [1, 1, 0, 0]
    if not plain or isinstance(row, Node) or _too_long(matrix.shape[-1], ()):
        return None
    solved = [(element(matrix, (*batch, row, k)), element(node, (*batch, k, column))) for k in range(row)]
    return apply(
        lambda total, solved, diagonal: (total - sum(a * b for a, b in solved)) / diagonal,
        element(right, index),
        solved,
        element(matrix, (*batch, row, row)),
    )


def _gather(node: Node, index: Index, element: Element) -> Node | None:
    """Indexing by an event's parameter, as in ``mu[group]`` or a categorical's probabilities."""
    (table, starts), dims = node.operands, node.params["dimension_numbers"]
    batch = tuple(entry for axis, entry in enumerate(index) if axis not in dims.offset_dims)
    offsets = tuple(index[axis] for axis in dims.offset_dims)
    if not _in_plate(index) or any(node.params["slice_sizes"][axis] != 1 for axis in dims.start_index_map):
        return None
    shared = zip(dims.operand_batching_dims, dims.start_indices_batching_dims, strict=True)
    at = _spread(dict.fromkeys(dims.collapsed_slice_dims, 0) | {axis: batch[of] for axis, of in shared}, offsets)
    sizes = [table.shape[axis] for axis in dims.start_index_map]
    if _too_long(math.prod(sizes), index):
        return None

    def entry(chosen: Index) -> Node:
        moved = dict(zip(dims.start_index_map, chosen, strict=True))
        return element(table, tuple(moved.get(axis, i) for axis, i in enumerate(at)))

    fill = node.params["fill_value"]

    def choose(entries: list[Any], start: list[Any]) -> Any:
        mode = node.params["mode"] if node.params["mode"] == lax.GatherScatterMode.FILL_OR_DROP else "clip"
        return (
            jnp.stack(entries)
            .reshape(sizes)
            .at[tuple(start)]
            .get(mode=mode, fill_value=fill, wrap_negative_indices=False)
        )

    start = [element(starts, (*batch, k)) for k in range(len(sizes))]
    return apply(choose, [entry(chosen) for chosen in np.ndindex(*sizes)], start)


def _rev(node: Node, index: Index, element: Element) -> Node | None:
    axes = node.params["dimensions"]
    if _in_plate(tuple(index[axis] for axis in axes)):
        return None
    return element(node.operands[0], tuple(node.shape[a] - 1 - i if a in axes else i for a, i in enumerate(index)))


def _tile(node: Node, index: Index, element: Element) -> Node | None:
    (x,) = node.operands
    if not _keeps_plate(x, node, index):
        return None
    return element(x, tuple(i if isinstance(i, Node) else i % size for i, size in zip(index, x.shape, strict=True)))


def _split(node: Node, index: Index, element: Element) -> Node | None:
    axis = node.params["axis"]
    if node.op == "unstack":
        return element(node.operands[0], _spread({axis: node.result}, index))
    if isinstance(index[axis], Node):
        return None
    return element(node.operands[0], _moved(index, axis, int(sum(node.params["sizes"][: node.result])) + index[axis]))


def _running(node: Node, index: Index, element: Element) -> Node | None:
    axis = node.params["axis"]
    if isinstance(index[axis], Node) or _too_long(node.shape[axis], index):
        return None
    span = range(index[axis], node.shape[axis]) if node.params["reverse"] else range(index[axis] + 1)
    terms = [element(node.operands[0], _moved(index, axis, i)) for i in span]
    return apply(lambda terms: reduce(_FOLDS[node.op.replace("cum", "reduce_")], terms), terms)


def _call(node: Node, index: Index, element: Element) -> Node | None:
    """An elementwise function with a derivative rule of its own, which is kept."""
    if not node.shape or any(len(x.shape) not in (0, len(node.shape)) for x in node.operands):
        return None
    operands = [element(x, _within(index, x.shape)) for x in node.operands]
    if function := known_function(node):
        return apply(function, *operands)
    body = open_calls(node, all_of_them=True)
    steps = [x for x in ancestry(body, open_calls(node.operands, all_of_them=True)) if x.kinds]
    spreads = (x.op == "broadcast_in_dim" and len(x.operands[0].shape) in (0, len(x.shape)) for x in steps)
    if not _in_plate(index) or not all(x.op in ELEMENTWISE or spread for x, spread in zip(steps, spreads, strict=True)):
        return None
    free = [position for position, x in enumerate(node.operands) if x.is_float and "hyper" in x.kinds]
    slopes = [element(slope(node, position), index) for position in free]
    return apply(with_slopes, element(body, index), [operands[position] for position in free], slopes)


_RULES: dict[str, Callable[[Node, Index, Element], Node | None]] = {
    **dict.fromkeys(ELEMENTWISE, _elementwise),
    **dict.fromkeys(_FOLDS, _fold),
    "broadcast_in_dim": _broadcast,
    "transpose": _transpose,
    "reshape": _reshape,
    "squeeze": _reshape,
    "slice": _slice,
    "concatenate": _join,
    "stack": _join,
    "dot_general": _dot,
    "triangular_solve": _solve,
    "gather": _gather,
    "rev": _rev,
    "tile": _tile,
    **dict.fromkeys(("split", "unstack"), _split),
    **dict.fromkeys(("cumsum", "cumprod", "cummax", "cummin"), _running),
    "custom_jvp_call": _call,
}
