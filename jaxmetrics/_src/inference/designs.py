"""What a resample draws: the ids of its units and strata, and the sampler that suits them."""

import functools
from collections.abc import Mapping, Sequence

import numpy as np

from jaxmetrics._src.core.limits import check_count
from jaxmetrics._src.core.types import PerRow
from jaxmetrics._src.engine.plan import Plan
from jaxmetrics._src.inputs.batch import Batch
from jaxmetrics._src.inputs.call import CallData
from jaxmetrics._src.inputs.columns import Column
from jaxmetrics._src.inputs.ids import id_column
from jaxmetrics._src.inputs.padding import fine_bucket
from jaxmetrics._src.inputs.readers import reduced
from jaxmetrics._src.inputs.readings import Deferred
from jaxmetrics._src.inputs.slicers import ListedSlices, UnitIds
from jaxmetrics._src.sampling.base import Sampler
from jaxmetrics._src.sampling.blocks import BlockSampler
from jaxmetrics._src.sampling.categories import CategorySampler
from jaxmetrics._src.sampling.groups import GroupSampler, straying_rows
from jaxmetrics._src.sampling.rows import RowSampler
from jaxmetrics._src.sampling.strata import StratifiedSampler
from jaxmetrics._src.summaries.sliced import Sliced

_NESTING_CURES = {
    "groups": "A group is drawn whole, so give all its rows the same stratum.",
    "units": "A unit of mean_over is drawn whole, so groups and strata must not split one.",
}


def sampling_ids(
    data: CallData, plan: Plan, strata: PerRow | None, groups: PerRow | None
) -> dict[str, Column]:
    """The "strata" and the "groups" to draw by, and then any units that must lie within groups.

    The units of `mean_over` are the groups, unless others are given. Of several, the fewest are.
    """
    given = {"strata": data.resolved(strata), "groups": data.resolved(groups)}
    for name, ids in given.items():
        data.shared.row_order.check(name, ids)
    columns = {name: id_column(name, ids) for name, ids in given.items() if ids is not None}
    units = [data.column(UnitIds(key)) for key in plan.unit_ids]
    units.sort(key=lambda x: x.values.max(initial=0) if x.on_host else 0)
    if units and groups is None:
        columns["groups"] = units.pop(0)
    return columns | {f"unit {i}": x for i, x in enumerate(units)}


def check_nesting(ids: Mapping[str, Column], batches: Sequence[Batch]) -> None:
    """Refuse host groups that span strata, and units that span groups. A program makes them NaN."""
    for name, inner in ids.items():
        if name == "strata":
            continue
        # Groups lie within strata, and the units of a `mean_over` within groups.
        outer = ids.get("strata" if name == "groups" else "groups")
        if outer is None or not (inner.on_host and outer.on_host):
            continue
        if (counted := host_rows(batches, len(inner.values))) is None:
            return
        if rows := straying_rows(np.asarray(inner.values), np.asarray(outer.values), counted):
            raise ValueError(
                f"Rows {rows[0]} and {rows[1]} share an id in {inner.name} but not in "
                f"{outer.name}. " + _NESTING_CURES["groups" if inner.name == "groups" else "units"]
            )


def host_rows(batches: Sequence[Batch], length: int) -> np.ndarray | None:
    """Which rows any metric of any model counts a part of, or None if only the device knows."""
    counted = np.zeros(length, bool)
    for masks in (x.masks for batch in batches for x in batch.filters):
        if not masks:
            return np.ones(length, bool)
        if any(isinstance(x, Deferred) for x in masks):
            return None
        kept = (reduced(x.resolve(None).value)[:length] for x in masks)
        counted |= functools.reduce(np.logical_and, kept)
    return counted


def units_within_slices(
    models: Sequence[tuple[CallData, Plan]], ids: Mapping[str, Column], batches: Sequence[Batch]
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
    counted = host_rows(batches, len(widest.values))
    if counted is None or not all(isinstance(x, np.ndarray) for x in (widest.values, *codes)):
        return False
    return not any(straying_rows(np.asarray(widest.values), np.asarray(x), counted) for x in codes)


def choose_sampler(
    plans: Sequence[Plan],
    batches: Sequence[Batch],
    ids: Mapping[str, Column],
    block_size: int | None,
    rows: int,
    masked: bool,
) -> Sampler:
    """The batches have `rows` rows before their padding. `masked` is for the caller's masks."""
    computation, length = plans[0].computation, batches[0].length
    if block_size is not None:
        if ids:
            raise ValueError(
                f"block_size does not work with {' or '.join(x.name for x in ids.values())}. "
                "Blocks are for one series in time order; for several independent series, pass "
                "groups alone."
            )
        block_size = check_count("block_size", block_size, most=max(rows, 1))
        return BlockSampler(length, block_size, lists_rows=computation.opaque)

    def room(name: str) -> int:
        """No fewer than the distinct ids."""
        return int(ids[name].values.max(initial=0)) + 1 if ids[name].on_host else length

    # One row can stand for all of its kind only if it is one observation, and they weigh the same.
    alike = all(x.uniform and x.axes == 1 for batch in batches for x in batch.filters)
    if alike and "groups" not in ids and not any(term.part for term in computation.terms):
        levels = [x.levels for plan in plans for x in plan.inputs.each]
        strata = 1 << (room("strata") - 1).bit_length() if "strata" in ids else 1
        if quicker := CategorySampler.if_quicker(levels, strata, rows):
            return quicker

    listed = any(term.summary.needs_draws for term in computation.terms)
    # Rows that are sorted for a metric of all of them would gain nothing for one by slice.
    in_place = computation.opaque or any(
        isinstance(x.summary, Sliced) or x.part for x in computation.terms
    )
    units: Sampler = RowSampler(length, masked, in_place, listed)
    if "groups" in ids:
        units = GroupSampler(min(fine_bucket(room("groups")), length))
    elif "strata" in ids:
        units = RowSampler(length, masked=True, in_place=True)
    return StratifiedSampler(units, listed) if "strata" in ids else units
