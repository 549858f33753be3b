"""Several metrics as one computation, in which each read and each summary happens once."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxmetrics._src.compiling import Bound, run
from jaxmetrics._src.inputs.batch import Batch, coarse_bucket, fine_bucket, read_batch
from jaxmetrics._src.inputs.columns import Column
from jaxmetrics._src.inputs.readers import Read
from jaxmetrics._src.inputs.values import Keys, ranks_for_keys
from jaxmetrics._src.numerics import smallest_safe
from jaxmetrics._src.summaries.base import Summary, Use
from jaxmetrics._src.types import PerRow

_WIDE = 16


class Recipe:
    """A metric for given shapes and options: a formula of the statistics of some summaries."""

    def __init__(self, formula: Bound, *uses: Use) -> None:
        self.formula = formula
        self.uses = uses


@dataclass(frozen=True)
class Plan:
    """The static part of a computation: what a compiled program is keyed by."""

    summaries: tuple[tuple[Summary, tuple[int, ...]], ...]  # Each with the inputs it takes.
    formulas: tuple[tuple[Bound, tuple[int, ...]], ...]  # Each with the summaries it takes.

    @classmethod
    def of(cls, recipes: Sequence[Recipe]) -> tuple["Plan", list[Read]]:
        """The plan, and the reads that supply its inputs."""
        reads = {read.identity: read for r in recipes for use in r.uses for read in use.reads}
        place = list(reads).index

        def entry(use: Use) -> tuple[Summary, tuple[int, ...]]:
            return use.summary, tuple(place(read.identity) for read in use.reads)

        summaries = tuple(dict.fromkeys(entry(use) for r in recipes for use in r.uses))
        formulas = tuple(
            (r.formula, tuple(summaries.index(entry(use)) for use in r.uses)) for r in recipes
        )
        return cls(summaries, formulas), list(reads.values())

    @property
    def needs(self) -> tuple[tuple[int, ...], ...]:
        """For each metric, the inputs that it depends on."""
        return tuple(
            tuple(sorted({i for summary in used for i in self.summaries[summary][1]}))
            for _, used in self.formulas
        )

    def prepare(self, inputs: Sequence[Any], weights: Float[Array, " rows"]) -> list[Any]:
        return [
            summary.prepare(weights, *(inputs[i] for i in taken))
            for summary, taken in self.summaries
        ]

    def finish(
        self, prepared: Sequence[Any], weights: Float[Array, " rows"], *, replicate: bool = False
    ) -> list[Any]:
        return self.apply_formulas(
            [
                (summary.finish_replicate if replicate else summary.finish)(ready, weights)
                for (summary, _), ready in zip(self.summaries, prepared, strict=True)
            ]
        )

    def unweighted(self, inputs: Sequence[Any], weights: Float[Array, " rows"]) -> list[Any]:
        """`prepare` and `finish` at once, for weights that are only a mask."""
        return self.apply_formulas(
            [
                summary.unweighted(weights, *(inputs[i] for i in taken))
                for summary, taken in self.summaries
            ]
        )

    def apply_formulas(self, statistics: Sequence[Any]) -> list[Any]:
        return [formula(*(statistics[i] for i in used)) for formula, used in self.formulas]


def nan_unless(defined: Bool[Array, " metrics"], values: Sequence[Any]) -> list[Any]:
    """Multiplies rather than selects, so that the gradient of a void result is NaN too."""

    def void(flag: Array) -> Callable[[Array], Array]:
        return lambda x: x * jnp.where(flag, 1, jnp.nan).astype(x.dtype)

    return [jax.tree.map(void(defined[i]), value) for i, value in enumerate(values)]


def compute(
    recipes: Sequence[Recipe],
    data: Sequence[Column],
    sample_weight: PerRow | None = None,
    mask: PerRow | None = None,
) -> list[Any]:
    """The value of each metric on all the rows."""
    plan, reads = Plan.of(recipes)
    wide = any(size > _WIDE for column in data for size in column.values.shape[1:])
    bucket = fine_bucket if wide else coarse_bucket
    batch = read_batch(reads, plan.needs, data, sample_weight, mask, bucket)
    return run(_metric_values, plan, with_ranks_for_keys(batch))


def with_ranks_for_keys(batch: Batch) -> Batch:
    """Shorten the keys of a batch that holds all the rows there are."""
    return jax.tree.map(
        lambda node: ranks_for_keys(node) if isinstance(node, Keys) else node,
        batch,
        is_leaf=lambda node: isinstance(node, Keys),
    )


def _metric_values(plan: Plan, batch: Batch) -> list[Any]:
    rows = batch.rows()
    if batch.weights is None:
        values = plan.unweighted(rows.values, rows.weights)
    else:
        values = plan.finish(plan.prepare(rows.values, rows.weights), rows.weights)
    return nan_unless(rows.valid & (rows.weights.max() >= smallest_safe()), values)
