"""The protocol that every metric stands on: prepare once, then finish for any weights.

A metric is a formula of a summary's statistics, and those depend on a resample only through the
weights of the rows. So the work is split in two:

    prepared = summary.prepare(weights, slices, *inputs)    once: for AUROC, the sort
    statistics = summary.finish(prepared, weights)          for any weights: prefix sums

The estimate is `finish` under the sample weights, a replicate is `finish` under those times a
resample's counts, and a row's influence comes from the derivative of `finish` by its weight.

Those two methods are all that a summary needs. It may also offer a `Kernel`, which gives the same
statistics for a chunk of resamples at once, straight from their packed counts:

    kernel = summary.for_replicates(prepared, units)        once
    statistics = summary.replicates(kernel, drawn)          for each chunk

Each kernel stands beside its summary, and is tested against `finish`. `areas.py` follows one
replicate of AUROC both ways. A `Mergeable` summary can also be accumulated batch by batch.
"""

import abc
from collections.abc import Hashable, Sequence
from typing import Any, Generic, Literal, NamedTuple, Protocol, TypeAlias, TypeVar

import jax
from jaxtyping import Array, Bool, Float, PyTree

from jaxmetrics._src.core.numerics import DoubleFloat
from jaxmetrics._src.core.slices import Slicing
from jaxmetrics._src.core.types import AnyArray
from jaxmetrics._src.core.units import UnitCounts, Units
from jaxmetrics._src.inputs.batch import Input
from jaxmetrics._src.inputs.call import Scope

Prepared = TypeVar("Prepared")
Statistics = TypeVar("Statistics")


class Need(NamedTuple):
    """What a call asks of a summary, and a function of the caller's may be unable to give."""

    # Masks, groups and slices all ask for "fewer rows", since they change how many there are.
    kind: Literal["accumulating", "influence", "weights", "fewer rows"]
    words: str  # How the caller asked for it, such as "groups=".


# What a kernel passes over in each replicate, which decides how many replicates make a chunk:
# - "units": only the counts, and totals that were made for each unit beforehand.
# - "rows": every observation.
# - "gathered rows": every observation, after a gather of packed counts. One gather serves 8
#   replicates, so fewer at a time would cost as much.
KernelCost: TypeAlias = Literal["units", "rows", "gathered rows"]


class Kernel(Protocol):
    """A summary's form for replicates: a pytree that does the work of `finish`, but faster."""

    @property
    def cost(self) -> KernelCost: ...

    def statistics(self, drawn: UnitCounts) -> PyTree:
        """What `finish` would give for each resample, stacked along a first axis."""


class Reweighted(NamedTuple):
    """What stands for a `Kernel` where there is none: `finish` runs on each resample's weights."""

    prepared: PyTree  # What `finish` takes.
    units: Units  # They turn a resample's counts into weights.

    @property
    def cost(self) -> KernelCost:
        return "rows"


class Basis(NamedTuple):
    """The observations that a metric rests on, which tell how much data it has."""

    units: Units  # With weight 0 for an observation that it leaves out.
    slices: Slicing


class Summary(abc.ABC, Generic[Prepared, Statistics]):
    """Statistics of weighted observations, which formulas turn into metrics.

    Here a row is an observation, which may be one position of the caller's row. A summary of
    several columns must also take weights of shape `(rows, columns)`. Subclasses are frozen
    dataclasses, so that equal summaries are computed once.
    """

    @property
    def opaque(self) -> bool:
        """Whether it is the caller's function, of which nothing is known.

        That may hold arrays that run parallel to the rows, so these are neither padded nor sorted.
        """
        return False

    def of(self, *inputs: Input, operands: tuple[AnyArray, ...] = ()) -> "Use":
        """This summary applied to some inputs, for a recipe."""
        return Use(self, inputs[0].scope, inputs, operands)

    @abc.abstractmethod
    def prepare(self, weights: Array, slices: Slicing, /, *inputs: Any, **_: Any) -> Prepared:
        """Do what need not be repeated for other weights, such as sorting."""

    @abc.abstractmethod
    def finish(self, prepared: Prepared, weights: Float[Array, "rows *columns"]) -> Statistics:
        """The statistics of each slice, in time linear in the rows, and differentiable."""

    def unweighted(self, weights: Array, slices: Slicing, /, *inputs: PyTree) -> Statistics:
        """Both steps, for a subclass to make faster when every weight is a constant 0 or 1."""
        return self.finish(self.prepare(weights, slices, *inputs), weights)

    def for_replicates(self, prepared: Prepared, units: Units) -> Kernel | Reweighted:
        """The quickest form for resamples of these units. By default it is `finish` itself."""
        return Reweighted(prepared, units)

    def replicates(self, ready: Kernel | Reweighted, drawn: UnitCounts) -> Statistics:
        """`finish` under the weights of each resample, stacked. It needs no gradient."""
        if not isinstance(ready, Reweighted):
            return ready.statistics(drawn)
        prepared, units = ready
        return jax.vmap(lambda counts: self.finish(prepared, units.weigh(counts)))(drawn.counts)

    def basis(self, prepared: Prepared, units: Units) -> Basis:
        """Only the summaries that count a metric's data have one."""
        raise NotImplementedError

    @property
    def identity(self) -> Hashable:
        """Equal for summaries that are computed, and stored, only once."""
        return self

    @property
    def needs_draws(self) -> bool:
        """Whether `replicates` reads the drawn rows, and not only their counts."""
        return False

    @property
    def table_size(self) -> int:
        """The numbers that a replicate holds, apart from those for each row."""
        return 0

    def refusal(self, needs: Sequence[Need]) -> str | None:
        """Why it cannot give what is needed, if it cannot."""
        return None


class Use(NamedTuple):
    """A summary, and what it is given after the weights and the slices."""

    summary: Summary
    scope: Scope
    inputs: tuple[Input, ...] = ()
    operands: tuple[AnyArray, ...] = ()
    parts: tuple[Any, ...] = ()  # The `Recipe`s of metrics that the summary evaluates for itself.


class Mergeable(Summary[Prepared, Statistics]):
    """A summary whose batches combine in constant memory. By default its statistics just add.

    A state is the statistics in a form that does not drift. A state of zeros stands for no rows.
    """

    @property
    def keeps_void_columns(self) -> bool:
        """Whether a bad cell can make just its own column NaN for good, by `voided`."""
        return False

    def voided(self, statistics: Statistics, intact: Bool[Array, " columns"]) -> Statistics:
        return statistics

    def to_state(self, statistics: Statistics) -> PyTree:
        return jax.tree.map(DoubleFloat.of, statistics)

    def merge(self, first: PyTree, second: PyTree) -> PyTree:
        return jax.tree.map(DoubleFloat.plus, first, second, is_leaf=_is_double)

    def from_state(self, state: PyTree) -> Statistics:
        return jax.tree.map(lambda pair: pair.rounded, state, is_leaf=_is_double)


def _is_double(node: object) -> bool:
    return isinstance(node, DoubleFloat)
