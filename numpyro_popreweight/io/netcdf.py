"""Saving and loading results."""

import json
import re
from collections.abc import Hashable, Mapping
from pathlib import Path
from typing import Any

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
        as_tree(_savable(root), groups).to_netcdf(temporary, engine="netcdf4")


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
    # The netCDF library would read the missing end of a classic file as zeros.
    tree = xr.DataTree(xr.load_dataset(path, engine="scipy")) if classic else xr.load_datatree(path, engine="netcdf4")
    if tree.attrs.get(_VERSION_ATTRIBUTE, 0) > FORMAT_VERSION:
        raise InputError(
            f"it has format {tree.attrs[_VERSION_ATTRIBUTE]}, and this version reads up to {FORMAT_VERSION}. "
            "Upgrade numpyro-popreweight."
        )
    return tree


def groups_in(tree: xr.DataTree) -> Groups:
    """A file's groups, with the names that netCDF could not hold put back."""
    groups = groups_of(tree)
    return {name: x.rename(json.loads(x.attrs.pop(_NAMES_ATTRIBUTE, "{}"))) for name, x in groups.items()}


def _savable(dataset: xr.Dataset) -> xr.Dataset:
    """netCDF holds numbers, times and text, under names that do not start with a symbol."""
    dataset = dataset.reset_index([dim for dim in dataset.dims if isinstance(dataset.indexes.get(dim), pd.MultiIndex)])
    variables = {
        name: (x.dims, np.asarray(x).astype(str) if x.dtype.kind == "O" else x.data, _plain(x.attrs))
        for name, x in dataset.variables.items()
    }
    names = {name: _legal(name) for name in (*dataset.variables, *dataset.dims) if _legal(name) != name}
    record = {_NAMES_ATTRIBUTE: json.dumps({new: str(old) for old, new in names.items()})} if names else {}
    return xr.Dataset(variables, attrs=_plain(dataset.attrs) | record).set_coords(list(dataset.coords)).rename(names)


def _legal(name: Hashable) -> str:
    return _UNSAVABLE.sub("_", str(name))


def _plain(attrs: Mapping[Any, Any]) -> dict[str, Any]:
    """Attributes with anything but numbers and text, alone or in a list, turned into text."""

    def is_plain(value: Any) -> bool:
        items = list(np.atleast_1d(value)) if isinstance(value, np.ndarray) else value
        items = items if isinstance(items, list | tuple) else [items]
        return all(isinstance(x, str) for x in items) or all(
            type(x) in (int, float) or isinstance(x, np.integer | np.floating) for x in items
        )

    return {_legal(name): value if is_plain(value) else str(value) for name, value in attrs.items()}
