"""Point estimates, such as SVI's trained parameters. The model's sites tell them from draws."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
from numpyro.infer.svi import SVIRunResult

from ..catalog.catalog import Catalog, as_names
from ..errors import InputError, listing
from ..inference_data import Fit, is_tree, one_chain
from .alignment import align
from .density import Density
from .layout import Layout
from .model import Model
from .numpyro_model import with_arguments
from .roles import FROM_GUIDE
from .sites import Site, survey

_POINT, _SPREAD = "_auto_loc", "_auto_scale"


def as_draws(source: Fit, model: Model, catalog: Catalog) -> Fit:
    """A fit in which any point values of a dict or of SVI's result are repeated as draws."""
    trained = isinstance(source, SVIRunResult)
    if not isinstance(values := getattr(source, "params") if trained else source, dict):  # noqa: B009
        return source
    values, sites = (
        {str(name): x for name, x in values.items()},
        model.script_sites() if catalog._in_model else _sites(model, Layout.of(catalog)),
    )
    points = {name for name, x in values.items() if trained or _is_point(name, x, sites)}
    # A guide may have a spread in the events' own latents, which are not needed.
    latents = {name: x for name, x in sites.items() if x.kind == "latent" and name not in {*values, *catalog.forms}}
    shared = [name for name, x in latents.items() if not (x.choices or x.possible_axes(len(catalog)))]
    spreads = [name + _SPREAD for name in shared] + ["auto_loc"] * bool(shared and points == values.keys())
    if found := [name for name in spreads if name in values]:
        raise InputError(f"{listing(found)} belongs to a guide with a spread, not to a point estimate. {FROM_GUIDE}")
    estimated = [name.removesuffix(_POINT) for name in sorted(points - sites.keys()) if name.endswith(_POINT)]
    for name in [name for name in estimated if not values.keys() & {name, name + _SPREAD}]:
        value = values.pop(name + _POINT)
        # A joint model's estimates for the events themselves are no draws to check the result against.
        if name not in catalog.forms or not np.ndim(value):
            values[name], points = value, points | {name}
    return one_chain(values, points)


def check_trained(hyperprior: Callable[[], Any]) -> None:
    """Refuse ``param`` sites in a model for NUTS, which would leave them at their initial values."""
    sites = survey(hyperprior).values()
    # What LocScaleReparam learns changes no density.
    if names := list(dict.fromkeys(x.tree[0] for x in sites if x.tree and not x.name.endswith("_centered"))):
        raise InputError(
            f"Site {listing(names)} is a param, which fit cannot train. Give it a prior with numpyro.sample, or train "
            "it by SVI on marginalize(model, catalog), or fix it with handlers.substitute(model, values)."
        )


def _is_point(name: str, value: Any, sites: Mapping[str, Site]) -> bool:
    """Draws have one axis more than their site."""
    if is_tree(value) or not np.ndim(value):
        return True
    if name in sites:
        return sites[name].kind in ("param", "latent") and sites[name].shape == np.shape(value)
    return name.endswith((_POINT, _SPREAD)) or name in ("auto_loc", "auto_scale", "auto_scale_tril", "auto_cov_factor")


def _sites(model: Model, layout: Layout) -> dict[str, Site]:
    """The model's sites. If it cannot be run, reading it will say why."""
    function, args, kwargs = model.function, tuple(model.args), dict(model.kwargs or {})
    with suppress(TypeError, ValueError, IndexError, AssertionError):
        if isinstance(function, Density):
            return survey(partial(function.hyperprior, *args, **kwargs)) if function.hyperprior else {}
        call = with_arguments(function, layout, args, kwargs)
        parameters = None if model.parameters is None else as_names(model.parameters)
        return align(call, layout, parameters).sites if layout.covariates else survey(call)
    return {}
