"""Point estimates and intervals for each event."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from ..catalog.catalog import Catalog, as_names
from ..catalog.tables import components
from ..errors import InputError, listing
from ..inference_data import SAMPLE_DIMS, Result, group
from ..numerics.weighted import kish, moments
from .diagnostics import MIN_ESS
from .estimators import Marginal
from .groups import (
    DRAWS,
    derived_names,
    figures_of,
    parameters_of,
    smoothed_events,
    stored_name,
    weighted_tables,
    weights,
)

_COLUMNS = ["mean", "sd", "median", "mode", "eti_low", "eti_high", "hdi_low", "hdi_high", "hdi_intervals"]
_ERRORS = [f"mcse_{name}" for name in _COLUMNS[:-1]]
Loss = Callable[[np.ndarray, float], ArrayLike]
"""The cost of one decision at each value of the parameter."""


class Quantity(NamedTuple):
    """One number of one event, as samples with weights after and, if it has them, before reweighting."""

    event: str
    name: str
    values: np.ndarray
    after: np.ndarray
    before: np.ndarray | None
    smoothed: bool = False

    def marginal(self) -> Marginal | None:
        """Its reweighted distribution, or None if it has no weight or is NaN."""
        live = self.after > 0
        return Marginal(self.values, self.after) if live.any() and np.isfinite(self.values[live]).all() else None


def summary(
    idata: Result, catalog: Catalog | None = None, prob: float = 0.9, *, var_names: Sequence[str] | None = None
) -> pd.DataFrame:
    """Summarise each event's reweighted posterior.

    With the catalog, this uses the marginal weights, which are less noisy than the draws. Derived sites,
    smoothed events, and everything if the catalog is left out, come from the draws.

    Parameters
    ----------
    idata, catalog
        A result of `reweight`, and the catalog that it was given.
    prob
        The probability within the intervals.
    var_names
        Variables, or elements such as ``"v[0]"``. The default is all.

    Returns
    -------
    DataFrame
        By event and parameter:

        - ``mean``, ``sd``, ``median``, ``mode``
        - ``eti_low``, ``eti_high``: the equal-tailed interval that holds ``prob``
        - ``hdi_low``, ``hdi_high``, ``hdi_intervals``: the outer ends of the highest-density region, and the number
          of intervals in it, which `hdi` gives
        - ``mcse_mean`` and so on: their Monte Carlo errors, from the finite samples and the finite hyper draws
        - ``original_mean``, ``original_sd``, and ``shift``: the change of the mean, in original standard deviations
        - ``smoothed``, if any event is: 1 where the draws come from a fitted density, whose error is then included

    Examples
    --------
    >>> import numpyro_popreweight as pr
    >>> problem = pr.toy.BetaBinomial(num_events=3)
    >>> catalog = pr.Catalog(problem.events, log_prior="log_prior")
    >>> idata = pr.reweight(problem.hyperposterior(), problem.model, catalog)
    >>> pr.summary(idata, catalog).loc["event_0", "theta"][["mean", "sd", "original_sd"]].round(2).to_dict()
    {'mean': 0.5, 'sd': 0.07, 'original_sd': 0.08}
    """
    _check_probability(prob)
    figures = figures_of(idata)
    with np.errstate(all="ignore"):
        from_draws, from_samples = (
            (figures[key] / figures["sd"]).fillna(0).to_pandas() for key in ("draw_mcse", "sample_mcse")
        )
    relative = {
        (event, name): x
        for event, row in zip(from_draws.index, from_draws.values, strict=True)
        for name, x in zip(from_draws, row, strict=True)
    }
    worst_draws, worst_samples = from_draws.max(axis=1).to_dict(), from_samples.max(axis=1).to_dict()
    inflation = np.sqrt(figures["redundancy"].to_pandas()).to_dict()
    fresh = {label.partition("[")[0] for label in parameters_of(idata)}.union(derived_names(idata))
    marginals = weights(idata)
    levels, rows = np.array([0.5, (1 - prob) / 2, (1 + prob) / 2]), {}
    for quantity in quantities(idata, catalog, var_names):
        key, marginal = (quantity.event, quantity.name), quantity.marginal()
        rows[key] = [np.nan] * (len(_COLUMNS) + len(_ERRORS) + 2)
        if marginal is None:
            continue
        (median, *eti), (median_error, *eti_errors) = marginal.quantile(levels), marginal.quantile_error(levels)
        region = marginal.hdi(prob)
        ends = region.ravel()[[0, -1]]
        errors = [marginal.mean_error, marginal.sd_error(), median_error, marginal.mode_error(), *eti_errors]
        errors += list(marginal.hdi_error(ends))
        # Those take the rows as independent. The error of the hyper draws is added, and for draws that of the samples.
        other = relative.get(key, worst_draws[quantity.event])
        if quantity.before is None or quantity.smoothed:
            other = np.hypot(other, worst_samples[quantity.event])
        else:
            errors = [error * inflation[quantity.event] for error in errors]
        original = (np.nan, np.nan) if quantity.before is None else moments(quantity.values, quantity.before)[:2]
        if quantity.smoothed and quantity.name.partition("[")[0] not in fresh:  # It has only the nearest rows' values.
            ess = kish(marginals[quantity.event])
            errors = list(np.hypot(errors, (marginal.sd if ess >= MIN_ESS else original[1]) / np.sqrt(ess)))
        rows[key] = [
            *(marginal.mean, marginal.sd, median, marginal.mode(), *eti, *ends, len(region)),
            *np.hypot(errors, other * marginal.sd),
            *original,
        ]
    index = pd.MultiIndex.from_tuples(rows, names=["event", "parameter"])
    table = pd.DataFrame(list(rows.values()), index, [*_COLUMNS, *_ERRORS, "original_mean", "original_sd"])
    varies = table["original_sd"] > 1e-12 * table["original_mean"].abs()
    table["shift"] = (table["mean"] - table["original_mean"]) / table["original_sd"].where(varies, np.inf)
    return table.assign(smoothed=index.isin(marginals.smoothed, "event") * 1) if marginals.smoothed else table


def hdi(idata: Result, catalog: Catalog | None, name: str, prob: float = 0.9) -> dict[str, np.ndarray]:
    """Each event's highest-density region for one parameter.

    Parameters
    ----------
    idata, catalog
        As in `summary`. With None for the catalog, this uses the draws.
    name
        The parameter, or an element such as ``"v[0]"``.
    prob
        The probability within the region.

    Returns
    -------
    dict
        By event, rows of (low, high): one for each separate mode.

    Examples
    --------
    >>> import numpyro_popreweight as pr
    >>> problem = pr.toy.BetaBinomial(num_events=3)
    >>> catalog = pr.Catalog(problem.events, log_prior="log_prior")
    >>> idata = pr.reweight(problem.hyperposterior(), problem.model, catalog)
    >>> pr.hdi(idata, catalog, "theta")["event_0"].round(2).tolist()
    [[0.38, 0.62]]
    """
    _check_probability(prob)
    marginals = {quantity.event: quantity.marginal() for quantity in one_quantity(idata, catalog, name)}
    return {event: marginal.hdi(prob) if marginal else np.empty((0, 2)) for event, marginal in marginals.items()}


def bayes_estimate(
    idata: Result, name: str, loss: str | Loss = "squared", *, catalog: Catalog | None = None
) -> pd.Series:
    """For each event, the decision about ``name`` that has the least expected loss.

    Parameters
    ----------
    idata
        A result of `reweight`.
    name
        The parameter, or an element such as ``"v[0]"``.
    loss
        ``"squared"`` (giving the mean), ``"absolute"`` (the median), or ``loss(theta, decision)`` for an array of
        values and one decision, which is sought within the range of the values.
    catalog
        With it, the expectation uses the marginal weights instead of the draws.

    Returns
    -------
    Series
        The decisions, by event.

    Examples
    --------
    >>> import numpyro_popreweight as pr
    >>> problem = pr.toy.BetaBinomial(num_events=3)
    >>> catalog = pr.Catalog(problem.events, log_prior="log_prior")
    >>> idata = pr.reweight(problem.hyperposterior(), problem.model, catalog)
    >>> pr.bayes_estimate(idata, "theta", catalog=catalog).round(2).tolist()
    [0.5, 0.61, 0.64]
    >>> def loss(theta, decision):  # Guessing too low costs nine times as much as too high.
    ...     return abs(theta - decision) * (1 + 8 * (decision < theta))
    >>> pr.bayes_estimate(idata, "theta", loss, catalog=catalog).round(2).tolist()
    [0.59, 0.7, 0.73]
    """
    rules = {"squared": lambda x: x.mean, "absolute": lambda x: float(x.quantile(np.array(0.5)))}
    if not callable(loss) and loss not in rules:
        raise InputError(f"loss must be 'squared', 'absolute' or a function loss(theta, decision), not {loss!r}.")
    rule = (lambda x: _least_loss(x, loss)) if callable(loss) else rules[loss]
    marginals = {quantity.event: quantity.marginal() for quantity in one_quantity(idata, catalog, name)}
    return pd.Series({event: rule(x) if x else np.nan for event, x in marginals.items()}, name=name).rename_axis(
        "event"
    )


def quantities(idata: Result, catalog: Catalog | None, names: Sequence[str] | None = None) -> Iterator[Quantity]:
    """Every number of every event, or those named. A name is a variable, or an element such as ``"v[0]"``."""
    draws, derived = group(idata, DRAWS), derived_names(idata)
    if not {"event", *SAMPLE_DIMS} <= set(draws.dims):
        raise InputError("The result has lost its chain, draw or event dimension. Use it whole, with catalog.select.")
    arrays = {
        str(name): x.transpose("event", *SAMPLE_DIMS, ...).values for name, x in draws.items() if "event" in x.dims
    }
    labels = {name: components(name, x.shape[3:]) for name, x in arrays.items()}
    wanted = set(labels if names is None else as_names(names))
    if unknown := wanted.difference(labels, *labels.values()):
        raise InputError(f"The result has no variable {listing(unknown)}. It has {listing(labels, 30)}.")
    chosen = [(name, i, label) for name in labels for i, label in enumerate(labels[name]) if {name, label} & wanted]
    positions = {str(event): i for i, event in enumerate(draws["event"].values)}
    smoothed = set(smoothed_events(idata))
    tables: Any = ((event, {}, None, None) for event in positions)
    if catalog is not None:
        tables = ((x.name, table, x.own_weights(table), after) for x, table, after in weighted_tables(idata, catalog))
    for event, table, before, after in tables:
        columns = {
            stored_name(column): x for column, x in table.items() if column not in derived and x.dtype.kind in "biuf"
        }
        for name, element, label in chosen:
            rows = columns[name].reshape(len(after), -1)[:, element] if name in columns else None
            if rows is not None and event not in smoothed:
                yield Quantity(event, label, rows, after, before)
                continue
            values = arrays[name][positions[event]].reshape(-1, len(labels[name]))[:, element]
            shares = np.isfinite(values) / max(np.isfinite(values).sum(), 1)
            if rows is None:
                yield Quantity(event, label, values, shares, None, event in smoothed)
            else:  # The draws have no weight before, and the rows none after.
                both = np.append(shares, 0 * before), np.append(0 * shares, before)
                yield Quantity(event, label, np.append(values, rows), *both, smoothed=True)


def one_quantity(idata: Result, catalog: Catalog | None, name: str) -> Iterator[Quantity]:
    """One number of every event."""
    for quantity in quantities(idata, catalog, [name]):
        if quantity.name != name:
            raise InputError(f"{name!r} is an array. Name one element, such as {quantity.name!r}.")
        yield quantity


def _least_loss(marginal: Marginal, loss: Loss) -> float:
    """Search a grid of quantiles and then finer ones, because a loss may have steps and several minima."""

    def risk(decision: float) -> float:
        try:
            losses = loss(marginal.values, decision)
        except ValueError as error:
            raise InputError(
                f"loss must work on an array of theta: use np.where in place of `if`. ({error})"
            ) from error
        return marginal.weights @ np.asarray(losses, float)

    candidates = marginal.quantile(np.linspace(0, 1, 65))
    for _ in range(4):
        candidates = np.unique(candidates)
        best = int(np.argmin([risk(decision) for decision in candidates]))
        decision, neighbours = candidates[best], candidates.take([best - 1, best + 1], mode="clip")
        candidates = np.append(np.linspace(neighbours[0], neighbours[1], 13), decision)
    return float(decision)


def _check_probability(prob: float) -> None:
    if not 0 < prob < 1:
        raise InputError(f"prob must lie between 0 and 1, as 0.9 does; got {prob}.")
