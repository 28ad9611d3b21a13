"""A population read from a script: a NumPyro model that sums over the events' samples and calls ``factor``."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial, reduce
from itertools import compress
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ..catalog.catalog import Catalog
from ..catalog.events import Samples, SampleTable
from ..catalog.priors import FLAT, IN_MODEL
from ..catalog.tables import Table
from ..compiler import graph
from ..compiler.graph import Node, evaluate, placeholder, placeholders
from ..compiler.stages import Arrays
from ..compiler.tracing import trace
from ..errors import InputError, case_hint, listing
from ..kernel.interface import LogDensity
from ..kernel.plain import Plain
from ..scripts.host import Host
from ..scripts.lifting import Lifted, NotSeparable, lift
from ..scripts.likelihood import Parts, parts_of
from ..scripts.logs import Reader
from ..scripts.loops import opened
from ..scripts.matching import arrays_behind, match
from ..scripts.sums import Sums
from ..scripts.views import Run, values_of, whole
from .core import Population
from .sites import Site, given, run_model, survey

_INSTEAD = "or give the population as a Density, with the default prior in the Catalog."


@dataclass(frozen=True, kw_only=True)
class Script(Population):
    """Its density is a sample's whole log weight, and reads the script's own arrays in place of the catalog's."""

    arrays: dict[str, Table]
    """By the label of an event."""
    expected: dict[str, np.ndarray]
    """Each event's log Z at the probes, as the script computes it."""
    has_every_event: bool
    log_selection: Node | None
    reader: Reader

    def samples(self, source: SampleTable, covariates: Table, density: LogDensity | None = None) -> Samples:
        samples, arrays = source.samples(self.parameters, {}, FLAT), self.arrays[source.label]
        columns = {
            name: arrays[name].astype(x.dtype, copy=False) for name, x in (density or self.density).columns.items()
        }
        return samples._replace(columns=columns, log_base=np.zeros(source.size))

    def is_enumerated(self, event: Any) -> bool:
        return False

    def of_injections(self, found: SampleTable | None = None) -> "Script | None":
        """ξ as if it were one event's Z, if it is a sum. With ``found``, its terms are those rows."""
        if self.log_selection is None or not self.reader.is_log_of_sums(self.log_selection):
            return None
        catalog = None if found is None else Catalog({"injections": found.table()}, prior=IN_MODEL, weights=False)
        script = _from_logs(self.reader, self.log_selection, Parts(whole(self.log_selection), None), catalog, None)
        label = "" if found is None else found.label
        return replace(script, arrays={label: next(iter(script.arrays.values()))})


def read_script(
    call: Callable[[], Any], catalog: Catalog, probes: Sequence[Table], parameters: list[str] | None
) -> Script:
    """Find the weights in a script, going by its values at a few hyper draws."""
    sites = script_sites(call)
    factors, total = opened(_log_likelihoods(call, sites, probes[0]))
    reader = Reader(Sums(max(event.size for event in catalog.events.values())), [Host(hyper) for hyper in probes])
    with _refusing():
        if parts := parts_of(reader, factors):
            total = factors
        elif (parts := parts_of(reader, total)) is None:
            raise InputError(_what_it_has(sites, total, probes[0]))
        script = _from_logs(reader, total, parts, catalog, parameters)
    return replace(script, sites=frozenset(sites))


def script_sites(call: Callable[[], Any]) -> dict[str, Site]:
    """A first run, in which work on the data alone is done at once, since a script may keep its results."""

    def eagerly() -> None:
        with jax.ensure_compile_time_eval():
            call()

    return survey(eagerly)


def probe_draws(count: int) -> list[int]:
    """The hyper draws at which a script is read."""
    return sorted({0, count // 2})


def check_evidences(script: Script, label: str, log_evidence: np.ndarray) -> None:
    """Refuse weights that do not add up, at the probes, to the script's own Z."""
    expected, precision = script.expected[label], np.finfo(script.plain.dtype)
    tolerance, floor = max(30 * float(precision.eps) ** 0.5, 1e-5), float(np.log(precision.tiny)) / 2
    # Near the bottom of the range, the script's sum has underflowed or is only a guard.
    is_lost = ~np.isfinite(expected) | ((log_evidence < floor) & (expected > log_evidence))
    wrong = ~is_lost & ~np.isclose(log_evidence, expected, rtol=float(precision.eps) * 100, atol=tolerance)
    if wrong.any():
        raise InputError(
            f"{label}: the script's log Z is {expected[wrong][0]:.8g}, but the weights of these rows give "
            f"{log_evidence[wrong][0]:.8g}. Either it sums over more rows than the catalog has, or it is not a plain "
            f"sum of weights. Build the catalog from the arrays that the model is given, {_INSTEAD}"
        )


@contextmanager
def _refusing() -> Iterator[None]:
    try:
        yield
    except NotSeparable as error:
        raise InputError(f"The script's weights cannot be told apart: {error}. Simplify that, {_INSTEAD}") from error
    except InputError as error:
        raise InputError(f"The script cannot be reweighted. {error}, {_INSTEAD}") from error


def _log_likelihoods(call: Callable[[], Any], sites: dict[str, Site], hyper: Table) -> tuple[Node, Node]:
    """The sum of the factors and of any count of events; and that with the other observed sites."""
    inputs = {
        name: placeholder("hyper", name, site.shape, site.dtype)
        for name, site in sites.items()
        if site.kind == "latent" or (site.kind == "param" and (name in hyper or not name.endswith("_centered")))
    }
    for name in inputs.keys() & hyper.keys():
        if hyper[name].shape != sites[name].shape:
            raise InputError(
                f"Site {name!r} has shape {sites[name].shape}, but each draw in the posterior has shape "
                f"{hyper[name].shape}. Pass the model that was fitted, with the same arguments."
            )
    trees = dict(site.tree for site in sites.values() if site.tree)

    def run(values: Arrays) -> tuple[Array, Array]:
        observed = [x for x in run_model(given(call, values, trees), {}, {}).values() if x.get("is_observed")]
        terms = [jnp.sum(x["fn"].log_prob(x["value"]) * (1 if x["scale"] is None else x["scale"])) for x in observed]
        factors = compress(terms, (jnp.size(x["value"]) <= 1 for x in observed))  # A factor's value is empty.
        return reduce(jnp.add, factors, jnp.zeros(())), reduce(jnp.add, terms, jnp.zeros(()))

    return trace(run, inputs)


def _what_it_has(sites: dict[str, Site], total: Node, hyper: Table) -> str:
    if missing := [name for name in placeholders(total, "hyper") if name not in hyper]:
        return f"The posterior lacks {listing(missing)}.{case_hint(missing, hyper)} Pass the fit of this model"
    if not (factors := [name for name, site in sites.items() if site.kind in ("factor", "observed")]):
        return "It calls no numpyro.factor, so it sums over no samples. Pass the model that was fitted"
    return (
        f"No term of its factors ({listing(factors)}) is the logarithm of a sum over samples, counted once. Write "
        "each event's as log(sum(weights)) or logsumexp, outside any while loop or cond"
    )


def _from_logs(
    reader: Reader, total: Node, parts: Parts, catalog: Catalog | None, parameters: list[str] | None
) -> Script:
    """The population whose events have these log Z. Without a catalog, their rows are all the script's terms."""
    events, log_selection = parts
    logs, selection = [run.node for run in events], [log_selection] if log_selection else []
    if missing := [name for name in placeholders(logs, "hyper") if name not in reader.probes[0].hyper]:
        raise InputError(f"The posterior lacks {listing(missing)}. Pass the fit of this model")
    selection = [x for x in selection if all(name in reader.probes[0].hyper for _, name in x.inputs)]
    sums = reader.sample_sums(logs)
    # Without the shifts each sample stands alone. The script's own log Z keeps those that it adds back itself.
    shifts, its_own = reader.shifts([total], sums), reader.shifts(logs, sums)
    nodes = [*logs, *selection, *sums]
    unshifted = dict(zip(nodes, graph.replace(nodes, shifts), strict=True))
    lifted = lift(tuple(Run(unshifted[x], at) for x, at in events), [unshifted[x] for x in sums], reader.sums)
    as_written = graph.replace(logs, {node: ones for node, ones in shifts.items() if node not in its_own})
    events = tuple(Run(node, run.places) for node, run in zip(as_written, events, strict=True))
    expected = np.transpose([values_of(events, host) for host in reader.probes]).astype(float)

    labels, order, arrays, found = _rows(lifted, catalog, reader.sums)
    return Script(
        tuple(parameters or found),
        len(labels),
        lifted.log_weight,
        _as_written(lifted.log_weight),
        varies_by=(),
        hyperprior=None,
        for_fit=False,
        arrays=dict(zip(labels, arrays, strict=True)),
        expected=dict(zip(labels, expected[order], strict=True)),
        has_every_event=len(labels) == len(expected),
        log_selection=unshifted[selection[0]] if selection else None,
        reader=reader,
    )


def _rows(lifted: Lifted, catalog: Catalog | None, sums: Sums) -> tuple[list[str], np.ndarray, list[Table], list[str]]:
    """Each event's label, place in the script and arrays; and the columns that the script reads."""
    if catalog is None:
        return [""], np.zeros(1, int), [lifted.columns], []
    strands = [arrays_behind(view, sums, len(lifted.lengths)) for view in lifted.strands]
    order, terms, parameters = match(catalog, strands, lifted.lengths)
    columns, events = {name: x[terms] for name, x in lifted.columns.items()}, catalog.events.values()
    ends = np.cumsum([event.size for event in events]).tolist()
    arrays = [
        {name: x[end - event.size : end] for name, x in columns.items()}
        for event, end in zip(events, ends, strict=True)
    ]
    return [event.label for event in events], order, arrays, parameters


def _as_written(log_weight: Node) -> Plain:
    sample, hyper = placeholders(log_weight, "sample"), placeholders(log_weight, "hyper")
    return Plain(partial(_at, log_weight), (sample, {}, hyper), (log_weight,))


def _at(log_weight: Node, sample: Arrays, event: Arrays, hyper: Arrays) -> Array:
    return evaluate(log_weight, sample=sample, hyper=hyper)
