"""Catalogs and injections from files."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any, Literal

import numpy as np
import pandas as pd
import xarray as xr

from ..catalog.catalog import Catalog
from ..catalog.injections import Injections
from ..catalog.tables import Table, as_table, distinct, split_events
from ..errors import InputError, listing
from .contents import Label, read_contents
from .disk import PathLike, Paths, named_files, reading, unchanged


def read_catalog(
    paths: Paths | Mapping[str, PathLike],
    *,
    event_column: str | Literal[False] | None = None,
    label: Label = None,
    rename: Mapping[str, str] | None = None,
    **catalog_options: Any,
) -> Catalog:
    """Read events from delimited text, netCDF, HDF5, npz, JSON, bilby or PESummary files.

    Parameters
    ----------
    paths
        Files, folders or patterns, or a mapping from event name to file. Each file is one event, named after it,
        and a large catalog's files are read again when they are needed. A single file may hold all the events.
    event_column
        The column that names the events in a long table. One called ``event`` is found by itself in a single file.
        False says that the file is one event.
    label
        Which analysis to read, where a file has several. From a list, the first that the file has.
    rename
        New names for columns, by their names in the files.
    **catalog_options
        The default prior and so on, as in `Catalog`. The columns that they name are found in any letter case.

    Returns
    -------
    Catalog
        The events, in the order of their files or rows.

    Examples
    --------
    >>> import pandas as pd, numpyro_popreweight as pr
    >>> pd.DataFrame({"event": ["a", "a", "b", "b"], "theta": [0.1, 0.4, 1.2, 0.9]}).to_csv("events.csv", index=False)
    >>> catalog = pr.read_catalog("events.csv", prior=pr.FLAT)
    >>> catalog.names, catalog["b"]["theta"].tolist()
    (['a', 'b'], [1.2, 0.9])
    """
    files = named_files(paths)
    named = [name for key in ("prior", "log_prior", "weights") if isinstance(name := catalog_options.get(key), str)]
    named += list(prior) if isinstance(prior := catalog_options.get("prior"), Mapping) else []
    read = partial(_read_events, label=label, rename=rename or {}, named=named)
    if event_column or (event_column is None and len(files) == 1):
        events = [event for name, path in files.items() for event in read(path, name, event_column, alone=True)]
        return Catalog(
            dict(zip(distinct((name for name, _ in events), "event"), (x for _, x in events), strict=True)),
            **catalog_options,
        )

    def load(path: Path, name: str) -> Table:
        events = read(path, name, event_column, alone=False)
        if len(events) > 1:
            raise InputError(
                f"{path} holds {len(events)} events. To read several such files, pass event_column='event'."
            )
        return events[0][1]

    return Catalog(
        {name: unchanged(path, partial(load, path, name)) for name, path in files.items()}, **catalog_options
    )


def read_injections(
    path: PathLike, *, total: float | None = None, rename: Mapping[str, str] | None = None, **options: Any
) -> Injections:
    """Read one table of found injections.

    Parameters
    ----------
    path
        A file in any format that `read_catalog` reads.
    total
        The number of injections generated. The default is the file's own ``total``.
    rename
        New names for columns, by their names in the file.
    **options
        The density that they were drawn from and so on, as in `Injections`.

    Returns
    -------
    Injections
        The table's rows.

    Examples
    --------
    >>> import numpy as np, numpyro_popreweight as pr
    >>> np.savez("found.npz", theta=[0.5, 1.5, 2.5], density=[0.1, 0.1, 0.1], total=10)
    >>> injections = pr.read_injections("found.npz", prior="density")
    >>> len(injections), injections.total
    (3, 10.0)
    """
    with reading(Path(path)):
        contents = read_contents(Path(path))
        total = contents.scalars.get("total") if total is None else total
        if total is None:
            raise InputError("it does not say how many injections were generated. Pass total= (--injections-total).")
        return Injections(_renamed(as_table(contents.samples), rename or {}, []), total=total, **options)


def _read_events(
    path: Path,
    name: str,
    event_column: str | Literal[False] | None,
    *,
    alone: bool,
    label: Label,
    rename: Mapping[str, str],
    named: list[str],
) -> list[tuple[Any, Table]]:
    column = "event" if event_column is None else event_column
    with reading(path):
        samples = read_contents(path, label, column or None).samples
        if isinstance(samples, xr.Dataset) and column in samples.dims:
            along = samples if column == "event" else samples.rename({column: "event"})
            return [(event, _renamed(table, rename, named)) for event, table in split_events(along)]
        table = _renamed(as_table(samples), rename, [*named, column or ""])
        if column in table:
            return _split_rows(table, column)
        if event_column:
            raise InputError(f"there is no column {event_column!r} to name the events. It has {listing(table)}.")
        labels = [
            key
            for key, x in table.items()
            if x.dtype.kind in "OUS" and x.ndim == 1 and 1 < len(set(map(str, x))) <= len(x) / 2
        ]
        if alone and labels:
            raise InputError(
                f"column {labels[0]!r} may name several events. If so, pass event_column={labels[0]!r} "
                "(--event-column); if the file is one event, pass event_column=False (--event-column '')."
            )
    return [(name, table)]


def _split_rows(table: Table, column: str) -> list[tuple[Any, Table]]:
    codes, names = pd.factorize(table[column])
    if (unnamed := (codes < 0) | np.isin(codes, np.flatnonzero(names.astype(str) == ""))).any():
        raise InputError(f"column {column!r} is empty in data row {unnamed.argmax() + 1}. Every row needs its event.")
    if len({str(name).casefold() for name in names}) < len(names):
        twins = names[pd.Index(names.astype(str)).str.casefold().duplicated(keep=False)]
        raise InputError(f"the events {listing(twins)} differ only in letter case. Spell each one way, or rename them.")
    if str(names[-1]).casefold() in ("total", "sum", "mean", "average") and np.sum(codes == codes[-1]) == 1:
        raise InputError(
            f"its last row, {names[-1]!r}, looks like a spreadsheet's summary and not an event. Delete it."
        )
    groups = np.split(np.argsort(codes, kind="stable"), np.cumsum(np.bincount(codes))[:-1])
    return [
        (name, {key: x[rows] for key, x in table.items() if key != column})
        for name, rows in zip(names, groups, strict=True)
    ]


def _renamed(table: Table, rename: Mapping[str, str], named: list[str]) -> Table:
    spelling = {name.casefold(): name for name in named if name not in table}
    names = distinct((rename.get(name) or spelling.get(name.casefold(), name) for name in table), "column")
    return dict(zip(names, table.values(), strict=True))
