"""Every event against one hyper draw, differentiably: the work of a population fit."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ..compiler.graph import Node
from ..compiler.stages import Arrays, Stages, Terms
from .executables import padded

BLOCK = 128
_BLOCKS_PER_PAGE = 256
_LOOK_UPS = ("gather", "dynamic_slice")


class Blocks(NamedTuple):
    """All samples, by page, block and row. Each block belongs to one event."""

    terms: Terms
    log_base: Any
    covariates: Arrays
    owner: Any


def in_pages(columns: Arrays, log_base: np.ndarray, covariates: Arrays, owner: np.ndarray) -> Any:
    """Fold blocks into pages of equal size that fit the cache, with empty blocks to fill the last."""
    pages = -(-len(owner) // _BLOCKS_PER_PAGE)
    size = pages * -(-len(owner) // pages)
    log_base = np.concatenate([log_base, np.full((size - len(owner), BLOCK), -np.inf, log_base.dtype)])
    fold = lambda x: padded(x, size).reshape(pages, -1, *x.shape[1:])  # noqa: E731
    return jax.tree.map(fold, (columns, log_base, covariates, owner))


def sample_terms(columns: Arrays, covariates: Arrays, *, stages: Stages) -> Terms:
    """The part of the density that is computed once for the whole fit."""
    return jax.vmap(jax.vmap(jax.vmap(stages.per_sample, (0, None))))(columns, covariates)


@partial(jax.jit, static_argnames=("stages", "num_events"))
def evidence(blocks: Blocks, hyper: Arrays, *, stages: Stages, num_events: int) -> tuple[Array, Array]:
    """Each event's log Z and ESS."""
    draw_terms = stages.per_draw(hyper)

    tables = {node.operands[0] for node in stages.inner_loop if node.op in _LOOK_UPS}

    def per_row(terms: Terms, zero: Array, covariates: Arrays, event_terms: Terms) -> tuple[Array, Array]:
        # Outside the support, a row's share of the gradient is often 0 × inf. It can be dropped only before the
        # shares are added up, so each row gets its own copy (+ zero) of the per-draw terms, or of what it looks up.
        def guard(x: Array) -> Array:
            return _finite_gradient(x + zero) if x.dtype == zero.dtype else x

        def bind(node: Node, *values: Any) -> Array:
            return guard(node.bind(*values)) if node.op in _LOOK_UPS else node.bind(*values)

        own = tuple(x if node in tables else guard(x) for node, x in zip(stages.event_terms, event_terms, strict=True))
        return stages.per_pair(terms, covariates, own, bind)

    # Computing a page again for its gradient is quicker than keeping all pages' intermediate values.
    @partial(jax.checkpoint, prevent_cse=False)
    def per_block(terms: Terms, log_base: Array, covariates: Arrays, zeros: Array) -> tuple[Array, Array, Array]:
        event_terms = stages.per_event(draw_terms, covariates)
        exponent, factor = jax.vmap(per_row, (0, 0, None, None))(terms, zeros, covariates, event_terms)
        exponent += log_base
        peak = lax.stop_gradient(exponent).max()
        weights = factor * jnp.exp(exponent - _finite(peak))
        return peak, weights.sum(), (weights * weights).sum()

    by_page = lax.map(lambda page: jax.vmap(per_block)(*page, jnp.zeros_like(page[1])), blocks[:3])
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


@jax.custom_vjp
def _finite_gradient(x: Array) -> Array:
    return x


_finite_gradient.defvjp(lambda x: (x, None), lambda _, share: (_finite(share),))
