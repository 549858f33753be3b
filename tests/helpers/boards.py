"""Benchmarks of chosen scores."""

from functools import partial

import numpy as np

import jaxmetrics as jm

GAIN, LOSS = (partial(jm.mean, higher_is_better=x) for x in (True, False))


def board_of(scores, metric=GAIN, models=None, tasks=None, **options):
    """From finished scores of shape `(models, tasks)`, or with a last axis of runs."""
    scores = np.asarray(scores, float)
    model, task, run = np.indices(np.atleast_3d(scores).shape).reshape(3, -1)
    table = {
        "model": model if models is None else np.array(models)[model],
        "task": task if tasks is None else np.array(tasks)[task],
        "run": run,
        "x": scores.ravel(),
        "weight": task**2,
    }
    design = {"run": "run"} if scores.ndim == 3 else {"random_tasks": True}
    design |= {"model": "model", "task": "task", "n_resamples": 499, "missing": "keep"}
    metrics = metric if isinstance(metric, dict) else {"score": metric}
    return jm.benchmark(0, metrics, table, "x", **design | options)
