"""The events' samples, with the default priors that they were drawn under."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from ..errors import InputError, about, listing
from ..inference_data import is_fit
from .events import Event, Form, Weights
from .priors import InModel, OfTable, Prior, as_prior
from .surveys import Survey, split_blocks, split_events, split_table
from .tables import Table, columns_in, distinct, is_numeric

HELD_BYTES = 2**28
"""Tables that can be loaded again are held in memory up to this total."""


class Catalog:
    """Each event's posterior samples, and the default prior that they were drawn under.

    Parameters
    ----------
    events
        A mapping from name to table, a sequence of tables (named ``"0"``, ``"1"``, ...), or a Dataset with an
        ``event`` dimension. A table is a dict of arrays, a DataFrame, an astropy Table, a structured array, a Dataset,
        an InferenceData or DataTree, an ``MCMC``, or a function of no arguments that loads one when it is needed.
        Events may differ in length. Arrays are not copied.
    prior
        ``{"theta": distribution}``, the name of a column that holds the prior's density, or `FLAT`.
        With a mapping, only the factors that the population replaces are divided out. `IN_MODEL` says that the model
        is a script which sums over these samples itself, default prior included.
    log_prior
        The name of a column that holds the log density, or a function from a dict of columns to it.
        Give exactly one of ``prior`` and ``log_prior``.
    weights
        The name of a column of the samples' own weights, as from nested sampling or a grid, or False if there is
        none. By default a column such as ``weights`` or ``logw`` is taken, unless the model uses that name.
    covariates
        ``{"x": values}``, with one value per event: in the events' order, or as a mapping or Series by name.
        A NumPyro model gets them as keyword arguments, and a `Density` in ``event``.

    Examples
    --------
    >>> import numpyro_popreweight as pr
    >>> pr.Catalog({"A": {"theta": [0.1, 0.4]}, "B": {"theta": [2.0, 1.5, 1.8]}}, prior=pr.FLAT)
    Catalog of 2 events with 2 to 3 samples each
      events:  'A', 'B'
      columns: 'theta'
      prior:   FLAT
    """

    def __init__(
        self,
        events: Any,
        *,
        prior: Prior | Mapping[str, Any] | str | None = None,
        log_prior: OfTable | str | None = None,
        weights: Weights = None,
        covariates: Mapping[str, Any] | None = None,
    ) -> None:
        default_prior = as_prior(prior, log_prior)
        sources = _named_sources(events)
        names = sources.names if isinstance(sources, Survey) else distinct((name for name, _ in sources), "event")
        values = {key: _per_event(key, x, names) for key, x in (covariates if covariates is not None else {}).items()}
        own = [{key: x[i] for key, x in values.items()} for i in range(len(names))]
        if isinstance(sources, Survey):
            self._adopt(Event.all_in(sources, default_prior, weights, own))
        else:
            parts = zip(names, sources, own, strict=True)
            self._adopt(Event.named(name, source, default_prior, weights, x) for name, (_, source), x in parts)

    @classmethod
    def from_arrays(
        cls, arrays: Mapping[str, Any], *, names: Sequence[Any] | None = None, **catalog_options: Any
    ) -> "Catalog":
        """Events of equal length, from one array for each column.

        Parameters
        ----------
        arrays
            By column, an array of shape ``(event, sample, ...)``. Rows of NaN at an event's end are padding.
        names
            The events' names. The default is ``"0"``, ``"1"`` and so on.
        **catalog_options
            The default prior and so on, as in `Catalog`.

        Returns
        -------
        Catalog
            The events, in order.

        Examples
        --------
        >>> import numpy as np, numpyro_popreweight as pr
        >>> pr.Catalog.from_arrays({"theta": np.ones((2, 500))}, names=["A", "B"], prior=pr.FLAT)["B"]["theta"].shape
        (500,)
        """
        if not isinstance(arrays, Mapping):
            raise InputError(f"Name the arrays, as in {{'theta': block}}; got a {type(arrays).__name__}.")
        return cls(split_blocks(columns_in(arrays), names), **catalog_options)

    @classmethod
    def from_table(cls, table: Any, event_column: str = "event", **catalog_options: Any) -> "Catalog":
        """Events from one long table.

        Parameters
        ----------
        table
            Any table that `Catalog` takes for one event. It has a row for each sample, or a row for each event with
            the samples in its cells.
        event_column
            The column that names the events.
        **catalog_options
            The default prior and so on, as in `Catalog`.

        Returns
        -------
        Catalog
            The events, in the order of their first rows.

        Examples
        --------
        >>> import numpyro_popreweight as pr
        >>> pr.Catalog.from_table({"star": ["b", "a", "b"], "theta": [0.1, 0.4, 1.2]}, "star", prior=pr.FLAT).names
        ['b', 'a']
        """
        with about("The table"):
            survey = split_table(columns_in(table), event_column)
        return cls(survey, **catalog_options)

    @classmethod
    def _of(cls, described: Iterable[Event]) -> "Catalog":
        catalog = cls.__new__(cls)
        catalog._adopt(described)
        return catalog

    def _adopt(self, described: Iterable[Event]) -> None:
        events, held = [], 0
        for event in described:
            if event.load and event.held:
                held += sum(column.nbytes for column in event.held.values())
            events.append(replace(event, held=None) if event.load and held > HELD_BYTES else event)
        if not events:
            raise InputError("A catalog needs at least one event.")
        self.events = dict(zip(distinct((event.name for event in events), "event"), events, strict=True))
        self.forms = _common_forms(events)
        self._in_model = isinstance(events[0].prior, InModel)
        if any(isinstance(event.prior, InModel) != self._in_model for event in events):
            raise InputError("IN_MODEL must be the prior of every event or of none: a script weighs them all.")
        for event in events:
            if differing := event.covariates.keys() ^ events[0].covariates.keys():
                raise InputError(
                    f"Only one of {events[0].name!r} and {event.name!r} has covariate {listing(differing)}."
                )
        self.covariates = {key: np.stack([event.covariates[key] for event in events]) for key in events[0].covariates}
        if clashes := self.covariates.keys() & self.forms.keys():
            raise InputError(f"{listing(clashes)} is both a column and a covariate. Rename one.")

    @classmethod
    def concat(cls, catalogs: Iterable["Catalog"]) -> "Catalog":
        """Join catalogs. Each event keeps its own prior and weights.

        Parameters
        ----------
        catalogs
            Catalogs with no event's name in common.

        Returns
        -------
        Catalog
            Their events, in order.

        Examples
        --------
        >>> import numpyro_popreweight as pr
        >>> first = pr.Catalog({"A": {"theta": [0.1, 0.4]}}, prior=pr.FLAT)
        >>> second = pr.Catalog({"B": {"theta": [2.0, 1.5], "prior": [0.2, 0.3]}}, prior="prior")
        >>> pr.Catalog.concat([first, second]).names
        ['A', 'B']
        """
        return cls._of(event for catalog in catalogs for event in catalog.events.values())

    def select(self, names: Iterable[str]) -> "Catalog":
        """Some of the events.

        Parameters
        ----------
        names
            The events to keep.

        Returns
        -------
        Catalog
            Those events, in that order.

        Examples
        --------
        >>> import numpyro_popreweight as pr
        >>> pr.Catalog({name: {"theta": [0.1, 0.4]} for name in "ABC"}, prior=pr.FLAT).select(["C", "A"]).names
        ['C', 'A']
        """
        return self._of(map(self._event, as_names(names)))

    @property
    def names(self) -> list[str]:
        """The events' names, in order."""
        return list(self.events)

    @property
    def priors(self) -> str:
        """The distinct default priors, in words."""
        return "; ".join(dict.fromkeys(repr(event.prior) for event in self.events.values()))

    def __len__(self) -> int:
        return len(self.events)

    def __iter__(self) -> Iterator[str]:
        return iter(self.events)

    def __contains__(self, name: object) -> bool:
        return str(name) in self.events

    def __getitem__(self, name: str) -> Table:
        """All of an event's columns, as a dict of arrays."""
        return dict(self._event(name).table())

    def __repr__(self) -> str:
        sizes = [event.size for event in self.events.values()]
        span = f"{min(sizes):,}" + (f" to {max(sizes):,}" if min(sizes) < max(sizes) else "")
        lines = {
            "events": listing(self.events, 5),
            "columns": listing(self.forms),
            "prior": self.priors,
            "weights": ", ".join({repr(event.weights) for event in self.events.values() if event.weights}),
            "covariates": ", ".join(map(repr, self.covariates)),
        }
        title = f"Catalog of {len(self):,} event{'s' * (len(self) > 1)} with {span} samples each"
        return "\n".join([title, *(f"  {key + ':':8} {text}" for key, text in lines.items() if text)])

    @property
    def _may_have_weights(self) -> set[str]:
        return {name for event in self.events.values() for name in event.may_be_weights}

    def _settled(self, quantities: Collection[str]) -> "Catalog":
        """With the weights that its columns hold, given the names that a model has other uses for."""
        if self._may_have_weights.issubset(quantities):
            return self
        return self._of(event.settled(quantities) for event in self.events.values())

    def _event(self, name: str) -> Event:
        if name not in self:
            raise InputError(f"The catalog has no event {name!r}. It has {listing(self.events)}.")
        return self.events[str(name)]


def as_names(names: Iterable[Any]) -> list[str]:
    """A list of names, from one name or several."""
    return [names] if isinstance(names, str) else [str(name) for name in names]


def check_catalog(catalog: object) -> None:
    """Catch swapped arguments and bare tables early."""
    if not isinstance(catalog, Catalog):
        raise InputError(f"Expected a Catalog, not a {type(catalog).__name__}. Wrap it: Catalog(events, prior=...).")


def _named_sources(events: Any) -> Survey | list[tuple[Any, Any]]:
    if isinstance(events, Survey):
        return events
    if isinstance(events, xr.Dataset):
        return split_events(events)
    if isinstance(events, Mapping) and is_fit(events) and "posterior" in events:
        raise InputError("One fit is one event. Pass {name: fit}, or its posterior if that has an 'event' dimension.")
    if isinstance(events, Mapping):
        return list(events.items())
    if hasattr(events, "columns"):
        raise InputError(f"One {type(events).__name__} is one event. For a long table, use Catalog.from_table.")
    if isinstance(events, str) or not isinstance(events, Iterable):
        raise InputError(f"Expected a mapping or sequence of tables, not {events!r}. For files, use read_catalog.")
    return list(enumerate(events))


def _per_event(key: str, values: Any, names: list[str]) -> np.ndarray:
    if isinstance(values, xr.DataArray) and values.dims[:1] == ("event",) and "event" in values.coords:
        values = dict(zip(values["event"].values, values.values, strict=True))
    # A Series that was never given an index is a plain sequence.
    if isinstance(values, Mapping) or (isinstance(values, pd.Series) and not isinstance(values.index, pd.RangeIndex)):
        by_name = {str(name): value for name, value in values.items()}
        if missing := [name for name in names if name not in by_name]:
            raise InputError(
                f"Covariate {key!r} has no value for {listing(missing)}. Label it by event, or pass a list."
            )
        values = [by_name[name] for name in names]
    array = np.array(values)
    if not is_numeric(array) or array.shape[:1] != (len(names),):
        raise InputError(
            f"Covariate {key!r} needs a number or array for each of the {len(names)} events, "
            f"but it is {array.dtype} of shape {array.shape}."
        )
    if bad := [names[i] for i in np.unique(np.nonzero(~np.isfinite(array))[0])]:
        raise InputError(f"Covariate {key!r} is NaN or infinite for {listing(bad)}.")
    return array


def _common_forms(events: Sequence[Event]) -> dict[str, Form]:
    """Each column's form across events. One that some events lack is float, to hold NaN for them."""
    forms, events = {}, list({id(event.forms): event for event in events}.values())  # A survey's share theirs.
    for name in dict.fromkeys(name for event in events for name in event.forms):
        having = {event.forms[name]: event for event in events if name in event.forms}
        if len(shapes := {form.shape: event.name for form, event in having.items()}) > 1:
            raise InputError(f"A row of column {name!r} has different shapes in different events: {shapes}.")
        filler = [np.float32] if any(name not in event.forms for event in events) else []
        forms[name] = Form(next(iter(shapes)), np.result_type(*(form.dtype for form in having), *filler))
    return forms
