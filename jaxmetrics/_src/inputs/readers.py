"""Readers: functions that check one argument's values and encode them for a summary.

A reader is a function `(x, checks, *operands, **options)` that works row by row, written once
against the array API. Host data is read on the host, in its own precision, before it is narrowed
for the device. A JAX array is read inside the compiled program. So a reader does not raise at a
bad value, which it may not see and which may be masked. It marks it:

    def counts(x, checks):
        x = checks.numbers(x)
        checks.reject(x < 0, "a negative count", "Counts must be 0 or more.")
        return x

`Checks` and `Reader` come first, then the readers of labels, of real values and of sort keys. Those
of a classifier's scores are in `scores.py`, and `batch.py` applies them all.
"""

import functools
import itertools
import operator
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, PyTree, UInt32

from jaxmetrics._src.core.exporting import exportable
from jaxmetrics._src.core.limits import warn
from jaxmetrics._src.core.numerics import (
    Digits,
    DoubleFloat,
    along_rows,
    namespace,
    smallest_safe,
    working_float,
)
from jaxmetrics._src.core.types import AnyArray, HasDtype, HashablePartial, Label
from jaxmetrics._src.inputs.columns import is_floating, is_text

MISSING = "a missing value (NaN, None, NA or a masked entry)"
NO_LABEL, _TOP_LABEL = -(2**31), 2**31 - 1
DROP_MISSING = "Remove such rows, or leave them out with mask=."


class BadValueError(ValueError):
    """Its `args` are the finding and the cure, which a caller with other options replaces."""

    def __str__(self) -> str:
        return ". ".join(self.args)


class Fault(NamedTuple):
    """One check of a reader's. Its error reads "y_true has <cause>: row 3 is 7. <cure>"."""

    entries: AnyArray  # True where the check fails, which may be nowhere.
    cause: str
    cure: str
    # Whether an accumulator, which records only that some check failed, names it among the causes.
    # It leaves out the rare ones, and missing values, which it names once for all its arguments.
    likely: bool = True


class Negatives(NamedTuple):
    """The labels of a binary argument that are not the positive one. They must all be the same."""

    where: AnyArray  # True for an observation that is not positive.
    codes: AnyArray  # Each label as an int32: itself, or the hash of a string.

    def range(self, mask: AnyArray) -> tuple[Any, Any]:
        """The least and the greatest of them under a mask. With none, the least is the greater."""
        if isinstance(mask, np.ndarray) and not (self.where & self.codes.astype(bool)).any():
            # The usual case on the host: all of them are 0.
            has_any = (self.where & along_rows(mask, self.where)).any()
            return (0, 0) if has_any else (_TOP_LABEL, NO_LABEL)
        # By arithmetic, since NumPy's `where` stalls on labels that follow no pattern.
        counted = (self.where & along_rows(mask, self.where)).astype(np.int32)
        kept, others = self.codes * counted, 1 - counted
        return (kept + _TOP_LABEL * others).min(), (kept + NO_LABEL * others).max()


@dataclass
class Checks:
    """What a reader found wrong. The caller raises it on the host, and makes it NaN elsewhere."""

    name: str  # The column's.
    # Which observations count if not all, for a check of them together.
    counted: AnyArray | None = None
    allows_missing: bool = False  # The reader sets it, if a missing number is no fault.
    found_nan: bool = False  # The reader has looked for NaN itself, in a cheaper way.
    faults: list[Fault] = field(default_factory=list)
    negatives: Negatives | None = None  # A reader of binary labels sets it.

    def reject(self, entries: AnyArray, cause: str, cure: str, *, likely: bool = True) -> None:
        self.faults.append(Fault(entries, cause, cure, likely))

    def refuse_text(self, x: HasDtype) -> None:
        if is_text(x):
            raise ValueError(f"{self.name} holds strings, where numbers are needed. Convert it.")

    def numbers(self, x: AnyArray) -> AnyArray:
        """`x` widened for arithmetic."""
        self.refuse_text(x)
        if isinstance(x, np.ndarray):
            return x.astype(np.float64, copy=False)
        return x.astype(working_float())


@dataclass(frozen=True)
class Reader:
    """A reading function, and the shape in which it is given its column."""

    function: Callable[..., PyTree]
    name: str = field(compare=False)  # Only errors use it, so it makes no other program.
    axes: int = 1  # How many leading axes are laid end to end.
    depth: int = 1  # How many leading axes the column shares with its masks.
    squeezed: bool = False  # A last axis of length 1 is dropped.
    missing_as_nan: bool = False  # A missing number is handed to the function as NaN.
    # Ids keep their values where they are masked, so that every metric numbers them alike.
    zeroed_where_masked: bool = True

    def tail(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        """The shape of one observation, in a column of this shape."""
        return () if self.squeezed else shape[self.axes :]

    def apply(self, x: AnyArray, checks: Checks, operands: Sequence[object]) -> PyTree:
        """To `x` of shape `(observations, *tail)`."""
        # Bad values are reported through `checks`, so NumPy need not warn of them as well.
        with np.errstate(all="ignore"):
            value = self.function(x, checks, *operands)
            if is_floating(x) and not (checks.allows_missing or checks.found_nan):
                missing = Fault(namespace(x).isnan(x), MISSING, DROP_MISSING, likely=False)
                checks.faults.insert(0, missing)
        return value


def reduced(flags: AnyArray, ndim: int = 1) -> Any:
    """Whether any entry is set, along all axes after the first `ndim`."""
    return flags.any(axis=tuple(range(ndim, flags.ndim))) if flags.ndim > ndim else flags


def shared_axes(shape: Sequence[int], other: Sequence[int]) -> int:
    """How many leading axes two shapes have in common. That of the rows always counts."""
    same = map(operator.eq, shape[1:], other[1:])
    return 1 + len(list(itertools.takewhile(bool, same)))


# --------------------------------------------------------------------------------------------------
# Class labels
# --------------------------------------------------------------------------------------------------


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
        nearest_place = xp.asarray([i for _, i in known], np.int32)[nearest]
        places = xp.where(table[nearest] == x, nearest_place, places)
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


# --------------------------------------------------------------------------------------------------
# Real values, weights and masks
# --------------------------------------------------------------------------------------------------


_RESCALE = "Rescale it, or enable JAX's x64 mode."
_SAMPLE = 2048


def real_values(x: AnyArray, checks: Checks) -> DoubleFloat:
    """Finite values as `(rows, columns)`, in twice the working precision."""
    return all_digits(x, checks).pair


def all_digits(x: AnyArray, checks: Checks, *, scale_free: bool = False) -> Digits:
    """Finite values as `(rows, columns)`, exactly: as `high + low + rest` in the working precision.

    Each is what rounding took from those before it, so in float32 2**24 + 1 is (2**24, 1, 0).
    `scale_free` is for a metric that has no unit, to which tiny values matter as much as any.
    """
    xp, dtype = namespace(x), working_float()
    fits = is_floating(x) and x.dtype.itemsize <= dtype.itemsize
    wide = x.astype(dtype) if fits else checks.numbers(x)
    checks.reject(xp.isinf(wide), "an infinite value", "Remove such rows, or mask them.")
    high: Any = wide.astype(dtype, copy=False)
    zeros: Any = xp.zeros_like(high) if xp is jnp else np.zeros(x.shape, dtype)
    low = rest = zeros
    if x.dtype.kind in "iu" and x.dtype.itemsize >= 4:
        # Both parts of the integer convert exactly, which the whole may not.
        small = x & 0xFFF
        low = ((x - small).astype(wide.dtype) - high) + small.astype(wide.dtype)
    elif wide.dtype != dtype:
        low = wide - high
    if wide.dtype != dtype:
        checks.reject(xp.isinf(high), f"a value too large for {dtype}", _RESCALE, likely=False)
        rest = low - low.astype(dtype)
    if scale_free:
        _reject_underflow(x, checks)
    parts = (part.astype(dtype, copy=False).reshape(len(x), -1) for part in (high, low, rest))
    high, low, rest = parts
    return Digits(DoubleFloat(high, low), rest)


def _reject_underflow(x: AnyArray, checks: Checks) -> None:
    """Refuse a column so small that flushing to zero would change a result that has no unit."""
    if isinstance(x, np.ndarray):
        size = np.abs(x.astype(np.float64, copy=False))
        tiny = (np.fmax.reduce(size, axis=0) < smallest_safe()) & (size > 0)
        checks.reject(tiny, f"only values too small for {working_float()}", _RESCALE, likely=False)


def row_weights(x: AnyArray, checks: Checks) -> AnyArray:
    wide = checks.numbers(x)
    weights = wide.astype(working_float())
    checks.reject(wide < 0, "a negative weight", "Weights must be 0 or more.")
    # So that no total of weights, nor a small multiple of one, is infinite.
    largest = float(np.finfo(weights.dtype).max) / (8 * x.size)
    checks.reject(wide > largest, "a weight that is infinite or too large to add up", _RESCALE)
    _reject_underflow(x, checks)
    return weights


def row_mask(x: AnyArray, checks: Checks, *, ndim: int) -> AnyArray:
    """A mask with more than `ndim` axes keeps whatever it keeps a part of."""
    if x.dtype != bool:
        x = checks.numbers(x)
        cure = "A mask is True for the rows that count; pass weights as sample_weight."
        checks.reject((x != 0) & (x != 1), "a value other than 0 or 1", cure)
        x = x != 0
    return reduced(x, ndim)


def other_than(x: AnyArray, checks: Checks, *, labels: tuple[int, ...], ndim: int) -> AnyArray:
    checks.refuse_text(x)
    checks.allows_missing = True  # Whether it matters is for the reader of the labels to say.
    return reduced(~functools.reduce(operator.or_, (equals(x, label) for label in labels)), ndim)


def as_given(x: AnyArray, checks: Checks, *, allows_missing: bool) -> AnyArray:
    """For the caller's own JAX code, which gets host data in JAX's default precision."""
    checks.refuse_text(x)
    checks.allows_missing = allows_missing
    narrow = jax.dtypes.canonicalize_dtype(x.dtype)
    if isinstance(x, np.ndarray) and narrow != x.dtype:
        narrowed = x.astype(narrow)
        lost = np.isinf(narrowed) & ~np.isinf(x) if is_floating(x) else narrowed != x
        checks.reject(
            lost, f"a value too large for {narrow}", "Enable JAX's x64 mode.", likely=False
        )
        if is_floating(x) and merges_values(x if checks.counted is None else x[checks.counted]):
            warn(
                f"{checks.name} has many values that differ in float64 but not in float32, which "
                "is what your function is given. Enable JAX's x64 mode, or use python_metric."
            )
    return x.astype(widened(x.dtype)) if x.dtype.itemsize < 4 else x


def widened(dtype: np.dtype) -> np.dtype:
    """The caller's code is given float32 at least, since a sum of narrower floats drifts."""
    narrow = dtype.itemsize < 4 and jnp.issubdtype(dtype, jnp.floating)
    return np.dtype(np.float32) if narrow else dtype


def merges_values(x: np.ndarray) -> bool:
    """Whether float32 ties a share of the pairs that would show in a rank metric's third digit."""
    x = x.ravel()
    sample = x[:: len(x) // _SAMPLE + 1]

    def tied_pairs(values: np.ndarray) -> int:
        return int(np.sum(np.unique(values, return_counts=True)[1] ** 2))

    return tied_pairs(sample.astype(np.float32)) - tied_pairs(sample) > 1e-3 * len(sample) ** 2


def as_bytes(x: AnyArray, checks: Checks) -> AnyArray:
    """Host data of any dtype, in a form that passes through a program unchanged."""
    checks.allows_missing = True
    if not isinstance(x, np.ndarray):
        return x
    return np.ascontiguousarray(x)[..., None].view(np.uint8)


# --------------------------------------------------------------------------------------------------
# Sort keys
# --------------------------------------------------------------------------------------------------


TOP_BIT = np.uint32(1 << 31)


class Ranked(NamedTuple):
    """Values of which only the order matters. A summary is given their `SortKeys`."""

    values: AnyArray


@exportable
@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class SortKeys:
    """Unsigned words that order as the values they were made from.

    Being bits, they keep float64 scores apart with x64 off, and denormals on any device. A reader
    asks for them by returning `Ranked` values. Which keys those become depends on what they will be
    compared with, which the reader does not know: see `with_sort_keys`.
    """

    words: AnyArray  # uint32 of shape (rows, *columns, words), the most significant first.
    presorted: bool = field(default=False, metadata={"static": True})  # The rows are in order.


def ranked(x: AnyArray, checks: Checks) -> Ranked:
    return Ranked(x)


def with_sort_keys(value: PyTree, checks: Checks, *, streaming: bool) -> PyTree:
    """Turn every `Ranked` in a reader's result into keys."""

    def encode(node: PyTree) -> PyTree:
        if not isinstance(node, Ranked):
            return node
        checks.refuse_text(node.values)
        return float64_keys(node.values, checks) if streaming else _shortest_keys(node.values)

    return jax.tree.map(encode, value, is_leaf=lambda node: isinstance(node, Ranked))


def _shortest_keys(x: AnyArray) -> SortKeys:
    """Keys that compare within one array. Wide host values become ranks, which sort in one pass."""
    if isinstance(x, np.ndarray) and x.dtype.itemsize > 4 and x.size < 2**32:
        x = np.unique(x, return_inverse=True)[1].astype(np.uint32).reshape(x.shape)
    return dtype_keys(x)


def dtype_keys(x: AnyArray) -> SortKeys:
    """Keys that compare among arrays of this dtype.

    The bits of positive floats already order as their values do, and those of negative ones the
    other way. So a positive float gets its top bit set, and a negative one has all its bits flipped
    (Herf, "Radix Tricks", 2001). A signed integer has only its top bit flipped.

        value    -1.0        0.0         1.0
        bits     BF800000    00000000    3F800000
        key      407FFFFF    80000000    BF800000
    """
    xp = namespace(x)
    kind = "float" if is_floating(x) else "uint" if x.dtype.kind == "u" else "int"
    x = x.astype(f"{kind}{64 if x.dtype.itemsize > 4 else 32}")
    if x.dtype.itemsize == 4:
        words = [x.view(np.uint32)]
    else:
        bits = x.view(np.uint64)
        words = [(bits >> 32).astype(np.uint32), bits.astype(np.uint32)]
    first, *rest = words
    if kind == "float":
        # Sign and magnitude become an offset, and -0.0 counts as 0.0.
        negative = (first > TOP_BIT) | ((first == TOP_BIT) & (rest[0] != 0 if rest else False))
        words = [xp.where(negative, ~first, first | TOP_BIT)]
        words += [xp.where(negative, ~word, word) for word in rest]
    elif kind == "int":
        words = [first ^ TOP_BIT, *rest]
    return SortKeys(xp.stack(words, axis=-1))


def float64_keys(x: AnyArray, checks: Checks) -> SortKeys:
    """Keys that compare across batches, which may be float64 in one and integers in the next."""
    if not isinstance(x, np.ndarray) and x.dtype.itemsize <= 4:
        return SortKeys(_widened_by_bits(x))
    wide = checks.numbers(x)
    if not is_floating(x):
        checks.reject(
            namespace(x).abs(wide) >= 2.0**53,
            "an integer of 2**53 or more, which an accumulator cannot rank exactly",
            "Subtract the same offset from every batch.",
        )
    return dtype_keys(wide)


def _widened_by_bits(x: Array) -> UInt32[Array, "rows *columns 2"]:
    """`dtype_keys(x.astype(float64))` with x64 off, and with no denormal flushed to zero."""
    # Each value is ±digits * 2**power.
    if is_floating(x):
        bits = x.astype(jnp.float32).view(jnp.uint32)
        negative, field = bits > TOP_BIT, (bits >> 23) & 0xFF
        digits = (bits & 0x7FFFFF) | (jnp.minimum(field, 1) << 23)
        # The power of an infinity is such that its exponent below has all bits set.
        power = jnp.where(field == 0xFF, 1001, jnp.maximum(field, 1).astype(jnp.int32) - 150)
    else:
        x = x.astype(jnp.uint32 if x.dtype.kind == "u" else jnp.int32)
        negative, digits, power = x < 0, jnp.abs(x).astype(jnp.uint32), jnp.zeros_like(x)
    zeros = lax.clz(digits)
    fraction = digits << zeros << 1
    exponent = power.astype(jnp.uint32) + (1023 + 31) - zeros
    high = jnp.where(digits == 0, 0, (exponent << 20) | (fraction >> 12))
    words = jnp.stack([high | TOP_BIT, fraction << 20], axis=-1)
    return jnp.where(negative[..., None], ~words, words)
