"""What is known against a fit, which everything that is made from it repeats."""

import math
import re

import xarray as xr

from ..errors import warn
from ..inference_data import Fit, groups_of
from .fit_record import FIT
from .groups import FIGURES

MOST_DIVERGENCES, MOST_NEAR_CUT = 0.01, 0.01
WARNINGS = "warnings"
"""The attribute of the fit's record that holds them, one on each line."""
RESAMPLED_BY, RESAMPLED_ESS = "resampled_by", "resampled_ess"
"""The attributes of a posterior whose draws had weights: their name, and their effective number."""
_FEWEST_RESAMPLED = 50
_SELECTION = re.compile(r"select|detect|p_?det|surveyed|inj(ection|_|$)|(^|_)(vt|n_?exp)($|_)|^(log_?|ln_?)?xi$", re.I)


def fit_warnings(idata: Fit) -> list[str]:
    """What `fit` warned of. For a fit that did not store that, what its statistics show."""
    groups = groups_of(idata)
    attrs = groups[FIT].attrs if FIT in groups else {}
    if WARNINGS in attrs:
        return attrs[WARNINGS].splitlines()
    found, posterior = [], groups.get("posterior", xr.Dataset())
    if (ess := posterior.attrs.get(RESAMPLED_ESS, math.inf)) < min(
        _FEWEST_RESAMPLED, posterior.sizes.get("draw", 0) / 2
    ):
        found.append(f"Its weighted draws are worth only {ess:.0f} (limit {_FEWEST_RESAMPLED}). Give it more draws.")
    diverging = groups["sample_stats"].get("diverging") if "sample_stats" in groups else None
    if diverging is not None and (share := float(diverging.mean())) > MOST_DIVERGENCES:
        found.append(divergences(share))
    if attrs.get("fraction_near_cut", 0) > MOST_NEAR_CUT:
        found.append(near_cut(attrs["fraction_near_cut"], attrs["cuts"]))
    return found


def repeat_fit_warnings(idata: Fit) -> None:
    """Warn of them again."""
    if found := fit_warnings(idata):
        warn("\n  ".join(["The population's fit cannot be trusted yet, and every event's result rests on it.", *found]))


def divergences(share: float) -> str:
    return f"{share:.0%} of the transitions diverged, so the chains may miss part of the posterior."


def near_cut(share: float, cuts: object) -> str:
    return f"The posterior is cut: {share:.0%} of the draws are within a factor of 2 of {cuts}."


def sign_of_selection(idata: Fit) -> str:
    """Why the fit seems to have had selection effects, or nothing if it does not."""
    groups = groups_of(idata)
    if FIT in groups and groups[FIT]["log_selection"].any():
        return "The fit had selection effects."
    if FIGURES in groups and groups[FIGURES].attrs.get("had_selection"):
        return "reweight was given a selection."
    for name in () if FIT in groups else ("posterior", "sample_stats", "log_likelihood", "observed_data"):
        for variable, values in groups.get(name, {}).items():
            # `marginalize` stores a log ξ of zero where there is no selection.
            if _SELECTION.search(str(variable)) and (values.any() or not values.size):
                return f"The fit has a variable {variable!r}, so it seems to have had selection effects."
    return ""
