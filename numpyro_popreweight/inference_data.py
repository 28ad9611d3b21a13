"""ArviZ's containers and routines. This is the one place that tells ArviZ 0.x from 1.x."""

from collections.abc import Collection, Mapping
from typing import TYPE_CHECKING, Any, TypeAlias, cast

import arviz as az
import jax
import numpy as np
import pandas as pd
import xarray as xr
from numpyro.infer import MCMC
from numpyro.infer.svi import SVIRunResult

from .bookkeeping import counters, named_like_weights, refuse_if_by_chain, without_warm_up
from .errors import InputError, about, listing

Groups = dict[str, xr.Dataset]
if TYPE_CHECKING or not az.__version__.startswith("0."):
    Result: TypeAlias = xr.DataTree
    """The installed ArviZ's container of groups."""
else:
    Result = az.InferenceData | xr.DataTree
Fit: TypeAlias = Result | MCMC | SVIRunResult | xr.Dataset | xr.DataArray | pd.DataFrame | Mapping[str, Any]
"""Any form of a population's fit."""
SAMPLE_DIMS = ("chain", "draw")

_HAS_INFERENCE_DATA = az.__version__.startswith("0.")
_CONTAINERS = (xr.DataTree, az.InferenceData) if _HAS_INFERENCE_DATA else (xr.DataTree,)
_FEWEST_FOR_PARETO = 50
_POINT_DRAWS, _FEWEST_POINT_DRAWS, _MOST_POINT_NUMBERS = 4000, 500, 2**24
_SLASH = "\N{DIVISION SLASH}"  # A DataTree allows no "/" in a name, which is what NumPyro's scopes put there.


def is_fit(source: Any) -> bool:
    """Whether this is an InferenceData, a DataTree or an MCMC."""
    return isinstance(source, (*_CONTAINERS, MCMC))


def groups_of(source: Any) -> Groups:
    """The groups of any form of fit. They share the source's arrays, which are never written to."""
    if isinstance(source, xr.DataTree):
        nodes = {name: node for name, node in source.subtree_with_keys if name != "."}
        groups = {name: _respelled(x.to_dataset(), _SLASH, "/") for name, x in (nodes or {"posterior": source}).items()}
    elif isinstance(source, _CONTAINERS):
        groups = {name: cast(Any, source)[name].copy(deep=False) for name in source.groups()}
    elif isinstance(source, MCMC):
        if source.last_state is None:
            raise InputError("This MCMC has no draws yet. Call its run method first.")
        groups = {
            "posterior": dataset_of(source.get_samples(group_by_chain=True)),
            "sample_stats": dataset_of({"diverging": source.get_extra_fields(True).get("diverging")}),
        }
    elif isinstance(source, xr.Dataset):
        groups = {"posterior": source.copy(deep=False)}
    elif isinstance(source, xr.DataArray) and source.name is not None:
        groups = {"posterior": source.to_dataset()}
    elif isinstance(source, Mapping | pd.DataFrame):
        groups = {"posterior": one_chain(source)}
    else:
        raise InputError(
            f"A {type(source).__name__} is not a fit. Pass an InferenceData, a DataTree, an MCMC, a Dataset, "
            "or a DataFrame or dict of draws. For a file, use load or read_posterior."
        )
    return {name: _unstacked(dataset, name == "posterior") for name, dataset in groups.items()}


def one_chain(source: Mapping[str, Any] | pd.DataFrame, single: Collection[str] = ()) -> xr.Dataset:
    """Draws by name, among which a number, a pytree or an array named in ``single`` is the same in every draw."""
    draws: dict[str, np.ndarray] = {}
    points: dict[str, Any] = {}
    for name, values in source.items():
        if is_tree(values) or not np.ndim(values):
            points |= leaves(str(name), values)
        else:
            (points if name in single else draws)[str(name)] = np.asarray(values)
    if points and not draws:
        # Each event gets a row for each draw, so a point is repeated as often as memory allows.
        count = np.clip(_MOST_POINT_NUMBERS // sum(map(np.size, points.values())), _FEWEST_POINT_DRAWS, _POINT_DRAWS)
        return dataset_of({name: np.broadcast_to(x, (1, count, *np.shape(x))) for name, x in points.items()})
    lengths = {name: len(x) for name, x in draws.items()}
    if len(set(lengths.values())) != 1:
        raise InputError(f"Each hyperparameter needs the same number of draws, on its first axis; got {lengths}.")
    with about("The posterior"):
        draws = without_warm_up(draws)
    count, numbering = len(next(iter(draws.values()))), counters(draws)
    refuse_if_by_chain(draws)
    draws |= {name: np.broadcast_to(x, (count, *np.shape(x))) for name, x in points.items()}
    return dataset_of({name: x[None] for name, x in draws.items() if name not in (*numbering, *SAMPLE_DIMS)})


def _unstacked(dataset: xr.Dataset, is_posterior: bool) -> xr.Dataset:
    """The draws that ``az.extract`` put along ``sample``, as one chain: after thinning, they would not fill several."""
    if "sample" not in dataset.dims or "draw" in dataset.dims or not (is_posterior or "draw" in dataset.coords):
        return dataset
    renamed = dataset.drop_vars(["sample", *SAMPLE_DIMS], errors="ignore").rename_dims(sample="draw")
    chain = renamed.assign_coords(draw=np.arange(dataset.sizes["sample"])).expand_dims(chain=[0])
    return chain.transpose(*SAMPLE_DIMS, ...)


def _respelled(dataset: xr.Dataset, old: str, new: str) -> xr.Dataset:
    names = {name for name in (*dataset.variables, *dataset.dims) if isinstance(name, str) and old in name}
    return dataset.rename({name: name.replace(old, new) for name in names}) if names else dataset


def as_tree(root: xr.Dataset, groups: Groups) -> xr.DataTree:
    """Groups under a root."""
    return xr.DataTree.from_dict({"/": root} | {name: _respelled(x, "/", _SLASH) for name, x in groups.items()})


def leaves(name: str, tree: Any) -> dict[str, Any]:
    """A pytree's arrays under names such as ``net['layer']['bias']``. A lone array keeps the name."""
    return {name + jax.tree_util.keystr(path): leaf for path, leaf in jax.tree.leaves_with_path(tree)}


def is_tree(values: Any) -> bool:
    """Whether this is a pytree of trained parameters, not a sequence of draws."""
    if not isinstance(values, list | tuple):
        return not jax.tree_util.all_leaves([values])
    return any(isinstance(x, Mapping | tuple) for x in values) or len({np.shape(x) for x in values}) > 1


def posterior_of(source: Any) -> xr.Dataset:
    """The posterior of any form of fit, with ``chain`` and ``draw`` dimensions."""
    return with_chains(group(source, "posterior", "Pass the result of a fit"))


def with_weights(groups: Groups, also: Any = None) -> xr.Dataset:
    """The posterior, with any sampler's statistic that is named like weights, or ``also``."""
    posterior, stats = groups["posterior"], groups.get("sample_stats", xr.Dataset())
    by_draw = {str(name): x for name, x in stats.items() if "draw" in x.dims and name not in posterior}
    names = [name for name, x in by_draw.items() if name == also or named_like_weights({name: x.values.ravel()})]
    return posterior.assign({name: by_draw[name] for name in names})


def with_chains(posterior: xr.Dataset) -> xr.Dataset:
    """Draws with a ``chain`` dimension, even if there is only one."""
    if "draw" not in posterior.dims:
        raise InputError(f"The posterior needs a 'draw' dimension; it has {listing(posterior.dims)}. Rename one.")
    if "chain" not in posterior.dims:
        posterior = posterior.expand_dims("chain")
    if not posterior.sizes["chain"] * posterior.sizes["draw"]:
        raise InputError("The posterior has no draws.")
    return posterior


def group(source: Any, name: str, advice: str = "Call reweight first, and pass what it returns") -> xr.Dataset:
    """One group, or an error that says where it comes from."""
    groups = groups_of(source)
    if name not in groups:
        raise InputError(f"There is no {name!r} group, only {listing(groups)}. {advice}.")
    return groups[name]


def container(groups: Groups, like: Any = None, attrs: Mapping[Any, Any] | None = None) -> Any:
    """Groups in the kind of container that ``like`` is, or else in the installed ArviZ's own."""
    attrs = dict(like.attrs if isinstance(like, _CONTAINERS) else attrs or {})
    groups = {name: dataset for name, dataset in groups.items() if dataset.variables or dataset.attrs}
    if _HAS_INFERENCE_DATA and not isinstance(like, xr.DataTree):
        return az.InferenceData(attrs=attrs, **groups)
    root = like.to_dataset() if isinstance(like, xr.DataTree) and like.children else xr.Dataset(attrs=attrs)
    return as_tree(root, groups)


def dataset_of(arrays: Mapping[str, Any], dims: tuple[str, ...] = SAMPLE_DIMS, **coords: Any) -> xr.Dataset:
    """Label arrays whose leading axes are ``dims``. Further axes are named as ArviZ names them."""
    dataset = xr.Dataset(
        {
            name: ((*dims, *(f"{name}_dim_{i}" for i in range(np.ndim(x) - len(dims)))), np.asarray(x))
            for name, x in arrays.items()
            if x is not None
        },
        coords,
    )
    return dataset.assign_coords({dim: np.arange(n) for dim, n in dataset.sizes.items() if dim not in dataset.coords})


def flat_draws(dataset: xr.Dataset) -> dict[str, np.ndarray]:
    """Each numeric variable with its draws on one axis, chain after chain."""
    sizes = {dim: dataset.sizes[dim] for dim in SAMPLE_DIMS}
    flat = {}
    for name, array in dataset.items():
        if array.dtype.kind in "biuf":
            values = array.variable.set_dims({**sizes, **array.sizes}).transpose(*SAMPLE_DIMS, ...).values
            flat[str(name)] = values.reshape(sizes["chain"] * sizes["draw"], *values.shape[2:])
    return flat


def at_draws(dataset: xr.Dataset, flat: np.ndarray) -> xr.Dataset:
    """A group in which each draw is replaced by the one numbered in ``flat``, counted chain after chain."""
    shape = tuple(dataset.sizes[dim] for dim in SAMPLE_DIMS)
    chosen = np.unravel_index(flat.reshape(shape), shape)
    indexers = {dim: xr.Variable(SAMPLE_DIMS, index) for dim, index in zip(SAMPLE_DIMS, chosen, strict=True)}
    picked = dataset.drop_vars(SAMPLE_DIMS, errors="ignore").isel(indexers)
    return picked.assign_coords({dim: dataset[dim].values for dim in SAMPLE_DIMS})


def by_event(array: xr.DataArray) -> np.ndarray:
    """A variable with one dimension besides ``chain`` and ``draw``, as a matrix with the draws along its rows."""
    values = array.transpose(..., *SAMPLE_DIMS).values
    return values.reshape(len(values), values.shape[1] * values.shape[2])


def pareto_k(weights: np.ndarray) -> float:
    """The shape of the weights' tail (Vehtari et al. 2024). It is -inf for bounded weights and NaN for too few."""
    positive = weights[weights > 0]
    if len(positive) < _FEWEST_FOR_PARETO:
        return np.nan
    tail = int(min(len(positive) / 5, 3 * len(positive) ** 0.5))
    largest = np.partition(positive, -tail)[-tail:]
    # Both ArviZ versions fail on ties, which are the best case.
    if np.count_nonzero(largest > largest.min() * (1 + 1e-9)) < 5 or np.median(largest) > largest.max() * (1 - 1e-9):
        return -np.inf
    with np.errstate(all="ignore"):
        if _HAS_INFERENCE_DATA:
            return float(az.psislw(np.log(positive))[1])
        from arviz_stats.base import array_stats

        return float(array_stats.psislw(-np.log(positive))[1])


def convergence(posterior: xr.Dataset) -> pd.DataFrame:
    """The worst R-hat and bulk ESS of each variable that varies. One chain is compared with itself, half to half."""
    varying = posterior[[name for name, x in posterior.items() if x.size and x.std(SAMPLE_DIMS).max() > 0]]
    if varying.sizes.get("chain") == 1:
        half = varying.sizes["draw"] // 2
        halves = [varying.isel(draw=slice(start, start + half)) for start in (0, half)]
        varying = xr.concat([x.drop_vars(SAMPLE_DIMS) for x in halves], "chain")
    if not varying or varying.sizes["draw"] < 4:
        return pd.DataFrame({"r_hat": np.inf, "ess": 0}, index=list(posterior))
    with np.errstate(all="ignore"):
        r_hat, ess = az.rhat(varying), az.ess(varying)
    return pd.DataFrame(
        [(float(r_hat[n].max()), float(ess[n].min())) for n in varying], list(varying), ["r_hat", "ess"]
    )
