"""Ways to apply a summary of one column to several."""

from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Int

from jaxmetrics._src.core.loops import in_turn
from jaxmetrics._src.core.units import Resamples, Units
from jaxmetrics._src.inputs.keys import SortKeys
from jaxmetrics._src.summaries.base import Summary


@dataclass(frozen=True)
class EachColumn(Summary):
    """Stacks the statistics of every column. They are finished in turn, to bound memory."""

    column: Summary

    def prepare(self, weights: Array, /, *inputs: Any) -> Any:
        axes = 1 if weights.ndim > 1 else None, *(1 for _ in inputs)
        return jax.vmap(self.column.prepare, axes)(weights, *inputs)

    def finish(self, prepared: Any, weights: Array) -> Any:
        if weights.ndim > 1:
            return lax.map(lambda both: self.column.finish(*both), (prepared, weights.T))
        return lax.map(lambda ready: self.column.finish(ready, weights), prepared)

    def for_replicates(self, prepared: Any, units: Units) -> Any:
        def of_column(prepared: Any, weights: Array) -> Any:
            return self.column.for_replicates(prepared, replace(units, weights=weights))

        axes = 0, 1 if units.weights.ndim > 1 else None
        return jax.vmap(of_column, axes)(prepared, units.weights)

    def replicates(self, ready: Any, drawn: Resamples) -> Any:
        by_column = in_turn(lambda x: self.column.replicates(x, drawn), ready)
        return jax.tree.map(lambda x: jnp.moveaxis(x, 0, 1), by_column)


@dataclass(frozen=True)
class OneVsRest(EachColumn):
    """`EachColumn` of labels and keys, where the labels may be class numbers."""

    def prepare(self, weights: Array, /, *inputs: Any) -> Any:
        labels, keys = inputs
        return super().prepare(weights, indicators(labels, keys.words.shape[1]), keys)


@dataclass(frozen=True)
class Pooled(Summary):
    """Every entry of labels and keys as a row of its own, with the weight of the row it was in."""

    column: Summary
    size: int

    def prepare(self, weights: Array, /, *inputs: Any) -> Any:
        labels, keys = inputs
        pooled = SortKeys(keys.words.reshape(-1, keys.words.shape[-1]))
        labels = indicators(labels, self.size).ravel()
        return self.column.prepare(self._by_entry(weights), labels, pooled)

    def finish(self, prepared: Any, weights: Array) -> Any:
        return self.column.finish(prepared, self._by_entry(weights))

    def for_replicates(self, prepared: Any, units: Units) -> Any:
        weights, positions = self._by_entry(units.weights), units.positions * self.size
        return self.column.for_replicates(
            prepared, replace(units, weights=weights, positions=positions)
        )

    def replicates(self, ready: Any, drawn: Resamples) -> Any:
        return self.column.replicates(ready, drawn)

    def _by_entry(self, weights: Array) -> Array:
        return weights.ravel() if weights.ndim > 1 else jnp.repeat(weights, self.size)


def indicators(labels: Int[Array, "rows *classes"], size: int) -> Int[Array, "rows classes"]:
    """One 0/1 column for each class. Multilabel truth is that already."""
    return labels if labels.ndim == 2 else jax.nn.one_hot(labels, size, dtype=labels.dtype)
