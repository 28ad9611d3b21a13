"""How much rounding error each value in a density can take, which decides where a rewrite is sound."""

from enum import IntEnum

import jax.numpy as jnp
import numpy as np

from .calls import known_function
from .graph import Node, ancestry


class Tolerance(IntEnum):
    """The rounding errors that do no harm in a value."""

    NONE = 0
    """It is compared, rounded to a whole number or cancelled, or we do not know what becomes of it."""
    RELATIVE = 1
    """Errors in proportion to it, as in the argument of a logarithm."""
    ABSOLUTE = 2
    """Also small errors however small it is, as in a term of the log density."""


_PASS_ON = """abs add broadcast_in_dim max min mul neg reduce_max reduce_sum reshape select_n square squeeze
    stop_gradient transpose""".split()  # noqa: SIM905
_SMOOTH = """atan cos div erf erfc expm1 integer_pow lgamma log log1p pow rsqrt sin sqrt tanh""".split()  # noqa: SIM905


def tolerances(log_density: Node) -> dict[Node, Tolerance]:
    """For each node, the least that any use of it tolerates."""
    found = {log_density: Tolerance.ABSOLUTE}
    for node in reversed(ancestry(log_density)):
        for operand in node.operands:
            found[operand] = min(found.get(operand, Tolerance.ABSOLUTE), _of_operands(node, found[node]))
    return found


def _of_operands(node: Node, own: Tolerance) -> Tolerance:
    if _tests_for_infinity(node):
        return Tolerance.ABSOLUTE
    if own == Tolerance.NONE or node.op in _PASS_ON:
        return own
    function = known_function(node) if node.mixed else None
    if node.op == "sub" or function is jnp.logaddexp:
        return own if own == Tolerance.ABSOLUTE else Tolerance.NONE
    if node.op in ("exp", "logistic"):
        return Tolerance.ABSOLUTE
    return Tolerance.RELATIVE if node.op in _SMOOTH or function else Tolerance.NONE


def _tests_for_infinity(node: Node) -> bool:
    """Whether this only asks if a value is infinite or NaN, which rounding does not change."""
    if node.op not in ("eq", "ne", "lt", "gt", "le", "ge"):
        return node.op == "is_finite"
    left, right = node.operands
    return left == right or any(x.value is not None and np.isinf(x.value).all() for x in node.operands)
