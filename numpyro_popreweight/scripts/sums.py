"""The ways in which a script adds up an array, as one thing."""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from ..compiler.elements import LONGEST_UNROLLED
from ..compiler.graph import Node, apply
from .host import Host
from .views import is_move, traced_back, whole


class Sum(NamedTuple):
    """An array each of whose elements adds up some of the ``terms``."""

    terms: Node
    lengths: np.ndarray
    """How many, for each element."""
    member: Callable[[np.ndarray, np.ndarray], np.ndarray]
    """From an element's flat position and a rank below its length, that term's flat position."""


class Sums:
    """A graph's sums, for a catalog whose longest event has this many samples."""

    def __init__(self, longest_event: int) -> None:
        self.constants = Host({})
        self._longest_event = longest_event
        self._found: dict[Node, Sum | None] = {}

    def __getitem__(self, node: Node) -> Sum:
        found = self.get(node)
        assert found is not None
        return found

    def get(self, node: Node) -> Sum | None:
        """The node as a sum, if it is one."""
        if node not in self._found:
            rules = {"reduce_sum": self._reduction, "dot_general": _product, "scatter-add": self._segments}
            rule = (rules | {"sub": self._stretches}).get(node.op) if node.is_float and node.size else None
            self._found[node] = rule and rule(node)
        return self._found[node]

    def is_long(self, node: Node) -> bool:
        """Whether it is a sum that could be over an event's samples, and not over a few components."""
        found = self.get(node)
        return found is not None and found.lengths.max() >= max(min(LONGEST_UNROLLED + 1, self._longest_event), 2)

    def _reduction(self, node: Node) -> Sum:
        terms, axes = node.operands[0], sorted(node.params["axes"])
        lengths = [terms.shape[axis] for axis in axes]
        if len(axes) > 1 and self._longest_event in lengths:  # Components and samples are summed at once.
            others = [axis for axis in axes if axis != axes[lengths.index(self._longest_event)]]
            terms = apply(partial(jnp.sum, axis=others, keepdims=True), terms)

        def member(position: np.ndarray, rank: np.ndarray) -> np.ndarray:
            labels = np.moveaxis(np.arange(terms.size).reshape(terms.shape), axes, range(-len(axes), 0))
            return labels.reshape(node.size, -1)[position, rank]

        return Sum(terms, np.broadcast_to(terms.size // node.size, node.size), member)

    def _segments(self, node: Node) -> Sum | None:
        start, indices, terms = node.operands
        if len(node.shape) != 1 or indices.size != terms.size or start.kinds or indices.kinds:
            return None
        zeros, owners = self.constants([start, indices])
        owners = np.where((owners >= 0) & (owners < node.size), owners, node.size).ravel()
        order, lengths = np.argsort(owners, kind="stable"), np.bincount(owners, minlength=node.size)[: node.size]
        starts = np.cumsum(lengths) - lengths
        return None if zeros.any() else Sum(terms, lengths, lambda position, rank: order[starts[position] + rank])

    def _stretches(self, node: Node) -> Sum | None:
        """Differences of a running total."""
        totals = [_running_total(x) for x in node.operands]
        if totals[0] is None or totals[0] != totals[1] or len(totals[0].shape) > 1 or totals[0].params["reverse"]:
            return None
        counts = []
        for side in node.operands:
            view = traced_back(whole(side), self.constants, most_runs=2)
            if side.shape != node.shape or any(x != totals[0] and (x.kinds or x.size > 1) for x, _ in view):
                return None
            counts.append(np.concatenate([(places.flat + 1) * (x == totals[0]) for x, places in view]))
        ends, starts = counts
        return Sum(totals[0].operands[0], ends - starts, lambda position, rank: starts[position] + rank)


def _running_total(node: Node) -> Node | None:
    while is_move(node):
        node = max(node.operands, key=lambda x: bool(x.kinds))
    return node if node.op == "cumsum" else None


def _product(node: Node) -> Sum:
    summed, batched = node.params["dimension_numbers"]
    length = math.prod(node.operands[0].shape[axis] for axis in summed[0])

    def arranged(x: Array, side: int) -> Array:
        free = [axis for axis in range(x.ndim) if axis not in (*summed[side], *batched[side])]
        batch = math.prod(x.shape[axis] for axis in batched[side])
        return x.transpose(*batched[side], *free, *summed[side]).reshape(batch, -1, length).astype(node.dtype)

    terms = apply(lambda a, b: arranged(a, 0)[:, :, None] * arranged(b, 1)[:, None], *node.operands)
    return Sum(terms, np.broadcast_to(length, node.size), lambda position, rank: position * length + rank)
