import json
import sys

import h5py
import numpy as np
import pandas as pd
import pytest
from astropy import cosmology as astropy
from helpers import few_samples
from scipy import stats

import numpyro_popreweight as pr
from numpyro_popreweight import gw
from numpyro_popreweight.gw.cosmology import as_cosmology

SEVEN = ["mass_1", "mass_ratio", "redshift", "a_1", "a_2", "cos_tilt_1", "cos_tilt_2"]
SAMPLES = {"mass_1": [33.0, 45.0], "mass_2": [16.5, 22.5], "luminosity_distance": [474.306, 2914.004]}
SAMPLES |= {"a_1": [0.1, 0.5], "a_2": [0.3, 0.2], "tilt_1": [0.5, 2.0], "tilt_2": [1.0, 1.5]}


def log_prior(catalog, name, parameters):
    return catalog.events[name].prior.log_density(catalog[name], parameters)


def write_dat(path, **columns):
    pd.DataFrame(SAMPLES | columns).to_csv(path, sep="\t", index=False)
    return path


def write_bilby(path, **priors):
    described = {name: {"__name__": kind, "kwargs": arguments} for name, (kind, arguments) in priors.items()}
    path.write_text(json.dumps({"posterior": {"__dataframe__": True, "content": SAMPLES}, "priors": described}))
    return path


def write_pesummary(path, labels=("C01:Mixed",), **priors):
    with h5py.File(path, "w") as file:
        file["version/pesummary"] = [b"1"]
        for label in labels:
            file[f"{label}/posterior_samples"] = pd.DataFrame(SAMPLES).to_records(index=False)
            file.update({f"{label}/priors/analytic/{name}": [text.encode()] for name, text in priors.items()})
    return path


def test_distances_agree_with_astropy():
    ours, z = as_cosmology("Planck15"), np.array([0.001, 0.3, 2, 15])
    np.testing.assert_allclose(
        ours.luminosity_distance(z), astropy.Planck15.luminosity_distance(z).to_value("Gpc"), rtol=1e-7
    )
    np.testing.assert_allclose(ours.redshift(ours.luminosity_distance(z)), z, rtol=1e-7)
    np.testing.assert_allclose(
        ours.volume_per_redshift(z),
        4 * np.pi * astropy.Planck15.differential_comoving_volume(z).to_value("Gpc3/sr"),
        rtol=1e-6,
    )


def test_the_induced_prior_on_chi_eff():
    chi_eff, q = [0, 0.1, 0.3, -0.6, 0.9, 1], [1, 0.8, 0.5, 0.2, 0.8, 1]
    np.testing.assert_allclose(
        gw.chi_eff_prior(chi_eff, q, 1), [2, 1.524027, 0.6758995, 0.1997112, 0.0007605752, 0], rtol=1e-6
    )
    assert gw.chi_eff_prior(0.1, 0.8) == pytest.approx(1.534793)


@pytest.mark.parametrize(
    ("write", "distance", "masses"),
    [
        (
            lambda d: write_bilby(d / "e.json", luminosity_distance=("PowerLaw", {"alpha": 2})),
            "euclidean",
            "components",
        ),
        (
            lambda d: write_bilby(
                d / "e.json",
                luminosity_distance=("UniformComovingVolume", {}),
                chirp_mass=("Uniform", {}),
                mass_ratio=("Uniform", {}),
            ),
            "comoving_volume",
            "chirp_mass",
        ),
        (
            lambda d: write_pesummary(
                d / "e.h5",
                luminosity_distance="bilby.gw.prior.UniformSourceFrame(minimum=100.0, maximum=5000.0)",
                chirp_mass="bilby.gw.prior.UniformInComponentsChirpMass(minimum=5)",
                mass_ratio="bilby.gw.prior.UniformInComponentsMassRatio(minimum=0.05)",
                mass_1="Constraint(minimum=1)",
            ),
            "source_frame",
            "components",
        ),
        (
            lambda d: write_pesummary(d / "e_cosmo.h5", luminosity_distance="PowerLaw(alpha=2, minimum=1)"),
            "source_frame",
            "components",
        ),
        (lambda d: write_pesummary(d / "e_nocosmo.h5"), "euclidean", "components"),
    ],
)
def test_a_file_that_settles_its_prior(write, distance, masses, tmp_path):
    catalog = gw.read_events({"e": write(tmp_path)})
    assert catalog.events["e"].prior == gw.DefaultPrior(distance, masses)
    np.testing.assert_allclose(catalog["e"]["mass_1"], 30, rtol=1e-6)
    np.testing.assert_allclose(catalog["e"]["cos_tilt_1"], np.cos(SAMPLES["tilt_1"]))


def test_what_a_file_does_not_settle_is_asked_for(tmp_path):
    with pytest.raises(pr.InputError, match="e.dat.*distance_prior="):
        gw.read_events(write_dat(tmp_path / "e.dat"))
    path = write_pesummary(tmp_path / "e_nocosmo.h5", labels=("one", "two"))
    with pytest.raises(pr.InputError, match="'one', 'two'.*label="):
        gw.read_events(path)
    with pytest.warns(pr.ReweightingWarning, match="'e_nocosmo' too.*mapping by event"):
        overruled = gw.read_events(tmp_path, label=["three", "two"], distance_prior="source_frame")
    assert [event.prior.distance for event in overruled.events.values()] == ["source_frame"] * 2
    mixed = gw.read_events(tmp_path, label=["three", "two"], distance_prior={"e": "source_frame"})
    assert [event.prior.distance for event in mixed.events.values()] == ["source_frame", "euclidean"]


def test_only_the_modelled_factors_are_divided_out(tmp_path):
    catalog = gw.read_events(write_dat(tmp_path / "e.dat"), distance_prior="euclidean")
    base, table = log_prior(catalog, "e", SEVEN[:3]), catalog["e"]
    np.testing.assert_allclose(base, [3.721150, 8.294362], atol=1e-5)
    np.testing.assert_allclose(
        np.exp(log_prior(catalog, "e", [*SEVEN[:3], "chi_eff"]) - base), gw.chi_eff_prior(table["chi_eff"], 0.5)
    )
    np.testing.assert_allclose(np.exp(log_prior(catalog, "e", SEVEN[:2])), 30 * np.array([1.1, 1.5]) ** 2, rtol=1e-5)
    sampled = np.exp(log_prior(catalog, "e", ["mass_1_detector", "mass_2_detector", "luminosity_distance"]))
    assert sampled[1] / sampled[0] == pytest.approx((2914.004 / 474.306) ** 2)
    for parameters in (["mass_1"], ["chi_p"], ["chi_eff", "a_1"], ["mass_1", "mass_2", "mass_ratio"]):
        with pytest.raises(pr.InputError, match="cannot be given"):
            log_prior(catalog, "e", parameters)


def test_the_real_files_of_one_event_agree(data):
    folder = data / "formats"
    files = {"release": folder / "gwtc1/GW170608_GWTC-1.hdf5", "dat": folder / "pesummary/GW170608_pesummary.dat"}
    files |= {kind: folder / f"pesummary/GW170608_metafile.{kind}" for kind in ("h5", "json")}
    catalog = gw.read_events(
        files, label=["C01:IMRPhenomPv2", "IMRPhenomPv2_posterior"], distance_prior="euclidean", cosmology="Planck15"
    )
    stored = pd.read_csv(files["dat"], sep="\t")
    for kind in ("dat", "h5", "json"):
        for ours, theirs in (
            ("mass_1", "mass_1_source"),
            ("mass_2", "mass_2_source"),
            ("redshift",) * 2,
            ("chi_eff",) * 2,
        ):
            np.testing.assert_allclose(catalog[kind][ours], stored[theirs], rtol=1e-4)
    assert np.isin(catalog["dat"]["mass_1"].round(9), catalog["release"]["mass_1"].round(9)).all()
    assert len(gw.read_events(files["release"])["GW170608_GWTC-1"]["a_1"]) == 6448


def test_a_real_bilby_result_with_fixed_spins(data):
    catalog = gw.read_events(data / "formats/bilby/example_result.json")
    assert catalog.events["example_result"].prior == gw.DefaultPrior("uniform", spin_max=None)
    with pytest.raises(pr.InputError, match="fixed"):
        log_prior(catalog, "example_result", SEVEN)


def test_the_formula_reproduces_the_published_prior_column(data):
    table = pr.read_catalog(data / "gwtc3_pe/gwtc3_bbh_69x1000.nc", prior="prior")["GW190521"]
    assert (
        np.std(gw.DefaultPrior("euclidean", cosmology="Planck15").log_density(table, SEVEN) - np.log(table["prior"]))
        < 1e-3
    )


def injection_file(path, layout, rng, size=40_000):
    """Uniform in the masses, redshift and spin magnitudes, and isotropic. Those with z < 0.5 are found."""
    m2, m1 = np.sort(rng.uniform(10, 50, (2, size)), axis=0)
    z, a, tilt, phi = (
        rng.random(size),
        rng.random((2, size)),
        np.arccos(rng.uniform(-1, 1, (2, size))),
        rng.uniform(0, 2 * np.pi, (2, size)),
    )
    far, columns = np.where(z < 0.5, 0.1, 10), {"mass1_source": m1, "mass2_source": m2, "redshift": z}
    vectors = a * np.array([np.sin(tilt) * np.cos(phi), np.sin(tilt) * np.sin(phi), np.cos(tilt)])
    cartesian = {f"spin{i + 1}{axis}": vectors[k, i] for i in (0, 1) for k, axis in enumerate("xyz")}
    polar = {
        f"spin{i + 1}_{name}": x[i]
        for i in (0, 1)
        for name, x in (("magnitude", a), ("polar_angle", tilt), ("azimuthal_angle", phi))
    }
    density, joint = 1 / 800 / (4 * np.pi * a**2).prod(0), "lnpdraw_mass1_source_mass2_source_redshift_"
    if layout == "o3":
        columns |= cartesian | {"sampling_pdf": density, "ifar_gstlal": 1 / far, "ifar_cwb": 0 * far}
    elif layout == "o1 to o3":
        early = rng.random(size) < 0.5
        columns |= cartesian | {
            "sampling_pdf": 2 * density,
            "mixture_weight": np.full(size, 2),
            "far_mbta": np.where(early, 0, far),
        }
        columns |= {"name": np.where(early, b"o2", b"o3"), "optimal_snr_net": np.where(early, 5 / z, 99)}
    elif layout == "o4 cartesian":
        columns |= cartesian | {
            joint + "_".join(cartesian): np.log(3 * density),
            "weights": np.full(size, 3),
            "o4a_gstlal_far": np.where(z < 0.2, far, 9),
        }
        columns["semianalytic_observed_phase_maximized_snr_net"] = np.where(z < 0.2, 0, 5 / z)
    elif layout == "o4 polar":
        columns |= polar | {joint + "_".join(polar): np.log((np.sin(tilt) / 4 / np.pi).prod(0) / 800), "far_cwb": far}
    else:
        factors = {"mass1_source": (m1 - 10) / 800, "mass2_source_GIVEN_mass1_source": 1 / (m1 - 10), "z": z**0}
        factors |= {
            f"spin{i + 1}_{name}": x
            for i in (0, 1)
            for name, x in (("magnitude", z**0), ("polar_angle", np.sin(tilt[i]) / 2))
        }
        columns |= (
            polar
            | {f"lnpdraw_{name}": np.log(x) for name, x in factors.items()}
            | {"z": columns.pop("redshift"), "pycbc_far": far}
        )
    with h5py.File(path, "w") as file:
        if layout.startswith("o4"):
            file["events"], file.attrs["total_generated"] = pd.DataFrame(columns).to_records(index=False), size
        else:
            file.create_group("injections").update(columns)
            file["injections"].attrs["total_generated"] = size
    return path


@pytest.mark.parametrize("layout", ["o3", "o1 to o3", "o4 cartesian", "o4 polar", "o4a"])
def test_injections_give_the_known_fraction_in_any_coordinates(layout, tmp_path, rng):
    injections = gw.read_injections(injection_file(tmp_path / "found.h5", layout, rng))
    event = injections.found
    t = event.table()
    populations = {
        tuple(SEVEN): t["mass_1"] / 800 * t["a_1"] * (1 + t["cos_tilt_2"]) / 2,
        ("mass_1", "mass_2", "redshift"): 1 / 800,
        ("mass_1", "mass_ratio", "redshift", "chi_eff"): t["mass_1"] / 800 * stats.norm.pdf(t["chi_eff"], 0.05, 0.1),
    }
    for parameters, density in populations.items():
        terms = density * np.exp(event.samples(parameters, {}).log_base + injections.log_fraction)
        assert terms.sum() == pytest.approx(0.5, abs=4 * np.sqrt((terms**2).sum()))
    with pytest.raises(pr.InputError, match="both masses and the distance"):
        event.samples(["a_1"], {})


def test_thresholds_and_weights_can_be_changed(tmp_path, rng):
    path = injection_file(tmp_path / "found.h5", "o1 to o3", rng, 1000)
    assert len(gw.read_injections(path, far_threshold=100, snr_threshold=1)) == 1000
    assert gw.read_injections(path, use_weights=False).found.weights is None


@few_samples
def test_a_missing_extra_says_what_to_install(monkeypatch, result, tmp_path):
    monkeypatch.setitem(sys.modules, "popsummary", None)
    with pytest.raises(ModuleNotFoundError, match=r"pip install \".\[gw\]\""):
        gw.to_popsummary(result, tmp_path / "result.h5")


def test_files_of_many_events(data):
    catalog = gw.read_events(data / "gwtc3_pe/gwtc3_72x4000_masses_redshift.nc", distance_prior="source_frame")
    assert len(catalog) == 72 and np.median(catalog["GW150914"]["mass_1"]) == pytest.approx(35, abs=2)
    with pytest.raises(pr.InputError, match="prior='prior'"):
        gw.read_events(data / "gwtc3_pe/gwtc3_bbh_69x1000.nc")


def test_detector_frame_masses_are_not_taken_for_the_source_frames(data):
    catalog = pr.read_catalog(data / "formats/pesummary/GW170608_pesummary.dat", prior=pr.FLAT)
    with pytest.raises(pr.InputError, match="detector frame"):
        pr.reweight(pr.read_posterior(data / "formats/popsummary/*.h5"), gw.gwtc3_population, catalog)
