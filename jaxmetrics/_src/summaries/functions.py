"""The caller's own JAX function of the whole data, as a summary whose statistics are its value."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, PyTree

from jaxmetrics._src.core.limits import check_cells
from jaxmetrics._src.core.numerics import along_rows
from jaxmetrics._src.core.slices import Slicing, Whole
from jaxmetrics._src.core.sums import take
from jaxmetrics._src.core.traces import BoundFunction, Trace
from jaxmetrics._src.core.units import UnitCounts
from jaxmetrics._src.summaries.base import Kernel, Need, Reweighted, Summary, Wanted

NOT_ACCUMULATED = (
    "is not one of jaxmetrics' metrics, so there is no telling how its batches combine. Bind "
    "options with functools.partial rather than a lambda. If it is a mean over rows, track its "
    "value for each row with jaxmetrics.mean, or make it with define_metric or derive."
)


class FunctionData(NamedTuple):
    data: Sequence[Array]
    operands: Sequence[Array]
    counted: Bool[Array, " rows"]
    slices: Slicing


@dataclass(frozen=True)
class WholeFunction(Summary[FunctionData, PyTree]):
    """It is given the counts as weights if it is `weighted`, and otherwise the drawn rows."""

    trace: Trace
    weighted: bool
    function: BoundFunction = field(compare=False)

    @property
    def opaque(self) -> bool:
        return True

    def prepare(self, weights: Array, slices: Slicing, /, *inputs: Array) -> FunctionData:
        (data, operands), counted = self.function.split(inputs), weights > 0
        return FunctionData(_with_stand_ins(data, counted), operands, counted, slices)

    def finish(self, prepared: FunctionData, weights: Array) -> PyTree:
        data, operands, counted, slices = prepared
        if isinstance(slices, Whole):
            return self._value(data, operands, weights)
        cure = "Each slice takes a pass over all the rows: use define_metric or python_metric."
        check_cells("The slices of your function", slices.size * len(weights), cure)

        def of_slice(code: Array) -> PyTree:
            own = slices.by_observation == code
            return self._value(
                _with_stand_ins(data, counted & own), operands, jnp.where(own, weights, 0)
            )

        return lax.map(of_slice, jnp.arange(slices.size, dtype=jnp.int32))

    def replicates(self, ready: Kernel | Reweighted, drawn: UnitCounts) -> PyTree:
        if self.weighted or not isinstance(ready, Reweighted):
            return super().replicates(ready, drawn)
        (data, operands, _, _), units = ready
        return jax.vmap(
            lambda rows: self._value([take(x, rows) for x in data], operands, units.weights)
        )(drawn.rows)

    @property
    def needs_draws(self) -> bool:
        return not self.weighted

    def refusal(self, wanted: Sequence[Wanted]) -> str | None:
        if any(x.need is Need.ACCUMULATING for x in wanted):
            return NOT_ACCUMULATED
        if self.weighted or not wanted:
            return None
        return (
            "has no sample_weight parameter, so it is given the drawn rows, which does not work "
            f"with {' or '.join(x.words for x in wanted)}. Add that parameter, and weight each "
            "row by it."
        )

    def _value(self, data: Sequence[Array], operands: Sequence[Array], weights: Array) -> PyTree:
        value = self.trace.call(self.function, operands, *data, *[weights] * self.weighted)
        return jax.tree.map(lambda x: jnp.asarray(x).astype(weights.dtype), value)


def _with_stand_ins(data: Sequence[Array], counted: Bool[Array, " rows"]) -> list[Array]:
    """Rows that do not count copy one that does: a function may divide by a masked row's zero."""
    return [jnp.where(along_rows(counted, x), x, x[counted.argmax()][None]) for x in data]
