"""What a metric declares about its values, for those who put intervals and tables around them."""

import math
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxmetrics._src.core.compiling import HashablePartial, bind
from jaxmetrics._src.core.numerics import ratio, working_float
from jaxmetrics._src.core.types import Label


class Trials(NamedTuple):
    """The chances that a metric gives a model to make a mistake, such as recall's positive rows.

    An interval needs their number where a sample has too few mistakes to resample.
    """

    # From the recipe's statistics to `trials` or `least_trials`, for each value or for all.
    formula: HashablePartial
    # A "proportion" is the share of its trials that went well, and "decisions" any other formula
    # of such counts. The mistakes of "ranks" come in all sizes.
    kind: Literal["proportion", "decisions", "ranks"]


@dataclass(frozen=True)
class Traits:
    bounds: tuple[float, float] = (-math.inf, math.inf)
    higher_is_better: bool | None = None
    # The classes that each axis of the value runs over, unless their indices name them.
    entry_names: tuple[Label, ...] | None = None
    # The value's first axis is the data's columns, and each depends on no other's cells.
    by_column: bool = False
    trials: Trials | None = None
    # The value is a distance from an ideal, to which noise adds even when the truth is 0.
    is_distance: bool = False


def trials(share: Any, part: Any = 1.0) -> Float[Array, "*entries 2"]:
    """The trials are this share of the observations, and decide this part of the value's range."""
    both = (jnp.asarray(x, working_float()) for x in (share, part))
    return jnp.stack(jnp.broadcast_arrays(*both), axis=-1)


def least_trials(
    shares: Float[Array, "parts *entries"], parts: Float[Array, "parts *entries"]
) -> Float[Array, "*entries 2"]:
    """For a value that several sets of trials decide: those in which one mistake costs most."""
    costs = jnp.nan_to_num(ratio(parts, shares, 0))
    worst = jnp.argmax(costs, axis=0)[None]
    return trials(*(jnp.take_along_axis(x, worst, axis=0)[0] for x in (shares, parts)))


def _every_observation(*statistics: Any) -> Float[Array, " 2"]:
    return trials(1.0)


SHARE = Traits((0.0, 1.0), True)
PROPORTION = Traits((0.0, 1.0), True, trials=Trials(bind(_every_observation), "proportion"))
CORRELATION = Traits((-1.0, 1.0), True)
LOSS = Traits((0.0, math.inf), False)
