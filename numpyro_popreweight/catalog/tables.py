"""Users' many kinds of table, as one dict of NumPy arrays with a row per sample."""

from collections import Counter
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from ..bookkeeping import without_warm_up
from ..errors import InputError, case_hint, listing
from ..inference_data import groups_of, is_fit, posterior_of, with_weights

Table = dict[str, np.ndarray]


def as_table(source: Any) -> Table:
    """Read any table that `Catalog` takes, less its warm-up."""
    table = {name: as_column(name, values) for name, values in columns_in(source).items()}
    lengths = {name: len(column) for name, column in table.items()}
    if len(set(lengths.values())) > 1:
        raise InputError(f"its columns differ in length: {lengths}. Each needs one row per sample, on its first axis.")
    if not any(lengths.values()):
        raise InputError("it has no samples. Leave it out, or check what it was read from.")
    return without_warm_up(table)


def columns_in(source: Any) -> dict[str, Any]:
    """A table's columns by name, each still in its own library's form."""
    if is_fit(source) or isinstance(source, xr.DataArray):
        source = with_weights(groups_of(source) | {"posterior": posterior_of(source)})
    if isinstance(source, xr.Dataset):
        return columns_along(source)
    if hasattr(source, "colnames"):  # astropy
        source = {name: source[name] for name in source.colnames}
    elif isinstance(source, np.ndarray) and source.dtype.names:
        source = {name: source[name] for name in source.dtype.names}
    elif hasattr(source, "to_pandas"):  # Arrow and Polars
        source = source.to_pandas()
    if not isinstance(source, Mapping | pd.DataFrame):
        raise InputError(
            f"a {type(source).__name__} is not a table. Name its columns, as in {{'theta': samples}}, or pass a "
            "DataFrame, an astropy Table, a structured array, a Dataset, an InferenceData or an MCMC."
        )
    return dict(zip(distinct(source.keys(), "column"), (values for _, values in source.items()), strict=True))


def distinct(names: Iterable[Any], noun: str) -> list[str]:
    """Names as text, with an error if any is repeated."""
    texts = [name.decode() if isinstance(name, bytes) else str(name) for name in names]
    if repeated := [name for name, count in Counter(texts).items() if count > 1]:
        raise InputError(f"More than one {noun} is named {listing(repeated)}. Give each a name of its own.")
    return texts


def is_numeric(column: Any) -> bool:
    """Whether an array holds real numbers or booleans."""
    return column.dtype.kind in "biuf"


def numeric_column(table: Table, name: str, role: str) -> np.ndarray:
    """A column of one number per row, in float64. ``role`` says in errors what it was wanted for."""
    if name not in table:
        raise InputError(
            f"there is no column {name!r} for {role}. The columns are {listing(table)}.{case_hint([name], table)}"
        )
    if not is_numeric(table[name]) or table[name].ndim > 1:
        raise InputError(f"column {name!r}, for {role}, must hold one number per row; it starts {table[name][:3]}.")
    return table[name].astype(float)


def components(name: str, shape: tuple[int, ...]) -> list[str]:
    """A label for each number in a row: ``"x"``, or ``"v[0]"``, ``"v[1]"`` and so on."""
    return [f"{name}[{', '.join(map(str, at))}]" if at else name for at in np.ndindex(shape)]


def refuse_rows(bad: np.ndarray, problem: str, advice: str) -> None:
    """Raise an error that names the first bad row, if there is one."""
    if bad.any():
        rows = np.flatnonzero(bad.reshape(len(bad), -1).any(1))
        raise InputError(f"{problem} in {len(rows)} of {len(bad)} rows, first in row {rows[0]}. {advice}")


def columns_along(dataset: xr.Dataset, leading: tuple[str, ...] = ()) -> Table:
    """Each variable by the ``leading`` dimensions and then by sample."""
    dims = [dim for dim in dataset.dims if dim not in leading]
    sample_dims: list[Any] = [dim for dim in ("chain", "draw") if dim in dims] or [d for d in dims if d == "sample"]
    if not sample_dims:
        firsts = {next((d for d in x.dims if d not in leading), None) for x in dataset.values()} - {None}
        if len(firsts) != 1:
            raise InputError(f"The samples' dimension is unclear among {listing(dims)}. Rename it to 'sample'.")
        sample_dims = list(firsts)
    sizes = {dim: dataset.sizes[dim] for dim in (*leading, *sample_dims)}
    columns = {}
    for name, array in dataset.items():
        values = array.variable.set_dims({**sizes, **array.sizes}).transpose(*sizes, ...).values
        rows = int(np.prod(values.shape[len(leading) : len(sizes)]))
        columns[str(name)] = values.reshape(*values.shape[: len(leading)], rows, *values.shape[len(sizes) :])
    return columns


def as_column(name: str, values: Any) -> np.ndarray:
    """An array with NaN for any missing number."""
    if np.ma.is_masked(values):
        values = values.astype(float).filled(np.nan) if is_numeric(values) else values.filled("")
    try:
        column = np.asarray(values)
    except ValueError as error:
        raise InputError(f"the rows of column {name!r} differ in shape.") from error
    if not column.ndim:
        raise InputError(f"column {name!r} is a single value. A value per event belongs in covariates=.")
    if column.dtype == object and column.size and isinstance(column.flat[0], np.ndarray | list):
        with suppress(ValueError):  # Cells of unequal length are left as they are.
            column = np.stack(list(column))
    if column.dtype == object and pd.api.types.infer_dtype(column.ravel()) in _NUMBERS:
        column = np.where(pd.isna(column), np.nan, column).astype(float)
    # netCDF has no half or extended precision, and JAX no foreign byte order.
    width = {"f2": "f4", "f16": "f8"}.get(column.dtype.str[1:])
    return column.astype(width or column.dtype.newbyteorder("="), copy=False) if is_numeric(column) else column


_NUMBERS = ("floating", "integer", "mixed-integer-float", "boolean", "decimal")
