"""Which element of which array each row of the samples stands for, followed back through a script's operations."""

from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import NamedTuple

import numpy as np

from ..compiler.graph import Node
from .host import Host, rearranged

_MOVES = """broadcast_in_dim concatenate dynamic_slice gather pad reshape rev slice split squeeze stack tile
    transpose unstack""".split()  # noqa: SIM905
_COPIES = ("copy", "stop_gradient")


class Places:
    """Flat positions in an array. Equal ones are one key."""

    def __init__(self, flat: np.ndarray) -> None:
        self.flat = flat

    @cached_property
    def is_one(self) -> bool:
        """Whether they are all the same."""
        return self.flat.strides == (0,) or bool((self.flat == self.flat[0]).all())

    @cached_property
    def _key(self) -> tuple[int, int]:
        return len(self.flat), int(self.flat[0]) if self.is_one else hash(self.flat.tobytes())

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Places) and self._key == other._key


class Run(NamedTuple):
    """Rows that are all in one array."""

    node: Node
    places: Places


View = tuple[Run, ...]
"""All the rows in order. A block of events is one run, and a Python loop over them gives a run for each."""


def whole(node: Node) -> View:
    """Every element of an array."""
    return (Run(node, Places(np.arange(node.size))),)


def is_move(node: Node) -> bool:
    """Whether it only rearranges its operands, in a way that no hyperparameter changes."""
    return node.op in _COPIES or (node.op in _MOVES and not any(x.kinds for x in node.operands[len(data_of(node)) :]))


def data_of(move: Node) -> tuple[Node, ...]:
    """The operands that it takes numbers from. Any others are indices."""
    return move.operands[:1] if move.op in ("gather", "dynamic_slice") else move.operands


def origins(move: Node, constants: Host) -> tuple[np.ndarray, np.ndarray]:
    """Each element's position in the operands laid end to end, or -1; and where each operand starts in that."""
    data = data_of(move)
    starts = np.cumsum([0, *(x.size for x in data)])
    labels = [np.arange(start, start + x.size).reshape(x.shape) for start, x in zip(starts, data, strict=False)]
    if move.op in _COPIES:
        return labels[0], starts
    operands = *labels, *constants(move.operands[len(data) :])
    if (moved := rearranged(move, *operands)) is None:
        params = move.params | ({"fill_value": -1} if move.op == "gather" else {})
        moved = np.asarray(Node(move, primitive=move.primitive, params=params, result=move.result).bind(*operands))
    return moved, starts


def step_back(view: View, constants: Host, most_runs: int) -> View:
    """The view before one rearrangement of each run, as far as that leaves it in few enough runs."""
    runs = [earlier for run in view for earlier in _before(run, constants, most_runs)]
    return merged(runs) if len(runs) <= most_runs else view


def traced_back(view: View, constants: Host, most_runs: int) -> View:
    """The view before all rearrangements."""
    while any(is_move(run.node) for run in view) and (earlier := step_back(view, constants, most_runs)) != view:
        view = earlier
    return view


def operand(view: View, side: int) -> View:
    """The view of one operand of an elementwise operation."""
    return merged(Run(node.operands[side], _within(node, node.operands[side], places)) for node, places in view)


def merged(runs: Iterable[Run]) -> View:
    """Runs as a view, in which neighbours in the same array are one."""
    groups: list[list[Run]] = []
    for run in runs:
        if groups and groups[-1][0].node == run.node:
            groups[-1].append(run)
        else:
            groups.append([run])
    return tuple(
        Run(x[0].node, Places(np.concatenate([run.places.flat for run in x]))) if len(x) > 1 else x[0] for x in groups
    )


def values_of(view: View, host: Host) -> np.ndarray:
    """The number that each row sees."""
    arrays = host([run.node for run in view])
    return np.concatenate([_take(x, run.places.flat) for x, run in zip(arrays, view, strict=True)])


def _before(run: Run, constants: Host, most_runs: int) -> Iterator[Run]:
    node, places = run
    if not is_move(node):
        yield run
    elif len(data := data_of(node)) == 1 and data[0].size == 1 and node.op != "gather":
        yield Run(data[0], Places(np.broadcast_to(0, len(places.flat))))
    elif node.op in (*_COPIES, "squeeze", "broadcast_in_dim") and data[0].size == node.size:
        yield Run(data[0], places)
    else:
        moved, starts = origins(node, constants)
        flat = _take(moved, places.flat)
        sides = np.searchsorted(starts, flat, side="right") - 1
        cuts = np.flatnonzero(np.diff(sides)) + 1
        if len(cuts) >= most_runs or (sides < 0).any():
            yield run
        else:
            for side, part in zip(sides[[0, *cuts]], np.split(flat, cuts), strict=True):
                yield Run(data[side], Places(part - starts[side]))


def _within(node: Node, operand: Node, places: Places) -> Places:
    if operand.shape == node.shape:
        return places
    if operand.size == 1:
        return Places(np.broadcast_to(0, len(places.flat)))
    return Places(_take(np.broadcast_to(np.arange(operand.size).reshape(operand.shape), node.shape), places.flat))


def _take(array: np.ndarray, flat: np.ndarray) -> np.ndarray:
    """Without a copy of an array that is broadcast."""
    return array.reshape(-1)[flat] if array.flags.c_contiguous else array[np.unravel_index(flat, array.shape)]
