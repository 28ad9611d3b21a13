"""Figures, on matplotlib. Each draws on the axes or figure that it is given, or on a new one, and returns that.

Names are drawn as they are written: a ``$`` in one does not start mathematics.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from scipy.ndimage import gaussian_filter

from .catalog import Catalog
from .checks import PredictiveCheck, predict
from .diagnostics import ESS_THAT_OUTWEIGHS_K, MAX_PARETO_K, MIN_ESS, diagnose
from .errors import InputError, listing
from .marginals import Marginal
from .results import figures_of
from .summaries import Quantity, one_quantity
from .tables import components

__all__ = ["corner", "diagnostics", "event", "forest", "population", "predictive"]

BEFORE, AFTER, ACCENT = "#8c8c8c", "#0072b2", "#d55e00"
_BEFORE_LABEL, _AFTER_LABEL = "default prior", "given the population"
_TEXT: dict[str, Any] = {"parse_math": False, "usetex": False}
_MOST_NAMED, _MOST_IN_CORNER = 80, 12


def event(idata: Any, catalog: Catalog, name: str, parameter: str | None = None, *, ax: Axes | None = None) -> Axes:
    """One event's posterior in one parameter, before and after. The default parameter is the first."""
    (quantity,) = one_quantity(idata, catalog.select([name]), parameter or parameters_of(idata)[0])
    ax = ax or _new_figure(4.5, 3).add_subplot()
    _before_and_after(ax, quantity)
    ax.set_title(name, **_TEXT)
    ax.set_ylabel("probability density")
    ax.legend(frameon=False, fontsize="small")
    return _finish(ax, quantity.name)


def corner(
    idata: Any, catalog: Catalog, name: str, parameters: Sequence[str] | None = None, *, figure: Figure | None = None
) -> Figure:
    """One event's parameters in pairs, before and after, with contours at 50% and 90%."""
    names = list(parameters or parameters_of(idata))
    if len(names) > _MOST_IN_CORNER:
        raise InputError(
            f"A corner plot shows at most {_MOST_IN_CORNER} parameters, not {len(names)}. Choose with parameters=."
        )
    quantities = [next(one_quantity(idata, catalog.select([name]), parameter)) for parameter in names]
    if len({x.before is None for x in quantities}) > 1:  # Derived sites exist only as draws, so use those for all.
        quantities = [next(x for x in one_quantity(idata, None, parameter) if x.event == name) for parameter in names]
    figure = figure or _new_figure(*[1.2 + 1.4 * max(len(names), 2)] * 2)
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
            ax.set_ylabel(y.name if column == 0 else "", **_TEXT)
        ax.xaxis.set_major_locator(ticker.MaxNLocator(3))
        _finish(ax, x.name if row == len(names) - 1 else "")
    figure.legend(*axes[0, 0].get_legend_handles_labels(), frameon=False, loc="upper right", bbox_to_anchor=(1, 0.93))
    figure.suptitle(name, **_TEXT)
    return figure


def forest(
    idata: Any, catalog: Catalog, parameter: str | None = None, *, prob: float = 0.9, ax: Axes | None = None
) -> Axes:
    """Every event's median and interval, before and after, in order. Up to 80 events are named."""
    parameter = parameter or parameters_of(idata)[0]
    names, before, after = _intervals(idata, catalog, parameter, prob)
    order = np.argsort(np.where(np.isnan(before[:, 1]), after[:, 1], before[:, 1]))
    named, rows = len(names) <= _MOST_NAMED, np.arange(len(names))
    ax = ax or _new_figure(6, forest_height(len(names))).add_subplot()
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
    if named:
        ax.set_yticks(rows, [names[i] for i in order], size="small" if len(names) < 30 else "x-small", **_TEXT)
    else:
        ax.set_ylabel("events, in order of median")
    ax.set_ylim(-0.7, len(names) - 0.3)
    _legend_above(ax)
    return _finish(ax, f"{parameter} (median and {prob:.0%} interval)")


def population(
    idata: Any,
    model: Any,
    catalog: Catalog,
    parameter: str | None = None,
    *,
    prob: float = 0.9,
    selection: Any = None,
    rng_key: Any = 0,
    model_args: Sequence[Any] = (),
    model_kwargs: Mapping[str, Any] | None = None,
    parameters: Sequence[str] | None = None,
    ax: Axes | None = None,
) -> Axes:
    """The fitted population's density in one parameter, as a median and a band, over the events' medians.

    It is estimated from 10,000 simulated events at each of 100 hyper draws. With `Injections` as ``selection``, which
    a `Density` needs, it is the detected population. The other arguments are as in `reweight`.
    """
    parameter = parameter or parameters_of(idata)[0]
    _, before, after = _intervals(idata, catalog, parameter, prob)
    repeats = -(-(2000 if selection else 10_000) // len(catalog))
    _, simulated = predict(
        idata, model, catalog, selection, 100, repeats, rng_key, model_args, model_kwargs, parameters, only=parameter
    )
    values = _elements(simulated, parameter)
    ax = ax or _new_figure(6, 3.8).add_subplot()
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
    _legend_above(ax)
    return _finish(ax, parameter)


def diagnostics(idata: Any, *, ax: Axes | None = None) -> Axes:
    """Each event's effective sample size against its Pareto k. The worst flagged events are named."""
    table = diagnose(idata)
    ess, k = table["ess"].fillna(1), table["pareto_k"].fillna(2).clip(-1, 2)
    ax = ax or _new_figure(5.5, 3.8).add_subplot()
    for chosen, colour, marker, label in ((table["ok"], AFTER, "o", "ok"), (~table["ok"], ACCENT, "x", "flagged")):
        ax.scatter(ess[chosen], k[chosen], 18, colour, marker=marker, alpha=0.7, label=f"{label} ({chosen.sum()})")
    for place, name in enumerate(ess[~table["ok"]].nsmallest(5).index.to_series().sort_values(key=lambda x: -k[x])):
        arrow = {"arrowstyle": "-", "color": BEFORE, "lw": 0.5}
        ax.annotate(
            name,
            (ess[name], k[name]),
            (0.6, 0.95 - 0.06 * place),
            textcoords="axes fraction",
            size="x-small",
            arrowprops=arrow,
            **_TEXT,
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
    _legend_above(ax)
    return _finish(ax, "effective sample size")


def predictive(
    check: PredictiveCheck, parameter: str | None = None, *, prob: float = 0.9, ax: Axes | None = None
) -> Axes:
    """Bands of the observed and the predicted catalog's cumulative distribution. Under a good fit they overlap."""
    parameter = parameter or components(*next((str(name), x.shape[2:]) for name, x in check.observed.items()))[0]
    ax = ax or _new_figure(5, 3.6).add_subplot()
    for catalogs, colour, label in ((check.predicted, ACCENT, "predicted"), (check.observed, AFTER, "observed")):
        ranked = np.sort(_elements({name: x.values for name, x in catalogs.items()}, parameter), axis=1)
        low, median, high = np.nanquantile(ranked, [(1 - prob) / 2, 0.5, (1 + prob) / 2], axis=0).repeat(2, axis=1)
        fraction = np.linspace(0, 1, ranked.shape[1] + 1).repeat(2)[1:-1]
        ax.fill_betweenx(fraction, low, high, color=colour, alpha=0.25, lw=0)
        ax.plot(median, fraction, color=colour, label=f"{label} ({prob:.0%} band)")
    ax.set(ylim=(0, 1), ylabel="fraction of events below")
    _legend_above(ax)
    return _finish(ax, parameter)


def parameters_of(idata: Any) -> list[str]:
    """The numbers that the population models."""
    return [str(name) for name in figures_of(idata)["parameter"].values]


def forest_height(events: int) -> float:
    """Inches in which that many events can be read."""
    return 1.3 + max(0.135 * events, min(0.3 * events, 4)) if events <= _MOST_NAMED else 8


def _new_figure(width: float, height: float) -> Figure:
    from matplotlib import pyplot  # Only here, because importing it chooses a backend.

    return pyplot.figure(figsize=(width, height), layout="constrained")


def _finish(ax: Axes, label: str) -> Axes:
    ax.set_xlabel(label, **_TEXT)
    ax.spines[["top", "right"]].set_visible(False)
    return ax


def _legend_above(ax: Axes) -> None:
    legend = ax.legend(frameon=False, fontsize="small", ncols=3, loc="lower center", bbox_to_anchor=(0.5, 1))
    for line in legend.get_lines():  # With many events, the marks themselves are too faint for a key.
        line.set(alpha=1, markersize=4)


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


def _intervals(idata: Any, catalog: Catalog, parameter: str, prob: float) -> tuple[list[str], np.ndarray, np.ndarray]:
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


def _elements(arrays: Mapping[Any, np.ndarray], label: str) -> np.ndarray:
    """One number out of arrays whose first two axes are draw and event."""
    for name, array in arrays.items():
        if label in (labels := components(name, array.shape[2:])):
            return array.reshape(*array.shape[:2], -1)[..., labels.index(label)]
    raise InputError(f"{label!r} is not one number among the predicted variables, {listing(arrays)}.")
