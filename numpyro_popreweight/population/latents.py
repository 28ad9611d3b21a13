"""Which latent is each event's own, behind a deterministic site that is named like a column."""

from collections.abc import Sequence

import jax
import numpy as np

from ..catalog.events import Form
from ..compiler.graph import Node, ancestry, evaluate, placeholders
from ..errors import InputError
from .alignment import Alignment
from .axes import Axes
from .noncentred import Solution, solve
from .roles import SiteTerms, is_stored, reparametrises
from .sites import Site

_RESHAPES = ("", "broadcast_in_dim", "reshape", "squeeze", "transpose")


def latent_behind(
    names: Sequence[str],
    model: Alignment,
    nodes: dict[str, Node],
    terms: SiteTerms,
    posterior: dict[str, Form] | None,
    asked: bool,
) -> tuple[str, Solution] | None:
    """The latent behind the first of these sites and perhaps some others; None if that site is merely derived."""
    name, sites = names[0], model.sites
    latents = [x for x in placeholders(nodes[name], "hyper") if sites[x].kind == "latent"]
    if not (asked or latents):
        return None
    parts = {x: its for x in latents if nodes[x].is_float and (its := _parts(names, nodes, nodes[x]))}
    if made_for_it := [x for x in parts if reparametrises(x) == name]:
        candidates = made_for_it
    elif model.joint:
        candidates = list(parts)
    elif posterior is not None:
        candidates = [x for x in parts if not is_stored(sites[x], posterior)]
    elif len(latents) == 1:
        candidates = [x for x in parts if len(placeholders(terms[x], "hyper")) > 1]
    else:
        candidates = [x for x in parts if _is_scaled(nodes[x], nodes[name]) and _is_standard_normal(x, terms[x][0])]
    solved = {}
    if model.joint or len(candidates) == 1:
        solved = {x: found for x in candidates if (found := solve(model, parts[x], nodes[x]))}
    solved = {x: found for x, found in solved.items() if _is_by_event(sites[x], found.carrier.axes, model)}
    if len(solved) > 1 and posterior is not None:
        solved = {x: found for x, found in solved.items() if not is_stored(sites[x], posterior)}
    if len(solved) == 1:
        return solved.popitem()
    if len(candidates) == 1:
        raise InputError(
            f"Site {name!r} is computed from {candidates[0]!r} in a way that cannot be inverted event by event. "
            f"Sample it directly: numpyro.sample({name!r}, its_distribution)."
        )
    raise InputError(
        f"The deterministic site {name!r} is named like a column, but cannot be inverted for one per-event latent. "
        f"If it is an event parameter, sample it directly, with a spread: numpyro.sample({name!r}, its_distribution). "
        "Or put its latent, and no other, in a plate of the events. If it is part of a vector, every other part "
        "needs a deterministic site and a column too. If the column is something else, rename one of the two."
    )


def _parts(names: Sequence[str], nodes: dict[str, Node], latent: Node) -> dict[str, Node]:
    """The first sites that between them have as many numbers as the latent, if there are such."""
    parts: dict[str, Node] = {}
    for name in names:
        if latent in ancestry(nodes[name], parts.values()):
            parts[name] = nodes[name]
            if sum(x.size for x in parts.values()) == latent.size:
                return parts
    return {}


def _is_by_event(latent: Site, axes: Axes, model: Alignment) -> bool:
    """Whether the solution takes the events along the latent's plates, if it has any."""
    return not (model.joint and latent.plates) or axes in latent.possible_axes(model.layout.size)


def _is_scaled(latent: Node, site: Node) -> bool:
    """Whether the latent itself is multiplied by other hyperparameters."""

    def is_latent(node: Node) -> bool:
        return node.inputs == latent.inputs and all(x.op in _RESHAPES for x in ancestry(node))

    products = (node.operands for node in ancestry(site) if node.op in ("mul", "dot_general"))
    pairs = (pair for operands in products for pair in (operands, operands[::-1]))
    return any(is_latent(a) and "hyper" in b.kinds and latent.name not in b.inputs for a, b in pairs)


def _is_standard_normal(name: str, log_prob: Node) -> bool:
    if log_prob.inputs != {("hyper", name)}:
        return False
    points = np.random.default_rng(0).normal(size=(3, *placeholders(log_prob, "hyper")[name].shape))
    with jax.ensure_compile_time_eval():
        found = [float(evaluate(log_prob, hyper={name: x}).sum()) for x in points]
    return np.allclose(found, [-(x**2 + np.log(2 * np.pi)).sum() / 2 for x in points], rtol=1e-4)
