"""An accumulator's pickle names nothing private, and so lasts.

`python -m tests.streaming.test_pickles` records one in `tests/checkpoints`. A new version of the
format adds a file there, and the old ones stay.
"""

import copy
import io
import operator
import pickle
from functools import partial
from pathlib import Path

import jax
import numpy as np
import pytest

import jaxmetrics as jm
from tests.released import record, record_studies, record_tables
from tests.released.record_studies import TABLE

pytestmark = pytest.mark.plumbing

STORED = Path(__file__).parents[1] / "checkpoints" / "version_1.pickle"
BATCH = TABLE | {"step": 7.0, "aux": {"pi": TABLE["p"], "v": {"l2": TABLE["q"]}}}
ERROR = jm.define_metric("error", operator.sub, abs, bounds=(0, 9), higher_is_better=False)
EVERY_KIND = {
    "f1": partial(jm.on(jm.f1, "y", "p", sample_weight="w"), threshold=np.float32(0.25)),
    "step": jm.on(jm.maximum, "step"),
    "aux": jm.on(partial(jm.quantile, q=[0.5, 0.9]), "aux", mask="y"),
    "columns": jm.on(jm.total, ["p", "q"]),
    "sites": jm.per(jm.on(ERROR, "p", "q"), "site", {"west": 2, "north": 0}),
    "users": jm.mean_over(jm.on(jm.mean, "q"), "name", weight="user"),
    "gap": jm.on(jm.derive("gap", operator.sub, jm.rmse, jm.mae, bounds=(0, 9)), "p", "q"),
}


def of_every_kind():
    options = {"capacity": 2 * len(TABLE["y"]), "n_resamples": 3, "key": 5}
    return jm.Accumulator.create(EVERY_KIND, BATCH, **options).update(BATCH)


class PublicOnly(pickle.Unpickler):
    """Besides the class it finds only NumPy's arrays, and the functions that this file passes."""

    def find_class(self, module, name):
        is_callers = module in ("_operator", "builtins") and name in ("sub", "abs")
        is_public = (module, name) == ("jaxmetrics", "Accumulator")
        assert is_public or is_callers or module.split(".")[0] == "numpy", (module, name)
        return super().find_class(module, name)


def reopened(acc):
    pickled = pickle.dumps(acc)
    assert b"_src" not in pickled
    return PublicOnly(io.BytesIO(pickled)).load()


def assert_same(actual, expected):
    """Equal structures hold equal plans, so both go on alike."""
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    jax.tree.map(partial(np.testing.assert_array_equal, strict=True), actual, expected)


def test_every_kind_of_metric_comes_back_from_public_names():
    acc = of_every_kind()
    assert_same(reopened(acc), acc)
    assert {"aux/v/l2/0.9", "sites/west", "columns/1"} <= reopened(acc).scalars().keys()


def test_a_stored_pickle_goes_on_as_one_made_now():
    stored, now = (x.update(BATCH) for x in (pickle.loads(STORED.read_bytes()), of_every_kind()))
    assert jax.tree.structure(stored) == jax.tree.structure(now)
    jax.tree.map(partial(np.testing.assert_allclose, rtol=1e-5, atol=1e-4), stored, now)
    assert stored.scalars() == pytest.approx(now.scalars(), 1e-5)


@pytest.mark.parametrize(
    ("program", "name"),
    [(record, "multiclass"), (record_tables, "cells"), (record_studies, "grouped tokens")],
)
def test_every_format_of_state_comes_back(program, name):
    acc = program.halfway(name)
    assert_same(reopened(acc), acc)


def test_a_stack_in_float64_opens_whole_without_x64():
    with jax.enable_x64(True):
        new = jm.Accumulator.create(jm.mean, [0.0], axis_name="data")
        stack = jax.vmap(new.update)(np.array([[0.1], [1e-300]]))
    opened = reopened(stack)
    with jax.enable_x64(True):
        assert_same(opened, stack)


def test_a_copy_needs_no_function_that_can_be_pickled_and_does_not_read_it_again():
    factor = [2.0]
    acc = jm.Accumulator.create(jm.define_metric("scaled", lambda x: factor[0] * x), [0.0])
    factor[0] = 5.0
    for copied in (copy.copy(acc), copy.deepcopy(acc)):
        assert copied.update([3.0]).scalars() == {"scaled": 6}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 2}, "another format.*upgrade"),
        ({"metrics": {"mode": (("metric", "mode"), {})}}, "unknown metric.*upgrade"),
        ({"arrays": {}}, "differs in the arrays"),
    ],
)
def test_a_pickle_that_cannot_be_read_says_why(change, message):
    stored = jm.Accumulator.create(jm.mean, [0.0]).__getstate__()
    with pytest.raises(ValueError, match=message):
        object.__new__(jm.Accumulator).__setstate__(stored | change)


if __name__ == "__main__":
    STORED.write_bytes(pickle.dumps(of_every_kind(), protocol=4))
