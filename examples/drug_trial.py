"""Experts expect a response rate of 0.4, with variance 0.01. Then 15 of 20 patients respond."""

import numpyro.distributions as dist

from numpyro_popreweight import conjugate

prior = conjugate.beta_from_moments(0.4, 0.01)
posterior = conjugate.beta_binomial(prior, 15, 20)
for name, beta in (("prior", prior), ("posterior", posterior)):
    print(f"{name}: Beta({beta.concentration1:.1f}, {beta.concentration0:.1f}), mean {beta.mean:.3f}")

experts, flat = (conjugate.log_evidence(conjugate.beta_binomial, beta, 15, 20) for beta in (prior, dist.Beta(1, 1)))
print(f"log Bayes factor of the experts' prior against a flat one: {experts - flat:.2f}")
