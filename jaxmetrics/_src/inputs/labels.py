"""Readers of class labels."""

import functools
import zlib
from collections.abc import Callable
from typing import Any

import numpy as np

from jaxmetrics._src.core.numerics import along_rows, namespace, working_float
from jaxmetrics._src.core.types import AnyArray, HashablePartial, Label
from jaxmetrics._src.inputs.columns import is_floating, is_text
from jaxmetrics._src.inputs.readers import Checks, Negatives

_TRUTH_FIRST = "Labels come first and scores second: metric(y_true, y_pred)."
_NOT_SCORES = (
    f"{_TRUTH_FIRST} One floating column cannot score several classes: pass integer labels, or a "
    "column for each class."
)


def binary_labels(
    x: AnyArray, checks: Checks, *, pos_label: Label | None, assumed_column: int | None = None
) -> AnyArray:
    """1 for the positive class and 0 for the other.

    `assumed_column` is the one of two that was taken for its scores before any label was seen.
    """
    if is_text(x) != isinstance(pos_label, str):
        raise ValueError(
            f"{checks.name} holds {'strings' if is_text(x) else 'numbers'}, but pos_label is "
            f"{pos_label!r}. Set pos_label to the label of the positive class, or list the "
            "classes in labels."
        )
    positive: AnyArray
    codes: AnyArray
    if is_text(x):
        names, index = np.unique(x, return_inverse=True)
        hashes = np.array([zlib.crc32(name.encode()) for name in names], np.uint32)
        positive, codes = np.asarray(x == pos_label), hashes.view(np.int32)[index]
    else:
        x = _whole_numbers(x, checks)
        positive, codes = equals(x, 1 if pos_label is None else pos_label), x.astype(np.int32)
    if pos_label is None:
        checks.reject(
            ~(positive | (x == 0) | equals(x, -1)),
            "a label other than 0/1, -1/1 or False/True",
            "For another pair of labels pass pos_label. For more than two classes in JAX arrays "
            "or an accumulator pass labels, num_classes or a score for each class. Leave out "
            "padding with ignore_index= or mask=.",
        )
    elif assumed_column is not None:
        wide: Any = x if is_text(x) else checks.numbers(x)
        checks.reject(
            ~positive & ((wide > pos_label) if assumed_column else (wide < pos_label)),
            f"a label that contradicts taking score column {assumed_column} for {pos_label!r}",
            "Two score columns follow the sorted labels. Name them with labels.",
        )
    checks.negatives = Negatives(~positive, codes)
    return positive.astype(np.int32)


def class_numbers(x: AnyArray, checks: Checks, *, num_classes: int) -> AnyArray:
    cure = (
        f"Number the classes from 0 to {num_classes - 1} or list them in labels, and leave out "
        "padding such as -100 with ignore_index= or mask=."
    )
    if is_text(x):
        raise ValueError(f"{checks.name} holds strings. {cure}")
    x = _whole_numbers(x, checks, _NOT_SCORES)
    outside = (x < 0) | (x >= num_classes)
    checks.reject(outside, f"a label outside the {num_classes} classes", cure)
    return namespace(x).where(outside, 0, x).astype(np.int32)


def class_places(
    x: AnyArray,
    checks: Checks,
    table: AnyArray | None = None,
    *,
    classes: tuple[Label, ...],
    allow_others: bool,
) -> AnyArray:
    """Each label's place among `classes`. All other labels come after the last, if allowed.

    A JAX array comes with the `table` of `class_tables`.
    """
    if is_text(x) != isinstance(classes[0], str):
        raise ValueError(
            f"{checks.name} holds {'strings' if is_text(x) else 'numbers'}, but the classes are "
            f"{list(classes[:6])}. Give all labels the same type."
        )
    xp = namespace(x)
    x = x if is_text(x) else _whole_numbers(x, checks, _NOT_SCORES)
    known = sorted((label, i) for i, label in enumerate(classes) if _fits(x.dtype, label))
    places = xp.full(x.shape, len(classes), np.int32)
    if known:
        table = xp.asarray(
            [label for label, _ in known] if table is None else table,
            None if is_text(x) else x.dtype,
        )
        nearest = xp.minimum(xp.searchsorted(table, x), len(known) - 1)
        found = xp.asarray([i for _, i in known], np.int32)[nearest]
        places = xp.where(table[nearest] == x, found, places)
    if not allow_others:
        cure = "List every class in labels, and leave out padding with ignore_index= or mask=."
        checks.reject(places == len(classes), f"a label outside {list(classes[:6])}", cure)
    return places


def class_tables(reader: Callable[..., Any], x: AnyArray) -> tuple[np.ndarray, ...]:
    """The sorted `classes` of a reader that lists any, to go into a program as an operand.

    They may be ids from the caller's data, of which a program on disk must hold none.
    """
    classes = dict(reader.options).get("classes") if isinstance(reader, HashablePartial) else None
    if not isinstance(classes, tuple) or isinstance(classes[0], str):
        return ()
    dtype = working_float() if is_floating(x) else x.dtype if x.dtype.itemsize >= 4 else np.int32
    return (_sorted_classes(classes, np.dtype(dtype)),)


@functools.lru_cache(maxsize=64)
def _sorted_classes(classes: tuple[Label, ...], dtype: np.dtype) -> np.ndarray:
    return np.array(sorted(label for label in classes if _fits(dtype, label)), dtype)


def refusing_labels(
    x: AnyArray, checks: Checks, *operands: Any, reader: Callable[..., Any], pos_label: int
) -> Any:
    """Read scores, unless they are plainly labels of which the positive one is the smaller."""
    xp, wide = namespace(x), checks.numbers(x)
    counted = True if checks.counted is None else along_rows(checks.counted, x)
    wide = xp.where(counted, wide, pos_label)
    other = wide.max()
    two_labels = xp.all((wide == pos_label) | (wide == other)) & (other == xp.floor(other))
    backwards = two_labels & (other > pos_label) & xp.any(counted & (wide == pos_label))
    checks.reject(
        xp.broadcast_to(backwards, x.shape),
        f"only labels, which read as scores would rank pos_label={pos_label} last",
        "Pass scores of that class, or compare both arguments with it and drop pos_label.",
    )
    return reader(x, checks, *operands)


def _whole_numbers(x: AnyArray, checks: Checks, cure: str = _TRUTH_FIRST) -> AnyArray:
    """`x` in a dtype wide enough to compare with any class number."""
    if not is_floating(x):
        return x if x.dtype.itemsize >= 4 else x.astype(np.int32)
    xp, x = namespace(x), checks.numbers(x)
    checks.reject((x != xp.floor(x)) | xp.isinf(x), "a label that is no whole number", cure)
    return x


def equals(x: AnyArray, label: Label) -> AnyArray:
    xp = namespace(x)
    if not _fits(x.dtype, label):
        return xp.zeros_like(x, dtype=bool)
    return xp.equal(x, xp.asarray(label, x.dtype))


@functools.lru_cache(maxsize=256)  # NumPy takes longer to give a dtype's limits than to compare.
def _fits(dtype: np.dtype, label: Label) -> bool:
    """JAX would wrap a label that the dtype cannot hold, such as -1 against unsigned integers."""
    if dtype.kind == "b":
        return label in (0, 1)
    return dtype.kind not in "iu" or np.iinfo(dtype).min <= int(label) <= np.iinfo(dtype).max
