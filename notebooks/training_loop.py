# %% [markdown]
# # Exact metrics inside a jitted training step
#
# We train a small Flax network on the handwritten digits that ship with scikit-learn (Alpaydin and
# Kaynak, UCI Machine Learning Repository). It logs its loss by domain, and stops when a paired test
# no longer finds that it improves. Accumulators ride through the compiled steps, so nothing comes
# back to the host until an epoch is over.

# %%
from functools import partial

import jax
import numpy as np
import optax
from flax import nnx
from sklearn.datasets import load_digits
from sklearn.metrics import roc_auc_score

import jaxmetrics as jm

BATCH = 128
DOMAINS = ["clean", "noisy", "faint"]

# Each image is given one of three domains, as if it came from one of three scanners.
rng = np.random.default_rng(0)
pixels, digits = load_digits(return_X_y=True)
domain = rng.integers(3, size=len(digits))
gain, noise = np.array([[1, 1, 0.4], [0, 0.3, 0]])[:, domain, None]
images = (gain * pixels / 16 + noise * rng.normal(size=pixels.shape)).astype(np.float32)
train, validation, test = np.split(rng.permutation(len(digits)), [900, 1350])


def batches(examples):
    """Every batch has the same shape. The last one is padded, and `real` says where."""
    for start in range(0, len(examples), BATCH):
        places = np.arange(start, start + BATCH)
        ids = examples.take(places, mode="clip")
        yield {
            "id": ids,
            "image": images[ids],
            "label": digits[ids],
            "domain": domain[ids],
            "real": places < len(examples),
        }


# %% [markdown]
# ## The metrics
#
# `on` names the entries of a batch that a metric reads, and `per` gives it a value for each domain.
# `create` needs only the shapes of a batch. The held-out accumulator also carries 1,000 bootstrap
# replicates. It is grouped by the examples' ids, so that two checkpoints get the same resamples and
# can be compared. An exact AUROC keeps every row's scores, so it needs a `capacity`.

# %%
loss = jm.on(jm.log_loss, "label", "logits", mask="real", from_logits=True)
metrics = {
    "loss": loss,
    "loss in": jm.per(loss, "domain", values=DOMAINS),
    "accuracy": jm.on(jm.accuracy, "label", "logits", mask="real"),
}
auroc = jm.on(jm.auroc, "label", "logits", mask="real", from_logits=True)

like = next(batches(train)) | {"logits": np.zeros((BATCH, 10), np.float32)}
training = jm.Accumulator.create(metrics, like)
held_out = jm.Accumulator.create(
    metrics | {"AUROC": auroc}, like, capacity=512, n_resamples=1000, key=0, grouped=True
)

# %% [markdown]
# ## The steps
#
# `log_loss` is differentiable, so it is the training loss too. Donating the accumulator lets it be
# updated in place.

# %%
rngs = nnx.Rngs(0)
network = nnx.Sequential(nnx.Linear(64, 64, rngs=rngs), nnx.relu, nnx.Linear(64, 10, rngs=rngs))
graph, parameters = nnx.split(network)
optimiser = optax.adam(1e-2)
compilations = []


def with_logits(parameters, batch):
    return batch | {"logits": nnx.merge(graph, parameters)(batch["image"])}


@partial(jax.jit, donate_argnames="acc")
def train_step(parameters, optimiser_state, acc, batch):
    compilations.append("train")  # Python runs only while a step is being compiled.

    def objective(parameters):
        outputs = with_logits(parameters, batch)
        return loss(outputs), outputs

    gradients, outputs = jax.grad(objective, has_aux=True)(parameters)
    updates, optimiser_state = optimiser.update(gradients, optimiser_state)
    return optax.apply_updates(parameters, updates), optimiser_state, acc.update(outputs)


@partial(jax.jit, donate_argnames="acc")
def test_step(parameters, acc, batch):
    compilations.append("test")
    return acc.update(with_logits(parameters, batch), mask="real", groups="id")


def evaluate(parameters, examples):
    acc = held_out.reset()
    for batch in batches(examples):
        acc = test_step(parameters, acc, batch)
    acc.check()
    return acc


# %% [markdown]
# ## Training, until the gains are noise
#
# After each epoch, a paired test asks whether the validation loss is lower than that of the best
# checkpoint. That one is not evaluated again: its accumulator is kept. We stop after three epochs
# in a row that do not beat it.

# %%
PATIENCE = 3
optimiser_state = optimiser.init(parameters)
best_epoch, best_parameters, best = 0, parameters, evaluate(parameters, validation)
for epoch in range(1, 101):
    training = training.reset()
    with jax.transfer_guard_device_to_host("disallow"):
        for batch in batches(rng.permutation(train)):
            parameters, optimiser_state, training = train_step(
                parameters, optimiser_state, training, batch
            )
    print(f"epoch {epoch}:", "  ".join(f"{k} {v:.3f}" for k, v in training.scalars().items()))

    latest = evaluate(parameters, validation)
    board = jm.Accumulator.compare({"best": best, "latest": latest}, alternative="less")
    change = board.differences["latest", "best"]["loss"]
    print(f"  validation loss {change.estimate:+.3f} on epoch {best_epoch}, p {change.p_value:.3f}")
    if change.p_value < 0.05:
        best_epoch, best_parameters, best = epoch, parameters, latest
    elif epoch - best_epoch == PATIENCE:
        break

# %% [markdown]
# ## Held-out scores, with intervals
#
# We looked at the validation set after every epoch, and repeated looks raise the rate of false
# findings. So the chosen checkpoint is reported on examples that took no part in the choice.

# %%
final = evaluate(best_parameters, test)
print(f"\nEpoch {best_epoch}, on the test set:\n{final.intervals()}\n")

# %% [markdown]
# Each step compiled once, and the padding did not count: scikit-learn gives the same AUROC from
# all the rows at once.

# %%
assert compilations == ["test", "train"]
assert epoch == best_epoch + PATIENCE
logits = with_logits(best_parameters, {"image": images[test]})["logits"]
expected = roc_auc_score(digits[test], jax.nn.softmax(logits), multi_class="ovr")
assert np.isclose(final.compute()["AUROC"], expected)
print(f"AUROC {final.compute()['AUROC']:.6f}; scikit-learn gives {expected:.6f}.")
