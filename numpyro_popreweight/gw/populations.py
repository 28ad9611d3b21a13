"""The LIGO-Virgo-KAGRA collaboration's default black-hole populations, as NumPyro models of one event."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from numpyro import deterministic, factor, sample
from numpyro.distributions import Beta, Uniform

from ..catalog.tables import Table
from ..errors import InputError
from .cosmology import PLANCK15_GWPOPULATION
from .distributions import Bounded, TruncatedNormal
from .masses import BrokenPowerLawTwoPeaks, MassRatio, PowerLawPeak
from .redshifts import PowerLawRedshift
from .spins import BetaSpin, CosTilt

Model = TypeVar("Model", bound=Callable[..., None])


def _in_source_frame(model: Model) -> Model:
    """Make a model refuse tables whose ``mass_1`` is evidently in the detector frame."""

    def check_table(table: Table) -> None:
        if "mass_1_source" in table and not np.allclose(table["mass_1"], table["mass_1_source"], rtol=5e-3):
            raise InputError(
                "its 'mass_1' is not its 'mass_1_source', so it is in the detector frame, and this model needs the "
                "source frame. Read the file with gw.read_events or, on the command line, with no prior option."
            )

    model.check_table = check_table  # type: ignore[attr-defined]
    return model


@_in_source_frame
def gwtc3_population(*, z_max: float = 2.3, mass_limit: float = 100.0, cosmology: Any = PLANCK15_GWPOPULATION) -> None:
    """Power Law + Peak masses, default spins and a power-law redshift (arXiv:2111.03634).

    The names are gwpopulation's, so ``sigma_chi`` is a variance. ``amax`` is 1 unless the posterior has it.

    Parameters
    ----------
    z_max
        The largest redshift.
    mass_limit
        The largest primary mass, which ends the peak too.
    cosmology
        See `Cosmology`. A catalog from `read_events` sets it to its own.

    Examples
    --------
    >>> from numpyro import handlers
    >>> import numpyro_popreweight as pr
    >>> sites = handlers.trace(handlers.seed(pr.gw.gwtc3_population, 0)).get_trace()
    >>> [type(sites[name]["fn"]).__name__ for name in ("mass_1", "mass_ratio", "a_1", "cos_tilt_1", "redshift")]
    ['PowerLawPeak', 'MassRatio', 'BetaSpin', 'CosTilt', 'PowerLawRedshift']
    """
    alpha, beta = sample("alpha", Uniform(-4, 12)), sample("beta", Uniform(-4, 12))
    mmin, mmax = sample("mmin", Uniform(2, 10)), sample("mmax", Uniform(30, 100))
    delta_m = sample("delta_m", Uniform(0, 10))
    lam, mpp, sigpp = sample("lam", Uniform(0, 1)), sample("mpp", Uniform(20, 50)), sample("sigpp", Uniform(1, 10))
    mass_1 = sample("mass_1", PowerLawPeak(alpha, mmin, mmax, lam, mpp, sigpp, delta_m, mass_limit))
    sample("mass_ratio", MassRatio(beta, mass_1, mmin, delta_m))

    # Uniform over the means and variances for which the Beta distribution is finite at both ends.
    mu_chi = sample("mu_chi", Uniform(0, 1))
    widest = mu_chi * (1 - mu_chi) / (1 + 1 / jnp.minimum(mu_chi, 1 - mu_chi))
    sigma_chi = sample("sigma_chi", Uniform(0, widest))
    factor("uniform_spin_prior", jnp.log(widest))
    magnitude = BetaSpin(mu_chi, sigma_chi, deterministic("amax", 1.0))
    _spins(magnitude, sample("xi_spin", Uniform(0, 1)), sample("sigma_spin", Uniform(0.1, 4)), 1.0)

    sample("redshift", PowerLawRedshift(sample("lamb", Uniform(-10, 10)), z_max, cosmology))


@_in_source_frame
def gwtc4_population(*, z_max: float = 2.3, cosmology: Any = PLANCK15_GWPOPULATION) -> None:
    """Broken Power Law + 2 Peaks, truncated normal spins with a fitted mean tilt, and a power-law redshift.

    Here ``sigma_chi`` is a standard deviation. ``mmax`` is 300 and ``amax`` 1, unless the posterior has them.
    The hyperpriors are broad choices of this package, not the collaboration's.

    Parameters
    ----------
    z_max, cosmology
        As in `gwtc3_population`.

    Examples
    --------
    >>> from numpyro import handlers
    >>> import numpyro_popreweight as pr
    >>> sites = handlers.trace(handlers.seed(pr.gw.gwtc4_population, 0)).get_trace()
    >>> [type(sites[name]["fn"]).__name__ for name in ("mass_1", "mass_ratio", "a_1", "cos_tilt_1", "redshift")]
    ['BrokenPowerLawTwoPeaks', 'MassRatio', 'TruncatedNormal', 'CosTilt', 'PowerLawRedshift']
    """
    alpha_1, alpha_2 = sample("alpha_1", Uniform(-4, 12)), sample("alpha_2", Uniform(-4, 12))
    break_mass, mmax = sample("break_mass", Uniform(20, 50)), deterministic("mmax", 300.0)
    mlow_1, delta_m_1 = sample("mlow_1", Uniform(3, 10)), sample("delta_m_1", Uniform(0, 10))
    lam_0 = sample("lam_0", Beta(1, 2))  # With the next, uniform over the three shares.
    lam_1 = sample("lam_1", Uniform(0, 1 - lam_0))
    peak_1 = sample("mpp_1", Uniform(5, 20)), sample("sigpp_1", Uniform(0.1, 10))
    peak_2 = sample("mpp_2", Uniform(25, 60)), sample("sigpp_2", Uniform(0.1, 10))
    primary = BrokenPowerLawTwoPeaks(
        alpha_1, alpha_2, break_mass, mlow_1, mmax, lam_0, lam_1, *peak_1, *peak_2, delta_m_1
    )
    mass_1 = sample("mass_1", primary)
    mlow_2, delta_m_2 = sample("mlow_2", Uniform(3, mlow_1)), sample("delta_m_2", Uniform(0, 10))
    sample("mass_ratio", MassRatio(sample("beta", Uniform(-2, 7)), mass_1, mlow_2, delta_m_2))

    mu_chi, sigma_chi = sample("mu_chi", Uniform(0, 1)), sample("sigma_chi", Uniform(0.005, 1))
    magnitude = TruncatedNormal(mu_chi, sigma_chi, 0.0, deterministic("amax", 1.0))
    xi_spin, sigma_spin = sample("xi_spin", Uniform(0, 1)), sample("sigma_spin", Uniform(0.1, 4))
    _spins(magnitude, xi_spin, sigma_spin, sample("mu_spin", Uniform(-1, 1)))

    sample("redshift", PowerLawRedshift(sample("lamb", Uniform(-10, 10)), z_max, cosmology))


def _spins(magnitude: Bounded, xi_spin: ArrayLike, sigma_spin: ArrayLike, mu_spin: ArrayLike) -> None:
    sample("a_1", magnitude)
    sample("a_2", magnitude)
    cos_tilt_1 = sample("cos_tilt_1", CosTilt(xi_spin, sigma_spin, mu_spin))
    sample("cos_tilt_2", CosTilt(xi_spin, sigma_spin, mu_spin, given=cos_tilt_1))
