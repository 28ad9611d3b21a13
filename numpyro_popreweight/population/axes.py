"""Where the events are in an array: along one axis or, as in nested plates, along several in row-major order."""

import math
from itertools import combinations
from typing import Any

import jax.numpy as jnp
from jax import Array

Axes = tuple[int, ...]
"""The axes that run over the events. There are none in a model of one event."""


def possible_axes(shape: tuple[int, ...], size: int) -> list[Axes]:
    """Each choice of axes that holds this many events, the simplest first."""
    long = [axis for axis, length in enumerate(shape) if length > 1]
    choices = (axes for count in range(len(long)) for axes in combinations(long, count + 1))
    return [axes for axes in choices if math.prod(shape[axis] for axis in axes) == size]


def one_events(shape: tuple[int, ...], axes: Axes) -> tuple[int, ...]:
    """The shape of one event's part."""
    return tuple(length for axis, length in enumerate(shape) if axis not in axes)


def events_first(x: Any, axes: Axes) -> Any:
    """The array with one axis of events, in front."""
    if not axes:
        return x
    size = math.prod(x.shape[axis] for axis in axes)
    order = (*axes, *(axis for axis in range(x.ndim) if axis not in axes))
    return x.transpose(order).reshape(size, *one_events(x.shape, axes))


def as_vectors(x: Array, axes: Axes) -> Array:
    """Each event's numbers along the last axis."""
    x = events_first(x, axes)
    return x.reshape(len(x), -1) if axes else x.ravel()


def in_place(x: Array, shape: tuple[int, ...], axes: Axes) -> Array:
    """Undo either of those. A single event's part gives axes of length 1."""
    lengths = [shape[axis] if x.size == math.prod(shape) else 1 for axis in axes]
    return jnp.moveaxis(x.reshape((*lengths, *one_events(shape, axes))), range(len(axes)), axes)
