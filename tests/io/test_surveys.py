"""Many events in one file, and whatever ArviZ makes."""

import json

import arviz as az
import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
import xarray as xr
from astropy.io import fits
from astropy.table import MaskedColumn, QTable, Table
from helpers import as_idata, few_samples, group, normal_draws, normal_events, normal_model
from numpy.testing import assert_array_equal
from numpyro.infer import MCMC, NUTS

import numpyro_popreweight as pr

NAMES, BLOCK = ["b", "a", "c"], np.random.default_rng(0).normal(size=(3, 40))
LONG = {"event": np.repeat(NAMES, 40), "theta": BLOCK.ravel()}
MIXED = {name: x.reshape(3, 40).T.ravel() for name, x in LONG.items()}
CELLS = {"event": NAMES, "theta": BLOCK}
WRITERS = {
    "long.parquet": lambda path: pd.DataFrame(LONG).to_parquet(path),
    "indexed.parquet": lambda path: pd.DataFrame(MIXED).set_index("event").to_parquet(path),
    "cells.parquet": lambda path: pd.DataFrame(CELLS | {"theta": list(BLOCK)}).to_parquet(path),
    "parts.parquet": lambda path: pd.DataFrame(LONG | {"run": "x"}).to_parquet(path, partition_cols=["run"]),
    "long.fits": lambda path: Table(MIXED).write(path),
    "cells.fits.gz": lambda path: Table(CELLS).write(path),
    "long.ecsv": lambda path: Table(LONG).write(path),
    "cells.npz": lambda path: np.savez(path, **CELLS),
    "rows.json": lambda path: path.write_text(json.dumps(pd.DataFrame(LONG).to_dict("records"))),
}


def assert_survey(catalog, names=NAMES):
    assert catalog.names == names
    assert_array_equal([catalog[name]["theta"] for name in names], BLOCK)


@pytest.mark.parametrize("name", WRITERS)
def test_a_survey_whole_and_cut_short(name, tmp_path):
    WRITERS[name](path := tmp_path / name)
    assert_survey(pr.read_catalog(path, prior=pr.FLAT))
    if name not in ("long.ecsv", "parts.parquet"):
        path.write_bytes(path.read_bytes()[: path.stat().st_size * 3 // 4])
        with pytest.raises(pr.InputError, match=name):
            pr.read_catalog(path, prior=pr.FLAT)


def test_surveys_in_memory():
    assert_survey(pr.Catalog.from_arrays({"theta": BLOCK}, names=NAMES, prior=pr.FLAT))
    by_sample = xr.DataArray(BLOCK.T, dims=("sample", "event"))
    assert_survey(pr.Catalog.from_arrays({"theta": by_sample}, names=NAMES, prior=pr.FLAT))
    for table in (LONG, pd.DataFrame(MIXED), Table(CELLS), QTable(LONG, units={"theta": "m"})):
        assert_survey(pr.Catalog.from_table(table, prior=pr.FLAT))
    assert_survey(pr.Catalog(dict(zip(NAMES, (Table({"theta": x}) for x in BLOCK), strict=True)), prior=pr.FLAT))
    masked = Table({"theta": MaskedColumn([1, 2], mask=[0, 1]), "note": MaskedColumn(["a", "b"], mask=[1, 0])})
    assert_array_equal(pr.Catalog([masked], prior=pr.FLAT)["0"]["theta"], [1, np.nan])


def test_arrays_give_the_draws_of_separate_tables(result):
    block = np.array([table["theta"] for table in normal_events().values()])
    padded = np.hstack([block, np.full((3, 5), np.nan)])
    for arrays in (block, padded):
        catalog = pr.Catalog.from_arrays({"theta": arrays}, names=list("ABC"), prior=pr.FLAT)
        assert group(pr.reweight(normal_draws(), normal_model, catalog)).equals(group(result))


@pytest.mark.parametrize(
    ("arrays", "options", "message"),
    [
        ({"theta": BLOCK, "x": BLOCK[:, 0]}, {}, "covariates="),
        ({"theta": BLOCK, "x": BLOCK.T}, {}, r"\(40, 3\)"),
        ({"theta": BLOCK.T}, {"names": NAMES}, "3 names for 40 events"),
        ({"theta": BLOCK, "p": BLOCK**2 * [[1], [-1], [1]]}, {"names": NAMES, "prior": "p"}, "Event 'a'.*negative"),
        ({"theta": BLOCK * [[1], [1], [np.nan]]}, {}, "Event '2'.*no samples"),
    ],
)
def test_bad_arrays_are_named(arrays, options, message):
    with pytest.raises(pr.InputError, match=message):
        pr.Catalog.from_arrays(arrays, **{"prior": pr.FLAT} | options)


def test_blocks_are_events_only_when_asked(tmp_path):
    np.savez(path := tmp_path / "survey.npz", theta=BLOCK, age=[1.0, 2.0, 3.0])
    with pytest.raises(pr.InputError, match=r"\(event, sample\)"):
        pr.read_catalog(path, prior=pr.FLAT)
    assert_survey(catalog := pr.read_catalog(path, event_column="event", prior=pr.FLAT), ["0", "1", "2"])
    assert_array_equal(catalog["1"]["age"], np.full(40, 2))
    assert_array_equal(pr.read_catalog(path, event_column=False, prior=pr.FLAT)["survey"]["theta"], BLOCK)


def test_one_of_several_fits_tables_must_be_chosen(tmp_path):
    tables = [fits.BinTableHDU(Table(x), name=name) for name, x in (("NOTES", {"x": [1]}), ("SAMPLES", LONG))]
    fits.HDUList([fits.PrimaryHDU(), *tables]).writeto(path := tmp_path / "two.fits")
    with pytest.raises(pr.InputError, match="'NOTES', 'SAMPLES'"):
        pr.read_catalog(path, prior=pr.FLAT)
    assert_survey(pr.read_catalog(path, label="SAMPLES", prior=pr.FLAT))


def test_any_change_to_the_samples_is_noticed(result, tmp_path):
    pr.save(result, tmp_path / "out.nc")
    events, saved = normal_events(), pr.load(tmp_path / "out.nc")
    assert len(pr.summary(saved, pr.Catalog({"B": events["B"] | {"extra": np.ones(1000)}}, prior=pr.FLAT))) == 1
    events["B"]["theta"][777] += 1e-9
    with pytest.raises(pr.InputError, match="'B'.*'theta' has changed"):
        pr.summary(saved, pr.Catalog(events, prior=pr.FLAT))
    with pytest.raises(pr.InputError, match="'A' has no column 'theta'.*letter case"):
        pr.summary(saved, pr.Catalog({"A": {"Theta": events["A"]["theta"]}}, prior=pr.FLAT))


def test_odd_names_labels_and_attributes_are_saved(catalog, tmp_path):
    draws = {name: (("chain", "draw"), x[None]) for name, x in normal_draws().items()}
    cells = xr.Coordinates.from_pandas_multiindex(pd.MultiIndex.from_product([[1, 2], ["x"]], names=["i", "j"]), "cell")
    posterior = xr.Dataset(draws | {"(Intercept)": draws["mu"], "z": (("chain", "draw", "cell"), np.ones((1, 256, 2)))})
    posterior = posterior.assign_coords(cells).assign_coords(kind=("cell", np.array([1, "b"], object)))
    posterior.attrs = posterior["mu"].attrs = {
        "none": None,
        "flag": True,
        "ragged": [1, [2]],
        "grid": np.eye(2),
        "n": 3,
    }
    posterior = posterior.assign(half=posterior["z"].astype("f2"), wave=posterior["z"] * 1j).assign_attrs(entropy=2**70)
    posterior["z"].attrs["units"] = "days since launch"
    posterior.coords["when"] = "cell", pd.date_range("2020", periods=2, tz="UTC")
    events = {
        name: table | {"m/s": table["theta"], ".draw": np.arange(1000)} for name, table in normal_events().items()
    }
    catalog = pr.Catalog(events, prior=pr.FLAT)
    pr.save(pr.reweight(as_idata(posterior=posterior), normal_model, catalog), tmp_path / "out.nc")
    saved = pr.load(tmp_path / "out.nc")
    assert_array_equal(saved["posterior"]["(Intercept)"], posterior["mu"])
    assert saved["posterior"]["i"].values.tolist() == [1, 2] and saved["posterior"].attrs["n"] == 3
    assert (saved["posterior"]["wave"] == 1j).all() and (saved["posterior"]["z"] == 1).all()
    means = pr.summary(saved, catalog)["mean"]["A"]
    assert means["m/s"] == means["theta"]


@few_samples
def test_a_scoped_model_and_every_form_of_its_fit(catalog, tmp_path):
    def hyperprior():
        with numpyro.handlers.scope(prefix="pop"):
            return numpyro.sample("mu", dist.Normal(0, 1))

    def model():
        numpyro.sample("theta", dist.Normal(hyperprior(), 1))

    mcmc = MCMC(NUTS(hyperprior), num_warmup=20, num_samples=30, progress_bar=False)
    mcmc.run(jax.random.key(0))
    pr.save(first := pr.reweight(mcmc, model, catalog), tmp_path / "out.nc")
    stacked = xr.DataArray(np.asarray(mcmc.get_samples(True)["pop/mu"]), dims=("chain", "draw"), name="pop/mu")
    stacked = stacked.stack(sample=("chain", "draw"))
    for fit in (pr.load(tmp_path / "out.nc"), pr.read_posterior(tmp_path / "out.nc"), stacked):
        assert group(pr.reweight(fit, model, catalog)).equals(group(first))


@pytest.mark.skipif(not az.__version__.startswith("0."), reason="only ArviZ 0.x writes JSON")
def test_arviz_json(tmp_path):
    az.from_dict(posterior={"mu": BLOCK}).to_json(str(tmp_path / "fit.json"))
    assert_array_equal(pr.read_posterior(tmp_path / "fit.json")["posterior"]["mu"], BLOCK)


def test_only_what_follows_the_events_is_labelled_by_event(catalog):
    def joint():
        mu, tau = numpyro.sample("mu", dist.Normal(0, 5)), numpyro.sample("tau", dist.HalfNormal(2))
        with numpyro.plate("events", 3):
            theta = numpyro.sample("theta", dist.Normal(mu, tau))
        numpyro.deterministic("rank", theta.argsort().argsort())
        numpyro.deterministic("excess", theta * np.arange(3) - theta.mean())
        numpyro.deterministic("sorted", theta.sort())
        numpyro.deterministic("powers", theta.mean() ** np.arange(3))

    draws = group(pr.reweight(normal_draws(), joint, catalog))
    assert {name for name, x in draws.items() if "event" in x.dims} == {"theta", "rank", "excess"}
