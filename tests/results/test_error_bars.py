"""Dependent rows, samples that do not reach, and a fit's trouble."""

import threading
import warnings

import matplotlib
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
import xarray as xr
from helpers import as_idata, few_samples, group, normal_draws, normal_model
from hypothesis import given
from hypothesis import strategies as st
from scipy import signal, stats

import numpyro_popreweight as pr
from numpyro_popreweight.numerics import memory
from numpyro_popreweight.numerics.dependence import redundancy


def chain(rng, correlation, shape):
    """Stationary standard normal chains along the last axis."""
    noise = rng.normal(size=(*shape[:-1], shape[-1] + 1000))
    return signal.lfilter([(1 - correlation**2) ** 0.5], [1, -correlation], noise)[..., 1000:]


def redundancy_of(*columns):
    return redundancy(np.array(columns, float), np.full(len(columns[0]), 1 / len(columns[0])), [])


def by_likelihood(x):
    return x[np.argsort(stats.gamma(3).pdf(x))]


INDEPENDENT = {
    "normal": lambda rng: rng.normal(size=4000),
    "heavy tails": lambda rng: rng.standard_t(2, 4000),
    "rounded": lambda rng: rng.normal(size=4000).round(2),
    "rounded float32": lambda rng: rng.normal(30, 1, 4000).round(1).astype(np.float32),
    "the logarithm of rounded values": lambda rng: np.log(rng.normal(30, 5, 4000).round(1)),
    "a low-discrepancy sequence": lambda rng: stats.norm.ppf((rng.random() + np.arange(4000) * (5**0.5 - 1) / 2) % 1),
    "counts": lambda rng: rng.poisson(3, 4000),
    "a point mass": lambda rng: rng.normal(size=4000) * rng.integers(0, 2, 4000),
    "sorted": lambda rng: np.sort(rng.normal(size=4000)),
    "sorted by likelihood": lambda rng: by_likelihood(rng.gamma(3, size=4000)),
}
DEPENDENT = {
    "a chain": (lambda rng: chain(rng, 0.9, (4000,)), 19),
    "shuffled copies": (lambda rng: rng.permutation(rng.normal(size=200).repeat(20)), 20),
    "interleaved walkers": (lambda rng: chain(rng, 0.8, (16, 250)).T.ravel(), 9),
    "many short walkers": (lambda rng: chain(rng, 0.999, (200, 20)).T.ravel(), 20),
    "copies of rounded values": (lambda rng: rng.choice(rng.normal(size=100).round(2), 4000), 45),
}


@given(st.sampled_from(list(INDEPENDENT)), st.integers(0, 2**32))
def test_independent_rows_count_in_full(case, seed):
    assert redundancy_of(INDEPENDENT[case](np.random.default_rng(seed))) == 1


@pytest.mark.parametrize(("rows", "expected"), DEPENDENT.values(), ids=DEPENDENT)
def test_dependent_rows_count_for_what_they_are_worth(rows, expected, rng):
    assert np.median([redundancy_of(rows(rng)) for _ in range(30)]) == pytest.approx(expected, rel=0.35)


def test_the_error_allows_for_an_autocorrelated_fit(rng):
    catalog = pr.Catalog([{"theta": stats.norm.ppf(np.linspace(0.001, 0.999, 500))}], prior=pr.FLAT)
    fits = [{"mu": 0.5 * chain(rng, 0.99, (4096,)), "tau": np.ones(4096)} for _ in range(25)]
    figures = xr.concat([group(pr.reweight(fit, normal_model, catalog), "reweighting") for fit in fits], "fit")
    true, independent = 0.25 * (199 / 4096) ** 0.5, 0.25 / 4096**0.5
    assert np.sqrt((figures["draw_mcse"] ** 2).mean()) == pytest.approx(true, rel=0.3) != independent


@few_samples
@pytest.mark.parametrize(
    ("model", "low", "high", "measured", "flagged"),
    [
        (normal_model, -3, 1, 2, True),
        (normal_model, -3, 4, 0, False),
        (normal_model, 3.2, 20, 5.5, True),
        (pr.Density(lambda e, h: -((e["theta"] - h["mu"]) ** 2) / 4), -3, 0.7, 2, True),
        (pr.Density(lambda e, h: e["theta"] * h["tau"]), 0, 1, 2, False),
        (
            lambda: numpyro.sample("theta", dist.TruncatedNormal(numpyro.sample("mu", dist.Normal()), high=1)),
            -3,
            1,
            2,
            False,
        ),
        (
            lambda: numpyro.sample("theta", dist.VonMises(numpyro.sample("mu", dist.Normal()), 1)),
            0,
            2 * np.pi,
            0,
            False,
        ),
    ],
    ids=["crossed", "far off", "in the samples' tail", "a Density", "its own range", "the same bound", "an angle"],
)
def test_a_bound_of_the_default_prior_is_flagged_only_where_it_matters(model, low, high, measured, flagged, rng):
    theta = stats.truncnorm.rvs(low - measured, high - measured, measured, size=4000, random_state=rng)
    event = pr.diagnose(pr.reweight(normal_draws(), model, pr.Catalog([{"theta": theta}], prior=pr.FLAT))).iloc[0]
    assert ("pile against a bound" in event["reason"]) == flagged == (not event["ok"])


@few_samples
def test_an_event_far_from_a_smooth_population_is_not_told_to_use_more_samples(rng):
    catalog = pr.Catalog([{"theta": rng.normal(30, 1, 4000)}], prior=pr.FLAT)
    event = pr.diagnose(pr.reweight(normal_draws(), normal_model, catalog)).iloc[0]
    assert "outside the population" in event["reason"] and "samples" not in event["advice"]


def test_a_wide_measurement_around_a_bounded_population_is_fine(rng):
    catalog = pr.Catalog([{"theta": rng.normal(0, 30, 20_000)}], prior=pr.FLAT)

    def model():
        numpyro.sample("theta", dist.Uniform(-1, numpyro.sample("tau", dist.HalfNormal())))

    assert pr.diagnose(pr.reweight(normal_draws(), model, catalog))["ok"].all()


def fit_with(group_name, **variables):
    def dataset(arrays):
        return xr.Dataset({name: (("chain", "draw"), x[None]) for name, x in arrays.items()})

    return as_idata(posterior=dataset(normal_draws()), **{group_name: dataset(variables)})


def test_anyones_divergences_are_repeated(catalog, tmp_path):
    with pytest.warns(pr.ReweightingWarning, match="25% of the transitions diverged"):
        result = pr.reweight(fit_with("sample_stats", diverging=np.arange(256) < 64), normal_model, catalog)
    pr.save(result, tmp_path / "result.nc")
    with pytest.warns(pr.ReweightingWarning, match="25% of the transitions diverged"):
        assert len(pr.diagnose(pr.load(tmp_path / "result.nc")).attrs["fit_warnings"]) == 1


def test_a_fits_warning_outlives_saving_and_leaving_out(catalog, tmp_path):
    with pytest.warns(pr.ReweightingWarning, match="did not converge"):
        pr.save(pr.fit(normal_model, catalog, num_warmup=100, num_samples=30, num_chains=1), tmp_path / "fit.nc")
    with pytest.warns(pr.ReweightingWarning) as caught:
        pr.reweight(pr.leave_out(pr.load(tmp_path / "fit.nc"), ["B"]), normal_model, catalog)
    assert any("did not converge" in str(warning.message) for warning in caught)


@pytest.mark.parametrize("name", ["selection", "pdet_n_effective", "log_xi"])
def test_a_predictive_check_does_not_ignore_an_evident_selection(name, catalog):
    result = pr.reweight(fit_with("sample_stats", **{name: np.ones(256)}), normal_model, catalog)
    with pytest.raises(pr.InputError, match=f"{name}.*selection=False"):
        pr.predictive_check(result, normal_model, catalog)


def test_reports_in_two_threads_leave_the_settings_alone(result, catalog, tmp_path):
    before = dict(matplotlib.rcParams), list(warnings.filters)
    threads = [threading.Thread(target=pr.report, args=(result, catalog, tmp_path / name)) for name in "ab"]
    for action in (threading.Thread.start, threading.Thread.join):
        list(map(action, threads))
    assert (dict(matplotlib.rcParams), warnings.filters) == before and len(list(tmp_path.iterdir())) == 2


def test_the_memory_guard_knows_a_container(tmp_path, monkeypatch):
    (tmp_path / "job").mkdir()
    files = {"cgroup": "0::/job/step\n", "job/memory.stat": "inactive_file 1000\n"}
    for name, text in (files | {"job/memory.max": "50000", "job/memory.current": "20000"}).items():
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(memory, "_MEMBERSHIP", tmp_path / "cgroup")
    monkeypatch.setattr(memory, "_CGROUPS", tmp_path)
    assert memory.available_bytes() == 31_000


def test_the_memory_guard_knows_an_address_space_limit():
    resource, process = pytest.importorskip("resource"), memory.psutil.Process()
    before = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (process.memory_info().vms + 10**9, before[1]))
    try:
        assert memory.available_bytes() < 1.1e9
    finally:
        resource.setrlimit(resource.RLIMIT_AS, before)
