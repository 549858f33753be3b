"""This package's metrics as a CLU metric. It needs the extra `jaxmetrics[clu]`."""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Self

import jax
import numpy as np

from jaxmetrics._src.core.types import Data, Key, Tree
from jaxmetrics._src.engine.metric import Metrics
from jaxmetrics._src.streaming.accumulator import Accumulator
from jaxmetrics._src.streaming.adapters import Keywords, Updates, as_requested, updated
from jaxmetrics._src.streaming.reading import Update

try:
    from clu import metrics as clu_metrics
    from clu import values as clu_values
    from flax import struct
except ModuleNotFoundError as error:
    raise ImportError("jaxmetrics.clu needs CLU. Install the extra jaxmetrics[clu].") from error

__all__ = ["Metric"]


@struct.dataclass
class Metric(clu_metrics.Metric):
    """An `Accumulator` for a `clu.metrics.Collection`. `Metric.of` makes the class to put there.

    CLU makes a metric of each batch and merges it into the total. Here the metric of a batch just
    holds its rows, and merging it is an update. So a step costs O(batch) rather than O(capacity),
    and each one draws new bootstrap counts. Start a `scan` from `empty()`.

    >>> import jax.numpy as jnp
    >>> from clu.metrics import Collection
    >>> from jaxmetrics.clu import Metric
    >>> labels, logits = jnp.array([0, 2, 1, 1]), jnp.eye(3)[jnp.array([0, 2, 1, 0])]
    >>> Metrics = Collection.create(mcc=Metric.of(jm.mcc, labels, logits))
    >>> batch = Metrics.single_from_model_output(labels=labels, logits=logits)
    >>> print(f"{Metrics.empty().merge(batch).compute()['mcc']:.3f}")
    0.700
    """

    state: Accumulator | Update | Updates

    _empty: ClassVar[Accumulator]
    _keywords: ClassVar[Keywords]
    _single: ClassVar[bool]

    @classmethod
    def of(
        cls,
        metrics: Metrics,
        *data_like: Data | jax.ShapeDtypeStruct,
        argnames: str | Sequence[str] | None = None,
        capacity: int | None = None,
        n_resamples: int | None = None,
        key: Key | None = None,
        cell_masks: bool = False,
        grouped: bool = False,
    ) -> type["Metric"]:
        """The metric class for these arguments of `Accumulator.create`.

        `argnames` are the model outputs that hold the data, in the metrics' order: by default
        `("labels", "logits")`, or `"values"` for a metric of one argument. For metrics from `on`,
        the outputs themselves are the table. `mask` and `sample_weight` are read too, and with
        `grouped=True` so is `groups`. Other outputs are ignored.
        """
        # The class outlives any trace that it is made in.
        with jax.ensure_compile_time_eval():
            empty = Accumulator.create(
                metrics,
                *data_like,
                capacity=capacity,
                n_resamples=n_resamples,
                key=key,
                cell_masks=cell_masks,
                grouped=grouped,
            )
        settings = {
            "_empty": empty,
            "_keywords": Keywords.of(empty, argnames),
            "_single": callable(metrics),
        }
        return struct.dataclass(type(cls.__name__, (cls,), settings))

    @classmethod
    def empty(cls) -> Self:
        """The metric of no rows."""
        return cls(cls._empty.reset())  # New arrays, since the caller may donate them.

    @classmethod
    def from_model_output(cls, *data: Any, **outputs: Any) -> Self:
        """The metric of one batch. CLU's `from_output` and `from_fun` pass its data by position."""
        batch = cls._keywords.pick(outputs | dict(zip(cls._keywords.argnames, data, strict=False)))
        return cls(_copied(batch))

    @classmethod
    def from_output(cls, name: str) -> type["Metric"]:
        """CLU's, and weighted by the output `sample_weight` if there is one."""
        return _keeping_weights(super().from_output(name))

    @classmethod
    def from_fun(cls, fun: Callable[..., Any]) -> type["Metric"]:
        """CLU's, and weighted by the output `sample_weight` unless `fun` returns its own."""
        return _keeping_weights(super().from_fun(fun))

    @property
    def accumulator(self) -> Accumulator:
        """The rows so far, for `intervals` and `overflowed`."""
        return self.state if isinstance(self.state, Accumulator) else self._added_to(self._empty)

    def _added_to(self, total: Accumulator) -> Accumulator:
        if isinstance(self.state, Accumulator):
            return total.merge(self.state)
        if isinstance(self.state, Update):
            return updated(total, self.state)
        return self.state.added_to(total)

    def merge(self, other: Self) -> Self:
        """The metric of the rows of both."""
        if isinstance(other.state, Accumulator) and not isinstance(self.state, Accumulator):
            return type(self)(self._added_to(other.state))
        return type(self)(other._added_to(self.accumulator))

    def reduce(self) -> Self:
        """Merge along a leading axis, such as that of the devices."""
        if isinstance(self.state, Update):
            return type(self)(Updates.of(self.state))
        if isinstance(self.state, Updates):
            return jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), self)
        return super().reduce()

    def compute(self) -> Any:
        """The value of one function, or a dict of them for a list or dict of functions."""
        return as_requested(self.accumulator.compute(), self._single)

    def compute_value(self) -> clu_values.Value:
        """The value for a metric writer, which takes only one number for each name."""
        value = self.compute()
        if not isinstance(value, jax.Array) or value.ndim:
            raise ValueError(
                "compute_values() needs one number from each metric, but this one has several. "
                "Pass its scalars() to write_scalars, or give the collection one for each."
            )
        return clu_values.Scalar(value)

    def scalars(self) -> dict[str, float]:
        """The values as a flat dict of floats, for a logger."""
        return self.accumulator.scalars()

    def check(self) -> None:
        """Raise a `ValueError` if bad input or a full buffer has made a metric NaN."""
        self.accumulator.check()


def _keeping_weights(base: Any) -> type[Metric]:
    """CLU hands on only the mask, and neither the weights nor the groups."""

    @struct.dataclass
    class Weighted(base):
        @classmethod
        def from_model_output(cls, **outputs: Any) -> Any:
            batch = super().from_model_output(**outputs).state
            if batch.sample_weight is None:
                batch = batch._replace(sample_weight=_copied(outputs.get("sample_weight")))
            if batch.groups is None and cls._keywords.grouped:
                batch = batch._replace(groups=_copied(outputs.get("groups")))
            return cls(batch)

    return Weighted


def _copied(tree: Tree) -> Tree:
    """The rows are read later, and by then the caller may have refilled a NumPy buffer."""
    return jax.tree.map(lambda x: x.copy() if isinstance(x, np.ndarray) else x, tree)
