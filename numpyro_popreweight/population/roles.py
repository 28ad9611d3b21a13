"""What each site of a model stands for, and the refusal of models that would be misread."""

from collections.abc import Collection

from ..catalog.events import Form
from ..compiler.graph import Node, placeholders
from ..errors import InputError, case_hint, listing
from .layout import Layout
from .sites import Site

SiteTerms = dict[str, tuple[Node, Node]]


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
            f"({listing(layout.forms)}). Rename one side. If the model uses numpyro.factor, pass its density "
            "as a Density." + case_hint(eligible, layout.forms)
        )
    # A column of the same name belongs to another fit's parametrisation.
    computed = [name for name in names if sites[name].kind == "deterministic"]
    return [name for name in names if _reparametrises(name) not in computed]


def check_clashes(names: Collection[str], terms: SiteTerms, sites: dict[str, Site], posterior: dict[str, Form]) -> None:
    """Refuse a one-event model's site that is named like a column but was fitted as a hyperparameter."""
    parents = {
        parent for name in names if name in terms for parent in placeholders(terms[name], "sample") if parent != name
    }
    if clashes := [name for name in names if name in parents and _is_stored(sites[name], posterior)]:
        raise InputError(
            f"Site {listing(clashes)} is both a column of the catalog and a variable of the posterior. Say which sites "
            f"are the event's, as in parameters={[name for name in names if name not in clashes]}."
        )


def latent_behind(
    name: str,
    nodes: dict[str, Node],
    terms: SiteTerms,
    sites: dict[str, Site],
    posterior: dict[str, Form] | None,
    joint: bool,
    asked: bool,
) -> str | None:
    """The per-event latent that a deterministic site is a non-centred form of; None if the site is merely derived."""
    latents = [sites[x] for x in placeholders(nodes[name], "hyper") if sites[x].kind == "latent"]
    alike = [site for site in latents if site.shape == sites[name].shape]
    for found in (
        [site.name for site in alike if _reparametrises(site.name) == name],
        [site.name for site in alike if joint],
        [site.name for site in alike if posterior is not None and not _is_stored(site, posterior)],
    ):
        if len(found) == 1:
            return found[0]
    on_events = {"sample", "catalog"}
    in_density = placeholders(
        [term for x, term in terms.items() if sites[x].kind == "latent" and term[0].kinds & on_events], "hyper"
    )
    accounted_for = all(site.name in in_density or _is_stored(site, posterior or {}) for site in latents)
    if nodes[name].kinds & on_events and accounted_for and not (asked or (joint and alike)):
        return None
    raise InputError(
        f"The deterministic site {name!r} is named like a column, but cannot be inverted for one per-event latent. "
        f"If it is an event parameter, sample it directly: numpyro.sample({name!r}, its_distribution). "
        "If not, name the event parameters in parameters=[...]."
    )


def check_other_sites(
    sites: dict[str, Site],
    terms: SiteTerms,
    carriers: Collection[str],
    on_events: Collection[str],
    plates: Collection[object],
) -> None:
    """Refuse any term, besides the parameters' own, that would change an event's posterior."""
    for name, (log_prob, _) in terms.items():
        site, hyper = sites[name], placeholders(log_prob, "hyper")
        if name in on_events and site.scaled:
            raise InputError(f"Site {name!r} is scaled, so it is not a probability. Remove handlers.scale from it.")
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
        if site.kind == "observed" and hyper and (name in on_events or any(x in plates for x in site.plates.values())):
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
    plates: Collection[object],
    layout: Layout,
) -> None:
    """Refuse a site that the fit lacks or, where there is no fit yet, one that looks like a missing column."""
    needed = placeholders(outputs, "hyper")
    parents = {name: placeholders(term, "hyper").keys() - {name} for name, term in terms.items()}
    for site in hyper:
        if site.kind != "latent" and site.name not in needed:
            continue
        per_event = (
            f"If it is an event parameter, add it to the catalog, which has {listing(layout.forms)}, or sum it out "
            f"with a mixture distribution.{case_hint([site.name], [*layout.forms, *(posterior or ())])}"
        )
        if posterior is None:
            loose = parents.get(site.name) and site.name not in set(needed).union(*parents.values())
            if site.kind == "latent" and (
                loose or site.dtype.kind != "f" or any(x in plates for x in site.plates.values())
            ):
                raise InputError(
                    f"Site {site.name!r} is not a column, and cannot be fitted as a hyperparameter. {per_event}"
                )
        elif site.name not in posterior:
            raise InputError(
                f"Site {site.name!r} is in neither the posterior nor the catalog. If it is a hyperparameter, the "
                f"posterior must hold it under that name; it has {listing(posterior, 30)}. {per_event}"
            )
        elif not _is_stored(site, posterior):
            raise InputError(
                f"Site {site.name!r} has shape {site.shape}, but each draw in the posterior has shape "
                f"{posterior[site.name].shape}. Pass the model that was fitted. {per_event}"
            )


def _is_stored(site: Site, posterior: dict[str, Form]) -> bool:
    return site.name in posterior and posterior[site.name].shape == site.shape


def _reparametrises(name: str) -> str | None:
    """The site that one of NumPyro's reparametrisers made this one for."""
    stem, _, suffix = name.rpartition("_")
    return stem if suffix in ("decentered", "base") else None
