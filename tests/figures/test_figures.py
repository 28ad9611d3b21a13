import base64
import re
from xml.etree import ElementTree

import numpy as np
import pytest
from helpers import few_samples, normal_draws, normal_events, normal_model
from matplotlib import pyplot
from test_models import CATALOG, HYPER, discrete

import numpyro_popreweight as pr

ODD_NAMES = ["<script>alert(1)</script>", "$a_$ & \\frac", "Zoë 星"]


@pytest.fixture(autouse=True)
def close_figures():
    yield
    pyplot.close("all")


def test_an_events_curves_are_densities_before_and_after(result, catalog):
    ax = pyplot.subplots()[1]
    assert pr.plots.event(result, catalog, "A", ax=ax) is ax
    means = [np.trapezoid(x * y, x) for x, y in (line.get_data() for line in ax.lines)]
    np.testing.assert_allclose(
        means, pr.summary(result, catalog).loc[("A", "theta"), ["original_mean", "mean"]], atol=0.02
    )


@few_samples
def test_bounds_discrete_values_and_vectors():
    idata = pr.reweight(HYPER, discrete, CATALOG)
    grid = pr.plots.event(idata, CATALOG, "A", "theta").lines[1].get_xdata()
    assert CATALOG["A"]["theta"].min() <= grid.min() and grid.max() <= CATALOG["A"]["theta"].max()
    assert len(pr.plots.corner(idata, CATALOG, "A", ["theta", "k", "v[1]"]).axes) == 6
    assert pr.plots.population(idata, discrete, CATALOG, "k").lines[0].get_ydata().sum() == pytest.approx(1, abs=0.05)
    with pytest.raises(pr.InputError, match=r"v\[0\]"):
        pr.plots.forest(idata, CATALOG, "v")


def test_the_forest_shows_each_median(result, catalog):
    ax = pr.plots.forest(result, catalog)
    assert [label.get_text() for label in ax.get_yticklabels()] == ["C", "B", "A"]
    np.testing.assert_array_equal(ax.lines[1].get_xdata(), pr.summary(result, catalog)["median"][::-1])


def test_the_population_band_is_the_fitted_density(catalog):
    idata = pr.reweight({"mu": np.linspace(0.49, 0.51, 256), "tau": 1.5}, normal_model, catalog)
    x, y = pr.plots.population(idata, normal_model, catalog).lines[0].get_data()
    np.testing.assert_allclose(y, np.exp(-((x - 0.5) ** 2) / 4.5) / np.sqrt(4.5 * np.pi), atol=0.01)


@few_samples
def test_the_report_leads_with_the_verdict_and_keeps_names_as_text(tmp_path):
    catalog = pr.Catalog(dict(zip(ODD_NAMES, normal_events(centres=(14, 0, 1)).values(), strict=True)), prior=pr.FLAT)
    idata = pr.reweight(normal_draws(), normal_model, catalog)
    pr.report(idata, catalog, tmp_path / "report.html", check=pr.predictive_check(idata, normal_model, catalog))
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert page.index("1 of 3 events should not be trusted") < page.index("<table") < page.index("<img")
    assert (
        "<script" not in page
        and "&lt;script&gt;" in page
        and "Zoë 星" in page
        and "http" not in page.replace("base64", " ").split("<img")[0]
    )
    pictures = [
        ElementTree.fromstring(base64.b64decode(x))
        for x in re.findall(r'src="data:image/svg\+xml;base64,([^"]+)', page)
    ]
    assert len(pictures) == page.count("<img") == 6
    assert set(ODD_NAMES) <= set(pictures[-1].itertext())
