"""Distributions of spin magnitudes, tilts and effective spins."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import gammaln, xlog1py, xlogy
from jax.typing import ArrayLike
from numpyro.distributions import Distribution, constraints
from numpyro.distributions.constraints import positive, real, unit_interval

from .distributions import Bounded, TruncatedNormal, draw_by_rejection, gauss_legendre, log_normal_mass


class BetaSpin(Bounded):
    """A Beta distribution on ``[0, amax]``, by its mean and its **variance**, gwpopulation's ``sigma_chi``.

    Parameters
    ----------
    mu_chi, sigma_chi
        The mean and the variance. The density is NaN if no Beta has them.
    amax
        The largest magnitude.

    Examples
    --------
    >>> import numpy as np, numpyro_popreweight as pr
    >>> spin = pr.gw.BetaSpin(mu_chi=0.5, sigma_chi=0.05)  # Beta(2, 2), or 6 a (1 - a).
    >>> np.exp(spin.log_prob([0.1, 0.5])).astype(float).round(3).tolist()
    [0.54, 1.5]
    """

    arg_constraints = {"mu_chi": positive, "sigma_chi": positive, "high": positive}
    low = 0.0

    def __init__(self, mu_chi: ArrayLike, sigma_chi: ArrayLike, amax: ArrayLike = 1.0) -> None:
        super().__init__(mu_chi, sigma_chi, amax)

    def _shapes(self) -> tuple[Array, Array]:
        mean = self.mu_chi / self.high
        size = mean * (1 - mean) * self.high**2 / self.sigma_chi - 1
        size = jnp.where(size > 0, size, jnp.nan)  # No Beta has so large a variance.
        return mean * size, (1 - mean) * size

    def _log_prob(self, value: Array) -> Array:
        a, b = self._shapes()
        log_norm = gammaln(a) + gammaln(b) - gammaln(a + b) + a * jnp.log(self.high)
        return xlogy(a - 1, value) + xlog1py(b - 1, -value / self.high) - log_norm

    def sample(self, key: Array, sample_shape: tuple[int, ...] = ()) -> Array:
        return self.high * jax.random.beta(key, *self._shapes(), self.shape(sample_shape))


class CosTilt(Bounded):
    """The cosine of a spin's tilt: near ``mu_spin`` in a fraction ``xi_spin`` of binaries, and isotropic in the rest.

    Parameters
    ----------
    xi_spin
        The share of the aligned group.
    sigma_spin, mu_spin
        The width and the centre of its normal, which is truncated to [-1, 1].
    given
        For a binary's second spin, the first one's cosine, because both belong to the same group.

    Examples
    --------
    >>> import numpy as np, numpyro_popreweight as pr
    >>> first, second = pr.gw.CosTilt(0.5, 0.3), pr.gw.CosTilt(0.5, 0.3, given=-1.0)
    >>> [round(float(np.exp(tilt.log_prob(1.0))), 2) for tilt in (first, second)]  # The second is isotropic.
    [1.58, 0.5]
    """

    arg_constraints = {"xi_spin": unit_interval, "sigma_spin": positive, "mu_spin": real, "given": real}
    low, high = -1.0, 1.0
    pytree_aux_fields = ("_is_second",)

    def __init__(
        self, xi_spin: ArrayLike, sigma_spin: ArrayLike, mu_spin: ArrayLike = 1.0, *, given: ArrayLike | None = None
    ) -> None:
        self._is_second = given is not None
        super().__init__(xi_spin, sigma_spin, mu_spin, 0.0 if given is None else given)

    def _aligned(self) -> TruncatedNormal:
        return TruncatedNormal(self.mu_spin, self.sigma_spin, self.low, self.high)

    def _groups(self, *tilts: ArrayLike) -> tuple[Array, Array]:
        """The log joint density of the tilts with each group: isotropic, then aligned."""
        isotropic, aligned = jnp.log1p(-self.xi_spin), jnp.log(self.xi_spin)
        for tilt in tilts:
            isotropic, aligned = (
                isotropic - np.log(2).item(),
                aligned + self._aligned()._log_prob(jnp.asarray(tilt, float)),
            )
        return isotropic, aligned

    def _log_prob(self, value: Array) -> Array:
        if not self._is_second:
            return jnp.logaddexp(*self._groups(value))
        return jnp.logaddexp(*self._groups(self.given, value)) - jnp.logaddexp(*self._groups(self.given))

    def sample(self, key: Array, sample_shape: tuple[int, ...] = ()) -> Array:
        (choice_key, key), shape = jax.random.split(key), self.shape(sample_shape)
        isotropic, aligned = self._groups(*[self.given] * self._is_second)
        return jnp.where(
            jax.random.bernoulli(choice_key, jax.nn.sigmoid(aligned - isotropic), shape),
            self._aligned().expand(self.batch_shape).sample(key, sample_shape),
            jax.random.uniform(key, shape, minval=-1),
        )


class GaussianChiEff(TruncatedNormal):
    """The effective inspiral spin: a normal on [-1, 1].

    Parameters
    ----------
    mu_chi_eff, sigma_chi_eff
        The mean and standard deviation before truncation.

    Examples
    --------
    >>> import numpy as np, numpyro_popreweight as pr
    >>> chi_eff = pr.gw.GaussianChiEff(0.05, 0.1)
    >>> np.exp(chi_eff.log_prob([0.05, 0.25, 1.5])).astype(float).round(2).tolist()
    [3.99, 0.54, 0.0]
    """

    def __init__(self, mu_chi_eff: ArrayLike, sigma_chi_eff: ArrayLike) -> None:
        super().__init__(mu_chi_eff, sigma_chi_eff, -1.0, 1.0)


class EffectiveSpins(Distribution):
    """The vector ``(chi_eff, chi_p)``: a bivariate normal on [-1, 1] × [0, 1]. Its parameters are scalars.

    This is the textbook form. gwpopulation's has both widths divided by ``sqrt(1 + correlation)``.

    Parameters
    ----------
    mu_chi_eff, sigma_chi_eff, mu_chi_p, sigma_chi_p
        The means and standard deviations before truncation.
    correlation
        Strictly between -1 and 1.

    Examples
    --------
    >>> import numpy as np, numpyro_popreweight as pr
    >>> spins = pr.gw.EffectiveSpins(0.0, 0.1, 0.5, 0.1, correlation=0.6)
    >>> np.exp(spins.log_prob([[0.1, 0.6], [0.1, 0.4]])).astype(float).round(2).tolist()
    [10.65, 1.63]
    """

    arg_constraints = {
        "loc": constraints.real_vector,
        "scale": positive,
        "correlation": constraints.open_interval(-1, 1),
    }
    support = constraints.independent(constraints.interval(np.array([-1, 0]), np.array([1, 1])), 1)

    def __init__(
        self,
        mu_chi_eff: ArrayLike,
        sigma_chi_eff: ArrayLike,
        mu_chi_p: ArrayLike,
        sigma_chi_p: ArrayLike,
        correlation: ArrayLike,
    ) -> None:
        self.loc, self.scale = jnp.array([mu_chi_eff, mu_chi_p]), jnp.array([sigma_chi_eff, sigma_chi_p])
        self.correlation = correlation
        super().__init__(event_shape=(2,))

    def _precession(self, chi_eff: Array) -> tuple[Array, Array, Array]:
        """The mean and width of chi_p given chi_eff, and the log probability that it lies in [0, 1]."""
        mean = self.loc[1] + self.correlation * self.scale[1] * (chi_eff - self.loc[0]) / self.scale[0]
        width = self.scale[1] * jnp.sqrt(1 - self.correlation**2)
        return mean, width, log_normal_mass(-mean / width, (1 - mean) / width)

    def log_prob(self, value: ArrayLike) -> Array:  # type: ignore[override]
        value, first = jnp.asarray(value, float), GaussianChiEff(self.loc[0], self.scale[0])
        low, high = jnp.clip(self.loc[0] + jnp.array([-8, 8]) * self.scale[0], -1, 1)
        fractions, weights = gauss_legendre(96)
        nodes = low + (high - low) * fractions
        log_norm = jax.nn.logsumexp(first.log_prob(nodes) + self._precession(nodes)[2], b=(high - low) * weights)
        mean, width, _ = self._precession(value[..., 0])
        log_prob = first.log_prob(value[..., 0]) + jax.scipy.stats.norm.logpdf(value[..., 1], mean, width)
        return jnp.where((value[..., 1] >= 0) & (value[..., 1] <= 1), log_prob - log_norm, -jnp.inf)

    def sample(self, key: Array, sample_shape: tuple[int, ...] = ()) -> Array:
        def propose(key: Array) -> tuple[Array, Array]:
            chi_eff = GaussianChiEff(self.loc[0], self.scale[0]).sample(key, sample_shape)
            return chi_eff, self._precession(chi_eff)[2]

        first_key, second_key = jax.random.split(key)
        chi_eff = draw_by_rejection(first_key, sample_shape, propose)
        return jnp.stack([chi_eff, TruncatedNormal(*self._precession(chi_eff)[:2], 0.0, 1.0).sample(second_key)], -1)
