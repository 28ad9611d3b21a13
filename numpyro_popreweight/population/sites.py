"""A NumPyro model's sites: their kinds, shapes and plates, found without drawing or computing anything."""

from collections.abc import Callable, Collection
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

    def event_axis(self, column: Form, size: int) -> int | None:
        """The axis along which the site holds all events, or None if it holds one."""
        if _essential(self.shape) == _essential(column.shape):
            return None
        axes = [
            axis
            for axis, length in enumerate(self.shape)
            if length == size and _essential(self.shape[:axis] + self.shape[axis + 1 :]) == _essential(column.shape)
        ]
        axes = [axis for axis in axes if axis in self.plates] or axes[:1]
        if len(axes) == 1:
            return axes[0]
        plates = "".join(f", with plate {name!r} of size {self.shape[axis]}" for axis, name in self.plates.items())
        raise InputError(
            f"Site {self.name!r} has shape {self.shape}{plates}, which does not line up with {size} events whose "
            f"samples have shape {column.shape}. Give it that shape (a vector needs .expand and .to_event), "
            f"alone or inside one plate of size {size}. A joint model needs the catalog that matches its arguments."
        )


def survey(model: Callable[..., Any], inputs: dict[str, Any] | None = None) -> dict[str, Site]:
    """Run a model on abstract values. ``inputs`` are nodes for its keyword arguments."""
    sites: dict[str, Site] = {}

    def run(unknown: jax.Array, inputs: dict[str, Any]) -> None:
        unset = set()

        def stand_in(site: dict[str, Any]) -> Any:
            if site["type"] == "plate" and site["args"][1] not in (None, site["args"][0]):
                raise InputError(f"Plate {site['name']!r} subsamples. Remove subsample_size: every term is needed.")
            if site["type"] not in _VALUED or site["value"] is not None:
                return None
            unset.add(site["name"])
            if site["type"] != "sample":
                return None
            return jnp.broadcast_to(unknown, _shape(site)).astype(int if is_discrete(site["fn"]) else float)

        for name, site in run_model(handlers.substitute(model, substitute_fn=stand_in), {}, inputs).items():
            for leaf, value in _values(site).items():
                sites[leaf] = _describe(site | {"name": leaf, "value": value}, name in unset)

    trace(run, placeholder("hyper", "unknown", (), float), inputs or {})
    return sites


def run_model(model: Callable[..., Any], values: dict[str, Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    """The model's trace with these values in place, out of sight of any handlers around the caller."""
    with TRACING, handlers.block():
        return handlers.trace(given(model, values)).get_trace(**kwargs)


def given(model: Callable[..., Any], values: dict[str, Any]) -> Callable[..., Any]:
    """The model with these values in place. Those of a pytree ``param`` are named leaf by leaf."""

    def value_of(site: dict[str, Any]) -> Any:
        if site["type"] != "param" or site["name"] in values or not site["args"]:
            return values.get(site["name"])
        initial = site["args"][0] if site["value"] is None else site["value"]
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


def _describe(site: dict[str, Any], unset: bool) -> Site:
    """``unset`` tells that nothing inside the model gave the site a value."""
    value, fn, kind = site["value"], site.get("fn"), site["type"]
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
    )


def _shape(site: dict[str, Any]) -> tuple[int, ...]:
    return site["fn"].shape(site["kwargs"].get("sample_shape", ()))


def _essential(shape: tuple[int, ...]) -> list[int]:
    return [length for length in shape if length != 1]
