"""All events against a few hyper draws at a time, for a density whose terms for each draw are large.

A `Sweeper` takes one event through all the draws, so it would compute or copy such terms again for each event.
"""

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ..compiler.stages import Arrays, Terms
from ..compiler.tracing import precision
from .executables import run
from .interface import LogDensity
from .sweep import BLOCK, Lanes, Rows, Swept, Tiling, in_range, sweep
from .sweeper import Weighed, as_rows, evidence_and_ess

BATCHES = 8
_SMALL_TERMS = 4096
_CACHED_NUMBERS, _WEIGHTS_PER_STEP, _WEIGHTS_PER_SLAB = 2**19, 2**12, 2**24
_MOST_PADDING = 8


class Slab(NamedTuple):
    """Consecutive hyper draws, and for each a uniform for every event."""

    hyper: Arrays
    uniforms: np.ndarray


def suits(density: LogDensity, sizes: Sequence[int]) -> bool:
    """Whether this is the quicker way."""
    numbers = sum(node.size for node in density.draw_terms)
    is_even = len(sizes) * max(sizes) <= _MOST_PADDING * sum(sizes)
    return numbers > max(_SMALL_TERMS, np.mean(sizes)) and len(sizes) > 1 and is_even


def slab_length(density: LogDensity, sizes: Sequence[int], count: int) -> int:
    """The draws in a slab: whole tiles, and few enough for every batch to get some."""
    width = _width(density)
    return width * max(1, min(_WEIGHTS_PER_SLAB // (width * sum(sizes)), count // (width * BATCHES)))


class SlabSweeper:
    """A population and all the events' rows, ready for slabs of up to ``length`` draws. Threads may share it."""

    def __init__(self, density: LogDensity, tables: Sequence[tuple[Arrays, np.ndarray, Arrays]], length: int) -> None:
        self._density, self._length = density, length
        width, longest = _width(density), max(len(log_base) for _, log_base, _ in tables)
        step = max(BLOCK, min(_WEIGHTS_PER_STEP, 2**22 // density.pair_size) // width)
        chunks = math.ceil(longest / step)
        chunk = BLOCK * math.ceil(longest / (chunks * BLOCK))
        self._tiling = Tiling(chunks * chunk, chunk, lanes=width, width=width, batches=1)
        rows, self._offsets = zip(*(as_rows(*table, self._tiling, density.dtype) for table in tables), strict=True)
        with precision(density.dtype):
            self._rows = jax.device_put(jax.tree.map(lambda *x: np.stack(x), *rows))

    def __call__(self, slab: Slab) -> Weighed:
        """Arrays by event. The marginal weights are added up over the slab's draws."""
        density, width, used = self._density, self._tiling.width, len(slab.uniforms)
        draws = np.arange(self._length).reshape(-1, width)
        hyper = {
            name: slab.hyper[name].take(draws, 0, mode="clip").astype(x.dtype, copy=False)
            for name, x in density.hyper.items()
        }
        uniforms = np.minimum(slab.uniforms, 1 - np.finfo(density.dtype).epsneg).take(draws, 0, mode="clip")
        tiles = hyper, uniforms.astype(density.dtype), (draws < used).astype(density.dtype)
        with precision(density.dtype):
            for rescale in (False, True):
                settings = {"density": density, "tiling": self._tiling, "rescale": rescale}
                row, sums, marginal = map(
                    np.asarray, run(_sweep_all, self._rows, tiles, np.int32(-(-used // width)), **settings)
                )
                row, sums = (x.reshape(self._length, *x.shape[2:])[:used].swapaxes(0, 1) for x in (row, sums))
                if in_range(Swept(row, sums.reshape(-1, 3), marginal)).all():
                    break
        return Weighed(row, *evidence_and_ess(sums, np.array(self._offsets)[:, None]), marginal)


def joined(slabs: Iterable[Weighed], sizes: Sequence[int], count: int) -> list[Weighed]:
    """Each event under all the draws, from each slab in turn. A batch is a long stretch of them."""
    by_draw, start, marginal = [], 0, np.zeros((len(sizes), BATCHES, max(sizes)))
    for slab in slabs:
        by_draw.append(slab[:3])
        marginal[:, start * BATCHES // count] += slab.marginal[:, : max(sizes)] / count
        start += slab.row.shape[1]
    row, log_evidence, ess = (np.concatenate(parts, axis=1) for parts in zip(*by_draw, strict=True))
    return [Weighed(row[i], log_evidence[i], ess[i], marginal[i, :, :size]) for i, size in enumerate(sizes)]


def _width(density: LogDensity) -> int:
    """The draws in a tile, whose terms should stay in the cache."""
    fitting = _CACHED_NUMBERS // max(sum(node.size for node in density.draw_terms), 1)
    return 1 << (int(np.clip(fitting, 4, 32)).bit_length() - 1)


def _sweep_all(
    rows: Rows,
    tiles: tuple[Arrays, Array, Array],
    num_tiles: Array,
    *,
    density: LogDensity,
    tiling: Tiling,
    rescale: bool,
) -> Swept:
    def visit_tile(tile: Array, so_far: Swept) -> Swept:
        hyper, uniforms, share = jax.tree.map(lambda x: x[tile], tiles)
        terms: Terms = lax.optimization_barrier(jax.vmap(density.per_draw, axis_size=tiling.width)(hyper))

        def visit_event(event: tuple[Rows, Array]) -> Swept:
            lanes = Lanes(terms, share, event[1][:, None], jnp.zeros(1, jnp.int32), 1)
            return sweep(event[0], lanes, density=density, tiling=tiling, rescale=rescale)

        row, sums, marginal = lax.map(visit_event, (rows, uniforms.T))
        row, sums = so_far.row.at[tile].set(row[..., 0].T), so_far.sums.at[tile].set(sums.swapaxes(0, 1))
        return Swept(row, sums, so_far.marginal + marginal[:, 0])

    shape: Any = tiles[1].shape
    empty = Swept(jnp.zeros(shape, jnp.int32), jnp.zeros((*shape, 3), density.dtype), jnp.zeros_like(rows.log_base))
    return lax.fori_loop(0, num_tiles, visit_tile, empty)
