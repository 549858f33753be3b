"""How a formula of confusion counts becomes a metric: averaged, and with zero denominators.

A formula in `decisions.py` gives only a numerator and a denominator, such as `tp` and `tp + fp`.
`averaged` makes the recipe of one that has a value for each class, and `overall` of one that takes
all classes together. Both also tell the intervals how many trials the value rests on.
"""

import functools
import math
import numbers
from collections.abc import Callable
from dataclasses import replace
from typing import Final, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxmetrics._src.core.numerics import (
    mean_of_defined,
    ratio,
    safe_scale,
    working_float,
)
from jaxmetrics._src.core.types import Average, HashablePartial, Tree, bind
from jaxmetrics._src.engine.recipes import SHARE, Recipe, Traits, Trials, least_trials, trials
from jaxmetrics._src.inputs.arguments import Argument, DecisionOptions
from jaxmetrics._src.inputs.batch import keep_rows
from jaxmetrics._src.inputs.classification import ClassificationProblem, classification_problem
from jaxmetrics._src.summaries import confusion
from jaxmetrics._src.summaries.base import Use
from jaxmetrics._src.summaries.confusion import Counts
from jaxmetrics._src.summaries.means import ListMeans, first_mean

# A formula gives a numerator and a denominator, so that `zero_division` is applied in one place.
CountFormula: TypeAlias = Callable[[Counts], tuple[Array, Array]]
Picked: TypeAlias = tuple[int, ...] | None


class _Default(float):
    """A default of `zero_division` that can be told from a 0 that the caller chose."""


UNSET = _Default(0.0)


def with_stand_in(
    value: Callable[..., HashablePartial], zero_division: float, use: Use, traits: Traits
) -> Recipe:
    """The recipe of `value(empty=...)`, a formula that gives `empty` for a zero denominator.

    On the whole data that is `zero_division`. A slice or resample is undefined instead, unless the
    caller chose the value.
    """
    chosen = zero_division is not UNSET
    empty = _checked(zero_division)
    strictly_empty = empty if chosen else math.nan
    return Recipe.of(
        value(empty=empty),
        use,
        traits=traits,
        strict=value(empty=strictly_empty),
        replicate=value(empty=strictly_empty, skips_empty=True),
        fills_in=chosen,
    )


def for_units(
    formula: CountFormula, y_pred: Argument, zero_division: float
) -> tuple[CountFormula, float]:
    """The formula and its `zero_division`, which follow the rule of `mean_over` inside one."""
    if not y_pred.in_unit:
        return formula, zero_division
    if zero_division is UNSET or math.isnan(_checked(zero_division)):
        formula, zero_division = bind(_zero_for_giving_up, formula=formula), math.nan
    if y_pred.predicts_perfectly:
        formula = bind(_of_perfect_decisions, formula=formula)
    return formula, zero_division


def _of_perfect_decisions(c: Counts, *, formula: CountFormula) -> tuple[Array, Array]:
    none = jnp.zeros_like(c.tp)
    return formula(Counts(tp=c.tp + c.fn, fp=none, fn=none, tn=c.tn + c.fp))


def _zero_for_giving_up(c: Counts, *, formula: CountFormula) -> tuple[Array, Array]:
    """0 / 0 becomes 0 wherever perfect decisions would have a denominator.

    That is a penalty only if higher is better, as it is for all our metrics of decisions.
    """
    numerator, denominator = formula(c)
    _, if_perfect = _of_perfect_decisions(c, formula=formula)
    return numerator, jnp.where(denominator == 0, if_perfect, denominator)


def overall(
    formula: CountFormula,
    problem: ClassificationProblem,
    zero_division: float,
    traits: Traits,
    of_trials: Callable[[Array], Array] | None = None,
) -> Recipe:
    """The recipe of a formula that takes the counts of all classes together.

    It gives a numerator and a denominator, whose ratio is kept from rounding past the bounds of
    `traits`. Its counts are rescaled, so it may not depend on their scale. `of_trials` gives its
    `trials` from the classes' shares of the truth.
    """
    if of_trials:
        counted = bind(_overall_trials, formula=of_trials, kind=problem.kind)
        traits = replace(traits, trials=Trials("decisions", counted))
    formula, zero_division = for_units(formula, problem.y_pred, zero_division)
    if problem.kind == "multilabel":  # One label's zero denominator is not the whole metric's.
        zero_division = _checked(zero_division)
    value = functools.partial(
        bind,
        _overall_value,
        formula=formula,
        kind=problem.kind,
        bounds=traits.bounds,
        skips_empty=problem.y_pred.in_unit,
    )
    use = confusion.outcomes(problem).of(problem.truth(), problem.decisions())
    return with_stand_in(value, zero_division, use, traits)


def _overall_value(
    totals: Array,
    *,
    formula: CountFormula,
    kind: str,
    bounds: tuple[float, float],
    empty: float,
    skips_empty: bool = False,
) -> Array:
    if kind == "multilabel":
        of_label = bind(_overall_value, formula=formula, kind="binary", bounds=bounds, empty=empty)
        has_rows = totals.sum(axis=(1, 2)) > 0
        mean = mean_of_defined(jax.vmap(of_label)(totals), has_rows)
        return jnp.where(has_rows.all() | skips_empty, mean, jnp.nan)
    # In range for products of four counts, whatever the unit of the weights.
    totals = totals / safe_scale(totals.ravel(), headroom=16)
    return jnp.clip(ratio(*formula(Counts.of(totals, kind)), empty), *bounds)


def _overall_trials(totals: Array, *, formula: Callable[[Array], Array], kind: str) -> Array:
    if kind == "multilabel":
        shares, parts, _ = jax.vmap(bind(_overall_trials, formula=formula, kind="binary"))(totals).T
        return least_trials(shares, parts / len(totals))
    support = Counts.of(totals, kind).support
    return formula(ratio(support, support.sum()))


def averaged(
    formula: CountFormula,
    y_true: Argument,
    y_pred: Argument,
    options: DecisionOptions,
    average: Average,
    zero_division: float,
    *,
    is_proportion: bool,
    most_per_row: float = 1.0,
) -> Recipe:
    """The recipe of a formula that gives each class a share from 0 to 1, where higher is better.

    Args:
        is_proportion: Whether the denominator counts each of its rows once, as `tp + fp` does. One
            class's value is then a binomial proportion.
        most_per_row: The most that one row adds to the denominator, such as 2 in `2 tp + fp + fn`.
    """
    problem = classification_problem(
        y_true, y_pred, options, decides=True, picks=True, average=average
    )
    average, reads = problem.average(average), (problem.truth(), problem.decisions())
    if average == "samples":
        features = bind(
            _row_values, formula=formula, picked=problem.picked, empty=_checked(zero_division)
        )
        return Recipe.of(first_mean, ListMeans(features).of(*reads), traits=SHARE)
    scored, zero_division = for_units(formula, y_pred, zero_division)
    if average in ("macro", "weighted"):  # One class's zero denominator is not the whole metric's.
        zero_division = _checked(zero_division)
    by_class = average in ("binary", None)  # Each value is then of one class.
    picked = problem.picked if by_class else problem.averaged
    shared = {"kind": problem.kind, "picked": picked, "average": average}
    count_trials = bind(_averaged_trials, formula=formula, most_per_row=most_per_row, **shared)
    trial_kind: Final = "proportion" if is_proportion and by_class else "decisions"
    traits = replace(SHARE, trials=Trials(trial_kind, count_trials, only_rows=by_class))
    if average is None:
        by_column = problem.kind == "multilabel" and problem.picked is None
        traits = replace(traits, entry_names=problem.names, by_column=by_column)
    # A class that never occurs counts in an average only if it was asked for.
    counts_absent = problem.kind == "multilabel" or problem.picked is not None
    value = functools.partial(
        bind,
        _averaged_value,
        formula=scored,
        **shared,
        counts_absent=counts_absent,
        skips_empty=y_pred.in_unit,
    )
    return with_stand_in(value, zero_division, confusion.outcomes(problem).of(*reads), traits)


def _averaged_value(
    totals: Array,
    *,
    formula: CountFormula,
    kind: str,
    picked: Picked,
    average: Average,
    counts_absent: bool,
    skips_empty: bool,
    empty: float,
) -> Float[Array, "*classes"]:
    counts = of_classes(Counts.of(totals, kind), picked)
    if average == "micro":
        return ratio(*formula(jax.tree.map(jnp.sum, counts)), empty)
    values = ratio(*formula(counts), empty)
    if average == "binary":
        return values[1]
    has_rows = counts.support + counts.fp + counts.tn > 0  # A label's cells may all be masked.
    if average is None:
        return jnp.where(has_rows, values, jnp.nan)
    present = (counts.support + counts.fp > 0) | counts_absent
    is_defined = has_rows.all() | skips_empty
    macro = jnp.where(is_defined, mean_of_defined(values, present & has_rows), jnp.nan)
    if average == "macro":
        return macro
    # As in scikit-learn, classes count equally if none that has a value has any support.
    weighted = mean_of_defined(values, counts.support)
    return jnp.where(jnp.isnan(weighted), macro, weighted)


def _averaged_trials(
    totals: Array,
    *,
    formula: CountFormula,
    most_per_row: float,
    kind: str,
    picked: Picked,
    average: Average,
) -> Array:
    """A class's trials are its denominator, in units of the most that one row adds to it."""
    counts = of_classes(Counts.of(totals, kind), picked)
    shares = ratio(formula(counts)[1] / most_per_row, counts.support + counts.fp + counts.tn, 0)
    if average in ("binary", None):
        return trials(shares[1] if average else shares)
    if average == "micro":
        return trials(shares.sum())
    parts = counts.support if average == "weighted" else (shares > 0).astype(shares.dtype)
    return least_trials(shares, ratio(parts, parts.sum(), 1))


def of_classes(by_class: Tree, picked: Picked) -> Tree:
    return by_class if picked is None else jax.tree.map(lambda x: x[np.array(picked)], by_class)


def _row_values(
    present: Array,
    truth: Array,
    decision: Array,
    *,
    formula: CountFormula,
    picked: Picked,
    empty: float,
) -> Array:
    """Each multilabel row's own value, after a column that says whether it has one."""
    outcomes = keep_rows(present, confusion.two_by_two(truth, decision))
    outcomes = outcomes if picked is None else outcomes[:, np.array(picked)]
    totals = outcomes.sum(axis=1).astype(working_float())
    values = ratio(*formula(Counts.of(totals, "multilabel")), empty)
    return jnp.stack([(~jnp.isnan(values)).astype(values.dtype), jnp.nan_to_num(values)], axis=1)


def _checked(zero_division: float) -> float:
    """As a plain float. So `UNSET` becomes a 0 that counts as chosen."""
    if isinstance(zero_division, numbers.Real):
        if math.isnan(zero_division):
            return math.nan  # Always the same object, which is how NaN options compare equal.
        if 0 <= zero_division <= 1:
            return float(zero_division)
    raise ValueError(f"zero_division must be a number in [0, 1] or NaN, got {zero_division!r}.")
