import gzip
import json
import pickle
import resource
import signal

import arviz as az
import h5py
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from helpers import group, normal_draws, normal_events, normal_model
from hypothesis import given
from hypothesis import strategies as st

import numpyro_popreweight as pr
from numpyro_popreweight.catalog import catalog as catalog_module
from numpyro_popreweight.inference_data import groups_of

TABLE = {"theta": np.array([0.1, -2.25, 3e-7]), "prior": np.array([0.5, 1.0, 2.5])}
CLEAN = "theta,prior\n0.1,0.5\n-2.25,1\n3e-7,2.5\n"


def read(path, **options):
    catalog = pr.read_catalog(path, **{"prior": "prior"} | options)
    return {name: {key: x.tolist() for key, x in catalog[name].items()} for name in catalog}


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        CLEAN.replace(",", ";"),
        CLEAN.replace(",", ";").replace(".", ","),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", "   "),
        CLEAN.replace(",", " , "),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\n\n,\n"),
        CLEAN.replace("\n", ",\n"),
        CLEAN.replace("prior", "Prior"),
        CLEAN.replace("theta", '"theta"').replace("0.5", '"0.5"'),
        CLEAN.strip(),
        CLEAN.replace("prior\n", "prior\n[kg],-\n"),
        "\ufeff" + CLEAN,
        "# " + CLEAN,
        "# run 3\n# " + CLEAN.replace(",", " ") + "# the end\n",
        "Samples of run 3, exported today\n\n" + CLEAN,
        "Exported,2027\n" + CLEAN,
        "Run 3\n" + CLEAN.replace(",", " "),
        "Run 3\nExported 2027\n" + CLEAN.replace(",", " "),
        "Samples,,\n" + CLEAN.replace("\n", ",\n"),
        "# " + CLEAN.replace("prior\n", "prior\n# [kg],-\n"),
        CLEAN.replace("\n-2", "\n# 0.2,0.7\n-2"),
        CLEAN.replace("\n", "\r"),
        '"theta" "prior"\n"1" 0.1 0.5\n"2" -2.25 1\n"3" 3e-7 2.5\n',
        CLEAN.replace("prior\n", "prior\n-----,-----\n"),
        "sep=;\n" + CLEAN.replace(",", ";"),
        pd.DataFrame(TABLE).to_csv(),
    ],
)
def test_text_as_people_save_it(text, tmp_path):
    (tmp_path / "A.csv").write_bytes(text.encode())
    assert read(tmp_path / "A.csv") == {"A": {key: x.tolist() for key, x in TABLE.items()}}


@given(
    st.lists(st.floats(allow_nan=False, allow_infinity=False), min_size=1, max_size=5),
    st.sampled_from(",;\t "),
    st.integers(1, 2),
)
def test_text_loses_no_digit(tmp_path_factory, values, separator, columns):
    path = tmp_path_factory.mktemp("text") / "A.txt"
    pd.DataFrame(dict.fromkeys("xy"[:columns], values)).to_csv(path, sep=separator, index=False)
    assert read(path, prior=pr.FLAT)["A"]["x"] == values


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("A.csv", None, "no such file"),
        ("A.csv", b"", "empty"),
        ("A.csv", b"theta,prior\n", "no header with rows"),
        ("A.csv", b"1,2\n3,4\n", "no header"),
        ("A.csv", CLEAN[:-6].encode(), "cut short"),
        ("A.csv", CLEAN.encode("utf-16"), "UTF-8"),
        ("A.csv", CLEAN.replace("-2.25", "2.2.5").encode(), "'theta' holds '2.2.5' in data row 2"),
        ("A.csv", b"theta;prior\n1,234;1\n", "decimals or thousands"),
        ("A.csv", (CLEAN + "1,2,3\n").encode(), "do not all fit"),
        ("A.csv", b"theta,theta\n1,2\n", "More than one column"),
        ("A.csv", b"star,prior\na,1\na,1\nb,1\nb,1\n", "event_column='star'"),
        ("A.csv", b"event,prior\na,1\n,1\n", "empty in data row 2"),
        ("A.csv", b"event,prior\na,1\nA,1\n", "letter case"),
        ("A.csv", CLEAN.replace("0.1", "#DIV/0!").encode(), "a comment or a row"),
        ("A.csv", b"event,prior\na,1\na,1\nTotal,2\n", "summary"),
        ("A.csv", (CLEAN + CLEAN).encode(), "'theta' holds 'theta'"),
        ("A.csv", b"0.1,0.5\n0.2,0.5\ntheta,prior\n1,2\n3,4\n", "no header"),
        ("A.txt", b"My run\n# theta prior\n1 2\n", "is its header"),
        ("A.csv", b"source_id,prior\n7,1\n7,1\n8,1\n8,1\n", "event_column='source_id'"),
        ("A.csv", b"warmup,prior\n1,1\n1,2\n", "every row is marked as warm-up"),
        ("A.csv", b"theta,prior,850\n0.1,0.5,1.5\n0.2,0.5,1.5\n", "no header"),
        ("A.csv", b"kic,prior\n" + b"7,1\n" * 20 + b"8,1\n" * 20, "event_column='kic'"),
        ("A.pkl", pickle.dumps(TABLE), "pickle"),
        ("A.npz", pickle.dumps(TABLE), "pickle"),
        ("A.json", b'{"posterior": {"content"', "cut short"),
    ],
)
def test_a_bad_file_is_named_with_its_fault(name, content, message, tmp_path):
    if content is not None:
        (tmp_path / name).write_bytes(content)
    with pytest.raises(pr.InputError, match=f"{name}.*{message}"):
        read(tmp_path / name)


def write_hdf5(path, **datasets):
    with h5py.File(path, "w") as file:
        file.update(datasets)


DATASET = xr.Dataset({key: ("sample", x) for key, x in TABLE.items()})
WRITERS = {
    "A.csv.gz": lambda path: path.write_bytes(gzip.compress(CLEAN.encode())),
    "A.npz": lambda path: np.savez(path, **TABLE),
    "A.npy": lambda path: np.save(path, pd.DataFrame(TABLE).to_records(index=False)),
    "A.h5": lambda path: write_hdf5(path, **TABLE, seed=3),
    "A.hdf5": lambda path: write_hdf5(path, samples=pd.DataFrame(TABLE).to_records(index=False)),
    "A.json": lambda path: path.write_text(json.dumps({key: x.tolist() for key, x in TABLE.items()})),
    "A.JSON": lambda path: pd.DataFrame(TABLE).to_json(path),
    "A.nc": lambda path: DATASET.to_netcdf(path, engine="scipy"),
    "A.nc4": lambda path: pr.save(TABLE, path),
}


@pytest.mark.parametrize("name", WRITERS)
def test_other_formats_whole_and_cut_short(name, tmp_path):
    path = tmp_path / name
    WRITERS[name](path)
    assert read(tmp_path) == {"A": {key: x.tolist() for key, x in TABLE.items()}}
    path.write_bytes(path.read_bytes()[:-12])
    with pytest.raises(pr.InputError, match=name):
        read(path)


def test_a_long_table_keeps_names_and_order(tmp_path):
    (tmp_path / "all.csv").write_text("Event,x\n007,1\nNA,2\n007,3\nWard #2,4\n")
    assert read(tmp_path / "all.csv", prior=pr.FLAT, rename={"x": "y"}) == {
        "007": {"y": [1, 3]},
        "NA": {"y": [2]},
        "Ward #2": {"y": [4]},
    }


def test_names_that_look_like_numbers_stay_apart(tmp_path):
    (tmp_path / "all.csv").write_text("event,x\n1.1,1\n1.10,2\n007,3\n7,4\n")
    assert list(read(tmp_path / "all.csv", prior=pr.FLAT)) == ["1.1", "1.10", "007", "7"]


def test_a_replaced_file_is_read_anew_while_arviz_has_the_old_one_open(tmp_path):
    pr.save({"mu": [1.0, 2.0]}, tmp_path / "a.nc")
    old = az.from_netcdf(tmp_path / "a.nc")
    pr.save({"mu": [3.0, 4.0]}, tmp_path / "a.nc")
    assert pr.load(tmp_path / "a.nc")["posterior"]["mu"].values.tolist() == [[3, 4]] and "posterior" in old


def test_a_cell_of_two_lines(tmp_path):
    (tmp_path / "A.csv").write_text('note,x,y\n"first\nsecond",1,\nthird,2,3\n')
    assert read(tmp_path / "A.csv", prior=pr.FLAT)["A"]["x"] == [1, 2]


def test_two_files_with_one_name(tmp_path):
    for name in ("A.npz", "A.h5"):
        WRITERS[name](tmp_path / name)
    with pytest.raises(pr.InputError, match=r"A\.h5 and .*A\.npz"):
        read(tmp_path / "A.*")


def test_a_catalog_too_large_to_hold_is_read_when_needed(tmp_path, monkeypatch, result):
    monkeypatch.setattr(catalog_module, "HELD_BYTES", 10_000)
    for name, table in normal_events().items():
        np.savez(tmp_path / name, **table)
    catalog = pr.read_catalog(tmp_path, prior=pr.FLAT)
    assert [event.held is None for event in catalog.events.values()] == [False, True, True]
    assert group(pr.reweight(normal_draws(), normal_model, catalog)).equals(group(result))
    np.savez(tmp_path / "C", theta=np.zeros(1000))
    with pytest.raises(pr.InputError, match="'C'.*changed"):
        pr.reweight(normal_draws(), normal_model, catalog)


def test_a_round_trip(result, tmp_path):
    pr.save(result, tmp_path / "a.nc")
    pr.save(pr.load(tmp_path / "a.nc"), tmp_path / "a.nc")
    loaded = pr.load(tmp_path / "a.nc")
    assert type(loaded) is type(result) and loaded.attrs["popreweight_format"] == 2
    for copy in (loaded, az.from_netcdf(tmp_path / "a.nc")):
        assert all(dataset.identical(group(copy, name)) for name, dataset in groups_of(result).items())
    pd.testing.assert_frame_equal(pr.diagnose(loaded), pr.diagnose(result))


def test_a_newer_format_is_refused(tmp_path):
    xr.Dataset(attrs={"popreweight_format": 3}).to_netcdf(tmp_path / "a.nc")
    with pytest.raises(pr.InputError, match="format 3.*Upgrade"):
        pr.load(tmp_path / "a.nc")


def test_a_full_disk_or_an_interrupt_leaves_the_old_file(result, tmp_path, monkeypatch):
    path = tmp_path / "a.nc"
    path.write_text("old")
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, limits[1]))
    try:
        with pytest.raises(OSError, match="a.nc, which is left as it was"):
            pr.save(result, path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)

    def interrupted(_, temporary, **__):
        temporary.write_text("half")
        raise KeyboardInterrupt

    monkeypatch.setattr(xr.DataTree, "to_netcdf", interrupted)
    with pytest.raises(KeyboardInterrupt):
        pr.save(result, path)
    assert list(tmp_path.iterdir()) == [path] and path.read_text() == "old"


def test_a_posterior_as_text(tmp_path):
    (tmp_path / "fit.csv").write_text("chain;draw;mu;w[0];w[1]\n0;0;1;2;3\n1;0;4;5;6\n0;1;7;8;9\n1;1;0;1;2\n")
    posterior = group(pr.read_posterior(tmp_path / "fit.csv"), "posterior")
    assert posterior["mu"].values.tolist() == [[1, 7], [4, 0]] and posterior["w"][1, 0].values.tolist() == [5, 6]


@pytest.mark.parametrize(
    ("pattern", "name", "shape"),
    [
        ("formats/arviz/centered_eight_2018.nc", "theta", (4, 500, 8)),
        ("formats/arviz/centered_eight_2019.nc", "mu", (4, 500)),
        ("formats/arviz/non_centered_eight_2022.nc", "theta_t", (4, 500, 8)),
        ("formats/cmdstan/eight_schools_output*.csv", "theta", (4, 100, 8)),
        ("formats/cmdstan/multidim_vars.csv", "y_rep", (1, 20, 5, 4, 3)),
        ("formats/bilby/unknownx_2D_Gaussian_result.json", "m", (1, 942)),
        ("formats/bilby/unknownx_2D_Gaussian_result.hdf5", "m", (1, 942)),
        ("formats/popsummary/plpp_gwtc3_popsummary.h5", "lamb", (1, 1000)),
        ("gwtc3_hyperposterior/*.h5", "alpha", (1, 11469)),
    ],
)
def test_real_posteriors(data, pattern, name, shape, tmp_path):
    pr.save(pr.read_posterior(data / pattern), tmp_path / "copy.nc")
    assert group(pr.load(tmp_path / "copy.nc"), "posterior")[name].shape == shape


def test_cmdstan_warm_up_is_dropped_and_a_short_file_refused(data, tmp_path):
    path = data / "formats/cmdstan/cmdstanpy_eight_schools_warmup-1.csv"
    eta, rows = group(pr.read_posterior(path), "posterior")["eta"], pd.read_csv(path, comment="#")
    np.testing.assert_allclose(eta[0, :, 1, 2], rows["eta.2.3"][500:])
    (tmp_path / "short.csv").write_text("\n".join(path.read_text().splitlines()[:600]))
    with pytest.raises(pr.InputError, match="cut short"):
        pr.read_posterior(tmp_path / "short.csv")


@pytest.mark.parametrize(
    ("pattern", "options", "events", "column", "rows"),
    [
        ("gwtc3_pe/gwtc3_bbh_69x1000.nc", {}, 69, "cos_tilt_2", 1000),
        ("gwtc3_pe/gwtc3_72x4000_masses_redshift.nc", {}, 72, "redshift", 4000),
        ("nicer_pulsars/*.csv", {"event_column": "pulsar"}, 4, "radius", 2000),
        ("formats/bilby/example_result.json", {}, 1, "log_prior", 1968),
        ("formats/pesummary/GW170608_metafile.json", {"label": "C01:SEOBNRv3"}, 1, "chi_eff", 500),
    ],
)
def test_real_catalogs(data, pattern, options, events, column, rows):
    catalog = pr.read_catalog(data / pattern, prior=pr.FLAT, **options)
    assert len(catalog) == events and catalog[catalog.names[-1]][column].shape == (rows,)


def test_pesummary_chains_are_joined(data):
    with h5py.File(path := data / "formats/pesummary/posterior_samples.h5") as file:
        total = sum(map(len, file["tutorial/mcmc_chains"].values()))
    assert len(pr.read_catalog(path, prior=pr.FLAT)["posterior_samples"]["m"]) == total
