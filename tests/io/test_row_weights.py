"""What a table says about its own rows, in events, injections and fits alike."""

import json

import h5py
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from helpers import as_idata, few_samples, group
from numpy.testing import assert_allclose
from numpyro.infer.util import log_density
from scipy import stats

import numpyro_popreweight as pr
from numpyro_popreweight.inference_data import dataset_of

GRID, MUS = np.linspace(-8, 10, 1801), {"mu": np.zeros(8)}
LIKELIHOOD = stats.norm.pdf(GRID, 2)  # Under N(0, 1) the mean is 1. Without the weights it is 0.
TAKEN = {
    "weights": LIKELIHOOD,
    "Weights": LIKELIHOOD,
    "sample_weight": LIKELIHOOD,
    "weight": LIKELIHOOD / LIKELIHOOD.sum(),
    "w": LIKELIHOOD / LIKELIHOOD.sum(),
    "logwt": np.log(LIKELIHOOD) - 900,
    ".log_weight": np.log(LIKELIHOOD),
    "ln_weights": np.log(LIKELIHOOD),
}


def population():
    numpyro.sample("theta", dist.Normal(numpyro.sample("mu", dist.Normal(0, 5)), 1))


def mean_of(table, model=population, **options):
    catalog = pr.Catalog({"A": table}, prior=pr.FLAT, **options)
    return pr.summary(pr.reweight(MUS, model, catalog), catalog).loc["A", "theta"]


@pytest.mark.parametrize("name", TAKEN)
def test_an_event_is_weighted_by_each_usual_name(name):
    row = mean_of({"theta": GRID, name: TAKEN[name]})
    assert_allclose(row[["mean", "original_mean"]], [1, 2], atol=1e-6)


@pytest.mark.parametrize("name", TAKEN)
def test_a_fit_is_resampled_by_each_usual_name_and_only_once(name, rng, tmp_path):
    catalog = pr.Catalog({"A": {"theta": rng.normal(0, 1, 4000)}}, prior=pr.FLAT)
    pd.DataFrame({"mu": GRID, name: TAKEN[name]}).to_csv(tmp_path / "fit.csv", index=False)
    pr.save(pr.reweight(pr.read_posterior(tmp_path / "fit.csv"), population, catalog), tmp_path / "out.nc")
    for result in (saved := pr.load(tmp_path / "out.nc"), pr.reweight(saved, population, catalog)):
        posterior = group(result, "posterior")
        assert list(posterior) == ["mu"] and posterior.attrs["resampled_by"] == name
        assert_allclose([posterior["mu"].mean(), posterior["mu"].std()], [2, 1], atol=0.01)


def test_a_doubtful_name_is_refused_until_the_user_says():
    table = {"theta": GRID, "weight": LIKELIHOOD}
    with pytest.raises(pr.InputError, match="'A'.*'weight' may hold.*weights=False"):
        mean_of(table)
    assert mean_of(table, weights="weight")["mean"] == pytest.approx(1)
    assert mean_of(table, weights=False)["mean"] == pytest.approx(0, abs=1e-6)
    assert mean_of({"theta": GRID, "weight": np.full(len(GRID), 70.0)})["mean"] == pytest.approx(0, abs=1e-6)

    fit, catalog = {"mu": GRID, "weight": LIKELIHOOD}, pr.Catalog({"A": {"theta": GRID}}, prior=pr.FLAT)
    with pytest.raises(pr.InputError, match="posterior.*'weight' may hold.*posterior_weights=False"):
        pr.reweight(fit, population, catalog)
    for given, mean in (("weight", 2), (False, 1)):
        result = pr.reweight(fit, population, catalog, posterior_weights=given)
        assert group(result, "posterior")["mu"].mean() == pytest.approx(mean, abs=0.01)


@few_samples
@pytest.mark.parametrize("name", ["weight", "weights", "logw"])
def test_a_name_that_the_model_uses_is_a_quantity(name, rng):
    def patients():
        population()
        numpyro.sample(name, dist.Uniform(0, 1))

    table = {"theta": GRID, name: LIKELIHOOD / LIKELIHOOD.sum()}
    assert mean_of(table, patients)["mean"] == pytest.approx(0, abs=1e-6)

    mixture = pr.Density(lambda event, hyper: dist.Normal(hyper[name]).log_prob(event["theta"]))
    fit = {name: rng.uniform(size=64)}
    result = pr.reweight(fit, mixture, pr.Catalog({"A": {"theta": GRID}}, prior=pr.FLAT))
    assert_allclose(group(result, "posterior")[name][0], fit[name])


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"weights": LIKELIHOOD, "logw": -abs(GRID)}, "different weights"),
        ({"weights": np.log(LIKELIHOOD)}, "negative.*log_weights"),
        ({"logw": LIKELIHOOD}, "nowhere negative"),
    ],
)
def test_weights_that_contradict_their_names_or_each_other(columns, message):
    with pytest.raises(pr.InputError, match=message):
        mean_of({"theta": GRID} | columns)


def test_a_fit_uses_the_weights_of_events_and_injections():
    def likelihood(name, column, **options):
        catalog = pr.Catalog({"A": {"theta": GRID, name: column}}, prior=pr.FLAT, **options)
        found = pr.Injections({"theta": GRID, name: column}, total=5000, prior=pr.FLAT, **options)
        sites = log_density(pr.marginalize(population, catalog, selection=found), (), {}, {"mu": 0.0})[1]
        return [sites[site]["value"].sum() for site in ("log_evidence", "log_selection")]

    exact = stats.norm.logpdf(2, 0, 2**0.5) + np.log([1, LIKELIHOOD.sum() / 5000])
    assert_allclose(likelihood("weights", LIKELIHOOD), exact, atol=1e-4)
    assert_allclose(likelihood("logw", np.log(LIKELIHOOD)), exact, atol=1e-4)
    assert_allclose(likelihood("mass", LIKELIHOOD, weights="mass"), exact, atol=1e-4)


def test_a_fit_that_rests_on_a_few_weighted_draws_is_flagged():
    catalog = pr.Catalog({"A": {"theta": GRID}}, prior=pr.FLAT)
    with pytest.warns(pr.ReweightingWarning, match="worth only 4"):
        pr.reweight({"mu": GRID, "logw": stats.norm.logpdf(GRID, 2, 0.01) - 10}, population, catalog)


@pytest.mark.parametrize("mark", ["warmup", "stepsize__"])
def test_marked_warm_up_is_dropped_by_every_reader(mark, rng, tmp_path):
    is_warm_up = np.tile(np.arange(50) < 20, 2)
    marks = {"warmup": is_warm_up, "stepsize__": np.where(is_warm_up, rng.random(100), np.repeat([0.3, 0.4], 50))}
    table = pd.DataFrame({"chain": np.repeat(["one", "two"], 50), mark: marks[mark], "mu": rng.normal(size=100)})
    table.to_csv(tmp_path / "A.csv", index=False)
    kept = table["mu"][~is_warm_up].values
    assert_allclose(pr.read_posterior(tmp_path / "A.csv")["posterior"]["mu"], kept.reshape(2, 30))
    assert_allclose(pr.read_catalog(tmp_path / "A.csv", prior=pr.FLAT)["A"]["mu"], kept)
    result = pr.reweight(table, population, pr.Catalog({"A": {"theta": GRID}}, prior=pr.FLAT))
    assert_allclose(result["posterior"]["mu"][0], kept)


@few_samples
def test_a_counter_does_not_hide_a_chain_s_autocorrelation(rng):
    walk = np.convolve(rng.normal(size=4099), np.ones(100) / 10, "valid")
    catalog = pr.Catalog({"A": {"theta": walk, "iteration": np.arange(4000.0)}}, prior=pr.FLAT)
    assert pr.diagnose(pr.reweight(MUS, population, catalog))["redundancy"].item() > 50


@pytest.mark.parametrize("name", ["A.h5", "A.json", "A.nc"])
def test_weights_beside_the_table(name, tmp_path):
    path = tmp_path / name
    if name == "A.h5":
        with h5py.File(path, "w") as file:
            file.update(samples=pd.DataFrame({"theta": GRID}).to_records(index=False), weights=LIKELIHOOD)
    elif name == "A.json":
        path.write_text(json.dumps({"posterior": {"theta": GRID.tolist()}, "weights": LIKELIHOOD.tolist()}))
    else:
        groups = {"posterior": {"theta": GRID[None]}, "sample_stats": {"log_weights": np.log(LIKELIHOOD)[None]}}
        pr.save(as_idata(**{key: dataset_of(arrays) for key, arrays in groups.items()}), path)
    assert mean_of(pr.read_catalog(path, prior=pr.FLAT)["A"])["mean"] == pytest.approx(1)


@pytest.mark.parametrize("total", [0.998, 2])
def test_a_short_name_that_nearly_sums_to_one_or_to_a_few_is_asked_about(total):
    with pytest.raises(pr.InputError, match="'w' may hold"):
        mean_of({"theta": GRID, "w": total * LIKELIHOOD / LIKELIHOOD.sum()})
    assert mean_of({"theta": GRID, "w": -LIKELIHOOD})["mean"] == pytest.approx(0, abs=1e-6)


def test_weights_that_were_deleted_since_are_missed():
    result = pr.reweight(MUS, population, pr.Catalog({"A": {"theta": GRID, "weights": LIKELIHOOD}}, prior=pr.FLAT))
    with pytest.raises(pr.InputError, match="'weights' has changed"):
        pr.summary(result, pr.Catalog({"A": {"theta": GRID}}, prior=pr.FLAT))
