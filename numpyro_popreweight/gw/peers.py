"""gwpopulation's models, as populations."""

import copy
import operator
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from types import CellType, FunctionType, MethodType
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np

from ..catalog.tables import Table
from ..population.density import Borrowed, Density


def from_gwpopulation(
    model: Any,
    *,
    conversion_function: Callable[..., Any] | None = None,
    hyperprior: Callable[..., Any] | None = None,
    parameters: Sequence[str] | None = None,
) -> Density:
    """A gwpopulation model as a `Density`. The model, and gwpopulation's backend, are left as they were.

    Each call of `reweight` or `fit` compares it with the model's own ``prob``, on rows of the catalog under some of
    the hyper draws, and refuses it if they differ.

    Parameters
    ----------
    model
        A ``HyperparameterLikelihood``, a ``Model`` or ``CosmoModel``, a list of model functions, or one.
    conversion_function
        As in gwpopulation. By default it is the likelihood's own, or else the one from spin moments to Beta shapes.
    hyperprior
        As in `Density`.
    parameters
        The columns that the model is a density in. By default, those that it reads; for a ``CosmoModel``, their
        counterparts in the detector frame.

    Returns
    -------
    Density
        A model for `reweight` or `fit`.

    Examples
    --------
    >>> import numpy as np, numpyro_popreweight as pr
    >>> from gwpopulation.models.spin import gaussian_chi_eff
    >>> model = pr.gw.from_gwpopulation(gaussian_chi_eff)
    >>> catalog = pr.Catalog({"event": {"chi_eff": np.linspace(-1, 1, 1001)}}, prior=pr.FLAT)
    >>> idata = pr.reweight({"mu_chi_eff": [0.05] * 100, "sigma_chi_eff": [0.1] * 100}, model, catalog)
    >>> pr.summary(idata, catalog)[["mean", "sd"]].round(3).values.tolist()  # With no information, the population.
    [[0.05, 0.1]]
    """
    from bilby.hyper.model import Model

    convert = conversion_function or getattr(model, "conversion_function", None) or _to_beta_shapes
    model = getattr(model, "hyper_prior", model)
    if not hasattr(model, "prob"):
        model = Model(list(model) if isinstance(model, Sequence) else [model])

    def prob(unused_model: Any, event: dict[str, Any], hyper: dict[str, Any]) -> Any:
        return unused_model.prob(dict(event), **convert(getattr(model, "parameters", {}) | hyper)[0])

    def gwpopulation_model(event: dict[str, Any], hyper: dict[str, Any]) -> Any:
        with _traceable():
            if hasattr(model, "detector_frame_to_source_frame"):
                # It divides by 1 + z for each detector-frame column that it is given, whether or not a part reads it.
                read: dict[str, Any] = defaultdict(partial(jnp.ones_like, event["luminosity_distance"]))
                if parameters is None:
                    Model.prob(_unused(model), read, **convert(model.parameters | hyper)[0])
                event = {name: event[name] for name in parameters or _in_detector_frame(read)}
            return jnp.log(prob(_unused(model), event, hyper))

    def original(table: Table) -> Callable[[dict[str, Any]], Any]:
        # One copy serves all draws, as in gwpopulation, which keeps a spline's nodes where the first draw put them.
        return partial(prob, _unused(model), {name: _on_backend(x) for name, x in table.items()})

    return Borrowed(gwpopulation_model, hyperprior=hyperprior, parameters=parameters or ..., original=original)


def _to_beta_shapes(hyper: dict[str, Any]) -> tuple[dict[str, Any], list[str]]:
    from gwpopulation.conversions import convert_to_beta_parameters

    has_moments = any({f"mu_chi{body}", f"amax{body}"} <= hyper.keys() for body in ("", "_1", "_2"))
    return convert_to_beta_parameters(hyper) if has_moments else (hyper, [])


def _in_detector_frame(names: Iterable[str]) -> list[str]:
    """The columns from which a ``CosmoModel`` computes these."""
    masses = ("mass_1", "mass_2", "chirp_mass", "total_mass")
    return ["luminosity_distance", *(f"{x}_detector" if x in masses else x for x in names if x != "redshift")]


def _unused(thing: Any) -> Any:
    """A copy of a model as it was before any call, and as if it had been built under the present backend.

    The parts keep what they compute from the first samples that they see, and a trace would leave its tracers there.
    """
    if isinstance(thing, jax.Array):
        return _on_backend(thing)
    if type(thing) in (list, tuple):
        return type(thing)(map(_unused, thing))
    if type(thing) is dict:
        return {key: _unused(value) for key, value in thing.items()}
    if isinstance(thing, MethodType):
        return MethodType(thing.__func__, _unused(thing.__self__))
    if isinstance(thing, partial):
        twin = partial(_unused(thing.func), *_unused(thing.args), **_unused(thing.keywords))
        vars(twin).update(vars(thing))
        return twin
    if isinstance(thing, FunctionType):
        return _with_unused_parts(thing)
    if not _is_part(thing):
        return thing
    blank: dict[str, Any] = {"cache": False, "_norm_spline": None, "_data_spline": {}}
    if hasattr(thing, "zs"):  # wcosmo takes its backend from this grid of redshifts.
        blank["zs"] = _on_backend(thing.zs)
    state = {name: x for name, x in vars(thing).items() if name != "_q_interpolant"}
    twin = copy.copy(thing)
    vars(twin).clear()
    vars(twin).update({name: blank[name] if name in blank else _unused(x) for name, x in state.items()})
    return twin


def _is_part(thing: Any) -> bool:
    """Whether it is an object that computes a density, and may keep something. A jitted function is not."""
    if isinstance(thing, FunctionType | type) or hasattr(thing, "__wrapped__"):
        return False
    return (callable(thing) or hasattr(thing, "prob")) and bool(getattr(thing, "__dict__", None))


def _with_unused_parts(function: FunctionType) -> FunctionType:
    """The same for a function that calls parts, which it finds among its globals or in its closure."""
    names, cells = function.__code__.co_names, function.__closure__ or ()
    parts = {name: _unused(x) for name in names if _is_part(x := function.__globals__.get(name))}
    closure = tuple(CellType(_unused(x.cell_contents)) if _is_part(x.cell_contents) else x for x in cells)
    if not parts and all(map(operator.is_, closure, cells)):
        return function
    twin = FunctionType(function.__code__, function.__globals__ | parts, None, function.__defaults__, closure)
    twin.__kwdefaults__, twin.__dict__ = function.__kwdefaults__, vars(function)
    return twin


def _on_backend(array: Any) -> Any:
    from gwpopulation.utils import xp

    return xp.asarray(np.array(array, float if array.dtype.kind == "f" else None))


@contextmanager
def _traceable() -> Iterator[None]:
    import gwpopulation
    from gwpopulation.models import interped

    before = gwpopulation.backend.__backend__
    # Left to itself, set_backend would switch the whole process to float64. A spline takes its nodes, which are
    # hyperparameters, to NumPy, though its interpolant works in JAX as well.
    with (
        mock.patch.object(gwpopulation.backend, "_configure_jax"),
        mock.patch.object(interped, "to_numpy", lambda x: x),
    ):
        gwpopulation.set_backend("jax")
        try:
            yield
        finally:
            gwpopulation.set_backend(before or "numpy")
