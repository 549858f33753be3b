"""What is done once for all replicates: arrange the rows, prepare the metrics, estimate."""

import functools
import math
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxmetrics._src.bootstrapping.reading import Design
from jaxmetrics._src.bootstrapping.scoring import Model, Prepared, Scorer, each_model
from jaxmetrics._src.indexing import take
from jaxmetrics._src.inputs.batch import Batch, Rows
from jaxmetrics._src.inputs.values import Keys
from jaxmetrics._src.plan import nan_unless
from jaxmetrics._src.resampling.ids import numbered
from jaxmetrics._src.resampling.samplers import Cells, Sampler, Units
from jaxmetrics._src.summaries.ranking import sort_order


class Setting(NamedTuple):
    """All that a replicate needs besides its key."""

    sampler: Sampler
    weights: Float[Array, " rows"]
    prepared: list[Prepared]  # For each family, with a leading axis of models.
    valid: list[Bool[Array, "models metrics"]]  # Likewise.

    def weigh(self, counts: Int[Array, " rows"] | int) -> Float[Array, " rows"]:
        return self.weights * jnp.asarray(counts).astype(self.weights.dtype)


def prepare_job(
    design: Design, frame: Batch, families: list[list[Model]]
) -> tuple[Setting, list[Float[Array, "models *shape"]]]:
    """The setting, and each metric's estimates."""
    rows = frame.rows()
    stacked = [jax.tree.map(lambda *leaves: jnp.stack(leaves), *family) for family in families]
    read = [each_model(lambda model: model.batch.rows(), family) for family in stacked]
    inputs = [family.values for family in read]

    sampler: Sampler
    order: Array | None
    sound = rows.valid[0] & jnp.any(rows.weights > 0)
    if design.by_cells:
        sampler, order = _cells(design, rows, inputs)
    else:
        order, inputs = _row_order(design, rows.mask, inputs)
        units, nested = _units(design, rows)
        sampler, sound = units if order is None else units.arranged(order), sound & nested
    weights = rows.weights
    if order is not None:
        weights, inputs = take(weights, order), jax.tree.map(lambda x: x[:, order], inputs)

    setting = Setting(sampler, weights, [], [family.valid & sound for family in read])
    estimate = functools.partial(_estimate, setting.weigh(sampler.observed()))
    prepared, estimates = zip(
        *(
            each_model(functools.partial(estimate, scorer), values, family.bound, valid)
            for scorer, values, family, valid in zip(
                design.scorers, inputs, stacked, setting.valid, strict=True
            )
        ),
        strict=True,
    )
    shapes = {tuple(value.shape[1:] for value in family) for family in estimates}
    if len(shapes) > 1:
        raise ValueError(
            f"The models' metrics differ in shape ({' and '.join(map(str, sorted(shapes)))}). "
            "Give all the predictions the same classes or columns."
        )
    joined = [jnp.concatenate(metric) for metric in zip(*estimates, strict=True)]
    return setting._replace(prepared=list(prepared)), joined


def prepare_setting(design: Design, frame: Batch, families: list[list[Model]]) -> Setting:
    """`prepare_job` without the estimates, which are half of what it takes to compile."""
    return prepare_job(design, frame, families)[0]


def _estimate(
    weights: Array, scorer: Scorer, inputs: Any, bound: list[Any], valid: Array
) -> tuple[Prepared, list[Array]]:
    prepared = scorer.prepare(inputs, bound, weights)
    return prepared, nan_unless(valid, scorer.values(prepared, weights))


def _row_order(
    design: Design, mask: Bool[Array, " rows"], inputs: list[Any]
) -> tuple[Int[Array, " rows"] | None, list[Any]]:
    """An order with masked rows last, and the inputs with any that it sorts marked so.

    Rows are exchangeable, so counts can be drawn in a ranking's own order, which saves a gather.
    """
    if _keeps_order(design):
        return None, inputs
    rankings = [x for x in inputs[0] if isinstance(x, Keys) and x.words.ndim == 3]
    order = None
    if rankings and len(inputs) == len(rankings[0].words) == 1:
        # Padding stands last, and with the largest key a stable sort leaves it there.
        order = sort_order(jnp.where(mask[:, None], rankings[0].words[0], ~jnp.uint32(0)))
        inputs = [[replace(x, presorted=True) if x is rankings[0] else x for x in inputs[0]]]
    if not design.masked:
        return order, inputs
    order = jnp.arange(len(mask), dtype=jnp.int32) if order is None else order
    counted = take(mask, order)
    so_far = jnp.cumsum(counted, dtype=jnp.int32)
    behind = so_far[-1] + jnp.arange(len(mask), dtype=jnp.int32) - so_far
    return jnp.zeros_like(order).at[jnp.where(counted, so_far - 1, behind)].set(order), inputs


def _keeps_order(design: Design) -> bool:
    """The caller's own functions may hold arrays that run parallel to the rows."""
    return bool(design.scorers[0].functions)


def _units(design: Design, rows: Rows) -> tuple[Units, Bool[Array, ""] | bool]:
    """The units, and whether every group lies within one stratum."""
    mask = rows.mask
    lists_rows = any(not function.weighted for function in design.scorers[0].functions)
    units = Units(mask.sum(dtype=jnp.int32), None, None, len(mask), lists_rows)
    if design.groups:
        of_row, count = numbered(rows.values[-1], mask)
        units = replace(units, count=count, of_row=of_row, room=design.groups)
    elif design.strata or (design.masked and _keeps_order(design)):
        units = replace(units, of_row=jnp.maximum(jnp.cumsum(mask, dtype=jnp.int32) - 1, 0))
    if design.strata:
        return units.within(numbered(rows.values[0], mask)[0], mask)
    return units, True


def _cells(design: Design, rows: Rows, inputs: list[Any]) -> tuple[Cells, Int[Array, " cells"]]:
    """The cells, and a row of each."""
    cell: Any = numbered(rows.values[0], rows.mask)[0] if design.strata else 0
    shape = [design.strata or 1]
    for scorer, family in zip(design.scorers, inputs, strict=True):
        for levels, models in zip(scorer.levels, family, strict=True):
            for level in models:
                cell = cell * levels + level
                shape.append(levels or 1)
    zeros = jnp.zeros(math.prod(shape), jnp.int32)
    numbers = jnp.where(rows.mask, jnp.arange(len(cell), dtype=jnp.int32), 0)
    sizes = zeros.at[cell].add(rows.mask.astype(jnp.int32))
    return Cells(sizes.reshape(shape[0], -1)), zeros.at[cell].max(numbers)
