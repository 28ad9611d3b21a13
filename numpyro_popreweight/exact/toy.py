"""The problems of `numpyro_popreweight.toy`."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import cached_property
from typing import Any

import jax
import numpy as np
import numpyro
import pandas as pd
from jax.typing import ArrayLike
from numpyro import distributions as dist
from scipy import special, stats

from ..errors import InputError
from . import conjugate

Arrays = dict[str, Any]
_NODES = 64
_MOST_EVENTS = 2000


class Toy(ABC):
    """A simulated catalog whose hyperposterior and reweighted posteriors are known. It is the problems' base class.

    Parameters
    ----------
    num_events
        From 1 to 2,000.
    num_samples
        The rows of each event.
    rng_key
        An integer seed.

    Attributes
    ----------
    events
        Each event's table: samples under the default prior, and its ``log_prior``.
    truth
        The hyperparameters, and each event's parameters, that made the data.
    data
        The observations, by event.
    selection
        The function from ``hyper`` to log ξ, or False if every event is detected.

    Examples
    --------
    >>> import numpyro_popreweight as pr
    >>> problem = pr.toy.NormalNormal(num_events=2, num_samples=100)
    >>> problem.names, list(problem.truth)
    (['event_0', 'event_1'], ['mu', 'tau', 'theta'])
    >>> {column: x.shape for column, x in problem.events["event_0"].items()}
    {'theta': (100,), 'log_prior': (100,)}
    """

    bounds: dict[str, tuple[float, float]]
    """The hyperparameters, which have uniform priors."""
    parameters: tuple[str, ...] = ("theta",)
    selection: Any = False
    _update: Callable[..., dist.Distribution]

    def __init__(self, num_events: int = 8, num_samples: int = 4000, rng_key: int = 0) -> None:
        if not (1 <= num_events <= _MOST_EVENTS and num_samples >= 1):
            raise InputError(f"A toy has 1 to {_MOST_EVENTS} events, each with at least one sample.")
        rng = np.random.default_rng(rng_key)
        self.names = [f"event_{i}" for i in range(num_events)]
        hyper = {name: rng.uniform(*span) for name, span in self.bounds.items()}
        with jax.enable_x64(True):
            theta, self.data = self._simulate(rng, hyper, num_events)
            self.truth = hyper | theta
            samples = _draw(self._update(self._default_prior(), *self.data), rng, (num_samples, num_events))
            log_prior = np.asarray(
                self._default_prior().log_prob(np.stack(samples, -1) if len(samples) > 1 else samples[0])
            )
        columns = dict(zip((*self.parameters, "log_prior"), (*samples, log_prior), strict=True))
        self.events = {name: {key: x[:, i].copy() for key, x in columns.items()} for i, name in enumerate(self.names)}

    def model(self) -> None:
        """The NumPyro model of the hyperparameters and one event."""
        numpyro.sample("theta", self._population(**self._hyperprior()))

    def hyperposterior(self, num_draws: int = 4000, rng_key: int = 0, without: str | None = None) -> Arrays:
        """Independent draws of the hyperparameters given all events, or all but one.

        Parameters
        ----------
        num_draws
            How many to draw.
        rng_key
            An integer seed.
        without
            The name of an event to leave out.

        Returns
        -------
        dict
            By hyperparameter, an array of shape (draw,).

        Examples
        --------
        >>> import numpyro_popreweight as pr
        >>> draws = pr.toy.NormalNormal().hyperposterior()
        >>> {name: round(float(x.mean()), 1) for name, x in draws.items()}
        {'mu': 1.6, 'tau': 0.7}
        """
        rng, (nodes, steps, log_likelihood) = np.random.default_rng([rng_key, 1]), self._grid
        weights = special.softmax(log_likelihood[:, [name != without for name in self.names]].sum(1))
        cells = rng.choice(len(weights), num_draws, p=weights)
        return {name: x[cells] + steps[name] * rng.uniform(-0.5, 0.5, num_draws) for name, x in nodes.items()}

    def given(self, hyper: Arrays) -> Arrays:
        """Each event's posterior given the hyperparameters.

        Parameters
        ----------
        hyper
            By hyperparameter, one value or an array of draws.

        Returns
        -------
        dict
            By parameter, a SciPy distribution of shape (draw, event).

        Examples
        --------
        >>> import numpyro_popreweight as pr
        >>> given = pr.toy.NormalNormal(num_events=3).given({"mu": 2.0, "tau": 1.0})
        >>> given["theta"].mean().round(2).tolist()
        [[1.5, 0.99, 1.2]]
        """
        with jax.enable_x64(True):
            return dict(zip(self.parameters, _marginals(self._update(self._prior_at(hyper), *self.data)), strict=True))

    def exact(self) -> pd.DataFrame:
        """The moments of the reweighted posteriors.

        Returns
        -------
        DataFrame
            ``mean`` and ``sd``, by event and parameter as in `summary`.

        Examples
        --------
        >>> import numpyro_popreweight as pr
        >>> pr.toy.NormalNormal(num_events=3).exact().loc["event_0", "theta"].round(2).to_dict()
        {'mean': 0.14, 'sd': 0.94}
        """
        table = {}
        for name, given in self.given(self._grid[0]).items():
            mean = self._average(given.mean())
            sd = np.sqrt(self._average(given.var() + (given.mean() - mean) ** 2))
            table[name] = pd.DataFrame({"mean": mean, "sd": sd}, self.names)
        return pd.concat(table, names=["parameter", "event"]).swaplevel().loc[self.names]

    def cdf(self, values: Any, parameter: str | None = None) -> np.ndarray:
        """The reweighted posteriors' CDF.

        Parameters
        ----------
        values
            Of shape (point, event), or (point,) for the same values in every event.
        parameter
            The default is the first.

        Returns
        -------
        ndarray
            Of shape (point, event).

        Examples
        --------
        >>> import numpyro_popreweight as pr
        >>> pr.toy.NormalNormal(num_events=3).cdf([1.0, 2.0]).round(2).tolist()
        [[0.82, 0.89, 0.86], [0.97, 0.99, 0.99]]
        """
        given = self.given(self._grid[0])[parameter or self.parameters[0]]
        return np.array([self._average(given.cdf(row)) for row in values])

    @cached_property
    def _grid(self) -> tuple[Arrays, Arrays, np.ndarray]:
        """Cell centres, cell sizes and ``log Z - log ξ`` by cell and event, zoomed in on the posterior."""
        bounds = self.bounds
        for _ in range(2):
            steps = {name: (high - low) / _NODES for name, (low, high) in bounds.items()}
            axes = [bounds[name][0] + step * (np.arange(_NODES) + 0.5) for name, step in steps.items()]
            nodes = {name: x.ravel() for name, x in zip(bounds, np.meshgrid(*axes), strict=True)}
            with jax.enable_x64(True):
                log_likelihood = np.array(conjugate.log_evidence(self._update, self._prior_at(nodes), *self.data))
                log_likelihood -= np.asarray(self.selection(nodes))[:, None] if self.selection else 0
            likely = log_likelihood.sum(1) > log_likelihood.sum(1).max() - 40
            bounds = {
                name: tuple(np.clip([x[likely].min() - steps[name], x[likely].max() + steps[name]], *self.bounds[name]))
                for name, x in nodes.items()
            }
        return nodes, steps, log_likelihood

    def _average(self, by_cell: np.ndarray) -> np.ndarray:
        return special.softmax(self._grid[2].sum(1)) @ by_cell

    def _prior_at(self, hyper: Arrays) -> dist.Distribution:
        return self._population(**{name: np.array(hyper[name], float).reshape(-1, 1) for name in self.bounds})

    def _hyperprior(self) -> Arrays:
        return {name: numpyro.sample(name, dist.Uniform(*span)) for name, span in self.bounds.items()}

    def _simulate(self, rng: np.random.Generator, hyper: Arrays, size: int) -> tuple[Arrays, tuple[Any, ...]]:
        theta = _draw(self._population(**hyper), rng, (size,))
        return dict(zip(self.parameters, theta, strict=True)), self._observe(rng, *theta)

    @abstractmethod
    def _population(self, *args: Any, **hyper: Any) -> dist.Distribution: ...

    @abstractmethod
    def _default_prior(self) -> dist.Distribution: ...

    @abstractmethod
    def _observe(self, rng: np.random.Generator, *theta: Any, **named: Any) -> tuple[Any, ...]: ...


class NormalNormal(Toy):
    """``theta ~ Normal(mu, tau)``, measured once with a known error between 0.5 and 1.5.

    Parameters
    ----------
    num_events, num_samples, rng_key
        As in `Toy`.

    Examples
    --------
    >>> import numpyro_popreweight as pr
    >>> pr.toy.NormalNormal(num_events=3).exact()["mean"].round(2).tolist()
    [0.14, -0.05, 0.03]
    """

    bounds = {"mu": (-4, 4), "tau": (0.4, 1.2)}
    _update = staticmethod(conjugate.normal_normal)

    def _population(self, mu: ArrayLike, tau: ArrayLike) -> dist.Distribution:
        return dist.Normal(mu, tau)

    def _default_prior(self) -> dist.Distribution:
        return dist.Normal(1, 4)

    def _observe(self, rng: np.random.Generator, theta: np.ndarray) -> tuple[Any, ...]:
        sd = rng.uniform(0.5, 1.5, len(theta))
        return rng.normal(theta, sd)[:, None], sd[:, None]


class SelectedNormal(NormalNormal):
    """``theta ~ Normal(mu, tau)``, measured with unit error and detected only if the measurement is positive.

    Parameters
    ----------
    num_events, num_samples, rng_key
        As in `Toy`.

    Examples
    --------
    >>> import numpyro_popreweight as pr
    >>> log_fraction = pr.toy.SelectedNormal().selection({"mu": 0.0, "tau": 1.0})
    >>> round(float(log_fraction), 3)  # Half are detected.
    -0.693
    """

    bounds = {"mu": (-2, 2), "tau": (0.5, 2)}

    @staticmethod
    def selection(hyper: Arrays) -> jax.Array:
        """The log of the detected fraction."""
        return jax.scipy.special.log_ndtr(hyper["mu"] / (1 + hyper["tau"] ** 2) ** 0.5)

    def _simulate(self, rng: np.random.Generator, hyper: Arrays, size: int) -> tuple[Arrays, tuple[Any, ...]]:
        theta = rng.normal(hyper["mu"], hyper["tau"], 1000 + 100 * size)  # At least 3.7% are detected.
        measured = rng.normal(theta)
        detected = np.flatnonzero(measured > 0)[:size]
        return {"theta": theta[detected]}, (measured[detected, None], 1.0)


class BetaBinomial(Toy):
    """``theta ~ Beta`` with a given mean and concentration, measured by 10 to 40 trials.

    Parameters
    ----------
    num_events, num_samples, rng_key
        As in `Toy`.

    Examples
    --------
    >>> import numpyro_popreweight as pr
    >>> problem = pr.toy.BetaBinomial(num_events=3)
    >>> successes, trials = problem.data
    >>> (successes / trials).round(2).tolist(), problem.exact()["mean"].round(2).tolist()
    ([0.48, 0.66, 0.69], [0.5, 0.61, 0.64])
    """

    bounds = {"mean": (0.2, 0.6), "concentration": (6, 30)}
    _update = staticmethod(conjugate.beta_binomial)

    def _population(self, mean: ArrayLike, concentration: ArrayLike) -> dist.Distribution:
        return dist.Beta(mean * concentration, (1 - mean) * concentration)

    def _default_prior(self) -> dist.Distribution:
        return dist.Beta(1, 2)

    def _observe(self, rng: np.random.Generator, theta: np.ndarray) -> tuple[Any, ...]:
        trials = rng.integers(10, 41, len(theta))
        return rng.binomial(trials, theta), trials


class PoissonGamma(Toy):
    """``theta ~ Gamma(shape, rate)``, measured by a count over an exposure between 0.5 and 3.

    Parameters
    ----------
    num_events, num_samples, rng_key
        As in `Toy`.

    Examples
    --------
    >>> import numpyro_popreweight as pr
    >>> problem = pr.toy.PoissonGamma(num_events=3)
    >>> counts, exposure = problem.data
    >>> (counts / exposure).ravel().round(1).tolist(), problem.exact()["mean"].round(1).tolist()
    ([8.1, 4.6, 7.5], [7.4, 5.0, 7.1])
    """

    bounds = {"shape": (2, 8), "rate": (0.5, 2)}
    _update = staticmethod(conjugate.poisson_gamma)

    def _population(self, shape: ArrayLike, rate: ArrayLike) -> dist.Distribution:
        return dist.Gamma(shape, rate)

    def _default_prior(self) -> dist.Distribution:
        return dist.Gamma(1.5, 0.2)

    def _observe(self, rng: np.random.Generator, theta: np.ndarray) -> tuple[Any, ...]:
        exposure = rng.uniform(0.5, 3, len(theta))
        return rng.poisson(theta * exposure)[:, None], exposure[:, None]


class NormalGamma(Toy):
    """``precision ~ Gamma(4, rate)`` and ``mean ~ Normal(mu, (4 precision) ** -0.5)``, measured by five values.

    Parameters
    ----------
    num_events, num_samples, rng_key
        As in `Toy`.

    Examples
    --------
    >>> import numpyro_popreweight as pr
    >>> pr.toy.NormalGamma(num_events=3).exact().loc["event_0", "mean"].round(2).to_dict()
    {'mean': 0.05, 'sd': 0.35}
    """

    bounds = {"mu": (-2, 2), "rate": (2, 8)}
    parameters = ("mean", "precision")
    _update = staticmethod(conjugate.normal_gamma)

    def model(self) -> None:
        hyper = self._hyperprior()
        precision = numpyro.sample("precision", dist.Gamma(4, hyper["rate"]))
        numpyro.sample("mean", dist.Normal(hyper["mu"], (4 * precision) ** -0.5))

    def _population(self, mu: ArrayLike, rate: ArrayLike) -> dist.Distribution:
        return conjugate.NormalGamma(mu, 4, 4, rate)

    def _default_prior(self) -> dist.Distribution:
        return conjugate.NormalGamma(0, 0.05, 1, 1)

    def _observe(self, rng: np.random.Generator, mean: np.ndarray, precision: np.ndarray) -> tuple[Any, ...]:
        return (rng.normal(mean, precision**-0.5, (5, len(mean))).T,)


def _marginals(fn: dist.Distribution) -> list[Any]:
    """A NumPyro distribution's marginals in SciPy, which keeps float64 whatever JAX's setting."""
    if isinstance(fn, conjugate.NormalGamma):
        return [marginal for part in fn.marginals() for marginal in _marginals(part)]
    values = {name: np.broadcast_to(getattr(fn, name), fn.batch_shape) for name in fn.arg_constraints}
    if isinstance(fn, dist.Beta):
        return [stats.beta(values["concentration1"], values["concentration0"])]
    if isinstance(fn, dist.Gamma):
        return [stats.gamma(values["concentration"], scale=1 / values["rate"])]
    return [(stats.t if isinstance(fn, dist.StudentT) else stats.norm)(**values)]


def _draw(fn: dist.Distribution, rng: np.random.Generator, shape: tuple[int, ...]) -> list[np.ndarray]:
    last = _marginals(fn)[-1].rvs(shape, random_state=rng)
    if isinstance(fn, conjugate.NormalGamma):
        return [rng.normal(np.asarray(fn.loc), (np.asarray(fn.count) * last) ** -0.5), last]
    return [last]
