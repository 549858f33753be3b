# %% [markdown]
# # Held-out metrics with confidence intervals
#
# We fit a classifier and a regressor, and ask how sure we can be of their test scores. The data
# ships with scikit-learn: the Wisconsin diagnostic breast cancer set (Wolberg, Street and
# Mangasarian) and the diabetes set (Efron, Hastie, Johnstone and Tibshirani).

# %%
import time

import jax
from sklearn.datasets import load_breast_cancer, load_diabetes
from sklearn.linear_model import LogisticRegression, RidgeCV
from sklearn.model_selection import train_test_split
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import jaxmetrics as jm

N_RESAMPLES = 10_000


def report(title, metrics, y_true, y_pred):
    seconds = []
    for _ in range(2):  # The first call compiles its programs, or loads them from disk.
        start = time.perf_counter()
        result = jm.bootstrap(0, metrics, y_true, y_pred, n_resamples=N_RESAMPLES)
        jax.block_until_ready(result)
        seconds.append(time.perf_counter() - start)
    print(f"{title}: {len(y_true)} held-out rows, {N_RESAMPLES:,} replicates\n\n{result}\n")
    print(f"The first call took {seconds[0]:.2f} s, and a warm one {seconds[1]:.2f} s.\n")
    return result


# %% [markdown]
# ## Is the tumour malignant?
#
# Metrics take the truth first. Given probabilities, the decision metrics call a row positive
# above 0.5. All the metrics of one call see the same resamples. The default interval widens
# where there are few rows or, as here, few mistakes.

# %%
features, benign = load_breast_cancer(return_X_y=True)
x_train, x_test, y_train, malignant = train_test_split(
    features, 1 - benign, test_size=0.5, stratify=benign, random_state=0
)
classifier = make_pipeline(StandardScaler(), LogisticRegression()).fit(x_train, y_train)
probability = classifier.predict_proba(x_test)[:, 1]

metrics = [jm.auroc, jm.average_precision, jm.accuracy, jm.f1, jm.mcc, jm.log_loss]
cancer = report("Breast cancer", metrics, malignant, probability)

# %% [markdown]
# ## How far will the diabetes progress in a year?

# %%
x_train, x_test, y_train, progression = train_test_split(
    *load_diabetes(return_X_y=True), test_size=0.5, random_state=0
)
predicted = make_pipeline(StandardScaler(), RidgeCV()).fit(x_train, y_train).predict(x_test)

metrics = [jm.rmse, jm.mae, jm.r2, jm.pearson, jm.spearman]
diabetes = report("Diabetes", metrics, progression, predicted)

# %% [markdown]
# ## Using the numbers
#
# Each entry is an `Interval`, which also holds the replicates themselves.

# %%
r2 = diabetes["r2"]
print(f"The model explains {r2.estimate:.0%} of the variance ({r2.low:.0%} to {r2.high:.0%}).")

# %% [markdown]
# ## Run it again
#
# Compiled programs are kept in your cache folder, so only the first run on a machine compiles.

# %%
print("\nIf the first calls were slow, run this again: it will load the programs that it compiled.")
