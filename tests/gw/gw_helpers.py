"""Small files and populations for the tests of gravitational-wave readers."""

import h5py
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd

import numpyro_popreweight as pr


def assert_weights(result, density, tolerance=1e-3):
    """Event A's weights follow ``density``, which has one row for each distinct hyper draw."""
    density = np.atleast_2d(density)
    expected = (density / density.sum(1, keepdims=True)).mean(0)
    distance = np.abs(pr.weights(result)["A"] - expected).sum() / 2
    assert distance < tolerance, f"The weights are off by {distance:.3f} in total variation."


def repeated(**hyperparameters):
    """A fit whose draws are all the same."""
    return {name: np.full(4, float(value)) for name, value in hyperparameters.items()}


def normal_in(**spreads):
    """A population that is normal in each named column, around the hyperparameter ``<column>_mean``."""

    def population():
        for name, spread in spreads.items():
            numpyro.sample(name, dist.Normal(numpyro.sample(f"{name}_mean", dist.Normal(0, 1e4)), spread))

    return population


def binaries(rng, size=2000):
    """Samples of one event, with detector-frame masses and the standard spin prior."""
    mass_1 = rng.uniform(40, 80, size)
    return {
        "mass_1": mass_1,
        "mass_2": mass_1 * rng.uniform(0.5, 1, size),
        "luminosity_distance": rng.uniform(1000, 8000, size),
        **{f"a_{i}": rng.uniform(0, 0.99, size) for i in (1, 2)},
        **{f"cos_tilt_{i}": rng.uniform(-1, 1, size) for i in (1, 2)},
    }


def write_pesummary(path, table, priors, records=()):
    with h5py.File(path, "w") as file:
        analysis = file.create_group("C01:IMRPhenomXPHM")
        analysis["posterior_samples"] = pd.DataFrame(table).to_records(index=False)
        for name, prior in priors.items():
            analysis[f"priors/analytic/{name}"] = np.array([prior], "S")
        analysis.update(records)
