"""A metric for given shapes and options: a formula of the statistics of some summaries."""

import itertools
import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from typing import Any, Literal, TypeAlias

import jax
import jax.numpy as jnp

from jaxmetrics._src.core.compiling import HashablePartial, bind
from jaxmetrics._src.core.numerics import flat, working_float
from jaxmetrics._src.engine.traits import Traits, Trials, least_trials
from jaxmetrics._src.inputs.readers import InputSpec
from jaxmetrics._src.inputs.scopes import scope_of
from jaxmetrics._src.summaries.base import Use

Stage: TypeAlias = Literal["value", "estimate", "replicate", "trials"]


class Recipe:
    """Its formula is given the statistics of its uses, in their order.

    `estimate` takes its place where only a part of the value gets an interval, and `replicate`
    where a resample has no value though a call would give a stand-in for one. `checks` are inputs
    that are read only for their faults.
    """

    def __init__(
        self,
        formula: HashablePartial,
        *uses: Use,
        traits: Traits = Traits(),  # noqa: B008 (it is frozen)
        estimate: HashablePartial | None = None,
        replicate: HashablePartial | None = None,
        checks: Sequence[InputSpec] = (),
    ) -> None:
        self.uses, self.traits, self.checks = uses, traits, checks
        self.formulas: dict[Stage, HashablePartial] = {
            "value": formula,
            "estimate": estimate or formula,
            "replicate": replicate or estimate or formula,
        }
        if traits.trials:
            self.formulas["trials"] = traits.trials.formula

    @property
    def inputs(self) -> list[InputSpec]:
        return [*(spec for use in self.uses for spec in use.inputs), *self.checks]

    @property
    def opaque(self) -> bool:
        return any(use.summary.opaque for use in self.uses)

    def check_usable(self, name: str, wanted: Collection[str]) -> None:
        for use in self.uses:
            scope = scope_of(use.inputs[0].column)
            own = ["mask="] * bool(scope.masks) + ["sample_weight="] * bool(scope.weights)
            if reason := use.summary.refusal([*wanted, *own]):
                raise ValueError(f"{name} {reason}")


def combined(formula: Callable[..., Any], *parts: Recipe, traits: Traits) -> Recipe:
    """A hashable formula of other metrics' values."""

    def at(stage: Stage) -> HashablePartial:
        # A part whose interval is of less than its value is still passed whole.
        inner = (
            x.formulas[stage if x.formulas["estimate"] is x.formulas["value"] else "value"]
            for x in parts
        )
        sizes = (len(x.uses) for x in parts)
        return bind(_of_values, formula=formula, parts=tuple(zip(inner, sizes, strict=True)))

    if trials := _inherited_trials(at("value"), parts, traits):
        traits = replace(traits, trials=trials)
    uses = (use for part in parts for use in part.uses)
    checks = [check for part in parts for check in part.checks]
    return Recipe(at("value"), *uses, traits=traits, replicate=at("replicate"), checks=checks)


def _of_values(
    *statistics: Any, formula: Callable[..., Any], parts: tuple[tuple[HashablePartial, int], ...]
) -> Any:
    remaining = iter(statistics)
    values = [part(*itertools.islice(remaining, size)) for part, size in parts]
    return jax.tree.map(lambda x: jnp.asarray(x, working_float()), formula(*values))


def _inherited_trials(
    value: HashablePartial, parts: Sequence[Recipe], own: Traits
) -> Trials | None:
    """Those of the parts that count decisions, or if there are none, of those that rank."""
    kinds = {
        i: x.traits.trials
        for i, x in enumerate(parts)
        if x.traits.trials and x.formulas["estimate"] is x.formulas["value"]
    }
    counted = {i: x for i, x in kinds.items() if x.kind != "ranks"}
    chosen = tuple((i, x.formula, parts[i].traits.bounds) for i, x in (counted or kinds).items())
    span = own.bounds[1] - own.bounds[0]
    formula = bind(_of_trials, **dict(value.options), chosen=chosen, span=span)
    return Trials(formula, "decisions" if counted else "ranks") if chosen else None


def _of_trials(
    *statistics: Any,
    formula: Callable[..., Any],
    parts: tuple[tuple[HashablePartial, int], ...],
    chosen: tuple[tuple[int, HashablePartial, tuple[float, float]], ...],
    span: float,
) -> Any:
    """A part decides as much of the whole as the whole moves between the part's own bounds."""
    remaining = iter(statistics)
    own = [tuple(itertools.islice(remaining, size)) for _, size in parts]
    values = [part(*x) for (part, _), x in zip(parts, own, strict=True)]

    def whole(place: int, bound: float) -> Any:
        moved = [jnp.full_like(x, bound) if i == place else x for i, x in enumerate(values)]
        return flat(jax.tree.map(lambda x: jnp.asarray(x, working_float()), formula(*moved)))

    found = []
    for place, of_part, (least, most) in chosen:
        share, part = least_trials(*of_part(*own[place]).reshape(-1, 2).T)
        sway = jnp.ones(1, share.dtype)
        if math.isfinite(span):
            sway = jnp.minimum(jnp.abs(whole(place, most) - whole(place, least)) / span, 1)
        found.append(jnp.stack([jnp.broadcast_to(share, sway.shape), part * sway]))
    return least_trials(*jnp.stack(found, axis=1))
