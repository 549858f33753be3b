"""All the requested metrics of one model, as one vector for any row weights."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxmetrics._src.backends import written_out
from jaxmetrics._src.bootstrapping.functions import OwnFunction, as_given
from jaxmetrics._src.compiling import bind
from jaxmetrics._src.inputs.batch import Batch, read_batch
from jaxmetrics._src.inputs.columns import Column, as_column
from jaxmetrics._src.inputs.readers import Read, along_rows
from jaxmetrics._src.metric import Requested
from jaxmetrics._src.plan import Plan, with_ranks_for_keys
from jaxmetrics._src.types import Data, PerRow


class Model(NamedTuple):
    """One model's data, and the arrays bound to each of the caller's own functions."""

    batch: Batch
    bound: list[Any]


class Prepared(NamedTuple):
    summaries: list[Any]
    data: tuple[Array, ...]  # For the caller's own functions.
    bound: list[Any]


@dataclass(frozen=True)
class Scorer:
    """The static part of a model. Its values are the plan's, and then the functions'."""

    plan: Plan
    functions: tuple[OwnFunction, ...]
    levels: tuple[int | None, ...]  # Of each of the plan's inputs. The functions' data follows.

    def prepare(
        self, inputs: Sequence[Any], bound: list[Any], weights: Float[Array, " rows"]
    ) -> Prepared:
        # Rows that do not count copy one that does: a function may divide by a masked row's zero.
        counts = weights > 0
        data = tuple(
            jnp.where(along_rows(counts, x), x, x[jnp.argmax(counts)][None])
            for x in inputs[len(self.levels) :]
        )
        return Prepared(self.plan.prepare(inputs, weights), data, bound)

    def values(
        self,
        prepared: Prepared,
        weights: Float[Array, " rows"],
        drawn: Int[Array, " rows"] | None = None,
        *,
        replicate: bool = False,
    ) -> list[Array]:
        ours = self.plan.finish(prepared.summaries, weights, replicate=replicate)
        return [getattr(value, "estimate", value) for value in ours] + [
            function(bound, prepared.data, weights, drawn)
            for function, bound in zip(self.functions, prepared.bound, strict=True)
        ]


def ours_first(metrics: Mapping[str, Requested]) -> dict[str, Requested]:
    """The metrics in the order of a `Scorer`'s values."""
    return dict(sorted(metrics.items(), key=lambda item: not item[1].is_ours))


def data_columns(metrics: Mapping[str, Requested], data: Sequence[Data]) -> list[Column]:
    if not data:
        raise ValueError("No data was given. Pass the metrics' arguments after the metrics.")
    names = next((m.data_names for m in metrics.values() if m.is_ours), [])
    if len(names) != len(data):
        names = [f"data[{i}]" for i in range(len(data))]
    return [as_column(name, x) for name, x in zip(names, data, strict=True)]


def read_model(
    metrics: Mapping[str, Requested],
    data: Sequence[Column],
    mask: PerRow | None,
    padded_length: Callable[[int], int] | None,
) -> tuple[Scorer, Model]:
    ours = [m for m in metrics.values() if m.is_ours]
    own = [m for m in metrics.values() if not m.is_ours]
    squeezed = [column.squeezed() for column in data] if ours else []
    plan, reads = Plan.of([m.recipe(squeezed) for m in ours])
    as_they_are = [Read(len(squeezed) + i, bind(as_given)) for i in range(len(data)) if own]
    needs = plan.needs + (tuple(range(len(reads), len(reads) + len(as_they_are))),) * len(own)
    batch = read_batch(reads + as_they_are, needs, [*squeezed, *data], None, mask, padded_length)
    functions = [OwnFunction.of(m, [x.values for x in data], batch.length) for m in own]
    scorer = Scorer(plan, tuple(f for f, _ in functions), tuple(read.levels for read in reads))
    return scorer, Model(with_ranks_for_keys(batch), [arrays for _, arrays in functions])


def flat(values: Sequence[Array]) -> Float[Array, " outputs"]:
    return jnp.concatenate([value.ravel() for value in values])


def each_model(function: Callable[..., Any], *stacked: Any) -> Any:
    """Map over the leading axis in turn, so that many models compile once and fit in memory."""
    if len(jax.tree.leaves(stacked)[0]) > 1:
        return jax.lax.map(lambda one: function(*written_out(one)), stacked)
    return jax.tree.map(lambda x: x[None], function(*jax.tree.map(lambda x: x[0], stacked)))
