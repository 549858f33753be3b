"""The percentile, basic and BCa intervals, and the p-value that counts replicates."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PyTree

from jaxmetrics._src.core.numerics import namespace, working_float
from jaxmetrics._src.core.programs import is_traced
from jaxmetrics._src.core.types import AnyArray
from jaxmetrics._src.distributions.distribution import Distribution
from jaxmetrics._src.distributions.quantiles import normal_cdf, normal_quantile

# With a smaller share of the replicates on one side of the estimate, BCa asks for quantiles far
# beyond the most extreme of them, and its interval would shrink to that one.
_LEAST_SHARE = 0.1
# The ends that each alternative puts a limit on: -1 is the lower, and 1 the upper.
SIDES = {"two-sided": (-1, 1), "less": (1,), "greater": (-1,)}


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


def checked_replicates(estimate: PyTree, replicates: PyTree) -> tuple[PyTree, PyTree]:
    """The caller's own estimates and replicates, as like pytrees of arrays of floats."""
    leaves, structure = jax.tree.leaves_with_path(estimate), jax.tree.structure(estimate)
    try:
        stacked = structure.flatten_up_to(replicates)  # type: ignore[attr-defined]
    except ValueError as error:
        raise ValueError(
            "replicates must be a pytree like estimate, with each array stacked along a first "
            "axis. Stack a list of results with jax.tree.map(lambda *x: jnp.stack(x), *results)."
        ) from error
    pairs = []
    for (path, value), values in zip(leaves, stacked, strict=True):
        xp = jnp if is_traced((value, values)) else np
        value, values = (xp.asarray(x, working_float()) for x in (value, values))
        if values.shape[1:] != value.shape or values.ndim == value.ndim or not len(values):
            where = jax.tree_util.keystr(path)
            raise ValueError(
                f"estimate{where} has shape {value.shape}, and replicates{where} {values.shape}. "
                "They need the estimate's shape after a first axis of one or more replicates."
            )
        pairs.append((value, values))
    estimates, stacked = ([pair[i] for pair in pairs] for i in (0, 1))
    return jax.tree.unflatten(structure, estimates), jax.tree.unflatten(structure, stacked)


def interval_arrays(
    static: tuple[str, float, tuple[int, ...]], estimate: AnyArray, replicates: AnyArray
) -> dict[str, Any]:
    """The arrays of a percentile or basic `Interval`, by the method, the level and the sides."""
    (method, level, sides), xp = static, namespace(replicates)
    drawn, ones = Distribution.of(estimate, replicates), xp.ones_like(estimate)
    tail, side = ones[None] * ((1 - level) / len(sides)), xp.stack([-ones, ones])
    ends = textbook_ends(method, drawn, 0 * ones, tail, side)
    low, high = (
        end if i in sides else xp.where(xp.isnan(end), end, i * np.inf)
        for end, i in zip(ends, (-1, 1), strict=True)
    )
    return drawn.fields | {"low": low, "high": high}
