"""Four pulsars on one line in mass and radius, from their separate NICER posteriors.

Data: Riley et al. (2019), Choudhury et al. (2024), Salmi et al. (2024) and Mauviard et al. (2025). Their priors are
taken as flat, so this is a demonstration and no scientific result.
"""

import argparse
from pathlib import Path

import numpyro
import numpyro.distributions as dist

import numpyro_popreweight as pr

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("data", type=Path, help="the folder that holds nicer_pulsars/")
parser.add_argument("--draws", type=int, default=1000, help="for each chain")
options = parser.parse_args()


def line():
    canonical, slope = numpyro.sample("R", dist.Uniform(9, 15)), numpyro.sample("slope", dist.Normal())
    mass = numpyro.sample("mass", dist.Uniform(1, 2.3))
    numpyro.deterministic("radius", canonical + slope * (mass - 1.4))


catalog = pr.read_catalog(options.data / "nicer_pulsars/mass_radius_samples.csv", event_column="pulsar", prior=pr.FLAT)
idata = pr.reweight(pr.fit(line, catalog, num_samples=options.draws), line, catalog)
canonical = idata["posterior"]["R"].values
print(f"At 1.4 solar masses, R = {canonical.mean():.2f} ± {canonical.std():.2f} km")
print(pr.summary(idata, catalog)[["original_mean", "original_sd", "mean", "sd", "mcse_mean"]].round(3))
