"""Distributions of redshift: a merger rate ψ(z) per comoving volume and source-frame time."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike
from numpyro.distributions.constraints import positive, real

from ..compiler.algebra import polynomial
from .cosmology import PLANCK15_GWPOPULATION, as_cosmology
from .distributions import Bounded

_DEGREE, _CELLS = 14, 2048


class _Redshift(Bounded):
    """``p(z) ∝ ψ(z) (dVc/dz) / (1 + z)`` up to ``z_max``."""

    pytree_aux_fields = ("high", "cosmology")
    low = 0.0

    def __init__(self, parameters: tuple[ArrayLike, ...], z_max: float, cosmology: Any) -> None:
        self.high, self.cosmology = z_max, as_cosmology(cosmology)
        super().__init__(*parameters)

    def _log_rate(self, z: Array) -> Array:
        raise NotImplementedError

    def _log_shape(self, z: Array) -> Array:
        """The log of the density over z², up to a constant."""
        reach = float(np.log1p(self.high))

        def log_volume(x: np.ndarray) -> np.ndarray:
            z = np.expm1((x + 1) / 2 * reach)
            return np.log(self.cosmology.volume_per_redshift(z) / z**2 / (1 + z))

        # A polynomial in log(1 + z) is right to 1e-8, and compiles much faster than a table.
        series = np.polynomial.chebyshev.cheb2poly(np.polynomial.chebyshev.chebinterpolate(log_volume, _DEGREE))
        return polynomial(series.tolist(), 2 / reach * jnp.log1p(z) - 1) + self._log_rate(z)

    def _log_prob(self, value: Array) -> Array:
        z, weights = self._quadrature(0, self.high, 96)
        return (
            2 * jnp.log(value) + self._log_shape(value) - jnp.log((weights * z**2 * jnp.exp(self._log_shape(z))).sum(0))
        )

    def sample(self, key: Array, sample_shape: tuple[int, ...] = ()) -> Array:
        edges = np.expm1(np.linspace(0, np.log1p(self.high), _CELLS + 1))
        z, widths = (
            x.reshape(-1, *[1] * len(self.batch_shape)) for x in ((edges[1:] + edges[:-1]) / 2, np.diff(edges))
        )
        cdf = jnp.cumulative_sum(
            jnp.moveaxis(widths * z**2 * jnp.exp(self._log_shape(z)), 0, -1), axis=-1, include_initial=True
        )
        targets = jax.random.uniform(key, self.shape(sample_shape)) * cdf[..., -1]
        return jnp.vectorize(lambda target, cdf: jnp.interp(target, cdf, edges), signature="(),(n)->()")(targets, cdf)


class PowerLawRedshift(_Redshift):
    """A rate ``ψ = (1 + z)^lamb``.

    Parameters
    ----------
    lamb
        The exponent. At 0, the rate per comoving volume and source-frame time is constant.
    z_max
        The largest redshift.
    cosmology
        See `Cosmology`.

    Examples
    --------
    >>> import numpy as np, numpyro_popreweight as pr
    >>> redshift = pr.gw.PowerLawRedshift(lamb=2.7)
    >>> np.exp(redshift.log_prob([0.5, 2.0, 2.5])).astype(float).round(2).tolist()
    [0.08, 0.89, 0.0]
    """

    arg_constraints = {"lamb": real}

    def __init__(self, lamb: ArrayLike, z_max: float = 2.3, cosmology: Any = PLANCK15_GWPOPULATION) -> None:
        super().__init__((lamb,), z_max, cosmology)

    def _log_rate(self, z: Array) -> Array:
        return self.lamb * jnp.log1p(z)


class MadauDickinsonRedshift(_Redshift):
    """A rate ``ψ ∝ (1 + z)^gamma / [1 + ((1 + z) / (1 + z_peak))^kappa]``. Some papers' κ is this less gamma.

    Parameters
    ----------
    gamma, kappa
        The rate's exponent is ``gamma`` at low redshift, and ``gamma - kappa`` at high.
    z_peak
        Where one gives way to the other.
    z_max
        The largest redshift.
    cosmology
        See `Cosmology`.

    Examples
    --------
    >>> import numpy as np, numpyro_popreweight as pr
    >>> redshift = pr.gw.MadauDickinsonRedshift(gamma=2.7, kappa=5.6, z_peak=1.9, z_max=10.0)
    >>> np.exp(redshift.log_prob([0.5, 2.0, 6.0])).astype(float).round(2).tolist()
    [0.08, 0.38, 0.02]
    """

    arg_constraints = {"gamma": real, "kappa": real, "z_peak": positive}

    def __init__(
        self,
        gamma: ArrayLike,
        kappa: ArrayLike,
        z_peak: ArrayLike,
        z_max: float = 2.3,
        cosmology: Any = PLANCK15_GWPOPULATION,
    ) -> None:
        super().__init__((gamma, kappa, z_peak), z_max, cosmology)

    def _log_rate(self, z: Array) -> Array:
        return self.gamma * jnp.log1p(z) - jnp.logaddexp(self.kappa * (jnp.log1p(z) - jnp.log1p(self.z_peak)), 0)
