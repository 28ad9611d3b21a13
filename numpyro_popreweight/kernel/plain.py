"""The plain path: the user's own function under ``vmap``, with none of the compiler's rewrites."""

from collections.abc import Callable, Hashable

import jax
import jax.numpy as jnp
from jax import Array, lax

from ..compiler.graph import Node, ancestry, largest
from ..compiler.stages import Arrays, Terms

Inputs = dict[str, Node]


class Plain:
    """A `LogDensity` that calls ``function(sample, event, hyper)``.

    ``inputs`` are all that the function takes, in that order. ``traced`` is its graph, which is never run here. It
    tells which inputs matter, how large the arrays get, and whether two functions are the same.
    """

    def __init__(
        self,
        function: Callable[[Arrays, Arrays, Arrays], Array],
        inputs: tuple[Inputs, Inputs, Inputs],
        traced: tuple[Node, ...],
    ) -> None:
        self.function, self.inputs, self.traced = function, inputs, traced
        nodes = ancestry(traced)
        read = {(kind.replace("catalog", "sample"), name) for node in traced for kind, name in node.inputs}
        self.columns, self.covariates, self.hyper = (
            {name: node for name, node in group.items() if node.name in read} for group in inputs
        )
        self.dtype = jax.dtypes.canonicalize_dtype(float)
        self.draw_terms = tuple(self.hyper.values())
        self.draw_size = largest(self.draw_terms)
        self.pair_size = largest(node for node in nodes if node.kinds & {"sample", "catalog"})
        self._key: Hashable = traced, tuple(self.columns), tuple(self.hyper)

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Plain) and self._key == other._key

    def per_sample(self, sample: Arrays, event: Arrays) -> Terms:
        return tuple(jnp.asarray(sample[name], node.dtype) for name, node in self.columns.items())

    def per_draw(self, hyper: Arrays) -> Terms:
        return tuple(jnp.asarray(hyper[name], node.dtype) for name, node in self.hyper.items())

    def per_event(self, draw_terms: Terms, event: Arrays) -> Terms:
        return draw_terms

    def per_pair(self, sample_terms: Terms, event: Arrays, event_terms: Terms) -> tuple[Array, Array]:
        sample, hyper = (
            dict(zip(*pair, strict=True)) for pair in ((self.columns, sample_terms), (self.hyper, event_terms))
        )
        log_density = jnp.asarray(self.function(*self._completed(sample, event, hyper)), self.dtype)
        return log_density, jnp.ones_like(log_density)

    def per_block(self, sample_terms: Terms, event: Arrays, event_terms: Terms, size: int) -> tuple[Array, Array]:
        per_row = jax.vmap(self.per_pair, (0, None, None), axis_size=size)
        # Outside the support a gradient is often NaN, so a sample from inside takes the place of each that is not.
        alive = per_row(sample_terms, event, lax.stop_gradient(event_terms))[0] != -jnp.inf
        rows = jnp.where(alive, jnp.arange(size), alive.argmax())
        hyper = tuple(jnp.where(alive.any(), x, lax.stop_gradient(x)) for x in event_terms)
        exponent, factor = per_row(tuple(x[rows] for x in sample_terms), event, hyper)
        return jnp.where(alive, exponent, -jnp.inf), factor

    def _completed(self, *given: Arrays) -> list[Arrays]:
        """The function's arguments, with stand-ins for those that do not matter. NumPyro does not validate tracers."""
        unknown = lax.stop_gradient(jnp.ravel([*jax.tree.leaves(given), 0.0][0])[0])
        return [
            {name: values[name] if name in values else jnp.full(x.shape, unknown, x.dtype) for name, x in group.items()}
            for group, values in zip(self.inputs, given, strict=True)
        ]
