"""The protocol that every metric stands on: prepare once, then finish for any row weights."""

import abc
from collections.abc import Collection
from typing import Any, ClassVar, NamedTuple

import jax
from jaxtyping import Array, Bool, Float

from jaxmetrics._src.core.numerics import DoubleFloat
from jaxmetrics._src.core.units import Resamples, Units
from jaxmetrics._src.inputs.readers import InputSpec


class Summary(abc.ABC):
    """Statistics of weighted rows, which formulas turn into metrics.

    Its rows are a metric's observations, which may be the positions of the caller's rows. One of
    several columns must also take weights of shape `(rows, columns)`. Subclasses are frozen
    dataclasses, so that equal summaries are computed once.
    """

    # The caller's function, which may hold arrays that run parallel to the rows. So these are
    # neither padded nor sorted, and nothing is known of how it varies.
    opaque: ClassVar[bool] = False

    def of(self, *inputs: InputSpec, operands: tuple[Any, ...] = ()) -> "Use":
        return Use(self, inputs, operands)

    @abc.abstractmethod
    def prepare(self, weights: Float[Array, "rows *columns"], /, *inputs: Any) -> Any:
        """Do what need not be repeated for other weights, such as sorting."""

    @abc.abstractmethod
    def finish(self, prepared: Any, weights: Float[Array, "rows *columns"]) -> Any:
        """The statistics, in time linear in the rows, and differentiable by the weights."""

    def unweighted(self, weights: Float[Array, "rows *columns"], /, *inputs: Any) -> Any:
        """Both steps, for a subclass to make faster when every weight is a constant 0 or 1."""
        return self.finish(self.prepare(weights, *inputs), weights)

    def for_replicates(self, prepared: Any, units: Units) -> Any:
        """What `replicates` needs. A subclass that makes one faster overrides both."""
        return prepared, units

    def replicates(self, ready: Any, drawn: Resamples) -> Any:
        """`finish` under the weights of each resample, stacked. It needs no gradient."""
        prepared, units = ready
        return jax.vmap(lambda counts: self.finish(prepared, units.weigh(counts)))(drawn.counts)

    @property
    def needs_draws(self) -> bool:
        """Whether `replicates` reads the drawn rows, and not only their counts."""
        return False

    @property
    def table_size(self) -> int:
        """The numbers that a replicate holds, apart from those for each row."""
        return 0

    def refusal(self, wanted: Collection[str]) -> str | None:
        """Why it cannot serve with these options or entry points, if it cannot."""
        return None


class Use(NamedTuple):
    """A summary, what it reads, and any arrays that it is given after those."""

    summary: Summary
    inputs: tuple[InputSpec, ...]
    operands: tuple[Any, ...]


class Mergeable(Summary):
    """A summary whose batches combine in constant memory. By default its statistics just add.

    A state is the statistics in a form that does not drift. A state of zeros stands for no rows.
    """

    keeps_void_columns: ClassVar[bool] = False

    def to_state(self, statistics: Any) -> Any:
        return jax.tree.map(DoubleFloat.of, statistics)

    def merge(self, first: Any, second: Any) -> Any:
        return jax.tree.map(DoubleFloat.plus, first, second, is_leaf=_is_double)

    def voided(self, statistics: Any, intact: Bool[Array, " columns"]) -> Any:
        """If it `keeps_void_columns`, the statistics with a lasting NaN in the other columns."""
        return statistics

    def from_state(self, state: Any) -> Any:
        return jax.tree.map(lambda pair: pair.rounded, state, is_leaf=_is_double)


def _is_double(node: Any) -> bool:
    return isinstance(node, DoubleFloat)
