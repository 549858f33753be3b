"""Plans are kept, since planning takes longer than a small call does.

A plan follows from its metrics and from the answers to the questions that planning asked of the
data. Those form a tree: each step holds the next question, or at last the plan. A later call asks
the same questions of its own data, and plans anew only where it leaves the known paths.
"""

import functools
from collections.abc import Collection, Hashable, Iterable
from dataclasses import dataclass
from typing import Any, Protocol

import jax

from jaxmetrics._src.core.fingerprints import UndescribableError, by_identity, describe
from jaxmetrics._src.core.programs import is_traced
from jaxmetrics._src.core.traces import Trace
from jaxmetrics._src.engine.plan import Plan
from jaxmetrics._src.engine.recipe import Recipe
from jaxmetrics._src.inputs.arguments import Arguments
from jaxmetrics._src.inputs.call import CallData, Facts, Question

_STEPS_KEPT = 1024


class Plannable(Protocol):
    def recipe(self, arguments: Arguments) -> Recipe: ...


@dataclass(eq=False)
class _Step:
    holds: Question[Hashable] | Plan | None = None


@functools.lru_cache(maxsize=_STEPS_KEPT)
def _step_after(previous: _Step | None, answer: Hashable) -> _Step:
    return _Step()


def plan_for(metrics: Collection[Plannable], data: CallData, key: Hashable | None = None) -> Plan:
    """A `key` stands for metrics that are fixed, and spares describing them."""
    context = tuple(data.names), data.is_complete, data.learns_from_values, jax.enable_x64.value
    first = None
    if key is not None:
        first = _step_after(None, (key, context))
    elif (key := _key(metrics)) is not None:
        first, metrics = _first_step(metrics, key, context)
    step = first
    while step and (known := step.holds) is not None:
        if isinstance(known, Plan):
            return known
        step = _step_after(step, known.answer(data))

    facts = Facts(data)
    arguments = Arguments(facts, data.positional)
    plan = Plan.of([metric.recipe(arguments) for metric in metrics], facts.data_warnings)
    # A function that has read a tracer must not leave it behind in a kept trace.
    traces = (answer for _, answer in facts.asked if isinstance(answer, Trace))
    if (
        (step := first)
        and not plan.holds_arrays
        and not is_traced([x.jaxpr.consts for x in traces])
    ):
        for question, answer in facts.asked:
            step.holds = question
            step = _step_after(step, answer)
        step.holds = plan
    return plan


def _first_step(
    metrics: Collection[Plannable], key: Hashable, context: Hashable
) -> tuple[_Step, Collection[Plannable]]:
    """Of the plans for this key, and the equal metrics that all of them are made from.

    Those plans refer to the lists and arrays among the options, and are dropped if the caller has
    written to one since.
    """
    kept = _origin(key, context)
    if not kept or _key(kept[1]) != key:
        kept[:] = _Step(), list(metrics)
    first, metrics = kept
    return first, metrics


@functools.lru_cache(maxsize=_STEPS_KEPT)
def _origin(key: Hashable, context: Hashable) -> list[Any]:
    return []


def _key(metrics: Iterable[Plannable]) -> Hashable | None:
    """None for metrics that hold an array or a mutable object, which may be another next time."""
    try:
        return describe(list(metrics), unknown=by_identity)
    except UndescribableError:
        return None
