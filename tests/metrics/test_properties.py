"""Properties of every metric. Host rows are padded alike, so all examples share their programs."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from scipy import stats

import jaxmetrics as jm
from tests.helpers.breadth import LONG, every_task, sampled
from tests.helpers.catalogue import TASKS
from tests.helpers.together import together

_WEIGHTS = st.sampled_from([0.0, 0.1, 0.3, 1.0, 1.0, 2.5, 70.0])
_COUNTS = st.integers(0, 4)


@st.composite
def rows_of(draw, task, weights=_WEIGHTS):
    """Each argument picks its own rows from a pool, so classes go missing and columns go flat."""
    rows, pool = draw(st.integers(1, 30)), draw(st.sampled_from([2, 4, 40]))
    picks = arrays(int, rows, elements=st.integers(0, pool - 1))
    data = [x[draw(picks)] for x in task.data(pool, seed=draw(st.integers(0, 1000)))]
    sample_weight = draw(arrays(float, rows, elements=weights))
    sample_weight[0] = sample_weight[0] or 1
    return data, sample_weight


def assert_same(actual, expected):
    for name in expected:
        np.testing.assert_allclose(actual[name], expected[name], 2e-5, 2e-6, err_msg=name)


@every_task
@given(st.data())
def test_matches_the_oracle(task, drawing):
    data, weights = drawing.draw(rows_of(task))
    actual = together(task.functions(), *data, sample_weight=weights)
    task.check(actual, task.expected(*data, sample_weight=weights))


@every_task
@given(st.data())
def test_a_mask_is_deletion(task, drawing):
    data, weights = drawing.draw(rows_of(task))
    mask = drawing.draw(arrays(bool, len(weights)))
    mask[0] |= not LONG  # Data with no rows at all needs a program of its own.
    spoiled = [x.copy() for x in (*data, weights)]
    for x in spoiled:
        x[~mask] = np.nan if x.dtype.kind == "f" else -100
    assert_same(
        together(task.functions(), *spoiled[:-1], sample_weight=spoiled[-1], mask=mask),
        together(task.functions(), *(x[mask] for x in data), sample_weight=weights[mask]),
    )


@every_task
@given(st.data())
def test_an_integer_weight_is_repetition(task, drawing):
    data, weights = drawing.draw(rows_of(task, _COUNTS))
    repeated = [np.repeat(x, weights.astype(int), axis=0) for x in data]
    assert_same(
        together(task.functions(), *data, sample_weight=weights),
        together(task.functions(), *repeated, sample_weight=np.ones(len(repeated[0]))),
    )


@sampled(*(TASKS[name] for name in ("binary", "regression", "robust", "survival", "units")))
@given(st.data())
def test_row_order_does_not_matter(task, drawing):
    """For those that sort. The rows that every task matches its oracle on are in any order too."""
    data, weights = drawing.draw(rows_of(task))
    order = drawing.draw(st.permutations(range(len(weights))))
    assert_same(
        together(task.functions(), *(x[order] for x in data), sample_weight=weights[order]),
        together(task.functions(), *data, sample_weight=weights),
    )


@every_task
@pytest.mark.parametrize("unit", [2.0**-90, 2.0**70])
def test_the_unit_of_the_weights_does_not_matter(task, unit):
    data, weights = task.data(), np.random.default_rng(0).random(64)
    actual = together(task.functions(), *data, sample_weight=weights * unit)
    for name in actual.keys() & {"confusion_matrix", "total"}:
        actual[name] /= unit
    task.check(actual, task.expected(*data, sample_weight=weights))


@every_task
def test_no_rows_give_nan(task):
    data = task.data(3)
    for nothing in (
        together(task.functions(), *data, sample_weight=np.zeros(3)),
        together(task.functions(), *data, sample_weight=np.ones(3), mask=np.zeros(3, bool)),
    ):
        assert all(np.isnan(x).all() for x in jax.tree.leaves(nothing))


@pytest.mark.parametrize("name", ["binary", "multilabel", "regression", "multioutput"])
@given(st.data(), st.sampled_from([np.exp, lambda x: 1 + 1e-12 * x, lambda x: 1e-200 * (x - 3)]))
def test_ranks_ignore_a_rising_transform(name, drawing, rising):
    task = TASKS[name].core().where(lambda case: case.needs_buffer)
    (truth, scores), weights = drawing.draw(rows_of(task))
    assert_same(
        together(task.functions(), truth, rising(scores), sample_weight=weights),
        together(task.functions(), truth, scores, sample_weight=weights),
    )


@pytest.mark.parametrize("dtype", ["float32", "float64", "int32", "uint32", "int64", "uint64"])
@given(st.data())
def test_any_scores_rank_exactly(dtype, drawing):
    """Without weights, so that this is the path that sorts keys alone."""
    extra = [np.inf, -np.inf, 0.0, -0.0] if "float" in dtype else [*_limits(dtype), 0]
    pool = drawing.draw(
        arrays(dtype, 8, elements={"allow_nan": False} if "float" in dtype else None)
    )
    pool = np.concatenate([pool, np.array(extra, dtype)])
    scores = pool[drawing.draw(arrays(int, 24, elements=st.integers(0, len(pool) - 1)))]
    truth, mask = (drawing.draw(arrays(bool, 24, fill=st.nothing())) for _ in range(2))
    mask[0] = True
    task = TASKS["binary"].where(lambda case: case.needs_buffer)
    expected = task.expected(truth.astype(int), stats.rankdata(scores), mask=mask)
    task.check(together(task.functions(), truth, scores, mask=mask), expected)
    if scores.itemsize == 4:
        task.check(together(task.functions(), truth, jnp.asarray(scores), mask=mask), expected)


def _limits(dtype):
    return np.iinfo(dtype).min, np.iinfo(dtype).max


@given(st.data(), st.integers(-90, 90), st.sampled_from([0, 1e5, 1e9 / 3, 1e15 / 3]))
def test_regression_survives_any_unit_and_offset(drawing, exponent, offset):
    task = TASKS["regression"]
    data, weights = drawing.draw(rows_of(task))
    unit = 2.0 ** min(exponent, 55)
    moved = [(x + offset) * unit for x in data]
    actual = together(task.functions(), *moved, sample_weight=weights)
    expected = task.expected(*(x / unit - offset for x in moved), sample_weight=weights)
    for case in task.cases:
        power = {jm.mse: 2, jm.rmse: 1, jm.mae: 1}.get(case.metric, 0)
        if unit**power > 1e-30:
            case.check(np.asarray(actual[case.name], float) / unit**power, expected[case.name])


@given(arrays(float, 40, elements=st.floats(-200, 200)), arrays(bool, 40), st.booleans())
def test_binned_bounds_hold(logits, truth, from_logits):
    scores = logits if from_logits else 1 / (1 + np.exp(-logits))
    truth[:2] = True, False
    estimate, low, high = partial(jm.binned_auroc, from_logits=from_logits)(truth, scores)
    assert low <= jm.auroc(truth, scores) <= high
    assert low <= estimate <= high
