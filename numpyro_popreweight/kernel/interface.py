"""The log density of these samples under these hyper draws: what both verbs ask of a population."""

from typing import Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ..compiler.graph import Node
from ..compiler.stages import Arrays, Terms


class LogDensity(Protocol):
    """The density of one sample under one hyper draw, in stages that the caller vectorises.

    `compiler.stages.Stages` and `plain.Plain` supply it. It is a key for compiled code, so only equal densities are
    equal. Nodes stand here for their shapes and types.
    """

    dtype: np.dtype
    columns: dict[str, Node]
    covariates: dict[str, Node]
    hyper: dict[str, Node]
    draw_terms: tuple[Node, ...]
    """What `per_draw` returns."""
    draw_size: int
    """The numbers in the largest array that `per_draw` makes."""
    pair_size: int
    """The same for `per_pair`."""

    def __hash__(self) -> int: ...

    def per_sample(self, sample: Arrays, event: Arrays) -> Terms:
        """The terms that no hyperparameter changes."""

    def per_draw(self, hyper: Arrays) -> Terms:
        """The terms that no sample changes."""

    def per_event(self, draw_terms: Terms, event: Arrays) -> Terms:
        """Those terms, and any that also depend on the event's covariates."""

    def per_pair(self, sample_terms: Terms, event: Arrays, event_terms: Terms) -> tuple[Array, Array]:
        """``(exponent, factor)``, where the density is ``factor * exp(exponent)`` and the factor is near 1."""

    def per_block(self, sample_terms: Terms, event: Arrays, event_terms: Terms, size: int) -> tuple[Array, Array]:
        """`per_pair` for ``size`` samples, differentiably. One outside the support adds nothing to a gradient."""


def log_density_at(
    density: LogDensity, sample: Arrays, event: Arrays, hyper: Arrays, for_gradient: bool = False
) -> Array:
    """All the stages in turn, for one sample and one hyper draw."""
    sample_terms, event_terms = density.per_sample(sample, event), density.per_event(density.per_draw(hyper), event)
    if for_gradient:
        exponent, factor = density.per_block(jax.tree.map(lambda x: x[None], sample_terms), event, event_terms, 1)
    else:
        exponent, factor = density.per_pair(sample_terms, event, event_terms)
    return (exponent + jnp.log(factor)).reshape(())
