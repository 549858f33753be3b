"""Floating-point building blocks that keep values accurate and gradients finite."""

import itertools
import math
from dataclasses import dataclass
from types import ModuleType
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.tree_util import PyTreeDef
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Float, Int, PyTree, Shaped

from jaxmetrics._src.core import backends
from jaxmetrics._src.core.exporting import exportable
from jaxmetrics._src.core.types import AnyArray, Tree


def working_float() -> np.dtype:
    """The dtype of arithmetic and of results: float32, or float64 with x64."""
    return jax.dtypes.canonicalize_dtype(np.float64)


def namespace(x: object) -> ModuleType:
    return np if isinstance(x, np.ndarray | np.generic) else jnp


def ratio(numerator: ArrayLike, denominator: ArrayLike, undefined: ArrayLike = np.nan) -> Array:
    """Divide, giving `undefined` for a zero denominator and no NaN in the gradient."""
    zero = denominator == 0
    return jnp.where(zero, undefined, divide(numerator, jnp.where(zero, 1, denominator)))


def divide(numerator: ArrayLike, denominator: ArrayLike) -> Array:
    """A quotient that is exactly 1 for equal numbers, and no more than 1 for a part of a whole.

    A GPU's own division is off by up to two roundings. The correction is harmless anywhere, and is
    left out only where it is known not to be needed.
    """
    exact = backends.platform.value == backends.CPU
    return (jnp.true_divide if exact else _corrected_division)(numerator, denominator)


@jax.jit  # Traced once for each shape, not once for each use.
def _corrected_division(numerator: ArrayLike, denominator: ArrayLike) -> Array:
    quotient = jnp.true_divide(numerator, denominator)
    near, part, whole = lax.stop_gradient((quotient, numerator, denominator))
    part, whole = (jnp.abs(jnp.asarray(x, near.dtype)) for x in (part, whole))
    at_one = (part == whole) | ((part < whole) & (jnp.abs(near) > 1))
    return quotient + jnp.where(at_one, jnp.sign(near) - near, 0)


def nan_unless(defined: Bool[Array, "*leading"], tree: Tree) -> Tree:
    """Multiplies rather than selects, so that the gradient of a void result is NaN too."""
    factor = jnp.where(defined, 1, jnp.nan)
    return jax.tree.map(lambda x: x * along_rows(factor, x).astype(x.dtype), tree)


def root(x: Array) -> Array:
    """The square root, with slope 0 rather than infinity at 0."""
    return jnp.where(x <= 0, 0, jnp.sqrt(jnp.where(x <= 0, 1, x)))


def weighted_average(values: Float[Array, " k"], weights: Shaped[Array, " k"]) -> Float[Array, ""]:
    """Average `values`. An undefined one makes the result NaN unless its weight is 0."""
    undefined = jnp.isnan(values)
    weights = weights.astype(values.dtype)
    mean = ratio(jnp.sum(jnp.where(undefined, 0, values) * weights), jnp.sum(weights))
    return jnp.where(jnp.any(undefined & (weights > 0)), jnp.nan, mean)


def mean_of_defined(values: Float[Array, " k"], weights: Shaped[Array, " k"]) -> Float[Array, ""]:
    """`weighted_average`, which leaves out the values that are undefined."""
    return weighted_average(values, jnp.where(jnp.isnan(values), 0, weights.astype(values.dtype)))


def safe_scale(x: Float[Array, "rows *columns"], headroom: int = 30) -> Float[Array, "*columns"]:
    """A power of two for each column that brings its largest magnitude into [1, 2**headroom].

    Dividing by it is exact, and afterwards sums of squares neither overflow nor underflow.
    """
    return scale_of(jnp.max(jnp.abs(lax.stop_gradient(x)), axis=0), headroom)


def scale_of(largest: Float[Array, "*shape"], headroom: int = 30) -> Float[Array, "*shape"]:
    """The `safe_scale` of numbers whose largest magnitude is known."""
    info = jnp.finfo(largest.dtype)
    bits = jnp.dtype(f"int{info.bits}")
    exponent = lax.bitcast_convert_type(lax.stop_gradient(largest), bits) >> info.nmant
    of_one = 1 - info.minexp
    shifted = exponent - jnp.clip(exponent - of_one, 0, headroom)
    # The reciprocal must be a normal number too, since a compiler may multiply by it instead.
    shifted = jnp.where(exponent == 0, of_one, jnp.minimum(shifted, 2 * of_one - 1))
    return lax.bitcast_convert_type(shifted << info.nmant, largest.dtype)


def ordered_bits(x: Shaped[Array, "*shape"]) -> Int[Array, "*shape"]:
    """Integers that order as the floats do. Of those, it gives the floats' own bits again."""
    integer = jnp.iinfo(jnp.dtype(f"int{8 * x.dtype.itemsize}"))
    bits = lax.bitcast_convert_type(lax.stop_gradient(x), integer.dtype)
    return jnp.where(bits < 0, bits ^ integer.max, bits)


def smallest_safe() -> float:
    """Below this size, what a device flushes to zero is no longer negligible beside a number."""
    info = np.finfo(working_float())
    return float(info.tiny / info.eps)


def along_rows(x: AnyArray, like: AnyArray) -> Any:
    """`x`, which has the leading axes of `like`, shaped to broadcast against it."""
    return x.reshape(x.shape + (1,) * (like.ndim - x.ndim))


def pad_rows(x: AnyArray, multiple: int) -> Any:
    """Append rows of zeros up to a multiple."""
    xp, more = namespace(x), -len(x) % multiple if len(x) else multiple
    if not more:
        return x
    shape = more, *x.shape[1:]
    return xp.concatenate(
        [x, np.zeros(shape, x.dtype) if xp is np else jnp.zeros_like(x, shape=shape)]
    )


@exportable
class DoubleFloat(NamedTuple):
    """A number held as the unevaluated sum of two floats, for twice the precision.

    It carries float64 host data through a float32 program, and running totals that do not drift.
    """

    high: Array
    low: Array

    @classmethod
    def of(cls, x: Array) -> "DoubleFloat":
        return cls(x, jnp.zeros_like(x))

    @property
    def rounded(self) -> Array:
        return self.high + self.low

    def plus(self, other: "DoubleFloat") -> "DoubleFloat":
        # Knuth's two-sum recovers exactly what rounding took from `high`.
        high = self.high + other.high
        taken = high - self.high
        lost = (self.high - (high - taken)) + (other.high - taken)
        low = lost + (self.low + other.low)
        total = high + low
        return DoubleFloat(total, low - (total - high))

    def minus(self, other: "DoubleFloat") -> Array:
        """The difference, rounded only after the leading digits have cancelled."""
        return (self.high - other.high) + (self.low - other.low)

    def scaled(self, power_of_two: ArrayLike) -> "DoubleFloat":
        return DoubleFloat(self.high * power_of_two, self.low * power_of_two)


@exportable
class Digits(NamedTuple):
    """A `DoubleFloat` and the few last bits of a float64 or an int64 that it cannot hold."""

    pair: DoubleFloat
    rest: Array

    def minus(self, other: "Digits") -> Array:
        return self.pair.minus(other.pair) + (self.rest - other.rest)


def flat(tree: PyTree, leading: int = 0) -> Any:
    """All the numbers of a pytree along one axis, after `leading` axes that its arrays share."""
    leaves = [
        x.reshape(*x.shape[:leading], math.prod(x.shape[leading:])) for x in jax.tree.leaves(tree)
    ]
    return leaves[0] if len(leaves) == 1 else namespace(leaves[0]).concatenate(leaves, axis=-1)


@dataclass(frozen=True)
class TreeShape:
    """The structure of a pytree and the shapes of its arrays: what undoes `flat`."""

    structure: PyTreeDef
    shapes: tuple[tuple[int, ...], ...]

    @classmethod
    def of(cls, tree: PyTree, leading: int = 0) -> Self:
        leaves, structure = jax.tree.flatten(tree)
        return cls(structure, tuple(tuple(x.shape[leading:]) for x in leaves))

    @property
    def size(self) -> int:
        return sum(map(math.prod, self.shapes))

    def split(self, numbers: AnyArray) -> list[Any]:
        """The arrays whose numbers lie along the last axis. Axes before that one stay in front."""
        ends = list(itertools.accumulate(map(math.prod, self.shapes)))
        parts = [numbers] if len(ends) == 1 else namespace(numbers).split(numbers, ends[:-1], -1)
        pairs = zip(parts, self.shapes, strict=True)
        return [part.reshape((*numbers.shape[:-1], *shape)) for part, shape in pairs]

    def unflatten(self, numbers: AnyArray) -> PyTree:
        return jax.tree.unflatten(self.structure, self.split(numbers))


class Products(NamedTuple):
    """Of two centred variables, the sums of their products and of their squares."""

    xy: Array
    xx: Array
    yy: Array


def correlation(products: Products) -> Array:
    xy, xx, yy = products
    # Two roots would round a perfect correlation off 1. The mean has their product's slope there.
    spread = jnp.where(xx == yy, xx / 2 + yy / 2, root(xx) * root(yy))
    return jnp.clip(ratio(xy, spread), -1, 1)
