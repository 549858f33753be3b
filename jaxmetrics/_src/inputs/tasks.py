"""Decide the task from shapes, dtypes and options, never from values."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, TypedDict

import numpy as np
from jax.typing import ArrayLike

from jaxmetrics._src.core.compiling import bind
from jaxmetrics._src.core.limits import MAX_CLASSES, check_choice, check_count, check_number
from jaxmetrics._src.core.types import Average, Label, PerRow
from jaxmetrics._src.inputs import labels, scores
from jaxmetrics._src.inputs.columns import Column, is_floating, is_text
from jaxmetrics._src.inputs.readers import InputSpec


class RowOptions(TypedDict, total=False):
    """The keywords of every metric."""

    sample_weight: PerRow | None
    mask: PerRow | None


class ScoreOptions(RowOptions, total=False):
    """The keywords of every metric of a classifier."""

    from_logits: bool
    pos_label: Label | None
    multilabel: bool


class DecisionOptions(ScoreOptions, total=False):
    """The keywords of every metric of a classifier's decisions."""

    threshold: ArrayLike | None
    num_classes: int | None


@dataclass(frozen=True)
class Task:
    """A classification task, and how to read its two arguments."""

    y_true: Column
    y_pred: Column
    kind: Literal["binary", "multiclass", "multilabel"]
    size: int  # Classes, or labels if multilabel.
    layout: scores.ScoreLayout
    from_logits: bool
    pos_label: Label | None
    threshold: Any

    def truth(self) -> InputSpec:
        return self._labels(self.y_true)

    def scores(self, reader: Callable[..., Any], **options: Any) -> InputSpec:
        bound = bind(reader, layout=self.layout, from_logits=self.from_logits, **options)
        return InputSpec(self.y_pred, bound)

    def decisions(self) -> InputSpec:
        y_pred, threshold = self.y_pred, self.threshold
        if self.layout == "each" and not is_floating(y_pred.values):
            if threshold is not None or self.from_logits:
                raise ValueError(
                    f"{y_pred.name} has dtype {y_pred.values.dtype}, so it is read as labels, to "
                    "which threshold and from_logits do not apply. If it holds scores, cast it to "
                    "a float dtype."
                )
            return self._labels(y_pred)
        if threshold is not None:
            if self.kind == "multiclass":
                raise ValueError("threshold does not apply to a multiclass task. Leave it out.")
            reader = self.scores(scores.above_threshold).reader
            return InputSpec(y_pred, reader, (check_number("threshold", threshold),), self._levels)
        if self.layout == "each":
            reader = bind(scores.likelier_than_not, from_logits=self.from_logits)
        else:
            reader = bind(scores.top_class)
        return InputSpec(y_pred, reader, levels=self._levels)

    def _labels(self, column: Column) -> InputSpec:
        if self.kind == "multiclass":
            reader = bind(labels.class_labels, num_classes=self.size)
        else:
            reader = bind(labels.binary_labels, pos_label=self.pos_label)
        return InputSpec(column, reader, levels=self._levels)

    def average(self, average: Average) -> Average:
        """Check `average` against the task, and resolve `"auto"`."""
        own = {"binary": ["binary"], "multiclass": [], "multilabel": ["samples"]}[self.kind]
        choices = ["auto", *own, "micro", "macro", "weighted", None]
        check_choice(f"average, for a {self.kind} task,", average, choices)
        if average == "auto":
            return "binary" if self.kind == "binary" else "macro"
        return average

    @property
    def _levels(self) -> int | None:
        return None if self.kind == "multilabel" else self.size


def classification_task(
    y_true: Column, y_pred: Column, options: DecisionOptions | ScoreOptions
) -> Task:
    from_logits, multilabel = options.get("from_logits", False), options.get("multilabel", False)
    pos_label, num_classes = options.get("pos_label"), options.get("num_classes")
    for name, flag in (("from_logits", from_logits), ("multilabel", multilabel)):
        if not isinstance(flag, bool | np.bool_):
            raise ValueError(f"{name} must be True or False, and static under jit; got {flag!r}.")
    pos_label = _checked_pos_label(pos_label)
    _check_classification_shapes(y_true, y_pred, multilabel)
    if num_classes is not None:
        num_classes = check_count("num_classes", num_classes, least=2, most=MAX_CLASSES)
    size = y_pred.shape[1] if y_pred.ndim == 2 else num_classes or 2
    check_count("The number of columns of y_pred", size, most=MAX_CLASSES)
    if num_classes not in (None, size):
        raise ValueError(f"num_classes is {num_classes}, but y_pred has {size} columns. Drop it.")

    def task(kind: Any, layout: scores.ScoreLayout) -> Task:
        threshold = options.get("threshold")
        return Task(y_true, y_pred, kind, size, layout, bool(from_logits), pos_label, threshold)

    if multilabel:
        return task("multilabel", "each")
    if size == 2:
        return task("binary", "each" if y_pred.ndim == 1 else "pair")
    if pos_label is not None:
        raise ValueError(
            f"pos_label does not apply to {size} classes. Pass average=None for one value each."
        )
    if y_pred.ndim == 1 and is_floating(y_pred.values) and y_pred.values.size:
        raise ValueError(
            f"y_pred is one floating column, which is read as binary scores, but num_classes is "
            f"{size}. Pass integer labels, or (rows, {size}) scores."
        )
    return task("multiclass", "each" if y_pred.ndim == 1 else "classes")


def check_same_shape(y_true: Column, y_pred: Column) -> None:
    if y_true.shape != y_pred.shape:
        raise ValueError(
            f"y_true has shape {y_true.shape} and y_pred has shape {y_pred.shape}. "
            "Nothing is broadcast: give them the same shape."
        )


def _check_classification_shapes(y_true: Column, y_pred: Column, multilabel: bool) -> None:
    if multilabel:
        check_same_shape(y_true, y_pred)
        if y_true.ndim == 1:
            raise ValueError("multilabel=True needs two (rows, labels) arrays. For one, drop it.")
    elif y_true.ndim == 2:
        raise ValueError(
            f"y_true has shape {y_true.shape}, but must hold one label per row. For one-hot truth "
            "pass y_true.argmax(-1); for several labels per row pass multilabel=True."
        )
    elif y_pred.ndim == 2 and is_text(y_pred.values):
        raise ValueError("y_pred holds strings in several columns. Pass one label per row.")


def _checked_pos_label(pos_label: Any) -> Label | None:
    if isinstance(pos_label, np.generic):
        pos_label = pos_label.item()
    if isinstance(pos_label, str | None):
        return pos_label
    if isinstance(pos_label, int | float) and float(pos_label).is_integer():
        return int(pos_label)
    raise ValueError(
        f"pos_label must be a whole number, a boolean or a string, and static under jit; "
        f"got {pos_label!r}."
    )
