"""Curves over the rounds of a design or active-learning experiment, and the areas under them.

An experiment acquires a batch of labels in each round. A curve has a value for each round, of all
the labels up to it. Each public function names a reader, which turns a label into what the curve
needs (itself, its shortfall, or whether it is a hit), and a formula that runs over the rounds. The
checks of arguments, the readers and the formulas follow them, in that order.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Float, Int

from jaxmetrics._src.core.limits import MAX_ROWS, check_count, check_number
from jaxmetrics._src.core.numerics import namespace, nan_unless, ratio
from jaxmetrics._src.core.programs import run
from jaxmetrics._src.core.types import AnyArray, Data, bind
from jaxmetrics._src.inputs.batch import Batch, batch_of_columns, coarse_bucket, padded
from jaxmetrics._src.inputs.columns import Column, as_column, is_floating
from jaxmetrics._src.inputs.readers import Checks, all_digits, real_values

ByRound: TypeAlias = Data  # (rounds, batch), or (rounds,)
Curve: TypeAlias = Data  # (rounds,)
Number: TypeAlias = ArrayLike


def top_k_mean_curve(
    labels: ByRound, *, k: int = 10, mask: ByRound | None = None, maximize: bool = True
) -> Float[Array, " rounds"]:
    """The mean of the `k` best labels acquired in rounds 0 to i, for each round i.

    While there are fewer than `k` labels it is the mean of them all, so it can fall at first.
    It is NaN until the first label. An infinite label ranks like any other.

    Args:
        labels: `(rounds, batch)`, or `(rounds,)` for one label a round. NaN is a `ValueError` in
            host data, and makes the whole curve NaN in a JAX array.
        k: How many labels to average.
        mask: Shaped like `labels`, and False where a short round is padded. Such an entry does
            not exist, even if it is NaN.
        maximize: Whether the best labels are the highest, rather than the lowest.

    >>> print(jm.top_k_mean_curve([[1.0, 3.0], [2.0, 0.0], [7.0, 5.0]], k=2))
    [2.  2.5 6. ]
    """
    k = check_count("k", k, most=MAX_ROWS)
    formula = bind(_top_k_mean, k=k, sign=_sign(maximize))
    return _curve(formula, labels, mask, _extended_reals)


def simple_regret_curve(
    labels: ByRound, best_value: Number, *, mask: ByRound | None = None, maximize: bool = True
) -> Float[Array, " rounds"]:
    """How far the best label of rounds 0 to i falls short of `best_value`, for each round i.

    That is `best_value - max(labels)`, or `min(labels) - best_value` if not `maximize`. It is NaN
    until the first label, and negative if a label beats `best_value`. The other arguments are as
    for `top_k_mean_curve`.

    >>> print(jm.simple_regret_curve([[1.0, 3.0], [2.0, 0.0], [7.0, 5.0]], 8.0))
    [5. 5. 1.]
    """
    reader = bind(_shortfalls, sign=_sign(maximize))
    best_value = check_number("best_value", best_value, finite=True)
    return _curve(_least_so_far, labels, mask, reader, best_value)


def hit_rate_curve(
    labels: ByRound, threshold: Number, *, mask: ByRound | None = None, maximize: bool = True
) -> Float[Array, " rounds"]:
    """The share of the labels of rounds 0 to i that are hits, for each round i.

    A hit is `label >= threshold`, or `label <= threshold` if not `maximize`. The share is NaN
    until the first label. The other arguments are as for `top_k_mean_curve`.

    >>> print(jm.hit_rate_curve([[1.0, 3.0], [2.0, 0.0], [7.0, 5.0]], 3.0))
    [0.5  0.25 0.5 ]
    """
    threshold = check_number("threshold", threshold, finite=True)
    return _curve(_share_so_far, labels, mask, bind(_hits, sign=_sign(maximize)), threshold)


def trapezoid_auc(y: Curve, *, x: Curve | None = None) -> Float[Array, ""]:
    """The area under a curve: the sum of `|x[i+1] - x[i]| * (y[i] + y[i+1]) / 2`.

    `x` defaults to even steps over [0, 1]. It may rise or fall, as for `sklearn.metrics.auc`, but
    not both. The curve needs at least 2 points. A value that is not finite, or an `x` that turns
    back, is a `ValueError` in host data and gives NaN in a JAX array.

    >>> print(jm.trapezoid_auc([0.0, 1.0, 1.0]))
    0.75
    >>> print(jm.trapezoid_auc([0.0, 1.0, 1.0], x=[0, 10, 40]))
    35.0
    """
    inputs = [(_points("y", y), _heights)]
    if x is not None:
        inputs.append((_points("x", x), _widths))
    return _area(_trapezoids, inputs)


def normalized_auc(curve: Curve, best_value: Number) -> Float[Array, ""]:
    """`trapezoid_auc(curve / best_value)`, clipped to [0, 1]: the array core of `auc_top_k`.

    The area is clipped, not the curve. A `best_value` that is not finite and above 0 is a
    `ValueError`, or gives NaN if it is a JAX array.

    >>> print(jm.normalized_auc([0.0, 4.0, 4.0], 4.0))
    0.75
    """
    best_value = check_number("best_value", best_value, finite=True)
    if not isinstance(best_value, jax.Array) and best_value <= 0:
        raise ValueError(
            f"best_value must be strictly positive, got {best_value}. Shift the labels so that "
            "the worst is 0, or use trapezoid_auc."
        )
    heights = (_points("curve", curve), _fractions_of_best)
    return _area(_clipped_trapezoids, [heights], (best_value,))


# --------------------------------------------------------------------------------------------------
# Arguments
# --------------------------------------------------------------------------------------------------


def _sign(maximize: bool) -> int:
    if not isinstance(maximize, bool | np.bool_):
        raise ValueError(f"maximize must be True or False, got {maximize!r}.")
    return 1 if maximize else -1


def _points(name: str, data: Curve) -> Column:
    column = as_column(name, data)
    shape = column.values.shape
    if shape[0] < 2 or shape[1:] not in ((), (1,)):
        raise ValueError(
            f"{name} has shape {shape}, but must be one curve of at least 2 points. "
            "For several curves, use jax.vmap."
        )
    return column.squeezed()


def _curve(
    formula: Callable[..., Any],
    labels: ByRound,
    mask: ByRound | None,
    reader: Callable[..., Any],
    *operands: Any,
) -> Array:
    """Read the labels as one row each, and apply `formula` to them by round."""
    column = as_column("labels", labels)
    shape = column.values.shape
    if len(shape) > 2:
        raise ValueError(
            f"labels has shape {shape}, but must be (rounds, batch). "
            "Use jax.vmap over seeds and methods."
        )
    if mask is not None:
        mask = _mask_by_label(as_column("mask", mask), shape)
    batch = batch_of_columns([(_raveled(column), reader)], mask, operands)
    return run(_by_round, (formula, shape[0], math.prod(shape[1:])), batch)


def _mask_by_label(mask: Column, shape: tuple[int, ...]) -> AnyArray:
    if mask.values.shape != shape:
        raise ValueError(
            f"mask has shape {mask.values.shape}, but labels has {shape}. "
            "Give it one entry per label."
        )
    if mask.missing is not None:
        raise ValueError("mask has a missing value. Make each entry True or False.")
    return _raveled(mask).values


def _raveled(column: Column) -> Column:
    """Named so that the row in an error message finds the entry."""
    values = column.values
    if values.ndim == 1:
        return column
    check_count(f"The size of {column.name}", values.size, least=0, most=MAX_ROWS)
    # Through `run`, since a reshape of a sharded batch has no Explicit sharding rule.
    values = values.ravel() if column.on_host else run(_ravel, None, values)
    missing = None if column.missing is None else column.missing.ravel()
    return Column(f"{column.name}.ravel()", values, missing)


def _area(
    formula: Callable[..., Any],
    inputs: Sequence[tuple[Column, Callable[..., Any]]],
    operands: tuple[float | Array, ...] = (),
) -> Array:
    batch = padded(batch_of_columns(inputs, operands=operands), coarse_bucket)
    return run(_under_points, formula, batch)


# --------------------------------------------------------------------------------------------------
# Readers. On the host they subtract, compare and divide in float64, before anything is narrowed.
# --------------------------------------------------------------------------------------------------


def _heights(x: AnyArray, checks: Checks) -> AnyArray:
    return real_values(x, checks).high.ravel()


def _extended_reals(x: AnyArray, checks: Checks) -> AnyArray:
    xp, wide = namespace(x), checks.numbers(x)
    infinite = xp.isinf(wide)
    return xp.where(infinite, wide, _heights(xp.where(infinite, 0, wide), checks))


def _widths(x: AnyArray, checks: Checks) -> AnyArray:
    """The distance from each point to the one before."""
    xp, position = namespace(x), all_digits(x, checks)
    before = jax.tree.map(lambda digits: xp.concatenate([digits[:1], digits[:-1]]), position)
    steps = position.minus(before).ravel()
    turned = (xp.cumsum(steps > 0) > 0) & (xp.cumsum(steps < 0) > 0)
    checks.reject(turned, "a change of direction", "Sort the points by x.")
    return abs(steps)


def _beside(x: AnyArray, checks: Checks, reference: float | Array) -> tuple[AnyArray, AnyArray]:
    """`x` widened, and `reference` rounded to float32 if `x` fits it, so that 0.7 meets 0.7."""
    xp, wide = namespace(x), checks.numbers(x)
    narrow = is_floating(x) and x.dtype.itemsize <= 4
    reference = xp.asarray(reference).astype(np.float32 if narrow else wide.dtype)
    checks.reject(
        xp.broadcast_to(~xp.isfinite(reference), x.shape),
        f"been compared with a number too large for {reference.dtype}",
        "Rescale them both.",
        likely=False,
    )
    return wide, reference.astype(wide.dtype)


def _shortfalls(x: AnyArray, checks: Checks, best_value: float | Array, *, sign: int) -> AnyArray:
    x, best = _beside(x, checks, best_value)
    return _extended_reals(sign * best - sign * x, checks)


def _hits(x: AnyArray, checks: Checks, threshold: float | Array, *, sign: int) -> AnyArray:
    x, limit = _beside(x, checks, threshold)
    return sign * x >= sign * limit


def _fractions_of_best(x: AnyArray, checks: Checks, best_value: float | Array) -> AnyArray:
    xp, wide = namespace(x), checks.numbers(x)
    best_value = xp.asarray(best_value).astype(wide.dtype)
    usable = (best_value > 0) & xp.isfinite(best_value)
    return _heights(wide / xp.where(usable, best_value, np.nan), checks)


# --------------------------------------------------------------------------------------------------
# Formulas, which are compiled
# --------------------------------------------------------------------------------------------------


def _ravel(_: None, x: Array) -> Array:
    return x.ravel()


def _by_round(static: tuple[Callable[..., Array], int, int], batch: Batch) -> Array:
    formula, rounds, width = static
    rows, valid = batch.checked_rows()
    if rounds * width == 0:
        return jnp.full(rounds, jnp.nan)
    mask = rows.mask.reshape(rounds, width)
    acquired = jnp.cumsum(mask.sum(axis=1))
    curve = formula(rows.values[0].reshape(rounds, width), mask, acquired)
    return nan_unless(valid, jnp.where(acquired > 0, curve, jnp.nan))


def _top_k_mean(
    labels: Array, mask: Array, acquired: Array, *, k: int, sign: int
) -> Float[Array, " rounds"]:
    return sign * running_top_k_mean(jnp.where(mask, sign * labels, -jnp.inf), acquired, k)


def _least_so_far(shortfalls: Array, mask: Array, acquired: Array) -> Float[Array, " rounds"]:
    return lax.cummin(jnp.where(mask, shortfalls, jnp.inf).min(axis=1))


def _share_so_far(hits: Array, mask: Array, acquired: Array) -> Float[Array, " rounds"]:
    return ratio(jnp.cumsum(hits.sum(axis=1)), acquired)


def _under_points(formula: Callable[..., Array], batch: Batch) -> Float[Array, ""]:
    rows, valid = batch.checked_rows()
    return nan_unless(valid, formula(rows.mask, *rows.values))


def _trapezoids(
    present: Bool[Array, " points"], heights: Array, widths: Array | None = None
) -> Float[Array, ""]:
    """`present` is False for the padding after the last point."""
    middles = jnp.where(present[1:], heights[:-1] / 2 + heights[1:] / 2, 0)
    if widths is None:
        return middles.sum() / present[1:].sum(dtype=middles.dtype)
    return jnp.sum(middles * widths[1:])


def _clipped_trapezoids(present: Bool[Array, " points"], heights: Array) -> Float[Array, ""]:
    return jnp.clip(_trapezoids(present, heights), 0, 1)


# --------------------------------------------------------------------------------------------------
# The running mean of the k highest values
# --------------------------------------------------------------------------------------------------


Gains: TypeAlias = Float[Array, "rounds batch"]  # Minus infinity where there is no value.
Counts: TypeAlias = Int[Array, " rounds"]
PerRound: TypeAlias = Float[Array, " rounds"]

# Insertion compiles code for each of the k, and takes a round's values one after another.
INSERTION_MAX_K = 32
INSERTION_MAX_BATCH = 1024


def running_top_k_mean(gains: Gains, acquired: Counts, k: int) -> PerRound:
    """The mean of the k highest gains up to each round, in time linear in the rounds.

    A value that is not among the k highest so far never will be, so a scan carries only those k.
    With k = 2 and the rounds [1, 3], [2, 0], [7, 5], it carries [3, 1], [3, 2] and [7, 5].
    `acquired` is how many values exist up to and including each round.
    """
    k = min(k, gains.size)
    counts = jnp.clip(acquired, 1, k)
    small = k <= INSERTION_MAX_K and gains.shape[1] <= INSERTION_MAX_BATCH
    totals, highest = (_by_insertion if small else _by_selection)(gains, counts, k)
    means = totals / counts.astype(totals.dtype)
    # Rounding must not lift the mean of equal values above the highest of them.
    excess = jnp.where(jnp.isfinite(means) & (means > highest), means - highest, 0)
    return means - lax.stop_gradient(excess)


def _by_selection(gains: Gains, counts: Counts, k: int) -> tuple[PerRound, PerRound]:
    """After each round, the sum of the `counts` highest values so far, and the very highest."""

    def step(best: Array, this_round: tuple[Array, Array]) -> tuple[Array, tuple[Array, Array]]:
        new, count = this_round
        best = lax.top_k(jnp.concatenate([best, new]), k)[0]
        return best, (best.sum(where=jnp.arange(k) < count), best[0])

    return lax.scan(step, _nothing(gains, (k,)), (gains, counts))[1]


def _by_insertion(gains: Gains, counts: Counts, k: int) -> tuple[PerRound, PerRound]:
    """The same with k scalars, which under `vmap` vectorise across runs as `top_k` does not."""

    def insert(best: list[Array], gain: Array) -> tuple[list[Array], None]:
        """Each rank keeps its value, takes the gain, or takes the value that was above it."""
        aboves = [jnp.full_like(gain, jnp.inf), *best[:-1]]
        inserted = [
            jnp.where(gain <= held, held, jnp.where(gain <= above, gain, above))
            for above, held in zip(aboves, best, strict=True)
        ]
        return inserted, None

    def step(best: list[Array], this_round: tuple[Array, Array]) -> tuple[list[Array], tuple]:
        new, count = this_round
        best = lax.scan(insert, best, new, unroll=2)[0]
        total = sum(jnp.where(rank < count, held, 0) for rank, held in enumerate(best))
        return best, (total, best[0])

    return lax.scan(step, [_nothing(gains, ())] * k, (gains, counts))[1]


def _nothing(gains: Gains, shape: tuple[int, ...]) -> Array:
    # Made from the data, so that inside shard_map it varies over the same axes.
    return jnp.full_like(gains, -jnp.inf, shape=shape)
