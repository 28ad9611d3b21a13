"""Which injections were found, from the columns in which searches report them."""

import re
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from ..catalog.catalog import as_names
from ..catalog.tables import refuse_rows
from ..errors import InputError, listing

Column = Callable[[str], np.ndarray]

_SEMIANALYTIC = "semianalytic_observed_phase_maximized_snr_net"
_OF_NETWORK = {"snr", "net", "network", "optimal", "opt", "observed", "matched", "filter"}
_OTHER_UNITS = re.compile(r"log\d*|ln|hz|s|sec|seconds?|days?|months?|threshold")
_ADVICE = "Name the columns that decide in searches= (--injections-search)."


def search_columns(names: list[str], listed: Iterable[str | bytes], optional: bool) -> list[str]:
    """Every search's column or, if there is none, the network SNR. ``listed`` are the searches that the file names.

    ``optional`` is for a file of found injections, which needs neither.
    """
    rates = [name for name in names if "far" in "".join(_words(name))]
    for search in np.ravel(np.asarray(listed, "S")).astype(str).tolist():
        if not any(search.casefold() in name.casefold() for name in (*rates, _SEMIANALYTIC)):
            raise InputError(f"it lists the search {search!r}, but has no false-alarm rate for it. {_ADVICE}")
    if optional and rates:
        raise InputError(
            f"it is a file of found injections, but has {listing(rates)} too. {_ADVICE} To keep every row, pass "
            "searches=[]."
        )
    if optional or rates or _SEMIANALYTIC in names:
        return [] if optional else rates + [name for name in names if name == _SEMIANALYTIC]
    snrs = [name for name in names if "snr" in _words(name) and set(_words(name)) <= _OF_NETWORK]
    if len(snrs) != 1:
        raise InputError(
            f"it has no false-alarm rates, and {'several network SNRs' if snrs else 'no network SNR'}, to tell which "
            f"injections were found. {_ADVICE} It has {listing(snrs or names, 40)}."
        )
    return snrs


def found_by(
    column: Column, names: list[str], searches: Sequence[str], far_threshold: float, snr_threshold: float
) -> np.ndarray | slice:
    """The rows that any of these columns finds; with no column, all."""
    if not (searches := as_names(searches)):
        return slice(None)
    # The mixture of O1, O2 and O3 has stand-ins for the rates in the first two runs.
    by_snr = "name" in names and any(_kind(name) != "snr" for name in searches)
    early = np.isin(np.char.lower(column("name").astype("S")), [b"o1", b"o2"]) if by_snr else np.False_
    found = early & (column("optimal_snr_net") > snr_threshold) if early.any() else np.False_
    for name in searches:
        values, kind = column(name), _kind(name)
        if kind == "far":
            refuse_rows((values < 0) & ~early, f"{name!r} is negative", "The rate of a missed injection is inf.")
            passes = values < far_threshold
        else:
            passes = values > (snr_threshold if kind == "snr" else 1 / far_threshold)
        found = found | (passes & ~early)
    if not found.any():
        raise InputError("no injection passes the thresholds. Loosen far_threshold or snr_threshold.")
    return np.asarray(found)


def _words(name: str) -> list[str]:
    """The words of a column's name, with one spelling for a false-alarm rate and one for its inverse."""
    text = re.sub(r"[^a-z0-9]+", "_", re.sub(r"(?<=[a-z0-9])(?=I?FAR|Far|SNR)", "_", name).casefold())
    return re.sub(r"(?<![a-z])(i|inv|inverse)_?far", "ifar", re.sub("false_?alarm_?rate", "far", text)).split("_")


def _kind(name: str) -> str:
    words = _words(name)
    kinds = {"far", "ifar", "snr"}.intersection(words)
    if len(kinds) != 1 or any(map(_OTHER_UNITS.fullmatch, words)):
        raise InputError(
            f"column {name!r} is not plainly a false-alarm rate per year, its inverse in years, or an SNR. Convert it "
            "and name it far_<search>, ifar_<search> or snr_<search>; or leave it out of searches=."
        )
    return kinds.pop()
