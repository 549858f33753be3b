"""The normal distribution, for NumPy and JAX arrays alike."""

import math
import statistics
from typing import Any

import jax.numpy as jnp
import jax.scipy.special
import numpy as np

from jaxmetrics._src.core.numerics import namespace


def normal_cdf(z: Any) -> Any:
    if namespace(z) is jnp:
        return jax.scipy.special.ndtr(z)
    return np.vectorize(math.erfc, [float])(-z / math.sqrt(2)).astype(z.dtype) / 2


def normal_quantile(share: Any) -> Any:
    """Of shares strictly between 0 and 1."""
    if namespace(share) is jnp:
        return jax.scipy.special.ndtri(share)
    return np.vectorize(statistics.NormalDist().inv_cdf, [float])(share).astype(share.dtype)
