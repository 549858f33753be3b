"""Metrics, wrappers, entry points, designs, containers and hard data, all drawn from a seed.

Each estimate, and a few replicates, must be what a plain loop over the oracles gives.
`--seeds 137` runs that seed alone, and `--seeds 100:400` all of those.
"""

import jax
import numpy as np
import pytest

import jaxmetrics as jm
from tests.helpers.combinations import SLICES, Combination
from tests.helpers.loops import Place, where

SEEDS = 0, 1, 2, 10, 11, 12, 13  # One for each entry point.
DATA_SETS = 5
RESAMPLES = 19
REPLICATES_CHECKED = 0, 18


def pytest_generate_tests(metafunc):
    metafunc.parametrize("seed", metafunc.config.getoption("seeds") or SEEDS)


@pytest.mark.slow
def test_combination(seed):
    entry_points = call, jit, bootstrap, compare, subgroups, benchmark, accumulator
    entry_point = entry_points[seed % len(entry_points)]
    drawn = Combination(seed, entry_point.__name__)
    for number in range(DATA_SETS):
        try:
            entry_point(drawn, drawn.data_set(number))
        except Exception as error:
            error.add_note(f"In data set {number} of --seeds {seed}: {drawn}")
            raise


def call(drawn, rows):
    table = drawn.table(rows)
    check_values({k: f(table, **drawn.filters()) for k, f in drawn.metrics.items()}, drawn, rows)


def jit(drawn, rows):
    check_values(drawn.jitted(drawn.table(rows)), drawn, rows)


def bootstrap(drawn, rows):
    intervals = jm.bootstrap(drawn.seed, drawn.metrics, drawn.table(rows), **options(drawn))
    check_intervals(intervals, drawn, rows, resamples(drawn, rows))


def compare(drawn, rows):
    models = {"a": rows, "b": rival(rows)}
    tables = {name: drawn.table(x) for name, x in models.items()}
    board = jm.compare(drawn.seed, drawn.metrics, None, tables, **options(drawn))
    for name, x in models.items():
        check_intervals(board.scores[name], drawn, x, resamples(drawn, rows))


def subgroups(drawn, rows):
    table = drawn.table(rows)
    board = jm.subgroups(drawn.seed, drawn.metrics, table, by="site", **options(drawn))
    for site, intervals in zip(range(SLICES), board.scores.values(), strict=True):
        in_site = rows["site"] == site
        counts = resamples(drawn, rows)[:, in_site]
        check_intervals(intervals, drawn, where(rows, in_site), counts, Place.SLICE)


def benchmark(drawn, rows):
    """Sites are the tasks. There are two models of two runs, and only the last run differs."""
    runs = [rows, rows, rows, rival(rows)]
    long = {name: np.concatenate([x[name] for x in runs]) for name in rows}
    long["model"], long["run"] = np.indices((2, 2, len(rows["row"]))).reshape(3, -1)[:2]
    ids = {"model": "model", "run": "run", "task": "site", "item": "row"}
    board = jm.benchmark(drawn.seed, drawn.metrics, drawn.table(long), **ids, **options(drawn))
    for name, looped in drawn.looped.items():
        tasks = [[where(x, x["site"] == site) for x in runs[2:]] for site in range(SLICES)]
        means = [np.mean([looped.expected(x, Place.SLICE) for x in task], 0) for task in tasks]
        scores = [x.scores[1][name] for x in (*board.by_task.values(), board)]
        assert_within(
            np.array([field(x, "estimate") for x in scores]), [*means, np.mean(means, 0)], name
        )


def accumulator(drawn, rows):
    """Two batches go into one accumulator, and a third into another, which is merged in."""
    batches = [drawn.table(where(rows, rows["row"] % 3 == i)) for i in range(3)]
    sizes = {"capacity": drawn.rows, "n_resamples": RESAMPLES, "grouped": bool(drawn.design)}
    keys = (0, 0) if drawn.design or any(drawn.units) else (0, 1)
    first, second = (
        jm.Accumulator.create(with_counts(drawn), batches[0], key=key, **sizes) for key in keys
    )
    given = drawn.filters() | drawn.design
    first = first.update(batches[0], **given).update(batches[1], **given)
    merged = first.merge(second.update(batches[2], **given))
    check_values(merged.compute(), drawn, rows)
    intervals = merged.intervals()
    weights = intervals["weights"]
    counts = np.nan_to_num(np.round(weights.replicates / weights.estimate))[:, rows["row"]]
    check_intervals(intervals, drawn, rows, counts)


def options(drawn):
    return {"n_resamples": RESAMPLES} | drawn.filters() | drawn.design


def rival(rows):
    """Another model, which has each site's predictions in reverse."""
    predictions = rows["prediction"].copy()
    for site in range(SLICES):
        predictions[rows["site"] == site] = predictions[rows["site"] == site][::-1]
    return rows | {"prediction": predictions}


def with_counts(drawn):
    """With a metric whose values are the rows' weights, which show an accumulator's draws."""
    return drawn.metrics | {"weights": jm.per(jm.on(jm.total, "count"), "row", range(drawn.rows))}


def resamples(drawn, rows):
    """How often each replicate draws each row. The units of a `mean_over` are groups too."""
    names = drawn.design | {"mask": drawn.filters().get("mask")}
    names.setdefault("groups", next((x for x in ("team", "user") if x in drawn.units), None))
    columns = {option: rows[name][:: drawn.positions] for option, name in names.items() if name}
    draws = jm.resamples(drawn.seed, drawn.rows, **columns)
    return np.stack([draws.counts(r) for r in range(RESAMPLES)])[:, rows["row"]]


def check_values(values, drawn, rows):
    for name, looped in drawn.looped.items():
        assert_within(as_array(values[name]), looped.expected(rows, Place.WHOLE), name)


def check_intervals(intervals, drawn, rows, counts, place=Place.WHOLE):
    for name, looped in drawn.looped.items():
        estimate, replicates = (field(intervals[name], x) for x in ("estimate", "replicates"))
        assert_within(estimate, looped.expected(rows, place), name)
        for r in REPLICATES_CHECKED:
            expected = looped.expected(rows | {"count": counts[r]}, Place.REPLICATE)
            defined = ~np.isnan(expected[..., 0] + estimate)
            assert_within(replicates[r][defined], expected[defined], f"replicate {r} of {name}")


def assert_within(actual, expected, what):
    expected, error = np.moveaxis(expected, -1, 0)
    assert actual.shape == expected.shape, what
    wrong = ~((abs(actual - expected) <= error) | (np.isnan(actual) & np.isnan(expected)))
    assert not wrong.any(), f"{what} is {actual[wrong]} for {expected[wrong]}: {np.argwhere(wrong)}"


def field(intervals, name):
    """Of an interval, or of a tuple of them."""
    each, structure = jax.tree.flatten(intervals, lambda x: isinstance(x, jm.Interval))
    return as_array(structure.unflatten([getattr(x, name) for x in each]))


def as_array(value):
    """A curve is a tuple of arrays, which the oracle stacks just before their axis of bins."""
    return np.asarray(np.stack(value, axis=-2) if isinstance(value, tuple) else value, float)
