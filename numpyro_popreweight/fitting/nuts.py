"""NumPyro's NUTS, a step at a time, with chains in threads.

``numpyro.infer.MCMC`` runs chains at once only across devices, which must be set up before JAX starts.
"""

import threading
from collections.abc import Callable
from concurrent.futures import CancelledError, ThreadPoolExecutor
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpyro import handlers
from numpyro.distributions import biject_to
from numpyro.infer import init_to_sample, init_to_uniform
from numpyro.infer.hmc import hmc
from numpyro.infer.util import constrain_fn, potential_energy

from ..errors import InputError
from ..kernel.executables import compile_now
from ..kernel.workers import cores, progress_bar
from .joint import LATENTS
from .likelihood import Evaluation, Likelihood

_CANDIDATES, _ROUNDS = 8, 40
_LOOKS = (24, 50, 100, 200, 400)
_MOST_FOR_DENSE_MASS = 6  # For more, the short early windows of warm-up give a nearly singular matrix.


class NoStartingPoint(Exception):
    """The likelihood was not finite anywhere that was tried. The argument is the hyperparameters at those points."""


def sample(
    likelihood: Likelihood,
    key: jax.Array,
    num_warmup: int,
    num_samples: int,
    num_chains: int,
    progress: bool | None,
    options: dict[str, Any],
    look: Callable[[Any, Evaluation], None],
) -> Any:
    """The hyperparameters, the likelihood's terms and the sampler's statistics, as arrays by chain and draw.

    ``look`` is shown the first two for ever longer stretches of one chain's warm-up. It may end the run by raising.
    """
    blocks, double = likelihood.blocks, jax.config.jax_enable_x64
    init_kernel, sample_kernel = hmc(potential_fn_gen=lambda b: partial(potential_energy, likelihood.model, (b,), {}))

    def start(blocks: Any, key: jax.Array, point: Any) -> Any:
        point = point | ({LATENTS: jnp.zeros(likelihood.joint.shape)} if likelihood.joint else {})
        settings = _settings(likelihood, sum(x.size for x in point.values())) | options
        return init_kernel(point, num_warmup, model_args=(blocks,), rng_key=key, **settings)

    def hyper_at(point: Any) -> dict[str, Any]:
        return handlers.substitute(likelihood.hyperprior, constrain_fn(likelihood.hyperprior, (), {}, point))()

    def observe(blocks: Any, state: Any) -> Any:
        hyper = hyper_at(state.z)
        stats = {"lp": -state.potential_energy, "diverging": state.diverging, "energy": state.energy}
        stats |= {
            "acceptance_rate": state.accept_prob,
            "n_steps": state.num_steps,
            "step_size": state.adapt_state.step_size,
        }
        return hyper, likelihood.terms(blocks, hyper), stats

    propose = compile_now(partial(_candidates, likelihood.hyperprior), key)
    if not propose(key)[0]:
        raise InputError("The model has no hyperparameters to fit.")
    begin = compile_now(start, blocks, key, propose(key)[0])
    states = []
    for chain_key in jax.random.split(key, num_chains):
        state, tried = _best_start(propose, partial(begin, blocks), chain_key)
        if state is None:
            points = jax.tree.map(lambda *x: np.stack(x), *tried)
            raise NoStartingPoint(compile_now(jax.vmap(hyper_at), points)(points))
        states.append(state)
    step = compile_now(lambda blocks, state: sample_kernel(state, (blocks,)), blocks, states[0])
    record = compile_now(observe, blocks, states[0])
    stop = threading.Event()

    def advance(state: Any, steps: int, keep: bool) -> tuple[Any, list[Any]]:
        draws = []
        for _ in range(steps):
            if stop.is_set():
                raise CancelledError
            state = jax.block_until_ready(step(blocks, state))
            if keep:
                draws.append(jax.tree.map(np.array, record(blocks, state)))
            bar.update()
        return state, draws

    def run_chain(state: Any) -> Any:
        ends = [end for end in _LOOKS if end <= num_warmup and state is states[0]]
        with jax.enable_x64(double):
            for steps in np.diff([0, *ends]):
                state, draws = advance(state, steps, keep=True)
                look(*jax.tree.map(lambda *x: np.stack(x)[None], *draws[steps // 3 :])[:2])
            _, draws = advance(advance(state, num_warmup - max(ends, default=0), keep=False)[0], num_samples, keep=True)
        return jax.tree.map(lambda *x: np.stack(x), *draws)

    total = num_chains * (num_warmup + num_samples)
    with progress_bar(progress, total, "Fitting", unit=" draws") as bar, ThreadPoolExecutor(cores()) as threads:
        try:
            chains = list(threads.map(run_chain, states))
        finally:
            stop.set()
    return jax.tree.map(lambda *x: np.stack(x), *chains)


def _settings(likelihood: Likelihood, size: int) -> dict[str, Any]:
    settings: dict[str, Any] = {"dense_mass": size <= _MOST_FOR_DENSE_MASS, "trajectory_length": None}
    if likelihood.smoothed and size <= _MOST_FOR_DENSE_MASS:
        settings["target_accept_prob"] = (
            0.95  # A spread may now reach zero, and a long step in its logarithm overshoots.
        )
    # A fitted bound makes the likelihood jump as it passes each sample. No step size removes that error, so aiming
    # for the usual acceptance would shrink the steps without end.
    return settings | ({"target_accept_prob": 0.6, "max_tree_depth": 8} if likelihood.population.has_edges else {})


def _candidates(hyperprior: Callable[[], Any], key: jax.Array) -> list[dict[str, Any]]:
    """Two unconstrained points: one near the origin, and one from the prior."""
    points = []
    for strategy in (init_to_uniform, init_to_sample):
        sites = handlers.trace(handlers.substitute(handlers.seed(hyperprior, key), substitute_fn=strategy)).get_trace()
        latent = {name: site for name, site in sites.items() if site["type"] == "sample" and not site["is_observed"]}
        points.append(
            {name: jnp.asarray(biject_to(x["fn"].support).inv(x["value"]), float) for name, x in latent.items()}
        )
    return points


def _best_start(propose: Callable[..., Any], begin: Callable[..., Any], key: jax.Array) -> tuple[Any, list[Any]]:
    """The most probable of a few candidates with a finite gradient, or None; and the points that were tried."""
    tried = []
    for keys in jax.random.split(key, (_ROUNDS, _CANDIDATES)):
        points = [point for candidate_key in keys for point in propose(candidate_key)]
        states = [begin(key, point) for point in points]
        finite = [s for s in states if all(np.isfinite(x).all() for x in (s.potential_energy, *s.z_grad.values()))]
        if finite:
            return min(finite, key=lambda state: float(state.potential_energy)), points
        tried = points
    return None, tried
