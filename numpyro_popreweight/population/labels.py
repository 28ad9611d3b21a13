"""Labels: the discrete latents of an event that are no column. They are summed out, and drawn afterwards."""

import itertools
import math
from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ..catalog.events import Form
from ..catalog.tables import Table
from ..compiler.graph import Node, apply, constant, placeholder, replace
from ..compiler.stages import Arrays
from ..errors import InputError, listing
from ..kernel.interface import log_density_at
from ..kernel.plain import Plain
from ..numerics.support import log_sum

UNIFORM = "the uniform that draws the labels"
"""The column that `Labels.drawn` needs besides the parameters."""
_MOST_CASES = 256


@dataclass(frozen=True)
class Labels:
    """The values that an event's labels can take, and the density of its parameters and labels together."""

    cases: Table
    """Each label's value in each case."""
    graph: Node | None
    plain: Plain
    followed: bool
    """Whether the compiler has shown that no event depends on another's labels."""

    def summed_graph(self) -> Node | None:
        """The log density of the parameters alone."""
        return self.graph and apply(log_sum, self._by_case(self.graph))

    def summed_plainly(self, sample: Arrays, event: Arrays, hyper: Arrays) -> Array:
        """The same, from the model as it is written."""
        return jax.nn.logsumexp(jax.lax.map(lambda case: self.plain.function(sample | case, event, hyper), self.cases))

    def drawn(self, compiled: bool) -> dict[str, Node]:
        """The labels of one sample under one hyper draw, as a function of a uniform."""
        plain = self.plain
        graph = self.graph if compiled else None
        graph = graph or apply(partial(log_density_at, plain), plain.columns, plain.covariates, plain.hyper)

        def draw(log_densities: list[Array], uniform: Array) -> Arrays:
            running = jnp.cumsum(jax.nn.softmax(jnp.stack(log_densities)))
            # In (0, 1], so that no case without probability is drawn, however the sums are rounded.
            case = (running < (1 - uniform).clip(jnp.finfo(uniform.dtype).eps) * running[-1]).sum()
            return {name: jnp.asarray(values, int)[case] for name, values in self.cases.items()}

        return apply(draw, self._by_case(graph), placeholder("sample", UNIFORM, (), float))

    def _by_case(self, graph: Node) -> list[Node]:
        inputs = [self.plain.columns[name] for name in self.cases]
        return [
            replace(graph, {x: constant(value, x.dtype) for x, value in zip(inputs, case, strict=True)})
            for case in zip(*self.cases.values(), strict=True)
        ]


def all_cases(choices: dict[str, range], forms: dict[str, Form]) -> Table:
    """Every combination of the values that the labels of one event can take."""
    sizes = {name: math.prod(forms[name].shape) for name in choices}
    if math.prod(len(choices[name]) ** size for name, size in sizes.items()) > _MOST_CASES:
        raise InputError(
            f"The discrete sites {listing(choices)} take more than {_MOST_CASES} combinations of values for each "
            "event, which is too many to sum out. Add some to the catalog as columns, or use a mixture distribution."
        )
    cases = list(itertools.product(*(itertools.product(choices[name], repeat=n) for name, n in sizes.items())))
    return {name: np.reshape([case[i] for case in cases], (-1, *forms[name].shape)) for i, name in enumerate(choices)}
