"""A fit whose draws have weights, as from nested sampling or a grid, turned into one whose draws count equally."""

from collections.abc import Collection

from ..bookkeeping import holds_logs, named_like_weights, sample_weights, weight_column
from ..catalog.events import Weights
from ..catalog.tables import Table, numeric_column
from ..errors import about
from ..inference_data import Groups, at_draws, flat_draws, with_chains, with_weights
from ..numerics.streams import stream
from ..numerics.weighted import kish, systematic
from ..results.fit_record import FIT, aligned
from ..results.fit_trouble import RESAMPLED_BY, RESAMPLED_ESS
from ..results.groups import FIGURES

_BY_DRAW = ("posterior", "sample_stats", "log_likelihood", "log_prior", "posterior_predictive", "predictions", FIT)
_ADVICE = (
    "Name the weights with posterior_weights= (--posterior-weights), or pass posterior_weights=False "
    "(--posterior-weights '') if the draws count equally."
)


def possible_weights(groups: Groups, given: Weights) -> Table:
    """The variables that are, or may be, the draws' weights."""
    if given is False or (given is None and FIGURES in groups):
        return {}
    variables, stats = flat_draws(with_chains(with_weights(groups, given))), groups.get("sample_stats", ())
    names = named_like_weights(variables)
    if FIT in groups or "diverging" in stats or "divergent" in stats:
        names = list(filter(holds_logs, names))  # NUTS gives no weights, though its user may add some.
    with about("The posterior"):
        return {name: numeric_column(variables, name, "the weights") for name in ([given] if given else names)}


def resampled(
    groups: Groups, possible: Table, given: Weights, quantities: Collection[str], seed: tuple[int, ...]
) -> Groups:
    """The groups with their draws resampled by any weights, which are then dropped so that none counts twice."""
    possible = {name: x for name, x in possible.items() if given or name not in quantities}
    with about("The posterior"):
        name = given or weight_column(possible, _ADVICE)
        if name is None:
            return groups
        weights = sample_weights(name, possible[name], _ADVICE)
    posterior, chosen = with_chains(groups["posterior"]), systematic(stream(seed, "posterior weights"), weights)
    by_draw = [key for key, x in groups.items() if key in _BY_DRAW and "draw" in x.dims]
    picked = {
        key: at_draws(aligned(groups[key], posterior), chosen).drop_vars(list(possible), errors="ignore")
        for key in by_draw
    }
    picked["posterior"].attrs = posterior.attrs | {RESAMPLED_BY: name, RESAMPLED_ESS: kish(weights)}
    return groups | picked
