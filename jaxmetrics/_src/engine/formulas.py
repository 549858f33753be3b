"""How the statistics of some summaries become a metric's value.

A formula is given the statistics of its recipe's summaries, in their order. A metric that is made
of others has a formula that is made of theirs.
"""

import abc
import functools
import itertools
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, PyTree

from jaxmetrics._src.core.numerics import TreeShape, flat, ratio, smallest_safe
from jaxmetrics._src.core.slices import repeated
from jaxmetrics._src.engine.traits import least_trials

# "value" is what a call returns, and "estimate" the part of it that gets an interval. "strict" is
# that part, but NaN where a call would give a stand-in such as 0 for 0 / 0. "replicate" is that in
# a resample, where an average skips the classes or columns that the resample has lost.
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
    """Subclasses are frozen dataclasses, since they key the programs."""

    @property
    @abc.abstractmethod
    def n_terms(self) -> int:
        """How many statistics it takes."""

    @abc.abstractmethod
    def value(self, statistics: Statistics, stage: Stage) -> PyTree: ...

    @abc.abstractmethod
    def has_data(self, statistics: Statistics) -> Bool[Array, ""]: ...

    def trials(self, statistics: Statistics) -> TrialWeights | None:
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
        """Whether only a part of the value gets an interval."""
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
    n_summaries: int
    estimate: Callable[..., PyTree] | None = None
    strict: Callable[..., PyTree] | None = None
    replicate: Callable[..., PyTree] | None = None
    trial_shares: Callable[..., Array] | None = None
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
        weight, *own = statistics
        found = self.trial_shares(*own).reshape(-1, 3)
        weight = weight.ravel() if self.of_columns else weight.mean()[None]
        size = max(len(found), len(weight))
        share, part, rare = repeated(found, size // len(found)).T
        return TrialWeights(share, part, rare, repeated(weight, size // len(weight)))


class Component(NamedTuple):
    """One of the metrics that a `Combined` formula is made of."""

    formula: Formula
    bounds: tuple[float, float]
    gives_trials: bool


@dataclass(frozen=True)
class Combined(Formula):
    """A function of other metrics' values."""

    function: Callable[..., PyTree]
    parts: tuple[Component, ...]
    span: float  # Of its own bounds.

    @property
    def n_terms(self) -> int:
        return sum(part.formula.n_terms for part in self.parts)

    @property
    def bases(self) -> tuple[int, ...]:
        places = self._split(range(self.n_terms))
        return tuple(own[i] for formula, own in places for i in formula.bases)

    @property
    def fills_in(self) -> bool:
        return True

    def value(self, statistics: Statistics, stage: Stage) -> PyTree:
        return self.function(*self._values(statistics, stage))

    def has_data(self, statistics: Statistics) -> Bool[Array, ""]:
        each = (formula.has_data(own) for formula, own in self._split(statistics))
        return functools.reduce(operator.and_, each)

    def trials(self, statistics: Statistics) -> TrialWeights | None:
        """Those of the entry, of any part, in which one mistake moves the whole most."""
        by_part, weights = [], []
        for place, (formula, own) in enumerate(self._split(statistics)):
            if self.parts[place].gives_trials and (trials := formula.trials(own)):
                weights.append(trials.weight[..., 0].sum())  # Of all its slices.
                of_all = ratio(trials.weight, weights[-1], 0) if formula.slice_shape else 1
                fields = jnp.broadcast_arrays(trials.share * of_all, trials.part, trials.rare)
                by_part.append(self._swayed(statistics, place, jnp.stack(fields).reshape(3, -1)))
        if not by_part:
            return None
        share, part, rare = least_trials(*jnp.concatenate(by_part, axis=1)).T
        return TrialWeights(share, part, rare, jnp.broadcast_to(weights[0], share.shape))

    def _swayed(
        self, statistics: Statistics, place: int, trials: Float[Array, "3 sets"]
    ) -> Float[Array, "3 entries values"]:
        """The `trials` of each entry of one part, as they bear on each value of the whole.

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
            moved = (shape.unflatten(numbers.at[entry].set(x)) for x in self.parts[place].bounds)
            least, most = (
                flat(self.function(*values[:place], x, *values[place + 1 :])) for x in moved
            )
            return jnp.minimum(jnp.abs(most - least) / self.span, 1)

        share, part, rare = by_entry[entries].T[..., None]
        return jnp.stack(jnp.broadcast_arrays(share, part * jax.vmap(sway)(entries), rare))

    def _values(self, statistics: Statistics, stage: Stage) -> list[PyTree]:
        """A part whose interval is of less than its value is still passed whole."""
        return [
            formula.value(own, "value" if formula.has_own_estimate else stage)
            for formula, own in self._split(statistics)
        ]

    def _split(self, statistics: Sequence[Any]) -> list[tuple[Formula, Sequence[Any]]]:
        remaining = iter(statistics)
        formulas = (part.formula for part in self.parts)
        return [(x, list(itertools.islice(remaining, x.n_terms))) for x in formulas]


@dataclass(frozen=True)
class BySlice(Formula):
    """Another formula, for each entry of a first axis that all the statistics have."""

    inner: Formula
    size: int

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
        return jax.vmap(lambda own: self.inner.strictly(own, stage))(statistics)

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
