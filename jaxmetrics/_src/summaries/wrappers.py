"""Summaries that are made of another: for each column, for each slice, or as a mean over units."""

import itertools
import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int, PyTree

from jaxmetrics._src.core.limits import check_fits
from jaxmetrics._src.core.loops import in_turn
from jaxmetrics._src.core.numerics import ratio
from jaxmetrics._src.core.slices import Slices, Slicing, repeated
from jaxmetrics._src.core.sums import invert, take, total
from jaxmetrics._src.core.units import UnitCounts, Units
from jaxmetrics._src.inputs.readers import SortKeys
from jaxmetrics._src.summaries.base import (
    Basis,
    Kernel,
    KernelCost,
    Mergeable,
    Need,
    Reweighted,
    Summary,
)
from jaxmetrics._src.summaries.ranking import Score, run_starts, sort_order
from jaxmetrics._src.summaries.sums import Terms, features_of

# --------------------------------------------------------------------------------------------------
# Ways to apply a summary of one column to several.
# --------------------------------------------------------------------------------------------------


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Columns:
    """What each column's summary made, along a first axis."""

    each: PyTree
    slice_axes: int = field(metadata={"static": True})  # In the statistics, these come first.

    @property
    def cost(self) -> KernelCost:
        """Where `each` holds the columns' kernels."""
        return self.each.cost


@dataclass(frozen=True)
class EachColumn(Summary[Columns, PyTree]):
    """Stacks the statistics of every column. They are finished in turn, to bound memory."""

    column: Summary

    def prepare(self, weights: Array, slices: Slicing, /, *inputs: PyTree) -> Columns:
        axes = 1 if weights.ndim > 1 else None, None, *(1 for _ in inputs)
        each = jax.vmap(self.column.prepare, axes)(weights, slices, *inputs)
        return Columns(each, len(slices.shape))

    def finish(self, prepared: Columns, weights: Array) -> PyTree:
        if weights.ndim > 1:
            by_column = lax.map(lambda both: self.column.finish(*both), (prepared.each, weights.T))
        else:
            by_column = lax.map(lambda one: self.column.finish(one, weights), prepared.each)
        return jax.tree.map(lambda x: jnp.moveaxis(x, 0, prepared.slice_axes), by_column)

    def for_replicates(self, prepared: Columns, units: Units) -> Any:
        def of_column(prepared: PyTree, weights: Array) -> Kernel | Reweighted:
            return self.column.for_replicates(prepared, replace(units, weights=weights))

        axes = 0, 1 if units.weights.ndim > 1 else None
        return replace(prepared, each=jax.vmap(of_column, axes)(prepared.each, units.weights))

    def replicates(self, ready: Any, drawn: UnitCounts) -> PyTree:
        by_column = in_turn(lambda x: self.column.replicates(x, drawn), ready.each)
        return jax.tree.map(lambda x: jnp.moveaxis(x, 0, 1 + ready.slice_axes), by_column)


@dataclass(frozen=True)
class OneVsRest(EachColumn):
    """`EachColumn` of labels and keys, where the labels may be class numbers."""

    def prepare(self, weights: Array, slices: Slicing, /, *inputs: PyTree) -> Columns:
        labels, keys = inputs
        return super().prepare(weights, slices, indicators(labels, keys.words.shape[1]), keys)


@dataclass(frozen=True)
class Pooled(Summary[PyTree, Score]):
    """Every entry of labels and keys as a row of its own, with the weight of the row it was in."""

    column: Summary[PyTree, Score]
    size: int
    kept: tuple[int, ...] | None = None  # The columns that count, if not all.

    def prepare(self, weights: Array, slices: Slicing, labels: Array, keys: SortKeys) -> PyTree:
        labels, words = indicators(labels, self.size), keys.words
        if self.kept is not None:
            labels, words = labels[:, np.array(self.kept)], words[:, np.array(self.kept)]
        pooled, weights = SortKeys(words.reshape(-1, words.shape[-1])), self._by_entry(weights)
        return self.column.prepare(weights, slices.of_length(len(weights)), labels.ravel(), pooled)

    def finish(self, prepared: PyTree, weights: Array) -> Score:
        return self.column.finish(prepared, self._by_entry(weights))

    def for_replicates(self, prepared: PyTree, units: Units) -> Kernel | Reweighted:
        weights, positions = self._by_entry(units.weights), units.positions * self._width
        of_entries = replace(units, weights=weights, positions=positions)
        return self.column.for_replicates(prepared, of_entries)

    def replicates(self, ready: Kernel | Reweighted, drawn: UnitCounts) -> Score:
        return self.column.replicates(ready, drawn)

    @property
    def _width(self) -> int:
        return self.size if self.kept is None else len(self.kept)

    def _by_entry(self, weights: Array) -> Array:
        return weights.ravel() if weights.ndim > 1 else jnp.repeat(weights, self._width)


def indicators(labels: Int[Array, "rows *classes"], size: int) -> Int[Array, "rows classes"]:
    """One 0/1 column for each class. Multilabel truth is that already."""
    return labels if labels.ndim == 2 else jax.nn.one_hot(labels, size, dtype=labels.dtype)


# --------------------------------------------------------------------------------------------------
# A summary of each slice of the rows, by the ids in some columns.
# --------------------------------------------------------------------------------------------------


class Numbering(NamedTuple):
    """How the first inputs of a summary say which slice each observation is in."""

    size: int | None  # None for ids of any value, which have to be sorted to be numbered.
    n_inputs: int = 1  # Several make a slice for each combination of their ids.

    def slices(self, ids: Sequence[Array], observations: int) -> Slices:
        """A code of `size` stands for no slice."""
        length = max(map(len, ids))
        if self.size is not None:
            return Slices(ids[0], self.size, observations // length)

        def as_words(x: Array) -> Array:
            return repeated(x.reshape(len(x), -1).astype(jnp.uint32), length // len(x))

        # An id's code is the number of distinct ids that sort before it.
        words = jnp.concatenate([as_words(x) for x in ids], axis=1)
        order = sort_order(words)
        ascending = jnp.cumsum(run_starts(take(words, order)), dtype=jnp.int32) - 1
        return Slices(take(ascending, invert(order)), length, observations // length)


def sliced(summary: Summary, numbering: Numbering) -> "Sliced":
    """The summary whose statistics have a further first axis, of these slices."""
    numberings: tuple[Numbering, ...] = (numbering,)
    if isinstance(summary, Sliced):
        numberings += summary.numberings
        summary = summary.inner
    if isinstance(summary, Mergeable):
        return _SlicedSums(summary, numberings)
    return Sliced(summary, numberings)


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

    def refusal(self, needs: Sequence[Need]) -> str | None:
        return self.inner.refusal([*needs, Need("fewer rows", "slices or units of rows")])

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
        check_fits("The slices' tables", tables, "Use fewer slices.")
        slices = first
        for inner in others:
            # A row that is in no slice along any axis goes past the last combination.
            codes = jnp.where(inner.codes < inner.size, inner.codes, slices.size * inner.size)
            slices = slices.split_by(replace(inner, codes=codes))
            slices = replace(slices, codes=jnp.minimum(slices.codes, slices.size))
        return replace(slices, size=slices.size + 1), tuple(remaining)

    def _by_axis(self, statistics: PyTree) -> PyTree:
        """With an axis for each numbering, and without the last slice, of the other rows."""
        sizes = [x.size or -1 for x in self.numberings]
        return jax.tree.map(lambda x: x[:-1].reshape(*sizes, *x.shape[1:]), statistics)


@dataclass(frozen=True)
class _SlicedSums(Sliced, Mergeable[PyTree, PyTree]):
    """`Sliced`, of a summary that can be accumulated. Each slice has a state of its own."""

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


# --------------------------------------------------------------------------------------------------
# The mean, over units such as images or users, of a metric's value on each unit alone.
#
# Those values are found once. Each of a unit's observations then carries its share of the unit's
# value, so the mean is a plain weighted sum, and a unit that is drawn twice counts twice. For each
# unit of its own weight, that share is the unit's weight over the total weight of its observations.
#
# Giving up must never pay. So a unit on which the metric is undefined is left out only if a perfect
# prediction would be undefined there too, as an AUROC is for a user with no click. Otherwise it
# scores 0, or NaN where 0 would be as good as perfect.
# --------------------------------------------------------------------------------------------------


@dataclass(frozen=True)
class UnitMeans(Summary[Terms, Array]):
    """Its statistics are `(2, values)`: the weight of the defined units, and their values' sum.

    Its inputs are the units' ids, then any given weights of the units, and last the metric, as an
    `OnRows` of `engine/computation.py`. That gives each unit's values, and those of a perfect
    prediction, with NaN for undefined.
    """

    numbering: Numbering | None  # None if each row is a unit.
    zero_if_undefined: bool
    # A unit weighs 1, or as much as its observations, or what a further input says in each row.
    weighting: Literal["equal", "rows", "given"] = "equal"

    def prepare(
        self, weights: Array, slices: Slicing, /, *inputs: Any, weighted: bool = True
    ) -> Terms:
        *ids, metric = inputs
        given = ids.pop() if self.weighting == "given" else None
        if self.numbering is None:
            values, perfect = metric.by_row()
            run_weights = _by_run(weights, len(values))
            shares = ratio(1.0, run_weights, 0)
        else:
            units = self.numbering.slices(ids, len(weights))
            run_weights = _by_run(weights, len(units.codes))
            units = replace(units, repeat=1)  # From here on, there is one entry for each run.
            values, perfect = map(units.spread, metric.by_slice(weighted=weighted))
            shares = units.spread(ratio(1.0, units.totals(run_weights), 0))
            if given is not None:
                given = _same_within_units(given, units, run_weights)

        counted = run_weights > 0
        if given is not None:
            shares, counted = jnp.where(counted, shares * given, 0), counted & (given != 0)
        elif self.weighting == "rows":
            shares = jnp.ones_like(shares)

        defined = ~(jnp.isnan(values) & jnp.isnan(perfect)) & counted[:, None]
        if self.zero_if_undefined:
            values = jnp.where(jnp.isnan(values) & (perfect > 0), 0, values)
        features = jnp.stack([defined, jnp.where(defined, values, 0)], axis=1, dtype=values.dtype)
        return Terms(features * shares[:, None, None], slices.of_length(len(run_weights)))

    def finish(self, prepared: Terms, weights: Array) -> Array:
        return prepared.sums(_by_run(weights, len(prepared.features)))

    def unweighted(self, weights: Array, slices: Slicing, /, *inputs: Any) -> Array:
        return self.finish(self.prepare(weights, slices, *inputs, weighted=False), weights)

    def for_replicates(self, prepared: Terms, units: Units) -> Kernel:
        # In an accumulator that draws groups, each position of a run has a count of its own.
        length = len(units.weights) // len(prepared.features)
        runs = units.joined(min(length, units.positions))
        features = repeated(prepared.features, len(runs.weights) // len(prepared.features))
        return features_of(runs, prepared.slices.of_length(len(features)), features)

    def basis(self, prepared: Terms, units: Units) -> Basis:
        runs = units.joined(len(units.weights) // len(prepared.features))
        shares = runs.weights[:, None] * prepared.features[:, 0]
        return Basis(replace(runs, weights=shares, weighted=True), prepared.slices)


@dataclass(frozen=True)
class MergeableUnitMeans(UnitMeans, Mergeable[Terms, Array]):
    """For units that lie within a row, and so within a batch."""


def _same_within_units(given: Array, units: Slices, run_weights: Array) -> Float[Array, " runs"]:
    """Each run's given weight, with NaN in a unit whose rows disagree. The host would raise."""
    given = repeated(given, len(run_weights) // len(given))
    greatest = units.spread(units.largest(jnp.where(run_weights > 0, given, 0)))
    return jnp.where(given == greatest, given, jnp.nan)


def _by_run(weights: Float[Array, "rows *columns"], runs: int) -> Float[Array, " runs"]:
    """The total weight of each of so many runs of observations, all of whose ids are the same."""
    return total(weights.reshape(runs, -1))
