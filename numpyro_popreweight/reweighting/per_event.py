"""Reweighting one event: the unit of work that a thread or a remote worker takes."""

from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np

from ..catalog.events import Event, Samples
from ..catalog.injections import Injections
from ..catalog.tables import Table, refuse_rows
from ..compiler.graph import evaluate
from ..compiler.tracing import precision
from ..errors import InputError, about
from ..inference_data import pareto_k
from ..kernel.sweeper import Sweeper, Weighed
from ..kernel.workers import Portable, cores, in_order
from ..numerics.streams import stream
from ..numerics.weighted import kish, moments, normalised, systematic
from ..population import Population


class Task(NamedTuple):
    """An event, and its place in the catalog and in the fit."""

    event: Event
    position: int
    in_fit: bool


class Reweighted(NamedTuple):
    """All that is kept of one event."""

    draws: Table
    stats: dict[str, np.ndarray]
    weights: np.ndarray
    figures: dict[str, Any]
    moments: dict[str, np.ndarray]


@dataclass
class Reweighter:
    """What the events of one call to `reweight` share."""

    portable_population: Portable
    hyper: dict[str, np.ndarray]
    count: int
    seed: tuple[int, ...]
    columns: list[str]
    allow_empty: bool
    log_selection: np.ndarray | None
    sizes: list[int]
    calls_per_event: int

    def __post_init__(self) -> None:
        self.population: Population = self.portable_population.value
        self.sweeper = Sweeper(self.population.stages, self.hyper, self.count, self.sizes, self.calls_per_event)

    def __call__(self, task: Task, map_calls: Callable[..., Iterable[Any]] = map) -> Reweighted:
        event = task.event
        samples, covariates = self.population.samples(event), self.population.covariates(event, task.position)
        rng = stream(self.seed, "reweight", event.name)
        uniforms, hyper_draw = rng.random(self.count), np.arange(self.count)
        figures: dict[str, Any] = {"hyper_ess": self.count, "hyper_pareto_k": np.nan}
        weighed = self.sweeper.weigh(samples, covariates, uniforms, map_calls=map_calls)
        # A new event need not have weight at every draw: resampling passes over the others.
        resampled = not task.in_fit and bool(np.isfinite(weighed.log_evidence).any())
        with about(event.label):
            check_evidence(self.sweeper, samples, covariates, weighed.log_evidence, self.allow_empty or resampled)
        if resampled:
            importance = normalised(weighed.log_evidence - self.log_selection)
            figures = {"hyper_ess": kish(importance), "hyper_pareto_k": pareto_k(importance)}
            hyper_draw = systematic(rng, importance)
            weighed = self.sweeper.weigh(samples, covariates, uniforms, hyper_draw, map_calls)

        filled = np.isfinite(weighed.log_evidence)
        row = np.where(filled, weighed.row, -1)
        stats = {"index": row, "hyper_draw": hyper_draw, "log_evidence": weighed.log_evidence}
        stats["ess"] = np.where(filled, weighed.ess, 0)
        draws = {name: samples.table[name][row] for name in self.columns if name in event.forms}
        weights = weighed.marginal.sum(0) / (weighed.marginal.sum() or np.nan)
        figures |= {
            "num_samples": event.size,
            "marginal_ess": kish(weights),
            "original_ess": kish(samples.own_weights),
            "in_fit": np.int8(task.in_fit),
            "enumerated": np.int8(self.population.is_enumerated(event)),
        }
        return Reweighted(draws, stats, weights, figures, self._moments(samples, weights, weighed))

    def _moments(self, samples: Samples, weights: np.ndarray, weighed: Weighed) -> dict[str, np.ndarray]:
        """Each parameter's mean and spread, before and after, and the two parts of the mean's error."""
        columns = [samples.table[name].reshape(len(weights), -1).T for name in self.population.parameters]
        x = np.where(samples.own_weights > 0, np.vstack(columns, dtype=float), 0)
        before, after = moments(x, samples.own_weights), moments(x, weights)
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
            "sample_mcse": after.mean_error,
            "draw_mcse": draw_mcse,
        }


def weigh_injections(
    population: Population, injections: Injections, hyper: Table, count: int, rng: np.random.Generator | None = None
) -> Weighed:
    """The injections under each hyper draw. Their evidence is ξ."""
    samples = population.samples(injections.event)
    sweeper = Sweeper(population.stages, hyper, count, [len(injections)], 2 * cores())
    with ThreadPoolExecutor(cores()) as threads, about(injections.event.label):
        weighed = sweeper.weigh(
            samples, {}, rng.random(count) if rng else None, map_calls=partial(in_order, threads, ahead=2 * cores())
        )
        check_evidence(sweeper, samples, {}, weighed.log_evidence, may_be_empty=True)
        if (empty := weighed.log_evidence == -np.inf).any():
            raise InputError(
                f"none has any weight at {empty.sum()} of {count} hyper draws. They must cover every fitted population."
            )
    return weighed


def check_evidence(
    sweeper: Sweeper, samples: Samples, covariates: dict[str, np.ndarray], log_evidence: np.ndarray, may_be_empty: bool
) -> None:
    """Turn a log evidence that is not finite into an error that shows its cause."""
    broken = np.isnan(log_evidence) | (log_evidence == np.inf)
    bad = broken if broken.any() or may_be_empty else log_evidence == -np.inf
    if not bad.any():
        return
    draw = int(bad.argmax())
    hyper = {name: values[draw] for name, values in sweeper.hyper.items()}
    where = f"at {bad.sum()} of {len(bad)} hyper draws, first at draw {draw} ({_values(hyper)})"
    if not broken.any():
        spans = ", ".join(f"{name} from {x.min():.4g} to {x.max():.4g}" for name, x in samples.columns.items())
        raise InputError(
            f"no sample has any weight {where}. All lie outside the population's support: {spans}. Check the "
            "units and the model's bounds and arguments. If the event was not in the fit, list it in new_events=; "
            "to store NaN for these draws, pass on_empty='nan'."
        )
    node = sweeper.stages.log_density
    with precision(node.dtype):
        at_row = jax.vmap(lambda row: evaluate(node, sample=row, event=covariates, hyper=hyper))
        log_density = np.asarray(at_row(samples.columns))
    rows = ~(log_density < np.inf) & (samples.own_weights > 0)
    sample = _values({name: x[rows.argmax()] for name, x in samples.columns.items()})
    advice = (
        "A density can be infinite on a bound, like Beta at 0 or 1, or overflow in a far tail, like TruncatedNormal."
        if log_density[rows.argmax()] == np.inf
        else "Look for an invalid hyperparameter, such as a negative scale, or the log of a negative number."
    )
    refuse_rows(
        rows, f"the population's log density is NaN or +inf {where}: there it is so", f"There {sample}. {advice}"
    )
    raise InputError(f"the weights overflow {where}. Write the density in logarithms, and use dtype='float64'.")


def _values(values: dict[str, Any]) -> str:
    return ", ".join(
        f"{name} = {np.array2string(np.asarray(x), precision=6, threshold=6)}" for name, x in values.items()
    )
