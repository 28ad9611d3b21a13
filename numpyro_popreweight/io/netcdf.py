"""Saving and loading results."""

import os
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr

from ..errors import InputError
from ..inference_data import container, groups_of
from .disk import reading, replacing

FORMAT_VERSION = 1
_VERSION_ATTRIBUTE = "popreweight_format"


def save(idata: Any, path: str | os.PathLike[str]) -> None:
    """Write all groups to a netCDF file, which ArviZ also opens. An old file is replaced only on success."""
    groups = {name: _savable(dataset) for name, dataset in groups_of(idata).items()}
    root = xr.Dataset(attrs={**getattr(idata, "attrs", {}), _VERSION_ATTRIBUTE: FORMAT_VERSION})
    with replacing(path) as temporary:
        xr.DataTree.from_dict({"/": _savable(root), **groups}).to_netcdf(temporary, engine="netcdf4")


def load(path: str | os.PathLike[str]) -> Any:
    """Read a saved result, whole, as an InferenceData (ArviZ 0.x) or a DataTree (ArviZ 1.x)."""
    with reading(Path(path)):
        tree = read_tree(Path(path))
        return container(groups_of(tree), attrs=tree.attrs)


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


def _savable(dataset: xr.Dataset) -> xr.Dataset:
    """netCDF's attributes are numbers and text, so anything else becomes text."""
    dataset = dataset.drop_encoding()
    dataset.attrs = {
        name: value if np.asarray(value).dtype.kind in "iufU" else str(value) for name, value in dataset.attrs.items()
    }
    return dataset
