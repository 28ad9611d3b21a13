"""The logarithms of sums in a script's graph."""

from collections.abc import Iterable, Sequence

import numpy as np

from ..compiler.graph import Node, ancestry, constant
from .additive import guarded
from .host import Host, on_host
from .sums import Sums

_MAXIMA = ("reduce_max", "scatter-max")


class Reader:
    """Tells a graph's sums over samples from its other sums, by how its values follow them at a few hyper draws."""

    def __init__(self, sums: Sums, probes: Sequence[Host]) -> None:
        self.sums, self.probes = sums, probes

    def sample_sums(self, outputs: Iterable[Node]) -> list[Node]:
        """The outermost long sums that these grow with. One that they are divided by is a normalisation."""
        pending, seen, found = [(node, 1) for node in outputs], set(), []
        while pending:
            node, sign = pending.pop()
            if (node, sign) in seen or not node.is_float or node.op in (*_MAXIMA, "stop_gradient", "scan", "cumsum"):
                continue
            seen.add((node, sign))
            if self.sums.is_long(node):
                found += [node] * (sign > 0)
                continue
            inverse = -1 if node.op == "neg" or (node.op == "integer_pow" and node.params["y"] < 0) else 1
            signs = (1, -1) if node.op in ("div", "sub") else [inverse] * len(node.operands)
            pending += [(x, sign * own) for x, own in zip(node.operands, signs, strict=True)]
        return found

    def is_log_of_sums(self, node: Node) -> bool:
        """Whether it gains log 2 when its sums double. A penalty on the effective sample size does not."""
        before, after = self.doubled(node)
        finite = np.isfinite(before) & np.isfinite(after)
        return bool(finite.any() and np.median(abs(after[finite] - before[finite] - np.log(2))) < 1e-3)

    def shifts(self, outputs: list[Node], sums: list[Node]) -> dict[Node, Node]:
        """The maxima that keep these sums in range and that the outputs add back, each with ones to take its place."""
        terms = [self.sums[node].terms for node in sums]
        smallest = min(x.size for x in terms)
        maxima = [x for x in ancestry(terms) if x.op in _MAXIMA and x.operands[-1].size >= smallest]
        used = {*outputs, *(x for node in ancestry(outputs, [*sums, *maxima]) for x in node.operands)}
        return {node: constant(np.ones(node.shape), node.dtype) for node in maxima if node in used}

    def doubled(self, node: Node) -> tuple[np.ndarray, np.ndarray]:
        """Its values at the probes, before and after its sums double."""
        sums = self.sample_sums([node])
        if not sums or any(name not in self.probes[0].hyper for _, name in node.inputs):
            return np.full(1, np.nan), np.full(1, np.nan)
        outer = above(sums, [node])
        given = [x for step in outer for x in step.operands if x not in outer and x not in sums]
        results = []
        for host, factor in ((host, factor) for factor in (1, 2) for host in self.probes):
            values = dict(zip([*sums, *given], host([*sums, *given]), strict=True))
            values |= {x: np.asarray(values[x] * factor) for x in sums}
            for step in outer:
                side = guarded(step)
                operands = [values[x] for x in step.operands]
                is_floor = side is not None and step.op != "select_n" and operands[side].shape == step.shape
                values[step] = operands[side or 0] if is_floor else on_host(step, *operands)
            results.append(values[node])
        before, after = np.array(results, float).reshape(2, -1)
        return before, after


def above(sources: Iterable[Node], outputs: list[Node], past_maxima: bool = False) -> dict[Node, None]:
    """The nodes that lead from some of the sources to the outputs, in order. A maximum is usually only a shift."""
    sources = set(sources)
    found: dict[Node, None] = {}
    for node in ancestry(outputs, sources):
        if any(x in sources or x in found for x in node.operands) and (past_maxima or node.op not in _MAXIMA):
            found[node] = None
    return found
