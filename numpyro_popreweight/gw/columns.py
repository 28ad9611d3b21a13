"""The columns that follow from a binary's seven basic ones."""

from ..catalog.tables import Table
from .cosmology import Cosmology


def completed(table: Table, cosmology: Cosmology) -> Table:
    """Add what ``mass_1``, ``mass_ratio``, ``redshift`` and any spin magnitudes and cosine tilts imply."""
    mass_1, q, z = table["mass_1"], table["mass_ratio"], table["redshift"]
    added = {
        "mass_2": mass_1 * q,
        "chirp_mass": mass_1 * q**0.6 / (1 + q) ** 0.2,
        "mass_1_detector": mass_1 * (1 + z),
        "mass_2_detector": mass_1 * q * (1 + z),
        "luminosity_distance": 1000 * cosmology.luminosity_distance(z),
    }
    if {"a_1", "a_2", "cos_tilt_1", "cos_tilt_2"} <= table.keys():
        added["chi_eff"] = (table["a_1"] * table["cos_tilt_1"] + q * table["a_2"] * table["cos_tilt_2"]) / (1 + q)
    return table | added
