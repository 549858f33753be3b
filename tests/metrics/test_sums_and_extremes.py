"""What `std`, `total`, the extremes and the options of `mean` promise beyond their values."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxmetrics as jm

VALUES = np.random.default_rng(0).normal(size=60)


@pytest.mark.parametrize(
    "x", [1e9 + VALUES / 1000, jnp.asarray(1000 + VALUES / 10)], ids=["host", "JAX"]
)
def test_a_deviation_keeps_its_digits_far_from_zero(x):
    assert_allclose(jm.std(x), np.std(np.asarray(x, float)), 1e-5)


@pytest.mark.parametrize("place", [np.asarray, jnp.asarray])
def test_totals_of_integers_are_exact_and_a_scalar_counts_once(place):
    tokens = np.random.default_rng(0).integers(2**31, size=(5, 8), dtype=np.int32)
    domain = np.arange(8) % 2
    metrics = {
        "tokens": jm.on(jm.total, "tokens"),
        "by": jm.per(jm.on(jm.total, "tokens"), "domain", ["wiki", "code"]),
        "steps": jm.on(jm.total, "step"),
    }
    batches = [{"tokens": place(x), "domain": place(domain), "step": place(1)} for x in tokens]
    acc = jm.Accumulator.create(metrics, batches[0])
    for batch in batches:
        acc = acc.update(batch)
    wiki, code = (int(tokens[:, domain == i].sum(dtype=np.int64)) for i in range(2))
    assert acc.scalars() == {"tokens": wiki + code, "by/wiki": wiki, "by/code": code, "steps": 5}


@pytest.mark.plumbing
def test_extremes_have_no_interval_and_a_mean_stays_within_its_bounds():
    losses = np.exp(3 * VALUES[:6])
    loss = partial(jm.mean, bounds=(0, np.inf), higher_is_better=False)
    metrics = {"most": jm.maximum, "least": jm.minimum, "loss": loss, "plain": jm.mean}
    found = jm.compare(0, metrics, None, {"a": losses, "b": 2 * losses}, n_resamples=200)
    scores = found.scores["a"]
    for name, expected in ("most", losses.max()), ("least", losses.min()):
        assert_allclose(scores[name].estimate, expected, 1e-6)
        assert np.isnan([scores[name].low, scores[name].high]).all()
        assert np.isnan(found.differences["b", "a"][name].p_value)
    assert scores["plain"].low < 0 < scores["loss"].low
    assert {name: x.estimate for name, x in found.ranks["a"].items()} == {"loss": 1}
    with pytest.raises(ValueError, match=r"a value outside \(0.0, 1.0\).*Widen bounds"):
        jm.mean(losses, bounds=(0, 1))


@pytest.mark.plumbing
@pytest.mark.parametrize("average", [jm.mean, jm.interquartile_mean])
def test_an_average_has_a_direction_only_if_told_or_of_zeros_and_ones(average):
    def rank_of_a(a, b, **told):
        metric = {"x": partial(average, **told)}
        return jm.compare(0, metric, None, {"a": a, "b": b}, n_resamples=9).ranks["a"]["x"].estimate

    many, few = (VALUES > -1) * 1.0, (VALUES > 1) * 1.0
    assert (rank_of_a(many, few), rank_of_a(many, few, higher_is_better=False)) == (1, 2)
    assert rank_of_a(VALUES, VALUES + 1, higher_is_better=True) == 2
    for first in VALUES + 1, many:
        with pytest.raises(ValueError, match=r"not known of 'x'.*higher_is_better=False"):
            rank_of_a(first, VALUES)


def test_a_checkpoint_knows_a_mean_whether_or_not_it_is_told_that_it_is_a_score():
    told = jm.Accumulator.create({"x": partial(jm.mean, higher_is_better=True)}, VALUES)
    stored = jax.tree.leaves(jm.Accumulator.create({"x": jm.mean}, VALUES).update(VALUES))
    restored = jax.tree.unflatten(jax.tree.structure(told), stored)
    assert_allclose(restored.compute()["x"], VALUES.mean(), 1e-5)


def test_several_labels_are_ignored():
    y, decided = [0, 1, 255, -1, 1, 2], [0, 1, 0, 0, 0, 2]
    assert jm.accuracy(y, decided, ignore_index=[255, -1]) == 0.75
