"""Bad input: an error that names the argument, the cause and the cure, or NaN on the device."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxmetrics as jm

pytestmark = pytest.mark.plumbing

Y, P = np.array([0, 1, 1]), np.array([0.2, 0.7, 0.6])
THREE = np.full((3, 3), 1 / 3)

BAD_CALLS = [
    (jm.mse, (P, P[:2]), {}, "y_pred has 2 rows, but y_true has 3"),
    (jm.mse, (THREE, THREE[:, :2]), {}, r"shape \(3, 3\).*shape \(3, 2\).*same shape"),
    (jm.f1, (Y, P[:2]), {}, "y_pred has 2 rows, but y_true has 3"),
    (jm.f1, (Y, P), {"mask": [True]}, "mask has 1 rows"),
    (jm.f1, (Y, P), {"sample_weight": THREE}, "sample_weight has shape.*one value per row"),
    (jm.mse, (P, THREE), {}, "Nothing is broadcast"),
    (jm.f1, (Y, THREE[..., None]), {}, "y_true has shape.*vmap"),
    (jm.mean, (1.0,), {}, "x must be an array"),
    (jm.mean, ([[1, 2], [3]],), {}, "x is not rectangular"),
    (jm.mean, ({1, 2},), {}, "x holds objects of type set"),
    (jm.mean, (["a", "b"],), {}, "x holds strings"),
    (jm.mean, (P + 1j,), {}, "x has dtype complex"),
    (jm.auroc, (Y, ["a", "b", "c"]), {}, "y_pred holds strings"),
    (jm.f1, (["a", "b", "a"], P), {}, "y_true holds strings.*Set pos_label"),
    (jm.f1, (Y, P), {"pos_label": "a"}, "y_true holds numbers, but pos_label"),
    (jm.f1, (["a", "b", "a"], P), {"pos_label": "A"}, r"labels \['a', 'b'\].*pos_label"),
    (jm.f1, (Y, P), {"pos_label": 0.5}, "pos_label must be"),
    (jm.f1, (Y, THREE), {"pos_label": 1}, "pos_label does not apply"),
    (jm.f1, (Y, P), {"average": "samples"}, "average, for a binary task, must be"),
    (jm.auroc, (Y, THREE), {"average": "binary"}, "average, for a multiclass task, must be"),
    (jm.f1, (Y, P), {"zero_division": "warn"}, "zero_division must be"),
    (jm.f1, (Y, P), {"threshold": np.nan}, "threshold must be one number"),
    (jm.f1, (Y, P), {"threshold": [0.2, 0.4]}, "threshold must be one number.*vmap"),
    (jm.f1, (Y, Y), {"threshold": 0.5}, "read as labels.*float dtype"),
    (jm.f1, (Y, THREE), {"threshold": 0.5}, "threshold does not apply"),
    (jm.f1, (Y, P), {"from_logits": "yes"}, "from_logits must be True or False"),
    (jm.f1, (Y, P), {"num_classes": 3}, "floating column.*integer labels"),
    (jm.f1, (Y, THREE), {"num_classes": 4}, "num_classes is 4, but y_pred has 3"),
    (jm.f1, (Y, Y), {"num_classes": 1}, "num_classes must be an integer from 2"),
    (jm.f1, (Y, Y), {"multilabel": True}, "multilabel=True needs"),
    (jm.calibration_error, (Y, P), {"n_bins": 0}, "n_bins must be"),
    (jm.mse, (P, P), {"multioutput": "variance_weighted"}, "multioutput.*must be one of"),
    (jm.mse, (THREE, THREE), {"multioutput": [1, 2]}, "multioutput.*3 columns"),
    (jm.mae, (np.array([1, 2, "NaT"], "m8[D]"), P), {}, "y_true holds durations"),
    (jm.mse, (P * 1e300, P), {}, "y_true has a value too large for float32.*x64"),
    (jm.pearson, (P * 1e-60, P), {}, "y_true has only values too small.*x64"),
]

BAD_VALUES = [
    (jm.f1, (P, Y), {}, "y_true has a label that is no whole number.*Labels come first"),
    (jm.f1, ([0, 1, 2], P), {}, "y_true has a label other than.*row 2 is 2.*num_classes"),
    (jm.f1, ([0, 1, -1], P), {}, r"labels \[-1, 0, 1\]"),
    (partial(jm.f1, num_classes=3), (Y, [0, 1, 3]), {}, "y_pred has a label outside.*mask="),
    (jm.brier, (Y, P + 0.5), {}, r"y_pred has a probability outside \[0, 1\].*from_logits"),
    (jm.brier, (Y, THREE / 2), {}, "y_pred has class probabilities that do not sum to 1"),
    (partial(jm.brier, from_logits=True), (Y, THREE * np.inf), {}, "infinite logits that tie"),
    (jm.mae, (P, [0, 1, np.inf]), {}, "y_pred has an infinite value: row 2"),
    (jm.mae, (P, P), {"sample_weight": [1.0, -1, 1]}, "sample_weight has a negative weight"),
    (jm.mae, (P, P), {"sample_weight": [1, np.nan, 1]}, "sample_weight has a missing value"),
    (jm.mae, (P, P), {"sample_weight": [3e38] * 3}, "sample_weight.*too large to add up"),
    (jm.mae, (P, P), {"sample_weight": [1e-36] * 3}, "sample_weight has only values too small"),
    (jm.mae, (P, P), {"mask": [0, 1, 2]}, "mask has a value other than 0 or 1"),
]


def each(table):
    return pytest.mark.parametrize(
        ("metric", "data", "options", "message"), table, ids=[row[-1][:40] for row in table]
    )


@each(BAD_CALLS + BAD_VALUES)
def test_host_data_raises(metric, data, options, message):
    with pytest.raises(ValueError, match=message):
        metric(*data, **options)


@each(BAD_VALUES)
def test_a_bad_value_on_the_device_gives_nan(metric, data, options, message):
    rows = {name: jnp.asarray(x) for name, x in options.items()}
    assert np.isnan(metric(*map(jnp.asarray, data), **rows))


def test_bad_shapes_raise_while_tracing():
    with pytest.raises(ValueError, match="y_pred has 2 rows"):
        jax.jit(jm.auroc)(Y, P[:2])


def test_a_bad_value_makes_the_gradient_nan_too():
    assert np.isnan(jax.jit(jax.grad(partial(jm.mse, P)))(np.array([0, 1, np.nan]))).any()
