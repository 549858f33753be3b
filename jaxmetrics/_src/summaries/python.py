"""The caller's Python function of NumPy arrays, which a program calls back on the host."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from jaxmetrics._src.core.units import Resamples
from jaxmetrics._src.summaries.base import Summary
from jaxmetrics._src.summaries.functions import NOT_ACCUMULATED

_ONE_LEAF = jax.tree.structure(0)


@dataclass(frozen=True)
class PythonFunction(Summary):
    function: Any  # By value, as `by_value` holds it, like each of the options.
    options: tuple[tuple[str, Any], ...]
    dtypes: tuple[np.dtype | None, ...]  # Of the data that travels as bytes.
    weighted: bool  # It takes `sample_weight`.
    structure: Any = _ONE_LEAF  # Of what it returns, with the shape of each leaf.
    shapes: tuple[tuple[int, ...], ...] = ((),)
    opaque = True

    def prepare(self, weights: Array, /, *inputs: Any) -> Any:
        return inputs

    def finish(self, prepared: Any, weights: Array) -> Any:
        return self._called(prepared, weights, jnp.ones(len(weights), jnp.int32), None)

    def replicates(self, ready: Any, drawn: Resamples) -> Any:
        data, units = ready
        counts = jax.vmap(units.counts)(drawn.counts)
        listed = drawn.rows
        if listed is not None:  # Where rows are masked, the list is longer than the draws.
            draws = jnp.arange(listed.shape[1], dtype=jnp.int32)[None]
            total = drawn.counts.sum(axis=1, keepdims=True, dtype=jnp.int32)
            listed = jnp.where(draws < total, listed, -1)
        return self._called(data, units.weights, counts, listed)

    def refusal(self, wanted: Collection[str]) -> str | None:
        if "an Accumulator" in wanted:
            return NOT_ACCUMULATED
        if refused := [x for x in wanted if x == "influence" or x.startswith("method=")]:
            return f"is a Python function, so it has no derivative, which {refused[0]} needs."
        if "sample_weight=" in wanted and not self.weighted:
            return "has no sample_weight parameter. Add one, or leave the weights out."
        return None

    def on_rows(self, data: Sequence[np.ndarray], weights: np.ndarray, rows: np.ndarray) -> Any:
        options = {name: held.value for name, held in self.options}
        more = {"sample_weight": weights[rows].astype(float)} if self.weighted else {}
        return self.function.value(*(x[rows] for x in data), **options, **more)

    def _called(self, data: Any, weights: Array, counts: Array, listed: Array | None) -> Any:
        leading, dtype = counts.shape[:-1], weights.dtype
        like = [jax.ShapeDtypeStruct((*leading, *shape), dtype) for shape in self.shapes]

        def on_host(*arrays: Any) -> list[np.ndarray]:
            data, weights, counts, listed = jax.tree.map(np.asarray, arrays)
            data = [
                x if t is None else x.view(t)[..., 0]
                for x, t in zip(data, self.dtypes, strict=True)
            ]
            results = [np.full(x.shape, np.nan, dtype) for x in like]
            for i in np.ndindex(leading):
                rows = np.repeat(np.arange(len(weights)), counts[i])
                # Blocks must stay in the order in which they were drawn.
                rows = rows if listed is None else listed[i][listed[i] >= 0]
                if len(rows := rows[weights[rows] > 0]):
                    values = self.structure.flatten_up_to(self.on_rows(data, weights, rows))
                    for result, value in zip(results, values, strict=True):
                        result[i] = value
            return results

        arrays = lax.stop_gradient((data, weights, counts, listed))
        leaves = jax.pure_callback(on_host, like, *arrays, vmap_method="sequential")
        return jax.tree.unflatten(self.structure, leaves)
