"""Scripts that sum over samples themselves, each held to the same weights from plain NumPy."""

import sys
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import arviz as az
import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from click.testing import CliRunner
from helpers import few_samples, group, stats
from jax import lax
from jax.nn import logsumexp
from numpy.testing import assert_allclose
from scipy import special
from scipy.stats import norm

import numpyro_popreweight as pr
from numpyro_popreweight.cli import main

pytestmark = few_samples
RNG = np.random.default_rng(0)
N, S = 5, 120
X = RNG.normal(RNG.normal(size=(N, 1)), 1, (N, S))
PRIOR, SIZES = norm.pdf(X, 0, 4), np.array([120, 70, 95, 40, 110])
MASK = np.arange(S) < SIZES[:, None]
OWNER = np.nonzero(MASK)[0]
FOUND, TOTAL = RNG.uniform(-1, 5, 300), 1000
DRAWS = {"mu": RNG.normal(0, 0.4, 48), "tau": RNG.uniform(1, 2, 48), "f": RNG.uniform(size=48)}
DRAWS["rate"] = RNG.uniform(10, 30, 48)
MU, TAU, F, RATE = (x[:, None] for x in DRAWS.values())
LOG_XI = np.log(norm.pdf(FOUND, MU, TAU).sum(1) * 10 / TOTAL)


def script(log_likelihood):
    def model(*data):
        mu, tau = numpyro.sample("mu", dist.Normal(0, 5)), numpyro.sample("tau", dist.HalfNormal(2))
        f, rate = numpyro.sample("f", dist.Uniform()), numpyro.sample("rate", dist.Exponential(0.1))
        names = {"lp": dist.Normal(mu, tau).log_prob, "mu": mu, "tau": tau, "f": f, "rate": rate}
        names["p"] = lambda x: jax.scipy.stats.norm.pdf(x, mu, tau)
        names["xi"] = jnp.sum(names["p"](FOUND) / 0.1) / TOTAL
        numpyro.factor("likelihood", log_likelihood(type("H", (), names), *data))

    return model


def events(ragged=False):
    sizes = SIZES if ragged else [S] * N
    return {f"e{i}": {"x": X[i, :n], "prior": PRIOR[i, :n]} for i, n in enumerate(sizes)}


def reweight(log_likelihood, tables=None, **options):
    catalog = pr.Catalog(tables or events(), prior=pr.IN_MODEL)
    return pr.reweight(DRAWS, script(log_likelihood), catalog, **options)


def one_normal(x):
    return norm.pdf(x, MU, TAU)


def two_normals(x):
    return F * norm.pdf(x, MU, TAU) + (1 - F) * norm.pdf(x, 1, 0.5 * TAU)


def assert_exact(result, tables, density=one_normal, log_selection=0, rtol=1e-9):
    """The weights, and the pointwise likelihood up to a constant."""
    for name, table in tables.items():
        weights = density(table["x"]) / norm.pdf(table["x"], 0, 4)
        shares = weights / weights.sum(1, keepdims=True)
        assert_allclose(pr.weights(result)[name], shares.mean(0), rtol=rtol, atol=1e-14)
        assert_allclose(stats(result)["ess"].sel(event=name)[0], 1 / (shares**2).sum(1), rtol=rtol)
        if log_selection is not None:
            pointwise = group(result, "log_likelihood")["events"].sel(event=name).values[0]
            assert np.ptp(pointwise - np.log(weights.sum(1)) + log_selection) < 10 * rtol


def manual_shift(h, axis):
    log_w = h.lp(X) - np.log(PRIOR)
    peak = log_w.max(axis, keepdims=True)
    return jnp.log(jnp.exp(log_w - peak).mean(1)).sum() + peak.sum() * (1 if axis else N)


def penalised(h):
    w, found = h.p(X) / PRIOR, h.p(FOUND) / 0.1
    ess, found_ess = w.sum(1) ** 2 / (w**2).sum(1), found.sum() ** 2 / (found**2).sum()
    soft = -jnp.log1p((ess / 80) ** -30.0).sum() - jnp.log(1 + (found_ess / 150) ** -30)
    return jnp.where(ess.min() < 1e3, -jnp.inf, jnp.log(w.mean(1)).sum() - N * jnp.log(h.xi) + soft)


def counted(h):
    numpyro.sample("count", dist.Poisson(h.rate * h.xi), obs=N)
    numpyro.factor("smooth", -h.tau * jnp.sum((h.mu * FOUND) ** 2))
    return jnp.log((h.p(X) / PRIOR).mean(1) / 1.0).sum() - N * jnp.log(h.xi)


def running_total(h):
    totals = jnp.concatenate([jnp.zeros(1), jnp.cumsum(h.p(X[MASK]) / PRIOR[MASK])])
    ends = np.append(0, SIZES.cumsum())
    return jnp.log((totals[ends[1:]] - totals[ends[:-1]]) / SIZES).sum()


def segment_logsumexp(h):
    log_w = h.lp(X[MASK]) - jnp.log(PRIOR[MASK])
    peak = jax.ops.segment_max(log_w, OWNER, N)
    return (jnp.log(jax.ops.segment_sum(jnp.exp(log_w - peak[OWNER]), OWNER, N)) + peak).sum()


def shifted_loop(h):
    total = 0
    for x, prior in ROWS:
        log_w = h.lp(x) - np.log(prior)
        total = total + jnp.log(jnp.exp(log_w - log_w.max()).mean()) + log_w.max()
    return total


def parts(h):
    return h.p(X) / PRIOR, jax.scipy.stats.norm.pdf(X, 1, 0.5 * h.tau) / PRIOR


def log_z(h, x, prior):
    return logsumexp(h.lp(x) - jnp.log(prior))


ROWS = [(table["x"], table["prior"]) for table in events(ragged=True).values()]
BLOCKS = {
    "logsumexp": lambda h: logsumexp(h.lp(X) - jnp.log(PRIOR), axis=1).sum(),
    "far from one": lambda h: (logsumexp(h.lp(X) - jnp.log(PRIOR) - 2000, axis=1) - jnp.log(S)).sum(),
    "with b": lambda h: logsumexp(h.lp(X), axis=1, b=1 / PRIOR).sum(),
    "transposed": lambda h: jnp.log(jnp.mean(h.p(X.T) / PRIOR.T, axis=0)),
    "flat": lambda h: jnp.log((h.p(X.ravel()) / PRIOR.ravel()).reshape(N, S).sum(-1) + 1e-300).sum(),
    "einsum": lambda h: jnp.log(jnp.einsum("es,es->e", h.p(X), 1 / PRIOR)).sum(),
    "negated": lambda h: -jnp.sum(-jnp.nan_to_num(jnp.log(jnp.maximum((h.p(X) / PRIOR).sum(1), 1e-30)))),
    "vmap": lambda h: jax.vmap(lambda x, p: jnp.log(jnp.mean(h.p(x) / p)))(X, PRIOR).sum(),
    "map": lambda h: lax.map(lambda e: jnp.log(jnp.mean(h.p(e[0]) / e[1])), (X, PRIOR)).sum(),
    "map in batches": lambda h: lax.map(lambda e: log_z(h, *e), (X, PRIOR), batch_size=2).sum(),
    "scan": lambda h: lax.scan(lambda total, e: (total + log_z(h, *e), None), 0.0, (X, PRIOR))[0],
    "fori_loop": lambda h: lax.fori_loop(0, N, lambda i, t: t + log_z(h, jnp.array(X)[i], jnp.array(PRIOR)[i]), 0.0),
    "checkpoint": lambda h: jax.checkpoint(jax.jit(lambda x: jnp.log((h.p(x) / PRIOR).sum(1))))(X).sum(),
    "shift by event": lambda h: manual_shift(h, 1),
    "normalised apart": lambda h: (
        logsumexp(h.lp(X) - np.log(PRIOR) + h.mu * SIZES[:, None] / S, 1).sum() - jnp.sum(h.mu * SIZES / S)
    ),
    "one shift": lambda h: manual_shift(h, None),
    "sorted inside": lambda h: jnp.log((h.p(jnp.array(X)[::-1, ::-1]) / PRIOR[::-1, ::-1]).sum(1)).sum(),
    "standardised": lambda h: (
        logsumexp(-0.5 * ((X / 3 - h.mu / 3) * 3 / h.tau) ** 2 - np.log(PRIOR), 1).sum() - N * jnp.log(h.tau)
    ),
    "not elementwise": lambda h: logsumexp(lax.map(h.lp, X.T + lax.cummax(0 * h.mu * X.T)).T - np.log(PRIOR), 1).sum(),
}
RAGGED = {
    "loop": lambda h: sum(jnp.log(jnp.mean(h.p(x) / prior)) for x, prior in ROWS),
    "loop of logsumexp": lambda h: sum((log_z(h, *row) - np.log(len(row[0])) for row in ROWS), -(h.mu**2)),
    "loop with a shift": shifted_loop,
    "stacked": lambda h: jnp.log(jnp.array([jnp.mean(h.p(x) / prior) for x, prior in ROWS])).sum(),
    "slices": lambda h: sum(jnp.log(w[:n].mean()) for w, n in zip(h.p(X) / PRIOR, SIZES, strict=True)),
    "mask": lambda h: jnp.log((h.p(np.where(MASK, X, 0)) / PRIOR * MASK).sum(1) / jnp.sum(MASK, 1)).sum(),
    "NaN padding": lambda h: logsumexp(h.lp(np.where(MASK, X, np.nan)) - np.log(PRIOR), 1, where=MASK).sum(),
    "infinite prior": lambda h: logsumexp(h.lp(X) - np.where(MASK, np.log(PRIOR), np.inf), 1).sum(),
    "segment_sum": lambda h: jnp.log(jax.ops.segment_sum(h.p(X[MASK]) / PRIOR[MASK], OWNER, N)).sum(),
    "segment logsumexp": segment_logsumexp,
    "running total": running_total,
}
MIXTURES = {
    "two sums": lambda h: jnp.log(h.f * parts(h)[0].mean(1) + (1 - h.f) * parts(h)[1].mean(1)).sum(),
    "logaddexp": lambda h: jnp.logaddexp(
        jnp.log(h.f) + logsumexp(jnp.log(parts(h)[0]), 1), jnp.log1p(-h.f) + logsumexp(jnp.log(parts(h)[1]), 1)
    ).sum(),
    "product": lambda h: jnp.log(jnp.array([h.f, 1 - h.f]) @ jnp.stack(parts(h)).mean(2)).sum(),
    "nested": lambda h: logsumexp(logsumexp(jnp.log(jnp.stack(parts(h))), 2).T + jnp.log(jnp.array([h.f, 1 - h.f])), 1),
    "at once": lambda h: logsumexp(jnp.log(jnp.stack(parts(h), -1) * jnp.array([h.f, 1 - h.f])), (1, 2)).sum(),
}
SELECTED = {
    "scale-free": lambda h: jnp.log((h.p(X) / PRIOR).mean(1)).sum() - N * jnp.log(h.xi),
    "by event": lambda h: (logsumexp(h.lp(X) - np.log(PRIOR), 1) - logsumexp(h.lp(FOUND))).sum(),
    "divided": lambda h: jnp.log((h.p(X) / PRIOR).mean(1) / h.xi).sum(),
    "rate inside": lambda h: jnp.log((h.rate * h.p(X) / PRIOR).mean(1)).sum() - h.rate * h.xi,
    "rate outside": lambda h: jnp.log((h.p(X) / PRIOR).mean(1)).sum() + N * jnp.log(h.rate) - h.rate * h.xi,
    "loop": lambda h: sum((jnp.log(jnp.mean(h.rate * h.p(X[i]) / PRIOR[i])) for i in range(N)), -h.rate * h.xi),
    "counted": counted,
    "penalised": penalised,
}


@pytest.mark.parametrize("form", BLOCKS)
def test_a_block(form):
    assert_exact(reweight(BLOCKS[form]), events())


@pytest.mark.parametrize("form", RAGGED)
def test_ragged_events(form):
    assert_exact(reweight(RAGGED[form], events(ragged=True)), events(ragged=True))


@pytest.mark.parametrize("form", MIXTURES)
def test_a_sum_for_each_subpopulation(form):
    assert_exact(reweight(MIXTURES[form]), events(), two_normals)


@pytest.mark.parametrize("form", SELECTED)
def test_its_own_injections_give_the_pointwise_likelihood(form):
    result = reweight(SELECTED[form])
    assert_exact(result, events(), log_selection=LOG_XI)
    with pytest.raises(AssertionError):
        assert_exact(result, events(), log_selection=0)


def log_zs(h, scale=1):
    return jnp.log((scale * h.p(X) / PRIOR).mean(1)).sum()


def detected(h, threshold=0):
    return jax.scipy.stats.norm.cdf((h.mu - threshold) / h.tau)


def in_a_plate(h):
    with numpyro.plate("event", N):
        numpyro.factor("selection", -jnp.log(h.xi))
    return log_zs(h)


def with_side_data(h):
    numpyro.sample("side", dist.Normal(h.mu, h.tau), obs=np.arange(N))
    return log_zs(h)


CLOSED, RUNS = norm.logcdf(MU / TAU).ravel(), np.array([0, 0, 1, 1, 1])
REMAINDERS = {
    "Poisson": (lambda h: log_zs(h) + N * jnp.log(h.rate) - h.rate * detected(h), CLOSED),
    "Poisson, rate inside": (lambda h: log_zs(h, h.rate) - h.rate * detected(h), CLOSED),
    "Poisson, log rate": (lambda h: log_zs(h) + N * h.f - jnp.exp(h.f) * detected(h), CLOSED),
    "Poisson, all detected": (lambda h: log_zs(h) + N * jnp.log(h.rate) - h.rate, 0),
    "two rates": (lambda h: log_zs(h, h.rate + h.f) - h.rate * detected(h) - h.f * detected(h), CLOSED),
    "a prior of N terms": (lambda h: log_zs(h) + dist.Normal(0, h.rate).log_prob(h.f * np.arange(N)).sum(), 0),
    "a prior of N - 1": (lambda h: log_zs(h) + dist.Normal(0, h.rate).log_prob(h.f * np.arange(N - 1)).sum(), 0),
    "a linear penalty": (lambda h: log_zs(h) - 3 * h.tau - h.f * h.rate, 0),
    "in a plate": (in_a_plate, LOG_XI),
    "side data": (with_side_data, 0),
}


@pytest.mark.parametrize(("form", "log_selection"), REMAINDERS.values(), ids=REMAINDERS)
def test_the_selection_is_told_from_the_prior(form, log_selection):
    assert_exact(reweight(form), events(), log_selection=log_selection)


def test_two_runs_have_each_events_own_selection_or_none():
    def by_run(h):
        return jnp.log(h.p(FOUND.reshape(2, -1)).sum(1))

    result, log_xi = reweight(lambda h: log_zs(h) - by_run(h)[RUNS].sum()), norm.pdf(FOUND, MU, TAU).reshape(-1, 2, 150)
    for (name, table), run in zip(events().items(), RUNS, strict=True):
        assert_exact(result, {name: table}, log_selection=np.log(log_xi[:, run].sum(1)))
    for halves in (lambda h: h.p(FOUND).sum(), lambda h: h.p(FOUND[:99]).sum()), (detected, lambda h: detected(h, 1)):
        for counts in (2, 3), (2.5, 2.5):
            result = reweight(lambda h: log_zs(h) - sum(n * jnp.log(f(h)) for n, f in zip(counts, halves)))  # noqa: B023, B905
            assert "log_likelihood" not in result


@pytest.mark.parametrize("axis", [0, 1, 2])
def test_parameters_stacked_in_one_array(axis):
    stacked = np.stack([X, X[::-1]], axis)

    def form(h):
        if axis == 2:
            return logsumexp(dist.MultivariateNormal(h.mu, h.tau**2 * np.eye(2)).log_prob(stacked), 1).sum()
        return logsumexp(h.lp(stacked).sum(axis), 1).sum()

    result = reweight(form, {f"e{i}": {"x": X[i], "y": X[-1 - i]} for i in range(N)})
    weights = one_normal(X[0]) * one_normal(X[-1])
    assert_allclose(pr.weights(result)["e0"], (weights / weights.sum(1, keepdims=True)).mean(0), atol=1e-12)


def test_the_catalog_may_be_in_any_order_and_precision():
    order = RNG.permutation(S)
    tables = {name: {"x": table["x"][order]} for name, table in reversed(events().items())}
    single = X.astype("f4"), jnp.asarray(PRIOR, "f4")
    result = reweight(lambda h, x, prior: jnp.log((h.p(x) / prior).sum(1)).sum(), tables, model_args=single)
    assert_exact(result, tables, rtol=1e-5)
    some = {name: events()[name] for name in ("e3", "e1")}
    assert_exact(result := reweight(BLOCKS["vmap"], some, dtype="float32"), some, log_selection=None, rtol=1e-4)
    assert "population_fit" not in result and group(result, "reweighting")["parameter"].values.tolist() == ["x"]


def without_prior(tables):
    return {name: {"x": table["x"]} for name, table in tables.items()}


def test_a_script_that_has_only_a_function_of_the_samples():
    tables, form = without_prior(events()), BLOCKS["standardised"]
    assert_exact(reweight(form, tables), tables)
    swapped = {name: tables[name] for name in ("e1", "e0", "e2", "e3", "e4")}
    for wrong in (swapped, tables | {"e2": {"x": X[2, ::-1]}}):
        with pytest.raises(pr.InputError, match="do not hold the catalog's.*Density"):
            reweight(form, wrong)


@pytest.mark.parametrize(
    ("form", "tables", "message"),
    [
        (BLOCKS["vmap"], events() | {"e2": {"x": X[2] + 1e-3, "prior": PRIOR[2] * 2}}, "first that is missing is 'e2'"),
        (BLOCKS["vmap"], events(ragged=True), "'e1'.*more rows than the catalog has"),
        (RAGGED["loop"], events(), "5 events of 40 to 120 samples.*5 events of 120"),
        (lambda h: 0.5 * BLOCKS["vmap"](h), None, "counted once"),
        (lambda h: h.lp(X).mean(1).sum(), None, "No term of its factors \\('likelihood'\\)"),
        (lambda h: jnp.log((h.p(X) / PRIOR).mean(1) + 0.5).sum(), None, "No term"),
        (lambda h: jnp.log((h.p(X) / PRIOR).mean(0)).sum(), None, "No term"),
        (lambda h: jnp.log(h.p(X).sum(1) + h.p(X[:, ::-1] * 2).sum(1)).sum(), None, "other samples"),
    ],
)
def test_what_cannot_be_read_points_to_density(form, tables, message):
    with pytest.raises(pr.InputError, match=f"{message}.*Density"):
        reweight(form, tables)


def test_in_model_is_only_for_reweighting_a_script():
    catalog, model = pr.Catalog(events(), prior=pr.IN_MODEL), script(BLOCKS["vmap"])
    for call, message in (
        (lambda: pr.fit(model, catalog), "Run NumPyro's MCMC"),
        (lambda: pr.reweight(DRAWS, pr.Density(lambda event, hyper: event["x"]), catalog), "With a Density"),
        (lambda: pr.reweight(DRAWS, model, pr.Catalog(events(), prior="prior")), "IN_MODEL"),
        (lambda: pr.reweight({"mu": DRAWS["mu"]}, model, catalog), "lacks 'tau'"),
        (lambda: pr.Catalog.concat([catalog, pr.Catalog({"z": {"x": X[0]}}, prior=pr.FLAT)]), "every event or of none"),
    ):
        with pytest.raises(pr.InputError, match=message):
            call()


BINS = 20_000
EDGES, STEPS = np.linspace(-6, 6, BINS), RNG.normal(0, 0.01, (48, BINS))
LARGE = {
    "binned": lambda steps: jnp.cumsum(steps)[np.digitize(X, EDGES)],
    "interpolated": lambda steps: jnp.interp(
        X, EDGES, lax.scan(lambda x, step: (0.999 * x + step,) * 2, 0.0, steps)[1]
    ),
    "spline": lambda steps: norm.pdf(X[..., None], EDGES[::500]) @ (100 * steps[::500]),
}


@pytest.mark.parametrize("form", [*LARGE, "on workers", "as a Density"])
def test_a_large_hyperparameter(form):
    log_density = LARGE.get(form, LARGE["binned"])

    def model():
        steps = numpyro.sample("steps", dist.Normal(0, 0.01).expand([BINS]))
        numpyro.factor("likelihood", logsumexp(log_density(steps) - np.log(PRIOR), 1).sum())

    catalog = pr.Catalog(without_prior(events()), prior=pr.IN_MODEL)
    if form == "as a Density":
        model = pr.Density(lambda event, hyper: jnp.cumsum(hyper["steps"])[jnp.digitize(event["x"], EDGES)])
        catalog = pr.Catalog(events(), prior="prior")
    with ProcessPoolExecutor(1, get_context("spawn")) as pool, jax.enable_x64(True):
        result = pr.reweight({"steps": STEPS}, model, catalog, executor=pool if form == "on workers" else None)
        expected = special.softmax(np.array(jax.vmap(log_density)(STEPS)) - np.log(PRIOR), axis=2)
    assert_allclose(list(pr.weights(result).values()), expected.mean(0), rtol=1e-8)
    rows = stats(result)["index"].values[0]
    ranks = np.take_along_axis(expected.cumsum(2) - expected / 2, rows[..., None], 2)
    assert abs(ranks.mean() - 0.5) < 4 / (12 * ranks.size) ** 0.5


def test_the_result_is_that_of_the_same_population_as_a_density(tmp_path):
    catalog, model = pr.Catalog(events(), prior=pr.IN_MODEL), script(SELECTED["rate inside"])
    known, density = (
        pr.Catalog(events(), prior="prior"),
        pr.Density(lambda e, h: dist.Normal(h["mu"], h["tau"]).log_prob(e["x"])),
    )
    found = pr.Injections({"x": FOUND}, total=TOTAL, prior=pr.FLAT)
    own = pr.Injections({"x": FOUND[::-1]}, total=TOTAL, prior=pr.IN_MODEL)
    pr.save(pr.reweight(DRAWS, model, catalog), tmp_path / "a.nc")
    result, expected = pr.load(tmp_path / "a.nc"), pr.reweight(DRAWS, density, known)
    assert group(result)["x"].equals(group(expected)["x"])
    assert_allclose(pr.summary(result, catalog, var_names=["x"]), pr.summary(expected, known), rtol=1e-6)
    assert len(az.loo(result, pointwise=True).pareto_k) == N

    new = pr.reweight(DRAWS, model, catalog, new_events=["e0"])
    assert group(new)["x"].equals(group(pr.reweight(DRAWS, density, known, new_events=["e0"], selection=found))["x"])
    without = pr.leave_out(result, ["e0"])
    importance = special.softmax(LOG_XI - np.log((one_normal(X[0]) / PRIOR[0]).sum(1)))
    assert without["posterior"].attrs["ess"] == pytest.approx(1 / (importance @ importance))
    assert not pr.diagnose(pr.reweight(without, model, catalog))["in_fit"]["e0"]

    predicted = pr.predictive_check(result, model, catalog, selection=own).predicted["x"].values
    mean = (one_normal(FOUND) @ FOUND / one_normal(FOUND).sum(1)).mean()
    assert predicted.mean() == pytest.approx(mean, abs=4 * predicted.std() / predicted.size**0.5)
    pr.report(result, catalog, tmp_path / "a.html")
    assert "IN_MODEL" in (tmp_path / "a.html").read_text("utf-8")


def test_the_command(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    np.savez("events.npz", event=list(events()), x=X, prior=PRIOR)
    pr.save(DRAWS, "fit.nc")
    (tmp_path / "script.py").write_text(
        "import jax, numpy as np, numpyro, numpyro.distributions as dist\n"
        "data = {name: np.load('events.npz')[name] for name in ('x', 'prior')}\n"
        "def model(x, prior):\n"
        "    fn = dist.Normal(numpyro.sample('mu', dist.Normal()), numpyro.sample('tau', dist.HalfNormal()))\n"
        "    numpyro.factor('z', jax.nn.logsumexp(fn.log_prob(x) - np.log(prior), 1))\n"
    )
    run = (
        "run events.npz --posterior fit.nc --model script.py:model --model-args script.py:data --prior-in-model -o a.nc"
    )
    for line in (run, "summary a.nc"):
        outcome = CliRunner().invoke(main, line.split())
        assert outcome.exit_code == 0, outcome.output
    assert_exact(pr.load("a.nc"), events())
