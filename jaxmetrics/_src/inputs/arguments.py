"""A metric's arguments while it is planned: their types and axes, but not their values.

A metric's `recipe` is given `Arguments`, finds which axes are observations, and so gets an
`Argument` for each column. That has a shape and a dtype to decide by, and `read` turns it into an
`Input` of the plan. For a language model:

    as given             labels (8, 128)    logits (8, 128, 50000)    class_axes gives 2
    by_observation(2)    labels (1024,)     logits (1024, 50000)

So a metric is written for flat observations, while a bootstrap still draws the 8 rows.

The rules for the axes follow the two classes. Last come the keywords that metrics share.
"""

import math
import numbers
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self, TypedDict

import jax
import numpy as np
from jax.tree_util import PyTreeDef
from jax.typing import ArrayLike
from jaxtyping import Array, PyTree

from jaxmetrics._src.core.programs import is_traced
from jaxmetrics._src.core.types import AnyArray, Data, Label, PerRow
from jaxmetrics._src.inputs.batch import Input
from jaxmetrics._src.inputs.call import (
    Facts,
    Nesting,
    Scope,
    Source,
    Stacked,
    TableEntry,
    trees_of,
    type_of,
)
from jaxmetrics._src.inputs.columns import common_length, is_text
from jaxmetrics._src.inputs.readers import Checks, Reader, shared_axes
from jaxmetrics._src.inputs.slicers import Slicer, UnitIds


@dataclass(frozen=True)
class Argument:
    """One argument as its metric sees it: `(observations, *tail)`. `read` makes it an `Input`."""

    source: Source  # Where a call's data holds it.
    facts: Facts  # For anything more that the metric must know of the data.
    given_shape: tuple[int, ...]  # A plan must not depend on the number of rows in it.
    dtype: np.dtype
    on_host: bool
    scope: Scope  # Which of its axes are observations, and which masks and weights apply.
    reader: Reader  # How it gets from `given_shape` to `shape`. `read` puts in the function.
    is_sliced: bool = False  # The metric will have a value for each slice or unit.
    in_named_units: bool = False  # The metric will be given the rows of one id at a time.
    in_unit: bool = False  # These two are as in `Arguments`.
    predicts_perfectly: bool = False

    @classmethod
    def of(cls, source: Source, facts: Facts) -> Self:
        """In the shape that it was given in, and in a scope by itself."""
        kind, shape = facts.ask(type_of, source), facts.data.column(source).shape
        reader = Reader(_unread, source.name)
        return cls(source, facts, shape, kind.dtype, kind.on_host, Scope(source), reader)

    @property
    def name(self) -> str:
        return self.source.name

    @property
    def shape(self) -> tuple[int, ...]:
        return math.prod(self.given_shape[: self.reader.axes]), *self.reader.tail(self.given_shape)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def is_kept_by_unit(self) -> bool:
        """Whether an accumulator keeps its rows for a `mean_over`."""
        return self.in_named_units and not self.facts.data.is_complete

    def read(
        self,
        function: Callable[..., PyTree],
        operands: tuple[float | Array, ...] = (),
        levels: int | None = None,
    ) -> Input:
        """The input that a reading function makes of it. The rest is as in `Input`."""
        reader = replace(self.reader, function=function)
        return Input(self.source, self.scope, reader, operands, levels)

    def by_row(self, scope: Scope) -> Self:
        """With a row for an observation, whatever positions the scope has."""
        depth = shared_axes(self.shape, self.facts.data.shape_of(scope))
        return replace(self, scope=scope, reader=replace(self.reader, depth=depth))

    def by_observation(self, scope: Scope) -> Self:
        """With the scope's rows and positions laid end to end."""
        single = self.given_shape[scope.axes :] == (1,) and not scope.has_columns
        reader = replace(self.reader, axes=scope.axes, depth=scope.ndim, squeezed=single)
        return replace(self, scope=scope, reader=reader)

    def squeezed(self) -> Self:
        """As `(observations,)`, if it is `(observations, 1)`."""
        return replace(self, reader=replace(self.reader, squeezed=self.shape[1:] == (1,)))

    def with_nan(self) -> Self:
        """With NaN in place of the numbers that are missing."""
        if is_text(self) or not self.facts.ask(type_of, self.source).has_missing:
            return self
        reader = replace(self.reader, missing_as_nan=True)
        return replace(self, dtype=np.result_type(self.dtype, 1.0), reader=reader)


def _unread(x: AnyArray, checks: Checks) -> AnyArray:
    return x


@dataclass(frozen=True)
class Arguments:
    """What a metric is to read. A wrapper such as `on` changes it for the metric inside."""

    facts: Facts
    sources: tuple[Source, ...]  # Of its data arguments, in order.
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
        """In the shapes that they were given in."""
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
        trees = self.facts.ask(trees_of, self.sources, sequences)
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
        """That of the first source, with the masks and weights that wrappers have added."""
        common_length([self.facts.data.column(source) for source in self.sources])
        ignored = _checked_ignore_index(ignore_index)
        return Scope(self.sources[0], axes, has_columns, self.masks, self.weights, ignored)

    def by_observation(
        self, axes: int = 1, has_columns: bool = False, ignore_index: object = None
    ) -> list[Argument]:
        """The columns in one scope, with their first `axes` axes laid end to end."""
        scope = self.scope(axes, has_columns, ignore_index)
        setting: dict[str, Any] = {
            "is_sliced": bool(self.sliced_by) or self.each_row_alone,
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


# --------------------------------------------------------------------------------------------------
# Which axes are observations
# --------------------------------------------------------------------------------------------------


def class_axes(y_true: Argument, y_pred: Argument, pooled: bool) -> int:
    """The axes of observations, where each has one label, and a score or one for each class."""
    common_length([x.facts.data.column(x.source) for x in (y_true, y_pred)])
    truth, scores = y_true.shape, y_pred.shape
    if len(truth) > 1 and truth[-1] == 1 and scores[:-1] != truth:
        truth = truth[:-1]
    if scores[:-1] == truth or (scores == truth and (pooled or len(truth) == 1)):
        return len(truth)
    shapes = f"{y_true.name} has shape {y_true.shape} and {y_pred.name} has shape {scores}."
    if scores == truth:
        raise ValueError(
            f"{shapes} That can mean three things. For one-hot truth pass y_true.argmax(-1); for "
            "several labels of each observation pass multilabel=True; if each entry is an "
            "observation of its own, such as a token or a pixel, pass pooled=True. For a truth of "
            "probabilities, log_loss and brier take soft_labels=True."
        )
    if (scores[0], *scores[2:]) == truth:
        raise ValueError(
            f"{shapes} The classes seem to come first, but must be on the last axis. "
            "Pass jnp.moveaxis(y_pred, 1, -1)."
        )
    raise ValueError(
        f"{shapes} Scores must have the shape of the labels, and then one axis of classes. "
        "Reshape them, or use jax.vmap over an axis of models."
    )


def soft_label_axes(y_true: Argument, y_pred: Argument, pooled: bool) -> int:
    """`class_axes`, where the truth may have a probability for each class, as the scores do."""
    if y_true.shape == y_pred.shape and not pooled:
        return max(y_true.ndim - 1, 1)
    if y_true.ndim == y_pred.ndim and y_true.shape[-1] != 1:
        return value_axes([y_true, y_pred], pooled)
    return class_axes(y_true, y_pred, pooled)


def value_axes(columns: Sequence[Argument], pooled: bool) -> int:
    """The axes of observations, where all arguments have one shape and its last axis is columns."""
    first = columns[0]
    shapes = [x.shape for x in columns]
    if len(set(shapes)) > 1 and (pooled or max(map(len, shapes)) == 2):
        shapes = [x[:-1] if len(x) > 1 and x[-1] == 1 else x for x in shapes]
    for column, shape in zip(columns, shapes, strict=True):
        if shape != shapes[0]:
            rows = f"{column.name} has {shape[0]} rows, but {first.name} has {shapes[0][0]}. "
            raise ValueError(
                f"{first.name} has shape {first.shape} and {column.name} has shape {column.shape}. "
                f"{rows if shape[0] != shapes[0][0] else ''}"
                "Nothing is broadcast: give them the same shape."
            )
    return len(shapes[0]) if pooled else max(len(shapes[0]) - 1, 1)


# --------------------------------------------------------------------------------------------------
# The keywords that families of metrics share
# --------------------------------------------------------------------------------------------------


GivenShares = float | Sequence[float] | np.ndarray | jax.Array


class RowOptions(TypedDict, total=False):
    """Of every metric."""

    sample_weight: PerRow | None
    mask: PerRow | None


class ValueOptions(RowOptions, total=False):
    """Of every metric whose observations may be the single entries of an array."""

    pooled: bool


class ScoreOptions(ValueOptions, total=False):
    """Of every metric of a classifier."""

    from_logits: bool
    pos_label: Label | None
    multilabel: bool
    labels: Data | None
    ignore_index: int | Sequence[int] | None


class DecisionOptions(ScoreOptions, total=False):
    """Of every metric of a classifier's decisions."""

    threshold: ArrayLike | None
    num_classes: int | None


FLAGS = ("from_logits", "multilabel", "pooled")  # False by default, where the others are None.


def flag(options: Mapping[str, object], name: str) -> bool:
    value = options.get(name, False)
    if not isinstance(value, bool | np.bool_):
        raise ValueError(f"{name} must be True or False, and static under jit; got {value!r}.")
    return bool(value)


def checked_shares(name: str, given: GivenShares) -> np.ndarray:
    """One number from 0 to 1, such as a target or a level, or a list that gives an entry each."""
    if is_traced(given):
        raise ValueError(f"{name} must be static under jit. For a curve, pass a NumPy array.")
    shares = np.asarray(given)
    numeric = shares.dtype.kind in "fiu" and shares.ndim <= 1 and shares.size
    if not (numeric and np.all((shares >= 0) & (shares <= 1))):
        raise ValueError(
            f"{name} must be a number from 0 to 1, or a list of them; got {given!r}. "
            f"For 90% pass {name}=0.9."
        )
    return shares if shares.dtype.kind == "f" else shares.astype(float)


def share_names(shares: np.ndarray) -> tuple[float, ...] | None:
    return tuple(float(f"{x:.6g}") for x in shares) if shares.ndim else None
