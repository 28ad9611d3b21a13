"""Population fits from other programs' files."""

import math
import re
from collections import defaultdict
from pathlib import Path

import numpy as np
import pandas as pd
import xarray as xr

from ..bookkeeping import chain_column, counters, refuse_if_by_chain
from ..catalog.tables import Table, as_table, is_numeric
from ..errors import InputError
from ..inference_data import Result, container, dataset_of, posterior_of
from .contents import Label, is_netcdf, read_contents
from .disk import Paths, list_files, reading
from .netcdf import load

_ELEMENT = re.compile(r"(.+?)(?:\[(\d+(?:, ?\d+)*)\]|\.(\d+(?:\.\d+)*))")


def read_posterior(path: Paths, *, label: Label = None) -> Result:
    """Read a population's fit.

    It may be ArviZ's netCDF or JSON, Stan's CSV, a bilby result, popsummary, or any table that `read_catalog` reads.
    Warm-up is dropped, and a chain column splits the chains. Columns such as ``w[0]`` or Stan's ``w.1`` become arrays.
    A column of weights stays a variable, which `reweight` resamples by.

    Parameters
    ----------
    path
        A file. Several files, a folder or a pattern are the chains of one fit.
    label
        As in `read_catalog`.

    Returns
    -------
    InferenceData or DataTree
        The first under ArviZ 0.x, the second under 1.x.

    Examples
    --------
    >>> import pandas as pd, numpyro_popreweight as pr
    >>> draws = pd.DataFrame({"mu": [0.1, 0.3, 0.2], "w.1": [0.6, 0.7, 0.5], "w.2": [0.4, 0.3, 0.5]})
    >>> draws.to_csv("fit.csv", index=False)
    >>> {name: x.shape for name, x in pr.read_posterior("fit.csv")["posterior"].items()}
    {'mu': (1, 3), 'w': (1, 3, 2)}
    """
    files = list_files(path)
    with reading(files[0]):
        if len(files) == 1 and is_netcdf(files[0]):
            idata = load(files[0])
            posterior_of(idata)
            return idata
    chains = [chain for file in files for chain in _read_chains(file, label)]
    if len({tuple((name, x.shape) for name, x in chain.items()) for chain in chains}) > 1:
        raise InputError(f"The chains in {', '.join(map(str, files))} differ in length or in their columns.")
    draws = {name: np.stack([chain[name] for chain in chains]) for name in chains[0]}
    stats = {name: draws.pop(name) for name in list(draws) if name.endswith("__")}
    return container(
        {"posterior": dataset_of(draws), "sample_stats": dataset_of({n[:-2]: x for n, x in stats.items()})}
    )


def _read_chains(path: Path, label: Label) -> list[Table]:
    with reading(path):
        samples, _, priors, scalars = read_contents(path, label)
        table = as_table(samples)
        size = len(next(iter(table.values())))
        if isinstance(samples, xr.Dataset) and "chain" in samples.dims:
            table["chain"] = np.arange(size) * samples.sizes["chain"] // size
        refuse_if_by_chain(table)
        chain = table[name] if (name := chain_column(table)) else np.zeros(size)
        pinned = {
            n: x["kwargs"]["peak"] for n, x in priors.items() if isinstance(x, dict) and "peak" in x.get("kwargs", ())
        }
        fixed = {name: np.full(size, x) for name, x in {**scalars, **pinned}.items() if isinstance(x, int | float)}
        numbering = counters(table)
        table = _gather_arrays({n: x for n, x in (fixed | table).items() if is_numeric(x) and n not in numbering})
        numbers, chains = pd.factorize(chain, sort=True, use_na_sentinel=False)
    return [{name: x[numbers == number] for name, x in table.items()} for number in range(len(chains))]


def _gather_arrays(table: Table) -> Table:
    gathered, elements = {}, defaultdict(dict)  # type: ignore[var-annotated]
    for name, column in table.items():
        if (match := _ELEMENT.fullmatch(name)) and match[1] not in table:
            elements[match[1]][tuple(map(int, re.findall(r"\d+", match[2] or match[3])))] = name
        else:
            gathered[name] = column
    for stem, names in elements.items():
        shape = tuple(len(set(axis)) for axis in zip(*names, strict=False))
        if math.prod(shape) == len(names) and min(min(names)) <= 1:
            gathered[stem] = np.stack([table[names[at]] for at in sorted(names)], -1).reshape(-1, *shape)
        else:
            gathered |= {name: table[name] for name in names.values()}
    return gathered
