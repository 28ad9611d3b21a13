"""Smooth likelihoods, against closed forms and quadrature."""

from concurrent.futures import ProcessPoolExecutor
from contextlib import nullcontext
from multiprocessing import get_context

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
import shortfalls
from helpers import assert_mean, few_samples, group, stats
from hypothesis import given
from hypothesis import strategies as some
from numpy.testing import assert_allclose
from numpyro import deterministic, plate, sample
from scipy import special
from scipy import stats as st

import numpyro_popreweight as pr
from numpyro_popreweight.smoothing.likelihood import SmoothLikelihood

RNG = np.random.default_rng(0)
Y = np.array([0, 0.5, 2, -1.5])
LINE = pr.Catalog([{"x": RNG.normal(y, 1, 2000)} for y in Y], prior=pr.FLAT)
CENTRES = RNG.normal(size=(3, 5))
TABLES = {
    name: {"v": RNG.normal(centre, sd, (2000, 5)), "other": np.arange(2000)}
    for name, centre, sd in zip(("sound", "a", "b"), CENTRES * [[0], [1], [1]], (0.25, 1, 1), strict=True)
}
SPACE, MU = pr.Catalog(TABLES, prior=pr.FLAT), {"mu": RNG.normal(0, 0.05, (1000, 5))}
narrow = shortfalls.with_spread(np.full(5, 0.2))
SHORT = {"num_warmup": 200, "num_samples": 500, "num_chains": 2, "progress": False}


@pytest.fixture(scope="module")
def result():
    return pr.reweight(MU, narrow, SPACE)


def assert_as_stated(result, name, expected, catalog=None):
    """Each event's mean, within four of the errors that the summary states."""
    table = pr.summary(result, catalog, var_names=[name])
    assert (abs(table["mean"].values - np.ravel(expected)) < 4 * table["mcse_mean"].values).all(), (table, expected)
    assert (table["mcse_mean"] < 0.2 * table["sd"]).all()


@few_samples
def test_only_events_that_fall_short_are_smoothed_and_they_are_then_right(result):
    plain = pr.reweight(MU, narrow, SPACE, smooth=False)
    assert pr.diagnose(result)["smoothed"].tolist() == [False, True, True] and pr.diagnose(result)["ok"].all()
    assert group(result).sel(event="sound").equals(group(plain).sel(event="sound"))
    exact = (CENTRES[1:] * 0.04 + MU["mu"].mean(0)) / 1.04
    assert_as_stated(result, "v", exact, SPACE.select(["a", "b"]))
    with pytest.raises(AssertionError):
        assert_as_stated(plain, "v", exact, SPACE.select(["a", "b"]))
    draws = group(result)["v"].sel(event="a").values[0]
    assert len(np.unique(draws[:, 0])) > 800
    slope = np.polyfit(MU["mu"].ravel(), (draws - draws.mean(0)).ravel(), 1)[0]  # They are paired with the hyper draws.
    assert slope == pytest.approx(1 / 1.04, abs=4 * 0.2 / 0.05 / 5000**0.5)


def test_everything_says_which_events_are_smoothed_and_agrees_with_the_draws(result, tmp_path):
    pr.save(result, tmp_path / "a.nc")
    result = pr.load(tmp_path / "a.nc")
    draws, table = group(result).sel(event="a"), pr.summary(result, SPACE, var_names=["v"]).loc["a"]
    mean = draws["v"].mean(("chain", "draw")).values
    assert_allclose(table["mean"], mean)
    assert_allclose(table["original_mean"], TABLES["a"]["v"].mean(0))
    assert table["smoothed"].all() and (table["mcse_mean"] > table["sd"] / 1000**0.5).all()
    assert (draws["other"] == stats(result)["index"].sel(event="a")).all()
    assert pr.weights(result).smoothed == ["a", "b"]
    assert_allclose(pr.weights(result)["a"] @ TABLES["a"]["v"], mean, atol=0.01)
    resampled = pr.resample(result, SPACE, 50)
    assert resampled["smoothed"].values.tolist() == [False, True, True]
    assert np.isin(resampled["v"].sel(event="a"), draws["v"]).all()
    assert pr.plots.event(result, SPACE, "a").get_title() == "a (smoothed)"
    assert pr.plots.corner(result, SPACE, "a", ["v[0]", "v[1]"]).get_suptitle() == "a (smoothed)"
    assert "smoothed" in pr.plots.forest(result, SPACE).get_legend_handles_labels()[1]
    pr.report(result, SPACE, tmp_path / "a.html")
    assert "2 of 3 events are smoothed" in (tmp_path / "a.html").read_text("utf-8")


def test_a_density_on_a_worker_with_other_events_gives_the_same_draws(result):
    density = pr.Density(lambda event, hyper: dist.Normal(hyper["mu"], 0.2).log_prob(event["v"]).sum(-1))
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        alone = pr.reweight(MU, density, SPACE.select(["b"]), executor=pool)
    assert_allclose(group(alone)["v"].sel(event="b"), group(result)["v"].sel(event="b"), atol=1e-6)


SHAPES = {
    "normal": (st.norm(1, 2), []),
    "gamma": (st.gamma(3), []),
    "log-normal": (st.lognorm(1.5, scale=1e30), [0]),
    "beta": (st.beta(2, 7), [0, 1]),
    "cut off": (st.truncnorm(-0.5, np.inf, 7, 2), []),
    "flat": (st.uniform(2, 3), [2, 5]),
    "heavy": (st.t(3), []),
}


@given(some.sampled_from(list(SHAPES)), some.integers(0, 99))
def test_a_fitted_density_has_the_samples_distribution(shape, seed):
    (truth, bounds), levels = SHAPES[shape], np.linspace(1e-4, 1 - 1e-4, 4001)
    (event,) = pr.Catalog([{"x": truth.rvs(2000, random_state=seed)}], prior=pr.FLAT).events.values()
    fitted = SmoothLikelihood(event, event.samples(["x"], {}), {"x": bounds}).best
    points = truth.ppf(levels)
    ratios = np.exp(fitted.log_likelihood(points[:, None])) / truth.pdf(points)
    assert abs(np.cumsum(ratios) / len(levels) - levels).max() < st.kstwo(2000).isf(1e-3)


@pytest.mark.parametrize("prior", [st.gamma(2, scale=0.5), st.halfcauchy(scale=0.5)], ids=["gamma", "Cauchy"])
def test_a_bounded_parameter_with_weights_a_covariate_and_a_prior_column(prior, rng):
    def model(scale):
        sample("x", dist.Gamma(sample("shape", dist.Exponential(0.001)), 1000 / scale))

    grid, counts, scales = np.linspace(1e-4, 6, 20_000), np.array([1, 3]), np.array([0.5, 1])
    rows, likelihood = rng.exponential(1, 4000), lambda x, n: st.poisson.pmf(n, 2 * x)
    tables = [
        {"x": rows, "p": prior.pdf(rows), "w": likelihood(rows, n) * prior.pdf(rows) / np.exp(-rows)} for n in counts
    ]
    catalog = pr.Catalog(tables, prior="p", weights="w", covariates={"scale": scales})
    shapes = np.linspace(300, 2000, 400)
    result = pr.reweight({"shape": shapes}, model, catalog, smooth=True)
    for i, (count, scale) in enumerate(zip(counts, scales, strict=True)):
        joint = st.gamma.pdf(grid, shapes[:, None], scale=scale / 1000) * likelihood(grid, count)
        assert_mean(group(result)["x"].values[..., i], (joint @ grid / joint.sum(1)).mean())
        # Without the prior divided out, this would be a factor of two or more.
        assert np.ptp(stats(result)["log_evidence"].values[0, :, i] - np.log(joint.sum(1))) < 0.35


def test_a_prior_that_a_float32_fit_has_used():
    prior = dist.Normal(jnp.zeros(5), 20).to_event(1)
    kept = jax.make_jaxpr(prior.log_prob)(jnp.zeros(5))
    catalog = pr.Catalog({"sound": TABLES["sound"]}, prior={"v": prior})
    assert pr.diagnose(pr.reweight(MU, narrow, catalog))["ok"].all() and kept


@few_samples
def test_a_fit_reaches_a_spread_that_the_samples_cannot_resolve():
    found = shortfalls.spread_error("normal", 4, num_chains=2)
    assert abs(found["error"]) < 0.4 < abs(shortfalls.spread_error("normal", 4, smooth=False, num_chains=2)["error"])
    assert found["smoothed"] > 20 and "cut" not in found["warning"]


def unit_width():
    sample("x", dist.Normal(sample("mu", dist.Normal(0, 5)), 1))


def test_reweight_follows_its_fit():
    fitted = pr.fit(unit_width, LINE.select(["0", "1", "2"]), smooth=True, **SHORT)
    assert_mean(fitted["posterior"]["mu"].values, Y[:3].sum() / 2 / (1.5 + 1 / 25), 0.02)
    assert pr.diagnose(pr.reweight(fitted, unit_width, LINE, selection=False))["smoothed"].tolist() == [1, 1, 1, 0]
    assert not pr.diagnose(pr.reweight(fitted, unit_width, LINE, smooth=False))["smoothed"].any()
    assert pr.diagnose(pr.reweight(pr.leave_out(fitted, ["0"]), unit_width, LINE, smooth=True))["smoothed"].all()
    with pytest.raises(pr.InputError, match="disagrees"):
        pr.reweight(fitted, lambda: sample("x", dist.Normal(sample("mu", dist.Normal()), 2)), LINE)


def test_a_label_is_drawn_given_the_fresh_draw():
    def model():
        k = sample("k", dist.Bernoulli(sample("f", dist.Uniform())))
        sample("x", dist.Normal(k, 0.02))

    draws = group(pr.reweight({"f": np.full(2000, 0.5)}, model, LINE, smooth=True))
    assert (draws["x"].round() == draws["k"]).all()
    assert_mean(draws["k"].values[..., 1], 0.5, 0.02)


def spike(size):
    def model():
        share = sample("share", dist.Uniform())
        parts = [dist.Normal(0, 2), dist.Delta(0.25)]
        mixing = dist.Categorical(jnp.stack([1 - share, share]))
        with plate("event", size) if size else nullcontext():
            x = sample("x", dist.MixtureGeneral(mixing, parts, support=dist.constraints.real))
            deterministic("on_it", x == 0.25)

    return model


@pytest.mark.parametrize("size", [0, len(Y)])
def test_a_point_mass(size):
    shares = np.linspace(0, 1, 201)[:, None]
    on, off = shares * st.norm.pdf(Y, 0.25), (1 - shares) * st.norm.pdf(Y, 0, 5**0.5)
    posterior = special.softmax(np.log(on + off).sum(1))
    result = pr.reweight(pr.fit(spike(size), LINE, **SHORT), spike(size), LINE)
    assert_mean(result["posterior"]["share"].values, posterior @ shares[:, 0], 0.01)
    for i, expected in enumerate(posterior @ (on / (on + off))):
        assert_mean(group(result)["on_it"].values[..., i], expected, 0.015)
    assert pr.predictive_check(result, spike(size), LINE).predicted["x"].isin([0.25]).any()


PLANE = pr.Catalog([{"x": RNG.normal(y, 0.5, 2000), "y": RNG.normal(1 + y, 0.5, 2000)} for y in Y], prior=pr.FLAT)


@pytest.mark.parametrize("size", [0, len(Y)])
def test_a_curve(size):
    def model():
        intercept = sample("intercept", dist.Normal(0, 5))
        with plate("event", size) if size else nullcontext():
            deterministic("y", intercept + sample("x", dist.Normal(0, 100)))

    result = pr.reweight(pr.fit(model, PLANE, **SHORT), model, PLANE)
    intercept = result["posterior"]["intercept"].values
    assert_mean(intercept, 1 / (1 + 0.125 / 25), 0.01)
    assert intercept.std() == pytest.approx(0.125**0.5, rel=0.15)
    assert_allclose(group(result)["y"] - group(result)["x"], np.broadcast_to(intercept[..., None], (2, 500, 4)))
    assert_as_stated(result, "x", Y + (1 - intercept.mean()) / 2)


def test_a_curve_that_no_hyperparameter_moves():
    def model():
        deterministic("y", sample("x", dist.Normal(sample("mu", dist.Normal()), 100)))

    assert_as_stated(pr.reweight({"mu": np.zeros(2000)}, model, PLANE), "y", Y + 0.5)


def test_a_noise_level_that_all_events_share(rng):
    data = rng.normal(rng.normal(size=(4, 1)), 0.7, (4, 10))
    squares = 9 * data.var(1, ddof=1)
    sigma = np.sqrt(squares[:, None] / rng.chisquare(9, (4, 2000)))
    samples = {"theta": rng.normal(data.mean(1)[:, None], sigma / 10**0.5), "sigma": sigma}
    catalog = pr.Catalog.from_arrays(samples, log_prior=lambda columns: -np.log(columns["sigma"]))

    def model():
        noise = sample("sigma", dist.LogNormal())
        with plate("event", 4, dim=-2):
            sample("data", dist.Normal(sample("theta", dist.Normal()), noise), obs=data)

    grid = np.linspace(0.3, 1.5, 400)[:, None]
    terms = st.norm.logpdf(data.mean(1), 0, np.sqrt(1 + grid**2 / 10)) - 9 * np.log(grid) - squares / (2 * grid**2)
    posterior = special.softmax(terms.sum(1) + st.lognorm.logpdf(grid[:, 0], 1))
    result = pr.reweight(pr.fit(model, catalog, **SHORT), model, catalog)
    assert_mean(result["posterior"]["sigma"].values, posterior @ grid[:, 0], 0.005)
    assert (group(result)["sigma"] == result["posterior"]["sigma"]).all()
    assert_as_stated(result, "theta", posterior @ (data.mean(1) / (1 + grid**2 / 10)))


def test_complete_pooling():
    def model():
        x = sample("x", dist.Normal(0, 100))
        with plate("event", len(Y)):
            sample("data", dist.Normal(x, 1), obs=Y)

    draws = pr.fit(model, LINE, **SHORT)["posterior"]["x"].values
    assert_mean(draws, Y.mean(), 0.02)
    assert draws.std() == pytest.approx(0.5, rel=0.15)  # With the data counted twice it would be 0.35.


def test_an_event_far_from_the_population_is_not_explained_away():
    def model():
        sample("x", dist.Normal(sample("mu", dist.Normal()), 0.1))

    for smooth in ("auto", True):
        with pytest.warns(pr.ReweightingWarning, match="miss the population"):
            result = pr.reweight({"mu": np.full(100, 8.0)}, model, LINE.select(["0"]), smooth=smooth)
        assert pr.diagnose(result)["smoothed"].item() == (smooth is True)


@few_samples
@pytest.mark.parametrize("prior", [st.uniform(0, 50), st.gamma(2)], ids=["flat", "gamma"])
def test_a_point_mass_on_a_bound(prior, rng):
    def model():
        mixing, parts = (
            dist.Categorical(sample("shares", dist.Dirichlet(jnp.ones(2)))),
            [dist.Delta(0.0), dist.Exponential()],
        )
        deterministic(
            "none", sample("x", dist.MixtureGeneral(mixing, parts, support=dist.constraints.nonnegative)) == 0
        )

    grid = np.linspace(0, 20, 200_001)[1:]
    likelihoods = [lambda x: np.exp(-3 * x), lambda x: x * np.exp(-3 * x), st.norm(0.7, 0.4).pdf]
    tables = [
        {"x": np.interp(rng.random(8000), np.cumsum(p := f(grid) * prior.pdf(grid)) / p.sum(), grid)}
        for f in likelihoods
    ]
    catalog = pr.Catalog(tables, log_prior=lambda columns: prior.logpdf(columns["x"]))
    result = pr.reweight({"shares": np.full((4000, 2), 0.5)}, model, catalog)
    exact = [f(0) / (f(0) + (f(grid) * np.exp(-grid)).sum() * 1e-4) for f in likelihoods]
    table = pr.summary(result, var_names=["none"])
    assert (abs(table["mean"] - exact) <= 4 * table["mcse_mean"] + 1e-3).all() and pr.diagnose(result)["ok"].sum() >= 2


@pytest.mark.parametrize(
    ("model", "truth"),
    [
        (lambda: sample("x", dist.Exponential(100 * sample("a", dist.LogNormal()))), st.gamma(2)),
        (pr.Density(lambda event, hyper: -((hyper["a"] * event["x"] / 0.05) ** 2)), st.norm(3.6)),
    ],
    ids=["a power of the distance", "perhaps no bound"],
)
def test_an_answer_between_the_samples_and_a_bound_is_flagged(model, truth):
    catalog = pr.Catalog([{"x": truth.ppf(RNG.permutation(1000) / 1000 + 0.0005)}], prior=pr.FLAT)
    for smooth in ("auto", True):
        with pytest.warns(pr.ReweightingWarning):
            assert not pr.diagnose(pr.reweight({"a": np.ones(100)}, model, catalog, smooth=smooth))["ok"].any()


def test_rounded_samples_and_a_column_that_is_carried_along(rng):
    catalog = pr.Catalog([{"x": rng.normal(size=4000).round(1), "y": rng.normal(size=4000)}], prior=pr.FLAT)
    result = pr.reweight(
        {"mu": np.full(2000, 0.33)}, lambda: sample("x", dist.Normal(sample("mu", dist.Normal()), 0.02)), catalog
    )
    assert_as_stated(result, "x", 0.33, catalog)
    carried = pr.summary(result, catalog).loc["0", "y"]
    assert abs(carried["mean"]) < 4 * carried["mcse_mean"] and carried["mcse_mean"] > 0.3


def line():
    deterministic("y", sample("a", dist.Normal(0, 5)) + sample("x", dist.Normal()))


def test_refusals(rng):
    x, draws = rng.normal(size=500), {"mu": np.zeros(10), "a": np.zeros(10)}
    for model, table, options, message in [
        (unit_width, {"x": x}, {"smooth": "yes"}, "smooth must be"),
        (unit_width, {"x": x.round()}, {"smooth": True}, "'0' cannot be smoothed.*'x' is discrete"),
        (unit_width, {"x": x[:20]}, {"smooth": True}, "worth 20 independent"),
        (line, {"x": x, "y": x[::-1]}, {"smooth": False}, "fixes the column 'y'.*smooth=False"),
        (line, {"x": x, "y": x**2}, {}, "function of the others"),
    ]:
        with pytest.raises(pr.InputError, match=message):
            pr.reweight(draws, model, pr.Catalog([table], prior=pr.FLAT), **options)
    with pytest.raises(pr.InputError, match="where no injection lies"):
        pr.fit(line, PLANE, selection=pr.Injections({"x": x, "y": x}, total=1000, prior=pr.FLAT))


@pytest.mark.parametrize(("scale", "sd"), [(1, 2), (0.3, 1)])
def test_scatter_in_a_model_of_one_event_is_not_fitted_as_a_curve(scale, sd):
    def model():
        scatter = scale * sample("e", dist.Normal(0, sd))
        deterministic("y", sample("a", dist.Normal(0, 5)) * sample("x", dist.Normal()) + scatter + (sd - 1) * mean())

    def mean():
        return sample("b", dist.Normal(0, 5)) if sd > 1 else 0

    with pytest.raises(pr.InputError, match="per-event latent"):
        pr.fit(model, PLANE)


def test_correlated_subjects_with_a_covariate_match_the_exact_posterior(rng):
    age, spread = rng.normal(size=12), 0.2
    centres = rng.normal(0.5 * age[:, None], 1.02, (12, 4))
    catalog = pr.Catalog.from_arrays(
        {"v": rng.normal(centres[:, None], 1, (12, 2000, 4))}, prior=pr.FLAT, covariates={"age": age}
    )

    def model(age):
        mean, covariance = sample("slope", dist.Normal(0, 100)) * age, np.eye(4) + sample("shared", dist.Uniform())
        sample("v", dist.MultivariateNormal(mean, spread**2 * covariance))

    fitted = pr.fit(model, catalog, **SHORT)
    slope = fitted["posterior"]["slope"].values
    assert_mean(slope, age @ centres.mean(1) / (age @ age), 0.005)
    assert slope.std() == pytest.approx(((1.04 / 4 + 0.02) / (age @ age)) ** 0.5, rel=0.15)
    assert pr.diagnose(pr.reweight(fitted, model, catalog))["smoothed"].all()
