"""From every model's replicates to intervals, of the models and of their differences."""

import itertools
from dataclasses import replace
from typing import Any

import jax
import numpy as np
from jaxtyping import Float, Int

from jaxmetrics._src.core.limits import cells
from jaxmetrics._src.core.numerics import flat, namespace
from jaxmetrics._src.core.types import AnyArray
from jaxmetrics._src.engine.traits import Traits
from jaxmetrics._src.inference.evidence import Evidence, Shape, Size
from jaxmetrics._src.inference.intervals import Inference, IntervalRule
from jaxmetrics._src.inference.replicated import Replicated, agree
from jaxmetrics._src.results.types import Difference, Interval


def summarise(
    static: tuple[tuple[IntervalRule, ...], int],
    estimates: list[Any],
    evidence: list[Evidence],
    replicates: Float[AnyArray, "at_least_n_resamples models outputs"],
    pairs: Int[AnyArray, "pairs 2"] | None,
) -> list[list[Any]]:
    """Each metric's intervals: of each model, and then of each pair's first less its second."""
    rules, n_resamples = static
    by_metric, start = [], 0
    for rule, values, known in zip(rules, estimates, evidence, strict=True):
        estimate = flat(values, leading=1)
        drawn = replicates[:n_resamples, :, start : start + estimate.shape[1]]
        models, start = len(estimate), start + estimate.shape[1]
        size, shape = known.unpacked(estimate.shape[1], 0 if pairs is None else len(pairs))
        own = Inference(
            rule, Replicated.of(estimate, drawn), size, Shape(*(x[:models] for x in shape))
        )
        by_metric.append(_shaped_like(values, own.interval, rule.traits))
        if pairs is not None:
            tested = _tested(own, Shape(*(x[models:] for x in shape)), pairs)
            by_metric[-1] += _shaped_like(values, tested, rule.traits)
    return [list(of_model) for of_model in zip(*by_metric, strict=True)]


def _shaped_like(values: Any, table: Interval, traits: Traits) -> list[Any]:
    """For each row of a table of intervals by output, the container that the metric returns."""
    leaves, structure = jax.tree.flatten(values)
    ends = list(itertools.accumulate(cells(x, 1) for x in leaves))

    def part(row: int, like: Any, end: int) -> Interval:
        outputs = slice(end - cells(like, 1), end)
        found = jax.tree.map(
            lambda x: x[..., row, outputs].reshape(x.shape[:-2] + like.shape[1:]), table
        )
        return replace(found, entry_names=traits.entry_names) if like.ndim > 1 else found

    return [
        jax.tree.unflatten(structure, [part(row, *x) for x in zip(leaves, ends, strict=True)])
        for row in range(len(table.estimate))
    ]


def _differences(x: Any, pairs: Any) -> Any:
    xp, first, second = namespace(x), x[..., pairs[:, 0], :], x[..., pairs[:, 1], :]
    # Equal scores that were summed in different orders must tie, or rounding would pick a winner.
    return xp.where(agree(first, second) & xp.isfinite(first), 0, first - second)


def _tested(scores: Inference, shape: Shape, pairs: Any) -> Difference:
    rule, xp = scores.rule, namespace(pairs)
    first, second = (scores.drawn.estimate[pairs[:, i]] for i in (0, 1))
    estimate, replicates = (
        _differences(x, pairs) for x in (scores.drawn.estimate, scores.drawn.replicates)
    )
    # A difference carries the rounding of the scores that it was taken from.
    drawn = Replicated.of(estimate, replicates, xp.maximum(abs(first), abs(second)))
    # It is as uncertain as the one of them that has less data.
    size = Size(*(x[pairs].min(axis=1) for x in scores.size))
    paired = Inference(rule, drawn, size, shape, (first, second))
    p = paired.p_value
    # The p-values of simultaneous intervals are adjusted already, and for more than the pairs.
    adjusted = rule.simultaneous and rule.method == "expanded"
    holm = _holm(p) if rule.correction and not adjusted else p
    return Difference(**vars(paired.interval), p_value=p, p_adjusted=holm)


def _holm(p: Float[AnyArray, "pairs outputs"]) -> Any:
    """Holm's (1979) step-down adjustment. A pair without a p-value was not tested."""
    xp = namespace(p)
    order = xp.argsort(p, axis=0)
    tested = (~xp.isnan(p)).sum(axis=0, dtype=p.dtype, keepdims=True)
    steps = xp.take_along_axis(p, order, 0) * (tested - xp.arange(len(p), dtype=p.dtype)[:, None])
    adjusted = xp.minimum(1, xp.maximum.accumulate(xp.nan_to_num(steps), axis=0))
    return xp.where(xp.isnan(p), np.nan, xp.take_along_axis(adjusted, xp.argsort(order, axis=0), 0))
