"""Simulated signals, from which the detected fraction ξ(Λ) of a population is estimated."""

import copy
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
from scipy.special import logsumexp

from ..bookkeeping import holds_logs
from ..errors import InputError
from .events import SampleTable, Weights
from .priors import OfTable, Prior, as_prior


class Injections:
    """Simulated signals that were found, from which ξ is estimated.

    ``ξ(Λ) = Σ weight · p(θ|Λ) / prior(θ) / total``, summed over the rows.

    Parameters
    ----------
    table
        The found injections, with the same columns as the events, in any form that `Catalog` takes for one event.
    total
        The number generated, found or not.
    prior, log_prior
        The normalised density that they were drawn from, as in `Catalog`.
    weights
        As in `Catalog`, but they are not normalised.

    Examples
    --------
    >>> import numpyro.distributions as dist
    >>> import numpyro_popreweight as pr
    >>> pr.Injections({"theta": [0.5, 1.2, 2.8]}, total=10, prior={"theta": dist.Uniform(-3, 3)})
    Injections: 3 found of 10, drawn from theta ~ Uniform
    """

    def __init__(
        self,
        table: Any,
        *,
        total: float,
        prior: Prior | Mapping[str, Any] | str | None = None,
        log_prior: OfTable | str | None = None,
        weights: Weights = None,
    ) -> None:
        if np.size(total) != 1 or np.asarray(total).dtype.kind not in "iuf" or not 0 < total < np.inf:
            raise InputError(f"total= must be the number of injections generated, not {total!r}.")
        self.total: float = float(np.ravel(total)[0])
        self.found = SampleTable.describe("The injections", table, as_prior(prior, log_prior), weights)
        if total < len(self):
            raise InputError(f"total={total} is below the {len(self)} found. It counts the missed injections too.")

    def __len__(self) -> int:
        return self.found.size

    def __repr__(self) -> str:
        return f"Injections: {len(self):,} found of {self.total:,.0f}, drawn from {self.found.prior!r}"

    @property
    def log_fraction(self) -> float:
        """log ξ for the population that they were drawn from."""
        if (name := self.found.weights) is None:
            return float(np.log(len(self) / self.total))
        weights = self.found.table()[name].astype(float)
        return float((logsumexp(weights) if holds_logs(name) else np.log(weights.sum())) - np.log(self.total))

    def _settled(self, quantities: Collection[str]) -> "Injections":
        twin = copy.copy(self)
        twin.found = self.found.settled(quantities)
        return twin
