"""Metrics and their wrappers, each beside the plain loop over the oracles that gives its value.

A loop takes `rows`, a dict of arrays with an entry for each observation, and the `Place` that they
are in. It returns values with a last axis of two: the value, and the rounding error allowed for it.
"""

import functools
import inspect
import math
from collections.abc import Callable
from dataclasses import replace
from enum import Enum, auto
from typing import NamedTuple

import jax
import numpy as np

import jaxmetrics as jm
from tests.helpers import oracles

SPOILED = np.inf  # An undefined unit that can neither be left out nor score 0. Its mean is NaN.
ROUNDING, FLUSHED = 2e-5, 1e-36
CANCELLING = (jm.mean, jm.interquartile_mean, jm.total, jm.choose_threshold)
KEEPING_DIGITS = (jm.mse, jm.rmse, jm.mae, jm.median_absolute_error, jm.std, jm.maximum, jm.minimum)
KEEPING_DIGITS += (jm.quantile,)
MEANS_OVER_LABELS = (jm.balanced_accuracy, jm.mcc, jm.cohen_kappa)
MEANS_OVER_LABELS += (jm.log_loss, jm.brier, jm.calibration_error)
ONE_FOR_EACH_COLUMN = (jm.confusion_matrix, jm.mean, jm.interquartile_mean, jm.total)
ONE_FOR_EACH_COLUMN += (jm.std, jm.maximum, jm.minimum, jm.quantile)
# An empty bin of a curve, or a lack of comparable pairs, is not the model's doing.
NEVER_GIVING_UP = (jm.calibration_curve, jm.concordance_index)


class Place(Enum):
    WHOLE = auto()  # A zero denominator gives `zero_division`.
    SLICE = auto()  # It gives NaN, unless `zero_division` is bound or it is one class of several.
    UNIT = auto()  # Within `mean_over`, where giving up must not pay.
    REPLICATE = auto()  # Whatever rests on a stand-in is NaN, and is not checked.


class Looped(NamedTuple):
    text: str
    metric: Callable
    loop: Callable

    def expected(self, rows, place):
        with oracles.quietly():
            values = self.loop(rows, place)
        return np.where(values == SPOILED, np.nan, values)


def where(rows, kept):
    return {name: x[kept] for name, x in rows.items()}


def per(inner, name, numbers, values):
    """`numbers` are the slices as the rows have them, and `values` is what `per` is given."""

    def loop(rows, place):
        place = Place.SLICE if place is Place.WHOLE else place
        return np.stack([inner.loop(where(rows, rows[name] == i), place) for i in numbers])

    text = f"per({inner.text}, {name!r}, {values})"
    return Looped(text, jm.per(inner.metric, name, values), loop)


def mean_over(inner, name=None, weight=None):
    def weight_of(unit):
        if weight == "rows":
            return _weights(unit).sum()
        return (unit["count"] * (unit[weight] if weight else 1)).max(initial=0)

    def loop(rows, place):
        ids = rows[name or "row"]
        units = [where(rows, ids == i) for i in np.unique(ids)] or [rows]
        values = [inner.loop(x | {"count": x["count"] > 0}, Place.UNIT) for x in units]
        return _average(values, list(map(weight_of, units)), skips_undefined=True)

    text = f"mean_over({inner.text}, {name!r}, weight={weight!r})"
    return Looped(text, jm.mean_over(inner.metric, name, weight=weight), loop)


def _weights(rows):
    factors = ("weight", "mask", "own_weight", "own_mask", "count")
    return math.prod(rows[name].T for name in factors).T


def derive(inner):
    """Its product with a metric of another column, which has neither its mask nor its weights."""

    def loop(rows, place):
        weights = rows["weight"] * rows["mask"] * rows["count"]
        return inner.loop(rows, place) * _average(rows["factor"], weights)

    metric = jm.derive("product", _times, inner.metric, jm.on(jm.mean, "factor", pooled=True))
    return Looped(f"derive({inner.text})", metric, loop)


def _times(value, factor):
    return jax.tree.map(lambda x: x * factor, value)


def on(case, example, names, is_one_list, **options):
    """A case of the catalogue, which takes data like `example`.

    With `is_one_list`, the rows are the candidates of one query, and weights only mask them.
    """
    undefined = np.nan * case.expected(*example)

    def loop(rows, place):
        weights = _weights(rows)
        kept = weights > 0 if weights.ndim == 1 else weights.any(axis=1)
        if not kept.any():
            return np.stack([undefined, undefined], axis=-1)
        data, weights = [rows[name][kept] for name in names], weights[kept]
        if is_one_list:
            data, weights = [x[None] for x in data], np.ones(1)
        value = _value(case, case.read(*data), weights, place)
        size = 0 if case.metric in KEEPING_DIGITS else 1
        if case.metric in CANCELLING or case.name == "gap":
            size = np.abs(data if case.name == "gap" else data[-1]).max() * (
                weights.sum() if case.metric is jm.total else 1
            )
            size += case.metric is jm.choose_threshold  # For its margin below the lowest score.
        return np.stack([value, ROUNDING * (abs(value) + size / 10) + FLUSHED], axis=-1)

    words = [case.name, *map(repr, names), *(f"{k}={x!r}" for k, x in options.items())]
    return Looped(f"on({', '.join(words)})", jm.on(case.function, *names, **options), loop)


def average_of(case, data):
    """How it joins the values of its classes, labels or outputs, or None if it has no such parts.

    "each" keeps them apart.
    """
    options, has_columns = getattr(case.reference, "keywords", {}), data[0].ndim == 2
    if "ovo" in case.name or ("soft" in case.name and "multilabel" not in case.function.keywords):
        return None
    if _takes(case, "average") and ("classes" in options or data[1].ndim == 2):
        average = options.get("average", "macro")
        return None if average in ("binary", "micro", "samples") else average or "each"
    if has_columns and _takes(case, "multioutput"):
        average = options.get("multioutput", "macro")
        return "each" if average == "raw_values" else average
    if has_columns and case.metric in MEANS_OVER_LABELS + ONE_FOR_EACH_COLUMN:
        return "macro" if case.metric in MEANS_OVER_LABELS else "each"
    return None


def _takes(case, option):
    return option in inspect.signature(case.metric).parameters


def _value(case, data, weights, place):
    """By one call of the oracle, where scikit-learn knows the rule."""
    average = average_of(case, data)
    if (average and place is not Place.WHOLE) or weights.ndim == 2:
        return _column_by_column(case, data, weights, place, average)
    oracle, bound = case.reference, case.function.keywords.get("zero_division")
    has_stand_in = _takes(case, "zero_division") or case.metric is jm.confusion_matrix
    is_strict = place is not Place.WHOLE and bound is None and "samples" not in case.name
    if has_stand_in and (is_strict or place is Place.REPLICATE):
        oracle = functools.partial(oracle, zero_division=np.nan)
    value = np.asarray(oracle(*data, weights), float)
    if place is not Place.UNIT or not np.isnan(value).any() or case.metric in NEVER_GIVING_UP:
        return value
    if case.metric is jm.pass_at_k:
        return np.asarray(SPOILED)
    truth, prediction = data
    perfect = truth if truth.shape == prediction.shape else np.eye(prediction.shape[1])[truth]
    best = np.asarray(oracle(truth, perfect, weights))
    return np.select([~np.isnan(value), np.isnan(best), best > 0], [value, np.nan, 0], SPOILED)


def _column_by_column(case, data, weights, place, average):
    """Each class, label or output is a task of its own, on the cells that have any weight."""
    options = getattr(case.reference, "keywords", {})
    binary = {"average": "binary", "classes": 2, "multioutput": "uniform_average"}
    binary = {name: x for name, x in binary.items() if name in options}
    alone = replace(case, reference=functools.partial(case.reference, **binary))
    decides, is_multiclass = "classes" in options, data[0].ndim == 1
    if is_multiclass:
        one_hot = np.eye(options["classes"] if decides else data[1].shape[1], dtype=int)
        data = [one_hot[x] if x.ndim == 1 else x for x in data]
    weights = np.broadcast_to(weights.reshape(len(weights), -1), data[0].shape)
    place = Place.WHOLE if place is Place.SLICE and average != "each" else place

    values = [
        _value(alone, [x[w > 0, j] for x in data], w[w > 0], place) if w.any() else None
        for j, w in enumerate(weights.T)
    ]
    is_sum = case.metric is jm.total or case.name == "confusion_matrix"
    empty = (0 if is_sum else np.nan) * next(x for x in values if x is not None)
    values = np.array([empty if x is None else x for x in values])
    if average == "each":
        return values

    # A class that neither side has is in no average. A replicate that lost one is not checked.
    occurs = np.any(data, axis=(0, 1)) if decides and is_multiclass else np.ones(len(values))
    occurs = occurs if place is not Place.REPLICATE else np.where(occurs, 1, np.nan)
    is_nan_bound = np.isnan(case.function.keywords.get("zero_division", 0))
    skips = place is Place.UNIT or (place is Place.WHOLE and is_nan_bound and weights.any(0).all())
    skips |= "skip_undefined" in options
    shares = occurs if average == "macro" else average
    if average == "weighted":
        shares = (weights * data[0]).sum(axis=0)
    elif average == "variance_weighted":
        columns = zip(data[0].T, weights.T, strict=True)
        shares = [oracles.std(y[w > 0], w[w > 0]) ** 2 if w.any() else 0 for y, w in columns]
    value = _average(values, shares, skips)
    # As in scikit-learn, classes count equally if none that has a value has any support.
    return _average(values, occurs, skips) if decides and np.isnan(value) else value


def _average(values, weights, skips_undefined=False):
    values = np.asarray(values, float)
    weights = np.broadcast_to(np.asarray(weights, float), values.T.shape).T
    weights = np.where(np.isnan(values) & skips_undefined, 0, weights)
    return np.where(weights > 0, values * weights, 0).sum(axis=0) / weights.sum(axis=0)
