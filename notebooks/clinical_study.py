# %% [markdown]
# # The evaluation section of a prediction study
#
# Whose diabetes will have progressed most in a year? We compare three models on the 442 patients of
# Efron, Hastie, Johnstone and Tibshirani (2004), whom scikit-learn ships. Each patient's risk comes
# from a model that was fitted without them. The intervals take those risks as given, and leave out
# how much the models would change with other training rows.

# %%
from functools import partial
from pathlib import Path

import jax.numpy as jnp
import numpy as np
from matplotlib import pyplot
from sklearn.datasets import load_diabetes
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import cross_val_predict
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import jaxmetrics as jm
from jaxmetrics import plot

patients = load_diabetes(as_frame=True, scaled=False).frame
patients["progressed"] = patients.pop("target") > 180
patients["age group"] = np.where(patients["age"] < 50, "under 50", "50 or over")
inputs = {
    "full model": ["age", "sex", "bmi", "bp", "s1", "s2", "s3", "s4", "s5", "s6"],
    "age and pressure": ["age", "bp"],
    "BMI alone": ["bmi"],
}
model = make_pipeline(StandardScaler(), LogisticRegression())
for name, columns in inputs.items():
    x, y = patients[columns], patients["progressed"]
    patients[name] = cross_val_predict(model, x, y, method="predict_proba")[:, 1]

truth, risk = patients["progressed"], patients["full model"]
output = Path("build")
output.mkdir(exist_ok=True)

# %% [markdown]
# ## The table
#
# A likelihood ratio is a formula of recall and specificity, so `derive` makes a metric of it.

# %%
rates, positive = (jm.recall, jm.specificity), (0, np.inf)
metrics = {
    "AUROC": jm.auroc,
    "sensitivity": jm.recall,
    "specificity": jm.specificity,
    "PPV": jm.precision,
    "NPV": jm.npv,
    "LR+": jm.derive("LR+", lambda r, s: r / (1 - s), *rates, bounds=positive),
    "LR-": jm.derive("LR-", lambda r, s: (1 - r) / s, *rates, bounds=positive),
    "sensitivity at 90% specificity": partial(jm.recall_at_specificity, specificity=0.9),
}
print(jm.bootstrap(0, metrics, truth, risk))

# %% [markdown]
# ## Discrimination and calibration

# %%
two = patients[["full model", "age and pressure"]]
figure, (left, right) = pyplot.subplots(1, 2, figsize=(9, 4.4), layout="constrained")
plot.roc(0, truth, two, ax=left)
plot.precision_recall(0, truth, two, ax=right)
figure.savefig(output / "curves.png", dpi=120)

# %%
plot.calibration(0, truth, risk, n_bins=5).figure.savefig(output / "calibration.png", dpi=120)

# %% [markdown]
# ## A decision curve
#
# Whoever would treat at a risk of t counts a needless treatment as t / (1 - t) of a useful one. The
# net benefit (Vickers and Elkin 2006) is then a mean over the patients, for each t.

# %%
thresholds = np.linspace(0.05, 0.7, 27)


def benefit(progressed, risk):
    worth = jnp.where(progressed[:, None], 1, -thresholds / (1 - thresholds))
    return worth * (risk[:, None] > thresholds)


net_benefit = jm.define_metric("net benefit", benefit)
policies = {"by the model": risk, "treat everyone": np.ones(len(risk))}
bands = {name: jm.bootstrap(0, net_benefit, truth, x) for name, x in policies.items()}
ax = plot.curves(bands, x=thresholds)
ax.axhline(0, color="0.55", linewidth=0.8)
ax.set(xlabel="Risk threshold", ylabel="Net benefit", ylim=(-0.05, 0.4))
ax.figure.savefig(output / "decisions.png", dpi=120)

# %% [markdown]
# ## Does it work as well for younger patients?

# %%
gaps = jm.subgroups(0, [jm.auroc, jm.brier], truth, risk, by=patients["age group"])
print(gaps)

# %% [markdown]
# ## The leaderboard
#
# A rank's interval holds the places that the tests, after their correction, cannot rule out.

# %%
board = jm.compare(0, [jm.auroc, jm.brier], truth, patients[list(inputs)])
print(board.ranks)
plot.forest(board.differences).figure.savefig(output / "leaderboard.png", dpi=120)
