# %% [markdown]
# # A paper's main table
#
# We train four classifiers on four data sets with five seeds each, and turn their predictions into
# a table and a figure. The data ships with scikit-learn: handwritten digits (Alpaydin and Kaynak),
# Wisconsin breast cancer (Wolberg, Street and Mangasarian), wine (Aeberhard and Forina) and
# diabetes (Efron, Hastie, Johnstone and Tibshirani). Each is posed as a yes-or-no question.

# %%
import itertools
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn import datasets
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import train_test_split
from sklearn.naive_bayes import GaussianNB
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.tree import DecisionTreeClassifier

import jaxmetrics as jm
from jaxmetrics import plot

cancer, diabetes = datasets.load_breast_cancer(), datasets.load_diabetes()
digits, wine = datasets.load_digits(), datasets.load_wine()
tasks = {
    "Breast cancer": (cancer.data, cancer.target == 0),
    "Diabetes": (diabetes.data, diabetes.target > np.median(diabetes.target)),
    "Odd digits": (digits.data, digits.target % 2 == 1),
    "Wine": (wine.data, wine.target == 1),
}
models = {
    "Forest": lambda seed: RandomForestClassifier(40, random_state=seed),
    "Logistic": lambda seed: make_pipeline(StandardScaler(), LogisticRegression()),
    "Naive Bayes": lambda seed: GaussianNB(),
    "Tree": lambda seed: DecisionTreeClassifier(min_samples_leaf=5, random_state=seed),
}

# %% [markdown]
# ## One long table
#
# Half of each data set is held out for testing. A seed picks the training rows from the other half,
# and starts the model. The table gets a row for each model, data set, seed and test item.

# %%
parts = []
for (task, (x, y)), seed in itertools.product(tasks.items(), range(5)):
    pool, test = train_test_split(np.arange(len(y)), test_size=0.5, stratify=y, random_state=0)
    train, _ = train_test_split(pool, train_size=0.6, stratify=y[pool], random_state=seed)
    for name, make in models.items():
        pred = make(seed).fit(x[train], y[train]).predict_proba(x[test])[:, 1]
        ids = {"model": name, "dataset": task, "seed": seed, "id": test}
        parts.append(pd.DataFrame(ids | {"y": y[test], "pred": pred}))
frame = pd.concat(parts, ignore_index=True)
print(frame.sample(3, random_state=0))

# %% [markdown]
# ## Scores and differences
#
# With `item` and `run`, the intervals cover both other test items and other seeds.

# %%
metrics = {"AUROC": jm.auroc, "MCC": jm.mcc}
design = {"model": "model", "item": "id", "task": "dataset", "run": "seed", "n_resamples": 1999}
board = jm.benchmark(0, metrics, frame, "y", "pred", **design)
print(board)

# %% [markdown]
# ## These data sets, or others like them?
#
# The intervals above are for the mean over these four data sets. A claim about new ones must treat
# the data sets as a sample too, and four of them say much less.

# %%
beyond = jm.benchmark(0, metrics, frame, "y", "pred", **design, random_tasks=True)
for label, result in ("On these data sets", board), ("On new data sets", beyond):
    gain = result.differences["Forest", "Naive Bayes"]["MCC"]
    print(f"{label}, the forest's MCC is higher than naive Bayes's by {gain:.3f}")

# %% [markdown]
# ## Into the paper
#
# Bold marks each model that no other beats significantly on that row. The tables need LaTeX's
# `booktabs` package.

# %%
output = Path("build")
output.mkdir(exist_ok=True)
latex = board.to_latex(digits=3, bold=True)
(output / "benchmark.tex").write_text(latex, encoding="utf-8")
print(latex)

# %%
figure = plot.forest(board).figure
figure.savefig(output / "benchmark.pdf")
figure.savefig(output / "benchmark.png", dpi=120)
