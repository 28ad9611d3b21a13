"""A traced function as a graph of array operations, which can be inspected, rewritten and run in parts."""

import hashlib
import math
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal, Primitive

Input = tuple[str, str]
"""An input's kind and name. The kinds are ``"sample"`` (a column), ``"hyper"`` and ``"event"`` (a covariate)."""


class Node:
    """One array: an input, a constant, or the result of a primitive.

    Nodes that compute the same thing are equal. So shared work is done once, and a model that is
    traced again finds the code that was compiled for it, unless something in it has changed.
    """

    source: Callable[[], Any] | None = None
    """For a constant, a weak reference to the NumPy array that it was copied from."""
    source_width = 0
    """The bytes in one number of that array."""

    def __init__(
        self,
        aval: Any,
        *,
        name: Input | None = None,
        value: Any = None,
        primitive: Primitive | None = None,
        params: Mapping[str, Any] | None = None,
        operands: Sequence["Node"] = (),
        result: int = 0,
        like: "Node | None" = None,
    ) -> None:
        self.shape: tuple[int, ...] = aval.shape
        self.dtype = aval.dtype
        self.name, self.value, self.result = name, value, result
        self.primitive, self.params, self.operands = primitive, dict(params or {}), tuple(operands)
        self.op = primitive.name if primitive else ""
        self.inputs: frozenset[Input] = frozenset([name] if name else []).union(*(x.inputs for x in operands))
        self.kinds = frozenset(kind for kind, _ in self.inputs)
        self._settings: bytes = like._settings if like else _digest(self._what_it_does())
        self.digest = _digest(
            (f"{self.shape} {self.dtype} {name} {self.op} {result}", value, self._settings, self.operands)
        )

    def _what_it_does(self) -> Any:
        # A custom derivative is a new closure at each trace, and does not change the value.
        return self.params.get("call_jaxpr", self.params) if self.op.startswith("custom_") else self.params

    @property
    def mixed(self) -> bool:
        """Whether this changes with the hyper draw and also with the event, so that it is in the inner loop."""
        return "hyper" in self.kinds and len(self.kinds) > 1

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_float(self) -> bool:
        return jnp.issubdtype(self.dtype, jnp.floating)

    def __hash__(self) -> int:
        return hash(self.digest)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Node) and self.digest == other.digest

    def on(self, operands: Sequence["Node"], shape: tuple[int, ...] | None = None) -> "Node":
        """The same operation on other operands."""
        if tuple(operands) == self.operands:
            return self
        aval = self if shape is None else jax.ShapeDtypeStruct(shape, self.dtype)
        return Node(
            aval, primitive=self.primitive, params=self.params, operands=operands, result=self.result, like=self
        )

    def bind(self, *values: Any) -> Any:
        """Apply the operation to arrays."""
        assert self.primitive is not None
        params = self.primitive.get_bind_params(self.params)
        functions, params = params if isinstance(params, tuple) else ((), params)  # Older JAX gives a pair.
        results = self.primitive.bind(*functions, *values, **params)
        return results[self.result] if self.primitive.multiple_results else results


def placeholder(kind: str, name: str, shape: tuple[int, ...], dtype: Any) -> Node:
    """An input of a graph. Numbers take the current precision, whatever width they came in."""
    widest = {"f": float, "i": int, "u": int, "b": bool}[np.dtype(dtype).kind]
    return Node(jax.ShapeDtypeStruct(shape, jax.dtypes.canonicalize_dtype(widest)), name=(kind, name))


def constant(value: Any, dtype: Any) -> Node:
    """An array that no input changes."""
    value = np.asarray(value, dtype)
    return Node(value, value=value)


def placeholders(outputs: Any, kind: str) -> dict[str, Node]:
    """The inputs of one kind that a pytree of nodes needs, by name."""
    return {node.name[1]: node for node in ancestry(outputs) if node.name and node.name[0] == kind}


def largest(nodes: Iterable[Node]) -> int:
    """The most numbers that any of these holds."""
    return max((node.size for node in nodes), default=1)


def apply(function: Callable[..., Any], *arguments: Any) -> Any:
    """Trace a JAX function on pytrees of nodes, and return its result as a pytree of nodes."""
    failures = []

    # A new function each time: JAX caches traces by function, but a model may read globals that have changed since.
    def attempt(*values: Any) -> Any:
        try:
            return function(*values)
        except Exception as error:  # A trace that fails is never freed, nor are the arrays that JAX took for it.
            failures.append(error)
            return ()

    shapes = jax.tree.map(lambda node: jax.ShapeDtypeStruct(node.shape, node.dtype), arguments)
    jaxpr, results = jax.make_jaxpr(attempt, return_shape=True)(*shapes)
    if failures:
        raise failures.pop()
    return jax.tree.unflatten(jax.tree.structure(results), inline(jaxpr, jax.tree.leaves(arguments)))


def inline(jaxpr: Any, operands: Sequence[Node]) -> list[Node]:
    """The nodes that a jaxpr computes from ``operands``, with nested ``jit`` calls opened up."""
    body = getattr(jaxpr, "jaxpr", jaxpr)
    nodes = dict(zip(body.invars, operands, strict=True))
    nodes |= {var: _constant(var, x) for var, x in zip(body.constvars, getattr(jaxpr, "consts", ()), strict=True)}

    def read(var: Any) -> Node:
        return _constant(var, var.val) if isinstance(var, Literal) else nodes[var]

    for eqn in body.eqns:
        read_in = [read(var) for var in eqn.invars]
        if eqn.primitive.name == "jit":
            results = inline(eqn.params["jaxpr"], read_in)
        elif eqn.primitive.name == "convert_element_type" and eqn.params["new_dtype"] == read_in[0].dtype:
            results = read_in
        else:
            results = [
                Node(var.aval, primitive=eqn.primitive, params=eqn.params, operands=read_in, result=result)
                for result, var in enumerate(eqn.outvars)
            ]
        nodes.update(zip(eqn.outvars, results, strict=True))
    return [read(var) for var in body.outvars]


def ancestry(outputs: Any, known: Iterable[Node] = ()) -> list[Node]:
    """The nodes needed to compute a pytree of nodes from the known ones, each after its operands."""
    seen, order = set(known), []
    pending = [(node, False) for node in reversed(jax.tree.leaves(outputs))]
    while pending:
        node, ready = pending.pop()
        if ready:
            order.append(node)
        elif node not in seen:
            seen.add(node)
            pending += [(node, True), *((operand, False) for operand in reversed(node.operands))]
    return order


def evaluate(
    outputs: Any, known: Mapping[Node, Any] | None = None, bind: Callable[..., Any] = Node.bind, **inputs: Any
) -> Any:
    """Compute a pytree of nodes from the values of earlier nodes, and of inputs given as ``kind={name: value}``."""
    values = dict(known or {})
    for node in ancestry(outputs, values):
        if node.name:
            values[node] = jnp.asarray(inputs[node.name[0]][node.name[1]], node.dtype)
        else:
            values[node] = bind(node, *map(values.get, node.operands)) if node.primitive else node.value
    return jax.tree.map(values.get, outputs)


def rewrite(outputs: Any, rule: Callable[[Node], Node]) -> Any:
    """Pass every node through ``rule``, operands first."""
    rewritten: dict[Node, Node] = {}
    for node in ancestry(outputs):
        rewritten[node] = rule(node.on([rewritten[operand] for operand in node.operands]))
    return jax.tree.map(rewritten.get, outputs)


def replace(outputs: Any, replacements: Mapping[Node, Node]) -> Any:
    """Put other nodes in the place of some."""
    return evaluate(
        outputs,
        {node: node for node in ancestry(outputs) if not node.primitive} | dict(replacements),
        lambda node, *operands: node.on(operands),
    )


def _constant(var: Any, value: Any) -> Node:
    if jnp.issubdtype(var.aval.dtype, jax.dtypes.prng_key):
        return Node(var.aval, value=value)
    node = Node(var.aval, value=np.array(value, dtype=var.aval.dtype))
    if isinstance(value, np.ndarray) and value.ndim:
        node.source, node.source_width = weakref.ref(value), value.itemsize
    return node


def _digest(thing: Any) -> bytes:
    return thing.digest if isinstance(thing, Node) else hashlib.blake2b(_content(thing), digest_size=16).digest()


def _content(thing: Any) -> bytes:
    if isinstance(thing, tuple | list):
        return b"".join(map(_digest, thing))
    if isinstance(thing, dict):
        return _content(list(thing.values()))
    if isinstance(thing, Jaxpr | ClosedJaxpr):
        invars = getattr(thing, "jaxpr", thing).invars
        return _content(inline(thing, [Node(var.aval, name=("argument", str(i))) for i, var in enumerate(invars)]))
    if isinstance(thing, np.ndarray | jax.Array):
        is_key = jnp.issubdtype(thing.dtype, jax.dtypes.prng_key)
        return np.asarray(jax.random.key_data(thing) if is_key else thing).tobytes()
    # What a callback or a foreign object does cannot be read from its text, so it equals only itself.
    is_plain = not callable(thing) and type(thing).__module__.startswith(("builtins", "jax", "numpy"))
    return repr(thing if is_plain else id(thing)).encode()
