"""Which of a script's terms each row of the catalog is, going by their values."""

import re
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pandas as pd

from ..catalog.catalog import Catalog
from ..compiler.elements import ELEMENTWISE
from ..errors import InputError, listing
from .sums import Sums
from .views import Places, Run, View, is_move, operand, step_back, values_of

_WIDEST_ROW = 32
_ROWS_TO_RELATE = 2000
_OF_THE_PRIOR = re.compile(r"prior|weight|jacob|p_?draw|pdf|mask", re.I)
Key = tuple[str, int]
"""A column's name, and one number in its rows."""


class Match(NamedTuple):
    """The script's event for each of the catalog's, and its term for each row, event after event."""

    events: np.ndarray
    terms: np.ndarray
    parameters: list[str]


def arrays_behind(view: View, sums: Sums, most_runs: int) -> list[np.ndarray]:
    """Every array that the script was given and that these rows read, with the number that each one reads."""
    pending, seen, found = [view], set(), []
    while pending:
        view = pending.pop()
        first, places = view[0]
        if view in seen or (len(view) == 1 and (places.is_one or (first.kinds and 2 * first.size <= len(places.flat)))):
            continue
        seen.add(view)
        if all(run.node.value is not None for run in view):
            found.append(_single(values_of(view, sums.constants)))
        elif any(is_move(run.node) for run in view) and (earlier := step_back(view, sums.constants, most_runs)) != view:
            pending += [earlier, *(_aligned(view, 1) if all(run.node.op == "gather" for run in view) else ())]
        elif components := _components(view, sums):
            pending += components
        elif len({(run.node.op, len(run.node.operands)) for run in view}) == 1 and not first.op.startswith(
            ("sort", "cum")
        ):
            is_elementwise = first.op in ELEMENTWISE or first.op == "custom_jvp_call"
            for side in range(len(first.operands)):
                pending += [operand(view, side)] if is_elementwise else _aligned(view, side)
    return found


def match(catalog: Catalog, strands: list[list[np.ndarray]], lengths: np.ndarray) -> Match:
    """``strands`` holds the arrays behind each of an event's sums, and ``lengths`` how many terms each event has."""
    rows, arrays = _Rows(catalog), max(strands, key=len)
    found = _in_order(rows, arrays, lengths) or _shuffled(rows, arrays, lengths) or _transformed(rows, arrays, lengths)
    if found is None:
        sizes = [f"{x.min():,}" + f" to {x.max():,}" * int(np.ptp(x) > 0) for x in (lengths, rows.sizes)]
        raise InputError(
            f"It sums over {len(lengths):,} events of {sizes[0]} samples, but its {len(arrays)} arrays of them do not "
            f"hold the catalog's {len(catalog):,} events of {sizes[1]} samples in any of the columns "
            f"{listing(catalog.forms)}{rows.nearest_miss}. Build the catalog from the arrays that the model is "
            "given. If the script has only a function of them, such as a design matrix, keep its order too"
        )
    events, terms = found
    related = [rows.related([x[terms] for x in strand]) for strand in strands]
    if len(strands) > 1 and not all(related):
        raise InputError("An event has several sums, and one of them is over other samples than the catalog's")
    names = [name for name in catalog.forms if any(name == key[0] for keys in related for key in keys)]
    names = names or list(catalog.forms)
    return Match(events, terms, [name for name in names if not _OF_THE_PRIOR.search(name)] or names)


class _Rows:
    """A catalog's columns end to end, in single precision, which is all that a script may have kept."""

    def __init__(self, catalog: Catalog) -> None:
        self.catalog, self.nearest_miss = catalog, ""
        events = catalog.events.values()
        self.sizes = np.array([event.size for event in events])
        self.starts, self.owner = np.cumsum(self.sizes) - self.sizes, np.repeat(np.arange(len(catalog)), self.sizes)
        self.rank = np.arange(len(self.owner)) - self.starts[self.owner]
        widths = {name: int(np.prod(form.shape)) for name, form in catalog.forms.items()}
        names = [name for name, n in widths.items() if n <= _WIDEST_ROW and all(name in x.forms for x in events)]
        tables = [{name: _single(table[name]) for name in names} for table in (event.table() for event in events)]
        whole = {name: np.concatenate([table[name] for table in tables]).reshape(len(self.owner), -1) for name in names}
        columns = {(name, i): np.ascontiguousarray(x) for name in names for i, x in enumerate(whole[name].T)}
        self.columns = {key: x for key, x in columns.items() if np.isfinite(x).all() and np.ptp(x[: self.sizes[0]])}

    def related(self, arrays: list[np.ndarray]) -> list[Key]:
        """The columns that some array is a function of, judged on the first rows."""
        few = slice(max(_ROWS_TO_RELATE, self.sizes[0]))
        orders = {key: np.argsort(x[few]) for key, x in self.columns.items()}
        return [key for key, order in orders.items() if any(_follows(x[few], order, self.owner[few]) for x in arrays)]


def _in_order(rows: _Rows, arrays: list[np.ndarray], lengths: np.ndarray) -> tuple[np.ndarray, np.ndarray] | None:
    """Each event's rows begin one of the script's events."""
    starts, head = np.cumsum(lengths) - lengths, np.arange(min(rows.sizes.min(), lengths.min(), 64))
    candidates: list[set[int]] | None = None
    pairs = []
    for array in arrays:
        by_head = defaultdict(set)
        for event, values in enumerate(array[starts[:, None] + head]):
            by_head[values.tobytes()].add(event)
        for column in (x for x in rows.columns.values() if x[head].tobytes() in by_head):
            own = [by_head.get(values.tobytes(), set()) for values in column[rows.starts[:, None] + head]]
            if all(own):
                candidates = [a & b for a, b in zip(candidates, own, strict=True)] if candidates else own
                pairs.append((column, array))
            elif len(np.unique(column[head])) > len(head) / 2:
                rows.nearest_miss = f" (the first that is missing is {rows.catalog.names[own.index(set())]!r})"
    if candidates is None or not all(candidates):
        return None
    if any(len(x) > 1 for x in candidates):
        rows.nearest_miss = " (several of its events begin with the same samples, so they cannot be told apart)"
        return None
    events = np.array([min(x) for x in candidates])
    if (rows.sizes > lengths[events]).any():
        return None
    terms = starts[events][rows.owner] + rows.rank
    is_same = any((column == array[terms]).all() for column, array in pairs)
    return (events, terms) if is_same and len(set(events)) == len(events) else None


def _shuffled(rows: _Rows, arrays: list[np.ndarray], lengths: np.ndarray) -> tuple[np.ndarray, np.ndarray] | None:
    """Each event's rows are in one of the script's events, in any order."""
    varied = {key: x for key, x in rows.columns.items() if len(np.unique(x[: rows.sizes[0]])) > rows.sizes[0] / 10}
    pairs = []
    for array in arrays:
        ordered = np.sort(array)
        for column in varied.values():
            if all((ordered.take(ordered.searchsorted(x), mode="clip") == x).all() for x in (column[:64], column)):
                pairs.append((column, array))
    if not pairs:
        return None
    owner = np.repeat(np.arange(len(lengths)), lengths)
    ours, theirs = (pd.DataFrame(dict(enumerate(side))) for side in zip(*pairs, strict=True))
    keys, theirs = list(ours), theirs.assign(event=owner, term=np.arange(len(owner)))
    votes = ours.assign(own=rows.owner).merge(theirs.drop_duplicates(keys), on=keys).value_counts(["own", "event"])
    events = votes.reset_index().drop_duplicates("own").sort_values("own")["event"].to_numpy()
    if len(set(events)) < len(rows.sizes):
        return None
    ours["event"] = events[rows.owner]
    ours, theirs = (x.assign(repeat=x.groupby([*keys, "event"]).cumcount()) for x in (ours, theirs))
    terms = ours.merge(theirs, "left", on=[*keys, "event", "repeat"])["term"]
    return None if terms.isna().any() else (events, terms.to_numpy(int))


def _transformed(rows: _Rows, arrays: list[np.ndarray], lengths: np.ndarray) -> tuple[np.ndarray, np.ndarray] | None:
    """The script has only a function of a column, such as its logarithm or its bin, with all rows in the same order."""
    if len(lengths) != len(rows.sizes) or (rows.sizes > lengths).any() or rows.nearest_miss:
        return None
    terms = (np.cumsum(lengths) - lengths)[rows.owner] + rows.rank
    arrays = [x[terms] for x in arrays]
    orders = (np.argsort(rows.columns[key]) for key in rows.related(arrays))
    is_confirmed = any(_follows(x, order, rows.owner) for order in orders for x in arrays)
    return (np.arange(len(lengths)), terms) if is_confirmed else None


def _follows(values: np.ndarray, order: np.ndarray, owner: np.ndarray) -> bool:
    """Whether, for every event, its rows' values are much closer to a neighbour's in this order than to their mean."""
    with np.errstate(invalid="ignore", over="ignore"):
        steps = abs(np.diff(values[order], prepend=np.inf, append=np.inf))
        gaps = np.bincount(owner[order], np.minimum(steps[1:], steps[:-1]))
        centred = values.astype(float) - (np.bincount(owner, values) / np.bincount(owner))[owner]
        spreads = np.bincount(owner, abs(centred))
        return bool((gaps <= 0.2 * spreads)[np.bincount(owner) > 20].all() and gaps.sum() < 0.2 * spreads.sum())


def _components(view: View, sums: Sums) -> list[View]:
    """For a short sum, as over an event's parameters, the view of each term."""
    found = [sums.get(node) for node, _ in view if node.op == "reduce_sum"]
    if len(found) < len(view) or not all(x and x.lengths[0] <= _WIDEST_ROW for x in found):
        return []
    return [
        tuple(Run(sums[x].terms, Places(sums[x].member(at.flat, np.full(len(at.flat), rank)))) for x, at in view)
        for rank in range(min(sums[x].lengths[0] for x, _ in view))
    ]


def _aligned(view: View, side: int) -> Iterator[View]:
    """For an operand that has a number or a short vector for each element of the result, the view of each number."""
    widths = {x.operands[side].size // x.size * (x.operands[side].shape[: len(x.shape)] == x.shape) for x, _ in view}
    width = widths.pop() if len(widths) == 1 else 0
    for k in np.unique(np.linspace(0, width - 1, min(width, _WIDEST_ROW)).astype(int)):
        yield tuple(Run(node.operands[side], Places(places.flat * width + k)) for node, places in view)


def _single(values: np.ndarray) -> np.ndarray:
    with np.errstate(over="ignore"):
        return values.astype(np.float32)
