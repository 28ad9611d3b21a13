"""The regression mpg ~ drat + wt + qsec by Gibbs sampling, beside least squares, with studentised residuals.

Data: Motor Trend (1974); Henderson and Velleman (1981).
"""

import argparse
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pandas as pd
from scipy import stats

from numpyro_popreweight import conjugate

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("data", type=Path, help="the folder that holds classic/mtcars.csv")
parser.add_argument("--draws", type=int, default=200_000)
options = parser.parse_args()

cars = pd.read_csv(options.data / "classic/mtcars.csv", index_col="name").assign(intercept=1.0)
terms = ["intercept", "drat", "wt", "qsec"]
x, y = cars[terms].to_numpy(), cars["mpg"].to_numpy()


def gibbs_step(precision, key):
    """Under the priors β ~ Normal(0, variance 1000) and precision ~ Gamma(0.1, 0.1)."""
    first, second = jax.random.split(key)
    covariance = jnp.linalg.inv(precision * x.T @ x + np.eye(4) / 1000)
    beta = dist.MultivariateNormal(precision * covariance @ x.T @ y, covariance).sample(first)
    precision = conjugate.normal_precision(dist.Gamma(0.1, 0.1), y, x @ beta).sample(second)
    return precision, jnp.append(beta, 1 / precision)


with jax.enable_x64(True):
    _, chain = jax.lax.scan(gibbs_step, jnp.array(0.15), jax.random.split(jax.random.key(0), options.draws))
draws = pd.DataFrame(np.asarray(chain), columns=[*terms, "variance"])

best, (squares,), *_ = np.linalg.lstsq(x, y)
freedom, inverse = len(y) - 4, np.linalg.inv(x.T @ x)
half = stats.t.ppf(0.975, freedom) * np.sqrt(squares / freedom * inverse.diagonal())
table = pd.DataFrame({"mean": draws.mean(), "2.5%": draws.quantile(0.025), "97.5%": draws.quantile(0.975)})
table["least squares"] = [*best, squares / freedom]
table["low"], table["high"] = pd.Series(best - half, terms), pd.Series(best + half, terms)
print(table.round(3).to_string(na_rep=""))

leverage = (x @ inverse @ x.T).diagonal()
residuals = (cars["mpg"] - x @ table.loc[terms, "mean"]) / np.sqrt(table.loc["variance", "mean"] * (1 - leverage))
print("\nStudentised residuals:", residuals.sort_values().round(2).to_string(header=False), sep="\n")
