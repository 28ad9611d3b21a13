"""Reweighting one event: the unit of work that a thread or a remote worker takes."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from ..catalog.events import Event
from ..catalog.tables import Table
from ..errors import about
from ..inference_data import pareto_k
from ..kernel.sweeper import Weighed
from ..kernel.workers import Portable
from ..numerics.streams import stream
from ..numerics.weighted import kish, moments, normalised, systematic
from ..population.failures import check_evidence
from ..population.model import Ready
from ..population.script import Script, check_evidences, probe_draws
from .reach import beyond_edges, tail_probability


class Task(NamedTuple):
    """An event, and its place in the catalog and in the fit."""

    event: Event
    position: int
    in_fit: bool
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


@dataclass
class Reweighter:
    """What the events of one call to `reweight` share."""

    ready: Portable[Ready]
    count: int
    seed: tuple[int, ...]
    columns: list[str]
    allow_empty: bool
    log_selection: np.ndarray | None

    def __post_init__(self) -> None:
        self.population, self.sweeper = self.ready.value.population, self.ready.value.sweeper

    def __call__(self, task: Task, map_calls: Callable[..., Iterable[Any]] = map) -> Reweighted:
        event = task.event
        covariates = self.population.covariates(event.covariates, task.position)
        samples = self.population.samples(event, covariates)
        rng = self.stream(event)
        uniforms, hyper_draw = rng.random(self.count), np.arange(self.count)
        figures: dict[str, Any] = {"hyper_ess": self.count, "hyper_pareto_k": np.nan}
        weigh = partial(
            self.sweeper.weigh, samples.columns, samples.log_base, covariates, uniforms, map_calls=map_calls
        )
        weighed = task.weighed or weigh()
        if isinstance(self.population, Script):
            check_evidences(self.population, event.label, weighed.log_evidence[probe_draws(self.count)])
        # A new event need not have weight at every draw: resampling passes over the others.
        resampled = not task.in_fit and bool(np.isfinite(weighed.log_evidence).any())
        with about(event.label):
            check_evidence(self.sweeper, samples, covariates, weighed.log_evidence, self.allow_empty or resampled)
        if resampled:
            importance = normalised(weighed.log_evidence - self.log_selection)
            figures = {"hyper_ess": kish(importance), "hyper_pareto_k": pareto_k(importance)}
            hyper_draw = systematic(rng, importance)
            weighed = weigh(hyper_draw)

        filled = np.isfinite(weighed.log_evidence)
        row = np.where(filled, weighed.row, -1)
        stats = {"index": row, "hyper_draw": hyper_draw, "log_evidence": weighed.log_evidence}
        stats["ess"] = np.where(filled, weighed.ess, 0)
        draws = {name: samples.table[name][row] for name in self.columns if name in event.forms}
        weights = weighed.marginal.sum(0) / (weighed.marginal.sum() or np.nan)
        parameters, enumerated = self.population.parameters, self.population.is_enumerated(event)
        matrix, redundancy = samples.matrix(parameters), 1.0 if enumerated else samples.redundancy(parameters)
        by_parameter = self._moments(matrix, samples.own_weights, weights, weighed, redundancy)
        beyond = beyond_edges(self.population, self.sweeper, samples, event.prior, covariates, weights)
        numbers = [(name, element) for name in parameters for element in range(math.prod(event.forms[name].shape))]
        by_parameter["beyond_edge"] = np.array([beyond.get(number, 0.0) for number in numbers])
        figures |= {
            "num_samples": event.size,
            "redundancy": redundancy,
            "marginal_ess": kish(weights) / redundancy,
            "original_ess": kish(samples.own_weights) / redundancy,
            "share_inside": samples.own_weights @ (weights > 0),
            "tail_probability": tail_probability(samples, matrix, by_parameter["mean"]),
            "in_fit": np.int8(task.in_fit),
            "enumerated": np.int8(enumerated),
        }
        return Reweighted(draws, stats, weights, figures, by_parameter, event.digests(samples.table, self.columns))

    def stream(self, event: Event) -> np.random.Generator:
        """An event's random numbers, which begin with a uniform for each hyper draw."""
        return stream(self.seed, "reweight", event.name)

    def _moments(
        self, x: np.ndarray, own_weights: np.ndarray, weights: np.ndarray, weighed: Weighed, redundancy: float
    ) -> dict[str, np.ndarray]:
        """Each parameter's mean and spread, before and after, and the two parts of the mean's error."""
        before, after = moments(x, own_weights), moments(x, weights)
        batches = weighed.marginal[weighed.marginal.any(1)]
        if len(batches) > 1:
            shares = batches.sum(1)
            draw_mcse = moments(x @ batches.T / shares, shares / shares.sum()).sd / np.sqrt(len(batches) - 1)
        else:
            draw_mcse = after.sd / np.sqrt(self.count)  # An upper bound.
        return {
            "mean": after.mean,
            "sd": after.sd,
            "original_mean": before.mean,
            "original_sd": before.sd,
            "sample_mcse": after.mean_error * np.sqrt(redundancy),
            "draw_mcse": draw_mcse,
        }
