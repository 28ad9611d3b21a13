"""Every event against one hyper draw, differentiably: the work of a population fit."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from .graph import Node
from .stages import Arrays, Stages, Terms

BLOCK = 128


class Blocks(NamedTuple):
    """All samples, in blocks of `BLOCK` rows that each belong to one event."""

    terms: Terms
    log_base: Any
    covariates: Arrays
    owner: Any


def sample_terms(columns: Arrays, covariates: Arrays, *, stages: Stages) -> Terms:
    """The part of the density that is computed once for the whole fit."""
    return jax.vmap(jax.vmap(stages.per_sample, (0, None)))(columns, covariates)


@partial(jax.jit, static_argnames=("stages", "num_events"))
def evidence(blocks: Blocks, hyper: Arrays, *, stages: Stages, num_events: int) -> tuple[Array, Array]:
    """Each event's log Z and ESS."""
    draw_terms = stages.per_draw(hyper)

    def per_row(terms: Terms, log_base: Array, covariates: Arrays) -> tuple[Array, Array]:
        exponent, factor = stages.per_pair(terms, covariates, draw_terms, partial(_bind_guarded, log_base))
        return exponent + log_base, factor

    exponent, factor = jax.vmap(jax.vmap(per_row, (0, 0, None)))(*blocks[:3])
    by_event = {"segment_ids": blocks.owner, "num_segments": num_events, "indices_are_sorted": True}
    peak = jax.ops.segment_max(lax.stop_gradient(exponent).max(1), **by_event)
    shift = jnp.where(jnp.isfinite(peak), peak, 0)
    weights = factor * jnp.exp(exponent - shift[blocks.owner, None])
    total, squares = (jax.ops.segment_sum(x.sum(1), **by_event) for x in (weights, weights * weights))
    empty = total == 0
    total, squares = jnp.where(empty, 1, total), jnp.where(empty, 1, squares)
    return jnp.where(empty, -jnp.inf, jnp.log(total) + shift), total * total / squares


def _bind_guarded(row: Array, node: Node, *values: Any) -> Array:
    """Apply an operation, keeping each sample's share of the gradient apart where a hyperparameter comes in.

    Outside the support a share is often 0 × inf. It can be dropped only before the shares are added up.
    """

    def guard(x: Array) -> Array:
        # The select does nothing but give vmap a copy for each row.
        return _finite_gradient(jnp.where(row > 0, x, x)) if x.dtype.kind == "f" else x

    enters = ["hyper" in x.kinds and not x.mixed for x in node.operands]
    if node.op in ("gather", "dynamic_slice") and enters[0]:
        return guard(node.bind(*values))
    return node.bind(*(guard(x) if new and x.size <= BLOCK else x for x, new in zip(values, enters, strict=True)))


@jax.custom_vjp
def _finite_gradient(x: Array) -> Array:
    return x


_finite_gradient.defvjp(lambda x: (x, None), lambda _, share: (jnp.where(jnp.isfinite(share), share, 0),))
