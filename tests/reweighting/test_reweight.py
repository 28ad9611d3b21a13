import copy
import warnings

import arviz as az
import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
import scipy.stats
import xarray as xr
from helpers import (
    as_idata,
    assert_mean,
    assert_weights,
    few_samples,
    group,
    normal_catalog,
    normal_draws,
    normal_events,
    normal_model,
    stats,
)
from matplotlib import pyplot
from numpyro.infer import MCMC, NUTS
from scipy.special import softmax

import numpyro_popreweight as pr

TOYS = [pr.toy.NormalNormal, pr.toy.BetaBinomial, pr.toy.PoissonGamma, pr.toy.NormalGamma, pr.toy.SelectedNormal]
DRAWS = 8000


@pytest.fixture(scope="module", params=TOYS)
def solved(request):
    problem = request.param(num_events=3, num_samples=30_000, rng_key=3)
    catalog, hyper = pr.Catalog(problem.events, log_prior="log_prior"), problem.hyperposterior(DRAWS)
    return problem, catalog, hyper, pr.reweight(hyper, problem.model, catalog)


def test_moments_match_the_exact_answer(solved):
    problem, catalog, _, idata = solved
    table, exact = pr.summary(idata, catalog), problem.exact()
    for moment in ("mean", "sd"):
        assert (abs(table[moment] - exact[moment]) < 4 * table[f"mcse_{moment}"]).all()
    assert (table["mcse_mean"] < 0.03 * table["sd"]).all()


def test_draws_have_the_exact_distribution(solved):
    problem, _, _, idata = solved
    levels = np.linspace(0.05, 0.95, 10)
    for name in problem.parameters:
        cdf = problem.cdf(np.quantile(group(idata)[name].values[0], levels, axis=0), name)
        error = np.sqrt(levels * (1 - levels) * (1 / DRAWS + 1 / pr.diagnose(idata)["ess"].min()))
        assert (abs(cdf.T - levels) < 4 * error).all()


def test_draws_are_paired_with_their_hyper_draw_and_so_with_each_other(solved):
    problem, _, hyper, idata = solved
    name, first = problem.parameters[0], next(iter(hyper.values()))
    draws, given = group(idata)[name].values[0], problem.given(hyper)[name]
    sd = np.sqrt(given.var().mean(0) + given.mean().var(0))
    exact = np.cov(np.column_stack([first / first.std(), given.mean() / sd]).T)
    found = np.corrcoef(np.column_stack([first, draws]).T)
    pairs, tolerance = np.triu_indices(4, 1), 4.5 / np.sqrt(DRAWS)
    np.testing.assert_allclose(found[pairs], exact[pairs], atol=tolerance)
    assert abs(exact[0, 1:]).max() > 2 * tolerance  # Unpaired draws would fail.


def test_leaving_an_event_out_and_adding_it_back_agrees(solved):
    """Callister's Eq. 3 against his Eq. 4."""
    problem, catalog, _, _ = solved
    name, others = "event_0", problem.hyperposterior(DRAWS, without="event_0")
    idata = pr.reweight(others, problem.model, catalog, new_events=[name], selection=problem.selection)
    table = pr.summary(idata, catalog).loc[name]
    error = np.hypot(table["mcse_mean"], table["sd"] / np.sqrt(pr.diagnose(idata).loc[name, "hyper_ess"]))
    assert (abs(table["mean"] - problem.exact().loc[name]["mean"]).loc[error.index] < 4 * error).all()


def test_counting_an_event_twice_fails(solved):
    problem, catalog, hyper, _ = solved
    twice = pr.reweight(hyper, problem.model, catalog, new_events=catalog.names, selection=False)
    table = pr.summary(twice, catalog)
    assert (abs(table["mean"] - problem.exact()["mean"]) > 4 * table["mcse_mean"]).any()


def test_the_worked_example_of_the_method(rng):
    draws = {"mu": rng.normal(1 / 3, np.sqrt(2 / 3), 20_000), "tau": 1.0}
    idata = pr.reweight(draws, normal_model, normal_catalog(size=30_000))
    theta = group(idata)["theta"].sel(event="A").values
    tolerance = assert_mean(theta, 1.1667, 0.8165 / np.sqrt(pr.diagnose(idata).loc["A", "ess"]))
    assert theta.std() == pytest.approx(0.8165, abs=tolerance)
    assert abs(1.375 - 1.1667) > 2 * tolerance


def test_groups_keep_the_posteriors_coordinates_and_leave_the_input_alone(catalog):
    draws = {name: (("draw", "chain"), x.reshape(128, 2)) for name, x in normal_draws().items()}
    posterior = xr.Dataset(draws, {"chain": [4, 9], "draw": np.arange(128) * 5})
    for idata in (as_idata(posterior=posterior), xr.DataTree.from_dict({"posterior": posterior})):
        idata.attrs["note"] = "kept"
        before = copy.deepcopy(idata)
        result = pr.reweight(idata, normal_model, catalog)
        assert type(result) is type(idata) and result.attrs["note"] == "kept"
        assert "posterior_reweighted" not in idata and group(idata, "posterior").identical(group(before, "posterior"))
        assert group(result)["theta"].dims == stats(result)["index"].dims == ("chain", "draw", "event")
        assert group(result)["chain"].values.tolist() == [4, 9] and group(result)["draw"][1] == 5
        np.testing.assert_array_equal(stats(result)["hyper_draw"][..., 0].values.ravel(), np.arange(256))
        mu, tau = (posterior[name].values.T.reshape(-1, 1) for name in ("mu", "tau"))
        assert_weights(result, "B", scipy.stats.norm(mu, tau).logpdf(catalog["B"]["theta"]))


@pytest.mark.parametrize("convert", [pd.DataFrame, lambda d: xr.Dataset({k: ("draw", x) for k, x in d.items()})])
def test_other_forms_of_fit(convert, catalog, result):
    assert group(pr.reweight(convert(normal_draws()), normal_model, catalog)).equals(group(result))


def test_arviz_reads_the_result(result):
    assert len(az.summary(result, group="posterior_reweighted")) == 3
    assert len(az.summary(result, group="sample_stats_posterior_reweighted", var_names=["ess"])) == 3
    if az.__version__.startswith("0."):
        assert az.plot_forest(group(result)) is not None
    else:
        assert az.plot_forest(result, group="posterior_reweighted") is not None
    assert az.plot_pair(result, group="posterior_reweighted") is not None
    pyplot.close("all")


def test_columns_ride_along_with_every_digit():
    events = normal_events()
    for table in events.values():
        rows = np.arange(1000)
        table |= {"gps": 1126259462.4 + rows * 1e-4, "id": 2**60 + rows, "flag": rows % 2 == 0, "chain": rows // 500}
        table |= {"v": np.stack([rows, -rows], 1).astype("f4"), "note": rows.astype(str), "snr": rows * 1j}
    events["A"]["only_here"] = np.arange(1000)
    catalog = pr.Catalog(events, prior=pr.FLAT)
    idata = pr.reweight(normal_draws(), normal_model, catalog, dtype="float32")
    draws, index = group(idata).sel(event="A", chain=0), stats(idata)["index"].sel(event="A", chain=0).values
    for name in ("theta", "gps", "id", "v"):
        assert draws[name].dtype == events["A"][name].dtype
        np.testing.assert_array_equal(draws[name], events["A"][name][index])
    assert draws["flag"].dtype.kind == "i" and (draws["original_chain"] == index // 500).all()
    assert not {"note", "snr"} & set(draws) and group(idata)["only_here"].sel(event="B").isnull().all()
    assert set(group(pr.reweight(normal_draws(), normal_model, catalog, columns=["gps"]))) == {"theta", "gps"}


def test_an_events_draws_depend_on_the_key_its_name_and_its_data_only(catalog, result, rng):
    events = {"long": {"theta": rng.normal(size=9000)}, "C": catalog["C"], "twin": catalog["C"]}
    other = stats(
        pr.reweight(normal_draws(), normal_model, pr.Catalog(events, prior=pr.FLAT), rng_key=jax.random.key(0))
    )["index"]
    own = stats(result)["index"].sel(event="C").values
    np.testing.assert_array_equal(other.sel(event="C"), own)
    assert (other.sel(event="twin") == own).mean() < 0.05
    assert (
        stats(pr.reweight(normal_draws(), normal_model, catalog, rng_key=1))["index"].sel(event="C") == own
    ).mean() < 0.05


def test_float32_is_close_and_jax_is_left_as_it_was(catalog, result):
    single = pr.reweight(normal_draws(), normal_model, catalog, dtype=np.float32)
    np.testing.assert_allclose(pr.weights(single)["A"], pr.weights(result)["A"], rtol=1e-4)
    assert not np.array_equal(pr.weights(single)["A"], pr.weights(result)["A"])
    assert jnp.zeros(1).dtype == np.float32


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit])
def test_the_users_float32_fits_work_before_and_after(wrap, catalog):
    slopes, order = np.array([1 + 1e-9, 1 / 3]), np.array([1, 0])
    location = wrap(lambda mu: (jnp.asarray(slopes) * mu + slopes)[order].sum())

    def model():
        numpyro.sample("theta", dist.Normal(location(numpyro.sample("mu", dist.Normal())), 2))

    def run():
        mcmc = MCMC(NUTS(model), num_warmup=5, num_samples=5, progress_bar=False)
        mcmc.run(jax.random.key(0))
        return mcmc

    first, mu = run(), normal_draws()["mu"]
    idata = pr.reweight({"mu": mu}, model, catalog)
    assert_weights(
        idata, "A", scipy.stats.norm(slopes.sum() * (mu[:, None] + 1), 2).logpdf(catalog["A"]["theta"]), 1e-11
    )
    np.testing.assert_array_equal(run().get_samples()["mu"], first.get_samples()["mu"])
    pr.fit(model, catalog, num_warmup=100, num_samples=500, num_chains=1)
    np.testing.assert_array_equal(run().get_samples()["mu"], first.get_samples()["mu"])


def test_a_repeat_call_compiles_nothing_but_sees_a_changed_model():
    width, compilations = [1.0], []

    def call():
        density = pr.Density(lambda event, hyper: -((event["theta"] - hyper["mu"]) ** 2) / width[0])
        return pr.reweight(normal_draws(), density, pr.Catalog(normal_events(), prior={"theta": dist.Normal(0, 50)}))

    first = call()
    jax.monitoring.register_event_duration_secs_listener(
        lambda event, *_, **__: compilations.append("backend_compile" in event)
    )
    call()
    assert not any(compilations)
    width[0] = 3.0
    assert not np.allclose(pr.weights(call())["A"], pr.weights(first)["A"]) and any(compilations)


def test_a_second_reweight_replaces_the_first(catalog, result):
    again = pr.reweight(result, normal_model, catalog.select(["B"]), rng_key=5)
    assert list(pr.weights(again)) == ["B"] and list(pr.weights(result)) == ["A", "B", "C"]


@few_samples
def test_one_sample_and_one_draw():
    catalog = pr.Catalog({"A": {"theta": [3]}}, prior=pr.FLAT)
    idata = pr.reweight({"mu": [0], "tau": [1]}, normal_model, catalog)
    assert group(idata)["theta"].values.tolist() == [[[3]]]
    assert_weights(idata, "A", scipy.stats.norm.logpdf([[3.0]]))
    assert pr.summary(idata, catalog)["mean"].item() == 3 and not pr.diagnose(idata)["ok"].item()


def uniform_model():
    numpyro.sample("theta", dist.Uniform(numpyro.sample("low", dist.Normal()), 9))


@few_samples
def test_an_event_with_no_weight(catalog):
    catalog = catalog.select(["A", "C"])
    draws = {"low": [-5, 3, -4]}
    with pytest.raises(pr.InputError, match=r"Event 'C'.*no sample has any weight.*draw 1 \(low = 3\).*on_empty"):
        pr.reweight(draws, uniform_model, catalog)
    idata = pr.reweight(draws, uniform_model, catalog, on_empty="nan")
    assert group(idata)["theta"].sel(event="C", chain=0).isnull().values.tolist() == [False, True, False]
    assert (
        pr.weights(idata)["C"].sum() == pytest.approx(1)
        and "no sample has weight" in pr.diagnose(idata).loc["C", "reason"]
    )


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            {"idata": normal_draws() | {"tau": -normal_draws()["tau"]}},
            "Event 'A'.*NaN.*draw 0.*tau = -1.*negative scale",
        ),
        ({"idata": normal_draws() | {"mu": np.full(256, np.nan)}}, "'mu' is NaN"),
        ({"idata": {"mu": [], "tau": []}}, "no draws"),
        ({"idata": {"mu": [1], "tau": [1, 2]}}, "same number of draws"),
        ({"idata": {k: x.reshape(2, -1) for k, x in normal_draws().items()}}, "by chain and draw"),
        ({"idata": "fit.nc"}, "read_posterior"),
        ({"catalog": normal_events()}, "Expected a Catalog"),
        (
            {"catalog": pr.Catalog({"A": {"theta": [1, np.inf]}}, prior=pr.FLAT)},
            "Event 'A'.*'theta' is NaN or infinite.*row 1",
        ),
        ({"catalog": pr.Catalog({"A": {"theta": [1]}, "B": {"x": [1]}}, prior=pr.FLAT)}, "Event 'B'.*'theta'"),
        ({"catalog": pr.Catalog(normal_events(), prior={"theta": dist.HalfNormal()})}, "Event 'A'.*prior.*is zero"),
        ({"catalog": pr.Catalog(normal_events(), prior={"x": dist.Normal()})}, "models 'theta'.*covers only 'x'"),
        ({"catalog": pr.Catalog(normal_events(), log_prior=lambda c: c["x"])}, "log_prior function failed"),
        ({"new_events": ["A"]}, "'A' is not in the fit.*selection=False"),
        ({"new_events": ["Z"], "selection": False}, "'Z'"),
        ({"new_events": ["A"], "selection": lambda hyper: jnp.log(-hyper["tau"])}, "log ξ is nan"),
        ({"dtype": "float16"}, "dtype"),
        ({"on_empty": "skip"}, "on_empty"),
        ({"rng_key": 0.5}, "rng_key"),
        ({"columns": ["x"]}, "'x'"),
    ],
)
def test_errors_name_their_cause(change, message, catalog):
    with pytest.raises(pr.InputError, match=message):
        pr.reweight(**{"idata": normal_draws(), "model": normal_model, "catalog": catalog} | change)


def test_an_infinite_density_names_the_sample():
    model = pr.Density(lambda event, hyper: (hyper["a"] - 1) * jnp.log(abs(event["p"] - 0.25)))
    with pytest.raises(pr.InputError, match=r"Event '0'.*row 1.*p = 0\.25.*infinite"):
        pr.reweight({"a": [2, 0.5]}, model, pr.Catalog([{"p": [0.5, 0.25, 0.1]}], prior=pr.FLAT))


def test_one_warning_names_the_poor_events_at_the_users_line():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        pr.reweight(normal_draws(), normal_model, normal_catalog(centres=(0, 12, -13)))
    (warning,) = caught
    assert warning.category is pr.ReweightingWarning and warning.filename == __file__
    assert all(text in str(warning.message) for text in ("'B'", "'C'", "samples or more")) and "'A'" not in str(
        warning.message
    )


def test_progress(catalog, capsys):
    for progress in (True, False):
        pr.reweight(normal_draws(), normal_model, catalog, progress=progress)
        assert ("Reweighting" in capsys.readouterr().err) == progress


def test_resample_follows_the_marginal_weights(catalog, result):
    drawn = pr.resample(result, catalog, 50_000)["theta"]
    assert drawn.dims == ("event", "sample")
    assert_mean(drawn.sel(event="A").values, pr.weights(result)["A"] @ catalog["A"]["theta"])
    with pytest.raises(pr.InputError, match="'A' does not have the rows"):
        pr.resample(result, normal_catalog(seed=1), 10)


def test_a_users_own_log_evidence_checks_the_prior(catalog):
    draws = normal_draws()
    population = scipy.stats.norm(draws["mu"][:, None], draws["tau"][:, None])
    draws["lnZ"] = np.stack([np.log(population.pdf(t["theta"]).mean(1)) + 7 for t in normal_events(seed=2).values()], 1)
    idata = pr.reweight(draws, normal_model, catalog, log_evidence="lnZ")
    np.testing.assert_allclose(pr.weights(idata)["A"], softmax(population.logpdf(catalog["A"]["theta"]), 1).mean(0))
    with pytest.raises(pr.InputError, match="'B'.*not the one that was fitted"):
        pr.reweight(
            draws, normal_model, pr.Catalog(normal_events(), log_prior=lambda c: c["theta"]), log_evidence="lnZ"
        )


@pytest.mark.parametrize("cut", [{"draw": slice(100)}, {"chain": 0}, {"event": "A"}, {"event": ["A"]}])
def test_a_result_that_was_cut_is_not_summarised_by_stale_weights(cut, result, catalog):
    for use in (pr.weights, pr.diagnose, lambda x: pr.summary(x, catalog), lambda x: pr.plots.forest(x, catalog)):
        with pytest.raises(pr.InputError, match="was cut"):
            use(result.sel(**cut))
