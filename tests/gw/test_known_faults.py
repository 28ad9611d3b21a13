"""Faults that were reported against other tools."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from helpers import few_samples, group, stats
from numpyro.infer.util import log_density
from test_gw_files import log_prior, write_dat
from test_gw_models import OTHERS, SET_A, Z, masses

import numpyro_popreweight as pr
from numpyro_popreweight import gw

pytestmark = few_samples
GIVEN = pr.Density(lambda event, hyper: jnp.log(event["w"]), hyperprior=lambda: numpyro.sample("unused", dist.Normal()))


@pytest.fixture(autouse=True)
def float64():
    with jax.enable_x64(True):
        yield


def test_the_mass_ratios_norm_is_sound_low_in_the_taper():
    m1, q = np.meshgrid(np.linspace(4.9, 10, 2000), [0.5, 0.9, 0.999])
    log_p = jax.jit(masses)(m1, q)
    assert (log_p < np.inf).all() and (log_p[q * m1 < 5] == -np.inf).all() and np.isfinite(log_p[q * m1 > 5]).all()
    grid = np.linspace(0.9, 1, 20_001)
    assert np.trapezoid(np.exp(jax.jit(gw.MassRatio(1.1, 5.5, 5.0, 4.8).log_prob)(grid)), grid) == pytest.approx(
        1, abs=1e-4
    )


def test_nothing_is_cached_between_data_sets():
    fn, expected = gw.PowerLawRedshift(2.9), np.array([-5.962506, -2.588886, -0.527295])
    np.testing.assert_allclose([fn.log_prob(Z), fn.log_prob(Z[::-1])], [expected, expected[::-1]], atol=1e-5)


def test_the_bivariate_widths_are_not_swapped():
    log_p = jax.jit(gw.EffectiveSpins(0.06, 0.11, 0.2, 0.15, 0).log_prob)(
        np.array([[0.06, 0.2], [0.17, 0.2], [0.06, 0.35]])
    )
    np.testing.assert_allclose(log_p, 2.3622 - np.array([0, 0.5, 0.5]), atol=1e-4)


def test_the_overall_mass_limit_has_effect():
    at = jax.jit(lambda high: masses(120.0, 0.9, high, mpp=110.0, sigpp=10.0))
    assert at(200.0) == pytest.approx(-5.4727, abs=5e-4) and at(100.0) == -np.inf


def test_events_are_not_cut_to_the_shortest():
    catalog = pr.Catalog([{"w": [1.0, 3]}, {"w": [2.0] * 5}], prior=pr.FLAT)
    found = stats(pr.reweight({"unused": np.zeros(500)}, GIVEN, catalog)).sel(chain=0)
    np.testing.assert_allclose([np.exp(found["log_evidence"][0]), found["ess"][0]], [[2, 2], [1.6, 5]])
    assert [set(x) for x in found["index"].values.T] == [{0, 1}, {0, 1, 2, 3, 4}]
    sites = log_density(pr.marginalize(GIVEN, catalog), (), {}, {"unused": 0.0})[1]
    assert sites["log_likelihood_variance"]["value"] == pytest.approx(0.125)


def test_no_column_name_is_assumed(rng):
    model = pr.Density(lambda event, hyper: dist.Normal(hyper["mu"]).log_prob(event["x"]))
    catalog = pr.Catalog([{"x": rng.normal(size=500), "prior": np.ones(500)}] * 3, prior="prior")
    found = pr.Injections({"x": rng.uniform(-5, 5, 500), "prior": np.full(500, 0.1)}, total=500, prior="prior")
    idata = pr.reweight({"mu": rng.normal(0, 0.1, 100)}, model, catalog)
    assert pr.diagnose(idata)["ok"].all()
    assert 0.1 < pr.predictive_check(idata, model, catalog, selection=found).p_value(np.mean, "x") < 0.9


@pytest.mark.parametrize("order", ["ab", "ba"])
def test_each_event_has_its_own_distance_prior(order, tmp_path):
    files = [write_dat(tmp_path / f"{name}.dat") for name in order]
    catalog = gw.read_events(files, distance_prior={"a": "euclidean", "b": "source_frame"})
    rises = [np.diff(log_prior(catalog, name, ["mass_1", "mass_ratio", "redshift"])).item() for name in "ab"]
    np.testing.assert_allclose(rises, [4.573212, 3.095557], atol=1e-5)


def test_the_cosmology_reaches_conversion_prior_and_population(tmp_path):
    def model(cosmology=None):
        numpyro.sample("redshift", gw.PowerLawRedshift(numpyro.sample("lamb", dist.Normal()), cosmology=cosmology))

    path = write_dat(tmp_path / "e.dat")
    standard = gw.read_events(path, distance_prior="source_frame")
    np.testing.assert_allclose([standard["e"]["redshift"][1], standard["e"]["mass_1"][1]], [0.5, 30], rtol=1e-6)
    other = gw.read_events({"f": path}, distance_prior="source_frame", cosmology=gw.Cosmology(80, 0.2, "test"))
    assert other["f"]["redshift"][1] > 0.54
    idata = pr.reweight({"lamb": [0.0]}, model, other)
    np.testing.assert_allclose(pr.weights(idata)["f"], 0.5)  # With no evolution the population is the prior.
    assert "name='test'" in group(idata, "reweighting").attrs["prior"]
    with pytest.raises(pr.InputError, match="differ in their cosmology"):
        pr.reweight({"lamb": [0.0]}, model, pr.Catalog.concat([standard, other]))


def test_samples_outside_the_support_do_not_break_gradients():
    table = {name: np.full(4, 0.4) for name in ("a_1", "a_2", "cos_tilt_1", "cos_tilt_2", "redshift")}
    table |= {"mass_1": np.array([3, 10, 35, 150.0]), "mass_ratio": np.full(4, 0.9)}
    catalog, found, hyper = (
        pr.Catalog([table], prior=pr.FLAT),
        pr.Injections(table, total=10, prior=pr.FLAT),
        SET_A | OTHERS,
    )
    weights = pr.weights(pr.reweight({name: [x] for name, x in hyper.items()}, gw.gwtc3_population, catalog))["0"]
    assert weights[0] == weights[3] == 0 and weights[1:3].all()
    model = pr.marginalize(gw.gwtc3_population, catalog, selection=found)
    at = jax.jit(jax.value_and_grad(lambda hyper: log_density(model, (), {}, hyper)[1]["log_evidence"]["value"][0]))
    for name, slope in at(hyper)[1].items():
        above, below = (at(hyper | {name: hyper[name] + step})[0] for step in (1e-6, -1e-6))
        assert float(slope) == pytest.approx(float(above - below) / 2e-6, rel=1e-4, abs=1e-7)


def test_the_mass_jacobians():
    table = {
        "mass_1": np.array([30.0]),
        "mass_2": np.array([15.0]),
        "mass_ratio": np.array([0.5]),
        "redshift": np.zeros(1),
    }
    table["chirp_mass"] = 450**0.6 / 45**0.2 + np.zeros(1)
    to_components = {
        ("mass_1", "mass_2"): (1, lambda x: x),
        ("mass_1", "mass_ratio"): (30, lambda x: x[0] * jnp.array([1, x[1]])),
        ("mass_ratio", "mass_2"): (60, lambda x: x[1] * jnp.array([1 / x[0], 1])),
        ("chirp_mass", "mass_ratio"): (
            49.3126,
            lambda x: x[0] * (1 + x[1]) ** 0.2 / x[1] ** 0.6 * jnp.array([1, x[1]]),
        ),
    }
    for pair, (expected, convert) in to_components.items():
        jacobian = abs(np.linalg.det(jax.jacfwd(convert)(np.concatenate([table[name] for name in pair]))))
        np.testing.assert_allclose(
            [np.exp(gw.DefaultPrior("euclidean").log_density(table, pair)[0]), jacobian], expected, rtol=1e-5
        )


def test_the_weights_are_the_same_in_any_mass_coordinates(tmp_path):
    catalog = gw.read_events(write_dat(tmp_path / "e.dat", mass_1=[20, 70]), distance_prior="euclidean")
    in_components = pr.Density(lambda e, h: -e["mass_1"] / 9 - e["mass_2"] / 7, parameters=["mass_1", "mass_2"])
    in_ratio = pr.Density(
        lambda e, h: in_components.log_density(e, h) + jnp.log(e["mass_1"]), parameters=["mass_1", "mass_ratio"]
    )
    np.testing.assert_allclose(
        *(pr.weights(pr.reweight({"unused": [0]}, model, catalog))["e"] for model in (in_components, in_ratio))
    )


def test_sample_weights_are_neither_a_parameter_nor_ignored():
    catalog = pr.Catalog(
        [{"x": [0.1, 1, 2], "weights": [0.5, 0.25, 0.25]}], prior={"x": dist.Normal()}, weights="weights"
    )
    idata = pr.reweight({"unused": [0]}, lambda: numpyro.sample("x", dist.Normal()), catalog)
    np.testing.assert_allclose(pr.weights(idata)["0"], [0.5, 0.25, 0.25])
    assert list(group(idata)) == ["x"]


@pytest.mark.parametrize("validation", [True, False])
@pytest.mark.parametrize("no_jit", [True, False])
def test_no_weight_outside_the_support(validation, no_jit):
    with numpyro.validation_enabled(validation), jax.disable_jit(no_jit):
        idata = pr.reweight(
            {"unused": [0]},
            lambda: numpyro.sample("x", dist.Uniform(0.5, 1)),
            pr.Catalog([{"x": [0.7, 2]}], prior=pr.FLAT),
        )
    assert pr.weights(idata)["0"].tolist() == [1, 0]


@pytest.mark.parametrize("double", [True, False])
def test_a_truncated_normal_far_in_its_tail(double):
    with jax.enable_x64(double):
        assert jax.jit(gw.TruncatedNormal(1.5, 0.01, -1, 1).log_prob)(0.99) == pytest.approx(-41.9824, abs=1e-3)
