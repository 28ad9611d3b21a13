"""Is each model read rightly, or else refused or warned about? Run: python benchmarks/readings.py --models 60

Generated models are judged against SciPy and quadrature, and models from NumPyro's examples against joint NUTS.
"""

import argparse
import warnings
from collections import Counter
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro import deterministic, handlers, plate, sample
from numpyro.distributions import constraints, transforms
from numpyro.infer.reparam import LocScaleReparam, TransformReparam
from scipy import special, stats

import numpyro_popreweight as pr

EVENTS, SAMPLES, DRAWS, NOISE, SIGMAS = 5, 4000, 4000, 0.5, 5
LINE, POSITIVE, CIRCLE = (-5, 6), (0, 7), (-np.pi, np.pi)


def mixture(*components):
    return dist.MixtureGeneral(dist.Categorical(jnp.array([0.3, 0.7])), list(components), support=constraints.real)


# By name: the default prior's range, the site's distribution, and the same density from SciPy.
FAMILIES = {
    "normal": (LINE, dist.Normal, stats.norm.pdf),
    "laplace": (LINE, dist.Laplace, stats.laplace.pdf),
    "lognormal": (POSITIVE, dist.LogNormal, lambda x, m, s: stats.lognorm.pdf(x, s, scale=np.exp(m))),
    "gamma": (LINE, lambda m, s: dist.Gamma(2 + m, 2 / s), lambda x, m, s: stats.gamma.pdf(x, 2 + m, scale=s / 2)),
    "beta": ((0, 1), lambda m, s: dist.Beta(2 + m, 6 * s), lambda x, m, s: stats.beta.pdf(x, 2 + m, 6 * s)),
    "uniform": (LINE, lambda m, s: dist.Uniform(m - s, m + s), lambda x, m, s: stats.uniform.pdf(x, m - s, 2 * s)),
    "truncated": (
        LINE,
        lambda m, s: dist.TruncatedNormal(m, s, low=m - s),
        lambda x, m, s: stats.truncnorm.pdf(x, -1, np.inf, m, s),
    ),
    "reflected": (
        LINE,
        lambda m, s: dist.TransformedDistribution(
            dist.Exponential(1), transforms.AffineTransform(m + 1, -s, domain=constraints.positive)
        ),
        lambda x, m, s: stats.expon.pdf(m + 1 - x, scale=s),
    ),
    "shifted": (
        LINE,
        lambda m, s: dist.TransformedDistribution(dist.HalfNormal(1), transforms.AffineTransform(m, s)),
        stats.halfnorm.pdf,
    ),
    "folded": (
        LINE,
        lambda m, s: dist.FoldedDistribution(dist.Normal(m, s)),
        lambda x, m, s: stats.foldnorm.pdf(x, abs(m) / s, scale=s),
    ),
    "mixture": (
        LINE,
        lambda m, s: mixture(dist.HalfNormal(s), dist.Normal(m - 1, s)),
        lambda x, m, s: 0.3 * stats.halfnorm.pdf(x, 0, s) + 0.7 * stats.norm.pdf(x, m - 1, s),
    ),
    "spike": (
        LINE,
        lambda m, s: mixture(dist.Delta(0 * m), dist.Normal(m, s)),
        lambda x, m, s: 0.7 * stats.norm.pdf(x, m, s),  # The point mass is added in `exact`.
    ),
    "circular": (CIRCLE, lambda m, s: dist.VonMises(m + 2, 1 / s), lambda x, m, s: stats.vonmises.pdf(x, 1 / s, m + 2)),
    "masked": (LINE, lambda m, s: dist.Normal(m, s).mask(False), lambda x, m, s: np.ones_like(x)),
}
# By name: the second parameter's mean and scale, given the first. With no scale it is a point mass.
SECONDS = {
    "independent": lambda a, m, s: (m + 0 * a, s),
    "dependent": lambda a, m, s: (0.5 * a + m, s),
    "by hand": lambda a, m, s: (0.5 * a + m, s),
    "reparam": lambda a, m, s: (m - 0.3 * a, s),
    "pooled": lambda a, m, s: (m + 0 * a, 0),
    "delta": lambda a, m, s: (m + 0 * a, 0),
    "tied": lambda a, m, s: (0.5 * a + m, 0),
    "derived": lambda a, m, s: (2 * a, 0),  # Its column is computed from the first, and is not measured.
}


def generate(seed):
    rng = np.random.default_rng(seed)
    return argparse.Namespace(
        family=list(FAMILIES)[seed % len(FAMILIES)],
        second=str(rng.choice([*SECONDS, "dependent", "none", "none", "none"])),
        style=str(rng.choice(["centred", "centred", "by hand", "reparam"])),
        plate=bool(rng.integers(2)),
        covariate=bool(rng.integers(2)),
        flat=bool(rng.integers(2)),
        dtype=str(rng.choice(["float32", "float64"])),
    )


def population(case):
    def event(m, s):
        site = FAMILIES[case.family][1]
        if case.style == "by hand" and case.family in ("normal", "laplace", "uniform", "truncated", "shifted"):
            a = deterministic("a", m + s * sample("a_raw", site(0.0, 1.0)))
        elif case.style == "by hand" and case.family == "lognormal":
            a = deterministic("a", jnp.exp(m + s * sample("a_raw", dist.Normal())))
        else:
            a = sample("a", site(m, s))
        if case.second == "none":
            return
        centre, scale = SECONDS[case.second](a, m, s)
        if case.second == "by hand":
            deterministic("b", centre + scale * sample("b_raw", dist.Normal()))
        elif case.second in ("pooled", "tied", "derived"):
            deterministic("b", centre)
        else:
            sample("b", dist.Delta(centre) if case.second == "delta" else dist.Normal(centre, scale))

    def model(x=0.0):
        mu, s = sample("mu", dist.Uniform(0, 1)), sample("s", dist.Uniform(0.4, 1))
        if case.plate:
            with plate("event", EVENTS):
                event(mu + x, s)
        else:
            event(mu + x, s)

    config = {"b": LocScaleReparam(0)} if case.second == "reparam" else {}
    if case.style == "reparam" and case.family in ("normal", "laplace", "lognormal", "reflected", "shifted"):
        config["a"] = LocScaleReparam(0) if case.family in ("normal", "laplace") else TransformReparam()
    return handlers.reparam(model, config=config) if config else model


def exact(case, grid, likelihood, centre_of_b, table, default, hypers):
    """One event's mean and its Monte Carlo error, by parameter, averaged over equally likely hyperparameters."""
    density, z = FAMILIES[case.family][2], np.linspace(-5, 5, 61)
    a, moments, weights = np.append(grid, 0)[:, None], 0, 0
    for m, s in hypers:
        mass = np.append(density(grid, m, s) * (grid[1] - grid[0]), 0.3 * (case.family == "spike"))
        centre, scale = SECONDS.get(case.second, SECONDS["derived"])(a, m, s)
        b = centre + scale * z
        p = mass[:, None] * likelihood(a) * stats.norm.pdf(z)
        if case.second not in ("none", "derived"):
            p = p * stats.norm.pdf(b, centre_of_b(a), NOISE)
        moments += np.array([[np.sum(p * x**k) for k in (1, 2)] for x in (a, b)]) / p.sum() / len(hypers)
        w = density(table["a"], m, s) / default(table["a"])
        if scale:
            w = w * stats.norm.pdf(table["b"], *SECONDS[case.second](table["a"], m, s))
        weights += w / w.sum() / len(hypers)
    variance = np.sum(weights**2) + 1 / DRAWS
    return {k: (x, np.sqrt((xx - x**2) * variance)) for k, (x, xx) in zip("ab", moments, strict=True) if k in table}


def generated(seed):
    """The reweighting to run, and each parameter's true means and their errors."""
    case, rng = generate(seed), np.random.default_rng([seed, 1])
    (low, high), _, density = FAMILIES[case.family]
    step = (high - low) / 2200
    grid, noise = low + step * (np.arange(2200) + 0.5), NOISE * min(1, (high - low) / 3)
    mu, s = rng.uniform(0.3, 0.7, 4), rng.uniform(0.5, 0.9, 4)
    covariate = rng.uniform(-0.4, 0.4, EVENTS) * case.covariate
    default = np.ones_like if case.flat else stats.norm(low + 0.4 * (high - low), (high - low) / 6).pdf
    events, answers = [], []
    for x in covariate:
        p = density(grid, 0.5 + x, 0.7) * (abs(grid - 0.5) < 3)
        true = rng.choice(grid, p=p / p.sum())
        likelihood = stats.norm(true + noise * rng.normal(), noise).pdf
        p = likelihood(grid) * default(grid)
        table = {"a": rng.choice(grid, SAMPLES, p=p / p.sum()) + step * rng.uniform(-0.49, 0.49, SAMPLES)}
        measured = SECONDS.get(case.second, SECONDS["derived"])(true, 0.5 + x, 0.7)[0] + NOISE * rng.normal()
        centre_of_b = np.poly1d([-0.6, measured + 0.6 * true])  # The two measurements are correlated.
        if case.second != "none":
            table["b"] = 2 * table["a"] if case.second == "derived" else rng.normal(centre_of_b(table["a"]), NOISE)
        answers.append(exact(case, grid, likelihood, centre_of_b, table, default, np.c_[mu + x, s]))
        events.append({name: values.astype(case.dtype) for name, values in table.items()})

    def run():
        prior = {"prior": pr.FLAT} if case.flat else {"log_prior": lambda table: np.log(default(table["a"]))}
        catalog = pr.Catalog(events, covariates={"x": covariate} if case.covariate else None, **prior)
        order = rng.permutation(DRAWS) % len(mu)
        return pr.reweight({"mu": mu[order], "s": s[order]}, population(case), catalog, progress=False), catalog

    return run, {name: np.transpose([answer[name] for answer in answers]) for name in answers[0]}


def judge(run, truth):
    """The verdict and its reason. Any exception but an InputError breaks the rule, so it counts as wrong."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            idata, catalog = run()
        except pr.InputError as error:
            return "refused", str(error)
        except Exception as error:
            return "wrong", repr(error)
    worst = 0
    for name, (mean, error) in truth.items():
        if name not in idata["posterior_reweighted"]:
            return "wrong", f"{name!r} is not in the result"
        estimates = [idata["posterior_reweighted"][name].mean(("chain", "draw"), skipna=False).values]
        if np.ndim(mean) == 1 and not caught:
            estimates.append(pr.summary(idata, catalog, var_names=[name])["mean"].values)
        worst = np.maximum(worst, np.max(abs(np.array(estimates) - mean) / error))
    reason = f"off by {worst:.1f} standard errors"
    if doubts := [str(w.message) for w in caught if issubclass(w.category, pr.ReweightingWarning)]:
        return "warned", f"{reason}. {doubts[0]}"
    return "right" if worst < SIGMAS else "wrong", reason


def judge_generated(seed):
    """One of "right", "warned", "refused" and "wrong"."""
    return judge(*generated(seed))[0]


def schools(y):
    mu, tau = sample("mu", dist.Normal(0, 5)), sample("tau", dist.HalfCauchy(5))
    with plate("school", len(y)):
        effect = dist.TransformedDistribution(dist.Normal(0, 1), transforms.AffineTransform(mu, tau))
        sample("y", dist.Normal(sample("theta", effect), 4), obs=y)


def batting(pooling, hits):
    if pooling == "full":
        chance = sample("chance", dist.Uniform())
    elif pooling == "partial":
        mean, count = sample("mean", dist.Uniform()), sample("count", dist.Pareto(1, 1.5))
    elif pooling == "logit":
        centre, spread = sample("centre", dist.Normal(-1, 1)), sample("spread", dist.HalfCauchy(1))
    with plate("player", len(hits)):
        if pooling == "none":
            chance = sample("chance", dist.Uniform())
        elif pooling == "partial":
            chance = sample("chance", dist.Beta(mean * count, count - mean * count))
        elif pooling == "logit":
            chance = jax.nn.sigmoid(sample("log_odds", dist.Normal(centre, spread)))
        sample("hits", dist.Binomial(45, chance), obs=hits)


def admissions(centred, admitted):
    """A department's log odds for women, and the difference for men, with 100 applicants of each."""
    mean = sample("mean", dist.Normal(0, jnp.array([4.0, 1.0])))
    root = sample("scales", dist.HalfNormal(jnp.ones(2)))[:, None] * sample("correlation", dist.LKJCholesky(2, 2))
    with plate("department", len(admitted)):
        if centred:
            effects = sample("effects", dist.MultivariateNormal(mean, scale_tril=root))
        else:
            effects = deterministic("effects", mean + sample("white", dist.Normal(jnp.zeros(2)).to_event(1)) @ root.T)
        sample("admitted", dist.Binomial(100, logits=effects.cumsum(-1)).to_event(1), obs=admitted)


def funnel(y):
    """Neal's funnel, without a plate, and with a measurement of each coordinate."""
    width = jnp.exp(sample("log_variance", dist.Normal(0, 3)) / 2)
    sample("y", dist.Normal(sample("x", dist.Normal(jnp.zeros(len(y)), width)), 1), obs=y)


def autoregression(y):
    """Each state depends on the last, so the events are not independent."""
    memory, state, states = sample("memory", dist.Uniform()), 0.0, []
    for step in sample("steps", dist.Normal(jnp.zeros(len(y)), 1)):
        state = memory * state + step
        states.append(state)
    sample("y", dist.Normal(deterministic("x", jnp.stack(states)), 1), obs=y)


def examples():
    """By name: the joint model, its data, the event parameter, and its samples under a flat prior."""
    rng = np.random.default_rng(0)
    y, hits = rng.normal(0, 2, 8), rng.binomial(45, rng.beta(4, 10, 8))
    admitted = rng.binomial(100, special.expit(rng.normal(0, [1, 0.7], (8, 2)).cumsum(-1)))
    x, chance = rng.normal(y, 1, (SAMPLES, 8)), rng.beta(hits + 1, 46 - hits, (SAMPLES, 8))
    log_odds = special.logit(rng.beta(hits, 45 - hits, (SAMPLES, 8)))
    effects = np.diff(special.logit(rng.beta(admitted, 100 - admitted, (SAMPLES, 8, 2))), prepend=0)
    return {
        "schools, centred": (schools, 4 * y, "theta", 4 * x),
        "schools, reparam": (handlers.reparam(schools, {"theta": TransformReparam()}), 4 * y, "theta", 4 * x),
        "baseball, fully pooled": (partial(batting, "full"), hits, "chance", chance),
        "baseball, not pooled": (partial(batting, "none"), hits, "chance", chance),
        "baseball, partially pooled": (partial(batting, "partial"), hits, "chance", chance),
        "baseball, logit": (partial(batting, "logit"), hits, "log_odds", log_odds),
        "admissions, centred": (partial(admissions, True), admitted, "effects", effects),
        "admissions, whitened": (partial(admissions, False), admitted, "effects", effects),
        "funnel, centred": (funnel, y, "x", x),
        "funnel, reparam": (handlers.reparam(funnel, {"x": LocScaleReparam(0)}), y, "x", x),
        "autoregression": (autoregression, y, "x", x),
    }


def example(model, data, name, samples):
    """Reweighting a joint fit's hyper draws should give back that fit's own event means."""
    kernel = numpyro.infer.NUTS(model, target_accept_prob=0.9)
    mcmc = numpyro.infer.MCMC(kernel, num_warmup=500, num_samples=2000, progress_bar=False)
    mcmc.run(jax.random.key(0), data)
    draws = np.asarray(mcmc.get_samples()[name], float)
    ess = np.minimum(abs(numpyro.diagnostics.effective_sample_size(draws[None])), len(draws))

    def run():
        catalog = pr.Catalog([{name: values} for values in samples.swapaxes(0, 1)], prior=pr.FLAT)
        return pr.reweight(mcmc, model, catalog, model_args=(data,), progress=False), catalog

    return run, {name: (draws.mean(0), draws.std(0) * np.sqrt(1 / ess + 1 / len(draws) + 2 / SAMPLES))}


def tally(cases):
    counts = Counter()
    for label, case in cases:
        verdict, reason = judge(*case)
        counts[verdict] += 1
        if verdict != "right":
            print(f"{verdict}: {label}: {' '.join(reason.split())[:240]}", flush=True)
    return " / ".join(f"{counts[verdict]} {verdict}" for verdict in ("right", "warned", "refused", "wrong"))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", type=int, default=60, help="the number of generated models")
    seeds = range(parser.parse_args().models)
    first = tally((f"seed {seed} {list(vars(generate(seed)).values())}", generated(seed)) for seed in seeds)
    second = tally((label, example(*arguments)) for label, arguments in examples().items())
    print(f"Generated models: {first}\nNumPyro's examples: {second}")
