"""Handing a catalog's events to threads or to an executor."""

from collections.abc import Callable, Iterator
from concurrent.futures import Executor, ThreadPoolExecutor
from functools import partial
from typing import Any

from ..kernel.workers import Portable, cores, in_order, progress_bar
from .per_event import Reweighted, Reweighter, Task

_WEIGHTS_PER_BATCH, _MOST_ROWS_PER_BATCH = 2 * 10**7, 10**6
_BATCHES_AHEAD_OF_A_CLUSTER = 512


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

        if calls_per_event(sizes, count, executor) > 1:
            yield from (reweighter.value(task, partial(map_calls, task)) for task in tasks)
            return
        batches = _batches(tasks, min(_WEIGHTS_PER_BATCH // count, sum(sizes) // 8, _MOST_ROWS_PER_BATCH))
        ahead = _BATCHES_AHEAD_OF_A_CLUSTER if executor else ahead
        for results in in_order(executor or threads, partial(_run_batch, reweighter), batches, ahead):
            bar.update(sum(len(result.weights) for result in results))
            yield from results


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
