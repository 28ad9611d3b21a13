"""A mixture that has point masses, rewritten with a discrete site that says which one an event is on, if any."""

from collections.abc import Collection
from typing import Any

import jax
import jax.numpy as jnp
import numpyro
from numpyro import distributions as dist
from numpyro.primitives import Messenger

from ..errors import InputError
from ..numerics.support import is_discrete, mixes_atoms_with_a_density

WHICH, VALUE = ": the point that it is on", ": its value"
"""The endings of the new sites' names. The site itself is left with the values that are on no point."""


class SplitAtoms(Messenger):
    """Rewrites these sites."""

    def __init__(self, model: Any, names: Collection[str]) -> None:
        super().__init__(model)
        self._names = names

    def process_message(self, msg: dict[str, Any]) -> None:
        if msg["type"] != "sample" or msg["name"] not in self._names:
            return
        shape, fn = msg["fn"].batch_shape, msg["fn"]
        while isinstance(fn, dist.ExpandedDistribution):
            fn = fn.base_dist
        parts = list(getattr(fn, "component_distributions", ()))
        points = [k for k, part in enumerate(parts) if isinstance(part, dist.Delta)]
        others = [k for k, part in enumerate(parts) if not (mixes_atoms_with_a_density(part) or is_discrete(part))]
        if not (points and others) or len(points) + len(others) < len(parts) or fn.event_shape:
            raise InputError(
                f"Site {msg['name']!r} has a point mass. That works for one number, as a Delta in a MixtureGeneral "
                "whose other components have densities. For a value that is always fixed, use numpyro.deterministic."
            )
        logits = fn.mixing_distribution.logits
        rest = jnp.stack([logits[..., k] for k in others], -1)
        shares = jnp.stack([jax.nn.logsumexp(rest, -1), *(logits[..., k] for k in points)], -1)
        which = numpyro.sample(msg["name"] + WHICH, dist.Categorical(logits=shares).expand(shape))
        spread = parts[others[0]]
        if len(others) > 1:
            spread = dist.MixtureGeneral(dist.Categorical(logits=rest), [parts[k] for k in others], support=fn.support)
        msg["fn"], msg["atoms"] = spread.expand(shape).mask(which == 0), (which, [parts[k].v for k in points])

    def postprocess_message(self, msg: dict[str, Any]) -> None:
        """This comes after any trace around the model has recorded the site."""
        if "atoms" in msg:
            which, points = msg["atoms"]
            for number, point in enumerate(points, 1):
                msg["value"] = jnp.where(which == number, point, msg["value"])
            numpyro.deterministic(msg["name"] + VALUE, msg["value"])
