"""A `Density`'s derived quantities, which may be written for one sample or for arrays of them."""

from collections.abc import Callable, Mapping
from typing import Any

import jax.numpy as jnp

from ..compiler.graph import Node, apply
from ..compiler.stages import Arrays
from ..compiler.tracing import trace, trace_per_sample
from ..errors import InputError, about, listing

Quantities = Callable[[Arrays, Arrays], Mapping[str, Any]]


def trace_quantities(
    function: Quantities, columns: dict[str, Node], covariates: dict[str, Node], hyper: dict[str, Node]
) -> dict[str, Node]:
    """Each quantity, for one sample under one hyper draw."""

    def by_name(event: Arrays, hyper: Arrays) -> Arrays:
        if not isinstance(values := function(event, hyper), Mapping):
            raise InputError(f"derived= must return a dict of quantities by name, not a {type(values).__name__}.")
        return {str(name): jnp.asarray(x) for name, x in values.items()}

    try:
        nodes = trace(by_name, covariates | columns, hyper)
    except (TypeError, ValueError, IndexError):  # Any real fault is raised again.
        nodes = trace(by_name, covariates | apply(lambda row: {n: x[None] for n, x in row.items()}, columns), hyper)
        nodes = {name: apply(lambda x: x[0], x) if "sample" in x.kinds else x for name, x in nodes.items()}
    if clashes := [name for name in nodes if name in columns]:
        raise InputError(f"the derived quantity {listing(clashes)} would take the place of a column. Rename it.")
    for name in [name for name, node in nodes.items() if "sample" in node.kinds and not node.shape]:
        with about(f"its derived quantity {name!r}"):  # One sample alone would not show a sum over samples.
            nodes[name], _ = trace_per_sample(lambda *x: by_name(*x)[name], columns, covariates, hyper)  # noqa: B023
    return nodes
