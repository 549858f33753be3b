# %% [markdown]
# # Exact metrics inside a jitted training step
#
# We train a small Flax network on the handwritten digits that ship with scikit-learn (Alpaydin and
# Kaynak, UCI Machine Learning Repository). An `Accumulator` rides through the compiled steps, so
# nothing comes back to the host until an epoch is over.

# %%
from functools import partial

import jax
import numpy as np
import optax
from flax import nnx
from sklearn.datasets import load_digits
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import train_test_split

import jaxmetrics as jm

BATCH = 128
pixels, digits = load_digits(return_X_y=True)
x_train, x_test, y_train, y_test = train_test_split(
    (pixels / 16).astype(np.float32), digits, test_size=0.3, stratify=digits, random_state=0
)


def batches(x, y):
    """Every batch has the same shape. The last one is padded, and its mask says where."""
    for start in range(0, len(y), BATCH):
        rows = np.arange(start, start + BATCH)
        yield x.take(rows, axis=0, mode="clip"), y.take(rows, mode="clip"), rows < len(y)


# %% [markdown]
# ## The metrics
#
# `create` needs only the shapes of a batch. An exact AUROC keeps every row's scores, so it needs
# a `capacity`. The held-out accumulator also carries 1,000 bootstrap replicates.

# %%
metrics = {
    "accuracy": jm.accuracy,
    "macro F1": jm.f1,
    "MCC": jm.mcc,
    "AUROC": partial(jm.auroc, from_logits=True),
    "log loss": partial(jm.log_loss, from_logits=True),
}
like = jax.ShapeDtypeStruct((BATCH,), np.int32), jax.ShapeDtypeStruct((BATCH, 10), np.float32)
training = jm.Accumulator.create(metrics, *like, capacity=len(y_train))
held_out = jm.Accumulator.create(metrics, *like, capacity=len(y_test), n_resamples=1000, key=0)

# %% [markdown]
# ## The steps
#
# `log_loss` is differentiable, so it is the training loss too. Donating the accumulator lets its
# buffer be updated in place.

# %%
rngs = nnx.Rngs(0)
network = nnx.Sequential(nnx.Linear(64, 64, rngs=rngs), nnx.relu, nnx.Linear(64, 10, rngs=rngs))
graph, parameters = nnx.split(network)
optimiser = optax.adam(1e-2)
compilations = []


def predict(parameters, x):
    return nnx.merge(graph, parameters)(x)


@partial(jax.jit, donate_argnames="acc")
def train_step(parameters, optimiser_state, acc, x, y, mask):
    compilations.append("train")  # Python runs only while a step is being compiled.

    def loss(parameters):
        logits = predict(parameters, x)
        return jm.log_loss(y, logits, mask=mask, from_logits=True), logits

    gradients, logits = jax.grad(loss, has_aux=True)(parameters)
    updates, optimiser_state = optimiser.update(gradients, optimiser_state)
    acc = acc.update(y, logits, mask=mask)
    return optax.apply_updates(parameters, updates), optimiser_state, acc


@partial(jax.jit, donate_argnames="acc")
def test_step(parameters, acc, x, y, mask):
    compilations.append("test")
    return acc.update(y, predict(parameters, x), mask=mask)


# %% [markdown]
# ## Training

# %%
optimiser_state = optimiser.init(parameters)
for epoch in range(1, 9):
    training = training.reset()
    with jax.transfer_guard_device_to_host("disallow"):
        for batch in batches(x_train, y_train):
            parameters, optimiser_state, training = train_step(
                parameters, optimiser_state, training, *batch
            )
    print(f"epoch {epoch}:", "  ".join(f"{k} {v:.3f}" for k, v in training.compute().items()))

# %% [markdown]
# ## Held-out scores, with intervals

# %%
for batch in batches(x_test, y_test):
    held_out = test_step(parameters, held_out, *batch)
print(f"\n{held_out.intervals()}\n")

# %% [markdown]
# Each step compiled once, and the padding did not count: scikit-learn gives the same AUROC from
# all the rows at once.

# %%
assert compilations == ["train", "test"]
expected = roc_auc_score(y_test, jax.nn.softmax(predict(parameters, x_test)), multi_class="ovr")
assert np.isclose(held_out.compute()["AUROC"], expected)
print(f"AUROC {held_out.compute()['AUROC']:.6f}; scikit-learn gives {expected:.6f}.")
