"""Long tables for the tests of `benchmark`."""

import itertools

import numpy as np
import pandas as pd

IDS = {"model": "model", "item": "id", "task": "task", "run": "seed"}
SIZES = {"liver": 90, "lung": 60, "skin": 150}
MODELS = ("forest", "knn", "svm")


def predictions(spread=0.5, runs=4):
    """Each model and run has a skill of its own on each task, and an item is as hard for all."""
    rng, parts = np.random.default_rng(0), []
    for task, size in SIZES.items():
        truth, hardness = np.arange(size) % 3 == 0, rng.normal(size=size)
        for (rank, model), seed in itertools.product(enumerate(MODELS), range(runs)):
            skill = 1.5 - 0.5 * rank + spread * rng.normal()
            logit = skill * (truth - 0.5) + hardness + 0.5 * rng.normal(size=size)
            ids = {"model": model, "task": task, "seed": seed, "id": np.arange(size)}
            parts.append(pd.DataFrame(ids | {"y": truth * 1, "pred": 1 / (1 + np.exp(-logit))}))
    return pd.concat(parts, ignore_index=True)


def finished(scores):
    """From an array by model, task and run."""
    model, task, seed = np.indices(scores.shape).reshape(3, -1)
    return {"model": model, "task": task, "seed": seed, "score": scores.ravel()}
