"""What `std`, `total`, the extremes and the options of `mean` promise beyond their values."""

from functools import partial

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
    assert [found.ranks["a"][name].estimate for name in ("loss", "plain")] == [1, 2]
    with pytest.raises(ValueError, match=r"a value outside \(0.0, 1.0\).*Widen bounds"):
        jm.mean(losses, bounds=(0, 1))


def test_several_labels_are_ignored():
    y, decided = [0, 1, 255, -1, 1, 2], [0, 1, 0, 0, 0, 2]
    assert jm.accuracy(y, decided, ignore_index=[255, -1]) == 0.75
