"""The GWTC-3 workload and its baselines: gwpopulation as shipped, and hand-written JAX."""

import os
import time
from pathlib import Path

import h5py
import jax
import jax.numpy as jnp
import numpy as np
import xarray as xr

DATA = Path(os.environ.get("POPREWEIGHT_DATA", Path(__file__).resolve().parents[2] / "shared/data"))
COLUMNS = ["mass_1", "mass_ratio", "redshift", "a_1", "a_2", "cos_tilt_1", "cos_tilt_2"]
NAMES = [
    "alpha",
    "beta",
    "mmin",
    "mmax",
    "delta_m",
    "lam",
    "mpp",
    "sigpp",
    "mu_chi",
    "sigma_chi",
    "amax",
    "xi_spin",
    "sigma_spin",
    "lamb",
]


def events(copies=1):
    """69 events; copies > 1 lengthens each with slightly moved copies of its rows."""
    rng = np.random.default_rng(0)
    with xr.open_dataset(DATA / "gwtc3_pe/gwtc3_bbh_69x1000.nc") as file:
        tables = {name: dict(zip(file.param.values, file[name].values.astype(float), strict=True)) for name in file}

    def shake():
        return 1 - 1e-4 * rng.random(1000 * copies) * (copies > 1)

    return {name: {c: np.tile(t[c], copies) * shake() for c in [*COLUMNS, "prior"]} for name, t in tables.items()}


def hyper(count, seed=0):
    """Distinct draws, so that nothing is gained by skipping repeats."""
    with h5py.File(DATA / "gwtc3_hyperposterior/all_samples_PLPP_GWTC3.h5") as file:
        distinct = np.unique(file["alpha"][:], return_index=True)[1]
        rows = np.random.default_rng(seed).choice(distinct, count, replace=False)
        return {name: file[name][:][rows] for name in NAMES}


def injections():
    """The found injections, and the number generated."""
    with h5py.File(DATA / "gwtc3_injections/o3_found_injections.h5") as file:
        return {name.removesuffix("_source"): x[:].astype(float) for name, x in file.items() if len(x) > 1}, file[
            "total"
        ][0]


def timed(call):
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def gwpopulation_likelihood(tables, backend="numpy", selection=None):
    import gwpopulation
    import pandas as pd

    gwpopulation.set_backend(backend)
    from bilby.hyper.model import Model
    from gwpopulation.conversions import convert_to_beta_parameters
    from gwpopulation.models import mass, redshift, spin

    def model():
        return Model(
            [mass.SinglePeakSmoothedMassDistribution(), spin.iid_spin, redshift.PowerLawRedshift()], cache=False
        )

    options = {}
    if selection is not None:
        found = {name: gwpopulation.utils.xp.asarray(x) for name, x in selection[0].items()} | {
            "total_generated": selection[1]
        }
        options["selection_function"] = gwpopulation.vt.ResamplingVT(
            model(), found, len(tables), enforce_convergence=False
        )
    return gwpopulation.hyperpe.HyperparameterLikelihood(
        [pd.DataFrame(table) for table in tables.values()],
        model(),
        conversion_function=convert_to_beta_parameters,
        **options,
    )


Z = np.linspace(1e-6, 2.3, 2500)
E_Z = np.sqrt(0.3075 * (1 + Z) ** 3 + 0.6925)
DVC_DZ = (np.cumsum(1 / E_Z) * (Z[1] - Z[0])) ** 2 / E_Z
MASS = np.linspace(2, 100, 1000)


def taper(m, h):
    x = jnp.clip((m - h["mmin"]) / h["delta_m"], 1e-6, 1 - 1e-6)
    return jnp.where(m > h["mmin"], jax.nn.sigmoid(1 / (1 - x) - 1 / x), 0)


def primary(m, h):
    k = 1 - h["alpha"]
    power = jnp.where(m < h["mmax"], jnp.exp(-h["alpha"] * jnp.log(m)), 0) * k / (h["mmax"] ** k - h["mmin"] ** k)
    peak = jnp.exp(-0.5 * ((m - h["mpp"]) / h["sigpp"]) ** 2) / (h["sigpp"] * (2 * np.pi) ** 0.5)
    return ((1 - h["lam"]) * power + h["lam"] * peak) * taper(m, h) * (m < 100)


def log_density(e, h):
    """Power Law + Peak, default spins and power-law redshift, as a careful JAX user writes them."""
    m1, q, z = e["mass_1"], e["mass_ratio"], e["redshift"]
    step = MASS[1] - MASS[0]
    secondary = MASS ** h["beta"] * taper(MASS, h)
    table = (jnp.cumsum(secondary) - secondary / 2) * step + 1e-300
    place = jnp.clip((m1 - MASS[0]) / step, 0, MASS.size - 1.001)
    cell = place.astype(int)
    q_norm = table[cell] + (place - cell) * (table[cell + 1] - table[cell])
    scale = h["sigma_spin"]
    tilt_norm = scale * (2 * np.pi) ** 0.5 * (0.5 - jax.scipy.special.ndtr(-2 / scale))
    aligned = jnp.exp(-0.5 * ((e["cos_tilt_1"] - 1) ** 2 + (e["cos_tilt_2"] - 1) ** 2) / scale**2) / tilt_norm**2
    linear = primary(m1, h) * taper(m1 * q, h) * ((1 - h["xi_spin"]) / 4 + h["xi_spin"] * aligned) / q_norm
    size = h["mu_chi"] * (1 - h["mu_chi"]) / h["sigma_chi"] - 1
    a, b = h["mu_chi"] * size, (1 - h["mu_chi"]) * size
    return (
        jnp.where(linear > 0, jnp.log(jnp.where(linear > 0, linear, 1)), -jnp.inf)
        + h["beta"] * jnp.log(m1 * q)
        + jnp.log(m1)
        - jnp.log(primary(MASS, h).sum() * step)
        + (a - 1) * jnp.log(e["a_1"] * e["a_2"])
        + (b - 1) * jnp.log((1 - e["a_1"]) * (1 - e["a_2"]))
        - 2 * jax.scipy.special.betaln(a, b)
        + (h["lamb"] - 1) * jnp.log1p(z)
        + jnp.log(jnp.interp(z, Z, DVC_DZ))
        - jnp.log(((1 + Z) ** (h["lamb"] - 1) * DVC_DZ).sum())
    )


def hand_written(density, tables, draws):
    """The fastest plain loop found: lax.map over draws, then random.choice. It gives indices only."""
    block = {c: np.stack([table[c] for table in tables.values()]) for c in next(iter(tables.values()))}

    @jax.jit
    def loop(block, draws, keys):
        def step(pair):
            weight = jax.nn.softmax(density(block, pair[0]) - jnp.log(block["prior"]))
            keys = jax.random.split(pair[1], len(weight))
            return jax.vmap(lambda key, p: jax.random.choice(key, p.size, p=p))(keys, weight)

        return jax.lax.map(step, (draws, keys))

    with jax.enable_x64(True):
        return np.asarray(loop(block, draws, jax.random.split(jax.random.key(0), len(next(iter(draws.values()))))))
