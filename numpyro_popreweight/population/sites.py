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
from ..numerics.support import is_discrete, log_prob_and_support

_VALUED = ("sample", "param", "deterministic")


@dataclass(frozen=True)
class Site:
    """What one run of the model shows of a site."""

    name: str
    kind: str
    """``"latent"``, ``"param"``, ``"observed"``, ``"factor"``, ``"deterministic"`` or ``"constant"``."""
    shape: tuple[int, ...]
    dtype: np.dtype
    plates: dict[int, str]
    """Plate names by axis."""
    scaled: bool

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
        latent = set()

        def stand_in(site: dict[str, Any]) -> Any:
            if site["type"] == "plate" and site["args"][1] not in (None, site["args"][0]):
                raise InputError(f"Plate {site['name']!r} subsamples. Remove subsample_size: every term is needed.")
            if site["type"] != "sample" or site["value"] is not None:
                return None
            latent.add(site["name"])
            return jnp.broadcast_to(unknown, _shape(site)).astype(int if is_discrete(site["fn"]) else float)

        for name, site in run_model(handlers.substitute(model, substitute_fn=stand_in), {}, inputs).items():
            if site["type"] in _VALUED and not isinstance(site["value"], dict):
                sites[name] = _describe(site, name in latent)

    trace(run, placeholder("hyper", "unknown", (), float), inputs or {})
    return sites


def run_model(model: Callable[..., Any], values: dict[str, Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    """The model's trace with these values in place, out of sight of any handlers around the caller."""
    with TRACING, handlers.block():
        return handlers.trace(handlers.substitute(model, values)).get_trace(**kwargs)


def site_term(site: dict[str, Any], value: jax.Array) -> tuple[jax.Array, jax.Array]:
    """A sample site's log probability of a value, and whether that is in its support."""
    fn = site["fn"]
    while isinstance(fn, dist.Independent):  # It may sum over events.
        fn = fn.base_dist
    with about(f"Site {site['name']!r}"):
        return log_prob_and_support(fn, value)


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
        return {
            name: site["value"]
            for name, site in sites.items()
            if name not in hidden and site["type"] in _VALUED and not site.get("is_observed")
        }

    return remainder


def _describe(site: dict[str, Any], latent: bool) -> Site:
    value, fn, kind = site["value"], site.get("fn"), site["type"]
    if kind == "sample":
        kind = "latent" if latent else "factor" if isinstance(fn, dist.Unit) else "observed"
    elif kind == "deterministic" and not isinstance(value, jax.core.Tracer):
        kind = "constant"
    value = value if hasattr(value, "dtype") else np.asarray(value)
    batch_ndim = value.ndim - getattr(fn, "event_dim", 0)
    plates = {batch_ndim + frame.dim: frame.name for frame in site.get("cond_indep_stack", ())}
    scale = site.get("scale")
    scaled = scale is not None and (isinstance(scale, jax.core.Tracer) or bool(np.any(np.asarray(scale) != 1)))
    return Site(site["name"], kind, value.shape, value.dtype, plates, scaled)


def _shape(site: dict[str, Any]) -> tuple[int, ...]:
    return site["fn"].shape(site["kwargs"].get("sample_shape", ()))


def _essential(shape: tuple[int, ...]) -> list[int]:
    return [length for length in shape if length != 1]
