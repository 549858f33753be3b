"""Which summaries an accumulator keeps as sums and which inputs as rows, and under what names."""

import functools
import hashlib
import itertools
import json
import re
from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxmetrics._src.engine.plan import ByTerm, Plan
from jaxmetrics._src.engine.recipe import Recipe
from jaxmetrics._src.inputs.readers import InputSpec
from jaxmetrics._src.inputs.scopes import Observed, Scope, scope_of
from jaxmetrics._src.streaming.spec import Spec
from jaxmetrics._src.summaries.base import Mergeable
from jaxmetrics._src.summaries.means import DefinedMeans
from jaxmetrics._src.summaries.sums import TotalWeight

ROWS = "rows"  # The stored name of the number of rows, which the first format lacks.


@dataclass(frozen=True)
class StoredLayout:
    """Its metrics are those of `Spec.distinct`, in that order."""

    plan: Plan
    recipes: tuple[Recipe, ...]
    inputs: tuple[InputSpec, ...]
    operands: Any
    summed: dict[int, str]  # The stored name of each mergeable term of the plan.
    buffered: dict[int, str]  # The stored name of each input that the other terms take,
    buffered_weights: dict[int, str]  # and of the weights of their scopes.

    @property
    def needs_buffer(self) -> list[bool]:
        """For each metric."""
        return [not self.summed.keys() >= set(formula.terms) for formula in self.plan.formulas]

    @functools.cached_property
    def reading(self) -> Hashable:
        """Equal for two layouts that read a batch in the same way."""
        terms = tuple((type(x.summary), *x[1:]) for x in self.plan.terms)
        return terms, tuple(spec.identity for spec in self.inputs)

    @functools.cached_property
    def scopes(self) -> list[Scope]:
        return list({x.identity: x for x in (scope_of(x.column) for x in self.inputs)}.values())

    @functools.cached_property
    def free_axes(self) -> dict[str, int]:
        """How many leading axes of each argument may change in length from batch to batch."""
        free: dict[str, int] = {}
        for place, scope in enumerate(self.scopes):
            axes = 1 if place in self.buffered_weights else scope.axes
            own = (x.column for x in self.inputs if scope_of(x.column).identity == scope.identity)
            for x in (*own, *scope.masks, *scope.weights):
                depth = x.depth if isinstance(x, Observed) else x.ndim
                free[x.name] = min(axes, depth, free.get(x.name, axes))
        return free

    def to_states(self, statistics: ByTerm) -> dict[str, Any]:
        return {name: summary.to_state(statistics[i]) for i, name, summary in self.mergeable}

    def from_states(self, sums: dict[str, Any]) -> ByTerm:
        return {i: summary.from_state(sums[name]) for i, name, summary in self.mergeable}

    def merge(self, first: dict[str, Any], second: dict[str, Any]) -> dict[str, Any]:
        summaries = {ROWS: TotalWeight()} | {name: x for _, name, x in self.mergeable}
        return {name: summaries[name].merge(first[name], second[name]) for name in first}

    @property
    def mergeable(self) -> list[tuple[int, str, Any]]:
        return [(i, name, self.plan.terms[i].summary) for i, name in self.summed.items()]


@functools.lru_cache(maxsize=128)
def layout_of(spec: Spec) -> StoredLayout:
    """What several metrics share is stored once, named after the first of them."""
    arguments = spec.stand_ins
    recipes = tuple(tracked.metric.recipe(arguments) for tracked in spec.distinct)
    for tracked, recipe in zip(spec.distinct, recipes, strict=True):
        recipe.check_usable(repr(tracked.metric.name), ["an Accumulator"])
    plan, inputs, operands = Plan.of(recipes)
    weights = _numbered(["weight"] * len(plan.scope_axes))
    summed = dict(enumerate(weights))
    buffered: dict[int, str] = {}
    buffered_weights = {}
    stems = _numbered(re.sub(r"\W", "_", tracked.metric.name) for tracked in spec.distinct)
    for stem, formula in zip(stems, plan.formulas, strict=True):
        for part, place in enumerate(formula.terms):
            term = plan.terms[place]
            if isinstance(term.summary, Mergeable):
                summed.setdefault(place, f"{stem}_part{part}")
                continue
            buffered_weights[term.scope] = weights[term.scope]
            for position, i in enumerate(term.inputs):
                buffered.setdefault(i, f"{stem}_part{part}_input{position}")
    return StoredLayout(plan, recipes, tuple(inputs), operands, summed, buffered, buffered_weights)


def _numbered(names: Iterable[str]) -> list[str]:
    """Each name is numbered from its second use on."""
    taken: list[str] = []
    for name in names:
        choices = itertools.chain([name], (f"{name}_{i}" for i in itertools.count(2)))
        taken.append(next(choice for choice in choices if choice not in taken))
    return taken


def meaning(spec: Spec) -> dict[str, Any]:
    """Everything that decides what the stored numbers mean. Its hash is stored with them."""
    free = layout_of(spec).free_axes
    return {
        "metrics": [tracked.text for tracked in spec.distinct],
        "row shapes": [x.row_shape[free.get(x.name, 1) - 1 :] for x in spec.arguments],
        "capacity": spec.capacity,
        "n_resamples": spec.n_resamples,
        "precision": spec.precision,
    } | ({"cell_masks": True} if spec.by_cell else {})


def signature(spec: Spec) -> np.ndarray:
    digest = hashlib.sha256(json.dumps(meaning(spec), sort_keys=True).encode()).digest()
    return np.frombuffer(digest[:8], ">u4").astype(np.uint32)


def check_alike(first: Spec, second: Spec) -> None:
    def described(spec: Spec) -> dict[str, Any]:
        names = {name: tracked.text for name, tracked in spec.metrics}
        return {"cell_masks": False} | meaning(spec) | {"names": names}

    ours, theirs = described(first), described(second)
    for what in ours:
        if ours[what] != theirs[what]:
            raise ValueError(
                f"Cannot merge accumulators that differ in {what}: {ours[what]} against "
                f"{theirs[what]}. Create both with the same arguments, apart from key."
            )
    if first.arguments == second.arguments and _per_row_traces(first) != _per_row_traces(second):
        raise ValueError(
            "Cannot merge accumulators whose defined metrics share a name but not a per_row. "
            "Create both with the same metrics."
        )


def _per_row_traces(spec: Spec) -> list[str]:
    summaries = (term.summary for term in layout_of(spec).plan.terms)
    return [x.features.fingerprint[0] for x in summaries if isinstance(x, DefinedMeans)]
