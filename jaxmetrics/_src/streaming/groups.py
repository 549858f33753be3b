"""The groups of an accumulator's batches: their ids, and a record of which ones it has seen."""

from dataclasses import replace
from typing import NamedTuple, Self

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int, UInt32

from jaxmetrics._src.core.exporting import exportable
from jaxmetrics._src.core.numerics import namespace, working_float
from jaxmetrics._src.core.sums import ranks_among
from jaxmetrics._src.core.types import PerRow
from jaxmetrics._src.inputs.batch import Incoming, read_column
from jaxmetrics._src.inputs.columns import Column, as_rows, is_floating, is_scalar
from jaxmetrics._src.inputs.ids import HostIds, check_integers, id_words
from jaxmetrics._src.inputs.readers import Reader, reduced
from jaxmetrics._src.inputs.slicers import UnitIds
from jaxmetrics._src.streaming.examples import BatchData
from jaxmetrics._src.streaming.spec import Spec
from jaxmetrics._src.summaries.ranking import run_starts

EXACT_GROUPS = 1024  # Fewer groups than this are counted exactly.
_NONE = np.uint32(2**32 - 1)


def read_groups(spec: Spec, data: BatchData, given: PerRow | None) -> Incoming | None:
    """The ids of a batch's groups as pairs of words, by row or by position."""
    if spec.settings.grouped and given is None:
        raise ValueError(
            "This accumulator is grouped, so update needs groups=: an integer id for each row or "
            "position, such as its document. For independent rows pass each one's index."
        )
    if given is not None and not spec.settings.grouped:
        raise ValueError("groups= needs a grouped accumulator. Pass grouped=True to create.")
    if not spec.draws_groups:
        return None
    column = (
        data.column(UnitIds(spec.plan.unit_ids[0]))
        if given is None
        else _integer_ids(data, given, spec)
    )
    counted = None
    for scope in (
        x for x in spec.plan.inputs.scopes if column.ndim == 1 or x.truth not in data.scalars
    ):
        if column.shape != data.shape_of(scope)[: min(scope.axes, column.ndim)]:
            raise ValueError(
                f"groups has shape {column.shape}, but a metric sees {scope.truth.name} as "
                f"observations of shape {data.shape_of(scope)[: scope.axes]}. Pass an id for each "
                "row, or for each position if every metric has positions."
            )
        if column.missing is not None and (own := data.counted(scope)) is not None:
            counted = reduced(own, column.ndim) | (False if counted is None else counted)
    reader = Reader(id_words, column.name, column.ndim, column.ndim)
    return read_column(column, reader, np.ones(column.shape, bool) if counted is None else counted)


def _integer_ids(data: BatchData, given: PerRow, spec: Spec) -> Column:
    rows = len(data.column(spec.plan.inputs.each[0].source).values)
    column = data.converted("groups", *as_rows([given]))
    if column.on_host and is_floating(column.values):
        ids = HostIds.of("groups", column).without_floats()
        column = replace(ids.column, values=ids.lasting_numbers())
    check_integers("groups", column.values)
    if is_scalar(given):  # The whole batch is one group.
        return Column("groups", namespace(column.values).broadcast_to(column.values, (rows,)))
    return column.squeezed(max(column.ndim, 2))


@exportable
class SeenGroups(NamedTuple):
    """Enough of the groups' random tickets to count them, and to tell two sets of them apart.

    It is a bottom-k sketch. The tickets are uniform, so the more groups there are, the smaller the
    smallest 1,024 tickets are. Two accumulators saw the same ids if both fields are equal.
    """

    # The smallest distinct first words of the tickets, in order.
    smallest: UInt32[Array, " kept"]
    checksum: UInt32[Array, " 2"]  # The sum of the tickets of all the rows, or positions.

    @classmethod
    def empty(cls) -> Self:
        return cls(jnp.full(EXACT_GROUPS, _NONE), jnp.zeros(2, jnp.uint32))

    @classmethod
    def of(cls, tickets: UInt32[Array, "units 2"], sizes: Int[Array, " units"]) -> Self:
        """Of units with so many unmasked rows or positions. It is only fit to be merged."""
        words = jnp.where(sizes > 0, jnp.minimum(tickets[:, 0], _NONE - 1), _NONE)
        return cls(
            words, (tickets * sizes.astype(jnp.uint32)[:, None]).sum(axis=0, dtype=jnp.uint32)
        )

    def merge(self, other: Self) -> Self:
        words = lax.sort(jnp.concatenate([self.smallest, other.smallest]), is_stable=False)
        is_new = run_starts(words[:, None])
        places = jnp.where(is_new, ranks_among(is_new), EXACT_GROUPS)
        smallest = jnp.full_like(self.smallest, _NONE).at[places].set(words, mode="drop")
        return self._replace(smallest=smallest, checksum=self.checksum + other.checksum)

    @property
    def n_groups(self) -> Float[Array, ""]:
        """Exact up to 1,023 groups, and then good to about 3%."""
        kept = (self.smallest != _NONE).sum().astype(working_float())
        estimate = (EXACT_GROUPS - 1) * 2.0**32 / self.smallest[-1].astype(kept.dtype)
        return jnp.where(kept < EXACT_GROUPS, kept, jnp.maximum(jnp.round(estimate), EXACT_GROUPS))
