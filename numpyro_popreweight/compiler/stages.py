"""A log density split by what each part depends on, so that each part is computed as seldom as possible."""

from collections.abc import Callable, Iterable
from typing import Any

from jax import Array

from .algebra import cheapen, open_calls, split_logs
from .elements import element_of
from .graph import Node, ancestry, evaluate, placeholders

Arrays = dict[str, Any]
Terms = tuple[Any, ...]


class Stages:
    """The density of one sample under one hyper draw, in stages. Callers vectorise each.

    Equal densities give equal stages, which makes them a key for compiled code.
    """

    def __init__(self, log_density: Node) -> None:
        self.log_density = log_density
        self.columns, self.covariates, self.hyper = (
            placeholders(log_density, kind) for kind in ("sample", "event", "hyper")
        )
        self._parts = split_logs(cheapen(element_of(open_calls(log_density))))
        mixed = [node for node in ancestry(self._parts) if node.mixed]
        self.inner_loop = [node for node in mixed if "sample" in node.kinds]
        handed_over = _needed_by(self.inner_loop, self._parts)
        self.sample_terms = tuple(node for node in handed_over if "sample" in node.kinds)
        self.event_terms = tuple(filter(_is_per_draw, handed_over))
        per_event = [node for node in mixed if "sample" not in node.kinds]
        self.draw_terms = tuple(filter(_is_per_draw, _needed_by(per_event, self.event_terms)))

    @property
    def has_edges(self) -> bool:
        """Whether a column is compared with a hyperparameter, as at a bound of the support."""
        comparisons = (node for node in self.inner_loop if node.op in ("lt", "le", "gt", "ge"))
        return any(set(node.operands).isdisjoint(self.inner_loop) for node in comparisons)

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

    def per_event(self, draw_terms: Terms, event: Arrays) -> Terms:
        """Those terms, and any that also depend on the event's covariates."""
        return evaluate(self.event_terms, dict(zip(self.draw_terms, draw_terms, strict=True)), event=event)

    def per_pair(
        self, sample_terms: Terms, event: Arrays, event_terms: Terms, bind: Callable[..., Any] = Node.bind
    ) -> tuple[Array, Array]:
        """``(exponent, factor)``, where the density is ``factor * exp(exponent)`` and the factor is near 1."""
        known = dict(zip(self.sample_terms + self.event_terms, sample_terms + event_terms, strict=True))
        return evaluate(self._parts, known, bind, event=event)


def _needed_by(stage: list[Node], results: Iterable[Node]) -> list[Node]:
    """What a stage takes from earlier ones, including any results that it merely passes on."""
    own = set(stage)
    return [
        node for node in dict.fromkeys([*(x for node in stage for x in node.operands), *results]) if node not in own
    ]


def _is_per_draw(node: Node) -> bool:
    is_computed_constant = node.primitive is not None and not node.kinds and not node.shape
    return "hyper" in node.kinds or is_computed_constant
