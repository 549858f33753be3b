"""An estimate with its replicates in order, for NumPy and JAX arrays alike."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from jaxmetrics._src.core.numerics import namespace, ordered_bits
from jaxmetrics._src.core.types import AnyArray
from jaxmetrics._src.distributions.derivatives import held_constant

# A replicate adds its rows in another order than the estimate does. Values this many roundings
# apart are the same number.
_ROUNDINGS = 4


class Distribution(NamedTuple):
    """Each field has the estimate's shape, and the first two have an axis of replicates too."""

    replicates: AnyArray  # Along the first axis.
    ordered: AnyArray  # Along the last axis, with NaN last.
    estimate: AnyArray
    magnitude: AnyArray | float  # As for `agree`.
    defined: AnyArray  # How many replicates are not NaN, as a float.
    mean: AnyArray
    std_error: AnyArray
    degenerate: AnyArray

    @classmethod
    def of(
        cls, estimate: AnyArray, replicates: AnyArray, magnitude: AnyArray | float = 0.0
    ) -> "Distribution":
        xp = namespace(replicates)
        ordered = ascending(xp.moveaxis(replicates, 0, -1))
        defined = (~xp.isnan(ordered)).sum(axis=-1, dtype=np.int32).astype(estimate.dtype)
        least, most = ordered[..., 0], nth(ordered, defined[None] - 1)[0]
        degenerate = agree(least, most, magnitude) & ~xp.isnan(estimate)

        # So that the squares neither overflow nor vanish. Neither has a say in a derivative.
        least, scale = held_constant((least, most / 2 - least / 2))
        mean, spread = mean_and_deviation(
            (ordered / 2 - least[..., None] / 2) / scale[..., None], defined
        )
        spread = xp.where(xp.isinf(least) | xp.isinf(most), np.inf, 2 * spread * scale)
        spread = xp.where(degenerate & (defined > 1), 0, spread)
        mean = xp.where(degenerate, least, least + 2 * mean * scale)
        spread = xp.where(xp.isnan(estimate), np.nan, spread)
        return cls(replicates, ordered, estimate, magnitude, defined, mean, spread, degenerate)

    @property
    def fields(self) -> dict[str, Any]:
        """Those of an `Interval` that do not depend on its method."""
        return {
            "estimate": self.estimate,
            "std_error": self.std_error,
            "replicates": self.replicates,
            "n_undefined": len(self.replicates) - self.defined.astype(np.int32),
            "degenerate": self.degenerate,
        }

    @property
    def point(self) -> AnyArray:
        """What the replicates all are, if they are `degenerate`."""
        xp, least = namespace(self.ordered), self.ordered[..., 0]
        # The estimate is summed in longer runs than a replicate, and so is rounded more.
        magnitude = xp.maximum(self.magnitude, 16 * xp.abs(self.estimate))
        return xp.where(agree(least, self.estimate, magnitude), self.estimate, least)

    def skew(self) -> AnyArray:
        """Of the replicates, within -1 and 1 as that of a sum of Poisson terms is."""
        xp = namespace(self.ordered)
        scores = (self.ordered - self.mean[..., None]) / self.std_error[..., None]
        cubes = xp.nansum(scores * scores * scores, axis=-1)
        return xp.clip(xp.nan_to_num(cubes / self.defined), -1, 1)

    def count_below(self) -> AnyArray:
        """The replicates below the estimate, a tie counting half."""
        xp, estimate = namespace(self.ordered), self.estimate[None]
        tied = agree(self.replicates, estimate, self.magnitude)
        below = (self.replicates < estimate).astype(estimate.dtype)
        return xp.where(tied, 0.5, below).sum(axis=0)

    def quantiles(self, shares: AnyArray) -> AnyArray:
        """NumPy's linear quantiles, for shares along a first axis. Replicates may be infinite."""
        xp, place = namespace(self.ordered), shares * (self.defined[None] - 1)
        below, above = nth(self.ordered, xp.floor(place)), nth(self.ordered, xp.ceil(place))
        between = below + (above - below) * (place - xp.floor(place))
        return xp.where(xp.isnan(shares), np.nan, xp.where(xp.isinf(below), below, between))


def agree(a: AnyArray, b: AnyArray, magnitude: AnyArray | float = 0.0) -> AnyArray:
    """Whether two values differ by no more than their rounding, or that of a larger `magnitude`."""
    xp = namespace(a)
    size = xp.maximum(xp.minimum(abs(a), abs(b)), xp.broadcast_to(magnitude, a.shape))
    tolerance = xp.where(xp.isinf(size), 0, _ROUNDINGS * float(np.finfo(a.dtype).eps) * size)
    return (a == b) | (abs(a - b) <= tolerance)


def mean_and_deviation(values: AnyArray, defined: AnyArray) -> tuple[AnyArray, AnyArray]:
    """The mean and standard deviation along the last axis, of the values that are not NaN."""
    xp = namespace(values)
    known = ~xp.isnan(values)
    values = xp.where(known, values, 0)
    mean = values.sum(axis=-1) / defined
    squares = (xp.where(known, values - mean[..., None], 0) ** 2).sum(axis=-1)
    return mean, xp.where(defined > 1, xp.sqrt(squares / (defined - 1)), np.nan)


def ascending(x: AnyArray) -> AnyArray:
    """Along the last axis, with NaN last."""
    if isinstance(x, np.ndarray):
        return np.sort(np.ascontiguousarray(x))
    return _sorted_as_integers(x)


@jax.custom_jvp
def _sorted_as_integers(x: Array) -> Array:
    """XLA sorts those far faster."""
    bits = ordered_bits(jnp.where(jnp.isnan(x), np.nan, x))
    return lax.bitcast_convert_type(ordered_bits(lax.sort(bits, is_stable=False)), x.dtype)


@_sorted_as_integers.defjvp
def _sorted_tangents(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    return jax.jvp(jnp.sort, primals, tangents)


def nth(ordered: AnyArray, places: AnyArray) -> AnyArray:
    """Entries of the last axis, at places that lie along a first axis."""
    xp = namespace(ordered)
    index = xp.where(places > 0, places, 0).astype(np.int32)
    return xp.take_along_axis(ordered[None], index[..., None], axis=-1)[..., 0]
