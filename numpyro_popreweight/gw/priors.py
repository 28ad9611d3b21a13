"""The densities that events and injections were drawn from, in whichever coordinates a population uses."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from ..catalog.priors import Prior
from ..catalog.tables import Table
from ..errors import InputError, listing
from .cosmology import PLANCK15_LAL, Cosmology, as_cosmology
from .distributions import gauss_legendre

DISTANCE_PRIORS = ("euclidean", "source_frame", "comoving_volume", "uniform")

# The Jacobian from (mass_1, mass_ratio) to each pair that can stand for the masses, given the redshift.
_MASS_JACOBIANS = {
    frozenset(("mass_1", "mass_ratio")): lambda t: np.ones_like(t["mass_1"]),
    frozenset(("mass_1", "mass_2")): lambda t: 1 / t["mass_1"],
    frozenset(("mass_2", "mass_ratio")): lambda t: 1 / t["mass_ratio"],
    frozenset(("chirp_mass", "mass_ratio")): lambda t: t["mass_1"] / t["chirp_mass"],
    frozenset(("mass_1_detector", "mass_ratio")): lambda t: 1 / (1 + t["redshift"]),
    frozenset(("mass_1_detector", "mass_2_detector")): lambda t: 1 / (t["mass_1"] * (1 + t["redshift"]) ** 2),
}
_MASSES = frozenset().union(*_MASS_JACOBIANS)
_DISTANCES = frozenset(("redshift", "luminosity_distance"))
_SPINS = frozenset(("a_1", "a_2", "cos_tilt_1", "cos_tilt_2", "chi_eff"))
_COORDINATES = tuple(sorted(_MASSES | _DISTANCES | _SPINS))


@dataclass(frozen=True)
class DefaultPrior(Prior):
    """The prior of a compact-binary analysis, for a table with gwpopulation's columns in the source frame.

    It factors as π(distance) π(masses | distance) π(spins | mass ratio). Only the factors that the population
    replaces are divided out, with their Jacobians. None for ``distance``, ``masses`` or ``spin_max`` says that this
    factor is unknown, so a population in it is refused.

    Parameters
    ----------
    distance
        ``"euclidean"`` (∝ dL²), ``"source_frame"`` (uniform in comoving volume and source-frame time),
        ``"comoving_volume"`` or ``"uniform"`` (in dL).
    masses
        Uniform in the detector-frame ``"components"``, or in detector-frame ``"chirp_mass"`` and the mass ratio.
    spin_max
        Spins are isotropic, with magnitudes uniform up to this.
    cosmology
        See `Cosmology`.

    Examples
    --------
    >>> import numpy as np, numpyro_popreweight as pr
    >>> table = {"mass_1": [10.0, 30.0], "mass_ratio": [0.8, 0.8], "redshift": [0.0, 0.0]}
    >>> log_prior = pr.gw.DefaultPrior("euclidean").log_density(table, ["mass_1", "mass_ratio"])
    >>> np.exp(log_prior).round(3).tolist()  # Uniform in the components is ∝ mass_1 in these coordinates.
    [10.0, 30.0]
    """

    distance: str | None
    masses: str | None = "components"
    spin_max: float | None = 0.99
    cosmology: Any = PLANCK15_LAL
    covers = _COORDINATES

    def __post_init__(self) -> None:
        object.__setattr__(self, "cosmology", as_cosmology(self.cosmology))
        if self.distance not in (*DISTANCE_PRIORS, None):
            raise InputError(f"The distance prior must be one of {listing(DISTANCE_PRIORS)}, not {self.distance!r}.")
        if self.masses not in ("components", "chirp_mass", None):
            raise InputError(f"The mass prior must be 'components' or 'chirp_mass', not {self.masses!r}.")

    @property
    def assumptions(self) -> dict[str, Any]:  # type: ignore[override]
        """The cosmology, which the population must share."""
        return {"cosmology": self.cosmology}

    def log_density(self, table: Table, parameters: Sequence[str]) -> np.ndarray:
        table, density = _in_float64(table), _jacobian(table, parameters, self.cosmology)
        for group, factor in ((_MASSES, self.masses), (_DISTANCES, self.distance), (_SPINS, self.spin_max)):
            if factor is None and group & set(parameters):
                raise InputError(
                    f"its prior on {listing(group & set(parameters))} was fixed or is not a standard one. Leave those "
                    "out of the population, or give the prior yourself with read_catalog."
                )
        if _MASSES & set(parameters):
            m1, q, z = table["mass_1"], table["mass_ratio"], table["redshift"]
            density *= m1 * (1 + z) ** 2 if self.masses == "components" else (1 + z) * q**0.6 / (1 + q) ** 0.2
        if _DISTANCES & set(parameters):
            density *= self._per_redshift(table["redshift"])
        with np.errstate(divide="ignore"):
            return np.log(density * _spin_density(table, parameters, self.spin_max or 1))

    def _per_redshift(self, z: np.ndarray) -> np.ndarray:
        if self.distance in ("source_frame", "comoving_volume"):
            return self.cosmology.volume_per_redshift(z) / (1 + z) ** (self.distance == "source_frame")
        return self.cosmology.distance_per_redshift(z) * self.cosmology.luminosity_distance(z) ** (
            2 * (self.distance == "euclidean")
        )


@dataclass(frozen=True)
class DrawDensity(Prior):
    """Injections' column ``prior``: a density in mass_1, mass_ratio, redshift, spin magnitudes and cosine tilts.

    Spins that the population does not model are weighted to the standard prior, which the events then keep.
    """

    cosmology: Cosmology
    columns = ("prior",)
    covers = _COORDINATES

    def log_density(self, table: Table, parameters: Sequence[str]) -> np.ndarray:
        density = table["prior"].astype(float)
        if parameters:
            if not (_MASSES & set(parameters) and _DISTANCES & set(parameters)):
                raise InputError(
                    "the detected fraction depends on both masses and the distance, so the population needs them."
                )
            density *= (
                4 * _jacobian(table, parameters, self.cosmology) * _spin_density(_in_float64(table), parameters, 1)
            )
        with np.errstate(divide="ignore", invalid="ignore"):
            return np.log(density)


def chi_eff_prior(chi_eff: ArrayLike, mass_ratio: ArrayLike, spin_max: float = 0.99) -> np.ndarray:
    """The density of chi_eff given the mass ratio, for isotropic spins of uniform magnitude (Callister 2021).

    Parameters
    ----------
    chi_eff, mass_ratio
        Arrays that broadcast together.
    spin_max
        The largest magnitude.

    Returns
    -------
    ndarray
        The normalised density, not its logarithm.

    Examples
    --------
    >>> import numpyro_popreweight as pr
    >>> pr.gw.chi_eff_prior([0.0, 0.5, 1.0], mass_ratio=1.0, spin_max=1.0).round(3).tolist()
    [2.0, 0.178, 0.0]
    """
    chi_eff, q = np.broadcast_arrays(np.asarray(chi_eff, float), np.asarray(mass_ratio, float))
    total = (1 + q) * chi_eff
    low = np.maximum(-spin_max, (total - spin_max) / q)
    high = np.maximum(low, np.minimum(spin_max, (total + spin_max) / q))
    # The convolution of the two aligned components, split at their logarithmic peaks.
    edges = np.sort([low, np.clip(0, low, high), np.clip(total / q, low, high), high], axis=0)
    start, width, integral = edges[:-1], np.diff(edges, axis=0), np.zeros(total.shape)
    for t, weight in zip(*gauss_legendre(64), strict=True):
        second = start + width * t**3 * (10 - 15 * t + 6 * t**2)  # This crowds the nodes at the peaks.
        logs = (np.log(np.clip(np.abs(s) / spin_max, 1e-300, 1)) for s in (second, total - q * second))
        integral += weight * 30 * t**2 * (1 - t) ** 2 * (width * next(logs) * next(logs)).sum(0)
    return (1 + q) * integral / (2 * spin_max) ** 2


def _jacobian(table: Table, parameters: Sequence[str], cosmology: Cosmology) -> np.ndarray:
    """What turns a density in (mass_1, mass_ratio, redshift) into one in the population's coordinates."""
    chosen, table = frozenset(parameters), _in_float64(table)
    masses = chosen & _MASSES
    if (
        chosen - set(_COORDINATES)
        or (masses and masses not in _MASS_JACOBIANS)
        or chosen >= _DISTANCES
        or ("chi_eff" in chosen and len(chosen & _SPINS) > 1)
    ):
        raise InputError(
            f"the default prior cannot be given as a density in {listing(parameters)}. It serves a pair of masses ("
            f"{'; '.join(' and '.join(sorted(pair)) for pair in _MASS_JACOBIANS)}), redshift or luminosity_distance, "
            "and either chi_eff or any of a_1, a_2, cos_tilt_1 and cos_tilt_2."
        )
    jacobian = _MASS_JACOBIANS[masses](table) if masses else np.ones(len(table[parameters[0]]))
    if "luminosity_distance" in chosen:
        jacobian = jacobian / (1000 * cosmology.distance_per_redshift(table["redshift"]))  # The column is in Mpc.
    return jacobian


def _spin_density(table: Table, parameters: Sequence[str], spin_max: float) -> np.ndarray | float:
    if "chi_eff" in parameters:
        return chi_eff_prior(table["chi_eff"], table["mass_ratio"], spin_max)
    return np.prod([1 / spin_max if name.startswith("a_") else 0.5 for name in _SPINS & set(parameters)])


def _in_float64(table: Table) -> Table:
    return {name: np.asarray(table[name], float) for name in _COORDINATES if name in table}
