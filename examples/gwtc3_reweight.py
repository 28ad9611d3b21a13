"""Reweight GWTC-3's 69 binary black holes by the published population fit.

Data: the LIGO-Virgo-KAGRA Collaboration and the Gravitational Wave Open Science Center (arXiv:2111.03634).
"""

import argparse
import time
from pathlib import Path

import numpy as np
import pandas as pd

import numpyro_popreweight as pr


def gwpopulation_weights(draws, catalog):
    """The marginal weights from gwpopulation's own densities."""
    from bilby.hyper.model import Model
    from gwpopulation.conversions import convert_to_beta_parameters
    from gwpopulation.models import mass, redshift, spin

    model = Model([mass.SinglePeakSmoothedMassDistribution(), spin.iid_spin, redshift.PowerLawRedshift()], cache=False)
    columns = catalog[catalog.names[0]]
    block = {column: np.stack([catalog[name][column] for name in catalog], dtype=float) for column in columns}
    total = 0
    for values, share in draws.value_counts(normalize=True).items():
        hyper, _ = convert_to_beta_parameters(dict(zip(draws, values, strict=True)))
        ratio = model.prob(block, **hyper) / block["prior"]
        total += share * ratio / ratio.sum(1, keepdims=True)
    return total


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("data", type=Path, help="the folder that holds gwtc3_pe and gwtc3_hyperposterior")
parser.add_argument("--draws", type=int, help="use this many hyper draws, not all 11,469")
parser.add_argument("--compare", action="store_true", help="check against gwpopulation, which takes minutes")
parser.add_argument("--output", type=Path, default=Path(), help="the folder to write in")
options = parser.parse_args()
data = options.data.parent if options.data.name == "gwtc3_pe" else options.data

catalog = pr.read_catalog(data / "gwtc3_pe/gwtc3_bbh_69x1000.nc", prior="prior")
published = pr.read_posterior(data / "gwtc3_hyperposterior/all_samples_PLPP_GWTC3.h5")["posterior"]
draws = pd.DataFrame({name: x.values.ravel() for name, x in published.items()})
if options.draws:  # The rows are sorted by likelihood, so the first few would not do.
    draws = draws.sample(options.draws, random_state=0)

start = time.perf_counter()
idata = pr.reweight(draws, pr.gw.gwtc3_population, catalog)
print(f"Reweighted {len(catalog)} events by {len(draws):,} draws in {time.perf_counter() - start:.1f} s.")
print(pr.diagnose(idata).sort_values("shift", key=abs).tail(5)[["ess", "shifted", "shift", "ok"]])

heaviest = idata["posterior_reweighted"]["mass_1"].idxmax("event").to_series().value_counts(normalize=True)
print("Probability of having the heaviest primary:", heaviest.head(3).round(3).to_dict())

pr.save(idata, options.output / "gwtc3.nc")
pr.report(idata, catalog, options.output / "gwtc3.html")
pr.plots.corner(idata, catalog, "GW190521", ["mass_1", "mass_ratio", "a_1", "redshift"]).savefig(
    options.output / "GW190521.png", dpi=130
)

if options.compare:
    distance = abs(np.array(list(pr.weights(idata).values())) - gwpopulation_weights(draws, catalog)).sum(1) / 2
    distance[pr.diagnose(idata)["smoothed"]] = 0  # Their draws are no rows.
    print(f"Largest total variation from gwpopulation: {distance.max():.1e}, for {catalog.names[distance.argmax()]}.")
