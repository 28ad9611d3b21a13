"""A catalog as a model sees it: the shapes of its columns and covariates."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from ..catalog.catalog import Catalog
from ..catalog.events import Form
from ..compiler.graph import Node, placeholder
from ..errors import InputError, listing

POSITION = "position in the catalog"
"""The covariate that picks an event out of a joint model's plate."""


class Layout(NamedTuple):
    """A catalog without its samples."""

    size: int
    forms: dict[str, Form]
    covariates: dict[str, np.ndarray]
    covers: tuple[str, ...]
    """The parameters that the default priors serve separately."""
    assumptions: list[Mapping[str, Any]]

    @classmethod
    def of(cls, catalog: Catalog) -> "Layout":
        priors = {id(event.prior): event.prior for event in catalog.events.values()}.values()
        covers = tuple(dict.fromkeys(name for prior in priors for name in prior.covers))
        return cls(len(catalog), catalog.forms, catalog.covariates, covers, [prior.assumptions for prior in priors])

    def assumed_by(self, model: Callable[..., Any]) -> dict[str, Any]:
        """The priors' assumptions that a model has arguments for."""
        shared: dict[str, Any] = {}
        for name, value in (item for assumptions in self.assumptions for item in assumptions.items()):
            if name in inspect.signature(model).parameters and shared.setdefault(name, value) != value:
                raise InputError(
                    f"The events differ in their {name}: {shared[name]} and {value}. Read them all with one."
                )
        return shared

    def column(self, name: str) -> Node:
        """The input for one sample of a column."""
        if name not in self.forms:
            raise InputError(f"The parameter {name!r} is not a numeric column. The catalog has {listing(self.forms)}.")
        return placeholder("sample", name, *self.forms[name])

    def covariate_inputs(self) -> dict[str, Node]:
        """The inputs for one event's covariates."""
        return {name: placeholder("event", name, x.shape[1:], x.dtype) for name, x in self.covariates.items()}
