"""The fitted population."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from ..catalog.catalog import Catalog
from ..inference_data import Result
from ..numerics.streams import RngKey
from ..population.model import Model, ModelFunction
from ..population.selection import Selection, SelectionArgument
from ..results.estimators import Marginal
from ..results.groups import parameters_of
from ..reweighting.prediction import predict
from .checks import one_number
from .events import intervals_of
from .style import ACCENT, AFTER, BEFORE, finish, legend_above, new_figure


def population(
    idata: Result,
    model: ModelFunction,
    catalog: Catalog,
    parameter: str | None = None,
    *,
    prob: float = 0.9,
    selection: SelectionArgument = None,
    rng_key: RngKey = 0,
    model_args: Sequence[Any] = (),
    model_kwargs: Mapping[str, Any] | None = None,
    parameters: Sequence[str] | None = None,
    ax: Axes | None = None,
) -> Axes:
    """The fitted population's density in one parameter, as a median and a band, over the events' medians.

    It is estimated from 10,000 simulated events at each of 100 hyper draws.

    Parameters
    ----------
    idata
        A result of `reweight`.
    model, catalog, rng_key, model_args, model_kwargs, parameters
        As in `reweight`.
    parameter
        The parameter to show, or an element such as ``"v[0]"``. The default is the first.
    prob
        The probability within the band.
    selection
        With `Injections`, which a `Density` needs, the figure is of the detected population.
    ax
        The axes to draw on. The default is a new figure.

    Returns
    -------
    Axes
        The axes drawn on.

    Examples
    --------
    >>> import numpyro_popreweight as pr
    >>> problem = pr.toy.NormalNormal(num_events=3)
    >>> catalog = pr.Catalog(problem.events, log_prior="log_prior")
    >>> idata = pr.reweight(problem.hyperposterior(), problem.model, catalog)
    >>> pr.plots.population(idata, problem.model, catalog).get_legend_handles_labels()[1]
    ['population (90% band)', 'events before', 'events after']
    """
    parameter = parameter or parameters_of(idata)[0]
    _, before, after = intervals_of(idata, catalog, parameter, prob)
    repeats = -(-(2000 if selection else 10_000) // len(catalog))
    given, column = Model(model, model_args, model_kwargs, parameters), parameter.partition("[")[0]
    _, simulated = predict(idata, given, catalog, Selection.of(selection), 100, repeats, rng_key, only=column)
    values = one_number(simulated, parameter)
    ax = ax or new_figure(6, 3.8).add_subplot()
    levels = (1 - prob) / 2, 0.5, (1 + prob) / 2
    if values.dtype.kind != "f":
        grid = np.unique(values)
        low, median, high = np.quantile([(values == x).mean(1) for x in grid], levels, axis=1)
        ax.errorbar(grid, median, [median - low, high - median], fmt="s", color=AFTER, label="population")
    else:
        grid = np.linspace(
            min(np.quantile(values, 0.002), np.nanmin(after)), max(np.quantile(values, 0.998), np.nanmax(after)), 600
        )
        curves = [np.interp(grid, *Marginal(x, np.ones(len(x))).density(), left=0, right=0) for x in values]
        low, median, high = np.quantile(curves, levels, axis=0)
        ax.fill_between(grid, low, high, color=AFTER, alpha=0.25, lw=0)
        ax.plot(grid, median, color=AFTER, label=f"{'detected ' * bool(selection)}population ({prob:.0%} band)")
    # The events hang below the curve, each joined from where it was to where it went.
    rug: dict[str, Any] = {"transform": ax.get_xaxis_transform(), "alpha": float(np.clip(40 / len(after), 0.1, 1))}
    ax.plot([before[:, 1], after[:, 1]], [0.02, 0.12], color=BEFORE, lw=0.5, **rug)
    for medians, height, colour, label in (
        (before, 0.02, BEFORE, "events before"),
        (after, 0.12, ACCENT, "events after"),
    ):
        ax.plot(medians[:, 1], np.full(len(medians), height), "o", color=colour, ms=3, label=label, **rug)
    ax.set_ylim(-0.19 * high.max(), 1.05 * high.max())
    ax.set_yticks([tick for tick in ax.get_yticks() if 0 <= tick <= 1.05 * high.max()])
    ax.set_ylabel("probability density")
    legend_above(ax)
    return finish(ax, parameter)
