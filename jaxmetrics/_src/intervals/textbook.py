"""The percentile, basic and BCa intervals, and the p-value that counts replicates."""

import numpy as np

from jaxmetrics._src.core.numerics import namespace
from jaxmetrics._src.core.types import AnyArray
from jaxmetrics._src.intervals.distribution import Distribution
from jaxmetrics._src.intervals.quantiles import normal_cdf, normal_quantile

# With a smaller share of the replicates on one side of the estimate, BCa asks for quantiles far
# beyond the most extreme of them, and its interval would shrink to that one.
_LEAST_SHARE = 0.1


def bca_score(
    z: AnyArray, bias: AnyArray, acceleration: AnyArray, least_stretch: float
) -> AnyArray:
    """The normal score of the replicates at which Efron's (1987) interval ends.

    Near its pole the formula runs off to infinity, and past it would swap the two ends.
    `least_stretch` says how near it may come.
    """
    stretch = namespace(z).maximum(1 - acceleration[None] * (bias[None] + z), least_stretch)
    return bias[None] + (bias[None] + z) / stretch


def textbook_ends(
    method: str, drawn: Distribution, acceleration: AnyArray, tail: AnyArray, side: AnyArray
) -> AnyArray:
    """The lower and the upper ends, each of which leaves this tail."""
    xp, estimate = namespace(tail), drawn.estimate[None]
    if method == "bca":
        ends = drawn.quantiles(_bca_shares(drawn, acceleration, -side * normal_quantile(tail)))
    else:
        ends = drawn.quantiles(xp.where(side < 0, tail, 1 - tail))
    if method == "basic":
        ends = estimate + (estimate - ends[::-1])
    ends = xp.where(drawn.degenerate[None], drawn.point[None], ends)
    return xp.where(xp.isnan(estimate), np.nan, ends)


def _bca_shares(drawn: Distribution, acceleration: AnyArray, z: AnyArray) -> AnyArray:
    xp, below, defined = namespace(z), drawn.count_below(), drawn.defined
    share = (below + 1) / (defined + 2)
    usable = (xp.minimum(share, 1 - share) >= _LEAST_SHARE) & (defined > 0)
    # If all replicates lie on one side, the share is put at half a replicate to stay finite.
    bias = normal_quantile(xp.where(usable, xp.clip(below, 0.5, defined - 0.5) / defined, 0.5))
    return xp.where(usable[None], normal_cdf(bca_score(z, bias, acceleration, 1e-6)), np.nan)


def counted_p_value(drawn: Distribution, sides: tuple[int, ...]) -> AnyArray:
    """From how many replicates of a difference lie at zero or beyond."""
    xp, dtype = namespace(drawn.ordered), drawn.estimate.dtype
    against = [(side * drawn.replicates >= 0).sum(axis=0, dtype=dtype) for side in sides]
    p = xp.minimum(1, len(sides) * (1 + xp.stack(against).min(axis=0)) / (drawn.defined + 1))
    return xp.where(xp.isnan(drawn.estimate) | (drawn.defined == 0), np.nan, p)
