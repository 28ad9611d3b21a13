"""From what a file says to its default prior: each factor is used, or refused with the reason."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ..catalog.tables import Table
from ..errors import InputError, listing, require
from ..io.contents import Contents
from .bilby_priors import Described, described
from .cosmology import Cosmology, as_cosmology
from .priors import MASSES, SPINS, DefaultPrior, SpinMax, spin_limits
from .records import Records, read_records

_COSMOLOGICAL = {"UniformSourceFrame": "source_frame", "UniformComovingVolume": "comoving_volume"}
_RELEASE_WORD = re.compile(r"(?<![a-z])(non?[-_]?)?(?:cosmo|comoving)(?![a-z])")
# The prior that each of PESummary's reweightings takes for granted, and the one that it leads to.
_REWEIGHTINGS = {
    "uniform_in_comoving_volume": ("euclidean", "source_frame"),
    "uniform_in_volume": ("source_frame", "euclidean"),
}
_MASS_FORMS = [
    ("components", {"mass_1{}": "Uniform", "mass_2{}": "Uniform"}),
    ("components", {"chirp_mass{}": "UniformInComponentsChirpMass", "mass_ratio": "UniformInComponentsMassRatio"}),
    ("chirp_mass", {"chirp_mass{}": "Uniform", "mass_ratio": "Uniform"}),
]
_OF_SPINS = re.compile(r"a_[12]|(cos_)?tilt_[12]|chi_.*|spin_?[12].*")
_USUAL_SPIN, _LOW_SPIN = 0.99, 0.05


@dataclass(frozen=True)
class Stated:
    """All that a file says about the prior of one analysis."""

    names: tuple[str, ...]
    """The file's name, and that of its target if it is a link."""
    is_gwtc1: bool
    priors: dict[str, Described]
    records: Records

    @classmethod
    def of(cls, path: Path, contents: Contents) -> "Stated":
        """Call it inside `reading`."""
        names = tuple(dict.fromkeys(Path(x.name.removesuffix(".gz")).stem for x in (path, path.resolve())))
        is_gwtc1 = bool(contents.label) and "luminosity_distance_Mpc" in contents.samples
        return cls(names, is_gwtc1, described(contents.priors), read_records(path, contents.label))

    def distance(self) -> tuple[str | None, str]:
        """The distance prior if the file settles it, and what it says, in words."""
        stored, said = None, []
        for name, prior in self._of_distance().items():
            said.append(f"it stores {prior.kind} for {name}")
            power = {"Uniform": 0, "PowerLaw": prior.arguments.get("alpha")}.get(prior.kind)
            by_power = {0: "uniform", 2: "euclidean"}.get(power) if name == "luminosity_distance" else None  # type: ignore[arg-type]
            stored = _COSMOLOGICAL.get(prior.kind, by_power or "other") if len(said) == 1 else "other"
        if self.is_gwtc1:
            stored, said = "euclidean", ["it has GWTC-1's layout"]
        # A stored prior is not updated when the samples are reweighted, so a claim that they were outranks it.
        # A hint settles nothing, but must agree.
        claims, hints = set[str](), set[str]()
        for name in self.names:
            for word in _RELEASE_WORD.finditer(name.lower()):
                (claims if word.end() == len(name) else hints).add("euclidean" if word[1] else "source_frame")
                said.append(f"the name {name!r} has {word[0]!r}")
        if (how := self.records.reweighting) is not None:
            said.append(f"PESummary records a reweighting ({how or 'of no stated kind'})")
            before, after = _REWEIGHTINGS.get(how, ("", "other"))
            if how or not claims:
                claims.add(after if stored in (before, None) else "other")
        kinds = (claims or {stored or "other"}) | hints
        return kinds.pop() if len(kinds) == 1 and "other" not in kinds else None, "; ".join(said)

    def cosmology(self) -> Cosmology | None:
        """The cosmology that a stored distance prior names, or else PESummary's if the prior depends on one."""
        named = [x.arguments["cosmology"] for x in self._of_distance().values() if x.arguments.get("cosmology")]
        depends = self.distance()[0] not in ("euclidean", "uniform") or self._in_source_frame()
        stored = named[0] if named else self.records.cosmology if depends else None
        try:
            return None if stored is None else _as_cosmology(stored)
        except (InputError, KeyError, TypeError) as error:
            raise InputError(f"its prior is under a cosmology that is not a known flat one, {stored}.") from error

    def prior(
        self,
        stored: Table,
        table: Table,
        distance: str | None,
        spin_max: SpinMax | None,
        cosmology: Cosmology,
        own: Cosmology | None,
    ) -> DefaultPrior:
        """The prior of a table, as stored and as converted, given the answers for its distance and spin limits."""
        masses, spin_max = self._masses(), None if spin_max is None else spin_limits(spin_max)
        spins, limits = self._spins(table, spin_max)
        refusals: dict[str, str] = {}
        if masses is None:
            refusals |= dict.fromkeys(MASSES, _unusual("masses", self._of_masses()))
        elif self._in_source_frame() and own is None and not _same_redshifts(stored, table):
            refusals |= dict.fromkeys(
                MASSES,
                f"its prior is on source-frame masses, under a cosmology that it does not name and that is not "
                f"{cosmology.name}. Pass the analysis's own as cosmology=.",
            )
        if limits is None:
            refusals |= dict.fromkeys(SPINS, _unusual("spins", self._of_spins()))
        elif doubt := _doubt(table, limits, stated=bool(spin_max or self._of_spins() or self._drawn())):
            refusals["chi_eff"] = (
                f"the prior on chi_eff depends on the largest spins allowed, and {doubt}. Pass spin_max= (--spin-max): "
                "one limit, or one for each body."
            )
        own = None if own == cosmology else own
        return DefaultPrior(distance, masses, limits, cosmology, spins=spins, own_cosmology=own, refusals=refusals)

    def _of_distance(self) -> dict[str, Described]:
        names = ("luminosity_distance", "comoving_distance", "redshift")
        return {name: x for name, x in self.priors.items() if name in names and x.kind != "Constraint"}

    def _of_masses(self) -> dict[str, Described]:
        # A constraint cuts the prior off, and leaves its shape as it was wherever there are samples.
        return {name: x for name, x in self.priors.items() if "mass" in name and x.kind != "Constraint"}

    def _of_spins(self) -> dict[str, Described]:
        # Here a constraint counts, because it changes the prior that is induced on chi_eff.
        return {name: x for name, x in self.priors.items() if _OF_SPINS.fullmatch(name)}

    def _in_source_frame(self) -> bool:
        return any(name.endswith("_source") for name in self._of_masses())

    def _masses(self) -> str | None:
        frame = "_source" if self._in_source_frame() else ""
        kinds = {name: x.kind for name, x in self._of_masses().items()}
        for form, wanted in _MASS_FORMS:
            if not kinds or kinds == {name.format(frame): kind for name, kind in wanted.items()}:
                return form + frame
        return None

    def _drawn(self) -> tuple[np.ndarray, ...]:
        """The prior's draws of the magnitudes, if they are enough to give its limits to two decimals."""
        return self.records.spin_draws if all(x.size > 1000 for x in self.records.spin_draws) else ()

    def _spins(self, table: Table, given: SpinMax | None) -> tuple[str, SpinMax | None]:
        """The form of the spins' prior, and its limits. They are None if the form is not a known one."""
        if stored := self._of_spins():
            bodies = [_spin_of(i, stored) for i in (1, 2)]
            (form, first), (other, second) = bodies
            is_known = first and second and form == other and len(stored) == (4 if form == "isotropic" else 2)
        elif drawn := self._drawn():
            form, (first, second) = "isotropic", (float(np.ceil(100 * x.max()) / 100) for x in drawn)
            is_known = all(x.max() > 0 and abs(x.mean() / x.max() - 0.5) < 0.05 for x in drawn)  # They are uniform.
        else:
            form, first, second = "isotropic", _USUAL_SPIN, _USUAL_SPIN
            is_known = bool(given) or {"a_1", "a_2", "cos_tilt_1", "cos_tilt_2"} <= table.keys()
        is_aligned = any(np.all(np.abs(table[name]) == 1) for name in ("cos_tilt_1", "cos_tilt_2") if name in table)
        if not is_known or (form == "isotropic" and is_aligned):
            return "isotropic", None
        return form, given or (first if first == second else (first, second))


def _spin_of(body: int, priors: dict[str, Described]) -> tuple[str, float]:
    """The form of one body's spin prior, and its limit, which is zero if the form is not a known one."""
    missing = Described("", {})
    size, tilt, cosine, aligned = (priors.get(f"{name}_{body}", missing) for name in ("a", "tilt", "cos_tilt", "chi"))
    if aligned.kind == "Uniform":
        limit = _maximum(aligned)
        return "aligned_uniform", limit * aligned.spans(-limit, limit)
    form = "isotropic"
    if aligned.kind == "AlignedSpin":
        form, size = "aligned", aligned.arguments.get("a_prior", Described("Uniform", {"maximum": 1}))
        cosine = aligned.arguments.get("z_prior", Described("Uniform", {}))
    if not (isinstance(size, Described) and isinstance(cosine, Described)):
        return form, 0
    isotropic = (tilt.kind == "Sine" and tilt.spans(0, np.pi)) or (cosine.kind == "Uniform" and cosine.spans(-1, 1))
    limit = _maximum(size)
    is_whole = aligned.spans(-limit, limit)
    return form, limit * (isotropic and is_whole and size.kind == "Uniform" and size.spans(0, limit))


def _maximum(prior: Described) -> float:
    return float(x) if isinstance(x := prior.arguments.get("maximum"), int | float) else 0.0


def _same_redshifts(stored: Table, table: Table) -> bool:
    """To 1% in 1 + z, which lets the several forms of Planck's cosmology pass for each other."""
    return "redshift" not in stored or np.allclose(1 + stored["redshift"], 1 + table["redshift"], 0.01, equal_nan=True)


def _doubt(table: Table, limits: SpinMax, stated: bool) -> str:
    """Why these limits may not be the samples' own. The samples never supply others."""
    for name, limit in zip(("a_1", "a_2"), spin_limits(limits), strict=True):
        if name in table and table[name].max() > limit + 1e-6:
            return f"{name} goes beyond {'' if stated else 'the usual '}{limit}"
        if name in table and not stated and table[name].max() <= _LOW_SPIN:
            return f"the file does not state them, while {name} stays below {_LOW_SPIN} as in a low-spin analysis"
    return ""


def _unusual(what: str, priors: dict[str, Described]) -> str:
    stored = listing(f"{name} ~ {x.kind}" for name, x in priors.items())
    return (
        f"its prior on the {what} was fixed or is not a standard one (it stores {stored}). Leave them out of the "
        "population, or give the prior yourself with read_catalog."
    )


def _as_cosmology(stored: Any) -> Cosmology:
    if not isinstance(stored, Described):
        return as_cosmology(stored)
    numbers = stored.arguments
    if stored.kind != "FlatLambdaCDM" and not (
        stored.kind == "LambdaCDM" and abs(numbers["Om0"] + numbers["Ode0"] - 1) < 2e-3
    ):
        raise InputError("It is not flat ΛCDM.")
    if not numbers.get("Tcmb0"):
        return Cosmology(float(numbers["H0"]), float(numbers["Om0"]))
    given = {name: numbers[name] for name in ("H0", "Om0", "Tcmb0", "Neff", "m_nu") if numbers.get(name) is not None}
    return as_cosmology(require("astropy.cosmology", "gw").FlatLambdaCDM(**given))
