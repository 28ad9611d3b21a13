"""Running the kernel over all hyper draws for one event."""

import math
import threading
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import jax
import numpy as np

from ..compiler.stages import Arrays, Terms
from ..compiler.tracing import precision
from ..numerics.dependence import autocorrelation_time
from .executables import compiled
from .interface import LogDensity
from .rows import for_each_row, padded
from .sweep import Lanes, Rows, Swept, Tiling, in_range, sweep
from .tiles import first_equal, seat, tilings

_HELD_TERM_BYTES = 2**28


class Weighed(NamedTuple):
    """One event under each hyper draw, and its marginal weights by batch of draws."""

    row: np.ndarray
    log_evidence: np.ndarray
    ess: np.ndarray
    marginal: np.ndarray


class Sweeper:
    """A population and its hyper draws, ready for events of the given lengths. Threads may share it.

    Each draw is taken ``repeats`` times in a row, for as many rows drawn.
    """

    def __init__(
        self,
        density: LogDensity,
        hyper: dict[str, np.ndarray],
        count: int,
        sizes: list[int],
        calls: int = 1,
        repeats: int = 1,
    ) -> None:
        self.density, self.count = density, count * repeats
        self.hyper = {name: hyper[name] for name in density.hyper}
        self._dtype = density.dtype
        self._first_equal = first_equal(self.hyper, count).repeat(repeats)
        self._seating = seat(self._first_equal)
        self._term_bytes = sum(math.prod(node.shape) * node.dtype.itemsize for node in density.draw_terms)
        self._tilings = tilings(sizes, len(self._seating.source), self._term_bytes, density.pair_size, calls)
        self.capacity = max(tiling.capacity for tiling in self._tilings.values())
        """Other tables can be weighed too, up to this length."""
        self._is_chain = self._is_autocorrelated(count)
        self._held: dict[tuple[int, bytes], Terms] = {}
        self._locks: dict[tuple[int, bytes], threading.Lock] = {}

    def warm_up(self) -> None:
        """Compute the first per-draw terms, which one thread can do while another compiles the sweep."""
        lanes = self._tilings[max(self._tilings)].lanes
        self._terms(self._seating.source[:lanes], lanes, hold=True)

    def weigh(
        self,
        columns: dict[str, np.ndarray],
        log_base: np.ndarray,
        covariates: dict[str, np.ndarray],
        uniforms: np.ndarray | None = None,
        draws: np.ndarray | None = None,
        map_calls: Callable[..., Iterable[Any]] = map,
    ) -> Weighed:
        """Draw a row for each uniform: under each hyper draw in turn, or under those numbered in ``draws``."""
        hold = draws is None or len(draws) < self.count  # A resampling serves one event only, and a probe several.
        size, seats = len(log_base), self._seating.seats_per_lane
        tiling = self._tilings.get(size) or min(x for x in self._tilings.values() if x.capacity >= size)
        seating = self._seating if draws is None else seat(self._first_equal[draws], seats)
        share = np.bincount(seating.lane) / len(seating.lane)
        seated = np.zeros((len(share), seats), self._dtype)
        if uniforms is not None:
            seated[seating.lane, seating.seat] = np.minimum(uniforms, 1 - np.finfo(self._dtype).epsneg)

        rows, offset = as_rows(columns, log_base, covariates, tiling, self._dtype)

        def call(start: int) -> Swept:
            part = slice(start, start + tiling.lanes)
            batch = self._batches(start, len(share), tiling)
            swept = self._call(rows, tiling, seating.source[part], share[part], seated[part], batch, hold)
            return swept._replace(marginal=swept.marginal[:, :size])

        by_lane, marginal = [], np.zeros((tiling.batches, size))
        for swept in map_calls(call, range(0, len(share), tiling.lanes)):
            by_lane.append(swept[:2])
            marginal += swept.marginal
        row, sums = (np.concatenate(parts)[seating.lane] for parts in zip(*by_lane, strict=True))
        return Weighed(row[np.arange(len(row)), seating.seat], *evidence_and_ess(sums, offset), marginal)

    def _is_autocorrelated(self, count: int) -> bool:
        firsts = np.array([x.reshape(count, -1)[:, 0] for x in self.hyper.values() if x.size], float).reshape(-1, count)
        varying = firsts[np.isfinite(firsts).all(1) & (firsts != firsts[:, :1]).any(1)]
        return len(varying) > 0 and autocorrelation_time(varying, []) > 1

    def _batches(self, start: int, lanes: int, tiling: Tiling) -> np.ndarray:
        """Each tile's batch: long stretches of a chain, and else in turn, in case the draws are sorted."""
        tiles = (start + np.arange(0, tiling.lanes, tiling.width)) // tiling.width
        stretch = math.ceil(lanes / (tiling.width * tiling.batches)) if self._is_chain else 1
        return (tiles // stretch % tiling.batches).astype(np.int32)

    def _call(
        self,
        rows: Rows,
        tiling: Tiling,
        source: np.ndarray,
        share: np.ndarray,
        uniforms: np.ndarray,
        batch: np.ndarray,
        hold: bool,
    ) -> Swept:
        used = len(source)
        share = np.concatenate([share, np.zeros(tiling.lanes - used)]).astype(self._dtype)
        shapes = tuple(jax.ShapeDtypeStruct((tiling.lanes, *x.shape), x.dtype) for x in self.density.draw_terms)
        lanes = Lanes(shapes, share, padded(uniforms, tiling.lanes), batch, np.int32(-(-used // tiling.width)))
        with precision(self._dtype):
            terms = None
            for rescale in (False, True):
                kernel = compiled(sweep, rows, lanes, density=self.density, tiling=tiling, rescale=rescale)
                terms = terms or self._terms(source, tiling.lanes, hold)
                swept = Swept(*map(np.asarray, kernel(rows, lanes._replace(terms=terms))))
                if in_range(swept)[:used].all():
                    break
        return swept

    def _terms(self, source: np.ndarray, lanes: int, hold: bool) -> Terms:
        def compute() -> Terms:
            if not (density := self.density).draw_terms:
                return ()
            hyper = {name: np.asarray(self.hyper[name][source], x.dtype) for name, x in density.hyper.items()}
            with precision(self._dtype):
                terms = for_each_row(type(density).per_draw, density, hyper, len(source), density.draw_size)
                return jax.device_put(tuple(padded(x, lanes) for x in terms))

        key = lanes, source.tobytes()
        if not hold:
            return compute()
        with self._locks.setdefault(key, threading.Lock()):
            if key not in self._held and sum(n for n, _ in list(self._held)) * self._term_bytes < _HELD_TERM_BYTES:
                self._held[key] = compute()
        return self._held[key] if key in self._held else compute()


def as_rows(
    columns: Arrays, log_base: np.ndarray, covariates: Arrays, tiling: Tiling, dtype: np.dtype
) -> tuple[Rows, float]:
    """An event for the kernel, and what was taken off its log weights to keep them in range."""
    size, offset = len(log_base), log_base[log_base > -np.inf].mean()
    centred = np.full(tiling.capacity, -np.inf, dtype)
    centred[:size] = log_base - offset
    columns = {name: padded(x, tiling.capacity) for name, x in columns.items()}
    return Rows(columns, centred, covariates, np.int32(-(-size // tiling.chunk))), offset


def evidence_and_ess(sums: np.ndarray, offset: Any) -> tuple[np.ndarray, np.ndarray]:
    """log Z and the ESS, from the kernel's sums."""
    total, squares, shift = np.moveaxis(sums.astype(float), -1, 0)
    with np.errstate(divide="ignore", invalid="ignore"):
        return np.log(total) + shift + offset, total**2 / squares
