"""Events before and after reweighting."""

from collections.abc import Sequence

import numpy as np
from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from scipy.ndimage import gaussian_filter

from ..catalog.catalog import Catalog
from ..errors import InputError
from ..inference_data import Result
from ..results.estimators import Marginal
from ..results.groups import parameters_of, smoothed_events
from ..results.summaries import Quantity, one_quantity
from .style import AFTER, AS_WRITTEN, BEFORE, finish, legend_above, new_figure

_BEFORE_LABEL, _AFTER_LABEL = "default prior", "given the population"
_MOST_NAMED, _MOST_IN_CORNER = 80, 12


def event(idata: Result, catalog: Catalog, name: str, parameter: str | None = None, *, ax: Axes | None = None) -> Axes:
    """One event's posterior in one parameter, before and after.

    Parameters
    ----------
    idata, catalog
        A result of `reweight`, and the catalog that it was given.
    name
        The event.
    parameter
        The parameter to show, or an element such as ``"v[0]"``. The default is the first.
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
    >>> pr.plots.event(idata, catalog, "event_0").get_legend_handles_labels()[1]
    ['default prior', 'given the population']
    """
    (quantity,) = one_quantity(idata, catalog.select([name]), parameter or parameters_of(idata)[0])
    ax = ax or new_figure(4.5, 3).add_subplot()
    _before_and_after(ax, quantity)
    ax.set_title(_marked(name, quantity.smoothed), **AS_WRITTEN)
    ax.set_ylabel("probability density")
    ax.legend(frameon=False, fontsize="small")
    return finish(ax, quantity.name)


def corner(
    idata: Result, catalog: Catalog, name: str, parameters: Sequence[str] | None = None, *, figure: Figure | None = None
) -> Figure:
    """One event's parameters in pairs, before and after, with contours at 50% and 90%.

    Parameters
    ----------
    idata, catalog
        A result of `reweight`, and the catalog that it was given.
    name
        The event.
    parameters
        Up to 12 to show. The default is all that the population models.
    figure
        An empty figure to draw on. The default is a new one.

    Returns
    -------
    Figure
        The figure drawn on.

    Examples
    --------
    >>> import numpyro_popreweight as pr
    >>> problem = pr.toy.NormalGamma(num_events=3)
    >>> catalog = pr.Catalog(problem.events, log_prior="log_prior")
    >>> idata = pr.reweight(problem.hyperposterior(), problem.model, catalog)
    >>> figure = pr.plots.corner(idata, catalog, "event_0", ["mean", "precision"])
    >>> [ax.get_xlabel() for ax in figure.axes]
    ['', 'mean', 'precision']
    """
    names = list(parameters or parameters_of(idata))
    if len(names) > _MOST_IN_CORNER:
        raise InputError(
            f"A corner plot shows at most {_MOST_IN_CORNER} parameters, not {len(names)}. Choose with parameters=."
        )
    quantities = [next(one_quantity(idata, catalog.select([name]), parameter)) for parameter in names]
    if len({x.before is None for x in quantities}) > 1:  # Derived sites exist only as draws, so use those for all.
        quantities = [next(x for x in one_quantity(idata, None, parameter) if x.event == name) for parameter in names]
    figure = figure or new_figure(*[1.2 + 1.4 * max(len(names), 2)] * 2)
    axes = figure.subplots(len(names), len(names), sharex="col", squeeze=False)
    for row, column in np.ndindex(axes.shape):
        ax, x, y = axes[row, column], quantities[column], quantities[row]
        if column > row:
            ax.remove()
            continue
        if column == row:
            _before_and_after(ax, x)
            ax.set_yticks([])
        else:
            for weights, colour in ((x.before, BEFORE), (x.after, AFTER)):
                if weights is not None:
                    _contours(ax, x, y, weights, colour)
            ax.yaxis.set_major_locator(ticker.MaxNLocator(3))
            ax.tick_params(labelleft=column == 0)
            ax.set_ylabel(y.name if column == 0 else "", **AS_WRITTEN)
        ax.xaxis.set_major_locator(ticker.MaxNLocator(3))
        finish(ax, x.name if row == len(names) - 1 else "")
    figure.legend(*axes[0, 0].get_legend_handles_labels(), frameon=False, loc="upper right", bbox_to_anchor=(1, 0.93))
    figure.suptitle(_marked(name, quantities[0].smoothed), **AS_WRITTEN)
    return figure


def forest(
    idata: Result, catalog: Catalog, parameter: str | None = None, *, prob: float = 0.9, ax: Axes | None = None
) -> Axes:
    """Every event's median and interval, before and after, in order. Up to 80 events are named.

    Parameters
    ----------
    idata, catalog
        A result of `reweight`, and the catalog that it was given.
    parameter
        The parameter to show, or an element such as ``"v[0]"``. The default is the first.
    prob
        The probability within each equal-tailed interval.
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
    >>> [label.get_text() for label in pr.plots.forest(idata, catalog).get_yticklabels()]  # From the bottom up.
    ['event_1', 'event_2', 'event_0']
    """
    parameter = parameter or parameters_of(idata)[0]
    names, before, after = intervals_of(idata, catalog, parameter, prob)
    order = np.argsort(np.where(np.isnan(before[:, 1]), after[:, 1], before[:, 1]))
    named, rows = len(names) <= _MOST_NAMED, np.arange(len(names))
    ax = ax or new_figure(6, forest_height(len(names))).add_subplot()
    weight = float(np.clip(110 / len(names), 0.3, 1.8))
    for intervals, offset, colour, label in (
        (before, 0.17, BEFORE, _BEFORE_LABEL),
        (after, -0.17, AFTER, _AFTER_LABEL),
    ):
        low, median, high = intervals[order].T
        if np.isfinite(median).any():
            ax.hlines(rows + offset, low, high, colour, lw=weight, rasterized=len(names) > 1000)
            ax.plot(
                median,
                rows + offset,
                "o",
                color=colour,
                ms=1 + 1.6 * weight,
                mew=0,
                label=label,
                rasterized=len(names) > 1000,
            )
    smoothed = set(smoothed_events(idata))
    if marked := [row for row, i in enumerate(order) if names[i] in smoothed]:
        places = after[order[marked], 1], np.array(marked) - 0.17
        ax.plot(*places, "o", color=AFTER, mfc="white", ms=1.5 + 1.6 * weight, mew=weight / 2, label="smoothed")
    if named:
        ax.set_yticks(rows, [names[i] for i in order], size="small" if len(names) < 30 else "x-small", **AS_WRITTEN)
    else:
        ax.set_ylabel("events, in order of median")
    ax.set_ylim(-0.7, len(names) - 0.3)
    legend_above(ax)
    return finish(ax, f"{parameter} (median and {prob:.0%} interval)")


def forest_height(events: int) -> float:
    """Inches in which that many events can be read."""
    return 1.3 + max(0.135 * events, min(0.3 * events, 4)) if events <= _MOST_NAMED else 8


def intervals_of(
    idata: Result, catalog: Catalog, parameter: str, prob: float
) -> tuple[list[str], np.ndarray, np.ndarray]:
    """The events' names, and their (low, median, high) before and after."""
    levels, missing = np.array([(1 - prob) / 2, 0.5, (1 + prob) / 2]), np.full(3, np.nan)
    names, before, after = [], [], []
    for quantity in one_quantity(idata, catalog, parameter):
        marginal = quantity.marginal()
        names.append(quantity.event)
        after.append(marginal.quantile(levels) if marginal else missing)
        before.append(
            missing if quantity.before is None else Marginal(quantity.values, quantity.before).quantile(levels)
        )
    return names, np.array(before), np.array(after)


def _marked(name: str, smoothed: bool) -> str:
    return f"{name} (smoothed)" if smoothed else name


def _before_and_after(ax: Axes, quantity: Quantity) -> None:
    if quantity.marginal() is None:
        raise InputError(f"Event {quantity.event!r} has no weight, or is NaN, in {quantity.name!r}.")
    for weights, colour, label, side in (
        (quantity.before, BEFORE, _BEFORE_LABEL, -1),
        (quantity.after, AFTER, _AFTER_LABEL, 1),
    ):
        if weights is None:
            continue
        marginal = Marginal(quantity.values, weights)
        if marginal.is_discrete:
            values, mass = marginal.atoms()
            ax.bar(values, mass, side * 0.3 * min(np.diff(values), default=1), align="edge", color=colour, label=label)
        else:
            ax.fill_between(*marginal.density(), color=colour, alpha=0.2, lw=0)
            ax.plot(*marginal.density(), color=colour, label=label)
    ax.set_ylim(bottom=0)
    ax.margins(x=0)


def _contours(ax: Axes, x: Quantity, y: Quantity, weights: np.ndarray, colour: str) -> None:
    live = weights > 0
    marginals = [Marginal(quantity.values, weights) for quantity in (x, y)]
    if any(marginal.is_discrete for marginal in marginals):
        ax.scatter(x.values[live], y.values[live], 4 * weights[live] / weights.max(), colour, lw=0, rasterized=True)
        return
    spans = [marginal.density()[0][[0, -1]] for marginal in marginals]
    mass, *_ = np.histogram2d(x.values[live], y.values[live], 64, spans, weights=weights[live])
    widths = [
        m.sd * (weights @ weights) ** (1 / 6) * 64 / np.ptp(span) for m, span in zip(marginals, spans, strict=True)
    ]
    height = gaussian_filter(mass, widths)
    order = np.argsort(-height, axis=None)
    levels = height.flat[order.take(np.searchsorted(np.cumsum(mass.flat[order]), [0.9, 0.5]), mode="clip")]
    ax.contour(
        *(np.linspace(low, high, 64) for low, high in spans),
        height.T,
        np.unique(levels),
        colors=colour,
        linewidths=[0.8, 1.5],
    )
