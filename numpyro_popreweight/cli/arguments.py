"""From the command line's text to models, priors and catalogs."""

import ast
import importlib
import runpy
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any, Literal

from numpyro import distributions as dist

from .. import gw
from ..catalog.catalog import Catalog
from ..catalog.priors import FLAT, IN_MODEL
from ..errors import InputError, listing
from ..io.catalogs import read_catalog, read_injections
from ..io.disk import check_writable, list_files
from ..population.selection import SelectionArgument

_BUILT_IN = ("gwtc3", "gwtc4")
_PRIOR_FLAGS = ("prior", "prior_column", "log_prior_column", "log_prior_function", "flat_prior", "prior_in_model", "gw")
_READING_FLAGS = ("distance_prior", "spin_max", "cosmology", "label", "weights_column", "event_column", "rename")


def check_output(path: Path, force: bool, inputs: Sequence[Any] = ()) -> None:
    """Refuse, before any work, an output that cannot or should not be written. Imported code is an input too."""
    check_writable(path)
    if not path.exists():
        return
    code = [vars(module).get("__file__") for module in list(sys.modules.values()) if isinstance(module, ModuleType)]
    if any(Path(file).exists() and path.samefile(file) for file in (*inputs, *code) if file):
        raise InputError(f"{path} is one of the inputs, which not even --force replaces. Choose another --output.")
    if not force:
        raise InputError(f"{path} exists. Choose another --output, or pass --force to replace it.")


def input_files(options: dict[str, Any]) -> list[str]:
    """Every file that the options of `run` or `fit` name."""
    scripts = [
        options[key].rpartition(":")[0]
        for key in ("model", "model_args", "selection", "log_prior_function")
        if options[key]
    ]
    named = [*options["event_files"], *options.get("posterior", ()), options["injections"]]
    files = list_files([*filter(None, named), *(script for script in scripts if script.endswith(".py"))])
    return [str(file.absolute()) for file in files]


def column_or_none(option: str | None) -> str | Literal[False] | None:
    """An option that names a column, where the empty name says that there is none."""
    return False if option == "" else option


def load_object(spec: str) -> Any:
    """What ``file.py:name``, ``module:name`` or a built-in model's name stands for."""
    if built_in := _built_in(spec):
        return getattr(gw, f"{built_in}_population")
    source, _, name = spec.rpartition(":")
    if not source:
        raise InputError(
            f"Cannot find {spec!r}. Write file.py:name or module:name, or a built-in model: {listing(_BUILT_IN)}."
        )
    if source.endswith(".py") and not Path(source).is_file():
        raise InputError(f"Cannot find {spec!r}: there is no file {source}.")
    sys.path.insert(0, str(Path(source).absolute().parent if source.endswith(".py") else Path.cwd()))
    # A file is run, not imported, so that its functions travel to remote workers by value.
    names = runpy.run_path(source) if source.endswith(".py") else vars(importlib.import_module(source))
    if name not in names:
        raise InputError(f"{source} has no {name!r}. It has {listing(n for n in names if not n.startswith('_'))}.")
    return names[name]


def model_arguments(spec: str | None) -> dict[str, Any]:
    """``model_args`` or ``model_kwargs``."""
    arguments = load_object(spec) if spec else ()
    if not isinstance(arguments, tuple | list | dict):
        raise InputError(f"--model-args must name a tuple or a dict, not a {type(arguments).__name__}.")
    return {"model_kwargs" if isinstance(arguments, dict) else "model_args": arguments}


def catalog_source(options: dict[str, Any]) -> dict[str, Any]:
    """The options that say how to read the events. A result keeps them, for `summary` and `report`."""
    source = {key: options[key] for key in (*_PRIOR_FLAGS, *_READING_FLAGS)}
    source["gw"] |= bool(_built_in(options["model"])) and not any(source[key] for key in _PRIOR_FLAGS)
    if sum(bool(source[key]) for key in _PRIOR_FLAGS) != 1:
        flags = ", ".join("--" + key.replace("_", "-") for key in _PRIOR_FLAGS)
        raise InputError(f"Say which prior the samples were drawn under, with exactly one of {flags}.")
    for key in ("event_column", "rename") if source["gw"] else ("distance_prior", "spin_max", "cosmology"):
        if source[key]:
            raise InputError(f"--{key.replace('_', '-')} {'does not go with' if source['gw'] else 'needs'} --gw.")
    files = [str(file.absolute()) for file in list_files(options["event_files"])]
    return source | {"files": files, "other_inputs": sorted(set(input_files(options)) - set(files))}


def open_catalog(source: dict[str, Any]) -> Catalog:
    """Read the events that `catalog_source` describes."""
    label, weights = list(source["label"]) or None, column_or_none(source["weights_column"])
    if source["gw"]:
        return gw.read_events(
            source["files"],
            label=label,
            weights=weights,
            distance_prior=_once_or_by_event(source["distance_prior"], "--distance-prior", str),
            spin_max=_once_or_by_event(source.get("spin_max", ()), "--spin-max", _limits),
            **_cosmology(source),
        )
    factors = {name: _distribution(text) for name, text in _pairs(source["prior"], "--prior").items()}
    in_model = IN_MODEL if source["prior_in_model"] else None
    return read_catalog(
        source["files"],
        label=label,
        event_column=column_or_none(source["event_column"]),
        rename=_pairs(source["rename"], "--rename"),
        weights=weights,
        prior=FLAT if source["flat_prior"] else in_model or factors or source["prior_column"],
        log_prior=load_object(spec) if (spec := source["log_prior_function"]) else source["log_prior_column"],
    )


def open_selection(options: dict[str, Any], source: dict[str, Any]) -> SelectionArgument:
    """The selection that the options describe."""
    path, function = options["injections"], options["selection"]
    if path and function:
        raise InputError("Give --injections or --selection, not both.")
    if not path:
        return function and function != "none" and load_object(function)
    if source["gw"] or (_built_in(options["model"]) and not options["injections_total"]):
        searches = [name for name in options["injections_search"] if name] if options["injections_search"] else None
        return gw.read_injections(path, searches=searches, **_cosmology(source))
    rename = _pairs(source["rename"], "--rename")
    return read_injections(
        path, total=options["injections_total"], prior=options["injections_prior_column"], rename=rename
    )


def _built_in(spec: str) -> str | None:
    name = spec.removeprefix("gw.").removesuffix("_population")
    return name if name in _BUILT_IN else None


def _cosmology(source: dict[str, Any]) -> dict[str, Any]:
    return {"cosmology": source["cosmology"]} if source["cosmology"] else {}


def _once_or_by_event(texts: Sequence[str], flag: str, parse: Callable[[str], Any]) -> Any:
    if all("=" in text for text in texts):
        return {name: parse(text) for name, text in _pairs(texts, flag).items()} or None
    if len(texts) > 1:
        raise InputError(f"Give {flag} once, or as EVENT=VALUE for each event that needs it.")
    return parse(texts[0])


def _limits(text: str) -> Any:
    try:
        return ast.literal_eval(text)
    except (SyntaxError, ValueError) as error:
        raise InputError(f"--spin-max takes a number, or two with a comma between them; not {text!r}.") from error


def _pairs(texts: Sequence[str], flag: str) -> dict[str, str]:
    if bad := [text for text in texts if "=" not in text.partition("(")[0]]:
        raise InputError(f"{flag} takes NAME=VALUE, not {bad[0]!r}.")
    return {name.strip(): value.strip() for name, _, value in (text.partition("=") for text in texts)}


def _distribution(text: str) -> Any:
    """A NumPyro distribution with literal arguments. Nothing is evaluated as code."""
    if text.casefold() == "flat":
        return FLAT
    try:
        call: Any = ast.parse(text.removeprefix("dist."), mode="eval").body
        family = getattr(dist, call.func.id)
        return family(*map(ast.literal_eval, call.args), **{k.arg: ast.literal_eval(k.value) for k in call.keywords})
    except (SyntaxError, AttributeError, TypeError, ValueError) as error:
        raise InputError(
            f"--prior takes 'flat' or a NumPyro distribution such as 'Normal(0, 50)', not {text!r}: {error}"
        ) from error
