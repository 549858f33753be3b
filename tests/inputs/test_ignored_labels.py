"""An ignored label may be one of the classes, as a background is, or mere padding."""

from functools import partial

import jax
import numpy as np
import pytest
from sklearn import metrics as sk

import jaxmetrics as jm
from tests.helpers import entry_points

pytestmark = pytest.mark.plumbing

TRUTH, GUESS = np.array([0, 0, 1, 1, 1, 2, 2, 2]), np.array([1, 0, 1, 1, 0, 2, 2, 2])
SCORES = np.random.default_rng(0).dirichlet(np.ones(3), len(TRUTH))
KEPT = TRUTH != 0


@pytest.mark.parametrize(
    ("ours", "theirs", "average"),
    [
        (jm.recall, sk.recall_score, "macro"),
        (jm.recall, sk.recall_score, "micro"),
        (jm.precision, sk.precision_score, "macro"),
        (jm.precision, sk.precision_score, "micro"),
        (jm.f1, sk.f1_score, "weighted"),
        (jm.jaccard, sk.jaccard_score, "macro"),
    ],
)
def test_an_average_leaves_the_class_out_and_predicting_it_is_a_miss(ours, theirs, average):
    expected = theirs(TRUTH[KEPT], GUESS[KEPT], labels=[1, 2], average=average)
    assert ours(TRUTH, GUESS, ignore_index=0, average=average) == pytest.approx(expected)


def test_balanced_accuracy_and_a_last_class_do_likewise():
    assert jm.balanced_accuracy(TRUTH, GUESS, ignore_index=0) == pytest.approx(5 / 6)
    assert jm.recall(2 - TRUTH, 2 - GUESS, ignore_index=2) == pytest.approx(5 / 6)


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [(jm.auroc, sk.roc_auc_score), (jm.average_precision, sk.average_precision_score)],
)
def test_an_average_of_rankings_leaves_the_class_out(ours, theirs):
    expected = np.mean([theirs(TRUTH[KEPT] == i, SCORES[KEPT, i]) for i in (1, 2)])
    assert ours(TRUTH, SCORES, ignore_index=0) == pytest.approx(expected)


def test_a_result_for_each_class_keeps_its_shape():
    by_class = jm.recall(TRUTH, GUESS, ignore_index=0, average=None)
    np.testing.assert_allclose(by_class[1:], [2 / 3, 1], 1e-6)
    assert jm.auroc(TRUTH, SCORES, ignore_index=0, average=None).shape == (3,)


FEW = np.array([0, 1, 1, 2, 2, 2]), np.array([1, 1, 2, 2, 2, 2])


@pytest.mark.parametrize("entry", [entry_points.call, *entry_points.RESAMPLING])
def test_two_classes_beside_an_ignored_one_are_no_binary_task(entry):
    assert entry(partial(jm.jaccard, ignore_index=0), *FEW) == pytest.approx(0.625)


@pytest.mark.parametrize("entry", [entry_points.call, entry_points.accumulator])
def test_jax_arrays_and_accumulators_agree_once_they_are_told_the_classes(entry):
    jaccard = partial(jm.jaccard, ignore_index=0, num_classes=3)
    assert entry(jaccard, *jax.device_put(FEW)) == pytest.approx(0.625)


@pytest.mark.parametrize("padding", [255, -100, -1, 2])
def test_labels_0_and_1_beside_padding_stay_binary(padding):
    assert jm.jaccard([padding, 0, 0, 1, 1, 1], [1, 0, 1, 1, 1, 1], ignore_index=padding) == 0.75
