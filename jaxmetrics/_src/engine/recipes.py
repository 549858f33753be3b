"""What a metric says of itself: a `Recipe`, which is a formula of summaries, with its traits.

A summary reduces the weighted rows to a few statistics, such as the counts of a confusion matrix.
A formula turns those into the value, as tp / (tp + fn) does for recall. It never sees a row, so the
same formula serves a single call, a replicate and an accumulator. Most metrics are just

    Recipe.of(function, summary.of(*inputs), traits=Traits(bounds, higher_is_better))

The file has the three pieces in turn:

- `Traits` are what intervals and tables need to know of a value, such as its bounds.
- A `Formula` is `Direct` for a function of statistics. `Combined`, `BySlice` and `MeanOfUnits` are
  for metrics that are made of others.
- A `Recipe` joins a formula to the summaries that it reads.
"""

import abc
import functools
import itertools
import math
import operator
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple, Self, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Float, PyTree

from jaxmetrics._src.core.numerics import TreeShape, flat, ratio, smallest_safe, working_float
from jaxmetrics._src.core.slices import repeated
from jaxmetrics._src.core.types import Label
from jaxmetrics._src.inputs.batch import Input
from jaxmetrics._src.inputs.call import Scope
from jaxmetrics._src.summaries.base import Use
from jaxmetrics._src.summaries.sums import TotalWeight
from jaxmetrics._src.summaries.wrappers import Numbering, sliced

# --------------------------------------------------------------------------------------------------
# Traits
# --------------------------------------------------------------------------------------------------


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
    """What a metric declares about its values, for the intervals and tables around them."""

    bounds: tuple[float, float] = (-math.inf, math.inf)  # The least and the most that it can be.
    higher_is_better: bool | None = None  # None if neither direction is better.
    # The classes that each axis of the value runs over, unless their indices name them.
    entry_names: tuple[Label, ...] | None = None
    # The slices along each of the value's first axes, and then any columns that have several
    # entries each. `entry_names` is for the axes after them.
    slice_names: tuple[tuple[Hashable, ...], ...] = ()
    # The value's first axis is the data's columns, and each depends on no other's cells.
    by_column: bool = False
    trials: Trials | None = None  # None if it counts no mistakes, as a mean does not.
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


# --------------------------------------------------------------------------------------------------
# Formulas
# --------------------------------------------------------------------------------------------------


# Which form of a metric is wanted. For most metrics they are all the same.
#   "value"       What a call returns.
#   "estimate"    As much of the value as gets an interval.
#   "strict"      The estimate, but NaN where a call would give a stand-in, such as 0 for 0 / 0.
#   "replicate"   The strict form in a resample, where an average skips the classes or columns that
#                 the resample has lost.
Stage: TypeAlias = Literal["value", "estimate", "strict", "replicate"]
Statistics: TypeAlias = Sequence[PyTree]


# Of a metric with more values, those with the fewest trials stand for all.
_MOST_ENTRIES_MOVED = 256


class TrialWeights(NamedTuple):
    """A metric's `Trials` in some data, for each of its values or for all of them alike."""

    share: Float[Array, "*slices values"]  # Of `weight`.
    part: Float[Array, "*slices values"]  # Of the value's range, which they decide.
    rare: Float[Array, "*slices values"]  # As in `trials`.
    weight: Float[Array, "*slices values"]


class Formula(abc.ABC):
    """How the statistics of a recipe's summaries, in their order, become a metric's value.

    Subclasses are frozen dataclasses, since they key the programs.
    """

    @property
    @abc.abstractmethod
    def n_terms(self) -> int:
        """How many statistics it takes."""

    @abc.abstractmethod
    def value(self, statistics: Statistics, stage: Stage) -> PyTree: ...

    @abc.abstractmethod
    def has_data(self, statistics: Statistics) -> Bool[Array, ""]:
        """Whether any observation has weight. If none has, the metric is NaN."""

    def trials(self, statistics: Statistics) -> TrialWeights | None:
        """Its trials in this data, if it declares any."""
        return None

    def remainder(self, statistics: Statistics) -> PyTree | None:
        """What rounding took from the value, where that is known. It keeps a large count exact."""
        return None

    @property
    def bases(self) -> tuple[int, ...]:
        """Which of its terms have a `Summary.basis`, and so tell how much data it rests on."""
        return (0,)

    @property
    def slice_shape(self) -> tuple[int, ...]:
        """The value's first axes, each of whose entries reads observations of its own."""
        return ()

    @property
    def by_column(self) -> bool:
        """Whether the next axis is the data's columns, each of which reads only its own cells."""
        return False

    @property
    def counts_by_value(self) -> bool:
        """Whether the columns of its basis go with different values, and are not to be added."""
        return self.by_column

    @property
    def has_own_estimate(self) -> bool:
        """Whether less than the whole value gets an interval."""
        return False

    @property
    def fills_in(self) -> bool:
        """Whether its replicates may be numbers though they have no data."""
        return False

    def strictly(self, statistics: Statistics, stage: Stage) -> PyTree:
        """The value of one slice or unit, for which no stand-in will do: undefined is NaN."""
        if stage == "replicate" and not self.fills_in:  # The slice's weight is not worth finding.
            return self.value(statistics, stage)
        if not (stage == "replicate" or (stage == "value" and self.has_own_estimate)):
            stage = "strict"
        value = self.value(statistics, stage)
        has_data = self.has_data(statistics)
        # Selecting keeps an empty slice's NaN out of the gradients of the others.
        return jax.tree.map(lambda x: jnp.where(has_data, x, jnp.nan), value)


@dataclass(frozen=True)
class Direct(Formula):
    """A function of statistics. The first is the total weight, which the function is not given."""

    function: Callable[..., PyTree]
    n_summaries: int  # How many statistics it and each of the functions below are given.
    # The function at the other `Stage`s. Each that is None falls back on the one before it.
    estimate: Callable[..., PyTree] | None = None
    strict: Callable[..., PyTree] | None = None
    replicate: Callable[..., PyTree] | None = None
    trial_shares: Callable[..., Array] | None = None  # The `Trials.formula`.
    # These three give `remainder`, `by_column` and `fills_in`.
    rounding: Callable[..., PyTree] | None = None
    of_columns: bool = False
    may_fill_in: bool = False

    @property
    def n_terms(self) -> int:
        return 1 + self.n_summaries

    @property
    def by_column(self) -> bool:
        return self.of_columns

    @property
    def has_own_estimate(self) -> bool:
        return self.estimate is not None

    @property
    def fills_in(self) -> bool:
        return self.may_fill_in

    def value(self, statistics: Statistics, stage: Stage) -> PyTree:
        estimate = self.estimate or self.function
        stages = {
            "value": self.function,
            "estimate": estimate,
            "strict": self.strict or estimate,
            "replicate": self.replicate or self.strict or estimate,
        }
        return stages[stage](*statistics[1:])

    def has_data(self, statistics: Statistics) -> Bool[Array, ""]:
        weight = statistics[0]
        return (weight.sum() if weight.ndim else weight) >= smallest_safe()

    def remainder(self, statistics: Statistics) -> PyTree | None:
        return self.rounding and self.rounding(*statistics[1:])

    def trials(self, statistics: Statistics) -> TrialWeights | None:
        if self.trial_shares is None:
            return None
        weight, *others = statistics
        declared = self.trial_shares(*others).reshape(-1, 3)
        weight = weight.ravel() if self.of_columns else weight.mean()[None]
        size = max(len(declared), len(weight))
        share, part, rare = repeated(declared, size // len(declared)).T
        return TrialWeights(share, part, rare, repeated(weight, size // len(weight)))


class Component(NamedTuple):
    """One of the metrics that a `Combined` formula is made of."""

    formula: Formula
    bounds: tuple[float, float]  # Of its value.
    gives_trials: bool  # Whether its trials count towards those of the whole.


@dataclass(frozen=True)
class Combined(Formula):
    """A function of other metrics' values."""

    function: Callable[..., PyTree]
    components: tuple[Component, ...]
    span: float  # The distance between the bounds of the whole.

    @property
    def n_terms(self) -> int:
        return sum(x.formula.n_terms for x in self.components)

    @property
    def bases(self) -> tuple[int, ...]:
        places = self._split(range(self.n_terms))
        return tuple(its_terms[i] for formula, its_terms in places for i in formula.bases)

    @property
    def fills_in(self) -> bool:
        return True

    def value(self, statistics: Statistics, stage: Stage) -> PyTree:
        return self.function(*self._values(statistics, stage))

    def has_data(self, statistics: Statistics) -> Bool[Array, ""]:
        each = (formula.has_data(its_terms) for formula, its_terms in self._split(statistics))
        return functools.reduce(operator.and_, each)

    def trials(self, statistics: Statistics) -> TrialWeights | None:
        """Those of the entry, of any component, in which one mistake moves the whole most."""
        by_component, weights = [], []
        for place, (formula, its_terms) in enumerate(self._split(statistics)):
            if self.components[place].gives_trials and (trials := formula.trials(its_terms)):
                weights.append(trials.weight[..., 0].sum())  # Of all its slices.
                of_all = ratio(trials.weight, weights[-1], 0) if formula.slice_shape else 1
                fields = jnp.broadcast_arrays(trials.share * of_all, trials.part, trials.rare)
                by_component.append(
                    self._swayed(statistics, place, jnp.stack(fields).reshape(3, -1))
                )
        if not by_component:
            return None
        share, part, rare = least_trials(*jnp.concatenate(by_component, axis=1)).T
        return TrialWeights(share, part, rare, jnp.broadcast_to(weights[0], share.shape))

    def _swayed(
        self, statistics: Statistics, place: int, trials: Float[Array, "3 sets"]
    ) -> Float[Array, "3 entries values"]:
        """The `trials` of each entry of one component, as they bear on each value of the whole.

        An entry decides as much of the whole as that moves when the entry goes from bound to bound.
        """
        if not math.isfinite(self.span):
            return trials[..., None]
        values = self._values(statistics, "value")
        numbers, shape = flat(values[place]), TreeShape.of(values[place])
        by_entry = repeated(trials.T, len(numbers) // trials.shape[1])
        costs = jnp.nan_to_num(ratio(by_entry[:, 1], by_entry[:, 0], 0))
        _, entries = lax.top_k(costs, min(len(costs), _MOST_ENTRIES_MOVED))

        def sway(entry: Array) -> Array:
            moved = (
                shape.unflatten(numbers.at[entry].set(x)) for x in self.components[place].bounds
            )
            least, most = (
                flat(self.function(*values[:place], x, *values[place + 1 :])) for x in moved
            )
            return jnp.minimum(jnp.abs(most - least) / self.span, 1)

        share, part, rare = by_entry[entries].T[..., None]
        return jnp.stack(jnp.broadcast_arrays(share, part * jax.vmap(sway)(entries), rare))

    def _values(self, statistics: Statistics, stage: Stage) -> list[PyTree]:
        """A component whose interval is of less than its value is still passed whole."""
        return [
            formula.value(its_terms, "value" if formula.has_own_estimate else stage)
            for formula, its_terms in self._split(statistics)
        ]

    def _split(self, statistics: Sequence[Any]) -> list[tuple[Formula, Sequence[Any]]]:
        remaining = iter(statistics)
        formulas = (x.formula for x in self.components)
        return [(x, list(itertools.islice(remaining, x.n_terms))) for x in formulas]


@dataclass(frozen=True)
class BySlice(Formula):
    """Another formula, for each entry of a first axis that all the statistics have."""

    inner: Formula
    size: int  # The number of slices.

    @property
    def n_terms(self) -> int:
        return self.inner.n_terms

    @property
    def bases(self) -> tuple[int, ...]:
        return self.inner.bases

    @property
    def slice_shape(self) -> tuple[int, ...]:
        return self.size, *self.inner.slice_shape

    @property
    def by_column(self) -> bool:
        return self.inner.by_column

    @property
    def counts_by_value(self) -> bool:
        return self.inner.counts_by_value

    @property
    def has_own_estimate(self) -> bool:
        return self.inner.has_own_estimate

    def value(self, statistics: Statistics, stage: Stage) -> PyTree:
        return jax.vmap(lambda of_slice: self.inner.strictly(of_slice, stage))(statistics)

    def has_data(self, statistics: Statistics) -> Bool[Array, ""]:
        return jax.vmap(self.inner.has_data)(statistics).any()

    def remainder(self, statistics: Statistics) -> PyTree | None:
        return jax.vmap(self.inner.remainder)(statistics)

    def trials(self, statistics: Statistics) -> TrialWeights | None:
        return jax.vmap(self.inner.trials)(statistics)


@dataclass(frozen=True)
class MeanOfUnits(Formula):
    """Of the statistics of `UnitMeans`."""

    shape: TreeShape  # Of one unit's value.

    @property
    def n_terms(self) -> int:
        return 1

    @property
    def counts_by_value(self) -> bool:
        return True

    def value(self, statistics: Statistics, stage: Stage) -> PyTree:
        ((defined, sums),) = statistics
        return self.shape.unflatten(ratio(sums, defined))

    def has_data(self, statistics: Statistics) -> Bool[Array, ""]:
        ((defined, _),) = statistics
        return (defined > 0).any()


# --------------------------------------------------------------------------------------------------
# Recipes
# --------------------------------------------------------------------------------------------------


@dataclass(frozen=True, eq=False)
class Recipe:
    """A metric for given shapes and options: what to read, to summarise, and to compute."""

    formula: Formula
    uses: tuple[Use, ...]  # What the formula is given, in this order.
    traits: Traits
    checks: tuple[Input, ...] = ()  # Inputs that are read only for their faults.

    @classmethod
    def of(
        cls,
        function: Callable[..., PyTree],
        *uses: Use,
        traits: Traits = Traits(),
        estimate: Callable[..., PyTree] | None = None,
        strict: Callable[..., PyTree] | None = None,
        replicate: Callable[..., PyTree] | None = None,
        remainder: Callable[..., PyTree] | None = None,
        checks: Sequence[Input] = (),
        fills_in: bool = False,
    ) -> Self:
        """The recipe of a function of these summaries' statistics.

        `estimate`, `strict` and `replicate` take the function's place at those `Stage`s.
        """
        trials = traits.trials.formula if traits.trials else None
        formula = Direct(
            function,
            len(uses),
            estimate,
            strict,
            replicate,
            trials,
            remainder,
            traits.by_column,
            fills_in,
        )
        return cls(formula, (Use(TotalWeight(), uses[0].scope), *uses), traits, tuple(checks))

    @property
    def inputs(self) -> list[Input]:
        read = []
        for use in self.uses:
            read += [*(x for part in use.parts for x in part.inputs), *use.inputs]
        return [*read, *self.checks]

    def sliced(
        self, numbering: Numbering, ids: Callable[[Scope], Sequence[Input]]
    ) -> tuple[Use, ...]:
        """Its uses, each by slice. `ids` gives the inputs that say which slice, for a scope."""
        return tuple(
            use._replace(
                summary=sliced(use.summary, numbering), inputs=(*ids(use.scope), *use.inputs)
            )
            for use in self.uses
        )


def combined(function: Callable[..., PyTree], *recipes: Recipe, traits: Traits) -> Recipe:
    """A hashable function of other metrics' values.

    Its trials are those of the components that count decisions, or failing any, of those that rank.
    """
    trials = {
        i: x.traits.trials
        for i, x in enumerate(recipes)
        if x.traits.trials and not x.formula.has_own_estimate
    }
    decisions = {i: x for i, x in trials.items() if x.kind != "ranks"}
    if chosen := decisions or trials:
        alone = len(recipes) == 1 and not recipes[0].formula.slice_shape
        only_rows = alone and trials[0].only_rows
        traits = replace(
            traits, trials=Trials("decisions" if decisions else "ranks", None, only_rows)
        )
    components = tuple(
        Component(x.formula, x.traits.bounds, i in chosen) for i, x in enumerate(recipes)
    )
    tails = [share for x in recipes for both in x.traits.tails for share in both]
    return Recipe(
        Combined(function, components, traits.bounds[1] - traits.bounds[0]),
        tuple(use for x in recipes for use in x.uses),
        replace(
            traits,
            is_extreme=any(x.traits.is_extreme for x in recipes),
            tails=((min(tails), min(tails)),) if tails else (),
            needs_float64=any(x.traits.needs_float64 for x in recipes),
            zero_if_undefined=all(x.traits.zero_if_undefined for x in recipes),
        ),
        tuple(check for x in recipes for check in x.checks),
    )
