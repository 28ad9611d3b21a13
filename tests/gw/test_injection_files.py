"""The detected fraction from each kind of injection file, and prior columns in either pair of masses."""

from functools import partial

import h5py
import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from gw_helpers import assert_weights, normal_in, repeated
from helpers import few_samples
from numpyro.infer.util import log_density
from scipy import stats
from test_gw_models import OTHERS, SET_A

import numpyro_popreweight as pr
from numpyro_popreweight import gw

pytestmark = few_samples


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def drawn_from():
    """The masses and redshifts that `injections` draws. Its detected fraction is the fraction that was found."""
    numpyro.sample("unused", dist.Uniform(0, 1))
    numpyro.sample("mass_1", dist.Uniform(30, 50))
    numpyro.sample("mass_2", dist.Uniform(10, 30))
    numpyro.sample("redshift", dist.Uniform(0.1, 1.1))


def injections(rng, size=20_000, aligned=False):
    """Columns in the O3 layout. The spins have the standard prior, or only its aligned components."""
    columns = {
        "mass1_source": rng.uniform(30, 50, size),
        "mass2_source": rng.uniform(10, 30, size),
        "redshift": rng.uniform(0.1, 1.1, size),
        "sampling_pdf": np.full(size, 1 / 20**2),
    }
    for i in (1, 2):
        magnitude, direction = rng.uniform(0, 1, size), rng.normal(size=(3, size))
        x, y, z = magnitude * direction / np.linalg.norm(direction, axis=0)
        columns |= {f"spin{i}z": z} if aligned else {f"spin{i}x": x, f"spin{i}y": y, f"spin{i}z": z}
        columns["sampling_pdf"] *= -np.log(np.abs(z)) / 2 if aligned else 1 / (4 * np.pi * magnitude**2)
    return columns


def write_o3(columns, attributes=()):
    with h5py.File("o3.h5", "w") as file:
        group = file.create_group("injections")
        group.attrs.update(dict(attributes), total_generated=len(columns["redshift"]))
        group.update(columns)


def detected_fraction(columns, model=drawn_from, **options):
    """ξ, as the factor by which these injections divide one event's likelihood."""
    write_o3(columns)
    event = {"mass_1": np.linspace(35, 45, 100), "mass_2": np.full(100, 20.0), "redshift": np.full(100, 0.5)}
    catalog = pr.Catalog({"A": event | {"chi_eff": np.zeros(100)}}, prior=pr.FLAT)
    with jax.enable_x64(True):
        selected, complete = (
            float(log_density(pr.marginalize(model, catalog, selection=selection), (), {}, {"unused": 0.5})[0])
            for selection in (gw.read_injections("o3.h5", **options), lambda hyper: 0.0)
        )
    return np.exp(complete - selected)


def test_injections_with_only_aligned_spins_serve_a_model_without_spins(rng):
    columns = injections(rng, aligned=True)
    found = columns["redshift"] < 0.4

    fraction = detected_fraction(columns | {"ifar_gstlal": np.where(found, 100, 0.01)})

    assert fraction == pytest.approx(found.mean(), rel=0.02)


def test_injections_with_only_snrs_are_found_by_the_snr_threshold(rng):
    columns = injections(rng)
    snr = 4 / columns["redshift"]

    fraction = detected_fraction(columns | {"optimal_snr_net": snr}, snr_threshold=9)

    assert fraction == pytest.approx(np.mean(snr > 9), rel=0.02)


def test_search_with_a_column_that_ends_in_ifar_counts(rng):
    columns = injections(rng)
    near, heavy = columns["redshift"] < 0.4, columns["mass1_source"] > 45
    searches = {"gstlal_ifar": np.where(near, 100, 0.01), "mbta_far": np.where(heavy, 0.01, 100)}

    assert detected_fraction(columns | searches) == pytest.approx(np.mean(near | heavy), rel=0.02)


def test_aligned_spins_of_another_density_serve_a_model_of_chi_eff(rng):
    """With zeros in the columns of the other components, as some files have."""
    columns = injections(rng, 100_000, aligned=True) | {"sampling_pdf": np.full(100_000, 1 / 20**2 / 4)}
    for i in (1, 2):
        columns |= {f"spin{i}z": rng.uniform(-1, 1, 100_000)} | {f"spin{i}{x}": np.zeros(100_000) for x in "xy"}
    heavy, light = columns["mass1_source"], columns["mass2_source"]
    found = heavy * columns["spin1z"] + light * columns["spin2z"] > 0.1 * (heavy + light)

    def population():
        drawn_from()
        numpyro.sample("chi_eff", dist.Normal(0, 0.2))

    fraction = detected_fraction(columns | {"far": np.where(found, 0, np.inf)}, population)

    assert fraction == pytest.approx(stats.norm.sf(0.1, 0, 0.2), rel=0.03)


def count_found(rng, columns, attributes=(), **options):
    """Of four injections. A search that is always there finds the first."""
    write_o3(injections(rng, 4) | {"far_mbta": [0, 9, 9, 9]} | columns, attributes)
    return len(gw.read_injections("o3.h5", **options))


@pytest.mark.parametrize("name", ["far", "FAR_cwb", "o4a_cwb-bbh_far", "cwb_far_yr", "cwbFAR", "false_alarm_rate"])
def test_a_rate_counts_by_any_usual_name(rng, name):
    assert count_found(rng, {name: [9, 0.1, np.nan, np.inf]}) == 2


@pytest.mark.parametrize("name", ["ifar", "IFAR_cwb", "o3_ifar_cwb", "cwbIFAR", "cwb_iFAR", "inverse_far_cwb"])
def test_an_inverse_rate_counts_by_any_usual_name(rng, name):
    assert count_found(rng, {name: [0, 10, np.nan, 0.1]}) == 2
    assert count_found(rng, {name: [0, 0, 0, 0]}) == 1


@pytest.mark.parametrize("name", ["far_cwb_hz", "log10_far_cwb", "ifar_days", "cwbfar"])
def test_a_rate_of_unclear_meaning_is_asked_about(rng, name):
    with pytest.raises(pr.InputError, match=f"{name}.*searches="):
        count_found(rng, {name: [0.1] * 4})
    assert count_found(rng, {name: [0.1] * 4}, searches=["far_mbta"]) == 1


def test_a_search_that_cannot_be_read_is_refused(rng):
    with pytest.raises(pr.InputError, match="search 'cwb'"):
        count_found(rng, {"cwb_rho": [9] * 4}, {"searches": ["mbta", "cwb"]})
    with pytest.raises(pr.InputError, match="'far_cwb' is negative"):
        count_found(rng, {"far_cwb": [0.1, -1, -1, -1]})


def test_one_of_several_snrs_must_be_chosen(rng):
    write_o3(injections(rng, 3) | {"optimal_snr_net": [5, 11, 12], "observed_snr_net": [5, 9, 12], "snr_H1": [1, 1, 1]})
    with pytest.raises(pr.InputError, match="several network SNRs.*searches="):
        gw.read_injections("o3.h5")
    assert len(gw.read_injections("o3.h5", searches=["observed_snr_net"])) == 1


def uniform_in_components(rng, size):
    """Rows with both mass_2 and mass_ratio, and their density in each of the two pairs."""
    mass_2, mass_1 = np.sort(rng.uniform(5, 100, (2, size)), axis=0)
    table = {"mass_1": mass_1, "mass_2": mass_2, "mass_ratio": mass_2 / mass_1, "redshift": rng.uniform(0, 2.3, size)}
    table |= {f"a_{i}": rng.random(size) for i in (1, 2)} | {f"cos_tilt_{i}": rng.uniform(-1, 1, size) for i in (1, 2)}
    density = np.full(size, 2 / 95**2 / 2.3 / 4)
    return table, {"mass_2": density, "mass_ratio": density * mass_1}


def write_flat(table):
    with h5py.File("flat.h5", "w") as file:
        file.update({name + "_source" * (name in ("mass_1", "mass_2")): x for name, x in table.items()})
        file["total"] = len(table["prior"])
    return "flat.h5"


def test_a_flat_file_with_searches_is_asked_about(rng):
    table, densities = uniform_in_components(rng, 3)
    path = write_flat(table | {"prior": densities["mass_ratio"], "far_cwb": [0.1, 0.5, np.inf]})
    with pytest.raises(pr.InputError, match="far_cwb.*searches="):
        gw.read_injections(path)
    assert [len(gw.read_injections(path, searches=x)) for x in ([], ["far_cwb"])] == [3, 2]


@pytest.mark.parametrize("stated", ["mass_2", "mass_ratio"])
def test_a_prior_column_in_either_pair_of_masses_serves_the_built_in_model(rng, stated):
    table, densities = uniform_in_components(rng, 2000)
    table["prior"], hyper = densities[stated], SET_A | OTHERS
    prior = gw.PriorColumn("prior", masses=("mass_1", stated))
    with jax.enable_x64(True), numpyro.validation_enabled(False):
        joint = jax.jit(jax.vmap(lambda row: log_density(gw.gwtc3_population, (), {}, hyper | row)[0]))(table)

    result = pr.reweight(repeated(**hyper), gw.gwtc3_population, pr.Catalog({"A": table}, prior=prior))

    assert_weights(result, np.exp(np.asarray(joint)) / densities["mass_ratio"])
    # With the event's own rows as injections, of which all were found, its evidence and ξ are the same sum.
    flat = gw.read_injections(write_flat(table), prior_masses=("mass_1", stated))
    plain = pr.Catalog({"A": table | {"prior": densities["mass_ratio"]}}, prior="prior")

    def log_ratio(model, hyper):
        sites = log_density(model, (), {}, hyper)[1]
        return sites["log_evidence"]["value"][0] - sites["log_selection"]["value"]

    for selection in (pr.Injections(table, total=2000, prior=prior), flat):
        model = pr.marginalize(gw.gwtc3_population, plain, selection=selection)
        assert abs(jax.jit(partial(log_ratio, model))(hyper)) < 1e-3


@pytest.mark.parametrize("stated", ["mass_2", "mass_ratio"])
def test_a_prior_column_in_either_pair_of_masses_serves_a_model_of_components(rng, stated):
    table, densities = uniform_in_components(rng, 2000)
    prior = gw.PriorColumn("ln_prior", masses=("mass_1", stated), log=True)
    catalog = pr.Catalog({"A": table | {"ln_prior": np.log(densities[stated])}}, prior=prior)

    result = pr.reweight(repeated(mass_1_mean=50, mass_2_mean=30), normal_in(mass_1=20, mass_2=20), catalog)

    assert_weights(result, stats.norm.pdf(table["mass_1"], 50, 20) * stats.norm.pdf(table["mass_2"], 30, 20))
    with pytest.raises(pr.InputError, match="pair of masses"):
        pr.reweight(repeated(mass_1_mean=50), normal_in(mass_1=20), catalog)
