from pathlib import Path

import matplotlib
import numpy as np
import pytest
from helpers import normal_catalog, normal_draws, normal_model
from hypothesis import Phase, settings

import numpyro_popreweight as pr

matplotlib.use("agg")
settings.register_profile(
    "seeded", derandomize=True, deadline=None, max_examples=25, database=None, phases=[Phase.generate]
)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def data():
    folder = Path(__file__).resolve().parents[2] / "shared" / "data"
    if not folder.is_dir():
        pytest.skip("the public data are not in ../shared/data")
    return folder


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture(scope="session")
def catalog():
    return normal_catalog()


@pytest.fixture(scope="session")
def result(catalog):
    return pr.reweight(normal_draws(), normal_model, catalog)
