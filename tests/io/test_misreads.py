"""Files that are easy to misread, and outputs that could destroy an input."""

import csv
import json
import os
import re
import stat
import sys
import unicodedata
from contextlib import contextmanager
from importlib.metadata import entry_points
from pathlib import Path

import arviz as az
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
import xarray as xr
from click.testing import CliRunner
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import numpyro_popreweight as pr

MODEL = """
import numpyro
import numpyro.distributions as dist

def population():
    numpyro.sample("theta", dist.Normal(numpyro.sample("mu", dist.Normal(0, 5)), 1))
"""
RUN = "run --posterior fit.csv --model model.py:population"

pytestmark = pytest.mark.filterwarnings("ignore::numpyro_popreweight.ReweightingWarning")


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())  # The command adds its model's folder.


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def project(rng):
    """A model, a fit and two event files, for the command."""
    Path("model.py").write_text(MODEL)
    pd.DataFrame({"mu": rng.normal(0, 0.3, 100)}).to_csv("fit.csv", index=False)
    Path("events").mkdir()
    for mean, name in enumerate("AB"):
        pd.DataFrame({"theta": rng.normal(mean, 1, 1000).round(6)}).to_csv(f"events/{name}.csv", index=False)


def population():
    numpyro.sample("theta", dist.Normal(numpyro.sample("mu", dist.Normal(0, 5)), 1))


def exact_weights(theta, mus, own_weights=1):
    """The marginal weights under `population`, for samples with a flat default prior."""
    density = own_weights * stats.norm.pdf(theta, np.reshape(mus, (-1, 1)))
    return (density / density.sum(1, keepdims=True)).mean(0)


def reweight_one(fit, theta):
    return pr.reweight(fit, population, pr.Catalog({"A": {"theta": theta}}, prior=pr.FLAT))


def popreweight(arguments):
    (command,) = entry_points(group="console_scripts", name="popreweight")
    return CliRunner().invoke(command.load(), arguments.split())


def succeed(arguments):
    result = popreweight(arguments)
    assert result.exit_code == 0, result.output


def assert_names(cause, message):
    """The folder is left out of the message, because it is named after the test."""
    message = str(message).replace(str(Path.cwd()), "")
    assert re.search(cause, message, re.IGNORECASE), f"The refusal does not name the cause: {message}"


@contextmanager
def or_refusal(cause):
    """Accept, in place of the right value, an error whose message matches ``cause``."""
    try:
        yield
    except pr.InputError as error:
        assert_names(cause, error)


# Weighted samples


@pytest.mark.parametrize("column", ["weight", "logw"])
def test_weights_of_a_fit_are_applied_or_refused(rng, column):
    mu, theta = np.linspace(-5, 5, 1001), rng.normal(0, 1, 2000)
    weight = stats.norm.pdf(mu, 2, 0.3) / stats.norm.pdf(mu, 2, 0.3).sum()
    pd.DataFrame({column: weight if column == "weight" else np.log(weight), "mu": mu}).to_csv("fit.csv", index=False)
    expected = weight @ [exact_weights(theta, x) @ theta for x in mu]

    with or_refusal(rf"\b({column}|weights?|weighted)\b"):
        result = reweight_one(pr.read_posterior("fit.csv"), theta)
        assert pr.weights(result)["A"] @ theta == pytest.approx(expected, abs=0.05)


@pytest.mark.parametrize("reader", ["Catalog", "read_catalog"])
def test_unnamed_weights_of_an_event_are_applied_or_refused(rng, reader):
    theta, mu = np.linspace(-10, 10, 2001), rng.normal(0, 0.3, 100)
    table = pd.DataFrame({"theta": theta, "weights": stats.norm.pdf(theta, 3)})
    table.to_csv("A.csv", index=False)

    with or_refusal(r"\bweights\b"):
        if reader == "Catalog":
            catalog = pr.Catalog({"A": table}, prior=pr.FLAT)
        else:
            catalog = pr.read_catalog("A.csv", prior=pr.FLAT)
        mean = pr.weights(pr.reweight({"mu": mu}, population, catalog))["A"] @ theta
        assert mean == pytest.approx(exact_weights(theta, mu, table["weights"].values) @ theta)


# Other programs' output


def test_cmdstan_warmup_is_dropped_from_an_event(data):
    path = data / "formats/cmdstan/cmdstanpy_eight_schools_warmup-1.csv"
    draws = pd.read_csv(path, comment="#")["mu"].values[500:]

    assert_allclose(pr.read_catalog({"A": path}, prior=pr.FLAT)["A"]["mu"], draws)


def test_rstan_warmup_is_dropped_from_a_fit(rng):
    warmup, draws = rng.normal(50, 1, 10), rng.normal(1, 0.3, 15)
    settings = ["stan_version_major=2", "stan_version_minor=32", "iter=25", "warmup=10", "save_warmup=1", "thin=1"]
    lines = [f"# {setting}" for setting in settings] + ["lp__,mu"]
    lines += [f"-9,{x}" for x in warmup] + ["# Adaptation terminated"] + [f"-1,{x}" for x in draws]
    Path("fit.csv").write_text("\n".join(lines) + "\n")

    assert_allclose(pr.read_posterior("fit.csv")["posterior"]["mu"].values, [draws])


def test_cmdstanpy_chain_column_splits_the_chains(rng):
    mu = rng.normal(1, 0.3, (2, 50))
    counters = {"chain__": np.repeat([1.0, 2], 50), "iter__": np.tile(np.arange(1.0, 51), 2)}
    table = counters | {"draw__": np.arange(1.0, 101), "lp__": rng.normal(size=100), "mu": mu.ravel()}
    pd.DataFrame(table).to_csv("fit.csv", index=False)

    assert_allclose(pr.read_posterior("fit.csv")["posterior"]["mu"].values, mu)


def test_r_draws_table_is_read_by_chain_and_saved(rng):
    mu, theta = rng.normal(1, 0.3, (2, 50)), rng.normal(0, 1, 500)
    counters = {".chain": np.repeat([1, 2], 50), ".iteration": np.tile(np.arange(1, 51), 2), ".draw": np.arange(1, 101)}
    pd.DataFrame({"mu": mu.ravel()} | counters).to_csv("fit.csv", index=False)

    pr.save(reweight_one(pr.read_posterior("fit.csv"), theta), "out.nc")

    saved = pr.load("out.nc")
    assert_allclose(saved["posterior"]["mu"].values, mu)
    assert_allclose(pr.weights(saved)["A"], exact_weights(theta, mu))


def test_json_fit_by_chain_and_draw_is_read_so_or_refused(rng):
    mu = rng.normal(1, 0.3, (4, 300))
    Path("fit.json").write_text(json.dumps({"posterior": {"mu": mu.tolist()}}))

    with or_refusal(r"\bchains?\b"):
        draws = pr.read_posterior("fit.json")["posterior"]["mu"]
        assert dict(draws.sizes) == {"chain": 4, "draw": 300}
        assert_allclose(draws.values, mu)


def test_fit_thinned_by_arviz_extract_is_reweighted(rng):
    variables = {name: (("chain", "draw"), rng.normal(1, 0.3, (2, 200))) for name in ("mu", "other")}
    whole = xr.Dataset(variables, {"chain": [0, 1], "draw": np.arange(200)})
    is_old = az.__version__.startswith("0.")
    fit = az.InferenceData(posterior=whole) if is_old else xr.DataTree.from_dict({"posterior": whole})
    thinned = az.extract(fit, num_samples=50, **{"rng" if is_old else "random_seed": 0})
    theta = rng.normal(0, 1, 500)

    assert_allclose(pr.weights(reweight_one(thinned, theta))["A"], exact_weights(theta, thinned["mu"].values))


def test_missing_value_written_as_text_in_json_is_nan_or_refused():
    Path("A.json").write_text(json.dumps({"theta": [0.5, -1.5, 2.25], "radius": [11.5, "NA", 12.25]}))

    with or_refusal(r"\bNA\b"):
        radius = pr.read_catalog("A.json", prior=pr.FLAT)["A"]["radius"]
        assert radius.dtype.kind == "f", radius
        assert_array_equal(radius, [11.5, np.nan, 12.25])


# Text


def test_header_with_a_name_in_brackets_outranks_a_comment():
    Path("fit.txt").write_text("# run A\n(Intercept) x\n1.5 2.5\n3.5 4.5\n")

    posterior = pr.read_posterior("fit.txt")["posterior"]

    assert {name: x.values.ravel().tolist() for name, x in posterior.data_vars.items()} == {
        "(Intercept)": [1.5, 3.5],
        "x": [2.5, 4.5],
    }


def test_first_row_of_nan_and_inf_is_data():
    Path("A.csv").write_text("theta,ratio\nnan,inf\n0.2,1.5\n0.3,2.5\n")

    table = pr.read_catalog("A.csv", prior=pr.FLAT)["A"]

    assert list(table) == ["theta", "ratio"]
    assert_array_equal(table["theta"], [np.nan, 0.2, 0.3])
    assert_array_equal(table["ratio"], [np.inf, 1.5, 2.5])


def test_short_row_in_mid_file_is_refused():
    Path("A.csv").write_text("theta,mass,age\n0.5,1.5,70\n0.6,80\n0.7,2.5,90\n")

    with pytest.raises(pr.InputError) as refusal:
        pr.read_catalog("A.csv", prior=pr.FLAT)
    assert_names(r"\b(row|line)s?\b", refusal.value)


@pytest.mark.parametrize("space", ["\N{NO-BREAK SPACE}", " "], ids=["no-break space", "space"])
def test_numbers_with_spaced_thousands_are_read_or_refused(space):
    Path("A.csv").write_text(f"theta;mass\n0,5;1{space}254,94\n0,6;1{space}720,48\n0,7;1{space}591,41\n", "utf-8")

    with or_refusal(r"254,94|thousands"):
        mass = pr.read_catalog("A.csv", prior=pr.FLAT)["A"]["mass"]
        assert mass.tolist() == [1254.94, 1720.48, 1591.41]


@pytest.mark.parametrize("name", ["%B", "# 2"])
def test_event_named_like_a_comment_is_kept_or_refused(name):
    pd.DataFrame({"event": np.repeat(["A", name, "C"], 2), "theta": np.arange(6) + 0.5}).to_csv("long.csv", index=False)

    with or_refusal(re.escape(name)):
        catalog = pr.read_catalog("long.csv", prior=pr.FLAT)
        assert catalog.names == ["A", name, "C"]
        assert_array_equal(catalog[name]["theta"], [2.5, 3.5])


def test_two_unicode_spellings_of_a_name_are_one_event():
    composed, decomposed = (unicodedata.normalize(form, "Zürich") for form in ("NFC", "NFD"))
    names = [composed, composed, decomposed, decomposed, "Bern", "Bern"]
    pd.DataFrame({"event": names, "theta": np.arange(6) + 0.5}).to_csv("long.csv", index=False)

    catalog = pr.read_catalog("long.csv", prior=pr.FLAT)

    assert [catalog[name]["theta"].tolist() for name in catalog] == [[0.5, 1.5, 2.5, 3.5], [4.5, 5.5]]


# A result and its event files


def test_summary_finds_a_column_that_the_prior_named_in_another_case(project):
    for path in Path("events").iterdir():
        path.write_text(path.read_text().replace("theta", "Theta"))
    theta, mu = pd.read_csv("events/B.csv")["Theta"].values, pd.read_csv("fit.csv")["mu"].values

    succeed(f"{RUN} events --prior theta=Normal(0,10) -o out.nc")
    succeed("summary out.nc -o summary.csv")

    row = pd.read_csv("summary.csv", index_col=["event", "parameter"]).loc["B", "theta"]
    assert row["original_mean"] == pytest.approx(theta.mean())
    assert row["mean"] == pytest.approx(exact_weights(theta, mu, 1 / stats.norm.pdf(theta, 0, 10)) @ theta)


def test_summary_refuses_an_event_file_edited_since_the_run(project):
    succeed(f"{RUN} events --flat-prior -o out.nc")
    table = pd.read_csv("events/A.csv")
    table.loc[table["theta"].nlargest(57).index, "theta"] *= 10
    table.to_csv("events/A.csv", index=False)

    result = popreweight("summary out.nc")

    assert result.exit_code != 0, result.output
    assert_names(r"chang|edit|modif|differ|not have the rows", result.output)


# Writing


@pytest.mark.parametrize(
    ("command", "target"),
    [
        (f"{RUN} events --flat-prior", "fit.csv"),
        (f"{RUN} events --flat-prior", "model.py"),
        ("summary out.nc", "events/A.csv"),
    ],
    ids=["posterior", "model", "remembered event"],
)
def test_force_never_replaces_an_input(project, command, target):
    succeed(f"{RUN} events --flat-prior -o out.nc")
    before = Path(target).read_bytes()

    result = popreweight(f"{command} -o {target} --force")

    is_intact = Path(target).read_bytes() == before
    assert is_intact, f"{target} was replaced."
    assert result.exit_code != 0
    assert_names(r"\binputs?\b|overwrit|same file", result.output)


@pytest.mark.skipif(os.name != "posix", reason="needs POSIX file modes")
def test_overwriting_a_private_file_keeps_its_mode(rng):
    result, path = reweight_one({"mu": rng.normal(size=8)}, rng.normal(size=100)), Path("out.nc")
    pr.save(result, path)
    path.chmod(0o600)

    umask = os.umask(0o022)
    try:
        pr.save(result, path)
    finally:
        os.umask(umask)

    assert oct(stat.S_IMODE(path.stat().st_mode)) == "0o600"


def test_event_name_is_not_written_as_a_spreadsheet_formula(project, rng):
    table = pd.DataFrame({"event": np.repeat(["=1+1", "B"], 200), "theta": rng.normal(size=400)})
    table.to_csv("long.csv", index=False)

    succeed(f"{RUN} long.csv --flat-prior -o out.nc")
    succeed("summary out.nc -o summary.csv")

    cells = [cell for row in csv.reader(Path("summary.csv").read_text().splitlines()) for cell in row]
    assert [cell for cell in cells if cell.startswith("=")] == []
    assert any("1+1" in cell for cell in cells), "The event's name is lost."


def test_three_quartiles_of_three_events_have_no_event_dimension(rng):
    levels = np.array([0.25, 0.5, 0.75])

    def joint():
        mu = numpyro.sample("mu", dist.Normal(0, 5))
        with numpyro.plate("events", 3):
            theta = numpyro.sample("theta", dist.Normal(mu, 1))
        numpyro.deterministic("quartiles", jnp.quantile(theta, levels))

    catalog = pr.Catalog({name: {"theta": rng.normal(-i, 1, 500)} for i, name in enumerate("ABC")}, prior=pr.FLAT)

    draws = pr.reweight({"mu": rng.normal(0, 0.3, 20)}, joint, catalog)["posterior_reweighted"]

    assert "event" not in draws["quartiles"].dims
    expected = np.moveaxis(np.quantile(draws["theta"].values, levels, axis=-1), 0, -1)
    assert_allclose(draws["quartiles"].values, expected, atol=1e-6)
