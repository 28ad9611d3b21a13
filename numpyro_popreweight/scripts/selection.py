"""What a script's likelihood counts once for each event besides its log Z. That is log ξ, and the rest is prior.

A prior's terms may number as many as the events by chance. Where the two cannot be told apart, ξ is left unknown.
"""

from collections import Counter
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np

from ..compiler.graph import Node, apply, placeholders
from .additive import combined, is_one_number, terms_of
from .host import Host
from .logs import Reader, above
from .views import View, values_of

Terms = dict[Node, Any]
_DOUBLINGS: tuple[Callable[[Any], Any], ...] = (lambda x: 2 * x, lambda x: x + np.log(2), lambda x: x + np.log10(2))


class Remainder:
    """A likelihood's terms other than the ``logs`` of its ``count`` events' sums."""

    def __init__(self, reader: Reader, total: Node, logs: list[Node], count: int) -> None:
        self._reader, self._total, self._logs, self._count = reader, total, logs, count
        self._in_weights = frozenset().union(*(node.inputs for node in logs))

    def by_event(self, own: list[Node]) -> Terms | None:
        """Terms with a number for each event that are added up on their own, such as each one's normalisation."""
        reader, known = self._reader, {*self._logs, *own}
        with_sums = above(reader.sample_sums(self._logs), [self._total])

        def is_by_event(node: Node, coefficient: np.ndarray) -> bool:
            if node.size != self._count or node in with_sums or node in known or is_one_number(node):
                return False
            is_their_prior = any(x.size == self._count for x in placeholders(node, "hyper").values())
            return bool(node.inputs & self._in_weights) and not (is_their_prior or np.ptp(coefficient))

        terms = terms_of(self._total, reader.sums.constants, lambda x, c: x in known or is_by_event(x, c))[0]
        found = {node: c.flat[0] for node, c in terms.items() if is_by_event(node, c)}
        of_arrays = [node for node in found if any(x.size > 1 for x in placeholders(node, "hyper").values())]
        return found if all(map(reader.is_log_of_sums, of_arrays)) else None

    def log_selection(self, events: View, own: list[Node]) -> Node | None:
        """What is counted once for each event, and in a Poisson likelihood the expected number that they share."""
        reader, of_events = self._reader, {*self._logs, *own}
        with_events = above(of_events, [self._total])

        def times_each(node: Node, coefficient: np.ndarray) -> float:
            return 0 if node in with_events or node in of_events else self._times_each(node, coefficient)

        def is_term(node: Node, coefficient: np.ndarray) -> bool:
            is_other_sum = node not in with_events and reader.sums.is_long(node)
            return node in of_events or is_other_sum or bool(times_each(node, coefficient))

        terms = {
            x: c for x, c in terms_of(self._total, reader.sums.constants, is_term)[0].items() if x not in of_events
        }
        shared = {node: -times_each(node, c) for node, c in terms.items() if times_each(node, c)}
        others = {node: -c for node, c in terms.items() if node not in shared}
        if self._differs_between_events(others) or list(shared.values()).count(0.5) > 1:
            return None
        if expected := self._expected_number(events, shared, others):
            return apply(lambda x, number: x + jnp.log(number), combined(shared), combined(expected))
        return combined({node: times for node, times in shared.items() if node.inputs & self._in_weights})

    def _times_each(self, node: Node, coefficient: np.ndarray) -> float:
        """How often a term counts for each event. A logarithm may count once more or less, for a rate's prior."""
        if node.size > 1 or _is_square(node):
            return 0
        count, sign, times = self._count, np.sign(coefficient.item()), abs(coefficient.item())
        is_log, is_of_weights = node.op in ("log", "log1p"), bool(node.inputs & self._in_weights)
        if not is_of_weights and sign < 0:
            return 0  # Only a rate may stand wholly outside the weights.
        if count < 3 and is_of_weights and not (self._reader.sample_sums([node]) and (is_log or node.op == "add")):
            return 0  # So few cannot be told from a prior's coefficient.
        if abs(times - count) <= (1 if is_log and count > 3 else 0) + 1e-6 * count:
            return sign
        is_of_a_variance = is_log and count > 4 and times == count / 2 and not self._reader.sample_sums([node])
        return sign * 0.5 * is_of_a_variance

    def _differs_between_events(self, others: Terms) -> bool:
        """Whether some events have one ξ and some another, or a loop gave each a term that cannot be traced to it."""
        others = {node: times for node, times in others.items() if node.inputs & self._in_weights}
        logs = {node: x.sum() for node, x in others.items() if node.op == "log" and (x >= 0).all()}
        if any(times >= 2 and self._reader.is_log_of_sums(node) for node, times in logs.items()):
            return True
        alike = Counter((x.op, times.item()) for x, times in others.items() if x.size == 1 and "max" not in x.op)
        is_in_a_loop = any(number == self._count > 3 and op != "stop_gradient" for (op, _), number in alike.items())
        return is_in_a_loop or sum(logs.values()) == self._count > 2

    def _expected_number(self, events: View, shared: Terms, others: Terms) -> Terms:
        """The terms that are in proportion to sums of weights, or else to a rate that all the weights are."""
        sums = {
            node: times for node, times in others.items() if node.size == 1 and self._is_sum_of_weights(node, times)
        }
        in_sums = (self._reader.sums[x].terms.inputs for x in self._reader.sample_sums(self._logs))
        if sums and combined(sums).inputs >= frozenset().union(*in_sums):
            return sums
        host, log_shared = self._reader.probes[0], combined(shared)
        known = {
            node: c
            for node, c in others.items()
            if (c > 0).all() and placeholders(node, "hyper").keys() <= host.hyper.keys()
        }
        changes = [
            {name: double(host.hyper[name])} for name in placeholders(list(known), "hyper") for double in _DOUBLINGS
        ]
        changes = [change for change in changes if _doubled(known, host, change)]
        if not placeholders(log_shared, "hyper").keys() <= host.hyper.keys():
            return {}
        together = {name: x for change in changes for name, x in change.items()}
        for change in [*changes, together] if changes else ():
            before, after = (values_of(events, x) - x([log_shared])[0] for x in (host, Host({**host.hyper, **change})))
            if np.allclose(after - before, np.log(2), atol=1e-3):
                return _doubled(known, host, change)
        return {}

    def _is_sum_of_weights(self, node: Node, times: np.ndarray) -> bool:
        """A smoothness penalty is in proportion to sums of squares."""
        before, after = self._reader.doubled(node)
        sums = self._reader.sample_sums([node])
        has_squares = any(_is_square(self._reader.sums[x].terms) or _is_quadratic_form(x) for x in sums)
        return not has_squares and bool((times * before > 0).all()) and np.allclose(after, 2 * before, 1e-4, 0)


def _doubled(terms: Terms, host: Host, change: dict[str, np.ndarray]) -> Terms:
    """The terms that are positive, and that this change of the hyperparameters doubles."""
    nodes = [node for node in terms if any(("hyper", name) in node.inputs for name in change)]
    values = zip(nodes, host(nodes), Host({**host.hyper, **change})(nodes), strict=True)
    return {x: terms[x] for x, before, after in values if before.sum() > 0 and np.allclose(after, 2 * before, 1e-4, 0)}


def _is_square(node: Node) -> bool:
    while node.op in ("mul", "div") and sum(bool(x.kinds) for x in node.operands) == 1:
        node = max(node.operands, key=lambda x: bool(x.kinds))
    return node.op in ("square", "integer_pow", "abs") or (node.op == "mul" and len(set(node.operands)) == 1)


def _is_quadratic_form(node: Node) -> bool:
    return node.op == "dot_general" and all(x.kinds for x in node.operands)
