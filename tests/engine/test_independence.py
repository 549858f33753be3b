"""What a metric gives does not depend on the metrics beside it, or on what it is tracked as."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxmetrics as jm

pytestmark = pytest.mark.plumbing

Y, P, WEIGHTS = 0.1 + np.random.default_rng(0).random((3, 200)) ** 2


def accumulated(metrics):
    acc = jm.Accumulator.create(metrics, Y, P, n_resamples=99, key=0)
    return acc.update(Y, P, sample_weight=WEIGHTS).intervals()


def resampled(metrics):
    return jm.bootstrap(0, metrics, Y, P, sample_weight=WEIGHTS, n_resamples=99)


@pytest.mark.parametrize("entry", [accumulated, pytest.param(resampled, marks=pytest.mark.slow)])
def test_another_metric_changes_no_field_of_an_interval(entry):
    alone, beside = entry([jm.mse])["mse"], entry([jm.mape, jm.mse])["mse"]
    assert alone.n_units == beside.n_units
    for ours, theirs in zip(jax.tree.leaves(alone), jax.tree.leaves(beside), strict=True):
        np.testing.assert_allclose(ours, theirs, 1e-5)


@pytest.mark.parametrize("place", [np.asarray, jnp.asarray])
def test_a_scalar_weight_counts_once_however_many_rows_its_batch_has(place):
    def batch(loss, tokens, rows):
        return {"loss": place(loss), "tokens": place(tokens), "x": place(np.ones(rows))}

    loss = jm.on(jm.mean, "loss", sample_weight="tokens")
    acc = jm.Accumulator.create({"loss": loss, "x": jm.on(jm.mean, "x")}, batch(0.0, 1, 2))
    acc = acc.update(batch(1.0, 30, 2)).update(batch(5.0, 10, 8))
    assert acc.scalars() == {"loss": 2, "x": 1}


def restored(saved, like):
    """A checkpoint holds the arrays and nothing else."""
    return jax.tree.unflatten(jax.tree.structure(like), jax.tree.leaves(saved))


def test_namesakes_restored_under_other_names_do_not_swap():
    small, large = (jm.define_metric("part", f) for f in (lambda x: x / 10, lambda x: x * 10))
    saved = jm.Accumulator.create({"lo": small, "hi": large}, Y).update([10.0])
    same = restored(saved, jm.Accumulator.create({"hi": large, "lo": small}, Y))
    assert same.scalars() == pytest.approx({"lo": 1, "hi": 100})
    renamed = restored(saved, jm.Accumulator.create({"q10": small, "q90": large}, Y))
    assert np.isnan(list(renamed.scalars().values())).all()
    with pytest.raises(ValueError, match="share a name must also keep the names"):
        renamed.check()
