"""The population likelihood, with each event's parameters integrated out (Callister 2021, Eq. 2)."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
from jax import Array
from numpyro import distributions as dist
from numpyro import handlers
from numpyro.infer import init_to_sample

from ..catalog.catalog import Catalog, check_catalog
from ..catalog.events import Samples
from ..catalog.tables import Table
from ..compiler.tracing import TRACING
from ..errors import InputError, listing
from ..kernel.agreement import DRAWS, disagreement
from ..kernel.evidence import Blocks, evidence, in_blocks, paged
from ..numerics.weighted import kish
from ..population.core import Population
from ..population.crosscheck import checked, with_trial_draws
from ..population.layout import Layout
from ..population.model import Model, ModelFunction
from ..population.selection import Selection, SelectionArgument
from ..population.smoother import Smooth, Smoothed, Smoother, check_smooth, smoothed_event
from ..results.fit_record import log_evidence_variance
from . import joint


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

    Examples
    --------
    >>> import numpyro_popreweight as pr
    >>> pr.Cuts(max_variance=1)
    Cuts(max_variance=1, min_event_ess=None, min_injection_ess=None)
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
        self, model: Model, catalog: Catalog, selection: Selection, rate: str | None, cuts: Cuts, smooth: Smooth
    ) -> None:
        check_catalog(catalog)
        if not isinstance(cuts, Cuts):
            raise InputError(f"cuts= takes Cuts(max_variance=...), or Cuts() for none; not {cuts!r}.")
        if catalog._in_model:
            raise InputError("With IN_MODEL the model is already the whole likelihood. Run NumPyro's MCMC on it.")
        population = model.read(Layout.of(catalog), None)
        assert population.hyperprior is not None
        self.catalog = catalog = catalog._settled(population.names)
        self.hyperprior, self.selection, self.rate, self.cuts = population.hyperprior, selection, rate, cuts
        # A sampler may be tracing the model that this is for.
        with jax.ensure_compile_time_eval():
            hyper = _prior_draws(self.hyperprior, DRAWS)
            self.population = population = checked(with_trial_draws(population, hyper), catalog, hyper, disagreement)
        check_smooth(smooth, population)
        self._size = len(catalog)
        self._sampled = np.array([not population.is_enumerated(event) for event in catalog.events.values()])

        self.prior_draws, self.smoothed = hyper, dict[int, Smoothed]()
        with jax.ensure_compile_time_eval():
            self._parts, worth = [], []
            for owner, (samples, covariates) in enumerate(weighed_tables(population, catalog, selection)):
                self._parts.append(
                    in_blocks(samples.columns, samples.log_base, covariates, owner, population.plain.dtype)
                )
                worth.append((kish(samples.own_weights), samples.redundancy(population.parameters), 1))
            self._worth = np.array(worth[: self._size])
            everywhere = enumerate(catalog.events.values()) if population.pinned or smooth is True else ()
            self.use(
                {position: smoothed_event(population, event, position) for position, event in everywhere},
                smooth is True,
            )

    def use(self, smoothed: dict[int, Smoothed], may_be_joint: bool) -> None:
        """From now on, take the smooth likelihoods of the events at these positions."""
        self.smoothed, self._parts = self.smoothed | smoothed, self._parts.copy()  # A copy of this may share them.
        self._worth, self._sampled = self._worth.copy(), self._sampled.copy()
        smoother, self._density = self.smoother(self.prior_draws, DRAWS), self.population.density
        is_joint = may_be_joint and bool(self.smoothed) and joint.suits(self.population)
        self.joint = joint.Joint(self.population, self.smoothed) if is_joint else None
        for position, event in self.smoothed.items():
            rows, table, sweeper = smoother.prepared(event)
            self._density = sweeper.density
            self._parts[position] = in_blocks(*table, position, self._density.dtype)
            # An even grid on a line has an error that falls much faster than that of random rows.
            self._worth[position] = np.inf, 1, 4 if sum(np.ptp(rows.images, 0) > 0) <= 1 else 1
            self._sampled[position] = not is_joint
        parts = [x for position, x in enumerate(self._parts) if not (is_joint and position in self.smoothed)]
        self.blocks = paged(parts or [jax.tree.map(lambda x: x[:1], self._parts[0])], self._density)
        self._evidence = jax.jit(partial(evidence, density=self._density, num_events=len(self._parts)))

    def smoother(self, hyper: Table, count: int) -> Smoother:
        """For some hyper draws."""
        components = max((len(x.likelihood.best.mixture.shares) for x in self.smoothed.values()), default=None)
        return Smoother(self.population, hyper, count, components=components)

    def terms(self, blocks: Blocks, hyper: dict[str, Any]) -> Evaluation:
        """Evaluate it. ``blocks`` is an argument so that compiled code need not embed the samples."""
        size = self._size
        log_evidence, ess = self._evidence(blocks, {name: hyper[name] for name in self._density.hyper})
        original_ess, redundancy, convergence = self._worth.T
        worth = ess[:size] ** convergence if self.smoothed else ess[:size]
        variance = log_evidence_variance(worth, original_ess) * redundancy * self._sampled
        least = jnp.where(self._sampled, worth / redundancy, jnp.inf).min()
        log_selection, selection_variance = self.selection.in_fit(hyper, log_evidence[size:], ess[size:])
        total, injection_ess = variance.sum(), None
        if selection_variance is not None:
            expected = size if self.rate is None else self._rate(hyper) * jnp.exp(log_selection)
            total, injection_ess = total + expected**2 * selection_variance, 1 / selection_variance
        return Evaluation(log_evidence[:size], variance, log_selection, least, injection_ess, total)

    def model(self, blocks: Blocks) -> None:
        """The NumPyro model."""
        hyper = self.hyperprior()
        terms = self.terms(blocks, hyper)
        if self.joint:
            latents = numpyro.sample(joint.LATENTS, dist.Normal().expand(self.joint.shape).mask(False))
            log_weights = self.joint.log_weights(latents, hyper)
            terms = terms._replace(log_evidence=terms.log_evidence.at[self.joint.positions].set(log_weights))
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


def weighed_tables(population: Population, catalog: Catalog, selection: Selection) -> Iterator[tuple[Samples, Table]]:
    """The samples and covariates of each event, and then of any injections."""
    for position, event in enumerate(catalog.events.values()):
        covariates = population.covariates(event.covariates, position)
        yield population.samples(event, covariates), covariates
    yield from selection.samples(population)


def _prior_draws(hyperprior: Callable[[], dict[str, Any]], count: int) -> Table:
    """Draws of every hyperparameter. An improper prior gives values near the origin."""

    def draw(key: Array) -> dict[str, Any]:
        with TRACING, handlers.block():
            return handlers.substitute(handlers.seed(hyperprior, key), substitute_fn=init_to_sample)()

    return jax.tree.map(np.asarray, jax.vmap(draw)(jax.random.split(jax.random.key(0), count)))


def marginalize(
    model: ModelFunction,
    catalog: Catalog,
    *,
    selection: SelectionArgument = None,
    rate: str | None = None,
    cuts: Cuts | None = None,
    model_args: Sequence[Any] = (),
    model_kwargs: Mapping[str, Any] | None = None,
    parameters: Sequence[str] | None = None,
) -> Callable[[], None]:
    """A NumPyro model of the hyperparameters alone, for your own MCMC or SVI.

    Its density is ``p(Λ) Π Z_i(Λ) / ξ(Λ)``, with the factor ``events`` holding one term per event. It takes no
    arguments, and runs at JAX's current precision. Its deterministic sites are ``log_evidence``, ``log_selection``,
    ``min_event_ess``, ``injection_ess`` and ``log_likelihood_variance``. It smooths only for a model that cannot do
    without, such as a curve.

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

    Returns
    -------
    callable
        The model.

    Examples
    --------
    >>> import jax
    >>> from numpyro.infer import MCMC, NUTS
    >>> import numpyro_popreweight as pr
    >>> problem = pr.toy.NormalNormal(num_events=3)
    >>> model = pr.marginalize(problem.model, pr.Catalog(problem.events, log_prior="log_prior"))
    >>> mcmc = MCMC(NUTS(model), num_warmup=50, num_samples=50, progress_bar=False)
    >>> mcmc.run(jax.random.key(0))
    >>> mcmc.get_samples()["log_evidence"].shape
    (50, 3)
    """

    @cache
    def likelihood(double_precision: bool) -> Likelihood:
        return Likelihood(
            Model(model, model_args, model_kwargs, parameters),
            catalog,
            Selection.of(selection),
            rate,
            cuts or Cuts(),
            "auto",
        )

    def marginal_model() -> None:
        current = likelihood(jax.config.jax_enable_x64)
        current.model(current.blocks)

    likelihood(jax.config.jax_enable_x64)  # So that bad input is refused here, not inside a sampler.
    return marginal_model
