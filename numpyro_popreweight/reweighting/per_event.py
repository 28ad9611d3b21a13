"""Reweighting one event: the unit of work that a thread or a remote worker takes."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np

from ..catalog.events import Event, Samples
from ..catalog.tables import Table
from ..errors import InputError, about
from ..inference_data import pareto_k
from ..kernel.sweeper import Sweeper, Weighed
from ..kernel.workers import Portable
from ..numerics.streams import stream
from ..numerics.weighted import kish, moments, normalised, systematic
from ..population.failures import check_evidence
from ..population.model import Ready
from ..population.script import Script, check_evidences, probe_draws
from ..population.smoother import Smooth, Smoother, Trial, may_help, smoothed_event
from ..results.diagnostics import shortfall
from ..smoothing.nearest import nearest_rows, row_weights
from .reach import beyond_edges, tail_probability, worth_of

_DETAIL = 4
Outcome = tuple[Table, dict[str, np.ndarray], np.ndarray, dict[str, Any], dict[str, np.ndarray]]
"""Any fresh draws; then the statistics, weights, figures and moments, as far as they depend on smoothing."""


class Task(NamedTuple):
    """An event, and its place in the catalog and in the fit."""

    event: Event
    position: int
    in_fit: bool
    smooth: Smooth
    weighed: Weighed | None = None
    """The event under each hyper draw, if all events were weighed together."""


class Reweighted(NamedTuple):
    """All that is kept of one event."""

    draws: Table
    stats: dict[str, np.ndarray]
    weights: np.ndarray
    figures: dict[str, Any]
    moments: dict[str, np.ndarray]
    digests: dict[str, int]


@dataclass(frozen=True)
class Pass:
    """A table under the hyper draws that its event goes with."""

    weighed: Weighed
    hyper_draw: np.ndarray
    figures: dict[str, float]

    @cached_property
    def weights(self) -> np.ndarray:
        """The marginal weights."""
        return self.weighed.marginal.sum(0) / (self.weighed.marginal.sum() or np.nan)

    @cached_property
    def filled(self) -> np.ndarray:
        """The draws at which some row has weight."""
        return np.isfinite(self.weighed.log_evidence)

    def stats(self, rows: np.ndarray) -> dict[str, np.ndarray]:
        """What is kept of each draw, given the event's row for each."""
        stats = {"index": np.where(self.filled, rows, -1), "hyper_draw": self.hyper_draw}
        return stats | {"log_evidence": self.weighed.log_evidence, "ess": np.where(self.filled, self.weighed.ess, 0)}


@dataclass
class Reweighter:
    """What the events of one call to `reweight` share."""

    ready: Portable[Ready]
    hyper: Table
    count: int
    seed: tuple[int, ...]
    columns: list[str]
    allow_empty: bool
    log_selection: np.ndarray | None

    def __post_init__(self) -> None:
        self.population, self.sweeper = self.ready.value.population, self.ready.value.sweeper
        self._smoother = Smoother(self.population, self.hyper, self.count, _DETAIL)

    def __call__(self, task: Task, map_calls: Callable[..., Iterable[Any]] = map) -> Reweighted:
        event, population = task.event, self.population
        covariates = population.covariates(event.covariates, task.position)
        samples = population.samples(event, covariates)
        enumerated, matrix = population.is_enumerated(event), samples.matrix(population.parameters)
        redundancy = 1.0 if enumerated else samples.redundancy(population.parameters)
        if task.smooth is True:
            trial: Trial | None = self._smoother.forced(smoothed_event(population, event, task.position, samples))
        else:
            plain = self._pass(task, self.sweeper, samples, covariates, map_calls, task.weighed)
            ess = worth_of(plain.weights, samples, matrix, redundancy)
            trial = self._worthwhile(task, samples, plain, ess, redundancy) if task.smooth and not enumerated else None
        if trial:
            outcome = self._smoothly(task, samples, trial, map_calls)
        else:
            outcome = self._plainly(samples, matrix, plain, ess, redundancy)

        draws, stats, weights, figures, by_parameter = outcome
        before = moments(matrix, samples.own_weights)
        beyond = beyond_edges(population, self.sweeper, samples, event.prior, covariates, weights)
        numbers = [(name, i) for name in population.parameters for i in range(math.prod(event.forms[name].shape))]
        by_parameter |= {"original_mean": before.mean, "original_sd": before.sd}
        by_parameter["beyond_edge"] = np.array([beyond.get(number, 0.0) for number in numbers])
        figures |= {
            "num_samples": event.size,
            "redundancy": redundancy,
            "original_ess": kish(samples.own_weights) / redundancy,
            "in_fit": np.int8(task.in_fit),
            "enumerated": np.int8(enumerated),
            "smoothed": np.int8(trial is not None),
        }
        draws = {name: samples.table[name][stats["index"]] for name in self.columns if name in event.forms} | draws
        return Reweighted(draws, stats, weights, figures, by_parameter, event.digests(samples.table, self.columns))

    def stream(self, event: Event) -> np.random.Generator:
        """An event's random numbers, which begin with a uniform for each hyper draw."""
        return stream(self.seed, "reweight", event.name)

    def _pass(
        self,
        task: Task,
        sweeper: Sweeper,
        samples: Samples,
        covariates: Table,
        map_calls: Callable[..., Iterable[Any]],
        weighed: Weighed | None = None,
    ) -> Pass:
        rng = self.stream(task.event)
        uniforms = rng.random(self.count)
        weigh = partial(sweeper.weigh, samples.columns, samples.log_base, covariates, uniforms, map_calls=map_calls)
        weighed = weighed or weigh()
        if isinstance(self.population, Script):
            check_evidences(self.population, task.event.label, weighed.log_evidence[probe_draws(self.count)])
        # A new event need not have weight at every draw: resampling passes over the others.
        resampled = not task.in_fit and bool(np.isfinite(weighed.log_evidence).any())
        with about(task.event.label):
            check_evidence(sweeper, samples, covariates, weighed.log_evidence, self.allow_empty or resampled)
        if not resampled:
            return Pass(weighed, np.arange(self.count), {"hyper_ess": self.count, "hyper_pareto_k": np.nan})
        importance = normalised(weighed.log_evidence - self.log_selection)
        hyper_draw = systematic(rng, importance)
        figures = {"hyper_ess": kish(importance), "hyper_pareto_k": pareto_k(importance)}
        return Pass(weigh(hyper_draw), hyper_draw, figures)

    def _worthwhile(self, task: Task, samples: Samples, plain: Pass, ess: float, redundancy: float) -> Trial | None:
        """A trial of the event's smooth likelihood, if its samples fall short and that does better."""
        if not plain.filled.all() or not (worth := shortfall(plain.weights, ess, plain.weighed.ess / redundancy)):
            return None
        if not may_help(worth, kish(samples.own_weights) / redundancy, len(samples.matrix(self.population.parameters))):
            return None
        try:
            smoothed = smoothed_event(self.population, task.event, task.position, samples)
        except InputError:
            return None
        trial = self._smoother.trial(smoothed, plain.hyper_draw)
        return trial if trial and trial.beats(worth) else None

    def _plainly(self, samples: Samples, matrix: np.ndarray, plain: Pass, ess: float, redundancy: float) -> Outcome:
        weights, marginal = plain.weights, plain.weighed.marginal
        after, batches = moments(matrix, weights), marginal[marginal.any(1)]
        if len(batches) > 1:
            shares = batches.sum(1)
            draw_mcse = moments(matrix @ batches.T / shares, shares / shares.sum()).sd / np.sqrt(len(batches) - 1)
        else:
            draw_mcse = after.sd / np.sqrt(self.count)  # An upper bound.
        figures = plain.figures | {
            "marginal_ess": ess,
            "share_inside": samples.own_weights @ (weights > 0),
            "tail_probability": tail_probability(samples, matrix, after.mean),
        }
        errors = {"sample_mcse": after.mean_error * np.sqrt(redundancy), "draw_mcse": draw_mcse}
        return {}, plain.stats(plain.weighed.row), weights, figures, {"mean": after.mean, "sd": after.sd} | errors

    def _smoothly(self, task: Task, samples: Samples, trial: Trial, map_calls: Callable[..., Iterable[Any]]) -> Outcome:
        smoothed, likelihood = trial.smoothed, trial.smoothed.likelihood
        rows, (columns, log_base, covariates), sweeper = self._smoother.prepared(smoothed)
        fresh = self._pass(task, sweeper, Samples(columns, columns, np.exp(log_base), log_base), covariates, map_calls)
        values = self._smoother.values(smoothed, rows, fresh.weighed, fresh.hyper_draw)
        values[~fresh.filled] = values[fresh.filled.argmax()]  # They are blanked later.
        nearest, filled = nearest_rows(likelihood, values), values[fresh.filled]
        draw_mcse = filled.std(0) / np.sqrt(len(filled))
        if task.in_fit and len(filled) < len(trial.values) / 2:  # So few draws would make the marginal figures noisy.
            filled = trial.values
        weights = row_weights(likelihood, filled, task.event.size)

        modelled = np.isin(likelihood.columns, self.population.parameters)
        mean, sd, error = filled.mean(0)[modelled], filled.std(0)[modelled], trial.errors[modelled]
        error = np.sqrt(error**2 + 1 / kish(fresh.weights))
        figures = fresh.figures | {"marginal_ess": error.max() ** -2, "share_inside": 1.0}
        figures["tail_probability"] = trial.tail_probability
        by_parameter = {"mean": mean, "sd": sd, "sample_mcse": error * sd, "draw_mcse": draw_mcse[modelled]}
        return likelihood.as_columns(values), fresh.stats(nearest), weights, figures, by_parameter
