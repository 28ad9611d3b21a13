"""Which axes of a joint model's derived site are the events'. That their length is the catalog's may be chance."""

from functools import partial

import jax
import numpy as np

from ..compiler.graph import Node, apply, evaluate, placeholders
from .alignment import Alignment
from .axes import events_first, possible_axes
from .sites import Plates


def by_event(model: Alignment, name: str, derived: Node, plates: Plates) -> Node | None:
    """The site with one axis of events in front. None for a statistic of all events.

    The events' axes are those in their plates, or else those that follow their parameters.
    """
    choices = possible_axes(derived.shape, model.layout.size)
    moved = [apply(partial(events_first, axes=axes), derived) for axes in choices]
    if moved and len(moved[0].shape) == 1 and model.sites[name].plates_at(choices[0]) in plates:
        return moved[0]
    return next((x for test in (partial(_reads_own_row, model), _moves_with_events) for x in moved if test(x)), None)


def _reads_own_row(model: Alignment, derived: Node) -> bool:
    return 0 not in derived.shape and "sample" in model.own_element(derived, (0,) * len(derived.shape[1:])).kinds


def _moves_with_events(derived: Node) -> bool:
    """Whether another order of the events gives the same values in that order, as for ranks."""
    rng = np.random.default_rng(0)

    def some(kind: str) -> dict[str, np.ndarray]:
        inputs = placeholders(derived, kind).items()
        return {name: rng.uniform(0.1, 0.9 if x.is_float else 1.9, x.shape).astype(x.dtype) for name, x in inputs}

    catalog, hyper = some("catalog"), some("hyper")
    at = jax.jit(lambda catalog: evaluate(derived, catalog=catalog, hyper=hyper))
    with jax.ensure_compile_time_eval():
        before, after = (np.asarray(at({n: np.roll(x, by, 0) for n, x in catalog.items()}), float) for by in (0, 1))
    return np.allclose(np.roll(before, 1, 0), after, 1e-4) and not np.allclose(before, after, 1e-4)
