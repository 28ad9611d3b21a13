"""The collaboration's sensitivity injections, in the same columns as the events."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from ..catalog.injections import Injections
from ..catalog.tables import Table
from ..errors import InputError, listing
from ..io.disk import PathLike, reading
from .columns import completed
from .cosmology import PLANCK15_LAL, as_cosmology
from .priors import DrawDensity

_ALIASES = {"z": "redshift", "mass_1_source": "mass1_source", "mass_2_source": "mass2_source"}
_JOINT = "lnpdraw_mass1_source_mass2_source_redshift_"
_CARTESIAN = _JOINT + "spin1x_spin1y_spin1z_spin2x_spin2y_spin2z"
_POLAR = _JOINT + "_".join(f"spin{i}_{x}" for i in (1, 2) for x in ("magnitude", "polar_angle", "azimuthal_angle"))
_FACTORS = ["mass1_source", "mass2_source_GIVEN_mass1_source", "z"]
_FACTORS += [f"spin{i}_{x}" for i in (1, 2) for x in ("magnitude", "polar_angle")]
_SPINS = ("a_1", "a_2", "cos_tilt_1", "cos_tilt_2")


def read_injections(
    path: PathLike,
    *,
    far_threshold: float = 1.0,
    snr_threshold: float = 10.0,
    use_weights: bool = True,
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
        For O1 and O2, where no search was run, the network SNR above which it is found.
    use_weights
        Whether to apply the file's ``mixture_weight`` or ``weights``. Some other readers ignore the first.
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

        if node == file:
            table = {name: column(name).astype(float) for name in ("mass_ratio", "redshift", *_SPINS, "prior")}
            table["mass_1"], total = column("mass1_source").astype(float), column("total").item()
        else:
            found = _found(column, list(stored), far_threshold, snr_threshold)
            table = _converted(lambda name: column(name)[found].astype(float), set(stored))
            total = {**file.attrs, **node.attrs}.get("total_generated")
            if total is None:
                raise InputError("it has no attribute 'total_generated'.")
            for name in {"weights", "mixture_weight"} & stored.keys() if use_weights else ():
                table["weight"] = column(name)[found]
        weights = "weight" if "weight" in table else None
        return Injections(
            completed(table, cosmology), total=float(total), prior=DrawDensity(cosmology), weights=weights
        )


def _found(
    column: Callable[[str], np.ndarray], names: list[str], far_threshold: float, snr_threshold: float
) -> np.ndarray:
    tests = [column(name) > 1 / far_threshold for name in names if name.startswith("ifar_")]
    tests += [column(name) < far_threshold for name in names if re.fullmatch(r"far_.+|.+_far", name)]
    tests += [column(name) > snr_threshold for name in names if name == "semianalytic_observed_phase_maximized_snr_net"]
    if not tests:
        raise InputError(f"it has no false-alarm rates to tell which injections were found. It has {listing(names)}.")
    found = np.any(tests, axis=0)
    if "name" in names:
        found = np.where(
            np.isin(column("name").astype("S"), [b"o1", b"o2"]), column("optimal_snr_net") > snr_threshold, found
        )
    if not found.any():
        raise InputError("no injection passes the thresholds. Loosen far_threshold or snr_threshold.")
    return found


def _converted(column: Callable[[str], np.ndarray], names: set[str]) -> Table:
    """gwpopulation's columns, with the draw density moved to them."""
    mass_1 = column("mass1_source")
    table = {"mass_1": mass_1, "mass_ratio": column("mass2_source") / mass_1, "redshift": column("redshift")}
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
        density = np.exp(sum(column(f"lnpdraw_{name}") for name in _FACTORS))
    return table | {
        "prior": density * mass_1 / np.sin(column("spin1_polar_angle")) / np.sin(column("spin2_polar_angle"))
    }
