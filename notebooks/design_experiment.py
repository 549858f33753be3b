# %% [markdown]
# # Which acquisition strategy finds the best candidates soonest?
#
# The pool is the diabetes data that scikit-learn ships (Efron, Hastie, Johnstone and Tibshirani,
# 2004): 442 patients, ten measurements of each, and a score of how far the disease progressed in a
# year. We hide the scores. A campaign may reveal four in each round, and looks for the highest.
#
# Four strategies run on the same 50 seeds. We rank them by `auc_top_k`, with intervals.

# %%
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.linalg import cho_solve
from sklearn.datasets import load_diabetes
from sklearn.preprocessing import scale

import jaxmetrics as jm
from jaxmetrics import plot

SEEDS, ROUNDS, BATCH = 50, 20, 4

measurements, progression = load_diabetes(return_X_y=True)
features = jnp.asarray(np.column_stack([scale(measurements), np.ones(len(progression))]))
labels, best = jnp.asarray(progression), progression.max()

# %% [markdown]
# ## The campaigns
#
# The surrogate is Bayesian linear regression on the labels revealed so far. A strategy turns its
# mean and standard deviation into a priority for each candidate. The first round is random, and
# is the same for every strategy with a given seed.

# %%
STRATEGIES = {  # The weights of the mean, the standard deviation and noise.
    "random": (0, 0, 1),
    "most uncertain": (0, 1, 0),
    "greedy": (1, 0, 0),
    "upper bound": (1, 2, 0),
}
PRIOR_MEAN, PRIOR_STD, NOISE_STD = 150.0, 25.0, 55.0


def posterior(revealed):
    rows = features * revealed[:, None] / NOISE_STD
    precision = rows.T @ rows + jnp.eye(features.shape[1]) / PRIOR_STD**2
    spread = cho_solve((jnp.linalg.cholesky(precision), True), features.T)
    mean = PRIOR_MEAN + (rows.T @ (labels - PRIOR_MEAN) / NOISE_STD) @ spread
    return mean, jnp.sqrt(jnp.sum(features.T * spread, axis=0))


def campaign(strategy, key):
    """The labels that one run acquires, as (rounds, batch)."""

    def one_round(revealed, key):
        noise = jax.random.normal(key, labels.shape)
        terms = jnp.stack([*posterior(revealed), noise])
        priority = jnp.where(revealed.any(), strategy @ terms, noise)
        _, chosen = jax.lax.top_k(jnp.where(revealed, -jnp.inf, priority), BATCH)
        return revealed.at[chosen].set(True), labels[chosen]

    return jax.lax.scan(one_round, jnp.zeros(len(labels), bool), jax.random.split(key, ROUNDS))[1]


keys = jax.random.split(jax.random.key(0), SEEDS)
all_campaigns = jax.jit(jax.vmap(jax.vmap(campaign, (None, 0)), (0, None)))
acquired = all_campaigns(np.array([*STRATEGIES.values()], float), keys)
print("strategies, seeds, rounds, batch:", acquired.shape)

# %% [markdown]
# ## Score every run at once
#
# Each run becomes a curve, the mean of its ten best labels so far, and each curve becomes an area.
# `normalized_auc` is the array form of `auc_top_k`.

# %%
curves = jax.vmap(jax.vmap(jm.top_k_mean_curve))(acquired)
areas = jax.vmap(jax.vmap(partial(jm.normalized_auc, best_value=best)))(curves)
curves, areas = (dict(zip(STRATEGIES, x, strict=True)) for x in (curves, areas))

print("one run:", jm.auc_top_k(curves["greedy"][0], best), "and from vmap:", areas["greedy"][0])

# %% [markdown]
# ## Rank the strategies
#
# The seeds are resampled, so an interval shows the luck of the first draws on this pool. It does
# not say how the strategies would rank on another pool.

# %%
scores = {name: jm.bootstrap(0, jm.mean, areas[name]) for name in STRATEGIES}
ranked = sorted(scores, key=lambda name: scores[name].estimate, reverse=True)
for name in ranked:
    print(f"{name:15} auc_top_k {scores[name]}")

# %% [markdown]
# The strategies share their seeds, so compare them by the difference within each seed, and not by
# whether two intervals overlap.

# %%
leader, *others = ranked
for name in others:
    print(f"{leader} - {name:15} {jm.bootstrap(0, jm.mean, areas[leader] - areas[name])}")

# %% [markdown]
# ## Draw the curves

# %%
bands = {name: jm.bootstrap(0, jm.mean, curves[name]) for name in ranked}
ax = plot.curves(bands, x=BATCH * np.arange(1, ROUNDS + 1))
ax.set(xlabel="labels acquired", ylabel="mean of the 10 best, with 95% interval")

Path("build").mkdir(exist_ok=True)
ax.figure.savefig("build/design_experiment.png", dpi=150)
