"""The sections of validation.py in which the samples run out. All use the default settings."""

import baselines
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
from scipy import special, stats

import numpyro_popreweight as pr

NOISES = {"normal": stats.norm(), "skewed": stats.skewnorm(4, -1.2, 1.6), "heavy-tailed": stats.t(4, 0, 0.8)}
HOURS = np.array([0.25, 0.5, 1, 2, 4, 6, 9, 12, 24])


def spread_model():
    mu, tau = numpyro.sample("mu", dist.Normal(0, 2)), numpyro.sample("tau", dist.HalfNormal())
    numpyro.sample("theta", dist.Normal(mu, tau))


def exact_spread(noise, centres):
    """The mean and standard deviation of the spread, by quadrature."""
    mu, tau = np.meshgrid(np.linspace(-1.5, 1.5, 61), np.linspace(0.01, 2.01, 101))
    nodes, shares = special.roots_hermitenorm(40)
    theta = mu[..., None] + tau[..., None] * nodes
    log_posterior = sum(np.log(noise.pdf(theta - centre) @ shares + 1e-300) for centre in centres)
    weights = special.softmax(log_posterior + stats.norm.logpdf(mu, 0, 2) + stats.norm.logpdf(tau))
    mean = (weights * tau).sum()
    return mean, np.sqrt((weights * (tau - mean) ** 2).sum())


def spread_error(shape, seed, **options):
    """For 40 events, the error of the fitted spread's mean in posterior standard deviations; and any warning."""
    rng, noise = np.random.default_rng([1, seed]), NOISES[shape]
    centres = rng.normal(0, 0.2 * (seed // 2 % 4), 40) - noise.rvs(40, rng)
    samples = centres[:, None] + noise.rvs((40, (100, 250)[seed % 2]), rng)
    idata = pr.fit(spread_model, pr.Catalog.from_arrays({"theta": samples}, prior=pr.FLAT), progress=False, **options)
    (mean, sd), record = exact_spread(noise, centres), idata["population_fit"]
    error = (idata["posterior"]["tau"].values.mean() - mean) / sd
    return {"error": error, "warning": record.attrs["warnings"], "smoothed": int(record["smoothed"].sum())}


def errors_of(hyper, model, catalog, name, mean, sd):
    """By event: the weights' ESS, and the root-mean-square error of the means from them and by default."""
    results = [pr.reweight(hyper, model, catalog, smooth=smooth, progress=False) for smooth in (False, "auto")]
    found = [x["reweighting"]["mean"].sel(parameter=name).values for x in results]
    plain, smooth = (np.sqrt((((x - mean) / sd) ** 2).mean(1)) for x in found)
    before, after = (pr.diagnose(x) for x in results)
    return pd.DataFrame({"ess": before["ess"], "weights": plain, "default": smooth, "smoothed": after["smoothed"]})


def with_spread(spread):
    def model():
        numpyro.sample("v", dist.Normal(numpyro.sample("mu", dist.Normal(0 * spread).to_event(1)), spread).to_event(1))

    return model


def normal_events(size, spread, count=20):
    """Correlated events of 4,000 samples under a narrow population, against the closed form."""
    rng = np.random.default_rng(size)
    noise = 0.7 * np.eye(size) + 0.3
    centres = rng.multivariate_normal(np.zeros(size), noise + spread**2 * np.eye(size), count)
    catalog = pr.Catalog([{"v": rng.multivariate_normal(x, noise, 4000)} for x in centres], prior=pr.FLAT)
    mu = rng.normal(0, spread / 4, (4000, size))
    covariance = np.linalg.inv(np.linalg.inv(noise) + np.eye(size) / spread**2)
    means = (centres @ np.linalg.inv(noise) + mu[:, None] / spread**2) @ covariance
    names, sd = [f"v[{i}]" for i in range(size)], np.sqrt(np.diag(covariance) + means.var(0))
    return errors_of({"mu": mu}, with_spread(np.full(size, spread)), catalog, names, means.mean(0), sd)


def pharmacokinetics(spread=0.05, count=20):
    """One compartment, with the logarithms of absorption, clearance, volume and noise; against the true likelihood."""
    rng, typical = np.random.default_rng(0), np.log([1.5, 2.8, 32, 0.35])

    def log_curve(v):
        absorption, clearance, volume = np.exp(np.moveaxis(v[..., :3, None], -2, 0))
        rate = clearance / volume
        shape = (np.exp(-rate * HOURS) - np.exp(-absorption * HOURS)) / (absorption - rate)
        return np.log(320 * absorption / volume * shape + 1e-9)

    def log_likelihood(v, observed):
        return -(((observed - log_curve(v)) / np.exp(v[..., 3:])) ** 2 / 2 + v[..., 3:]).sum(-1)

    truth = rng.normal(typical, spread, (count, 4))
    observed = rng.normal(log_curve(truth), np.exp(truth[:, 3:]))[:, None]
    chains, current = np.repeat(truth[:, None], 4000, 1), np.full((count, 4000), -np.inf)
    for _ in range(400):  # Metropolis, with a chain for each sample.
        moved = chains + rng.normal(size=chains.shape) * np.maximum(chains.std(1, keepdims=True), 0.05) * 0.8
        proposed = log_likelihood(moved, observed) - ((moved - typical) ** 2).sum(-1) / 2
        taken = np.log(rng.random(current.shape)) < proposed - current
        chains[taken], current[taken] = moved[taken], proposed[taken]
    points = rng.normal(typical, spread, (200_000, 4))
    weights = np.array([special.softmax(log_likelihood(points, x)) for x in observed])
    mean = weights @ points
    catalog = pr.Catalog.from_arrays({"v": chains}, prior={"v": dist.Normal(typical)})
    hyper, names = {"mu": np.tile(typical, (4000, 1))}, [f"v[{i}]" for i in range(4)]
    return errors_of(
        hyper, with_spread(np.full(4, spread)), catalog, names, mean, np.sqrt(weights @ points**2 - mean**2)
    )


def gwtc3(samples=300):
    """Some of each event's samples, against the weights of all 1,000."""
    tables, hyper, model = baselines.events(), baselines.hyper(1000), pr.gw.gwtc3_population
    whole = pr.reweight(hyper, model, pr.Catalog(tables, prior="prior"), smooth=False, progress=False)["reweighting"]
    catalog = pr.Catalog({name: {c: x[:samples] for c, x in t.items()} for name, t in tables.items()}, prior="prior")
    return errors_of(hyper, model, catalog, whole["parameter"].values, whole["mean"].values, whole["sd"].values)
