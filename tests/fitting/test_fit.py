import arviz as az
import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from helpers import assert_mean, few_samples, group, normal_catalog, normal_events, normal_model
from jax.scipy.special import log_ndtr
from numpyro.infer import MCMC, NUTS, SVI, Trace_ELBO
from numpyro.infer.autoguide import AutoDelta
from numpyro.infer.util import log_density
from scipy import special, stats
from test_models import CASES, HYPER

import numpyro_popreweight as pr

CHAINS = {"num_warmup": 300, "num_samples": 2000, "num_chains": 2}


def unit_width(spread=2.0):
    numpyro.sample("theta", dist.Normal(numpyro.sample("mu", dist.Normal(0, spread)), 1))


def log_detected(hyper):
    return log_ndtr(hyper["mu"] / np.sqrt(2))


def stratified(centres, size=2000):
    """Normal posteriors as quantiles, so that the chains' error is the only one."""
    offsets = stats.norm.ppf((np.arange(size) + 0.5) / size)
    return pr.Catalog(
        {name: {"theta": centre + offsets} for name, centre in zip("ABCD", centres, strict=False)}, prior=pr.FLAT
    )


def injections():
    theta = np.linspace(-12, 12, 4001)
    table = {"theta": theta, "detected": stats.norm.cdf(theta)}
    return pr.Injections(table, total=len(theta), prior={"theta": dist.Uniform(-12, 12)}, weights="detected")


@pytest.fixture(scope="module", params=["function", "injections"])
def selected(request):
    selection = log_detected if request.param == "function" else injections()
    return pr.fit(unit_width, stratified((0.5, 1, 2)), selection=selection, **CHAINS), selection


def assert_moments(draws, mean, sd, wrong=(), extra_error=0.0):
    tolerance = assert_mean(draws.values, mean, extra_error)
    assert_mean((draws.values - mean) ** 2, sd**2, 2 * sd * extra_error)
    assert all(abs(value - mean) > 1.2 * tolerance for value in wrong)


def test_the_exact_answers_with_selection(selected):
    idata, _ = selected
    assert_moments(group(idata, "posterior")["mu"], -0.1006, 1.1295, wrong=[1.0])
    result = pr.reweight(idata, unit_width, stratified((0.5, 1, 2, 3)))
    assert pr.diagnose(result)["in_fit"].tolist() == [True, True, True, False]
    assert_moments(group(result)["theta"].sel(event="A"), 0.1997, 0.9049)
    mu = group(idata, "posterior")["mu"]
    chains_error = 0.5 * mu.std().item() / np.sqrt(float(az.ess(mu.to_dataset())["mu"]))
    assert_moments(
        group(result)["theta"].sel(event="D"), 1.8819, 0.8385, wrong=[2.013, 1.450], extra_error=chains_error
    )


def test_a_new_event_without_a_record(selected):
    idata, selection = selected
    catalog = stratified((0.5, 1, 2, 3))
    recorded = pr.reweight(idata, unit_width, catalog)
    told = pr.reweight(group(idata, "posterior"), unit_width, catalog, new_events=["D"], selection=selection)
    np.testing.assert_allclose(pr.weights(told)["D"], pr.weights(recorded)["D"], rtol=1e-6)


def test_leave_out_agrees_with_a_refit(selected):
    idata, selection = selected
    without = pr.leave_out(idata, ["C"])
    refit = group(pr.fit(unit_width, stratified((0.5, 1)), selection=selection, rng_key=1, **CHAINS), "posterior")["mu"]
    error = np.sqrt(
        sum(x.var().item() / float(az.ess(x.to_dataset())["mu"]) for x in (refit, group(idata, "posterior")["mu"]))
    )
    tolerance = assert_mean(group(without, "posterior")["mu"].values, refit.mean(), error)
    assert abs(refit.mean() + 0.1006) > tolerance and group(without, "posterior").attrs["pareto_k"] < 0.7
    back = pr.reweight(without, unit_width, stratified((0.5, 1, 2)))
    assert pr.diagnose(back)["in_fit"].tolist() == [True, True, False]
    assert_mean(group(back)["theta"].sel(event="C").values, (2 - 0.1006) / 2, error)


def test_the_record_guards_reweight(selected, tmp_path):
    pr.save(selected[0], tmp_path / "fit.nc")
    idata = pr.load(tmp_path / "fit.nc").isel(draw=slice(None, None, 10))
    pr.reweight(idata, unit_width, normal_catalog(centres=(0.5, 1, 2), size=5000))  # Other samples of the same events.
    events = {name: stratified((0.5, 1, 2))[name] for name in "ABC"}
    with pytest.raises(pr.InputError, match="not the one that was fitted"):
        pr.reweight(idata, unit_width, pr.Catalog(events, prior={"theta": dist.Normal(0, 1.5)}))
    with pytest.raises(pr.InputError, match="not the one that was fitted"):
        pr.reweight(
            idata, pr.Density(lambda e, h: -((e["theta"] - h["mu"]) ** 2) / 8), pr.Catalog(events, prior=pr.FLAT)
        )
    with pytest.raises(pr.InputError, match="'0'.*same evidence as the fitted 'A'"):
        pr.reweight(idata, unit_width, pr.Catalog(events.values(), prior=pr.FLAT))
    with pytest.raises(pr.InputError, match="'A'.*count it twice"):
        pr.reweight(idata, unit_width, pr.Catalog(events, prior=pr.FLAT), new_events=["A"])
    with pytest.raises(pr.InputError, match="no event 'Z'"):
        pr.leave_out(idata, ["Z"])


def test_resampling_says_when_a_refit_is_needed(selected):
    idata = selected[0].isel(draw=slice(200))
    with pytest.warns(pr.ReweightingWarning, match="D: as a new event.*Refit"):
        pr.reweight(idata, unit_width, stratified((0.5, 1, 2, 14)))


def test_the_flat_prior_answer_and_model_comparison():
    catalog = stratified((2, 0, -1))
    wide = pr.fit(unit_width, catalog, model_args=(100.0,), **CHAINS)
    result = pr.reweight(wide, unit_width, catalog, model_args=(100.0,))
    assert_moments(group(result)["theta"].sel(event="A"), 1.1667, 0.8165, wrong=[1.375])
    offset = pr.fit(
        lambda: numpyro.sample("theta", dist.Normal(numpyro.sample("mu", dist.Normal(2.5, 0.1)), 1)), catalog, **CHAINS
    )
    assert az.compare({"offset": offset, "wide": wide}).index[0] == "wide"
    loo = az.loo(offset, pointwise=True)
    np.testing.assert_allclose(
        loo["loo_i" if az.__version__[0] == "0" else "elpd_i"],
        stats.norm(2.48, 2.01**0.5).logpdf([2, 0, -1]),
        atol=0.05,
    )
    with pytest.warns(pr.ReweightingWarning, match="Refit"):
        pr.leave_out(wide, ["A", "B", "C"])


@pytest.mark.parametrize(
    "case", ["dependent", "vector, joint", "discrete", "covariate", "joint", "reparam, joint", "non-centred by hand"]
)
def test_marginalize_is_equation_2(case):
    model, catalog, expected = CASES[case]
    with jax.enable_x64(True):
        _, sites = log_density(pr.marginalize(model, catalog), (), {}, {name: x[0] for name, x in HYPER.items()})
    log_weights = [expected(catalog[name], i)[0] for i, name in enumerate(catalog)]
    np.testing.assert_allclose(
        sites["events"]["fn"].log_factor, [special.logsumexp(x) - np.log(len(x)) for x in log_weights]
    )
    assert not {"theta", "y", "eta", "theta_decentered"} & set(sites) and ("selection" in sites) == (
        case in ("joint", "reparam, joint")
    )


def test_the_poisson_likelihood_and_the_errors():
    def model():
        unit_width()
        numpyro.sample("K", dist.LogUniform(1, 100))

    catalog, found = stratified((0.5, 1, 2), 50), injections()
    with jax.enable_x64(True):
        marginalised, poisson = (
            log_density(pr.marginalize(model, catalog, selection=found, rate=rate), (), {}, {"mu": 0.4, "K": 9.0})
            for rate in (None, "K")
        )
    xi, table = stats.norm.cdf(0.4 / np.sqrt(2)), found.found.table()
    assert float(poisson[0]) - float(marginalised[0]) == pytest.approx(3 * np.log(9 * xi) - 9 * xi, abs=3e-3)
    ratios = [stats.norm(0.4).pdf(catalog[name]["theta"]) for name in catalog]
    events = sum(x.var() / x.mean() ** 2 / len(x) for x in ratios)
    v = stats.norm(0.4).pdf(table["theta"]) * table["detected"]
    for (_, sites), count in ((marginalised, 3), (poisson, 9 * xi)):
        assert float(sites["log_likelihood_variance"]["value"]) == pytest.approx(
            events + count**2 * v.var() / v.mean() ** 2 / len(v), 1e-3
        )
        assert float(sites["min_event_ess"]["value"]) == pytest.approx(min(x.sum() ** 2 / (x**2).sum() for x in ratios))


def test_the_users_own_mcmc_and_svi_in_either_precision():
    model = pr.marginalize(unit_width, stratified((0.5, 1, 2)), selection=log_detected)
    mcmc = MCMC(NUTS(model), num_warmup=200, num_samples=1500, progress_bar=False)
    mcmc.run(jax.random.key(0))
    assert_mean(np.asarray(mcmc.get_samples()["mu"]), -0.1006)
    pr.reweight(mcmc, unit_width, stratified((0.5, 1, 2)), log_evidence="log_evidence")
    grid = np.linspace(-2, 2, 4001)
    log_posterior = -(grid**2) / 8 - sum((d - grid) ** 2 / 4 + special.log_ndtr(grid / np.sqrt(2)) for d in (0.5, 1, 2))
    with jax.enable_x64(True):
        fitted = SVI(model, AutoDelta(model), numpyro.optim.Adam(0.05), Trace_ELBO()).run(
            jax.random.key(0), 400, progress_bar=False
        )
        assert float(fitted.params["mu_auto_loc"]) == pytest.approx(grid[log_posterior.argmax()], abs=0.01)


def test_gradients_are_right_with_samples_outside_the_support():
    def careless(event, hyper):
        gap = event["theta"] - hyper["low"]
        return jnp.where(gap > 0, hyper["k"] * jnp.log(gap) - jnp.sqrt(gap), -jnp.inf)

    def hyperprior():
        numpyro.sample("low", dist.Normal())
        numpyro.sample("k", dist.Normal())

    with jax.enable_x64(True):
        model = pr.marginalize(pr.Density(careless, hyperprior=hyperprior), normal_catalog(), selection=injections())
        at = jax.jit(lambda x: log_density(model, (), {}, {"low": x[0], "k": x[1]})[0])
        point = np.array([0.2, 2.0])
        np.testing.assert_allclose(
            jax.grad(at)(point), [(at(point + h) - at(point - h)) / 2e-6 for h in 1e-6 * np.eye(2)], rtol=1e-6
        )


def narrow():
    numpyro.sample(
        "theta", dist.Normal(numpyro.sample("mu", dist.Normal()), numpyro.sample("tau", dist.LogUniform(1e-6, 3)))
    )


def test_a_spike_does_not_trap_the_default_fit_and_the_cut_is_announced():
    events = normal_events(centres=[0.0] * 8, size=100)
    for table in events.values():
        table["theta"][0] = 0.25  # A value that all share makes the estimated likelihood unbounded.
    with pytest.warns(pr.ReweightingWarning, match="The posterior is cut.*max_variance=1"):
        idata = pr.fit(narrow, pr.Catalog(events, prior=pr.FLAT), num_chains=2, smooth=False)
    assert (
        group(idata, "posterior")["tau"].min() > 0.02
        and group(idata, "sample_stats")["log_likelihood_variance"].max() < 1
    )
    assert group(idata, "population_fit").attrs["fraction_near_cut"] > 0.01


def test_the_fields_other_cuts():
    catalog, cuts = normal_catalog(), pr.Cuts(min_event_ess=30, min_injection_ess=300)
    with jax.enable_x64(True):
        model = pr.marginalize(normal_model, catalog, selection=injections(), cuts=cuts)
        for mu, tau, allowed in ((0.0, 2.0, True), (7.0, 1.0, False), (0.5, 0.2, False)):
            sites = log_density(model, (), {}, {"mu": mu, "tau": tau})[1]
            assert (sites["min_event_ess"]["value"] > 30 and sites["injection_ess"]["value"] > 300) == allowed
            assert sites["cuts"]["fn"].log_factor == 0 if allowed else sites["cuts"]["fn"].log_factor < -15


def test_short_chains_are_reported(catalog, capsys):
    with pytest.warns(pr.ReweightingWarning, match="did not converge for 'mu'"):
        pr.fit(unit_width, catalog, num_warmup=5, num_samples=20, num_chains=1, progress=True)
    assert "Fitting" in capsys.readouterr().err and jnp.zeros(1).dtype == np.float32


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (
            lambda: numpyro.sample("theta", dist.Uniform(numpyro.sample("low", dist.Uniform(3, 4)), 9)),
            {},
            "no starting point.*'C'",
        ),
        (pr.Density(lambda e, h: e["theta"]), {}, "hyperprior="),
        (lambda: (unit_width(), numpyro.sample("k", dist.Poisson(0.5))), {}, "'k'.*finitely many"),
        (
            lambda: numpyro.sample(
                "x", dist.Normal(numpyro.sample("m", dist.Normal()), numpyro.sample("theta", dist.HalfNormal()))
            ),
            {},
            "'x'",
        ),
        (unit_width, {"rate": "R"}, "rate='R'"),
        (unit_width, {"selection": lambda hyper: hyper["nu"]}, "asks for 'nu'"),
        (unit_width, {"selection": 0.5}, "selection="),
    ],
)
def test_refusals(model, options, message, catalog):
    with pytest.raises(pr.InputError, match=message):
        pr.fit(model, catalog, **options)


@few_samples
def test_eight_schools_match_the_reference_joint_posterior(data, rng):
    def model():
        mu, tau = numpyro.sample("mu", dist.Normal(0, 5)), numpyro.sample("tau", dist.HalfCauchy(5))
        numpyro.sample("theta", dist.Normal(mu, tau))

    schools, reference = (pd.read_csv(data / "classic" / f"eight_schools{x}.csv") for x in ("", "_reference_draws"))
    separate = pr.conjugate.normal_normal(dist.Normal(0, 50), schools[["y"]].values, schools[["sigma"]].values)
    events = [
        {"theta": rng.normal(loc, scale, 16_000)} for loc, scale in zip(separate.loc, separate.scale, strict=True)
    ]
    catalog = pr.Catalog(events, prior={"theta": dist.Normal(0, 50)})
    idata = pr.reweight(pr.fit(model, catalog, **CHAINS), model, catalog)
    theta, exact = group(idata)["theta"].values, reference.filter(like="theta").values
    samples_error = pr.summary(idata, catalog)["mcse_mean"].max()
    for statistic in (*(lambda x, i=i: x[..., i] for i in range(8)), lambda x: np.ptp(x, axis=-1)):
        tolerance = assert_mean(
            statistic(theta), statistic(exact).mean(), np.hypot(statistic(exact).std() / 100, samples_error)
        )
    assert (
        np.ptp(pr.resample(idata, catalog, 4000)["theta"].values, axis=0).mean()
        > np.ptp(exact, axis=1).mean() + tolerance
    )


@few_samples
def test_rat_tumours_match_a_joint_fit_of_the_same_model(data, rng):
    def model(rats, tumours):
        mean, size = numpyro.sample("mean", dist.Uniform()), numpyro.sample("size", dist.Pareto(1, 1.5))
        with numpyro.plate("experiment", len(rats)):
            theta = numpyro.sample("theta", dist.Beta(mean * size, (1 - mean) * size))
            numpyro.sample("tumours", dist.Binomial(rats, theta), obs=tumours)

    table = pd.read_csv(data / "classic" / "rat_tumours.csv")
    arguments = table["rats"].values, table["tumours"].values
    mcmc = MCMC(NUTS(model), num_warmup=500, num_samples=4000, progress_bar=False)
    mcmc.run(jax.random.key(0), *arguments)
    catalog = pr.Catalog(
        [{"theta": rng.beta(1 + x, 1 + n - x, 2000)} for n, x in zip(*arguments, strict=True)], prior=pr.FLAT
    )
    fitted = pr.fit(model, catalog, model_args=arguments, num_warmup=200, num_samples=750, num_chains=2)
    theta, joint = (
        group(pr.reweight(fitted, model, catalog, model_args=arguments))["theta"].values,
        np.asarray(mcmc.get_samples()["theta"]),
    )
    for statistic in (lambda x: x[..., 0], lambda x: x[..., 70], lambda x: x.max(-1), lambda x: x.std(-1)):
        assert_mean(statistic(theta), statistic(joint).mean(), statistic(joint).std() / np.sqrt(500))
