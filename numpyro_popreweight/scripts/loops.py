"""Opening up calls, and loops over events, so that the sums in them are part of the graph."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.special import xlogy

from ..compiler.calls import known_function
from ..compiler.graph import Node, ancestry, apply, constant, evaluate, inline, replace, rewrite

SUMS = ("reduce_sum", "dot_general", "scatter-add", "cumsum")
_BODIES = {
    "custom_jvp_call": "call_jaxpr",
    "custom_vjp_call": "call_jaxpr",
    "closed_call": "call_jaxpr",
    "remat2": "jaxpr",
}


def opened(outputs: Any) -> Any:
    """The same values, with a loop that holds a sum done for all its steps at once, wherever that is possible."""
    return rewrite(outputs, _open)


def _open(node: Node) -> Node:
    if node.size == 1 and node.kinds and known_function(node) is xlogy and not node.operands[0].kinds:
        return apply(lambda count, mean: count * jnp.log(mean), *node.operands)  # As in a Poisson count of events.
    if "hyper" in node.kinds and node.op in _BODIES and not known_function(node):
        return opened(inline(node.params[_BODIES[node.op]], node.operands)[node.result])
    return (_all_steps(node) or node) if node.op == "scan" and "hyper" in node.kinds else node


def _all_steps(scan: Node) -> Node | None:
    """A result of a scan that maps, or that adds up what it maps. It may also carry a counter."""
    params = scan.params
    counts = (
        map(len, params["ft_in"].unpack()[:2]) if "ft_in" in params else (params["num_consts"], params["num_carry"])
    )
    fixed, carried = counts
    starts, sequences = scan.operands[fixed : fixed + carried], scan.operands[fixed + carried :]
    carries = [_input("carry", i, scan, x.shape, x.dtype) for i, x in enumerate(starts)]
    items = [_input("item", i, scan, x.shape[1:], x.dtype) for i, x in enumerate(sequences)]
    results = opened(inline(params["jaxpr"], [*scan.operands[:fixed], *carries, *items]))
    result, updates = results[scan.result], dict(zip(carries, results, strict=False))
    if not any(node.op in SUMS and node.inputs & {x.name for x in (*carries, *items)} for node in ancestry(result)):
        return None
    adds_up = scan.result < carried
    if adds_up:
        own = carries[scan.result]
        if not _is_added(own, result):
            return None
        result = replace(result, {own: constant(jnp.zeros(own.shape), own.dtype)})
    by_step = dict(zip(items, sequences, strict=True))
    for carry, start in zip(carries, starts, strict=True):
        if carry.name in result.inputs:
            if start.kinds or updates[carry].inputs != {carry.name}:
                return None
            by_step[carry] = _counted(carry, start, updates[carry], params["length"], params["reverse"])
    stacked = _mapped(result, by_step, params["length"])
    return apply(lambda start, x: start + x.sum(0), starts[scan.result], stacked) if adds_up else stacked


def _input(kind: str, position: int, scan: Node, shape: tuple[int, ...], dtype: Any) -> Node:
    """The loop's own inputs count as hyperparameters while it is opened, under names that no other loop has."""
    return Node(jax.ShapeDtypeStruct(shape, dtype), name=("hyper", f"{kind} {position} of {scan.digest.hex()}"))


def _is_added(carry: Node, update: Node) -> bool:
    while update != carry:
        sides = [side for side, operand in enumerate(update.operands) if carry.name in operand.inputs]
        if (update.op, sides) not in (("add", [0]), ("add", [1]), ("sub", [0]), ("convert_element_type", [0])):
            return False
        update = update.operands[sides[0]]
    return True


def _counted(carry: Node, start: Node, update: Node, length: int, reverse: bool) -> Node:
    def step(value: Array, _: None) -> tuple[Array, Array]:
        return jnp.asarray(evaluate(update, {carry: value})), value

    return apply(lambda start: lax.scan(step, start, length=length, reverse=reverse)[1], start)


def _mapped(result: Node, by_step: dict[Node, Node], length: int) -> Node:
    names = {node.name for node in by_step}
    varying = [node for node in ancestry(result) if node.inputs & names]
    fixed = list(
        dict.fromkeys(x for x in (*(x for node in varying for x in node.operands), result) if not x.inputs & names)
    )

    def at_step(fixed_values: Sequence[Array], values: Sequence[Array]) -> Array:
        return evaluate(result, dict(zip((*fixed, *by_step), (*fixed_values, *values), strict=True)))

    return apply(jax.vmap(at_step, (None, 0), axis_size=length), fixed, list(by_step.values()))
