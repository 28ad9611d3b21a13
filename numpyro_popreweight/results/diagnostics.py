"""Whether each event's result can be trusted. docs/validation.md has the simulation behind the thresholds."""

import math
from typing import Any

import numpy as np
import pandas as pd

from ..errors import listing, warn
from ..inference_data import Result, by_event, group, pareto_k
from .groups import STATS, figures_of, weights

MIN_ESS = 50
MAX_PARETO_K = 0.7
ESS_THAT_OUTWEIGHS_K = 200
MIN_DRAW_ESS = 5
"""For all but a tenth of the hyper draws."""
_TARGET_ESS = 400


def diagnose(idata: Result) -> pd.DataFrame:
    """Check each event of a result of `reweight`.

    Parameters
    ----------
    idata
        A result of `reweight`.

    Returns
    -------
    DataFrame
        By event:

        - ``num_samples``, ``ess``: the rows, and the Kish effective sample size of their marginal weights
        - ``min_ess``, ``low_ess``: the least ESS at one hyper draw, and the ESS that a tenth of the draws fall below
        - ``distinct``: the number of different rows drawn
        - ``pareto_k``: the tail shape of the marginal weights; -inf if they are bounded, NaN if too few
        - ``mcse``: the Monte Carlo error of the mean, in reweighted standard deviations, for the worst parameter
        - ``shift``, ``shifted``: how far the mean moved, in original standard deviations, and for which parameter
        - ``in_fit``, ``hyper_ess``, ``hyper_pareto_k``: for a new event, how well resampling gave its hyper draws
        - ``ok``, and if not, the ``reason`` and the ``advice``

    Examples
    --------
    >>> import numpyro_popreweight as pr
    >>> problem = pr.toy.NormalNormal(num_events=3)
    >>> catalog = pr.Catalog(problem.events, log_prior="log_prior")
    >>> idata = pr.reweight(problem.hyperposterior(), problem.model, catalog)
    >>> pr.diagnose(idata)["ok"].to_dict()
    {'event_0': True, 'event_1': True, 'event_2': True}
    """
    figures, stats = figures_of(idata), group(idata, STATS)
    table = _verdicts(idata, always_k=True)
    rows = np.sort(by_event(stats["index"]), axis=1)
    with np.errstate(all="ignore"):
        error = np.hypot(figures["sample_mcse"], figures["draw_mcse"]) / figures["sd"]
        shift = ((figures["mean"] - figures["original_mean"]) / figures["original_sd"]).fillna(0).values
    furthest = np.abs(shift).argmax(1)
    table["distinct"] = (np.diff(rows, prepend=-1) > 0).sum(1)
    table["mcse"] = error.max("parameter").values
    table["shift"], table["shifted"] = shift[np.arange(len(shift)), furthest], figures["parameter"].values[furthest]
    order = "num_samples ess min_ess low_ess distinct pareto_k mcse shift shifted in_fit hyper_ess hyper_pareto_k"
    return table[[*order.split(), "ok", "reason", "advice"]]


def warn_if_unreliable(idata: Result) -> None:
    """Give one warning for all the events that `diagnose` would flag."""
    table = _verdicts(idata, always_k=False)
    flagged = table[~table["ok"]].sort_values("ess")
    if len(flagged):
        details = [f"  {name}: {event.reason}. {event.advice}" for name, event in flagged.head(3).iterrows()]
        headline = f"Too few effective samples for {len(flagged)} of {len(table)} events: {listing(flagged.index, 20)}."
        warn("\n".join([headline, *details, "diagnose(idata) has the figures and advice for each."]))


def resampling_concern(ess: float, k: float, count: int) -> str:
    """Why resampled hyper draws cannot be trusted, or nothing if they can."""
    if ess < min(MIN_ESS, count / 2) or not (k <= MAX_PARETO_K or ess > count / 2):
        return f"the hyper draws have ESS {ess:.0f} (limit {MIN_ESS}) and Pareto k {k:.2f} (limit {MAX_PARETO_K})"
    return ""


def _verdicts(idata: Result, always_k: bool) -> pd.DataFrame:
    figures, draw_ess = figures_of(idata), by_event(group(idata, STATS)["ess"])
    names = ["num_samples", "marginal_ess", "in_fit", "enumerated", "hyper_ess", "hyper_pareto_k"]
    table = figures[names].to_dataframe().rename(columns={"marginal_ess": "ess"}).astype({"in_fit": bool})
    table["min_ess"], table["low_ess"] = draw_ess.min(1), np.quantile(draw_ess, 0.1, axis=1, method="lower")
    table["pareto_k"] = [
        pareto_k(marginal) if always_k or ess < ESS_THAT_OUTWEIGHS_K else np.nan
        for marginal, ess in zip(weights(idata).values(), table["ess"], strict=True)
    ]
    table[["reason", "advice"]] = [_judge(event, draw_ess.shape[1]) for event in table.itertuples()]
    return table.assign(ok=table["reason"] == "")


def _judge(event: Any, count: int) -> tuple[str, str]:
    """The first thing wrong with an event, and its remedy."""

    def more_samples(factor: float) -> str:
        needed = event.num_samples * factor
        return f"Use about {round(needed, 1 - int(math.log10(needed))):,.0f} samples or more, not {event.num_samples:,}"

    if event.min_ess == 0:
        return (
            "no sample has weight at some hyper draws",
            "Check the population's bounds, and that the event was in the fit.",
        )
    if not event.in_fit and (concern := resampling_concern(event.hyper_ess, event.hyper_pareto_k, count)):
        return f"as a new event, {concern}", "Refit with this event included."
    if event.enumerated:
        return "", ""
    rerun = "measure the event again under a prior closer to the population"
    if not event.ess >= MIN_ESS:
        return (
            f"its ESS is {np.floor(event.ess):.0f} (limit {MIN_ESS})",
            f"{more_samples(_TARGET_ESS / event.ess)}, or {rerun}.",
        )
    if event.low_ess < MIN_DRAW_ESS:
        reason = f"at a tenth of the hyper draws its ESS is {event.low_ess:.1f} or less (limit {MIN_DRAW_ESS})"
        return reason, f"{more_samples(MIN_ESS / event.low_ess)}: the population is narrower than they resolve."
    if not (event.pareto_k <= MAX_PARETO_K or event.ess >= ESS_THAT_OUTWEIGHS_K):
        reason = f"its weights have a heavy tail, with Pareto k {event.pareto_k:.2f} (limit {MAX_PARETO_K})"
        return reason, f"{more_samples(10 * _TARGET_ESS / event.ess)}, or better, {rerun}."
    return "", ""
