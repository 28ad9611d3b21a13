"""The groups that `fit` would have left, for a script's own fit, so that `leave_out` and ``az.loo`` work on it."""

import numpy as np
import xarray as xr

from ..inference_data import SAMPLE_DIMS, Groups, dataset_of
from ..results.fit_record import FIT, log_evidence_variance
from .collector import Collector

FACTORS = "log_likelihood_of_factors"


def script_groups(
    groups: Groups, posterior: xr.Dataset, collector: Collector, names: list[str], log_selection: np.ndarray
) -> Groups:
    """The record and the pointwise likelihood. What ArviZ made of the factors, which are not by event, is moved."""
    shape, fitted = [posterior.sizes[dim] for dim in SAMPLE_DIMS], collector.figure("in_fit") > 0
    redundancy, original_ess = (collector.figure(name)[:, None] for name in ("redundancy", "original_ess"))
    log_evidence, coords = collector.stats["log_evidence"], {dim: posterior[dim].values for dim in SAMPLE_DIMS}
    variance = log_evidence_variance(collector.stats["ess"].clip(1) / redundancy, original_ess)

    def labelled(**arrays: np.ndarray) -> xr.Dataset:
        by_draw = {name: x[fitted].T.reshape(*shape, -1) for name, x in arrays.items()}
        return dataset_of(by_draw, (*SAMPLE_DIMS, "event"), event=np.array(names)[fitted], **coords)

    record = labelled(log_evidence=log_evidence, log_evidence_variance=variance)
    record["log_selection"] = SAMPLE_DIMS, log_selection.reshape(shape)
    moved = {FACTORS: groups["log_likelihood"]} if "log_likelihood" in groups else {}
    return moved | {FIT: record, "log_likelihood": labelled(events=log_evidence - log_selection)}
