"""The curves of classifiers, each in the band of its bootstrap intervals."""

import functools
from collections.abc import Callable, Hashable, Mapping
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes

from jaxmetrics._src.core.types import Data, Key
from jaxmetrics._src.engine.metric import ROW_OPTIONS
from jaxmetrics._src.inference.bootstrap import bootstrap
from jaxmetrics._src.inputs.arguments import ScoreOptions
from jaxmetrics._src.inputs.call import entry_names
from jaxmetrics._src.metrics import drawn
from jaxmetrics._src.metrics.probabilities import calibration_curve, calibration_error
from jaxmetrics._src.metrics.ranking import auroc, average_precision
from jaxmetrics._src.plotting import canvas
from jaxmetrics._src.results import digits
from jaxmetrics._src.results.entries import NamedInterval, entries_of
from jaxmetrics._src.results.tables import one_line
from jaxmetrics._src.results.types import Interval

_OF_METRICS = ScoreOptions.__annotations__.keys() - set(ROW_OPTIONS) | {"n_bins"}


class _Curve(NamedTuple):
    name: str  # The model's, which is empty for a lone one.
    x: np.ndarray
    y: np.ndarray
    band_x: np.ndarray  # Where the entries of the band lie.
    band: Interval
    summary: Interval  # The one number for the legend, such as the area.


def roc(
    key: Key, y_true: Data, predictions: Any, *, ax: Axes | None = None, **options: Any
) -> Axes:
    """Draw each model's exact ROC curve in its band, with its AUROC in the legend.

    The band is of the recall at 101 false positive rates. It holds point by point, or for the
    whole of each curve with `simultaneous=True`.

    Args:
        key: As for `bootstrap`.
        y_true: The labels of a binary task.
        predictions: One model's scores, or a dict or table with an entry for each model.
        ax: Where to draw.
        **options: Those of `bootstrap`, and of the metrics, such as `pos_label` and `from_logits`.

    >>> from jaxmetrics import plot
    >>> ax = plot.roc(0, [0, 1, 0, 1], [0.1, 0.4, 0.6, 0.9])
    >>> ax.lines[0].get_xydata().tolist()
    [[0.0, 0.0], [0.0, 0.5], [0.5, 0.5], [0.5, 1.0], [1.0, 1.0]]
    """
    curves = []
    for name, y_pred in _models(predictions).items():
        hits, false_alarms = _corners(y_true, y_pred, options)
        band, area = _intervals(key, drawn.roc_line, auroc, y_true, y_pred, options)
        line = _share(false_alarms, false_alarms[-1]), _share(hits, hits[-1])
        curves.append(_Curve(name, *line, drawn.FALSE_POSITIVE_RATES, band, area))
    ax = _draw(ax, curves, "AUROC", "lower right")
    ax.plot([0, 1], [0, 1], **canvas.REFERENCE)
    ax.set(
        xlabel="False positive rate (1 \N{MINUS SIGN} specificity)", ylabel="Recall (sensitivity)"
    )
    return ax


def precision_recall(
    key: Key, y_true: Data, predictions: Any, *, ax: Axes | None = None, **options: Any
) -> Axes:
    """Draw each model's exact precision-recall curve in its band, and a line at the prevalence.

    The legend has the average precision, which is the area under the steps. The band is of the
    precision at 100 recalls. The arguments are those of `roc`.
    """
    curves = []
    for name, y_pred in _models(predictions).items():
        hits, false_alarms = _corners(y_true, y_pred, options)
        band, area = _intervals(
            key, drawn.precision_line, average_precision, y_true, y_pred, options
        )
        precision = _share(hits, hits + false_alarms)
        if len(precision) > 1:
            precision[0] = precision[1]  # The first step starts at a recall of 0.
        curves.append(_Curve(name, _share(hits, hits[-1]), precision, drawn.RECALLS, band, area))
    ax = _draw(ax, curves, "Average precision", "best", drawstyle="steps-pre")
    ax.axhline(precision[-1], **canvas.REFERENCE)
    ax.set(xlabel="Recall (sensitivity)", ylabel="Precision")
    return ax


def calibration(
    key: Key,
    y_true: Data,
    predictions: Any,
    *,
    ax: Axes | None = None,
    n_bins: int = 10,
    **options: Any,
) -> Axes:
    """Draw how often the event happened against its mean probability, in each of `n_bins` bins.

    The legend has the `calibration_error` of the same bins. Empty bins are left out. With several
    classes it is of each row's top class. The other arguments are those of `roc`.
    """
    if options.get("multilabel"):
        raise ValueError("Draw one label at a time, or all together with pooled=True.")
    curves, options = [], options | {"n_bins": n_bins}
    for name, y_pred in _models(predictions).items():
        bins, error = _intervals(key, calibration_curve, calibration_error, y_true, y_pred, options)
        y, x = (np.asarray(field.estimate) for field in bins)
        curves.append(_Curve(name, x[~np.isnan(x)], y[~np.isnan(x)], x, bins.observed, error))
    ax = _draw(ax, curves, "Calibration error", "best", marked=True)
    ax.plot([0, 1], [0, 1], **canvas.REFERENCE)
    ax.set(xlabel="Predicted probability", ylabel="Observed frequency")
    return ax


def _models(predictions: Any) -> dict[str, Data]:
    names: list[Hashable] | None = entry_names(predictions)
    if names is None:
        return {"": predictions}
    models = {one_line(name): predictions[name] for name in names}
    if not names or len(models) < len(names):
        raise ValueError(f"predictions has the models {names}. Pass one or more, named apart.")
    return models


def _split(options: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The metrics' options, and the bootstrap's."""
    of_metrics = {name: x for name, x in options.items() if name in _OF_METRICS}
    return of_metrics, {name: x for name, x in options.items() if name not in of_metrics}


def _corners(y_true: Data, y_pred: Data, options: Mapping[str, Any]) -> np.ndarray:
    """The hits and the false alarms at each threshold at which either changes."""
    of_metrics, _ = _split(options)
    rows = {name: options[name] for name in ROW_OPTIONS if name in options}
    sums = np.asarray(drawn.corners(y_true, y_pred, **of_metrics, **rows), float)
    return sums[:, np.append(True, (np.diff(sums) != 0).any(axis=0))]


def _intervals(
    key: Key,
    curve: Callable[..., Any],
    summary: Callable[..., Any],
    y_true: Data,
    y_pred: Data,
    options: Mapping[str, Any],
) -> tuple[Any, Any]:
    of_metrics, shared = _split(options)
    metrics = {
        "curve": functools.partial(curve, **of_metrics),
        "summary": functools.partial(summary, **of_metrics),
    }
    intervals = bootstrap(key, metrics, y_true, y_pred, **shared)
    return intervals["curve"], intervals["summary"]


def _share(count: np.ndarray, whole: Any) -> np.ndarray:
    return count / np.where(whole > 0, whole, np.nan)


def _draw(
    ax: Axes | None,
    curves: list[_Curve],
    summary: str,
    corner: str,
    *,
    marked: bool = False,
    drawstyle: str = "default",
) -> Axes:
    ax = canvas.axes(ax, figsize=(4.6, 4.6))
    # Curves that an earlier call drew on these axes keep their styles and stay in the legend.
    lines = [line for line in ax.lines if line.get_gid() == summary]
    labels = [str(line.get_label()) for line in lines]
    for number, curve in enumerate(curves, len(lines)):
        style = canvas.style(number)
        if marked:
            style |= {"marker": canvas.marker(number), "markersize": 4}
        lines += ax.plot(curve.x, curve.y, drawstyle=drawstyle, gid=summary, **style)
        band = np.array([curve.band_x, curve.band.low, curve.band.high])
        x, low, high = band[:, ~np.isnan(curve.band_x)]
        ax.fill_between(x, low, high, color=style["color"], alpha=0.17, linewidth=0)
        (entry,) = entries_of([NamedInterval(curve.summary, None, ())])
        written = digits.interval(entry.numbers)
        note = f" ({entry.note})" if entry.note else ""
        labels.append(": ".join(filter(None, [curve.name, written])) + note)
    held = "simultaneous" if curves[0].band.simultaneous else "pointwise"
    title = f"{summary} [{entry.kind.replace(' simultaneous', '')} interval]\nBands are {held}"
    look = {
        "fontsize": "small",
        "title_fontsize": "small",
        "alignment": "left",
        "edgecolor": "none",
    }
    canvas.legend(ax, lines, labels, title=title, loc=corner, frameon=True, **look)
    ax.set(xlim=(-0.02, 1.02), ylim=(-0.02, 1.02), aspect="equal")
    return ax
