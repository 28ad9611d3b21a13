"""Which latent is each event's own, behind a deterministic site that is named like a column."""

from collections.abc import Sequence

import jax
import numpy as np

from ..catalog.events import Form
from ..compiler.graph import Node, ancestry, apply, evaluate, placeholders
from ..compiler.stages import Arrays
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
    """The latent behind the first of these sites and perhaps some others; None if that site has none."""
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
    if not candidates and _may_be_pinned(nodes[name], latents, terms, model, posterior):
        return None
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


def _may_be_pinned(
    site: Node, latents: list[str], terms: SiteTerms, model: Alignment, posterior: dict[str, Form] | None
) -> bool:
    """Whether a site is surely a curve, so that none of its latents is meant to be each event's own."""
    if model.joint:
        return not any(model.layout.size in model.sites[x].shape and model.sites[x].plates for x in latents)
    if posterior is not None:
        return bool(site.kinds - {"hyper"})
    if not site.kinds - {"hyper"} or not site.is_float:
        return False

    def slopes(hyper: Arrays, *others: Arrays) -> Arrays:
        return jax.grad(lambda x: evaluate(site, hyper=hyper | x, sample=others[0], event=others[1]).sum())(
            {name: hyper[name] for name in latents}
        )

    inputs = [placeholders(site, kind) for kind in ("hyper", "sample", "event")]
    if not all(inputs[0][name].is_float for name in latents):
        return False
    # A curve has one intercept. A second, or a standard normal that is scaled, is scatter.
    intercepts = {name: x for name, x in apply(slopes, *inputs).items() if x.kinds <= {"hyper"}}
    with jax.ensure_compile_time_eval():
        scaled = [name for name, slope in intercepts.items() if slope.kinds or np.any(evaluate(slope) != 1)]
    return len(intercepts) < 2 and not any(_is_standard_normal(name, terms[name][0]) for name in scaled)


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
