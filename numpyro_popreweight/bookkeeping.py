"""What a table says about its own rows: their weights, their chains and their warm-up. Events and fits share it."""

import re
from collections.abc import Iterable, Mapping
from typing import cast

import numpy as np
from scipy.special import logsumexp, softmax

from .errors import InputError, listing

_WEIGHTS = re.compile(
    r"(?P<log>log|ln|l(?=w$))?(?P<kind>sample|importance|posterior)?(?P<stem>w|wts?|wgts?|weights?|multiplicity|^prob|^probability)"
)
_WARM_UP = ("warmup", "iswarmup", "inwarmup", "burnin", "isburnin", "tune")
_MOST_RUNS = 16
_SHORTEST_SAMPLING = 10  # Stan's step size changes at every step of the warm-up, and never after it.


def named_like_weights(table: Mapping[str, np.ndarray]) -> list[str]:
    """The columns that may be weights, going by their names and shapes alone."""
    return [name for name, x in table.items() if _WEIGHTS.fullmatch(_key(name)) and _is_one_number(x)]


def weight_column(table: Mapping[str, np.ndarray], advice: str) -> str | None:
    """The column that holds the rows' weights, if any."""
    verdicts = {name: _is_weights(name, table[name].astype(float)) for name in named_like_weights(table)}
    found, doubtful = ([name for name, verdict in verdicts.items() if verdict is x] for x in (True, None))
    if doubtful and not found:
        raise InputError(f"column {doubtful[0]!r} may hold the rows' weights, or a quantity of that name. {advice}")
    candidates = [sample_weights(name, table[name], advice) for name in found]
    if any(abs(weights - candidates[0]).sum() > 1e-3 for weights in candidates):
        raise InputError(f"the columns {listing(found)} give the rows different weights. {advice}")
    return found[0] if found else None


def sample_weights(name: str, column: np.ndarray, advice: str) -> np.ndarray:
    """A column of weights or, if its name says so, of their logarithms, as weights that sum to one."""
    values, is_log = column.astype(float), holds_logs(name)
    bad = np.isnan(values) | (values == np.inf) | ((values < 0) & (not is_log))
    if bad.any():
        raise InputError(
            f"the weights column {name!r} is negative, NaN or infinite in {bad.sum()} of {len(bad)} rows, first in "
            f"row {bad.argmax()}. If it holds log weights, name it 'log_weights'. {advice}"
        )
    if is_log and values.min() >= 0 and np.ptp(values):
        raise InputError(
            f"the weights column {name!r} is named like a logarithm, but is nowhere negative. Subtract its maximum "
            f"or, if it is no logarithm, name it 'weights'. {advice}"
        )
    if values.max() == (-np.inf if is_log else 0):
        raise InputError(f"the weights column {name!r} is zero in every row.")
    return softmax(values) if is_log else values / values.sum()


def holds_logs(name: str) -> bool:
    """Whether a column of weights is named like their logarithm."""
    return bool((parts := _WEIGHTS.fullmatch(_key(name))) and parts["log"])


def chain_column(names: Iterable[str]) -> str | None:
    """The column that tells the chains apart, in the spelling of ArviZ, CmdStanPy or R."""
    return next((name for name in names if _key(name) == "chain"), None)


def counters(table: Mapping[str, np.ndarray]) -> list[str]:
    """The columns that only number the chains or the draws."""
    numbered = [name for name, x in table.items() if _key(name) in ("draw", "iter", "iteration") and _is_one_number(x)]
    return [name for name in table if _key(name) == "chain" or (name in numbered and not (table[name] % 1).any())]


def without_warm_up(table: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """A table less the rows that a flag, or Stan's changing step size, shows to be warm-up."""
    marks = []
    for name, x in table.items():
        if _key(name) in _WARM_UP and _is_one_number(x) and np.isin(x, (0, 1)).all():
            marks.append(x != 0)
        elif name == "stepsize__" and _is_one_number(x) and len(x):
            _, same, counts = np.unique(x, return_inverse=True, return_counts=True)
            marks.append((counts[same] < _SHORTEST_SAMPLING) & (counts.max() >= _SHORTEST_SAMPLING))
    is_warm_up = np.any(marks, axis=0)
    if is_warm_up.all():
        raise InputError("every row is marked as warm-up. Run the sampler on, or rename the column that says so.")
    return {name: x[~is_warm_up] for name, x in table.items()} if is_warm_up.any() else table


def refuse_if_by_chain(draws: Mapping[str, np.ndarray]) -> None:
    """Refuse arrays that could be a few long chains, as well as a few draws of long vectors."""
    leading = {x.shape[:2] for x in draws.values() if x.ndim}
    if len(leading) == 1 and len(shape := leading.pop()) == 2 and shape[0] <= 16 and shape[1] >= 100:
        raise InputError(
            f"Every variable's shape starts {shape}, as if by chain and draw. Pass the MCMC itself or ArviZ's form of "
            "it, or put the draws on one axis."
        )


def _is_weights(name: str, values: np.ndarray) -> bool | None:
    """None if its name and its sum leave that in doubt."""
    if len(np.unique(values)) == 1:
        return False
    log, kind, stem = cast(re.Match[str], _WEIGHTS.fullmatch(_key(name))).groups()
    total = np.exp(min(logsumexp(values), 9)) if log else values.sum()
    if abs(total - 1) < 1e-4 or name == ".log_weight":
        return True
    if kind or stem == "weights" or (log in ("log", "ln") and stem != "weight"):
        return True
    # A patient has a weight too. Short names are suspect only if they could be a few rounded sets that sum to one.
    is_suspect = 0.5 < total < min(_MOST_RUNS, len(values) / 20) and (log or values.min() >= 0)
    return None if stem in ("weight", "multiplicity") or log == "l" or is_suspect else False


def _key(name: str) -> str:
    return re.sub(r"[\W_]", "", name.casefold())


def _is_one_number(column: np.ndarray) -> bool:
    return column.ndim == 1 and column.dtype.kind in "biuf"
