"""The bins of a calibration curve, and a reader of the bin that each prediction falls into."""

import math
from dataclasses import replace
from typing import Literal, NamedTuple, Self, TypeAlias

import jax
import numpy as np
from jaxtyping import Array

from jaxmetrics._src.core.exporting import exportable
from jaxmetrics._src.core.limits import check_choice, check_count
from jaxmetrics._src.core.numerics import namespace
from jaxmetrics._src.core.programs import is_traced
from jaxmetrics._src.core.types import AnyArray, Data
from jaxmetrics._src.inputs.batch import Input
from jaxmetrics._src.inputs.call import CallData, Scope, Source
from jaxmetrics._src.inputs.classification import ClassificationProblem
from jaxmetrics._src.inputs.readers import Checks
from jaxmetrics._src.inputs.scores import ScoreLayout, class_probabilities, compared_in

Strategy: TypeAlias = Literal["uniform", "quantile"]
Edges: TypeAlias = tuple[float, ...]
_MAX_BINS = 100_000


@exportable
class Claims(NamedTuple):
    """The class that each prediction speaks of, its probability, and that probability's bin."""

    label: AnyArray
    probability: AnyArray
    bin: AnyArray


class Bins(NamedTuple):
    """They are closed on the right."""

    size: int
    claims: Input

    @classmethod
    def of(
        cls, problem: ClassificationProblem, n_bins: int, bin_edges: Data | None, strategy: Strategy
    ) -> Self:
        check_choice("strategy", strategy, ("uniform", "quantile"))
        if bin_edges is not None:
            if strategy != "uniform":
                raise ValueError("bin_edges and strategy both say where the bins are. Keep one.")
            edges = _checked_edges(bin_edges)
            return cls(len(edges) - 1, problem.scores(_in_given_bins, edges=edges))
        n_bins = check_count("n_bins", n_bins, most=_MAX_BINS)
        if strategy == "uniform":
            return cls(n_bins, problem.scores(_in_equal_bins, n_bins=n_bins))
        y_pred = problem.y_pred
        if y_pred.in_parts:
            raise ValueError(
                "strategy='quantile' finds one set of edges for all the rows, so a slice, unit, "
                "task or run would not get the bins that it has alone. Pass bin_edges=, or score "
                "each part in a call of its own."
            )
        question = _Quantiles(
            y_pred.source, y_pred.scope, problem.layout, problem.from_logits, n_bins
        )
        # As operands, since a program must hold nothing of the data.
        return cls(
            n_bins, replace(problem.scores(_in_found_bins), operands=y_pred.facts.ask(question))
        )


def _checked_edges(given: Data) -> Edges:
    if is_traced(given):
        raise ValueError("bin_edges must be static under jit. Pass a NumPy array.")
    edges = np.asarray(jax.device_get(given))
    numeric = edges.dtype.kind in "fiu" and edges.ndim == 1 and 2 <= edges.size <= _MAX_BINS
    if not (numeric and edges[0] >= 0 and edges[-1] <= 1 and np.all(edges[1:] >= edges[:-1])):
        raise ValueError(
            f"bin_edges must be rising probabilities, such as [0, 0.01, 0.1, 1]; got {given!r}."
        )
    return tuple(edges.astype(float).tolist())


def _claimed(x: AnyArray, checks: Checks, layout: ScoreLayout, from_logits: bool) -> AnyArray:
    """The probability of the positive class, or with more classes that of the top one."""
    probabilities = class_probabilities(x, checks, layout=layout, from_logits=from_logits)
    return probabilities.max(axis=1) if layout == "classes" else probabilities[..., 1]


def _claims(x: AnyArray, layout: ScoreLayout, probability: AnyArray, bins: AnyArray) -> Claims:
    bins = bins.astype(np.int32)
    label = x.argmax(axis=1).astype(np.int32) if layout == "classes" else bins * 0 + 1
    return Claims(label, probability, bins)


def _in_equal_bins(
    x: AnyArray, checks: Checks, *, layout: ScoreLayout, from_logits: bool, n_bins: int
) -> Claims:
    """They are found in float32, so that 5/6 is on its edge in whatever precision it is held."""
    xp, p = namespace(x), _claimed(x, checks, layout, from_logits)
    edges = xp.asarray((np.arange(1, n_bins) / n_bins).astype(np.float32))
    return _claims(x, layout, p, xp.searchsorted(edges, p.astype(np.float32)))


def _in_given_bins(
    x: AnyArray, checks: Checks, *, layout: ScoreLayout, from_logits: bool, edges: Edges
) -> Claims:
    xp, p = namespace(x), _claimed(x, checks, layout, from_logits)
    rounded, limits = p.astype(compared_in(x)), np.array(edges, compared_in(x))
    outside = (rounded < limits[0]) | (rounded > limits[-1])
    checks.reject(outside, "a probability outside bin_edges", "Start them at 0, and end them at 1.")
    return _claims(x, layout, p, xp.searchsorted(xp.asarray(limits[1:-1]), rounded))


def _in_found_bins(
    x: AnyArray, checks: Checks, *edges: float | Array, layout: ScoreLayout, from_logits: bool
) -> Claims:
    """`edges` are those between the bins, for one label after another."""
    xp, p = namespace(x), _claimed(x, checks, layout, from_logits)
    columns = p.reshape(len(p), -1).T
    limits = xp.asarray(edges, p.dtype).reshape(len(columns), -1)
    bins = xp.stack([xp.searchsorted(*pair) for pair in zip(limits, columns, strict=True)], axis=1)
    return _claims(x, layout, p, bins.reshape(p.shape))


class _Quantiles(NamedTuple):
    """The question where the edges lie that give each bin an equal share of the weight."""

    source: Source
    scope: Scope
    layout: ScoreLayout
    from_logits: bool
    n_bins: int

    def answer(self, data: CallData) -> Edges:
        values, weights = data.column(self.source).values, data.host_weights(self.scope)
        if weights is None or is_traced(values) or not data.is_complete:
            raise ValueError(
                "strategy='quantile' finds its edges on the host, from all the rows. In jit or an "
                "accumulator, find them beforehand with numpy.quantile and pass bin_edges=."
            )
        rows = values.reshape(-1, *values.shape[self.scope.axes :])
        with np.errstate(all="ignore"):  # The reader says what is wrong with any bad values.
            p = _claimed(rows, Checks(self.source.name), self.layout, self.from_logits)
        shape = (
            math.prod(weights.shape[: self.scope.axes]),
            math.prod(weights.shape[self.scope.axes :]),
        )
        columns = zip(jax.device_get(p).reshape(shape).T, weights.reshape(shape).T, strict=True)
        return tuple(edge for own in columns for edge in _inner_edges(*own, self.n_bins))


def _inner_edges(p: np.ndarray, weights: np.ndarray, n_bins: int) -> list[float]:
    """The greatest probability of each bin but the last, as `numpy.percentile` would part them.

    A whole weight stands for so many rows. Any others are the limit of very many.
    """
    counted = (weights > 0) & ~np.isnan(p)
    if not counted.any():
        return [0.0] * (n_bins - 1)
    p, weights = p[counted], weights[counted]
    order, shares = np.argsort(p), np.linspace(0, 1, n_bins + 1)[1:-1] * 100 / 100
    through, one_row = np.cumsum(weights[order]), float(np.all(weights % 1 == 0))
    places = np.searchsorted(through, shares * (through[-1] - one_row) * (1 + 1e-15), "right")
    return p[order[np.minimum(places, len(p) - 1)]].tolist()
