"""Labels, non-centred vectors, nested plates, point estimates and derived quantities, against SciPy and joint fits."""

import dataclasses
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from helpers import assert_mean, assert_weights, group, stats
from numpyro import deterministic, handlers, plate, sample
from numpyro.contrib.module import flax_module, nnx_module
from numpyro.distributions.transforms import AffineTransform, LowerCholeskyAffine, SigmoidTransform
from numpyro.infer import MCMC, NUTS, SVI, Trace_ELBO, autoguide
from numpyro.infer.reparam import TransformReparam
from scipy import special
from scipy import stats as st

import numpyro_popreweight as pr

# The warning of a fall back to the plain path stays an error, so every answer here is from two paths that agree.
pytestmark = pytest.mark.filterwarnings("ignore:(Too few effective|The samples miss)")
slowly = pytest.mark.filterwarnings("ignore:The population is evaluated as it is written")

RNG, SIZE = np.random.default_rng(0), 6
X, Y = RNG.normal(size=(2, SIZE))
HYPER = {"mu": RNG.normal(1, 0.3, 8), "tau": RNG.uniform(1, 2, 8), "f": RNG.uniform(0.2, 0.8, 8)}
MU, TAU, F = (x[:, None] for x in HYPER.values())
ROOT = np.array([[1, 0], [0.6, 1.3]])
EVENTS = {name: {"a": RNG.uniform(0.1, 3, 30), "b": RNG.uniform(0.1, 3, 30)} for name in "ABCDEF"}
VECTORS = {name: {"v": np.c_[t["a"], t["b"]]} for name, t in EVENTS.items()}
CATALOG, VECTOR_CATALOG = pr.Catalog(EVENTS, prior=pr.FLAT), pr.Catalog(VECTORS, prior=pr.FLAT)


def hyper():
    return sample("mu", dist.Normal(1, 2)), sample("tau", dist.LogNormal()), sample("f", dist.Uniform())


def model_of(event, *sizes):
    """A model of one event or, with the sizes of some plates, of all."""

    def model():
        values = hyper()
        with numpyro.plate_stack("event", sizes):
            event(*values, X.reshape(sizes) if sizes else 0.0)

    return model


def white(name="z"):
    return sample(name, dist.Normal(jnp.zeros(2)).to_event(1))


def parts(v):
    deterministic("a", v[..., 0])
    deterministic("b", v[..., 1])
    sample("y", dist.Normal(v.sum(-1)), obs=np.zeros(v.shape[:-1]))


def normal_pair(a, b, mean, scale):
    """The log density of ``mean + scale * ROOT @ z``, by hyper draw and row."""
    mean, scale = np.broadcast_arrays(mean, scale)
    pairs = zip(mean[:, 0], scale[:, 0], strict=True)
    return np.array([st.multivariate_normal([m, m], s**2 * ROOT @ ROOT.T).logpdf(np.c_[a, b]) for m, s in pairs])


def label(mu, tau, f, x):
    k = sample("k", dist.Bernoulli(f), infer={"enumerate": "parallel"})
    a = sample("a", dist.Normal(jnp.where(k, mu + x, -mu), tau))
    deterministic("signed", jnp.where(k, a, -a))
    sample("y", dist.Normal(a), obs=np.zeros(np.shape(x)))


def by_label(a, x, mu=MU, tau=TAU, f=F):
    return np.log(1 - f) + st.norm(-mu, tau).logpdf(a), np.log(f) + st.norm(mu + x, tau).logpdf(a)


def two_labels(mu, tau, f, x):
    j = sample("j", dist.Categorical(jnp.stack([f / 2, f / 2, 1 - f])))
    k = sample("k", dist.Bernoulli(jnp.array([0.1, 0.5, 0.7])[j]))
    sample("a", dist.Uniform(0, 1 + j * tau))
    deterministic("b", mu * k + tau * sample("eta", dist.Normal()))


def expect_two_labels(a, b, x):
    density = 0
    for j, (share, p) in enumerate(zip([F / 2, F / 2, 1 - F], [0.1, 0.5, 0.7], strict=True)):
        of_b = p * st.norm(MU, TAU).pdf(b) + (1 - p) * st.norm(0, TAU).pdf(b)
        density += share * st.uniform(0, 1 + j * TAU).pdf(a) * of_b
    with np.errstate(divide="ignore"):
        return np.log(density)


def whitened(mu, tau, f, x):
    deterministic("v", jnp.expand_dims(mu + x, -1) + white() @ (tau * ROOT).T)


def transformed(mu, tau, f, x):
    base = dist.Normal(jnp.zeros(2)).to_event(1)
    with handlers.reparam(config={"v": TransformReparam()}):
        parts(sample("v", dist.TransformedDistribution(base, LowerCholeskyAffine(mu * jnp.ones(2), tau * ROOT))))


def squashed(mu, tau, f, x):
    steps = [AffineTransform(mu, tau), SigmoidTransform(), AffineTransform(0, 4)]
    with handlers.reparam(config={"a": TransformReparam()}):
        sample("a", dist.TransformedDistribution(dist.Normal(), steps))
    deterministic("b", 10 ** (mu + tau * sample("z", dist.Normal())))


def log10_normal(b):
    return st.norm(MU, TAU).logpdf(np.log10(b)) - np.log(b * np.log(10))


def swapped(mu, tau, f, x):
    v = sample("v", dist.MultivariateNormal(mu * jnp.ones(2), scale_tril=tau * ROOT))
    deterministic("a", jnp.exp(v[..., 1]))
    deterministic("b", v[..., 0])


def mixed_pairs(mu, tau, f, x):
    k = sample("k", dist.Bernoulli(f))
    root = jnp.stack([ROOT, tau * ROOT])[k] * jnp.exp(x)[..., None, None]
    parts(mu + jnp.einsum("...ij,...j->...i", root, white()))


def expect_mixed_pairs(a, b, x):
    narrow, wide = (normal_pair(a, b, MU, scale * np.exp(x)) for scale in (1, TAU))
    return np.logaddexp(np.log(1 - F) + narrow, np.log(F) + wide)


def events_last():
    mu, tau, _ = hyper()
    parts(mu + (tau * ROOT @ sample("z", dist.Normal(jnp.zeros((2, SIZE))))).T)


FORMS = {
    "label": (label, lambda a, b, x: np.logaddexp(*by_label(a, x))),
    "two labels": (two_labels, expect_two_labels),
    "whitened": (whitened, lambda a, b, x: normal_pair(a, b, MU + x, TAU)),
    "transformed": (transformed, lambda a, b, x: normal_pair(a, b, MU, TAU)),
    "swapped": (swapped, lambda a, b, x: normal_pair(b, np.log(a), MU, TAU) - np.log(a)),
    "log-normal": (
        lambda mu, tau, f, x: parts(jnp.exp(mu + white() @ (tau * ROOT).T)),
        lambda a, b, x: normal_pair(np.log(a), np.log(b), MU, TAU) - np.log(a * b),
    ),
    "sigmoid": (
        squashed,
        lambda a, b, x: st.norm(MU, TAU).logpdf(np.log(a / (4 - a))) - np.log(a * (4 - a) / 4) + log10_normal(b),
    ),
    "mixed pairs": (mixed_pairs, expect_mixed_pairs),
}
ONE, PLATE, NESTED = (), (SIZE,), (2, 3)
CASES = [(form, sizes) for form in FORMS for sizes in (ONE, PLATE)] + [("label", NESTED), ("whitened", NESTED)]


def catalog_for(form):
    return VECTOR_CATALOG if form == "whitened" else CATALOG


def expected_for(form, sizes):
    return [FORMS[form][1](**t, x=x if sizes else 0) for t, x in zip(EVENTS.values(), X, strict=True)]


@pytest.mark.parametrize(("form", "sizes"), CASES, ids=str)
def test_weights(form, sizes):
    idata = pr.reweight(HYPER, model_of(FORMS[form][0], *sizes), catalog_for(form))
    for name, expected in zip(EVENTS, expected_for(form, sizes), strict=True):
        assert_weights(idata, name, expected)


@pytest.mark.parametrize(
    ("form", "sizes"),
    [("two labels", ONE), ("label", NESTED), ("whitened", ONE), ("swapped", ONE), ("log-normal", PLATE)],
    ids=str,
)
def test_the_likelihood_of_a_fit(form, sizes):
    model = pr.marginalize(model_of(FORMS[form][0], *sizes), catalog_for(form))
    sites = handlers.trace(handlers.substitute(model, {name: x[0] for name, x in HYPER.items()})).get_trace()
    expected = [special.logsumexp(x[0]) - np.log(30) for x in expected_for(form, sizes)]
    np.testing.assert_allclose(sites["log_evidence"]["value"], expected, rtol=1e-4)
    assert {name for name, x in sites.items() if x["type"] == "sample" and not x["is_observed"]} == set(HYPER)


def test_a_latent_may_have_its_events_last():
    assert_weights(pr.reweight(HYPER, events_last, CATALOG), "B", normal_pair(*EVENTS["B"].values(), MU, TAU))


def test_injections_serve_a_plate_of_alike_non_centred_vectors():
    injections = pr.Injections(EVENTS["A"], total=30, prior=pr.FLAT)
    model = pr.marginalize(model_of(transformed, SIZE), CATALOG, selection=injections)
    sites = handlers.trace(handlers.seed(model, 0)).get_trace()
    np.testing.assert_allclose(sites["log_selection"]["value"], sites["log_evidence"]["value"][0], rtol=1e-5)


def interpolated(mu, tau, f, x):
    k = sample("k", dist.Bernoulli(f))
    a = sample("a", dist.Normal(jnp.where(k, mu + x, -mu), tau))
    sample("b", dist.Normal(jnp.interp(a, np.arange(2.0), np.arange(2.0))))
    deterministic("signed", jnp.where(k, a, -a))


@pytest.mark.parametrize(
    ("event", "sizes"), [(label, ONE), (label, NESTED), pytest.param(interpolated, NESTED, marks=slowly)]
)
def test_a_label_is_drawn_given_the_row_and_the_hyper_draw(event, sizes):
    draws = {name: np.tile(x, 500) for name, x in HYPER.items()} | {"k": np.zeros((4000, *(sizes or PLATE)), int)}
    idata = pr.reweight(draws, model_of(event, *sizes), CATALOG, new_events=["C"], selection=False)
    a, k, signed = (group(idata)[name].values[0] for name in ("a", "k", "signed"))
    used = stats(idata)["hyper_draw"].values[0]
    without, within = by_label(a, X if sizes else 0, *(draws[name][used] for name in HYPER))
    p = special.expit(within - without)

    def scores(p):
        """Of the mean, and of the dependence on the row and on the hyper draw."""
        contrasts = [np.ones_like(p), a - a.mean(0), draws["f"][used] - draws["f"][used].mean(0)]
        return np.abs([((k - p) * c).sum(0) / np.sqrt((p * (1 - p) * c**2).sum(0)) for c in contrasts])

    assert scores(p).max() < 4 < scores(np.broadcast_to(p.mean(0), p.shape))[1:].min()
    np.testing.assert_array_equal(signed, np.where(k, a, -a))
    assert pr.summary(idata, CATALOG).loc[("A", "k"), "mean"] == pytest.approx(k[:, 0].mean())


def test_a_labels_stream_goes_by_the_events_name():
    draws = {name: np.tile(x, 20) for name, x in HYPER.items()}
    whole, part = (group(pr.reweight(draws, model_of(label), x)) for x in (CATALOG, CATALOG.select(["D", "B"])))
    np.testing.assert_array_equal(whole["k"].sel(event=["D", "B"]), part["k"])


def test_membership_after_a_fit_is_as_by_quadrature(rng):
    def population():
        k = sample("k", dist.Bernoulli(sample("f", dist.Uniform())))
        sample("a", dist.Normal(3.0 * k, 1))

    measured, f = np.array([-1, 0, 0.5, 1.5, 2, 4]), np.linspace(0.001, 0.999, 500)[:, None]
    catalog = pr.Catalog([{"a": rng.normal(x, 1, 4000)} for x in measured], prior=pr.FLAT)
    fitted = pr.fit(population, catalog, num_chains=1, num_warmup=200, num_samples=1000)
    low, high = (1 - f) * st.norm(0, 2**0.5).pdf(measured), f * st.norm(3, 2**0.5).pdf(measured)
    expected = np.average(high / (low + high), 0, (low + high).prod(1))
    k = group(pr.reweight(fitted, population, catalog))["k"].values
    tolerances = [assert_mean(k[..., i], p, 0.01) for i, p in enumerate(expected)]
    assert abs(expected[3] - 0.5) > tolerances[3]  # What equal shares would give.


def test_labels_that_are_tied_together_come_from_the_posterior():
    def model():
        mu, tau, f = hyper()
        with plate("event", SIZE):
            sample("a", dist.Normal(mu * sample("k", dist.Bernoulli(f)).cumsum(), tau))

    k = RNG.integers(0, 2, (8, SIZE))
    expected = st.norm(MU * k[:, :3].sum(1, keepdims=True), TAU).logpdf(EVENTS["C"]["a"])
    assert_weights(pr.reweight(HYPER | {"k": k}, model, CATALOG), "C", expected)
    with pytest.raises(pr.InputError, match="'a' cannot be split"):
        pr.reweight(HYPER, model, CATALOG)


def test_nested_plates_agree_with_a_joint_fit_and_reveal_another_order(rng):
    measured = np.array([[-4.0, -1, -2], [3, 0, 5]])

    def model():
        with plate("school", 2, dim=-2):
            centre = sample("centre", dist.Normal(0, 3))
            with plate("pupil", 3):
                a = sample("a", dist.Normal(centre, 1.5))
                deterministic("gain", a - centre)
                sample("y", dist.Normal(a), obs=measured)

    mcmc = MCMC(NUTS(model), num_warmup=200, num_samples=2000, progress_bar=False)
    mcmc.run(jax.random.key(0))
    catalog = pr.Catalog([{"a": rng.normal(x, 1, 4000)} for x in measured.ravel()], prior=pr.FLAT)
    fitted = pr.fit(model, catalog, num_chains=1, num_warmup=200, num_samples=2000)
    joint = np.asarray(mcmc.get_samples()["gain"]).reshape(-1, 6)
    for fit in (mcmc, fitted):
        gain = group(pr.reweight(fit, model, catalog))["gain"].values
        for i in range(6):
            assert_mean(gain[..., i], joint[:, i].mean(), joint[:, i].std() / 1000**0.5)
    with pytest.raises(pr.InputError, match="order"):
        pr.reweight(mcmc, model, catalog.select([catalog.names[i] for i in (0, 3, 1, 4, 2, 5)]))


def data_on_label(mu, tau, f, x):
    k = sample("k", dist.Bernoulli(f))
    sample("y", dist.Normal(sample("a", dist.Normal(mu, tau)), 1 + k), obs=0.0)


def many_labels(mu, tau, f, x):
    sample("a", dist.Normal(sample("k", dist.Bernoulli(f).expand([9]).to_event(1)).sum(-1), tau))


def across_nested_plates():
    mu, _, _ = hyper()
    with plate("row", 2, dim=-2), plate("column", 3):
        sample("b", dist.Normal(sample("a", dist.Normal(mu)).T.reshape(2, 3)))


def in_plate(function):
    return model_of(lambda mu, tau, f, x: function(mu), SIZE)


REFUSALS = {
    "data on a label": (model_of(data_on_label), "'y' depend directly on 'k'"),
    "data on a label, joint": (model_of(data_on_label, SIZE), "'y' depend directly on 'k'"),
    "too many cases": (model_of(many_labels), "'k' take more than 256"),
    "no end": (in_plate(lambda mu: sample("a", dist.Normal(sample("n", dist.Poisson(2.0))))), "'n' is in neither"),
    "part of a vector": (in_plate(lambda mu: deterministic("a", mu + white()[..., 0])), "'a'.*every other part"),
    "not affine": (in_plate(lambda mu: parts((z := white()) * z[..., :1] + mu)), "'a'.*'z'.*inverted"),
    "steps": (in_plate(lambda mu: parts((z := white()) + jnp.floor(z) + mu)), "'a'.*'z'.*inverted"),
    "mixes events": (in_plate(lambda mu: parts(mu + (np.eye(SIZE) + 1) @ white())), "'a'.*'z'.*inverted"),
    "across plates": (across_nested_plates, "'b' cannot be split"),
}


@pytest.mark.parametrize(("model", "message"), REFUSALS.values(), ids=REFUSALS)
def test_refusals(model, message):
    with pytest.raises(pr.InputError, match=message):
        pr.reweight(HYPER, model, CATALOG)


def test_a_fit_of_one_event_does_not_guess_which_latent_is_the_events():
    def model():
        mu, log_scale = sample("mu", dist.Normal()), sample("log_scale", dist.Normal())
        deterministic("a", mu + jnp.exp(log_scale) * sample("z", dist.Laplace()))

    with pytest.raises(pr.InputError, match="'a'.*one per-event latent"):
        pr.marginalize(model, CATALOG)


def test_a_vector_that_all_events_share_is_not_fitted_as_each_ones_own():
    def model():
        v = sample("v", dist.Normal(hyper()[0] * jnp.ones(2)).to_event(1))
        a, b = deterministic("a", v[0]), deterministic("b", v[1])
        with plate("event", SIZE):
            sample("y", dist.Normal(a + b * X), obs=Y)

    with pytest.raises(pr.InputError, match="fixes the column 'a', 'b'"):
        pr.fit(model, CATALOG, smooth=False)


# Point estimates


def line():
    w = numpyro.param("w", jnp.zeros(3))
    sample("a", dist.Normal(w[0] + w[1], jnp.exp(w[2])))


def trained(model, guide, steps=5):
    return SVI(model, guide, numpyro.optim.Adam(0.1), Trace_ELBO()).run(jax.random.key(0), steps, progress_bar=False)


def assert_point(idata, mean, scale, name="A"):
    a, log_weights = EVENTS[name]["a"], st.norm(np.float64(mean), np.float64(scale)).logpdf(EVENTS[name]["a"])
    assert_weights(idata, name, np.tile(log_weights, (4000, 1)), rtol=1e-5)
    assert_mean(group(idata)["a"].sel(event=name).values, special.softmax(log_weights) @ a)


def test_the_shapes_of_the_sites_tell_a_point_from_draws():
    w = np.array([0.5, 1.0, -0.3])
    assert_point(pr.reweight({"w": w}, line, CATALOG), 1.5, np.exp(-0.3))
    assert group(pr.reweight({"w": np.tile(w, (3, 1))}, line, CATALOG)).sizes["draw"] == 3
    density = pr.Density(lambda e, h: dist.Normal(h["mu"], h["tau"]).log_prob(e["a"]))
    assert_point(pr.reweight({"mu": 2, "tau": 0.5}, density, CATALOG), 2, 0.5)


def regression():
    beta, tau = sample("beta", dist.Normal(jnp.zeros(2))), sample("tau", dist.LogNormal())
    with plate("event", SIZE):
        sample("y", dist.Normal(sample("a", dist.Normal(beta[0] + beta[1] * X, tau))), obs=Y)


def test_auto_delta_is_a_point_estimate():
    result = trained(regression, autoguide.AutoDelta(regression))
    beta, tau = result.params["beta_auto_loc"], result.params["tau_auto_loc"]
    for given in (result, result.params):
        assert_point(pr.reweight(given, regression, CATALOG), beta[0] + beta[1] * X[0], tau)


@pytest.mark.parametrize("kind", [autoguide.AutoNormal, autoguide.AutoMultivariateNormal])
def test_another_guide_is_refused_with_a_remedy_that_works(kind):
    guide = kind(regression)
    params = trained(regression, guide).params
    with pytest.raises(pr.InputError, match="guide with a spread.*sample_posterior"):
        pr.reweight(params, regression, CATALOG)
    draws = guide.sample_posterior(jax.random.key(0), params, sample_shape=(8,))
    beta, tau = (np.asarray(draws[name], float) for name in ("beta", "tau"))
    expected = st.norm(beta[:, :1] + beta[:, 1:] * X[0], tau[:, None]).logpdf(EVENTS["A"]["a"])
    assert_weights(pr.reweight(params | draws, regression, CATALOG), "A", expected)


def test_a_guide_may_have_a_spread_in_the_events_own_latents():
    def model():
        with plate("event", SIZE):
            sample("y", dist.Normal(sample("a", dist.Normal(numpyro.param("centre", 1.0), 2))), obs=Y)

    params = trained(model, autoguide.AutoNormal(model)).params
    assert_point(pr.reweight(params, model, CATALOG), params["centre"], 2)


@pytest.mark.parametrize("api", ["linen", "nnx"])
def test_a_flax_module_has_its_trained_weights(api):
    flax = pytest.importorskip(f"flax.{api}", exc_type=ImportError)  # NNX uses parts of JAX that come and go.
    if api == "linen":
        declare = partial(flax_module, "net", flax.Dense(1), input_shape=(1,))
    else:
        declare = partial(nnx_module, "net", flax.Linear(1, 1, rngs=flax.Rngs(0)))

    def model(x):
        sample("a", dist.Normal(declare()(jnp.atleast_1d(x))[0], 1))

    catalog = pr.Catalog(EVENTS, prior=pr.FLAT, covariates={"x": X})
    result = trained(pr.marginalize(model, catalog), lambda: None, 30)
    weights = result.params["net$params"]
    assert weights["bias"].item() > 1  # It starts at 0.
    assert_point(pr.reweight(result, model, catalog), weights["bias"].item() + weights["kernel"].item() * X[0], 1)
    with pytest.raises(pr.InputError, match=r"'net\$params' is a param"):
        pr.fit(model, catalog)


def test_mutable_state_is_refused():
    def model():
        sample("a", dist.Normal(numpyro.primitives.mutable("state", {"mean": 0.0})["mean"], hyper()[1]))

    with pytest.raises(pr.InputError, match="'state' is mutable"):
        pr.reweight(HYPER, model, CATALOG)


def test_fit_takes_a_param_only_once_it_is_fixed():
    def model():
        sample("a", dist.Normal(sample("mu", dist.Normal()), numpyro.param("scale", 1.0)))

    with pytest.raises(pr.InputError, match="'scale' is a param.*marginalize"):
        pr.fit(model, CATALOG)
    fitted = pr.fit(handlers.substitute(model, {"scale": 2.0}), CATALOG, num_chains=1, num_warmup=200)
    mu = np.linspace(-4, 5, 400)[:, None]
    density = st.norm.pdf(mu[:, 0]) * np.prod([st.norm(mu, 2).pdf(t["a"]).mean(1) for t in EVENTS.values()], 0)
    assert_mean(group(fitted, "posterior")["mu"].values, np.average(mu[:, 0], weights=density))


# A Density's derived quantities


def log_density(event, hyper):
    z = deterministic("z", (event["a"] - hyper["mu"]) / hyper["tau"])
    return -(z**2) / 2 - jnp.log(hyper["tau"])


DENSITY = pr.Density(
    log_density,
    hyperprior=hyper,
    derived=lambda e, h: {"above": e["a"] > h["f"], "pair": jnp.stack([e["a"], e["b"] * e["x"]], -1)},
)


def test_a_density_has_derived_quantities():
    catalog = pr.Catalog(EVENTS, prior=pr.FLAT, covariates={"x": X})
    idata = pr.reweight(HYPER, DENSITY, catalog, columns=[], new_events=["B"], selection=False)
    draws, used = group(idata).sel(chain=0), stats(idata)["hyper_draw"].values[0]
    assert_weights(idata, "A", st.norm(MU, TAU).logpdf(EVENTS["A"]["a"]) + np.log(2 * np.pi) / 2)
    np.testing.assert_allclose(draws["z"], (draws["a"] - HYPER["mu"][used]) / HYPER["tau"][used])
    np.testing.assert_array_equal(draws["above"], draws["a"] > HYPER["f"][used])
    np.testing.assert_allclose(draws["pair"], np.stack([draws["a"], draws["b"] * X], -1))
    assert "z" not in handlers.trace(handlers.seed(pr.marginalize(DENSITY, catalog), 0)).get_trace()


@pytest.mark.parametrize(
    ("derived", "message"),
    [
        (lambda e, h: {"b": 2 * e["a"]}, "'b'.*column"),
        (lambda e, h: e["a"], "dict"),
        (lambda e, h: {"share": e["a"] / e["a"].sum()}, "combines different samples"),
        (lambda e, h: {"c": e["c"]}, "asks for 'c'"),
    ],
)
def test_derived_quantities_that_are_refused(derived, message):
    with pytest.raises(pr.InputError, match=message):
        pr.reweight(HYPER, dataclasses.replace(DENSITY, derived=derived), CATALOG)
