"""The tables that a file holds, whichever program wrote it."""

import gzip
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import h5py
import numpy as np
import pandas as pd
import xarray as xr

from ..bookkeeping import named_like_weights
from ..catalog.tables import Table, as_table, columns_in, distinct
from ..errors import InputError, listing, require
from ..inference_data import dataset_of, with_weights
from .disk import HDF5_SUFFIXES
from .header import MISSING
from .netcdf import groups_in, read_tree
from .stan import warm_up_rows
from .text import as_numbers, read_text

Label = str | Sequence[str] | None


class Contents(NamedTuple):
    """A file's samples, and what it says about them."""

    samples: Mapping[str, Any] | xr.Dataset
    """Anything that `as_table` reads."""
    label: str = ""
    priors: Mapping[str, Any] = {}
    """By parameter: bilby's description, as a dict or as text."""
    scalars: Mapping[str, Any] = {}


def read_contents(path: Path, label: Label = None, label_column: str | None = None, usual_label: str = "") -> Contents:
    """Read a file by its extension. ``label_column`` is left as text.

    ``label`` chooses among several analyses: the first one that the file has. With none, ``usual_label`` does.
    """
    suffix = Path(path.name.removesuffix(".gz")).suffix.lower()
    if is_netcdf(path):
        tree = read_tree(path)
        is_fit = "posterior" in tree.children
        return Contents(with_weights(groups_in(tree)) if is_fit else _with_event_dimension(tree.to_dataset()))
    if suffix in HDF5_SUFFIXES:
        with h5py.File(path) as file:
            return _from_tree(file, label, usual_label)
    if suffix == ".json":
        return _from_json(path, label, label_column, usual_label)
    if suffix in (".npz", ".npy"):
        arrays = np.load(path, allow_pickle=False)
        if isinstance(arrays, np.ndarray):
            return Contents(columns_in(arrays))
        with arrays:
            return _from_tree(dict(arrays), label, usual_label)
    if suffix in (".parquet", ".pq"):
        frame = require("pyarrow.parquet", "parquet").read_table(path).to_pandas()
        return Contents(columns_in(frame.reset_index() if any(frame.index.names) else frame))
    if suffix in (".fits", ".fit", ".fts"):
        return _from_fits(path, label)
    if suffix in (".xlsx", ".xls", ".ods"):
        raise InputError(f"{suffix} files are not read. Save it as CSV.")
    columns, comments = read_text(path, label_column)
    warm_up = warm_up_rows(comments, len(next(iter(columns.values()))))
    return Contents({name: x[warm_up:] for name, x in columns.items()})


def _from_json(path: Path, label: Label, label_column: str | None, usual_label: str) -> Contents:
    with (gzip.open if path.suffix == ".gz" else open)(path, "rt", encoding="utf-8-sig") as file:
        tree = json.load(file)
    if isinstance(tree, dict) and {"schema", "data"} <= tree.keys():  # pandas, by table
        tree = tree["data"]
    elif isinstance(tree, dict) and all(isinstance(x, dict) and "".join(x).isdigit() for x in tree.values()):
        tree = pd.DataFrame(tree).to_dict("list")  # pandas, by column and row number
    if isinstance(tree, list) and tree and all(isinstance(row, dict) for row in tree):
        tree = pd.DataFrame(tree).to_dict("list")
    if not isinstance(tree, dict):
        raise InputError("JSON must be a sampler's result, a list for each column or an object for each row.")
    if "posterior" in tree and tree.keys() & {"posterior_attrs", "dims"}:  # ArviZ
        return Contents(dataset_of(tree["posterior"]))
    contents = _from_tree(tree, label, usual_label)
    columns = columns_in(contents.samples)
    for name, x in columns.items():
        if x.dtype.kind in "OU" and x.ndim == 1 and name.casefold() != (label_column or "").casefold():
            cells = pd.Series(x, dtype=object)
            columns[name] = as_numbers(name, cells.mask(cells.isin(MISSING)))
    return contents._replace(samples=columns)


def _from_fits(path: Path, label: Label) -> Contents:
    fits, table = require("astropy.io.fits", "fits"), require("astropy.table", "fits")
    with fits.open(path, memmap=False, character_as_bytes=True) as file:
        tables = [unit for unit in file if isinstance(unit, fits.BinTableHDU | fits.TableHDU)]
        if not tables:
            raise InputError("it holds no table.")
        names = distinct((unit.name or file.index(unit) for unit in tables), "table")
        label = _choose(names, label, "")
        try:
            return Contents(columns_in(table.Table.read(tables[names.index(label)], unit_parse_strict="silent")), label)
        except TypeError as error:  # As astropy reports a file that is cut short.
            raise EOFError(error) from error


def is_netcdf(path: Path) -> bool:
    """Whether xarray should read it. ArviZ files are often named ``.h5``."""
    if path.suffix.lower() in HDF5_SUFFIXES[:3] and h5py.is_hdf5(path):
        with h5py.File(path) as file:
            return "_NCProperties" in file.attrs
    return path.suffix.lower() in HDF5_SUFFIXES


def _with_event_dimension(dataset: xr.Dataset) -> xr.Dataset:
    """Turn a variable per event, with named parameters along one dimension, into a variable per parameter."""
    dims = [dim for dim in ("param", "parameter") if dim in dataset.coords and dataset[dim].dtype.kind in "OUS"]
    return dataset.to_dataarray("event").to_dataset(dims[0]) if dims and "event" not in dataset.dims else dataset


def _from_tree(tree: Any, label: Label, usual_label: str) -> Contents:
    """Find the samples in an HDF5 file or its like in nested dicts."""
    posterior = tree.get("posterior")
    if isinstance(posterior, Mapping):
        if "hyperparameter_samples" in posterior:  # popsummary
            return Contents(_named_columns(tree.attrs["hyperparameters"], posterior["hyperparameter_samples"]))
        priors = tree.get("priors", {})  # bilby
        priors = json.loads(priors[()]) if isinstance(priors, h5py.Dataset) else priors
        contents = _columns(posterior.get("content", posterior))
        return contents._replace(samples=_weights_in(tree) | columns_in(contents.samples), priors=priors or {})
    if analyses := _analyses(tree):
        label = _choose(list(analyses), label, usual_label)
        stored = tree[label].get("priors", {}).get("analytic", {}) if isinstance(tree.get(label), Mapping) else {}
        parts = [_one_table(part) for part in analyses[label]]
        table = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
        table = _weights_in(tree) | _weights_in(tree.get(label)) | table
        return Contents(table, label, {name: _text(np.ravel(value)[0]) for name, value in stored.items()})
    return _columns(tree)


def _weights_in(group: Any) -> Table:
    """Weights that lie beside a table, not in it."""
    nodes = group.items() if isinstance(group, Mapping) else ()
    arrays = {
        name: np.asarray(x)
        for name, x in nodes
        if named_like_weights({name: np.ones(1)}) and not isinstance(x, Mapping)
    }
    return {name: arrays[name] for name in named_like_weights(arrays)}


def _analyses(tree: Any) -> dict[str, list[Any]]:
    """Each labelled analysis, as its chains: PESummary's two nestings, or tables at the root, other than a prior's."""
    found = {}
    for name, node in tree.items():
        if _is_table(node) and not name.endswith("prior"):
            found[name] = [node]
        elif isinstance(node, Mapping) and name == "posterior_samples":
            found |= {label: [samples] for label, samples in node.items()}
        elif isinstance(node, Mapping) and "posterior_samples" in node:
            found[name] = [node["posterior_samples"]]
        elif isinstance(node, Mapping) and "mcmc_chains" in node:
            found[name] = list(node["mcmc_chains"].values())
    return found


def _choose(labels: list[str], wanted: Label, usual: str) -> str:
    if wanted is None and (len(labels) == 1 or usual in labels):
        return labels[0] if len(labels) == 1 else usual
    present = [label for label in ([wanted] if isinstance(wanted, str) else wanted or ()) if label in labels]
    if not present:
        raise InputError(f"it holds the analyses {listing(labels)}. Choose one with label= (--label); got {wanted!r}.")
    return present[0]


def _is_table(node: Any) -> bool:
    return (
        "parameter_names" in node if isinstance(node, Mapping) else bool(getattr(getattr(node, "dtype", 0), "names", 0))
    )


def _one_table(node: Any) -> Table:
    return _named_columns(node["parameter_names"], node["samples"]) if isinstance(node, Mapping) else as_table(node[()])


def _named_columns(names: Any, rows: Any) -> Table:
    return as_table(dict(zip(map(_text, names), np.asarray(rows).T, strict=True)))


def _columns(group: Mapping[str, Any]) -> Contents:
    """A group of arrays. Single values are not columns."""
    arrays = {name: np.asarray(node) for name, node in group.items() if not isinstance(node, Mapping)}
    longest = max((len(x) for x in arrays.values() if x.ndim), default=0)
    if not longest:
        raise InputError(f"it holds no samples in a known layout. It has {listing(group)}.")
    scalars = {name: x.item() for name, x in arrays.items() if x.size == 1 and (longest > 1 or not x.ndim)}
    return Contents({name: x for name, x in arrays.items() if name not in scalars}, scalars=scalars)


def _text(value: Any) -> str:
    return value.decode() if isinstance(value, bytes) else str(value)
