"""Each kind of summary has a form by slice. Its values are those of a loop over the oracle."""

import numpy as np
import pytest

import jaxmetrics as jm
from tests.helpers.breadth import LONG, only, over_tasks
from tests.helpers.catalogue import TASKS
from tests.helpers.resamples import drawn_counts, replicate_of
from tests.helpers.together import packed, together

pytestmark = [pytest.mark.plumbing, pytest.mark.slow]

ROWS = 480  # So many that no slice has a zero denominator, which the oracles would count as 0.
WEIGHTS = np.random.default_rng(0).integers(0, 12, ROWS) / 4

_CHOSEN = [
    only("multiclass", jm.mcc, jm.average_precision, jm.calibration_error).core(),
    only("multioutput", jm.r2, jm.spearman).core(),
    *(TASKS[name].core() for name in ("curves", "robust", "values")),
]
_ALL = [
    task.where(lambda case: not case.is_bounds)
    for task in TASKS.values()
    if task.name not in ("named", "slices", "units", "multiclass_labels")
]
chosen_tasks = over_tasks(_ALL if LONG else _CHOSEN)


@chosen_tasks
def test_values_by_slice(task):
    task = task.per_slice()
    data = task.data(ROWS)
    found = together(task.functions(), *data, sample_weight=WEIGHTS)
    found = {name: _slices_first(x) for name, x in found.items()}
    task.check(found, task.expected(*data, sample_weight=WEIGHTS))


@chosen_tasks
def test_replicates_by_slice(task):
    task = task.per_slice()
    data = task.data(ROWS)
    groups = np.where(data[0] == 1, -1, np.arange(ROWS))  # So a resample may miss a slice.
    counts = drawn_counts(0, ROWS, 9, groups=groups)
    table = packed(task.functions(), *data)
    found = jm.bootstrap(0, task.functions(), *table, groups=groups, n_resamples=9, method="basic")
    missed = counts[:, groups < 0].sum(axis=1) == 0
    for i in (missed.argmin(), np.flatnonzero(missed)[0]):
        replicate = {name: _slices_first(replicate_of(x, i)) for name, x in found.items()}
        expected = task.expected_in_resample(data, counts[i])
        if "total" in expected:  # A resample that misses a slice has none of it, which is a value.
            expected["total"] = np.nan_to_num(expected["total"])
        task.check(replicate, expected)


@over_tasks([only("multiclass", jm.auroc).core(), TASKS["values"].core()] if not LONG else _ALL)
def test_means_over_units(task):
    task = task.over_units()
    data = task.data(ROWS)
    task.check(together(task.functions(), *data), task.expected(*data))


def _slices_first(value):
    """A curve is a tuple of arrays, each of which has the slices on its first axis."""
    return np.stack(value, axis=1) if isinstance(value, tuple) else value
