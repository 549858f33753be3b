"""An estimate's replicates as a distribution, and the textbook intervals that follow from it.

`Distribution` sorts the replicates once, and `textbook_ends` reads an interval off it. With q(p)
the p-quantile of the replicates and a tail of a on each side (Efron and Tibshirani 1993, "An
Introduction to the Bootstrap"), the ends are

    percentile   q(a)                    q(1 - a)
    basic        2 estimate - q(1 - a)   2 estimate - q(a)
    BCa          q at the shares that `bca_score` gives in place of a and 1 - a

For the replicates 0 to 100, a = 0.05 and an estimate of 40, the first two are [5, 95] and
[-15, 75]. The default interval is built on these, in `intervals`. The normal and Student's
distributions, and a guard against false derivatives, come last here.

The arithmetic is written for NumPy and JAX arrays alike, so that outside `jit` it compiles nothing.
"""

import math
import statistics
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import jax.scipy.special
import numpy as np
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jaxtyping import Array, PyTree

from jaxmetrics._src.core.numerics import namespace, ordered_bits, working_float
from jaxmetrics._src.core.programs import is_traced
from jaxmetrics._src.core.types import AnyArray, Tree

# --------------------------------------------------------------------------------------------------
# The replicates in order
# --------------------------------------------------------------------------------------------------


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
    mean: AnyArray  # Of those, as is the next.
    std_error: AnyArray  # Their standard deviation.
    degenerate: AnyArray  # They are all equal, but for rounding.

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
        scaled = (ordered / 2 - least[..., None] / 2) / scale[..., None]
        mean, spread = mean_and_deviation(scaled, defined)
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


# --------------------------------------------------------------------------------------------------
# The percentile, basic and BCa intervals, and the p-value that counts replicates.
# --------------------------------------------------------------------------------------------------


# With a smaller share of the replicates on one side of the estimate, BCa asks for quantiles far
# beyond the most extreme of them, and its interval would shrink to that one.
_LEAST_SHARE = 0.1
# The ends that each alternative puts a limit on: -1 is the lower, and 1 the upper.
SIDES = {"two-sided": (-1, 1), "less": (1,), "greater": (-1,)}


def bca_score(
    z: AnyArray, bias: AnyArray, acceleration: AnyArray, least_stretch: float
) -> AnyArray:
    """The normal score of the replicates at which Efron's (1987) interval ends.

    It is z0 + (z0 + z) / (1 - a (z0 + z)), where z is the score of the percentile interval's end,
    a the `acceleration`, and the `bias` z0 the score of the share of replicates below the estimate.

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
    """From how many replicates of a difference lie at zero or beyond.

    For one side it is (1 + that count) / (1 + the defined replicates), and for two it is twice the
    smaller. If 4 of 999 replicates are at or below zero, the two-sided p is 2 * 5 / 1000 = 0.01.
    """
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
    estimates, drawn = [], []
    for (path, value), values in zip(leaves, stacked, strict=True):
        xp = jnp if is_traced((value, values)) else np
        value, values = (xp.asarray(x, working_float()) for x in (value, values))
        if values.shape[1:] != value.shape or values.ndim == value.ndim or not len(values):
            where = jax.tree_util.keystr(path)
            raise ValueError(
                f"estimate{where} has shape {value.shape}, and replicates{where} {values.shape}. "
                "They need the estimate's shape after a first axis of one or more replicates."
            )
        estimates.append(value)
        drawn.append(values)
    return jax.tree.unflatten(structure, estimates), jax.tree.unflatten(structure, drawn)


def interval_arrays(
    static: tuple[str, float, tuple[int, ...]], estimate: AnyArray, replicates: AnyArray
) -> dict[str, Any]:
    """The arrays of a percentile or basic `Interval`, by the method, the level and the sides."""
    (method, level, sides), xp = static, namespace(replicates)
    drawn, ones = Distribution.of(estimate, replicates), xp.ones_like(estimate)
    tail, side = ones[None] * ((1 - level) / len(sides)), xp.stack([-ones, ones])
    ends = textbook_ends(method, drawn, 0 * ones, tail, side)
    low, high = ends
    if -1 not in sides:
        low = xp.where(xp.isnan(low), low, -np.inf)
    if 1 not in sides:
        high = xp.where(xp.isnan(high), high, np.inf)
    return drawn.fields | {"low": low, "high": high}


# --------------------------------------------------------------------------------------------------
# The normal and Student's distributions
# --------------------------------------------------------------------------------------------------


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
    z, step = np.zeros_like(t), 4.0
    while step > 1e-6:
        z = np.where(student_quantile(z + step, df) <= t, z + step, z)
        step /= 2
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


# --------------------------------------------------------------------------------------------------
# Numbers that have no derivative, and say so in place of giving a wrong one
# --------------------------------------------------------------------------------------------------


def held_constant(tree: Tree) -> Tree:
    return lax.stop_gradient(tree) if is_traced(tree) else tree


def without_derivative(result: Tree, of: AnyArray) -> Tree:
    """Arrays that depend on `of`, and are shaped like it. Their `grad` raises; their `jvp` is NaN.

    A rule that raised at once would also refuse the gradient of an estimate, since JAX carries
    tangents through all the results, whether or not they are used.
    """
    if not is_traced(of):
        return result
    return jax.tree.map(lambda x: _tied(lax.stop_gradient(x), jnp.asarray(of)), result)


@jax.custom_jvp
def _tied(x: Array, of: Array) -> Array:
    return x


@_tied.defjvp
def _tangent(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    return _tied(*primals), _refusal.bind(tangents[1])


def _nan_like(x: Array) -> Array:
    return x * jnp.nan


def _refuse(cotangent: Array | ad.Zero, operand: object) -> list[Array | None]:
    if isinstance(cotangent, ad.Zero):
        return [None]
    raise ValueError(
        "A p-value, and the ends of an expanded or BCa interval, rest on counts of replicates, and "
        'so have no derivative. The estimate, std_error and the ends by method="percentile" have.'
    )


_refusal = Primitive("no_derivative")
_refusal.def_impl(_nan_like)
_refusal.def_abstract_eval(lambda x: x)
mlir.register_lowering(_refusal, mlir.lower_fun(_nan_like, multiple_results=False))
batching.defvectorized(_refusal)
ad.deflinear2(_refusal, _refuse)
