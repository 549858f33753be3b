"""Tell from the shapes of a metric's arguments which of their axes are observations."""

from collections.abc import Sequence

from jaxmetrics._src.inputs.arguments import Argument
from jaxmetrics._src.inputs.columns import common_length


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
