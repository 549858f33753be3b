"""Metrics on JAX arrays: in either precision, under transformations, and on meshes."""

import contextlib
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import jaxmetrics as jm
from tests.helpers.breadth import LONG, over_tasks, sampled
from tests.helpers.catalogue import SMOOTH, TASKS
from tests.helpers.together import together

pytestmark = pytest.mark.plumbing

ROWS = 44
WEIGHTS = np.random.default_rng(0).integers(0, 12, ROWS) / 4
MASK = np.arange(ROWS) % 7 != 2


def padded(task, seed=0):
    """The task's data, with rubbish in the masked rows."""
    data = task.data(ROWS, seed)
    for x in data:
        x[~MASK] = np.nan if x.dtype.kind == "f" else -100
    return data


@contextlib.contextmanager
def strict(x64=False):
    promotion = jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise")
    with jax.enable_x64(x64), promotion[0], promotion[1]:
        yield


@sampled("binary", "pair_logits", "multiclass_logits", "regression", "value_columns")
@pytest.mark.parametrize("place", [jnp.asarray, np.asarray] if LONG else [jnp.asarray])
def test_x64_gives_float64_precision(task, place):
    data = padded(task)
    with strict(x64=True):
        actual = together(task.functions(), *map(place, data), mask=place(MASK))
    assert {x.dtype for x in jax.tree.leaves(actual)} == {np.dtype("float64")}
    task.check(actual, task.expected(*data, mask=MASK), 1e-11)


@sampled(
    "binary_logits",
    "multiclass",
    "multilabel",
    "multioutput",
    "values",
    "own",
    "named",
    "tokens",
    "curves",
    "robust",
    "retrieval",
    "slices",
    "units",
)
def test_jit_scan_and_vmap_match_the_oracle_and_bad_values_give_nan(task):
    sets = [[*padded(task, seed), WEIGHTS.copy()] for seed in range(4)]
    sets[2][-1][0] = -1
    sets[3][-2][0] = np.nan if sets[3][-2].dtype.kind == "f" else 99

    def metrics(*data):
        return together(task.functions(), *data[:-1], sample_weight=data[-1], mask=MASK)

    def scanned(*stacked):
        return jax.lax.scan(lambda _, x: (None, jax.vmap(metrics)(*x)), None, stacked)[1]

    with strict():
        stacked = [np.stack(x).reshape(2, 2, *x[0].shape) for x in zip(*sets, strict=True)]
        results = jax.device_get(jax.jit(scanned)(*stacked))
    for i in range(2):
        expected = task.expected(*sets[i][:-1], sample_weight=WEIGHTS, mask=MASK)
        task.check(jax.tree.map(lambda x, i=i: x[0, i], results), expected)
    assert all(x.dtype == "float32" and np.isnan(x[1]).all() for x in jax.tree.leaves(results))


@over_tasks(
    smooth
    for name in (TASKS if LONG else ["binary", "multiclass_logits", "multioutput", "values"])
    if (smooth := TASKS[name].core().where(lambda case: case.metric in SMOOTH)).cases
)
def test_gradients_match_differences_and_skip_masked_rows(task):
    *truth, x = padded(task)
    rows = {"sample_weight": WEIGHTS, "mask": MASK}
    with strict():
        of_x = jax.jacrev(lambda x: together(task.functions(), *truth, x, **rows))
        gradients = jax.device_get(jax.jit(of_x)(x))
    step = 1e-6 * np.random.default_rng(0).normal(size=x.shape)
    if task.name in ("pair", "multiclass"):
        step -= step.mean(axis=1, keepdims=True)
    step[x == truth[0] if truth and x.shape == truth[0].shape else False] = 0  # The kink of MAE.
    above, below = (task.expected(*truth, x + sign * step, **rows) for sign in (1, -1))
    for name, gradient in gradients.items():
        slope = np.tensordot(gradient, step, x.ndim)
        np.testing.assert_allclose(slope, (above[name] - below[name]) / 2, 1e-3, err_msg=name)
        assert not np.compress(~MASK, gradient, axis=-x.ndim).any()


@pytest.mark.parametrize(
    ("metric", "truth", "x"),
    [
        (jm.rmse, [1.0, 2.0], [1.0, 2.0]),
        (jm.log_loss, [1, 0], [0.0, 0.0]),
        (partial(jm.log_loss, from_logits=True), [0], [[200.0, -200.0, -np.inf]]),
    ],
)
def test_gradients_are_finite_at_the_edges(metric, truth, x):
    assert np.isfinite(jax.jit(jax.grad(partial(metric, truth)))(np.array(x))).all()


@sampled("binary", "multiclass_labels", "regression")
@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit], ids=str)
@pytest.mark.slow
def test_sharded_rows(task, axis_type):
    if not LONG:  # One metric for each kind of summary.
        kinds = (jm.mcc, jm.auroc, jm.calibration_error, jm.r2, jm.spearman)
        task = task.where(lambda case: case.metric in kinds)
    mesh = jax.make_mesh((4,), ("rows",), axis_types=(axis_type,))
    data = padded(task)
    *sharded, mask = jax.device_put((*data, MASK), NamedSharding(mesh, PartitionSpec("rows")))
    expected = task.expected(*data, mask=MASK)
    task.check(together(task.functions(), *sharded, mask=mask), expected)
    if LONG or task.name == "binary":
        with jax.set_mesh(mesh):
            weighted = jax.jit(partial(together, task.functions(), sample_weight=WEIGHTS))
            actual = weighted(*sharded, mask=mask)
        task.check(actual, task.expected(*data, sample_weight=WEIGHTS, mask=MASK))


@sampled("values")
def test_each_shard_inside_shard_map(task):
    mesh, data, rows = jax.make_mesh((4,), ("rows",)), task.data(ROWS), PartitionSpec("rows")

    @partial(jax.shard_map, mesh=mesh, in_specs=rows, out_specs=rows)
    def by_shard(*data):
        return jax.tree.map(lambda x: x[None], together(task.functions(), *data))

    results = jax.device_get(jax.jit(by_shard)(*jax.device_put(data, NamedSharding(mesh, rows))))
    expected = task.expected(*(x[: ROWS // 4] for x in data))
    task.check(jax.tree.map(lambda x: x[0], results), expected)


def test_a_traced_threshold_sweeps():
    truth, scores = TASKS["binary"].data(ROWS)
    thresholds = np.array([0.25, 0.5, np.nan])
    swept = jax.vmap(lambda t: jm.recall(truth, scores, threshold=t))(jnp.asarray(thresholds))
    expected = [np.mean(scores[truth == 1] > t) for t in thresholds[:2]]
    np.testing.assert_allclose(swept, [*expected, np.nan], 1e-6)


def test_jax_arrays_stay_on_the_device():
    truth, scores = map(jnp.asarray, TASKS["binary"].data(ROWS))
    with jax.transfer_guard_device_to_host("disallow"):
        value = jm.auroc(truth, scores)
    assert 0.5 < value < 1
    assert "callback" not in str(jax.make_jaxpr(jm.auroc)(truth, scores))
