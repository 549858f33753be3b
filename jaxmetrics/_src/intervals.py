"""From replicates to a confidence interval."""

import functools
import statistics
from typing import Literal, TypeAlias

import jax
import jax.numpy as jnp
from jax import lax
from jax.scipy.special import ndtr, ndtri
from jaxtyping import Array, Float

from jaxmetrics._src.numerics import ratio, safe_scale
from jaxmetrics._src.results import Interval

Method: TypeAlias = Literal["auto", "bca", "percentile", "basic"]

# A replicate adds its rows in another order than the estimate does. Values this many roundings
# apart are the same number.
_ROUNDINGS = 4
# With a smaller share of the replicates on one side of the estimate, BCa asks for quantiles far
# beyond the most extreme of them, and its interval would shrink to that one.
_LEAST_SHARE = 0.1


def interval(
    estimate: Float[Array, "*shape"],
    replicates: Float[Array, "n_resamples *shape"],
    method: str,
    confidence_level: float,
    acceleration: Float[Array, "*shape"] | None = None,
    magnitude: Float[Array, "*shape"] | None = None,
) -> Interval:
    """The interval of each entry, leaving out NaN replicates.

    BCa alone takes `acceleration`. `magnitude` is as for `agree`.
    """
    of_entry = functools.partial(_scalar_interval, method=method, level=confidence_level)
    fields = jax.vmap(of_entry)(
        estimate.ravel(),
        replicates.reshape(len(replicates), -1).T,
        None if acceleration is None else acceleration.ravel(),
        jnp.zeros(estimate.size, estimate.dtype) if magnitude is None else magnitude.ravel(),
    )
    low, high, std_error, n_undefined, degenerate = (x.reshape(estimate.shape) for x in fields)
    return Interval(
        estimate,
        low,
        high,
        std_error,
        replicates,
        n_undefined,
        degenerate,
        method,
        confidence_level,
    )


def agree(a: Array, b: Array, magnitude: Array | float = 0.0) -> Array:
    """Whether two values differ by no more than their rounding, or that of a larger `magnitude`."""
    size = jnp.maximum(jnp.minimum(jnp.abs(a), jnp.abs(b)), magnitude)
    tolerance = jnp.where(jnp.isinf(size), 0, _ROUNDINGS * jnp.finfo(a.dtype).eps * size)
    return (a == b) | (jnp.abs(a - b) <= tolerance)


def _scalar_interval(
    estimate: Float[Array, ""],
    replicates: Float[Array, " n_resamples"],
    acceleration: Float[Array, ""] | None,
    magnitude: Float[Array, ""],
    *,
    method: str,
    level: float,
) -> tuple[Array, ...]:
    defined = jnp.sum(~jnp.isnan(replicates), dtype=jnp.int32)
    ordered = _sorted(replicates)
    if acceleration is None:
        shares = jnp.array([1 - level, 1 + level], replicates.dtype) / 2
    else:
        below = jnp.where(agree(replicates, estimate, magnitude), 0.5, replicates < estimate)
        shares = _bca_shares(below.astype(estimate.dtype).sum(), defined, acceleration, level)
    ends = _quantiles(ordered, defined, shares)
    if method == "basic":
        ends = estimate + (estimate - ends[::-1])

    least = ordered[0]
    degenerate = agree(least, ordered[defined - 1], magnitude) & ~jnp.isnan(estimate)
    point = jnp.where(agree(least, estimate, magnitude), estimate, least)
    ends = jnp.where(degenerate, point, ends)
    std_error = jnp.where(degenerate & (defined > 1), 0, _std_error(replicates, defined))
    ends, std_error = (jnp.where(jnp.isnan(estimate), jnp.nan, x) for x in (ends, std_error))
    return ends[0], ends[1], std_error, len(replicates) - defined, degenerate


def _sorted(x: Float[Array, " n"]) -> Float[Array, " n"]:
    """Ascending, with NaN last. Integers sort many times faster than floats."""
    integer = jnp.iinfo(jnp.dtype(f"int{8 * x.dtype.itemsize}"))

    def flip(bits: Array) -> Array:
        return jnp.where(bits < 0, bits ^ integer.max, bits)

    bits = jnp.where(jnp.isnan(x), integer.max, lax.bitcast_convert_type(x, integer.dtype))
    return lax.bitcast_convert_type(flip(lax.sort(flip(bits), is_stable=False)), x.dtype)


def _quantiles(ordered: Array, defined: Array, shares: Float[Array, " 2"]) -> Float[Array, " 2"]:
    """NumPy's linear quantiles of the first `defined` values, which may be infinite."""
    position = shares * jnp.maximum(defined - 1, 0)
    below, above = (ordered[f(position).astype(jnp.int32)] for f in (jnp.floor, jnp.ceil))
    between = below + (above - below) * (position - jnp.floor(position))
    return jnp.where(jnp.isnan(shares), jnp.nan, jnp.where(jnp.isinf(below), below, between))


def _bca_shares(
    below: Array, defined: Array, acceleration: Array, level: float
) -> Float[Array, " 2"]:
    """The quantiles of Efron's (1987) bias-corrected and accelerated interval."""
    # If all replicates lie on one side, the share is put at half a replicate to stay finite.
    bias = ndtri(ratio(jnp.clip(below, 0.5, defined - 0.5), defined, 0.5))
    z = -statistics.NormalDist().inv_cdf((1 - level) / 2)
    shifted = bias + jnp.array([-z, z], below.dtype)
    # Past its pole the formula would turn back, and swap the two ends.
    shares = ndtr(bias + shifted / jnp.maximum(1 - acceleration * shifted, 1e-6))
    rarer = (jnp.minimum(below, defined - below) + 1) / (defined + 2)
    return jnp.where(rarer < _LEAST_SHARE, jnp.nan, shares)


def _std_error(replicates: Array, defined: Array) -> Float[Array, ""]:
    counted = ~jnp.isnan(replicates)
    values = jnp.where(counted, replicates, 0)
    scale = safe_scale(values)
    values = values / scale
    deviations = jnp.where(counted, values - ratio(values.sum(), defined), 0)
    spread = jnp.sqrt(ratio(jnp.sum(deviations**2), jnp.maximum(defined - 1, 0))) * scale
    return jnp.where(jnp.isinf(replicates).any(), jnp.inf, spread)
