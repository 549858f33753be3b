"""Which axes of a metric's data are observations, and which of those count.

The first axis is always the row, which is what a bootstrap draws. Further axes of the truth are
positions in the row, such as tokens, and a metric sees them all as one long axis of observations.
A last axis of labels or outputs makes columns, and one column of one observation is a cell.
"""

import functools
import itertools
import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

from jaxmetrics._src.inputs.columns import Column, common_length


@dataclass(frozen=True, eq=False)
class Scope:
    """The observations of a metric, and the masks and weights that it has besides the call's."""

    truth: Column
    axes: int = 1  # How many leading axes of the truth are the row and its positions.
    has_columns: bool = False
    masks: tuple[Column, ...] = ()
    weights: tuple[Column, ...] = ()
    ignore_index: int | None = None

    @functools.cached_property
    def shape(self) -> tuple[int, ...]:
        """A mask or weights may have any leading part of it."""
        return self.truth.shape[: self.axes + self.has_columns]

    @functools.cached_property
    def identity(self) -> Hashable:
        names = (tuple(x.name for x in own) for own in (self.masks, self.weights))
        return self.truth.name, self.axes, self.has_columns, self.ignore_index, *names

    def fitted(self, column: Column, *, longer: bool = False) -> Column:
        """A mask or weights, checked. With `longer` it may go on past the scope's last axis."""
        common_length([self.truth, column])
        if column.ndim > 1 and column.shape != self.shape[: column.ndim]:
            column = column.squeezed(column.ndim)
        depth = min(column.ndim, len(self.shape)) if longer else column.ndim
        if column.shape[:depth] != self.shape[:depth]:
            each = "one value per row" if len(self.shape) == 1 else "a leading part of that shape"
            raise ValueError(
                f"{column.name} has shape {column.shape}, but this metric sees {self.truth.name} "
                f"as observations of shape {self.shape}. Pass {each}."
            )
        return column


@dataclass(frozen=True)
class Observed(Column):
    """An argument as its metric sees it: `(observations, *tail)`. The values keep their shape."""

    scope: Scope = field(kw_only=True)
    axes: int = field(kw_only=True)  # How many leading axes of the values are laid end to end.
    tail: tuple[int, ...] = field(kw_only=True)
    depth: int = field(kw_only=True)  # How many leading axes the values share with the scope.
    call: Any = field(default=None, kw_only=True)  # The `Arguments` that it is one of.

    @classmethod
    def by_row(cls, column: Column, scope: Scope, call: Any = None) -> "Observed":
        """In its own shape, whatever positions the scope has."""
        pairs = zip(column.shape[1:], scope.shape[1:], strict=False)
        depth = 1 + len(list(itertools.takewhile(lambda pair: pair[0] == pair[1], pairs)))
        given = column.name, column.values, column.missing
        return cls(*given, scope=scope, axes=1, tail=column.shape[1:], depth=depth, call=call)

    @classmethod
    def by_observation(
        cls, column: Column, scope: Scope, call: Any = None, *, keep_single: bool = False
    ) -> "Observed":
        tail = column.shape[scope.axes :]
        tail = () if tail == (1,) and not keep_single else tail
        given, depth = (column.name, column.values, column.missing), len(scope.shape)
        return cls(*given, scope=scope, axes=scope.axes, tail=tail, depth=depth, call=call)

    @property
    def shape(self) -> tuple[int, ...]:
        return math.prod(self.values.shape[: self.axes]), *self.tail

    @property
    def ndim(self) -> int:
        return 1 + len(self.tail)


def class_axes(y_true: Column, y_pred: Column, pooled: bool) -> int:
    """The axes of observations, where each has one label, and a score or one for each class."""
    common_length([y_true, y_pred])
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
            "observation of its own, such as a token or a pixel, pass pooled=True."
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


def value_axes(columns: Sequence[Column], pooled: bool) -> int:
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


def scope_of(column: Column) -> Scope:
    return column.scope if isinstance(column, Observed) else Scope(column)
