"""A NumPyro model's density for the plain path: run the model, and add up its event sites' ``log_prob``."""

from dataclasses import dataclass
from functools import partial, reduce

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ..catalog.catalog import Catalog
from ..catalog.tables import Table
from ..compiler.graph import Node, evaluate
from ..compiler.stages import Arrays
from ..errors import InputError
from ..kernel.agreement import rounding
from ..kernel.plain import Plain
from .alignment import Alignment
from .layout import POSITION
from .sites import run_model, site_term

_CATALOGS = 4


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
            return total(list(self._terms(sample, event, hyper).values()))
        return total(list(self._own_terms(sample, event[POSITION], hyper).values()))

    def check_independence(self, plain: Plain, catalog: Catalog, hyper: Table) -> None:
        """Refuse a plate in which an event's term changes with the other events' samples."""
        rng, tables = np.random.default_rng(0), [event.table() for event in catalog.events.values()]
        rows = [rng.integers(event.size, size=_CATALOGS) for event in catalog.events.values()]
        columns = {
            name: np.stack([table[name][at] for table, at in zip(tables, rows, strict=True)], 1).astype(node.dtype)
            for name, node in plain.columns.items()
        }

        def both_ways(columns: Arrays, hyper: Arrays) -> tuple[Arrays, Arrays]:
            def alone(row: tuple[Arrays, Array]) -> Arrays:
                sample, _, given = plain.completed(row[0], {}, hyper)
                return self._own_terms(sample, row[1], given)

            together = jax.vmap(lambda row: plain.completed(row, {}, hyper)[0])(columns)
            terms = self._terms(together, {}, plain.completed({}, {}, hyper)[2])
            return terms, jax.lax.map(alone, (columns, jnp.arange(len(catalog))))

        draws = {name: x[-_CATALOGS:] for name, x in hyper.items()}
        together, alone = jax.jit(partial(jax.lax.map, lambda pair: both_ways(*pair)))((columns, draws))
        tolerance = rounding(plain.dtype)
        for name in self.carriers:
            if not np.allclose(total([together[name]]), total([alone[name]]), tolerance, tolerance, equal_nan=True):
                raise tied(name)

    def _own_terms(self, sample: Arrays, position: Array, hyper: Arrays) -> Arrays:
        """One event's terms in a joint model, which is run as if every event had this sample."""
        size = self.model.layout.size
        columns = {name: jnp.broadcast_to(x, (size, *x.shape)) for name, x in sample.items()}
        return jax.tree.map(lambda x: x[position], self._terms(columns, {}, hyper))

    def _terms(self, columns: Arrays, event: Arrays, hyper: Arrays) -> Arrays:
        model = self.model
        values = hyper | {name: model.as_site(name, columns[name]) for name, x in self.carriers.items() if name == x}
        values |= evaluate(self.latents, sample=columns, catalog=columns, event=event, hyper=hyper)
        traced, terms = run_model(model.call, values, event), {}
        for name, site in self.carriers.items():
            measured = model.as_site(name, columns[name], float)
            log_prob, inside = site_term(traced[site], measured if site == name else values[site])
            if site != name:
                log_prob -= self._log_slope(name, measured, values, event).reshape(*log_prob.shape, -1).sum(-1)
            terms[name] = model.by_event(name, log_prob, inside)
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


def tied(name: str) -> InputError:
    """The refusal of a site in which the events depend on each other."""
    return InputError(
        f"Site {name!r} cannot be split by event: its distribution ties events together. Events must be independent "
        "given the hyperparameters."
    )
