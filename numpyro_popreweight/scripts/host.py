"""A graph's values from NumPy, which need no compiling however many shapes a ragged script has."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from scipy import special

from ..compiler.graph import Node, ancestry

_LARGEST_KEPT = 2**15
_UFUNCS: dict[str, Callable[..., Any]] = {
    **{op: getattr(np, op) for op in "abs add ceil cos exp expm1 floor log log1p sign sin sqrt square tanh".split()},  # noqa: SIM905
    "sub": np.subtract,
    "mul": np.multiply,
    "pow": np.power,
    "neg": np.negative,
    "max": np.maximum,
    "min": np.minimum,
    "eq": np.equal,
    "ne": np.not_equal,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "not": np.invert,
    "is_finite": np.isfinite,
    "erf": special.erf,
    "erfc": special.erfc,
    "lgamma": special.gammaln,
    "logistic": special.expit,
    **dict.fromkeys(("copy", "stop_gradient", "convert_element_type"), np.asarray),
}
_REDUCTIONS = {"reduce_sum": np.add, "reduce_max": np.maximum, "reduce_min": np.minimum}


class Host:
    """The values at one hyper draw. Small ones are remembered."""

    def __init__(self, hyper: Mapping[str, Any]) -> None:
        self.hyper = hyper
        self._known: dict[Node, np.ndarray] = {}

    def __call__(self, outputs: Sequence[Node]) -> list[np.ndarray]:
        order, values = ancestry(list(outputs), self._known), self._known
        uses = Counter([*outputs, *(operand for node in order for operand in node.operands)])
        for node in order:
            if node.primitive:
                values[node] = on_host(node, *map(values.__getitem__, node.operands))
            else:
                values[node] = np.asarray(self.hyper[node.name[1]], node.dtype) if node.name else node.value
            for operand in node.operands:
                uses[operand] -= 1
                if not uses[operand] and operand.size > _LARGEST_KEPT:
                    del values[operand]
        return [values[node] for node in outputs]


def on_host(node: Node, *x: np.ndarray) -> np.ndarray:
    """One operation. JAX does those that NumPy has no match for."""
    with np.errstate(all="ignore"):
        if node.op in _UFUNCS and all(isinstance(value, np.ndarray) for value in x):
            result = _UFUNCS[node.op](*x)
        elif node.op in _REDUCTIONS and x[0].size:
            result = _REDUCTIONS[node.op].reduce(x[0], tuple(node.params["axes"]))
        elif node.op == "div" and node.is_float:
            result = x[0] / x[1]
        elif node.op == "integer_pow" and node.is_float:
            result = x[0] ** node.params["y"]
        elif node.op == "select_n" and x[0].dtype == bool:
            result = np.where(x[0], x[2], x[1])
        elif (result := rearranged(node, *x)) is None:
            return _from_jax(node.bind(*x))
        return np.asarray(result, node.dtype)


def rearranged(node: Node, *x: np.ndarray) -> np.ndarray | None:
    """The same for the usual operations that only move numbers about; None for any other."""
    params = node.params
    if not all(isinstance(value, np.ndarray) for value in x):
        return None
    if node.op == "broadcast_in_dim":
        lengths = dict(zip(params["broadcast_dimensions"], x[0].shape, strict=True))
        return np.broadcast_to(x[0].reshape([lengths.get(axis, 1) for axis in range(len(node.shape))]), node.shape)
    if node.op == "squeeze" or (node.op == "reshape" and params["dimensions"] is None):
        return x[0].reshape(node.shape)
    if node.op == "transpose":
        return x[0].transpose(params["permutation"])
    if node.op == "slice":
        steps = params["strides"] or [1] * len(node.shape)
        return x[0][tuple(map(slice, params["start_indices"], params["limit_indices"], steps))]
    if node.op == "concatenate":
        return np.concatenate(x, params["dimension"])
    if node.op == "gather" and x[0].ndim == 1 and not params["dimension_numbers"].offset_dims and x[1].shape[-1] == 1:
        return x[0][x[1][..., 0]] if ((x[1] >= 0) & (x[1] < len(x[0]))).all() else None
    return None


def _from_jax(array: Any) -> Any:
    return np.asarray(array) if isinstance(array.dtype, np.dtype) else array  # A random key stays as it is.
