"""What an accumulator hands to a logger, and what it says of a NaN."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxmetrics as jm
from tests.helpers.accumulating import stored

pytestmark = pytest.mark.plumbing

LABELS, LOGITS = jnp.array([0, 2, 1, 1]), 3 * jnp.eye(3)[jnp.array([0, 2, 1, 0])]


def test_scalars_are_flat_floats_in_the_caller_s_order():
    metrics = {"f1": partial(jm.f1, average=None), "acc": jm.accuracy, "m": jm.confusion_matrix}
    found = jm.Accumulator.create(metrics, LABELS, LOGITS).update(LABELS, LOGITS).scalars()
    assert list(found)[:5] == ["f1/0", "f1/1", "f1/2", "acc", "m/0/0"]
    assert (found["f1/2"], found["acc"], found["m/1/0"]) == (1, 0.75, 1)
    assert {type(x) for x in found.values()} == {float}


@pytest.mark.parametrize(
    ("labels", "capacity", "message"),
    [
        (LABELS, 4, r"(?s)^'perplexity': NaN.*from_logits=True"),
        (LABELS.at[0].set(-100), 4, r"(?s)^'accuracy'.*-100 with ignore_index.*'auroc'"),
        (LABELS, 3, "'auroc': NaN because the buffer is full. Raise capacity"),
    ],
)
def test_check_names_the_metric_and_the_cause(labels, capacity, message):
    metrics = [jm.accuracy, jm.perplexity, partial(jm.auroc, from_logits=True)]
    acc = jm.Accumulator.create(metrics, LABELS, LOGITS, capacity=capacity)
    assert acc.check() is None  # No rows make NaN too, but are no mistake.
    with pytest.raises(ValueError, match=message):
        acc.update(labels, LOGITS).check()


def test_a_vocabulary_does_not_grow_the_state():
    like = jax.ShapeDtypeStruct((2, 8), int), jax.ShapeDtypeStruct((2, 8, 128_256), jnp.bfloat16)
    metrics = [partial(metric, from_logits=True) for metric in (jm.accuracy, jm.perplexity)]
    acc = jm.Accumulator.create(metrics, *like, n_resamples=1000, key=0)
    assert sum(x.nbytes for x in stored(acc).values()) < 2**16


def test_a_long_vocabulary_keeps_the_digits_of_flat_and_of_confident_rows():
    logits = np.full((2, 50_257), 0.1, np.float32)
    logits[:, 7] = 0.2, 30
    rivals = 50_256 * np.exp(logits[:, 0].astype(float) - logits[:, 7])
    for row, expected in zip(logits, np.log1p(rivals), strict=True):
        found = jm.log_loss([7], jnp.asarray(row[None]), from_logits=True)
        assert found == pytest.approx(expected, rel=5e-6, abs=0)
