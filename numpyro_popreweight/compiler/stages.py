"""A log density split by what each part depends on, so that each part is computed as seldom as possible."""

from collections.abc import Iterable
from typing import Any

import jax
from jax import Array

from .algebra import bind_with_fast_exp, cheapen, split_logs
from .calls import open_calls
from .elements import element_of
from .gradients import evaluate_guarded
from .graph import Node, ancestry, evaluate, largest, placeholders

Arrays = dict[str, Any]
Terms = tuple[Any, ...]


class Stages:
    """The compiled form of a `kernel.interface.LogDensity`.

    Equal densities give equal stages, which makes them a key for compiled code. ``differentiable`` ones keep the
    functions' own derivative rules. Those cannot be compared, so such stages equal no others.
    """

    def __init__(self, log_density: Node, differentiable: bool = False) -> None:
        self.dtype = log_density.dtype
        self.columns, self.covariates, self.hyper = (
            placeholders(log_density, kind) for kind in ("sample", "event", "hyper")
        )
        self._key = object() if differentiable else log_density
        self._parts = split_logs(cheapen(element_of(log_density if differentiable else open_calls(log_density))))
        mixed = [node for node in ancestry(self._parts) if node.mixed]
        self.inner_loop = [node for node in mixed if "sample" in node.kinds]
        handed_over = _needed_by(self.inner_loop, self._parts)
        self.sample_terms = tuple(node for node in handed_over if "sample" in node.kinds)
        self.event_terms = tuple(filter(_is_per_draw, handed_over))
        per_event = [node for node in mixed if "sample" not in node.kinds]
        self.draw_terms = tuple(filter(_is_per_draw, _needed_by(per_event, self.event_terms)))
        self.draw_size, self.pair_size = largest(ancestry(self.draw_terms)), largest(self.inner_loop)

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Stages) and self._key == other._key

    def per_sample(self, sample: Arrays, event: Arrays) -> Terms:
        """The terms that no hyperparameter changes, such as logarithms of columns."""
        return evaluate(self.sample_terms, sample=sample, event=event)

    def per_draw(self, hyper: Arrays) -> Terms:
        """The terms that no sample changes, such as normalisations."""
        return evaluate(self.draw_terms, hyper=hyper)

    def per_event(self, draw_terms: Terms, event: Arrays) -> Terms:
        """Those terms, and any that also depend on the event's covariates."""
        return evaluate(self.event_terms, dict(zip(self.draw_terms, draw_terms, strict=True)), event=event)

    def per_pair(self, sample_terms: Terms, event: Arrays, event_terms: Terms) -> tuple[Array, Array]:
        """The rest, as an exponent and a factor."""
        return evaluate(self._parts, self._known(sample_terms, event_terms), bind_with_fast_exp, event=event)

    def per_block(self, sample_terms: Terms, event: Arrays, event_terms: Terms, size: int) -> tuple[Array, Array]:
        """The same for a block of samples, in a form that can be differentiated."""

        def per_row(terms: Terms) -> tuple[Array, Array]:
            return evaluate_guarded(self._parts, self.inner_loop, self._known(terms, event_terms), event)

        return jax.vmap(per_row, axis_size=size)(sample_terms)

    def _known(self, sample_terms: Terms, event_terms: Terms) -> dict[Node, Array]:
        return dict(zip(self.sample_terms + self.event_terms, sample_terms + event_terms, strict=True))


def _needed_by(stage: list[Node], results: Iterable[Node]) -> list[Node]:
    """What a stage takes from earlier ones, including any results that it merely passes on."""
    own = set(stage)
    return [
        node for node in dict.fromkeys([*(x for node in stage for x in node.operands), *results]) if node not in own
    ]


def _is_per_draw(node: Node) -> bool:
    is_computed_constant = node.primitive is not None and not node.kinds and not node.shape
    return "hyper" in node.kinds or is_computed_constant
