"""Handing a catalog's events to threads or to an executor."""

from collections.abc import Callable, Iterator
from concurrent.futures import Executor, ThreadPoolExecutor
from functools import partial
from typing import Any

import numpy as np
from tqdm import tqdm

from ..catalog.events import Event
from ..kernel.slabs import Slab, SlabSweeper, joined, slab_length, suits
from ..kernel.sweeper import Weighed
from ..kernel.workers import Portable, cores, in_order, progress_bar
from ..population.core import Population
from .per_event import Reweighted, Reweighter, Task

_WEIGHTS_PER_BATCH, _MOST_ROWS_PER_BATCH = 2 * 10**7, 10**6
_BATCHES_AHEAD_OF_A_CLUSTER, _SLABS_AHEAD = 512, 32


def calls_per_event(sizes: list[int], count: int, executor: Executor | None) -> int:
    """How many calls an event is split into, at least. A few long events keep the cores busy only if shared out."""
    few_and_long = len(sizes) < _ahead() and max(sizes) * count > _WEIGHTS_PER_BATCH
    return _ahead() if executor is None and few_and_long else 1


def reweight_each(
    prepare: Callable[[], Reweighter], tasks: list[Task], count: int, executor: Executor | None, progress: bool | None
) -> Iterator[Reweighted]:
    """Each event's result for ``count`` hyper draws, in order. Every process calls ``prepare`` once."""
    sizes, ahead = [task.event.size for task in tasks], _ahead()
    reweighter = Portable(prepare)
    bar = progress_bar(progress, sum(sizes), "Reweighting", unit=" samples", unit_scale=True)
    with bar, ThreadPoolExecutor(cores()) as threads:

        def map_calls(task: Task, call: Any, starts: range) -> Iterator[Any]:
            for swept in in_order(threads, call, starts, ahead):
                bar.update(task.event.size // (len(starts) * (1 if task.in_fit else 2)))
                yield swept

        if suits(reweighter.value.sweeper.density, sizes) and not all(task.smooth is True for task in tasks):
            together = _weigh_together(reweighter.value, tasks, executor or threads, bar)
            tasks = [task._replace(weighed=weighed) for task, weighed in zip(tasks, together, strict=True)]
            yield from in_order(threads, reweighter.value, tasks, ahead)
            return
        if calls_per_event(sizes, count, executor) > 1:
            yield from (reweighter.value(task, partial(map_calls, task)) for task in tasks)
            return
        batches = _batches(tasks, min(_WEIGHTS_PER_BATCH // count, sum(sizes) // 8, _MOST_ROWS_PER_BATCH))
        ahead = _BATCHES_AHEAD_OF_A_CLUSTER if executor else ahead
        for results in in_order(executor or threads, partial(_run_batch, reweighter), batches, ahead):
            bar.update(sum(len(result.weights) for result in results))
            yield from results


def _weigh_together(reweighter: Reweighter, tasks: list[Task], executor: Executor, bar: tqdm) -> list[Weighed]:
    """Every event under each hyper draw. The draws are shared out, and not the events."""
    count, hyper, events = reweighter.count, reweighter.sweeper.hyper, [task.event for task in tasks]
    sizes = [event.size for event in events]
    length = slab_length(reweighter.sweeper.density, sizes, count)
    make = partial(_slab_sweeper, reweighter.ready.value.portable, events, length)
    sweeper = Portable(make, make() if isinstance(executor, ThreadPoolExecutor) else None)
    uniforms = np.transpose([reweighter.stream(event).random(count) for event in events])
    parts = (slice(start, start + length) for start in range(0, count, length))
    slabs = (Slab({name: x[part] for name, x in hyper.items()}, uniforms[part]) for part in parts)

    def counted(slab: Weighed) -> Weighed:
        bar.update(sum(sizes) * slab.row.shape[1] // count)
        return slab

    return joined(map(counted, in_order(executor, partial(_run_slab, sweeper), slabs, _SLABS_AHEAD)), sizes, count)


def _slab_sweeper(portable: Portable[Population], events: list[Event], length: int) -> SlabSweeper:
    population, tables = portable.value, []
    for position, event in enumerate(events):
        covariates = population.covariates(event.covariates, position)
        samples = population.samples(event, covariates)
        tables.append((samples.columns, samples.log_base, covariates))
    return SlabSweeper(population.density, tables, length)


def _run_slab(sweeper: Portable[SlabSweeper], slab: Slab) -> Weighed:
    return sweeper.value(slab)


def _ahead() -> int:
    return 4 * cores()


def _batches(tasks: list[Task], rows: int) -> Iterator[Portable]:
    batch, size = [], 0
    for task in tasks:
        batch.append(task)
        size += task.event.size
        if size >= rows or task is tasks[-1]:
            yield Portable(partial(list, batch))
            batch, size = [], 0


def _run_batch(reweighter: Portable, batch: Portable) -> list[Reweighted]:
    return [reweighter.value(task) for task in batch.value]
