"""A table of samples with the prior that they were drawn under, and an event, which has one."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np

from ..errors import InputError, about, case_hint, listing
from ..numerics.dependence import redundancy
from .priors import Prior
from .tables import Table, as_table, is_numeric, numeric_column, refuse_rows

_NETCDF_NAME = re.compile(r"[\w\x80-\U0010ffff][^/\x00-\x1f\x7f]*(?<! )")


class Form(NamedTuple):
    """The shape and type of one row of a column."""

    shape: tuple[int, ...]
    dtype: np.dtype


class Samples(NamedTuple):
    """What the weights are made from."""

    table: Table
    columns: Table
    """The columns that the density reads. Rows of no weight hold another row's values, which cannot do harm."""
    own_weights: np.ndarray
    log_base: np.ndarray
    """``log(own_weights / prior)``. Adding the population's log density gives the log weight."""

    def matrix(self, names: Sequence[str]) -> np.ndarray:
        """These columns by number and row, with zeros in the rows of no weight."""
        columns = [self.table[name].reshape(len(self.log_base), -1).T for name in names]
        return np.where(self.own_weights > 0, np.vstack(columns, dtype=float), 0)

    def redundancy(self, names: Sequence[str]) -> float:
        """How many of the rows are worth one independent sample of these columns."""
        others = [x for name, x in self.table.items() if name not in names and is_numeric(x) and x.ndim == 1]
        return redundancy(self.matrix(names), self.own_weights, others)


@dataclass(frozen=True)
class SampleTable:
    """A description of a table, and the table itself or the way to load it."""

    label: str
    """How messages name it."""
    held: Table | None
    load: Callable[[], Any] | None
    size: int
    forms: dict[str, Form]
    """The numeric columns, other than the prior and the weights."""
    prior: Prior
    weights: str | None

    @classmethod
    def describe(cls, label: str, source: Any, prior: Prior, weights: str | None, **fields: Any) -> Self:
        """Read and check a table, or a function that loads one."""
        with about(label):
            table = as_table(source() if callable(source) else source)
            forms = {
                column: Form(x.shape[1:], x.dtype)
                for column, x in table.items()
                if is_numeric(x) and column not in (*prior.columns, weights)
            }
            if unsavable := [column for column in forms if not _NETCDF_NAME.fullmatch(column)]:
                raise InputError(
                    f"netCDF cannot store a column named {listing(unsavable)}. Rename it, without '/', "
                    "a leading symbol or a trailing space."
                )
            load, size = source if callable(source) else None, len(next(iter(table.values())))
            described = cls(label, table, load, size, forms, prior, weights, **fields)
            own_weights = described.own_weights(table)
            if prior.columns:
                _log_prior(prior, table, (), own_weights)
        return described

    def table(self) -> Table:
        """All the columns, loaded now if they are not held."""
        if self.held is not None or self.load is None:
            return self.held or {}
        with about(self.label):
            table = as_table(self.load())
            if any(len(table.get(column, ())) != self.size for column in self.forms):
                raise InputError("its table has changed since the catalog was made. Make the catalog again.")
        return table

    def own_weights(self, table: Table) -> np.ndarray:
        """The samples' weights before any reweighting. They sum to one."""
        if self.weights is None:
            return np.full(self.size, 1 / self.size)
        weights = numeric_column(table, self.weights, "the weights")
        refuse_rows(
            ~np.isfinite(weights) | (weights < 0),
            f"the weights column {self.weights!r} is negative, NaN or infinite",
            "If it holds log weights, exponentiate it.",
        )
        if not weights.any():
            raise InputError(f"the weights column {self.weights!r} is zero in every row.")
        return weights / weights.sum()

    def samples(
        self,
        parameters: Sequence[str],
        dtypes: Mapping[str, np.dtype],
        prior: Prior | None = None,
        adjust: Callable[[Table], Table] = dict,
    ) -> Samples:
        """Prepare for a density in ``parameters`` that reads the columns in ``dtypes``.

        ``prior`` is a quicker form of the table's own. The weights are computed from ``adjust(table)``.
        """
        table = self.table()
        with about(self.label):
            if missing := [name for name in {*parameters, *dtypes} if name not in self.forms]:
                raise InputError(
                    f"the population needs the numeric column {listing(missing)}, but there is only "
                    f"{listing(self.forms)}.{case_hint(missing, self.forms)}"
                )
            own_weights = self.own_weights(table)
            live = own_weights > 0
            rows = slice(None) if live.all() else np.where(live, np.arange(self.size), live.argmax())
            for name in {*parameters, *dtypes}:
                bad = ~np.isfinite(table[name][rows])
                refuse_rows(bad, f"column {name!r} is NaN or infinite", "Drop or mend those rows.")
            adjusted = adjust(table)
            log_prior = _log_prior(prior or self.prior, adjusted, parameters, own_weights)
        columns = {name: adjusted[name][rows].astype(dtype, copy=False) for name, dtype in dtypes.items()}
        with np.errstate(divide="ignore"):
            return Samples(table, columns, own_weights, np.log(own_weights) - log_prior)


@dataclass(frozen=True)
class Event(SampleTable):
    """One measured object."""

    name: str
    covariates: dict[str, np.ndarray]

    @classmethod
    def named(
        cls, name: str, source: Any, prior: Prior, weights: str | None, covariates: dict[str, np.ndarray]
    ) -> Self:
        """Read and check an event's table, or a function that loads it."""
        return cls.describe(f"Event {name!r}", source, prior, weights, name=name, covariates=covariates)


def _log_prior(prior: Prior, table: Table, parameters: Sequence[str], own_weights: np.ndarray) -> np.ndarray:
    log_prior = np.where(own_weights > 0, prior.log_density(table, parameters), 0)
    refuse_rows(
        log_prior == -np.inf,
        f"the default prior ({prior!r}) is zero",
        "Samples cannot come from where their prior is zero: check its bounds, its units and the event.",
    )
    refuse_rows(
        ~np.isfinite(log_prior),
        f"the default prior ({prior!r}) is negative, NaN or infinite",
        "A logarithm belongs in log_prior=. A density such as Beta(0.5, 0.5) is infinite at a sample on its bound.",
    )
    return log_prior
