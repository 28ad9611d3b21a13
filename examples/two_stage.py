"""A two-stage analysis of simulated counts: each subject's regression alone, and then the population of subjects.

Five coefficients are too many for a subject's samples to resolve the population, so they are smoothed.
"""

import argparse

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.infer import MCMC, NUTS

import numpyro_popreweight as pr

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--subjects", type=int, default=20)
parser.add_argument("--draws", type=int, default=1000, help="for each chain")
parser.add_argument("--compare", action="store_true", help="also fit everything at once")
options = parser.parse_args()

rng, default_prior = np.random.default_rng(0), dist.Normal(jnp.zeros(5), 2).to_event(1)
age = rng.normal(size=options.subjects)
design = np.c_[np.ones(15), rng.normal(0, 0.7, (15, 4))]
truth = rng.multivariate_normal([1, 0.3, -0.3, 0, 0.2], 0.02 * (np.eye(5) + 0.5), len(age)) + 0.1 * age[:, None]
counts = rng.poisson(np.exp(truth @ design.T))


def measure(beta):
    numpyro.sample("counts", dist.Poisson(jnp.exp(beta @ design.T)).to_event(1), obs=counts)


def separately():
    with numpyro.plate("subject", len(age)):
        measure(numpyro.sample("beta", default_prior))


def together():
    mean = numpyro.sample("mean", dist.Normal(jnp.zeros(5)).to_event(1))
    by_age = numpyro.sample("by_age", dist.Normal(jnp.zeros(5), 0.5).to_event(1))
    spread = numpyro.sample("spread", dist.HalfNormal(jnp.full(5, 0.5)).to_event(1))
    root = spread[:, None] * numpyro.sample("root", dist.LKJCholesky(5, 2))
    with numpyro.plate("subject", len(age)):
        z = numpyro.sample("z", dist.Normal(jnp.zeros(5)).to_event(1))
        measure(numpyro.deterministic("beta", mean + age[:, None] * by_age + z @ root.T))


def draws_of(model, count):
    mcmc = MCMC(NUTS(model), num_warmup=500, num_samples=count, progress_bar=False)
    mcmc.run(jax.random.key(0))
    return {name: np.asarray(x) for name, x in mcmc.get_samples().items()}


catalog = pr.Catalog.from_arrays(
    {"beta": draws_of(separately, 4000)["beta"].swapaxes(0, 1)}, prior={"beta": default_prior}
)
idata = pr.reweight(pr.fit(together, catalog, num_samples=options.draws), together, catalog)
print(f"{pr.diagnose(idata)['smoothed'].sum()} of {len(catalog)} subjects are smoothed")
print(pr.summary(idata, catalog)[["original_mean", "original_sd", "mean", "sd", "mcse_mean"]].head(5).round(3))

if options.compare:
    ours = {name: x.values for name, x in idata["posterior"].items()} | {
        "beta": idata["posterior_reweighted"]["beta"].values
    }
    joint = draws_of(together, 10_000)
    for name, x in ours.items():
        gaps = abs(x.mean((0, 1)) - joint[name].mean(0)) / joint[name].std(0).clip(1e-3)
        print(f"{name}: the means differ from a joint fit's by at most {gaps.max():.2f} sd")
