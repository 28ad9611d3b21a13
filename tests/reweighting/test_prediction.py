import numpy as np
import pytest
from helpers import assert_mean, few_samples, group, normal_model
from scipy.stats import kurtosis, norm
from test_models import CASES, HYPER, X

import numpyro_popreweight as pr


def checked(theta, rng, **options):
    catalog = pr.Catalog([{"theta": rng.normal(x, 0.1, 300)} for x in rng.normal(theta, 0.1)], prior=pr.FLAT)
    draws = {"mu": rng.normal(theta.mean(), theta.std() / 10, 256), "tau": np.full(256, theta.std())} | options.pop(
        "hyper", {}
    )
    return pr.predictive_check(pr.reweight(draws, normal_model, catalog), normal_model, catalog, **options)


def test_the_check_passes_a_right_population_and_catches_a_wrong_one(rng):
    assert 0.02 < checked(rng.normal(size=100), rng).p_value(kurtosis, "theta") < 0.98
    two_groups = checked(rng.normal(rng.choice([-2, 2], 100), 0.5), rng)
    assert two_groups.p_value(kurtosis, "theta") == two_groups.p_value(lambda catalog: kurtosis(catalog["theta"])) == 1


def test_the_check_with_selection(rng):
    drawn, theta = rng.uniform(-6, 6, 40_000), rng.normal(size=200)
    found = pr.Injections({"theta": drawn[drawn > 0]}, total=40_000, prior=pr.FLAT)
    hyper = {"mu": rng.normal(0, 1e-3, 256), "tau": np.ones(256)}
    check = checked(theta[theta > 0], rng, hyper=hyper, selection=found)
    assert_mean(check.predicted["theta"].values.ravel(), norm.expect(lb=0, conditional=True), 0.6 / np.sqrt(5000))
    assert 0.02 < check.p_value(np.mean, "theta") < 0.98
    assert checked(theta[theta > 0], rng, hyper=hyper).p_value(np.mean, "theta") == 0


@few_samples
@pytest.mark.parametrize("case", ["covariate", "joint", "reparam, joint"])
def test_predicted_events_follow_their_own_covariates_and_hyper_draw(case):
    model, catalog, _ = CASES[case]
    hyper = {"mu": np.arange(16.0), "tau": np.full(16, 0.2)}
    idata = pr.reweight(hyper, model, catalog)
    check = pr.predictive_check(idata, model, catalog, num_draws=8)
    np.testing.assert_allclose(check.predicted["theta"], check.predicted["draw"].values[:, None] * X, atol=0.8)
    np.testing.assert_array_equal(check.observed["theta"], group(idata)["theta"][0, check.observed["draw"]])


@few_samples
def test_what_the_check_cannot_predict_is_refused():
    model, catalog, _ = CASES["density for arrays"]
    idata = pr.reweight(HYPER, model, catalog)
    for selection in (None, lambda hyper: 0.0):
        with pytest.raises(pr.InputError, match="Injections"):
            pr.predictive_check(idata, model, catalog, selection=selection)
