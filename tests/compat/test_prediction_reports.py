import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats
from sklearn import metrics as sk

import jaxmetrics as jm
from tests.helpers.resamples import compilations, drawn_counts

RNG = np.random.default_rng(0)
LABELS = RNG.integers(2, size=100)
PROBABILITIES = np.round(0.3 * LABELS + 0.7 * RNG.random(100), 2)
VALUES = np.round(RNG.normal(size=100), 1) + 1e4
PREDICTED = VALUES + RNG.normal(size=100)
DATA = {"class": (PROBABILITIES, LABELS), "reg": (PREDICTED, VALUES)}


def reference(preds, truth, task):
    if task == "reg":
        return {
            "mse": sk.mean_squared_error(truth, preds),
            "mae": sk.mean_absolute_error(truth, preds),
            "pcc": stats.pearsonr(truth, preds).statistic,
            "spcc": stats.spearmanr(truth, preds).statistic,
            "r2": sk.r2_score(truth, preds),
        }
    called = preds > 0.5
    tn, fp, fn, tp = sk.confusion_matrix(truth, called).ravel()
    return {
        "mcc": sk.matthews_corrcoef(truth, called),
        "acc": sk.accuracy_score(truth, called),
        "f1": sk.f1_score(truth, called),
        "f1_weighted": sk.f1_score(truth, called, average="weighted"),
        "precision": sk.precision_score(truth, called),
        "recall": sk.recall_score(truth, called),
        "auroc": sk.roc_auc_score(truth, preds),
        "log_loss": sk.log_loss(truth, preds),
    } | {"tp": tp, "tn": tn, "fp": fp, "fn": fn}


@pytest.mark.parametrize("task", DATA)
@pytest.mark.parametrize("x64", [False, True])
def test_evaluate_agrees_with_float64(task, x64):
    with jax.enable_x64(x64):
        report = jm.evaluate(*DATA[task], task)
        assert jax.config.jax_enable_x64 == x64
    expected = reference(*DATA[task], task)
    assert list(report) == list(expected)
    assert report == pytest.approx(expected, rel=1e-10)
    assert {type(value) for value in report.values()} == {float}


@pytest.mark.parametrize("task", ["class", "reg"])
def test_replicates_are_the_report_of_each_resample(task):
    replicates = jm.bootstrap_evaluate(*DATA[task], task, all_results=True, key=4)
    for i, counts in enumerate(drawn_counts(4, 100, 3).astype(int)):
        expected = reference(*(np.repeat(x, counts) for x in DATA[task]), task)
        assert {name: x[i] for name, x in replicates.items()} == pytest.approx(expected, rel=1e-9)

    report = jm.bootstrap_evaluate(*DATA[task], task, ci=0.8, key=jax.random.key(4))
    assert list(report) == list(expected)
    for name, x in replicates.items():
        assert len(x) == 1000
        low, high = np.percentile(x, [10, 90])
        assert report[name] == pytest.approx(
            {"mean": np.mean(x), "ci_lower": low, "ci_upper": high}
        )


def test_undefined_metrics():
    report = jm.evaluate([0.2, 0.4], [0, 0], "class")
    assert [report[name] for name in ("auroc", "mcc", "precision", "recall", "f1")] == [0.0] * 5
    assert report["log_loss"] == pytest.approx(-np.log(0.8 * 0.6) / 2)
    assert jm.evaluate(PREDICTED, np.full(100, 0.3), "reg")["pcc"] == 0.0

    one_class = jm.bootstrap_evaluate(PROBABILITIES, np.zeros(100), "class")
    assert np.isnan(list(one_class["auroc"].values())).all()
    assert one_class["recall"] == {"mean": 0.0, "ci_lower": 0.0, "ci_upper": 0.0}
    one_positive = jm.bootstrap_evaluate(np.arange(100) / 100, np.arange(100) == 99, "class")
    assert one_positive["auroc"] == {"mean": 1.0, "ci_lower": 1.0, "ci_upper": 1.0}


def test_columns_device_arrays_and_hard_predictions():
    narrow = PROBABILITIES.astype(np.float32)
    expected = reference(narrow.astype(float), LABELS, "class")
    assert jm.evaluate(jnp.array(narrow)[:, None], LABELS[:, None], "class") == pytest.approx(
        expected, rel=1e-10
    )
    called = PROBABILITIES > 0.5
    assert jm.evaluate(called, LABELS, "class") == pytest.approx(
        reference(1.0 * called, LABELS, "class")
    )


@pytest.mark.slow
def test_counting_goes_on_past_float32():
    ones = np.ones(20_000_001, np.uint8)
    assert jm.evaluate(ones, ones, "class")["tp"] == 20_000_001


def test_nearby_lengths_share_a_program():
    jm.evaluate(*DATA["class"], "class")
    with compilations() as compiled:
        for rows in range(1, 100, 7):
            jm.evaluate(PROBABILITIES[:rows], LABELS[:rows], "class")
    assert not compiled


@pytest.mark.parametrize("report", [jm.evaluate, jm.bootstrap_evaluate])
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((LABELS, PROBABILITIES, "class"), "Predictions come first"),
        (([0.1, np.nan], [0, 1], "class"), "preds has a missing value"),
        ((jnp.array([0.1, np.nan]), [0, 1], "reg"), "preds has a missing value"),
        (([0.1, 0.2], [0, np.inf], "reg"), "truth has an infinite value"),
        (([0.1, 0.2], [0, np.inf], "class"), "truth has"),
        (([0.1, 1.2], [0, 1], "class"), r"preds has a probability outside \[0, 1\]"),
        (([0.1, 0.2], [1, 2], "class"), "truth has a label other than 0/1"),
        (([0.1, 0.2], ["a", "b"], "class"), "truth has a label other than 0/1"),
        (([0.1], [0, 1], "class"), "preds has 1 rows, but truth has 2"),
        (([], [], "reg"), "one or more rows"),
        ((np.ones((2, 2)), [0, 1], "class"), "preds has shape"),
        (([0.1], [0], "regression"), "pred_task must"),
    ],
)
def test_bad_input_is_refused(report, arguments, message):
    with pytest.raises(ValueError, match=message) as error:
        report(*arguments)
    assert not any(option in str(error.value) for option in ("mask=", "pos_label", "from_logits"))


def test_senseless_options_are_refused():
    with pytest.raises(ValueError, match=r"ci=0\.95"):
        jm.bootstrap_evaluate(*DATA["reg"], "reg", ci=95)
    with pytest.raises(ValueError, match="n_bootstrap_samples"):
        jm.bootstrap_evaluate(*DATA["reg"], "reg", 0)
