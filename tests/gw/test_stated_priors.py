"""What an event's file says about its prior and its rows is used, or refused."""

import json
from pathlib import Path

import bilby
import numpy as np
import pandas as pd
import pytest
from astropy import units
from astropy.cosmology import FlatLambdaCDM, LambdaCDM, Planck15, z_at_value
from gw_helpers import assert_weights, binaries, normal_in, repeated, write_pesummary
from helpers import few_samples
from numpy.testing import assert_allclose
from scipy import stats

import numpyro_popreweight as pr
from numpyro_popreweight import gw

PLANCK15_LAL = FlatLambdaCDM(67.9, 0.3065)
STANDARD_PRIORS = {
    "mass_1": "Uniform(minimum=1, maximum=300)",
    "mass_2": "Uniform(minimum=1, maximum=300)",
    "luminosity_distance": "PowerLaw(alpha=2, minimum=100, maximum=20000)",
    "a_1": "Uniform(minimum=0, maximum=0.99)",
    "a_2": "Uniform(minimum=0, maximum=0.99)",
    "tilt_1": "Sine(minimum=0, maximum=3.141592653589793)",
    "tilt_2": "Sine(minimum=0, maximum=3.141592653589793)",
}

pytestmark = few_samples


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def without(priors, *names):
    return {name: prior for name, prior in priors.items() if name not in names}


def redshift_and_slope(distance):
    """The redshift, and dL's derivative in it."""
    grid = np.linspace(0, 2, 4001)
    reach = PLANCK15_LAL.luminosity_distance(grid).value
    return np.interp(distance, reach, grid), np.interp(distance, reach, np.gradient(reach, grid))


def test_weights_in_an_event_file_are_applied(rng):
    table = binaries(rng)
    table["weights"] = stats.norm.pdf(table["mass_1"], 50, 3)
    pd.DataFrame(table).to_csv("A.csv", index=False)

    catalog = gw.read_events("A.csv", distance_prior="euclidean")
    result = pr.reweight(repeated(a_1_mean=0.3), normal_in(a_1=0.3), catalog)

    assert_weights(result, table["weights"] * stats.norm.pdf(table["a_1"], 0.3, 0.3))


@pytest.mark.parametrize("how", ["renamed", "symlinked"])
def test_explicit_distance_prior_outranks_a_stale_stored_one(rng, how):
    table, release = binaries(rng), Path("A_mixed_cosmo.h5")
    write_pesummary(release, table, STANDARD_PRIORS)
    write_pesummary("B.h5", binaries(rng), {})
    if how == "renamed":
        release.rename("A.h5")
    else:
        Path("A.h5").symlink_to(release)

    catalog = gw.read_events(["A.h5", "B.h5"], distance_prior="source_frame")
    result = pr.reweight(repeated(redshift_mean=0.6), normal_in(redshift=0.3), catalog)

    z, _ = redshift_and_slope(table["luminosity_distance"])
    prior = PLANCK15_LAL.differential_comoving_volume(z).value / (1 + z)
    assert_weights(result, stats.norm.pdf(z, 0.6, 0.3) / prior)


def test_stored_prior_uniform_in_source_frame_masses_is_used(rng):
    table = binaries(rng)
    z, slope = redshift_and_slope(table["luminosity_distance"])
    source = {f"mass_{i}_source": table[f"mass_{i}"] / (1 + z) for i in (1, 2)}
    priors = without(STANDARD_PRIORS, "mass_1", "mass_2") | dict.fromkeys(source, "Uniform(minimum=1, maximum=200)")
    write_pesummary("A.h5", table | source | {"redshift": z}, priors)

    fit = repeated(mass_1_mean=35, mass_2_mean=25, redshift_mean=0.6)
    result = pr.reweight(fit, normal_in(mass_1=15, mass_2=15, redshift=0.3), gw.read_events("A.h5"))

    masses = stats.norm.pdf(source["mass_1_source"], 35, 15) * stats.norm.pdf(source["mass_2_source"], 25, 15)
    assert_weights(result, masses * stats.norm.pdf(z, 0.6, 0.3) / (table["luminosity_distance"] ** 2 * slope))


@pytest.fixture
def slow_secondary(rng):
    """An event whose spins are draws from their stored prior, which has a_1 < 0.99 and a_2 < 0.05."""
    table = binaries(rng, 40_000)
    table["a_2"] = rng.uniform(0, 0.05, 40_000)
    write_pesummary("A.h5", table, STANDARD_PRIORS | {"a_2": "Uniform(minimum=0, maximum=0.05)"})
    return table


def test_unequal_stored_spin_limits_serve_a_model_of_magnitudes(slow_secondary):
    result = pr.reweight(repeated(a_1_mean=0.2), normal_in(a_1=0.2), gw.read_events("A.h5"))

    assert_weights(result, stats.norm.pdf(slow_secondary["a_1"], 0.2, 0.2))


def test_unequal_stored_spin_limits_serve_a_model_of_chi_eff(slow_secondary):
    result = pr.reweight(repeated(chi_eff_mean=0), normal_in(chi_eff=0.12), gw.read_events("A.h5"))

    # Draws from the prior say nothing, so reweighting must give back the population.
    aligned = [slow_secondary[f"mass_{i}"] * slow_secondary[f"a_{i}"] * slow_secondary[f"cos_tilt_{i}"] for i in (1, 2)]
    chi_eff = sum(aligned) / (slow_secondary["mass_1"] + slow_secondary["mass_2"])
    points = np.linspace(-0.3, 0.3, 13)
    assert_allclose((chi_eff < points[:, None]) @ pr.weights(result)["A"], stats.norm.cdf(points, 0, 0.12), atol=0.012)


def test_stored_prior_uniform_in_cos_tilt_is_isotropic(rng):
    table = binaries(rng)
    tilts = dict.fromkeys(["cos_tilt_1", "cos_tilt_2"], "Uniform(minimum=-1, maximum=1)")
    write_pesummary("A.h5", table, without(STANDARD_PRIORS, "tilt_1", "tilt_2") | tilts)

    result = pr.reweight(repeated(cos_tilt_1_mean=1), normal_in(cos_tilt_1=0.8), gw.read_events("A.h5"))

    assert_weights(result, stats.norm.pdf(table["cos_tilt_1"], 1, 0.8))


def read(table, priors, records=(), name="A.h5", **options):
    write_pesummary(name, table, priors, records)
    return gw.read_events({"A": name}, **options)


def log_prior(catalog, *parameters):
    return catalog.events["A"].prior.log_density(catalog["A"], parameters)


def assert_proportional(log_density, density, tolerance=1e-4):
    assert np.ptp(log_density - np.log(density)) < tolerance


def write_bilby(table, priors, form):
    """The priors as bilby itself describes them, in its own file or in PESummary's."""
    if form == "text":
        write_pesummary("A.h5", table, {name: repr(prior) for name, prior in priors.items()})
        return "A.h5"
    result = {"posterior": pd.DataFrame(table), "priors": bilby.core.prior.PriorDict(priors)._get_json_dict()}
    Path("A.json").write_text(json.dumps(result, cls=bilby.core.utils.BilbyJsonEncoder))
    return "A.json"


@pytest.mark.parametrize("form", ["text", "json"])
@pytest.mark.parametrize("own", ["WMAP9", FlatLambdaCDM(45, 0.7), FlatLambdaCDM(45, 0.7, Tcmb0=20, m_nu=[0, 0, 0.5])])
@pytest.mark.parametrize("kind", ["UniformSourceFrame", "UniformComovingVolume"])
def test_a_stored_prior_keeps_its_own_cosmology(rng, kind, own, form):
    table = binaries(rng)
    prior = getattr(bilby.gw.prior, kind)(100, 10_000, cosmology=own, name="luminosity_distance")

    catalog = gw.read_events(write_bilby(table, {"luminosity_distance": prior}, form))

    z, slope = redshift_and_slope(table["luminosity_distance"])
    assert_allclose(catalog["A"]["redshift"], z, rtol=1e-5)
    assert_proportional(log_prior(catalog, "redshift"), prior.prob(table["luminosity_distance"]) * slope, 1e-3)


def test_a_cosmology_in_the_text_of_older_files_is_read(rng):
    text = (
        'UniformSourceFrame(minimum=100.0, maximum=1e4, cosmology=FlatLambdaCDM(name="Planck15", H0=67.7 km / (Mpc s)'
        ", Om0=0.307, Tcmb0=2.725 K, Neff=3.05, m_nu=[0.   0.   0.06] eV, Ob0=0.0486), latex_label='$(d_L$', "
        'unit=Unit("Mpc"))'
    )
    own = read(binaries(rng), {"luminosity_distance": text}).events["A"].prior.own_cosmology
    assert own.luminosity_distance(3.0) == pytest.approx(Planck15.luminosity_distance(3).value / 1000, rel=2e-3)


def test_a_curved_cosmology_is_asked_about(rng):
    prior = bilby.gw.prior.UniformSourceFrame(100, 1e4, cosmology=LambdaCDM(70, 0.3, 0.5), name="luminosity_distance")
    path = write_bilby(binaries(rng), {"luminosity_distance": prior}, "json")
    with pytest.raises(pr.InputError, match="A.json.*flat.*distance_prior="):
        gw.read_events(path)
    assert gw.read_events(path, distance_prior="source_frame").events["A"].prior == gw.DefaultPrior("source_frame")


@pytest.mark.parametrize("in_components", [True, False])
@pytest.mark.parametrize("frame", ["", "_source"])
def test_stored_priors_in_chirp_mass_and_mass_ratio(rng, frame, in_components):
    own, kinds = FlatLambdaCDM(45, 0.7), bilby.gw.prior
    table = binaries(rng, 50)
    distance, q = table["luminosity_distance"], table["mass_2"] / table["mass_1"]
    stretch = 1 + z_at_value(own.luminosity_distance, distance * units.Mpc).value if frame else 1
    per_mass_1 = q**0.6 / (1 + q) ** 0.2 / stretch
    priors = {
        f"chirp_mass{frame}": (kinds.UniformInComponentsChirpMass if in_components else kinds.Uniform)(1, 200),
        "mass_ratio": (kinds.UniformInComponentsMassRatio if in_components else kinds.Uniform)(0.1, 1),
        "luminosity_distance": kinds.UniformSourceFrame(100, 1e4, cosmology=own, name="luminosity_distance"),
    }
    sampled = dict(zip(priors, (table["mass_1"] * per_mass_1, q, distance), strict=True))
    constraint = {f"mass_1{frame}": kinds.Constraint(1, 500)}

    catalog = gw.read_events(write_bilby(sampled, priors | constraint, "json"))

    assert_allclose(catalog["A"]["mass_1_detector"], table["mass_1"], rtol=1e-6)
    expected = per_mass_1 * np.prod([priors[name].prob(x) for name, x in sampled.items()], axis=0)
    assert_proportional(log_prior(catalog, "mass_1_detector", "mass_ratio", "luminosity_distance"), expected, 1e-3)


def test_source_frame_masses_under_an_unnamed_cosmology_are_asked_about(rng):
    table, own = binaries(rng), gw.Cosmology(45, 0.7)
    table["redshift"] = own.redshift(table["luminosity_distance"] / 1000)
    priors = without(STANDARD_PRIORS, "mass_1", "mass_2") | {f"mass_{i}_source": "Uniform()" for i in (1, 2)}
    with pytest.raises(pr.InputError, match="cosmology="):
        log_prior(read(table, priors), "mass_1", "mass_2")
    assert np.ptp(log_prior(read(table, priors, cosmology=own), "mass_1", "mass_2")) < 1e-9


@pytest.mark.parametrize(
    ("stored", "parameters"),
    [
        ({"mass_1": "LogUniform(minimum=1, maximum=300)"}, ["mass_1", "mass_2"]),
        ({"mass_2": "Constraint()", "mass_2_source": "Uniform()"}, ["mass_1", "mass_2"]),
        ({"mass_2": "Constraint()", "symmetric_mass_ratio": "Uniform()"}, ["mass_1", "mass_2"]),
        ({"a_2": "PowerLaw(alpha=2, minimum=0, maximum=0.99)"}, ["a_2"]),
        ({"a_2": "Uniform(minimum=0.2, maximum=0.99)"}, ["chi_eff"]),
        ({"a_2": "Uniform(0, 0.5)"}, ["chi_eff"]),
        ({"a_2": "0.0"}, ["chi_eff"]),
        ({"tilt_1": "Sine(minimum=0, maximum=1.57)"}, ["chi_eff"]),
        ({"tilt_1": "Uniform(minimum=0, maximum=np.pi)"}, ["cos_tilt_1"]),
        ({"chi_p": "Constraint(minimum=0, maximum=0.3)"}, ["chi_eff"]),
    ],
)
def test_an_unusual_factor_is_refused_only_where_it_is_modelled(rng, stored, parameters):
    catalog = read(binaries(rng), STANDARD_PRIORS | stored)
    with pytest.raises(pr.InputError, match=f"not a standard one.*{list(stored)[-1]} ~"):
        log_prior(catalog, *parameters)
    assert_proportional(log_prior(catalog, "luminosity_distance"), catalog["A"]["luminosity_distance"] ** 2)


@pytest.mark.parametrize("form", ["text", "json"])
@pytest.mark.parametrize("uniform", [True, False])
def test_aligned_spins_serve_chi_eff_alone(rng, uniform, form):
    table, priors = without(binaries(rng, 20_000), "a_1", "a_2", "cos_tilt_1", "cos_tilt_2"), {}
    evenly = stats.qmc.Halton(2, seed=0).random(20_000).T
    for name, limit, quantiles in zip(("chi_1", "chi_2"), (0.9, 0.4), evenly, strict=True):
        size = bilby.core.prior.Uniform(-limit if uniform else 0, limit)
        priors[name] = size if uniform else bilby.gw.prior.AlignedSpin(a_prior=size)
        table[name] = priors[name].rescale(quantiles)

    catalog = gw.read_events(write_bilby(table, priors, form), distance_prior="euclidean")

    # Draws from the prior say nothing, so dividing it out must give back any population.
    chi_eff, points = catalog["A"]["chi_eff"], np.linspace(-0.3, 0.3, 13)
    weights = stats.norm.pdf(chi_eff, 0, 0.15) / np.exp(log_prior(catalog, "chi_eff")) / 20_000
    assert_allclose((chi_eff < points[:, None]) @ weights, stats.norm.cdf(points, 0, 0.15), atol=0.01)
    with pytest.raises(pr.InputError, match="aligned.*'a_1'"):
        log_prior(catalog, "a_1")


@pytest.mark.parametrize(("scale", "limit"), [(0.05, 0.05), (1.01, 1.0)])
def test_a_spin_limit_in_doubt_is_asked_for_and_never_guessed(rng, scale, limit):
    table = binaries(rng)
    table["a_2"] *= scale
    catalog = read(table, {}, distance_prior="euclidean")
    assert np.ptp(log_prior(catalog, "a_1", "a_2")) == 0
    with pytest.raises(pr.InputError, match="a_2.*spin_max="):
        log_prior(catalog, "chi_eff")
    catalog = read(table, {}, distance_prior="euclidean", spin_max={"A": (0.99, limit)})
    expected = gw.chi_eff_prior(catalog["A"]["chi_eff"], catalog["A"]["mass_ratio"], (0.99, limit))
    assert_allclose(np.exp(log_prior(catalog, "chi_eff")), expected)


@pytest.mark.parametrize("spin_max", [0, 1.5, "0.5", (0.5, 0.5, 0.5), {"B": 0.5}])
def test_a_bad_spin_limit_is_refused(rng, spin_max):
    with pytest.raises(pr.InputError, match="spin_max="):
        read(binaries(rng), STANDARD_PRIORS, spin_max=spin_max)


@pytest.mark.parametrize(("power", "limits"), [(1, (0.89, 0.4)), (1 / 3, None)])
def test_draws_from_the_prior_give_its_spin_limits_if_they_are_uniform(rng, power, limits):
    draws = {f"priors/samples/a_{i}": limit * rng.random(5000) ** power for i, limit in ((1, 0.89), (2, 0.4))}
    assert read(binaries(rng), {}, draws, distance_prior="euclidean").events["A"].prior.spin_max == limits


COSMO = {"meta_data/meta_data/reweighting": [b"uniform_in_comoving_volume"]}
THINNED = {"meta_data/sampler/nsamples_before_reweighting": [5000]}


@pytest.mark.parametrize(
    ("name", "records", "expected"),
    [
        ("A.h5", {}, "euclidean"),
        ("A.h5", COSMO | THINNED, "source_frame"),
        ("A_cosmo.h5", THINNED, "source_frame"),
        ("A_nocosmo (1).h5", {}, "euclidean"),
        ("A_cosmo (1).h5", COSMO, "source_frame"),
        ("A_cosmo (1).h5", {}, None),
        ("A_nocosmo.h5", COSMO, None),
        ("A.h5", THINNED, None),
        ("A.h5", {"meta_data/meta_data/reweighting": [b"our_own"]}, None),
        ("A.h5", {"/history/command_line": [b"summarycombine --reweight_samples uniform_in_volume"]}, None),
    ],
)
def test_a_reweighted_file_never_gets_its_stale_prior(rng, name, records, expected):
    if expected is None:
        with pytest.raises(pr.InputError, match="stores PowerLaw.*distance_prior="):
            read(binaries(rng), STANDARD_PRIORS, records, name)
    catalog = read(binaries(rng), STANDARD_PRIORS, records, name, distance_prior=None if expected else "uniform")
    assert catalog.events["A"].prior.distance == (expected or "uniform")


def test_a_link_has_its_targets_prior(rng):
    write_pesummary("A_cosmo.h5", binaries(rng), STANDARD_PRIORS)
    for name in ("A.h5", "A_nocosmo.h5"):
        Path(name).symlink_to("A_cosmo.h5")
    assert gw.read_events("A.h5").events["A"].prior.distance == "source_frame"
    with pytest.raises(pr.InputError, match="'nocosmo'.*'cosmo'.*distance_prior="):
        gw.read_events("A_nocosmo.h5")


def test_the_record_is_read_from_pesummarys_json(data):
    tree = json.loads((data / "formats/pesummary/GW170608_metafile.json").read_text())
    tree["C01:SEOBNRv3"]["meta_data"]["meta_data"] = {"reweighting": "uniform_in_comoving_volume", "cosmology": "WMAP9"}
    Path("A.json").write_text(json.dumps(tree))
    prior = gw.read_events("A.json", label="C01:SEOBNRv3").events["A"].prior
    assert (prior.distance, prior.own_cosmology.name) == ("source_frame", "WMAP9")
    with pytest.raises(pr.InputError, match="distance_prior="):
        gw.read_events("A.json", label="C01:IMRPhenomPv2")


@pytest.mark.parametrize(
    ("columns", "cause"),
    [
        ({"mchirp": [20, 21], "q": [1.5, 2], "distance": [900, 950]}, "mass ratio is above one in 2 of 2"),
        ({"m1": [20, 21], "m2": [15, 22], "distance": [900, 950]}, "mass ratio is above one in 1 of 2"),
        ({"Heavy": [20, 21], "Light": [15, 16], "How far": [900, 950]}, "'Heavy', 'Light', 'How far'"),
        ({"m1": [20, 21], "mass_1_detector": [24, 25], "q": [1, 1], "dist": [900, 950]}, "'m1' and 'mass_1_det"),
    ],
)
def test_columns_that_are_unclear_are_refused(columns, cause):
    pd.DataFrame(columns).to_csv("A.csv", index=False)
    with pytest.raises(pr.InputError, match=f"A.csv.*{cause}"):
        gw.read_events("A.csv", distance_prior="euclidean")


def test_column_names_are_read_as_people_type_them(rng):
    table = pd.DataFrame(binaries(rng, 100))
    table.rename(columns=lambda name: name.replace("_", " ").title()).to_csv("A.csv", index=False)

    assert_allclose(gw.read_events("A.csv", distance_prior="euclidean")["A"]["mass_1_detector"], table["mass_1"])


@pytest.mark.parametrize("weights", ["importance", False])
def test_the_weights_can_be_named_or_turned_off(rng, weights):
    table = binaries(rng) | {"importance": rng.random(2000), "weights": rng.random(2000)}

    result = pr.reweight(repeated(a_1_mean=0.3), normal_in(a_1=0.3), read(table, STANDARD_PRIORS, weights=weights))

    assert_weights(result, table.get(weights, 1) * stats.norm.pdf(table["a_1"], 0.3, 0.3))
