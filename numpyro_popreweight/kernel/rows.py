"""Functions of one row, run over tables of any length with one compilation."""

from collections.abc import Callable, Hashable
from typing import Any

import jax
import numpy as np

from ..compiler.graph import Node, ancestry, evaluate, largest, placeholder, placeholders
from ..compiler.stages import Arrays
from ..compiler.tracing import precision, trace_per_sample
from .executables import run

_ROWS_PER_CALL, _NUMBERS_PER_CALL = 4096, 2**19
_WORTH_OPTIMISING = 20_000  # Numbers in a row. Below this, optimising takes longer than it saves.


def for_each_row(
    function: Callable[..., tuple[Any, ...]],
    subject: Hashable,
    table: Arrays,
    size: int,
    row_size: int,
    shared: tuple[Any, ...] = (),
) -> tuple[np.ndarray, ...]:
    """``function(subject, row, *shared)`` for ``size`` rows. A row's largest array holds ``row_size`` numbers."""
    length = max(1, min(_ROWS_PER_CALL, _NUMBERS_PER_CALL // row_size))
    blocks = (
        {name: padded(x[min(start, len(x) - 1) :], length) for name, x in table.items()}
        for start in range(0, size, length)
    )
    settings = {"per_row": function, "subject": subject, "length": length, "optimise": row_size > _WORTH_OPTIMISING}
    parts = [run(_on_block, block, shared, **settings) for block in blocks]
    return tuple(np.concatenate(part)[:size] for part in zip(*parts, strict=True))


def node_by_row(node: Node, kind: str, table: Arrays, size: int) -> np.ndarray:
    """The value of a graph, whose inputs are all of one kind, at each row."""
    columns = {name: np.asarray(table[name], x.dtype) for name, x in placeholders(node, kind).items()}
    return for_each_row(_node_at, (node, kind), columns, size, largest(ancestry(node)))[0]


class RowFunction:
    """A user's function of a table, compiled if it is written in JAX, which would else compile for each length.

    It is traced once, so it must not outlive the call that made it: the function may read globals.
    """

    def __init__(self, function: Callable[[Arrays], Any]) -> None:
        self._function = function
        self._graphs: dict[Hashable, Node | None] = {}

    def __call__(self, table: Arrays) -> Any:
        layout = tuple((name, x.shape[1:], x.dtype) for name, x in table.items() if x.dtype.kind in "biuf")
        with precision("float64"):
            if layout not in self._graphs:
                self._graphs[layout] = self._traced(
                    {name: placeholder("sample", name, *form) for name, *form in layout}
                )
            if (node := self._graphs[layout]) is None:
                return self._function(table)
            return node_by_row(node, "sample", table, len(table[layout[0][0]]))

    def _traced(self, columns: dict[str, Node]) -> Node | None:
        try:
            return trace_per_sample(self._function, columns, {})[0]
        except Exception:  # NumPy or SciPy code, or a fault that the direct call will show.
            return None


def padded(array: np.ndarray, size: int) -> np.ndarray:
    """The first ``size`` rows. The last row fills any gap, since made-up values could give NaN."""
    return array[:size] if len(array) >= size else array.take(np.arange(size), axis=0, mode="clip")


def _node_at(subject: tuple[Node, str], row: Arrays) -> tuple[Any]:
    node, kind = subject
    return (evaluate(node, None, Node.bind, **{kind: row}),)


def _on_block(
    block: Arrays, shared: tuple[Any, ...], *, per_row: Callable[..., Any], subject: Hashable, length: int
) -> Any:
    return jax.vmap(lambda row: per_row(subject, row, *shared), axis_size=length)(block)
