"""A metric for given shapes and options: a formula of the statistics of some summaries."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Self

from jaxtyping import PyTree

from jaxmetrics._src.engine.formulas import Combined, Component, Direct, Formula
from jaxmetrics._src.engine.traits import Traits, Trials
from jaxmetrics._src.inputs.batch import Input
from jaxmetrics._src.inputs.call import Scope
from jaxmetrics._src.summaries.base import Use
from jaxmetrics._src.summaries.sums import TotalWeight
from jaxmetrics._src.summaries.wrappers import Numbering, sliced


@dataclass(frozen=True, eq=False)
class Recipe:
    formula: Formula
    uses: tuple[Use, ...]  # What the formula is given, in this order.
    traits: Traits
    checks: tuple[Input, ...] = ()  # Inputs that are read only for their faults.

    @classmethod
    def of(
        cls,
        function: Callable[..., PyTree],
        *uses: Use,
        traits: Traits = Traits(),  # noqa: B008 (it is frozen)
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
        found = []
        for use in self.uses:
            found += [*(x for part in use.parts for x in part.inputs), *use.inputs]
        return [*found, *self.checks]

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

    Its trials are those of the parts that count decisions, or failing any, of those that rank.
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
    parts = tuple(Component(x.formula, x.traits.bounds, i in chosen) for i, x in enumerate(recipes))
    tails = [share for x in recipes for both in x.traits.tails for share in both]
    return Recipe(
        Combined(function, parts, traits.bounds[1] - traits.bounds[0]),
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
