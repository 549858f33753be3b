"""What an accumulator was created for, as plain values that compare, hash and pickle."""

import functools
import inspect
import json
from collections.abc import Hashable
from dataclasses import dataclass, field, fields, replace
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxmetrics._src.core.compiling import is_traced
from jaxmetrics._src.engine.builtin import Builtin
from jaxmetrics._src.engine.metric import Metric
from jaxmetrics._src.engine.requested import name_of, unchanged
from jaxmetrics._src.engine.traits import Traits
from jaxmetrics._src.inputs.arguments import Arguments
from jaxmetrics._src.inputs.columns import Column, is_floating, is_text
from jaxmetrics._src.metrics.named import On
from jaxmetrics._src.summaries.functions import CallersFunction

# What the first checkpoints could hold. An accumulator of nothing else keeps their very tree.
_FIRST_METRICS = {
    *("accuracy", "balanced_accuracy", "precision", "recall", "specificity", "f1", "mcc"),
    *("cohen_kappa", "confusion_matrix", "auroc", "average_precision", "binned_auroc"),
    *("log_loss", "brier", "calibration_error", "mse", "rmse", "mae", "r2", "pearson"),
    *("spearman", "mean", "interquartile_mean"),
}
_FIRST_OPTIONS = {
    *("average", "zero_division", "threshold", "from_logits", "pos_label", "num_classes"),
    *("multilabel", "n_bins", "multioutput"),
}


@dataclass(frozen=True)
class Tracked:
    """A metric with its options fixed for good."""

    text: str  # The same in every process, so a checkpoint goes by it.
    identity: Hashable  # Its functions, which tell two of the caller's with one name apart.
    metric: Metric = field(compare=False)
    details: Hashable = field(compare=False)  # What changes its programs, but not what is stored.

    @classmethod
    def of(cls, metric: Metric) -> "Tracked":
        metric = _frozen(metric)
        return cls(_text(metric), _identity(metric), metric, _details(metric))

    @property
    def fits_first_format(self) -> bool:
        known = isinstance(self.metric, Builtin) and self.metric.name in _FIRST_METRICS
        return known and _changed_options(self.metric).keys() <= _FIRST_OPTIONS


class Argument(NamedTuple):
    """As much of a data argument, or of a table's entry, as decides how the metrics read it."""

    name: str
    row_shape: tuple[int, ...]
    dtype: str
    scalar: bool = False  # One number stands for all the rows of its batch.

    @classmethod
    def of(cls, column: Column, scalar: bool = False) -> "Argument":
        x = column.values
        number = "bool" if x.dtype == bool else "float32" if is_floating(x) else "int32"
        return cls(column.name, x.shape[1:], "str" if is_text(x) else number, scalar)

    @property
    def stand_in(self) -> Column:
        return Column(self.name, np.broadcast_to(np.zeros((), self.dtype), (1, *self.row_shape)))


@dataclass(frozen=True)
class Spec:
    metrics: tuple[tuple[str, Tracked], ...]  # By the caller's names, in the caller's order.
    arguments: tuple[Argument, ...]
    entries: tuple[Hashable, ...]  # The name of each argument in a table. Empty without one.
    capacity: int | None
    n_resamples: int | None
    axes: tuple[Hashable, ...]
    precision: str
    first_format: bool
    by_cell: bool = False  # Each column has a weight of its own, which takes a larger state.
    details: Hashable = field(init=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "details", tuple(x.details for _, x in self.metrics))

    def __hash__(self) -> int:
        """Every update hashes it several times, and these parts are quick and nearly enough."""
        return hash((len(self.metrics), self.metrics[0][1].text, self.arguments, self.capacity))

    @functools.cached_property
    def distinct(self) -> list[Tracked]:
        """The metrics in their stored order, which ignores the caller's order."""
        by_name = sorted(self.metrics, key=lambda pair: (pair[1].text, str(pair[0])))
        return list(dict.fromkeys(tracked for _, tracked in by_name))

    @property
    def scalars(self) -> tuple[Hashable, ...]:
        """The entries that may be one number for the whole batch."""
        return tuple(
            name for name, x in zip(self.entries, self.arguments, strict=False) if x.scalar
        )

    @property
    def stand_ins(self) -> Arguments:
        data: tuple[Any, ...] = tuple(argument.stand_in for argument in self.arguments)
        names = ("table",) if self.entries else tuple(x.name for x in data)
        data = (dict(zip(self.entries, data, strict=True)),) if self.entries else data
        return Arguments(data, names, seen=None, first_format=self.first_format)


def _frozen(metric: Metric) -> Metric:
    """With copies of its options and of its parts', which the caller can no longer change."""
    for name, value in metric.options.items():
        if is_traced(value):
            raise ValueError(
                f"{name} of {metric.name} is traced, but an accumulator keeps its options for "
                "life. Pass a Python number, and track one partial for each value."
            )

    def copied(x: Any) -> Any:
        if isinstance(x, Metric):
            return _frozen(x)
        return np.array(x) if hasattr(x, "__array__") and not np.isscalar(x) else x

    return replace(
        metric, **{x.name: jax.tree.map(copied, getattr(metric, x.name)) for x in fields(metric)}
    )


def _text(metric: Metric) -> str:
    if isinstance(metric, On):
        return f"{_text(metric.parts[0])} on {(metric.names, metric.sample_weight, metric.mask)}"
    if metric.parts:
        return f"{metric.name} of ({', '.join(map(_text, metric.parts))})"
    options = ", ".join(f"{name}={x!r}" for name, x in _changed_options(metric).items())
    return f"{'' if isinstance(metric, Builtin) else 'defined '}{metric.name}({options})"


def _identity(metric: Metric) -> Hashable:
    leaves = jax.tree.leaves([getattr(metric, x.name) for x in fields(metric)])
    own = (
        x for x in leaves if not isinstance(x, Metric) and (callable(x) or isinstance(x, Traits))
    )
    return *own, *map(_identity, metric.parts)


def _details(metric: Metric) -> Hashable:
    """Whether `zero_division` was bound, and what the caller's functions now read from outside."""
    own = [] if isinstance(metric, Builtin) else [getattr(metric, x.name) for x in fields(metric)]
    read = CallersFunction.of(unchanged, *filter(inspect.isfunction, own))[0].with_closure()
    return "zero_division" in metric.options, read.fingerprint, *map(_details, metric.parts)


def _changed_options(metric: Metric) -> dict[str, Any]:
    """Those that differ from its defaults, read back from JSON, so that 1 and 1.0 are one."""

    def plain(value: Any) -> Any:
        text = json.dumps(value, default=lambda x: name_of(x) if callable(x) else _listed(x))
        return json.loads(
            text, parse_float=lambda x: int(float(x)) if float(x).is_integer() else float(x)
        )

    defaults = metric.defaults if isinstance(metric, Builtin) else {}
    given = {name: plain(value) for name, value in sorted(metric.options.items())}
    return {
        k: x for k, x in given.items() if k not in defaults or repr(x) != repr(plain(defaults[k]))
    }


def _listed(x: Any) -> Any:
    array = np.asarray(x)
    return array.tolist() if array.ndim or array.dtype != object else repr(x)
