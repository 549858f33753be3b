"""The protocol that every metric stands on: prepare once, then finish for any row weights."""

import abc
from typing import Any, NamedTuple

import jax
from jaxtyping import Array, Float

from jaxmetrics._src.inputs.readers import Read
from jaxmetrics._src.numerics import Pair


class Summary(abc.ABC):
    """Statistics of weighted rows, which formulas turn into metrics.

    Subclasses are frozen dataclasses, so that equal summaries are computed once.
    """

    def of(self, *reads: Read) -> "Use":
        return Use(self, reads)

    @abc.abstractmethod
    def prepare(self, weights: Float[Array, " rows"], /, *inputs: Any) -> Any:
        """Do what need not be repeated for other weights, such as sorting."""

    @abc.abstractmethod
    def finish(self, prepared: Any, weights: Float[Array, " rows"]) -> Any:
        """The statistics, in time linear in the rows, and differentiable by the weights."""

    def finish_replicate(self, prepared: Any, weights: Float[Array, " rows"]) -> Any:
        """The same as `finish`, for a subclass to make faster under `vmap`, without a gradient."""
        return self.finish(prepared, weights)

    def unweighted(self, weights: Float[Array, " rows"], /, *inputs: Any) -> Any:
        """Both steps, for a subclass to make faster when every weight is a constant 0 or 1."""
        return self.finish(self.prepare(weights, *inputs), weights)


class Use(NamedTuple):
    """A summary, and what it reads."""

    summary: Summary
    reads: tuple[Read, ...]


class Mergeable(Summary):
    """A summary whose batches combine in constant memory. By default its statistics just add.

    A state is the statistics in a form that does not drift. A state of zeros stands for no rows.
    """

    def to_state(self, statistics: Any) -> Any:
        return jax.tree.map(Pair.of, statistics)

    def merge(self, first: Any, second: Any) -> Any:
        return jax.tree.map(Pair.plus, first, second, is_leaf=_is_pair)

    def from_state(self, state: Any) -> Any:
        return jax.tree.map(lambda pair: pair.rounded, state, is_leaf=_is_pair)


def _is_pair(node: Any) -> bool:
    return isinstance(node, Pair)
