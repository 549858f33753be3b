"""A plan joins the recipes of a call, so that each input is read, and each summary computed, once.

Every entry point takes the same two steps:

    plan = plan_for(metrics, data)    # what to read and to compute, kept for later calls
    batch = plan.batch_of(data)       # this call's arrays, checked and encoded

For `[precision, recall]`, both recipes ask for the same labels, decisions and counts. So the plan
has two inputs and one term of counts, to which two outputs apply their formulas.

`Plan` comes first, then how it is built from recipes, then the cache in `plan_for`.
"""

import functools
from collections.abc import Collection, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, Self

import jax
from jaxtyping import PyTree

from jaxmetrics._src.core import backends
from jaxmetrics._src.core.fingerprints import UndescribableError, by_identity, describe
from jaxmetrics._src.core.limits import warn
from jaxmetrics._src.core.programs import is_traced, run
from jaxmetrics._src.core.traces import Trace, abstract
from jaxmetrics._src.core.types import AnyArray
from jaxmetrics._src.engine.computation import Computation, OnRows, Output, Term, values_of
from jaxmetrics._src.engine.recipes import Recipe, Traits
from jaxmetrics._src.inputs.arguments import Arguments
from jaxmetrics._src.inputs.batch import Batch, Input, Inputs, coarse_bucket, padded
from jaxmetrics._src.inputs.call import CallData, Facts, Question
from jaxmetrics._src.inputs.slicers import UnitIds
from jaxmetrics._src.summaries.base import Need, Use
from jaxmetrics._src.summaries.callers import raising_callers_errors
from jaxmetrics._src.summaries.sums import TotalWeight


@dataclass(frozen=True, eq=False)
class Plan:
    """What to read and compute for some metrics, on any data of the same types and classes."""

    inputs: Inputs  # What to read.
    computation: Computation  # What to compute of it.
    traits: tuple[Traits, ...]  # Of each metric.
    data_checks: tuple[Question, ...] = ()  # Run on every call's data. Each may raise or warn.

    @classmethod
    def of(cls, recipes: Sequence[Recipe], data_checks: Iterable[Question] = ()) -> Self:
        builder = _PlanBuilder([x for recipe in recipes for x in recipe.inputs])
        computation = builder.computation(recipes)
        problems = dict.fromkeys(x for output in computation.outputs for x in output.inputs)
        inputs = Inputs(builder.inputs, builder.scopes, tuple(problems), tuple(builder.operands))
        traits = tuple(x.traits for x in recipes)
        return cls(inputs, computation, traits, tuple(dict.fromkeys(data_checks)))

    def batch_of(self, data: CallData, *, by_cell: bool = False) -> Batch:
        """The call's arrays, as `Inputs.batch_of` reads them, after the plan's checks."""
        self.inputs.check_mask_fits(data)
        batch = self.inputs.batch_of(data, by_cell=by_cell)
        # Only now, since an error about the data says more.
        for message in dict.fromkeys(check(data, *args) for check, args in self.data_checks):
            if message:
                warn(message)
        return batch

    def values(self, data: CallData) -> list[PyTree]:
        """Of each metric, on all the rows."""
        batch = self.batch_of(data)
        if not self.computation.opaque:
            return run(values_of, self.computation, padded(batch, coarse_bucket))
        with raising_callers_errors():
            return jax.block_until_ready(run(values_of, self.computation, batch))

    @property
    def unit_ids(self) -> list[Hashable]:
        """The entries that say which rows make up one unit of a `mean_over`."""
        sources = (x.source for x in self.inputs.each)
        return list(dict.fromkeys(x.key for x in sources if isinstance(x, UnitIds)))

    @property
    def holds_arrays(self) -> bool:
        """Whether it holds arrays of the caller's, which are good only for the call at hand."""
        thresholds = (x for each in self.inputs.each for x in each.operands)
        return bool(self.inputs.operands) or any(isinstance(x, jax.Array) for x in thresholds)

    def check_usable(self, names: Iterable[str], needs: Sequence[Need]) -> None:
        """Refuse what the caller's own functions cannot give. Ours can give anything."""

        def check(name: str, terms: Iterable[Term], needs: Sequence[Need]) -> None:
            for term in terms:
                scope = self.inputs.scopes[term.scope]
                of_scope = row_needs(weights=bool(scope.weights), mask=bool(scope.masks))
                if reason := term.summary.refusal([*needs, *of_scope]):
                    raise ValueError(f"{name} {reason}")
                if term.inner:  # Evaluated once, on the data itself, and weighted within units.
                    kinds = ("accumulating", "weights") if term.inputs else ("accumulating",)
                    check(name, term.inner.terms, [x for x in needs if x.kind in kinds])

        if self.computation.opaque:
            for name, output in zip(names, self.computation.outputs, strict=True):
                check(name, [self.computation.terms[i] for i in output.terms], needs)


def row_needs(*, weights: bool, mask: bool) -> list[Need]:
    """What `sample_weight` and `mask` ask of a summary, where they are given."""
    needs = [Need("weights", "sample_weight=")] if weights else []
    return [*needs, Need("fewer rows", "mask=")] if mask else needs


class _PlanBuilder:
    """Numbers the inputs, scopes and operands of some recipes, so that terms can refer to them."""

    def __init__(self, inputs: Sequence[Input]) -> None:
        distinct = {x.identity: x for x in inputs}
        self._places = {identity: i for i, identity in enumerate(distinct)}
        self.inputs = tuple(distinct.values())
        self.scopes = tuple(dict.fromkeys(x.scope for x in inputs))
        self.operands: list[Sequence[AnyArray]] = []

    def computation(self, recipes: Sequence[Recipe]) -> Computation:
        """The first terms are the scopes' total weights. Equal terms are computed once."""
        weights = [Term(TotalWeight(), scope) for scope in range(len(self.scopes))]
        terms = {self._identity(term): term for term in weights}
        outputs = []
        for recipe in recipes:
            used = [self._term(use) for use in recipe.uses]
            for term in used:
                terms.setdefault(self._identity(term), term)
            places = tuple(list(terms).index(self._identity(term)) for term in used)
            outputs.append(Output(recipe.formula, places, self._by_scope(recipe.inputs)))
        input_axes = tuple(x.reader.axes for x in self.inputs)
        scope_axes = tuple(scope.axes for scope in self.scopes)
        return Computation(tuple(terms.values()), tuple(outputs), input_axes, scope_axes)

    def _term(self, use: Use) -> Term:
        if use.operands:
            self.operands.append(use.operands)
        return Term(
            use.summary,
            self.scopes.index(use.scope),
            tuple(self._places[x.identity] for x in use.inputs),
            len(self.operands) - 1 if use.operands else None,
            self.computation(use.parts) if use.parts else None,
        )

    def _identity(self, term: Term) -> Hashable:
        return term.summary.identity, *term[1:]

    def _by_scope(self, inputs: Sequence[Input]) -> tuple[tuple[int, ...], ...]:
        places = sorted({self._places[x.identity] for x in inputs})
        scopes = dict.fromkeys(self.inputs[i].scope for i in places)
        return tuple(tuple(i for i in places if self.inputs[i].scope == scope) for scope in scopes)


def value_types(recipes: Sequence[Recipe], arguments: Arguments) -> list[PyTree]:
    """The shapes and dtypes of the recipes' values, for the metrics that are made of them."""
    return [_value_type(Plan.of([recipe]), arguments) for recipe in recipes]


def _value_type(plan: Plan, arguments: Arguments) -> PyTree:
    def value(batch: Batch) -> PyTree:
        if not arguments.each_row_alone:
            return values_of(plan.computation, batch)[0]
        rows, _ = batch.rows()
        return jax.tree.map(lambda x: x[0], OnRows(plan.computation, rows).of_each_row()[0])

    batch = plan.inputs.batch_of(arguments.facts.data)
    batch = jax.tree.map(lambda x: abstract(x) if isinstance(x, AnyArray) else x, batch)
    with backends.platform(backends.CPU), jax.disable_jit(False):
        return jax.tree.map(abstract, jax.eval_shape(value, batch))


# --------------------------------------------------------------------------------------------------
# Plans are kept
# --------------------------------------------------------------------------------------------------


_STEPS_KEPT = 1024


class Plannable(Protocol):
    """A `Metric`, whose module imports this one."""

    def recipe(self, arguments: Arguments) -> Recipe: ...


@dataclass(eq=False)
class _Step:
    """A node of the tree in `plan_for`. It holds nothing until a plan has been made through it."""

    holds: Question | Plan | None = None


@functools.lru_cache(maxsize=_STEPS_KEPT)
def _step_after(previous: _Step | None, answer: Hashable) -> _Step:
    """The cache of this function is the tree's edges, so those least used are dropped first."""
    return _Step()


def plan_for(metrics: Collection[Plannable], data: CallData, key: Hashable | None = None) -> Plan:
    """The plan of these metrics for this data: one that was kept, or else a new one.

    Planning takes longer than a small call does. A plan follows from its metrics, and from the
    answers to the questions that their recipes asked of the data (see `Facts`). Which question
    comes next depends on the answers so far, so the kept plans are the leaves of a decision tree:

        type of y_true? -- int64 -- type of y_pred? -- int64 -- labels? -- (0, 1) ----- plan
                                                                       `-- (0, 1, 2) -- plan

    A call asks the questions of its own data, and plans anew only if it leaves the known paths.
    A key made of dtypes and shapes would miss the labels, and one that held every possible answer
    would search each column for what its metrics never ask.

    A `key` stands for metrics that are fixed, and spares describing them.
    """
    context = tuple(data.names), data.is_complete, data.learns_from_values, jax.enable_x64.value
    first = None
    if key is not None:
        first = _step_after(None, (key, context))
    elif (key := _key(metrics)) is not None:
        first, metrics = _first_step(metrics, key, context)
    if first and (kept := _kept_plan(first, data)):
        return kept

    facts = Facts(data)
    arguments = Arguments(facts, data.positional)
    plan = Plan.of([metric.recipe(arguments) for metric in metrics], facts.data_checks)
    if first:
        _keep(plan, first, facts)
    return plan


def _kept_plan(step: _Step, data: CallData) -> Plan | None:
    """Follow this data's answers down the tree, to a plan or to a step that holds nothing yet."""
    while isinstance(held := step.holds, tuple):
        function, args = held
        step = _step_after(step, function(data, *args))
    return held


def _keep(plan: Plan, step: _Step, facts: Facts) -> None:
    """Lay the path of the questions that were asked, unless the plan is good for one call only."""
    # A function that has read a tracer must not leave it behind in a kept trace.
    traces = (answer for _, answer in facts.asked if isinstance(answer, Trace))
    if plan.holds_arrays or is_traced([x.jaxpr.consts for x in traces]):
        return
    for question, answer in facts.asked:
        step.holds = question
        step = _step_after(step, answer)
    step.holds = plan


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
    """A slot for what `_first_step` returns, which is empty at first."""
    return []


def _key(metrics: Iterable[Plannable]) -> Hashable | None:
    """None for metrics that hold an array or a mutable object, which may be another next time."""
    try:
        return describe(list(metrics), unknown=by_identity)
    except UndescribableError:
        return None
