"""An epoch that is saved halfway, for the tests of the stored format.

`python -m tests.helpers.checkpointing save DIRECTORY` writes a checkpoint. A new format version
adds one to `tests/checkpoints`, without its `commit_success.txt`, which holds a path. The old ones
stay.
`finish DIRECTORY` prints what a checkpoint of the regression epoch alone comes to.
"""

import json
import sys
from functools import partial
from pathlib import Path

import numpy as np
import orbax.checkpoint as ocp

import jaxmetrics as jm

# Made by arithmetic, since a seeded generator may change between versions of NumPy.
ROWS = np.arange(40)
SCORES = (ROWS * 7 % 20 + 0.5) / 20
TRUTH = (SCORES + ROWS * 11 % 13 / 13 > 1).astype(int)
CLASS_SCORES = np.stack([SCORES * 0.6, (1 - SCORES) * 0.7, 0.3 + 0.1 * SCORES], axis=1)

# Between them, these hold every kind of state.
EPOCHS = {
    "binary": (
        [jm.mcc, jm.auroc, jm.log_loss, jm.brier, jm.calibration_error, jm.binned_auroc],
        (TRUTH, SCORES),
        {"capacity": 40},
    ),
    "multiclass": (
        [partial(jm.f1, average="weighted"), jm.confusion_matrix, jm.average_precision],
        (ROWS % 3, CLASS_SCORES),
        {"capacity": 40},
    ),
    "regression": (
        [jm.mae, jm.r2, jm.pearson, jm.spearman],
        (1000 + SCORES + TRUTH, 1000 + 2 * SCORES),
        {"capacity": 40, "n_resamples": 8, "key": 5},
    ),
    "values": ([jm.mean, jm.interquartile_mean], (SCORES**2,), {"capacity": 40}),
}


def created(names=EPOCHS):
    return {
        name: jm.Accumulator.create(metrics, *data, **options)
        for name, (metrics, data, options) in EPOCHS.items()
        if name in names
    }


def updated(accumulators, rows):
    return {
        name: acc.update(*(x[rows] for x in EPOCHS[name][1])) for name, acc in accumulators.items()
    }


def halfway():
    return updated(created(), ROWS[:25])


def finished(accumulators):
    """Every result of the whole epoch, as lists."""
    accumulators = updated(accumulators, ROWS[25:])
    results = {
        f"{name} {metric}": value
        for name, acc in accumulators.items()
        for metric, value in acc.compute().items()
    }
    for metric, interval in accumulators["regression"].intervals().items():
        results[f"replicates of {metric}"] = interval.replicates
    return {name: np.asarray(value).tolist() for name, value in results.items()}


def save(directory, tree):
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(Path(directory).resolve(), tree)


def restored(directory, like):
    with ocp.StandardCheckpointer() as checkpointer:
        return checkpointer.restore(Path(directory).resolve(), like)


if __name__ == "__main__":
    action, directory = sys.argv[1:]
    if action == "save":
        save(directory, halfway())
    else:
        print(json.dumps(finished(restored(directory, created(["regression"])))))
