"""The engine: several metrics as one computation, in which each input and summary happens once."""

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeAlias

from jaxtyping import Array, Bool, Float

from jaxmetrics._src.core.compiling import HashablePartial, run
from jaxmetrics._src.core.numerics import nan_unless, smallest_safe
from jaxmetrics._src.core.types import PerRow
from jaxmetrics._src.core.units import Resamples, Units
from jaxmetrics._src.inputs.batch import Batch, Rows, coarse_bucket, padded, read_batch
from jaxmetrics._src.inputs.readers import InputSpec
from jaxmetrics._src.summaries.base import Summary, Use
from jaxmetrics._src.summaries.sums import TotalWeight

WEIGHT = 0  # The place of the total weight among the terms of every plan.


class Recipe:
    """A metric for given shapes and options: a formula of the statistics of some summaries.

    `resampled` picks the part of its value that gets intervals, where that is not all of it.
    """

    def __init__(
        self, formula: HashablePartial, *uses: Use, resampled: Callable[[Any], Any] | None = None
    ) -> None:
        self.formula, self.uses, self.resampled = formula, uses, resampled

    @property
    def opaque(self) -> bool:
        return any(use.summary.opaque for use in self.uses)

    def check_usable(self, name: str, wanted: Collection[str]) -> None:
        for use in self.uses:
            if reason := use.summary.refusal(wanted):
                raise ValueError(f"{name} {reason}")


class Term(NamedTuple):
    summary: Summary
    inputs: tuple[int, ...]
    operands: int | None  # Their place among those of the batch.


class Formula(NamedTuple):
    function: HashablePartial
    terms: tuple[int, ...]
    resampled: Callable[[Any], Any] | None


# What each term has come to so far, by its place. A dict, since an accumulator sums some terms
# batch by batch and leaves the others to the end.
ByTerm: TypeAlias = dict[int, Any]


@dataclass(frozen=True)
class Plan:
    """The static part of a computation: what a compiled program is keyed by."""

    terms: tuple[Term, ...]
    formulas: tuple[Formula, ...]
    levels: tuple[int | None, ...]  # Of each input.

    @classmethod
    def of(cls, recipes: Sequence[Recipe]) -> tuple["Plan", list[InputSpec], list[Any]]:
        """The plan, what it reads, and its operands."""
        uses = [use for recipe in recipes for use in recipe.uses]
        specs = {spec.identity: spec for use in uses for spec in use.inputs}
        operands = {id(use): use.operands for use in uses if use.operands}

        def term(use: Use) -> Term:
            inputs = tuple(list(specs).index(spec.identity) for spec in use.inputs)
            return Term(
                use.summary, inputs, list(operands).index(id(use)) if use.operands else None
            )

        terms = tuple(dict.fromkeys([Term(TotalWeight(), (), None), *map(term, uses)]))
        formulas = tuple(
            Formula(r.formula, tuple(terms.index(term(use)) for use in r.uses), r.resampled)
            for r in recipes
        )
        levels = tuple(spec.levels for spec in specs.values())
        return cls(terms, formulas, levels), list(specs.values()), list(operands.values())

    @property
    def needs(self) -> tuple[tuple[int, ...], ...]:
        """For each metric, the inputs that it depends on."""
        return tuple(
            tuple(sorted({i for term in formula.terms for i in self.terms[term].inputs}))
            for formula in self.formulas
        )

    @property
    def opaque(self) -> bool:
        return any(term.summary.opaque for term in self.terms)

    def prepare(self, rows: Rows, terms: Iterable[int] | None = None) -> ByTerm:
        places = range(len(self.terms)) if terms is None else terms
        return {i: self.terms[i].summary.prepare(*self._arguments(i, rows)) for i in places}

    def finish(self, prepared: ByTerm, weights: Float[Array, " rows"]) -> ByTerm:
        return {i: self.terms[i].summary.finish(x, weights) for i, x in prepared.items()}

    def unweighted(self, rows: Rows) -> ByTerm:
        """`prepare` and `finish` at once, for weights that are only a mask."""
        return {
            i: t.summary.unweighted(*self._arguments(i, rows)) for i, t in enumerate(self.terms)
        }

    def for_replicates(self, prepared: ByTerm, units: Units) -> ByTerm:
        return {i: self.terms[i].summary.for_replicates(x, units) for i, x in prepared.items()}

    def replicates(self, ready: ByTerm, drawn: Resamples) -> ByTerm:
        return {i: self.terms[i].summary.replicates(x, drawn) for i, x in ready.items()}

    def value(self, metric: int, statistics: ByTerm, *, resampled: bool = False) -> Any:
        function, terms, pick = self.formulas[metric]
        value = function(*(statistics[i] for i in terms))
        return pick(value) if resampled and pick else value

    def values(
        self, statistics: ByTerm, valid: Bool[Array, " metrics"], *, resampled: bool = False
    ) -> list[Any]:
        valid &= statistics[WEIGHT] >= smallest_safe()
        return [
            nan_unless(valid[i], self.value(i, statistics, resampled=resampled))
            for i in range(len(self.formulas))
        ]

    def _arguments(self, place: int, rows: Rows) -> tuple[Any, ...]:
        _, inputs, operands = self.terms[place]
        given = () if operands is None else rows.operands[operands]
        return rows.weights, *(rows.values[i] for i in inputs), *given


def read(
    recipes: Sequence[Recipe], sample_weight: PerRow | None = None, mask: PerRow | None = None
) -> tuple[Plan, Batch]:
    plan, specs, operands = Plan.of(recipes)
    return plan, replace(read_batch(specs, plan.needs, sample_weight, mask), operands=operands)


def compute(
    recipes: Sequence[Recipe], sample_weight: PerRow | None = None, mask: PerRow | None = None
) -> list[Any]:
    """The value of each metric on all the rows."""
    plan, batch = read(recipes, sample_weight, mask)
    return run(_values, plan, batch if plan.opaque else padded(batch, coarse_bucket))


def _values(plan: Plan, batch: Batch) -> list[Any]:
    rows = batch.rows()
    if batch.weights is None:
        statistics = plan.unweighted(rows)
    else:
        statistics = plan.finish(plan.prepare(rows), rows.weights)
    return plan.values(statistics, rows.valid)
