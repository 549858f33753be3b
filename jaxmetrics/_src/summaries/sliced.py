"""A summary of each slice of the rows, by the ids in some columns."""

import itertools
import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, PyTree

from jaxmetrics._src.core.limits import check_cells
from jaxmetrics._src.core.slices import Slices, Slicing, repeated
from jaxmetrics._src.core.sums import invert, take
from jaxmetrics._src.core.units import UnitCounts, Units
from jaxmetrics._src.summaries.base import (
    Basis,
    Kernel,
    Mergeable,
    Need,
    Reweighted,
    Summary,
    Wanted,
)
from jaxmetrics._src.summaries.ranking import run_starts, sort_order


class Numbering(NamedTuple):
    """How the first inputs of a summary say which slice each observation is in."""

    size: int | None  # None for ids of any value, which have to be sorted to be numbered.
    n_inputs: int = 1  # Several make a slice for each combination of their ids.

    def slices(self, ids: Sequence[Array], observations: int) -> Slices:
        """A code of `size` stands for no slice."""
        length = max(map(len, ids))
        if self.size is not None:
            return Slices(ids[0], self.size, observations // length)
        columns = (
            repeated(x.reshape(len(x), -1).astype(jnp.uint32), length // len(x)) for x in ids
        )
        words = jnp.concatenate(list(columns), axis=1)
        order = sort_order(words)
        ascending = jnp.cumsum(run_starts(take(words, order)), dtype=jnp.int32) - 1
        return Slices(take(ascending, invert(order)), length, observations // length)


def sliced(summary: Summary, numbering: Numbering) -> "Sliced":
    """The summary whose statistics have a further first axis, of these slices."""
    inner, within = (
        (summary.inner, summary.numberings) if isinstance(summary, Sliced) else (summary, ())
    )
    numberings = numbering, *within
    return (
        _SlicedSums(inner, numberings)
        if isinstance(inner, Mergeable)
        else Sliced(inner, numberings)
    )


@dataclass(frozen=True)
class Sliced(Summary[PyTree, PyTree]):
    """The inner summary is given one slice for each combination, and a last for the other rows."""

    inner: Summary
    numberings: tuple[Numbering, ...]  # One for each axis of slices.

    def prepare(self, weights: Array, slices: Slicing, /, *inputs: PyTree) -> PyTree:
        slices, inputs = self._slices(len(weights), inputs)
        return self.inner.prepare(weights, slices, *inputs)

    def finish(self, prepared: PyTree, weights: Array) -> PyTree:
        return self._by_axis(self.inner.finish(prepared, weights))

    def unweighted(self, weights: Array, slices: Slicing, /, *inputs: PyTree) -> PyTree:
        slices, inputs = self._slices(len(weights), inputs)
        return self._by_axis(self.inner.unweighted(weights, slices, *inputs))

    def for_replicates(self, prepared: PyTree, units: Units) -> Kernel | Reweighted:
        return self.inner.for_replicates(prepared, units)

    def replicates(self, ready: Kernel | Reweighted, drawn: UnitCounts) -> PyTree:
        return jax.vmap(self._by_axis)(self.inner.replicates(ready, drawn))

    def basis(self, prepared: PyTree, units: Units) -> Basis:
        return self.inner.basis(prepared, units)

    @property
    def identity(self) -> Hashable:
        return self.inner.identity, self.numberings

    @property
    def opaque(self) -> bool:
        return self.inner.opaque

    @property
    def table_size(self) -> int:
        return math.prod(x.size or 1 for x in self.numberings) * max(self.inner.table_size, 1)

    def refusal(self, wanted: Sequence[Wanted]) -> str | None:
        return self.inner.refusal([*wanted, Wanted(Need.FEWER_ROWS, "slices or units of rows")])

    def _slices(
        self, observations: int, inputs: Sequence[PyTree]
    ) -> tuple[Slices, tuple[PyTree, ...]]:
        """The slices, and the inputs that are left for the inner summary."""
        remaining = iter(inputs)
        first, *others = (
            x.slices(list(itertools.islice(remaining, x.n_inputs)), observations)
            for x in self.numberings
        )
        tables = math.prod(x.size for x in (first, *others)) * max(self.inner.table_size, 1)
        check_cells("The slices' tables", tables, "Use fewer slices.")
        slices = first
        for inner in others:
            # A row that is in no slice along any axis goes past the last combination.
            outside = replace(
                inner,
                codes=jnp.where(inner.codes < inner.size, inner.codes, slices.size * inner.size),
            )
            slices = slices.split_by(outside)
            slices = replace(slices, codes=jnp.minimum(slices.codes, slices.size))
        return replace(slices, size=slices.size + 1), tuple(remaining)

    def _by_axis(self, statistics: PyTree) -> PyTree:
        sizes = [x.size or -1 for x in self.numberings]
        return jax.tree.map(lambda x: x[:-1].reshape(*sizes, *x.shape[1:]), statistics)


@dataclass(frozen=True)
class _SlicedSums(Sliced, Mergeable[PyTree, PyTree]):
    inner: Mergeable

    def to_state(self, statistics: PyTree) -> PyTree:
        return self._each(self.inner.to_state)(statistics)

    def merge(self, first: PyTree, second: PyTree) -> PyTree:
        return self._each(self.inner.merge)(first, second)

    def from_state(self, state: PyTree) -> PyTree:
        return self._each(self.inner.from_state)(state)

    def _each(self, function: Callable[..., PyTree]) -> Callable[..., PyTree]:
        for _ in self.numberings:
            function = jax.vmap(function)
        return function
