"""Which summaries an accumulator keeps as sums and which inputs as rows, and under what names."""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self, TypeAlias

from jaxtyping import PyTree

from jaxmetrics._src.engine.computation import ByTerm, Computation, Term
from jaxmetrics._src.summaries.base import Mergeable

ROWS = "rows"  # The stored name of the number of rows, which the first format lacks.

Names: TypeAlias = tuple[tuple[int, str], ...]  # Places in a plan, each with its stored name.


@dataclass(frozen=True)
class StoredLayout:
    computation: Computation
    summed: Names  # The terms that merge.
    buffered: Names  # The inputs that the other terms take,
    buffered_weights: Names  # and the scopes of those terms.

    @classmethod
    def of(cls, computation: Computation, stems: Sequence[str]) -> Self:
        """`stems` name the metrics. What several share is stored once, named after the first."""
        weights = numbered_names(["weight"] * len(computation.scope_axes))
        summed = dict(enumerate(weights))
        buffered: dict[int, str] = {}
        scopes: list[int] = []
        for stem, output in zip(stems, computation.outputs, strict=True):
            for part, place in enumerate(i for i in output.terms if i >= len(weights)):
                term = computation.terms[place]
                if isinstance(term.summary, Mergeable):
                    summed.setdefault(place, f"{stem}_part{part}")
                    continue
                within = with_its_parts(term)
                scopes += [x.scope for x in within]
                for position, i in enumerate(i for x in within for i in x.inputs):
                    buffered.setdefault(i, f"{stem}_part{part}_input{position}")
        of_scopes = tuple((scope, weights[scope]) for scope in dict.fromkeys(scopes))
        stacking = replace(computation, stacks_alike=True)
        return cls(stacking, tuple(summed.items()), tuple(buffered.items()), of_scopes)

    @cached_property
    def summed_terms(self) -> list[int]:
        return [place for place, _ in self.summed]

    @property
    def buffered_terms(self) -> list[int]:
        return [i for i in range(len(self.computation.terms)) if i not in self.summed_terms]

    @property
    def needs_buffer(self) -> list[bool]:
        """For each metric."""
        return [not set(x.terms) <= set(self.summed_terms) for x in self.computation.outputs]

    def to_states(self, statistics: ByTerm) -> dict[str, PyTree]:
        states = self.computation.apply(
            "to_state", {i: (statistics[i],) for i in self.summed_terms}
        )
        return {name: states[i] for i, name in self.summed}

    def from_states(self, sums: Mapping[str, PyTree]) -> ByTerm:
        return self.computation.apply("from_state", {i: (sums[name],) for i, name in self.summed})

    def merge(self, first: Mapping[str, PyTree], second: Mapping[str, PyTree]) -> dict[str, PyTree]:
        merged = self.computation.apply("merge", {i: (first[x], second[x]) for i, x in self.summed})
        rows = {ROWS: first[ROWS].plus(second[ROWS])} if ROWS in first else {}
        return {name: merged[i] for i, name in self.summed} | rows


def with_its_parts(term: Term) -> list[Term]:
    inner = [term.part.terms[i] for i in term.part.outputs[0].terms] if term.part else []
    return [term, *(x for each in inner for x in with_its_parts(each))]


def numbered_names(names: Iterable[str]) -> list[str]:
    """Each name is numbered from its second use on."""
    taken: list[str] = []
    for name in names:
        choices = itertools.chain([name], (f"{name}_{i}" for i in itertools.count(2)))
        taken.append(next(choice for choice in choices if choice not in taken))
    return taken
