"""An event's smooth likelihood under a population and its hyper draws: fresh rows, draws, and their errors."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np
from scipy import special

from ..catalog.events import Event, Samples
from ..catalog.tables import Table
from ..compiler.graph import placeholders
from ..compiler.tracing import precision
from ..errors import InputError, listing
from ..kernel.agreement import DRAWS, EVENTS, ROWS, Probe, disagreement
from ..kernel.sweeper import Sweeper, Weighed
from ..numerics.streams import stream
from ..numerics.weighted import kish
from ..results.diagnostics import FAR_FROM_THE_FIT, MIN_SMOOTHED_ESS
from ..smoothing.edges import is_reached
from ..smoothing.likelihood import SmoothLikelihood
from ..smoothing.proposals import Focus, FreshRows, fresh_rows, refocused
from ..smoothing.warps import NATURAL_BOUNDS
from .atoms import WHICH
from .bounds import log_densities
from .core import Population
from .pinned import as_covariates, with_likelihood
from .script import Script

Smooth = bool | Literal["auto"]
_ROWS_BY_NUMBERS = (128, 512, 2048, 4096)
_MOST_ROUNDS, _DRAWS_TO_FOCUS, _DRAWS_TO_JUDGE = 16, 128, 1024
# The most that the error may be beside that of the weights. With several numbers, refits miss part of a poor fit.
_WORTHWHILE_FOR_ONE, _WORTHWHILE = 0.8, 0.4


class FreshTable(NamedTuple):
    """Fresh rows, as the kernel takes them."""

    columns: Table
    log_base: np.ndarray
    covariates: Table


@dataclass(frozen=True)
class Smoothed:
    """An event with a smooth likelihood."""

    event: Event
    likelihood: SmoothLikelihood
    covariates: Table
    unsaid: dict[str, list[float]]
    """The bounds that are only a guess."""
    focus: Focus | None = None


@dataclass(frozen=True)
class Trial:
    """Some draws of a smoothed event, each under its own hyper draw."""

    smoothed: Smoothed
    hyper_draws: np.ndarray
    values: np.ndarray
    ess: float
    """That of the fresh rows' marginal weights."""

    @cached_property
    def log_ratios(self) -> np.ndarray:
        """Each refit's likelihood over the best one's, by draw."""
        likelihood = self.smoothed.likelihood
        refits = np.array([refit.log_likelihood(self.values) for refit in likelihood.refits])
        return (refits - likelihood.best.log_likelihood(self.values)).clip(-50, 50)

    def shifts(self, values: np.ndarray) -> np.ndarray:
        """How far the mean of each column of ``values`` moves with each refit, in standard deviations."""
        sd = np.where(np.ptp(values, 0) > 0, values.std(0), np.inf)
        return special.softmax(self.log_ratios, 1) @ (values - values.mean(0)) / sd

    @cached_property
    def errors(self) -> np.ndarray:
        """The fitted density's error in the mean of each number, in standard deviations."""
        return np.sqrt((self.shifts(self.values) ** 2).mean(0) + self.guessed**2)

    @property
    def log_evidence_variance(self) -> float:
        """The same for log Z."""
        return float((np.log(np.exp(self.log_ratios).mean(1)) ** 2).mean())

    @cached_property
    def tail_probability(self) -> float:
        """How much of the fitted density is further out than the draws, in the worst number or along a ridge."""
        best = self.smoothed.likelihood.best
        images = best.warped(self.values)
        distance = np.median(best.mixture.squared_distances(images).min(0))
        scaled = abs(np.median(images, 0)).max()
        return float(min(special.chdtrc(len(images.T), distance), 2 * special.ndtr(-scaled)))

    @cached_property
    def guessed(self) -> np.ndarray:
        """For each number, the share of the draws so near a bound that no samples tell the likelihood there."""
        likelihood, shares = self.smoothed.likelihood, []
        for name, drawn, rows, edges in zip(
            likelihood.columns, self.values.T, likelihood.rows.T, likelihood.best.edges, strict=True
        ):
            unsure = [(edge.bound, edge.unsure_within) for edge in edges]
            gaps = [(bound, abs(rows - bound).min()) for bound in self.smoothed.unsaid[name]]
            unsure += [(bound, gap) for bound, gap in gaps if 0.03 * rows.std() < gap < 2 * rows.std()]
            shares.append(max((np.mean(abs(drawn - bound) < within) for bound, within in unsure), default=0))
        return np.array(shares)

    def beats(self, ess: float) -> bool:
        """Whether it is better than weights with this ESS."""
        if self.tail_probability < FAR_FROM_THE_FIT:
            return False
        error = np.sqrt(np.mean(self.errors**2) + 1 / self.ess)
        if len(self.errors) == 1:
            return bool(error * np.sqrt(ess) < _WORTHWHILE_FOR_ONE)
        return bool(error * np.sqrt(ess) < _WORTHWHILE and self.errors.max() < MIN_SMOOTHED_ESS**-0.5)


class Smoother:
    """A population and its hyper draws, ready for smoothed events. Threads may share it.

    ``detail`` multiplies the fresh rows of events with three numbers or more. With ``components``, all events of a
    population with pinned columns have one density.
    """

    def __init__(
        self, population: Population, hyper: Table, count: int, detail: int = 1, components: int | None = None
    ) -> None:
        self._population, self._hyper, self._count = population, hyper, count
        self._detail, self._components = detail, components
        self._sweepers: dict[tuple[int, int], Sweeper] = {}
        self._lock = threading.Lock()

    def rows(self, smoothed: Smoothed) -> tuple[FreshRows, FreshTable]:
        """Rows around the event's focus. They depend on its name, and on no key."""
        population, likelihood = self._population, smoothed.likelihood
        free = np.array([name in population.atoms or name not in population.pinned for name in likelihood.columns])
        atoms = {likelihood.columns.index(name): count for name, count in population.atoms.items()}
        count = _ROWS_BY_NUMBERS[min(int(free.sum()), 3)] * (self._detail if free.sum() > 2 else 1) * (1 + bool(atoms))
        rng = stream((), "fresh rows", smoothed.event.name)
        rows = fresh_rows(likelihood.best, smoothed.focus, free, atoms, count, rng)
        columns = likelihood.as_columns(rows.values)
        columns |= {likelihood.columns[number] + WHICH: which for number, which in rows.atoms.items()}
        log_base = rows.log_volumes + (0 if population.pinned else likelihood.best.log_likelihood(rows.values))
        covariates = smoothed.covariates
        if population.pinned:
            covariates = covariates | as_covariates(likelihood.best, self._size(smoothed))
        return rows, FreshTable(columns, log_base, covariates)

    def prepared(self, smoothed: Smoothed) -> tuple[FreshRows, FreshTable, Sweeper]:
        """Those rows with only what the density reads, and the sweep for them."""
        rows, table = self.rows(smoothed)
        key = len(table.log_base), self._size(smoothed) * bool(self._population.pinned)
        with self._lock:
            if key not in self._sweepers:
                density = self._with_likelihood(smoothed, table).density
                self._sweepers[key] = Sweeper(density, self._hyper, self._count, [key[0]])
        density = self._sweepers[key].density
        table = FreshTable(
            _as(table.columns, density.columns), table.log_base, _as(table.covariates, density.covariates)
        )
        return rows, table, self._sweepers[key]

    def trial(self, smoothed: Smoothed, among: np.ndarray | None = None) -> Trial | None:
        """Focus on the event's posterior under these hyper draws, and draw from it. None if nothing has weight."""
        among = np.arange(self._count) if among is None else among
        few, many = (among[np.arange(n) * len(among) // n] for n in (min(_DRAWS_TO_FOCUS, len(among)), _DRAWS_TO_JUDGE))
        for _ in range(_MOST_ROUNDS):
            rows, table, sweeper = self.prepared(smoothed)
            weights = sweeper.weigh(*table, draws=few).marginal.sum(0)
            if not weights.sum() > 0:
                return None
            focus = refocused(smoothed.likelihood.best.mixture, smoothed.focus, rows, weights / weights.sum())
            smoothed, ess = replace(smoothed, focus=focus), kish(weights / weights.sum())
            if ess > 30 * len(rows.values.T):
                break
        rows, table, sweeper = self.prepared(smoothed)
        weighed = sweeper.weigh(*table, stream((), "trial", smoothed.event.name).random(len(many)), many)
        if not (filled := np.isfinite(weighed.log_evidence)).any():
            return None
        values = self.values(smoothed, rows, weighed, many)[filled]
        return Trial(smoothed, many[filled], values, kish(weighed.marginal.sum(0) / weighed.marginal.sum()))

    def forced(self, smoothed: Smoothed) -> Trial:
        """A trial of an event for which there is no other way."""
        with _cannot_smooth(self._population, smoothed.event):
            if (trial := self.trial(smoothed)) is None:
                raise InputError("the population is zero or NaN wherever its fitted density is not. Check the units")
        return trial

    def values(self, smoothed: Smoothed, rows: FreshRows, weighed: Weighed, hyper_draws: np.ndarray) -> np.ndarray:
        """The points that were drawn, with the pinned numbers at each one's hyper draw."""
        population, likelihood, values = self._population, smoothed.likelihood, rows.values[weighed.row]
        if not population.pinned:
            return values
        columns = likelihood.as_columns(values)
        columns |= {likelihood.columns[number] + WHICH: which[weighed.row] for number, which in rows.atoms.items()}
        hyper = {name: self._hyper[name][hyper_draws] for name in placeholders(population.pinned, "hyper")}
        with precision(population.plain.dtype):
            pinned = replace(population, derived=population.pinned, joint=False).derive(
                {name: x[:, None] for name, x in columns.items()},
                hyper,
                {name: x[None] for name, x in smoothed.covariates.items()},
            )
        return np.hstack([(columns | pinned)[name].reshape(len(values), -1) for name in likelihood.forms])

    def _size(self, smoothed: Smoothed) -> int:
        return self._components or len(smoothed.likelihood.best.mixture.shares)

    def _with_likelihood(self, smoothed: Smoothed, table: FreshTable) -> Population:
        """A population with pinned columns takes the likelihood as a factor, and is then checked again."""
        if not self._population.pinned:
            return self._population
        with precision(self._population.plain.dtype):
            whole = with_likelihood(self._population, smoothed.likelihood, self._size(smoothed))
            rows = np.linspace(0, len(table.log_base) - 1, EVENTS * ROWS, dtype=int).reshape(EVENTS, ROWS)
            draws, plain = np.arange(DRAWS) * self._count // DRAWS, whole.plain
            columns = {name: x[rows] for name, x in _as(table.columns, plain.columns).items()}
            covariates = {name: np.stack([x] * EVENTS) for name, x in _as(table.covariates, plain.covariates).items()}
            hyper = _as({name: self._hyper[name][draws] for name in plain.hyper}, plain.hyper)
            differs = disagreement(whole.density, plain, Probe(columns, covariates, hyper, draws), gradients=False)
        return replace(whole, graph=None) if differs else whole


def smoothed_event(population: Population, event: Event, position: int, samples: Samples | None = None) -> Smoothed:
    """Fit an event's likelihood, or say why that cannot be done."""
    with _cannot_smooth(population, event):
        if isinstance(population, Script):
            raise InputError("a script has weights only at its own samples. Give the population as a Density")
        if odd := population.discrete | population.circular:
            raise InputError(f"its parameter {listing(sorted(odd))} is discrete or an angle")
        covariates = population.covariates(event.covariates, position, population.plain)
        covariates |= population.pinned_covariates(event.covariates, position)
        samples = samples or population.samples(event, covariates)
        names = dict.fromkeys([*population.parameters, *(x for x in population.plain.columns if x in event.forms)])
        uncrossed = {name: _uncrossed(population, samples, name) for name in names}
        stated = {name: event.prior._stated_bounds(name) for name in names}
        for name, bounds in uncrossed.items():
            stated[name] += [
                x for x in bounds if x not in stated[name] and _ends_at(population, samples, covariates, name, x)
            ]
        # A Density need not be zero beyond a usual bound, which then shows only in that no sample crosses it.
        unsaid = {n: [x for x in uncrossed[n] if not (x in stated[n] or population.knows_bounds)] for n in names}
        likelihood = SmoothLikelihood(event, samples, {name: stated[name] + unsaid[name] for name in names})
        likelihood.check_measured(population.pinned.keys() - population.atoms.keys())
        return Smoothed(event, likelihood, covariates, unsaid)


def may_help(ess: float, samples_ess: float, numbers: int) -> bool:
    """A fitted density has the samples' own error too, for each of its numbers, so the weights must have lost more."""
    return ess < samples_ess / (2 if numbers == 1 else 4 * numbers)


def check_smooth(smooth: object, population: Population) -> None:
    """Refuse a value of ``smooth=`` that is none, or that the population rules out."""
    if smooth not in (True, False, "auto"):
        raise InputError(f"smooth must be 'auto', True or False, not {smooth!r}.")
    if population.pinned and not smooth:
        raise InputError(f"{_why_pinned(population)} Leave out smooth=False, or give that site a spread.")


def _uncrossed(population: Population, samples: Samples, name: str) -> list[float]:
    seen = np.append(samples.matrix([name])[:, samples.own_weights > 0], population.ranges.get(name, ()))
    return [bound for bound in NATURAL_BOUNDS.tolist() if not seen.min() < bound < seen.max()]


def _ends_at(population: Population, samples: Samples, covariates: Table, name: str, bound: float) -> bool:
    """Whether a model has any density at the samples nearest a number, and none at their mirror images."""
    may_end = population.knows_bounds and name in samples.columns
    if not (may_end and any(is_reached(x, bound) for x in samples.matrix([name]))):
        return False
    rows = np.argsort(abs(samples.columns[name] - bound).reshape(len(samples.log_base), -1).min(1))[:4]
    table = {column: x[np.tile(rows, 2)] * (not column.endswith(WHICH)) for column, x in samples.columns.items()}
    table[name][len(rows) :] = 2 * bound - table[name][len(rows) :]
    hyper = {key: x[-4:] for key, x in population.trial_draws.items()}
    inside, beyond = np.split(log_densities(population.density, table, covariates, hyper) > -np.inf, 2)
    return bool(inside.any() and not beyond.any())


@contextmanager
def _cannot_smooth(population: Population, event: Event) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        remedy = f"{_why_pinned(population)} Or give that site a spread." if population.pinned else "Use smooth='auto'."
        raise InputError(f"{event.label} cannot be smoothed: {error}. {remedy}") from error


def _why_pinned(population: Population) -> str:
    return f"The model fixes the column {listing(population.pinned)} where no sample lies, which needs smoothing."


def _as(values: Table, inputs: dict) -> Table:
    return {name: np.asarray(values[name], node.dtype) for name, node in inputs.items()}
