"""Which axis of a joint model's derived site is the events'. That its length is theirs may be chance."""

from collections.abc import Collection
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from ..compiler.elements import element_of
from ..compiler.graph import Node, apply, evaluate, placeholder, placeholders
from .alignment import Alignment
from .layout import POSITION


def event_axis(model: Alignment, name: str, derived: Node, plates: Collection[str]) -> int | None:
    """The axis that is in the events' plate or that follows their parameters. None for a statistic of all events."""
    axes = [axis for axis, length in enumerate(derived.shape) if length == model.layout.size]
    in_plate = [axis for axis in axes if model.sites[name].plates.get(axis) in plates and len(derived.shape) == 1]
    found = (axis for test in (_reads_own_row, _moves_with_events) for axis in axes if test(model, derived, axis))
    return in_plate[0] if in_plate else next(found, None)


def events_first(derived: Node, axis: int | None) -> Node:
    """A derived site with its axis of events in front."""
    return apply(partial(jnp.moveaxis, source=axis, destination=0), derived) if axis else derived


def _reads_own_row(model: Alignment, derived: Node, axis: int) -> bool:
    index = tuple(placeholder("event", POSITION, (), int) if i == axis else 0 for i in range(len(derived.shape)))
    rows = {model.input(name): (0, model.layout.column(name)) for name in model.axes}
    return 0 not in derived.shape and "sample" in element_of(derived, index, rows).kinds


def _moves_with_events(model: Alignment, derived: Node, axis: int) -> bool:
    """Whether another order of the events gives the same values in that order, as for ranks."""
    rng = np.random.default_rng(0)
    catalog, hyper = (
        {name: rng.uniform(0.1, 0.9, x.shape).astype(x.dtype) for name, x in placeholders(derived, kind).items()}
        for kind in ("catalog", "hyper")
    )
    at = jax.jit(lambda catalog: evaluate(derived, catalog=catalog, hyper=hyper))
    with jax.ensure_compile_time_eval():
        before, after = (np.asarray(at({n: np.roll(x, by, 0) for n, x in catalog.items()}), float) for by in (0, 1))
    return np.allclose(np.roll(before, 1, axis), after, 1e-4) and not np.allclose(before, after, 1e-4)
