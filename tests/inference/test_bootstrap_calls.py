"""How `bootstrap` can be called, what leaves its resamples alone, and what it refuses."""

import dataclasses
import functools
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType

import jaxmetrics as jm
from jaxmetrics._src.core import backends
from tests.helpers.catalogue import TASKS
from tests.helpers.resamples import compilations, counts

pytestmark = pytest.mark.plumbing

Y, SCORE = TASKS["binary"].data(100)
bootstrap = functools.partial(jm.bootstrap, n_resamples=101, method="percentile")


@pytest.fixture(scope="module")
def plain():
    return bootstrap(1, jm.auroc, Y, SCORE)


def assert_same(found, expected):
    for field in ("estimate", "low", "high", "replicates"):
        np.testing.assert_allclose(getattr(found, field), getattr(expected, field), rtol=2e-6)


@pytest.mark.parametrize("options", [{"batch": 1}, {"batch": 7, "progress": True}], ids=str)
def test_the_schedule_changes_no_resample(plain, options):
    assert_same(bootstrap(1, jm.auroc, Y, SCORE, **options), plain)


def test_threads_share_the_steps_of_a_progress_bar(plain, capsys, monkeypatch):
    monkeypatch.setattr(backends, "budget", lambda: backends.Budget(500, 10**6, 50_000, threads=3))
    assert_same(bootstrap(1, jm.auroc, Y, SCORE, progress=True), plain)
    assert "101/101" in capsys.readouterr().err


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_a_mesh_changes_no_resample(plain, kind):
    mesh = jax.make_mesh((2, 2), ("a", "b"), (kind, kind), devices=jax.devices("cpu"))
    assert_same(bootstrap(1, jm.auroc, Y, SCORE, mesh=mesh), plain)
    sharded = jax.device_put((Y, SCORE), jax.NamedSharding(mesh, jax.P(("a", "b"))))
    assert_same(bootstrap(1, jm.auroc, *sharded), plain)
    with jax.set_mesh(mesh):
        assert_same(bootstrap(1, jm.auroc, *sharded, mesh=mesh), plain)


def test_under_jit_and_vmap(plain):
    keys = jnp.stack([jax.random.key(1), jax.random.key(2)])
    both = jax.jit(jax.vmap(lambda key, y: bootstrap(key, jm.auroc, y, SCORE), (0, None)))(keys, Y)
    assert_same(jax.tree.map(lambda x: x[0], both), plain)
    assert abs(np.corrcoef(both.replicates)[0, 1]) < 0.3


def test_a_mask_is_deletion(plain):
    mask = np.arange(125) % 5 > 0
    y, score = np.full(125, 9), np.full(125, np.nan)
    y[mask], score[mask] = Y, SCORE
    assert_same(bootstrap(1, jm.auroc, y, score, mask=mask), plain)


def test_fewer_replicates_are_the_first_of_more(plain):
    fewer = bootstrap(1, jm.auroc, Y, SCORE, n_resamples=1)
    assert fewer.replicates == pytest.approx(plain.replicates[:1])
    assert np.isnan(fewer.std_error)


def test_results_keep_the_caller_s_order_and_share_resamples():
    def error_rate(y, score):
        return jnp.mean(y != (score > 0.5))

    def hit_rate(y, score, sample_weight):
        return jnp.average(y == (score > 0.5), weights=sample_weight)

    metrics = [hit_rate, jm.mcc, error_rate, jm.accuracy]
    result = jax.jit(lambda *data: bootstrap(0, metrics, *data, method="auto"))(Y, SCORE)
    assert list(result) == ["hit_rate", "mcc", "error_rate", "accuracy"]
    assert [x.method for x in result.values()] == ["percentile", "expanded"] * 2
    np.testing.assert_allclose(result["hit_rate"].replicates, result["accuracy"].replicates, 1e-6)
    np.testing.assert_allclose(
        1 - result["error_rate"].replicates, result["accuracy"].replicates, 1e-6
    )


def test_bca_of_an_own_function_survives_another_s_nan_gradient():
    def average(x, sample_weight):
        return jnp.average(x, weights=sample_weight)

    def kinked(x, sample_weight):
        return jnp.sqrt(jnp.abs(sample_weight[0] - 1))

    result = bootstrap(0, [kinked, average, jm.mean], SCORE**8, method="bca")
    np.testing.assert_allclose(result["average"].high, result["mean"].high, rtol=1e-4)
    assert np.isfinite(result["kinked"].high)


def test_drawn_rows_come_in_random_order_and_with_their_shape():
    images = np.arange(10.0).reshape(10, 1, 1) + np.zeros((10, 2, 3))
    drawn = bootstrap(0, lambda x: x[:, 1, 2], images, n_resamples=2000).replicates
    np.testing.assert_allclose(drawn.mean(axis=0), 4.5, atol=0.25)


def scaled_mean(x, *, factor, shift=0.0):
    return x.mean() * factor + shift


def test_a_second_call_compiles_nothing():
    def call(rows, threshold, factor):
        f1 = functools.partial(jm.f1, threshold=threshold)
        own = functools.partial(scaled_mean, factor=np.array(factor), shift=1.0)
        bootstrap(rows, {"f1": f1}, Y[:rows], SCORE[:rows])
        return bootstrap(0, own, SCORE).estimate

    with compilations() as first:
        call(100, 0.3, 1.0)
    with compilations() as second:
        assert call(99, 0.6, 2.0) == pytest.approx(2 * SCORE.mean() + 1)
    assert first
    assert not second


def test_a_function_sees_the_values_that_it_reads_now():
    def shifted_mean(x):
        return x.mean() + number + (jnp.zeros(2) + host).sum() + device.sum()

    def shift():
        return round(float(bootstrap(0, shifted_mean, SCORE).estimate - SCORE.mean()), 3)

    number, host, device = 0.0, np.zeros(2), jnp.zeros(2)
    assert shift() == 0
    number = 1.0
    assert shift() == 1
    host = np.ones(2)
    assert shift() == 3
    device = jnp.ones(2)
    assert shift() == 5
    with compilations() as again:
        shift()
    assert not again


def test_a_function_is_not_given_zeros_for_masked_rows():
    def relative(y, guess, sample_weight):
        return jnp.average(guess / y, weights=sample_weight)

    y, guess = np.array([[5, 1, 2, 4, 8], [5, 2, 2, 3, 7]], float)
    masked = bootstrap(0, relative, y, guess, mask=y != 5)
    assert_same(masked, bootstrap(0, relative, y[1:], guess[1:]))


def test_an_unhashable_function_is_never_stale():
    @dataclasses.dataclass
    class Scaled:
        factor: float

        def __call__(self, x):
            return x.mean() * self.factor

    function = Scaled(1.0)
    before = bootstrap(0, function, SCORE).estimate
    function.factor = 2.0
    assert bootstrap(0, function, SCORE).estimate == 2 * before


def test_a_bad_value_on_the_device_voids_only_its_metrics():
    result = bootstrap(0, [jm.auroc, jm.accuracy], Y, jnp.array(SCORE).at[3].set(2.0))
    assert np.isfinite(result["auroc"].low)
    assert np.isnan([result["accuracy"].estimate, result["accuracy"].low]).all()
    assert np.isnan(result["accuracy"].replicates).all()


def test_no_rows_give_nan():
    assert np.isnan(bootstrap(0, jm.auroc, Y, SCORE, mask=np.zeros(100, bool)).high)
    assert np.isnan(bootstrap(0, jm.auroc, [], []).high)


def test_threads_agree_and_leave_x64_alone(plain):
    def work(i):
        report = jm.bootstrap_evaluate(SCORE, Y, "class") if i % 2 else None
        return report, bootstrap(1, jm.auroc, Y, SCORE), jax.config.jax_enable_x64

    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(work, range(8)))
    assert all(report == results[1][0] for report, _, _ in results[1::2])
    for _, found, x64 in results:
        assert not x64
        np.testing.assert_array_equal(found.replicates, plain.replicates, strict=True)


@pytest.mark.parametrize(
    ("metrics", "options", "message"),
    [
        (jm.auroc, {"n_resamples": 0}, "n_resamples must"),
        (jm.auroc, {"n_resamples": 10**12}, "n_resamples must"),
        (jm.auroc, {"n_resamples": 99.5}, "n_resamples must"),
        (jm.auroc, {"confidence_level": 95}, "confidence_level=0.95"),
        (jm.auroc, {"method": "BCA"}, "method must"),
        (jm.auroc, {"batch": 0}, "batch must"),
        (jm.auroc, {"mesh": 4}, "mesh must"),
        (jm.auroc, {"sample_weight": -np.ones(100)}, "negative weight"),
        (jm.auroc, {"mask": np.ones(9, bool)}, "mask has 9 rows"),
        ("auroc", {}, "must be a function"),
        ([], {}, "metrics is empty"),
        ([jm.f1, functools.partial(jm.f1, average="macro")], {}, "both named 'f1'"),
        ([jm.f1, jm.mean], {}, "take the same data"),
        (functools.partial(jm.f1, mask=Y > 0), {}, "bound in a partial"),
        (functools.partial(counts, sample_weight=Y), {}, "bound in a partial"),
        (jnp.vdot, {"mask": Y > 0}, "drawn rows.*mask="),
        (jnp.vdot, {"groups": Y}, "drawn rows.*groups="),
        (jnp.vdot, {"sample_weight": Y}, "drawn rows.*sample_weight="),
        (jnp.vdot, {"method": "bca"}, "drawn rows.*bca"),
        (lambda y, score: 1j * y.mean(), {}, "one real array"),
        (lambda y, score: np.median(score), {}, "cannot run under jax.jit"),
        (lambda y, score: score[y > 0].mean(), {}, "cannot run under jax.jit"),
        (counts, {"n_resamples": 10**7}, "replicates would hold"),
    ],
)
def test_refusals(metrics, options, message):
    with pytest.raises(ValueError, match=message):
        bootstrap(0, metrics, Y, SCORE, **options)


def test_refusals_of_keys_data_and_progress():
    with pytest.raises(ValueError, match="key must be"):
        bootstrap(jm.auroc, Y, SCORE)
    with pytest.raises(ValueError, match=r"key must be.*vmap"):
        bootstrap(jax.random.split(jax.random.key(0)), jm.auroc, Y, SCORE)
    with pytest.raises(ValueError, match="No data"):
        bootstrap(0, jm.auroc)
    with pytest.raises(ValueError, match=r"data\[0\] has a missing value"):
        bootstrap(0, jm.define_metric("size", jnp.abs), [1.0, np.nan])
    with pytest.raises(ValueError, match="too large for int32"):
        bootstrap(0, jnp.mean, [1, 2**40])
    with pytest.raises(ValueError, match="progress=True"):
        jax.jit(lambda key: bootstrap(key, jm.auroc, Y, SCORE, progress=True))(0)


def halved_below_one(x):
    return jax.lax.while_loop(lambda x: x > 1, lambda x: x / 2, x)


def on_the_host(x):
    return jax.pure_callback(np.sqrt, x, x, vmap_method="expand_dims")


@pytest.mark.plumbing
@pytest.mark.parametrize("step", [halved_below_one, on_the_host])
def test_a_function_with_no_derivative_is_told_which_method_needs_none(step):
    def weighted(x, sample_weight):
        return step(x @ sample_weight)

    values, derived = np.arange(8.0), jm.derive("stepped", step, jm.mean)
    for call in (
        lambda: jm.bootstrap(0, weighted, values, method="bca", n_resamples=9),
        lambda: jm.bootstrap(0, derived, values, n_resamples=9),
        lambda: jm.influence(weighted, values),
    ):
        with pytest.raises(ValueError, match=r'cannot differentiate.*method="percentile"'):
            call()
    assert jm.bootstrap(0, derived, values, method="percentile", n_resamples=9).std_error > 0
