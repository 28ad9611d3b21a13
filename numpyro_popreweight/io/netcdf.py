"""Saving and loading results."""

from pathlib import Path

import numpy as np
import xarray as xr

from ..errors import InputError
from ..inference_data import Fit, Result, container, groups_of
from .disk import PathLike, reading, replacing

FORMAT_VERSION = 2
_VERSION_ATTRIBUTE = "popreweight_format"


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
        xr.DataTree.from_dict({"/": _savable(root), **groups}).to_netcdf(temporary, engine="netcdf4")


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
