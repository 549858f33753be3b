"""The value of one metric on all the rows, as each entry point finds it."""

import numpy as np

import jaxmetrics as jm

RESAMPLES = 19


def call(metric, *data, **rows):
    return metric(*data, **rows)


def bootstrap(metric, *data, **rows):
    return jm.bootstrap(0, metric, *data, n_resamples=RESAMPLES, **rows).estimate


def compare(metric, *data, **rows):
    truth, models = data[0] if len(data) > 1 else None, dict.fromkeys("ab", data[-1])
    found = jm.compare(0, {"m": metric}, truth, models, n_resamples=RESAMPLES, **rows)
    return found.scores["b"]["m"].estimate


def subgroups(metric, *data, **rows):
    by = np.zeros(len(data[0]), int)
    found = jm.subgroups(0, {"m": metric}, *data, by=by, n_resamples=RESAMPLES, **rows)
    return found.scores[0]["m"].estimate


def benchmark(metric, *data, **rows):
    columns = {f"data {i}": x for i, x in enumerate(data)}
    items = np.arange(len(data[0]))
    table = columns | {"model": 0 * items, "item": items}
    options = {"model": "model", "item": "item", "n_resamples": RESAMPLES}
    found = jm.benchmark(0, {"m": metric}, table, *columns, **options, **rows)
    return found.scores[0]["m"].estimate


def accumulator(metric, *data, **rows):
    empty = jm.Accumulator.create({"m": metric}, *map(np.asarray, data), capacity=len(data[0]))
    return empty.update(*data, **rows).compute()["m"]


RESAMPLING = [bootstrap, compare, subgroups, benchmark]
ENTRY_POINTS = [call, *RESAMPLING, accumulator]
