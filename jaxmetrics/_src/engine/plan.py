"""The engine: several metrics as one computation, in which each input and summary happens once."""

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeAlias

import jax
from jax import lax
from jaxtyping import Array

from jaxmetrics._src.core.compiling import HashablePartial, run
from jaxmetrics._src.core.numerics import nan_unless, smallest_safe
from jaxmetrics._src.core.units import Resamples, Units
from jaxmetrics._src.engine.recipe import Recipe, Stage
from jaxmetrics._src.inputs.arguments import Arguments
from jaxmetrics._src.inputs.batch import Batch, Rows, check_mask_fits, read_batch
from jaxmetrics._src.inputs.padding import coarse_bucket, padded
from jaxmetrics._src.inputs.readers import InputSpec
from jaxmetrics._src.inputs.scopes import Observed, scope_of
from jaxmetrics._src.summaries.base import Summary, Use
from jaxmetrics._src.summaries.sums import TotalWeight


class Term(NamedTuple):
    summary: Summary
    scope: int
    inputs: tuple[int, ...] = ()
    operands: int | None = None  # Their place among those of the batch.


class Formula(NamedTuple):
    stages: tuple[tuple[Stage, HashablePartial], ...]
    terms: tuple[int, ...]
    inputs: tuple[int, ...]
    by_column: bool


# What each term has come to so far, by its place. A dict, since an accumulator sums some terms
# batch by batch and leaves the others to the end.
ByTerm: TypeAlias = dict[int, Any]


@dataclass(frozen=True)
class Plan:
    """The static part of a computation: what a compiled program is keyed by."""

    terms: tuple[Term, ...]  # The first are the total weights of the scopes, in their order.
    formulas: tuple[Formula, ...]
    levels: tuple[int | None, ...]  # Of each input.
    input_axes: tuple[int, ...]  # How many leading axes of each input are its observations.
    scope_axes: tuple[int, ...]  # The same of each scope's weights.

    @classmethod
    def of(cls, recipes: Sequence[Recipe]) -> tuple["Plan", list[InputSpec], list[Any]]:
        """The plan, what it reads, and its operands."""
        uses = [use for recipe in recipes for use in recipe.uses]
        specs = {spec.identity: spec for recipe in recipes for spec in recipe.inputs}
        columns = [spec.column for spec in specs.values()]
        scopes = {scope.identity: scope.axes for scope in map(scope_of, columns)}
        operands = {id(use): use.operands for use in uses if use.operands}

        def term(use: Use) -> Term:
            scope = list(scopes).index(scope_of(use.inputs[0].column).identity)
            inputs = tuple(list(specs).index(spec.identity) for spec in use.inputs)
            given = list(operands).index(id(use)) if id(use) in operands else None
            return Term(use.summary, scope, inputs, given)

        weights = [Term(TotalWeight(), scope) for scope in range(len(scopes))]
        of_recipes = [[term(use) for use in recipe.uses] for recipe in recipes]
        terms = tuple(dict.fromkeys(itertools.chain(weights, *of_recipes)))
        formulas = tuple(
            Formula(
                tuple(x.formulas.items()),
                tuple(map(terms.index, own)),
                tuple(sorted({list(specs).index(spec.identity) for spec in x.inputs})),
                x.traits.by_column,
            )
            for x, own in zip(recipes, of_recipes, strict=True)
        )
        levels = tuple(spec.levels for spec in specs.values())
        axes = tuple(x.axes if isinstance(x, Observed) else 1 for x in columns)
        plan = cls(terms, formulas, levels, axes, tuple(scopes.values()))
        return plan, list(specs.values()), list(operands.values())

    @property
    def needs(self) -> tuple[tuple[int, ...], ...]:
        """For each metric, the inputs that it depends on."""
        return tuple(formula.inputs for formula in self.formulas)

    @property
    def opaque(self) -> bool:
        return any(term.summary.opaque for term in self.terms)

    def without_stand_ins(self) -> "Plan":
        """An estimate is undefined wherever a replicate would be."""

        def changed(formula: Formula) -> Formula:
            stages = dict(formula.stages)
            stages["estimate"] = stages["replicate"]
            return formula._replace(stages=tuple(stages.items()))

        return replace(self, formulas=tuple(map(changed, self.formulas)))

    def weights(self, rows: Rows) -> list[Array]:
        """Of each scope's observations."""
        return [_observations(*pair) for pair in zip(rows.weights, self.scope_axes, strict=True)]

    def units(
        self, rows: Rows, of_row: Array | None, size: int, weighted: Sequence[bool] | None = None
    ) -> tuple[Units, ...]:
        """Of each scope."""
        return tuple(
            Units(x, of_row, size, weighted is None or weighted[i], len(x) // len(rows.mask))
            for i, x in enumerate(self.weights(rows))
        )

    def prepare(
        self, rows: Rows, weights: Sequence[Array], terms: Iterable[int] | None = None
    ) -> ByTerm:
        chosen = self._chosen(range(len(self.terms)) if terms is None else terms)
        return {i: x.summary.prepare(weights[x.scope], *self._inputs(x, rows)) for i, x in chosen}

    def finish(self, prepared: ByTerm, weights: Sequence[Array]) -> ByTerm:
        return {
            i: x.summary.finish(prepared[i], weights[x.scope]) for i, x in self._chosen(prepared)
        }

    def statistics(self, rows: Rows, terms: Iterable[int] | None = None) -> ByTerm:
        """Both steps, under the rows' own weights."""
        weights = self.weights(rows)
        return self.finish(self.prepare(rows, weights, terms), weights)

    def unweighted(self, rows: Rows, terms: Iterable[int] | None = None) -> ByTerm:
        """`statistics`, for weights that are only masks."""
        weights = self.weights(rows)
        return {
            i: x.summary.unweighted(weights[x.scope], *self._inputs(x, rows))
            for i, x in self._chosen(range(len(self.terms)) if terms is None else terms)
        }

    def for_replicates(self, prepared: ByTerm, units: Sequence[Units]) -> ByTerm:
        chosen = self._chosen(prepared)
        return {i: x.summary.for_replicates(prepared[i], units[x.scope]) for i, x in chosen}

    def replicates(self, ready: ByTerm, drawn: Resamples) -> ByTerm:
        return {i: x.summary.replicates(ready[i], drawn) for i, x in self._chosen(ready)}

    def value(self, metric: int, statistics: ByTerm, stage: Stage = "value") -> Any:
        stages, terms, *_ = self.formulas[metric]
        return dict(stages)[stage](*(statistics[i] for i in terms))

    def values(
        self, statistics: ByTerm, valid: Sequence[Array], stage: Stage = "value"
    ) -> list[Any]:
        """Of each metric: NaN where it is not `valid`, or where one of its scopes has no weight."""
        values = []
        for i, formula in enumerate(self.formulas):
            sound = valid[i] if formula.by_column else valid[i].all()
            for scope in {self.terms[term].scope for term in formula.terms}:
                sound &= statistics[scope] >= smallest_safe()
            values.append(nan_unless(sound, self.value(i, statistics, stage)))
        return values

    def _chosen(self, places: Iterable[int]) -> list[tuple[int, Term]]:
        return [(i, self.terms[i]) for i in places]

    def _inputs(self, term: Term, rows: Rows) -> list[Any]:
        given = () if term.operands is None else rows.operands[term.operands]
        return [*(_observations(rows.values[i], self.input_axes[i]) for i in term.inputs), *given]


def _observations(tree: Any, axes: int) -> Any:
    return tree if axes == 1 else jax.tree.map(lambda x: lax.collapse(x, 0, axes), tree)


def read(recipes: Sequence[Recipe], arguments: Arguments) -> tuple[Plan, Batch]:
    plan, specs, operands = Plan.of(recipes)
    check_mask_fits(specs, arguments.mask)
    batch = read_batch(specs, plan.needs, arguments.sample_weight, arguments.mask)
    return plan, replace(batch, operands=operands) if operands else batch


def compute(recipes: Sequence[Recipe], arguments: Arguments) -> list[Any]:
    """The value of each metric on all the rows."""
    return values_of(*read(recipes, arguments))


def values_of(plan: Plan, batch: Batch) -> list[Any]:
    return run(_values, plan, batch if plan.opaque else padded(batch, coarse_bucket))


def _values(plan: Plan, batch: Batch) -> list[Any]:
    rows = batch.rows()
    weighted = any(x.weights for x in batch.filters)
    return plan.values(plan.statistics(rows) if weighted else plan.unweighted(rows), rows.valid)
