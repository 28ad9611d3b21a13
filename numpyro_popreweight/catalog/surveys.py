"""Many events in one table: by a column that names them, along a dimension, or as blocks by event and sample."""

import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from ..errors import InputError, listing
from .tables import Table, as_column, as_table, columns_along, distinct, is_numeric


@dataclass(frozen=True)
class Survey:
    """One table, in which each event's rows are together."""

    table: Table
    names: list[str]
    starts: np.ndarray
    sizes: np.ndarray

    def __iter__(self) -> Iterator[tuple[str, Table]]:
        """Each event's name, and views of its rows."""
        for name, start, size in zip(self.names, self.starts.tolist(), self.sizes.tolist(), strict=True):
            yield name, {column: x[start : start + size] for column, x in self.table.items()}


def split_events(dataset: xr.Dataset) -> Survey:
    """The events along a Dataset's ``event`` dimension."""
    if "event" not in dataset.dims:
        raise InputError(f"A Dataset of events needs an 'event' dimension; this one has {listing(dataset.dims)}.")
    per_event = [str(name) for name, x in dataset.items() if x.ndim <= 1]
    return split_blocks(columns_along(dataset, leading=("event",)), dataset["event"].values, per_event)


def split_blocks(arrays: Mapping[str, Any], names: Any = None, per_event: Sequence[str] = ()) -> Survey:
    """The events in arrays by (event, sample, ...), less the rows of NaN that pad the shorter ones.

    The arrays named in ``per_event`` may have one value for each event, which is repeated for its samples.
    """
    labelled = {name: x.transpose("event", ...) for name, x in arrays.items() if "event" in getattr(x, "dims", ())}
    blocks = {name: as_column(name, values) for name, values in {**arrays, **labelled}.items()}
    leading = {x.shape[:2] for name, x in blocks.items() if name not in per_event or x.ndim > 1}
    if len(leading) != 1 or len(shape := leading.pop()) < 2 or any(len(x) != shape[0] for x in blocks.values()):
        raise InputError(
            "Each array needs the same shape (event, sample, ...), but they have "
            f"{ {name: x.shape for name, x in blocks.items()} }. A value per event belongs in covariates=."
        )
    events, length = shape
    names = distinct(range(events) if names is None else np.ravel(names).tolist(), "event")
    if len(names) != events:
        raise InputError(f"There are {len(names)} names for {events} events. The arrays go by (event, sample, ...).")
    floats = [x for name, x in blocks.items() if x.dtype.kind == "f" and name not in per_event]
    sizes = np.full(events, length)
    if length and floats and all(np.isnan(x[:, -1]).any() for x in floats):
        filled = np.any([~np.isnan(x).reshape(events, length, -1).all(2) for x in floats], axis=0)
        sizes = (filled * np.arange(1, length + 1)).max(1)
    table = {
        name: x.repeat(length) if x.ndim == 1 else x.reshape(events * length, *x.shape[2:])
        for name, x in blocks.items()
    }
    return Survey(table, names, np.arange(events) * length, sizes)


def split_table(columns: dict[str, Any], column: str) -> Survey:
    """The events that a column names. Each has several rows, or else one row whose cells hold its samples."""
    if column not in columns:
        raise InputError(f"there is no column {column!r} to name the events. It has {listing(columns)}.")
    codes, names = _events_in(columns[column], column)
    others = {name: x for name, x in columns.items() if name != column}
    if len(names) == len(codes) and has_blocks(others):
        return split_cells(others, names)
    table = as_table(others | {column: codes})
    codes = table.pop(column)
    if (codes[1:] < codes[:-1]).any():
        order = np.argsort(codes, kind="stable")
        table = {name: x[order] for name, x in table.items()}
    sizes = np.bincount(codes, minlength=len(names))
    if names[-1].casefold() in ("total", "sum", "mean", "average") and sizes[-1] == 1:
        raise InputError(
            f"its last row, {names[-1]!r}, looks like a spreadsheet's summary and not an event. Delete it."
        )
    return Survey(table, names, np.cumsum(sizes) - sizes, sizes)


def split_cells(columns: dict[str, Any], names: Any = None) -> Survey:
    """The events in a table with a row for each, whose cells hold its samples."""
    table = {name: as_column(name, x) for name, x in columns.items()}
    per_event = [name for name, x in table.items() if x.ndim == 1]
    return split_blocks({n: x for n, x in table.items() if x.ndim > 1 or is_numeric(x)}, names, per_event)


def has_blocks(columns: Mapping[str, Any], longer_than: int = 0) -> bool:
    """Whether the first row of some column is an array, and a long one."""
    return any(np.shape(np.asarray(x[:1])[0])[:1] > (longer_than,) for x in columns.values() if len(x))


def _events_in(labels: Any, column: str) -> tuple[np.ndarray, list[str]]:
    """Each row's event as a number, and the events' names. Spellings that look the same are one name."""
    if isinstance(labels, pd.Series):
        codes, found = pd.factorize(labels)
    else:  # Text in NumPy is slow to hash, so only the first of each run is.
        labels = as_column(column, labels)
        firsts = np.flatnonzero(np.append(True, labels[1:] != labels[:-1]))
        codes, found = pd.factorize(labels[firsts])
        codes = codes.repeat(np.diff(firsts, append=len(labels)))
    spelled = np.array([(x.decode() if isinstance(x, bytes) else str(x)).strip() for x in found.tolist()] + [""])
    if (unnamed := (spelled == "")[codes]).any():
        raise InputError(f"column {column!r} is empty in data row {unnamed.argmax() + 1}. Every row needs its event.")
    merged, alike = pd.factorize(np.array([unicodedata.normalize("NFC", x) for x in spelled[:-1].tolist()], object))
    names = spelled[np.unique(merged, return_index=True)[1]]
    if (twins := pd.Index(alike).str.casefold().duplicated(keep=False)).any():
        raise InputError(
            f"the events {listing(names[twins])} differ only in letter case. Spell each one way, or rename them."
        )
    return merged[codes], names.tolist()
