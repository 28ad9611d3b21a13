"""Putting a sample back on a support that it misses only by rounding or, for an angle, by whole turns."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array
from numpyro.distributions import constraints
from numpyro.distributions.constraints import Constraint

_NEAR = 0.02  # Enough for samples that were saved to two decimals.


def snapped(support: Constraint | None, value: Array) -> Array:
    """The value on the support, if it is that close to it."""
    support = _innermost(support)
    if support is constraints.circular:
        return jnp.where(abs(value) <= jnp.pi, value, (value + jnp.pi) % (2 * jnp.pi) - jnp.pi)
    if support is None or type(support) not in _PROJECTIONS:
        return value
    axes = tuple(range(-support.event_dim, 0))
    nearest = _PROJECTIONS[type(support)](value, axes)
    near = abs(nearest - value).max(axes, keepdims=True) <= _NEAR * abs(value).max(axes, keepdims=True)
    return jnp.where(near, nearest, value)


def can_snap(support: Constraint | None) -> bool:
    """Whether `snapped` may change a value."""
    return is_circular(support) or type(_innermost(support)) in _PROJECTIONS


def is_circular(support: Constraint | None) -> bool:
    """Whether the values are angles."""
    return _innermost(support) is constraints.circular


def _innermost(support: Constraint | None) -> Constraint | None:
    while isinstance(support, constraints.independent):
        support = support.base_constraint
    return support


def _zero_sum(x: Array, axes: tuple[int, ...]) -> Array:
    for axis in axes:
        x = x - x.mean(axis, keepdims=True)
    return x


def _unit_rows(x: Array, _: tuple[int, ...] = ()) -> Array:
    return x / jnp.sqrt((x * x).sum(-1, keepdims=True))


def _symmetric(x: Array, _: tuple[int, ...] = ()) -> Array:
    return (x + x.mT) / 2


def _correlation(x: Array, _: tuple[int, ...]) -> Array:
    return jnp.where(jnp.eye(x.shape[-1], dtype=bool), 1, _symmetric(x))


_PROJECTIONS: dict[type, Callable[[Array, tuple[int, ...]], Array]] = {
    type(constraints.simplex): lambda x, _: x / x.sum(-1, keepdims=True),
    type(constraints.sphere): _unit_rows,
    type(constraints.corr_cholesky): lambda x, _: _unit_rows(jnp.tril(x)),
    type(constraints.corr_matrix): _correlation,
    type(constraints.positive_definite): _symmetric,
    type(constraints.positive_semidefinite): _symmetric,
    constraints.zero_sum: _zero_sum,
}
