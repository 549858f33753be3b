"""Packed sequences of documents, on which the tests of grouped accumulators share programs."""

import jax
import jax.numpy as jnp
import numpy as np

import jaxmetrics as jm
from jaxmetrics._src.sampling import poisson

ROWS, POSITIONS, BATCH, DOCUMENTS, N_RESAMPLES = 48, 6, 12, 30, 2000
_RNG = np.random.default_rng(0)

# Documents run on from row to row and from batch to batch, and their tokens are alike.
BY_POSITION = np.sort(np.arange(ROWS * POSITIONS) % DOCUMENTS).reshape(ROWS, -1).astype(np.int32)
BY_ROW = BY_POSITION[:, 0]
LOSS = _RNG.normal(_RNG.normal(5, size=DOCUMENTS)[BY_ROW, None], 0.3, BY_POSITION.shape)
LOSS = LOSS.astype(np.float32)
REAL = _RNG.random(LOSS.shape) < 0.8
SHUFFLED = _RNG.permutation(ROWS)
# A better model, by less than the documents differ. Its gain varies from document to document.
LOWER_LOSS = LOSS - _RNG.normal(0.04, 0.1, DOCUMENTS).astype(np.float32)[BY_ROW, None]

METRICS = {"loss": jm.on(jm.mean, "loss", pooled=True)}
OPTIONS = {"n_resamples": N_RESAMPLES, "key": 0, "grouped": True}


def created(**options):
    return jm.Accumulator.create(METRICS, {"loss": LOSS}, **OPTIONS | options)


def filled(ids, order=range(ROWS), loss=LOSS, real=REAL, **options):
    acc = created(**options)
    for rows in np.reshape(order, (-1, BATCH)):
        acc = acc.update({"loss": loss[rows]}, mask=real[rows], groups=ids[rows])
    return acc


def stacked(ids):
    """The batches along a first axis."""
    table = {"loss": LOSS, "mask": REAL, "groups": ids}
    return {name: x.reshape(-1, BATCH, *x.shape[1:]) for name, x in table.items()}


def update(acc, batch):
    return acc.update(batch, mask="mask", groups="groups")


@jax.jit
def _counts_of_first_ids():
    ids = np.stack([np.zeros(LOSS.size), np.arange(LOSS.size)], axis=1).astype(np.uint32)
    tickets = poisson.group_tickets(jnp.zeros(2, np.uint32), jnp.asarray(ids))
    return jax.vmap(poisson.poisson_counts, (None, 0))(tickets, np.arange(N_RESAMPLES))


def weights_in_replicates(ids):
    """How often each token counts in each replicate, under the key 0."""
    return np.asarray(_counts_of_first_ids())[:, ids.reshape(ROWS, -1)] * REAL


def expected_replicates(ids):
    weights = weights_in_replicates(ids)
    with np.errstate(invalid="ignore"):  # A replicate that draws no document is NaN.
        return (weights * LOSS).sum(axis=(1, 2)) / weights.sum(axis=(1, 2))


def assert_draws_documents(acc, ids):
    found = acc.intervals()["loss"]
    np.testing.assert_allclose(found.estimate, LOSS[REAL].mean(dtype=float), 1e-6)
    np.testing.assert_allclose(found.replicates, expected_replicates(ids), 2e-6)
    assert found.n_units == len(np.unique((ids.reshape(ROWS, -1) + 0 * REAL)[REAL]))
