"""What each command does."""

import json
import shlex
from collections.abc import Iterator
from concurrent.futures import Executor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import click
import numpy as np
import pandas as pd

import numpyro_popreweight as pr

from ..errors import InputError, listing, require
from ..inference_data import Result, container, group, groups_of, posterior_of
from ..io.disk import list_files, replacing
from ..results.fit_trouble import RESAMPLED_BY
from ..results.groups import FIGURES
from .arguments import (
    catalog_source,
    check_output,
    column_or_none,
    input_files,
    load_object,
    model_arguments,
    open_catalog,
    open_selection,
)

_SOURCE = "catalog_source"


def run(**options: Any) -> None:
    """Reweight and save."""
    source, model = _begin(options)
    catalog, idata = open_catalog(source), pr.read_posterior(options["posterior"])
    if options["draws"]:
        kept = np.unique(np.linspace(0, posterior_of(idata).sizes["draw"] - 1, options["draws"]).round().astype(int))
        size = posterior_of(idata).sizes["draw"]
        idata = container(
            {n: x.isel(draw=kept) if x.sizes.get("draw") == size else x for n, x in groups_of(idata).items()}, idata
        )
    with _cluster(options["scheduler"]) as executor:
        result = pr.reweight(
            idata,
            model,
            catalog,
            rng_key=options["seed"],
            new_events=options["new_event"] or None,
            selection=open_selection(options, source),
            dtype=options["dtype"],
            on_empty=options["on_empty"],
            executor=executor,
            parameters=options["parameter"] or None,
            columns=options["column"] or None,
            posterior_weights=column_or_none(options["posterior_weights"]),
            smooth="auto" if options["smooth"] is None else options["smooth"],
            **model_arguments(options["model_args"]),
        )
    check_output(options["output"], True)  # By now the model's own modules are imported.
    _save_with_source(result, source, options["output"])
    if weights := group(result, FIGURES).attrs["sample_weights"]:
        click.echo(f"The events' samples were weighted by their column {listing(weights.splitlines())}.")
    if weights := posterior_of(result).attrs.get(RESAMPLED_BY):
        click.echo(f"The fit's draws were resampled by their column {weights!r}.")
    output = shlex.quote(str(options["output"]))
    click.echo(f"Reweighted {len(catalog)} events into {output}. Next: popreweight report {output}")


def fit(**options: Any) -> None:
    """Fit and save."""
    source, model = _begin(options)
    idata = pr.fit(
        model,
        open_catalog(source),
        selection=open_selection(options, source),
        rng_key=options["seed"],
        cuts=None if options["max_variance"] is None else pr.Cuts(max_variance=options["max_variance"]),
        parameters=options["parameter"] or None,
        **{key: options[key] for key in ("num_warmup", "num_samples", "num_chains", "rate")},
        smooth="auto" if options["smooth"] is None else options["smooth"],
        **model_arguments(options["model_args"]),
    )
    check_output(options["output"], True)
    pr.save(idata, options["output"])
    scalars = posterior_of(idata).drop_dims(set(posterior_of(idata).dims) - {"chain", "draw"}).to_dataframe()
    if len(scalars.columns):
        _show(scalars.describe([0.05, 0.95]).T[["mean", "std", "5%", "95%"]])
    click.echo(f"Wrote {options['output']}. Pass it to `popreweight run` as --posterior.")


def summary(result: Path, event_files: tuple[str, ...], prob: float, output: Path | None, force: bool) -> None:
    """Print the summary, and save it if asked."""
    idata, catalog = _reopen(result, event_files, output, force)
    if catalog is None:
        click.echo("From the draws alone. Give the event files for the shifts and for less noise.", err=True)
    table, events = pr.summary(idata, catalog, prob), pr.diagnose(idata)
    _show(table[["mean", "sd", "median", "eti_low", "eti_high", "mcse_mean", "shift"]])
    if events["smoothed"].any():
        click.echo(f"Smoothed: {listing(events.index[events['smoothed']], 20)}.")
    for name, event in events[~events["ok"]].iterrows():
        click.echo(f"Warning: {name}: {event.reason}. {event.advice}", err=True)
    if output:
        with replacing(output) as temporary:
            table.rename(index=_as_text).to_csv(temporary)


def report(result: Path, event_files: tuple[str, ...], prob: float, output: Path, force: bool) -> None:
    """Write the page."""
    idata, catalog = _reopen(result, event_files, output, force)
    if catalog is None:
        raise InputError(f"{result} was not made by `popreweight run`, so give its event files after it.")
    pr.report(idata, catalog, output, prob=prob)
    click.echo(f"Wrote {output}.")


def demo(output: Path, force: bool, seed: int) -> None:
    """Reweight a toy, and write a result, a figure and a report."""
    from matplotlib.figure import Figure

    from ..figures.events import forest_height

    output.mkdir(parents=True, exist_ok=True)
    files = {name: output / name for name in ("reweighted.nc", "forest.png", "report.html", "events.csv")}
    # An earlier demo's files are replaced without asking.
    force = force or (files["reweighted.nc"].is_file() and _is_demo(files["reweighted.nc"]))
    for file in files.values():
        check_output(file, force)
    problem = pr.toy.NormalNormal(num_events=8, rng_key=seed)
    catalog = pr.Catalog(problem.events, log_prior="log_prior")
    idata = pr.reweight(problem.hyperposterior(), problem.model, catalog, rng_key=seed)
    idata.attrs["demo"] = 1

    table, exact = pr.summary(idata, catalog).droplevel("parameter"), problem.exact().droplevel("parameter")
    stages = {"before": table[["original_mean", "original_sd"]], "after": table[["mean", "sd"]], "exact": exact}
    click.echo("Eight events from one normal population, each measured alone under a wide default prior.\n")
    _show(
        pd.DataFrame({stage: [f"{m:.2f} ± {sd:.2f}" for m, sd in x.values] for stage, x in stages.items()}, table.index)
    )

    with replacing(files["events.csv"]) as temporary:
        pd.concat({name: pd.DataFrame(x) for name, x in problem.events.items()}, names=["event"]).droplevel(1).to_csv(
            temporary
        )
    _save_with_source(idata, _PLAIN_FILES | {"files": [str(files["events.csv"].absolute())]}, files["reweighted.nc"])
    figure = Figure((6, forest_height(len(catalog))), layout="constrained")
    pr.plots.forest(idata, catalog, ax=figure.add_subplot())
    with replacing(files["forest.png"]) as temporary:
        figure.savefig(temporary, format="png", dpi=150)
    pr.report(idata, catalog, files["report.html"], check=pr.predictive_check(idata, problem.model, catalog))
    click.echo(f"\nWrote {', '.join(files)} in {output}/")


def _begin(options: dict[str, Any]) -> tuple[dict[str, Any], Any]:
    """Where the events come from, and the model."""
    check_output(options["output"], options["force"], input_files(options))
    return catalog_source(options), load_object(options["model"])


def _is_demo(path: Path) -> bool:
    try:
        return "demo" in pr.load(path).attrs
    except InputError:
        return False


_PLAIN_FILES = {"gw": False, "label": [], "event_column": None, "rename": [], "weights_column": None}


def _save_with_source(idata: Any, source: dict[str, Any], path: Path) -> None:
    groups = groups_of(idata)
    groups[FIGURES] = groups[FIGURES].assign_attrs({_SOURCE: json.dumps(source)})
    pr.save(container(groups, idata), path)


def _reopen(result: Path, event_files: tuple[str, ...], output: Path | None, force: bool) -> tuple[Result, Any]:
    """A result, and the catalog behind it or None if nothing says where that is."""
    idata = pr.load(result)
    source = json.loads(group(idata, FIGURES, "Pass the output of `popreweight run`").attrs.get(_SOURCE, "{}"))
    remembered = [Path(file) for file in source.get("files", ())]
    files = list_files(event_files) if event_files else remembered
    if output:
        check_output(output, force, [result, *files, *remembered, *source.get("other_inputs", ())])
    if not event_files and (gone := [file for file in files if not file.exists()]):
        raise InputError(f"The event file {gone[0]} has moved. Give the event files after the result.")
    return idata, open_catalog(_PLAIN_FILES | source | _without_code(source) | {"files": files}) if files else None


def _without_code(source: dict[str, Any]) -> dict[str, Any]:
    """Only the names that a prior gave to columns. Summaries need no more, and a result must never make code run."""
    factors = [f"{text.partition('=')[0]}=flat" for text in source.get("prior", ())]
    columns = {key: source.get(key) for key in ("prior_column", "log_prior_column")}
    return columns | {
        "prior": factors,
        "flat_prior": not (factors or any(columns.values())),
        "log_prior_function": None,
        "prior_in_model": False,
    }


@contextmanager
def _cluster(address: str | None) -> Iterator[Executor | None]:
    if address is None:
        yield None
        return
    with require("distributed", "dask").Client(address, set_as_default=False) as client:
        yield client.get_executor(pure=False)


def _as_text(name: str) -> str:
    """A name that a spreadsheet will not take for a formula."""
    return f"'{name}" if name.lstrip(" ").startswith(("=", "+", "-", "@", "\t", "\r")) else name


def _show(table: pd.DataFrame) -> None:
    click.echo(table.to_string(float_format="{:.4g}".format, sparsify=False))
