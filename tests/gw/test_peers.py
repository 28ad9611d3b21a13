"""gwpopulation's models give gwpopulation's numbers, and popsummary reads what is written for it."""

from functools import partial

import gwpopulation
import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
import xarray as xr
from gw_helpers import assert_weights, binaries, normal_in, repeated
from gwpopulation.experimental.cosmo_models import CosmoModel
from gwpopulation.hyperpe import HyperparameterLikelihood, Model
from gwpopulation.models.mass import InterpolatedPowerlaw, SinglePeakSmoothedMassDistribution
from gwpopulation.models.redshift import PowerLawRedshift
from gwpopulation.models.spin import (
    SplineSpinMagnitudeIdentical,
    gaussian_chi_eff,
    iid_spin,
    independent_spin_magnitude_beta,
)
from helpers import few_samples
from helpers import stats as sweep_stats
from numpy.testing import assert_allclose, assert_array_equal
from popsummary.popresult import PopulationResult
from scipy import stats

import numpyro_popreweight as pr
from numpyro_popreweight import gw

GRID = (200, 100)  # Coarser than gwpopulation's own, for speed.
POWER_LAW = {"alpha": 3.4, "beta": 1.1, "mmin": 5.0, "mmax": 87.0, "delta_m": 4.8}
POWER_LAW_PEAK = POWER_LAW | {"lam": 0.04, "mpp": 34.0, "sigpp": 3.6}

pytestmark = few_samples


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True)
def numpy_backend():
    """Start on gwpopulation's NumPy backend, and afterwards restore the backend and JAX's precision."""
    backend, x64 = gwpopulation.backend.__backend__, jax.config.jax_enable_x64
    gwpopulation.set_backend("numpy")
    yield
    gwpopulation.set_backend(backend or "numpy")
    jax.config.update("jax_enable_x64", x64)


@pytest.fixture
def gw150914(data):
    """Public samples with gwpopulation's columns and their `prior`."""
    samples = xr.load_dataset(data / "gwtc3_pe/gwtc3_bbh_69x1000.nc")["GW150914"].astype(float)
    return {str(name): samples.sel(param=name).values for name in samples["param"].values}


def test_cosmo_model_moves_the_source_frame_with_h0(rng):
    table = binaries(rng)
    pd.DataFrame(table).to_csv("A.csv", index=False)
    hyper = POWER_LAW_PEAK | {"lamb": 2.7, "H0": 40.0, "Om0": 0.3}
    measured = {
        "mass_1_detector": table["mass_1"],
        "mass_ratio": table["mass_2"] / table["mass_1"],
        "luminosity_distance": table["luminosity_distance"],
    }

    def model():
        masses = SinglePeakSmoothedMassDistribution(normalization_shape=GRID, cache=False)
        return CosmoModel([masses, PowerLawRedshift()], cosmo_model="FlatLambdaCDM")

    expected = model().prob(measured, **hyper) / (table["mass_1"] * table["luminosity_distance"] ** 2)
    catalog = gw.read_events("A.csv", distance_prior="euclidean")

    assert_weights(pr.reweight(repeated(**hyper), gw.from_gwpopulation(model()), catalog), expected)


def test_stock_models_built_under_the_jax_backend_are_reweighted(gw150914):
    spins = {"alpha_chi": 1.6, "beta_chi": 4.1, "amax": 1.0, "xi_spin": 0.7, "sigma_spin": 1.0}
    hyper = POWER_LAW_PEAK | spins | {"lamb": 2.7}

    def parts():
        return [SinglePeakSmoothedMassDistribution(normalization_shape=GRID), iid_spin, PowerLawRedshift()]

    expected = Model(parts(), cache=False).prob(dict(gw150914), **hyper) / gw150914["prior"]
    gwpopulation.set_backend("jax")
    jax.config.update("jax_enable_x64", True)

    result = pr.reweight(repeated(**hyper), gw.from_gwpopulation(parts()), pr.Catalog({"A": gw150914}, prior="prior"))

    assert_weights(result, expected)


def test_likelihood_that_was_already_evaluated_is_reweighted(gw150914):
    hyper = POWER_LAW_PEAK | {"lamb": 2.7}

    def model():
        return Model([SinglePeakSmoothedMassDistribution(normalization_shape=GRID), PowerLawRedshift()], cache=False)

    expected = model().prob(dict(gw150914), **hyper) / gw150914["prior"]
    gwpopulation.set_backend("jax")
    jax.config.update("jax_enable_x64", True)
    likelihood = HyperparameterLikelihood([pd.DataFrame(gw150914)], model())
    assert np.isfinite(likelihood.log_likelihood_ratio(dict(hyper)))

    catalog = pr.Catalog({"A": gw150914}, prior="prior")
    result = pr.reweight(repeated(**hyper), gw.from_gwpopulation(likelihood), catalog)

    assert_weights(result, expected)


def test_interpolated_power_law_is_reweighted(gw150914, rng):
    nodes = {f"mass{i}": mass for i, mass in enumerate(np.geomspace(2, 100, 10))}
    fit = pd.DataFrame(POWER_LAW | nodes | {f"fmass{i}": rng.normal(size=4) for i in range(10)})
    expected = [
        Model([InterpolatedPowerlaw(nodes=10)], cache=False).prob(dict(gw150914), **draw) / gw150914["prior"]
        for draw in fit.to_dict("records")
    ]

    model = gw.from_gwpopulation([InterpolatedPowerlaw(nodes=10)])
    result = pr.reweight(fit, model, pr.Catalog({"A": gw150914}, prior="prior"))

    assert_weights(result, expected)


def test_independent_spins_are_converted_to_beta_shapes(rng):
    table = {"a_1": rng.uniform(size=500), "a_2": rng.uniform(size=500)}
    hyper, expected = {}, 1
    for i, spin in ((1, stats.beta(2, 5, scale=1.0)), (2, stats.beta(3, 2, scale=0.8))):
        hyper |= {f"mu_chi_{i}": spin.mean(), f"sigma_chi_{i}": spin.var(), f"amax_{i}": spin.support()[1]}
        expected = expected * spin.pdf(table[f"a_{i}"])

    model = gw.from_gwpopulation([independent_spin_magnitude_beta])
    result = pr.reweight(repeated(**hyper), model, pr.Catalog({"A": table}, prior=pr.FLAT))

    assert_weights(result, expected)


def spin_spline(rng):
    """A fit, and an event."""
    fit = {f"a{i}": np.full(4, x) for i, x in enumerate(np.linspace(0, 1, 5))}
    fit |= {f"fa{i}": rng.normal(size=4) for i in range(5)}
    return pd.DataFrame(fit), {"a_1": rng.random(300), "a_2": rng.random(300)}


@pytest.mark.parametrize("backend", ["numpy", "jax"])
def test_a_used_spline_is_reweighted_and_left_as_it_was(rng, backend):
    fit, table = spin_spline(rng)
    draws = fit.to_dict("records")
    expected = [SplineSpinMagnitudeIdentical()(table, **draw) for draw in draws]
    gwpopulation.set_backend(backend)
    jax.config.update("jax_enable_x64", False)
    model, other = Model([SplineSpinMagnitudeIdentical()]), spin_spline(rng)[1]
    before = model.prob(other, **draws[0])

    result = pr.reweight(fit, gw.from_gwpopulation(model), pr.Catalog({"A": table}, prior=pr.FLAT))

    assert_weights(result, expected, 1e-5)
    assert gwpopulation.backend.__backend__ == backend and not jax.config.jax_enable_x64
    assert_array_equal(model.models[0](other, **draws[0]), before)


def test_a_function_that_calls_a_part_is_reweighted(gw150914):
    masses = SinglePeakSmoothedMassDistribution(normalization_shape=GRID)

    def with_one_slope(dataset, alpha):
        return masses(dataset, **POWER_LAW_PEAK | {"alpha": alpha})

    expected = with_one_slope(gw150914, 2.0) / gw150914["prior"]
    catalog = pr.Catalog({"A": gw150914}, prior="prior")

    assert_weights(pr.reweight(repeated(alpha=2), gw.from_gwpopulation(with_one_slope), catalog), expected)


def test_a_spline_whose_nodes_move_is_refused(rng):
    fit, table = spin_spline(rng)
    fit[[f"a{i}" for i in range(5)]] *= np.linspace(1, 1.3, 4)[:, None]
    with pytest.raises(pr.InputError, match="own `prob` gives.*nodes"):
        pr.reweight(fit, gw.from_gwpopulation(SplineSpinMagnitudeIdentical()), pr.Catalog([table], prior=pr.FLAT))


def test_draws_that_gwpopulation_rejects_are_refused(gw150914):
    model = gw.from_gwpopulation(SinglePeakSmoothedMassDistribution(mmax=80, normalization_shape=GRID))
    with pytest.raises(pr.InputError, match="own `prob` fails.*mmax"):
        pr.reweight(repeated(**POWER_LAW_PEAK), model, pr.Catalog([gw150914], prior="prior"))


@pytest.mark.parametrize("verb", ["reweight", "fit"])
def test_a_model_that_depends_on_the_backend_is_refused(rng, verb):
    def two_faced(dataset, mu):
        return gaussian_chi_eff(dataset, mu, 0.2 if gwpopulation.backend.__backend__ == "jax" else 0.201)

    model = gw.from_gwpopulation(two_faced, hyperprior=lambda: numpyro.sample("mu", dist.Uniform(-0.3, 0.3)))
    call = partial(pr.reweight, repeated(mu=0.1)) if verb == "reweight" else pr.fit
    with pytest.raises(pr.InputError, match="own `prob` gives.*chi_eff = "):
        call(model, pr.Catalog([{"chi_eff": rng.uniform(-1, 1, 200)}], prior=pr.FLAT))


def test_a_models_own_prob_is_the_one_used(rng):
    class Tempered(Model):
        def prob(self, data, **kwargs):
            return super().prob(data, **kwargs) ** kwargs["power"]

    table, model = {"chi_eff": rng.uniform(-1, 1, 200)}, Tempered([gaussian_chi_eff])
    model.parameters["sigma_chi_eff"] = 0.2

    fit = repeated(mu_chi_eff=0.1, power=0.25)
    result = pr.reweight(fit, gw.from_gwpopulation(model), pr.Catalog({"A": table}, prior=pr.FLAT))

    assert_weights(result, stats.norm.pdf(table["chi_eff"], 0.1, 0.4))


def test_the_evidence_of_a_cosmo_model_is_gwpopulations_at_each_h0(rng):
    table = binaries(rng, 300)
    measured = {"mass_1_detector": table["mass_1"], "mass_ratio": table["mass_2"] / table["mass_1"]}
    measured["luminosity_distance"] = table["luminosity_distance"]
    masses = SinglePeakSmoothedMassDistribution(normalization_shape=GRID, cache=False)
    model = CosmoModel([masses, PowerLawRedshift(cosmo_model="FlatLambdaCDM")], cosmo_model="FlatLambdaCDM")
    model.parameters.update(POWER_LAW_PEAK, lamb=2.7)
    fit = repeated(Om0=0.3) | {"H0": np.array([40.0, 60, 80, 100])}
    # No part reads this column, so its Jacobian must stay out.
    catalog = pr.Catalog([measured | {"mass_2_detector": table["mass_2"]}], prior=pr.FLAT)

    result = pr.reweight(fit, gw.from_gwpopulation(model), catalog)

    expected = [np.log(model.prob(measured, H0=h0, Om0=0.3).mean()) for h0 in fit["H0"]]
    assert_allclose(sweep_stats(result)["log_evidence"].values.ravel(), expected, atol=1e-5)


def test_popsummary_holds_4200_events(rng):
    events = {f"GW{i:06}": {"chi_eff": rng.normal(0, 0.2, 20)} for i in range(4200)}
    result = pr.reweight(repeated(chi_eff_mean=0.05), normal_in(chi_eff=0.2), pr.Catalog(events, prior=pr.FLAT))

    gw.to_popsummary(result, "out.h5")

    written = PopulationResult("out.h5", verbose=False)
    assert list(written.get_metadata("events")) == list(events)
    samples = written.get_reweighted_event_samples()
    assert all(np.isin(drawn, event["chi_eff"]).all() for drawn, event in zip(samples, events.values(), strict=True))


def test_popsummary_holds_a_hyperparameter_of_10000_elements(rng):
    fit = {"chi_eff_mean": rng.normal(0, 0.05, 4), "bins": rng.normal(size=(4, 100, 100))}
    catalog = pr.Catalog({"A": {"chi_eff": rng.normal(0, 0.2, 200)}}, prior=pr.FLAT)

    gw.to_popsummary(pr.reweight(fit, normal_in(chi_eff=0.2), catalog), "out.h5")

    written = PopulationResult("out.h5", verbose=False)
    is_bin = [name.startswith("bins") for name in written.get_metadata("hyperparameters")]
    assert_array_equal(written.get_hyperparameter_samples()[:, is_bin], fit["bins"].reshape(4, -1))
