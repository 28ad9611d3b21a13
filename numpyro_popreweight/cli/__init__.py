"""The ``popreweight`` command. This file only declares it, so that ``--help`` need not import JAX."""

import signal
import sys
import traceback
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from ..errors import InputError

option = click.option
PATH = click.Path(path_type=Path)


def _together(*decorators: Any) -> Callable[[Any], Any]:
    def apply(function: Any) -> Any:
        for decorator in reversed(decorators):
            function = decorator(function)
        return function

    return apply


_force = option("--force", is_flag=True, help="Replace output files that exist.")
_prob = option("--prob", default=0.9, show_default=True, help="The probability in each interval.")
_seed = option("--seed", default=0, show_default=True, help="The random seed.")
_analysis = _together(
    click.argument("event_files", nargs=-1, required=True),
    option("--model", required=True, help="file.py:name, module:name, gwtc3 or gwtc4."),
    option("--model-args", metavar="FILE.py:NAME", help="The model's arguments: a tuple, or a dict by keyword."),
    option("--output", "-o", type=PATH, required=True, help="The netCDF file to write."),
    _force,
    option(
        "--prior", multiple=True, metavar="NAME=DIST", help="A default prior, as in 'theta=Normal(0, 50)'. Repeat it."
    ),
    option("--prior-column", metavar="NAME", help="A column that holds the default prior's density."),
    option("--log-prior-column", metavar="NAME", help="A column that holds its logarithm."),
    option("--log-prior-function", metavar="FILE.py:NAME", help="A function from a dict of columns to the log prior."),
    option("--flat-prior", is_flag=True, help="The default prior was flat."),
    option("--prior-in-model", is_flag=True, help="The model is a script that sums over the samples itself."),
    option(
        "--gw", is_flag=True, help="Gravitational-wave files: work out their priors. The default for gwtc3 and gwtc4."
    ),
    option(
        "--distance-prior",
        multiple=True,
        metavar="[EVENT=]KIND",
        help="With --gw: euclidean or source_frame, whatever the files say.",
    ),
    option(
        "--spin-max", multiple=True, metavar="[EVENT=]A[,B]", help="With --gw: the prior's largest spin magnitudes."
    ),
    option("--cosmology", metavar="NAME", help="With --gw. The default is Planck15_LAL."),
    option("--label", multiple=True, help="The analysis to read from each file. Repeat it, in order of preference."),
    option("--weights-column", metavar="NAME", help="A column of the samples' own weights, or '' for none."),
    option("--event-column", metavar="NAME", help="The column that names the events in a long table."),
    option("--rename", multiple=True, metavar="OLD=NEW", help="Rename a column. Repeat it."),
    option(
        "--parameter", multiple=True, metavar="NAME", help="An event parameter, if not every site named like a column."
    ),
    option("--injections", type=PATH, help="Found injections, for selection effects."),
    option("--injections-total", type=float, help="The number generated, if the file does not say."),
    option(
        "--injections-prior-column", default="prior", metavar="NAME", help="Their draw density. The default is 'prior'."
    ),
    option(
        "--injections-search",
        multiple=True,
        metavar="COLUMN",
        help="With --gw: a column that decides which were found, or '' for none.",
    ),
    option("--selection", metavar="FILE.py:NAME", help="A function from the hyperparameters to log ξ, or 'none'."),
    option("--smooth/--no-smooth", default=None, help="Fit a density to every event's samples, or to none."),
    _seed,
)
_result = _together(click.argument("result", type=PATH), click.argument("event_files", nargs=-1), _prob, _force)


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120})
@click.version_option(package_name="numpyro-popreweight")
@option("--debug", is_flag=True, help="Show the traceback of an error.")
def main(debug: bool) -> None:
    """Each event's posterior, given the fitted population."""


@main.command()
@option("--output", "-o", type=PATH, default="popreweight-demo", show_default=True, help="The folder to write in.")
@_force
@_seed
def demo(**options: Any) -> None:
    """Reweight a simulated catalog, and compare with the exact answer."""
    _carry_out("demo", options)


@main.command()
@option("--posterior", multiple=True, required=True, help="The population's fit. Repeat it for each CmdStan chain.")
@_analysis
@option("--posterior-weights", metavar="NAME", help="A column of the fit's own weights, or '' for none.")
@option("--new-event", multiple=True, metavar="NAME", help="An event that the fit did not include. Repeat it.")
@option("--column", multiple=True, metavar="NAME", help="Store only these columns, besides the parameters.")
@option("--draws", type=click.IntRange(1), help="Use this many hyper draws of each chain, evenly spaced.")
@option("--dtype", type=click.Choice(["float64", "float32"]), default="float64", show_default=True)
@option(
    "--on-empty", type=click.Choice(["raise", "nan"]), default="raise", help="For an event with no weight at a draw."
)
@option("--scheduler", metavar="ADDRESS", help="A dask scheduler, whose workers share out the events.")
def run(**options: Any) -> None:
    """Reweight the events by a population's fit.

    Each of EVENT_FILES is an event named after its file; or one file holds them all. Give the default prior in one way.
    """
    _carry_out("run", options)


@main.command()
@_analysis
@option("--num-warmup", default=500, show_default=True)
@option("--num-samples", default=1000, show_default=True)
@option("--num-chains", default=4, show_default=True)
@option("--max-variance", type=float, help="Cut at this variance of the log-likelihood; inf for no cut.")
@option("--rate", metavar="SITE", help="The site of the expected number of events, for the Poisson likelihood.")
def fit(**options: Any) -> None:
    """Fit the population to the events. Pass the output to `run` as --posterior."""
    _carry_out("fit", options)


@main.command()
@_result
@option("--output", "-o", type=PATH, help="Write all columns to this CSV file.")
def summary(**options: Any) -> None:
    """Print each event's summary. EVENT_FILES are needed only if they have moved since `run`."""
    _carry_out("summary", options)


@main.command()
@_result
@option("--output", "-o", type=PATH, help="The page to write. The default is RESULT with .html.")
def report(**options: Any) -> None:
    """Write a result as one HTML page. EVENT_FILES are needed only if they have moved since `run`."""
    _carry_out("report", options | {"output": options["output"] or options["result"].with_suffix(".html")})


def _carry_out(command: str, options: dict[str, Any]) -> None:
    """Run a command, with one message in place of any traceback."""
    # As an exception, termination too removes a half-written file.
    previous = signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", category=FutureWarning, module="arviz")
            warnings.showwarning = lambda message, *_, **__: click.echo(f"Warning: {message}", err=True)
            from . import commands

            getattr(commands, command)(**options)
    except Exception as error:
        if click.get_current_context().find_root().params["debug"] or isinstance(error, BrokenPipeError):
            raise
        if isinstance(error, InputError | OSError | ModuleNotFoundError):
            raise click.ClickException(str(error)) from error
        ours = (sys.prefix, sys.base_prefix, str(Path(__file__).parents[1]), "<")
        theirs = [frame for frame in traceback.extract_tb(error.__traceback__) if not frame.filename.startswith(ours)]
        place = f" in {theirs[-1].filename}, line {theirs[-1].lineno}" if theirs else ""
        raise click.ClickException(
            f"{type(error).__name__}{place}: {error} (popreweight --debug shows more)"
        ) from error
    finally:
        signal.signal(signal.SIGTERM, previous)
