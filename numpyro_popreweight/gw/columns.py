"""A binary's columns: from the names that files give them to gwpopulation's, and those that follow from others."""

import re

import numpy as np

from ..catalog.tables import Table, is_numeric, refuse_rows
from ..errors import InputError, listing
from .cosmology import Cosmology

# In an event's file a mass is in the detector frame unless it says "source".
_ALIASES = {
    "mass_1_detector": "mass_1 mass1 m1 m1_detector_frame_msun",
    "mass_2_detector": "mass_2 mass2 m2 m2_detector_frame_msun",
    "chirp_mass_detector": "chirp_mass mc mchirp",
    "mass_1_source": "mass1_source m1_source",
    "mass_2_source": "mass2_source m2_source",
    "chirp_mass_source": "mc_source mchirp_source",
    "mass_ratio": "q",
    "luminosity_distance": "luminosity_distance_mpc dist distance",
    "redshift": "z",
    "a_1": "spin1 a1",
    "a_2": "spin2 a2",
    "cos_tilt_1": "costilt1",
    "cos_tilt_2": "costilt2",
    "tilt_1": "tilt1",
    "tilt_2": "tilt2",
    **dict.fromkeys(("chi_eff", "chi_1", "chi_2", "spin_1z", "spin_2z"), ""),
}
_NAMES = {alias: name for name, aliases in _ALIASES.items() for alias in (name, *aliases.split())}


def converted(table: Table, cosmology: Cosmology, own: Cosmology) -> Table:
    """An event's table in gwpopulation's columns under ``cosmology``. Its own redshifts are under ``own``."""
    known: Table = {}
    others: Table = {}
    spelt: dict[str, str] = {}
    for name, x in table.items():
        standard = _NAMES.get(re.sub(r"[ -]", "_", name.strip().casefold())) if is_numeric(x) else None
        if standard in known and not np.allclose(known[standard], x, rtol=1e-4, equal_nan=True):
            raise InputError(
                f"the columns {spelt[standard]!r} and {name!r} both stand for {standard}, but differ. Rename one: "
                "a mass in the source frame ends in _source."
            )
        if standard:
            known[standard], spelt[standard] = x.astype(float), name
        elif not re.fullmatch(r"(.*mass.*|mtotal)_source", name):  # These would stay in the file's cosmology.
            others[name] = x
    if "mass_1_detector" in known and not {"luminosity_distance", "mass_1_source"} & known.keys():
        raise InputError(
            "with no luminosity_distance, the frame of its masses is unclear. Add it, or name them *_source. "
            f"It has {listing(table, 40)}."
        )
    try:
        basic = _in_source_frame(known, cosmology, own)
    except KeyError as error:
        raise InputError(
            "it needs two masses (mass_1 and mass_2, or mass_1 or chirp_mass with mass_ratio) and luminosity_distance "
            f"or redshift. Rename its columns, which are {listing(table, 40)}."
        ) from error
    # To exchange the bodies would also take their spins and tides, and a prior that treats them alike.
    refuse_rows(
        basic["mass_ratio"] > 1 + 1e-6,
        "the mass ratio is above one",
        "Body 1 must be the heavier, and mass_ratio = mass_2 / mass_1. Invert it, or exchange the bodies' columns.",
    )
    as_read = {name: known[name] for name in ("mass_1_detector", "luminosity_distance") if name in known}
    return completed(others | basic, cosmology) | as_read


def _in_source_frame(known: Table, cosmology: Cosmology, own: Cosmology) -> Table:
    if "luminosity_distance" in known:
        z = cosmology.redshift(known["luminosity_distance"] / 1000)
        own_z = known["redshift"] if "redshift" in known else own.redshift(known["luminosity_distance"] / 1000)
    else:
        own_z = known["redshift"]
        z = cosmology.same_distance(own_z, own)
    frames = ("detector", "source")
    pair = next((x for x in frames if {f"mass_1_{x}", f"mass_2_{x}"} <= known.keys()), None)
    q = known[f"mass_2_{pair}"] / known[f"mass_1_{pair}"] if pair else known["mass_ratio"]
    frame = "detector" if {"mass_1_detector", "chirp_mass_detector"} & known.keys() else "source"
    name = f"mass_1_{frame}"
    first = known[name] if name in known else known[f"chirp_mass_{frame}"] * (1 + q) ** 0.2 / q**0.6
    if frame == "source":
        first = first * (1 + own_z)
    spins = {f"cos_tilt_{i}": np.cos(known[f"tilt_{i}"]) for i in (1, 2) if f"tilt_{i}" in known}
    spins |= {name: x for name, x in known.items() if name.startswith(("a_", "cos_tilt_", "chi_", "spin_"))}
    return {"mass_1": first / (1 + z), "mass_ratio": q, "redshift": z, **spins}


def completed(table: Table, cosmology: Cosmology) -> Table:
    """Add what ``mass_1``, ``mass_ratio``, ``redshift`` and any spins imply."""
    mass_1, q, z = table["mass_1"], table["mass_ratio"], table["redshift"]
    added = {
        "mass_2": mass_1 * q,
        "chirp_mass": mass_1 * q**0.6 / (1 + q) ** 0.2,
        "mass_1_detector": mass_1 * (1 + z),
        "mass_2_detector": mass_1 * q * (1 + z),
        "luminosity_distance": 1000 * cosmology.luminosity_distance(z),
    }
    first, second = (_aligned_spin(table, body) for body in (1, 2))
    if first is not None and second is not None:
        added["chi_eff"] = (first + q * second) / (1 + q)
    return table | added


def _aligned_spin(table: Table, body: int) -> np.ndarray | None:
    if {f"a_{body}", f"cos_tilt_{body}"} <= table.keys():
        return table[f"a_{body}"] * table[f"cos_tilt_{body}"]
    return table.get(f"chi_{body}", table.get(f"spin_{body}z"))
