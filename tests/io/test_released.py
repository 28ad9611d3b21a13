"""What a released version saved opens whole, and still serves."""

import subprocess
import sys

import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
import xarray as xr
from helpers import group, stats

import numpyro_popreweight as pr


def population():
    mu, tau = numpyro.sample("mu", dist.Normal(0, 5)), numpyro.sample("tau", dist.Uniform(0.8, 3))
    numpyro.deterministic("above", numpyro.sample("theta", dist.Normal(mu, tau)) > mu)


@pytest.mark.parametrize("name", ["format1-arviz0", "format1-arviz1"])
def test_a_released_file(name, data, tmp_path):
    folder = data.parent / "released"
    idata = pr.load(folder / f"{name}.nc")
    stored = xr.load_datatree(folder / f"{name}.nc").children
    assert len(stored) == 7 and all(group(idata, key).identical(node.to_dataset()) for key, node in stored.items())

    catalog = pr.read_catalog(folder / "events.csv", prior={"theta": dist.Uniform(-20, 20)})
    expected = pd.read_csv(folder / f"{name}-summary.csv", index_col=[0, 1])
    np.testing.assert_allclose(pr.summary(idata, catalog).loc[expected.index, ["mean", "sd"]], expected, rtol=1e-9)
    verdicts = pr.diagnose(idata)
    assert verdicts["ok"].all() and verdicts["in_fit"].tolist() == [True] * 4 + [False]
    pr.report(idata, catalog, tmp_path / "report.html")

    again = pr.reweight(idata, population, catalog)
    assert group(again).equals(group(idata)) and stats(again)["hyper_draw"].equals(stats(idata)["hyper_draw"])
    for event, weights in pr.weights(idata).items():
        np.testing.assert_allclose(pr.weights(again)[event], weights, rtol=1e-9)
    pr.save(again, tmp_path / "again.nc")
    assert group(pr.load(tmp_path / "again.nc")).equals(group(idata))


def test_reading_a_result_does_not_import_the_compiler(result, tmp_path):
    pr.save(result, tmp_path / "result.nc")
    script = f"""
import sys, numpyro_popreweight as pr
result = pr.load({str(tmp_path / "result.nc")!r})
pr.diagnose(result), pr.summary(result), pr.weights(result)
print(sorted({{name.split(".")[1] for name in sys.modules if name.startswith("numpyro_popreweight.")}}))
"""
    rooms = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    assert "results" in rooms and "compiler" not in rooms and "kernel" not in rooms
