"""Which summaries an accumulator keeps as sums and which inputs as rows, and under what names."""

import functools
from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

from jaxmetrics._src.engine.plan import WEIGHT, ByTerm, Plan
from jaxmetrics._src.inputs.readers import InputSpec
from jaxmetrics._src.streaming.spec import Spec
from jaxmetrics._src.summaries.base import Mergeable


@dataclass(frozen=True)
class StoredLayout:
    """Its metrics are those of `Spec.distinct`, in that order."""

    plan: Plan
    inputs: tuple[InputSpec, ...]
    summed: dict[int, str]  # The stored name of each mergeable term of the plan.
    buffered: dict[int, str]  # The stored name of each input that the other terms take.

    @property
    def needs_buffer(self) -> list[bool]:
        """For each metric."""
        return [not self.summed.keys() >= set(formula.terms) for formula in self.plan.formulas]

    @property
    def reading(self) -> Hashable:
        """Equal for two layouts that read a batch in the same way."""
        return self.plan, tuple(spec.identity for spec in self.inputs)

    def to_states(self, statistics: ByTerm) -> dict[str, Any]:
        return {name: summary.to_state(statistics[i]) for i, name, summary in self._mergeable}

    def from_states(self, sums: dict[str, Any]) -> ByTerm:
        return {i: summary.from_state(sums[name]) for i, name, summary in self._mergeable}

    def merge(self, first: dict[str, Any], second: dict[str, Any]) -> dict[str, Any]:
        return {name: x.merge(first[name], second[name]) for _, name, x in self._mergeable}

    @property
    def _mergeable(self) -> list[tuple[int, str, Any]]:
        return [(i, name, self.plan.terms[i].summary) for i, name in self.summed.items()]


@functools.lru_cache(maxsize=128)
def layout_of(spec: Spec) -> StoredLayout:
    """What several metrics share is stored once, named after the first of them."""
    columns = [argument.stand_in for argument in spec.arguments]
    plan, inputs, _ = Plan.of([tracked.requested.recipe(columns) for tracked in spec.distinct])
    summed = {WEIGHT: "weight"}
    buffered: dict[int, str] = {}
    for stem, formula in zip(_stems(spec), plan.formulas, strict=True):
        for part, place in enumerate(formula.terms):
            if isinstance(plan.terms[place].summary, Mergeable):
                summed.setdefault(place, f"{stem}_part{part}")
            else:
                for position, i in enumerate(plan.terms[place].inputs):
                    buffered.setdefault(i, f"{stem}_part{part}_input{position}")
    return StoredLayout(plan, tuple(inputs), summed, buffered)


def _stems(spec: Spec) -> list[str]:
    """The public name of each metric's function, numbered from its second use on."""
    seen: Counter[str] = Counter()
    stems = []
    for tracked in spec.distinct:
        name = tracked.function.__name__
        seen[name] += 1
        stems.append(name if seen[name] == 1 else f"{name}_{seen[name]}")
    return stems
