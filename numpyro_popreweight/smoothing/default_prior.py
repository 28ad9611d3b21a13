"""The default prior between the samples. It may be known only at them, as a column."""

import numpy as np

from ..errors import InputError

_EXACT, _NEAR_ENOUGH = 1e-5, 0.03
_HATS, _MOST_ROWS = 16, 2000


class DefaultPrior:
    """A product of one factor for each parameter, fitted to the log prior at the samples, by row and parameter.

    The usual families come out exact. Far beyond the samples each factor is held constant, so that dividing by it
    cannot outweigh a fitted density's tail.
    """

    def __init__(self, x: np.ndarray, log_prior: np.ndarray, bounds: list[tuple[float, float]]) -> None:
        self._least, self._most, self._bounds = x.min(0), x.max(0), bounds
        self._nodes = np.quantile(x, np.linspace(0, 1, _HATS), axis=0).T
        few = slice(None, None, -(-len(x) // _MOST_ROWS))
        for self._flexible in (False, True):
            bases = [self._basis(i, column) for i, column in enumerate(x.T)]
            design = np.hstack(bases)
            solution = np.linalg.lstsq(design[few], log_prior[few], rcond=1e-10)[0]
            if (misfit := (design @ solution - log_prior).std()) < _EXACT:
                break
        if misfit > _NEAR_ENOUGH:
            raise InputError("its default prior is not a product of one smooth factor for each parameter")
        self._coefficients = np.split(solution, np.cumsum([basis.shape[1] for basis in bases])[:-1])

    def log_factor(self, parameter: int, values: np.ndarray) -> np.ndarray:
        """One parameter's part of the log prior."""
        return self._basis(parameter, values) @ self._coefficients[parameter]

    def _basis(self, parameter: int, values: np.ndarray) -> np.ndarray:
        least, most, nodes = self._least[parameter], self._most[parameter], self._nodes[parameter]
        span, reach = most - least, 0 if self._flexible else 1
        values = values.clip(least - reach * span, most + reach * span)
        z = (values - least) / span
        columns = [np.ones_like(z), z, z**2]
        for bound in {0.0, 1.0, *self._bounds[parameter]}:
            if np.isfinite(bound) and not least < bound < most:
                sign, nearest = (1, least - bound) if bound <= least else (-1, bound - most)
                logs = np.log((sign * (values - bound)).clip(max(nearest / 10, 1e-12 * span)) / span)
                columns += [logs, logs**2]
        columns += [np.interp(values, nodes, hat) for hat in np.eye(_HATS)] if self._flexible else []
        return np.stack(columns, 1)
