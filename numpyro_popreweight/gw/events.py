"""Events from the collaboration's and bilby's files, in gwpopulation's columns, each with its own default prior."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import xarray as xr

from ..catalog.catalog import Catalog
from ..catalog.events import Event
from ..catalog.tables import Table, as_table, is_numeric, split_events
from ..errors import InputError, listing
from ..io.contents import Contents, Label, read_contents
from ..io.disk import PathLike, Paths, named_files, reading, unchanged
from .columns import completed
from .cosmology import PLANCK15_LAL, Cosmology, as_cosmology
from .priors import DefaultPrior

# In these files a mass is in the detector frame unless it says "source".
_ALIASES = {
    "mass_1_detector": "mass_1 m1 m1_detector_frame_msun",
    "mass_2_detector": "mass_2 m2 m2_detector_frame_msun",
    "chirp_mass_detector": "chirp_mass mc mchirp",
    "mass_1_source": "m1_source",
    "mass_2_source": "m2_source",
    "mass_ratio": "q",
    "luminosity_distance": "luminosity_distance_mpc dist distance",
    "redshift": "z",
    "a_1": "spin1 a1",
    "a_2": "spin2 a2",
    "cos_tilt_1": "costilt1",
    "cos_tilt_2": "costilt2",
    "tilt_1": "tilt1",
    "tilt_2": "tilt2",
}
_NAMES = {alias: name for name, aliases in _ALIASES.items() for alias in (name, *aliases.split())}
_DISTANCE_BY_CLASS = {
    "UniformSourceFrame": "source_frame",
    "UniformComovingVolume": "comoving_volume",
    "Uniform": "uniform",
}
# A release's file name outranks its stored prior, which was not updated when the samples were reweighted.
_DISTANCE_BY_ENDING = {"_cosmo": "source_frame", "_comoving": "source_frame", "_nocosmo": "euclidean"}


def read_events(
    paths: Paths | Mapping[str, PathLike],
    *,
    label: Label | Mapping[str, Label] = None,
    distance_prior: str | Mapping[str, str] | None = None,
    cosmology: Any = PLANCK15_LAL,
) -> Catalog:
    """Read GWTC-1, PESummary (HDF5, JSON, dat) and bilby files.

    ``mass_1``, ``mass_2`` and ``chirp_mass`` come out in the source frame, beside ``mass_1_detector`` and
    ``mass_2_detector``. They and ``redshift`` are computed from the distance, under one cosmology for all events.

    Parameters
    ----------
    paths
        Files, folders or patterns, with each event named after its file; or a mapping from name to file.
    label
        The analysis to read, where a file has several: a label, a list in order of preference, or a mapping by event.
    distance_prior
        ``"euclidean"`` or ``"source_frame"`` (see `DefaultPrior`), for the files that do not settle it. In a mapping
        by event, it overrides the file.
    cosmology
        See `Cosmology`. It also goes to the default priors, and to a model that has a ``cosmology`` argument.

    Returns
    -------
    Catalog
        The events, each with its own `DefaultPrior`.

    Examples
    --------
    >>> import pandas as pd, numpyro_popreweight as pr
    >>> samples = {"mass_1": [39.0, 41.0], "mass_2": [32.0, 30.0], "luminosity_distance": [450.0, 500.0]}
    >>> pd.DataFrame(samples).to_csv("GW150914.dat", sep=" ", index=False)
    >>> catalog = pr.gw.read_events("GW150914.dat", distance_prior="euclidean")
    >>> catalog["GW150914"]["mass_1"].round(1).tolist()  # In the source frame.
    [35.6, 37.1]
    """
    files, cosmology = named_files(paths), as_cosmology(cosmology)
    settled: dict[str, str | None] = {}

    def events(file_name: str, path: Path) -> Iterator[Event]:
        chosen = label.get(file_name) if isinstance(label, Mapping) else label
        contents, tables = _read(path, chosen, cosmology)
        for inner_name, table in tables.items():
            name = inner_name or file_name
            with reading(path):
                settled[name] = _stored_distance_prior(path, contents)
                distance = _distance_prior(settled[name], distance_prior, name)
                is_fixed = len(table["redshift"]) > 1 and not np.ptp(table["redshift"])
                masses, spin_max = _mass_prior(contents.priors), _spin_max(path, contents, table)
                prior = DefaultPrior(None if is_fixed else distance, masses, spin_max, cosmology)
            load = None if inner_name else unchanged(path, lambda: _read(path, chosen, cosmology)[1][""])
            yield replace(Event.named(name, table, prior, None, {}), load=load)

    catalog = Catalog._of(event for name, path in files.items() for event in events(name, path))
    for option, value in (("label", label), ("distance_prior", distance_prior)):
        if isinstance(value, Mapping) and (unknown := value.keys() - settled.keys()):
            raise InputError(f"{option}= names {listing(unknown)}, but the events are {listing(settled)}.")
    if isinstance(distance_prior, str) and not {None, distance_prior} & set(settled.values()):
        raise InputError(
            f"distance_prior={distance_prior!r} contradicts every file: they have {listing(set(settled.values()))}. "
            "Leave it out or, to override a file, give a mapping by event."
        )
    return catalog


def _distance_prior(stored: str | None, given: str | Mapping[str, str] | None, name: str) -> str:
    distance = given.get(name, stored) if isinstance(given, Mapping) else stored or given
    if distance is None:
        raise InputError(
            f"it does not settle the distance prior of {name!r}. Pass distance_prior= (--distance-prior): 'euclidean' "
            "for dL², or 'source_frame' for uniform in comoving volume and time; or a mapping by event."
        )
    return distance


def _read(path: Path, label: Label, cosmology: Cosmology) -> tuple[Contents, dict[str, Table]]:
    """A file's tables by event. The name is empty if the file is one event."""
    with reading(path):
        contents = read_contents(path, label, usual_label="Overall_posterior")  # GWTC-1's combined analysis
        several = isinstance(contents.samples, xr.Dataset) and "event" in contents.samples.dims
        tables = split_events(contents.samples) if several else [("", contents.samples)]  # type: ignore[arg-type]
        return contents, {str(name): _converted(as_table(table), cosmology) for name, table in tables}


def _converted(table: Table, cosmology: Cosmology) -> Table:
    if "prior" in table:
        raise InputError(
            "it has a 'prior' column, so it is already prepared for a population. "
            "Use read_catalog(..., prior='prior'), or --prior-column prior."
        )
    if "event" in table and len(set(table["event"])) > 1:
        raise InputError("it is a long table of several events. Give each a file of its own.")
    stored = {name: x for name, x in table.items() if is_numeric(x)}
    known = {_NAMES[name.casefold()]: x.astype(float) for name, x in stored.items() if name.casefold() in _NAMES}
    if "mass_1_detector" in known and not {"luminosity_distance", "mass_1_source"} & known.keys():
        raise InputError(
            "with no luminosity_distance, the frame of its masses is unclear. Add it, or name them *_source."
        )
    # Source-frame columns that are not computed again would belong to the file's cosmology.
    others = {name: x for name, x in stored.items() if name.casefold() not in _NAMES and not name.endswith("_source")}
    return others | _in_source_frame(known, cosmology)


def _in_source_frame(known: Table, cosmology: Cosmology) -> Table:
    try:
        distance = known.get("luminosity_distance")
        z = known["redshift"] if distance is None else cosmology.redshift(distance / 1000)
        if "mass_1_detector" in known:
            first = known["mass_1_detector"]
        elif "chirp_mass_detector" in known:
            first = known["chirp_mass_detector"] * (1 + known["mass_ratio"]) ** 0.2 / known["mass_ratio"] ** 0.6
        else:
            first = known["mass_1_source"] * (1 + known["redshift"])
        pair = next(
            (frame for frame in ("detector", "source") if {f"mass_1_{frame}", f"mass_2_{frame}"} <= known.keys()), None
        )
        ratio = known[f"mass_2_{pair}"] / known[f"mass_1_{pair}"] if pair else known["mass_ratio"]
    except KeyError as error:
        raise InputError(f"it needs two masses and a distance, but has no {error}. It has {listing(known)}.") from error
    spins = {f"cos_tilt_{i}": np.cos(known[f"tilt_{i}"]) for i in (1, 2) if f"tilt_{i}" in known}
    spins |= {name: x for name, x in known.items() if name.startswith(("a_", "cos_tilt_"))}
    table = completed({"mass_1": first / (1 + z), "mass_ratio": ratio, "redshift": z, **spins}, cosmology)
    return table | {"mass_1_detector": first} | ({} if distance is None else {"luminosity_distance": distance})


def _described(priors: Mapping[str, Any], name: str) -> tuple[str | None, dict[str, Any]]:
    """The class and the numeric arguments of a bilby prior, from its JSON or its text."""
    prior = priors.get(name)
    if isinstance(prior, Mapping):
        return prior.get("__name__"), prior.get("kwargs", {})
    if prior is None:
        return None, {}
    numbers = re.findall(r"(\w+)=(-?[\d.]+(?:e[-+]?\d+)?)", str(prior))
    return str(prior).partition("(")[0].rpartition(".")[2], {key: float(value) for key, value in numbers}


def _stored_distance_prior(path: Path, contents: Contents) -> str | None:
    if "luminosity_distance_Mpc" in contents.samples and contents.label:  # GWTC-1's layout
        return "euclidean"
    kind, arguments = _described(contents.priors, "luminosity_distance")
    stored = "euclidean" if kind == "PowerLaw" and arguments.get("alpha") == 2 else _DISTANCE_BY_CLASS.get(kind or "")
    return next((prior for ending, prior in _DISTANCE_BY_ENDING.items() if path.stem.endswith(ending)), stored)


def _mass_prior(priors: Mapping[str, Any]) -> str | None:
    kinds = {
        name: _described(priors, name)[0] for name in ("mass_1", "mass_2", "chirp_mass", "mass_ratio", "total_mass")
    }
    sampled = {name: kind for name, kind in kinds.items() if kind not in (None, "Constraint")}
    in_components = {"chirp_mass": "UniformInComponentsChirpMass", "mass_ratio": "UniformInComponentsMassRatio"}
    if sampled in ({}, {"mass_1": "Uniform", "mass_2": "Uniform"}, in_components):
        return "components"
    return "chirp_mass" if sampled == {"chirp_mass": "Uniform", "mass_ratio": "Uniform"} else None


def _spin_max(path: Path, contents: Contents, table: Table) -> float | None:
    """The largest magnitude, if the spins had the standard prior."""
    if not {"a_1", "a_2", "cos_tilt_1", "cos_tilt_2"} <= table.keys() or np.all(np.abs(table["cos_tilt_1"]) == 1):
        return None
    stored = [_described(contents.priors, name) for name in ("a_1", "a_2", "tilt_1", "tilt_2", "chi_1")]
    if any(kind for kind, _ in stored):
        bounds = {(arguments.get("minimum"), arguments.get("maximum")) for _, arguments in stored[:2]}
        standard = [kind for kind, _ in stored] == ["Uniform", "Uniform", "Sine", "Sine", None] and len(bounds) == 1
        return high if standard and (span := bounds.pop())[0] == 0 and (high := span[1]) else None
    largest = max(table["a_1"].max(), table["a_2"].max())
    if contents.label.endswith("_posterior"):  # GWTC-1 keeps draws from the prior.
        with h5py.File(path) as file:
            draws = file.get(contents.label.replace("posterior", "prior"), file.get("prior"))
            if draws is not None and len(draws) > 1000:
                return float(np.ceil(100 * max(draws["spin1"].max(), largest)) / 100)
    return 0.05 if "lowspin" in contents.label.casefold() and largest <= 0.05 else 0.99 if largest <= 0.99 else 1.0
