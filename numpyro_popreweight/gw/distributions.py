"""Bounded distributions that the population models are built from."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import log_ndtr, ndtri
from jax.typing import ArrayLike
from numpyro.distributions import Distribution, constraints
from numpyro.distributions.constraints import positive, real


class Bounded(Distribution):
    """A density on ``[low, high]`` that is -inf elsewhere, whether or not validation is on."""

    low: Any
    high: Any

    def __init__(self, *parameters: ArrayLike) -> None:
        """Take the parameters in the order of ``arg_constraints``."""
        for name, value in zip(self.arg_constraints, parameters, strict=True):
            setattr(self, name, value)
        super().__init__(jnp.broadcast_shapes(*map(jnp.shape, parameters)))

    @constraints.dependent_property(is_discrete=False, event_dim=0)
    def support(self) -> constraints.Constraint:
        return constraints.interval(self.low, self.high)

    def log_prob(self, value: ArrayLike) -> Array:  # type: ignore[override]
        value = jnp.asarray(value, float)
        return jnp.where((value >= self.low) & (value <= self.high), self._log_prob(value), -jnp.inf)

    def _log_prob(self, value: Array) -> Array:
        raise NotImplementedError

    def _quadrature(self, low: Any, high: Any, order: int) -> tuple[Array, Array]:
        """Gauss-Legendre nodes and weights, on a new first axis before the batch axes."""
        nodes, weights = (x.reshape(-1, *[1] * len(self.batch_shape)) for x in gauss_legendre(order))
        return low + (high - low) * nodes, (high - low) * weights


class PowerLaw(Bounded):
    """``p(x) ∝ x^index`` on ``[low, high]``.

    Parameters
    ----------
    index
        The exponent, with its sign. It may be -1.
    low, high
        Positive bounds.

    Examples
    --------
    >>> import numpy as np, numpyro_popreweight as pr
    >>> power_law = pr.gw.PowerLaw(-2.0, 1.0, 2.0)
    >>> np.exp(power_law.log_prob([1.0, 2.0, 3.0])).astype(float).round(3).tolist()
    [2.0, 0.5, 0.0]
    """

    arg_constraints = {"index": real, "low": positive, "high": positive}
    index: Any

    def __init__(self, index: ArrayLike, low: ArrayLike, high: ArrayLike) -> None:
        super().__init__(index, low, high)

    def _log_prob(self, value: Array) -> Array:
        return self.index * jnp.log(value) - jnp.log(power_integral(self.index, self.low, self.high))

    def sample(self, key: Array, sample_shape: tuple[int, ...] = ()) -> Array:
        return draw_power_law(key, self.shape(sample_shape), self.index, self.low, self.high)


class BrokenPowerLaw(Bounded):
    """``p(x) ∝ (x / knee)^index`` on ``[low, high]``, with ``index_1`` below the knee and ``index_2`` above.

    Parameters
    ----------
    index_1, index_2
        The exponents, with their signs.
    knee
        Where the pieces meet. Outside the bounds, it leaves one power law.
    low, high
        Positive bounds.

    Examples
    --------
    >>> import numpy as np, numpyro_popreweight as pr
    >>> broken = pr.gw.BrokenPowerLaw(0.0, -2.0, knee=2.0, low=1.0, high=4.0)
    >>> np.exp(broken.log_prob([1.0, 2.0, 4.0])).astype(float).round(3).tolist()
    [0.5, 0.5, 0.125]
    """

    arg_constraints = {"index_1": real, "index_2": real, "knee": positive, "low": positive, "high": positive}
    index_1: Any
    index_2: Any
    knee: Any

    def __init__(
        self, index_1: ArrayLike, index_2: ArrayLike, knee: ArrayLike, low: ArrayLike, high: ArrayLike
    ) -> None:
        super().__init__(index_1, index_2, knee, low, high)

    def _pieces(self) -> tuple[Array, Array, Array]:
        """Where the pieces meet, and the area under each."""
        knee = jnp.clip(self.knee, self.low, self.high)
        below, above = (
            power_integral(self.index_1, self.low / knee, 1),
            power_integral(self.index_2, 1, self.high / knee),
        )
        return knee, knee * below, knee * above

    def _log_prob(self, value: Array) -> Array:
        knee, below, above = self._pieces()
        index = jnp.where(value < knee, self.index_1, self.index_2)
        return index * (jnp.log(value) - jnp.log(knee)) - jnp.log(below + above)

    def sample(self, key: Array, sample_shape: tuple[int, ...] = ()) -> Array:
        (choice_key, key), shape, (knee, below, above) = jax.random.split(key), self.shape(sample_shape), self._pieces()
        first = jax.random.uniform(choice_key, shape) * (below + above) < below
        bounds = jnp.where(first, self.low, knee), jnp.where(first, knee, self.high)
        return draw_power_law(key, shape, jnp.where(first, self.index_1, self.index_2), *bounds)


class TruncatedNormal(Bounded):
    """A normal on ``[low, high]``. Unlike NumPyro's, its density stays finite with the interval far in a tail.

    Parameters
    ----------
    loc, scale
        The mean and standard deviation before truncation.
    low, high
        The bounds.

    Examples
    --------
    >>> import numpyro_popreweight as pr
    >>> round(float(pr.gw.TruncatedNormal(0.0, 1.0, low=40.0, high=41.0).log_prob(40.0)), 1)  # About log 40.
    3.7
    """

    arg_constraints = {"loc": real, "scale": positive, "low": real, "high": real}
    loc: Any
    scale: Any

    def __init__(self, loc: ArrayLike, scale: ArrayLike, low: ArrayLike, high: ArrayLike) -> None:
        super().__init__(loc, scale, low, high)

    def _standard_bounds(self) -> tuple[Array, Array]:
        return (self.low - self.loc) / self.scale, (self.high - self.loc) / self.scale

    def _log_prob(self, value: Array) -> Array:
        log_norm = log_normal_mass(*self._standard_bounds()) + jnp.log(self.scale * (2 * np.pi) ** 0.5)
        return -0.5 / self.scale**2 * (value - self.loc) ** 2 - log_norm

    def sample(self, key: Array, sample_shape: tuple[int, ...] = ()) -> Array:
        side, log_low, log_high = _left_tails(*self._standard_bounds())
        u = jax.random.uniform(key, self.shape(sample_shape))
        target = log_high + jnp.log1p(u * jnp.expm1(log_low - log_high))
        # Where the probability underflows, Newton's method inverts its logarithm.
        start = -jnp.sqrt(-2 * jnp.minimum(target, -30))
        steps = 4 * jnp.any(target < -30)
        far = jax.lax.fori_loop(0, steps, lambda _, x: x + (log_ndtr(x) - target) / (x + 1 / x), start)
        standard = jnp.where(target < -30, far, ndtri(jnp.exp(target)))
        return jnp.clip(self.loc + self.scale * side * standard, self.low, self.high)


def log_normal_mass(low: Array, high: Array) -> Array:
    """The log of the standard normal's probability between two bounds."""
    _, log_low, log_high = _left_tails(low, high)
    return log_high + jnp.log(-jnp.expm1(log_low - log_high))


def _left_tails(low: Array, high: Array) -> tuple[Array, Array, Array]:
    """The sign that mirrors an interval to the left, where the CDF keeps its digits, and the log CDF at its ends."""
    mirror = low + high > 0
    ends = log_ndtr(jnp.stack([jnp.where(mirror, -high, low), jnp.where(mirror, -low, high)]).astype(float))
    return jnp.where(mirror, -1, 1), ends[0], ends[1]


def away_from_zero(x: ArrayLike) -> Array:
    """Nudge an exponent off zero, where a power's integral turns into a logarithm. The gradient is kept."""
    least = jnp.finfo(jnp.result_type(float)).eps ** 0.5
    return jnp.where(jnp.abs(x) < least, x + 2 * least, x)


def power_integral(index: ArrayLike, low: ArrayLike, high: ArrayLike) -> Array:
    """The integral of ``x^index``."""
    k = away_from_zero(index + 1)
    return jnp.exp(k * jnp.log(low)) * jnp.expm1(k * jnp.log(high / low)) / k


def draw_power_law(key: Array, shape: tuple[int, ...], index: ArrayLike, low: ArrayLike, high: ArrayLike) -> Array:
    """Draws from ``x^index`` between two bounds."""
    k = away_from_zero(index + 1)
    growth = jax.random.uniform(key, shape) * jnp.expm1(k * jnp.log(high / low))
    return jnp.clip(low * jnp.exp(jnp.log1p(growth) / k), low, high)


def draw_by_rejection(key: Array, shape: tuple[int, ...], propose: Callable[[Array], tuple[Array, Array]]) -> Array:
    """Exact draws, where ``propose(key)`` gives candidates and the log probability of keeping each."""

    def attempt(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        key, values, done = state
        key, proposal_key, coin_key = jax.random.split(key, 3)
        candidates, log_keep = propose(proposal_key)
        rejected = jnp.log(jax.random.uniform(coin_key, log_keep.shape)) > log_keep  # NaN ends the loop.
        return key, jnp.where(done, values, candidates), done | ~rejected

    return jax.lax.while_loop(lambda state: ~state[2].all(), attempt, (key, jnp.zeros(shape), jnp.zeros(shape, bool)))[
        1
    ]


def gauss_legendre(order: int) -> tuple[np.ndarray, np.ndarray]:
    """Nodes and weights on [0, 1]."""
    nodes, weights = np.polynomial.legendre.leggauss(order)
    return (nodes + 1) / 2, weights / 2
