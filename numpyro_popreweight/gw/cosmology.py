"""Distances and volumes in a flat universe, in Gpc."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
from scipy.integrate import cumulative_simpson
from scipy.interpolate import CubicSpline

from ..errors import InputError, listing, require

_SPEED_OF_LIGHT = 299.792458  # In 1000 km/s, so that over H0 it gives Gpc.
_GRID = np.expm1(np.linspace(0, np.log(101), 2001))


@dataclass(frozen=True)
class Cosmology:
    """Flat ΛCDM with no radiation, or else the expansion history of a flat astropy cosmology.

    Wherever ``cosmology=`` is taken, it may be one of these, an astropy cosmology, or a name: ``"Planck15_LAL"``
    (the collaboration's standard), ``"Planck15_gwpopulation"``, or one of astropy's, such as ``"Planck18"``.

    Parameters
    ----------
    H0
        The Hubble constant, in km/s/Mpc.
    Om0
        The density of matter today, over the critical density.
    name
        A label.
    expansion
        The function ``z → H(z) / H0``, to use in place of ΛCDM's.

    Examples
    --------
    >>> import numpyro_popreweight as pr
    >>> cosmology = pr.gw.Cosmology(H0=70, Om0=0.3)
    >>> round(float(cosmology.luminosity_distance(1.0)), 3), round(float(cosmology.redshift(6.608)), 3)  # In Gpc.
    (6.608, 1.0)
    """

    H0: float
    Om0: float
    name: str = "flat"
    expansion: Callable[[np.ndarray], np.ndarray] | None = field(default=None, compare=False, repr=False)

    def _expansion(self, z: np.ndarray) -> np.ndarray:
        return self.expansion(z) if self.expansion else np.sqrt(self.Om0 * (1 + z) ** 3 + 1 - self.Om0)

    @cached_property
    def _comoving_distance(self) -> CubicSpline:
        return CubicSpline(
            _GRID, cumulative_simpson(self._comoving_slope(_GRID), x=_GRID, initial=0), extrapolate=False
        )

    @cached_property
    def redshift(self) -> CubicSpline:
        """The redshift, as a function of luminosity distance."""
        return CubicSpline(self.luminosity_distance(_GRID), _GRID, extrapolate=False)

    def _comoving_slope(self, z: np.ndarray) -> np.ndarray:
        return _SPEED_OF_LIGHT / self.H0 / self._expansion(z)

    def luminosity_distance(self, z: np.ndarray) -> np.ndarray:
        """``dL``."""
        return (1 + z) * self._comoving_distance(z)

    def same_distance(self, z: np.ndarray, other: "Cosmology") -> np.ndarray:
        """The redshift at the luminosity distance where ``other`` has ``z``."""
        return z if other == self else self.redshift(other.luminosity_distance(z))

    def distance_per_redshift(self, z: np.ndarray) -> np.ndarray:
        """``d(dL)/dz``."""
        return self._comoving_distance(z) + (1 + z) * self._comoving_slope(z)

    def volume_per_redshift(self, z: np.ndarray) -> np.ndarray:
        """``dVc/dz``, over the whole sky."""
        return 4 * np.pi * self._comoving_distance(z) ** 2 * self._comoving_slope(z)


PLANCK15_LAL = Cosmology(67.90, 0.3065, "Planck15_LAL")
PLANCK15_GWPOPULATION = Cosmology(67.74, 0.3075, "Planck15_gwpopulation")


def as_cosmology(cosmology: Any) -> Cosmology:
    """Any of the forms that `Cosmology` lists."""
    named = {known.name: known for known in (PLANCK15_LAL, PLANCK15_GWPOPULATION)}
    if isinstance(cosmology, str) and cosmology.casefold() == "planck15_lal":  # As PESummary spells it.
        return PLANCK15_LAL
    if isinstance(cosmology, str) and cosmology not in named:
        astropy = require("astropy.cosmology", "gw")
        if cosmology not in astropy.available:
            raise InputError(f"Unknown cosmology {cosmology!r}. The names are {listing([*named, *astropy.available])}.")
        cosmology = getattr(astropy, cosmology)
    if isinstance(cosmology, str | Cosmology):
        return named[cosmology] if isinstance(cosmology, str) else cosmology
    if not getattr(cosmology, "is_flat", False):
        raise InputError(f"cosmology= takes a name, a Cosmology or a flat astropy cosmology, not {cosmology!r}.")
    return Cosmology(float(cosmology.H0.value), float(cosmology.Om0), cosmology.name or "astropy", cosmology.efunc)
