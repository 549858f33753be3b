"""The normal and Student's distributions, for NumPy and JAX arrays alike."""

import math
import statistics
from collections.abc import Callable

import jax.numpy as jnp
import jax.scipy.special
import numpy as np

from jaxmetrics._src.core.numerics import namespace
from jaxmetrics._src.core.types import AnyArray


def normal_cdf(z: AnyArray) -> AnyArray:
    if namespace(z) is jnp:
        return jax.scipy.special.ndtr(z)
    return _each(math.erfc, z / -math.sqrt(2)) / 2


def normal_quantile(share: AnyArray) -> AnyArray:
    """Of shares strictly between 0 and 1."""
    if namespace(share) is jnp:
        return jax.scipy.special.ndtri(share)
    return _each(statistics.NormalDist().inv_cdf, share)


def _each(function: Callable[[float], float], x: AnyArray) -> np.ndarray:
    return np.fromiter(map(function, x.ravel().tolist()), x.dtype, x.size).reshape(x.shape)


def student_tail(t: np.ndarray, df: np.ndarray) -> np.ndarray:
    """The chance of more than `t`, which is 0 or more. It inverts `student_quantile` by halving."""
    z, step = np.zeros_like(t), 8.0
    while (step := step / 2) > 1e-6:
        z = np.where(student_quantile(z + step, df) <= t, z + step, z)
    return np.where(np.isnan(t), np.nan, normal_cdf(-z))


def student_quantile(z: AnyArray, df: AnyArray) -> AnyArray:
    """The t that leaves as much in its tail as `z`, which is 0 or more, leaves in the normal's.

    From 2 degrees of freedom it is Hill's (1970) algorithm 396. Below, it is interpolated towards
    the exact value at 1.
    """
    xp, tails = namespace(df), 2 * normal_cdf(-z)
    n = xp.maximum(df, 2)
    a = 1 / (n - 0.5)
    b = 48 / (a * a)
    c = ((20700 * a / b - 98) * a - 16) * a + 96.36
    d = ((94.5 / (b + c) - 3) / b + 1) * xp.sqrt(a * (math.pi / 2)) * n
    y = (d * tails) ** (2 / n)
    far = 1 / (((n + 6) / (n * y) - 0.089 * d - 0.822) * (n + 2) * 3) + 0.5 / (n + 4)
    far = (far * y - 1) * (n + 1) / (n + 2) + 1 / y

    c = c + xp.where(n < 5, 0.3 * (n - 4.5) * (0.6 - z), 0)
    c = (((0.05 * d * z + 5) * z - 7) * z + 2) * z + b + c
    square = z * z
    near = ((((0.4 * square + 6.3) * square + 36) * square + 94.5) / c - square - 3) / b + 1
    near = xp.expm1(a * square * near * near)

    t = xp.sqrt(n * xp.where((y > 0.05 + a) | (tails > 0.5), near, far))
    cauchy, share = abs(1 / xp.tan(tails * (math.pi / 2))), xp.clip(2 / df - 1, 0, 1)
    return t ** (1 - share) * cauchy**share
