import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner
from helpers import few_samples, group, normal_draws, normal_events
from scipy import stats

import numpyro_popreweight as pr
from numpyro_popreweight.cli import main

MODEL = """
from helpers import normal_model as population
def log_prior(columns): return -columns["theta"] ** 2 / 50
def log_xi(hyper): return 0 * hyper["mu"]
def broken(): return 1 / 0
"""
EVENTS = "A.csv B.csv C.csv"
RUN = f"run {EVENTS} --posterior fit.csv --model model.py:population -o out.nc"


def popreweight(line):
    return CliRunner().invoke(main, line.split(), catch_exceptions=False)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "model.py").write_text(MODEL)
    pd.DataFrame(normal_draws()).to_csv("fit.csv", index=False)
    for name, table in normal_events().items():
        prior = stats.norm(0, 5).pdf(table["theta"])
        pd.DataFrame(table | {"p": prior, "lp": np.log(prior)}).to_csv(f"{name}.csv", index=False)
    return tmp_path


def test_help_imports_nothing_heavy():
    script = "import sys; from numpyro_popreweight.cli import main;"
    script += "main(['run', '-h'], standalone_mode=False); print(*sys.modules)"
    words = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert "--prior-column" in words and not {"numpy", "jax"} & set(words)


@pytest.mark.parametrize(
    "flag",
    [
        "--prior theta=Normal(0,5)",
        "--prior-column p",
        "--log-prior-column lp",
        "--log-prior-function model.py:log_prior",
    ],
)
def test_every_form_of_prior(flag):
    assert popreweight(f"{RUN} {flag}").exit_code == 0
    draws, theta = normal_draws(), normal_events()["B"]["theta"]
    ratio = stats.norm(draws["mu"][:, None], draws["tau"][:, None]).pdf(theta) / stats.norm(0, 5).pdf(theta)
    np.testing.assert_allclose(pr.weights(pr.load("out.nc"))["B"], (ratio / ratio.sum(1, keepdims=True)).mean(0))


def test_run_then_summary_and_report(folder, result, catalog):
    popreweight(RUN.replace("model.py:population", "helpers:normal_model") + " --flat-prior --column theta")
    assert group(pr.load("out.nc")).equals(group(result))
    assert "eti_low" in popreweight("summary out.nc -o table.csv").output
    np.testing.assert_allclose(pd.read_csv("table.csv")["mean"], pr.summary(result, catalog)["mean"])
    (folder / "moved").mkdir()
    for name in EVENTS.split():
        (folder / name).rename(folder / "moved" / name)
    assert "A.csv has moved" in popreweight("report out.nc").output
    popreweight("report out.nc moved")
    assert "All 3 events pass" in (folder / "out.html").read_text(encoding="utf-8")


@few_samples
def test_fit_then_run_with_a_new_event():
    options = "--model model.py:population --prior-column p"
    fitted = popreweight(
        f"fit A.csv B.csv {options} --selection model.py:log_xi --num-warmup 100 --num-samples 200 -o fit.nc"
    )
    assert fitted.exit_code == 0 and "tau" in fitted.output
    assert popreweight(f"run {EVENTS} --posterior fit.nc {options} --draws 64 -o out.nc").exit_code == 0
    assert pr.diagnose(pr.load("out.nc"))["in_fit"].tolist() == [True, True, False]
    assert group(pr.load("out.nc")).sizes == {"chain": 4, "draw": 64, "event": 3}


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (RUN, "exactly one of --prior"),
        (f"{RUN} --prior theta=__import__('os')", "NumPyro distribution"),
        (f"{RUN} --prior Normal(0,5)", "NAME=VALUE"),
        (f"{RUN} --flat-prior D.csv", "D.csv: there is no such file"),
        (f"{RUN} --flat-prior --model none.py:f", "no file none.py"),
        (f"{RUN} --flat-prior --model model.py:f", "has no 'f'"),
        (f"{RUN} --flat-prior --model model.py:broken", "ZeroDivisionError in model.py, line 5"),
        (f"{RUN} --flat-prior --model none.py:f -o nowhere/out.nc", "Cannot write in the folder"),
        (f"{RUN} --flat-prior -o model.py", "--force"),
        (f"{RUN} --flat-prior -o A.csv --force", "one of the inputs"),
        (f"{RUN} --flat-prior --new-event A", "selection"),
        ("summary fit.csv", "fit.csv"),
    ],
)
def test_bad_input_gets_one_message_and_writes_nothing(line, message, folder):
    before = {file: file.read_bytes() for file in folder.iterdir()}
    outcome = popreweight(line)
    assert outcome.exit_code == 1 and message in outcome.output and outcome.output.count("\n") == 1
    assert {file: file.read_bytes() for file in folder.iterdir()} == before


def test_the_demo(folder):
    rows = [line.split() for line in popreweight("demo").output.splitlines() if line.startswith("event_")]
    assert len(rows) == 8 and all(abs(float(row[4]) - float(row[7])) < 0.08 for row in rows)
    assert {file.suffix for file in (folder / "popreweight-demo").iterdir()} == {".nc", ".png", ".html", ".csv"}
    assert "event_7" in popreweight("summary popreweight-demo/reweighted.nc").output


def test_gravitational_wave_files(data):
    files = f"{data}/formats/gwtc1/GW170608_GWTC-1.hdf5 {data}/formats/pesummary/GW170608_pesummary.dat"
    line = (
        f"run {files} --posterior {data}/formats/popsummary/plpp_gwtc3_popsummary.h5 --model gwtc3 --draws 64 -o out.nc"
    )
    assert "--distance-prior" in popreweight(line).output
    assert popreweight(f"{line} --distance-prior euclidean").exit_code == 0
    assert "Planck15_LAL" in group(pr.load("out.nc"), "reweighting").attrs["prior"]
    assert "GW170608_GWTC-1" in popreweight("summary out.nc").output
