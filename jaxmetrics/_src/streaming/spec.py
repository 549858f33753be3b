"""What an accumulator was created for. It is planned once, and never again."""

import dataclasses
import re
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple, Self

import jax
import numpy as np

from jaxmetrics._src.core.programs import is_traced
from jaxmetrics._src.core.types import Tree
from jaxmetrics._src.engine.metric import Metric, MetricKey
from jaxmetrics._src.engine.plan import Plan, plan_for
from jaxmetrics._src.engine.recipes import Traits, common_traits
from jaxmetrics._src.streaming.examples import Examples
from jaxmetrics._src.streaming.first_format import in_first_format
from jaxmetrics._src.streaming.layout import StoredLayout, numbered_names
from jaxmetrics._src.summaries.base import Need, Wanted


class Settings(NamedTuple):
    """The arguments of `create`, checked."""

    examples: Examples
    capacity: int | None
    n_resamples: int | None
    axes: tuple[Hashable, ...]
    precision: str
    first_format: bool
    grouped: bool  # Updates take `groups`.
    by_cell: bool = False  # Each column has a weight of its own, which takes a larger state.


class Tracked(NamedTuple):
    """One of the caller's metrics."""

    name: str
    text: str  # That of its key.
    output: int  # Its place in the computation.
    # Its place among the stored flags. Metrics of one key share it, whatever the caller's order.
    slot: int


@dataclass(frozen=True)
class Spec:
    """Two that are equal read the same batches in the same way, and compute the same."""

    settings: Settings
    tracked: tuple[Tracked, ...]  # In the caller's order.
    layout: StoredLayout
    traits: tuple[Traits, ...]  # Of each output.
    plan: Plan = field(compare=False)
    metrics: Mapping[str, Metric] = field(compare=False)

    @classmethod
    def of(cls, metrics: Mapping[str, Metric], settings: Settings) -> Self:
        keys = {name: metric.key for name, metric in metrics.items()}
        order = sorted(metrics, key=lambda name: (keys[name].text, str(name)))
        slots = list(dict.fromkeys(keys[name] for name in order))
        stems = numbered_names(
            re.sub(r"\W", "_", metrics[_first_with(key, keys, order)].name) for key in slots
        )
        tracked = tuple(
            Tracked(name, key.text, order.index(name), slots.index(key))
            for name, key in keys.items()
        )

        plan = planned([metrics[name] for name in order], settings)
        plan.check_usable(
            [repr(metrics[name].name) for name in order],
            [Wanted(Need.ACCUMULATING, "an Accumulator")],
        )
        layout = StoredLayout.of(
            plan.computation, [stems[slots.index(keys[name])] for name in order]
        )
        return cls(settings, tracked, layout, plan.traits, plan, metrics)

    def with_settings(self, **changes: Any) -> Self:
        """For changes that need no other plan."""
        return replace(self, settings=self.settings._replace(**changes))

    def covering(self, *others: tuple[Traits, ...]) -> Self:
        """With intervals that suit rows of other traits too: floats, where these are booleans."""
        if self.settings.n_resamples is None:
            return self
        traits = tuple(map(common_traits, zip(self.traits, *others, strict=True)))
        return self if traits == self.traits else replace(self, traits=traits)

    def __hash__(self) -> int:
        """Every update hashes it several times, and these parts are quick and nearly enough."""
        return hash((self.layout.computation, self.tracked[0], self.settings.capacity))

    def __reduce__(self) -> tuple[Callable[..., "Spec"], tuple[object, ...], dict[str, object]]:
        """For the pickle of a tree's structure, as `jax.export` makes, which does not last.

        A trace cannot be pickled, so it is planned again. `covering` may have set traits.
        """
        return Spec.of, (self.metrics, self.settings), {"traits": self.traits}

    def __deepcopy__(self, memo: object) -> Self:
        return self

    @cached_property
    def by_slot(self) -> list[Tracked]:
        """One metric for each stored flag."""
        return [
            next(x for x in self.tracked if x.slot == i)
            for i in range(1 + max(x.slot for x in self.tracked))
        ]

    @cached_property
    def slots(self) -> np.ndarray:
        """Of each output."""
        return np.array([x.slot for x in sorted(self.tracked, key=lambda x: x.output)], np.int32)

    @property
    def draws_groups(self) -> bool:
        """Whether its replicates draw groups, which the units of a `mean_over` are too."""
        return self.settings.n_resamples is not None and (
            self.settings.grouped or bool(self.plan.unit_ids)
        )

    @cached_property
    def free_axes(self) -> dict[str, int]:
        """How many leading axes of each argument may change in length from batch to batch."""
        inputs, free = self.plan.inputs, dict[str, int]()
        ndim = {x.name: 1 + len(x.row_shape) for x in self.settings.examples.arguments}
        for place, scope in enumerate(inputs.scopes):
            axes = 1 if place in dict(self.layout.buffered_weights) else scope.axes
            read = [
                (part.name, x.reader.depth)
                for x in inputs.each
                if x.scope == scope
                for part in x.source.parts
            ]
            for name, depth in read + [
                (x.name, ndim[x.name]) for x in (*scope.masks, *scope.weights)
            ]:
                free[name] = min(axes, depth, free.get(name, axes))
        return free

    def by_name(self, results: Sequence[Tree]) -> dict[str, Tree]:
        """From one result for each output."""
        return {x.name: results[x.output] for x in self.tracked}


def planned(metrics: Sequence[Metric], settings: Settings) -> Plan:
    stored = [in_first_format(x) if settings.first_format else x for x in metrics]
    return plan_for(stored, settings.examples.stand_ins())


def _first_with(key: MetricKey, keys: Mapping[str, MetricKey], order: Sequence[str]) -> str:
    return next(name for name in order if keys[name] == key)


def with_own_options(metric: Metric) -> Metric:
    """With copies of the arrays in it and in its parts, which the caller can no longer change."""
    for name, value in metric.options.items():
        if is_traced(value):
            raise ValueError(
                f"{name} of {metric.name} is traced, but an accumulator keeps its options for "
                "life. Pass a Python number, and track one partial for each value."
            )

    def copied(x: object) -> object:
        if isinstance(x, Metric):
            return with_own_options(x)
        return np.array(jax.device_get(x)) if hasattr(x, "__array__") and not np.isscalar(x) else x

    own = {x.name: getattr(metric, x.name) for x in dataclasses.fields(metric)}
    return replace(metric, **jax.tree.map(copied, own))
