"""Finding the columns that a NumPyro model fixes: on a curve, at a point mass, or at one value for all events."""

import dataclasses
from collections.abc import Collection
from typing import Any, NamedTuple

import jax.numpy as jnp

from ..compiler.graph import Node, apply, replace
from ..errors import InputError, listing
from .alignment import Alignment
from .atoms import VALUE, WHICH, SplitAtoms
from .axes import Axes, events_first
from .sites import survey


class Fixed(NamedTuple):
    """As a `Population` has them."""

    pinned: dict[str, Node]
    namesakes: dict[str, Node]
    atoms: dict[str, int]


def with_atoms_split(model: Alignment) -> Alignment:
    """The model with a further column for each parameter that has point masses."""
    if not (names := [name for name in model.axes if model.sites[name].has_atoms]):
        return model
    call = SplitAtoms(model.call, names)
    split = dataclasses.replace(model, call=call, sites=survey(call, model.covariates))
    return split.with_columns({name + WHICH: model.axes[name] for name in names})


def fixed_columns(model: Alignment, nodes: dict[str, Node], sampled: Collection[str], has_labels: bool) -> Fixed:
    """``sampled`` are the columns that have a distribution."""
    atoms = {x: len(model.sites[x + WHICH].choices or ()) - 1 for x in model.axes if x + WHICH in model.axes}
    on_points = {name: _for_one_event(model, name, nodes[name + VALUE], model.axes[name]) for name in atoms}
    if atoms and (has_labels or not all(on_points.values())):
        raise InputError(f"Site {listing(atoms)} has a point mass, which cannot go with a label or with tied events.")
    curves = {n: _for_one_event(model, n, nodes[n], axes) for n, axes in model.axes.items() if n not in sampled}
    moving = {name: x for name, x in curves.items() if x and "hyper" in x.kinds}
    still = {name: x for name, x in curves.items() if x and x.kinds and name not in moving}
    return Fixed(moving | on_points | {name: nodes[name] for name in model.shared}, still, atoms)


def from_stored_draws(model: Alignment, derived: dict[str, Node], atoms: Collection[str]) -> dict[str, Node]:
    """The user's own derived sites. A stored draw is the value itself, as if it were on no point."""
    on_none = {model.input(x + WHICH): apply(jnp.zeros_like, model.input(x + WHICH)) for x in atoms}
    return replace({name: x for name, x in derived.items() if not name.endswith(VALUE)}, on_none)


def _for_one_event(model: Alignment, name: str, site: Node, axes: Axes) -> Any:
    """A site as a function of one event's columns, or None if it reads other events' too."""
    shape = model.layout.forms[name].shape
    by_event = apply(lambda x: events_first(x, axes).reshape(*model.batch, -1).astype(float), site)
    if not model.joint:
        return apply(lambda x: x.reshape(shape), by_event)
    numbers = [model.own_element(by_event, (k,)) for k in range(by_event.shape[1])]
    own = apply(lambda x: jnp.stack(x).reshape(shape), numbers)
    return None if "catalog" in own.kinds else own
