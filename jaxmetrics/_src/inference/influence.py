"""How much each row moves a metric."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import PyTree

from jaxmetrics._src.core.limits import check_fits, count_numbers
from jaxmetrics._src.core.numerics import TreeShape, flat
from jaxmetrics._src.core.programs import on_host, placement_of, run, to_device
from jaxmetrics._src.core.types import Data, Tree
from jaxmetrics._src.core.units import Units
from jaxmetrics._src.engine.callers import as_metric
from jaxmetrics._src.engine.computation import Computation, WeightGradients
from jaxmetrics._src.engine.metric import Function, call_data
from jaxmetrics._src.engine.plan import plan_for
from jaxmetrics._src.inference.evidence import UnitShares, bases_of
from jaxmetrics._src.inputs.batch import Batch, fine_bucket, padded
from jaxmetrics._src.sampling.samplers import RowSampler, SamplingFrame
from jaxmetrics._src.summaries.base import Need


def influence(metric: Function, *data: Data) -> Any:
    """The derivative of a metric by each row's weight, with all weights at 1.

    It is close to how much the metric would fall without the row. A metric with several values
    gives a derivative of each, after the axis of rows. An undefined value gives NaN. A function
    of your own needs a parameter named `sample_weight`.

    >>> jm.influence(jm.mean, [1.0, 2.0, 3.0, 10.0]).tolist()
    [-0.75, -0.5, -0.25, 1.5]
    """
    requested = as_metric(metric)
    call = call_data([requested], data)
    plan = plan_for([requested], call)
    plan.check_usable([requested.name], [Need("influence", "influence")])
    batch, rows = plan.batch_of(call), len(call.column(plan.inputs.each[0].source).values)
    given = batch if plan.computation.opaque else padded(batch, fine_bucket)
    slopes = run(_derivatives, plan.computation, given)
    if len(jax.tree.leaves(slopes)[0]) == rows:
        return slopes
    return to_device(on_host(_first_rows, rows, slopes), placement_of(batch))


def _derivatives(computation: Computation, batch: Batch) -> PyTree:
    (rows, findings), (output,) = batch.rows(), computation.outputs
    weights = computation.weights(rows)
    prepared = computation.prepare(rows, weights)
    statistics = computation.finish(prepared, weights)
    (value,) = computation.values(statistics, computation.validity(findings), "estimate")
    size = count_numbers(value) * batch.length
    check_fits("The influences", size, "Use a metric with fewer values.")

    sampler = RowSampler(batch.length)
    shares = UnitShares(sampler, SamplingFrame(jnp.int32(batch.length)))
    units = tuple(Units(x, None, batch.length, positions=len(x) // batch.length) for x in weights)
    bases = bases_of(computation, output, prepared, units)
    slopes = WeightGradients.of_estimate(computation, output, prepared, weights, value)
    of_pass = functools.partial(shares.influence, slopes, units, bases)
    by_pass = lax.map(of_pass, jnp.arange(slopes.passes.each, dtype=jnp.int32))

    by_row = jnp.where(jnp.isfinite(output.flat(value))[None], flat(by_pass.T, leading=1), jnp.nan)
    slice_shape = output.formula.slice_shape
    by_slice = by_row.reshape(len(by_row), *slice_shape, -1)
    return TreeShape.of(value, len(slice_shape)).unflatten(by_slice)


def _first_rows(count: int, tree: Tree) -> Tree:
    return jax.tree.map(lambda x: x[:count], tree)
