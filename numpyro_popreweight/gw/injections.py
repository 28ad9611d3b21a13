"""The collaboration's sensitivity injections, in the same columns as the events."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from ..catalog.injections import Injections
from ..catalog.tables import Table
from ..errors import InputError, listing
from ..io.disk import PathLike, reading
from .columns import completed
from .cosmology import PLANCK15_LAL, Cosmology, as_cosmology
from .priors import DrawDensity, mass_jacobian, mass_pair
from .searches import Column, found_by, search_columns

_ALIASES = {"z": "redshift", "mass_1_source": "mass1_source", "mass_2_source": "mass2_source"}
_JOINT = "lnpdraw_mass1_source_mass2_source_redshift_"
_CARTESIAN = _JOINT + "spin1x_spin1y_spin1z_spin2x_spin2y_spin2z"
_ALIGNED = _JOINT + "spin1z_spin2z"
_POLAR = _JOINT + "_".join(f"spin{i}_{x}" for i in (1, 2) for x in ("magnitude", "polar_angle", "azimuthal_angle"))
_FACTORS = ["mass1_source", "mass2_source_GIVEN_mass1_source", "z"]
_FACTORS += [f"spin{i}_{x}" for i in (1, 2) for x in ("magnitude", "polar_angle")]
_SPINS = ("a_1", "a_2", "cos_tilt_1", "cos_tilt_2")


def read_injections(
    path: PathLike,
    *,
    far_threshold: float = 1.0,
    snr_threshold: float = 10.0,
    searches: Sequence[str] | None = None,
    use_weights: bool = True,
    prior_masses: Sequence[str] = ("mass_1", "mass_ratio"),
    cosmology: Any = PLANCK15_LAL,
) -> Injections:
    """Read the O3, O1-O3 mixture and O4 layouts, or a flat file of found injections with ``prior`` and ``total``.

    Parameters
    ----------
    path
        An HDF5 file.
    far_threshold
        An injection is found if any search gives it a false-alarm rate below this, per year. Use the events' threshold.
    snr_threshold
        Where no search was run, as in O1 and O2, the network SNR above which it is found.
    searches
        The columns that decide: false-alarm rates, their inverses or SNRs, as their names say. By default, all the
        file's searches. An empty list says that every row was found.
    use_weights
        Whether to apply the file's ``mixture_weight`` or ``weights``. Some other readers ignore the first.
    prior_masses
        The pair of masses that a flat file's ``prior`` is a density in, as in `PriorColumn`.
    cosmology
        Only for the columns ``luminosity_distance`` and their Jacobian. See `Cosmology`.

    Returns
    -------
    Injections
        Those found, in the same columns as the events of `read_events`.

    Examples
    --------
    >>> import h5py, numpyro_popreweight as pr
    >>> columns = ["mass_ratio", "redshift", "a_1", "a_2", "cos_tilt_1", "cos_tilt_2", "prior"]
    >>> with h5py.File("found.h5", "w") as file:
    ...     file.update({name: [0.5, 0.8] for name in columns}, mass_1_source=[20.0, 35.0], total=100)
    >>> injections = pr.gw.read_injections("found.h5")
    >>> len(injections), injections.total
    (2, 100.0)
    """
    cosmology = as_cosmology(cosmology)
    with reading(Path(path)), h5py.File(path) as file:
        node = file.get("injections", file.get("events", file))
        names = node.dtype.names if isinstance(node, h5py.Dataset) else list(node)
        stored = {_ALIASES.get(name, name): name for name in names}

        def column(name: str) -> np.ndarray:
            if name not in stored:
                raise InputError(
                    f"it has no column {name!r}, so its layout is not a known one. It has {listing(stored)}."
                )
            return node[stored[name]][()]

        attributes, is_flat = {**file.attrs, **node.attrs}, node == file and "prior" in stored
        if searches is None:
            searches = search_columns(list(stored), attributes.get("searches", ()), optional=is_flat)
        found = found_by(column, list(stored), searches, far_threshold, snr_threshold)

        def of_found(name: str) -> np.ndarray:
            return column(name)[found].astype(float)

        if is_flat:
            table, total = _from_flat(of_found, set(stored), mass_pair(prior_masses), cosmology), column("total").item()
        else:
            table, total = completed(_converted(of_found, set(stored)), cosmology), attributes.get("total_generated")
        if total is None:
            raise InputError("it has no attribute 'total_generated'.")
        weights = [of_found(name) for name in ("weights", "mixture_weight") if use_weights and name in stored]
        if len(weights) > 1 and not np.allclose(weights[0], weights[1]):
            raise InputError("its columns 'weights' and 'mixture_weight' differ. Keep the one that applies.")
        if weights:
            table["weight"] = weights[0]
        return Injections(
            table, total=float(total), prior=DrawDensity(cosmology), weights="weight" if weights else False
        )


def _from_flat(column: Column, names: set[str], masses: frozenset[str], cosmology: Cosmology) -> Table:
    """A table that is in gwpopulation's columns already."""
    table = {name: column(name) for name in ("redshift", *_SPINS)} | {"mass_1": column("mass1_source")}
    by_secondary = "mass_2" in masses and "mass_ratio" not in names
    table["mass_ratio"] = column("mass2_source") / table["mass_1"] if by_secondary else column("mass_ratio")
    table = completed(table, cosmology)
    return table | {"prior": column("prior") / mass_jacobian(table, masses)}


def _converted(column: Column, names: set[str]) -> Table:
    """gwpopulation's columns, with the draw density moved to them."""
    mass_1 = column("mass1_source")
    table = {"mass_1": mass_1, "mass_ratio": column("mass2_source") / mass_1, "redshift": column("redshift")}
    in_plane = names & {"spin1x", "spin1y", "spin2x", "spin2y"}
    if "spin1_magnitude" not in names and not any(column(name).any() for name in in_plane):
        return table | _aligned(column, names, mass_1)
    for i in (1, 2):
        if f"spin{i}_magnitude" in names:
            table[f"a_{i}"], table[f"cos_tilt_{i}"] = (
                column(f"spin{i}_magnitude"),
                np.cos(column(f"spin{i}_polar_angle")),
            )
        else:
            table[f"a_{i}"] = np.linalg.norm([column(f"spin{i}{axis}") for axis in "xyz"], axis=0)
            table[f"cos_tilt_{i}"] = column(f"spin{i}z") / table[f"a_{i}"]
    if "sampling_pdf" in names or _CARTESIAN in names:
        density = column("sampling_pdf") if "sampling_pdf" in names else np.exp(column(_CARTESIAN))
        return table | {"prior": density * mass_1 * (2 * np.pi * table["a_1"] * table["a_2"]) ** 2}
    if _POLAR in names:
        density = np.exp(column(_POLAR)) * (2 * np.pi) ** 2
    else:
        density = np.exp(np.sum([column(f"lnpdraw_{name}") for name in _FACTORS], axis=0))
    return table | {
        "prior": density * mass_1 / np.sin(column("spin1_polar_angle")) / np.sin(column("spin2_polar_angle"))
    }


def _aligned(column: Column, names: set[str], mass_1: np.ndarray) -> Table:
    """The spins and the draw density of injections that have no spin in the orbital plane."""
    spins = {f"chi_{i}": column(f"spin{i}z") for i in (1, 2)}
    if not all(x.any() for x in spins.values()):
        raise InputError(
            "a body's spin is zero in every row, so it cannot be weighted to the events' prior. For a model without "
            "spins, give the density in its parameters yourself, with pr.Injections."
        )
    density = np.exp(column(_ALIGNED)) if _ALIGNED in names else column("sampling_pdf")
    # The standard prior is -log|chi| / 2 in an aligned component, and 1 / 2 in a magnitude and a cosine tilt.
    standard = np.prod([np.log(np.clip(np.abs(x), 1e-300, 1 - 1e-16)) for x in spins.values()], axis=0)
    return spins | {"prior": density * mass_1 / standard}
