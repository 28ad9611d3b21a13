"""Hierarchical problems with exact answers, to test any pipeline against.

Each draws hyperparameters from its hyperprior, events from the population, and data for each event. The exact
answers combine a conjugate update with quadrature over the two hyperparameters.

>>> import numpyro_popreweight as pr
>>> problem = pr.toy.NormalNormal(num_events=8)
>>> catalog = pr.Catalog(problem.events, log_prior="log_prior")
>>> idata = pr.reweight(problem.hyperposterior(), problem.model, catalog)
>>> error = pr.summary(idata, catalog)["mean"] - problem.exact()["mean"]
>>> bool(error.abs().max() < 0.05)
True
"""

from .exact.toy import BetaBinomial, NormalGamma, NormalNormal, PoissonGamma, SelectedNormal, Toy

__all__ = ["BetaBinomial", "NormalGamma", "NormalNormal", "PoissonGamma", "SelectedNormal", "Toy"]
