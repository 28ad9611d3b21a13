"""Calibration, convergence and the diagnostics' error rates, on the toys: python benchmarks/validation.py"""

import argparse
import subprocess
import sys
import warnings
from pathlib import Path

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import shortfalls
from matplotlib.figure import Figure
from scipy import stats

import numpyro_popreweight as pr

TOYS = [pr.toy.NormalNormal, pr.toy.BetaBinomial, pr.toy.PoissonGamma, pr.toy.NormalGamma, pr.toy.SelectedNormal]
EVENTS = 2  # With few events, counting one twice matters most.


def calibrate(toy, worlds, num_samples, num_draws, smooth="auto"):
    """The rank of the true θ among its draws, by world and event, for the right analysis and for wrong ones.

    Each world is an independent simulation with hyperparameters of its own. One chain fits them all side by side.
    """
    problems = [toy(EVENTS, num_samples, rng_key=seed) for seed in range(worlds)]
    first, name = problems[0], toy.parameters[0]
    events = [table for problem in problems for table in problem.events.values()]
    catalog = pr.Catalog(events, log_prior="log_prior", covariates={"world": np.arange(worlds).repeat(EVENTS)})

    def model(world):
        own = {
            key: numpyro.sample(key, dist.Uniform(*span).expand([worlds]))[world] for key, span in toy.bounds.items()
        }
        with numpyro.handlers.block(hide=list(own)), numpyro.handlers.substitute(data=own):
            first.model()

    def fit(selection):
        return pr.fit(
            model,
            catalog,
            selection=selection,
            num_warmup=100,
            num_samples=num_draws // 2,
            num_chains=2,
            smooth=smooth,
            progress=False,
        )

    def ranks(idata, **options):
        draws = pr.reweight(idata["posterior"], model, catalog, smooth=smooth, progress=False, **options)[
            "posterior_reweighted"
        ][name].values
        below = (draws < np.concatenate([problem.truth[name] for problem in problems])).sum((0, 1))
        return ((below + np.random.default_rng(0).random(len(below))) / (num_draws + 1)).reshape(worlds, EVENTS)

    fitted = fit(first.selection and (lambda hyper: first.selection(hyper).mean()))
    found = {"right": ranks(fitted), "counted twice": ranks(fitted, new_events=catalog.names, selection=False)}
    if first.selection:
        found["ξ forgotten"] = ranks(fit(None))
    # Counting an event twice pulls it towards its own data. That shows once each rank is turned to face that way.
    means = np.array([table[name].mean() for table in events]).reshape(worlds, EVENTS)
    return found, means - means.mean(1, keepdims=True)


def p_value(ranks, gaps):
    """For uniform ranks, from three tests. A world's events are not independent, so each takes one number a world."""
    tests = [stats.kstest(ranks[:, 0], "uniform")]
    tests += [stats.ttest_1samp(((ranks - 0.5) * weight).mean(1), 0) for weight in (1, gaps)]
    return min(1, len(tests) * min(test.pvalue for test in tests))


def errors(toy, num_samples, seed, num_events=50):
    """`diagnose`'s table, with each event's true error: that of its worst mean, in standard deviations."""
    problem = toy(num_events, num_samples, rng_key=seed)
    catalog, hyper = pr.Catalog(problem.events, log_prior="log_prior"), problem.hyperposterior(256)
    idata = pr.reweight(hyper, problem.model, catalog, progress=False)
    relative = []
    for name, given in problem.given(hyper).items():
        mean, sd = given.mean().mean(0), np.sqrt(given.var().mean(0) + given.mean().var(0))
        relative.append(abs(idata["reweighting"]["mean"].sel(parameter=name).values - mean) / sd)
    return pr.diagnose(idata).assign(error=np.max(relative, axis=0))


class NarrowDefault(pr.toy.NormalNormal):
    """A default prior that is narrower than the population and beside it, which makes heavy-tailed weights."""

    def _default_prior(self):
        return dist.Normal(1, 0.7)


class NarrowSpread(pr.toy.NormalNormal):
    """A spread near zero, which a few hundred samples cannot resolve."""

    bounds = {"mu": (-1, 1), "tau": (0.005, 0.1)}


def flag_rates(toys, sizes, seeds):
    """How often sound and wrong events are flagged. An event is sound if its posterior has enough samples to be
    right to 0.1 sd, which is judged from 50,000 other samples; wrong, if its mean is in fact off by 0.5 sd.
    """
    tables = []
    for toy in toys:
        for seed in seeds:
            reference = errors(toy, 50_000, seed, 20)
            for size in sizes:
                expected = np.sqrt(50_000 / size / reference["ess"])
                tables.append(errors(toy, size, seed, 20).assign(sound=(expected < 0.1) & (reference["error"] < 0.1)))
    table = pd.concat(tables)
    return ~table["ok"][table["sound"]], ~table["ok"][table["error"] >= 0.5]


def draw_calibration(path):
    figure = Figure((12, 4.6), layout="constrained")
    for toy, axes in zip(TOYS, figure.subplots(2, len(TOYS), sharex=True, sharey=True).T, strict=True):
        found, gaps = calibrate(toy, worlds=1000, num_samples=256, num_draws=100)
        print(toy.__name__, {analysis: f"{p_value(ranks, gaps):.2g}" for analysis, ranks in found.items()}, flush=True)
        for (analysis, ranks), colour in zip(found.items(), ("#0072b2", "#d55e00", "#009e73"), strict=False):
            for ax, values in zip(axes, (ranks, np.where(gaps > 0, ranks, 1 - ranks)), strict=True):
                ax.hist(
                    values.ravel(),
                    10,
                    range=(0, 1),
                    density=True,
                    histtype="step",
                    color=colour,
                    lw=1.5,
                    label=analysis,
                )
        for ax in axes:
            ax.axhspan(*np.array(stats.binom(ranks.size, 0.1).interval(0.99)) / ranks.size * 10, color="0.9", zorder=0)
        axes[0].set(title=toy.__name__, ylim=(0.5, 1.7), xlim=(0, 1))
    figure.axes[0].set_ylabel("rank of the true θ")
    figure.axes[len(TOYS)].set_ylabel("rank, facing the event's own data")
    figure.legend(*axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=3, frameon=False)
    figure.savefig(path, dpi=100)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "sections", nargs="*", default=["calibration", "convergence", "flags", "spread", "smooth", "joint"]
    )
    sections = parser.parse_args().sections
    warnings.simplefilter("ignore", pr.ReweightingWarning)
    jax.config.update("jax_enable_x64", True)
    if "calibration" in sections:
        draw_calibration(Path(__file__).parents[1] / "docs/figures/calibration.png")
    if "convergence" in sections:
        for toy in TOYS:
            tables = {
                size: pd.concat(errors(toy, size, seed) for seed in range(4)) for size in (100, 1000, 10_000, 100_000)
            }
            print(
                toy.__name__,
                {size: f"{np.sqrt((table['error'] ** 2).mean()):.2g}" for size, table in tables.items()},
                flush=True,
            )
    if "flags" in sections:
        sound, wrong = flag_rates([*TOYS, NarrowDefault], (8, 16, 32, 64, 128, 256, 1024, 4096), range(10))
        print(f"Flagged: {sound.sum()} of {len(sound)} sound events, {wrong.sum()} of {len(wrong)} wrong ones.")
    for shape in shortfalls.NOISES if "spread" in sections else ():
        table = pd.DataFrame(shortfalls.spread_error(shape, seed) for seed in range(48))
        off, warned = table["error"].abs(), table["warning"] != ""
        counts = (off < 0.4).sum(), warned.sum(), (off > 0.5).sum(), (off[~warned] > 0.5).sum()
        print(f"{shape}, of 48: within 0.4 sd, warned, beyond 0.5 sd, and that unwarned:", *counts, flush=True)
    if "smooth" in sections:
        tables = {f"normal, {size}-D": shortfalls.normal_events(size, x) for size, x in ((6, 0.2), (10, 0.43))}
        for name, table in (tables | {"drug": shortfalls.pharmacokinetics(), "GWTC-3": shortfalls.gwtc3()}).items():
            plain, default = np.sqrt((table[["weights", "default"]] ** 2).mean())
            print(f"{name}: median ESS {table['ess'].median():.1f}, errors {plain:.3f} and {default:.3f};", end=" ")
            print(
                f"{table['smoothed'].sum()} smoothed, {(table['default'] > table['weights']).sum()} worse", flush=True
            )
        found, gaps = calibrate(NarrowSpread, worlds=300, num_samples=256, num_draws=100)
        print("NarrowSpread", {analysis: f"{p_value(ranks, gaps):.2g}" for analysis, ranks in found.items()})
    if "joint" in sections:
        subprocess.run([sys.executable, Path(__file__).parents[1] / "examples/two_stage.py", "--compare"], check=True)
