"""The manual's table for Flax, CLU and metrax, and its differences, against the real packages."""

from functools import partial, reduce

import jax.numpy as jnp
import numpy as np
import pytest
from clu import metrics as clu
from sklearn import metrics as sk

import jaxmetrics as jm

RNG = np.random.default_rng(0)
ROWS = 40
BATCHES = slice(0, 10), slice(10, ROWS)

TOKENS = RNG.integers(4, size=(ROWS, 6), dtype=np.int32)
LOGITS = RNG.normal(np.eye(4)[TOKENS])
LOSS = RNG.gamma(2, size=TOKENS.shape)
REAL = RNG.random(TOKENS.shape) < 0.7

TRUTH = RNG.integers(2, size=(ROWS, 3), dtype=np.int32)
PROBABILITIES = 1 / (1 + np.exp(-RNG.normal(TRUTH - 0.5)))
# The columns differ in level and in error, so pooling them is not averaging them.
TARGETS = RNG.normal([0, 2, 5], size=(ROWS, 3))
FORECASTS = RNG.normal(TARGETS, [0.1, 0.5, 1])

GRADES = RNG.integers(4, size=(ROWS, 8)) * (RNG.random((ROWS, 8)) < 0.4)
SCORES = RNG.normal(GRADES)

SEGMENTS = RNG.integers(3, size=(ROWS, 5, 5))
FOUND = np.where(RNG.random(SEGMENTS.shape) < 0.7, SEGMENTS, 0)


@pytest.fixture
def nnx():
    # Flax can lag behind the newest JAX, and then fails with a plain ImportError.
    return pytest.importorskip("flax.nnx", exc_type=ImportError)


@pytest.fixture
def metrax():
    return pytest.importorskip("metrax", exc_type=ImportError)


def same(value):
    return pytest.approx(np.asarray(value), rel=2e-5)


def in_batches(arrays, batches=BATCHES):
    return [{name: jnp.asarray(x[rows]) for name, x in arrays.items()} for rows in batches]


def by_flax(metric, **arrays):
    for batch in in_batches(arrays):
        metric.update(**batch)
    return metric.compute()


def by_merging(from_model_output, **arrays):
    """The value of a metric of CLU or metrax over both batches."""
    parts = (from_model_output(**batch) for batch in in_batches(arrays))
    return reduce(lambda a, b: a.merge(b), parts).compute()


def by_metrax(kind, truth, predictions, **options):
    build = partial(kind.from_model_output, **options)
    return by_merging(build, labels=truth, predictions=predictions)


def at_once(kind, *arrays, **options):
    return kind.from_model_output(*map(jnp.asarray, arrays), **options).compute()


AVERAGE = jm.on(jm.mean, "loss", pooled=True)
LOSSES = pytest.mark.parametrize(("loss", "mask"), [(LOSS, REAL), (LOSS[:, 0], REAL[:, 0])])


@LOSSES
def test_average_of_flax_and_clu(nnx, loss, mask):
    ours = same(AVERAGE({"loss": loss}, mask=mask))
    assert by_flax(nnx.metrics.Average("loss"), loss=loss, mask=mask) == ours
    assert (
        by_merging(clu.Average.from_output("loss").from_model_output, loss=loss, mask=mask) == ours
    )


@LOSSES
def test_average_of_metrax(metrax, loss, mask):
    theirs = by_merging(metrax.Average.from_model_output, values=loss, sample_weights=mask)
    assert theirs == same(AVERAGE({"loss": loss}, mask=mask))


def test_welford_of_flax_and_std_of_clu(nnx):
    theirs = by_flax(nnx.metrics.Welford("loss"), loss=LOSS)
    assert theirs.standard_deviation == same(jm.std(LOSS, pooled=True))
    assert theirs.mean == same(AVERAGE({"loss": LOSS}))

    loss, mask = LOSS[:, 0], REAL[:, 0]
    # CLU 0.0.12's `compute` passes an argument that JAX has removed, so its sums are finished here.
    sums = clu.Std.from_model_output(values=jnp.asarray(loss), mask=jnp.asarray(mask))
    theirs = np.sqrt(sums.sum_of_squares / sums.count - (sums.total / sums.count) ** 2)
    assert theirs == same(jm.std(loss, mask=mask))


def test_a_scalar_counts_once_there_and_for_each_row_of_its_table_here(nnx):
    first, second = (
        {"loss": x, "labels": TOKENS[rows, 0]} for x, rows in zip((1.0, 5.0), BATCHES, strict=True)
    )
    theirs = nnx.metrics.Average("loss")
    theirs.update(**first)
    theirs.update(**second)
    acc = jm.Accumulator.create({"loss": AVERAGE, "label": jm.on(jm.mean, "labels")}, first)
    assert theirs.compute() == 3
    assert acc.update(first).update(second).compute()["loss"] == same(4)


def test_accuracy_of_flax_and_clu(nnx):
    outputs = {"labels": TOKENS, "logits": LOGITS, "mask": REAL}
    ours = same(jm.accuracy(TOKENS, LOGITS, mask=REAL))
    assert by_flax(nnx.metrics.Accuracy(), **outputs) == ours
    assert by_merging(clu.Accuracy.from_model_output, **outputs) == ours


def test_accuracy_of_metrax(metrax):
    theirs = by_metrax(metrax.Accuracy, TOKENS, LOGITS.argmax(-1))
    assert theirs == same(jm.accuracy(TOKENS, LOGITS))


def test_precision_recall_and_fbeta(metrax):
    data = TRUTH, PROBABILITIES
    assert by_metrax(metrax.Precision, *data) == same(jm.precision(*data, pooled=True))
    assert by_metrax(metrax.Recall, *data) == same(jm.recall(*data, pooled=True))
    theirs = at_once(metrax.FBetaScore, PROBABILITIES[:, 0], TRUTH[:, 0], beta=2.0)
    assert theirs == same(jm.fbeta(TRUTH[:, 0], PROBABILITIES[:, 0], beta=2))


def test_a_score_at_the_threshold_is_positive_only_there(nnx, metrax):
    truth, scores = np.ones(ROWS, np.int32), np.full(ROWS, 0.5)
    assert by_flax(nnx.metrics.Accuracy(threshold=0.5), labels=truth, logits=scores) == 1
    assert by_metrax(metrax.Recall, truth, scores) == 1
    assert jm.accuracy(truth, scores, threshold=0.5) == jm.recall(truth, scores) == 0


@pytest.mark.parametrize(
    ("name", "metric"), [("AUCROC", jm.auroc), ("AUCPR", jm.average_precision)]
)
def test_areas_are_binned_only_there(metrax, name, metric):
    truth, scores = TRUTH.ravel(), PROBABILITIES.ravel()
    exact = float(metric(truth, scores))
    assert at_once(getattr(metrax, name), scores, truth) == pytest.approx(exact, abs=0.01)
    in_one_bin = scores / 1000
    assert at_once(getattr(metrax, name), in_one_bin, truth) < exact - 0.1
    assert metric(truth, in_one_bin) == exact


@pytest.mark.parametrize(
    ("name", "metric", "needs_pooling"),
    [
        ("MSE", jm.mse, False),
        ("MAE", jm.mae, False),
        ("RMSE", jm.rmse, True),
        ("RSQUARED", jm.r2, True),
    ],
)
def test_regression(metrax, name, metric, needs_pooling):
    theirs = by_metrax(getattr(metrax, name), TARGETS, FORECASTS)
    assert theirs == same(metric(TARGETS, FORECASTS, pooled=True))
    assert (theirs != same(metric(TARGETS, FORECASTS))) == needs_pooling


def test_perplexity_weights_batches_by_sequences_there_and_by_tokens_here(metrax):
    ours = partial(jm.perplexity, from_logits=True)
    theirs = by_metrax(metrax.Perplexity, TOKENS, LOGITS, from_logits=True)
    assert theirs == same(ours(TOKENS, LOGITS))

    build = partial(metrax.Perplexity.from_model_output, from_logits=True)
    theirs = by_merging(build, labels=TOKENS, predictions=LOGITS, sample_weights=REAL)
    first, second = (ours(TOKENS[x], LOGITS[x], mask=REAL[x]) for x in BATCHES)
    assert theirs == same(first**0.25 * second**0.75)
    assert theirs != same(ours(TOKENS, LOGITS, mask=REAL))


def test_iou_averages_batches_only_there(metrax):
    classes = [1, 2, 3]  # The last never occurs.
    ours = partial(jm.jaccard, labels=classes, average="macro", pooled=True)
    options = {"num_classes": 4, "target_class_ids": jnp.array(classes)}
    assert at_once(metrax.IoU, FOUND, SEGMENTS, **options) == same(ours(SEGMENTS, FOUND))
    build = partial(metrax.IoU.from_model_output, **options)
    theirs = by_merging(build, targets=SEGMENTS, predictions=FOUND)
    assert theirs == same(np.mean([ours(SEGMENTS[x], FOUND[x]) for x in BATCHES]))
    assert theirs != same(ours(SEGMENTS, FOUND))


def test_dice_is_soft_there(metrax):
    hard = same(jm.f1(TRUTH, PROBABILITIES, pooled=True))
    assert by_metrax(metrax.Dice, TRUTH, PROBABILITIES > 0.5) == hard
    theirs = by_metrax(metrax.Dice, TRUTH, PROBABILITIES)
    assert theirs != hard
    soft = jm.define_metric("dice", lambda y, p: (2 * y * p, y + p), jnp.divide)
    assert theirs == same(soft(TRUTH, PROBABILITIES, pooled=True))


def test_psnr_is_a_mean_over_images(metrax):
    rng = np.random.default_rng(0)
    images = rng.random((ROWS, 4, 4, 3))
    noisy = rng.normal(images, rng.uniform(0.01, 0.3, (ROWS, 1, 1, 1)))
    psnr = jm.define_metric("psnr", lambda y, p: -10 * jnp.log10(((y - p) ** 2).mean((1, 2, 3))))
    build = partial(metrax.PSNR.from_model_output, max_val=1.0)
    assert by_merging(build, targets=images, predictions=noisy) == same(psnr(images, noisy))


@pytest.mark.parametrize(
    ("name", "metric", "relevance"),
    [
        ("NDCGAtK", partial(jm.ndcg, gain="exponential"), GRADES),
        ("PrecisionAtK", jm.precision_at_k, GRADES),
        ("RecallAtK", jm.recall_at_k, GRADES),
        ("AveragePrecisionAtK", jm.average_precision_at_k, GRADES),
        ("MRR", jm.mrr, (GRADES > 0) & (GRADES.max(axis=1, keepdims=True) == GRADES)),
    ],
)
def test_lists(metrax, name, metric, relevance):
    (theirs,) = by_metrax(getattr(metrax, name), GRADES, SCORES, ks=jnp.array([3]))
    assert theirs == same(metric(relevance, SCORES, k=3))


@pytest.mark.parametrize(
    ("name", "metric", "relevance", "scores", "k", "there", "here"),
    [
        ("MRR", jm.mrr, [1, 2], [0.9, 0.1], 2, 0.5, 1),
        ("PrecisionAtK", jm.precision_at_k, [1, 0], [0.9, 0.1], 4, 0.5, 0.25),
        ("RecallAtK", jm.recall_at_k, [1, 0], [0.5, 0.5], 1, 1, 0),
        ("RecallAtK", jm.recall_at_k, [0, 1], [0.5, -np.inf], 2, 1, 0),
        ("RecallAtK", jm.recall_at_k, [0.5, 0], [0.9, 0.1], 1, 0, 1),
    ],
    ids=["highest grade", "short list", "tie", "not retrieved", "grade below 1"],
)
def test_differences_of_lists(metrax, name, metric, relevance, scores, k, there, here):
    relevance, scores = np.array([relevance]), np.array([scores])
    assert at_once(getattr(metrax, name), scores, relevance, ks=jnp.array([k])) == there
    assert metric(relevance, scores, k=k) == here


def test_one_hot_truth_needs_argmax_and_is_not_multilabel():
    one_hot, probabilities = np.eye(3), 0.1 + 0.7 * np.eye(3)
    theirs = sk.log_loss(one_hot, probabilities)
    assert theirs == pytest.approx(0.223, abs=5e-4)
    assert jm.log_loss(one_hot.argmax(-1), probabilities) == same(theirs)
    assert jm.log_loss(one_hot, probabilities, multilabel=True) == pytest.approx(0.145, abs=5e-4)
