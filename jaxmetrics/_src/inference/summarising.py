"""From every model's replicates to intervals, of the models and of their differences."""

import itertools
from typing import Any

import jax
import numpy as np
from jaxtyping import Float, Int

from jaxmetrics._src.core.limits import cells
from jaxmetrics._src.core.numerics import flat, namespace
from jaxmetrics._src.core.types import AnyArray
from jaxmetrics._src.inference.intervals import IntervalRule, agree, interval
from jaxmetrics._src.results.types import Difference, Interval


def summarise(
    static: tuple[tuple[IntervalRule, ...], int],
    estimates: list[Any],
    accelerations: list[Any],
    replicates: Float[AnyArray, "at_least_n_resamples models outputs"],
    pairs: Int[AnyArray, "pairs 2"] | None,
) -> list[list[Any]]:
    """Each metric's intervals: of each model, and then of each pair's first less its second."""
    rules, n_resamples = static
    xp, by_metric, start = namespace(replicates), [], 0
    for rule, values, acceleration in zip(rules, estimates, accelerations, strict=True):
        estimate = flat(values, leading=1)
        drawn = replicates[:n_resamples, :, start : start + estimate.shape[1]]
        models, start = len(estimate), start + estimate.shape[1]
        own, paired = (None, None) if acceleration is None else xp.split(acceleration, [models])
        by_metric.append(_shaped_like(values, interval(rule, estimate, drawn, own)))
        if pairs is not None:
            # A difference carries the rounding of the scores that it was taken from.
            magnitude = abs(estimate[pairs]).max(axis=1)
            estimate, drawn = _differences(estimate, pairs), _differences(drawn, pairs)
            tested = _tested(rule, interval(rule, estimate, drawn, paired, magnitude))
            by_metric[-1] += _shaped_like(values, tested)
    return [list(of_model) for of_model in zip(*by_metric, strict=True)]


def _shaped_like(values: Any, table: Interval) -> list[Any]:
    """For each row of a table of intervals by output, the container that the metric returns."""
    leaves, structure = jax.tree.flatten(values)
    ends = list(itertools.accumulate(cells(x, 1) for x in leaves))

    def part(row: int, like: Any, end: int) -> Interval:
        outputs = slice(end - cells(like, 1), end)
        return jax.tree.map(
            lambda x: x[..., row, outputs].reshape(x.shape[:-2] + like.shape[1:]), table
        )

    return [
        jax.tree.unflatten(structure, [part(row, *x) for x in zip(leaves, ends, strict=True)])
        for row in range(len(table.estimate))
    ]


def _differences(x: Any, pairs: Any) -> Any:
    xp, first, second = namespace(x), x[..., pairs[:, 0], :], x[..., pairs[:, 1], :]
    # Equal scores that were summed in different orders must tie, or rounding would pick a winner.
    return xp.where(agree(first, second) & xp.isfinite(first), 0, first - second)


def _tested(rule: IntervalRule, table: Interval) -> Difference:
    xp, d = namespace(table.replicates), table.replicates
    rarer = xp.minimum(*(side.sum(axis=0, dtype=d.dtype) for side in (d <= 0, d >= 0)))
    defined = (len(d) - table.n_undefined).astype(d.dtype)
    p: Any = xp.minimum(1, 2 * (1 + rarer) / (defined + 1))
    p = xp.where(xp.isnan(table.estimate) | (defined == 0), np.nan, p)
    return Difference(**vars(table), p_value=p, p_adjusted=_holm(p) if rule.correction else p)


def _holm(p: Float[AnyArray, "pairs outputs"]) -> Any:
    """Holm's (1979) step-down adjustment. A pair without a p-value was not tested."""
    xp = namespace(p)
    order = xp.argsort(p, axis=0)
    tested = (~xp.isnan(p)).sum(axis=0, dtype=p.dtype, keepdims=True)
    steps = xp.take_along_axis(p, order, 0) * (tested - xp.arange(len(p), dtype=p.dtype)[:, None])
    adjusted = xp.minimum(1, xp.maximum.accumulate(xp.nan_to_num(steps), axis=0))
    return xp.where(xp.isnan(p), np.nan, xp.take_along_axis(adjusted, xp.argsort(order, axis=0), 0))
