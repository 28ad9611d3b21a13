"""Speed, as ratios from one run: python benchmarks/speed.py [SECTION...]

Each measurement is made in a new process after its imports, so it includes compilation. Each figure is the
median of several, taken in turn with those that it is compared with.
"""

import argparse
import logging
import multiprocessing
import resource
import subprocess
import sys
import tempfile
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import baselines
import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
from baselines import timed
from numpyro.infer.util import log_density

import numpyro_popreweight as pr
from numpyro_popreweight.kernel.workers import cores

warnings.simplefilter("ignore", pr.ReweightingWarning)
_ = pr.reweight, pr.fit, pr.report, pr.gw.gwtc3_population  # These load on first use.
PEER_DRAWS = 96  # gwpopulation's time is proportional to the draws, so it is scaled up from this many.


def normal_density(event, hyper):
    return -0.5 * ((event["theta"] - hyper["mu"]) / hyper["tau"]) ** 2 - jnp.log(hyper["tau"])


def normal_model():
    mu, tau = numpyro.sample("mu", dist.Normal(0, 5)), numpyro.sample("tau", dist.HalfCauchy(5))
    numpyro.sample("theta", dist.Normal(mu, tau))


def joint_model(x):
    mu, tau = numpyro.sample("mu", dist.Normal(0, 5)), numpyro.sample("tau", dist.HalfCauchy(5))
    with numpyro.plate("event", len(x)):
        numpyro.sample("y", dist.Normal(numpyro.sample("theta", dist.Normal(mu + 0.1 * x, tau))), obs=x)


def normal_workload(events, samples, draws, ragged=False):
    rng = np.random.default_rng(0)
    sizes = rng.integers(samples // 4, 7 * samples // 4, events) if ragged else [samples] * events
    tables = {
        str(i): {"theta": rng.normal(rng.normal(), 1, size), "prior": np.ones(size)} for i, size in enumerate(sizes)
    }
    return tables, {"mu": rng.normal(0, 0.2, draws), "tau": rng.uniform(0.8, 1.2, draws)}


def gwtc3_workload(samples, draws, ragged=False):
    tables = baselines.events(-(-samples * (1 + ragged) // 1000))
    sizes = np.random.default_rng(0).integers(samples // 4, 7 * samples // 4, 69) if ragged else [samples] * 69
    tables = {
        name: {c: x[:size] for c, x in table.items()} for (name, table), size in zip(tables.items(), sizes, strict=True)
    }
    return tables, baselines.hyper(draws)


def measure(method, workload, *sizes):
    """Seconds, peak gigabytes and the share of the cores that was busy."""
    tables, draws = workload(*sizes)
    is_gw, options, covariates = workload is gwtc3_workload, {"progress": False}, None
    density, model = (baselines.log_density, pr.gw.gwtc3_population) if is_gw else (normal_density, normal_model)
    if method == "gwpopulation":
        peer, few = baselines.gwpopulation_likelihood(tables), pd.DataFrame(draws).head(PEER_DRAWS)
        logging.disable(logging.INFO)
        return timed(lambda: peer.posterior_predictive_resample(few)) * len(draws["alpha"]) / PEER_DRAWS, np.nan, np.nan
    if method == "joint":
        model, covariates = joint_model, {"x": np.linspace(-1, 1, len(tables))}
    model = pr.Density(density) if method == "Density" else model
    options |= {"float32": {"dtype": "float32"}, "new events": {"new_events": list(tables), "selection": False}}.get(
        method, {}
    )

    def call():
        if method == "hand-written":
            return baselines.hand_written(density, tables, draws)
        return pr.reweight(draws, model, pr.Catalog(tables, prior="prior", covariates=covariates), **options)

    if method == "repeat":
        call()
    start = time.process_time()
    seconds = timed(call)
    return (
        seconds,
        resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6,
        (time.process_time() - start) / seconds / cores(),
    )


def alone(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def compare(methods, *workload):
    rounds = [[alone(measure, method, *workload) for method in methods] for _ in range(ROUNDS)]
    return dict(zip(methods, np.median(rounds, axis=0), strict=True))


def row(*cells):
    print("|", " | ".join(f"{cell:.3g}" if isinstance(cell, float) else str(cell) for cell in cells), "|", flush=True)


def gwtc3():
    row(
        "samples × draws",
        "gwpopulation, s",
        "model, s",
        "ratio",
        "hand-written, s",
        "`Density`, s",
        "ratio",
        "GB",
        "cores busy",
    )
    for sizes in ((1000, 4096), (4000, 4096), (10_000, 3000)):
        found = compare(["gwpopulation", "model", "hand-written", "Density"], gwtc3_workload, *sizes)
        peer, ours, hand, same = (x[0] for x in found.values())
        _, memory, busy = found["model"]
        row(
            "{:,} × {:,}".format(*sizes),
            peer,
            ours,
            f"{peer / ours:.0f}×",
            hand,
            same,
            f"{hand / same:.1f}×",
            memory,
            f"{busy:.0%}",
        )


def normal():
    found = compare(
        ["hand-written", "model", "Density", "joint", "new events", "float32"], normal_workload, 100, 2500, 4000
    )
    row("10⁹ weights", "seconds", "against hand-written", "cores busy")
    for method, (seconds, _, busy) in found.items():
        row(method, seconds, f"{found['hand-written'][0] / seconds:.1f}×", f"{busy:.0%}")


def small():
    found = compare(["model", "repeat"], normal_workload, 8, 4000, 4000)
    row("8 × 4,000 × 4,000", "first call, s", found["model"][0], "repeat, s", found["repeat"][0])


def scale():
    row("events × samples × draws", "model", "seconds", "ns a weight", "GB")
    for method, *sizes in (
        ("model", 1000, 2000, 1000, True), ("model", 10_000, 2000, 1000, True), ("joint", 10_000, 2000, 1000, True),
        ("model", 1000, 20_000, 1000, True), ("model", 1000, 2000, 10_000, True), ("model", 1, 10**7, 1000),
    ):  # fmt: skip
        seconds, memory, _ = alone(measure, method, normal_workload, *sizes)
        row("{:,} × {:,} × {:,}".format(*sizes), method, seconds, seconds / np.prod(sizes[:3]) * 1e9, memory)


def gradient():
    """Milliseconds for one gradient, taken in turn in this process."""
    tables, (found, total) = baselines.events(4), baselines.injections()
    point = {name: x[0] for name, x in baselines.hyper(1).items()}
    block = {column: np.stack([table[column] for table in tables.values()]) for column in found}

    def plain(hyper):
        events, selected = (
            jax.nn.logsumexp(baselines.log_density(x, hyper) - np.log(x["prior"]), -1) for x in (block, found)
        )
        return events.sum() - 69 * selected

    def hyperprior():
        for name in point:
            numpyro.sample(name, dist.Normal())

    def ours(model):
        marginal = pr.marginalize(
            model, pr.Catalog(tables, prior="prior"), selection=pr.Injections(found, total=total, prior="prior")
        )
        return lambda hyper: log_density(marginal, (), {}, hyper)[0]

    peer = baselines.gwpopulation_likelihood(tables, "jax", (found, total))  # This also turns on float64.
    functions = {"gwpopulation on JAX": peer.log_likelihood_ratio, "`gwtc3_population`": ours(pr.gw.gwtc3_population)}
    functions |= {
        "plain `jax.grad`": plain,
        "the same `Density`": ours(pr.Density(baselines.log_density, hyperprior=hyperprior)),
    }
    gradients = [jax.jit(jax.grad(function)) for function in functions.values()]
    rounds = [
        [timed(lambda g=g: jax.block_until_ready([g(point) for _ in range(5)])) * 200 for g in gradients]
        for _ in range(10)
    ]
    times = np.median(rounds, axis=0)
    row(*functions, "ratios")
    row(*times, f"{times[0] / times[1]:.1f}×, {times[2] / times[3]:.1f}×")


def kernel():
    """The sweep against a loop that only sums the density, both compiled beforehand; and float32."""
    tables, draws = gwtc3_workload(4000, 2048)
    catalog, block = (
        pr.Catalog(tables, prior="prior"),
        {c: np.stack([t[c] for t in tables.values()]) for c in baselines.COLUMNS},
    )
    bare = jax.jit(lambda block, draws: jax.lax.map(lambda hyper: baselines.log_density(block, hyper).max(), draws))

    def reweight(model, dtype="float64"):
        return pr.reweight(draws, model, catalog, dtype=dtype, progress=False)

    def evaluate():
        with jax.enable_x64(True):
            return bare(block, draws).block_until_ready()

    calls = {"bare density": evaluate, "its `Density`": lambda: reweight(pr.Density(baselines.log_density))}
    calls |= {
        f"model, {dtype}": lambda d=dtype: reweight(pr.gw.gwtc3_population, d) for dtype in ("float64", "float32")
    }
    *_, double, single = (call() for call in calls.values())
    row(*calls, "float32's largest total variation")
    error = max(abs(pr.weights(double)[name] - x).sum() / 2 for name, x in pr.weights(single).items())
    row(
        *np.median([[timed(call) for call in calls.values()] for _ in range(ROUNDS)], axis=0)
        / (69 * 4000 * 2048)
        * 1e9,
        error,
    )


def entry_times(workload, *sizes):
    (tables, draws), times = workload(*sizes), {}
    model = pr.gw.gwtc3_population if workload is gwtc3_workload else normal_model
    times["reweight"] = time.perf_counter()
    idata = pr.reweight(draws, model, catalog := pr.Catalog(tables, prior="prior"), progress=False)
    times["reweight"], first = time.perf_counter() - times["reweight"], catalog.names[0]
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for event, table in tables.items():
            np.savez(folder / event, **table)
            pd.DataFrame(table).to_csv(folder / f"{event}.csv", index=False)
        pr.save(draws, folder / "fit.nc")
        command = [
            Path(sys.executable).with_name("popreweight"),
            "run",
            folder / "*.npz",
            "--posterior",
            folder / "fit.nc",
        ]
        command += [
            "--model",
            "gwtc3" if workload is gwtc3_workload else f"{__file__}:normal_model",
            "--prior-column",
            "prior",
        ]
        calls = {
            "Catalog": lambda: pr.Catalog(tables, prior="prior"),
            "read_catalog, npz": lambda: pr.read_catalog(folder / "*.npz", prior="prior"),
            "read_catalog, CSV": lambda: pr.read_catalog(folder / "*.csv", prior="prior"),
            "read_posterior": lambda: pr.read_posterior(folder / "fit.nc"),
            "save": lambda: pr.save(idata, folder / "result.nc"),
            "load": lambda: pr.load(folder / "result.nc"),
            "resample": lambda: pr.resample(idata, catalog, 1000),
            "diagnose": lambda: pr.diagnose(idata),
            "summary": lambda: pr.summary(idata, catalog),
            "predictive_check": lambda: pr.predictive_check(idata, model, catalog),
            "plots.corner": lambda: pr.plots.corner(idata, catalog, first).savefig(folder / "a.png"),
            "plots.forest": lambda: pr.plots.forest(idata, catalog).figure.savefig(folder / "a.png"),
            "plots.population": lambda: pr.plots.population(idata, model, catalog).figure.savefig(folder / "a.png"),
            "report": lambda: pr.report(idata, catalog, folder / "a.html"),
            "popreweight run": lambda: subprocess.run(
                [*command, "-o", folder / "out.nc"], check=True, capture_output=True
            ),
            "popreweight --help": lambda: subprocess.run([command[0], "--help"], check=True, capture_output=True),
        }
        return times | {entry: timed(call) for entry, call in calls.items()}


def entries():
    workloads = (
        (normal_workload, 8, 4000, 4000),
        (gwtc3_workload, 7000, 5000, True),
        (normal_workload, 3000, 1500, 4000, True),
    )
    table = pd.DataFrame([alone(entry_times, *workload) for workload in workloads])
    row("seconds", "1-D, 8 × 4,000 × 4,000", "7-D, 69 × 7,000 × 5,000", "1-D, 3,000 × 1,500 × 4,000")
    for entry, times in table.items():
        row(f"`{entry}`", *(f"{x:.2f}" for x in times))


def survey():
    """20,000 events of 230 samples and two columns, in one file."""
    from astropy.table import Table

    blocks = {name: np.random.default_rng(0).uniform(size=(20_000, 230)) for name in ("theta", "prior")}
    names = np.char.add("star ", np.arange(20_000).astype(str))
    frame = pd.DataFrame({"event": names.repeat(230)} | {name: x.ravel() for name, x in blocks.items()})
    formats = {
        "a.npz": (lambda path: np.savez(path, event=names, **blocks), lambda path: dict(np.load(path))),
        "a.parquet": (frame.to_parquet, pd.read_parquet),
        "a.fits": (Table.from_pandas(frame).write, lambda path: Table.read(path, memmap=False)),
        "a.csv": (lambda path: frame.to_csv(path, index=False), pd.read_csv),
    }
    row("file", "its library, s", "`read_catalog`, s", "ratio")
    with tempfile.TemporaryDirectory() as folder:
        for name, (write, read) in formats.items():
            write(path := Path(folder) / name)
            calls = partial(read, path), partial(pr.read_catalog, path, prior="prior")
            theirs, ours = np.median([[timed(call) for call in calls] for _ in range(ROUNDS)], axis=0)
            row(path.suffix, theirs, ours, f"{ours / theirs:.1f}×")
    row("`Catalog.from_arrays`", "", timed(lambda: pr.Catalog.from_arrays(blocks, names=names, prior="prior")), "")


def fit_time(*sizes):
    catalog = pr.Catalog(normal_workload(*sizes)[0], prior="prior")
    return timed(lambda: pr.fit(normal_model, catalog, progress=False))


def fit():
    for sizes in ((8, 4000, 1), (200, 1500, 1, True)):
        row("`fit`, {:,} × {:,}".format(*sizes), alone(fit_time, *sizes))


if __name__ == "__main__":
    sections = {f.__name__: f for f in (gwtc3, normal, small, kernel, scale, entries, survey, fit, gradient)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", metavar="SECTION", help=", ".join(sections))
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    ROUNDS = options.rounds
    print(f"Python {sys.version.split()[0]}, JAX {jax.__version__}, {cores()} cores")
    for name in options.sections or sections:
        print(f"\n{name}")
        sections[name]()
