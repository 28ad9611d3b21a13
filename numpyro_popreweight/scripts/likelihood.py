"""What the terms of a script's likelihood are: each event's log Z, the selection, and the rest, which is prior."""

from collections import Counter
from collections.abc import Iterable, Sequence
from functools import reduce
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from ..compiler.graph import Node, ancestry, apply, constant, placeholders
from .additive import guarded, terms_of
from .host import Host, on_host
from .sums import Sums
from .views import Places, Run, View, data_of, is_move

_MAXIMA = ("reduce_max", "scatter-max")


class Parts(NamedTuple):
    """A likelihood ``Σ (log Z - log ξ)``, up to the hyperprior."""

    events: View
    """Each event's log Z."""
    log_selection: Node | None
    """None if it cannot be shared out among the events."""


class Reader:
    """Tells a graph's sums over samples from its other sums, by how its values follow them at a few hyper draws."""

    def __init__(self, sums: Sums, probes: Sequence[Host]) -> None:
        self.sums, self.probes = sums, probes

    def parts(self, total: Node) -> Parts | None:
        """None if no term is the logarithm of a sum."""
        terms, parents = terms_of(total, self.sums.constants)
        once = {node: np.flatnonzero(np.isclose(x, 1)) for node, x in terms.items()}
        logs = [node for node in reversed(terms) if len(once[node]) and self.is_log_of_sums(node)]
        if not logs:
            return None
        is_whole = all(len(once[node]) == node.size for node in logs)
        roots, own = self._with_own_terms(logs, parents) if is_whole or len(logs) == 1 else (logs, [])
        if is_whole and len(roots) == 1:
            apart = self._summed_apart(total, logs, own, roots[0].size)
            roots, own = [_combined({roots[0]: 1} | apart, roots[0].shape)], [*own, *apart]
        places = [np.arange(x.size) for x in roots] if is_whole else [once[node] for node in logs]
        events = tuple(Run(node, Places(flat)) for node, flat in zip(roots, places, strict=True))
        return Parts(events, self._log_selection(total, {*logs, *own}, sum(map(len, places))))

    def sample_sums(self, outputs: Iterable[Node]) -> list[Node]:
        """The outermost long sums that these grow with. One that they are divided by is a normalisation."""
        pending, seen, found = [(node, 1) for node in outputs], set(), []
        while pending:
            node, sign = pending.pop()
            if (node, sign) in seen or not node.is_float or node.op in (*_MAXIMA, "stop_gradient", "scan", "cumsum"):
                continue
            seen.add((node, sign))
            if self.sums.is_long(node):
                found += [node] * (sign > 0)
                continue
            inverse = -1 if node.op == "neg" or (node.op == "integer_pow" and node.params["y"] < 0) else 1
            signs = (1, -1) if node.op in ("div", "sub") else [inverse] * len(node.operands)
            pending += [(x, sign * own) for x, own in zip(node.operands, signs, strict=True)]
        return found

    def is_log_of_sums(self, node: Node) -> bool:
        """Whether it gains log 2 when its sums double. A penalty on the effective sample size does not."""
        before, after = self._doubled(node)
        finite = np.isfinite(before) & np.isfinite(after)
        return bool(finite.any() and np.median(abs(after[finite] - before[finite] - np.log(2))) < 1e-3)

    def shifts(self, outputs: list[Node], sums: list[Node]) -> dict[Node, Node]:
        """The maxima that keep these sums in range and that the outputs add back, each with ones to take its place."""
        terms = [self.sums[node].terms for node in sums]
        smallest = min(x.size for x in terms)
        maxima = [x for x in ancestry(terms) if x.op in _MAXIMA and x.operands[-1].size >= smallest]
        used = {*outputs, *(x for node in ancestry(outputs, [*sums, *maxima]) for x in node.operands)}
        return {node: constant(np.ones(node.shape), node.dtype) for node in maxima if node in used}

    def _doubled(self, node: Node) -> tuple[np.ndarray, np.ndarray]:
        """Its values at the probes, before and after its sums double."""
        sums = self.sample_sums([node])
        if not sums or any(name not in self.probes[0].hyper for _, name in node.inputs):
            return np.full(1, np.nan), np.full(1, np.nan)
        outer = above(sums, [node])
        given = [x for step in outer for x in step.operands if x not in outer and x not in sums]
        results = []
        for host, factor in ((host, factor) for factor in (1, 2) for host in self.probes):
            values = dict(zip([*sums, *given], host([*sums, *given]), strict=True))
            values |= {x: np.asarray(values[x] * factor) for x in sums}
            for step in outer:
                side = guarded(step)
                operands = [values[x] for x in step.operands]
                is_floor = side is not None and step.op != "select_n" and operands[side].shape == step.shape
                values[step] = operands[side or 0] if is_floor else on_host(step, *operands)
            results.append(values[node])
        before, after = np.array(results, float).reshape(2, -1)
        return before, after

    def _with_own_terms(self, logs: list[Node], parents: dict[Node, list[Node]]) -> tuple[list[Node], list[Node]]:
        """The logarithms with all that is added to each event's before the events are; and those addends."""
        with_sums = above(self.sample_sums(logs), [parent for x in parents.values() for parent in x])
        built, own, sign = {node: node for node in logs}, [], 1
        while all(len(parents[node]) == 1 for node in built):
            steps = list(dict.fromkeys(parents[node][0] for node in built))
            others = [x for step in steps for x in step.operands if x not in built]
            kinds = {(step.op, tuple(x in built for x in step.operands)) for step in steps}
            (op, sides), size = min(kinds), sum(node.size for node in built)
            is_rearranged = all(map(is_move, steps)) and not others
            is_added = op in ("add", "sub", "neg", "convert_element_type") and len(kinds) == 1 and sum(sides) == 1
            if not (is_rearranged or is_added) or sum(x.size for x in steps) != size or with_sums.keys() & others:
                break
            common = {x for x in others if size > 1 and len(set(others)) == 1 and _is_one_number(x)}
            own += [x for x in others if x not in common]
            known = built | {x: constant(np.zeros(x.shape), x.dtype) for x in common}
            built = {step: step.on([known.get(x, x) for x in step.operands]) for step in steps}
            sign *= -1 if op == "neg" or (op, sides) == ("sub", (False, True)) else 1
        return [node if sign > 0 else apply(jnp.negative, node) for node in built.values()], own

    def _summed_apart(self, total: Node, logs: list[Node], own: list[Node], count: int) -> dict[Node, float]:
        """Terms with a number for each event that are added up on their own, such as each one's normalisation."""
        with_sums = above(self.sample_sums(logs), [total])

        def is_by_event(node: Node, coefficient: np.ndarray) -> bool:
            if node.size != count or node in with_sums or node in own or _is_one_number(node) or np.ptp(coefficient):
                return False
            return all(x.size != count for x in placeholders(node, "hyper").values())  # Else it is their prior.

        terms = terms_of(total, self.sums.constants, lambda x, c: x in logs or x in own or is_by_event(x, c))[0]
        return {node: c.flat[0] for node, c in terms.items() if is_by_event(node, c)}

    def _log_selection(self, total: Node, of_events: set[Node], count: int) -> Node | None:
        """What is counted once for each event, and in a Poisson likelihood the expected number that they share."""
        with_events = above(of_events, [total])

        def times_each(node: Node, coefficient: np.ndarray) -> float:
            if node.size > 1 or node in with_events or node in of_events or _is_square(node):
                return 0
            times, is_log = abs(coefficient.item()), node.op in ("log", "log1p")
            if count < 3 and not (self.sample_sums([node]) and (is_log or node.op == "add")):
                return 0  # So few cannot be told from a prior's coefficient.
            near = abs(times - count) <= (1 if is_log and count > 3 else 0) + 1e-6 * count
            return np.sign(coefficient.item()) * (1 if near else 0.5 * (is_log and count > 4 and times == count / 2))

        def is_term(node: Node, coefficient: np.ndarray) -> bool:
            is_other_sum = node not in with_events and self.sums.is_long(node)
            return node in of_events or is_other_sum or bool(times_each(node, coefficient))

        terms = {x: c for x, c in terms_of(total, self.sums.constants, is_term)[0].items() if x not in of_events}
        shared = {node: -times_each(node, c) for node, c in terms.items() if times_each(node, c)}
        others = {node: -c.item() for node, c in terms.items() if node not in shared and node.size == 1}
        if any(times >= 2 and times % 1 == 0 and self.is_log_of_sums(node) for node, times in others.items()):
            return None  # Some events have one ξ, and some another.
        alike = Counter((node.op, times) for node, times in others.items())
        if count > 3 and any(
            number == count and op != "stop_gradient" and op not in _MAXIMA for (op, _), number in alike.items()
        ):
            return None  # A loop gave each event a term that cannot be traced to it.
        counts = {node: times for node, times in others.items() if self._is_expected_number(node, times)}
        log_selection = _combined(shared)
        inputs = frozenset().union(*(self.sums[x].terms.inputs for x in self.sample_sums(of_events)))
        if counts and _combined(counts).inputs >= inputs:
            return apply(lambda x, number: x + jnp.log(number), log_selection, _combined(counts))
        return log_selection

    def _is_expected_number(self, node: Node, times: float) -> bool:
        """Whether it is in proportion to sums of weights. A smoothness penalty is to sums of squares."""
        before, after = self._doubled(node)
        sums = self.sample_sums([node])
        has_squares = any(_is_square(self.sums[x].terms) or _is_quadratic_form(x) for x in sums)
        return not has_squares and bool((times * before > 0).all()) and np.allclose(after, 2 * before, 1e-4, 0)


def above(sources: Iterable[Node], outputs: list[Node], past_maxima: bool = False) -> dict[Node, None]:
    """The nodes that lead from some of the sources to the outputs, in order. A maximum is usually only a shift."""
    sources = set(sources)
    found: dict[Node, None] = {}
    for node in ancestry(outputs, sources):
        if any(x in sources or x in found for x in node.operands) and (past_maxima or node.op not in _MAXIMA):
            found[node] = None
    return found


def _combined(terms: dict[Node, float], shape: tuple[int, ...] = ()) -> Node:
    def add(values: list[Array]) -> Array:
        scaled = [x if c == 1 else float(c) * x for x, c in zip(values, terms.values(), strict=True)]
        return reduce(jnp.add, [x.reshape(shape) for x in scaled] or [jnp.zeros(shape)])

    return apply(add, list(terms))


def _is_one_number(node: Node) -> bool:
    while node.size > 1 and is_move(node) and len(data_of(node)) == 1:
        node = node.operands[0]
    return node.size == 1


def _is_square(node: Node) -> bool:
    while node.op in ("mul", "div") and sum(bool(x.kinds) for x in node.operands) == 1:
        node = max(node.operands, key=lambda x: bool(x.kinds))
    return node.op in ("square", "integer_pow", "abs") or (node.op == "mul" and len(set(node.operands)) == 1)


def _is_quadratic_form(node: Node) -> bool:
    return node.op == "dot_general" and all(x.kinds for x in node.operands)
