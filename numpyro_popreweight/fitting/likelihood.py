"""The population likelihood, with each event's parameters integrated out (Callister 2021, Eq. 2)."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
from jax import Array

from ..catalog.catalog import Catalog, check_catalog
from ..catalog.injections import Injections, Selection, check_selection, log_detected
from ..errors import InputError, listing
from ..kernel.evidence import BLOCK, Blocks, evidence, in_pages, sample_terms
from ..kernel.executables import padded, run
from ..numerics.weighted import kish
from ..population import Layout, read_population
from ..results.fit_record import log_evidence_variance


@dataclass(frozen=True, kw_only=True)
class Cuts:
    """Limits on the likelihood's Monte Carlo error. Populations beyond a limit are excluded from a fit.

    Each cut is a steep, smooth penalty that starts 20% short of its limit, so that NUTS can feel it.
    ``Cuts()`` cuts nothing.

    Parameters
    ----------
    max_variance
        Of the log-likelihood. Talbot & Golomb (2023) and GWTC-4 use 1.
    min_event_ess
        For every event. Choices in use run from 4 to the number of events.
    min_injection_ess
        Farr (2019) asks for four times the number of events.
    """

    max_variance: float | None = None
    min_event_ess: float | None = None
    min_injection_ess: float | None = None

    def __post_init__(self) -> None:
        if any(limit is not None and not limit > 0 for limit in vars(self).values()):
            raise InputError(f"Each cut must be positive or None: {self}.")

    def closeness(self, terms: "Evaluation") -> Any:
        """The largest ratio of a figure to its limit, taken so that above 1 is excluded."""
        variance = terms.log_likelihood_variance / (self.max_variance or np.inf)
        events = (self.min_event_ess or 0) / terms.min_event_ess
        injections = 0 if terms.injection_ess is None else (self.min_injection_ess or 0) / terms.injection_ess
        return jnp.maximum(jnp.maximum(variance, events), injections)

    def log_penalty(self, terms: "Evaluation") -> Array:
        """Zero up to 80% of a limit, and -15 at it."""
        return -300 * jnp.log(jnp.maximum(self.closeness(terms) / 0.8, 1)) ** 2


class Evaluation(NamedTuple):
    """The likelihood's parts and errors at one hyper draw."""

    log_evidence: Any
    log_evidence_variance: Any
    log_selection: Any
    min_event_ess: Any
    injection_ess: Any
    log_likelihood_variance: Any


class Likelihood:
    """A catalog's likelihood at the current precision."""

    def __init__(
        self, model: Any, catalog: Catalog, selection: Selection, rate: str | None, cuts: Cuts, *arguments: Any
    ) -> None:
        check_catalog(catalog)
        check_selection(selection)
        if not isinstance(cuts, Cuts):
            raise InputError(f"cuts= takes Cuts(max_variance=...), or Cuts() for none; not {cuts!r}.")
        self.population = population = read_population(model, Layout.of(catalog), None, *arguments)
        assert population.hyperprior is not None
        self.hyperprior, self.selection, self.rate, self.cuts = population.hyperprior, selection, rate, cuts
        self.events = [*catalog.events.values(), *([selection.event] if isinstance(selection, Injections) else [])]
        self._size = len(catalog)
        self._sampled = np.array([not population.is_enumerated(event) for event in catalog.events.values()])

        parts, original_ess = [], []
        for position, event in enumerate(self.events):
            samples, count = population.samples(event), -(-event.size // BLOCK)
            log_base = np.full(count * BLOCK, -np.inf, population.log_density.dtype)
            log_base[: event.size] = samples.log_base
            by_row = {name: padded(x, count * BLOCK) for name, x in samples.columns.items()}, log_base
            by_block = population.covariates(event, position), np.int32(position)
            parts.append(
                jax.tree.map(lambda x, count=count: x.reshape(count, BLOCK, *x.shape[1:]), by_row)
                + jax.tree.map(lambda x, count=count: np.repeat(x[None], count, 0), by_block)
            )
            original_ess.append(event.total or kish(samples.own_weights))
        columns, log_base, covariates, owner = in_pages(*jax.tree.map(lambda *x: np.concatenate(x), *parts))
        self._original_ess = np.array(original_ess)
        with jax.ensure_compile_time_eval():
            terms = run(sample_terms, columns, covariates, stages=population.stages)
            self.blocks = Blocks(terms, *jax.device_put((log_base, covariates, owner)))

    def terms(self, blocks: Blocks, hyper: dict[str, Any]) -> Evaluation:
        """Evaluate it. ``blocks`` is an argument so that compiled code need not embed the samples."""
        stages, size = self.population.stages, self._size
        used = {name: hyper[name] for name in stages.hyper}
        log_evidence, ess = evidence(blocks, used, stages=stages, num_events=len(self.events))
        variance = log_evidence_variance(ess, self._original_ess)
        log_selection, injection_ess, selection_variance = jnp.zeros(()), None, 0
        if isinstance(self.selection, Injections):
            log_selection, injection_ess, selection_variance = log_evidence[size], 1 / variance[size], variance[size]
        elif self.selection:
            log_selection = log_detected(self.selection, hyper)
        expected = size if self.rate is None else self._rate(hyper) * jnp.exp(log_selection)
        variance = variance[:size] * self._sampled
        least = jnp.where(self._sampled, ess[:size], jnp.inf).min()
        total = variance.sum() + expected**2 * selection_variance
        return Evaluation(log_evidence[:size], variance, log_selection, least, injection_ess, total)

    def model(self, blocks: Blocks) -> None:
        """The NumPyro model."""
        hyper = self.hyperprior()
        terms = self.terms(blocks, hyper)
        for name, value in terms._asdict().items():
            if value is not None and name != "log_evidence_variance":
                numpyro.deterministic(name, value)
        seen = terms.log_selection > -jnp.inf
        numpyro.factor("events", jnp.where(seen, terms.log_evidence - terms.log_selection, -jnp.inf))
        if self.rate is not None:
            log_expected = jnp.log(self._rate(hyper)) + terms.log_selection
            numpyro.factor("count", self._size * log_expected - jnp.exp(log_expected))
        if self.cuts != Cuts():
            numpyro.factor("cuts", self.cuts.log_penalty(terms))

    def _rate(self, hyper: dict[str, Any]) -> Any:
        if self.rate not in hyper:
            raise InputError(f"rate={self.rate!r} must name a site of the model. Its sites are {listing(hyper, 30)}.")
        return hyper[self.rate]


def marginalize(
    model: Any,
    catalog: Catalog,
    *,
    selection: Selection = None,
    rate: str | None = None,
    cuts: Cuts | None = None,
    model_args: Sequence[Any] = (),
    model_kwargs: Mapping[str, Any] | None = None,
    parameters: Sequence[str] | None = None,
) -> Callable[[], None]:
    """A NumPyro model of the hyperparameters alone, for your own MCMC or SVI.

    Its density is ``p(Λ) Π Z_i(Λ) / ξ(Λ)``, with the factor ``events`` holding one term per event. It takes no
    arguments, and runs at JAX's current precision. Its deterministic sites are ``log_evidence``, ``log_selection``,
    ``min_event_ess``, ``injection_ess`` and ``log_likelihood_variance``.

    Parameters
    ----------
    model, catalog, model_args, model_kwargs, parameters
        As in `reweight`.
    selection
        `Injections`, or a function from ``hyper`` to log ξ. By default every event is detected.
    rate
        The name of a site that holds K, the expected number of events, detected or not. This gives the Poisson
        likelihood ``K^N exp(-K ξ) Π Z_i``. By default K is marginalised under the prior 1/K.
    cuts
        `Cuts`. Unlike `fit`, this cuts nothing by default, so watch ``log_likelihood_variance``.
    """

    @cache
    def likelihood(double_precision: bool) -> Likelihood:
        return Likelihood(model, catalog, selection, rate, cuts or Cuts(), model_args, model_kwargs, parameters)

    def marginal_model() -> None:
        current = likelihood(jax.config.jax_enable_x64)
        current.model(current.blocks)

    likelihood(jax.config.jax_enable_x64)  # So that bad input is refused here, not inside a sampler.
    return marginal_model
