"""What each site of a model stands for, and the refusal of models that would be misread."""

from collections.abc import Collection

from ..catalog.events import Form
from ..compiler.graph import Node, ancestry, placeholder, placeholders, replace
from ..errors import InputError, case_hint, listing
from .axes import Axes
from .layout import Layout
from .sites import Plates, Site

SiteTerms = dict[str, tuple[Node, Node]]
_SHARED = "To make it a parameter that all events share, write a joint model, with the events or their data in a plate."
FROM_GUIDE = (
    "From an SVI guide that is not AutoDelta, pass draws: "
    "svi_result.params | guide.sample_posterior(key, svi_result.params, sample_shape=(1000,))."
)


def parameter_sites(sites: dict[str, Site], layout: Layout, parameters: list[str] | None) -> list[str]:
    """The sites that may be event parameters: those asked for, or else those named like columns."""
    eligible = [name for name, site in sites.items() if site.kind in ("latent", "deterministic")]
    for name in parameters or ():
        layout.column(name)
        if name not in eligible:
            raise InputError(f"parameters= names {name!r}, which is not among the latent sites {listing(eligible)}.")
    names = [name for name in eligible if name in (layout.forms if parameters is None else parameters)]
    if not names:
        raise InputError(
            f"No latent site of the model ({listing(eligible)}) is named like a column of the catalog "
            f"({listing(layout.forms)}). Rename one side. If the model is a script that sums over the samples, "
            "give the Catalog prior=IN_MODEL, or pass its density as a Density." + case_hint(eligible, layout.forms)
        )
    # A column of the same name belongs to another fit's parametrisation.
    computed = [name for name in names if sites[name].kind == "deterministic"]
    return [name for name in names if reparametrises(name) not in computed]


def pooled_sites(
    nodes: dict[str, Node], terms: SiteTerms, sites: dict[str, Site], layout: Layout, is_fitted: bool
) -> set[str]:
    """In a model that looks like one event's, the sites named like columns that the data of all events depend on."""
    pooled: set[str] = set()
    for name, (log_prob, _) in terms.items():
        site, measured = sites[name], placeholders(log_prob, "sample")
        if site.kind != "observed" or "event" in nodes[name].kinds or layout.size == 1:
            continue
        lengths = [length for axis, length in enumerate(site.shape) if axis in site.plates or not is_fitted]
        if layout.size in lengths and not any(layout.size in sites[x].shape for x in measured):
            pooled |= measured.keys()
    return pooled


def with_shared_as_columns(
    shared: Collection[str], nodes: dict[str, Node], terms: SiteTerms, sites: dict[str, Site], layout: Layout
) -> SiteTerms:
    """The terms in which the events' data depend on shared parameters as on any other that their samples have."""
    own = [name for name, term in terms.items() if "catalog" in term[0].kinds or layout.size in sites[name].shape]
    curves = [nodes[x] for x in layout.forms if x in sites and sites[x].kind == "deterministic" and x not in shared]
    above = set(ancestry([curves, [terms[name] for name in own if sites[name].kind == "latent"]]))
    if clashes := [name for name in shared if nodes[name] in above or "hyper" not in nodes[name].kinds]:
        raise InputError(
            f"Site {listing(clashes)} is named like a column but is outside the events' plate, and describes the "
            "population. If the column is something else of that name, pass parameters=."
        )
    columns = {nodes[name]: placeholder("sample", name, nodes[name].shape, float) for name in shared}
    return terms | replace({name: terms[name] for name in own}, columns)


def check_one_event(
    names: Collection[str],
    terms: SiteTerms,
    sites: dict[str, Site],
    posterior: dict[str, Form],
    layout: Layout,
    asked: bool,
) -> None:
    """Refuse a model that looks like one event's, but in which a site named like a column belongs to all events."""
    parents = {
        parent for name in names if name in terms for parent in placeholders(terms[name], "sample") if parent != name
    }
    stored = [] if asked else [name for name in names if is_stored(sites[name], posterior)]
    if clashes := [name for name in stored if name in parents]:
        raise InputError(
            f"Site {listing(clashes)} is both a column of the catalog and a variable of the posterior. If the column "
            "is something else of that name, say which sites are the event's, as in "
            f"parameters={[name for name in names if name not in clashes]}. {_SHARED}"
        )
    if stored and layout.size > 1:
        raise InputError(
            f"The posterior has one {listing(stored)} for all events, but the catalog has a column of it for each. "
            f"{_SHARED} If the posterior's is only a prediction for a new event, drop it from the posterior."
        )


def check_namesakes(
    sites: dict[str, Site],
    nodes: dict[str, Node],
    terms: SiteTerms,
    carriers: dict[str, str],
    layout: Layout,
    joint: bool,
) -> None:
    """Refuse a site that is named like a column, if what was measured of it would be lost."""
    upstream = {
        node for name, term in terms.items() if sites[name].kind == "latent" for node in _above(name, term, nodes)
    }
    upstream |= set(ancestry([nodes[name] for name in carriers if sites[name].kind == "deterministic"]))
    for name in [name for name in sites if name in layout.forms and name not in {*carriers, *carriers.values()}]:
        kind, node = sites[name].kind, nodes[name]
        if kind == "observed" and not terms[name][0].kinds & {"sample", "catalog"}:
            raise InputError(
                f"Site {name!r} is given a value, but the catalog has samples of it. To use them, take away its obs=. "
                "If the column is something else, rename one of the two."
            )
        if kind == "latent" and node not in upstream and len(placeholders(terms[name], "hyper")) > 1:
            raise InputError(
                f"Site {name!r} is a column, and depends on the hyperparameters, but is not among the event's "
                "parameters, so what was measured of it would be lost. Make it one, or take it out of the model."
            )
        is_hyperparameter = node.kinds == {"hyper"} and node in upstream
        if "hyper" not in node.kinds or is_hyperparameter or kind == "constant" or (kind == "latent" and not joint):
            continue
        raise InputError(
            f"The catalog has a column {name!r}, but the model's {name!r} is fixed by the hyperparameters "
            f"{listing(placeholders(node, 'hyper'))}, and no sample can lie exactly there. If the column is a "
            f"measurement, give the site a spread: numpyro.sample({name!r}, dist.Normal(value, scatter)). "
            "If it is something else, rename one of the two."
        )


def label_sites(sites: dict[str, Site], layout: Layout, posterior: dict[str, Form], joint: bool) -> dict[str, Axes]:
    """The discrete latents that each event has, and that can be summed out, with their axes of events."""
    labels = {}
    for name, site in sites.items():
        if not site.choices or name in layout.forms or case_hint([name], layout.forms):
            continue
        found = site.possible_axes(layout.size) if joint else [] if is_stored(site, posterior) else [()]
        if len(found) == 1:
            labels[name] = found[0]
    return labels


def check_labels(
    labels: Collection[str], sites: dict[str, Site], terms: SiteTerms, derived: dict[str, Node], layout: Layout
) -> None:
    """Refuse a label of which something was measured, since only the parameters' samples can tell of it."""
    data = {name: term[0] for name, term in terms.items() if sites[name].kind == "observed"}
    for name, node in (data | {name: x for name, x in derived.items() if name in layout.forms}).items():
        if found := [label for label in labels if node.inputs & {("sample", label), ("catalog", label)}]:
            raise InputError(
                f"The data at site {name!r} depend directly on {listing(found)}, which the events' samples do not "
                "have. Add it to the catalog as a column, or let the data depend on event parameters only."
            )


def check_other_sites(
    sites: dict[str, Site],
    terms: SiteTerms,
    carriers: Collection[str],
    on_events: Collection[str],
    plates: Plates,
) -> None:
    """Refuse any term, besides the parameters' own, that would change an event's posterior."""
    for name, (log_prob, _) in terms.items():
        site, hyper = sites[name], placeholders(log_prob, "hyper")
        if name in on_events and site.scaled:
            raise InputError(f"Site {name!r} is scaled, so it is not a probability. Remove handlers.scale from it.")
        if name in carriers and site.has_atoms:
            raise InputError(f"Site {name!r} has a point mass, and is no column. Sample the column's site directly.")
        if name in carriers:
            continue
        if site.kind == "factor" and name in on_events:
            raise InputError(
                f"The factor {name!r} differs between events, so it could be population or data. If it is "
                "population, move it into the site's distribution or a Density. If it is data, use obs= or remove it."
            )
        if site.kind == "latent" and name in on_events:
            raise InputError(
                f"The latent site {name!r} differs between events but is not a parameter. Add it to the catalog as a "
                "column, or remove it. If it is data, the model must be given its values, for obs=."
            )
        if site.kind == "observed" and hyper and (name in on_events or site.is_in(plates)):
            raise InputError(
                f"The data at site {name!r} depend directly on {listing(hyper)}, which the events' separate posteriors "
                "cannot account for. Let data depend on event parameters only: make the quantity that they measure "
                "a site and a column, with the hyperparameters in its distribution."
            )


def check_hyperparameters(
    hyper: list[Site],
    outputs: object,
    terms: SiteTerms,
    posterior: dict[str, Form] | None,
    plates: Plates,
    layout: Layout,
) -> None:
    """Refuse a site that the fit lacks or, where there is no fit yet, one that looks like a missing column."""
    needed = placeholders(outputs, "hyper")
    parents = {name: placeholders(term, "hyper").keys() - {name} for name, term in terms.items()}
    for site in hyper:
        if site.kind != "latent" and site.name not in needed:
            continue
        if site.is_in(plates) and (twin := case_hint([site.name], layout.forms)):
            raise InputError(f"Site {site.name!r} is in the events' plate, but is not a column.{twin}")
        per_event = (
            f"If it is an event parameter, add it to the catalog, which has {listing(layout.forms)}: only one with "
            f"finitely many values is summed out.{case_hint([site.name], [*layout.forms, *(posterior or ())])}"
        )
        if posterior is None:
            loose = parents.get(site.name) and site.name not in set(needed).union(*parents.values())
            if site.kind == "latent" and (loose or site.dtype.kind != "f" or site.is_in(plates)):
                raise InputError(
                    f"Site {site.name!r} is not a column, and cannot be fitted as a hyperparameter. {per_event}"
                )
        elif site.name not in posterior:
            raise InputError(
                f"Site {site.name!r} is in neither the posterior nor the catalog. If it is a hyperparameter, the "
                f"posterior must hold it under that name; it has {listing(posterior, 30)}. {per_event} {FROM_GUIDE}"
            )
        elif not is_stored(site, posterior):
            raise InputError(
                f"Site {site.name!r} has shape {site.shape}, but each draw in the posterior has shape "
                f"{posterior[site.name].shape}. Pass the model that was fitted. {per_event}"
            )


def is_stored(site: Site, posterior: dict[str, Form]) -> bool:
    """Whether each draw of the posterior has a value for the site."""
    return site.name in posterior and posterior[site.name].shape == site.shape


def reparametrises(name: str) -> str | None:
    """The site that one of NumPyro's reparametrisers made this one for."""
    stem, _, suffix = name.rpartition("_")
    return stem if suffix in ("decentered", "base") else None


def _above(name: str, term: tuple[Node, Node], nodes: dict[str, Node]) -> set[Node]:
    """What a site's distribution is computed from."""
    return set(ancestry(term)) - {nodes[name]}
