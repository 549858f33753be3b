"""Which summaries an accumulator keeps as sums and which inputs as rows, and under what names."""

import functools
from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any, NamedTuple

from jaxtyping import Array, Float

from jaxmetrics._src.accumulating.spec import Spec
from jaxmetrics._src.accumulating.wide_keys import with_wide_keys
from jaxmetrics._src.inputs.readers import Read
from jaxmetrics._src.plan import Plan
from jaxmetrics._src.summaries.base import Mergeable

WEIGHT = "weight"
TICKET = "ticket"


@dataclass(frozen=True)
class _TotalWeight(Mergeable):
    def prepare(self, weights: Array, /, *inputs: Any) -> None:
        return None

    def finish(self, prepared: None, weights: Array) -> Float[Array, ""]:
        return weights.sum()


class Summed(NamedTuple):
    summary: Mergeable
    inputs: tuple[int, ...]


@dataclass(frozen=True)
class Layout:
    """Its metrics are those of `Spec.distinct`, in that order."""

    plan: Plan
    reads: tuple[Read, ...]
    summed: dict[str, Summed]  # By stored name.
    sum_names: dict[int, str]  # The stored name of each mergeable summary of the plan.
    buffered: dict[int, str]  # The stored name of each input that the other summaries take.
    needs_buffer: tuple[bool, ...]  # For each metric.

    @property
    def reading(self) -> Hashable:
        """Equal for two layouts that read a batch in the same way."""
        return self.plan, tuple(read.identity for read in self.reads)


@functools.lru_cache(maxsize=128)
def layout_of(spec: Spec) -> Layout:
    """What several metrics share is stored once, named after the first of them."""
    columns = [argument.stand_in for argument in spec.arguments]
    plan, reads = Plan.of([tracked.requested.recipe(columns) for tracked in spec.distinct])
    summed = {WEIGHT: Summed(_TotalWeight(), ())}
    sum_names: dict[int, str] = {}
    buffered: dict[int, str] = {}
    for stem, (_, used) in zip(_stems(spec), plan.formulas, strict=True):
        for part, place in enumerate(used):
            summary, inputs = plan.summaries[place]
            if isinstance(summary, Mergeable):
                name = sum_names.setdefault(place, f"{stem}_part{part}")
                summed[name] = Summed(summary, inputs)
            else:
                for position, i in enumerate(inputs):
                    buffered.setdefault(i, f"{stem}_part{part}_input{position}")
    needs_buffer = tuple(not sum_names.keys() >= set(used) for _, used in plan.formulas)
    return Layout(
        plan, tuple(map(with_wide_keys, reads)), summed, sum_names, buffered, needs_buffer
    )


def _stems(spec: Spec) -> list[str]:
    """The public name of each metric's function, numbered from its second use on."""
    seen: Counter[str] = Counter()
    stems = []
    for tracked in spec.distinct:
        name = tracked.function.__name__
        seen[name] += 1
        stems.append(name if seen[name] == 1 else f"{name}_{seen[name]}")
    return stems
