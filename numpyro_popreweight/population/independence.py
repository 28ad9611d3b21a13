"""Finding out whether a plate's events are independent, where the compiler could not follow one through it."""

import math
from functools import partial
from typing import Any

import jax
import numpy as np

from ..catalog.catalog import Catalog
from ..catalog.tables import Table
from ..compiler.graph import Node, ancestry, evaluate, placeholders
from ..errors import InputError
from ..kernel.executables import compile_now
from .axes import Axes, possible_axes

_DRAWS = 4


def check_independence(terms: dict[str, Any], labels: Table, catalog: Catalog, hyper: Table) -> None:
    """Refuse a site unless every step towards its term keeps each event's values apart, in one order.

    Some events are moved from their least samples to their greatest, and only their own entries may change. Any two
    events are on different sides in one of the trials. Looking at every step shows a tie that acts only seldom.
    """
    size, positions = len(catalog), np.arange(len(catalog))
    steps = [node for node in ancestry(terms) if "catalog" in node.kinds]
    inputs = placeholders(terms, "sample") | placeholders(terms, "catalog")
    low, high = _extremes(catalog, {name: x for name, x in inputs.items() if name not in labels})
    for columns, end in ((low, 0), (high, -1)):
        columns |= {name: np.array([cases[end]] * size, inputs[name].dtype) for name, cases in labels.items()}
    draws = [{name: x[draw] for name, x in hyper.items()} for draw in range(-_DRAWS, 0)]
    values_at = compile_now(
        partial(_values, steps, {name: x[0] for name, x in low.items()}), low, draws[0], optimise=False
    )
    trials = [(positions >> bit) % 2 == side for bit in range((size - 1).bit_length()) for side in (0, 1)]
    axes = {node: possible_axes(node.shape, size) for node in steps}
    for draw in draws:
        for base, other in ((low, high), (high, low)):
            before = values_at(base, draw)
            for moved in trials:
                columns = {name: np.where(moved, other[name].T, x.T).T for name, x in base.items()}
                for node, old, new in zip(steps, before, values_at(columns, draw), strict=True):
                    old, new = np.asarray(old), np.asarray(new)
                    changed = (old != new) & ((old == old) | (new == new))
                    axes[node] = [x for x in axes[node] if not _by_event(changed, x)[~moved].any()]
    for name, term in terms.items():
        if not all(axes.get(node, True) for node in ancestry(term)):
            raise tied(name)


def tied(name: str) -> InputError:
    """The refusal of a site in which the events depend on each other."""
    return InputError(
        f"Site {name!r} cannot be split by event: its distribution ties events together, or mixes their axis with "
        "another. Events must be independent given the hyperparameters. If they are, write the model for one event, "
        "without the plate, and pass per-event inputs as the catalog's covariates."
    )


def _by_event(changed: np.ndarray, axes: Axes) -> np.ndarray:
    return changed.any(tuple(axis for axis in range(changed.ndim) if axis not in axes)).ravel()


def _values(steps: list[Node], sample: Table, columns: Table, hyper: Table) -> list[jax.Array]:
    return evaluate(steps, sample=sample, catalog=columns, hyper=hyper)


def _extremes(catalog: Catalog, inputs: dict[str, Node]) -> tuple[Table, Table]:
    """For each column, every event's row in which its first number is least, and that in which it is greatest."""
    rows: dict[str, list[np.ndarray]] = {name: [] for name in inputs}
    for event in catalog.events.values():
        table = event.table()
        for name in inputs:
            first = table[name].reshape(event.size, math.prod(table[name].shape[1:]))[:, 0]
            rows[name].append(table[name][[np.nanargmin(first), np.nanargmax(first)]])
    low, high = ({name: np.array(x, inputs[name].dtype)[:, end] for name, x in rows.items()} for end in (0, 1))
    return low, high
