"""A user's program of what version 0.2 added, and what it stored.

It has named data, tokens, masks of cells, defined metrics, lists and subgroups. To record a release
run `python -m tests.released.record_tables tests/released/<commit>` with that release installed.
"""

import json
import pickle
import sys
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

import jaxmetrics as jm
from tests.released.record import CLASSES, LABELS, MASK, OTHER, ROWS, SCORES, TRUTH, WEIGHTS, stored

POSITIONS = np.arange(4)
TOKENS = np.where((ROWS[:, None] + POSITIONS) % 7 > 0, (ROWS[:, None] * POSITIONS + 1) % 5, -100)
LOGITS = (ROWS[:, None, None] * 3 + POSITIONS[:, None] * 5 + np.arange(5) ** 2) % 11 / 4
CELLS = (ROWS[:, None] + np.arange(3)) % 5 > 0
TABLE = {"y": TRUTH, "p": SCORES, "q": OTHER, "w": WEIGHTS, "known": ROWS % 5 > 0, "step": 0.25}


def pinball(level):
    return jm.define_metric(
        "pinball", lambda y, p: jnp.maximum(level * (y - p), (level - 1) * (y - p))
    )


NAMED = {
    "auroc": jm.on(jm.auroc, "y", "p"),
    "f1": jm.on(jm.f1, "y", "q", mask="known"),
    "mse": jm.on(jm.mse, "p", "q", sample_weight="w"),
    "mean": jm.on(jm.mean, "q"),
    "step": jm.on(jm.mean, "step"),
}
OF_TOKENS = [
    partial(metric, from_logits=True, ignore_index=-100)
    for metric in (jm.perplexity, jm.accuracy, jm.jaccard, partial(jm.top_k_accuracy, k=2))
]
DEFINED = {
    "wape": jm.define_metric("wape", lambda y, p: (abs(y - p), abs(y)), lambda e, size: e / size),
    "gap": jm.derive("gap", lambda a, b: a - b, jm.rmse, jm.mae),
    "lo": pinball(0.1),
    "hi": pinball(0.9),
}
OF_LISTS = [partial(f, k=2) for f in (jm.ndcg, jm.mrr, jm.recall_at_k, jm.average_precision_at_k)]
AT_TARGETS = [partial(jm.recall_at_specificity, specificity=[0.5, 0.9]), jm.enrichment_factor]

# Each accumulator's metrics, data, mask, and further options of `create`.
WORK = {
    "named": (NAMED, (TABLE,), MASK, {}),
    "tokens": (OF_TOKENS, (TOKENS, LOGITS), MASK, {}),
    "cells": ([jm.mse, jm.r2], (LABELS + CLASSES, CLASSES[::-1]), CELLS, {"cell_masks": True}),
    "label cells": (
        [partial(f, multilabel=True) for f in (jm.f1, jm.auroc, jm.log_loss)],
        (LABELS, CLASSES),
        CELLS,
        {"cell_masks": True},
    ),
    "defined": (DEFINED, (SCORES + TRUTH, 2 * OTHER), MASK, {}),
    "lists": (OF_LISTS, (LABELS, CLASSES), CELLS, {}),
    "targets": (AT_TARGETS, (TRUTH, SCORES), MASK, {}),
    "robust": ([jm.kendall, jm.mape, jm.median_absolute_error], (SCORES, OTHER), MASK, {}),
}


def updated(acc, name, rows):
    _, data, mask, _ = WORK[name]
    return acc.update(*jax.tree.map(lambda x: x[rows] if np.ndim(x) else x, data), mask=mask[rows])


def halfway(name):
    metrics, data, _, options = WORK[name]
    acc = jm.Accumulator.create(metrics, *data, capacity=90, n_resamples=3, key=1, **options)
    return updated(acc, name, ROWS[:45])


def finished(acc, name):
    """Each metric's value and its replicates, at the end of the epoch."""
    results = updated(acc, name, ROWS[45:]).intervals().items()
    return {metric: [x.estimate.tolist(), x.replicates.tolist()] for metric, x in results}


def results():
    models, pets = {"first": SCORES, "second": OTHER}, np.array(["cat", "dog", "emu"])
    board = jm.compare(0, [jm.auroc, jm.brier], TRUTH, models, n_resamples=999, groups=ROWS // 2)
    by_class = {"recall": partial(jm.recall, average=None)}
    return {
        "comparison": board,
        "ranks": board.ranks,
        "subgroups": jm.subgroups(0, [jm.mae], SCORES, OTHER, by=pets[ROWS % 3], n_resamples=999),
        "classes": jm.bootstrap(0, by_class, pets[ROWS % 3], pets[ROWS % 5 % 3], n_resamples=999),
        "band": jm.bootstrap(0, AT_TARGETS[:1], TRUTH, SCORES, n_resamples=999, simultaneous=True),
        "one side": jm.bootstrap(0, jm.mse, SCORES, OTHER, n_resamples=999, alternative="less"),
    }


def record(directory):
    found = results() | {"calibration": jm.calibration_curve(TRUTH, SCORES, n_bins=3)}
    (directory / "tables.pickle").write_bytes(pickle.dumps(jax.device_get(found)))
    values = {"printed": {name: str(x) for name, x in found.items() if name != "calibration"}}
    for name in WORK:
        np.savez_compressed(directory / f"{name.replace(' ', '_')}.npz", **stored(halfway(name)))
        values[name] = finished(halfway(name), name)
    (directory / "tables.json").write_text(json.dumps(values) + "\n")


if __name__ == "__main__":
    record(Path(sys.argv[1]))
