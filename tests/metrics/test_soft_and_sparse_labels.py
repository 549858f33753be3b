"""What the catalogue does not show of `soft_labels` and `skip_undefined`."""

from functools import partial

import jax
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose
from scipy import special

import jaxmetrics as jm
from tests.helpers import oracles
from tests.helpers.catalogue import TASKS
from tests.helpers.resamples import drawn_counts
from tests.helpers.together import together

MIXED, LOGITS = TASKS["soft_classes"].data()
SMOOTH, CHANCE = (x[:, 0] for x in TASKS["soft_labels"].data())
SOFT = {f.__name__: partial(f, soft_labels=True) for f in (jm.log_loss, jm.brier)}
CROSS_ENTROPY = partial(SOFT["log_loss"], from_logits=True)


def pair(x):
    return np.stack([1 - x, x], axis=1)


@pytest.mark.parametrize(
    ("truth", "scores", "options"),
    [
        (SMOOTH, CHANCE, {}),
        (SMOOTH[:, None], special.logit(pair(CHANCE)) / 2, {"from_logits": True}),
        (pair(SMOOTH), pair(CHANCE), {}),
        (SMOOTH.reshape(8, 8), CHANCE.reshape(8, 8), {"pooled": True}),
    ],
    ids=["one column", "two logits", "two columns", "pixels"],
)
def test_every_layout_of_two_classes(truth, scores, options):
    found = together({name: partial(f, **options) for name, f in SOFT.items()}, truth, scores)
    expected = [f(SMOOTH, CHANCE, np.ones(64)) for f in (oracles.soft_log_loss, oracles.soft_brier)]
    assert_allclose(list(found.values()), expected, 2e-6)


def test_the_loss_of_tokens_and_its_gradient_are_optax_s():
    """A class that the teacher and the student both rule out costs nothing."""
    truth, logits = MIXED.reshape(8, 8, -1), LOGITS.reshape(8, 8, -1)
    logits, real = np.where((truth == 0) & (logits < 0), -np.inf, logits), np.tri(8, dtype=bool)

    def expected(x):
        return optax.safe_softmax_cross_entropy(x, truth).mean(where=real)

    ours = partial(CROSS_ENTROPY, truth * real[..., None], mask=real)
    found = (jax.jit(jax.value_and_grad(f))(logits) for f in (ours, expected))
    jax.tree.map(partial(assert_allclose, rtol=1e-5, atol=1e-8), *found)


def test_a_true_class_that_is_ruled_out_costs_infinity_and_a_bad_row_gives_nan():
    truths = np.array([[[0.5, 0.5, 0]], [[0.9, 0, 0.1]], [[0.5, 0.4, 0]]])
    found = jax.vmap(CROSS_ENTROPY, (0, None))(truths, np.array([[0, 0, -np.inf]]))
    assert_allclose(found, [np.log(2), np.inf, np.nan], 1e-6)


@pytest.mark.parametrize("metric", SOFT.values(), ids=SOFT)
@pytest.mark.parametrize(
    ("truth", "options", "message"),
    [
        (MIXED * 0.9, {}, "y_true has soft labels that do not sum to 1: row 0"),
        (LOGITS, {}, r"y_true has a soft label outside \[0, 1\]"),
        (MIXED.argmax(axis=1), {}, "y_pred has 4 classes, but y_true has one number"),
        (MIXED[:, :3], {}, "give them the same shape"),
        (MIXED, {"ignore_index": -100}, "ignore_index names labels"),
        (MIXED, {"labels": range(4)}, "labels names labels"),
        (MIXED, {"soft_labels": "yes"}, "soft_labels must be True or False"),
    ],
)
def test_bad_soft_labels_are_refused(metric, truth, options, message):
    with pytest.raises(ValueError, match=message):
        metric(truth, LOGITS, from_logits=True, **options)


def assays():
    """Columns that have no label, no positive, no negative, one negative, and both classes."""
    rng = np.random.default_rng(0)
    truth = (rng.random((64, 6)) < [0.5, 0, 1, 1, 0.2, 0.5]).astype(float)
    truth[rng.random(truth.shape) < [1, 0.5, 0.5, 0.5, 0.5, 0]] = np.nan
    truth[0, 3] = 0
    return truth, rng.normal(np.nan_to_num(truth))


@pytest.mark.parametrize("metric", [jm.auroc, jm.average_precision])
def test_columns_of_one_class_are_skipped_among_missing_labels(metric):
    truth, scores = assays()
    known, oracle = ~np.isnan(truth), getattr(oracles, metric.__name__)

    def expected(counts):
        """A resample that loses a column's only negative skips that column too."""
        cells = zip(truth.T, scores.T, counts * known.T, strict=True)
        columns = [(y[w > 0], x[w > 0], w[w > 0]) for y, x, w in cells]
        return np.mean([oracle(*x) for x in columns if len(set(x[0])) == 2])

    skipping = partial(metric, multilabel=True, skip_undefined=True)
    found = jm.bootstrap(0, skipping, truth, scores, mask=known, n_resamples=199)
    estimate, counts = expected(np.ones(64)), drawn_counts(0, 64, 9)
    assert_allclose([skipping(truth, scores, mask=known), found.estimate], estimate, 1e-6)
    assert 0 < np.count_nonzero(counts[:, 0]) < 9
    assert_allclose(found.replicates[:9], list(map(expected, counts)), 1e-6)
    assert estimate - 0.4 < found.low < estimate < found.high < 1


@pytest.mark.parametrize("average", ["micro", "samples", None])
def test_skipping_needs_an_average_of_columns(average):
    with pytest.raises(ValueError, match="skip_undefined leaves columns out of a macro"):
        jm.auroc(*assays(), multilabel=True, average=average, skip_undefined=True)
