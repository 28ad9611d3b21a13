"""The sweep against NumPy, on generated input."""

import jax.numpy as jnp
import numpy as np
import pytest
import scipy.stats
from helpers import assert_weights, few_samples, normal_draws, normal_model, stats
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import softmax

import numpyro_popreweight as pr
from numpyro_popreweight.kernel import tiles
from numpyro_popreweight.numerics.streams import seed_of, stream

TILT = pr.Density(lambda e, h: jnp.where(e["x"] > h["edge"], h["slope"] * e["x"], -jnp.inf))


@few_samples
@given(st.integers(0, 2**32), st.integers(1, 512), st.sampled_from([0.1, 5, 2000]), st.sampled_from([16, 3]))
def test_each_draw_is_the_inverse_cdf_of_its_uniform(seed, size, steepness, distinct):
    rng = np.random.default_rng(seed)
    x, repeats = np.append(rng.normal(size=size - 1), 3), np.arange(16) % distinct
    hyper = {"edge": rng.uniform(-3, 2.9, 16)[repeats], "slope": steepness * rng.normal(size=16)[repeats]}
    catalog = pr.Catalog({"A": {"x": x}, "ruler": {"x": np.full(512, 3.0)}}, prior=pr.FLAT)
    idata = pr.reweight(hyper, TILT, catalog, rng_key=seed, smooth=False)
    log_weights = np.where(x > hyper["edge"][:, None], hyper["slope"][:, None] * x, -np.inf)
    assert_weights(idata, "A", log_weights)
    uniforms = stream(seed_of(seed), "reweight", "A").random(16)
    expected = (softmax(log_weights, 1).cumsum(1) <= uniforms[:, None]).sum(1)
    np.testing.assert_array_equal(stats(idata)["index"].sel(event="A", chain=0), expected)


@pytest.mark.parametrize("sizes", [(2**7, 2**2, 2**12), tiles.TILE_SIZES["accelerator"]])
def test_tile_sizes_do_not_change_the_draws(sizes, catalog, result, monkeypatch):
    monkeypatch.setitem(tiles.TILE_SIZES, "cpu", sizes)
    monkeypatch.setattr(tiles, "_MOST_LANES", 64)
    other = pr.reweight(normal_draws(), normal_model, catalog)
    assert stats(other)["index"].equals(stats(result)["index"])
    np.testing.assert_allclose(pr.weights(other)["A"], pr.weights(result)["A"], rtol=1e-12)


def test_repeated_hyper_draws_get_independent_draws():
    x = np.linspace(0, 1, 100)
    idata = pr.reweight({"edge": [-1.0] * 5000, "slope": [1.0] * 5000}, TILT, pr.Catalog([{"x": x}], prior=pr.FLAT))
    counts = np.bincount(stats(idata)["index"].values.ravel())
    assert scipy.stats.chisquare(counts, 5000 * softmax(x)).pvalue > 1e-3


@given(st.lists(st.integers(0, 9), min_size=1, max_size=60))
def test_every_draw_has_a_seat_of_its_own_in_a_lane_with_its_value(draws):
    seating = tiles.seat(np.array(draws))
    assert len(set(zip(seating.lane, seating.seat, strict=True))) == len(draws)
    assert seating.source[seating.lane].tolist() == draws and seating.seat.max() < seating.seats_per_lane
