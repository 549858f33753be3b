"""Curves and their areas against their definitions in float64."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.metrics import auc

import jaxmetrics as jm
from jaxmetrics._src.experiments.curves import INSERTION_MAX_K

ROUNDS, BATCH = 12, 8
NAN, INF = np.nan, np.inf


def top(k):
    def definition(seen, sign):
        return sign * np.sort(sign * seen)[-k:].mean()

    return partial(jm.top_k_mean_curve, k=k), definition


CURVES = {
    "top k by insertion": top(5),
    "top k by selection": top(INSERTION_MAX_K + 1),
    "regret": (
        partial(jm.simple_regret_curve, best_value=1.5),
        lambda seen, sign: (sign * (1.5 - seen)).min(),
    ),
    "hit rate": (
        partial(jm.hit_rate_curve, threshold=0.25),
        lambda seen, sign: np.mean(sign * seen >= sign * 0.25),
    ),
}
every_curve = pytest.mark.parametrize(("curve", "definition"), CURVES.values(), ids=CURVES)


def expected(definition, labels, mask, sign=1):
    so_far = [labels[: i + 1][mask[: i + 1]] for i in range(len(labels))]
    return [definition(seen, sign) if len(seen) else NAN for seen in so_far]


def experiments(runs=8):
    """Tied labels in uneven rounds, of which two are empty, padded with NaN."""
    rng = np.random.default_rng(0)
    labels = np.round(4 * rng.normal(size=(runs, ROUNDS, BATCH))) / 4
    mask = rng.random(labels.shape) < 0.7
    mask[:, [0, 4]] = False
    return np.where(mask, labels, NAN), mask


@every_curve
@pytest.mark.parametrize("sign", [1, -1])
def test_host_data_matches_the_definition(curve, definition, sign):
    for labels, mask in zip(*experiments(), strict=True):
        found = curve(labels, mask=mask, maximize=sign == 1)
        assert found.dtype == jnp.float32
        assert_allclose(found, expected(definition, labels, mask, sign), atol=1e-6)


@every_curve
def test_under_jit_and_vmap_a_bad_label_voids_only_its_own_run(curve, definition):
    labels, mask = experiments()
    wanted = np.array([expected(definition, *run) for run in zip(labels, mask, strict=True)])
    mask[3, 4, 0], wanted[3] = True, NAN
    found = jax.jit(jax.vmap(lambda x, m: curve(x, mask=m)))(labels, mask)
    assert_allclose(found, wanted, atol=1e-6)


@every_curve
def test_x64_gives_float64(curve, definition):
    labels, mask = (x[0] for x in experiments())
    with jax.enable_x64(True):
        found = curve(jnp.asarray(labels / 3), mask=mask)
    assert_allclose(found, expected(definition, labels / 3, mask), atol=1e-14)


@every_curve
def test_infinite_labels_rank(curve, definition):
    labels, mask = (x[0] for x in experiments())
    labels[1, 0], labels[-1, 0], mask[[1, -1], 0] = -INF, INF, True
    assert_allclose(curve(labels, mask=mask), expected(definition, labels, mask), atol=1e-6)


@pytest.mark.parametrize("k", [5, INSERTION_MAX_K + 1])
def test_the_gradient_reaches_the_k_best_and_no_masked_nan(k):
    labels, mask = (x[0] for x in experiments())
    labels += np.random.default_rng(1).normal(0, 0.01, labels.shape)
    gradient = jax.grad(lambda x: jm.top_k_mean_curve(x, k=k, mask=mask)[-1])(labels)
    assert_allclose(gradient, (labels >= np.sort(labels[mask])[-k]) / k, rtol=1e-6)


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_sharded_labels(axis_type):
    labels, mask = (x[0] for x in experiments())
    curve, definition = top(5)
    sharding = NamedSharding(jax.make_mesh((4,), ("d",), (axis_type,)), P(None, "d"))
    found = curve(jax.device_put(labels, sharding), mask=jax.device_put(mask, sharding))
    assert_allclose(found, expected(definition, labels, mask), atol=1e-6)


def test_seeds_spread_by_shard_map():
    labels, mask = experiments()
    curve, definition = top(2)
    mesh = jax.make_mesh((4,), ("d",), (AxisType.Auto,))
    each = jax.vmap(lambda x, m: curve(x, mask=m))
    found = jax.jit(jax.shard_map(each, mesh=mesh, in_specs=P("d"), out_specs=P("d")))(labels, mask)
    wanted = [expected(definition, *run) for run in zip(labels, mask, strict=True)]
    assert_allclose(found, wanted, atol=1e-6)


def test_one_label_a_round_and_k_beyond_them_all():
    assert_array_equal(jm.top_k_mean_curve(np.uint8([200, 100, 240]), k=10**9), [200, 150, 180])


def test_no_labels():
    assert jm.top_k_mean_curve(np.zeros((0, 3))).shape == (0,)
    assert_array_equal(jm.hit_rate_curve(np.zeros((2, 0)), 1), [NAN, NAN])


def test_the_mean_of_equal_labels_never_exceeds_them():
    values = np.linspace(0.1, 1, 50, dtype=np.float32)
    curves = jax.vmap(jm.top_k_mean_curve)(np.tile(values[:, None], (1, 10)))
    assert (curves <= values[:, None]).all()
    assert_allclose(curves[:, -1], values, rtol=1e-6)


def test_host_float64_is_compared_and_subtracted_at_full_precision():
    labels = 1e9 + np.array([1.0, 3.0, 2.0])
    assert_array_equal(jm.simple_regret_curve(labels, 1e9 + 4), [3, 1, 1])
    assert_allclose(jm.hit_rate_curve(labels, np.nextafter(1e9 + 2, INF)), [0, 1 / 2, 1 / 3])
    assert jm.trapezoid_auc([1, 1, 3], x=1e9 + np.arange(3)) == 3
    assert jm.normalized_auc([0, 1e-60, 1e-60], 1e-60) == 0.75


@pytest.mark.parametrize("array", [np.array, jnp.array])
def test_a_float32_label_meets_the_same_number_in_python(array):
    labels = array([0.7, 0.7, 0.7], np.float32)
    assert_array_equal(jm.hit_rate_curve(labels, 0.7), 1)
    assert_array_equal(jm.simple_regret_curve(labels, 0.7), 0)


def test_traced_references_with_host_labels():
    labels, references = [1.0, 3.0, 2.0], jnp.array([2.0, 4.0, NAN, INF, 0.0, -1.0])

    def last(reference):
        curves = jm.hit_rate_curve(labels, reference), jm.simple_regret_curve(labels, reference)
        return *(curve[-1] for curve in curves), jm.normalized_auc(labels, reference)

    hits, regret, area = jax.jit(jax.vmap(last))(references)
    assert_allclose(hits, [2 / 3, 0, NAN, NAN, 1, 1])
    assert_allclose(regret, [-1, 1, NAN, NAN, -3, -4])
    assert_allclose(area, [1, 2.25 / 4, NAN, NAN, NAN, NAN])


@pytest.mark.parametrize("points", [2, 3, 100, 256])
def test_areas_match_scikit_learn(points):
    rng = np.random.default_rng(points)
    y, x = rng.random(points), np.sort(np.round(rng.random(points), 2))
    even = auc(np.linspace(0, 1, points), y)
    assert_allclose(jm.trapezoid_auc(y), even, rtol=1e-6)
    assert_allclose(jm.normalized_auc(y[:, None], 2), even / 2, rtol=1e-6)
    for order in (x, x[::-1]):
        assert_allclose(jm.trapezoid_auc(y, x=order), auc(order, y), rtol=1e-6)


def test_the_area_is_clipped_and_not_the_curve():
    curves = jnp.array([[[0, 1.2], [-0.2, 1]], [[2, 3], [-2, 1]], [[NAN, 1], [INF, 1]]])
    found = jax.vmap(jax.vmap(partial(jm.normalized_auc, best_value=1)))(curves)
    assert_allclose(found, [[0.6, 0.4], [1, 0], [NAN, NAN]], rtol=1e-6)


def test_x_that_turns_back_is_nan_on_the_device():
    x = jnp.array([[0, 1, 3], [3, 1, 0], [0, 3, 1]], jnp.uint8)
    assert_array_equal(jax.vmap(lambda x: jm.trapezoid_auc([1, 1, 1], x=x))(x), [3, 3, NAN])


def test_the_gradient_of_an_area_is_the_trapezoid_weights():
    assert_array_equal(jax.grad(jm.trapezoid_auc)(jnp.ones(3)), [0.25, 0.5, 0.25])


GRID = np.ones((2, 2))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: jm.top_k_mean_curve([[1, 2], [NAN, 3]]), r"labels.ravel\(\) has a miss.*row 2"),
        (lambda: jm.top_k_mean_curve([[1, None]]), "labels.* missing"),
        (lambda: jm.top_k_mean_curve(np.ma.masked_equal([[1, 2]], 2)), "labels.* missing"),
        (lambda: jm.top_k_mean_curve([[1, 2], [3]]), "labels is not rectangular"),
        (lambda: jm.top_k_mean_curve([["a"]]), "labels.* strings"),
        (lambda: jm.top_k_mean_curve([1e60]), "labels.* too large"),
        (lambda: jm.top_k_mean_curve(np.ones((2, 2, 2))), "vmap"),
        (lambda: jm.top_k_mean_curve(GRID, k=0), "k must"),
        (lambda: jm.top_k_mean_curve(GRID, k=1.5), "k must"),
        (lambda: jm.top_k_mean_curve(GRID, maximize="min"), "maximize must"),
        (lambda: jm.top_k_mean_curve(GRID, mask=[True, False]), "mask has shape"),
        (lambda: jm.top_k_mean_curve(GRID, mask=GRID / 2), "mask has a value other"),
        (lambda: jm.top_k_mean_curve([1, 2], mask=[True, None]), "mask has a missing"),
        (lambda: jm.simple_regret_curve(GRID, NAN), "best_value must"),
        (lambda: jm.hit_rate_curve(GRID, [1, 2]), "threshold must be one"),
        (lambda: jm.trapezoid_auc([1.0]), "at least 2 points"),
        (lambda: jm.trapezoid_auc(GRID), "vmap"),
        (lambda: jm.trapezoid_auc([1, INF]), "y has an infinite"),
        (lambda: jm.trapezoid_auc([1, 2], x=[1, 2, 3]), "x has 3 rows"),
        (lambda: jm.trapezoid_auc([1, 2, 3], x=[1, 3, 2]), "x has a change of direction"),
        (lambda: jm.normalized_auc([1, NAN], 1), "curve has a missing"),
        (lambda: jm.normalized_auc([1, 2], 0), "best_value must be strictly positive"),
    ],
)
def test_bad_host_input_is_refused(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_positions_keep_every_digit():
    nanoseconds = 1_700_000_000_123_456_789 + np.array([0, 4000])
    assert jm.trapezoid_auc([1, 1], x=nanoseconds) == 4000
