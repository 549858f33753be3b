"""An accumulator on one device: precision, the buffer, bad input and refusals."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxmetrics as jm
from jaxmetrics._src.inputs.readers import Checks, float64_keys
from jaxmetrics._src.streaming import updating
from tests.helpers.accumulating import assert_close, assert_same_bits, scanned, stored

create = jm.Accumulator.create
Y, P = np.array([1, 1, 0, 0, 1, 0]), np.array([0.8, 0.4, 0.4, 0.4, 0.1, 0.1])
VALUES = {"accuracy": 4 / 6, "auroc": 11 / 18}


@pytest.fixture
def binary():
    return create([jm.accuracy, jm.auroc], Y, P, capacity=8)


def repeated(acc, times, *data):
    return lax.fori_loop(0, times, lambda _, acc: acc.update(*data), acc)


def doubled(acc, times):
    for _ in range(times):
        acc = acc.merge(acc)
    return acc


class TestPrecision:
    def test_a_million_single_rows_count_beside_two_to_the_25(self):
        one, zero = jnp.ones(1, int), jnp.zeros(1, int)
        acc = doubled(create(jm.accuracy, one, one).update(one, one), 25)
        value = repeated(acc, 10**6, one, zero).compute()["accuracy"]
        assert value == pytest.approx(0.971060, abs=1e-6)

    def test_counts_stay_exact_past_two_to_the_31(self):
        one = jnp.ones(1, int)
        acc = doubled(create(jm.accuracy, one, one).update(one, one), 40).update(one, one)
        high, low = (stored(acc)[f"sums/accuracy_part0/{x}"][1, 1] for x in ("high", "low"))
        assert int(high) + int(low) == 2**40 + 1

    def test_a_batch_too_long_for_float32_is_summed_in_slices(self, monkeypatch):
        monkeypatch.setattr(updating, "_EXACT_ROWS", 2)
        weights, ones = jnp.array([2.0**24, 0, 1, 0, 2]), jnp.ones(5, int)
        acc = create(jm.recall, ones, ones).update(ones, ones, sample_weight=weights)
        assert sum(int(stored(acc)[f"sums/weight/{x}"]) for x in ("high", "low")) == 2**24 + 3

    def test_bfloat16_batches_do_not_narrow_the_state(self):
        truth = jnp.arange(8, dtype=jnp.bfloat16)
        acc = repeated(create(jm.mae, truth, truth), 10_000, truth, truth + 0.75)
        assert acc.compute()["mae"] == 0.75

    @pytest.mark.parametrize(
        ("truth", "prediction", "name", "expected"),
        [
            (1e5 + np.arange(5), 1e5 + np.array([0.5, 1, 2, 3, 3.5]), "r2", 0.95),
            (1e10 * np.array([1, 2, 3, 5]), 1e10 * np.array([2, 1, 4, 6]), "pearson", 0.902244),
            (1e-12 * np.array([1, 2, 3, 5]), 1e-12 * np.array([2, 1, 4, 6]), "pearson", 0.902244),
            (np.full(100, 0.3), np.arange(100.0), "pearson", np.nan),
        ],
    )
    def test_hard_values_one_row_at_a_time(self, truth, prediction, name, expected):
        acc = create([jm.r2, jm.pearson], truth, prediction)
        for row in zip(truth, prediction, strict=True):
            acc = acc.update(*row)
        np.testing.assert_allclose(acc.compute()[name], expected, 1e-6)

    def test_two_of_four_accumulators_are_empty(self):
        empty = create([jm.r2, jm.pearson], [1.0], [1.0])
        first, second = empty.update([1, 2], [1, 3]), empty.update([4, 7], [2, 9])
        total = empty.merge(first).merge(empty.merge(second))
        assert total.compute()["pearson"] == pytest.approx(0.893912, abs=1e-6)


class TestRanks:
    def test_float64_scores_stay_apart_whatever_the_example(self):
        like = jax.ShapeDtypeStruct((4,), jnp.int32), jax.ShapeDtypeStruct((4,), jnp.float32)
        scores = 1 - np.array([4, 3, 2, 1]) * 1e-9
        acc = create([jm.accuracy, jm.auroc], *like, capacity=8)
        assert acc.update([0, 1], scores[::2]).update([0, 1], scores[1::2]).compute()["auroc"] == 1

    def test_batches_of_different_dtypes_rank_as_their_values(self):
        batches = [
            np.array([-3, 2**24 + 1, 0.1]),
            jnp.array([-3, 2**24 + 1, 2**24 + 2]),
            jnp.array([0.1, 2**24, -0.0]),
            np.array([0, 200, 1], np.uint8),
        ]
        other = np.random.default_rng(0).normal(size=(4, 3))
        acc = create(jm.spearman, batches[0], other[0], capacity=12)
        for pair in zip(batches, other, strict=True):
            acc = acc.update(*pair)
        expected = jm.spearman(np.array(batches, float).ravel(), other.ravel())
        assert acc.compute()["spearman"] == pytest.approx(float(expected), abs=1e-6)

    @pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16", "int32", "uint32", "int8"])
    def test_keys_widened_on_the_device_equal_those_of_float64(self, dtype):
        dtype = jnp.dtype(dtype)
        unsigned = np.dtype(f"uint{8 * dtype.itemsize}")
        top = 1 << (8 * dtype.itemsize - 1)
        drawn = np.random.default_rng(0).integers(2 * top, size=5000).tolist()
        x = np.array([*drawn, 0, 1, top - 1, top, top + 1, 2 * top - 1], unsigned).view(dtype)
        if jnp.issubdtype(dtype, jnp.floating):
            x = np.concatenate([x[x == x], np.array([np.inf, -np.inf], dtype)])
        on_device = jax.jit(lambda x: float64_keys(x, Checks("x")))(x)
        np.testing.assert_array_equal(on_device.words, float64_keys(x, Checks("x")).words)

    def test_integers_that_float64_would_tie_are_refused(self):
        acc = create(jm.spearman, [1], [1], capacity=12)
        with pytest.raises(ValueError, match=r"y_true has an integer of 2\*\*53"):
            acc.update([2**60, 2**60 + 1], [1, 2])

    def test_masked_rows_take_no_capacity(self, binary):
        acc = binary.update(Y, P).update(Y, P, mask=np.arange(6) % 3 == 0)
        assert not acc.overflowed
        assert acc.compute()["auroc"] == jm.auroc([*Y, 1, 0], [*P, 0.8, 0.4])

    def test_an_overflow_is_loud_lasting_and_spares_the_other_metrics(self, binary):
        full = binary.update(Y, P)
        for acc in (full.update(Y, P), binary.merge(full.merge(full)), doubled(full, 40)):
            assert acc.overflowed
            assert np.isnan(acc.compute()["auroc"])
            assert acc.compute()["accuracy"] == pytest.approx(VALUES["accuracy"])
            assert_same_bits(acc.reset(), binary)

    @pytest.mark.parametrize("in_scan", [False, True])
    def test_an_update_never_copies_the_buffer(self, in_scan):
        capacity = 100_003
        acc = create([jm.auroc, jm.f1], Y, P, capacity=capacity, n_resamples=4, key=0)
        step = scanned if in_scan else jm.Accumulator.update
        batch = (np.stack([x] * 3) if in_scan else x for x in (Y, P))
        compiled = jax.jit(step, donate_argnums=0).lower(acc, *batch).compile()
        assert compiled.memory_analysis().temp_size_in_bytes < capacity
        whole = [line for line in compiled.as_text().splitlines() if f"[{capacity}" in line]
        assert any(" scatter(" in line or " dynamic-update-slice(" in line for line in whole)
        assert not [line for line in whole if " copy(" in line or " select(" in line]


class TestBatches:
    def test_no_rows_give_nan(self, binary):
        assert np.isnan(list(binary.compute().values())).all()
        assert np.isnan(binary.update(Y, P, sample_weight=np.zeros(6)).compute()["accuracy"])

    def test_an_empty_or_fully_masked_batch_changes_no_bit(self):
        empty = create([jm.r2, jm.mae, jm.spearman], P, P, capacity=8, n_resamples=4, key=0)
        for acc in (empty, empty.update(Y, 1e-3 * P)):
            assert_same_bits(acc.update([], []), acc)
            assert_same_bits(acc.update(Y, P * np.nan, mask=np.zeros(6, bool)), acc)
            assert_same_bits(acc.merge(empty), acc)

    def test_a_scalar_loss_is_one_row(self):
        acc = create([jm.mean], jax.ShapeDtypeStruct((), jnp.float32))
        acc = acc.update(jnp.float32(1), sample_weight=3).update(5.0).update([2.0, 2.0])
        assert acc.compute() == {"mean": 2}

    def test_a_bad_value_voids_the_metrics_that_read_it_for_good(self, binary):
        bad = binary.update(jnp.array([0, 1]), jnp.array([-1.0, 3.0]))
        for acc in (bad.update(Y, P), binary.update(Y, P).merge(bad)):
            assert np.isnan(acc.compute()["accuracy"])
            assert acc.compute()["auroc"] == jm.auroc([0, 1, *Y], [-1, 3, *P])
        assert_close(bad.reset().update(Y, P).compute(), VALUES)

    def test_a_bad_value_on_the_host_raises(self, binary):
        with pytest.raises(ValueError, match="y_pred has a missing value"):
            binary.update([0, 1], [0.5, np.nan])

    @pytest.mark.parametrize("convert", [np.array, jnp.array])
    def test_a_second_negative_label_in_another_batch_is_bad(self, binary, convert):
        scores = convert([0.2, 0.7])
        zero, minus, none = (binary.update(convert([y, 1]), scores) for y in (0, -1, 1))
        for acc in (zero.update(convert([-1, 1]), scores), minus.merge(none).merge(zero)):
            assert np.isnan(list(acc.compute().values())).all()
        assert minus.merge(none).merge(minus).compute()["accuracy"] == pytest.approx(5 / 6)

    def test_string_labels(self):
        acc = create(partial(jm.recall, pos_label="cat"), ["cat"], ["cat"])
        acc = acc.update(["cat", "dog"], ["cat", "cat"]).update(["cat"], ["dog"])
        assert acc.compute() == {"recall": 0.5}
        assert np.isnan(acc.update(["cat"], ["emu"]).compute()["recall"])


class TestPytree:
    def test_a_donating_step_compiles_once(self, binary):
        traces = []

        @partial(jax.jit, donate_argnums=0)
        def step(acc, y, p):
            traces.append(None)
            return acc.update(y, p)

        acc = step(step(binary, Y[:3], P[:3]), Y[3:], P[3:])
        assert_close(acc.compute(), VALUES)
        step(acc.reset(), Y[:3], P[:3])
        step(create([jm.accuracy, partial(jm.auroc)], Y, P, capacity=8), Y[:3], P[:3])
        assert len(traces) == 1

    def test_vmap_keeps_one_for_each_model(self, binary):
        stack = jax.vmap(binary.update, (None, 0))(Y, jnp.stack([P, 1 - P]))
        values = jax.vmap(jm.Accumulator.compute)(stack)
        np.testing.assert_allclose(values["auroc"], [11 / 18, 7 / 18], 1e-6)
        with pytest.raises(ValueError, match="stack"):
            stack.compute()

    @pytest.mark.plumbing
    def test_it_rides_along_as_the_aux_of_a_gradient(self):
        acc = create([jm.r2, jm.spearman], P, P, capacity=6, n_resamples=4, key=0)
        gradient, acc = jax.grad(lambda p: (p.sum(), acc.update(Y, p)), has_aux=True)(P)
        assert gradient.tolist() == [1] * 6
        assert acc.compute()["spearman"] == pytest.approx(0.210819, abs=1e-6)

    def test_the_order_of_metrics_and_the_spelling_of_options_do_not_matter(self):
        first = {"z": partial(jm.f1, threshold=jnp.array(0.25), zero_division=0), "a": jm.mcc}
        second = {"a": jm.mcc, "z": partial(jm.f1, threshold=0.25)}
        acc = create(first, Y, P).update(Y[:3], P[:3])
        values = acc.merge(create(second, Y == 1, P).update(Y[3:], P[3:])).compute()
        assert list(values) == ["z", "a"]
        assert values["z"] == pytest.approx(4 / 7)


class TestRefusals:
    @pytest.mark.parametrize(
        ("metrics", "options", "message"),
        [
            ([jm.f1, jm.auroc], {}, r"\['auroc'\] must keep every row. Pass capacity="),
            (jm.auroc, {"capacity": 0}, "capacity must be an integer"),
            (jm.auroc, {"capacity": 2**30}, "Lower capacity"),
            (jm.binned_auroc, {"n_resamples": 10**6, "key": 0}, "Lower capacity or n_resamples"),
            (jm.f1, {"n_resamples": 10}, "n_resamples and key go together"),
            (jm.f1, {"key": 0}, "n_resamples and key go together"),
            (jm.f1, {"n_resamples": 0, "key": 0}, "n_resamples must be an integer"),
            (lambda y, p: jm.f1(y, p), {}, "track its value for each row with jaxmetrics.mean"),
            ([jm.f1, jm.mean], {}, "an accumulator of their own"),
            (partial(jm.f1, mask=Y), {}, "Pass mask= beside the data"),
            (partial(jm.f1, average="mean"), {}, "average"),
        ],
    )
    def test_create(self, metrics, options, message):
        with pytest.raises(ValueError, match=message):
            create(metrics, Y, P, **options)

    def test_a_traced_threshold(self):
        with pytest.raises(ValueError, match="threshold of f1 is traced"):
            jax.jit(lambda t: create(partial(jm.f1, threshold=t), Y, P))(0.3)

    @pytest.mark.parametrize(
        ("data", "message"),
        [
            ((Y, np.ones((6, 2)) / 2), r"y_pred has shape \(6, 2\), but .* for \(rows\)"),
            ((Y, P[:5]), "y_pred has 5 rows"),
            (([], P), "y_pred has 6 rows"),
            ((Y, Y), "y_pred has dtype int"),
            ((Y, P, Y), "Pass sample_weight and mask by keyword"),
        ],
    )
    def test_update(self, binary, data, message):
        with pytest.raises(ValueError, match=message):
            binary.update(*data)

    @pytest.mark.parametrize(
        ("metrics", "scores", "options", "what"),
        [
            ([jm.mcc, jm.auroc], P, {}, "metrics"),
            ([partial(jm.accuracy, threshold=0.3), jm.auroc], P, {}, "metrics"),
            ({"auroc": jm.accuracy, "accuracy": jm.auroc}, P, {}, "names"),
            ([jm.accuracy, jm.auroc], np.ones((6, 2)), {}, "row shapes"),
            ([jm.accuracy, jm.auroc], P, {"capacity": 9}, "capacity"),
            ([jm.accuracy, jm.auroc], P, {"n_resamples": 4, "key": 0}, "n_resamples"),
        ],
    )
    def test_merge(self, binary, metrics, scores, options, what):
        with pytest.raises(ValueError, match=f"differ in {what}.*Create both"):
            binary.merge(create(metrics, Y, scores, **{"capacity": 8} | options))

    def test_methods_that_need_an_option(self, binary):
        with pytest.raises(ValueError, match="Pass n_resamples="):
            binary.intervals()
        with pytest.raises(ValueError, match="Pass axis_name="):
            binary.all_reduce()
        with pytest.raises(ValueError, match="inside shard_map or pmap"):
            create(jm.accuracy, Y, P, axis_name="data").all_reduce()

    def test_a_change_of_precision(self, binary):
        with jax.enable_x64(True), pytest.raises(ValueError, match="x64"):
            binary.update(Y, P)
