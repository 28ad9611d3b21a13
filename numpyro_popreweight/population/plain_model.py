"""A NumPyro model's density for the plain path: run the model, and add up its event sites' ``log_prob``."""

from dataclasses import dataclass
from functools import reduce

import jax
import jax.numpy as jnp
from jax import Array
from numpyro import handlers
from numpyro.infer.util import compute_log_probs

from ..compiler.graph import Node, evaluate
from ..compiler.stages import Arrays
from ..compiler.tracing import TRACING
from .alignment import Alignment
from .layout import POSITION
from .sites import given, run_model, site_term


@dataclass(frozen=True)
class PlainModel:
    """The log density of one sample, as a function of ``(sample, event, hyper)``."""

    model: Alignment
    carriers: dict[str, str]
    """For each parameter, the sample site that has its distribution: itself, or the latent of a non-centred one."""
    latents: dict[str, Node]
    """Those latents, as solved for. The model itself confirms them, and gives the Jacobian."""

    def __call__(self, sample: Arrays, event: Arrays, hyper: Arrays) -> Array:
        if not self.model.joint:
            return total(self._terms(sample, event, hyper))
        # A joint model is run as if every event had this sample.
        columns = {name: jnp.broadcast_to(x, (self.model.layout.size, *x.shape)) for name, x in sample.items()}
        return total(self._terms(columns, {}, hyper))[event[POSITION]]

    def _terms(self, columns: Arrays, event: Arrays, hyper: Arrays) -> list[tuple[Array, Array]]:
        model = self.model
        values = hyper | {name: model.as_site(name, columns[name]) for name, x in self.carriers.items() if name == x}
        values |= evaluate(self.latents, sample=columns, catalog=columns, event=event, hyper=hyper)
        # NumPyro's own account of these sites, as in its log_density, checks how the compiled terms were put together.
        own_sites = handlers.block(
            given(model.call, values), hide_fn=lambda x: x.get("name") not in self.carriers.values()
        )
        with TRACING, handlers.block():
            log_probs, traced = compute_log_probs(own_sites, (), event, {}, sum_log_prob=False)
        terms = []
        for name, site in self.carriers.items():
            measured = model.as_site(name, columns[name], float)
            log_prob, inside = site_term(traced[site], measured if site == name else values[site], log_probs[site])
            if site != name:
                log_prob -= self._log_slope(name, measured, values, event).reshape(*log_prob.shape, -1).sum(-1)
            terms.append(model.by_event(name, log_prob, inside))
        return terms

    def _log_slope(self, name: str, measured: Array, values: Arrays, event: Arrays) -> Array:
        """How fast a non-centred site moves with its latent; NaN if the latent does not give the measured value."""
        site = self.carriers[name]

        def forward(latent: Array) -> Array:
            return run_model(self.model.call, values | {site: latent}, event)[name]["value"]

        value, slope = jax.jvp(forward, (values[site],), (jnp.ones_like(values[site]),))
        missed = abs(value - measured) > 1e-3 * (abs(measured) + abs(slope) * (1 + abs(values[site])))
        return jnp.where(missed, jnp.nan, jnp.log(abs(slope)))


def total(terms: list[tuple[Array, Array]]) -> Array:
    """The log density, from each site's log probability and whether its value is in its support."""
    log_probs, insides = zip(*terms, strict=True)
    # One mask for all, because a value outside its support can make the next site's distribution NaN.
    return jnp.where(reduce(jnp.logical_and, insides), reduce(jnp.add, log_probs), -jnp.inf)
