"""What a fit remembers of its events, and what `reweight` concludes from it."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import xarray as xr

from ..errors import InputError, listing
from ..inference_data import SAMPLE_DIMS, Groups, by_event

FIT, SMOOTHED = "population_fit", "smoothed"
_STANDARD_ERRORS, _DRAWS_TO_MATCH, _FEWEST_FRESH_ROWS = 4, 64, 20
_ROUNDING = 1e-3  # In log Z. It allows for a fit in float32.


class Record(NamedTuple):
    """Each event's log Z as the fit computed it, by event and flat draw."""

    log_evidence: dict[str, np.ndarray]
    variance: dict[str, np.ndarray]
    log_selection: np.ndarray | None
    smoothed: dict[str, bool]
    """Empty if the fit made no such choice."""

    @classmethod
    def of_fit(cls, groups: Groups, posterior: xr.Dataset) -> "Record | None":
        """The record that `fit` left, for the draws that the posterior still has."""
        if FIT not in groups:
            return None
        record = aligned(groups[FIT], posterior)
        names = [str(name) for name in record["event"].values]
        log_evidence, variance = (
            dict(zip(names, by_event(record[key]), strict=True)) for key in ("log_evidence", "log_evidence_variance")
        )
        smoothed = dict(zip(names, map(bool, record[SMOOTHED].values), strict=True)) if SMOOTHED in record else {}
        return cls(log_evidence, variance, record["log_selection"].transpose(*SAMPLE_DIMS).values.ravel(), smoothed)

    @classmethod
    def of_variable(cls, groups: Groups, variable: str, names: Sequence[str]) -> "Record":
        """A log Z that the user's own script stored, for the events of the fit in order."""
        found = next((group[variable] for group in groups.values() if variable in group), None)
        if found is None or found.ndim != 3 or not set(SAMPLE_DIMS) <= set(found.dims):
            raise InputError(f"log_evidence={variable!r} must name a variable with dimensions (chain, draw, event).")
        labels = [str(label) for label in found[next(d for d in found.dims if d not in SAMPLE_DIMS)].values]
        if not set(names) <= set(labels):
            if len(labels) != len(names):
                raise InputError(
                    f"{variable!r} has {len(labels)} events, but {len(names)} of the catalog's are in the fit."
                )
            labels = list(names)
        return cls(dict(zip(labels, by_event(found), strict=True)), {}, None, {})

    def check(
        self,
        names: list[str],
        new: set[str],
        stats: dict[str, np.ndarray],
        figure: Callable[[str], np.ndarray],
    ) -> None:
        """Refuse results, by event and flat draw, that cannot have come from the fitted model, prior and events."""
        absent, wrong = sorted(self.log_evidence.keys() - set(names)), []
        original_ess, redundancy, smoothed = map(figure, ("original_ess", "redundancy", SMOOTHED))
        original_ess, redundancy = np.where(smoothed, np.inf, original_ess), np.where(smoothed, 1, redundancy)
        for position, name in enumerate(names):
            log_evidence, ess, draws = (stats[key][position] for key in ("log_evidence", "ess", "hyper_draw"))
            if name not in new:
                variance = log_evidence_variance(ess.clip(1) / redundancy[position], original_ess[position])
                # Where weights fail, their log Z is too low by more than its variance tells.
                variance[(ess < _FEWEST_FRESH_ROWS) & bool(smoothed[position])] = np.inf
                is_alike = self.smoothed.get(name, False) == smoothed[position]
                if is_alike and self._disagrees(name, log_evidence, variance):
                    wrong.append(name)
            elif twin := self._twin_of(log_evidence[:_DRAWS_TO_MATCH], draws[:_DRAWS_TO_MATCH], absent):
                raise InputError(
                    f"Event {name!r} is not in the fit by name, but it has the same evidence as the fitted {twin!r}. "
                    f"As a new event it would be counted twice. Name it {twin!r}."
                )
        if wrong:
            raise InputError(
                f"The log Z of {listing(wrong)} disagrees with the one that the fit recorded, beyond Monte Carlo "
                "error. So the model, its arguments, the catalog or the default prior is not the one that was fitted. "
                "Pass the same ones, or fit again."
            )

    def _disagrees(self, name: str, log_evidence: np.ndarray, variance: np.ndarray) -> bool:
        """Whether a recomputed log Z differs, beyond a constant, by more than the two estimates' errors allow."""
        recorded = self.log_evidence[name]
        if recorded.shape != log_evidence.shape or (np.isfinite(recorded) != np.isfinite(log_evidence)).all():
            return True
        both = np.isfinite(recorded) & np.isfinite(log_evidence) & np.isfinite(variance)
        precision = 1 / (variance + self.variance.get(name, variance) + _ROUNDING**2)[both]
        residual = recorded[both] - log_evidence[both]
        if not both.any():
            return False
        residual -= np.average(residual, weights=precision)
        return bool(np.mean(residual**2 * precision) > _STANDARD_ERRORS**2)

    def _twin_of(self, log_evidence: np.ndarray, draws: np.ndarray, among: Sequence[str]) -> str | None:
        """The fitted event, if any, that has this log Z at these draws, and so is the same event renamed."""
        if not np.isfinite(log_evidence).all() or np.ptp(log_evidence) < _ROUNDING:
            return None
        spread = {name: np.ptp(self.log_evidence[name][draws] - log_evidence) for name in among}
        return next((name for name in among if spread[name] < 1e-5 * np.ptp(log_evidence)), None)


def check_against_joint_fit(
    fitted: np.ndarray, drawn: np.ndarray, ess: np.ndarray, names: np.ndarray, site: str
) -> None:
    """Refuse reweighted draws, by draw and event, that contradict a joint fit's own draws of the same site.

    A plate goes by position, so this is how events in the wrong order show. Batch means allow for autocorrelation.
    """
    if fitted.shape != drawn.shape or len(drawn) < 100:
        return
    fitted, drawn = (x.reshape(*x.shape[:2], -1) for x in (fitted, drawn))
    batches, sd = np.array([part.mean(0) for part in np.array_split(fitted - drawn.astype(float), 10)]), fitted.std(0)
    error = np.hypot(batches.std(0, ddof=1) / np.sqrt(10), sd / np.sqrt(ess[:, None]))
    wrong = ((abs(batches.mean(0)) > 0.1 * sd + 6 * error) & (sd > 0)).any(1) & (ess > 100)
    if wrong.any():
        raise InputError(
            f"For {listing(names[wrong])}, the reweighted {site!r} contradicts the joint fit's own. Most likely the "
            f"catalog's order ({listing(names, 4)}) is not the plate's: reorder it with catalog.select. Else the "
            f"default prior or the data differ. If they are meant to, drop {site!r} from the posterior."
        )


def aligned(dataset: xr.Dataset, posterior: xr.Dataset) -> xr.Dataset:
    """A group at the draws that the posterior has, which the user may have thinned."""
    dataset = dataset if "chain" in dataset.dims else dataset.expand_dims("chain")
    try:
        return dataset.sel(
            {dim: posterior[dim].values for dim in SAMPLE_DIMS if not dataset[dim].equals(posterior[dim])}
        )
    except KeyError as error:
        raise InputError(
            "The posterior has draws that the fit's other groups lack. Subset the groups together."
        ) from error


def log_evidence_variance(ess: Any, original_ess: Any) -> Any:
    """The Monte Carlo variance of log Z. It is zero where the population equals the default prior."""
    return (1 / ess - 1 / original_ess).clip(0)


def events_outside(names: Sequence[str], record: Record | None, new_events: Sequence[str] | None) -> set[str]:
    """The catalog's events that the fit did not see."""
    if unknown := [name for name in new_events or () if name not in names]:
        raise InputError(f"new_events names {listing(unknown)}, but the catalog has {listing(names)}.")
    if record is None:
        return set(new_events or ())
    if fitted := [name for name in new_events or () if name in record.log_evidence]:
        raise InputError(
            f"new_events names {listing(fitted)}, which the fit includes: that would count it twice. "
            "Take it out of new_events, or out of the fit with leave_out."
        )
    return set(names) - record.log_evidence.keys()
