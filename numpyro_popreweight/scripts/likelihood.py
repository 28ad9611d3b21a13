"""A script's likelihood in its parts: each event's log Z, and the selection."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from ..compiler.graph import Node, apply, constant
from .additive import combined, is_one_number, terms_of
from .logs import Reader, above
from .selection import Remainder
from .views import Places, Run, View, is_move


class Parts(NamedTuple):
    """A likelihood ``Σ (log Z - log ξ)``, up to the hyperprior."""

    events: View
    """Each event's log Z."""
    log_selection: Node | None
    """None if it cannot be shared out among the events."""


def parts_of(reader: Reader, total: Node) -> Parts | None:
    """None if no term is the logarithm of a sum."""
    terms, parents = terms_of(total, reader.sums.constants)
    once = {node: np.flatnonzero(np.isclose(x, 1)) for node, x in terms.items()}
    logs = [node for node in reversed(terms) if len(once[node]) and reader.is_log_of_sums(node)]
    if not logs:
        return None
    is_whole = all(len(once[node]) == node.size for node in logs)
    roots, own = _with_own_terms(reader, logs, parents) if is_whole or len(logs) == 1 else (logs, [])
    places = [np.arange(x.size) for x in roots] if is_whole else [once[node] for node in logs]
    remainder = Remainder(reader, total, logs, sum(map(len, places)))
    apart = remainder.by_event(own) if sum(map(len, places)) > 1 else {}
    if apart and is_whole and len(roots) == 1:
        roots, own, apart = [combined({roots[0]: 1} | apart, roots[0].shape)], [*own, *apart], {}
    events = tuple(Run(node, Places(flat)) for node, flat in zip(roots, places, strict=True))
    return Parts(events, remainder.log_selection(events, own) if apart == {} else None)


def _with_own_terms(reader: Reader, logs: list[Node], parents: dict[Node, list[Node]]) -> tuple[list[Node], list[Node]]:
    """The logarithms with all that is added to each event's before the events are; and those addends."""
    with_sums = above(reader.sample_sums(logs), [parent for x in parents.values() for parent in x])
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
        common = {x for x in others if size > 1 and len(set(others)) == 1 and is_one_number(x)}
        own += [x for x in others if x not in common]
        known = built | {x: constant(np.zeros(x.shape), x.dtype) for x in common}
        built = {step: step.on([known.get(x, x) for x in step.operands]) for step in steps}
        sign *= -1 if op == "neg" or (op, sides) == ("sub", (False, True)) else 1
    return [node if sign > 0 else apply(jnp.negative, node) for node in built.values()], own
