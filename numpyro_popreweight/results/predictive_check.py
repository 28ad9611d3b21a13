"""Observed and predicted catalogs, side by side."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import xarray as xr

from ..errors import InputError, listing


@dataclass(frozen=True)
class PredictiveCheck:
    """Observed and predicted catalogs under the same hyper draws, as `predictive_check` returns them.

    Parameters
    ----------
    observed, predicted
        Datasets with dimensions ``(draw, event)``.

    Examples
    --------
    >>> import numpyro_popreweight as pr
    >>> problem = pr.toy.NormalNormal(num_events=3)
    >>> catalog = pr.Catalog(problem.events, log_prior="log_prior")
    >>> idata = pr.reweight(problem.hyperposterior(), problem.model, catalog)
    >>> check = pr.predictive_check(idata, problem.model, catalog, num_draws=200)
    >>> check.observed["theta"].shape, check.predicted["theta"].shape
    ((200, 3), (200, 3))
    """

    observed: xr.Dataset
    predicted: xr.Dataset

    def p_value(self, statistic: Callable[[Any], float], name: str | None = None) -> float:
        """The fraction of draws in which the predicted catalog's statistic is at least the observed one's.

        Parameters
        ----------
        statistic
            A function from one catalog to a number.
        name
            The variable whose array over events ``statistic`` gets. With no name it gets a dict of all such arrays.

        Returns
        -------
        float
            Values near 0 or 1 speak against the population. Under a right one they gather around ½.

        Examples
        --------
        >>> import xarray as xr, numpyro_popreweight as pr
        >>> observed = xr.Dataset({"mass": (("draw", "event"), [[10, 30], [12, 28]])})
        >>> predicted = xr.Dataset({"mass": (("draw", "event"), [[15, 35], [9, 20]])})
        >>> pr.PredictiveCheck(observed, predicted).p_value(max, "mass")
        0.5
        """
        if name is not None and name not in self.observed:
            raise InputError(f"The check has no variable {name!r}. It has {listing(self.observed)}.")

        def by_draw(catalogs: xr.Dataset) -> np.ndarray:
            arrays = {key: x.values for key, x in catalogs.items()}
            rows = ({key: x[draw] for key, x in arrays.items()} for draw in range(catalogs.sizes["draw"]))
            return np.array([statistic(row if name is None else row[name]) for row in rows])

        return float(np.mean(by_draw(self.predicted) >= by_draw(self.observed)))
