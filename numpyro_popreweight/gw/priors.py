"""The densities that events and injections were drawn from, in whichever coordinates a population uses."""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from ..catalog.priors import Column, Prior
from ..catalog.tables import Table
from ..errors import InputError, listing
from .cosmology import PLANCK15_LAL, Cosmology, as_cosmology
from .distributions import gauss_legendre

DISTANCE_PRIORS = ("euclidean", "source_frame", "comoving_volume", "uniform")
MASS_PRIORS = ("components", "chirp_mass", "components_source", "chirp_mass_source")
SPIN_PRIORS = ("isotropic", "aligned", "aligned_uniform")
SpinMax = float | tuple[float, float]

# The Jacobian from (mass_1, mass_ratio) to each pair that can stand for the masses, given the redshift.
_MASS_JACOBIANS = {
    frozenset(("mass_1", "mass_ratio")): lambda t: np.ones_like(t["mass_1"]),
    frozenset(("mass_1", "mass_2")): lambda t: 1 / t["mass_1"],
    frozenset(("mass_2", "mass_ratio")): lambda t: 1 / t["mass_ratio"],
    frozenset(("chirp_mass", "mass_ratio")): lambda t: t["mass_1"] / t["chirp_mass"],
    frozenset(("mass_1_detector", "mass_ratio")): lambda t: 1 / (1 + t["redshift"]),
    frozenset(("mass_1_detector", "mass_2_detector")): lambda t: 1 / (t["mass_1"] * (1 + t["redshift"]) ** 2),
}
_PAIRS = "; ".join(" and ".join(sorted(pair)) for pair in _MASS_JACOBIANS)
MASSES = frozenset().union(*_MASS_JACOBIANS)
_DISTANCES = frozenset(("redshift", "luminosity_distance"))
SPINS = frozenset(("a_1", "a_2", "cos_tilt_1", "cos_tilt_2", "chi_eff"))
_COORDINATES = tuple(sorted(MASSES | _DISTANCES | SPINS))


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
        ``"components_source"`` and ``"chirp_mass_source"`` are the same in the source frame.
    spin_max
        The largest spin magnitude, or that of each body.
    cosmology
        That of the table's redshifts and masses. See `Cosmology`.
    spins
        ``"isotropic"`` with uniform magnitudes; ``"aligned"``, the aligned components of those; or
        ``"aligned_uniform"``, uniform aligned components. The last two serve only ``chi_eff``.
    own_cosmology
        The one in which the prior was stated, if that is another.
    refusals
        By parameter, the reason why a population in it must be refused.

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
    spin_max: SpinMax | None = 0.99
    cosmology: Any = PLANCK15_LAL
    _: KW_ONLY
    spins: str = "isotropic"
    own_cosmology: Any = None
    refusals: Mapping[str, str] = field(default_factory=dict, compare=False, repr=False)
    covers = _COORDINATES

    def __post_init__(self) -> None:
        object.__setattr__(self, "cosmology", as_cosmology(self.cosmology))
        if self.own_cosmology is not None:
            object.__setattr__(self, "own_cosmology", as_cosmology(self.own_cosmology))
        for what, kind, kinds in (
            ("distance", self.distance, DISTANCE_PRIORS),
            ("mass", self.masses, MASS_PRIORS),
            ("spin", self.spins, SPIN_PRIORS),
        ):
            if kind is not None and kind not in kinds:
                raise InputError(f"The {what} prior must be one of {listing(kinds)}, not {kind!r}.")
        if self.spin_max is not None:
            first, second = spin_limits(self.spin_max)
            object.__setattr__(self, "spin_max", first if first == second else (first, second))

    @property
    def assumptions(self) -> dict[str, Any]:  # type: ignore[override]
        """The cosmology, which the population must share."""
        return {"cosmology": self.cosmology}

    def log_density(self, table: Table, parameters: Sequence[str]) -> np.ndarray:
        self._check(parameters)
        table, density = _in_float64(table), _jacobian(table, parameters, self.cosmology)
        own = self.own_cosmology or self.cosmology
        if MASSES & set(parameters):
            density *= self._per_mass(table, own)
        if _DISTANCES & set(parameters):
            density *= self._per_redshift(table["redshift"], own)
        with np.errstate(divide="ignore"):
            return np.log(density * _spin_density(table, parameters, self.spin_max or 1, self.spins))

    def _check(self, parameters: Sequence[str]) -> None:
        if reasons := [self.refusals[name] for name in parameters if name in self.refusals]:
            raise InputError(reasons[0])
        for group, factor in ((MASSES, self.masses), (_DISTANCES, self.distance), (SPINS, self.spin_max)):
            if factor is None and group & set(parameters):
                raise InputError(
                    f"its prior on {listing(group & set(parameters))} was fixed or is not a standard one. Leave those "
                    "out of the population, or give the prior yourself with read_catalog."
                )
        if self.spins != "isotropic" and (tilted := SPINS & set(parameters) - {"chi_eff"}):
            raise InputError(
                f"its spins are aligned, so it has no density in {listing(tilted)}. Model chi_eff instead."
            )

    def _per_mass(self, table: Table, own: Cosmology) -> np.ndarray:
        m1, q, z = table["mass_1"], table["mass_ratio"], table["redshift"]
        form, in_source_frame, _ = str(self.masses).partition("_source")
        # The masses that were uniform, over the table's.
        scale = (1 + z) / (1 + own.same_distance(z, self.cosmology)) if in_source_frame else 1 + z
        return m1 * scale**2 if form == "components" else scale * q**0.6 / (1 + q) ** 0.2

    def _per_redshift(self, z: np.ndarray, own: Cosmology) -> np.ndarray:
        if self.distance in ("source_frame", "comoving_volume"):
            own_z = own.same_distance(z, self.cosmology)
            per_own_z = own.volume_per_redshift(own_z) / (1 + own_z) ** (self.distance == "source_frame")
            per_distance = per_own_z / own.distance_per_redshift(own_z)
        else:
            per_distance = self.cosmology.luminosity_distance(z) ** (2 * (self.distance == "euclidean"))
        return per_distance * self.cosmology.distance_per_redshift(z)


class PriorColumn(Prior):
    """A column of prior densities, with the pair of masses that it is a density in.

    The population may use another pair, and gets the Jacobian. In its other parameters the column is taken as it is.

    Parameters
    ----------
    name
        The column.
    masses
        Such as ``("mass_1", "mass_2")`` or ``("mass_1", "mass_ratio")``, in the source frame.
    log
        Whether the column holds the density's logarithm.

    Examples
    --------
    >>> import numpy as np, numpyro_popreweight as pr
    >>> table = {"mass_1": [10.0, 30.0], "mass_2": [5.0, 6.0], "mass_ratio": [0.5, 0.2], "prior": [1.0, 1.0]}
    >>> catalog = pr.Catalog({"A": table}, prior=pr.gw.PriorColumn("prior", masses=("mass_1", "mass_2")))
    >>> np.exp(catalog.events["A"].prior.log_density(catalog["A"], ["mass_1", "mass_ratio"])).round(3).tolist()
    [10.0, 30.0]
    """

    def __init__(self, name: str, masses: Sequence[str], *, log: bool = False) -> None:
        self.columns, self._column, self._masses = (name,), Column(name, log), mass_pair(masses)

    def log_density(self, table: Table, parameters: Sequence[str]) -> np.ndarray:
        log_density = self._column.log_density(table, parameters)
        if not parameters or (wanted := mass_pair([x for x in parameters if x in MASSES])) == self._masses:
            return log_density
        with np.errstate(divide="ignore", invalid="ignore"):
            return log_density + np.log(mass_jacobian(table, wanted) / mass_jacobian(table, self._masses))

    def __repr__(self) -> str:
        return f"{self._column!r} in {' and '.join(sorted(self._masses))}"


@dataclass(frozen=True)
class DrawDensity(Prior):
    """Injections' column ``prior``: a density in mass_1, mass_ratio, redshift, spin magnitudes and cosine tilts.

    For aligned spins it is the density that would give the same ratio to the standard prior. Spins that the population
    does not model are weighted to the standard prior, which the events then keep.
    """

    cosmology: Cosmology
    columns = ("prior",)
    covers = _COORDINATES

    def log_density(self, table: Table, parameters: Sequence[str]) -> np.ndarray:
        density = table["prior"].astype(float)
        if parameters:
            if not (MASSES & set(parameters) and _DISTANCES & set(parameters)):
                raise InputError(
                    "the detected fraction depends on both masses and the distance, so the population needs them."
                )
            density *= (
                4 * _jacobian(table, parameters, self.cosmology) * _spin_density(_in_float64(table), parameters, 1)
            )
        with np.errstate(divide="ignore", invalid="ignore"):
            return np.log(density)


def chi_eff_prior(chi_eff: ArrayLike, mass_ratio: ArrayLike, spin_max: SpinMax = 0.99) -> np.ndarray:
    """The density of chi_eff given the mass ratio, for isotropic spins of uniform magnitude (Callister 2021).

    Parameters
    ----------
    chi_eff, mass_ratio
        Arrays that broadcast together.
    spin_max
        The largest magnitude, or that of each body.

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
    limits = spin_limits(spin_max)
    q, total, low, high = _second_spins(chi_eff, mass_ratio, limits)
    # The convolution of the two aligned components, split at their logarithmic peaks.
    edges = np.sort([low, np.clip(0, low, high), np.clip(total / q, low, high), high], axis=0)
    start, width, integral = edges[:-1], np.diff(edges, axis=0), np.zeros(total.shape)
    for t, weight in zip(*gauss_legendre(64), strict=True):
        second = start + width * t**3 * (10 - 15 * t + 6 * t**2)  # This crowds the nodes at the peaks.
        spins = zip((total - q * second, second), limits, strict=True)
        logs = (np.log(np.clip(np.abs(spin) / limit, 1e-300, 1)) for spin, limit in spins)
        integral += weight * 30 * t**2 * (1 - t) ** 2 * (width * next(logs) * next(logs)).sum(0)
    return (1 + q) * integral / (4 * np.prod(limits))


def spin_limits(spin_max: SpinMax) -> tuple[float, float]:
    """The limit of each body."""
    limits = np.asarray(spin_max)
    if limits.dtype.kind not in "iuf" or limits.shape not in ((), (2,)) or not np.all((limits > 0) & (limits <= 1)):
        raise InputError(f"spin_max= takes a number above 0 and up to 1, or one for each body; not {spin_max!r}.")
    first, second = np.broadcast_to(limits, 2)
    return float(first), float(second)


def mass_pair(names: Sequence[str]) -> frozenset[str]:
    """These masses, if a density can be in them."""
    if frozenset(names) not in _MASS_JACOBIANS:
        raise InputError(f"the prior is a density in a pair of masses ({_PAIRS}), which {listing(names)} is not.")
    return frozenset(names)


def mass_jacobian(table: Table, pair: frozenset[str]) -> np.ndarray:
    """What turns a density in (mass_1, mass_ratio) into one in ``pair``."""
    try:
        return _MASS_JACOBIANS[pair](_in_float64(table))
    except KeyError as error:
        raise InputError(f"the prior's change of masses needs the column {error}. Add it.") from error


def _second_spins(chi_eff: ArrayLike, mass_ratio: ArrayLike, limits: tuple[float, float]) -> tuple[np.ndarray, ...]:
    """q, ``spin_1z + q spin_2z``, and the ends of the values of ``spin_2z`` that can give that sum."""
    chi_eff, q = np.broadcast_arrays(np.asarray(chi_eff, float), np.asarray(mass_ratio, float))
    total = (1 + q) * chi_eff
    low = np.maximum(-limits[1], (total - limits[0]) / q)
    return q, total, low, np.maximum(low, np.minimum(limits[1], (total + limits[0]) / q))


def _jacobian(table: Table, parameters: Sequence[str], cosmology: Cosmology) -> np.ndarray:
    """What turns a density in (mass_1, mass_ratio, redshift) into one in the population's coordinates."""
    chosen, table = frozenset(parameters), _in_float64(table)
    masses = chosen & MASSES
    if (
        chosen - set(_COORDINATES)
        or (masses and masses not in _MASS_JACOBIANS)
        or chosen >= _DISTANCES
        or ("chi_eff" in chosen and len(chosen & SPINS) > 1)
    ):
        raise InputError(
            f"the default prior cannot be given as a density in {listing(parameters)}. It serves a pair of masses ("
            f"{_PAIRS}), redshift or luminosity_distance, "
            "and either chi_eff or any of a_1, a_2, cos_tilt_1 and cos_tilt_2."
        )
    jacobian = mass_jacobian(table, masses) if masses else np.ones(len(table[parameters[0]]))
    if "luminosity_distance" in chosen:
        jacobian = jacobian / (1000 * cosmology.distance_per_redshift(table["redshift"]))  # The column is in Mpc.
    return jacobian


def _spin_density(
    table: Table, parameters: Sequence[str], spin_max: SpinMax, form: str = "isotropic"
) -> np.ndarray | float:
    first, second = limits = spin_limits(spin_max)
    if "chi_eff" not in parameters:
        widths = {"a_1": first, "a_2": second, "cos_tilt_1": 2, "cos_tilt_2": 2}
        return 1 / np.prod([widths.get(name, 1) for name in parameters])
    if form != "aligned_uniform":
        return chi_eff_prior(table["chi_eff"], table["mass_ratio"], limits)
    q, _, low, high = _second_spins(table["chi_eff"], table["mass_ratio"], limits)
    return (1 + q) * (high - low) / (4 * first * second)


def _in_float64(table: Table) -> Table:
    return {name: np.asarray(table[name], float) for name in _COORDINATES if name in table}
