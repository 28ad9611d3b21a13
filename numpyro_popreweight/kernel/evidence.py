"""Every event against one hyper draw, differentiably: the work of a population fit."""

import math
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ..compiler.stages import Arrays, Terms
from .executables import run
from .interface import LogDensity
from .rows import padded

BLOCK = 128
_BLOCKS_PER_PAGE, _NUMBERS_PER_PAGE = 256, 2**22


class Blocks(NamedTuple):
    """All samples, by page, block and row. Each block belongs to one event."""

    terms: Terms
    log_base: Any
    covariates: Arrays
    owner: Any


def in_blocks(
    columns: Arrays, log_base: np.ndarray, covariates: Arrays, owner: int, dtype: np.dtype
) -> tuple[Any, ...]:
    """One table in whole blocks, each with the table's covariates and number. The padding has no weight."""
    count = math.ceil(len(log_base) / BLOCK)
    by_row = (
        jax.tree.map(partial(padded, size=count * BLOCK), columns),
        _weightless(log_base.astype(dtype), count * BLOCK),
    )
    by_block = covariates, np.int32(owner)
    return (
        *jax.tree.map(lambda x: x.reshape(count, BLOCK, *x.shape[1:]), by_row),
        *jax.tree.map(lambda x: np.repeat(x[None], count, 0), by_block),
    )


def paged(tables: list[tuple[Any, ...]], density: LogDensity) -> Blocks:
    """The blocks of all tables, in pages of equal size that fit the cache, with the work on samples alone done."""
    columns, log_base, covariates, owner = jax.tree.map(lambda *x: np.concatenate(x), *tables)
    most = np.clip(_NUMBERS_PER_PAGE // (BLOCK * density.pair_size), 1, _BLOCKS_PER_PAGE)
    pages = math.ceil(len(owner) / most)
    size = pages * math.ceil(len(owner) / pages)
    columns, log_base, covariates, owner = jax.tree.map(
        lambda x: padded(x, size).reshape(pages, -1, *x.shape[1:]),
        (columns, _weightless(log_base, size), covariates, owner),
    )
    terms = run(_sample_terms, columns, covariates, density=density, shape=log_base.shape)
    return Blocks(terms, *jax.device_put((log_base, covariates, owner)))


def evidence(blocks: Blocks, hyper: Arrays, *, density: LogDensity, num_events: int) -> tuple[Array, Array]:
    """Each event's log Z and ESS."""
    draw_terms = density.per_draw(hyper)

    # Computing a page again for its gradient is quicker than keeping all pages' intermediate values.
    @partial(jax.checkpoint, prevent_cse=False)
    def per_block(terms: Terms, log_base: Array, covariates: Arrays) -> tuple[Array, Array, Array]:
        event_terms = density.per_event(draw_terms, covariates)
        exponent, factor = density.per_block(terms, covariates, event_terms, BLOCK)
        exponent += log_base
        peak = lax.stop_gradient(exponent).max()
        weights = factor * jnp.exp(exponent - _finite(peak))
        return peak, weights.sum(), (weights * weights).sum()

    by_page = lax.map(lambda page: jax.vmap(per_block)(*page), blocks[:3])
    peaks, sums, squares = (x.ravel() for x in by_page)
    owner = blocks.owner.ravel()
    by_event = {"segment_ids": owner, "num_segments": num_events, "indices_are_sorted": True}
    shift = _finite(jax.ops.segment_max(peaks, **by_event))
    scale = jnp.exp(peaks - shift[owner])
    total, squares = (jax.ops.segment_sum(x, **by_event) for x in (sums * scale, squares * scale**2))
    empty = total == 0
    total, squares = jnp.where(empty, 1, total), jnp.where(empty, 1, squares)
    return jnp.where(empty, -jnp.inf, jnp.log(total) + shift), total * total / squares


def _finite(x: Array) -> Array:
    return jnp.where(jnp.isfinite(x), x, 0)


def _sample_terms(columns: Arrays, covariates: Arrays, *, density: LogDensity, shape: tuple[int, ...]) -> Terms:
    pages, blocks, rows = shape
    per_block = jax.vmap(density.per_sample, (0, None), axis_size=rows)
    return jax.vmap(jax.vmap(per_block, axis_size=blocks), axis_size=pages)(columns, covariates)


def _weightless(log_base: np.ndarray, size: int) -> np.ndarray:
    """Padded to ``size`` entries, with no weight in the padding."""
    return np.concatenate([log_base, np.full((size - len(log_base), *log_base.shape[1:]), -np.inf, log_base.dtype)])
