"""Catalogs and injections from files."""

import re
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Literal, cast

import numpy as np
import pandas as pd
import xarray as xr

from ..bookkeeping import counters
from ..catalog.catalog import Catalog
from ..catalog.injections import Injections
from ..catalog.surveys import Survey, has_blocks, split_cells, split_events, split_table
from ..catalog.tables import Table, as_table, columns_in, distinct
from ..errors import InputError
from .contents import Label, read_contents
from .disk import PathLike, Paths, named_files, reading, unchanged

_IDENTIFIER = re.compile(
    r"(^|[\W_]|obj|object|source|subj|subject|target)id$|^(name|subject|patient|object|source|star)$", re.I
)
_LONGEST_VECTOR = 16


def read_catalog(
    paths: Paths | Mapping[str, PathLike],
    *,
    event_column: str | Literal[False] | None = None,
    label: Label = None,
    rename: Mapping[str, str] | None = None,
    **catalog_options: Any,
) -> Catalog:
    """Read events from delimited text, netCDF, HDF5, npz, JSON, Parquet, FITS, bilby or PESummary files.

    Parameters
    ----------
    paths
        Files, folders or patterns, or a mapping from event name to file. Each file is one event, named after it,
        and a large catalog's files are read again when they are needed. A single file may hold all the events.
    event_column
        The column that names the events in a long table. One called ``event`` is found by itself in a single file.
        For arrays by (event, sample), it is the array of names, or ``"event"`` if there is none. False says that
        the file is one event.
    label
        Which analysis or FITS table to read, where a file has several. From a list, the first that the file has.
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
    named = _named(catalog_options)
    read = partial(_read_events, event_column=event_column, label=label, rename=rename or {}, named=named)
    if len(files) == 1:
        ((name, path),) = files.items()
        found = read(path, alone=True)
        return Catalog(found if isinstance(found, Survey) else {name: found}, **catalog_options)
    if event_column:
        events = [event for path in files.values() for event in cast(Survey, read(path))]
        names = distinct((name for name, _ in events), "event")
        return Catalog(dict(zip(names, (table for _, table in events), strict=True)), **catalog_options)

    def load(path: Path) -> Table:
        if not isinstance(found := read(path), Survey):
            return found
        if len(found.names) > 1:
            raise InputError(
                f"{path} holds {len(found.names)} events. To read several such files, pass event_column='event'."
            )
        return next(iter(found))[1]

    return Catalog({name: unchanged(path, partial(load, path)) for name, path in files.items()}, **catalog_options)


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
        return Injections(_renamed(as_table(contents.samples), rename or {}, _named(options)), total=total, **options)


def _read_events(
    path: Path,
    *,
    event_column: str | Literal[False] | None,
    label: Label,
    rename: Mapping[str, str],
    named: list[str],
    alone: bool = False,
) -> Survey | Table:
    """A file's events, or its one table."""
    column = "event" if event_column is None else event_column or ""
    with reading(path):
        samples = read_contents(path, label, column).samples
        if isinstance(samples, xr.Dataset) and column in samples.dims:
            survey = split_events(samples if column == "event" else samples.rename({column: "event"}))
            return replace(survey, table=_renamed(survey.table, rename, named))
        columns = _renamed(columns_in(samples), rename, [*named, column])
        if column == event_column == "event" and column not in columns and has_blocks(columns):
            return split_cells(columns)
        if event_column or column in columns:
            return split_table(columns, column)
        table = as_table(columns)
        if event_column is None:
            _refuse_if_several(table, alone, has_axes=isinstance(samples, xr.Dataset) and "draw" in samples.dims)
        return table


def _refuse_if_several(table: Table, alone: bool, has_axes: bool) -> None:
    """Refuse to take for one event a table that looks like a survey."""
    one_event = "if the file is one event, pass event_column=False (--event-column '')."
    all_alike = alone and all(x.ndim > 1 for x in table.values()) and len({x.shape[:2] for x in table.values()}) == 1
    if not has_axes and has_blocks(table, longer_than=1 if all_alike else _LONGEST_VECTOR):
        shapes = {name: x.shape for name, x in table.items()}
        raise InputError(
            f"its arrays, of shapes {shapes}, may go by (event, sample). If so, pass event_column='event' "
            f"(--event-column), or the name of the array that names the events; {one_event}"
        )
    for name, x in table.items() if alone else ():
        is_label = x.dtype.kind in "OUS" or (x.dtype.kind in "iu" and (_IDENTIFIER.search(name) or _is_grouped(x)))
        if is_label and x.ndim == 1 and not counters({name: x}) and 1 < len(pd.unique(x.astype(str))) <= len(x) / 2:
            raise InputError(
                f"column {name!r} may name several events. If so, pass event_column={name!r} (--event-column); "
                + one_event
            )


def _is_grouped(numbers: np.ndarray) -> bool:
    """Whether each value's rows come together, and are many."""
    runs = 1 + int(np.count_nonzero(numbers[1:] != numbers[:-1]))
    return runs < len(numbers) / _LONGEST_VECTOR and runs == len(np.unique(numbers))


def _renamed(table: dict[str, Any], rename: Mapping[str, str], named: list[str]) -> dict[str, Any]:
    spelling = {name.casefold(): name for name in named if name not in table}
    names = distinct((rename.get(name) or spelling.get(name.casefold(), name) for name in table), "column")
    return dict(zip(names, table.values(), strict=True))


def _named(options: Mapping[str, Any]) -> list[str]:
    """The columns that the options name."""
    named = [name for key in ("prior", "log_prior", "weights") if isinstance(name := options.get(key), str)]
    return named + (list(prior) if isinstance(prior := options.get("prior"), Mapping) else [])
