"""The derivatives of a metric's numbers by the weights of the observations.

Numbers that read different observations share one backward pass. Slices do so as they are. Columns
do once each is given weights of its own, on which no other column's value depends.
"""

import contextlib
import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Self, TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PyTree

from jaxmetrics._src.core.backends import varying_axes, varying_over
from jaxmetrics._src.core.limits import cells
from jaxmetrics._src.core.numerics import working_float
from jaxmetrics._src.engine.computation import ByTerm, Computation, Output
from jaxmetrics._src.engine.formulas import Formula, Statistics

Returned = TypeVar("Returned")


class Passes(NamedTuple):
    """A metric's flat numbers as `(slices, columns, each)`, and the backward passes that they take.

    Slices and columns share no observation, so one pass finds the derivatives of all of them.
    """

    slices: int
    columns: int
    each: int  # The numbers of one column of one slice, each of which takes a pass.

    @classmethod
    def of(cls, formula: Formula, value: PyTree) -> Self:
        slices, first = math.prod(formula.slice_shape), jax.tree.leaves(value)[0]
        columns = first.shape[len(formula.slice_shape)] if formula.by_column else 1
        return cls(slices, columns, cells(value) // (slices * columns))

    @property
    def is_scalar(self) -> bool:
        return self.slices == self.columns == self.each == 1


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class WeightGradients:
    """The backward pass of some numbers, ready to run."""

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
        own = {
            scope: weights[scope] for scope in {computation.terms[i].scope for i in output.terms}
        }
        if output.formula.by_column:
            own = {
                scope: jnp.broadcast_to(x.reshape(len(x), -1), (len(x), passes.columns))
                for scope, x in own.items()
            }

        def of_weights(own: dict[int, Array]) -> Array:
            changed = [own.get(scope, x) for scope, x in enumerate(weights)]
            statistics = computation.finish({i: prepared[i] for i in output.terms}, changed)
            return numbers([statistics[i] for i in output.terms]).reshape(passes)

        # Weights that the devices of a `shard_map` shared would get the sum of all their slopes.
        axes = varying_axes((weights, [prepared[i] for i in output.terms]))
        with _naming_the_cure():
            values, backward = jax.vjp(of_weights, varying_over(axes, own))
            if more := varying_axes(values) - axes:  # The caller's formula reads such an array.
                values, backward = jax.vjp(of_weights, varying_over(axes | more, own))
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

        return cls.of(
            estimate, computation, output, prepared, weights, Passes.of(output.formula, value)
        )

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
