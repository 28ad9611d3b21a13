"""A NumPyro model's sites: their kinds, shapes and plates, found without drawing or computing anything."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpyro import distributions as dist
from numpyro import handlers

from ..catalog.events import Form
from ..compiler.graph import placeholder
from ..compiler.tracing import TRACING, trace
from ..errors import InputError, about
from ..inference_data import leaves
from ..numerics.snapping import is_circular
from ..numerics.support import inside, is_as_numpyro_has_it, is_discrete, log_prob, mixes_atoms_with_a_density, parts
from .axes import Axes, one_events, possible_axes

Plates = Collection[frozenset[str]]
"""Each set of plates that together run over the events."""
_VALUED = ("sample", "param", "deterministic")


@dataclass(frozen=True)
class Site:
    """What one run of the model shows of a site."""

    name: str
    kind: str
    """``"latent"``, ``"param"``, ``"observed"``, ``"factor"``, ``"deterministic"`` or ``"constant"``.

    Each leaf of a ``param`` that is a pytree counts as a site.
    """
    shape: tuple[int, ...]
    dtype: np.dtype
    plates: dict[int, str]
    """Plate names by axis."""
    scaled: bool
    has_atoms: bool
    """Whether its distribution mixes point masses with a density."""
    circular: bool
    value: np.ndarray | None
    """That of a constant."""
    choices: range | None
    """The values that a discrete latent can take, if they are finitely many."""
    tree: tuple[str, Any] | None
    """For a leaf of a ``param``, the name of the whole, and a pytree of the names of its leaves."""

    def plates_at(self, axes: Axes) -> frozenset[str]:
        """The plates along some axes."""
        return frozenset(self.plates[axis] for axis in axes if axis in self.plates)

    def is_in(self, plates: Plates) -> bool:
        """Whether it is inside the events' plate, or all of their nested ones."""
        return any(names <= set(self.plates.values()) for names in plates)

    def possible_axes(self, size: int, shape: tuple[int, ...] | None = None) -> list[Axes]:
        """The plates that may hold this many events, each with this shape; or else the first such axis."""
        found = possible_axes(self.shape, size)
        found = [x for x in found if shape is None or _essential(one_events(self.shape, x)) == _essential(shape)]
        if self.kind == "deterministic" and (shape or not self.plates):  # It does not say where its plates' axes are.
            return found[:1]
        return [x for x in found if self.plates.keys() >= set(x)] or [x for x in found[:1] if not x[1:]]

    def event_axes(self, column: Form, size: int) -> Axes:
        """The axes along which the site holds all events. There are none if it holds one."""
        if _essential(self.shape) == _essential(column.shape):
            return ()
        if len(found := self.possible_axes(size, column.shape)) == 1:
            return found[0]
        plates = "".join(f", with plate {name!r} of size {self.shape[axis]}" for axis, name in self.plates.items())
        raise InputError(
            f"Site {self.name!r} has shape {self.shape}{plates}, which does not line up with {size} events whose "
            f"samples have shape {column.shape}. Give it that shape (a vector needs .expand and .to_event), "
            f"alone or inside plates that hold {size} in all. A joint model needs the catalog that matches its "
            "arguments."
        )


def survey(model: Callable[..., Any], inputs: dict[str, Any] | None = None) -> dict[str, Site]:
    """Run a model on abstract values. ``inputs`` are nodes for its keyword arguments."""
    sites: dict[str, Site] = {}

    def run(unknown: jax.Array, inputs: dict[str, Any]) -> None:
        unset = set()

        def stand_in(site: dict[str, Any]) -> Any:
            if site["type"] == "plate" and site["args"][1] not in (None, site["args"][0]):
                raise InputError(f"Plate {site['name']!r} subsamples. Remove subsample_size: every term is needed.")
            if site["type"] == "mutable" and site["value"] is site["args"][0] and jax.tree.leaves(site["value"]):
                raise InputError(
                    f"Site {site['name']!r} is mutable state, such as a BatchNorm's, whose trained value is not among "
                    "the parameters. Put that value, from svi_result.state.mutable_state, in the model as a constant."
                )
            if site["type"] not in _VALUED or site["value"] is not None:
                return None
            unset.add(site["name"])
            if site["type"] != "sample":
                return None
            return jnp.broadcast_to(unknown, _shape(site)).astype(int if is_discrete(site["fn"]) else float)

        seeded = handlers.seed(handlers.substitute(model, substitute_fn=stand_in), 0)  # A flax module asks for a key.
        for name, site in run_model(seeded, {}, inputs).items():
            tree = (name, _leaf_names(name, site["value"])) if site["type"] == "param" else None
            for leaf, value in _values(site).items():
                sites[leaf] = _describe(site | {"name": leaf, "value": value}, name in unset, tree)

    trace(run, placeholder("hyper", "unknown", (), float), inputs or {})
    return sites


def run_model(model: Callable[..., Any], values: dict[str, Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    """The model's trace with these values in place, out of sight of any handlers around the caller."""
    with TRACING, handlers.block():
        return handlers.trace(given(model, values)).get_trace(**kwargs)


def given(
    model: Callable[..., Any], values: dict[str, Any], trees: Mapping[str, Any] | None = None
) -> Callable[..., Any]:
    """The model with these values in place. Those of a pytree ``param`` are named leaf by leaf.

    ``trees`` has the names of the leaves, for a ``param`` that is asked for without an initial value, as flax's are.
    """

    def value_of(site: dict[str, Any]) -> Any:
        if site["type"] != "param" or site["name"] in values:
            return values.get(site["name"])
        initial = next(iter(site["args"]), None) if site["value"] is None else site["value"]
        if initial is None:
            return jax.tree.map(values.__getitem__, (trees or {}).get(site["name"]))
        found = leaves(site["name"], initial)
        if not found.keys() & values.keys():
            return None
        return jax.tree.unflatten(jax.tree.structure(initial), [values.get(name, x) for name, x in found.items()])

    return handlers.substitute(model, substitute_fn=value_of)


def site_values(traced: dict[str, Any]) -> dict[str, Any]:
    """The value of each site that `survey` lists."""
    return {name: value for site in traced.values() for name, value in _values(site).items()}


def site_term(site: dict[str, Any], value: jax.Array, numpyros: jax.Array | None = None) -> tuple[jax.Array, jax.Array]:
    """A sample site's log probability of a value, and whether that is in its support.

    ``numpyros`` is NumPyro's own figure for the first, which is used wherever it must be the same.
    """
    fn = site["fn"]
    while isinstance(fn, dist.Independent):  # It may sum over events.
        fn = fn.base_dist
    with about(f"Site {site['name']!r}"):
        within = inside(fn, value)
        if numpyros is not None and jnp.shape(numpyros) == within.shape and is_as_numpyro_has_it(fn):
            return numpyros, within
        return jnp.broadcast_to(log_prob(fn, value), within.shape), within


def without_sites(model: Callable[[], Any], hidden: Collection[str]) -> Callable[[], dict[str, Any]]:
    """A model that has only the other sites, and returns their values."""

    def stand_in(site: dict[str, Any]) -> Any:
        if site["type"] != "sample" or site["name"] not in hidden or site["value"] is not None:
            return None
        zeros = jnp.zeros(_shape(site), int if is_discrete(site["fn"]) else float)
        return site["fn"].support.feasible_like(zeros)

    def remainder() -> dict[str, Any]:
        with handlers.block(hide_fn=lambda site: site.get("name") in hidden):
            sites = handlers.trace(handlers.substitute(model, substitute_fn=stand_in)).get_trace()
        return site_values({name: x for name, x in sites.items() if name not in hidden and not x.get("is_observed")})

    return remainder


def _values(site: dict[str, Any]) -> dict[str, Any]:
    if site["type"] == "param":
        return leaves(site["name"], site["value"])
    return {site["name"]: site["value"]} if site["type"] in _VALUED and not isinstance(site["value"], dict) else {}


def _leaf_names(name: str, tree: Any) -> Any:
    return jax.tree.unflatten(jax.tree.structure(tree), list(leaves(name, tree)))


def _describe(site: dict[str, Any], unset: bool, tree: tuple[str, Any] | None) -> Site:
    """``unset`` tells that nothing inside the model gave the site a value."""
    value, kind = site["value"], site["type"]
    fn: Any = site.get("fn")
    if kind == "sample":
        kind = "latent" if unset else "factor" if isinstance(fn, dist.Unit) else "observed"
    elif not (unset and kind == "param") and not isinstance(value, jax.core.Tracer):
        kind = "constant"
    value = value if hasattr(value, "dtype") else np.asarray(value)
    batch_ndim = value.ndim - getattr(fn, "event_dim", 0)
    scale = site.get("scale")
    return Site(
        name=site["name"],
        kind=kind,
        shape=value.shape,
        dtype=value.dtype,
        plates={batch_ndim + frame.dim: frame.name for frame in site.get("cond_indep_stack", ())},
        scaled=scale is not None and (isinstance(scale, jax.core.Tracer) or bool(np.any(np.asarray(scale) != 1))),
        has_atoms=kind == "latent" and mixes_atoms_with_a_density(fn),
        circular=kind == "latent" and any(is_circular(part.support) for part in parts(fn)),
        value=np.asarray(value) if kind == "constant" else None,
        choices=_choices(fn.support) if kind == "latent" else None,
        tree=tree if kind == "param" else None,
    )


def _choices(support: Any) -> range | None:
    while isinstance(support, dist.constraints.independent):
        support = support.base_constraint
    if isinstance(support, type(dist.constraints.boolean)):
        return range(2)
    if not isinstance(support, dist.constraints.integer_interval):
        return None
    low, high = support.lower_bound, support.upper_bound
    is_known = not any(isinstance(x, jax.core.Tracer) for x in (low, high))
    return range(int(np.min(np.asarray(low))), int(np.max(np.asarray(high))) + 1) if is_known else None


def _shape(site: dict[str, Any]) -> tuple[int, ...]:
    return site["fn"].shape(site["kwargs"].get("sample_shape", ()))


def _essential(shape: tuple[int, ...]) -> list[int]:
    return [length for length in shape if length != 1]
