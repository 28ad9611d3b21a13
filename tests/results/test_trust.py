"""What the user is told, and what a call costs."""

import faulthandler
import os
import re
import subprocess
import sys
import threading
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
import xarray as xr
from jax.scipy.special import log_ndtr
from matplotlib.figure import Figure
from scipy import signal, special, stats

import numpyro_popreweight as pr

SHORT_FIT = {"num_chains": 1, "num_warmup": 200, "num_samples": 400, "progress": False}

pytestmark = pytest.mark.filterwarnings("ignore::numpyro_popreweight.ReweightingWarning")


def normal_population():
    numpyro.sample("theta", dist.Normal(numpyro.sample("mu", dist.Normal(0, 5)), 1))


def measured_with_unit_error(values, size=500):
    rng = np.random.default_rng(0)
    return pr.Catalog([{"theta": rng.normal(x, 1, size)} for x in values], prior=pr.FLAT)


def run_in_own_process(function):
    """Call a function of this file in a new interpreter, where it can be stopped and cannot harm other tests."""
    done = subprocess.run([sys.executable, __file__, function.__name__], capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr[-3000:]


# Rows that are not independent


def independent_rows(rng):
    return rng.normal(size=(4, 1000))


def slow_chains(rng):
    """Standard normal chains with a lag-one correlation of 0.99, so that their 4,000 rows have an ESS of 20."""
    return signal.lfilter([(1 - 0.99**2) ** 0.5], [1, -0.99], rng.normal(size=(4, 2000)))[:, 1000:]


def five_distinct_values(rng):
    return np.repeat(rng.normal(size=5), 800).reshape(4, 1000)


def reweight_many_events(rows):
    """The result and catalog for events measured with unit error, and the exact means."""
    rng = np.random.default_rng(0)
    measured, mu = rng.uniform(-0.5, 0.5, 100), rng.normal(0, 0.05, 400)
    catalog = pr.Catalog([xr.Dataset({"theta": (("chain", "draw"), x + rows(rng))}) for x in measured], prior=pr.FLAT)
    return pr.reweight({"mu": mu}, normal_population, catalog), catalog, (measured + mu.mean()) / 2


@pytest.mark.parametrize("rows", [slow_chains, five_distinct_values])
def test_diagnose_flags_events_whose_rows_are_far_from_independent(rows):
    assert pr.diagnose(reweight_many_events(independent_rows)[0])["ok"].all()
    table = pr.diagnose(reweight_many_events(rows)[0])
    flagged = (~table["ok"]).sum()
    assert flagged >= 80, f"{flagged} of 100 events are flagged, and their median ESS is {table['ess'].median():.0f}"


@pytest.mark.parametrize("rows", [slow_chains, five_distinct_values])
def test_the_error_of_the_mean_allows_for_rows_that_are_not_independent(rows):
    result, catalog, exact = reweight_many_events(rows)
    table = pr.summary(result, catalog)
    true, reported = (np.sqrt(np.mean(x**2)) for x in (table["mean"].to_numpy() - exact, table["mcse_mean"].to_numpy()))
    assert true / 2.5 < reported < true * 2.5, f"the error is {true:.3f}, and {reported:.3f} is reported"


# Samples that cannot reach the answer


def test_samples_piled_at_a_bound_of_the_default_prior_are_flagged_or_warned_of():
    rng, measured, low, high = np.random.default_rng(0), 4.0, -3.0, 2.5
    theta = stats.truncnorm.rvs(low - measured, high - measured, measured, size=4000, random_state=rng)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        catalog = pr.Catalog({"A": {"theta": theta}}, prior={"theta": dist.Uniform(low, high)})
        result = pr.reweight({"mu": rng.normal(2, 0.1, 400)}, normal_population, catalog)
    warned = any(issubclass(warning.category, pr.ReweightingWarning) for warning in caught)
    mean = pr.weights(result)["A"] @ theta
    assert warned or not pr.diagnose(result).loc["A", "ok"], f"a mean of {mean:.2f}, not 3, passes in silence"


@pytest.mark.parametrize("size", [20_000, 200_000])
def test_an_event_almost_wholly_outside_the_population_is_not_ok(size):
    def population():
        numpyro.sample("mass", dist.Uniform(5, numpyro.sample("heaviest", dist.Uniform(50, 100))))

    rng = np.random.default_rng(0)
    mass = rng.normal(100 + 15 * stats.norm.ppf(0.98), 15, size)
    catalog = pr.Catalog({"A": {"mass": mass}}, prior=pr.FLAT)
    event = pr.diagnose(pr.reweight({"heaviest": rng.uniform(99, 100, 200)}, population, catalog)).loc["A"]
    assert not event["ok"], f"ok, with {np.mean(mass > 100):.0%} of its samples outside at every draw"


# Fits


def test_a_fit_that_diverges_in_a_funnel_is_right_in_the_neck_or_warns():
    measured = np.array([28.0, 8, -3, 7, -1, 1, 18, 12])  # The eight schools, each as a group of one.
    error = np.array([15.0, 10, 16, 11, 9, 11, 10, 18])

    def population(group):
        mu, tau = numpyro.sample("mu", dist.Normal(0, 5)), numpyro.sample("tau", dist.HalfCauchy(5))
        centres = numpyro.sample("centres", dist.Normal(mu, tau).expand([8]).to_event(1))
        numpyro.sample("effect", dist.Normal(centres[group], 10))

    quantiles = stats.norm.ppf((np.arange(128) + 0.5) / 128)  # In place of samples, for a likelihood without noise.
    events = [{"effect": x + sd * quantiles} for x, sd in zip(measured, error, strict=True)]
    catalog = pr.Catalog(events, prior=pr.FLAT, covariates={"group": np.arange(8)})

    tau = np.linspace(0.005, 59.995, 6000)
    variance = error**2 + 10**2 + tau[:, None] ** 2
    precision, pull = (1 / variance).sum(1) + 1 / 5**2, (measured / variance).sum(1)
    deviance = (np.log(variance) + measured**2 / variance).sum(1) + np.log(precision) - pull**2 / precision
    exact = np.interp(0.025, special.softmax(stats.halfcauchy.logpdf(tau, 0, 5) - deviance / 2).cumsum(), tau)

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        fit = pr.fit(population, catalog, rng_key=0, progress=False)
    if not any(issubclass(warning.category, pr.ReweightingWarning) for warning in caught):
        got = np.quantile(fit["posterior"]["tau"], 0.025)
        assert exact / 2.5 < got < exact * 2.5, f"the 2.5% quantile is {got:.3f}, not {exact:.3f}, with no warning"


def population_with_a_wall():
    mu = numpyro.sample("mu", dist.Normal(0, 5))
    numpyro.factor("wall", jnp.where(mu > 0, 0, -jnp.inf))
    numpyro.sample("theta", dist.Normal(mu, 1))


@pytest.mark.parametrize(
    ("model", "cuts", "word"),
    [(population_with_a_wall, None, "diverg"), (normal_population, pr.Cuts(max_variance=0.005), r"\bcut\b")],
    ids=["divergences", "cut"],
)
def test_the_report_repeats_a_warning_of_the_fit(model, cuts, word, tmp_path):
    catalog = measured_with_unit_error([-1, -0.5, 0.5, 1])
    with pytest.warns(pr.ReweightingWarning, match=word):
        fit = pr.fit(model, catalog, cuts=cuts, **SHORT_FIT)
    pr.report(pr.reweight(fit, model, catalog), catalog, tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    text = " ".join(re.sub(r"<style.*?</style>|<[^>]+>", " ", page, flags=re.DOTALL).split())
    assert re.search(word, text, re.IGNORECASE), f"no {word!r} in: {text[:200]}"


def fit_in_two_threads():
    def population():
        mu = numpyro.sample("mu", dist.Normal(0, 5))
        time.sleep(0.02)  # As in any slow model, the other thread gets its turn in the middle of a trace.
        numpyro.sample("theta", dist.Normal(mu, 1))

    def posterior_mean(measured):
        return pr.fit(population, measured_with_unit_error(measured), **SHORT_FIT)["posterior"]["mu"].values.mean()

    measured = np.array([[-1, -0.5, 0.5, 1], [3, 3.5, 4.5, 5]])
    with ThreadPoolExecutor(2) as threads:
        got = list(threads.map(posterior_mean, measured))
    np.testing.assert_allclose(got, measured.sum(1) / 2 / (4 / 2 + 1 / 5**2), atol=0.4)


def test_two_fits_in_two_threads_both_succeed():
    run_in_own_process(fit_in_two_threads)


# Figures and checks


def test_the_population_plot_uses_a_selection_function_or_refuses_it():
    def log_detected(hyper):  # An event is detected if it is measured above zero.
        return log_ndtr(hyper["mu"] / 2**0.5)

    catalog, ax = measured_with_unit_error([0.5, 1, 1.5, 2]), Figure().add_subplot()
    result = pr.reweight({"mu": np.linspace(-0.05, 0.05, 100)}, normal_population, catalog)
    try:
        pr.plots.population(result, normal_population, catalog, selection=log_detected, ax=ax)
    except pr.InputError as error:
        assert "selection" in str(error)
    else:
        curve = ax.lines[0]
        gap = np.abs(curve.get_ydata() - stats.norm.pdf(curve.get_xdata())).max()
        assert gap > 0.08, f"the curve labelled {curve.get_label()!r} is within {gap:.3f} of the whole population"


def test_a_predictive_check_of_new_events_alone_answers_or_is_refused():
    catalog, mu = measured_with_unit_error([-0.5, 0.5]), np.random.default_rng(0).normal(0, 0.1, 400)
    result = pr.reweight({"mu": mu}, normal_population, catalog, new_events=catalog.names, selection=False)
    try:
        p_value = pr.predictive_check(result, normal_population, catalog, num_draws=200).p_value(np.max, "theta")
    except pr.InputError:
        return
    assert 0.2 < p_value < 0.8  # Both events are typical of the population.


# Time, memory and the user's own code


def summarise_a_column_that_is_mostly_zero():
    rng = np.random.default_rng(0)
    rare = np.concatenate([np.zeros(900), rng.uniform(0, 1e-5, 90), np.ones(10)])
    catalog = pr.Catalog([{"theta": rng.normal(size=1000), "rare": rare} for _ in range(20)], prior=pr.FLAT)
    result = pr.reweight({"mu": np.linspace(-0.1, 0.1, 50)}, normal_population, catalog)
    faulthandler.dump_traceback_later(5, exit=True)
    table = pr.summary(result, catalog, var_names=["rare"])
    faulthandler.cancel_dump_traceback_later()
    np.testing.assert_allclose(table["mean"], [weights @ rare for weights in pr.weights(result).values()])


def test_the_summary_of_a_column_that_is_mostly_zero_takes_under_five_seconds():
    run_in_own_process(summarise_a_column_that_is_mostly_zero)


def exit_if_memory_passed(limit):
    peak = 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])
    if peak > limit:
        print(
            f"The peak memory is {peak / 1e9:.2f} GB, over the limit of {limit / 1e9} GB.", file=sys.stderr, flush=True
        )
        os._exit(1)


def check_a_binned_population_within_the_memory_limit():
    def log_density(event, hyper):
        return hyper["log_rate"][(100 * event["x"]).astype(int), (100 * event["y"]).astype(int)]

    def watch():
        while True:
            exit_if_memory_passed(1.5e9)
            time.sleep(0.01)

    threading.Thread(target=watch, daemon=True).start()
    rng, binned = np.random.default_rng(0), pr.Density(log_density)
    catalog = pr.Catalog([{"x": x, "y": y} for x, y in rng.uniform(size=(60, 2, 200))], prior=pr.FLAT)
    injections = pr.Injections({"x": rng.uniform(size=2000), "y": rng.uniform(size=2000)}, total=2000, prior=pr.FLAT)
    result = pr.reweight({"log_rate": rng.normal(0, 0.3, (200, 100, 100))}, binned, catalog)
    check = pr.predictive_check(result, binned, catalog, selection=injections, num_draws=200)
    exit_if_memory_passed(1.5e9)
    assert check.predicted["x"].shape == (200, 60)
    assert check.predicted["x"].values.mean() == pytest.approx(0.5, abs=0.05)


@pytest.mark.skipif(sys.platform != "linux", reason="The peak memory is read from /proc.")
def test_a_predictive_check_with_a_large_hyperparameter_stays_under_1500_megabytes():
    run_in_own_process(check_a_binned_population_within_the_memory_limit)


def test_reweighting_in_the_users_own_precision_keeps_their_compiled_code():
    traces = []

    @jax.jit
    def users_function(x):
        traces.append(x)
        return 2 * x

    def log_density(event, hyper):
        offset = event["v"] - hyper["mu"]
        return -jnp.dot(offset, offset) / 2

    catalog = pr.Catalog({"A": {"v": np.random.default_rng(0).normal(size=(500, 2))}}, prior=pr.FLAT)
    with jax.enable_x64(True):
        users_function(1.0)
        pr.reweight({"mu": np.linspace(-0.1, 0.1, 8)}, pr.Density(log_density), catalog)
        users_function(1.0)
    assert len(traces) == 1


if __name__ == "__main__":  # See run_in_own_process.
    globals()[sys.argv[1]]()


def test_the_built_in_model_works_in_a_script_that_imports_arviz_and_not_numpyro():
    script = """
import arviz
import numpy as np
import numpyro_popreweight as pr

row = dict(mass_1=30, mass_ratio=0.8, redshift=0.3, a_1=0.2, a_2=0.3, cos_tilt_1=0.5, cos_tilt_2=0.1)
catalog = pr.Catalog([{name: x * np.linspace(0.9, 1.1, 200) for name, x in row.items()}], prior=pr.FLAT)
pr.marginalize(pr.gw.gwtc3_population, catalog)
"""
    outcome = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert outcome.returncode == 0, outcome.stderr[-500:]
