"""A function of this package's results and accumulators can be exported, stored and loaded."""

import pickle
import subprocess
import sys
from functools import partial

import jax
import numpy as np
import pytest

import jaxmetrics as jm
from tests.helpers.catalogue import TASKS
from tests.helpers.together import ARGUMENTS, packed

pytestmark = pytest.mark.plumbing

TRUTH, SCORES = np.arange(16, dtype=np.int32) % 2, np.linspace(0.1, 0.9, 16, dtype=np.float32)
FEW = {"n_resamples": 9, "method": "percentile"}


def loaded(function, *arguments):
    return jax.export.deserialize(jax.export.export(jax.jit(function))(*arguments).serialize())


def results(truth, scores):
    board = jm.compare(0, jm.mse, truth, {"a": scores, 7: scores[::-1]}, **FEW)
    curves = jm.binned_auroc(truth, scores), jm.calibration_curve(truth, scores)
    return board, board.ranks, jm.delong(truth, scores), curves


def test_results_come_back_with_their_names_and_values():
    expected = jax.jit(results)(TRUTH, SCORES)
    actual = loaded(results, TRUTH, SCORES).call(TRUTH, SCORES)
    jax.tree.map(np.testing.assert_array_equal, actual, expected)
    assert str(actual[0]) == str(expected[0])


def test_a_benchmark_passes_through():
    table = {"x": SCORES, "model": TRUTH, "task": np.arange(16) // 8, "run": np.arange(16) // 2}
    board = jm.benchmark(0, jm.mean, table, "x", model="model", task="task", run="run")
    assert str(loaded(lambda x: x, board).call(board)) == str(board)


def test_an_exported_update_takes_an_accumulator_in_another_process():
    metrics = [jm.auroc, jm.r2, partial(jm.f1, threshold=0.4)]
    new = jm.Accumulator.create(metrics, TRUTH, SCORES, capacity=32, n_resamples=9, key=0)
    update = jax.export.export(jax.jit(jm.Accumulator.update))(new, TRUTH, SCORES)
    script = """
import pickle, sys, jax, jaxmetrics
stored, acc, *batch = pickle.load(sys.stdin.buffer)
update = jax.export.deserialize(stored)
print(update.call(update.call(acc, *batch), *batch).scalars())
"""
    given = pickle.dumps((update.serialize(), jax.device_get(new), TRUTH, SCORES))
    printed = subprocess.check_output([sys.executable, "-c", script], input=given)
    assert printed.decode().strip() == str(
        new.update(TRUTH, SCORES).update(TRUTH, SCORES).scalars()
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["binary", "multiclass_logits", "curves", "regression", "robust", "retrieval", "values"]
)
def test_every_metric_s_state_and_buffer_can_be_stored(name):
    """Under `mean_over`, an accumulator keeps each row in the form that its metric reads."""
    task = TASKS[name].core()
    data = task.data(4)
    entries = ARGUMENTS[: len(data)]
    metrics = {name: jm.on(f, *entries) for name, f in task.functions().items()}
    metrics |= {f"{name} by id": jm.mean_over(f, "ids") for name, f in metrics.items()}
    table = packed(metrics, np.arange(4), *data)
    create = partial(jm.Accumulator.create, metrics, *table, capacity=4, n_resamples=2, key=0)
    shapes = jax.eval_shape(create)
    assert loaded(lambda x: x, shapes).out_tree == jax.tree.structure(shapes)


def test_a_metric_that_cannot_be_pickled_is_explained():
    acc = jm.Accumulator.create(jm.define_metric("twice", lambda x: 2 * x), SCORES)
    with pytest.raises(ValueError, match=r"cannot be pickled.*top of a module"):
        loaded(lambda x: x, acc)
