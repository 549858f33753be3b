"""What a caller's function is given, and what becomes of its errors."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxmetrics as jm
from tests.helpers import entry_points

pytestmark = pytest.mark.plumbing

GAP = jm.define_metric("gap", lambda a, b: abs(a - b))
A, B = np.array([10, 200, 30, 0]), np.array([20, 100, 33, 0])


@pytest.mark.parametrize("entry", entry_points.ENTRY_POINTS)
@pytest.mark.parametrize("dtype", [np.uint8, np.uint16, np.int8])
def test_arithmetic_that_may_wrap_warns(entry, dtype):
    with pytest.raises(UserWarning, match=rf"{dtype.__name__}, which wraps.*astype\(float\)"):
        entry(GAP, A.astype(dtype), B.astype(dtype))


@pytest.mark.parametrize("place", [np.asarray, jax.device_put])
def test_the_warning_comes_at_every_call_until_the_integers_are_cast(place):
    a, b = place(A.astype(np.uint8)), place(B.astype(np.uint8))
    for _ in range(2):
        with pytest.warns(UserWarning, match="wraps"):
            GAP(a, b)
    assert jm.define_metric("gap", lambda a, b: abs(a.astype(float) - b))(a, b) == 28.25


def test_unsigned_labels_are_passed_on_as_they_are():
    def agree(a, b):
        assert a.dtype == np.uint8
        return a == b

    assert jm.define_metric("agree", agree)(A.astype(np.uint8), B.astype(np.uint8)) == 0.25


@pytest.mark.parametrize("entry", [entry_points.call, entry_points.accumulator])
@pytest.mark.parametrize(("dtype", "place"), [(jnp.bfloat16, jnp.asarray), (np.float16, np.array)])
def test_narrow_floats_are_widened(entry, dtype, place):
    """The square has too many digits for bfloat16, and is too large for float16."""
    squares = jm.define_metric("squares", lambda a, b: (a - b) ** 2)
    assert entry(squares, place([302, 302], dtype), place([1, 1], dtype)) == 301**2


@pytest.mark.parametrize("entry", [entry_points.call, entry_points.bootstrap])
def test_a_python_metric_follows_this_thread_s_x64(entry):
    x = np.random.default_rng(0).normal(size=2000)
    with jax.enable_x64(True):
        assert entry(jm.python_metric(np.median), x) == np.median(x)


class TieError(Exception):
    pass


@pytest.mark.parametrize("entry", entry_points.RESAMPLING)
def test_a_python_metric_that_fails_on_a_replicate_raises_its_own_exception(entry):
    def untied(x):
        if len(np.unique(x)) < len(x):
            raise TieError("Two rows are equal.")
        return x.mean()

    with pytest.raises(TieError, match="Two rows are equal"):
        entry(jm.python_metric(untied), np.arange(10.0))
