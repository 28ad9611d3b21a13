"""`report`: a result as one HTML page that needs no other file."""

import base64
import io
import threading
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import jinja2
import matplotlib
import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from ..catalog.catalog import Catalog
from ..inference_data import Result, group, posterior_of
from ..io.disk import PathLike, replacing
from ..results.diagnostics import event_table
from ..results.fit_trouble import RESAMPLED_BY, fit_warnings
from ..results.groups import FIGURES, derived_names, parameters_of
from ..results.predictive_check import PredictiveCheck
from ..results.summaries import summary
from . import checks
from .events import event, forest, forest_height

_MOST_ROWS, _MOST_PARAMETERS, _CLOSE_UPS = 3000, 10, 3
_SETTINGS = threading.Lock()  # They belong to the whole process, and two threads would put back each other's.


class Picture(NamedTuple):
    """A figure, ready for an ``img`` element."""

    title: str
    caption: str
    source: str


def report(
    idata: Result,
    catalog: Catalog,
    path: PathLike,
    *,
    prob: float = 0.9,
    check: PredictiveCheck | None = None,
) -> None:
    """Write the verdict, the summary table and the figures as one HTML page.

    The table has up to 3,000 rows, flagged events first, and the figures show up to ten parameters.

    Parameters
    ----------
    idata, catalog
        A result of `reweight`, and the catalog that it was given.
    path
        The file to write. An old one is replaced only on success.
    prob
        The probability within the intervals.
    check
        A result of `predictive_check`, to add its figures.

    Examples
    --------
    >>> import pathlib, numpyro_popreweight as pr
    >>> problem = pr.toy.NormalNormal(num_events=3)
    >>> catalog = pr.Catalog(problem.events, log_prior="log_prior")
    >>> idata = pr.reweight(problem.hyperposterior(), problem.model, catalog)
    >>> pr.report(idata, catalog, "report.html")
    >>> pathlib.Path("report.html").read_text("utf-8").count("<img")  # Diagnostics, three events and a forest.
    5
    """
    with replacing(path) as temporary:
        events, parameters = event_table(idata).loc[catalog.names], parameters_of(idata)
        shown = events.sort_values("ok", kind="stable").index[: max(_MOST_ROWS // len(parameters), 1)]
        derived = [name for name in derived_names(idata) if "event" in group(idata, "posterior_reweighted")[name].dims]
        environment = jinja2.Environment(
            loader=jinja2.PackageLoader(__package__, "."), autoescape=True, trim_blocks=True
        )
        environment.filters["figure"] = _rounded
        posterior = posterior_of(idata)
        page = environment.get_template("report.html").render(
            events=events,
            fit_warnings=fit_warnings(idata),
            flagged=events[~events["ok"]].sort_values("ess"),
            table=summary(idata, catalog.select(shown), prob, var_names=parameters + derived),
            left_out=len(events) - len(shown),
            pictures=_pictures(idata, catalog, events, parameters[:_MOST_PARAMETERS], prob, check),
            about=group(idata, FIGURES).attrs,
            resampled_by=posterior.attrs.get(RESAMPLED_BY),
            num_draws=posterior.sizes["chain"] * posterior.sizes["draw"],
            percent=f"{prob:.0%}",
        )
        temporary.write_text(page, encoding="utf-8")


def _pictures(
    idata: Result,
    catalog: Catalog,
    events: pd.DataFrame,
    parameters: list[str],
    prob: float,
    check: PredictiveCheck | None,
) -> Iterator[Picture]:
    caption = "Events in the shaded region have too few effective samples, or weights with too heavy a tail."
    yield Picture("Diagnostics", caption, _svg(5.5, 3.8, partial(checks.diagnostics, idata)))
    for name in events["shift"][events["ess"] > 0].abs().nlargest(_CLOSE_UPS).index:
        parameter, shift = events.loc[name, ["shifted", "shift"]]
        caption = f"One of the events that moved most: {parameter} shifted by {shift:+.2f} standard deviations."
        yield Picture(name, caption, _svg(5.5, 3.8, partial(event, idata, catalog, name, parameter)))
    if check is not None:
        caption = "Where the bands part, the population does not predict the catalog."
        for parameter in parameters:
            draw = partial(checks.predictive, check, parameter)
            yield Picture(f"Predictive check: {parameter}", caption, _svg(5.5, 3.8, draw))
    for parameter in parameters:
        draw = partial(forest, idata, catalog, parameter, prob=prob)
        yield Picture(f"All events: {parameter}", "", _svg(5.5, forest_height(len(catalog)), draw))


def _svg(width: float, height: float, draw: Callable[..., Axes]) -> str:
    """A figure as a data address. Its text stays text, so the browser's fonts can show any name."""
    buffer = io.BytesIO()
    with _SETTINGS, matplotlib.rc_context({"svg.fonttype": "none", "text.usetex": False}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from font")
        figure = Figure((width, height), layout="constrained")
        draw(ax=figure.add_subplot())
        figure.savefig(buffer, format="svg", dpi=150, metadata={"Date": None})
    return f"data:image/svg+xml;base64,{base64.b64encode(buffer.getvalue()).decode()}"


def _rounded(value: float, scale: float) -> str:
    """A number to the digits that matter beside ``scale``."""
    if not np.isfinite(value):
        return "–"
    if not 1e-5 < scale < 1e7:
        return f"{value:.4g}"
    return f"{value:.{max(0, 2 - int(np.floor(np.log10(scale))))}f}".replace("-", "−")
