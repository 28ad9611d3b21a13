"""Executors, and catalogs of awkward sizes."""

import multiprocessing
import os
import signal
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pytest
import scipy.stats
from click.testing import CliRunner
from distributed import Client, LocalCluster
from helpers import assert_weights, few_samples, group, normal_draws, normal_events, normal_model, stats

import numpyro_popreweight as pr
from numpyro_popreweight.cli import main

DENSITY = pr.Density(lambda event, hyper: dist.Normal(hyper["mu"], hyper["tau"]).log_prob(event["theta"]))


def assert_same(found, expected):
    assert group(found).equals(group(expected)) and stats(found).equals(stats(expected))


@pytest.mark.parametrize(
    "pool", [ThreadPoolExecutor, lambda n: ProcessPoolExecutor(n, multiprocessing.get_context("spawn"))]
)
def test_standard_executors_take_closures(pool):
    arguments = normal_draws(), DENSITY, pr.Catalog(normal_events(), log_prior=lambda columns: 0.1 * columns["theta"])
    with pool(1) as executor:
        assert_same(pr.reweight(*arguments, executor=executor), pr.reweight(*arguments))


def test_a_cluster_gives_the_local_draws_though_a_worker_dies(tmp_path, monkeypatch):
    events, killed, here = normal_events(centres=np.linspace(-1, 1, 8)), tmp_path / "killed", os.getpid()

    def fatal_once(table=events["E"]):
        if os.getpid() != here and not killed.exists():
            killed.touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return table

    monkeypatch.setattr("numpyro_popreweight.catalog.catalog.HELD_BYTES", 0)
    arguments = normal_draws(), DENSITY, pr.Catalog(events | {"E": fatal_once}, prior={"theta": dist.Normal(0, 9)})
    settings = {
        "n_workers": 2,
        "threads_per_worker": 1,
        "processes": True,
        "host": "127.0.0.1",
        "dashboard_address": None,
    }
    with LocalCluster(**settings, scheduler_port=0) as cluster, Client(cluster) as client:
        local = pr.reweight(*arguments)
        assert_same(pr.reweight(*arguments, executor=client.get_executor()), local)
        assert killed.exists()

        monkeypatch.chdir(tmp_path)
        np.savez("A", **events["A"])
        pd.DataFrame(normal_draws()).to_csv("fit.csv")
        (tmp_path / "m.py").write_text(
            "import numpyro_popreweight as pr\nf = pr.Density(lambda e, h: -((e['theta']-h['mu'])/h['tau'])**2 / 2)"
        )
        line = "run A.npz --posterior fit.csv --model m.py:f --prior theta=Normal(0,9) -o out.nc"
        line += f" --scheduler {cluster.scheduler_address}"
        assert CliRunner().invoke(main, line.split()).exit_code == 0
        assert group(pr.load("out.nc")).equals(group(local).sel(event=["A"]))


@few_samples
@pytest.mark.parametrize("sizes", [(1, 255, 256, 257, 5000), (2**20 + 5, 3)])
def test_ragged_and_long_events(sizes, rng):
    draws, catalog = normal_draws(20), pr.Catalog([{"theta": rng.normal(size=size)} for size in sizes], prior=pr.FLAT)
    idata = pr.reweight(draws, normal_model, catalog)
    for name in catalog:
        assert_weights(
            idata, name, scipy.stats.norm(draws["mu"][:, None], draws["tau"][:, None]).logpdf(catalog[name]["theta"])
        )


def test_a_result_too_large_for_memory_is_refused_at_once():
    catalog = pr.Catalog([{"theta": np.zeros(2), "image": np.broadcast_to(0.0, (2, 10**5))}] * 1000, prior=pr.FLAT)
    with pytest.raises(pr.InputError, match=r"80,0\d\d\.\d GB.*Thin.*columns="):
        pr.reweight(normal_draws(100_000), normal_model, catalog)
