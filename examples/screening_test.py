"""A screening test as a reweighting: 95% sensitivity, 1% false alarms, and a prevalence of 0.5%."""

import numpyro
import numpyro.distributions as dist

import numpyro_popreweight as pr


def population():
    numpyro.sample("ill", dist.Bernoulli(numpyro.sample("prevalence", dist.Uniform())))


# Under a flat prior, each state's weight is the probability that it gives a positive result.
catalog = pr.Catalog({"patient": {"ill": [0, 1], "positive": [0.01, 0.95]}}, prior=pr.FLAT, weights="positive")
idata = pr.reweight({"prevalence": [0.005]}, population, catalog)
print(f"P(ill given a positive result) = {pr.weights(idata)['patient'][1]:.3f}")
