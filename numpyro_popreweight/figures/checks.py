"""The diagnostics and the predictive check."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from ..catalog.tables import components
from ..errors import InputError, listing
from ..inference_data import Result
from ..results.diagnostics import ESS_THAT_OUTWEIGHS_K, MAX_PARETO_K, MIN_ESS, event_table
from ..results.predictive_check import PredictiveCheck
from .style import ACCENT, AFTER, AS_WRITTEN, BEFORE, finish, legend_above, new_figure


def diagnostics(idata: Result, *, ax: Axes | None = None) -> Axes:
    """Each event's effective sample size against its Pareto k. The worst flagged events are named.

    Parameters
    ----------
    idata
        A result of `reweight`.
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
    >>> pr.plots.diagnostics(idata).get_legend_handles_labels()[1]
    ['ok (3)', 'flagged (0)', 'beyond the limits']
    """
    table = event_table(idata)
    ess, k = table["ess"].fillna(1), table["pareto_k"].mask(table["smoothed"], -1).fillna(2).clip(-1, 2)
    ax = ax or new_figure(5.5, 3.8).add_subplot()
    for chosen, colour, marker, label in ((table["ok"], AFTER, "o", "ok"), (~table["ok"], ACCENT, "x", "flagged")):
        ax.scatter(ess[chosen], k[chosen], 18, colour, marker=marker, alpha=0.7, label=f"{label} ({chosen.sum()})")
    if (chosen := table["smoothed"]).any():
        ax.scatter(ess[chosen], k[chosen], 70, "none", edgecolors=BEFORE, label=f"smoothed ({chosen.sum()}), with no k")
    for place, name in enumerate(ess[~table["ok"]].nsmallest(5).index.to_series().sort_values(key=lambda x: -k[x])):
        arrow = {"arrowstyle": "-", "color": BEFORE, "lw": 0.5}
        ax.annotate(
            name,
            (ess[name], k[name]),
            (0.6, 0.95 - 0.06 * place),
            textcoords="axes fraction",
            size="x-small",
            arrowprops=arrow,
            **AS_WRITTEN,
        )
    left = min(ess.min(), MIN_ESS) / 2
    edge = [left, MIN_ESS, ESS_THAT_OUTWEIGHS_K], [-1.1, MAX_PARETO_K, MAX_PARETO_K]
    ax.fill_between(*edge, 2.1, step="post", color=ACCENT, alpha=0.08, lw=0, label="beyond the limits")
    ax.set(
        xscale="log",
        xlim=(left, 2 * max(ess.max(), ESS_THAT_OUTWEIGHS_K)),
        ylim=(-1.1, 2.1),
        ylabel="Pareto k (clipped to −1 and 2)",
    )
    legend_above(ax)
    return finish(ax, "effective sample size")


def predictive(
    check: PredictiveCheck, parameter: str | None = None, *, prob: float = 0.9, ax: Axes | None = None
) -> Axes:
    """Bands of the observed and the predicted catalog's cumulative distribution. Under a good fit they overlap.

    Parameters
    ----------
    check
        A result of `predictive_check`.
    parameter
        The parameter to show, or an element such as ``"v[0]"``. The default is the first.
    prob
        The probability within the bands.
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
    >>> check = pr.predictive_check(idata, problem.model, catalog)
    >>> pr.plots.predictive(check).get_legend_handles_labels()[1]
    ['predicted (90% band)', 'observed (90% band)']
    """
    parameter = parameter or components(*next((str(name), x.shape[2:]) for name, x in check.observed.items()))[0]
    ax = ax or new_figure(5, 3.6).add_subplot()
    for catalogs, colour, label in ((check.predicted, ACCENT, "predicted"), (check.observed, AFTER, "observed")):
        ranked = np.sort(one_number({name: x.values for name, x in catalogs.items()}, parameter), axis=1)
        low, median, high = np.nanquantile(ranked, [(1 - prob) / 2, 0.5, (1 + prob) / 2], axis=0).repeat(2, axis=1)
        fraction = np.linspace(0, 1, ranked.shape[1] + 1).repeat(2)[1:-1]
        ax.fill_betweenx(fraction, low, high, color=colour, alpha=0.25, lw=0)
        ax.plot(median, fraction, color=colour, label=f"{label} ({prob:.0%} band)")
    ax.set(ylim=(0, 1), ylabel="fraction of events below")
    legend_above(ax)
    return finish(ax, parameter)


def one_number(arrays: Mapping[Any, np.ndarray], label: str) -> np.ndarray:
    """One number out of arrays whose first two axes are draw and event."""
    for name, array in arrays.items():
        if label in (labels := components(name, array.shape[2:])):
            return array.reshape(*array.shape[:2], -1)[..., labels.index(label)]
    raise InputError(f"{label!r} is not one number among the predicted variables, {listing(arrays)}.")
