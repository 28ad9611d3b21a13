"""What an event's file records about its prior, beside bilby's descriptions."""

import gzip
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import h5py
import numpy as np


class Records(NamedTuple):
    """The records of one analysis."""

    reweighting: str | None = None
    """PESummary's name for how the samples were reweighted. It is empty if the file says only that they were."""
    cosmology: str | None = None
    """The one under which PESummary computed the redshifts."""
    spin_draws: tuple[np.ndarray, ...] = ()
    """Draws of both magnitudes from the prior."""


def read_records(path: Path, label: str) -> Records:
    """Call it inside `reading`. Only GWTC-1's and PESummary's files, which have labels, keep any."""
    if label and h5py.is_hdf5(path):
        with h5py.File(path) as file:
            return _from_tree(file, label)
    if label and ".json" in path.name.lower():
        with (gzip.open if path.suffix == ".gz" else open)(path, "rt", encoding="utf-8-sig") as file:
            return _from_tree(json.load(file), label)
    return Records()


def _from_tree(tree: Any, label: str) -> Records:
    if isinstance(tree.get(label), h5py.Dataset):  # GWTC-1
        draws = tree.get(label.replace("posterior", "prior"), tree.get("prior")) if "posterior" in label else None
        if isinstance(draws, h5py.Dataset) and {"spin1", "spin2"} <= set(draws.dtype.names or ()):
            return Records(spin_draws=(draws["spin1"], draws["spin2"]))
        return Records()
    meta = _at(tree, label, "meta_data") or _at(tree, "meta_data", label)  # The second is the old nesting.
    reweighting = _text(_at(meta, "meta_data", "reweighting"))
    if reweighting is None and (
        _at(meta, "sampler", "nsamples_before_reweighting") is not None
        or "--reweight_samples" in (_text(_at(tree, "history", "command_line")) or "")
    ):
        reweighting = ""
    spins = [_at(tree, label, "priors", "samples", name) for name in ("a_1", "a_2")]
    return Records(
        reweighting,
        _text(_at(meta, "meta_data", "cosmology")),
        () if any(x is None for x in spins) else tuple(np.asarray(x, float) for x in spins),
    )


def _at(node: Any, *keys: str) -> Any:
    for key in keys:
        node = node.get(key) if isinstance(node, Mapping) else None
    return node


def _text(node: Any) -> str | None:
    words = [x.decode() if isinstance(x, bytes) else str(x) for x in np.ravel(np.asarray(node)).tolist()]
    return None if words in ([], ["None"], ["False"]) else " ".join(words)
