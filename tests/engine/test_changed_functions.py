"""A caller's function is read afresh at each call, and an accumulator keeps what it read."""

import collections
import dataclasses
import sys
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.interpreters import mlir

import jaxmetrics as jm
from tests.helpers import entry_points
from tests.helpers.resamples import compilations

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


def remembered(wrap):
    """A function that JAX does not run again for shapes that it has seen, and what it reads."""
    settings = SimpleNamespace(scale=1.0)
    return wrap(lambda x: x * settings.scale), settings


@pytest.mark.parametrize(
    "wrap", [jax.jit, jax.checkpoint, lambda f: lambda x: jax.lax.cond(True, f, f, x)]
)
def test_a_jitted_per_row_is_read_again_at_each_new_length_as_in_jax(wrap):
    function, settings = remembered(wrap)
    metric = jm.define_metric("m", function)
    assert metric(X) == 2
    earlier = jm.Accumulator.create(metric, X)
    settings.scale = 10.0
    assert [metric(np.tile(X, n)) for n in (1, 2, 200)] == [2, 20, 20]
    # Their programs are made only now, and are those of any function that multiplies by 1.
    assert metric(jnp.asarray(X)) == 2
    assert earlier.update(np.tile(X, 7)).scalars() == {"m": 2}
    assert jm.Accumulator.create(metric, X).update(X).scalars() == {"m": 20}
    fresh = jm.define_metric("m", remembered(wrap)[0])
    assert fresh(np.tile(X, 200)) == fresh(jnp.asarray(X)) == 2


def with_jvp(settings):
    same = jax.custom_jvp(lambda x: x)
    same.defjvps(lambda tangent, *_: settings.slope * tangent)
    return same


def with_vjp(settings):
    same = jax.custom_vjp(lambda x: x)
    same.defvjp(lambda x: (x, None), lambda _, cotangent: (settings.slope * cotangent,))
    return same


@pytest.mark.parametrize("make", [with_jvp, with_vjp])
def test_a_custom_derivative_is_read_afresh(make):
    settings = SimpleNamespace(slope=1.0)
    metric = jm.derive("d", make(settings), jm.mean)
    first = jm.influence(metric, X)
    with compilations() as seen:
        jm.influence(metric, X)
    settings.slope = 10.0
    assert not seen
    assert np.any(first)
    np.testing.assert_allclose(jm.influence(metric, X), 10 * np.asarray(first))


def test_primitives_that_share_a_name_stay_apart():
    def scaled(scale):
        primitive = jax.extend.core.Primitive("scaled")
        primitive.def_abstract_eval(lambda x: x)
        lowering = mlir.lower_fun(lambda x: x * scale, multiple_results=False)
        mlir.register_lowering(primitive, lowering)
        return jm.define_metric("scaled", primitive.bind)

    assert [scaled(scale)(X) for scale in (1.0, 10.0)] == [2, 20]


@dataclasses.dataclass(frozen=True)
class Loose:
    scale: float = dataclasses.field(compare=False)


@pytest.mark.parametrize("make", [jm.define_metric, lambda _, f: jm.python_metric(f)])
def test_options_that_look_alike_stay_apart(make):
    def scaled(x, by):
        return (x.mean() if isinstance(x, np.ndarray) else x) * by.scale

    metric = make("m", scaled)
    fields = ["scale", "other"], ["other", "scale"]
    options = [collections.namedtuple("Options", x)(1.0, 10.0) for x in fields]
    assert [metric(X, by=x) for x in (*options, Loose(1.0), Loose(10.0))] == [2, 20, 2, 20]


def test_a_plan_does_not_follow_a_list_that_was_written_to_later():
    metric, scales = jm.define_metric("m", lambda x, scales: x * scales[0]), [1.0]
    assert metric(X, scales=scales) == 2
    scales[0] = 10.0
    assert [metric(X, scales=[1.0]), metric(X, scales=scales)] == [2, 20]
