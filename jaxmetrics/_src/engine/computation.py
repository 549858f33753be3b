"""The engine: several metrics as one computation, in which each summary is computed once.

A `Computation` lists the distinct summaries of a call, its `terms`, and the formulas that read
them, its `outputs`. Metrics that need the same summary of the same columns share that term. Every
entry point drives the same few steps, of which all but `values` call each term's summary:

    a single call    prepare -> finish -> values
    a bootstrap      prepare -> for_replicates, and then for each chunk: replicates -> values
    the influence    prepare, and then the derivative of finish -> formula by the weights

A scope is a set of observations with their weights. Metrics that read different ones, such as
tokens and whole sequences, have different scopes.

Everything here runs inside a compiled program, which a `Computation` is the key of.
"""

import contextlib
import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal, NamedTuple, Self, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int, PyTree

from jaxmetrics._src.core.backends import varying_axes, varying_over
from jaxmetrics._src.core.limits import count_numbers
from jaxmetrics._src.core.loops import alike_together, each_apart
from jaxmetrics._src.core.numerics import flat, nan_unless, working_float
from jaxmetrics._src.core.slices import WHOLE
from jaxmetrics._src.core.types import Tree
from jaxmetrics._src.core.units import UnitCounts, Units
from jaxmetrics._src.engine.recipes import Formula, Stage, Statistics
from jaxmetrics._src.inputs.batch import Batch, Findings, Rows
from jaxmetrics._src.summaries.base import Summary


class Term(NamedTuple):
    """A summary, with the places of what it reads."""

    summary: Summary
    scope: int  # Whose weights it is given: a place in `Rows.weights`.
    inputs: tuple[int, ...] = ()  # Places in `Rows.values`.
    operands: int | None = None  # A place in `Rows.operands`, if it takes arrays that are not rows.
    inner: "Computation | None" = None  # Metrics that the summary evaluates for itself.


class Output(NamedTuple):
    """One metric."""

    formula: Formula
    terms: tuple[int, ...]  # The places of those whose statistics the formula takes, in its order.
    inputs: tuple[tuple[int, ...], ...]  # All that it depends on, scope by scope.

    def flat(self, value: PyTree) -> Float[Array, " outputs"]:
        """Its numbers in the order that every table has: slice by slice."""
        return flat(value, len(self.formula.slice_shape)).ravel()


# What each term has come to so far, by its place. A dict, since an accumulator sums some terms
# batch by batch and leaves the others to the end.
ByTerm: TypeAlias = dict[int, PyTree]
Step: TypeAlias = Literal[
    "prepare",
    "finish",
    "unweighted",
    "for_replicates",
    "replicates",
    "to_state",
    "merge",
    "from_state",
]


@dataclass(frozen=True)
class Computation:
    """What to compute, without any data. The methods take and give a `ByTerm`."""

    terms: tuple[Term, ...]  # The first are the total weights of the scopes, in their order.
    outputs: tuple[Output, ...]
    input_axes: tuple[int, ...]  # How many leading axes of each input are its observations.
    scope_axes: tuple[int, ...]  # The same of each scope's weights.
    stacks_alike: bool = False  # Equal summaries of different data are computed as one.

    def __hash__(self) -> int:
        return self._hash

    @cached_property
    def _hash(self) -> int:
        return hash((self.terms, self.outputs))

    @cached_property
    def opaque(self) -> bool:
        """Whether the caller's function sees the rows, which must then stay as they are."""
        return any(x.summary.opaque or (x.inner and x.inner.opaque) for x in self.terms)

    @property
    def slice_axes(self) -> tuple[int, ...]:
        """For each metric, how many of the first axes of its value are slices."""
        return tuple(len(x.formula.slice_shape) for x in self.outputs)

    def weights(self, rows: Rows) -> list[Array]:
        """Of each scope's observations."""
        return [_observations(*pair) for pair in zip(rows.weights, self.scope_axes, strict=True)]

    def prepare(
        self, rows: Rows, weights: Sequence[Array], terms: Iterable[int] | None = None
    ) -> ByTerm:
        """The work that is done once, however the weights change later: a sort, for example."""
        return self.apply("prepare", self._arguments(rows, weights, terms))

    def finish(self, prepared: ByTerm, weights: Sequence[Array]) -> ByTerm:
        """The statistics under these weights."""
        given = {i: (prepared[i], weights[x.scope]) for i, x in self._chosen(prepared)}
        return self.apply("finish", given)

    def statistics(
        self, rows: Rows, terms: Iterable[int] | None = None, *, weighted: bool = True
    ) -> ByTerm:
        """Both steps, under the rows' own weights. Unless `weighted`, those are only masks."""
        weights = self.weights(rows)
        if weighted:
            return self.finish(self.prepare(rows, weights, terms), weights)
        return self.apply("unweighted", self._arguments(rows, weights, terms))

    def for_replicates(self, prepared: ByTerm, units: Sequence[Units]) -> ByTerm:
        """Each summary's kernel: what was prepared, in the form that is quickest to resample."""
        given = {i: (prepared[i], units[x.scope]) for i, x in self._chosen(prepared)}
        return self.apply("for_replicates", given)

    def replicates(self, kernels: ByTerm, drawn: UnitCounts) -> ByTerm:
        """The statistics of a chunk of resamples, along a first axis."""
        return self.apply("replicates", {i: (kernel, drawn) for i, kernel in kernels.items()})

    def apply(self, method: Step, given: Mapping[int, tuple[PyTree, ...]]) -> ByTerm:
        """Call this method of each term's summary, with the arguments that are given for it."""
        each = alike_together if self.stacks_alike else each_apart
        items = [(self.terms[i].summary, arguments) for i, arguments in given.items()]
        results = each(lambda summary, arguments: getattr(summary, method)(*arguments), items)
        return dict(zip(given, results, strict=True))

    def validity(self, findings: Findings) -> list[Array]:
        """For each metric, False if it met a bad value. It is by column if its data has columns."""
        return [findings.verdict(output.inputs)[0] for output in self.outputs]

    def values(
        self, statistics: ByTerm, valid: Sequence[Array], stage: Stage = "value"
    ) -> list[PyTree]:
        """Of each metric: NaN where it is not `valid`, or has no data."""
        values = []
        for (formula, terms, _), sound in zip(self.outputs, valid, strict=True):
            of_metric = [statistics[i] for i in terms]
            if sound.ndim and (formula.slice_shape or not formula.by_column):
                sound = sound.all()
            # In a resample each slice sees to this for itself, in `Formula.strictly`.
            if not (stage == "replicate" and formula.slice_shape):
                sound &= formula.has_data(of_metric)
            values.append(nan_unless(sound, formula.value(of_metric, stage)))
        return values

    def flat_replicates(
        self, statistics: ByTerm, valid: Sequence[Array]
    ) -> Float[Array, "replicates outputs"]:
        """The numbers of all the metrics, end to end, from the statistics of many resamples."""

        def of_resample(statistics: ByTerm) -> Array:
            values = self.values(statistics, valid, "replicate")
            return jnp.concatenate(list(map(Output.flat, self.outputs, values)))

        return jax.vmap(of_resample)(statistics)

    def _chosen(self, places: Iterable[int] | None) -> list[tuple[int, Term]]:
        return [(i, self.terms[i]) for i in (range(len(self.terms)) if places is None else places)]

    def _arguments(
        self, rows: Rows, weights: Sequence[Array], places: Iterable[int] | None
    ) -> ByTerm:
        """Those of each term's `Summary.prepare`. A summary of slices wraps one of the whole."""
        terms = self._chosen(places)
        return {i: (weights[x.scope], WHOLE, *self._inputs(x, rows)) for i, x in terms}

    def _inputs(self, term: Term, rows: Rows) -> list[PyTree]:
        inputs = [_observations(rows.values[i], self.input_axes[i]) for i in term.inputs]
        operands = () if term.operands is None else rows.operands[term.operands]
        return [*inputs, *operands, *([OnRows(term.inner, rows)] if term.inner else [])]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class OnRows:
    """A computation with its rows, as `UnitMeans` is given it. Results are by metric."""

    computation: Computation = field(metadata={"static": True})
    rows: Rows

    def by_slice(self, *, weighted: bool) -> list[Float[Array, "units values"]]:
        """For metrics all of whose summaries are by slice."""
        values = jax.vmap(self._values)(self._statistics(self.rows, weighted))
        return [flat(x, leading=1) for x in values]

    def by_row(self) -> list[Float[Array, "units values"]]:
        return [flat(x, leading=1) for x in self.of_each_row()]

    def of_each_row(self) -> list[PyTree]:
        def of_row(values: PyTree, weights: PyTree, mask: Array) -> list[PyTree]:
            row = Rows(values, weights, mask, self.rows.operands).map(lambda x: x[None])
            return self._values(self._statistics(row))

        return jax.vmap(of_row)(self.rows.values, self.rows.weights, self.rows.mask)

    def _statistics(self, rows: Rows, weighted: bool = True) -> ByTerm:
        terms = sorted({i for output in self.computation.outputs for i in output.terms})
        return self.computation.statistics(rows, terms, weighted=weighted)

    def _values(self, statistics: ByTerm) -> list[PyTree]:
        return [
            formula.strictly([statistics[i] for i in terms], "value")
            for formula, terms, _ in self.computation.outputs
        ]


def _observations(tree: Tree, axes: int) -> Tree:
    return tree if axes == 1 else jax.tree.map(lambda x: lax.collapse(x, 0, axes), tree)


def values_of(computation: Computation, batch: Batch) -> list[PyTree]:
    """The program of a single call: each metric on all the rows."""
    rows, findings = batch.rows()
    statistics = computation.statistics(rows, weighted=batch.is_weighted)
    return computation.values(statistics, computation.validity(findings))


# --------------------------------------------------------------------------------------------------
# The derivatives of a metric's numbers by the weights of the observations.
#
# Numbers that read different observations share one backward pass. Slices do so as they are.
# Columns do once each is given weights of its own, on which no other column's value depends.
# --------------------------------------------------------------------------------------------------


Returned = TypeVar("Returned")


class Passes(NamedTuple):
    """A metric's flat numbers as `(slices, columns, each)`, and the backward passes that they take.

    Slices and columns share no observation, so one pass finds the derivatives of all of them.
    """

    slices: int  # 1 if the metric has none.
    columns: int  # 1 unless the metric goes by column.
    each: int  # The numbers of one column of one slice, each of which takes a pass.

    @classmethod
    def of(cls, formula: Formula, value: PyTree) -> Self:
        slices, first = math.prod(formula.slice_shape), jax.tree.leaves(value)[0]
        columns = first.shape[len(formula.slice_shape)] if formula.by_column else 1
        return cls(slices, columns, count_numbers(value) // (slices * columns))

    @property
    def is_scalar(self) -> bool:
        return self.slices == self.columns == self.each == 1


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class WeightGradients:
    """The backward pass of some numbers, ready to run."""

    # From a seed shaped as `passes` to the derivatives by each scope's weights.
    backward: Callable[[Array], tuple[dict[int, Array]]]
    passes: Passes = field(metadata={"static": True})
    # Those of a `shard_map` along which the numbers differ.
    axes: frozenset[Hashable] = field(metadata={"static": True})

    @classmethod
    def of(
        cls,
        numbers: Callable[[Statistics], Array],
        computation: Computation,
        output: Output,
        prepared: ByTerm,
        weights: Sequence[Array],
        passes: Passes,
    ) -> Self:
        """`numbers` makes them of the output's statistics."""
        scopes = {computation.terms[i].scope for i in output.terms}
        varied = {scope: weights[scope] for scope in scopes}
        if output.formula.by_column:
            varied = {
                scope: jnp.broadcast_to(x.reshape(len(x), -1), (len(x), passes.columns))
                for scope, x in varied.items()
            }

        def of_weights(varied: dict[int, Array]) -> Array:
            changed = [varied.get(scope, x) for scope, x in enumerate(weights)]
            statistics = computation.finish({i: prepared[i] for i in output.terms}, changed)
            return numbers([statistics[i] for i in output.terms]).reshape(passes)

        # Weights that the devices of a `shard_map` shared would get the sum of all their slopes.
        axes = varying_axes((weights, [prepared[i] for i in output.terms]))
        with _naming_the_cure():
            values, backward = jax.vjp(of_weights, varying_over(axes, varied))
            if more := varying_axes(values) - axes:  # The caller's formula reads such an array.
                values, backward = jax.vjp(of_weights, varying_over(axes | more, varied))
        return cls(backward, passes, varying_axes(values))

    @classmethod
    def of_estimate(
        cls,
        computation: Computation,
        output: Output,
        prepared: ByTerm,
        weights: Sequence[Array],
        value: PyTree,
    ) -> Self:
        def estimate(statistics: Statistics) -> Array:
            return output.flat(output.formula.value(statistics, "estimate"))

        passes = Passes.of(output.formula, value)
        return cls.of(estimate, computation, output, prepared, weights, passes)

    def of_pass(self, number: Int[Array, ""]) -> dict[int, Float[Array, "..."]]:
        """By scope, shaped as its weights, or by column if the metric goes by column."""
        chosen = jax.nn.one_hot(number, self.passes.each, dtype=working_float())
        seed = varying_over(self.axes, jnp.broadcast_to(chosen, self.passes))
        with _naming_the_cure():
            (by_scope,) = self.backward(seed)
        return by_scope


@contextlib.contextmanager
def _naming_the_cure() -> Iterator[None]:
    """The metric's value was traced already, so what fails here is its derivative."""
    try:
        yield
    except (ValueError, NotImplementedError) as error:
        raise ValueError(
            "JAX cannot differentiate this metric by the rows' weights, as with a while_loop or a "
            'callback in a function of yours. influence and the methods "expanded" and "bca" need '
            'that. Pass method="percentile", or give the function a derivative with jax.custom_jvp.'
        ) from error
