# %% [markdown]
# # A paper's main table
#
# We train four kinds of model on four data sets, and turn their predictions into a table and a
# figure. The data ships with scikit-learn: Wisconsin breast cancer (Wolberg, Street and
# Mangasarian) has two classes, wine (Aeberhard and Forina) three, and handwritten digits (Alpaydin
# and Kaynak) ten. Diabetes (Efron, Hastie, Johnstone and Tibshirani) is a regression.

# %%
import itertools
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn import datasets
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis, QuadraticDiscriminantAnalysis
from sklearn.ensemble import ExtraTreesClassifier, RandomForestClassifier, RandomForestRegressor
from sklearn.linear_model import BayesianRidge, LogisticRegression, Perceptron, RidgeClassifier
from sklearn.model_selection import train_test_split
from sklearn.naive_bayes import GaussianNB
from sklearn.neighbors import KNeighborsClassifier, KNeighborsRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC
from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor

import jaxmetrics as jm
from jaxmetrics import plot

tasks = {
    "Breast cancer": datasets.load_breast_cancer(return_X_y=True),
    "Diabetes": datasets.load_diabetes(return_X_y=True),
    "Digits": datasets.load_digits(return_X_y=True),
    "Wine": datasets.load_wine(return_X_y=True),
}
# A classifier and a regressor of each kind, and the number of its runs.
models = {
    "Forest": (RandomForestClassifier(40), RandomForestRegressor(40), 5),
    "Gaussian": (QuadraticDiscriminantAnalysis(tol=1e-9), BayesianRidge(), 5),
    "Neighbours": (KNeighborsClassifier(), KNeighborsRegressor(), 1),
    "Tree": (DecisionTreeClassifier(max_depth=8), DecisionTreeRegressor(max_depth=3), 5),
}

# %% [markdown]
# ## One long table
#
# Half of each data set is held out for testing. A seed picks the training rows from the other half,
# and starts the model. The baseline, nearest neighbours, runs once. The table gets a row for each
# model, data set, seed and test item, with a probability for each class or else a prediction.
#
# The Gaussian classifier fails on the digits, where some pixels never vary, and gets no rows.

# %%
parts = []
for (task, (x, y)), (name, (classifier, regressor, runs)) in itertools.product(
    tasks.items(), models.items()
):
    x = (x - x.mean(axis=0)) / np.maximum(x.std(axis=0), 1e-9)
    is_regression = task == "Diabetes"
    pool, test = train_test_split(np.arange(len(y)), test_size=0.5, random_state=0)
    for seed in range(runs):
        train, _ = train_test_split(pool, train_size=0.8, random_state=seed)
        model = regressor if is_regression else classifier
        if "random_state" in model.get_params():
            model.set_params(random_state=seed)
        try:
            model.fit(x[train], y[train])
        except ValueError:
            print(f"{name} failed on {task}, with seed {seed}.")
            continue
        if is_regression:
            predicted = pd.DataFrame({"pred": model.predict(x[test])})
        else:
            predicted = pd.DataFrame(model.predict_proba(x[test])).add_prefix("p")
        parts.append(predicted.assign(model=name, dataset=task, seed=seed, id=test, y=y[test]))
frame = pd.concat(parts, ignore_index=True)
print(
    frame[["model", "dataset", "seed", "id", "y", "p0", "p1", "p2", "pred"]].sample(
        4, random_state=1
    )
)

# %% [markdown]
# ## Scores and differences
#
# Each task reads the columns of its own classes, and the regression gets R² in place of MCC. Both
# are 0 for a guess and 1 for a perfect model. With `item` and `run`, the intervals cover both other
# test items and other seeds. `missing="keep"` scores each model on what it has.

# %%
metrics = {"skill": jm.on(jm.mcc, "y", [f"p{i}" for i in range(10)])}
design = {
    "model": "model",
    "item": "id",
    "task": "dataset",
    "run": "seed",
    "task_metrics": {"Diabetes": {"skill": jm.on(jm.r2, "y", "pred")}},
    "missing": "keep",
    "n_resamples": 1999,
}
board = jm.benchmark(0, metrics, frame, **design)
print(board.to_markdown(digits=2))

# %% [markdown]
# ## These data sets, or others like them?
#
# The intervals above are for the mean over these four data sets. A claim about new ones must treat
# the data sets as a sample too, and four of them say much less.

# %%
beyond = jm.benchmark(0, metrics, frame, **design, random_tasks=True)
for label, result in ("On these data sets", board), ("On new data sets", beyond):
    gain = result.differences["Forest", "Tree"]["skill"]
    print(f"{label}, the forest's skill is higher than the tree's by {gain:.3f}")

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

# %% [markdown]
# ## A leaderboard
#
# A larger study has twelve classifiers and six tasks. It adds Fisher's irises, and asks whether a
# digit is odd and whether a patient's diabetes is worse than the median. Each model is trained
# once. Tasks by models would be too wide to read, so the board prints its means, best first.

# %%
digits, diabetes = tasks["Digits"], tasks["Diabetes"]
suite = tasks | {
    "Diabetes": (diabetes[0], diabetes[1] > np.median(diabetes[1])),
    "Iris": datasets.load_iris(return_X_y=True),
    "Odd digits": (digits[0], digits[1] % 2),
}
classifiers = {
    "Decision stump": DecisionTreeClassifier(max_depth=1, random_state=0),
    "Decision tree": DecisionTreeClassifier(random_state=0),
    "Extra trees": ExtraTreesClassifier(40, random_state=0),
    "Linear discriminant": LinearDiscriminantAnalysis(),
    "Linear SVM": SVC(kernel="linear"),
    "Logistic regression": LogisticRegression(max_iter=500),
    "Naive Bayes": GaussianNB(),
    "Nearest neighbours": KNeighborsClassifier(),
    "Perceptron": Perceptron(random_state=0),
    "Random forest": RandomForestClassifier(40, random_state=0),
    "RBF SVM": SVC(),
    "Ridge": RidgeClassifier(),
}
parts = []
for (task, (x, y)), (name, model) in itertools.product(suite.items(), classifiers.items()):
    train, test = train_test_split(np.arange(len(y)), test_size=0.5, stratify=y, random_state=0)
    fitted = make_pipeline(StandardScaler(), model).fit(x[train], y[train])
    right = fitted.predict(x[test]) == y[test]
    parts.append(pd.DataFrame({"model": name, "dataset": task, "id": test, "right": right}))
answers = pd.concat(parts, ignore_index=True)
accuracy = {"Accuracy": jm.on(jm.mean, "right")}
leaderboard = jm.benchmark(0, accuracy, answers, model="model", task="dataset", item="id")
print(leaderboard)

# %% [markdown]
# One bad task can decide a mean. Mean ranks count each task alike, and their intervals are about
# other tasks like these. Six say little of those: in the diagram, one bar joins all the models.

# %%
print(leaderboard.across_tasks("rank"))
figure = plot.ranks(leaderboard).figure
figure.savefig(output / "ranks.pdf")
figure.savefig(output / "ranks.png", dpi=120)

# %% [markdown]
# With the models down the page, the whole table fits a line of 5.5 inches. The best on each task is
# bold, and those that it does not beat significantly are underlined.

# %%
layout = {"rows": "models", "sort": True, "cell": "plus_minus", "scale": 100, "digits": 1}
latex = leaderboard.to_latex(**layout, bold="best", differences=False)
(output / "leaderboard.tex").write_text(latex, encoding="utf-8")
print(leaderboard.to_markdown(**layout, bold="best", differences=False))
