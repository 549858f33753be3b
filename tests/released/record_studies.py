"""A user's program of what version 0.3 added, and what it stored.

It has slices, units, sums, groups and benchmarks. To record a release, run
`python -m tests.released.record_studies tests/released/<commit>` with that release installed.
"""

import json
import pickle
import sys
from functools import partial
from pathlib import Path

import jax
import numpy as np

import jaxmetrics as jm
from tests.released.record import MASK, OTHER, ROWS, SCORES, TRUTH, WEIGHTS, stored
from tests.released.record_tables import LOGITS, POSITIONS, TOKENS

TABLE = {
    "y": TRUTH,
    "p": SCORES,
    "q": OTHER,
    "w": WEIGHTS,
    "count": ROWS % 7,
    "site": ROWS % 3,
    "user": ROWS // 6,
    "name": np.array([f"user {i}" for i in ROWS // 6]),
    "tokens": TOKENS,
    "logits": LOGITS,
    "document": (4 * ROWS[:, None] + POSITIONS) // 7,
}
SITES = ["north", "south", "west"]
PERPLEXITY = jm.on(jm.perplexity, "tokens", "logits", from_logits=True, ignore_index=-100)
OF_TOKENS = jm.on(jm.accuracy, "tokens", "logits", ignore_index=-100)
MIXED = {"f1": jm.on(jm.f1, "y", "p"), "r2": jm.on(jm.r2, "p", "q", sample_weight="w")}
MIXED |= {"auroc": jm.on(jm.auroc, "y", "q")}
SUMS = {f.__name__: jm.on(f, "q") for f in (jm.std, jm.maximum, jm.minimum)}

# Each accumulator's metrics, and the entry that holds its groups.
WORK = {
    "per": ({name: jm.per(x, "site", SITES) for name, x in MIXED.items()}, None),
    "mean over rows": ({"accuracy": jm.mean_over(OF_TOKENS)}, None),
    "mean over users": ({name: jm.mean_over(x, "user") for name, x in MIXED.items()}, None),
    "mean over names": ({"mse": jm.mean_over(jm.on(jm.mse, "p", "q"), "name")}, None),
    "sums": (SUMS | {"total": jm.on(jm.total, "count")}, None),
    "grouped": (MIXED | {"total": jm.on(jm.total, "count")}, "user"),
    "grouped tokens": ({"perplexity": PERPLEXITY, "accuracy": OF_TOKENS}, "document"),
}
PICKLED = "grouped"


def updated(acc, name, rows):
    batch = {key: x[rows] for key, x in TABLE.items()}
    return acc.update(batch, mask=MASK[rows], groups=WORK[name][1])


def created(name):
    metrics, groups = WORK[name]
    options = {"capacity": 90, "n_resamples": 3, "key": 1, "grouped": groups is not None}
    return jm.Accumulator.create(metrics, TABLE, **options)


def halfway(name):
    return updated(created(name), name, ROWS[:45])


def finished(acc, name):
    """Each metric's value and its replicates, at the end of the epoch."""
    results = updated(acc, name, ROWS[45:]).intervals().items()
    return {metric: [x.estimate.tolist(), x.replicates.tolist()] for metric, x in results}


def results():
    model, task, run, item = np.indices((2, 3, 3, 40)).reshape(4, -1)
    y = (item * (task + 2) % 5 < 2).astype(int)
    long = {
        "model": np.array(["base", "ours"])[model],
        "task": np.array(["code", "law", "math"])[task],
        "run": run,
        "item": item,
        "y": y,
        "p": (item * (7 + run + 3 * model) % 11 + y * (3 + 2 * model + task) + 0.5) / 19,
    }
    design = {"model": "model", "task": "task", "run": "run", "n_resamples": 999}
    scores = {name: x[item == 7] for name, x in long.items()}
    by_site = {"mse": jm.per(jm.on(jm.mse, "p", "q"), "site", SITES)}
    by_site["recall"] = jm.per(jm.on(jm.recall, "y", "p", average=None), "site", SITES)
    by_user = jm.mean_over(jm.on(jm.mae, "p", "q"), "user")
    threshold = partial(jm.choose_threshold, specificity=0.8)
    return {
        "items": jm.benchmark(0, [jm.auroc, jm.f1], long, "y", "p", item="item", **design),
        "finished": jm.benchmark(0, jm.mean, scores, "p", **design),
        "tasks": jm.benchmark(0, jm.mean, scores, "p", **design, random_tasks=True),
        "slices": jm.bootstrap(0, by_site, TABLE, n_resamples=999),
        "users": jm.bootstrap(0, by_user, TABLE, n_resamples=999),
        "threshold": jm.bootstrap(0, threshold, TRUTH, SCORES, n_resamples=999),
    }


def record(directory):
    found = results()
    (directory / "studies.pickle").write_bytes(pickle.dumps(jax.device_get(found)))
    (directory / "accumulator.pickle").write_bytes(pickle.dumps(jax.device_get(halfway(PICKLED))))
    values = {"printed": {name: str(x) for name, x in found.items()}}
    for name in WORK:
        np.savez_compressed(directory / f"{name.replace(' ', '_')}.npz", **stored(halfway(name)))
        values[name] = finished(halfway(name), name)
    (directory / "studies.json").write_text(json.dumps(values) + "\n")


if __name__ == "__main__":
    record(Path(sys.argv[1]))
