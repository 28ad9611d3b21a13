"""One event against many hyper draws: its draws, evidence, ESS and marginal weights from one evaluation."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ..compiler.algebra import exp
from ..compiler.stages import Arrays, Terms
from .interface import LogDensity

BLOCK = 16
_matmul = partial(jnp.matmul, precision="highest")


class Tiling(NamedTuple):
    """The shapes that a sweep is compiled for."""

    capacity: int
    """The rows that an event is padded to."""
    chunk: int
    """The rows in one step of the inner loop."""
    lanes: int
    """The hyper draws in one call."""
    width: int
    """The hyper draws in one tile, and so in one step of the inner loop."""
    batches: int
    """Tiles add to this many sets of marginal weights. Their scatter is a standard error."""


class Rows(NamedTuple):
    """An event's samples, padded to the capacity."""

    columns: Arrays
    log_base: Any
    """Log of each sample's own weight over its default prior; -inf in the padding."""
    covariates: Arrays
    num_chunks: Any
    """The chunks that hold samples. Only these are visited, so one compilation serves events of any length."""


class Lanes(NamedTuple):
    """Distinct hyper draws, one to a lane."""

    terms: Terms
    share: Any
    """What each lane counts for in the marginal weights."""
    uniforms: Any
    """Shape ``(lanes, draws per lane)``. One row is drawn for each."""
    batch: Any
    """For each tile, the set of marginal weights that it adds to."""
    num_tiles: Any


class Swept(NamedTuple):
    """The results by lane, and the marginal weights by batch."""

    row: Any
    sums: Any
    """For each lane: the sum of the weights, the sum of their squares, and the log of what they were divided by."""
    marginal: Any


def sweep(rows: Rows, lanes: Lanes, *, density: LogDensity, tiling: Tiling, rescale: bool) -> Swept:
    """Weigh every row under every lane's hyper draw.

    Without ``rescale`` the weights are taken as they come, which saves a pass. `in_range` tells if that was safe.
    """
    chunks, tiles, width = tiling.capacity // tiling.chunk, tiling.lanes // tiling.width, tiling.width
    zeros = partial(jnp.zeros, dtype=rows.log_base.dtype)
    per_sample = jax.vmap(density.per_sample, (0, None), axis_size=tiling.capacity)
    by_chunk = _fold((per_sample(rows.columns, rows.covariates), rows.log_base), chunks)
    by_tile = _fold(lanes[:3], tiles)
    per_pair = jax.vmap(density.per_pair, (0, None, None), axis_size=tiling.chunk)
    per_pair = jax.vmap(per_pair, (None, None, 0), axis_size=width)

    def visit_tile(tile: Array, state: tuple[Array, Array, Swept]) -> tuple[Array, Array, Swept]:
        buffer, running, swept = state
        draw_terms, share, uniforms = _get(by_tile, tile)
        event_terms = jax.vmap(density.per_event, (0, None), axis_size=width)(draw_terms, rows.covariates)

        def weight_parts(chunk: Array) -> tuple[Array, Array]:
            sample_terms, log_base = _get(by_chunk, chunk)
            exponent, factor = per_pair(sample_terms, rows.covariates, event_terms)
            return exponent + log_base, factor

        def highest(chunk: Array, peak: Array) -> Array:
            return jnp.maximum(peak, weight_parts(chunk)[0].max(1))

        shift = zeros(width)
        if rescale:
            peak = lax.fori_loop(0, rows.num_chunks, highest, shift - jnp.inf)
            shift = jnp.where(jnp.isfinite(peak), peak, 0)

        # XLA runs a loop body of eight operations or fewer in one thread; a longer one goes through its thread pool.
        def visit_chunk(chunk: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
            buffer, running = state
            exponent, factor = weight_parts(chunk)
            # The barrier stops XLA from computing the weights anew for each use.
            weights = lax.optimization_barrier(factor * exp(exponent - shift[:, None]))
            sums = _get(running, chunk) + jnp.stack([weights.sum(1), (weights * weights).sum(1)])
            return _set(buffer, chunk, weights), _set(running, chunk + 1, sums)

        def add_chunk(chunk: Array, marginal: Array) -> Array:
            place = first_place + chunk
            return _set(marginal, place, _get(marginal, place) + _matmul(coefficient, _get(buffer, chunk)))

        buffer, running = lax.fori_loop(0, rows.num_chunks, visit_chunk, (buffer, running))
        sums = _get(running, rows.num_chunks)
        coefficient, first_place = (
            jnp.where(sums[0] > 0, share / sums[0], 0),
            _get(lanes.batch, tile) * chunks,
        )
        row = _inverse_cdf(buffer, running[:, 0], uniforms * sums[0, :, None])
        by_lane: tuple[Array, Array] = _set(swept[:2], tile, (row, jnp.stack([*sums, shift], 1)))
        return buffer, running, Swept(*by_lane, lax.fori_loop(0, rows.num_chunks, add_chunk, swept.marginal))

    # The sums of the weights and of their squares before each chunk. No target reaches a chunk that is not visited.
    running = jnp.where(jnp.arange(chunks + 1)[:, None, None] > 0, jnp.inf, zeros((2, width)))
    empty = Swept(
        jnp.zeros(by_tile[2].shape, jnp.int32), zeros((tiles, width, 3)), zeros((tiling.batches * chunks, tiling.chunk))
    )
    *_, swept = lax.fori_loop(0, lanes.num_tiles, visit_tile, (zeros((chunks, width, tiling.chunk)), running, empty))
    return Swept(
        lax.collapse(swept.row, 0, 2), lax.collapse(swept.sums, 0, 2), swept.marginal.reshape(tiling.batches, -1)
    )


def in_range(swept: Swept) -> np.ndarray:
    """For each lane, whether the weights and their squares stayed clear of overflow and underflow."""
    limit = np.finfo(swept.sums.dtype).max ** (1 / 3)
    return (swept.sums[:, 0] > 1 / limit) & (swept.sums[:, 0] < limit)


def _inverse_cdf(buffer: Array, starts: Array, targets: Array) -> Array:
    """The row in which the running sum of each lane passes each of its targets: by chunk, block, then row."""
    lane = jnp.arange(len(targets))[:, None]
    chunk = (starts[..., None] <= targets).sum(0, dtype=jnp.int32) - 1
    blocks = buffer.at[chunk, lane].get(mode="clip").reshape(*targets.shape, -1, BLOCK)
    block, targets = _pick(blocks.sum(-1), targets - starts.at[chunk, lane].get(mode="clip"))
    row, _ = _pick(jnp.take_along_axis(blocks, block[..., None, None], -2, mode="clip")[..., 0, :], targets)
    return chunk * buffer.shape[-1] + block * BLOCK + row


def _pick(weights: Array, targets: Array) -> tuple[Array, Array]:
    """The last entry that starts at or below the target, and what is left of the target there.

    Entries of no weight are passed over, so rounding cannot select one.
    """
    size = weights.shape[-1]
    starts = _matmul(weights, np.triu(np.ones((size, size), weights.dtype), 1))
    reached = (starts <= targets[..., None]) & (weights > 0)
    return jnp.where(reached, np.arange(size, dtype=np.int32), 0).max(-1), targets - (starts * reached).max(-1)


def _fold(arrays: Any, parts: int) -> Any:
    return jax.tree.map(lambda x: x.reshape(parts, len(x) // parts, *x.shape[1:]), arrays)


def _get(arrays: Any, index: Array) -> Any:
    get = partial(lax.dynamic_index_in_dim, index=index, keepdims=False, allow_negative_indices=False)
    return jax.tree.map(get, arrays)


def _set(arrays: Any, index: Array, values: Any) -> Any:
    put = partial(lax.dynamic_update_index_in_dim, index=index, axis=0, allow_negative_indices=False)
    return jax.tree.map(put, arrays, values)
