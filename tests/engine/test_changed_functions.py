"""A caller's function is read afresh at each call, and an accumulator keeps what it read."""

import sys
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxmetrics as jm
from jaxmetrics._src.core.fingerprints import portable_text
from jaxmetrics._src.core.traces import Trace
from tests import entry_points
from tests.resamples import compilations

pytestmark = pytest.mark.plumbing

X = np.array([1.0, 3.0, 2.0, 2.0])  # Its mean is 2.
FACTOR, WORD = 1.0, "once"


# Each of these gives a function that multiplies by 1, and another that makes it multiply by 10.


def attribute(monkeypatch):
    settings = SimpleNamespace(s=1.0)
    return lambda x: x * settings.s, lambda: setattr(settings, "s", 10.0)


def times_factor(x):
    return x * FACTOR


def global_of_a_helper(monkeypatch):
    return lambda x: times_factor(x), lambda: monkeypatch.setitem(globals(), "FACTOR", 10.0)


def replaced_helper(monkeypatch):
    def change():
        monkeypatch.setattr(sys.modules[__name__], "times_factor", lambda x: 10 * x)

    return lambda x: times_factor(x), change


def string_global(monkeypatch):
    def scaled(x):
        return x if WORD == "once" else 10 * x

    return scaled, lambda: monkeypatch.setitem(globals(), "WORD", "tenfold")


class Scaler:
    factor = 1.0

    def scaled(self, x):
        return x * self.factor


def bound_method(monkeypatch):
    scaler = Scaler()
    return scaler.scaled, lambda: setattr(scaler, "factor", 10.0)


def _written_in_place(weights):
    return lambda x: x * jnp.mean(jnp.asarray(weights)), lambda: weights.fill(10)


def float32_array(monkeypatch):
    return _written_in_place(np.ones(3, np.float32))


def float64_array(monkeypatch):
    return _written_in_place(np.ones(3))


def array_of_one_number(monkeypatch):
    return _written_in_place(np.array(1.0))


def device_array(monkeypatch):
    settings = SimpleNamespace(weights=jax.device_put(np.ones(3)))
    tens = jax.device_put(np.full(3, 10.0))
    return lambda x: x * settings.weights.mean(), lambda: setattr(settings, "weights", tens)


CHANGES = [attribute, global_of_a_helper, replaced_helper, string_global, bound_method]
CHANGES += [float32_array, float64_array, array_of_one_number, device_array]


def in_each_role(function):
    return {
        "derive": jm.derive("derive", function, jm.mean),
        "per_row": jm.define_metric("per_row", function),
        "formula": jm.define_metric("formula", jnp.abs, function),
    }


@pytest.mark.parametrize("changing", CHANGES)
def test_a_call_sees_the_change_and_an_earlier_accumulator_does_not(changing, monkeypatch):
    function, change = changing(monkeypatch)
    metrics = in_each_role(function)
    assert [metric(X) for metric in metrics.values()] == [2, 2, 2]
    earlier = jm.Accumulator.create(metrics, X)
    change()
    # It is updated only now, so that its programs are made after the change.
    assert earlier.update(X).scalars() == dict.fromkeys(metrics, 2)
    for current in metrics, in_each_role(function):
        assert [metric(X) for metric in current.values()] == [20, 20, 20]
    assert jm.Accumulator.create(metrics, X).update(X).scalars() == dict.fromkeys(metrics, 20)


@pytest.mark.parametrize(
    ("entry", "changing"),
    [
        (entry_points.bootstrap, float64_array),
        *(
            pytest.param(entry, attribute, marks=pytest.mark.slow)
            for entry in entry_points.RESAMPLING[1:]
        ),
    ],
)
def test_resampling_sees_the_change(entry, changing, monkeypatch):
    function, change = changing(monkeypatch)
    twice = jm.define_metric("twice", function, function)
    assert entry(twice, X) == 2
    change()
    assert entry(twice, X) == 200


def test_a_new_function_that_computes_the_same_compiles_nothing():
    assert jm.derive("d", lambda mean: mean * 7, jm.mean)(X) == 14
    with compilations() as seen:
        assert jm.derive("d", lambda value: value * 7, jm.mean)(X) == 14
    assert not seen


def test_callbacks_that_print_alike_stay_apart():
    class Callback:
        def __init__(self, factor):
            self.factor = factor

        def __call__(self, x):
            return np.float32(x * self.factor)

        def __repr__(self):
            return "Callback()"

    def through(callback):
        return jm.derive("d", lambda mean: jax.pure_callback(callback, mean, mean), jm.mean)

    assert [through(Callback(factor))(X) for factor in (1, 10)] == [2, 20]


def test_functions_that_differ_only_in_their_derivative_stay_apart():
    def with_slope(slope):
        same = jax.custom_jvp(lambda x: x)
        same.defjvps(lambda tangent, *_: slope * tangent)
        return same

    first, second = (Trace.of(with_slope(slope), "f", (X,)) for slope in (1, 10))
    assert first != second
    assert portable_text(first) is None
    assert portable_text(Trace.of(jax.nn.relu, "f", (X,))), "JAX's own rules cannot change"
