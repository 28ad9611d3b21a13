"""Which events a fit smooths, going by the draws that it has so far, and what that leaves uncertain."""

import copy
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import Any

import jax
import numpy as np
import pandas as pd

from ..catalog.tables import Table, components
from ..errors import InputError
from ..kernel.workers import cores
from ..population.smoother import Smoothed, Trial, may_help, smoothed_event
from ..results.diagnostics import MIN_DRAW_ESS, MIN_ESS
from . import joint
from .likelihood import Evaluation, Likelihood
from .nuts import NoStartingPoint

_NOISY, _SOUND_ESS, _MOST_EVENTS = 0.3, 400, 1000
_MOST_NOT_NORMAL = 0.2
_MOST_FITS, _MOST_JOINT_DIVERGENCES, _NUMBERS_FOR_A_PILOT = 4, 0.05, 4
Fits = dict[int, Smoothed]


class _Restart(Exception):
    """The argument is the events to smooth."""


def sample_and_smooth(
    run: Callable[..., Any], likelihood: Likelihood, may_smooth: bool
) -> tuple[Table, Table, "Review"]:
    """Run a sampler, and again while smoothing mends its likelihood. The middle result is the sampler's statistics."""
    fitted: Fits = {}
    may_be_joint, has_looked = True, not may_smooth

    def look(hyper: Table, terms: Evaluation) -> None:
        """A noisy likelihood is slow to sample, so do not wait for the end."""
        nonlocal has_looked
        if not has_looked and _is_noisy(terms.log_evidence_variance):
            has_looked = True
            if improvements := Review(likelihood, hyper, terms, fitted).improvements():
                raise _Restart(improvements)

    if may_smooth and not likelihood.smoothed and joint.suits(likelihood.population, _NUMBERS_FOR_A_PILOT):
        with suppress(InputError, NoStartingPoint):
            likelihood.use(_after_a_pilot(run, likelihood, fitted).improvements(), may_be_joint)
    for fits_left in reversed(range(_MOST_FITS)):
        has_looked = not (may_smooth and fits_left > 1)
        try:
            hyper, terms, stats = run(likelihood, look=look)
        except _Restart as restart:
            likelihood.use(restart.args[0], may_be_joint)
            continue
        review = Review(likelihood, hyper, terms, fitted)
        improvements = review.improvements() if may_smooth and fits_left else {}
        if likelihood.joint and fits_left and stats["diverging"].mean() > _MOST_JOINT_DIVERGENCES:
            may_be_joint, improvements = False, improvements or {i: x.smoothed for i, x in review.trials.items()}
        if not improvements:
            break
        likelihood.use(improvements, may_be_joint)
    return hyper, stats, review


def _after_a_pilot(run: Callable[..., Any], likelihood: Likelihood, fitted: Fits) -> "Review":
    """With many numbers to an event, a short fit with all smoothed shows soonest where the weights fail."""
    if len(likelihood.catalog) > _MOST_EVENTS:
        raise InputError("There are too many events to smooth them all.")
    events, pilot = list(likelihood.catalog.events.values()), copy.copy(likelihood)
    fitted |= _each(lambda i: smoothed_event(likelihood.population, events[i], i), range(len(events)))
    pilot.use(fitted, may_be_joint=True)
    hyper = run(pilot, num_warmup=150, num_samples=100, num_chains=2, look=lambda *_: None)[0]
    flat = {name: x.reshape(-1, *x.shape[2:]) for name, x in hyper.items()}
    at_draws = jax.jit(lambda blocks, draws: jax.lax.map(partial(likelihood.terms, blocks), draws))
    return Review(likelihood, hyper, jax.tree.map(np.asarray, at_draws(likelihood.blocks, flat)), fitted)


class Review:
    """A look at a fit's draws. ``fitted`` keeps the events' densities from one look to the next."""

    def __init__(self, likelihood: Likelihood, hyper: Table, terms: Evaluation, fitted: Fits) -> None:
        self.terms, self._fitted, self._has_edges = terms, fitted, likelihood.population.has_edges
        self._likelihood, self._events = likelihood, list(likelihood.catalog.events.values())
        self._hyper = {name: x.reshape(-1, *x.shape[2:]) for name, x in hyper.items()}
        self._variance = terms.log_evidence_variance.reshape(-1, len(self._events))
        self._smoother = likelihood.smoother(self._hyper, len(self._variance))
        self.trials = _each(lambda i: self._smoother.forced(likelihood.smoothed[i]), list(likelihood.smoothed))
        """Of the events that the fit smoothed."""

    def improvements(self) -> dict[int, Smoothed]:
        """Events that fall short and prove better smoothed, and those that need their fresh rows moved.

        Noise lowers a log likelihood, and so keeps a sampler out of where the samples run out. It shows in the draws
        that come nearest.
        """
        low = np.quantile(self._variance, 0.95, axis=0)
        is_short = (self._variance.mean(0) > 1 / MIN_ESS) | (np.quantile(self._variance, 0.9, 0) > 1 / MIN_DRAW_ESS)
        is_smoothed = np.isin(np.arange(len(low)), list(self.trials))
        if _is_noisy(self._variance[:, ~is_smoothed]):
            is_short |= low > 1 / _SOUND_ESS
        worst = [i for i in np.argsort(-low) if is_short[i] and not is_smoothed[i]][:_MOST_EVENTS]
        added = _each(self._if_better, worst)
        is_unfocused = any(self._likelihood.smoothed[i].focus is None for i in self.trials)
        if added or (is_unfocused and _is_noisy(self._variance[:, is_smoothed])):
            return {position: trial.smoothed for position, trial in (self.trials | added).items()}
        return {}

    def unmended(self) -> list[str]:
        """The events, worst first, that are not smoothed and whose samples leave the likelihood noisy."""
        variance = self._variance * ~np.isin(np.arange(len(self._events)), list(self.trials))
        low = np.quantile(variance, 0.95, axis=0)
        is_short = low > (1 / MIN_ESS if _is_noisy(variance) else 1 / (2 * MIN_DRAW_ESS))
        matters = _is_noisy(variance) or (variance.mean(0) > 1 / (4 * MIN_DRAW_ESS)).any()
        return [self._events[i].name for i in np.argsort(-low) if is_short[i] and matters]

    def evidences(self) -> tuple[np.ndarray, np.ndarray]:
        """Each event's log Z at each draw, and its variance with that of any fitted density."""
        log_evidence, variance = self.terms.log_evidence.copy(), self.terms.log_evidence_variance.copy()
        if together := self._likelihood.joint:
            for array, values in zip((log_evidence, variance), together.evidences(self._hyper), strict=True):
                array[..., together.positions] = values.reshape(*array.shape[:2], -1)
        for position, trial in self.trials.items():
            variance[..., position] += trial.log_evidence_variance
        return log_evidence, variance

    def errors(self) -> pd.Series:
        """How far the fitted densities leave each hyperparameter's mean uncertain, in standard deviations."""
        values = np.hstack([x.reshape(len(x), -1) for x in self._hyper.values()], dtype=float)
        shifts = np.array([trial.shifts(values[trial.hyper_draws]) for trial in self.trials.values()])
        # Events are often alike, so tails that a few of them reveal may be hidden in all. Else they are not assumed.
        not_normal = np.mean([not trial.smoothed.likelihood.best.is_normal for trial in self.trials.values()])
        shifts = shifts if not_normal > _MOST_NOT_NORMAL or len(shifts) < 10 else shifts[:, ::2]
        labels = [label for name, x in self._hyper.items() for label in components(name, x.shape[1:])]
        return pd.Series(np.sqrt(shifts.var(1).sum(0) + shifts.mean(1).sum(0) ** 2), labels)

    def _if_better(self, position: int) -> Trial | None:
        event = self._events[position]
        try:
            smoothed = self._fitted.get(position) or smoothed_event(self._likelihood.population, event, position)
        except InputError:
            return None
        self._fitted[position], numbers = smoothed, len(smoothed.likelihood.columns)
        ess = 1 / (np.quantile(self._variance[:, position], 0.95) + 1 / event.size)
        # The next fit may well go further, and a normal density has little to lose.
        if smoothed.likelihood.best.is_normal:
            ess = min(ess, MIN_ESS)
        elif not may_help(ess, event.size, numbers) or (numbers > 1 and self._has_edges):
            return None  # A fitted bound would rest on the tails of a mixture.
        return trial if (trial := self._smoother.trial(smoothed)) and trial.beats(ess) else None


def _is_noisy(variances: np.ndarray) -> bool:
    return bool(np.quantile(variances.sum(-1), 0.95) > _NOISY)


def _each(attempt: Callable[[int], Any], positions: Sequence[int]) -> dict[int, Any]:
    with ThreadPoolExecutor(cores()) as threads:
        return {i: x for i, x in zip(positions, threads.map(attempt, positions), strict=True) if x}
