"""Distributions of the primary's source-frame mass, in solar masses, and of the mass ratio given it."""

from functools import cache
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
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

    def _components(self) -> list[tuple[Any, Bounded]]:
        raise NotImplementedError

    def _log_prob(self, value: Array) -> Array:
        components = self._components()
        masses, weights = self._quadrature(self.low, self.low + self.delta, 96)
        untapered = sum(share * jnp.exp(part.log_prob(masses)) for share, part in components)
        removed = (weights * untapered * -jnp.expm1(log_taper(masses, self.low, self.delta))).sum(0)
        mixture = log_sum([jnp.log(share) + part.log_prob(value) for share, part in components])
        return mixture + log_taper(value, self.low, self.delta) - jnp.log1p(-removed)

    def sample(self, key: Any, sample_shape: tuple[int, ...] = ()) -> Array:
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

    ``mmax`` ends the power law, and ``high`` everything. Each is normalised before the taper ``S``, which rises
    from ``mmin`` to ``mmin + delta_m``.
    """

    arg_constraints = {
        "alpha": real, "low": positive, "mmax": positive, "lam": unit_interval,
        "mpp": real, "sigpp": positive, "delta": nonnegative, "high": positive,
    }  # fmt: skip

    def __init__(
        self, alpha: Any, mmin: Any, mmax: Any, lam: Any, mpp: Any, sigpp: Any, delta_m: Any, high: Any = 100.0
    ) -> None:
        super().__init__(alpha, mmin, mmax, lam, mpp, sigpp, delta_m, high)

    def _components(self) -> list[tuple[Any, Bounded]]:
        power_law = PowerLaw(-self.alpha, self.low, jnp.minimum(self.mmax, self.high))
        peak = TruncatedNormal(self.mpp, self.sigpp, self.low, self.high)
        return [(1 - self.lam, power_law), (self.lam, peak)]


class BrokenPowerLawTwoPeaks(_Tapered):
    """GWTC-4's primary mass: a broken power law (share ``lam_0``) and two peaks (``lam_1`` and the rest), tapered."""

    arg_constraints = {
        "alpha_1": real, "alpha_2": real, "break_mass": positive, "low": positive, "high": positive,
        "lam_0": unit_interval, "lam_1": unit_interval, "mpp_1": real, "sigpp_1": positive,
        "mpp_2": real, "sigpp_2": positive, "delta": nonnegative,
    }  # fmt: skip

    def __init__(
        self, alpha_1: Any, alpha_2: Any, break_mass: Any, mlow_1: Any, mmax: Any, lam_0: Any, lam_1: Any,
        mpp_1: Any, sigpp_1: Any, mpp_2: Any, sigpp_2: Any, delta_m_1: Any,
    ) -> None:  # fmt: skip
        super().__init__(
            alpha_1, alpha_2, break_mass, mlow_1, mmax, lam_0, lam_1, mpp_1, sigpp_1, mpp_2, sigpp_2, delta_m_1
        )

    def _components(self) -> list[tuple[Any, Bounded]]:
        return [
            (self.lam_0, BrokenPowerLaw(-self.alpha_1, -self.alpha_2, self.break_mass, self.low, self.high)),
            (self.lam_1, TruncatedNormal(self.mpp_1, self.sigpp_1, self.low, self.high)),
            (
                jnp.maximum(1 - self.lam_0 - self.lam_1, 0),
                TruncatedNormal(self.mpp_2, self.sigpp_2, self.low, self.high),
            ),
        ]


class MassRatio(Bounded):
    """``p(q | mass_1) ∝ q^beta S(q mass_1)`` on ``[mmin / mass_1, 1]``, normalised for every ``mass_1``."""

    arg_constraints = {"beta": real, "mass_1": positive, "mmin": positive, "delta_m": nonnegative}
    high = 1.0

    def __init__(self, beta: Any, mass_1: Any, mmin: Any, delta_m: Any) -> None:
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

    def sample(self, key: Any, sample_shape: tuple[int, ...] = ()) -> Array:
        def propose(key: Array) -> tuple[Array, Array]:
            ratios = draw_power_law(key, self.shape(sample_shape), self.beta, self.low, 1)
            return ratios, self._log_relative_taper(ratios)

        return draw_by_rejection(key, self.shape(sample_shape), propose)


def log_taper(mass: Any, low: Any, delta: Any) -> Array:
    """The log of the Planck taper, which rises from 0 at ``low`` to 1 at ``low + delta``."""
    x = _depth(mass, low, delta)
    return -jnp.logaddexp((1 - 2 * x) / (x * (1 - x)), 0)


def _depth(mass: Any, low: Any, delta: Any) -> Array:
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
