"""Distributions of the primary's source-frame mass, in solar masses, and of the mass ratio given it."""

from functools import cache
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike
from numpyro.distributions.constraints import nonnegative, positive, real, unit_interval

from ..numerics.support import log_sum
from .distributions import (
    Bounded,
    BrokenPowerLaw,
    PowerLaw,
    TruncatedNormal,
    away_from_zero,
    draw_by_rejection,
    draw_power_law,
    gauss_legendre,
)

_CELLS = 256


class _Tapered(Bounded):
    """A mixture whose lower edge is smoothed over a width ``delta``."""

    delta: Any

    def _components(self) -> list[tuple[ArrayLike, Bounded]]:
        raise NotImplementedError

    def _log_prob(self, value: Array) -> Array:
        components = self._components()
        masses, weights = self._quadrature(self.low, self.low + self.delta, 96)
        untapered = sum(share * jnp.exp(part.log_prob(masses)) for share, part in components)
        removed = (weights * untapered * -jnp.expm1(log_taper(masses, self.low, self.delta))).sum(0)
        mixture = log_sum([jnp.log(share) + part.log_prob(value) for share, part in components])
        return mixture + log_taper(value, self.low, self.delta) - jnp.log1p(-removed)

    def sample(self, key: Array, sample_shape: tuple[int, ...] = ()) -> Array:
        def propose(key: Array) -> tuple[Array, Array]:
            choice_key, key = jax.random.split(key)
            left, masses = jax.random.uniform(choice_key, self.shape(sample_shape)), jnp.zeros(())
            for share, part in self._components():
                masses = jnp.where(left >= 0, part.expand(self.batch_shape).sample(key, sample_shape), masses)
                left -= share
            return masses, log_taper(masses, self.low, self.delta)

        return draw_by_rejection(key, self.shape(sample_shape), propose)


class PowerLawPeak(_Tapered):
    """``[(1 - lam) m^-alpha + lam N(mpp, sigpp)] S(m)``, GWTC-3's primary mass, with gwpopulation's names.

    Each of the two parts is normalised before the taper ``S``.

    Parameters
    ----------
    alpha
        Minus the power law's exponent.
    mmin, mmax
        Where everything starts, and where the power law ends.
    lam, mpp, sigpp
        The peak's share, mean and standard deviation.
    delta_m
        The taper rises from ``mmin`` to ``mmin + delta_m``.
    high
        Where everything ends.

    Examples
    --------
    >>> import numpy as np, numpyro_popreweight as pr
    >>> mass = pr.gw.PowerLawPeak(alpha=3.4, mmin=5.0, mmax=87.0, lam=0.04, mpp=34.0, sigpp=3.6, delta_m=4.8)
    >>> np.exp(mass.log_prob([4.0, 10.0, 25.0, 34.0])).astype(float).round(3).tolist()
    [0.0, 0.101, 0.005, 0.012]
    """

    arg_constraints = {
        "alpha": real, "low": positive, "mmax": positive, "lam": unit_interval,
        "mpp": real, "sigpp": positive, "delta": nonnegative, "high": positive,
    }  # fmt: skip

    def __init__(
        self,
        alpha: ArrayLike,
        mmin: ArrayLike,
        mmax: ArrayLike,
        lam: ArrayLike,
        mpp: ArrayLike,
        sigpp: ArrayLike,
        delta_m: ArrayLike,
        high: ArrayLike = 100.0,
    ) -> None:
        super().__init__(alpha, mmin, mmax, lam, mpp, sigpp, delta_m, high)

    def _components(self) -> list[tuple[ArrayLike, Bounded]]:
        power_law = PowerLaw(-self.alpha, self.low, jnp.minimum(self.mmax, self.high))
        peak = TruncatedNormal(self.mpp, self.sigpp, self.low, self.high)
        return [(1 - self.lam, power_law), (self.lam, peak)]


class BrokenPowerLawTwoPeaks(_Tapered):
    """GWTC-4's primary mass: a broken power law and two peaks, tapered.

    Parameters
    ----------
    alpha_1, alpha_2, break_mass
        Minus the exponents below and above the break, and its place.
    mlow_1, mmax
        The bounds of all three parts.
    lam_0, lam_1
        The shares of the power law and of the first peak. The second peak has the rest.
    mpp_1, sigpp_1, mpp_2, sigpp_2
        The peaks' means and standard deviations.
    delta_m_1
        The taper rises from ``mlow_1`` to ``mlow_1 + delta_m_1``.

    Examples
    --------
    >>> import numpy as np, numpyro_popreweight as pr
    >>> mass = pr.gw.BrokenPowerLawTwoPeaks(
    ...     alpha_1=1.7, alpha_2=4.5, break_mass=36.0, mlow_1=5.0, mmax=300.0, lam_0=0.4, lam_1=0.55,
    ...     mpp_1=10.0, sigpp_1=0.7, mpp_2=33.0, sigpp_2=4.0, delta_m_1=4.0,
    ... )
    >>> np.exp(mass.log_prob([4.0, 10.0, 25.0, 33.0])).astype(float).round(3).tolist()
    [0.0, 0.374, 0.006, 0.009]
    """

    arg_constraints = {
        "alpha_1": real, "alpha_2": real, "break_mass": positive, "low": positive, "high": positive,
        "lam_0": unit_interval, "lam_1": unit_interval, "mpp_1": real, "sigpp_1": positive,
        "mpp_2": real, "sigpp_2": positive, "delta": nonnegative,
    }  # fmt: skip

    def __init__(
        self, alpha_1: ArrayLike, alpha_2: ArrayLike, break_mass: ArrayLike, mlow_1: ArrayLike, mmax: ArrayLike,
        lam_0: ArrayLike, lam_1: ArrayLike, mpp_1: ArrayLike, sigpp_1: ArrayLike, mpp_2: ArrayLike, sigpp_2: ArrayLike,
        delta_m_1: ArrayLike,
    ) -> None:  # fmt: skip
        super().__init__(
            alpha_1, alpha_2, break_mass, mlow_1, mmax, lam_0, lam_1, mpp_1, sigpp_1, mpp_2, sigpp_2, delta_m_1
        )

    def _components(self) -> list[tuple[ArrayLike, Bounded]]:
        return [
            (self.lam_0, BrokenPowerLaw(-self.alpha_1, -self.alpha_2, self.break_mass, self.low, self.high)),
            (self.lam_1, TruncatedNormal(self.mpp_1, self.sigpp_1, self.low, self.high)),
            (
                jnp.maximum(1 - self.lam_0 - self.lam_1, 0),
                TruncatedNormal(self.mpp_2, self.sigpp_2, self.low, self.high),
            ),
        ]


class MassRatio(Bounded):
    """``p(q | mass_1) ∝ q^beta S(q mass_1)`` on ``[mmin / mass_1, 1]``, normalised for every ``mass_1``.

    Parameters
    ----------
    beta
        The exponent.
    mass_1
        The primary's mass.
    mmin, delta_m
        The secondary's taper ``S`` rises from ``mmin`` to ``mmin + delta_m``.

    Examples
    --------
    >>> import numpy as np, numpyro_popreweight as pr
    >>> ratio = pr.gw.MassRatio(beta=0.0, mass_1=25.0, mmin=5.0, delta_m=0.0)  # Flat from 0.2 to 1.
    >>> np.exp(ratio.log_prob([0.1, 0.5, 0.9])).astype(float).round(3).tolist()
    [0.0, 1.25, 1.25]
    """

    arg_constraints = {"beta": real, "mass_1": positive, "mmin": positive, "delta_m": nonnegative}
    high = 1.0

    def __init__(self, beta: ArrayLike, mass_1: ArrayLike, mmin: ArrayLike, delta_m: ArrayLike) -> None:
        super().__init__(beta, mass_1, mmin, delta_m)

    @property
    def low(self) -> Array:  # type: ignore[override]
        return self.mmin / self.mass_1

    def _log_relative_taper(self, ratio: Array) -> Array:
        return log_taper(ratio * self.mass_1, self.mmin, self.delta_m) - log_taper(self.mass_1, self.mmin, self.delta_m)

    def _log_prob(self, value: Array) -> Array:
        # The norm is a 1-D integral over the secondary's mass: from a table inside the taper, and in closed form above.
        k = away_from_zero(self.beta + 1)
        above = jnp.exp(k * jnp.minimum(jnp.log(self.mmin + self.delta_m) - jnp.log(self.mass_1), 0))
        depth = _depth(self.mass_1, self.mmin, self.delta_m)
        inside = jnp.vectorize(_taper_integral)(depth, self.beta, self.delta_m / self.mmin)
        return self.beta * jnp.log(value) + self._log_relative_taper(value) - jnp.log(above * inside + (1 - above) / k)

    def sample(self, key: Array, sample_shape: tuple[int, ...] = ()) -> Array:
        def propose(key: Array) -> tuple[Array, Array]:
            ratios = draw_power_law(key, self.shape(sample_shape), self.beta, self.low, 1)
            return ratios, self._log_relative_taper(ratios)

        return draw_by_rejection(key, self.shape(sample_shape), propose)


def log_taper(mass: Array, low: Array | float, delta: Array | float) -> Array:
    """The log of the Planck taper, which rises from 0 at ``low`` to 1 at ``low + delta``."""
    x = _depth(mass, low, delta)
    return -jnp.logaddexp((1 - 2 * x) / (x * (1 - x)), 0)


def _depth(mass: Array, low: Array | float, delta: Array | float) -> Array:
    """How far through the taper a mass is, strictly between 0 and 1."""
    tiny = jnp.finfo(jnp.result_type(float)).eps
    return jnp.clip((mass - low) / jnp.maximum(delta, tiny), tiny, 1 - tiny)


def _taper_integral(depth: Array, beta: Array, relative_width: Array) -> Array:
    """``∫ q^beta S(q m) / S(m) dq`` for a mass m at this depth in the taper.

    It vanishes as depth², so the table holds it divided by that, which is smooth enough to interpolate.
    """
    ends, nodes, weights = (x.copy() for x in _taper_rule())
    mass = 1 + relative_width * ends
    powers = jnp.exp(beta * jnp.log((1 + relative_width * nodes) / mass))
    table = jnp.maximum(relative_width, jnp.finfo(depth.dtype).eps) / mass * (weights * powers).sum(0)
    cell = (depth * _CELLS).astype(jnp.int32)
    start, slope = (x.at[cell].get(mode="clip", wrap_negative_indices=False) for x in (table, jnp.diff(table)))
    return depth**2 * (start + (depth * _CELLS - cell) * slope)


@cache
def _taper_rule() -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For each depth in the table, a quadrature rule with the weight function ``S(x) / (S(depth) depth²)``."""
    ends = np.linspace(0, 1, _CELLS + 1).clip(1e-7, 1 - 1e-7)
    span = ends - 1 / (1 / ends + 20)  # Further down, S has fallen by e^20.
    nodes, weights = (x[:, None] * span for x in gauss_legendre(32))
    nodes = ends - nodes
    log_s = [-np.logaddexp(1 / x - 1 / (1 - x), 0) for x in (nodes, ends)]
    return ends, nodes, weights * np.exp(log_s[0] - log_s[1]) / ends**2
