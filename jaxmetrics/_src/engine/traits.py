"""What a metric declares about its values, for those who put intervals and tables around them."""

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array, Float, PyTree

from jaxmetrics._src.core.numerics import ratio, working_float
from jaxmetrics._src.core.types import Label


class Trials(NamedTuple):
    """The chances that a metric gives a model to make a mistake.

    Of 200 rows with 8 positives, recall has 8 trials and accuracy has 200. An interval needs their
    number where a sample has too few mistakes to resample.
    """

    # A "proportion" is the share of its trials that went well, and "decisions" any other formula
    # of such counts. The mistakes of "ranks" come in all sizes.
    kind: Literal["proportion", "decisions", "ranks"]
    # From the recipe's statistics to `trials` or `least_trials`, for each value or for all.
    # A metric that is made of others has none of its own.
    formula: Callable[..., Array] | None = None
    # Whether the metric ignores every other row, as recall ignores the negative ones.
    only_rows: bool = False


@dataclass(frozen=True)
class Traits:
    bounds: tuple[float, float] = (-math.inf, math.inf)
    higher_is_better: bool | None = None
    # The classes that each axis of the value runs over, unless their indices name them.
    entry_names: tuple[Label, ...] | None = None
    # The slices along each of the value's first axes, and then any columns that have several
    # entries each. `entry_names` is for the axes after them.
    slice_names: tuple[tuple[Hashable, ...], ...] = ()
    # The value's first axis is the data's columns, and each depends on no other's cells.
    by_column: bool = False
    trials: Trials | None = None
    # The value is a distance from an ideal, to which noise adds even when the truth is 0.
    is_distance: bool = False
    # The value is a sum over the rows, and so grows with their number.
    is_sum: bool = False
    # The value is the sample's greatest or least, which no resample can go beyond.
    is_extreme: bool = False
    # For quantiles, the shares of the population below and above each entry of the last axis.
    tails: tuple[tuple[float, float], ...] = ()
    # The value is to be compared with float64 data, so a direct call must not round it.
    needs_float64: bool = False
    # A unit of `mean_over` that the prediction leaves undefined scores 0, and not NaN.
    zero_if_undefined: bool = True


def trials(
    share: ArrayLike, part: ArrayLike = 1.0, rare: ArrayLike = math.inf
) -> Float[Array, "*entries 3"]:
    """The trials are this share of the weight, and decide this part of the value's range.

    In a mean of two recalls, each class's trials decide one half. `rare` is the share of the weight
    that the rarer side of a ranking has, on whose few rows its variance rests.
    """
    fields = (jnp.asarray(x, working_float()) for x in (share, part, rare))
    return jnp.stack(jnp.broadcast_arrays(*fields), axis=-1)


def least_trials(
    shares: Float[Array, "parts *entries"],
    parts: Float[Array, "parts *entries"],
    rare: ArrayLike = math.inf,
) -> Float[Array, "*entries 3"]:
    """For a value that several sets of trials decide: those in which one mistake costs most.

    Their `rare` shares get a harmonic mean, weighted by the variance that each set brings.
    """
    costs = jnp.nan_to_num(ratio(parts, shares, 0))
    worst = jnp.argmax(costs, axis=0)[None]
    rarity = jnp.nan_to_num(ratio(1.0, jnp.broadcast_to(rare, shares.shape), 0))
    variances = jnp.nan_to_num(parts**2 * rarity)
    typical = ratio(variances.sum(axis=0), (variances * rarity).sum(axis=0), math.inf)
    share, part = (jnp.take_along_axis(x, worst, axis=0)[0] for x in (shares, parts))
    return trials(share, part, typical)


def _every_observation(*statistics: PyTree) -> Float[Array, " 3"]:
    return trials(1.0)


SHARE = Traits((0.0, 1.0), True)
PROPORTION = Traits((0.0, 1.0), True, trials=Trials("proportion", _every_observation))
CORRELATION = Traits((-1.0, 1.0), True)
LOSS = Traits((0.0, math.inf), False)


UNBOUNDED = (-math.inf, math.inf)


def declared_traits(bounds: Any, higher_is_better: object) -> Traits:
    """From what the caller says of some values."""
    if np.shape(bounds) != (2,) or None in bounds or not float(bounds[0]) < float(bounds[1]):
        raise ValueError(f"bounds must be (least, greatest), such as (0, inf); got {bounds!r}.")
    if not isinstance(higher_is_better, bool | None):
        raise ValueError(f"higher_is_better must be True, False or None; got {higher_is_better!r}.")
    return Traits((float(bounds[0]), float(bounds[1])), higher_is_better)


def common_traits(by_model: Sequence[Traits]) -> Traits:
    """What holds of one metric for all of several models. One may give booleans, another scores."""
    first, (lows, highs) = by_model[0], zip(*(x.bounds for x in by_model), strict=True)
    kinds = {x.trials and x.trials.kind for x in by_model}
    directions = {x.higher_is_better for x in by_model}
    return replace(
        first,
        bounds=(min(lows), max(highs)),
        higher_is_better=first.higher_is_better if len(directions) == 1 else None,
        trials=first.trials if len(kinds) == 1 else None,
    )
