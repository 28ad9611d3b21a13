"""Turning an evidence that is not finite into an error that shows its cause."""

from typing import Any

import jax
import numpy as np

from ..catalog.events import Samples
from ..catalog.tables import refuse_rows
from ..compiler.tracing import precision
from ..errors import InputError
from ..kernel.interface import log_density_at
from ..kernel.sweeper import Sweeper


def check_evidence(
    sweeper: Sweeper, samples: Samples, covariates: dict[str, np.ndarray], log_evidence: np.ndarray, may_be_empty: bool
) -> None:
    """Refuse a log evidence that is NaN or +inf, or -inf unless that may be."""
    broken = np.isnan(log_evidence) | (log_evidence == np.inf)
    bad = broken if broken.any() or may_be_empty else log_evidence == -np.inf
    if not bad.any():
        return
    draw = int(bad.argmax())
    hyper = {name: values[draw] for name, values in sweeper.hyper.items()}
    where = f"at {bad.sum()} of {len(bad)} hyper draws, first at draw {draw} ({_values(hyper)})"
    if not broken.any():
        spans = ", ".join(f"{name} from {x.min():.4g} to {x.max():.4g}" for name, x in samples.columns.items())
        raise InputError(
            f"no sample has any weight {where}. All lie outside the population's support: {spans}. Check the "
            "units and the model's bounds and arguments. If the event was not in the fit, list it in new_events=; "
            "to store NaN for these draws, pass on_empty='nan'."
        )
    with precision(sweeper.density.dtype):
        at_row = jax.vmap(lambda row: log_density_at(sweeper.density, row, covariates, hyper))
        log_density = np.asarray(jax.jit(at_row)(samples.columns))
    rows = ~(log_density < np.inf) & (samples.own_weights > 0)
    sample = _values({name: x[rows.argmax()] for name, x in samples.columns.items()})
    advice = (
        "A density can be infinite at a point, or overflow in a far tail, like TruncatedNormal."
        if log_density[rows.argmax()] == np.inf
        else "Look for an invalid hyperparameter, such as a negative scale, or the log of a negative number."
    )
    refuse_rows(
        rows, f"the population's log density is NaN or +inf {where}: there it is so", f"There {sample}. {advice}"
    )
    raise InputError(f"the weights overflow {where}. Write the density in logarithms, and use dtype='float64'.")


def _values(values: dict[str, Any]) -> str:
    return ", ".join(
        f"{name} = {np.array2string(np.asarray(x), precision=6, threshold=6)}" for name, x in values.items()
    )
