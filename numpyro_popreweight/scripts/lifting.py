"""From a script's log Z to the log weight of one sample: its own expression, with each sum replaced by one term.

Elementwise work becomes a density of the script's own columns, which the compiler then treats like any other. Whatever
else the hyperparameters enter is computed whole for each draw, and looked up.
"""

from collections.abc import Callable, Generator
from functools import reduce
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ..catalog.tables import Table
from ..compiler.calls import known_function
from ..compiler.elements import ELEMENTWISE, LONGEST_UNROLLED
from ..compiler.graph import Node, ancestry, apply, constant, placeholder, replace
from .additive import guarded
from .logs import above
from .sums import Sums
from .views import Places, Run, View, merged, operand, traced_back, values_of

_NEGLIGIBLE = 1e-8  # Added to Z only to keep its logarithm finite.
_ON_LOGARITHMS: dict[str, Callable[..., Array]] = {"mul": lax.add, "div": lax.sub, "add": jnp.logaddexp}
Steps = Generator[View, Node, Node]


class NotSeparable(Exception):
    """An operation between the sums and their logarithm does not act on each event alone."""


class Lifted(NamedTuple):
    """A log weight, and its columns for every term of every event's sum."""

    log_weight: Node
    columns: Table
    lengths: np.ndarray
    """The terms of each event, padding included."""
    strands: list[View]
    """The terms themselves: one view, or one for each subpopulation."""


def lift(events: View, sample_sums: list[Node], sums: Sums) -> Lifted:
    """Each row of ``events`` is one log Z, which is to be linear in the ``sample_sums`` under its logarithm."""
    count = sum(len(run.places.flat) for run in events)
    lengths = _Lifter(events, sample_sums, sums, np.ones(count, int)).lengths()
    parts = np.split(lengths, np.cumsum([len(run.places.flat) for run in events])[:-1])
    rows = tuple(Run(node, Places(places.flat.repeat(n))) for (node, places), n in zip(events, parts, strict=True))
    lifter = _Lifter(events, sample_sums, sums, lengths)
    log_weight = lifter.scalar(rows)
    return Lifted(_folded(log_weight, sums), lifter.columns, lengths, lifter.strands)


class _Lifter:
    def __init__(self, events: View, sample_sums: list[Node], sums: Sums, lengths: np.ndarray) -> None:
        self.columns: Table = {}
        self.strands: list[View] = []
        self._events, self._sums, self._sample_sums = events, sums, set(sample_sums)
        self._outer = self._sample_sums.union(above(sample_sums, [run.node for run in events], past_maxima=True))
        self._rank = np.arange(lengths.sum()) - np.repeat(np.cumsum(lengths) - lengths, lengths)
        self._most_runs = len(lengths)
        self._done: dict[View, Node] = {}
        self._names: dict[tuple[str, int], str] = {}

    def lengths(self) -> np.ndarray:
        """The number of terms in each event's sums, which must agree."""
        pending, seen, found = [self._events], set(), []
        while pending:
            view = self._traced(pending.pop())
            if view in seen or not any(run.node in self._outer for run in view):
                continue
            seen.add(view)
            if all(run.node in self._sample_sums for run in view):
                found.append(np.concatenate([self._sums[node].lengths[places.flat] for node, places in view]))
            else:
                pending += self._rule(view)[0]
        if not found or any((lengths != found[0]).any() for lengths in found) or not found[0].all():
            raise NotSeparable("an event's sums differ in length, or are empty")
        return found[0]

    def scalar(self, view: View) -> Node:
        """The graph of one row. The steps are generators because a script can be deeper than Python's stack."""
        stack: list[tuple[View, Steps]] = [(view, self._steps(view))]
        result: Any = None
        while stack:
            try:
                wanted = stack[-1][1].send(result)
            except StopIteration as finished:
                result = self._done[stack.pop()[0]] = finished.value
                continue
            if (result := self._done.get(wanted)) is None:
                stack.append((wanted, self._steps(wanted)))
        return result

    def _steps(self, view: View) -> Steps:
        if not any(node.kinds or node in self._outer for node, _ in view):
            return self._column(values_of(view, self._sums.constants))
        if (traced := self._traced(view)) != view:
            return (yield traced)
        views, combine = self._rule(view)
        operands = []
        for wanted in views:
            operands.append((yield wanted))
        return combine(*operands)

    def _traced(self, view: View) -> View:
        return traced_back(view, self._sums.constants, self._most_runs)

    def _rule(self, view: View) -> tuple[list[View], Callable[..., Node]]:
        """The views that this one is computed from, and how."""
        first, places = view[0]
        is_outer = any(run.node in self._outer for run in view)
        if all(run.node in self._sample_sums for run in view):
            self.strands.append(self._terms(view, self._rank))
            return self.strands[-1:], lambda x: x
        is_small = len(view) == 1 and (places.is_one or 2 * first.size <= len(places.flat))
        if len({_signature(run.node) for run in view}) == 1 and (is_outer or not is_small):
            if is_outer and (side := self._unguarded(first)) is not None:
                return [operand(view, side)], lambda x: x
            if first.op in ELEMENTWISE or known_function(first):
                return [operand(view, side) for side in range(len(first.operands))], lambda *x: _elementwise(first, x)
            if folded := self._fold(view):
                return folded
        if is_outer:
            raise NotSeparable(f"the events' sums go through {first.op!r}, or are not all treated alike")
        return [], lambda: self._look_up(view)

    def _unguarded(self, node: Node) -> int | None:
        """The operand that this would be but for a guard against a Z of zero."""
        fixed = [x for x in node.operands if not x.kinds and x not in self._outer]
        if node.op == "add" and len(fixed) == 1 and (abs(self._sums.constants(fixed)[0]) <= _NEGLIGIBLE).all():
            return 1 - node.operands.index(fixed[0])
        is_about_sums = node.op != "select_n" or (
            node.operands[0] in self._outer and node.operands[0].op != "is_finite"
        )
        return guarded(node) if is_about_sums else None

    def _fold(self, view: View) -> tuple[list[View], Callable[..., Node]] | None:
        """A sum or maximum over a few components."""
        is_max = view[0].node.op == "reduce_max"
        view = tuple(Run(apply(_as_sum(x), *x.operands), places) for x, places in view) if is_max else view
        found = [self._sums.get(run.node) for run in view]
        lengths = {int(n) for x in found for n in ((x.lengths.min(), x.lengths.max()) if x else (0,))}
        if len(lengths) > 1 or not 0 < min(lengths) <= LONGEST_UNROLLED:
            return None
        views = [self._terms(view, np.broadcast_to(k, len(self._rank))) for k in range(min(lengths))]
        if view[0].node in self._outer or is_max:  # A product's terms are new nodes.
            self._outer.update(above(self._sample_sums, [run.node for run in views[0]], past_maxima=True))
        return views, lambda *x: apply(lambda x: reduce(lax.max if is_max else lax.add, x), x)

    def _terms(self, view: View, rank: np.ndarray) -> View:
        ranks = np.split(rank, np.cumsum([len(run.places.flat) for run in view])[:-1])
        found = [self._sums[run.node] for run in view]
        parts = zip(found, view, ranks, strict=True)
        return merged(Run(x.terms, Places(x.member(run.places.flat, own))) for x, run, own in parts)

    def _look_up(self, view: View) -> Node:
        if len(view) == 1 and view[0].places.is_one:
            node, places = view[0]
            at = tuple(map(int, np.unravel_index(places.flat[0], node.shape)))
            return apply(lambda x: x[at], node) if at else node
        tables = list(dict.fromkeys(run.node for run in view))
        starts = dict(zip(tables, np.cumsum([0, *(x.size for x in tables)]), strict=False))
        return apply(_entry, tables, self._column(np.concatenate([starts[node] + x.flat for node, x in view])))

    def _column(self, values: np.ndarray) -> Node:
        if (values == values[0]).all():
            return constant(values[0], values.dtype)
        name = self._names.setdefault((values.dtype.str, hash(values.tobytes())), f"array {len(self._names)}")
        self.columns[name] = values
        column = placeholder("sample", name, (), values.dtype)
        return column if column.dtype == values.dtype else apply(lambda x: x.astype(values.dtype), column)


def _signature(node: Node) -> tuple[Any, ...]:
    settings = known_function(node) or node.params.get("y")
    return node.op, node.dtype, settings, tuple(x.dtype for x in node.operands)


def _as_sum(maximum: Node) -> Callable[[Array], Array]:
    return lambda x: x.sum(maximum.params["axes"])


def _entry(tables: list[Array], index: Array) -> Array:
    table = jnp.concatenate([x.ravel() for x in tables])
    return table.at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)


def _elementwise(node: Node, operands: tuple[Node, ...]) -> Node:
    if function := known_function(node):
        return apply(function, *operands)
    if node.op == "log":
        return _logarithm(operands[0])
    return Node(constant(0, node.dtype), primitive=node.primitive, params=node.params, operands=operands)


def _logarithm(node: Node) -> Node:
    """Taken apart where it holds an exponential, which may be out of range now that no maximum is taken off."""
    x = node.operands
    if _is_exponential(node):
        if node.op == "exp":
            return x[0]
        if node.op in ("abs", "convert_element_type"):
            return apply(lambda log: log.astype(node.dtype), _logarithm(x[0]))
        if node.op == "select_n":
            return apply(lax.select_n, x[0], *map(_logarithm, x[1:]))
        return apply(_ON_LOGARITHMS[node.op], *map(_logarithm, x))
    with np.errstate(divide="ignore", invalid="ignore"):
        return apply(lax.log, node) if node.value is None else constant(np.log(node.value), node.dtype)


def _is_exponential(node: Node, depth: int = 8) -> bool:
    """Whether this is an exponential times something, or a sum of such. The weights are never negative."""
    inner = [_is_exponential(x, depth - 1) for x in node.operands] if depth and node.op != "exp" else [False]
    if node.op == "add":
        return all(inner)
    is_product = node.op in ("mul", "div", "abs", "convert_element_type", "select_n")
    return node.op == "exp" or (is_product and any(inner))


def _folded(log_weight: Node, sums: Sums) -> Node:
    """With the work on large constants done, which would else be repeated for each hyper draw."""
    fixed = [x for node in ancestry(log_weight) if node.kinds for x in node.operands if x.primitive and not x.kinds]
    fixed = [x for x in dict.fromkeys(fixed) if x.size > 1 and x.op != "broadcast_in_dim" and x.dtype.kind in "biuf"]
    return replace(
        log_weight, {x: constant(value, x.dtype) for x, value in zip(fixed, sums.constants(fixed), strict=True)}
    )
