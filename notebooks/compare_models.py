# %% [markdown]
# # Which model is really better?
#
# We fit five classifiers, rank them on held-out rows, and ask which of the gaps between them are
# more than the luck of the test set. The data ships with scikit-learn: the Wisconsin diagnostic
# breast cancer set (Wolberg, Street and Mangasarian).

# %%
from pathlib import Path

from sklearn.datasets import load_breast_cancer
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import train_test_split
from sklearn.naive_bayes import GaussianNB
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.tree import DecisionTreeClassifier

import jaxmetrics as jm
from jaxmetrics import plot

features, benign = load_breast_cancer(return_X_y=True)
x_train, x_test, y_train, malignant = train_test_split(
    features, 1 - benign, test_size=0.5, stratify=benign, random_state=0
)
models = {
    "logistic regression": make_pipeline(StandardScaler(), LogisticRegression()),
    "random forest": RandomForestClassifier(random_state=0),
    "nearest neighbours": make_pipeline(StandardScaler(), KNeighborsClassifier()),
    "naive Bayes": GaussianNB(),
    "decision tree": DecisionTreeClassifier(max_depth=3, random_state=0),
}
predictions = {
    name: model.fit(x_train, y_train).predict_proba(x_test)[:, 1] for name, model in models.items()
}

# %% [markdown]
# ## The leaderboard
#
# Tables and plots keep the order that we give, so we put the best AUROC first. Every model is
# scored on the same resamples.

# %%
ranked = sorted(predictions, key=lambda name: -float(jm.auroc(malignant, predictions[name])))
board = jm.compare(0, [jm.auroc, jm.mcc], malignant, {name: predictions[name] for name in ranked})
print(board.scores)

# %%
output = Path("build")
output.mkdir(exist_ok=True)
plot.forest(board.scores, "auroc").figure.savefig(output / "forest.png", dpi=120)

# %% [markdown]
# ## Which gaps are real?
#
# Overlapping intervals above do not settle this. Models tend to fail on the same rows, so a paired
# difference can be surer than either score. Ten pairs are ten chances of a fluke, which the
# adjusted p-value allows for.

# %%
print(board.differences)

# %%
plot.forest(board.differences, "auroc").figure.savefig(output / "differences.png", dpi=120)
for (later, earlier), gap in board.differences.items():
    if gap["auroc"].p_adjusted < 0.05:
        print(f"By AUROC, {earlier} beats {later}.")

# %% [markdown]
# ## A closer look at one pair
#
# DeLong's test needs no resampling, and makes a second opinion on a difference of AUROCs. It takes
# the difference to be normal. The replicates show that this one is not: both models are nearly
# perfect, so a few rows decide it. The bootstrap's interval is lopsided for that reason. By both
# methods, the test set is too small to tell the models apart.

# %%
best, second = ranked[:2]
lead = board.differences[best, second]["auroc"]
print(f"{best} less {second}")
print(lead)
print(jm.delong(malignant, predictions[best], predictions[second]))
plot.replicates(lead).figure.savefig(output / "replicates.png", dpi=120)

# %% [markdown]
# ## Into the paper
#
# These intervals are for the five fitted models on new patients. They leave out how much a model
# would change with other training rows or another seed.

# %%
(output / "scores.tex").write_text(board.scores.to_latex(), encoding="utf-8")
board.to_pandas().to_csv(output / "comparison.csv", index=False)
print(board.scores.to_markdown())
