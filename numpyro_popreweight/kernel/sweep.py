"""One event against many hyper draws: its draws, evidence, ESS and marginal weights from one evaluation."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .stages import Arrays, Stages, Terms

_BLOCK = 16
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
    """Tiles add to this many sets of marginal weights in turn. Their scatter is a standard error."""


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
    num_tiles: Any


class Swept(NamedTuple):
    """The results by lane, and the marginal weights by batch."""

    row: Any
    log_evidence: Any
    ess: Any
    marginal: Any


def sweep(rows: Rows, lanes: Lanes, *, stages: Stages, tiling: Tiling, rescale: bool) -> Swept:
    """Weigh every row under every lane's hyper draw.

    Without ``rescale`` the weights are taken as they come, which saves a pass. `in_range` tells if that was safe.
    """
    chunks, tiles, width = tiling.capacity // tiling.chunk, tiling.lanes // tiling.width, tiling.width
    zeros = partial(jnp.zeros, dtype=rows.log_base.dtype)
    per_sample = jax.vmap(stages.per_sample, (0, None), axis_size=tiling.capacity)
    by_chunk = _fold((per_sample(rows.columns, rows.covariates), rows.log_base), chunks)
    by_tile = _fold(lanes[:3], tiles)
    per_pair = jax.vmap(stages.per_pair, (0, None, None), axis_size=tiling.chunk)
    per_pair = jax.vmap(per_pair, (None, None, 0), axis_size=width)

    def visit_tile(tile: Array, state: tuple[Array, Swept]) -> tuple[Array, Swept]:
        buffer, swept = state
        draw_terms, share, uniforms = _get(by_tile, tile)
        event_terms = jax.vmap(stages.per_event, (0, None), axis_size=width)(draw_terms, rows.covariates)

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

        def visit_chunk(chunk: Array, state: tuple[Array, ...]) -> tuple[Array, ...]:
            buffer, starts, total, squares = state
            exponent, factor = weight_parts(chunk)
            # The barrier stops XLA from computing the weights anew for each use.
            weights = lax.optimization_barrier(factor * jnp.exp(exponent - shift[:, None]))
            buffer, starts = _set((buffer, starts), chunk, (weights, total))
            return buffer, starts, total + weights.sum(1), squares + (weights * weights).sum(1)

        start = buffer, zeros((chunks, width)) + jnp.inf, zeros(width), zeros(width)
        buffer, starts, total, squares = lax.fori_loop(0, rows.num_chunks, visit_chunk, start)
        coefficient = jnp.where(total > 0, share / total, 0)

        def add_chunk(chunk: Array, marginal: Array) -> Array:
            place = lax.rem(tile, np.int32(tiling.batches)) * chunks + chunk
            return _set(marginal, place, _get(marginal, place) + _matmul(coefficient, _get(buffer, chunk)))

        row = _inverse_cdf(buffer, starts, uniforms * total[:, None])
        by_lane = _set(swept[:3], tile, (row, jnp.log(total) + shift, total * total / squares))
        return buffer, Swept(*by_lane, lax.fori_loop(0, rows.num_chunks, add_chunk, swept.marginal))

    row = jnp.zeros(by_tile[2].shape, jnp.int32)
    empty = Swept(row, zeros((tiles, width)), zeros((tiles, width)), zeros((tiling.batches * chunks, tiling.chunk)))
    _, swept = lax.fori_loop(0, lanes.num_tiles, visit_tile, (zeros((chunks, width, tiling.chunk)), empty))
    return Swept(*(lax.collapse(x, 0, 2) for x in swept[:3]), swept.marginal.reshape(tiling.batches, -1))


def in_range(log_evidence: np.ndarray) -> bool:
    """Whether weights with these sums, and their squares, stayed clear of overflow and underflow."""
    return bool(np.all(np.abs(log_evidence) < np.log(np.finfo(log_evidence.dtype).max) / 3))


def _inverse_cdf(buffer: Array, starts: Array, targets: Array) -> Array:
    """The row in which the running sum of each lane passes each of its targets: by chunk, block, then row."""
    lane = jnp.arange(len(targets))[:, None]
    chunk = (starts[..., None] <= targets).sum(0, dtype=jnp.int32) - 1
    blocks = buffer.at[chunk, lane].get(mode="clip").reshape(*targets.shape, -1, _BLOCK)
    block, targets = _pick(blocks.sum(-1), targets - starts.at[chunk, lane].get(mode="clip"))
    row, _ = _pick(jnp.take_along_axis(blocks, block[..., None, None], -2, mode="clip")[..., 0, :], targets)
    return chunk * buffer.shape[-1] + block * _BLOCK + row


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
