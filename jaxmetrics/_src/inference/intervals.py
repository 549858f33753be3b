"""From replicates to confidence intervals, for NumPy and JAX arrays alike."""

import statistics
from dataclasses import dataclass
from typing import Any, Literal, Self, TypeAlias, get_args

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from jaxmetrics._src.core.limits import check_choice, check_level
from jaxmetrics._src.core.numerics import namespace
from jaxmetrics._src.core.types import AnyArray
from jaxmetrics._src.inference.distributions import normal_cdf, normal_quantile
from jaxmetrics._src.results.types import Interval

Method: TypeAlias = Literal["auto", "bca", "percentile", "basic"]
ByEntry: TypeAlias = Float[AnyArray, "*entries"]

# A replicate adds its rows in another order than the estimate does. Values this many roundings
# apart are the same number.
_ROUNDINGS = 4
# With a smaller share of the replicates on one side of the estimate, BCa asks for quantiles far
# beyond the most extreme of them, and its interval would shrink to that one.
_LEAST_SHARE = 0.1


@dataclass(frozen=True)
class IntervalRule:
    method: str
    level: float
    correction: str | None = None

    @classmethod
    def checked(cls, method: Any, confidence_level: Any, correction: Any = None) -> Self:
        check_choice("method", method, get_args(Method))
        check_choice("correction", correction, ("holm", None))
        return cls(method, check_level("confidence_level", confidence_level), correction)


def interval(
    rule: IntervalRule,
    estimate: ByEntry,
    replicates: Float[AnyArray, "n_resamples *entries"],
    acceleration: ByEntry | None = None,
    magnitude: ByEntry | float = 0.0,
) -> Interval:
    """The interval of each entry, leaving out NaN replicates.

    BCa alone takes `acceleration`. `magnitude` is as for `agree`.
    """
    xp = namespace(replicates)
    ordered = _sorted(xp.moveaxis(replicates, 0, -1))
    undefined = xp.isnan(replicates).sum(axis=0, dtype=np.int32)
    defined = (len(replicates) - undefined).astype(estimate.dtype)
    shares = [xp.full_like(estimate, (1 + side * rule.level) / 2) for side in (-1, 1)]
    if acceleration is not None:
        below = xp.where(
            agree(replicates, estimate[None], magnitude), 0.5, replicates < estimate[None]
        )
        shares = _bca_shares(
            below.sum(axis=0, dtype=defined.dtype), defined, acceleration, rule.level
        )
    ends = [_quantile(ordered, defined, share) for share in shares]
    if rule.method == "basic":
        ends = [estimate + (estimate - end) for end in ends[::-1]]

    least, most = ordered[..., 0], _nth(ordered, defined - 1)
    degenerate = agree(least, most, magnitude) & ~xp.isnan(estimate)
    point = xp.where(agree(least, estimate, magnitude), estimate, least)
    spread = xp.where(degenerate & (defined > 1), 0, _std_error(replicates, defined, least, most))
    low, high, spread = (
        xp.where(xp.isnan(estimate), np.nan, x)
        for x in (*(xp.where(degenerate, point, end) for end in ends), spread)
    )
    fields: Any = estimate, low, high, spread, replicates, undefined, degenerate
    return Interval(*fields, rule.method, rule.level)  # type: ignore[call-arg, arg-type]


def agree(a: Any, b: Any, magnitude: Any = 0.0) -> Any:
    """Whether two values differ by no more than their rounding, or that of a larger `magnitude`."""
    xp = namespace(a)
    size = xp.maximum(xp.minimum(abs(a), abs(b)), xp.broadcast_to(magnitude, a.shape))
    tolerance = xp.where(xp.isinf(size), 0, _ROUNDINGS * float(np.finfo(a.dtype).eps) * size)
    return (a == b) | (abs(a - b) <= tolerance)


def _sorted(x: Any) -> Any:
    """Ascending along the last axis, with NaN last."""
    if namespace(x) is np:
        return np.sort(x)
    integer = jnp.iinfo(jnp.dtype(f"int{8 * x.dtype.itemsize}"))  # XLA sorts these far faster.

    def flip(bits: Array) -> Array:
        return jnp.where(bits < 0, bits ^ integer.max, bits)

    bits = jnp.where(jnp.isnan(x), integer.max, lax.bitcast_convert_type(x, integer.dtype))
    return lax.bitcast_convert_type(flip(lax.sort(flip(bits), is_stable=False)), x.dtype)


def _nth(ordered: Any, place: Any) -> Any:
    xp = namespace(ordered)
    index = xp.where(place > 0, place, 0).astype(np.int32)
    return xp.take_along_axis(ordered, index[..., None], axis=-1)[..., 0]


def _quantile(ordered: Any, defined: Any, share: Any) -> Any:
    """NumPy's linear quantile of the first `defined` values, which may be infinite."""
    xp, place = namespace(ordered), share * (defined - 1)
    below, above = _nth(ordered, xp.floor(place)), _nth(ordered, xp.ceil(place))
    between = below + (above - below) * (place - xp.floor(place))
    return xp.where(xp.isnan(share), np.nan, xp.where(xp.isinf(below), below, between))


def _bca_shares(below: Any, defined: Any, acceleration: Any, level: float) -> list[Any]:
    """The quantiles of Efron's (1987) bias-corrected and accelerated interval."""
    xp, share = namespace(below), (below + 1) / (defined + 2)
    usable = (xp.minimum(share, 1 - share) >= _LEAST_SHARE) & (defined > 0)
    # If all replicates lie on one side, the share is put at half a replicate to stay finite.
    bias = normal_quantile(xp.where(usable, xp.clip(below, 0.5, defined - 0.5) / defined, 0.5))
    z = statistics.NormalDist().inv_cdf((1 - level) / 2)
    # Past its pole the formula would turn back, and swap the two ends.
    scores = (bias + x / xp.maximum(1 - acceleration * x, 1e-6) for x in (bias + z, bias - z))
    return [xp.where(usable, normal_cdf(score), np.nan) for score in scores]


def _std_error(replicates: Any, defined: Any, least: Any, most: Any) -> Any:
    xp = namespace(replicates)
    scale = most / 2 - least / 2  # So that the squares neither overflow nor vanish.
    values = (replicates / 2 - least[None] / 2) / scale[None]
    squares = xp.nansum((values - xp.nansum(values, axis=0)[None] / defined[None]) ** 2, axis=0)
    spread = xp.where(defined > 1, 2 * xp.sqrt(squares / (defined - 1)) * scale, np.nan)
    return xp.where(xp.isinf(least) | xp.isinf(most), np.inf, spread)
