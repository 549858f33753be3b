"""This package's metrics as a CLU metric. It needs the extra `jaxmetrics[clu]`."""

from collections.abc import Sequence
from typing import Any, ClassVar, Self

import jax
import numpy as np

from jaxmetrics._src.core.types import Data, Key
from jaxmetrics._src.engine.metric import Metrics
from jaxmetrics._src.streaming.accumulator import Accumulator
from jaxmetrics._src.streaming.outputs import Outputs, as_requested, checked_argnames

try:
    from clu import metrics as clu_metrics
    from flax import serialization, struct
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

    state: Accumulator | Outputs

    _empty: ClassVar[Accumulator]
    _argnames: ClassVar[tuple[str, ...]]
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
    ) -> type["Metric"]:
        """The metric class for these arguments of `Accumulator.create`.

        `argnames` are the model outputs that hold the data, in the metrics' order: by default
        `("labels", "logits")`, or `"values"` for a metric of one argument. `mask` and
        `sample_weight` are read too, and other outputs ignored.
        """
        # The class outlives any trace that it is made in.
        with jax.ensure_compile_time_eval():
            empty = Accumulator.create(
                metrics, *data_like, capacity=capacity, n_resamples=n_resamples, key=key
            )
        settings = {
            "_empty": empty,
            "_argnames": checked_argnames(argnames, len(data_like)),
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
        batch = Outputs.pick(cls._argnames, outputs | dict(zip(cls._argnames, data, strict=False)))
        # The rows are read later, and by then the caller may have refilled a NumPy buffer.
        return cls(jax.tree.map(lambda x: x.copy() if isinstance(x, np.ndarray) else x, batch))

    @property
    def accumulator(self) -> Accumulator:
        """The rows so far, for `intervals` and `overflowed`."""
        state = self.state
        return state.added_to(self._empty) if isinstance(state, Outputs) else state

    def merge(self, other: Self) -> Self:
        """The metric of the rows of both."""
        if isinstance(other.state, Outputs):
            return type(self)(other.state.added_to(self.accumulator))
        if isinstance(self.state, Outputs):
            return type(self)(self.state.added_to(other.state))
        return type(self)(self.state.merge(other.state))

    def reduce(self) -> Self:
        """Merge along a leading axis, such as that of the devices."""
        if isinstance(self.state, Outputs):
            return jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), self)
        return super().reduce()

    def compute(self) -> Any:
        """The value of one function, or a dict of them for a list or dict of functions."""
        return as_requested(self.accumulator.compute(), self._single)


def _stored_leaves(accumulator: Accumulator) -> dict[str, Any]:
    leaves = jax.tree.leaves_with_path(accumulator)
    return {jax.tree_util.keystr(path, simple=True, separator="/"): x for path, x in leaves}


def _restored(like: Accumulator, stored: dict[str, Any]) -> Accumulator:
    leaves = serialization.from_state_dict(_stored_leaves(like), stored)
    return jax.tree.unflatten(jax.tree.structure(like), leaves.values())


# CLU's checkpoints go through `flax.serialization`, which does not look inside unknown pytrees.
serialization.register_serialization_state(Accumulator, _stored_leaves, _restored)
