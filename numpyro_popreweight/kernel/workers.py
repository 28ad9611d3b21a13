"""Threads, executors and progress bars."""

import os
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, Future
from functools import cached_property, lru_cache
from typing import Any, Generic, TypeVar

import cloudpickle
from tqdm import tqdm

Value = TypeVar("Value")
_PATIENCE = 2  # Seconds before a progress bar appears unasked.


def cores() -> int:
    """The processor cores that this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def progress_bar(progress: bool | None, total: float, description: str, **options: Any) -> tqdm:
    """A bar that shows always (True), never (False), or once the work proves long (None)."""
    options |= {"delay": 0 if progress else _PATIENCE, "mininterval": 0.1 if sys.stderr.isatty() else _PATIENCE}
    return tqdm(total=total, desc=description, disable=progress is False, leave=False, **options)


def in_order(executor: Executor, function: Callable[[Any], Any], items: Iterable[Any], ahead: int) -> Iterator[Any]:
    """Like ``executor.map``, but only ``ahead`` results are ever pending, and stopping early cancels them."""
    pending: deque[Future[Any]] = deque()
    try:
        for item in items:
            pending.append(executor.submit(function, item))
            if len(pending) >= ahead:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        for future in pending:
            future.cancel()


class Portable(Generic[Value]):
    """A value made by a function, which another process makes anew, once. The function may be a closure."""

    def __init__(self, make: Callable[[], Value], made: Value | None = None) -> None:
        self._make, self._made = make, made

    @cached_property
    def value(self) -> Value:
        return self._make() if self._made is None else self._made

    @cached_property
    def _pickled(self) -> bytes:
        return cloudpickle.dumps(self._make)

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickled, (self._pickled,)


@lru_cache(maxsize=4)
def _unpickled(pickled: bytes) -> Portable:
    return Portable(cloudpickle.loads(pickled))
