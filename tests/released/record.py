"""A user's program, and what it stored, to be run again by every later version.

To record a release, run `python tests/released/record.py tests/released/<commit>` with that release
installed. It uses public names alone, and its data is made by arithmetic, since a seeded generator
may change between versions of NumPy.
"""

import json
import pickle
import sys
from functools import partial
from pathlib import Path

import jax
import numpy as np

import jaxmetrics as jm

ROWS = np.arange(90)
SCORES = (ROWS * 7 % 30 + 0.5) / 30
TRUTH = (SCORES + ROWS * 11 % 13 / 13 > 1).astype(int)
OTHER = (SCORES + ROWS * 5 % 17 / 17) / 2
CLASSES = np.stack([SCORES * 0.6, (1 - SCORES) * 0.7, 0.3 + 0.1 * SCORES], axis=1)
LABELS = np.stack([TRUTH, ROWS % 2, ROWS % 3 == 0], axis=1)
WEIGHTS, MASK = ROWS % 4 / 2, ROWS % 9 > 0

DECISIONS = [jm.accuracy, jm.balanced_accuracy, jm.precision, jm.recall, jm.specificity, jm.f1]
DECISIONS += [jm.mcc, jm.cohen_kappa, jm.confusion_matrix]
SCORED = [jm.auroc, jm.average_precision, jm.log_loss, jm.brier, jm.calibration_error]
REGRESSION = [jm.mse, jm.rmse, jm.mae, jm.r2, jm.pearson, jm.spearman]
MULTILABEL = {f.__name__: partial(f, multilabel=True) for f in DECISIONS + SCORED} | {
    f"{f.__name__} by sample": partial(f, multilabel=True, average="samples")
    for f in (jm.f1, jm.average_precision)
}
WORK = {
    "binary": (DECISIONS + SCORED, (TRUTH, SCORES)),
    "multiclass": (DECISIONS + SCORED, (ROWS % 3, CLASSES)),
    "accuracy alone": ([partial(jm.accuracy, num_classes=3)], (ROWS % 3, ROWS % 5 % 3)),
    "multilabel": (MULTILABEL, (LABELS, CLASSES)),
    "regression": (REGRESSION, (SCORES + TRUTH, 2 * OTHER)),
    "multioutput": (REGRESSION, (LABELS + CLASSES, CLASSES[::-1])),
    "values": ([jm.mean, jm.interquartile_mean], (CLASSES,)),
}


def created(name):
    metrics, data = WORK[name]
    return jm.Accumulator.create(metrics, *data, capacity=90, n_resamples=3, key=1)


def updated(acc, name, rows):
    data = (x[rows] for x in WORK[name][1])
    return acc.update(*data, sample_weight=WEIGHTS[rows], mask=MASK[rows])


def halfway(name):
    return updated(created(name), name, ROWS[:45])


def stored(acc):
    leaves = jax.tree.leaves_with_path(acc)
    return {jax.tree_util.keystr(path): np.asarray(x) for path, x in leaves}


def finished(acc, name):
    """Each metric's value and its replicates, at the end of the epoch."""
    results = updated(acc, name, ROWS[45:]).intervals().items()
    return {metric: [x.estimate.tolist(), x.replicates.tolist()] for metric, x in results}


def results():
    def bias(y_true, y_pred, sample_weight):
        return ((y_pred - y_true) * sample_weight).sum() / sample_weight.sum()

    metrics = [jm.auroc, partial(jm.f1, average=None), jm.binned_auroc, bias]
    models = {"first": SCORES, "second": OTHER}
    return {
        "comparison": jm.compare(0, metrics, TRUTH, models, n_resamples=999, method="bca"),
        "delong": jm.delong(TRUTH, SCORES, OTHER),
        "bounds": jm.binned_auroc(TRUTH, SCORES),
    }


def record(directory):
    found = results()
    (directory / "results.pickle").write_bytes(pickle.dumps(jax.device_get(found)))
    values = {"printed": {name: str(found[name]) for name in ("comparison", "delong")}}
    for name in WORK:
        np.savez_compressed(directory / f"{name.replace(' ', '_')}.npz", **stored(halfway(name)))
        values[name] = finished(halfway(name), name)
    (directory / "values.json").write_text(json.dumps(values) + "\n")


if __name__ == "__main__":
    record(Path(sys.argv[1]))
