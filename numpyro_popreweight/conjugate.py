"""Conjugate updates, from a NumPyro prior to a NumPyro posterior.

Priors may be batched, or mixtures of the family. Where an update takes several observations, they lie along the
data's last axis, and the other axes broadcast with the prior's. `log_evidence` gives any update's evidence.
"""

from .exact.conjugate import (
    NormalGamma,
    beta_binomial,
    beta_from_moments,
    gamma_from_moments,
    log_evidence,
    normal_gamma,
    normal_normal,
    normal_precision,
    poisson_gamma,
)

__all__ = [
    "NormalGamma",
    "beta_binomial",
    "beta_from_moments",
    "gamma_from_moments",
    "log_evidence",
    "normal_gamma",
    "normal_normal",
    "normal_precision",
    "poisson_gamma",
]
