"""Hierarchical problems with exact answers, to test any pipeline against.

Each draws hyperparameters from its hyperprior, events from the population, and data for each event. The exact
answers combine a conjugate update with quadrature over the two hyperparameters.

>>> problem = pr.toy.NormalNormal(num_events=8)
>>> catalog = pr.Catalog(problem.events, log_prior="log_prior")
>>> idata = pr.reweight(problem.hyperposterior(), problem.model, catalog)
>>> exact = problem.exact()
"""

from .exact.toy import BetaBinomial, NormalGamma, NormalNormal, PoissonGamma, SelectedNormal, Toy

__all__ = ["BetaBinomial", "NormalGamma", "NormalNormal", "PoissonGamma", "SelectedNormal", "Toy"]
