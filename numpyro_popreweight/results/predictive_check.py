"""Observed and predicted catalogs, side by side."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import xarray as xr

from ..errors import InputError, listing


@dataclass(frozen=True)
class PredictiveCheck:
    """Observed and predicted catalogs under the same hyper draws, as Datasets with dimensions ``(draw, event)``."""

    observed: xr.Dataset
    predicted: xr.Dataset

    def p_value(self, statistic: Callable[[Any], float], name: str | None = None) -> float:
        """The fraction of draws in which the predicted catalog's statistic is at least the observed one's.

        ``statistic`` gets one catalog: the array of ``name`` over events, or with no name a dict of all such arrays.
        Values near 0 or 1 speak against the population. Under a right one they gather around ½.
        """
        if name is not None and name not in self.observed:
            raise InputError(f"The check has no variable {name!r}. It has {listing(self.observed)}.")

        def by_draw(catalogs: xr.Dataset) -> np.ndarray:
            arrays = {key: x.values for key, x in catalogs.items()}
            rows = ({key: x[draw] for key, x in arrays.items()} for draw in range(catalogs.sizes["draw"]))
            return np.array([statistic(row if name is None else row[name]) for row in rows])

        return float(np.mean(by_draw(self.predicted) >= by_draw(self.observed)))
