"""The rewrites keep a density as it was, and shorten its inner loop."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy.special import xlogy

from numpyro_popreweight.compiler.graph import apply, placeholder
from numpyro_popreweight.compiler.stages import Stages

FUNCTIONS = [
    lambda x, h: jnp.log(x * h),
    lambda x, h: jnp.log1p(x * h) - 2 * x / h,
    lambda x, h: x**h,
    lambda x, h: xlogy(h, x),
    lambda x, h: jnp.logaddexp(jnp.log(abs(x)) + h, jnp.log(abs(h))),
    lambda x, h: jnp.where(x > h, jnp.log(x - h), -jnp.inf) - jnp.log(1 + (x * h) ** 2),
    lambda x, h: jax.nn.logsumexp(jnp.stack([x, -x, h]) * h),
    lambda x, h: (jnp.array([[1, 2], [3, 4.0]]) @ jnp.concatenate([x[None], h[None]])).reshape(1, 2).T[1:].sum(),
]
AWKWARD = np.array([0, 1, -1, 2, -2, 0.5, -2.5, 3, 1e-120, 3e7, 7.25])


@pytest.mark.parametrize("function", FUNCTIONS)
def test_rewrites_keep_values_zeros_and_nans(function):
    with jax.enable_x64(True):
        stages = Stages(apply(function, placeholder("sample", "x", (), float), placeholder("hyper", "h", (), float)))

        def staged(x, h):
            exponent, factor = stages.per_pair(
                stages.per_sample({"x": x}, {}), {}, stages.per_event(stages.per_draw({"h": h}), {})
            )
            return exponent + jnp.log(factor)

        x, h = (grid.ravel() for grid in np.meshgrid(AWKWARD, AWKWARD))
        np.testing.assert_allclose(
            jax.jit(jax.vmap(staged))(x, h), jax.jit(jax.vmap(function))(x, h), rtol=1e-12, atol=1e-14
        )


def test_work_on_one_side_only_leaves_the_inner_loop():
    def function(x, h):
        return xlogy(h, x) + x**h - jax.scipy.special.gammaln(h) + jnp.log(1 + x * h)

    stages = Stages(apply(function, placeholder("sample", "x", (), float), placeholder("hyper", "h", (), float)))
    assert not {"log", "pow", "lgamma"} & {node.op for node in stages.inner_loop}
