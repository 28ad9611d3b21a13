"""gwpopulation's own NumPyro likelihood, unchanged, against the same library on NumPy."""

import gwpopulation
import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
import xarray as xr
from gwpopulation.experimental.numpyro import gwpopulation_likelihood_model
from gwpopulation.hyperpe import HyperparameterLikelihood, Model
from gwpopulation.models.mass import SinglePeakSmoothedMassDistribution
from gwpopulation.models.redshift import PowerLawRedshift
from gwpopulation.vt import ResamplingVT
from helpers import few_samples, group
from numpy.testing import assert_allclose

import numpyro_popreweight as pr

FIXED = {"beta": 1.1, "mmin": 3.0, "mmax": 95.0, "delta_m": 4.8, "lam": 0.04, "mpp": 34.0, "sigpp": 3.6}
DRAWS = {"alpha": np.linspace(2.5, 4, 6), "lamb": np.linspace(4, 1, 6), "rate": np.full(6, 20.0)}


def population():
    return Model([SinglePeakSmoothedMassDistribution(normalization_shape=(200, 100)), PowerLawRedshift()], cache=False)


@pytest.fixture
def backend():
    x64 = jax.config.jax_enable_x64
    gwpopulation.set_backend("numpy")
    yield
    gwpopulation.set_backend("numpy")
    jax.config.update("jax_enable_x64", x64)


@few_samples
def test_weights_and_pointwise_likelihood(data, backend, rng):
    samples = xr.load_dataset(data / "gwtc3_pe/gwtc3_bbh_69x1000.nc").astype(float)
    names = ["mass_1", "mass_ratio", "redshift", "prior"]
    events = {name: pd.DataFrame({c: samples[name].sel(param=c).values for c in names}) for name in list(samples)[:4]}
    found = {"mass_1": rng.uniform(5, 90, 3000), "mass_ratio": rng.uniform(0.2, 1, 3000)}
    found |= {"redshift": rng.uniform(0.01, 1, 3000), "prior": np.ones(3000)}

    def weights(table):
        draws = pd.DataFrame(DRAWS).drop(columns="rate").to_dict("records")
        columns = {name: np.asarray(table[name]) for name in names}
        return np.array([population().prob(dict(columns), **FIXED, **draw) / columns["prior"] for draw in draws])

    expected, detected = {name: weights(table) for name, table in events.items()}, weights(found).sum(1)
    gwpopulation.set_backend("jax")
    jax.config.update("jax_enable_x64", True)
    injections = {name: jax.numpy.asarray(x) for name, x in found.items()} | {
        "total_generated": 10**5,
        "analysis_time": 1,
    }
    selection = ResamplingVT(population(), injections, len(events), enforce_convergence=False)
    likelihood = HyperparameterLikelihood(list(events.values()), population(), selection_function=selection)

    def model():
        hyper = {name: numpyro.sample(name, dist.Uniform(0, 6)) for name in ("alpha", "lamb")}
        ln_l = gwpopulation_likelihood_model(likelihood, FIXED | hyper, varmax=1, predictive_resample=False)
        numpyro.factor("likelihood", ln_l)

    result = pr.reweight(DRAWS, model, pr.Catalog(events, prior=pr.IN_MODEL))
    for name, x in expected.items():
        assert_allclose(pr.weights(result)[name], (x / x.sum(1, keepdims=True)).mean(0), rtol=1e-5, atol=1e-12)
        pointwise = group(result, "log_likelihood")["events"].sel(event=name).values[0]
        assert np.ptp(pointwise - np.log(x.sum(1) / detected)) < 1e-5
