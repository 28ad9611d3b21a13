import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
import xarray as xr
from helpers import as_idata, assert_weights, few_samples, group, normal_draws, normal_events, normal_model
from numpyro.infer import MCMC, NUTS
from scipy import stats

import numpyro_popreweight as pr

THETA = np.arange(6.0)
CHAINS = xr.Dataset({"theta": (("draw", "chain"), THETA.reshape(2, 3).T)})


@pytest.mark.parametrize(
    "table",
    [
        {"theta": THETA},
        {"theta": list(THETA)},
        {"theta": jnp.asarray(THETA)},
        {"theta": THETA.astype(">f8")},
        pd.DataFrame({"theta": THETA}, index=range(6, 0, -1)),
        pd.DataFrame({"theta": THETA}).convert_dtypes(),
        np.rec.fromarrays([THETA], names="theta"),
        xr.Dataset({"theta": ("row", THETA)}),
        CHAINS,
        as_idata(posterior=CHAINS),
        xr.DataTree.from_dict({"posterior": CHAINS}),
        lambda: {"theta": THETA},
    ],
)
def test_every_kind_of_table(table):
    np.testing.assert_array_equal(pr.Catalog({"A": table}, prior=pr.FLAT)["A"]["theta"], THETA)


@pytest.mark.filterwarnings("ignore:The population's fit")
def test_an_mcmc_is_a_table_and_a_fit():
    mcmc = MCMC(NUTS(normal_model), num_warmup=100, num_samples=256, progress_bar=False)
    with pytest.raises(pr.InputError, match="no draws yet"):
        pr.Catalog([mcmc], prior=pr.FLAT)
    mcmc.run(jax.random.key(0))
    np.testing.assert_array_equal(pr.Catalog([mcmc], prior=pr.FLAT)["0"]["theta"], mcmc.get_samples()["theta"])
    catalog = pr.Catalog([{"theta": np.linspace(-30, 30, 20_000)}], prior=pr.FLAT)
    np.testing.assert_array_equal(
        group(pr.reweight(mcmc, normal_model, catalog), "posterior")["mu"][0], mcmc.get_samples()["mu"]
    )


def test_a_dataset_of_events_loses_its_padding():
    parts = [xr.Dataset({"v": (("sample", "axis"), np.ones((n, 2)))}, {"sample": range(n)}) for n in (3, 5)]
    catalog = pr.Catalog(xr.concat(parts, pd.Index(["A", "B"], name="event"), join="outer"), prior=pr.FLAT)
    assert [catalog[name]["v"].shape for name in catalog] == [(3, 2), (5, 2)]


def test_names_select_concat_and_repr():
    first = pr.Catalog(normal_events(), prior={"theta": dist.Normal(0, 9)}, covariates={"x": {"C": 3, "A": 1, "B": 2}})
    joined = pr.Catalog.concat(
        [first.select(["C", "A"]), pr.Catalog({7: {"theta": THETA}}, prior=pr.FLAT, covariates={"x": [4]})]
    )
    assert (joined.names, len(joined), joined.covariates["x"].tolist()) == (["C", "A", "7"], 3, [3, 1, 4])
    assert all(text in repr(joined) for text in ("3 events", "6 to 1,000", "theta ~ Normal; FLAT", "'x'"))


def with_prior(events):
    return {
        name: t | {"p": stats.norm(1, 3).pdf(t["theta"]), "lp": stats.norm(1, 3).logpdf(t["theta"])}
        for name, t in events.items()
    }


@pytest.mark.parametrize(
    "prior",
    [
        {"prior": {"theta": dist.Normal(1, 3), "unmodelled": dist.Normal()}},
        {"prior": {"theta": stats.norm(1, 3)}},
        {"prior": "p"},
        {"log_prior": "lp"},
        {"log_prior": lambda columns: stats.norm(1, 3).logpdf(columns["theta"])},
        {"log_prior": lambda columns: dist.Normal(1, 3).log_prob(columns["theta"])},
    ],
)
def test_every_form_of_prior(prior):
    events, draws = with_prior(normal_events()), normal_draws()
    events["A"]["unmodelled"] = events["A"]["theta"] * 2
    idata = pr.reweight(draws, normal_model, pr.Catalog(events, **prior))
    assert_weights(
        idata,
        "A",
        stats.norm(draws["mu"][:, None], draws["tau"][:, None]).logpdf(events["A"]["theta"]) - events["A"]["lp"],
    )
    assert {"p", "lp"} - set(group(idata)) == {value for value in prior.values() if isinstance(value, str)}


def test_joined_catalogs_keep_their_own_priors():
    events, draws = with_prior(normal_events()), normal_draws()
    catalog = pr.Catalog.concat(
        [pr.Catalog({"A": events["A"]}, prior="p"), pr.Catalog({"B": events["B"]}, prior=pr.FLAT)]
    )
    idata, population = (
        pr.reweight(draws, normal_model, catalog),
        stats.norm(draws["mu"][:, None], draws["tau"][:, None]),
    )
    assert_weights(idata, "A", population.logpdf(events["A"]["theta"]) - events["A"]["lp"])
    assert_weights(idata, "B", population.logpdf(events["B"]["theta"]))


@few_samples
def test_rows_of_no_weight_may_hold_anything():
    def model():
        numpyro.sample("p", dist.Beta(numpyro.sample("a", dist.Exponential()), 1))

    table = {"p": [0, 0.25, 1, np.nan], "w": [0, 1, 1, 0]}
    idata = pr.reweight({"a": [0.5]}, model, pr.Catalog([table], prior={"p": dist.Uniform()}, weights="w"))
    np.testing.assert_allclose(pr.weights(idata)["0"], [0, 2 / 3, 1 / 3, 0])


@pytest.mark.parametrize(
    ("events", "options", "message"),
    [
        ({"A": {"theta": THETA}}, {"prior": None}, "exactly one"),
        ({"A": {"theta": THETA}}, {"log_prior": "theta"}, "exactly one"),
        ({"A": {"theta": THETA}}, {"prior": dist.Normal()}, "prior={'theta'"),
        ({"A": {"theta": THETA}}, {"prior": {"theta": dist.Normal}}, "Give a distribution"),
        ({"A": {"theta": THETA, "Prior": THETA}}, {"prior": "prior"}, "'A'.*no column 'prior'.*letter case"),
        ({"A": {"theta": THETA, "p": THETA}}, {"prior": "p"}, "'A'.*zero in 1 of 6 rows, first in row 0"),
        ({"A": {"theta": THETA, "p": -THETA - 1}}, {"prior": "p"}, "'A'.*negative.*log_prior="),
        ({"A": {"theta": THETA, "w": -THETA}}, {"weights": "w"}, "'A'.*'w' is negative"),
        ({"A": {"theta": THETA, "w": 0 * THETA}}, {"weights": "w"}, "zero in every row"),
        ({}, {}, "at least one event"),
        ({"A": {"theta": []}}, {}, "'A'.*no samples"),
        ({"A": THETA}, {}, "'A'.*not a table"),
        ({"A": {"theta": THETA, "x": [1]}}, {}, "'A'.*differ in length"),
        ({"A": {"theta": THETA, "x": 1}}, {}, "'x' is a single value"),
        ({1: {"theta": THETA}, "1": {"theta": THETA}}, {}, "More than one event is named '1'"),
        ({"A": {"v": np.ones((3, 2))}, "B": {"v": np.ones((3, 4))}}, {}, "'v' has different shapes"),
        ({"A": {"theta": THETA}}, {"covariates": {"x": [1, 2]}}, "'x' needs a number"),
        ({"A": {"theta": THETA}}, {"covariates": {"x": [np.nan]}}, "'x' is NaN.*'A'"),
        ({"A": {"theta": THETA}}, {"covariates": {"theta": [1]}}, "both a column and a covariate"),
        ("events.csv", {}, "read_catalog"),
    ],
)
def test_bad_input_is_named(events, options, message):
    with pytest.raises(pr.InputError, match=message):
        pr.Catalog(events, **{"prior": pr.FLAT} | options)
