"""A metric's arguments while it is planned: their types and axes, but not their values."""

import math
import numbers
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import jax
import numpy as np
from jax.tree_util import PyTreeDef
from jaxtyping import Array, PyTree

from jaxmetrics._src.inputs.binding import Input
from jaxmetrics._src.inputs.call import Scope, Source, TableEntry
from jaxmetrics._src.inputs.columns import common_length, is_text
from jaxmetrics._src.inputs.facts import Facts, TypeOf
from jaxmetrics._src.inputs.pytrees import Nesting, Stacked, TreesOf
from jaxmetrics._src.inputs.readers import Reader, shared_axes
from jaxmetrics._src.inputs.slicers import Slicer, UnitIds


@dataclass(frozen=True)
class Argument:
    """One argument as its metric sees it: `(observations, *tail)`."""

    source: Source
    facts: Facts
    given_shape: tuple[int, ...]  # A plan must not depend on the number of rows in it.
    dtype: np.dtype
    on_host: bool
    scope: Scope
    axes: int = 1  # How many leading axes are laid end to end.
    depth: int = 1  # How many leading axes it shares with the scope.
    squeezed: bool = False  # A last axis of length 1 is dropped.
    missing_as_nan: bool = False
    in_parts: bool = False  # The metric will have a value for each slice or unit.
    in_named_units: bool = False  # The metric will be given the rows of one id at a time.
    in_unit: bool = False  # These two are as in `Arguments`.
    predicts_perfectly: bool = False

    @property
    def is_kept_by_unit(self) -> bool:
        """Whether an accumulator keeps its rows for a `mean_over`."""
        return self.in_named_units and not self.facts.data.is_complete

    @classmethod
    def of(cls, source: Source, facts: Facts) -> Self:
        """In its own shape, and in a scope of its own."""
        kind = facts.ask(TypeOf(source))
        return cls(
            source, facts, facts.data.column(source).shape, kind.dtype, kind.on_host, Scope(source)
        )

    @property
    def name(self) -> str:
        return self.source.name

    @property
    def shape(self) -> tuple[int, ...]:
        tail = () if self.squeezed else self.given_shape[self.axes :]
        return math.prod(self.given_shape[: self.axes]), *tail

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def read(
        self,
        function: Callable[..., PyTree],
        operands: tuple[float | Array, ...] = (),
        levels: int | None = None,
    ) -> Input:
        """The input that a reader makes of it. The other arguments are those of `Input`."""
        reader = Reader(
            function, self.name, self.axes, self.depth, self.squeezed, self.missing_as_nan
        )
        return Input(self.source, self.scope, reader, operands, levels)

    def by_row(self, scope: Scope) -> Self:
        """In its own shape, whatever positions the scope has."""
        depth = shared_axes(self.shape, self.facts.data.shape_of(scope))
        return replace(self, scope=scope, depth=depth)

    def by_observation(self, scope: Scope) -> Self:
        single = self.given_shape[scope.axes :] == (1,) and not scope.has_columns
        return replace(self, scope=scope, axes=scope.axes, depth=scope.ndim, squeezed=single)

    def with_nan(self) -> Self:
        """With NaN in place of the numbers that are missing."""
        if is_text(self) or not self.facts.ask(TypeOf(self.source)).has_missing:
            return self
        return replace(self, dtype=np.result_type(self.dtype, 1.0), missing_as_nan=True)


@dataclass(frozen=True)
class Arguments:
    """What a metric is to read. A wrapper such as `on` changes it for the metric inside."""

    facts: Facts
    sources: tuple[Source, ...]
    masks: tuple[Source, ...] = ()  # The metric's own, besides the call's.
    weights: tuple[Source, ...] = ()
    # The ids that the wrappers around the metric slice its data by, outermost first.
    sliced_by: tuple[Slicer, ...] = ()
    each_row_alone: bool = False  # The metric will be given one row at a time.
    in_unit: bool = False  # Its value will be that of one unit of a `mean_over`.
    # That `mean_over` asks what a perfect prediction would score. Only a metric that a prediction
    # can leave undefined need heed this.
    predicts_perfectly: bool = False
    # How the sources nest into a function's arguments, if any of those is a pytree.
    structure: PyTreeDef | None = None

    @cached_property
    def columns(self) -> list[Argument]:
        return [Argument.of(source, self.facts) for source in self.sources]

    def by_leaf(self) -> Self:
        """For a function of the caller's: with a source for each leaf of any pytrees."""
        trees = self._trees(sequences=True)
        if not any(trees):
            return self
        nested = tuple(
            jax.tree.unflatten(tree.structure, tree.sources(source)) if tree else source
            for source, tree in zip(self.sources, trees, strict=True)
        )
        leaves, structure = jax.tree.flatten(nested)
        return replace(self, sources=tuple(leaves), structure=structure)

    def stacked(self) -> tuple[Self, tuple[str, ...]]:
        """For a metric of values: with a column for each leaf of a pytree, and their paths."""
        (source,), (tree,) = self.sources, self._trees(sequences=False)
        if tree is None:
            return self, ()
        return replace(self, sources=(Stacked(source, tree.sources(source)),)), tree.paths

    def _trees(self, *, sequences: bool) -> tuple[Nesting | None, ...]:
        trees = self.facts.ask(TreesOf(self.sources, sequences))
        for source, tree in zip(self.sources, trees, strict=True):
            if tree and not tree.paths:
                raise ValueError(f"{source.name} holds no array. Pass one with a value per row.")
        return trees

    def selected(
        self, keys: Sequence[Hashable], sample_weight: Hashable | None, mask: Hashable | None
    ) -> Self:
        """The arguments of a metric that reads these entries of a table."""

        def entries(*keys: Hashable) -> tuple[Source, ...]:
            return tuple(TableEntry(key) for key in keys if key is not None)

        masks, weights = self.masks + entries(mask), self.weights + entries(sample_weight)
        return replace(self, sources=entries(*keys), masks=masks, weights=weights)

    def scope(self, axes: int = 1, has_columns: bool = False, ignore_index: object = None) -> Scope:
        common_length([self.facts.data.column(source) for source in self.sources])
        ignored = _checked_ignore_index(ignore_index)
        return Scope(self.sources[0], axes, has_columns, self.masks, self.weights, ignored)

    def by_observation(
        self, axes: int = 1, has_columns: bool = False, ignore_index: object = None
    ) -> list[Argument]:
        scope = self.scope(axes, has_columns, ignore_index)
        setting: dict[str, Any] = {
            "in_parts": bool(self.sliced_by) or self.each_row_alone,
            "in_named_units": any(isinstance(x, UnitIds) for x in self.sliced_by),
            "in_unit": self.in_unit,
            "predicts_perfectly": self.predicts_perfectly,
        }
        return [replace(x.by_observation(scope), **setting) for x in self.columns]


def _checked_ignore_index(given: Any) -> tuple[int, ...]:
    if given is None:
        return ()
    several = isinstance(given, list | tuple | range) or (
        isinstance(given, np.ndarray) and given.ndim == 1
    )
    labels = list(given) if several else [given]
    if not all(isinstance(x, numbers.Integral) and not isinstance(x, bool) for x in labels):
        raise ValueError(
            f"ignore_index must be one integer or a list of them, and static under jit; got "
            f"{given!r}."
        )
    return tuple(sorted(set(map(int, labels))))
