"""Each form of model gets the weights that SciPy gives, or a refusal that names the site."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
import xarray as xr
from helpers import assert_weights, few_samples, group, normal_model
from numpyro import deterministic, handlers, plate, sample
from numpyro.infer.reparam import LocScaleReparam, TransformReparam
from scipy import special
from scipy import stats as st

import numpyro_popreweight as pr
from numpyro_popreweight.catalog.events import Form
from numpyro_popreweight.population.layout import Layout
from numpyro_popreweight.population.model import Model

pytestmark = few_samples

RNG = np.random.default_rng(0)
X, Y, GROUP = np.array([0.5, -1.0, 2.0]), np.array([1.0, 2.0, 3.0]), np.array([1, 0, 1])
HYPER = {"mu": RNG.normal(1, 0.3, 16), "tau": RNG.uniform(1, 2, 16), "f": RNG.uniform(0.2, 0.8, 16)}
MU, TAU, F = (x[:, None] for x in HYPER.values())
EVENTS = {
    name: {
        "theta": RNG.uniform(0.1, 3, n),
        "q": RNG.uniform(0, 3, n),
        "v": RNG.normal(size=(n, 2)),
        "k": RNG.integers(0, 2, n),
    }
    for name, n in zip("ABC", (20, 31, 25), strict=True)
}
CATALOG, WITH_X = pr.Catalog(EVENTS, prior=pr.FLAT), pr.Catalog(EVENTS, prior=pr.FLAT, covariates={"x": X})
COV = np.array([[1, 0.6], [0.6, 2]])


def hyper():
    return sample("mu", dist.Normal()), sample("tau", dist.HalfNormal())


def fraction():
    f = sample("f", dist.Uniform())
    return dist.Categorical(jnp.stack([f, 1 - f]))


def dependent():
    mu, tau = hyper()
    theta = sample("theta", dist.TruncatedNormal(mu, tau, low=1))
    sample("q", dist.Uniform(0, jnp.sqrt(theta - 1) + 1))  # NaN wherever theta is outside its support.


def expect_dependent(t, i):
    q = st.uniform(0, np.sqrt(abs(t["theta"] - 1)) + 1).logpdf(t["q"])
    return st.truncnorm((1 - MU) / TAU, np.inf, MU, TAU).logpdf(t["theta"]) + q


def vector(x=0.0):
    mu, tau = hyper()
    sample("v", dist.MultivariateNormal(jnp.stack([mu + x, mu + 0 * x], -1), tau * COV))


def expect_vector(t, x):
    return np.array(
        [st.multivariate_normal([m + x, m], s * COV).logpdf(t["v"]) for m, s in zip(MU[:, 0], TAU[:, 0], strict=True)]
    )


def discrete():
    (mu, tau), mixing = hyper(), fraction()
    k = sample("k", mixing)
    sample("theta", dist.Normal(jnp.stack([mu, -mu])[k], tau))


def expect_discrete(t, i):
    return np.log(np.where(t["k"], 1 - F, F)) + st.norm(np.where(t["k"], -MU, MU), TAU).logpdf(t["theta"])


def uniforms():
    return dist.MixtureGeneral(fraction(), [dist.Uniform(0, 1), dist.Uniform(0, 3)])


def mixture_without_support():
    sample("theta", uniforms())


def same_family():
    mu, tau = hyper()
    sample("theta", dist.MixtureSameFamily(fraction(), dist.Normal(jnp.stack([mu, -mu]), tau)))


def expect_same_family(t, i):
    return np.log(F * st.norm(MU, TAU).pdf(t["theta"]) + (1 - F) * st.norm(-MU, TAU).pdf(t["theta"]))


def regression(x):
    mu, tau = hyper()
    sample("theta", dist.Normal(mu * x, tau))


def joint(x=X):
    mu, tau = hyper()
    numpyro.factor("selection", -3 * mu**2)
    sample("calibration", dist.Normal(mu), obs=0.3)
    with plate("event", len(x)):
        theta = sample("theta", dist.Normal(mu * x, tau))
        sample("y", dist.Normal(theta, 1), obs=Y)


def joint_without_plate():
    mu, tau = hyper()
    theta = sample("theta", dist.Normal(mu * X, tau).to_event(1))
    sample("y", dist.Normal(theta[np.array([0, 0, 1, 2])]), obs=np.ones(4))


def joint_by_group():
    mu, tau = hyper()
    with plate("event", 3, dim=-2):
        sample("theta", dist.Normal((jnp.stack([mu, -mu])[GROUP] + np.eye(3) @ (X * tau))[:, None], tau))


class EventPlate(plate):
    """A plate around the event sites only, which turns a one-event model into a joint one."""

    def process_message(self, msg):
        if msg.get("name") in EVENTS["A"]:
            super().process_message(msg)


def in_plate(model, size=3):
    def joint_model(**covariates):
        with EventPlate("event", size):
            model(**covariates)

    return joint_model


def by_hand():
    mu, tau = hyper()
    with plate("event", 3):
        theta = deterministic("theta", jnp.exp(mu * X - tau * sample("eta", dist.Normal())))
        sample("y", dist.Normal(theta), obs=Y)


def transformed():
    mu, tau = hyper()
    sample("theta", dist.TransformedDistribution(dist.Normal(), dist.transforms.AffineTransform(mu, tau)))


def masked():
    mu, tau = hyper()
    with plate("event", 3), handlers.mask(mask=GROUP == 1):
        sample("theta", dist.Normal(mu, tau))


def expect_normal(t, i):
    return st.norm(MU, TAU).logpdf(t["theta"])


def expect_regression(t, i):
    return st.norm(MU * X[i], TAU).logpdf(t["theta"])


def density(function, **options):
    return pr.Density(lambda e, h: function(e, h["mu"], h["tau"]), **options)


CASES = {
    "dependent": (dependent, CATALOG, expect_dependent),
    "dependent, joint": (in_plate(dependent), CATALOG, expect_dependent),
    "vector": (vector, CATALOG, lambda t, i: expect_vector(t, 0)),
    "vector, joint": (in_plate(vector), WITH_X, lambda t, i: expect_vector(t, X[i])),
    "discrete": (discrete, CATALOG, expect_discrete),
    "discrete, joint": (in_plate(discrete), CATALOG, expect_discrete),
    "mixture without support": (
        mixture_without_support,
        CATALOG,
        lambda t, i: np.log(F * (t["theta"] < 1) + (1 - F) / 3),
    ),
    "transformed mixture": (
        lambda: sample("theta", dist.TransformedDistribution(uniforms(), dist.transforms.ExpTransform())),
        CATALOG,
        lambda t, i: np.where(t["theta"] > 1, np.log((F * (t["theta"] < np.e) + (1 - F) / 3) / t["theta"]), -np.inf),
    ),
    "same family": (same_family, CATALOG, expect_same_family),
    "same family, joint": (in_plate(same_family), CATALOG, expect_same_family),
    "covariate": (regression, WITH_X, expect_regression),
    "joint": (joint, CATALOG, expect_regression),
    "joint with covariates": (joint, WITH_X, expect_regression),
    "joint without a plate": (joint_without_plate, CATALOG, expect_regression),
    "joint by group": (
        joint_by_group,
        CATALOG,
        lambda t, i: st.norm([MU, -MU][GROUP[i]] + X[i] * TAU, TAU).logpdf(t["theta"]),
    ),
    "reparam": (handlers.reparam(normal_model, {"theta": LocScaleReparam(0)}), CATALOG, expect_normal),
    "reparam, joint": (handlers.reparam(joint, {"theta": LocScaleReparam()}), CATALOG, expect_regression),
    "transform reparam": (handlers.reparam(transformed, {"theta": TransformReparam()}), CATALOG, expect_normal),
    "non-centred by hand": (by_hand, CATALOG, lambda t, i: st.lognorm(TAU, scale=np.exp(MU * X[i])).logpdf(t["theta"])),
    "mask": (masked, CATALOG, lambda t, i: expect_normal(t, i) * GROUP[i]),
    "density with a covariate": (
        density(lambda e, mu, tau: dist.Normal(mu * e["x"], tau).log_prob(e["theta"])),
        WITH_X,
        expect_regression,
    ),
    "density for arrays": (
        density(lambda e, mu, tau: jax.nn.logsumexp(-((e["theta"][:, None] - jnp.stack([mu, tau])) ** 2), axis=1)),
        CATALOG,
        lambda t, i: np.logaddexp(-((t["theta"] - MU) ** 2), -((t["theta"] - TAU) ** 2)),
    ),
    "density for one sample": (
        density(lambda e, mu, tau: -jnp.sum((e["v"] - mu) ** 2)),
        CATALOG,
        lambda t, i: -((t["v"] - MU[..., None]) ** 2).sum(-1),
    ),
    "density far from normalised": (
        density(lambda e, mu, tau: 1e4 * (mu - 1) - e["theta"] ** tau),
        CATALOG,
        lambda t, i: 1e4 * (MU - 1) - t["theta"] ** TAU,
    ),
}


@pytest.mark.parametrize(("model", "catalog", "expected"), CASES.values(), ids=CASES)
def test_weights(model, catalog, expected):
    idata = pr.reweight(HYPER, model, catalog)
    for position, name in enumerate(catalog):
        assert_weights(idata, name, expected(EVENTS[name], position))


@pytest.mark.parametrize("case", ["dependent", "mixture without support"])
def test_weights_without_validation(case):
    with numpyro.validation_enabled(False):
        test_weights(*CASES[case])


def test_a_per_event_latent_may_come_from_the_posterior():
    def model():
        mu, tau = hyper()
        with plate("event", 3):
            sample("theta", dist.Normal(sample("u", dist.Normal(mu)), tau))

    u = RNG.normal(size=(16, 3))
    assert_weights(
        pr.reweight(HYPER | {"u": u}, model, CATALOG), "C", st.norm(u[:, 2:], TAU).logpdf(EVENTS["C"]["theta"])
    )


@pytest.mark.parametrize("wrap", [lambda model: model, in_plate])
def test_derived_sites_are_recomputed_at_each_pair(wrap):
    def model(x):
        mu, tau = hyper()
        theta = sample("theta", dist.Normal(deterministic("centre", 2 * mu), tau))
        deterministic("r", theta * x / tau)
        deterministic("above", theta > mu)

    stale = {"centre": np.zeros(16), "above": np.zeros((16, 3))}
    idata = pr.reweight(HYPER | stale, wrap(model), WITH_X, new_events=["B"], selection=False)
    used, draws = group(idata, "sample_stats_posterior_reweighted")["hyper_draw"].values[0], group(idata).sel(chain=0)
    assert_weights(idata, "A", st.norm(2 * MU, TAU).logpdf(EVENTS["A"]["theta"]))
    np.testing.assert_allclose(draws["r"], draws["theta"] * X / HYPER["tau"][used])
    np.testing.assert_array_equal(draws["above"], draws["theta"] > HYPER["mu"][used])
    assert pr.summary(idata, WITH_X).loc[("A", "r"), "mean"] == pytest.approx(draws["r"][:, 0].mean())


def test_a_joint_models_statistic_of_all_events():
    def model():
        with plate("event", 3):
            deterministic("spread", jnp.ptp(sample("theta", dist.Normal(sample("u", dist.Normal())))))

    draws = group(pr.reweight({"u": np.zeros((16, 3))}, model, CATALOG))
    np.testing.assert_allclose(draws["spread"], np.ptp(draws["theta"].values, axis=-1))


def test_parameters_settles_a_clash():
    events = {name: table | {"mu": table["q"]} for name, table in EVENTS.items()}
    idata = pr.reweight(HYPER, normal_model, pr.Catalog(events, prior=pr.FLAT), parameters=["theta"])
    assert_weights(idata, "A", expect_normal(EVENTS["A"], 0))
    with pytest.raises(pr.InputError, match=r"'mu'.*parameters=\['theta'\]"):
        pr.reweight(HYPER, normal_model, pr.Catalog(events, prior=pr.FLAT))


def test_a_density_must_say_which_factors_of_the_prior_it_replaces():
    catalog = pr.Catalog(EVENTS, prior={"theta": dist.Exponential(), "q": dist.Exponential(2)})
    function = lambda e, mu, tau: -((e["theta"] - mu * e["q"]) ** 2)  # noqa: E731
    with pytest.raises(pr.InputError, match="parameters="):
        pr.reweight(HYPER, density(function), catalog)
    idata = pr.reweight(HYPER, density(function, parameters=["theta"]), catalog)
    assert_weights(idata, "A", function(EVENTS["A"], MU, TAU) + EVENTS["A"]["theta"])


def then(extra):
    def model():
        mu, tau = hyper()
        extra(sample("theta", dist.Normal(mu, tau)), mu)

    return model


def plated(site, size=3, **options):
    def model():
        mu, _ = hyper()
        with plate("event", size, **options):
            site(mu)

    return model


REFUSALS = {
    "factor": (then(lambda theta, mu: numpyro.factor("extra", -theta)), "factor 'extra'.*Density"),
    "data on hyper": (
        then(lambda theta, mu: sample("y", dist.Normal(theta + mu), obs=1.0)),
        "site 'y' depend directly on 'mu'",
    ),
    "latent below": (then(lambda theta, mu: sample("z", dist.Normal(theta))), "'z'.*Add it to the catalog"),
    "missing hyper": (then(lambda theta, mu: sample("sigma", dist.Normal())), "'sigma' is in neither"),
    "letter case": (then(lambda theta, mu: sample("Q", dist.Normal(mu))), "'Q'.*letter case"),
    "learned param": (lambda: sample("theta", dist.Normal(numpyro.param("loc", 0.0))), "'loc' is in neither"),
    "latent in plate": (
        plated(lambda mu: sample("theta", dist.Normal(sample("z", dist.Normal(mu))))),
        "'z' is in neither",
    ),
    "wrong plate": (plated(lambda mu: sample("theta", dist.Normal(mu)), 5), "'theta'.*plate 'event' of size 5"),
    "subsample": (plated(lambda mu: sample("theta", dist.Normal(mu)), subsample_size=2), "'event' subsamples"),
    "scale": (handlers.scale(normal_model, 2.0), "'theta' is scaled"),
    "tied events": (
        plated(lambda mu: sample("q", dist.Normal(sample("theta", dist.Normal(mu)).mean()))),
        "'q' cannot be split",
    ),
    "neighbours": (
        plated(lambda mu: sample("q", dist.Normal(sample("theta", dist.Normal(mu))[::-1]))),
        "'q' cannot be split",
    ),
    "process": (
        lambda: sample("theta", dist.MultivariateNormal(hyper()[0] + X, np.eye(3) + 1)),
        "'theta' cannot be split",
    ),
    "no inverse": (
        plated(lambda mu: deterministic("theta", mu + sample("eta", dist.Normal()) ** 2)),
        "'theta'.*'eta'.*inverted",
    ),
    "scalar for vector": (lambda: sample("v", dist.Normal(*hyper())), r"'v' has shape \(\).*to_event"),
    "no parameter": (hyper, "No latent site.*Density"),
    "bare density": (lambda event, hyper: 0.0, r"Density\("),
    "not JAX": (density(lambda e, mu, tau: special.erf(e["theta"])), "jax.numpy"),
    "mixes samples": (density(lambda e, mu, tau: e["theta"] / e["theta"].sum()), "combines different samples"),
    "unknown name": (pr.Density(lambda e, h: e["theta"] * h["sigma"]), "asks for 'sigma'"),
}


@pytest.mark.parametrize(("model", "message"), REFUSALS.values(), ids=REFUSALS)
def test_refusals(model, message):
    with pytest.raises(pr.InputError, match=message):
        pr.reweight(HYPER, model, CATALOG)


def test_a_joint_models_events_must_be_in_the_fits_order():
    posterior = xr.Dataset({name: ("draw", x) for name, x in HYPER.items()}, {"school": ["B", "A", "C"]})
    with pytest.raises(pr.InputError, match="'school'.*another order"):
        pr.reweight(posterior, joint, CATALOG)


@pytest.mark.parametrize("model", [regression, vector, discrete])
def test_a_plate_does_not_reach_the_inner_loop(model):
    size = 700
    covariates = {} if model is discrete else {"x": np.linspace(0, 1, size)}
    layout = Layout.of(pr.Catalog([EVENTS["A"]] * size, prior=pr.FLAT, covariates=covariates))
    stages = Model(in_plate(model, size)).read(layout, dict.fromkeys(HYPER, Form((), np.dtype(float)))).density
    assert not any(
        size in node.shape
        for node in (*stages.inner_loop, *stages.draw_terms, *stages.event_terms, *stages.sample_terms)
    )


def test_a_joint_fits_own_draws_reveal_a_catalog_in_the_wrong_order(rng):
    mu = rng.normal(1, 0.3, 1000)
    posterior = {"mu": mu, "tau": np.ones(1000), "theta": rng.normal((mu[:, None] * X + Y) / 2, 0.5**0.5)}
    catalog = pr.Catalog(
        {name: {"theta": rng.normal(y, 1, 4000)} for name, y in zip("ABC", Y, strict=True)}, prior=pr.FLAT
    )
    pr.reweight(posterior, joint, catalog)
    with pytest.raises(pr.InputError, match="'A'.*order"):
        pr.reweight(posterior, joint, catalog.select(["B", "A", "C"]))
