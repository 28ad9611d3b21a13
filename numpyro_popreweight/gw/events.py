"""Events from the collaboration's and bilby's files, in gwpopulation's columns, each with its own default prior."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Literal, TypeVar

import numpy as np
import xarray as xr

from ..catalog.catalog import Catalog
from ..catalog.events import Event
from ..catalog.surveys import split_events
from ..catalog.tables import Table, as_table
from ..errors import InputError, listing, warn
from ..io.contents import Contents, Label, read_contents
from ..io.disk import PathLike, Paths, named_files, reading, unchanged
from .columns import converted
from .cosmology import PLANCK15_LAL, Cosmology, as_cosmology
from .priors import SpinMax
from .stated import Stated

Option = TypeVar("Option")


def read_events(
    paths: Paths | Mapping[str, PathLike],
    *,
    label: Label | Mapping[str, Label] = None,
    distance_prior: str | Mapping[str, str] | None = None,
    spin_max: SpinMax | Mapping[str, SpinMax] | None = None,
    weights: str | Literal[False] | None = None,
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
        ``"euclidean"`` or ``"source_frame"`` (see `DefaultPrior`), whatever the files say. With a mapping by event,
        the other events keep their files' priors.
    spin_max
        The largest spin magnitude that the prior allowed, whatever the files say: one limit, one for each body, or
        a mapping by event.
    weights
        The column of the samples' own weights, as in `Catalog`.
    cosmology
        See `Cosmology`. It also goes to a model that has a ``cosmology`` argument, and to each default prior whose
        file names none.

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
    overruled: list[str] = []

    def events(file_name: str, path: Path) -> Iterator[Event]:
        chosen = _for_event(label, file_name)
        with reading(path):
            contents = _contents(path, chosen)
            stated, tables = Stated.of(path, contents), _tables(contents)
            settled, said = stated.distance()
        for inner_name, stored in tables.items():
            name = inner_name or file_name
            given = _for_event(distance_prior, name)
            if isinstance(distance_prior, str) and settled not in (None, given):
                overruled.append(name)
            with reading(path):
                own = _own_cosmology(stated, given)
                table = converted(stored, cosmology, own or cosmology)
                is_fixed = len(table["redshift"]) > 1 and not np.ptp(table["redshift"])
                if not (given or settled or is_fixed):
                    raise InputError(
                        f"it does not settle the distance prior of {name!r}{said and f' ({said})'}. Pass "
                        "distance_prior= (--distance-prior): 'euclidean' for dL², or 'source_frame' for uniform in "
                        "comoving volume and time; or a mapping by event."
                    )
                distance = None if is_fixed else given or settled
                prior = stated.prior(stored, table, distance, _for_event(spin_max, name), cosmology, own)
            load = None if inner_name else unchanged(path, partial(_load, path, chosen, cosmology, own or cosmology))
            yield replace(Event.named(name, table, prior, weights, {}), load=load)

    catalog = Catalog._of(event for name, path in files.items() for event in events(name, path))
    for option, value in (("label", label), ("distance_prior", distance_prior), ("spin_max", spin_max)):
        if isinstance(value, Mapping) and (unknown := value.keys() - {*catalog.names}):
            raise InputError(f"{option}= names {listing(unknown)}, but the events are {listing(catalog.names)}.")
    if overruled:
        warn(
            f"distance_prior={distance_prior!r} is used for {listing(overruled)} too, whose files say otherwise. To "
            "choose which events it is for, give a mapping by event (--distance-prior EVENT=KIND)."
        )
    return catalog


def _for_event(option: Option | Mapping[str, Option], name: str) -> Option | None:
    return option.get(name) if isinstance(option, Mapping) else option


def _own_cosmology(stated: Stated, distance_prior: str | None) -> Cosmology | None:
    try:
        return stated.cosmology()
    except InputError as error:
        if distance_prior is None:
            raise InputError(f"{error} To take it under cosmology= instead, pass distance_prior=.") from error
        return None


def _contents(path: Path, label: Label) -> Contents:
    return read_contents(path, label, usual_label="Overall_posterior")  # GWTC-1's combined analysis


def _load(path: Path, label: Label, cosmology: Cosmology, own: Cosmology) -> Table:
    with reading(path):
        return converted(_tables(_contents(path, label))[""], cosmology, own)


def _tables(contents: Contents) -> dict[str, Table]:
    """A file's tables by event. The name is empty if the file is one event."""
    several = isinstance(contents.samples, xr.Dataset) and "event" in contents.samples.dims
    parts = split_events(contents.samples) if several else [("", contents.samples)]  # type: ignore[arg-type]
    tables = {str(name): as_table(part) for name, part in parts}
    for table in tables.values():
        if "prior" in table:
            raise InputError(
                "it has a 'prior' column, so it is already prepared for a population. "
                "Use read_catalog(..., prior='prior'), or --prior-column prior."
            )
        if "event" in table and len(set(table["event"])) > 1:
            raise InputError("it is a long table of several events. Give each a file of its own.")
    return tables
