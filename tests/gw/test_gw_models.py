"""Reference values come from gwpopulation 1.4.0 or, where that has a coarse grid, from adaptive quadrature."""

import gwpopulation
import h5py
import jax
import numpy as np
import pandas as pd
import popsummary
import pytest
from bilby.hyper.model import Model
from gwpopulation.conversions import convert_to_beta_parameters
from gwpopulation.models import mass, redshift, spin
from helpers import few_samples, group, stats
from numpyro.infer import Predictive
from numpyro.infer.util import log_density
from scipy.integrate import cumulative_trapezoid
from scipy.stats import kstest

import numpyro_popreweight as pr
from numpyro_popreweight import gw

SET_A = {"alpha": 3.4, "mmin": 5.0, "mmax": 87.0, "lam": 0.04, "mpp": 34.0, "sigpp": 3.6, "delta_m": 4.8}
SET_B = {"alpha_1": 1.7, "alpha_2": 4.5, "break_mass": 36.0, "mmax": 300.0, "lam_0": 0.4, "lam_1": 0.55, "mpp_1": 9.8}
SET_B |= {"sigpp_1": 0.7, "mpp_2": 33.0, "sigpp_2": 4.0, "mlow_1": 5.0, "delta_m_1": 4.3}
OTHERS = {"beta": 1.1, "mu_chi": 0.25, "sigma_chi": 0.03, "xi_spin": 0.66, "sigma_spin": 1.5, "lamb": 2.9}
M1, Q = np.array([[7, 10, 35, 60, 90], [0.95, 0.8, 0.9, 0.5, 0.7]])
A1, A2, T1, T2, Z = np.array([[0.1, 0.3, 0.9], [0.2, 0.6, 0.05], [0.9, 0, -0.8], [0.5, 0.3, -0.2], [0.1, 0.5, 1.5]])


@pytest.fixture(autouse=True)
def float64():
    with jax.enable_x64(True):
        yield


def masses(m1, q, high=100.0, **changes):
    hyper = SET_A | changes
    return gw.PowerLawPeak(**hyper, high=high).log_prob(m1) + gw.MassRatio(1.1, m1, 5.0, hyper["delta_m"]).log_prob(q)


def both(fn):
    return fn.log_prob(A1) + fn.log_prob(A2)


def tilts(*hyper):
    return gw.CosTilt(*hyper).log_prob(T1) + gw.CosTilt(*hyper, given=T1).log_prob(T2)


@pytest.mark.parametrize(
    ("compute", "expected"),
    [
        (lambda: masses(M1, Q), [-0.025562, -1.318154, -3.817816, -8.391652, -125.212745]),
        (lambda: masses(M1, Q, delta_m=0.0), [-0.552347, -2.368353, -4.679128, -9.237513, -126.054493]),
        (
            lambda: gw.BrokenPowerLawTwoPeaks(**SET_B).log_prob(M1) + gw.MassRatio(1.2, M1, 3.5, 4.8).log_prob(Q),
            [-2.260153, -0.107882, -4.167691, -8.233264, -9.657779],
        ),
        (lambda: both(gw.BetaSpin(0.25, 0.03)), [1.728047, -0.359676, -3.968074]),
        (lambda: both(gw.TruncatedNormal(0.1, 0.3, 0, 1)), [1.441097, -0.114458, -2.072792]),
        (lambda: tilts(0.66, 1.5), [-1.053577, -1.253077, -1.694204]),
        (lambda: tilts(0.66, 1.5, 0.3), [-1.326434, -1.279094, -1.480354]),
        (lambda: gw.GaussianChiEff(0.06, 0.11).log_prob(np.array([0, 0.3, -0.2])), [1.139576, -1.091829, -1.505052]),
        (
            lambda: gw.EffectiveSpins(0.06, 0.11, 0.2, 0.15, 0.5).log_prob([[0, 0.2], [0.3, 0.5], [-0.2, 0.1]]),
            [2.307654, -0.425128, -0.464308],
        ),
        (lambda: gw.PowerLawRedshift(2.9).log_prob(Z), [-5.962506, -2.588886, -0.527295]),
        (lambda: gw.MadauDickinsonRedshift(2.7, 5.6, 1.9).log_prob(Z), [-5.288335, -1.996988, -0.374487]),
    ],
)
def test_reference_values(compute, expected):
    np.testing.assert_allclose(jax.jit(compute)(), expected, atol=2e-5)


@pytest.mark.parametrize(
    "make",
    [
        lambda: gw.PowerLaw(-1.0, 2.0, 50.0),
        lambda: gw.BrokenPowerLaw(1.0, -3.0, 10.0, 2.0, 50.0),
        lambda: gw.TruncatedNormal(1.5, 0.03, -1.0, 1.0),
        lambda: gw.PowerLawPeak(**SET_A),
        lambda: gw.PowerLawPeak(8.0, 2.0, 30.0, 0.05, 20.0, 10.0, 10.0),
        lambda: gw.BrokenPowerLawTwoPeaks(**SET_B),
        lambda: gw.MassRatio(1.1, 5.5, 5.0, 4.8),
        lambda: gw.MassRatio(-1.0, 40.0, 5.0, 4.8),
        lambda: gw.MassRatio(7.0, 9.0, 2.0, 10.0),
        lambda: gw.BetaSpin(0.25, 0.02, 0.9),
        lambda: gw.CosTilt(0.66, 0.4),
        lambda: gw.CosTilt(0.66, 0.4, 0.5, given=-0.2),
        lambda: gw.GaussianChiEff(0.06, 0.5),
        lambda: gw.PowerLawRedshift(-3.0, 10.0, "Planck18"),
        lambda: gw.MadauDickinsonRedshift(2.7, 5.6, 1.9),
    ],
)
def test_each_part_integrates_to_one_and_samples_its_own_density(make):
    low, high = float(make().low), float(make().high)
    grid = np.linspace(low, high, 200_001)
    log_prob, draws = jax.jit(lambda x: (make().log_prob(x), make().sample(jax.random.key(0), (20_000,))))(
        np.append(grid, [low - 0.01, high + 0.01])
    )
    cdf = cumulative_trapezoid(np.exp(log_prob[:-2]), grid, initial=0)
    assert cdf[-1] == pytest.approx(1, abs=1e-4) and (log_prob[-2:] == -np.inf).all()
    assert kstest(draws, lambda x: np.interp(x, grid, cdf)).pvalue > 1e-3


def test_effective_spins_sample_their_own_density():
    fn, axes = gw.EffectiveSpins(0.3, 0.5, 0.1, 0.3, 0.7), (np.linspace(-1, 1, 401), np.linspace(0, 1, 401))
    density, draws = (
        np.exp(jax.jit(fn.log_prob)(np.stack(np.meshgrid(*axes), -1))),
        jax.jit(fn.sample, static_argnums=1)(jax.random.key(0), (5000,)),
    )
    for axis, grid in enumerate(axes):
        cdf = cumulative_trapezoid(np.trapezoid(density, axes[1 - axis], axis=axis), grid, initial=0)
        assert (
            cdf[-1] == pytest.approx(1, abs=1e-4)
            and kstest(draws[:, axis], lambda x, g=grid, c=cdf: np.interp(x, g, c)).pvalue > 1e-3
        )


@few_samples
def test_gwtc4_samples_and_reweights_by_its_own_density():
    hyper = SET_B | OTHERS | {"mlow_2": 3.5, "delta_m_2": 4.8, "sigma_chi": 0.3, "mu_spin": 0.3}
    drawn = Predictive(gw.gwtc4_population, {name: np.full(40, x) for name, x in hyper.items()})(jax.random.key(0))
    table = {
        name: np.asarray(drawn[name])
        for name in ("mass_1", "mass_ratio", "a_1", "a_2", "cos_tilt_1", "cos_tilt_2", "redshift")
    }
    direct = jax.jit(jax.vmap(lambda row: log_density(gw.gwtc4_population, (), {}, hyper | row)[0]))(table)
    idata = pr.reweight(
        pd.DataFrame([hyper]), gw.gwtc4_population, pr.Catalog([table | {"lp": direct}], log_prior="lp")
    )
    np.testing.assert_allclose(pr.weights(idata)["0"], 1 / 40)


def peer_model():
    return Model([mass.SinglePeakSmoothedMassDistribution(), spin.iid_spin, redshift.PowerLawRedshift()], cache=False)


@pytest.fixture(scope="module")
def gwtc3(data):
    with h5py.File(data / "gwtc3_hyperposterior/all_samples_PLPP_GWTC3.h5") as file:
        draws = pd.DataFrame({name: x[:] for name, x in file.items()}).sample(32, random_state=0)
    catalog = pr.read_catalog(data / "gwtc3_pe/gwtc3_bbh_69x1000.nc", prior="prior")
    block, model = (
        {c: np.stack([catalog[name][c] for name in catalog], dtype=float) for c in catalog["GW150914"]},
        peer_model(),
    )
    ratios = np.array(
        [model.prob(block, **convert_to_beta_parameters(draw)[0]) / block["prior"] for draw in draws.to_dict("records")]
    )
    return draws, catalog, (ratios / ratios.sum(-1, keepdims=True)).mean(0), np.log(ratios.mean(-1))


@few_samples
@pytest.mark.parametrize("dtype", ["float64", "float32"])
def test_gwtc3_agrees_with_gwpopulation(gwtc3, dtype):
    draws, catalog, weights, log_evidence = gwtc3
    idata = pr.reweight(draws, gw.gwtc3_population, catalog, dtype=dtype)
    assert (abs(np.array(list(pr.weights(idata).values())) - weights).sum(1) / 2).max() < 0.001
    np.testing.assert_allclose(stats(idata)["log_evidence"][0], log_evidence, atol=0.02)


@few_samples
def test_a_gwpopulation_model_runs_unchanged(gwtc3):
    draws, catalog, weights, _ = gwtc3
    model = peer_model()
    with jax.enable_x64(False):
        idata = pr.reweight(draws, gw.from_gwpopulation(model), catalog)
    np.testing.assert_allclose(list(pr.weights(idata).values()), weights, rtol=1e-6, atol=1e-14)
    assert gwpopulation.backend.__backend__ == "numpy" and not jax.enable_x64.get_global()
    assert isinstance(
        model.prob(catalog["GW150914"], **convert_to_beta_parameters(draws.iloc[0].to_dict())[0]), np.ndarray
    )


@few_samples
def test_nuts_finds_its_own_start_on_gwtc3(gwtc3, data):
    found = gw.read_injections(data / "gwtc3_injections/o3_found_injections.h5")
    options = {"num_warmup": 5, "num_samples": 5, "num_chains": 1, "nuts_options": {"max_tree_depth": 3}}
    idata = pr.fit(gw.gwtc3_population, gwtc3[1], selection=found, **options)
    assert np.isfinite(group(idata, "sample_stats")["lp"]).all()
    pr.reweight(idata, gw.gwtc3_population, gwtc3[1])  # The fit's log Z and the sweep's agree, or this would raise.


def test_popsummary_reads_what_we_write(result, tmp_path):
    gw.to_popsummary(result, tmp_path / "result.h5")
    theirs = popsummary.popresult.PopulationResult(str(tmp_path / "result.h5"))
    np.testing.assert_array_equal(
        theirs.get_hyperparameter_samples(hyperparameters=["tau"]).ravel(), group(result, "posterior")["tau"][0]
    )
    np.testing.assert_array_equal(
        theirs.get_reweighted_event_samples(events=["B"], parameters=["theta"]).ravel(), group(result)["theta"][0, :, 1]
    )
