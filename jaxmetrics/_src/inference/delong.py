"""DeLong's interval and test for an AUROC, or for the difference of two on the same rows."""

import statistics
from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
from jax.scipy.special import ndtr
from jaxtyping import Array, Bool, Float

from jaxmetrics._src.core.limits import check_choice, check_level
from jaxmetrics._src.core.numerics import ratio
from jaxmetrics._src.core.programs import run
from jaxmetrics._src.core.types import Data, Label, PerRow
from jaxmetrics._src.engine.callers import unchanged
from jaxmetrics._src.engine.plan import plan_for
from jaxmetrics._src.engine.recipes import Recipe
from jaxmetrics._src.inputs.arguments import Arguments, ScoreOptions
from jaxmetrics._src.inputs.batch import Batch, coarse_bucket, padded
from jaxmetrics._src.inputs.call import CallData
from jaxmetrics._src.inputs.classification import classification_problem
from jaxmetrics._src.inputs.readers import SortKeys
from jaxmetrics._src.inputs.scores import ranking_keys
from jaxmetrics._src.intervals.methods import Alternative
from jaxmetrics._src.results.distributions import SIDES
from jaxmetrics._src.results.types import DeLong
from jaxmetrics._src.summaries.base import Use
from jaxmetrics._src.summaries.ranking import Ranking
from jaxmetrics._src.summaries.sums import TotalWeight

_MOST_FACTORS = 1100  # Each is at most a half, so that no float can hold a product of more.


def delong(
    y_true: Data,
    y_pred: Data,
    y_pred_other: Data | None = None,
    *,
    confidence_level: float = 0.95,
    alternative: Alternative = "two-sided",
    mask: PerRow | None = None,
    from_logits: bool = False,
    pos_label: Label | None = None,
) -> DeLong:
    """Test a binary AUROC against 0.5, or the AUROC of `y_pred` less that of `y_pred_other`.

    A row's placement is the share of the other class that it is ranked rightly against, a tie
    counting half. The AUROC is the mean placement of either class, and its variance is

        var(placements of positives) / positives + var(placements of negatives) / negatives

    (DeLong, DeLong and Clarke-Pearson, 1988). For a pair, each row has the difference of its two
    placements. It takes one sort for each model and no resampling, and assumes independent rows.

    The result has `estimate`, `low`, `high`, `std_error`, `p_value` and `degenerate`, and prints
    and exports as an `Interval` does. The ends are clipped to the possible values. With a class
    absent all are NaN, and with one row in a class all but the estimate. If the variance is 0,
    as for a perfect ranking, `degenerate` is true and the interval is a point. The p-value is then
    1 for no difference, the exact chance of such a ranking for one model, and NaN for a pair.

    `alternative="greater"` tests for an AUROC above 0.5, or a difference above 0, and gives only a
    lower limit. `"less"` is the reverse.

    >>> truth = [0, 0, 0, 0, 1, 1, 1, 1]
    >>> jm.delong(truth, [1, 2, 3, 6, 4, 5, 7, 8])
    0.88 [0.59, 1.00] (95% DeLong, p 0.009)
    >>> jm.delong(truth, [1, 2, 3, 6, 4, 5, 7, 8], [1, 5, 3, 7, 4, 2, 6, 8])
    0.25 [-0.03, 0.53] (95% DeLong, p 0.083)
    """
    level = check_level("confidence_level", confidence_level)
    check_choice("alternative", alternative, SIDES)
    given = {"y_true": y_true, "y_pred": y_pred}
    if y_pred_other is not None:
        given["y_pred_other"] = y_pred_other
    data = CallData(list(given.values()), list(given), mask=mask)
    plan = plan_for([_TruthAndRanks(from_logits, pos_label)], data)
    return run(_delong, (level, alternative), padded(plan.batch_of(data), coarse_bucket))


@dataclass(frozen=True)
class _TruthAndRanks:
    """What `delong` reads, as a recipe that computes nothing: the truth, and each model's ranks."""

    from_logits: bool
    pos_label: Label | None

    def recipe(self, arguments: Arguments) -> Recipe:
        for x in arguments.columns:
            if x.shape[1:] not in ((), (1,), *[(2,)] * (x.name != "y_true")):
                raise ValueError(
                    f"{x.name} has shape {x.shape}, but delong is for independent rows of "
                    "two classes. Otherwise use bootstrap or compare."
                )
        truth, *models = arguments.by_observation()
        options = ScoreOptions(from_logits=self.from_logits, pos_label=self.pos_label)
        problems = [classification_problem(truth, scores, options) for scores in models]
        inputs = problems[-1].truth(), *(problem.scores(ranking_keys) for problem in problems)
        return Recipe.of(unchanged, Use(TotalWeight(), truth.scope), checks=inputs)


def _delong(static: tuple[float, str], batch: Batch) -> DeLong:
    (level, alternative), (rows, valid) = static, batch.checked_rows()
    labels, *keys = rows.values
    # A bad value leaves no rows, so that every field is NaN.
    positive, negative = (rows.mask & valid & (labels == label) for label in (1, 0))
    first, *others = (_pairs_won(model, positive, negative) for model in keys)
    won = first - others[0] if others else first
    estimate, variance = _mean_placement(won, positive, negative)
    std_error = jnp.sqrt(variance + _mean_placement(won, negative, positive)[1])

    null, least = (0.0, -1.0) if others else (0.5, 0.0)
    sides, gain = SIDES[alternative], estimate - null
    margin = -statistics.NormalDist().inv_cdf((1 - level) / len(sides)) * std_error
    low, high = (
        jnp.clip(estimate + side * (margin if side in sides else 2 + 0 * margin), least, 1)
        for side in (-1, 1)
    )
    towards = jnp.abs(gain) if len(sides) == 2 else -sides[0] * gain
    # With no variance the normal approximation has nothing to go on.
    exact = jnp.nan if others else _chance_of_separation(positive, negative, estimate.dtype)
    tail = jnp.where(std_error == 0, jnp.where(towards > 0, exact, 1), ndtr(-towards / std_error))
    p = jnp.minimum(1, len(sides) * tail)
    return DeLong(
        estimate, low, high, std_error, p, std_error == 0, "delong", level, alternative=alternative
    )


def _chance_of_separation(positive: Array, negative: Array, dtype: np.dtype) -> Float[Array, ""]:
    """That all of one class rank above all of the other, if every order is equally likely."""
    m, n = (flags.sum().astype(dtype) for flags in (positive, negative))
    # As a product, since the logarithms of large factorials would cancel.
    steps = jnp.arange(1, _MOST_FACTORS + 1, dtype=dtype)
    return jnp.prod(jnp.where(steps <= jnp.minimum(m, n), steps / (jnp.maximum(m, n) + steps), 1))


def _pairs_won(
    keys: SortKeys, positive: Bool[Array, " rows"], negative: Bool[Array, " rows"]
) -> Float[Array, " rows"]:
    """For each row, how many rows of the other class it is ranked rightly against."""
    ranking = Ranking.of(keys).answering_by_row()
    # Integers, because a float32 running sum stops counting.
    negatives_below, positives_below = (
        ranking.midranks(ranking.arrange(members).astype(int)) for members in (negative, positive)
    )
    positives = positive.sum().astype(positives_below.dtype)
    return jnp.where(positive, negatives_below, positives - positives_below)


def _mean_placement(
    won: Float[Array, " rows"], members: Bool[Array, " rows"], rivals: Bool[Array, " rows"]
) -> tuple[Float[Array, ""], Float[Array, ""]]:
    """The mean, and its variance."""
    size, against = (flags.sum().astype(won.dtype) for flags in (members, rivals))
    # Measured from one member, so that equal placements have a variance of exactly 0.
    anchor = won[members.argmax()]
    offsets = jnp.where(members, won - anchor, 0)
    shift = ratio(offsets.sum(), size)
    squares = jnp.sum(jnp.where(members, ratio(offsets - shift, against), 0) ** 2)
    return ratio(anchor + shift, against), ratio(squares, size * (size - 1))
