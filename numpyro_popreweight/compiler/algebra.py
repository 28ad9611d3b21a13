"""Identities that take logarithms, powers and divisions out of a density's inner loop.

Each changes a weight by rounding error only, and keeps its derivatives.
"""

import math
from collections import Counter, defaultdict
from functools import reduce
from itertools import zip_longest
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.special import xlog1py, xlogy
from numpy.polynomial import Chebyshev, Polynomial

from .calls import Binary, known_function
from .graph import Node, ancestry, apply
from .tolerance import Tolerance, tolerances

_NEAR_ONE = [0.9375, 2.0625]
_MOST_FACTORS = 24  # Each is at most 2, so that their product stays far from overflow.
_TAYLOR = Polynomial([1 / math.factorial(n) for n in range(17)])
# Within ±log(2)/2, eleven Chebyshev terms are as exact as thirteen of Taylor's.
_EXP_SERIES = [
    1.0,
    *_TAYLOR.convert([-0.347, 0.347], Chebyshev).truncate(11).convert(kind=Polynomial).coef[1:].tolist(),
]


def cheapen(log_density: Node) -> Node:
    """Use quicker forms of powers, divisions and sums of exponentials, where their rounding is harmless."""
    tolerance = tolerances(log_density)
    quicker: dict[Node, Node] = {}
    for node in ancestry(log_density):
        operands = [quicker[operand] for operand in node.operands]
        form = _quicker_form(node, tolerance[node]) if node.mixed and all(x.is_float for x in operands) else None
        quicker[node] = apply(form, *operands) if form else node.on(operands)
    return quicker[log_density]


def split_logs(log_density: Node) -> tuple[Node, Node]:
    """Write a density as ``factor * exp(exponent)``, so that no logarithm is taken only to be undone.

    The factor stays near 1, and the exponent carries the range. Terms that cancel are dropped, and those that
    depend on the sample alone, or on the hyper draw alone, are added up outside the loop.
    """
    terms, conditions = _as_sum(log_density)
    logs = {node: times for node, times in terms.items() if node.mixed and node.op in ("log", "log1p")}
    logs = dict(list(logs.items())[:_MOST_FACTORS])
    plain = [node for node in terms if node not in logs]

    def combine(values: list[Array], arguments: list[Array], tests: list[Array]) -> tuple[Array, Array]:
        addends, allowed = defaultdict(list), defaultdict(list)
        for node, value in zip(plain, values, strict=True):
            addends[node.kinds].append(value if terms[node] == 1 else terms[node] * value)
        one = jnp.ones((), log_density.dtype)
        above, below = [one], [one]
        for (node, times), argument in zip(logs.items(), arguments, strict=True):
            if not _near_one(node):
                exponent, argument = _scientific(1 + argument if node.op == "log1p" else argument)
                addends[node.kinds].append(times * exponent)
            (above if times > 0 else below).extend([argument] * abs(times))
        for (node, wanted), test in zip(conditions, tests, strict=True):
            allowed[node.kinds].append(test if wanted else ~test)
        inside = _reduce_groups(jnp.logical_and, allowed, True)
        factor = reduce(jnp.multiply, above) / reduce(jnp.multiply, below)
        return jnp.where(inside, _reduce_groups(jnp.add, addends, 0 * one), -jnp.inf), jnp.where(inside, factor, 1)

    arguments = [node.operands[0].operands[1] if _near_one(node) else node.operands[0] for node in logs]
    return apply(combine, plain, arguments, [node for node, _ in conditions])


def exp(x: Array) -> Array:
    """``jnp.exp`` to rounding error, in a shorter chain of dependent steps, which is what limits the loop."""
    if x.dtype != np.float64:
        return jnp.exp(x)
    bounded = jnp.where(x > 710, 710, x)
    twos = jnp.rint(bounded * math.log2(math.e))
    rest = bounded - twos * 0.6931471803691238 - twos * 1.9082149292705877e-10  # log 2, in two parts
    scale = lax.bitcast_convert_type(lax.bitcast_convert_type(twos + (2.0**52 + 1023), np.int64) << 52, np.float64)
    return jnp.where(x < -708, 0, polynomial(_EXP_SERIES, rest) * scale)


def polynomial(coefficients: list[Any], x: Any) -> Array:
    """``c[0] + c[1] x + ...`` by Estrin's scheme, whose steps need not wait for each other as Horner's do."""
    while len(coefficients) > 1:
        pairs = zip_longest(coefficients[::2], coefficients[1::2])
        coefficients, x = [a if b is None else a + b * x for a, b in pairs], x * x
    return coefficients[0]


def bind_with_fast_exp(node: Node, *values: Array) -> Array:
    """Apply an operation, with `exp` for any exponential. The result is not for differentiating."""
    if node.op == "logistic":
        return 1 / (1 + exp(-values[0]))
    return exp(*values) if node.op == "exp" else node.bind(*values)


def _quicker_form(node: Node, tolerance: Tolerance) -> Binary | None:
    function = known_function(node)
    if function is xlogy:
        return lambda x, y: _times_log(x, jnp.log(y))
    if function is xlog1py:
        return lambda x, y: _times_log(x, jnp.log1p(y))
    if function is jnp.logaddexp and tolerance == Tolerance.ABSOLUTE:
        return _logaddexp
    if node.op == "pow" and tolerance != Tolerance.NONE:
        return _power
    if node.op == "div" and tolerance != Tolerance.NONE:
        kinds = node.operands[1].kinds
        return (lambda above, below: above * (1 / below)) if kinds and not kinds >= {"sample", "hyper"} else None
    return None


def _as_sum(total: Node) -> tuple[dict[Node, int], list[tuple[Node, bool]]]:
    """How often each term is added, and the conditions that must hold for the total not to be -inf."""
    times, conditions = Counter({total: 1}), []
    for node in reversed(ancestry(total)):
        if not (node.mixed and times[node]):
            continue
        signs = {"add": (1, 1), "sub": (1, -1), "neg": (-1,)}.get(node.op)
        if node.op == "select_n" and node.operands[0].dtype == bool and times[node] > 0:
            impossible = [case.value == -np.inf for case in node.operands[1:]]
            if any(impossible):
                signs = (0, 0, 1) if impossible[0] else (0, 1, 0)
                conditions += _conjuncts(node.operands[0], bool(impossible[0]))
        if signs:
            count = times.pop(node)
            for operand, sign in zip(node.operands, signs, strict=True):
                times[operand] += sign * count
    return {node: count for node, count in times.items() if count}, list(dict.fromkeys(conditions))


def _reduce_groups(operation: Any, groups: dict[Any, list[Array]], empty: Any) -> Array:
    return reduce(operation, [reduce(operation, group) for group in groups.values()] or [empty])


def _conjuncts(test: Node, wanted: bool) -> list[tuple[Node, bool]]:
    if test.op == "and" and test.mixed and wanted:
        return [part for operand in test.operands for part in _conjuncts(operand, wanted)]
    return [(test, wanted)]


def _near_one(log: Node) -> bool:
    (argument,) = log.operands
    return log.op == "log" and argument.op == "clamp" and [bound.value for bound in argument.operands[::2]] == _NEAR_ONE


def _logaddexp(a: Array, b: Array) -> Array:
    larger, smaller = jnp.where(a > b, a, b), jnp.where(a > b, b, a)
    gap = jnp.where(smaller == -jnp.inf, -jnp.inf, smaller - larger)
    # The clamp never acts. It tells `split_logs` that the factor is near 1.
    return larger + jnp.log(lax.clamp(_NEAR_ONE[0], 1 + jnp.exp(gap), _NEAR_ONE[1]))


def _times_log(x: Array, log: Array) -> Array:
    """``x * log``, which is 0 at ``x = 0`` whatever the logarithm is. Where that is finite, the derivative is kept."""
    return jnp.where((x == 0) & ~jnp.isfinite(log), 0, x * log)


def _power(base: Array, exponent: Array) -> Array:
    size = jnp.exp(_times_log(exponent, jnp.log(jnp.abs(base))))
    whole = lax.stop_gradient(exponent)
    sign = jnp.where(whole == jnp.floor(whole), 1 - 2 * (whole % 2), jnp.nan)
    return jnp.where(base < 0, sign, 1) * size


def _scientific(x: Array) -> tuple[Array, Array]:
    """``x`` as ``exp(exponent) * factor``, read from its bits, with the factor between 1 and 2."""
    kind = jnp.finfo(x.dtype)
    bias = kind.maxexp - 1
    stored = jnp.minimum(lax.bitcast_convert_type(lax.stop_gradient(x), f"int{kind.bits}") >> kind.nmant, 2 * bias - 1)
    factor = x * lax.bitcast_convert_type((2 * bias - stored) << kind.nmant, x.dtype)
    regular = (x > 0) & (x < jnp.inf)
    irregular = jnp.where(x == 0, -jnp.inf, jnp.where(x > 0, jnp.inf, jnp.nan))
    exponent = (stored - bias).astype(x.dtype) * float(np.log(2))
    return jnp.where(regular, exponent, irregular), jnp.where(regular, factor, 1)
