"""Labels as users hold them give scikit-learn's values."""

import warnings
from functools import partial

import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn import metrics as sk

import jaxmetrics as jm

pytestmark = pytest.mark.plumbing

ROWS = 30
NAMINGS = {
    "from 0": lambda k, start: np.arange(k),
    "from any start": lambda k, start: start + np.arange(k),
    "scattered": lambda k, start: start * 10**9 + np.array([7, -3, 100])[:k],
    "floats": lambda k, start: start + np.arange(k, dtype=float),
    "strings": lambda k, start: np.roll(["cat", "Dog", "ant"], start)[:k],
    "booleans": lambda k, start: np.array([False, True]) if k == 2 else np.arange(k),
}
CONTAINERS = [
    np.asarray,
    np.ndarray.tolist,
    pd.Series,
    pd.Categorical,
    pl.Series,
    pa.array,
    lambda x: pa.chunked_array([x[:7], x[7:]]),
]
AVERAGED = {
    jm.precision: sk.precision_score,
    jm.recall: sk.recall_score,
    jm.f1: sk.f1_score,
    jm.jaccard: sk.jaccard_score,
}
OVERALL = {
    jm.accuracy: sk.accuracy_score,
    jm.balanced_accuracy: sk.balanced_accuracy_score,
    jm.mcc: sk.matthews_corrcoef,
    jm.cohen_kappa: sk.cohen_kappa_score,
    jm.confusion_matrix: sk.confusion_matrix,
}
many = settings(max_examples=4 * settings.default.max_examples)


@st.composite
def labelled(draw):
    """The sorted classes, truth and predictions that have them all, and a container."""
    size = draw(st.sampled_from([2, 3]))
    names = NAMINGS[draw(st.sampled_from(list(NAMINGS)))](size, draw(st.integers(-3, 3)))
    rng = np.random.default_rng(draw(st.integers(0, 1000)))
    truth, predicted = (names[rng.permutation(ROWS) % size] for _ in range(2))
    return np.sort(names).tolist(), truth, predicted, draw(st.sampled_from(CONTAINERS)), rng


def assert_like_sklearn(ours, theirs):
    """What it refuses we may take, but what it takes must give its value."""
    try:
        with warnings.catch_warnings(action="ignore"):
            expected = theirs()
    except ValueError:
        return
    np.testing.assert_allclose(ours(), expected, 1e-5, 1e-6)


@many
@given(labelled(), st.data())
def test_predicted_labels(data, drawing):
    classes, truth, predicted, hold, _ = data
    for ours, theirs in OVERALL.items():
        np.testing.assert_allclose(
            ours(hold(truth), hold(predicted)), theirs(truth, predicted), 1e-5, 1e-6
        )
    ours = drawing.draw(st.sampled_from(list(AVERAGED)))
    positive = drawing.draw(st.sampled_from(classes))
    listed = drawing.draw(st.permutations(classes))[:2]
    for options in (
        {"average": "binary"},
        {"average": "binary", "pos_label": positive},
        {"average": "macro", "pos_label": positive},
        {"average": None},
        {"average": None, "labels": listed},
        {"average": "micro", "labels": listed},
    ):
        assert_like_sklearn(
            partial(ours, hold(truth), hold(predicted), **options),
            partial(AVERAGED[ours], truth, predicted, **options),
        )
    for ours in (jm.confusion_matrix, jm.cohen_kappa):
        assert_like_sklearn(
            partial(ours, hold(truth), hold(predicted), labels=listed),
            partial(OVERALL[ours], truth, predicted, labels=listed),
        )


@many
@given(labelled(), st.data())
def test_scores(data, drawing):
    classes, truth, _, hold, rng = data
    columns, held = rng.dirichlet(np.ones(len(classes)), ROWS), hold(truth)
    same = partial(np.testing.assert_allclose, rtol=1e-5)
    same(jm.log_loss(held, columns), sk.log_loss(truth, columns))
    same(jm.accuracy(held, columns), sk.accuracy_score(truth, np.array(classes)[columns.argmax(1)]))
    if len(classes) > 2:
        same(jm.auroc(held, columns), sk.roc_auc_score(truth, columns, multi_class="ovr"))
        same(
            jm.average_precision(held, 3 * columns), sk.average_precision_score(truth, 3 * columns)
        )
        same(jm.log_loss(held, columns[:, ::-1], labels=classes[::-1]), sk.log_loss(truth, columns))
        return
    p = columns[:, 1]
    same(jm.auroc(held, p), sk.roc_auc_score(truth, p))
    same(jm.log_loss(held, p), sk.log_loss(truth, p))
    place = drawing.draw(st.integers(0, 1))
    for ours, theirs in (
        (jm.brier, sk.brier_score_loss),
        (jm.average_precision, sk.average_precision_score),
    ):
        assert_like_sklearn(partial(ours, held, p), partial(theirs, truth, p))
        expected = theirs(truth, columns[:, place], pos_label=classes[place])
        same(ours(held, columns[:, place], pos_label=classes[place]), expected)
        same(ours(held, columns, pos_label=classes[place]), expected)


@pytest.mark.parametrize(
    ("truth", "pos_label", "expected"),
    [
        ([0, 1], 0, 0.025),
        ([-1, 1], -1, 0.025),
        ([1, 2], 2, 0.025),
        ([1, 2], 1, np.nan),
        ([-1, 0], 0, np.nan),
    ],
)
def test_two_columns_of_jax_arrays_go_by_pos_label_and_contradictions_give_nan(
    truth, pos_label, expected
):
    found = jm.brier(jnp.array(truth), jnp.array([[0.9, 0.1], [0.2, 0.8]]), pos_label=pos_label)
    assert found == pytest.approx(expected, nan_ok=True)


def test_labels_are_not_taken_for_scores_that_rank_the_positive_class_last():
    y = np.array([0, 1, 1, 0])
    assert jm.recall(1.0 * y, 1.0 * y, pos_label=0) == 1
    for metric in (jm.auroc, jm.average_precision, jm.brier):
        with pytest.raises(ValueError, match="only labels"):
            metric(y, y, pos_label=0)
    for metric in (jm.auroc, jm.recall):
        assert np.isnan(metric(jnp.array(y), jnp.array(1.0 * y), pos_label=0))


def test_masked_and_ignored_labels_are_no_classes():
    truth, predicted = ["a", "b", None, "b"], ["a", "b", "z", "a"]
    assert jm.recall(truth, predicted, average=None, mask=[1, 1, 0, 1]).tolist() == [1, 0.5]
    found = jm.recall([5, 7, -100, 9], [5, 7, 1, 7], average=None, ignore_index=-100)
    assert found.tolist() == [1, 1, 0]


def test_models_share_the_classes_that_any_of_them_predicts():
    recalls = {"recall": partial(jm.recall, average=None)}
    models = {"narrow": list("abab"), "wide": list("abcb")}
    found = jm.compare(0, recalls, list("abab"), models, n_resamples=9)
    assert found.differences["wide", "narrow"]["recall"].estimate.tolist() == [-0.5, 0, 0]


def test_an_accumulator_is_told_its_classes():
    f1 = partial(jm.f1, average=None, labels=["b", "a", "c"])
    acc = (
        jm.Accumulator.create(f1, ["a"], ["a"]).update(["a"], ["a"]).update(list("bc"), list("bb"))
    )
    assert acc.scalars() == pytest.approx({"f1/b": 2 / 3, "f1/a": 1, "f1/c": 0})
    with pytest.raises(ValueError, match="labels"):
        jm.Accumulator.create(jm.accuracy, [0, 1, 2], [0, 1, 2]).update([0, 1, 2], [0, 1, 2])
    on_device = jm.recall(
        jnp.array([3, 9, 5]), jnp.array([3.0, 5, 5]), labels=[9, 5, 3], average=None
    )
    assert on_device.tolist() == [0, 1, 1]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: jm.f1(["a", "b"], ["a", "b"]), "pos_label"),
        (lambda: jm.f1([1, 2], [0.2, 0.9]), "pos_label"),
        (lambda: jm.accuracy(["a", "b"], [0, 1]), "mix strings and numbers"),
        (lambda: jm.log_loss(["a", "b"], np.eye(3)[:2]), "list them in labels"),
        (lambda: jm.brier(["a", "a"], np.eye(2), pos_label="a"), "no telling which"),
        (lambda: jm.accuracy(["a", "b"], ["a", "c"], labels=["a", "b"]), "a label outside"),
        (lambda: jm.auroc([0, 1, 2], np.eye(3), labels=[0, 1]), "List one label for each"),
        (lambda: jm.f1([0, 1], [0, 1], labels=[0, 0]), "different classes"),
    ],
)
def test_what_is_ambiguous_is_refused(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.parametrize(
    "metric",
    [
        partial(jm.recall_at_specificity, specificity=0.9),
        jm.enrichment_factor,
        jm.calibration_curve,
    ],
)
def test_a_curve_does_not_guess_which_of_two_labels_is_scored(metric):
    with pytest.raises(ValueError, match="pos_label"):
        metric([1, 1, 2, 2], [0.1, 0.2, 0.8, 0.9])
