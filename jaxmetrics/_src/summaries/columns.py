"""Ways to apply a summary of one column to several."""

from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Int, PyTree

from jaxmetrics._src.core.loops import in_turn
from jaxmetrics._src.core.slices import Slicing
from jaxmetrics._src.core.units import UnitCounts, Units
from jaxmetrics._src.inputs.readers import SortKeys
from jaxmetrics._src.summaries.base import Kernel, Reweighted, Summary
from jaxmetrics._src.summaries.ranking import Score


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Columns:
    """What each column's summary made, along a first axis."""

    each: PyTree
    slice_axes: int = field(metadata={"static": True})  # In the statistics, these come first.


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
            found = lax.map(lambda both: self.column.finish(*both), (prepared.each, weights.T))
        else:
            found = lax.map(lambda one: self.column.finish(one, weights), prepared.each)
        return jax.tree.map(lambda x: jnp.moveaxis(x, 0, prepared.slice_axes), found)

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
        return self.column.for_replicates(
            prepared, replace(units, weights=weights, positions=positions)
        )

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
