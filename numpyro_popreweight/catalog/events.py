"""A table of samples with the prior that they were drawn under, and an event, which has one."""

import zlib
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple, Self

import numpy as np

from ..bookkeeping import named_like_weights, sample_weights, weight_column
from ..errors import InputError, about, case_hint, listing
from ..numerics.dependence import redundancy
from .priors import Prior
from .surveys import Survey
from .tables import Table, as_table, is_numeric, numeric_column, refuse_rows

Weights = str | Literal[False] | None
"""The column of a table's own weights; False if it has none; or None to go by the columns' names."""
_ADVICE = "Name the weights with weights= (--weights-column), or pass weights=False (--weights-column '') for none."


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
        floats = [x for name, x in self.table.items() if name not in names and x.dtype.kind == "f" and x.ndim == 1]
        others = [x for x in floats if (x != np.floor(x)).any()]  # A counter rises along a chain too.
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
    may_be_weights: tuple[str, ...]
    """Columns that are named like weights. Only a model can tell whether they are: see `settled`."""

    @classmethod
    def describe(cls, label: str, source: Any, prior: Prior, weights: Weights, **fields: Any) -> Self:
        """Read and check a table, or a function that loads one."""
        if weights is not False and not isinstance(weights, str | None):
            raise InputError("weights= takes the name of a column, or False. Put the weights in the table.")
        with about(label):
            table = as_table(source() if callable(source) else source)
            forms = {
                column: Form(x.shape[1:], x.dtype)
                for column, x in table.items()
                if is_numeric(x) and column not in (*prior.columns, weights)
            }
            alike = [name for name in named_like_weights(table) if name in forms and name not in prior.covers]
            load, size = source if callable(source) else None, len(next(iter(table.values())))
            may_be_weights = tuple(alike) if weights is None else ()
            described = cls(label, table, load, size, forms, prior, weights or None, may_be_weights, **fields)
            if weights or prior.columns:
                own_weights = described.own_weights(table)
                if prior.columns and not may_be_weights:
                    _log_prior(prior, table, (), own_weights)
        return described

    def settled(self, quantities: Collection[str]) -> Self:
        """With the weights that its columns hold, given the names that a model has other uses for."""
        if not (open_to_doubt := [name for name in self.may_be_weights if name not in quantities]):
            return self
        table = self.table()
        with about(self.label):
            weights = weight_column({name: table[name] for name in open_to_doubt}, _ADVICE)
        forms = {name: form for name, form in self.forms.items() if name != weights}
        return replace(self, weights=weights, forms=forms, may_be_weights=())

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
        return sample_weights(self.weights, numeric_column(table, self.weights, "the weights"), _ADVICE)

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
    def named(cls, name: str, source: Any, prior: Prior, weights: Weights, covariates: Table) -> Self:
        """Read and check an event's table, or a function that loads it."""
        return cls.describe(f"Event {name!r}", source, prior, weights, name=name, covariates=covariates)

    @classmethod
    def all_in(cls, survey: Survey, prior: Prior, weights: Weights, covariates: list[Table]) -> list[Self]:
        """The same for a survey's events. They are checked together, and singly only to name the one at fault."""
        parts = zip(survey, survey.sizes.tolist(), covariates, strict=True)
        with suppress(InputError):
            whole = SampleTable.describe("", survey.table, prior, weights)
            if whole.size == len(next(iter(survey.table.values()))) and survey.sizes.all():
                shared = whole.forms, prior, whole.weights, whole.may_be_weights
                return [cls(f"Event {name!r}", x, None, size, *shared, name, own) for (name, x), size, own in parts]
        return [cls.named(name, table, prior, weights, own) for (name, table), _, own in parts]

    def digests(self, table: Table, names: Iterable[str]) -> dict[str, int]:
        """A checksum of each of these columns that it has, and of its weights and prior."""
        wanted = [name for name in (*names, self.weights, *self.prior.columns) if name in table]
        return {
            name: zlib.crc32(np.ascontiguousarray(table[name], "<f8").data)
            for name in wanted
            if is_numeric(table[name])
        }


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
