import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from helpers import few_samples, normal_catalog, normal_draws, normal_model, stats

import numpyro_popreweight as pr
from numpyro_popreweight.inference_data import pareto_k


def test_the_figures(result, catalog):
    row, weights, theta = pr.diagnose(result).loc["A"], pr.weights(result)["A"], catalog["A"]["theta"]
    own = stats(result).sel(event="A")
    assert row["ok"] and row["ess"] == pytest.approx(1 / (weights**2).sum()) and row["min_ess"] == own["ess"].min()
    assert row["distinct"] == len(np.unique(own["index"]))
    assert row["shift"] == pytest.approx((weights @ theta - theta.mean()) / theta.std())


def test_pareto_k_has_the_right_sign_and_survives_awkward_weights(rng):
    found = [pareto_k(rng.pareto(1 / k, 20_000)) for k in (0.2, 0.6, 1.0)]
    np.testing.assert_allclose(found, [0.2, 0.6, 1.0], atol=0.2)
    assert pareto_k(np.ones(500)) == pareto_k(np.repeat([0, 1, 2.0], 200)) == -np.inf
    assert np.isnan(pareto_k(np.append(rng.random(10), np.zeros(2000))))


@few_samples
def test_the_advice_is_enough_to_pass():
    draws = {"mu": np.linspace(-0.1, 0.1, 64), "tau": np.full(64, 0.3)}
    row = pr.diagnose(pr.reweight(draws, normal_model, normal_catalog(centres=[2], size=200), smooth=False)).loc["A"]
    assert not row["ok"] and "ESS" in row["reason"]
    needed = int(row["advice"].split()[2].replace(",", ""))
    assert pr.diagnose(pr.reweight(draws, normal_model, normal_catalog(centres=[2], size=needed))).loc["A", "ok"]


@few_samples
def test_a_population_narrower_than_the_samples_resolve_is_flagged():
    draws = normal_draws() | {"tau": np.full(256, 1e-3)}
    row = pr.diagnose(pr.reweight(draws, normal_model, normal_catalog(), smooth=False)).loc["B"]
    assert row["ess"] > 100 and not row["ok"] and "narrower" in row["advice"]


def test_listed_discrete_values_are_exact_however_few():
    catalog = pr.Catalog([{"ill": [0, 1], "w": [0.01, 0.95]}], prior=pr.FLAT, weights="w")
    idata = pr.reweight(
        {"p": [0.005]}, lambda: numpyro.sample("ill", dist.Bernoulli(numpyro.sample("p", dist.Uniform()))), catalog
    )
    assert pr.weights(idata)["0"][1] == pytest.approx(0.00475 / 0.0147) and pr.diagnose(idata)["ok"].all()
