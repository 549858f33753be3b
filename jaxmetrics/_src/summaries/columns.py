"""Ways to apply a summary of one column to several."""

from dataclasses import dataclass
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
        return jax.vmap(lambda *column: self.column.prepare(weights, *column), in_axes=1)(*inputs)

    def finish(self, prepared: Any, weights: Array) -> Any:
        return lax.map(lambda ready: self.column.finish(ready, weights), prepared)

    def for_replicates(self, prepared: Any, units: Units) -> Any:
        return jax.vmap(lambda column: self.column.for_replicates(column, units))(prepared)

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
        spread = jnp.repeat(weights, self.size)
        return self.column.prepare(spread, indicators(labels, self.size).ravel(), pooled)

    def finish(self, prepared: Any, weights: Array) -> Any:
        return self.column.finish(prepared, jnp.repeat(weights, self.size))

    def for_replicates(self, prepared: Any, units: Units) -> Any:
        rows = jnp.arange(len(units.weights), dtype=jnp.int32)
        return self.column.for_replicates(prepared, units.arranged(jnp.repeat(rows, self.size)))

    def replicates(self, ready: Any, drawn: Resamples) -> Any:
        return self.column.replicates(ready, drawn)


def indicators(labels: Int[Array, "rows *classes"], size: int) -> Int[Array, "rows classes"]:
    """One 0/1 column for each class. Multilabel truth is that already."""
    return labels if labels.ndim == 2 else jax.nn.one_hot(labels, size, dtype=labels.dtype)
