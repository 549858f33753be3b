"""What a grouped accumulator says of bad input, and what it gives inside `jit`."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxmetrics as jm
from tests.helpers.documents import (
    BATCH,
    BY_POSITION,
    BY_ROW,
    LOSS,
    LOWER_LOSS,
    REAL,
    ROWS,
    SHUFFLED,
    created,
    filled,
)

pytestmark = pytest.mark.plumbing

TABLE = {"loss": LOSS[:BATCH]}


def test_groups_go_with_a_grouped_accumulator():
    with pytest.raises(ValueError, match=r"is grouped, so update needs groups="):
        created().update(TABLE)
    with pytest.raises(ValueError, match=r"groups= needs.*Pass grouped=True"):
        created(grouped=False).update(TABLE, groups=BY_ROW[:BATCH])
    with pytest.raises(ValueError, match=r"grouped=True is for intervals.*n_resamples="):
        created(n_resamples=None, key=None)


@pytest.mark.parametrize(
    ("ids", "message"),
    [
        (np.arange(BATCH) / 2, r"groups holds floats.*Number them with integers"),
        (list("abcdefghijkl"), r"groups holds strings.*Number them with integers"),
        (np.arange(BATCH - 1), r"groups has shape \(11,\).*an id for each row"),
        (BY_POSITION[:BATCH, :3], r"groups has shape \(12, 3\).*an id for each row"),
        (np.ma.masked_equal(np.arange(BATCH), 3), r"groups has .*missing.*3"),
        ([*range(BATCH - 1), None], r"groups has .*missing.*11"),
        ("document", r"no .*'document'"),
    ],
    ids=["floats", "strings", "rows", "positions", "masked", "None", "entry"],
)
def test_bad_ids(ids, message):
    with pytest.raises(ValueError, match=message):
        created().update(TABLE, groups=ids)


def test_float_ids_raise_under_jit_too():
    update = jax.jit(lambda acc, ids: acc.update(TABLE, groups=ids))
    with pytest.raises(ValueError, match="groups holds floats"):
        update(created(), jnp.zeros(BATCH))


def test_a_merge_across_keys():
    first, second = (filled(BY_ROW, key=key) for key in (0, 1))
    with pytest.raises(ValueError, match=r"different keys.*with the same one"):
        first.merge(second)
    with pytest.raises(ValueError, match="differ in grouped"):
        first.merge(created(grouped=False))

    @jax.jit
    def merged(first, second):
        acc = first.merge(second)
        return acc, acc.intervals()["loss"]

    sound, interval = merged(first, first)
    sound.check()
    assert interval.low < interval.high
    spoiled, interval = merged(first, second)
    assert np.isnan([interval.low, interval.high]).all()
    assert interval.estimate == pytest.approx(LOSS[REAL].mean())
    for method in (spoiled.check, spoiled.intervals, first.merge(spoiled).check):
        with pytest.raises(ValueError, match=r"NaN, after a merge across keys.*the same one"):
            method()
    spoiled.reset().check()


def test_a_comparison_of_other_examples():
    @jax.jit
    def difference(best, last):
        board = jm.Accumulator.compare({"best": best, "last": last})
        found = board.differences["last", "best"]["loss"]
        return jnp.stack([found.estimate, found.low, found.high, found.p_value])

    best, different = filled(BY_ROW), "saw different examples.*the same ids"
    assert np.isfinite(difference(best, filled(BY_ROW, SHUFFLED, LOWER_LOSS))).all()
    for last, message in [
        (filled(BY_ROW + 1), different),
        (filled(BY_ROW, SHUFFLED[BATCH:]), different),
        (filled(BY_ROW, [*range(ROWS), *range(BATCH)]), different),
        (filled(BY_ROW, key=1), "different keys.*the same one"),
    ]:
        with pytest.raises(ValueError, match=f"'best' and 'last' .*{message}"):
            jm.Accumulator.compare({"best": best, "last": last})
        assert np.isnan(difference(best, last)).all()


def test_a_comparison_of_other_accumulators():
    for other, message in [
        (created(grouped=False), r"'other' is not grouped.*index as groups="),
        (created(n_resamples=5), "Cannot compare accumulators that differ in n_resamples"),
        (LOSS, "dict of name to Accumulator"),
    ]:
        with pytest.raises(ValueError, match=message):
            jm.Accumulator.compare({"best": created(), "other": other})
    with pytest.raises(ValueError, match="baseline"):
        jm.Accumulator.compare({"best": created(), "last": created()}, "first")


def test_booleans_do_not_lend_their_bounds_to_scores_that_join_them_or_are_compared_with_them():
    scores, ids = np.random.default_rng(0).normal(5, 1, 100), np.arange(100)

    def accumulated(x, like):
        empty = jm.Accumulator.create(jm.mean, like, n_resamples=199, key=0, grouped=True)
        return empty.update(x, groups=ids)

    flags, numbers = accumulated(scores > 5, scores > 5), accumulated(scores, scores)
    board = jm.Accumulator.compare({"flags": flags, "numbers": numbers})
    assert board.scores["numbers"]["mean"].high == numbers.intervals()["mean"].high
    assert (
        accumulated(scores, scores > 5).intervals()["mean"].high == numbers.intervals()["mean"].high
    )
    merged, expected = flags.merge(numbers), numbers.merge(flags).intervals()["mean"]
    for acc in merged, pickle.loads(pickle.dumps(merged)):
        assert float(acc.intervals()["mean"].high) == pytest.approx(float(expected.high))
    assert expected.high > expected.estimate + 0.1


def test_namesakes_are_told_apart_whatever_the_dtypes_of_their_examples():
    def accumulated(scale, like):
        metric = jm.define_metric("m", lambda x: x * scale)
        return jm.Accumulator.create(metric, like).update(like)

    assert accumulated(2.0, [1.0]).merge(accumulated(2.0, [3])).scalars() == {"m": 4}
    with pytest.raises(ValueError, match="share a name but not a per_row"):
        accumulated(2.0, [1.0]).merge(accumulated(100.0, [3]))
