"""Population fits from other programs' files."""

import math
import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from ..catalog.tables import Table, as_table, is_numeric
from ..errors import InputError
from ..inference_data import Result, container, dataset_of, posterior_of
from .contents import Label, is_netcdf, read_contents
from .disk import Paths, list_files, reading
from .netcdf import load

_WEIGHT_COLUMNS = {"weights", "log_weight", "log_weights", "logwt"}
_ELEMENT = re.compile(r"(.+?)(?:\[(\d+(?:, ?\d+)*)\]|\.(\d+(?:\.\d+)*))")


def read_posterior(path: Paths, *, label: Label = None) -> Result:
    """Read a population's fit.

    It may be ArviZ netCDF, CmdStan CSV (without its warm-up), a bilby result, popsummary, flat HDF5, npz or a
    table of text. Columns such as ``w[0]`` or Stan's ``w.1`` become arrays.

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
        contents = read_contents(path, label)
        table = {name: x for name, x in as_table(contents.samples).items() if is_numeric(x)}
        for name in table:
            if name.casefold() in _WEIGHT_COLUMNS and table[name].ndim == 1 and np.ptp(table[name]) > 0:
                raise InputError(
                    f"its draws have unequal weights, in column {name!r}. Resample them to equal weights first."
                )
        size = len(next(iter(table.values()), ()))
        pinned = {
            n: x["kwargs"]["peak"]
            for n, x in contents.priors.items()
            if isinstance(x, dict) and "peak" in x.get("kwargs", ())
        }
        fixed = {
            name: np.full(size, x) for name, x in {**contents.scalars, **pinned}.items() if isinstance(x, int | float)
        }
        warmup = _stan_warmup(contents.comments, size)
        table = _gather_arrays({name: x[warmup:] for name, x in (fixed | table).items() if name != "draw"})
    chain = table.pop("chain", np.zeros(size - warmup))
    return [{name: x[chain == number] for name, x in table.items()} for number in np.unique(chain)]


def _stan_warmup(comments: Sequence[str], rows: int) -> int:
    """The number of warm-up rows that CmdStan's header says it saved."""
    settings = dict(re.findall(r"^#\s*(\w+)\s*=\s*(\S+)", "\n".join(reversed(comments)), re.MULTILINE))
    if "stan_version_major" not in settings:
        return 0
    if settings.get("method", "sample") != "sample":
        raise InputError(f"it comes from Stan's {settings['method']!r} method, not from sampling.")
    saved = settings.get("save_warmup") in ("1", "true") and settings.get("algorithm") != "fixed_param"
    warmup, draws = (
        math.ceil(int(settings.get(key, 0)) / int(settings.get("thin", 1))) for key in ("num_warmup", "num_samples")
    )
    if rows < warmup * saved + draws:
        raise InputError(f"it is cut short: it has {rows} rows, and its header promises {warmup * saved + draws}.")
    return warmup * saved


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
