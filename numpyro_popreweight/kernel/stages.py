"""A log density split by what each part depends on, so that each part is computed as seldom as possible."""

from collections.abc import Callable
from typing import Any

from jax import Array

from .algebra import cheapen, open_calls, split_logs
from .elements import element_of
from .graph import Node, ancestry, evaluate, placeholders

Arrays = dict[str, Any]
Terms = tuple[Any, ...]


class Stages:
    """The density of one sample under one hyper draw, in three stages. Callers vectorise each.

    Equal densities give equal stages, which makes them a key for compiled code.
    """

    def __init__(self, log_density: Node) -> None:
        self.log_density = log_density
        self.columns, self.covariates, self.hyper = (
            placeholders(log_density, kind) for kind in ("sample", "event", "hyper")
        )
        self._parts = split_logs(cheapen(element_of(open_calls(log_density))))
        self.inner_loop = [node for node in ancestry(self._parts) if node.mixed]
        handed_over = [x for node in self.inner_loop for x in node.operands]
        outside = [node for node in dict.fromkeys([*handed_over, *self._parts]) if not node.mixed]
        self.sample_terms = tuple(node for node in outside if "sample" in node.kinds)
        self.draw_terms = tuple(x for x in outside if "hyper" in x.kinds or (x.primitive and not x.kinds and not x.shape))

    @property
    def has_edges(self) -> bool:
        """Whether a column is compared with a hyperparameter, as at a bound of the support."""
        comparisons = (node for node in self.inner_loop if node.op in ("lt", "le", "gt", "ge"))
        return any(not any(x.mixed for x in node.operands) for node in comparisons)

    def __hash__(self) -> int:
        return hash(self.log_density)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Stages) and self.log_density == other.log_density

    def per_sample(self, sample: Arrays, event: Arrays) -> Terms:
        """The terms that no hyperparameter changes, such as logarithms of columns."""
        return evaluate(self.sample_terms, sample=sample, event=event)

    def per_draw(self, hyper: Arrays) -> Terms:
        """The terms that no sample changes, such as normalisations."""
        return evaluate(self.draw_terms, hyper=hyper)

    def per_pair(
        self, sample_terms: Terms, event: Arrays, draw_terms: Terms, bind: Callable[..., Any] = Node.bind
    ) -> tuple[Array, Array]:
        """``(exponent, factor)``, where the density is ``factor * exp(exponent)`` and the factor is near 1."""
        known = dict(zip(self.sample_terms + self.draw_terms, [*sample_terms, *draw_terms], strict=True))
        return evaluate(self._parts, known, bind, event=event)
