"""`evaluate` and `bootstrap_evaluate` against AutoPeptideML 2.1.0.

Each `test_difference_` is a row of docs/migration.md, with the values of both packages.
"""

import inspect
import runpy
from importlib import metadata

import numpy as np
import pytest
from sklearn import metrics as sk

import jaxmetrics as jm

# The peer lets scikit-learn and SciPy warn of every undefined metric.
pytestmark = pytest.mark.filterwarnings("ignore:::sklearn", "ignore:An input array is constant")

# Loaded by path, because importing the package would need PyTorch and more.
PEER = runpy.run_path(
    metadata.distribution("autopeptideml").locate_file("autopeptideml/train/metrics.py")
)
their_evaluate, their_bootstrap = PEER["evaluate"], PEER["bootstrap_evaluate"]

PREDS, TRUTH = np.array([0.9, 0.8, 0.7, 0.6, 0.4, 0.2]), np.array([1, 0, 1, 0, 1, 0])
VALUES = np.array([0.8, 0.9, 0.5, 0.6, 0.3, 0.1])

SAME_IN_EVALUATE = {
    "class": ["mcc", "acc", "f1", "f1_weighted", "precision", "recall", "auroc", "tp", "tn"],
    "reg": ["mse", "mae", "pcc", "spcc", "r2"],
}
SAME_IN_BOOTSTRAP = {
    "class": ["mcc", "acc", "f1", "tp", "tn", "fp", "fn"],
    "reg": ["mse", "mae", "pcc", "spcc"],
}


def sample(task, rows=200):
    """Predictions and truth, with ties and with probabilities of exactly one half."""
    rng = np.random.default_rng(0)
    preds = np.round(rng.uniform(0.02, 0.98, rows), 2)
    preds[:3] = 0.5
    if task == "class":
        return preds, (rng.random(rows) < preds**2).astype(int)
    return preds, np.round(10 * preds + rng.normal(size=rows))


def their_replicates(preds, truth, task, count):
    """The peer's replicates, and the rows that it drew for each."""
    np.random.seed(0)
    replicates = their_bootstrap(preds, truth, task, count, all_results=True)
    np.random.seed(0)
    return replicates, [np.random.choice(len(preds), len(preds)) for _ in range(count)]


def both(name, *args):
    return their_evaluate(*args)[name], jm.evaluate(*args)[name]


def near(value):
    return pytest.approx(value, abs=5e-4)


@pytest.mark.parametrize("name", ["evaluate", "bootstrap_evaluate"])
def test_the_parameters_and_defaults_are_the_same(name):
    def positional(function):
        parameters = inspect.signature(function).parameters.values()
        return [(p.name, p.default) for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD]

    assert positional(getattr(jm, name)) == positional(PEER[name])


@pytest.mark.parametrize("shape", [(-1,), (-1, 1)])
@pytest.mark.parametrize("preds_dtype", [np.float64, np.float32])
@pytest.mark.parametrize(
    ("task", "truth_dtype"),
    [("class", dtype) for dtype in (np.int64, np.uint8, bool, np.float64, np.float32)]
    + [("reg", dtype) for dtype in (np.int64, np.float64, np.float32)],
)
def test_evaluate_agrees(task, truth_dtype, preds_dtype, shape):
    preds, truth = sample(task)
    preds, truth = (
        preds.astype(preds_dtype).reshape(shape),
        truth.astype(truth_dtype).reshape(shape),
    )
    ours, theirs = jm.evaluate(preds, truth, task), their_evaluate(preds, truth, task)
    assert list(ours) == list(theirs)
    assert jm.evaluate(pred_task=task, truth=truth, preds=preds) == ours
    # Given float32, the peer computes a regression in float32.
    narrow = task == "reg" and np.float32 in (preds_dtype, truth_dtype)
    for name in SAME_IN_EVALUATE[task]:
        expected = np.asarray(theirs[name]).item()
        assert ours[name] == pytest.approx(expected, rel=1e-5 if narrow else 1e-9), name


@pytest.mark.parametrize(
    ("preds", "truth", "task"),
    [
        (PREDS, np.ones(6, int), "class"),
        (PREDS / 2, TRUTH, "class"),
        ((PREDS > 0.5).astype(int), TRUTH, "class"),
        (PREDS > 0.5, TRUTH, "class"),
        (np.ones(6), VALUES, "reg"),
        (PREDS, np.ones(6), "reg"),
        (PREDS[:1], VALUES[:1], "reg"),
    ],
    ids=["one class", "none called", "integers", "booleans", "flat preds", "flat truth", "one row"],
)
def test_evaluate_agrees_at_the_edges(preds, truth, task):
    for name in SAME_IN_EVALUATE[task]:
        theirs, ours = both(name, preds, truth, task)
        assert ours == pytest.approx(theirs, abs=1e-9), name


@pytest.mark.parametrize("task", ["class", "reg"])
def test_its_replicates_are_our_values_on_the_same_rows(task):
    preds, truth = sample(task)
    theirs, drawn = their_replicates(preds, truth, task, 10)
    ours = [jm.evaluate(preds[rows], truth[rows], task) for rows in drawn]
    for name in SAME_IN_BOOTSTRAP[task]:
        assert [values[name] for values in ours] == pytest.approx(theirs[name], abs=1e-9), name


@pytest.mark.parametrize("shape", [(-1,), (-1, 1)])
@pytest.mark.parametrize("task", ["class", "reg"])
def test_intervals_agree_within_monte_carlo_error(task, shape):
    preds, truth = (x.reshape(shape) for x in sample(task))
    np.random.seed(0)
    theirs = their_bootstrap(preds, truth, task, 400, 0.8)
    ours = jm.bootstrap_evaluate(preds, truth, task, 4000, 0.8)
    by_keyword = jm.bootstrap_evaluate(
        ci=0.8, n_bootstrap_samples=4000, pred_task=task, truth=truth, preds=preds
    )
    assert by_keyword == ours
    assert [(k, list(v)) for k, v in ours.items()] == [(k, list(v)) for k, v in theirs.items()]
    for name in SAME_IN_BOOTSTRAP[task]:
        # About four standard errors of an end, and a count's percentile moves in whole steps.
        width = ours[name]["ci_upper"] - ours[name]["ci_lower"]
        assert ours[name] == pytest.approx(theirs[name], abs=0.14 * width), name


@pytest.mark.parametrize("task", ["class", "reg"])
def test_all_results_has_the_same_form(task):
    ours, theirs = (
        f(*sample(task), task, 7, 0.95, True) for f in (jm.bootstrap_evaluate, their_bootstrap)
    )
    assert [(k, type(v), len(v)) for k, v in ours.items()] == [(k, list, 7) for k in theirs]


def test_difference_log_loss_takes_the_probabilities():
    assert both("log_loss", PREDS, TRUTH, "class") == near((18.022, 0.688))
    assert sk.log_loss(TRUTH, PREDS) == near(0.688)


def test_difference_false_positives_and_negatives_are_not_swapped():
    assert both("fp", PREDS, TRUTH, "class") == (1, 2)
    assert both("fn", PREDS, TRUTH, "class") == (2, 1)
    assert sk.confusion_matrix(TRUTH, PREDS > 0.5)[0, 1] == 2


def test_difference_recall_without_positives():
    assert both("recall", PREDS, 0 * TRUTH, "class") == (1, 0)


def test_difference_a_column_beside_a_vector():
    assert both("tp", PREDS[:, None], TRUTH, "class") == (12, 2)
    assert both("pcc", PREDS[:, None], VALUES, "reg") == near((0, 0.942))
    assert np.corrcoef(PREDS, VALUES)[0, 1] == near(0.942)


def test_difference_minus_one_is_the_negative_class():
    assert both("acc", PREDS, 2 * TRUTH - 1, "class") == near((0.333, 0.5))


def test_difference_r2_of_a_constant_predicted_exactly():
    assert both("r2", np.ones(6), np.ones(6), "reg") == (1, 0)


@pytest.mark.parametrize(
    ("args", "name", "theirs", "message"),
    [
        ((PREDS, TRUTH, "regression"), "acc", 0.5, "pred_task"),
        ((PREDS * np.nan, VALUES, "reg"), "mse", 0, "preds"),
        ((PREDS[1:], VALUES, "reg"), "mse", 0, "rows"),
        ((PREDS[:0], VALUES[:0], "reg"), "mse", 0, "rows|empty"),
        ((PREDS, TRUTH + 1, "class"), "f1", 0, "truth"),
        ((4 * PREDS - 2, TRUTH, "class"), "acc", 0.667, "preds"),
    ],
    ids=["task", "NaN", "lengths", "no rows", "labels 1 and 2", "logits"],
)
def test_difference_bad_input_is_refused(args, name, theirs, message):
    assert their_evaluate(*args)[name] == near(theirs)
    with pytest.raises(ValueError, match=message):
        jm.evaluate(*args)


@pytest.mark.parametrize(
    ("task", "name", "their_centre", "our_centre"),
    [
        ("class", "precision", 0.67, 0.5),
        ("class", "recall", 0.5, 0.67),
        ("class", "auroc", 0.5, 0.67),
        ("class", "f1_weighted", 0.51, 0.49),
        ("class", "log_loss", 18.02, 0.69),
        ("reg", "r2", 0.76, 0.82),
    ],
)
def test_difference_the_bootstrap_centres_on_the_metric(task, name, their_centre, our_centre):
    preds, truth = np.tile(PREDS, 5000), np.tile(TRUTH if task == "class" else VALUES, 5000)
    np.random.seed(0)
    theirs = their_bootstrap(preds, truth, task, 10)[name]["mean"]
    ours = jm.bootstrap_evaluate(preds, truth, task, 200)[name]["mean"]
    assert (theirs, ours) == pytest.approx((their_centre, our_centre), rel=0.015)
    assert ours == pytest.approx(jm.evaluate(preds, truth, task)[name], rel=0.002)


@pytest.mark.parametrize(
    ("task", "name", "metric"),
    [
        ("class", "precision", sk.precision_score),
        ("class", "recall", sk.recall_score),
        ("class", "auroc", sk.roc_auc_score),
        ("class", "f1_weighted", lambda *args: sk.f1_score(*args, average="weighted")),
        ("reg", "r2", sk.r2_score),
    ],
)
def test_its_bootstrap_takes_the_predictions_for_the_truth(task, name, metric):
    preds, truth = sample(task)
    theirs, drawn = their_replicates(preds, truth, task, 3)
    called = preds > 0.5 if task == "class" else preds
    assert theirs[name] == pytest.approx([metric(called[rows], truth[rows]) for rows in drawn])


def test_difference_the_key_decides_the_resamples_and_numpy_does_not():
    def after_seeding(seed, function, **options):
        np.random.seed(seed)
        return function(*sample("reg"), "reg", 7, **options)

    assert after_seeding(0, their_bootstrap) != after_seeding(1, their_bootstrap)
    ours = after_seeding(0, jm.bootstrap_evaluate)
    assert ours == after_seeding(1, jm.bootstrap_evaluate)
    assert ours != after_seeding(0, jm.bootstrap_evaluate, key=1)
