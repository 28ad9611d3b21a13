"""Small problems, and plain NumPy answers to hold the package to."""

import arviz as az
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
import xarray as xr
from scipy.special import logsumexp, softmax

import numpyro_popreweight as pr

few_samples = pytest.mark.filterwarnings("ignore::numpyro_popreweight.errors.ReweightingWarning")


def normal_model():
    mu = numpyro.sample("mu", dist.Normal(0, 5))
    tau = numpyro.sample("tau", dist.HalfNormal(2))
    numpyro.sample("theta", dist.Normal(mu, tau))


def normal_events(centres=(2, 0, -1), size=1000, seed=0):
    rng = np.random.default_rng(seed)
    return {name: {"theta": rng.normal(centre, 1, size)} for name, centre in zip("ABCDEFGH", centres, strict=False)}


def normal_catalog(**options):
    return pr.Catalog(normal_events(**options), prior=pr.FLAT)


def normal_draws(count=256, seed=1):
    rng = np.random.default_rng(seed)
    return {"mu": rng.normal(0.3, 0.5, count), "tau": rng.uniform(1, 2, count)}


def group(idata, name="posterior_reweighted"):
    node = idata[name]
    return node.to_dataset() if isinstance(node, xr.DataTree) else node


def stats(idata):
    return group(idata, "sample_stats_posterior_reweighted")


def as_idata(**groups):
    if az.__version__.startswith("0."):
        return az.InferenceData(**groups)
    return xr.DataTree.from_dict(groups)


def assert_weights(idata, name, log_weights, rtol=1e-9):
    """Check an event against its log of p / prior, with a row for each hyper draw."""
    weights, own = softmax(log_weights, axis=1), stats(idata).sel(event=name)
    np.testing.assert_allclose(pr.weights(idata)[name], weights.mean(0), rtol=rtol, atol=1e-16)
    log_evidence = logsumexp(log_weights, axis=1) - np.log(weights.shape[1])
    np.testing.assert_allclose(own["log_evidence"].values.ravel(), log_evidence, rtol=rtol, atol=rtol)
    np.testing.assert_allclose(own["ess"].values.ravel(), 1 / (weights**2).sum(1), rtol=rtol)
    assert (weights[np.arange(len(weights)), own["index"].values.ravel()] > 0).all()


def assert_mean(draws, expected, extra_error=0.0):
    """Check the mean of (chain, draw) draws to four standard errors, and return that tolerance."""
    draws = np.atleast_2d(draws)
    ess = float(az.ess(xr.Dataset({"x": (("chain", "draw"), draws)}), method="mean")["x"])
    tolerance = 4 * np.hypot(draws.std() / np.sqrt(ess), extra_error)
    assert draws.mean() == pytest.approx(expected, abs=tolerance)
    return tolerance
