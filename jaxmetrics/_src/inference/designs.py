"""What a resample draws: the ids of its units and strata, and the sampler that suits them."""

from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple, Self

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool

from jaxmetrics._src.core.limits import check_count
from jaxmetrics._src.core.types import PerRow, bind
from jaxmetrics._src.engine.plan import Plan
from jaxmetrics._src.inputs.batch import Batch, ColumnReader, Deferred, bind_columns, fine_bucket
from jaxmetrics._src.inputs.call import CallData
from jaxmetrics._src.inputs.columns import Column
from jaxmetrics._src.inputs.ids import id_column
from jaxmetrics._src.inputs.readers import ranked, row_mask
from jaxmetrics._src.inputs.slicers import ListedSlices, UnitIds
from jaxmetrics._src.sampling.base import Codes, Population, Sampler, SamplingFrame
from jaxmetrics._src.sampling.blocks import BlockSampler
from jaxmetrics._src.sampling.categories import CategorySampler
from jaxmetrics._src.sampling.groups import GroupSampler, straying_rows
from jaxmetrics._src.sampling.rows import RowSampler
from jaxmetrics._src.sampling.strata import StratifiedSampler
from jaxmetrics._src.sampling.uniform import FEW_DRAWS

_NESTING_CURES = {
    "groups": "A group is drawn whole, so give all its rows the same stratum.",
    "units": "A unit of mean_over is drawn whole, so groups and strata must not split one.",
}


class PopulationData(NamedTuple):
    """All that a key's resamples depend on. No prediction is in it, and no metric's own mask."""

    n_rows: np.int32  # Any more are padding.
    mask: Batch | None
    ids: dict[str, Batch]

    @classmethod
    def of(cls, n_rows: int, mask: Column | None, ids: Mapping[str, Column]) -> Self:
        by_name = {name: bind_columns([ColumnReader(x, ranked)], mask) for name, x in ids.items()}
        kept = bind_columns([ColumnReader(mask, bind(row_mask, ndim=1))], mask) if mask else None
        population = cls(np.int32(n_rows), kept, by_name)
        _check_nesting(ids, population.host_mask)
        return population

    @property
    def host_mask(self) -> Bool[np.ndarray, " rows"] | None:
        """None if only the device knows it."""
        if self.mask is None:
            return np.broadcast_to(True, int(self.n_rows))
        (mask,) = self.mask.filters[0].masks
        return None if isinstance(mask, Deferred) else mask.value[: self.n_rows]

    def frame(
        self, sampler: Sampler, length: int, codes: Codes = ()
    ) -> tuple[SamplingFrame, Array]:
        """Inside a program: the units that can be drawn, and which rows exist."""
        mask = jnp.arange(length, dtype=jnp.int32) < self.n_rows
        ids = {name: batch.checked_rows() for name, batch in self.ids.items()}
        sound = jnp.array(True)
        for rows, valid in [*ids.values(), *([self.mask.checked_rows()] if self.mask else [])]:
            mask, sound = mask & rows.mask, sound & valid
        keys = {name: rows.values[0] for name, (rows, _) in ids.items()}
        frame = sampler.frame(Population(mask, keys, codes))
        return frame._replace(sound=sound & frame.sound), mask


def sampling_ids(
    data: CallData, unit_ids: Sequence[Hashable], strata: PerRow | None, groups: PerRow | None
) -> dict[str, Column]:
    """The "strata" and the "groups" to draw by, and then any units that must lie within groups.

    The units of `mean_over` are the groups, unless others are given. Of several, the fewest are.
    """
    given = {"strata": data.resolved(strata), "groups": data.resolved(groups)}
    for name, ids in given.items():
        data.shared.row_order.check(name, ids)
    columns = {name: id_column(name, ids) for name, ids in given.items() if ids is not None}
    units = [data.column(UnitIds(key)) for key in unit_ids]
    units.sort(key=lambda x: x.values.max(initial=0) if x.on_host else 0)
    if units and groups is None:
        columns["groups"] = units.pop(0)
    return columns | {f"unit {i}": x for i, x in enumerate(units)}


def _check_nesting(ids: Mapping[str, Column], counted: np.ndarray | None) -> None:
    """Refuse host groups that span strata, and units that span groups. A program makes them NaN."""
    for name, inner in ids.items():
        if name == "strata":
            continue
        # Groups lie within strata, and the units of a `mean_over` within groups.
        outer = ids.get("strata" if name == "groups" else "groups")
        if outer is None or counted is None or not (inner.on_host and outer.on_host):
            continue
        if rows := straying_rows(np.asarray(inner.values), np.asarray(outer.values), counted):
            raise ValueError(
                f"Rows {rows[0]} and {rows[1]} share an id in {inner.name} but not in "
                f"{outer.name}. " + _NESTING_CURES["groups" if inner.name == "groups" else "units"]
            )


def units_within_slices(
    models: Sequence[tuple[CallData, Plan]], ids: Mapping[str, Column], counted: np.ndarray | None
) -> bool:
    """Whether it is known that every unit and stratum lies within one slice, for all the models."""
    by_model = [
        [
            data.column(x.source).values
            for x in plan.inputs.each
            if isinstance(x.source, ListedSlices)
        ]
        for data, plan in models
    ]
    codes = by_model[0]
    if not codes or any(x.ndim > 1 for x in codes):
        return False
    pairs = (pair for own in by_model[1:] for pair in zip(codes, own, strict=False))
    if not all(
        a is b or (isinstance(a, np.ndarray) and isinstance(b, np.ndarray) and np.array_equal(a, b))
        for a, b in pairs
    ):
        return False
    if (widest := ids.get("strata") or ids.get("groups")) is None:
        return True
    if counted is None or not all(isinstance(x, np.ndarray) for x in (widest.values, *codes)):
        return False
    return not any(straying_rows(np.asarray(widest.values), np.asarray(x), counted) for x in codes)


def sampler_for(
    population: PopulationData,
    ids: Mapping[str, Column],
    length: int,
    block_size: int | None,
    *,
    in_place: bool = False,
    lists_rows: bool = False,
) -> Sampler:
    """For `length` rows, padding included. The last two options change no count.

    With `in_place` the rows keep their order, and with `lists_rows` a resample lists its draws.
    """
    if block_size is not None:
        if ids:
            raise ValueError(
                f"block_size does not work with {' or '.join(x.name for x in ids.values())}. "
                "Blocks are for one series in time order; for several independent series, pass "
                "groups alone."
            )
        block_size = check_count("block_size", block_size, most=max(int(population.n_rows), 1))
        return BlockSampler(length, block_size, lists_rows=in_place)

    counted, masked = population.host_mask, population.mask is not None
    units: Sampler
    if groups := ids.get("groups"):
        known = groups.on_host and counted is not None
        n_groups = int(np.count_nonzero(np.bincount(groups.values[counted]))) if known else 0
        units = GroupSampler(min(fine_bucket(_room(groups, length)), length), n_groups <= FEW_DRAWS)
    elif "strata" in ids:
        units = RowSampler(length, masked=True, in_place=True)
    else:
        n_rows = 0 if counted is None else int(counted.sum()) if masked else len(counted)
        units = RowSampler(length, n_rows <= FEW_DRAWS, masked, in_place, lists_rows)
    return StratifiedSampler(units, lists_rows) if "strata" in ids else units


def sampler_of_kinds(
    plans: Sequence[Plan], batches: Sequence[Batch], ids: Mapping[str, Column], n_rows: int
) -> Sampler | None:
    """One that draws how many rows there are of each kind, if that is possible and quicker."""
    # One row can stand for all of its kind only if it is one observation, and they weigh the same.
    alike = all(x.uniform and x.axes == 1 for batch in batches for x in batch.filters)
    if not alike or "groups" in ids or any(term.part for term in plans[0].computation.terms):
        return None
    levels = [x.levels for plan in plans for x in plan.inputs.each]
    strata = _room(ids["strata"], batches[0].length) if "strata" in ids else 1
    return CategorySampler.if_quicker(levels, 1 << (strata - 1).bit_length(), n_rows)


def _room(ids: Column, length: int) -> int:
    """No fewer than the distinct ids."""
    return int(ids.values.max(initial=0)) + 1 if ids.on_host else length
