"""Ten pumps' failure rates: from separate posteriors under the Jeffreys prior to shrunken ones.

Data: Gaver and O'Muircheartaigh (1987).
"""

import argparse
from pathlib import Path

import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd

import numpyro_popreweight as pr

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("data", type=Path, help="the folder that holds classic/pumps.csv")
parser.add_argument("--draws", type=int, default=1000, help="for each chain")
options = parser.parse_args()


def population():
    shape, scale = numpyro.sample("shape", dist.Exponential(1)), numpyro.sample("inverse_scale", dist.Gamma(0.1, 1))
    numpyro.sample("rate", dist.Gamma(shape, scale))


pumps, rng = pd.read_csv(options.data / "classic/pumps.csv"), np.random.default_rng(0)
events = {f"pump {p.pump}": {"rate": rng.gamma(p.failures + 0.5, 1 / p.time, 4000)} for p in pumps.itertuples()}
catalog = pr.Catalog(events, prior={"rate": pr.jeffreys(dist.Poisson)})

idata = pr.reweight(pr.fit(population, catalog, num_samples=options.draws), population, catalog)
print("Failures per thousand hours")
print(pr.summary(idata, catalog)[["original_mean", "original_sd", "mean", "sd", "mcse_mean"]].round(3))
