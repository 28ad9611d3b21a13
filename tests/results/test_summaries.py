import numpy as np
import pytest
from helpers import group, normal_catalog, normal_draws, normal_model
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import numpyro_popreweight as pr
from numpyro_popreweight.results.estimators import Marginal

TILT = pr.Density(lambda event, hyper: hyper["slope"] * event["x"])


def tilted(events, slope=0.0):
    catalog = pr.Catalog(events, prior=pr.FLAT)
    return pr.reweight({"slope": np.full(4000, slope)}, TILT, catalog), catalog


def test_values_and_their_errors_over_many_repeats(rng):
    """N(0, 1.3²) samples, tilted, are N(0.4 · 1.3², 1.3²)."""
    table = pr.summary(*tilted([{"x": rng.normal(0, 1.3, 4000)} for _ in range(100)], 0.4))
    exact = stats.norm(0.4 * 1.3**2, 1.3)
    expected = {"sd": 1.3} | dict.fromkeys(("mean", "median", "mode"), exact.mean())
    expected |= {
        f"{kind}_{end}": x
        for kind in ("eti", "hdi")
        for end, x in zip(("low", "high"), exact.interval(0.9), strict=True)
    }
    for name, value in expected.items():
        error = np.sqrt(((table[name] - value) ** 2).mean())
        assert 0.6 < table[f"mcse_{name}"].mean() / error < 1.6, name
    assert table["shift"].mean() == pytest.approx(0.4 * 1.3, abs=0.01) and (table["hdi_intervals"] == 1).mean() > 0.95


def test_the_error_includes_the_hyper_draws():
    catalog = normal_catalog(size=4000)
    tables = [
        pr.summary(pr.reweight(normal_draws(seed=seed), normal_model, catalog), catalog).loc["A"] for seed in range(40)
    ]
    from_draws = np.std([table["mean"].item() for table in tables])
    from_samples = group(pr.reweight(normal_draws(), normal_model, catalog), "reweighting")["sample_mcse"][0].item()
    assert np.mean([table["mcse_mean"].item() for table in tables]) == pytest.approx(
        np.hypot(from_draws, from_samples), rel=0.2
    )


def test_a_boundary(rng):
    row = pr.summary(*tilted([{"x": rng.exponential(1, 20_000)}], -1)).iloc[0]
    assert 0 <= row["mode"] < 0.02 and 0 <= row["hdi_low"] < 1e-3 < row["eti_low"]
    assert row["hdi_high"] == pytest.approx(np.log(10) / 2, abs=4 * row["mcse_hdi_high"])


def test_two_modes(rng):
    idata, catalog = tilted([{"x": rng.normal(np.where(rng.random(20_000) < 0.6, -10, 10), 1)}])
    row, half = pr.summary(idata, catalog).iloc[0], np.array([1.744, 1.491])  # Equal density at all four ends.
    assert row["mode"] == pytest.approx(-10, abs=0.25) and row["hdi_intervals"] == 2
    np.testing.assert_allclose(
        pr.hdi(idata, catalog, "x")["0"], np.array([[-10], [10]]) + half[:, None] * [-1, 1], atol=0.08
    )


def test_discrete_constant_vector_and_missing_columns(rng):
    k = rng.choice([0, 1, 5], 4000, p=[0.6, 0.05, 0.35])
    event = {"x": rng.normal(size=4000), "k": k, "fixed": np.full(4000, 2.5), "v": rng.normal([0, 7], size=(4000, 2))}
    idata, catalog = tilted([event, {"x": event["x"]}])
    table = pr.summary(idata, catalog)
    assert table.loc[("0", "k"), "mode"] == 0 and pr.hdi(idata, catalog, "k")["0"].tolist() == [[0, 0], [5, 5]]
    assert table.loc[("0", "fixed"), ["mode", "hdi_low", "shift"]].tolist() == [2.5, 2.5, 0]
    assert table.loc[("0", "v[1]"), "mean"] == pytest.approx(7, abs=0.07) and table.loc[("1", "k")].isna().all()
    assert pr.summary(idata).loc[("0", "v[1]"), "mean"] == pytest.approx(group(idata)["v"][:, :, 0, 1].mean())


def test_bayes_rules(rng):
    idata, catalog = tilted([{"x": rng.gamma(3, 1, 30_000)}], -1)
    exact = stats.gamma(3, scale=0.5)
    rules = [
        ("squared", exact.mean(), 0.06),
        ("absolute", exact.median(), 0.07),
        (lambda theta, d: np.where(theta > d, 3, 1) * abs(theta - d), exact.ppf(0.75), 0.1),
        (lambda theta, d: abs(theta - d) > 0.5, 1.082, 0.15),  # Where the density is equal at both ends of the window.
    ]
    for loss, expected, tolerance in rules:
        assert pr.bayes_estimate(idata, "x", loss)["0"] == pytest.approx(expected, abs=tolerance)
        assert pr.bayes_estimate(idata, "x", loss, catalog=catalog)["0"] == pytest.approx(expected, abs=tolerance / 2)
    for name, loss in (("y", "squared"), ("x", "cubed"), ("x", lambda theta, d: 1 if theta > d else 0)):
        with pytest.raises(pr.InputError):
            pr.bayes_estimate(idata, name, loss)


@given(st.integers(0, 2**32), st.integers(1, 300), st.floats(0.3, 0.99), st.floats(0.1, 8))
def test_a_region_holds_its_mode_and_stays_within_the_samples(seed, size, prob, spread):
    rng = np.random.default_rng(seed)
    values, weights = rng.standard_t(2, size), rng.lognormal(0, spread, size)
    marginal = Marginal(values, weights)
    region = marginal.hdi(prob)
    assert (np.diff(region.ravel()) >= 0).all() and values.min() <= region.min() and region.max() <= values.max() + 1e-9
    assert ((region[:, 0] <= marginal.mode()) & (marginal.mode() <= region[:, 1])).any()
    held = sum(weights[(values >= low - 1e-9) & (values <= high + 1e-9)].sum() for low, high in region) / weights.sum()
    assert held > prob - 0.05
    assert marginal.quantile(np.array(prob)) == np.quantile(values, prob, weights=weights, method="inverted_cdf")
