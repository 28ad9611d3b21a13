"""Saving and loading results."""

import json
import re
from collections.abc import Hashable, Iterator, Mapping
from pathlib import Path
from typing import Any

import netCDF4
import numpy as np
import pandas as pd
import xarray as xr

from ..errors import InputError
from ..inference_data import Fit, Groups, Result, as_tree, container, groups_of
from .disk import PathLike, reading, replacing

FORMAT_VERSION = 2
_VERSION_ATTRIBUTE, _NAMES_ATTRIBUTE = "popreweight_format", "popreweight_names"
_UNSAVABLE = re.compile(r"^(?=[^\w\x80-\U0010ffff]|$)|[/\x00-\x1f\x7f]|(?<= )$")


def save(idata: Fit, path: PathLike) -> None:
    """Write all groups to a netCDF file, which ArviZ also opens.

    Parameters
    ----------
    idata
        A result, or any form of fit that `reweight` takes.
    path
        The file to write. An old one is replaced only on success.

    Examples
    --------
    >>> import numpyro_popreweight as pr
    >>> problem = pr.toy.NormalNormal(num_events=3)
    >>> catalog = pr.Catalog(problem.events, log_prior="log_prior")
    >>> idata = pr.reweight(problem.hyperposterior(), problem.model, catalog)
    >>> pr.save(idata, "result.nc")
    >>> pr.summary(pr.load("result.nc"), catalog).equals(pr.summary(idata, catalog))
    True
    """
    groups = {name: _savable(dataset) for name, dataset in groups_of(idata).items()}
    root = xr.Dataset(attrs={**getattr(idata, "attrs", {}), _VERSION_ATTRIBUTE: FORMAT_VERSION})
    with replacing(path) as temporary:
        as_tree(_savable(root), groups).to_netcdf(temporary, engine="netcdf4", auto_complex=True)


def load(path: PathLike) -> Result:
    """Read a saved result, whole.

    Parameters
    ----------
    path
        A netCDF file, from `save` or from ArviZ.

    Returns
    -------
    InferenceData or DataTree
        The first under ArviZ 0.x, the second under 1.x.

    Examples
    --------
    >>> import numpyro_popreweight as pr
    >>> pr.save({"mu": [0.1, 0.3, 0.2]}, "fit.nc")
    >>> pr.load("fit.nc")["posterior"]["mu"].values.tolist()
    [[0.1, 0.3, 0.2]]
    """
    with reading(Path(path)):
        tree = read_tree(Path(path))
        return container(groups_in(tree), attrs=tree.attrs)


def read_tree(path: Path) -> xr.DataTree:
    """Read a netCDF file into memory and close it."""
    with path.open("rb") as file:
        classic = file.read(3) == b"CDF"
    if classic:  # The netCDF library would read its missing end as zeros.
        tree = xr.DataTree(xr.load_dataset(path, engine="scipy"))
    else:  # Given the path, xarray would reuse a handle that it still has on a file which was since replaced.
        with netCDF4.Dataset(path, auto_complex=True) as root:
            tree = xr.DataTree.from_dict(dict(_loaded(root)))
    if tree.attrs.get(_VERSION_ATTRIBUTE, 0) > FORMAT_VERSION:
        raise InputError(
            f"it has format {tree.attrs[_VERSION_ATTRIBUTE]}, and this version reads up to {FORMAT_VERSION}. "
            "Upgrade numpyro-popreweight."
        )
    return tree


def _loaded(group: netCDF4.Dataset) -> Iterator[tuple[str, xr.Dataset]]:
    dataset = xr.open_dataset(xr.backends.NetCDF4DataStore(group)).load()
    dataset.set_close(None)
    yield group.path, dataset
    for child in group.groups.values():
        yield from _loaded(child)


def groups_in(tree: xr.DataTree) -> Groups:
    """A file's groups, with the names that netCDF could not hold put back."""
    groups = groups_of(tree)
    return {name: x.rename(json.loads(x.attrs.pop(_NAMES_ATTRIBUTE, "{}"))) for name, x in groups.items()}


def _savable(dataset: xr.Dataset) -> xr.Dataset:
    """netCDF holds numbers, times and text, under names that do not start with a symbol."""
    dataset = dataset.reset_index([dim for dim in dataset.dims if isinstance(dataset.indexes.get(dim), pd.MultiIndex)])
    variables = {name: (x.dims, _storable(x), _plain(x.attrs)) for name, x in dataset.variables.items()}
    names = {name: _legal(name) for name in (*dataset.variables, *dataset.dims) if _legal(name) != name}
    record = {_NAMES_ATTRIBUTE: json.dumps({new: str(old) for old, new in names.items()})} if names else {}
    return xr.Dataset(variables, attrs=_plain(dataset.attrs) | record).set_coords(list(dataset.coords)).rename(names)


def _storable(variable: xr.Variable) -> np.ndarray:
    values = np.asarray(variable)
    if values.dtype == np.float16:
        return values.astype(np.float32)
    return values.astype(str) if values.dtype == object else values


def _legal(name: Hashable) -> str:
    return _UNSAVABLE.sub("_", str(name))


def _plain(attrs: Mapping[Any, Any]) -> dict[str, Any]:
    """Attributes with anything but numbers and text, alone or in a list, turned into text."""

    def is_number(x: Any) -> bool:
        return isinstance(x, float | np.integer | np.floating) or (type(x) is int and abs(x) < 2**63)

    plain = {}
    for name, value in attrs.items():
        items = list(np.atleast_1d(value)) if isinstance(value, np.ndarray) else value
        items = items if isinstance(items, list | tuple) else [items]
        is_plain = all(isinstance(x, str) for x in items) or all(map(is_number, items))
        reads_as_dates = name == "units" and " since " in str(value)
        plain["original_units" if reads_as_dates else _legal(name)] = value if is_plain else str(value)
    return plain
