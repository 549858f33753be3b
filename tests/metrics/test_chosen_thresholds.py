"""A chosen threshold, passed back as `threshold=`, gives exactly its operating point."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special

import jaxmetrics as jm
from tests.helpers import oracles

ROWS = 200
TARGETS = (0.0, 0.3, 0.5, 0.7, 0.9, 1.0)


def neighbours(dtype, start=0.5):
    """Scores with no number of their type between them, so that none lies half way."""
    return lambda ranks: (start + ranks * np.spacing(dtype(start))).astype(dtype)


# Each turns small whole numbers into scores that are in the same order, and has options.
SCORES = {
    "ties at 0 and 1": (lambda ranks: ranks / ranks.max(), {}),
    "float64 neighbours": (neighbours(np.float64), {}),
    "float32 neighbours": (neighbours(np.float32), {}),
    "JAX neighbours": (lambda ranks: jnp.asarray(neighbours(np.float32)(ranks)), {}),
    "bfloat16": (lambda ranks: jnp.asarray(0.5 + ranks / 256, jnp.bfloat16), {}),
    "logits": (lambda ranks: 100.0 * ranks - 1000, {"from_logits": True}),
    "two columns": (lambda ranks: special.softmax(np.outer(ranks, [0, 0.1]), axis=1), {}),
}


def sample(seed):
    rng = np.random.default_rng(seed)
    y = (rng.random(ROWS) < 0.4).astype(int)
    ranks = np.unique(np.round(3 * rng.normal(y)), return_inverse=True)[1]
    return y, ranks, rng.integers(0, 9, ROWS) / 4 if seed else np.ones(ROWS)


@pytest.mark.parametrize("kind", SCORES)
@pytest.mark.parametrize(
    ("goal", "gained", "best"),
    [
        ("specificity", "recall", oracles.recall_at_specificity),
        ("recall", "specificity", oracles.specificity_at_recall),
        ("precision", "recall", oracles.recall_at_precision),
    ],
)
def test_a_threshold_gives_its_operating_point(kind, goal, gained, best):
    scores_of, options = SCORES[kind]
    for y, ranks, weights in map(sample, range(3)):
        scores, given = scores_of(ranks), options | {"sample_weight": weights}
        thresholds = jm.choose_threshold(y, scores, **{goal: TARGETS}, **given)
        expected = best(*(x[weights > 0] for x in (y, ranks, weights)), **{goal: TARGETS})
        for target, threshold, most in zip(TARGETS, thresholds, expected, strict=True):
            counts = jm.confusion_matrix(y, scores, threshold=threshold, **given)
            (rejected, false_alarms), (missed, hits) = np.asarray(counts, float)
            rates = {
                "recall": hits / (hits + missed),
                "specificity": rejected / (rejected + false_alarms),
                "precision": hits / (hits + false_alarms) if hits + false_alarms else 1,
            }
            assert rates[goal] >= target
            assert_allclose(rates[gained], most, 1e-12)


def test_a_threshold_lies_half_way_and_admits_no_row_for_a_precision_out_of_reach():
    y, scores = [0, 1, 1, 0], [0.25, 0.5, 0.75, 0.875]
    assert jm.choose_threshold(y, scores) == 0.375
    threshold = jm.choose_threshold(y, scores, precision=0.9)
    assert not np.asarray(jm.confusion_matrix(y, scores, threshold=threshold))[:, 1].any()
    assert jm.recall_at_precision(y, scores, precision=0.9) == 0


def test_each_label_has_a_threshold_of_its_own():
    y, ranks, _ = (np.stack(x, axis=1) for x in zip(sample(0), sample(1), strict=True))
    scores = (ranks / [32, 64]).astype(np.float32)
    thresholds = jm.choose_threshold(y, scores, specificity=0.9, multilabel=True)
    expected = oracles.recall_at_specificity(y, scores, np.ones(ROWS), specificity=0.9)
    recall = partial(jm.recall, y, scores, multilabel=True, average=None)
    for found in recall(threshold=thresholds), jax.jit(recall)(threshold=thresholds):
        assert_allclose(found, expected)


@pytest.mark.plumbing
@pytest.mark.parametrize(
    ("call", "message"),
    [
        (partial(jm.choose_threshold, [0, 1], [0.2, 0.7], recall=0.9, precision=0.9), "Keep one"),
        (partial(jm.choose_threshold, [0, 1], [0.2, 0.7], recall=90), "For 90% pass recall=0.9"),
        (partial(jm.choose_threshold, [0, 1, 2], np.eye(3)), "this task is multiclass"),
    ],
)
def test_refusals_name_the_cause(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_no_threshold_admits_a_score_of_minus_infinity():
    y, scores = [1, 1, 0, 0], [-np.inf, 2, 1, 0]
    assert_allclose(jm.choose_threshold(y, scores, recall=(0.5, 1.0)), [1.5, np.nan])


def test_scores_that_only_float64_tells_apart_get_the_same_threshold_everywhere():
    y = np.arange(40) % 4 > 1
    table = {"y": y, "p": 1 - 1e-9 * (np.arange(40) % 4 + 1)[::-1], "g": np.arange(40) // 20}
    threshold = jm.on(jm.choose_threshold, "y", "p")
    expected = threshold(table)
    assert ((table["p"] > expected) == y).all()
    metrics = {"all": threshold, "per": jm.per(threshold, "g"), "auroc": jm.on(jm.auroc, "y", "p")}
    found = jm.bootstrap(0, metrics, table, n_resamples=20, method="percentile")
    assert found["all"].estimate == found["all"].low == expected
    assert (found["per"].estimate == expected).all()
    assert found["auroc"].estimate.dtype == np.float32
    assert (metrics["per"](table) == expected).all()
    assert jm.mean_over(threshold, "g")(table) == expected
    with pytest.raises(ValueError, match=r"differ in float64 but not in float32.*x64"):
        jm.Accumulator.create(threshold, table, capacity=40).update(table)


@pytest.mark.plumbing
def test_labels_and_targets_each_name_an_axis():
    chosen = partial(jm.choose_threshold, multilabel=True, recall=[0.5, 0.9])
    data = np.eye(3, dtype=int), np.eye(3, dtype=np.float32)
    logged = jm.Accumulator.create({"t": chosen}, *data, capacity=3).update(*data).scalars()
    assert list(logged) == [f"t/{label}/{target}" for label in range(3) for target in (0.5, 0.9)]
