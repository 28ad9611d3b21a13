"""The shapes that events and hyper draws are packed into."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np

from .sweep import BLOCK, Tiling

# By device: the weights in one step of the inner loop, the hyper draws in a tile, and the weights held for a tile.
TILE_SIZES = {"cpu": (2**12, 2**5, 2**22), "accelerator": (2**23, 2**10, 2**26)}
_FEWEST_LANES, _MOST_LANES = 16, 4096
_WEIGHTS_PER_CALL = 2**28
_TERM_BYTES_PER_CALL = 2**26
_ROWS_WORTH_A_COMPILATION = 10**7
_NUMBERS_SORTED_BY = 64


class Seating(NamedTuple):
    """Where each hyper draw is worked on. Equal draws share a lane, so their density is evaluated once."""

    lane: np.ndarray
    seat: np.ndarray
    source: np.ndarray
    """For each lane, a draw that it holds."""
    seats_per_lane: int


def first_equal(hyper: dict[str, np.ndarray], count: int) -> np.ndarray:
    """For each draw, the first draw with the same values, or itself. Only a few of a long array's are sorted by."""
    arrays = [x.reshape(count, -1) for x in hyper.values()]
    values = np.hstack([np.zeros((count, 1)), *(x[:, :: 1 + x.shape[1] // _NUMBERS_SORTED_BY] for x in arrays)])
    rows = np.ascontiguousarray(values).view(f"V{values.itemsize * values.shape[1]}").ravel()
    _, first, inverse = np.unique(rows, return_index=True, return_inverse=True)
    first, long = first[inverse], [x for x in arrays if x.shape[1] >= _NUMBERS_SORTED_BY]
    for draw in np.flatnonzero(first != np.arange(count)) if long else ():
        if not all(np.array_equal(x[draw], x[first[draw]]) for x in long):
            first[draw] = draw
    return first


def seat(draws: np.ndarray, seats_per_lane: int | None = None) -> Seating:
    """Give each entry a lane and a seat. Entries with the same number fill a lane before they start another."""
    distinct, group, counts = np.unique(draws, return_inverse=True, return_counts=True)
    # A seat costs a few per cent of a lane.
    seats = seats_per_lane or min(
        (2**n for n in range(7)), key=lambda seats: np.ceil(counts / seats).sum() * (1 + seats / 25)
    )
    rank = np.empty_like(group)
    rank[np.argsort(group, kind="stable")] = np.arange(len(draws)) - np.repeat(np.cumsum(counts) - counts, counts)
    lanes = -(-counts // seats)
    return Seating((np.cumsum(lanes) - lanes)[group] + rank // seats, rank % seats, np.repeat(distinct, lanes), seats)


def tilings(sizes: Sequence[int], lanes: int, term_bytes: int, pair_size: int, calls: int = 1) -> dict[int, Tiling]:
    """A tiling for each length of event, with at least ``calls`` calls an event. Each distinct one is compiled."""
    counts = Counter(map(_capacity, sizes))
    chosen: dict[int, Tiling] = {}
    tiling = None
    for capacity in sorted(counts, reverse=True):
        shorter = sum(count for length, count in counts.items() if length <= capacity)
        if tiling is None or shorter * (tiling.capacity - capacity) > _ROWS_WORTH_A_COMPILATION:
            tiling = _tiling(capacity, _lanes_per_call(capacity, lanes, term_bytes, calls), pair_size)
        chosen[capacity] = tiling
    return {size: chosen[_capacity(size)] for size in set(sizes)}


def _lanes_per_call(capacity: int, lanes: int, term_bytes: int, calls: int) -> int:
    """An even share of the lanes, unless a call would then take too long or its terms too much memory."""
    share = max(math.ceil(lanes / calls), _FEWEST_LANES)
    for_time = _WEIGHTS_PER_CALL // capacity
    for_memory = _TERM_BYTES_PER_CALL // max(term_bytes, 1)
    return min(_power_of_two_above(share), _power_of_two_below(min(_MOST_LANES, for_time, for_memory)))


def _tiling(capacity: int, lanes: int, pair_size: int) -> Tiling:
    step, widest, held = TILE_SIZES["cpu" if jax.default_backend() == "cpu" else "accelerator"]
    # A density that makes large arrays for each weight takes fewer weights at a time.
    step = max(min(step, _power_of_two_below(held // pair_size)), BLOCK)
    width = min(widest, lanes, step // BLOCK, _power_of_two_below(held // capacity))
    chunk = min(capacity, step // width, 2**13)
    return Tiling(capacity, chunk, lanes, width, batches=8 if capacity <= 2**18 else 1)


def _capacity(size: int) -> int:
    return _power_of_two_above(max(size, 32)) if size <= 2**20 else -(-size // 2**20) * 2**20


def _power_of_two_above(at_least: int) -> int:
    return 1 << (at_least - 1).bit_length()


def _power_of_two_below(at_most: int) -> int:
    return 1 << (max(at_most, 1).bit_length() - 1)
