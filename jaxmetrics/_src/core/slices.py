"""The parts of the data that each get a value of their own, such as domains or users.

A summary is written once, against `Whole` or `Slices`. With the first its statistics are those of
all the observations, and with the second they gain a first axis of slices.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import ClassVar, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int, Shaped, UInt32

from jaxmetrics._src.core.indexing import take
from jaxmetrics._src.core.numerics import along_rows, ordered_bits, scale_of
from jaxmetrics._src.core.sums import segment_sums, total
from jaxmetrics._src.core.types import Tree

Function = TypeVar("Function", bound=Callable[..., object])


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Whole:
    """All the observations together."""

    shape: ClassVar[tuple[int, ...]] = ()

    def totals(self, x: Float[Array, "rows *k"]) -> Float[Array, "*k"]:
        return total(jnp.moveaxis(x, 0, -1))

    def spread(self, of_slices: Shaped[Array, "*k"]) -> Shaped[Array, "1 *k"]:
        """For each observation, the value of its slice."""
        return of_slices[None]

    def wrapped_totals(self, x: UInt32[Array, "rows *k"]) -> UInt32[Array, "*k"]:
        """The totals of integers, modulo 2**32."""
        return x.sum(axis=0, dtype=x.dtype)

    def argmax(self, x: Float[Array, "rows *k"]) -> Int[Array, "*k"]:
        """A row that has the greatest value of each slice."""
        return jnp.argmax(x, axis=0)

    def largest(self, x: Float[Array, "rows *k"]) -> Float[Array, "*k"]:
        """The largest magnitude in each slice, or 0 if it is empty. It has no gradient."""
        return jnp.abs(lax.stop_gradient(x)).max(axis=0)

    def each(self, function: Function) -> Function:
        """The function that applies `function` to the statistics of each slice."""
        return function

    def of_length(self, observations: int) -> "Whole":
        return self

    def split_by(self, inner: "Slices") -> "Slices":
        return inner


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Slices:
    """Each observation is in one of `size` slices.

    One code stands for `repeat` observations in a row, as a sequence's domain does for its tokens.
    """

    codes: Int[Array, " codes"]
    size: int = field(metadata={"static": True})
    repeat: int = field(default=1, metadata={"static": True})

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.size,)

    @property
    def by_observation(self) -> Int[Array, " rows"]:
        return repeated(self.codes, self.repeat)

    def totals(self, x: Float[Array, "rows *k"]) -> Float[Array, "slices *k"]:
        return segment_sums(sums_of_runs(x, self.repeat), self.codes, self.size)

    def spread(self, of_slices: Shaped[Array, "slices *k"]) -> Shaped[Array, "rows *k"]:
        return repeated(take(of_slices, self.codes), self.repeat)

    def wrapped_totals(self, x: UInt32[Array, "rows *k"]) -> UInt32[Array, "slices *k"]:
        return jax.ops.segment_sum(x, self.by_observation, self.size)

    def argmax(self, x: Float[Array, "rows *k"]) -> Int[Array, "slices *k"]:
        """By integers, since a GPU has no quick way to scatter the maximum of floats."""
        greatest = functools.partial(
            jax.ops.segment_max, segment_ids=self.by_observation, num_segments=self.size
        )
        bits, rows = ordered_bits(x), lax.broadcasted_iota(jnp.int32, x.shape, 0)
        return jnp.maximum(greatest(jnp.where(bits == self.spread(greatest(bits)), rows, 0)), 0)

    def largest(self, x: Float[Array, "rows *k"]) -> Float[Array, "slices *k"]:
        by_code = ordered_bits(jnp.abs(x)).reshape(-1, self.repeat, *x.shape[1:]).max(axis=1)
        bits = jax.ops.segment_max(by_code, self.codes, self.size)
        return lax.bitcast_convert_type(jnp.maximum(bits, 0), x.dtype)

    def each(self, function: Function) -> Function:
        return jax.vmap(function)

    def of_length(self, observations: int) -> "Slices":
        """The same slices, where each code stands for more observations or for fewer."""
        return replace(self, repeat=observations // len(self.codes))

    def split_by(self, inner: "Slices") -> "Slices":
        """A slice for each pair of one of these and one of `inner`, which varies fastest."""
        repeat = min(self.repeat, inner.repeat)
        outer_codes, inner_codes = (repeated(x.codes, x.repeat // repeat) for x in (self, inner))
        return Slices(outer_codes * inner.size + inner_codes, self.size * inner.size, repeat)


Slicing: TypeAlias = Whole | Slices
WHOLE = Whole()


def in_safe_units(
    parts: Tree,
    leading: Float[Array, "rows *columns"],
    weights: Float[Array, "rows *cells"],
    slices: Slicing,
) -> tuple[Tree, Float[Array, "..."]]:
    """Arrays divided by the `safe_scale` of `leading` in each slice, and those scales.

    In one scale for all, a slice of huge numbers would flush the squares of the others to zero.
    Rows of weight 0 have no say in it, and are zeroed where their squares would overflow.
    """
    counted = along_rows(weights > 0, leading)
    scale = scale_of(slices.largest(jnp.where(counted, leading, 0)))
    by_row = slices.spread(scale)
    kept = counted | (jnp.abs(leading / by_row) < 2.0**60)
    return jax.tree.map(lambda x: jnp.where(kept, x, 0) / by_row, parts), scale


def repeated(x: Shaped[Array, "rows *k"], times: int) -> Shaped[Array, "more_rows *k"]:
    return x if times == 1 else jnp.repeat(x, times, axis=0)


def sums_of_runs(x: Float[Array, "rows *k"], length: int) -> Float[Array, "runs *k"]:
    """The sum of each `length` rows in a row."""
    return x if length == 1 else total(jnp.moveaxis(x.reshape(-1, length, *x.shape[1:]), 1, -1))
