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
from .axes import as_vectors, in_place
from .layout import POSITION
from .noncentred import Carrier
from .sites import run_model, site_term


@dataclass(frozen=True)
class PlainModel:
    """The log density of one sample, as a function of ``(sample, event, hyper)``."""

    model: Alignment
    carriers: dict[str, Carrier]
    """The sample sites that have the parameters' distributions."""
    latents: dict[str, Node]
    """Those of them that are not columns, as solved for. The model itself confirms them, and gives the Jacobian."""

    def __call__(self, sample: Arrays, event: Arrays, hyper: Arrays) -> Array:
        if not self.carriers:
            return total([])
        if not self.model.joint:
            return total(self._terms(sample, event, hyper))
        # A joint model is run as if every event had this sample.
        columns = {name: jnp.broadcast_to(x, (self.model.layout.size, *x.shape)) for name, x in sample.items()}
        return total(self._terms(columns, {}, hyper))[event[POSITION]]

    def _terms(self, columns: Arrays, event: Arrays, hyper: Arrays) -> list[tuple[Array, Array]]:
        model = self.model
        values = hyper | {name: model.as_site(name, columns[name]) for name in self.carriers if name in columns}
        values |= evaluate(self.latents, sample=columns, catalog=columns, event=event, hyper=hyper)
        # NumPyro's own account of these sites, as in its log_density, checks how the compiled terms were put together.
        own_sites = handlers.block(model.given(values), hide_fn=lambda x: x.get("name") not in self.carriers)
        with TRACING, handlers.block():
            log_probs, traced = compute_log_probs(own_sites, (), event, {}, sum_log_prob=False)
        terms = []
        for name, carrier in self.carriers.items():
            value = values[name] if name in self.latents else model.as_site(name, columns[name], float)
            log_prob, inside = model.by_event(name, carrier.axes, *site_term(traced[name], value, log_probs[name]))
            if name in self.latents:
                log_prob -= self._log_volume(name, columns, values, event)
            terms.append((log_prob, inside))
        return terms

    def _log_volume(self, name: str, columns: Arrays, values: Arrays, event: Arrays) -> Array:
        """How fast some columns' sites move with their latent; NaN if the latent does not give the measured values."""
        model, carrier = self.model, self.carriers[name]
        latent = as_vectors(values[name], carrier.axes)
        measured = jnp.concatenate([columns[x].reshape((*model.batch, -1)) for x in carrier.columns], -1)

        def forward(shift: Array) -> Array:
            moved = in_place(latent + shift, values[name].shape, carrier.axes)
            traced = run_model(model.given(values | {name: moved}), {}, event)
            return jnp.concatenate([as_vectors(traced[x]["value"], model.axes[x]) for x in carrier.columns], -1)

        value, move = jax.linearize(forward, jnp.zeros(latent.shape[-1]))
        if carrier.elementwise:
            slopes = abs(move(jnp.ones(latent.shape[-1])))
            log_volume, reach = jnp.log(slopes).sum(-1), slopes * (1 + abs(latent))
        else:
            slopes = jax.vmap(move, out_axes=-1)(jnp.eye(latent.shape[-1]))
            log_volume, reach = jnp.linalg.slogdet(slopes)[1], (abs(slopes) * (1 + abs(latent[..., None, :]))).sum(-1)
        return jnp.where((abs(value - measured) > 1e-3 * (abs(measured) + reach)).any(-1), jnp.nan, log_volume)


def total(terms: list[tuple[Array, Array]]) -> Array:
    """The log density, from each site's log probability and whether its value is in its support."""
    if not terms:
        return jnp.zeros(())
    log_probs, insides = zip(*terms, strict=True)
    # One mask for all, because a value outside its support can make the next site's distribution NaN.
    return jnp.where(reduce(jnp.logical_and, insides), reduce(jnp.add, log_probs), -jnp.inf)
