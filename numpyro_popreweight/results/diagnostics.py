"""Whether each event's result can be trusted. docs/validation.md has the simulation behind the thresholds."""

import math
from typing import Any

import numpy as np
import pandas as pd

from ..errors import listing, warn
from ..inference_data import Result, by_event, group, pareto_k
from .fit_trouble import fit_warnings, repeat_fit_warnings
from .groups import STATS, figures_of, weights

MIN_ESS = 50
MAX_PARETO_K = 0.7
ESS_THAT_OUTWEIGHS_K = 200
MIN_DRAW_ESS = 5
"""For all but a tenth of the hyper draws."""
MIN_SHARE_INSIDE, MAX_BEYOND_EDGE = 0.05, 0.1
FAR_FROM_THE_FIT = 1e-5
"""A smoothed event's draws may not lie further out than this in its fitted density."""
MIN_SMOOTHED_ESS = 25
_TARGET_ESS = 400
_FAR_TAIL = 0.002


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

        - ``num_samples``, ``ess``: the rows, and the effective sample size of their marginal weights
        - ``redundancy``: the rows that are worth one independent sample. Every ESS here is Kish's, divided by this
        - ``min_ess``, ``low_ess``: the least ESS at one hyper draw, and the ESS that a tenth of the draws fall below
        - ``distinct``: the number of different rows drawn
        - ``pareto_k``: the tail shape of the marginal weights; -inf if they are bounded, NaN if too few
        - ``mcse``: the Monte Carlo error of the mean, in reweighted standard deviations, for the worst parameter
        - ``shift``, ``shifted``: how far the mean moved, in original standard deviations, and for which parameter
        - ``in_fit``, ``hyper_ess``, ``hyper_pareto_k``: for a new event, how well resampling gave its hyper draws
        - ``smoothed``: whether its draws come from a fitted density. Then ``ess`` is the number of independent samples
          that would have the same error, that of the fit included; ``min_ess`` and ``low_ess`` count fresh rows
        - ``ok``, and if not, the ``reason`` and the ``advice``

        Its ``attrs["fit_warnings"]`` lists what is known against the fit.

    Warns
    -----
    ReweightingWarning
        If the fit cannot be trusted.

    Examples
    --------
    >>> import numpyro_popreweight as pr
    >>> problem = pr.toy.NormalNormal(num_events=3)
    >>> catalog = pr.Catalog(problem.events, log_prior="log_prior")
    >>> idata = pr.reweight(problem.hyperposterior(), problem.model, catalog)
    >>> pr.diagnose(idata)["ok"].to_dict()
    {'event_0': True, 'event_1': True, 'event_2': True}
    """
    repeat_fit_warnings(idata)
    table = event_table(idata)
    table.attrs["fit_warnings"] = fit_warnings(idata)
    return table


def event_table(idata: Result) -> pd.DataFrame:
    """The table that `diagnose` gives."""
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
    return table[[*order.split(), "redundancy", "smoothed", "ok", "reason", "advice"]]


def warn_if_unreliable(idata: Result) -> None:
    """Repeat the fit's warnings, and give one for each kind of event that `diagnose` would flag."""
    repeat_fit_warnings(idata)
    table = _verdicts(idata, always_k=False)
    flagged = table[~table["ok"]].sort_values("ess")
    kinds = [event.reason in (_out_of_reach(event) or ()) for event in flagged.itertuples()]
    for out_of_reach, events in flagged.groupby(np.array(kinds, bool)):
        problem = "The samples miss the population" if out_of_reach else "Too few effective samples"
        headline = f"{problem} for {len(events)} of {len(table)} events: {listing(events.index, 20)}."
        details = [f"  {name}: {event.reason}. {event.advice}" for name, event in events.head(3).iterrows()]
        warn("\n".join([headline, *details, "diagnose(idata) has the figures and advice for each."]))


def shortfall(marginal: np.ndarray, ess: float, draw_ess: np.ndarray) -> float | None:
    """What an event's weights are worth, if that is too little."""
    worth = min(ess, np.quantile(draw_ess, 0.1, method="lower") * MIN_ESS / MIN_DRAW_ESS)
    is_short = worth < MIN_ESS or (ess < ESS_THAT_OUTWEIGHS_K and not pareto_k(marginal) <= MAX_PARETO_K)
    return worth if is_short else None


def resampling_concern(ess: float, k: float, count: int) -> str:
    """Why resampled hyper draws cannot be trusted, or nothing if they can."""
    if ess < min(MIN_ESS, count / 2) or not (k <= MAX_PARETO_K or ess > count / 2):
        return f"the hyper draws have ESS {ess:.0f} (limit {MIN_ESS}) and Pareto k {k:.2f} (limit {MAX_PARETO_K})"
    return ""


def _verdicts(idata: Result, always_k: bool) -> pd.DataFrame:
    figures, draw_ess = figures_of(idata), by_event(group(idata, STATS)["ess"])
    names = ["num_samples", "marginal_ess", "in_fit", "enumerated", "hyper_ess", "hyper_pareto_k"]
    names += ["redundancy", "share_inside", "tail_probability", "smoothed"]
    table = figures[names].to_dataframe().rename(columns={"marginal_ess": "ess"})
    table = table.astype({"in_fit": bool, "smoothed": bool})
    beyond, draw_ess = (
        figures["beyond_edge"].values,
        draw_ess / np.where(table["smoothed"], 1, table["redundancy"])[:, None],
    )
    table["beyond_edge"], table["edge"] = beyond.max(1), figures["parameter"].values[beyond.argmax(1)]
    table["min_ess"], table["low_ess"] = draw_ess.min(1), np.quantile(draw_ess, 0.1, axis=1, method="lower")
    table["pareto_k"] = [
        pareto_k(marginal) if not smoothed and (always_k or ess < ESS_THAT_OUTWEIGHS_K) else np.nan
        for marginal, ess, smoothed in zip(weights(idata).values(), table["ess"], table["smoothed"], strict=True)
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
    if out_of_reach := _out_of_reach(event):
        return out_of_reach
    rerun = "measure the event again under a prior closer to the population"
    if event.smoothed and not event.ess >= MIN_SMOOTHED_ESS:
        reason = f"even smoothed, its mean is uncertain by {event.ess**-0.5:.2f} sd (limit {MIN_SMOOTHED_ESS**-0.5})"
        return reason, f"{more_samples(_TARGET_ESS / event.ess)}, or {rerun}."
    if event.smoothed and event.low_ess < MIN_DRAW_ESS:
        reason = f"even smoothed, its ESS at a tenth of the hyper draws is {event.low_ess:.1f} (limit {MIN_DRAW_ESS})"
        return reason, "If a spread is really zero, make that column a deterministic site."
    if event.smoothed:
        return "", ""
    if not event.ess >= MIN_ESS and event.redundancy >= 2:
        return (
            f"its rows are autocorrelated or repeated, so that {event.redundancy:,.0f} are worth one, and its ESS is "
            f"{np.floor(event.ess):.0f} (limit {MIN_ESS})",
            f"Run its sampler about {_TARGET_ESS / event.ess:,.0f} times as long: copies of rows add nothing.",
        )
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


def _out_of_reach(event: Any) -> tuple[str, str] | None:
    """What more samples would not mend."""
    if event.beyond_edge > MAX_BEYOND_EDGE:
        return (
            f"its samples of {event.edge!r} pile against a bound of the default prior, which the population crosses",
            "Measure the event again under a wider prior or, if the bound is real, give the population the same one.",
        )
    excluded = max(event.share_inside, event.tail_probability) < MIN_SHARE_INSIDE
    is_far = event.tail_probability < _FAR_TAIL and not event.ess >= MIN_ESS
    if event.tail_probability < FAR_FROM_THE_FIT if event.smoothed else excluded or is_far:
        share = event.share_inside if excluded else event.tail_probability
        return (
            f"it lies almost wholly outside the population, which only {share:.1%} of its samples reach",
            "Check the units and the population's bounds, and whether the event is an outlier that the model lacks.",
        )
    return None
