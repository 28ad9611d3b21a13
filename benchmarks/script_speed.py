"""Scripts against a hand-written loop over their own weights: python benchmarks/script_speed.py

Each time is taken in a new process after its imports, in float64, and includes compilation.
"""

import argparse
import resource
import warnings

import baselines
import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from speed import alone, gwtc3_workload, normal_density, normal_workload, row

import numpyro_popreweight as pr

warnings.simplefilter("ignore", pr.ReweightingWarning)


def gwtc3(samples=4000, draws=4096):
    return baselines.log_density, *gwtc3_workload(samples, draws)


def normal():
    return normal_density, *normal_workload(100, 2500, 4000)


def autoregressive(size=100_000, draws=1000):
    def log_density(event, hyper):
        curve = jax.lax.scan(lambda x, step: (0.9999 * x + step,) * 2, 0.0, hyper["steps"] / 100)[1]
        return curve[((event["theta"] + 10) * size / 20).astype(int)]

    steps = np.random.default_rng(0).standard_normal((draws, size))
    return log_density, normal_workload(69, 4000, 1)[0], {"steps": steps}


def spline(knots=40, draws=2000):
    def log_density(event, hyper):
        return event["basis"] @ hyper["coefficients"]

    tables = normal_workload(69, 2000, 1)[0]
    for table in tables.values():
        table["basis"] = np.exp(-((table["theta"][:, None] - np.linspace(-5, 5, knots)) ** 2))
    return log_density, tables, {"coefficients": np.random.default_rng(0).normal(0, 0.3, (draws, knots))}


def cosmology(draws=1000):
    """Each sample is looked up in a table that depends on the draw, as a distance is for its redshift."""
    grid = np.linspace(-12, 12, 500)

    def log_density(event, hyper):
        return normal_density({"theta": jnp.interp(event["theta"], grid * hyper["tau"], grid)}, hyper)

    return log_density, *normal_workload(69, 2000, draws)


def measure(method, workload):
    """Seconds and peak gigabytes."""
    log_density, tables, draws = workload()
    block = {name: np.stack([table[name] for table in tables.values()]) for name in next(iter(tables.values()))}
    found = baselines.injections()[0] if method == "script with injections" else None

    def log_sums(table, hyper):
        return jax.nn.logsumexp(log_density(table, hyper) - jnp.log(table["prior"]), -1)

    def script():
        hyper = {name: numpyro.sample(name, dist.Normal().expand(x.shape[1:])) for name, x in draws.items()}
        numpyro.factor("events", log_sums(block, hyper).sum())
        if found:
            numpyro.factor("selection", -len(tables) * log_sums(found, hyper))

    def call():
        if method == "hand-written":
            return baselines.hand_written(log_density, tables, draws)
        model, prior = (pr.Density(log_density), "prior") if method == "`Density`" else (script, pr.IN_MODEL)
        columns = [name for name in block if name not in ("basis", "prior")]
        return pr.reweight(draws, model, pr.Catalog(tables, prior=prior), progress=False, columns=columns)

    return baselines.timed(call), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6


if __name__ == "__main__":
    workloads = {f.__name__: f for f in (gwtc3, normal, autoregressive, spline, cosmology)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", metavar="WORKLOAD", help=", ".join(workloads))
    row("workload", "method", "seconds", "against hand-written", "GB")
    for name in parser.parse_args().workloads or workloads:
        methods = ["hand-written", "script", "`Density`", *["script with injections"] * (name == "gwtc3")]
        results = [alone(measure, method, workloads[name]) for method in methods]
        for method, (seconds, memory) in zip(methods, results, strict=True):
            row(name, method, seconds, f"{results[0][0] / seconds:.1f}×", memory)
