"""This package's metrics as a `flax.nnx` metric. It needs the extra `jaxmetrics[flax]`."""

from collections.abc import Hashable, Sequence
from typing import Any

import jax

from jaxmetrics._src.core.types import Data, Key
from jaxmetrics._src.engine.metric import Metrics
from jaxmetrics._src.streaming.accumulator import Accumulator
from jaxmetrics._src.streaming.adapters import Keywords, as_requested, updated

try:
    from flax import nnx
except ModuleNotFoundError as error:
    raise ImportError("jaxmetrics.nnx needs Flax. Install the extra jaxmetrics[flax].") from error

__all__ = ["Metric"]


class _State(nnx.metrics.MetricState):
    """Holds an accumulator, which in a pure dict is the list of its arrays.

    Orbax restores any other pytree as nested dicts, which `nnx.replace_by_pure_dict` would take
    for as many variables. Each way that Flax has of putting such a list back makes it an
    accumulator again. `nnx.merge` has only the metadata to go by, so the tree's structure is there.
    """

    @classmethod
    def from_metadata(cls, value: Any, attributes: dict[str, Any]) -> Any:
        if isinstance(value, list):
            value = _rebuilt(attributes["structure"], value)
        return super().from_metadata(value, attributes)

    def get_value(self, **options: Any) -> Any:
        return jax.tree.leaves(self.get_raw_value())

    def set_value(self, value: Any, **options: Any) -> None:
        super().set_value(value, **options)
        self._note_structure()

    def set_raw_value(self, value: Any, **options: Any) -> None:
        if isinstance(value, list):
            value = _rebuilt(jax.tree.structure(self.get_raw_value()), value)
        super().set_raw_value(value, **options)
        self._note_structure()

    def update_from_state(self, variable_state: nnx.Variable) -> None:
        super().update_from_state(variable_state)
        self._note_structure()

    def replace(self, value: Any) -> Any:  # type: ignore[override]
        if isinstance(value, list | tuple | Accumulator):  # Flax also puts partition specs here.
            value = _rebuilt(jax.tree.structure(self.get_raw_value()), value)
        return super().replace(value)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._note_structure()

    def _note_structure(self) -> None:
        """The first mask of cells changes it, and a plain variable or an old pickle lacks it."""
        structure = jax.tree.structure(self.get_raw_value())
        if not self.has_metadata("structure") or self.get_metadata("structure") != structure:
            self.set_metadata(structure=structure)


def _rebuilt(structure: Any, arrays: Any) -> Accumulator:
    leaves = jax.tree.leaves(arrays)
    if len(leaves) != structure.num_leaves:
        raise ValueError(
            f"This state has {len(leaves)} arrays, but the Metric holds {structure.num_leaves}. "
            "Create it with the same arguments as the one that the state came from."
        )
    return jax.tree.unflatten(structure, leaves)


class Metric(nnx.Metric):
    """An `Accumulator` that changes in place, for `nnx.MultiMetric` and `nnx.jit`.

    The arguments are those of `Accumulator.create`. `argnames` are the keywords of `update` that
    hold the data, in the metrics' order: by default `("labels", "logits")`, or `"values"` for a
    metric of one argument. For metrics from `on`, the keywords themselves are the table. `mask`
    and `sample_weight` are read too, and with `grouped=True` so is `groups`. Others are ignored.

    >>> import jax.numpy as jnp
    >>> from jaxmetrics.nnx import Metric
    >>> labels, logits = jnp.array([0, 2, 1, 1]), jnp.eye(3)[jnp.array([0, 2, 1, 0])]
    >>> metrics = nnx.MultiMetric(mcc=Metric(jm.mcc, labels, logits))
    >>> metrics.update(labels=labels, logits=logits)
    >>> print(f"{metrics.compute()['mcc']:.3f}")
    0.700
    """

    def __init__(
        self,
        metrics: Metrics,
        *data_like: Data | jax.ShapeDtypeStruct,
        argnames: str | Sequence[str] | None = None,
        capacity: int | None = None,
        axis_name: Hashable | None = None,
        n_resamples: int | None = None,
        key: Key | None = None,
        cell_masks: bool = False,
        grouped: bool = False,
    ) -> None:
        accumulator = Accumulator.create(
            metrics,
            *data_like,
            capacity=capacity,
            axis_name=axis_name,
            n_resamples=n_resamples,
            key=key,
            cell_masks=cell_masks,
            grouped=grouped,
        )
        self._keywords = Keywords.of(accumulator, argnames)
        self._single = callable(metrics)
        self.state = _State(accumulator, structure=jax.tree.structure(accumulator))

    @property
    def accumulator(self) -> Accumulator:
        """The rows so far, for `intervals`, `overflowed` and `merge`."""
        return self.state.get_raw_value()

    def update(self, **outputs: Any) -> None:
        """Add a batch."""
        self.state.set_value(updated(self.accumulator, self._keywords.pick(outputs)))

    def all_reduce(self) -> None:
        """Take in the rows of the other devices along `axis_name`, inside `nnx.shard_map`."""
        self.state.set_value(self.accumulator.all_reduce())

    def compute(self) -> Any:
        """The value of one function, or a dict of them for a list or dict of functions."""
        return as_requested(self.accumulator.compute(), self._single)

    def scalars(self) -> dict[str, float]:
        """The values as a flat dict of floats, for a logger."""
        return self.accumulator.scalars()

    def check(self) -> None:
        """Raise a `ValueError` if bad input or a full buffer has made a metric NaN."""
        self.accumulator.check()

    def reset(self) -> None:
        """Forget all rows."""
        self.state.set_value(self.accumulator.reset())
