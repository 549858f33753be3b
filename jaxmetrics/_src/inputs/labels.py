"""Readers of class labels."""

import zlib

import numpy as np

from jaxmetrics._src.core.numerics import namespace
from jaxmetrics._src.core.types import AnyArray, Label
from jaxmetrics._src.inputs.columns import is_floating, is_text
from jaxmetrics._src.inputs.readers import Checks, Negatives

_TRUTH_FIRST = "Labels come first and scores second: metric(y_true, y_pred)."


def binary_labels(x: AnyArray, checks: Checks, *, pos_label: Label | None) -> AnyArray:
    """1 for the positive class and 0 for the other."""
    if is_text(x) != isinstance(pos_label, str):
        raise ValueError(
            f"{checks.name} holds {'strings' if is_text(x) else 'numbers'}, but pos_label is "
            f"{pos_label!r}. Set pos_label to the label of the positive class; more than two "
            "classes must be numbered from 0."
        )
    positive: AnyArray
    codes: AnyArray
    if is_text(x):
        names, index = np.unique(x, return_inverse=True)
        hashes = np.array([zlib.crc32(name.encode()) for name in names], np.uint32)
        positive, codes = np.asarray(x == pos_label), hashes.view(np.int32)[index]
    else:
        x = _whole_numbers(x, checks)
        positive, codes = _equals(x, 1 if pos_label is None else pos_label), x.astype(np.int32)
    if pos_label is None:
        checks.reject(
            ~(positive | (x == 0) | _equals(x, -1)),
            "a label other than 0/1, -1/1 or False/True",
            "For another pair of labels pass pos_label. For more than two classes pass "
            "(rows, classes) scores, or integer predictions with num_classes.",
        )
    checks.negatives = Negatives(~positive, codes)
    return positive.astype(np.int32)


def class_labels(x: AnyArray, checks: Checks, *, num_classes: int) -> AnyArray:
    cure = f"Number the classes from 0 to {num_classes - 1}, and leave out padding with mask=."
    if is_text(x):
        raise ValueError(f"{checks.name} holds strings. {cure}")
    x = _whole_numbers(x, checks)
    outside = (x < 0) | (x >= num_classes)
    checks.reject(outside, f"a label outside the {num_classes} classes", cure)
    return namespace(x).where(outside, 0, x).astype(np.int32)


def _whole_numbers(x: AnyArray, checks: Checks) -> AnyArray:
    """`x` in a dtype wide enough to compare with any class number."""
    if not is_floating(x):
        return x if x.dtype.itemsize >= 4 else x.astype(np.int32)
    xp, x = namespace(x), checks.numbers(x)
    checks.reject((x != xp.floor(x)) | xp.isinf(x), "a label that is no whole number", _TRUTH_FIRST)
    return x


def _equals(x: AnyArray, label: Label) -> AnyArray:
    # JAX would wrap a label that the dtype cannot hold, such as -1 against unsigned integers.
    if not is_floating(x) and not np.iinfo(x.dtype).min <= int(label) <= np.iinfo(x.dtype).max:
        return namespace(x).zeros_like(x, dtype=bool)
    return namespace(x).equal(x, label)
