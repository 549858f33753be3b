"""Readers of a classifier's scores: as decisions, as a ranking, or as probabilities.

`layout` says what a row holds: `"each"` has one positive-class score per entry (binary or
multilabel), `"pair"` has a column for each of two classes with the positive one second,
`"reversed pair"` has the positive one first, and `"classes"` has a column for each of more.
"""

from typing import Literal, NamedTuple, TypeAlias

import numpy as np
from jaxtyping import Array

from jaxmetrics._src.core.exporting import exportable
from jaxmetrics._src.core.numerics import namespace, working_float
from jaxmetrics._src.core.types import AnyArray, HasDtype
from jaxmetrics._src.inputs.columns import is_floating
from jaxmetrics._src.inputs.readers import (
    DROP_MISSING,
    MISSING,
    Checks,
    Ranked,
    SortKeys,
    dtype_keys,
    merges_values,
)

ScoreLayout: TypeAlias = Literal["each", "pair", "reversed pair", "classes"]

_EPSILON = float(np.finfo(np.float64).eps)
# Loose enough for a softmax that was rounded to bfloat16.
SUM_TOLERANCE = 0.02
_RUN = 256  # A vocabulary is summed in runs of this length, so that the sum does not drift.
_UNDECIDED = "infinite logits that tie for the lead", "Their softmax is undefined."


@exportable
class LogSoftmax(NamedTuple):
    """`(logits - top) - rest`, left undone, since a loss reads only one logit of a row."""

    logits: AnyArray
    top: AnyArray  # The greatest of each row.
    rest: AnyArray  # log(1 + the sum of exp(logit - top) over the row's other classes).


def top_class(x: AnyArray, checks: Checks, *, reverse: bool = False) -> AnyArray:
    place, _ = _leader(x, checks)
    return 1 - place if reverse else place


def log_softmax(x: AnyArray, checks: Checks) -> LogSoftmax:
    xp, (place, top) = namespace(x), _leader(x, checks)
    is_top = _is_at(place, x)
    # The leader's own 1 is left out of the sum, or a confident row's loss would round to 0.
    rivals = xp.where(is_top, -np.inf, checks.numbers(x))
    run = min(x.shape[1], _RUN)
    rivals = xp.pad(rivals, [(0, 0), (0, -x.shape[1] % run)], constant_values=-np.inf)
    runs = rivals.reshape(len(x), -1, run)
    others = xp.exp(runs - top[:, None, None]).sum(axis=2).sum(axis=1)
    checks.reject(xp.isnan(others), *_UNDECIDED)
    if xp is np:  # Subtracted before it is narrowed.
        x, top = np.where(is_top, 0, x - top[:, None]), np.zeros_like(top)
    return LogSoftmax(x, top, xp.log1p(others))


def less_top(logits: AnyArray, top: AnyArray) -> AnyArray:
    """`logits - top`, where an infinite leader is level with itself."""
    xp = namespace(logits)
    return xp.where(xp.isinf(top) & (logits == top), 0, logits - top)


def _leader(x: AnyArray, checks: Checks) -> tuple[AnyArray, AnyArray]:
    """Where each row's highest score is, and that score. It is NaN if any of the row's is."""
    checks.refuse_text(x)
    xp, place = namespace(x), x.argmax(axis=1).astype(np.int32)
    top = checks.numbers(xp.take_along_axis(x, place[:, None], axis=1)[:, 0])
    checks.reject(xp.isnan(top), MISSING, DROP_MISSING, likely=False)
    checks.found_nan = True
    return place, top


def _is_at(place: AnyArray, x: AnyArray) -> AnyArray:
    return namespace(x).arange(x.shape[1], dtype=place.dtype)[None] == place[:, None]


def likelier_than_not(x: AnyArray, checks: Checks, *, from_logits: bool) -> AnyArray:
    if from_logits:
        return (checks.numbers(x) > 0).astype(np.int32)
    return (_probabilities(x, checks, "each") > 0.5).astype(np.int32)


def above_threshold(
    x: AnyArray, checks: Checks, *thresholds: float | Array, layout: ScoreLayout, from_logits: bool
) -> AnyArray:
    """There is one threshold, or one for each label."""
    xp, score = namespace(x), ranking_scores(x, checks, layout=layout, from_logits=from_logits)
    # As in `x > 0.3`, the threshold is rounded to the scores' precision, so float32(0.3) ties.
    dtype = compared_in(x)
    threshold = xp.asarray(thresholds).astype(dtype).reshape(*[1] * (score.ndim - 1), -1)
    undefined = xp.broadcast_to(xp.isnan(threshold), score.shape)
    checks.reject(undefined, "been compared with threshold=nan", "Pass a number.", likely=False)
    return (score.astype(dtype) > threshold).astype(np.int32)


def compared_in(x: HasDtype) -> type[np.floating]:
    """The precision in which scores meet a threshold."""
    return np.float64 if x.dtype.itemsize > 4 else np.float32


def least_rejecting_thresholds(
    x: AnyArray, checks: Checks, *, layout: ScoreLayout, from_logits: bool
) -> AnyArray:
    """The scores as `above_threshold` sees them, rounded up to numbers that a result can hold."""
    checks.refuse_text(x)
    scores = ranking_scores(x, checks, layout=layout, from_logits=from_logits)
    scores = scores.astype(compared_in(x))
    narrow = scores.astype(working_float())
    if not isinstance(x, np.ndarray):
        return narrow
    return np.where(narrow < scores, np.nextafter(narrow, np.inf), narrow)


def ranking_scores(
    x: AnyArray, checks: Checks, *, layout: ScoreLayout, from_logits: bool
) -> AnyArray:
    """Scores that rise with each class's probability. Logits become log-odds."""
    if layout == "each":
        return x
    x = x[:, ::-1] if layout == "reversed pair" else x
    if not from_logits:
        return x if layout == "classes" else x[:, 1]
    x = _logits(x, checks)
    return _log_odds(x, checks) if layout == "classes" else x[:, 1] - x[:, 0]


def ranking_keys(x: AnyArray, checks: Checks, *, layout: ScoreLayout, from_logits: bool) -> Ranked:
    return Ranked(ranking_scores(x, checks, layout=layout, from_logits=from_logits))


def row_keys(x: AnyArray, checks: Checks, *, kept: bool) -> SortKeys:
    """For scores that are only compared within their row or list.

    Where an accumulator has them `kept`, its checkpoints have one word for each.
    """
    checks.refuse_text(x)
    return dtype_keys(_in_one_word(x, checks) if kept and x.dtype.itemsize > 4 else x)


def _in_one_word(x: AnyArray, checks: Checks) -> AnyArray:
    narrow = x.astype(f"{x.dtype.kind}4")
    if is_floating(x) and (
        not isinstance(x, np.ndarray)
        or merges_values(x if checks.counted is None else x[checks.counted])
    ):
        raise ValueError(
            f"{checks.name} may have scores that only float64 tells apart, but an accumulator "
            "keeps float32 for mean_over. Cast them, as logits if they crowd near 1."
        )
    lost = np.isinf(narrow) & ~np.isinf(x) if is_floating(x) else narrow != x
    checks.reject(lost, f"a score too large for {narrow.dtype}", "Rescale it.")
    return narrow


def check_normalised(x: AnyArray, checks: Checks) -> None:
    """Raw logits would pass for probabilities, though they rank the rows otherwise."""
    _probabilities(x, checks, "classes")


def class_probabilities(
    x: AnyArray, checks: Checks, *, layout: ScoreLayout, from_logits: bool
) -> AnyArray:
    """Every class's probability along a last axis, the negative class first."""
    xp = namespace(x)
    if from_logits:
        return xp.exp(log_probabilities(x, checks, layout=layout, from_logits=True))
    x = _probabilities(x, checks, layout)
    if layout == "each":
        return xp.stack([1 - x, x], axis=-1)
    return x[:, ::-1] if layout == "reversed pair" else x


def soft_truth(x: AnyArray, checks: Checks, *, layout: ScoreLayout) -> AnyArray:
    """`class_probabilities` of a truth that is given as probabilities."""
    x = checks.numbers(x)
    cure = "Pass probabilities, such as the softmax of a teacher's logits."
    checks.reject((x < 0) | (x > 1), "a soft label outside [0, 1]", cure)
    if layout == "each":
        return namespace(x).stack([1 - x, x], axis=-1)
    checks.reject(
        abs(x.sum(axis=1) - 1) > SUM_TOLERANCE,
        "soft labels that do not sum to 1",
        "Normalise each row, and leave out padding with mask=. If each column is a label of its "
        "own pass multilabel=True, or if each entry is an observation, pooled=True.",
    )
    return x


def log_probabilities(
    x: AnyArray, checks: Checks, *, layout: ScoreLayout, from_logits: bool
) -> AnyArray:
    xp = namespace(x)
    if not from_logits:
        p = class_probabilities(x, checks, layout=layout, from_logits=False)
        logs = xp.log(xp.where(p < _EPSILON, _EPSILON, p))
        if layout == "each":  # 1 - p has lost the digits of a small p.
            small = p[..., 1] < 0.5
            exact = xp.log1p(-xp.where(small, p[..., 1], 0))
            logs = xp.stack([xp.where(small, exact, logs[..., 0]), logs[..., 1]], axis=-1)
        return xp.where(logs > -_EPSILON, -_EPSILON, logs)
    if layout == "classes":
        logits, top, rest = log_softmax(x, checks)
        logits = checks.numbers(logits)
        return less_top(logits, top[:, None]) - rest[:, None]
    z = checks.numbers(ranking_scores(x, checks, layout=layout, from_logits=True))
    return -xp.logaddexp(0, xp.stack([z, -z], axis=-1))


def count_edges_below(edges: np.ndarray, x: AnyArray) -> AnyArray:
    """The bin of each value among bins closed on the right, as float64 would find it."""
    narrow = edges.astype(x.dtype)
    rounded_down = np.where(narrow > edges, np.nextafter(narrow, -np.inf), narrow)
    xp = namespace(x)
    return xp.searchsorted(xp.asarray(rounded_down), x).astype(np.int32)


def _probabilities(x: AnyArray, checks: Checks, layout: ScoreLayout) -> AnyArray:
    x = checks.numbers(x)
    cure = "If these are logits, pass from_logits=True."
    checks.reject((x < 0) | (x > 1), "a probability outside [0, 1]", cure)
    if layout != "each":
        checks.reject(
            abs(x.sum(axis=1) - 1) > SUM_TOLERANCE,
            "class probabilities that do not sum to 1",
            f"Normalise each row. {cure}",
        )
    return x


def _logits(x: AnyArray, checks: Checks) -> AnyArray:
    """Logits of several classes, of which exactly one must lead if the largest is infinite."""
    xp, x = namespace(x), checks.numbers(x)
    top = x.max(axis=1, keepdims=True)
    undecided = xp.isinf(top[:, 0]) & ((x == top).sum(axis=1) > 1)
    checks.reject(undecided, *_UNDECIDED)
    return x


def _log_odds(x: AnyArray, checks: Checks) -> AnyArray:
    """log(p / (1 - p)) of each class: its logit less the log-sum-exp of the others.

    Logits of (40, 0, 0) and (50, 0, 0) both give the first class a probability that rounds to 1,
    but its log-odds are 39.3 and 49.3, so the rows still rank as they should.
    """
    xp, (place, top) = namespace(x), _leader(x, checks)
    is_top = _is_at(place, x)
    shifted = xp.where(is_top, 0, x - top[:, None])
    rest = xp.where(is_top, -np.inf, shifted)
    # The leader's rivals are summed about their own largest, or a wide lead would underflow.
    runner_up = rest.max(axis=1, keepdims=True)
    anchor = xp.where(xp.isinf(runner_up), 0, runner_up)
    log_rivals = anchor + xp.log(xp.exp(rest - anchor).sum(axis=1, keepdims=True))
    others = xp.log1p(xp.exp(log_rivals) - xp.exp(rest))
    return xp.where(is_top, -log_rivals, shifted - others)
