"""Fit GWTC-3's population to the 59 O3 events with the O3 injections, and plot it beside the published fit.

Data: the LIGO-Virgo-KAGRA Collaboration and the Gravitational Wave Open Science Center (arXiv:2111.03634).
"""

import argparse
import time
from pathlib import Path

import pandas as pd
from matplotlib import pyplot

import numpyro_popreweight as pr

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("data", type=Path, help="the folder that holds gwtc3_pe, gwtc3_injections and gwtc3_hyperposterior")
parser.add_argument("--draws", type=int, default=700, help="for each of two chains, after half as many of warm-up")
parser.add_argument("--output", type=Path, default=Path(), help="the folder to write in")
options = parser.parse_args()

catalog = pr.read_catalog(options.data / "gwtc3_pe/gwtc3_bbh_69x1000.nc", prior="prior")
catalog = catalog.select([name for name in catalog if name >= "GW19"])  # The injections cover O3 only,
limits = {"z_max": 1.9}  # and reach no further than this.
injections = pr.gw.read_injections(options.data / "gwtc3_injections/o3_found_injections.h5")

start = time.perf_counter()
chains = {"num_warmup": options.draws // 2, "num_samples": options.draws, "num_chains": 2}
idata = pr.fit(pr.gw.gwtc3_population, catalog, selection=injections, model_kwargs=limits, **chains)
print(f"Fitted {len(catalog)} events in {(time.perf_counter() - start) / 60:.1f} minutes.")
pr.save(idata, options.output / "gwtc3_fit.nc")

published = pr.read_posterior(options.data / "gwtc3_hyperposterior/all_samples_PLPP_GWTC3.h5")
names = [name for name in idata["posterior"].data_vars if name != "amax"]
ours, theirs = (pd.DataFrame({name: x["posterior"][name].values.ravel() for name in names}) for x in (idata, published))
table = pd.DataFrame({"median": ours.median(), "published": theirs.median()})
print(table.assign(shift=(ours.median() - theirs.median()) / theirs.std(), width=ours.std() / theirs.std()).round(3))

figure, axes = pyplot.subplots(3, 5, figsize=(11, 5.5), layout="constrained")
for ax, name in zip(axes.flat, names, strict=False):
    style = {
        "bins": 24,
        "range": pd.concat([ours[name], theirs[name]]).quantile([0.001, 0.999]).tolist(),
        "density": True,
    }
    ax.hist(theirs[name], color="0.8", label="published, 69 events", **style)
    ax.hist(ours[name], color="#0072b2", histtype="step", lw=1.5, label="this fit, 59 events", **style)
    ax.set(xlabel=name, yticks=[])
for ax in axes.flat[len(names) :]:
    ax.remove()
figure.legend(*axes.flat[0].get_legend_handles_labels(), loc="lower right", bbox_to_anchor=(0.9, 0.12), frameon=False)
figure.savefig(options.output / "gwtc3_fit.png", dpi=100)
