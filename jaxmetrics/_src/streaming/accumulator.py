"""The public face of accumulation: checks at the door, and one compiled kernel for each method."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool

from jaxmetrics._src.core.compiling import is_traced, run, run_light
from jaxmetrics._src.core.limits import (
    MAX_CELLS,
    MAX_RESAMPLES,
    MAX_ROWS,
    check_choice,
    check_count,
)
from jaxmetrics._src.core.numerics import working_float
from jaxmetrics._src.core.types import Data, Key, PerRow
from jaxmetrics._src.engine.metric import Metrics
from jaxmetrics._src.engine.requested import named_metrics
from jaxmetrics._src.inference.intervals import IntervalRule
from jaxmetrics._src.inference.summarising import summarise
from jaxmetrics._src.inputs.scopes import scope_of
from jaxmetrics._src.results.types import Intervals
from jaxmetrics._src.sampling.keys import key_words
from jaxmetrics._src.streaming import computing, devices, storing, updating
from jaxmetrics._src.streaming.batches import checked_batch, example_arguments
from jaxmetrics._src.streaming.layout import check_alike, layout_of
from jaxmetrics._src.streaming.reporting import as_scalars, check_state
from jaxmetrics._src.streaming.spec import Spec, Tracked
from jaxmetrics._src.streaming.state import State, stored_fields


@dataclass(frozen=True, eq=False, repr=False)
class Accumulator:
    """Metrics over many batches, equal to one call on all their rows.

    It is an immutable pytree whose shapes and dtypes never change, so it serves as a `scan` carry
    and as a checkpoint. Make one with `Accumulator.create`.

    >>> acc = jm.Accumulator.create([jm.accuracy, jm.auroc], [0, 1], [0.2, 0.9], capacity=100)
    >>> acc = acc.update([0, 1, 1], [0.2, 0.9, 0.4]).update([0, 1], [0.6, 0.7])
    >>> print({name: f"{value:.3f}" for name, value in acc.compute().items()})
    {'accuracy': '0.600', 'auroc': '0.833'}
    """

    _spec: Spec
    _state: State
    _template: bool = False  # It comes from `create` or `reset`, so a checkpoint may fill it.

    @classmethod
    def create(
        cls,
        metrics: Metrics,
        *data_like: Data | jax.ShapeDtypeStruct,
        capacity: int | None = None,
        axis_name: Hashable | None = None,
        n_resamples: int | None = None,
        key: Key | None = None,
        cell_masks: bool = False,
    ) -> "Accumulator":
        """An accumulator that holds no rows yet.

        Args:
            metrics: A metric, a list of them, or a dict of name to metric: this package's own, or
                from `on`, `define_metric` or `derive`. Their options cannot be traced.
            data_like: A batch, or `ShapeDtypeStruct`s; for metrics from `on`, one table of them.
                It fixes the shape of a row, and whether predictions are labels or scores. Its
                values are not counted, and no class is learnt from them.
            capacity: The most unmasked rows after all merges. The exact rank metrics (`auroc`,
                `average_precision`, `spearman`, `interquartile_mean`) need it; others ignore it.
            axis_name: The mapped axis, or a tuple of them, over which the rows are split.
            n_resamples: The number of Poisson bootstrap replicates to carry, for `intervals`.
            key: Their PRNG key or integer seed. Accumulators to be merged need different ones.
            cell_masks: Whether masks or weights of `(rows, columns)` data will tell its cells
                apart, for which most metrics need a larger state. Without it the first such
                update changes the shapes, which `scan` and a checkpoint do not allow. Named data
                needs no such word.
        """
        requested = named_metrics(metrics)
        arguments, entries = example_arguments(requested, data_like)
        if (n_resamples is None) != (key is None):
            raise ValueError("n_resamples and key go together. Pass both, or neither.")
        if n_resamples is not None:
            n_resamples = check_count("n_resamples", n_resamples, most=MAX_RESAMPLES)
        tracked = {name: Tracked.of(metric) for name, metric in requested.items()}
        flat = all(len(argument.row_shape) < 2 for argument in arguments)
        spec = Spec(
            metrics=tuple(tracked.items()),
            arguments=arguments,
            entries=entries,
            capacity=None,
            n_resamples=n_resamples,
            axes=_as_axes(axis_name),
            precision=working_float().name,
            first_format=flat and all(x.fits_first_format for x in tracked.values()),
        )
        spec = replace(spec, capacity=_needed_capacity(spec, capacity))
        if spec.first_format and updating.state_size(spec) > MAX_CELLS:
            spec = replace(spec, first_format=False)  # No checkpoint of it can exist.
        spec = _by_cell(spec) if cell_masks or not spec.first_format else spec
        return cls(spec, run(updating.empty, spec, None if key is None else key_words(key)), True)

    def update(
        self, *data: Data, sample_weight: PerRow | None = None, mask: PerRow | None = None
    ) -> "Accumulator":
        """The accumulator with one more batch, of any number of rows.

        A scalar is one row, but a table's scalar entry stands for each unmasked row of its batch.
        A bad value raises in host data. In a JAX array it makes the metrics that read it NaN
        until `reset`, which `check` explains. The cost does not depend on `capacity` in a `scan`,
        or under `jit` with the accumulator donated; otherwise the buffer is copied.
        """
        state = self._checked_state()
        batch = checked_batch(self._spec, data, sample_weight, mask)
        if batch is None:
            return self
        if any(x.by_cell for x in batch.filters) and (spec := _by_cell(self._spec)) != self._spec:
            return Accumulator(spec, _widened(spec, state)).update(
                *data, sample_weight=sample_weight, mask=mask
            )
        return Accumulator(self._spec, run(updating.update, self._spec, state, batch))

    def merge(self, other: "Accumulator") -> "Accumulator":
        """The accumulator of the rows of both, which must have been created alike."""
        if not isinstance(other, Accumulator):
            raise ValueError(
                f"merge takes an Accumulator, got {type(other).__name__}. For a batch use update."
            )
        check_alike(self._spec, other._spec)
        states = self._checked_state(), other._checked_state()
        return Accumulator(self._spec, run(devices.merge_on_devices, self._spec, *states))

    def all_reduce(self) -> "Accumulator":
        """The accumulator of the rows of all devices along `axis_name`, the same on each.

        Call it inside `shard_map` or `pmap`. The result can be updated and reduced again: rows
        that were reduced before still count once.
        """
        if not self._spec.axes:
            raise ValueError("all_reduce needs an axis. Pass axis_name= to Accumulator.create.")
        if not devices.is_mapped(self._spec.axes):
            raise ValueError(
                f"all_reduce must run inside shard_map or pmap over {self._spec.axes}. Under a "
                "plain jit, sharded batches are already counted whole: leave it out."
            )
        return Accumulator(self._spec, run(devices.all_reduce, self._spec, self._checked_state()))

    def compute(self) -> dict[str, Any]:
        """The value of each metric on all the rows so far, by name. With no rows it is NaN."""
        return self._by_name(run(computing.values, self._spec, self._checked_state()))

    def scalars(self) -> dict[str, float]:
        """`compute` as a flat dict of Python floats, for a logger.

        A metric with several values has a key for each, such as `"f1/2"`.
        """
        traits = self._by_name([recipe.traits for recipe in layout_of(self._spec).recipes])
        values = jax.device_get(list(self.compute().values()))
        pairs = zip(traits.items(), values, strict=True)
        parts = (as_scalars(name, value, x.entry_names) for (name, x), value in pairs)
        return {key: number for part in parts for key, number in part.items()}

    def check(self) -> None:
        """Raise a `ValueError` if bad input or a full buffer has made a metric NaN.

        It names each such metric and the likely cause. It waits for the device, so call it
        outside `jit`, as often as you log.
        """
        check_state(self._spec, self._checked_state())

    def intervals(
        self,
        confidence_level: float = 0.95,
        *,
        method: Literal["auto", "expanded", "percentile", "basic"] = "auto",
    ) -> Intervals:
        """The `Interval` of each metric, from the Poisson bootstrap.

        Every row counts in every replicate an independent Poisson(1) number of times, the same
        for all metrics. The ends are NaN after a merge of accumulators that shared a key.

        The default method is `bootstrap`'s `"expanded"`, without the allowances for skew and heavy
        tails, which need the rows.
        """
        if self._spec.n_resamples is None:
            raise ValueError(
                "intervals needs replicates. Pass n_resamples= and key= to Accumulator.create."
            )
        check_choice("method", method, ("auto", "expanded", "percentile", "basic"))
        rule = IntervalRule.checked(method, confidence_level)
        rules = tuple(rule.of_metric(recipe.traits) for recipe in layout_of(self._spec).recipes)
        arrays = run(computing.estimates_and_replicates, self._spec, self._checked_state())
        (found,) = run_light(summarise, (rules, self._spec.n_resamples), *arrays, None)
        return Intervals(self._by_name(found))

    def reset(self) -> "Accumulator":
        """The accumulator as it was created, with the same key."""
        bootstrap = self._checked_state().bootstrap
        state = run(updating.empty, self._spec, bootstrap and bootstrap.key)
        return Accumulator(self._spec, state, True)

    @property
    def overflowed(self) -> Bool[Array, ""]:
        """Whether the rows exceeded `capacity`, which makes the exact rank metrics NaN."""
        state = self._checked_state()
        return jnp.asarray(state.buffer.overflowed if state.buffer else False)

    def __post_init__(self) -> None:
        storing.register_with_flax(Accumulator)

    def __repr__(self) -> str:
        spec = self._spec
        names = [name for name, _ in spec.metrics]
        return f"Accumulator({names}, capacity={spec.capacity}, n_resamples={spec.n_resamples})"

    def _by_name(self, results: Sequence[Any]) -> dict[str, Any]:
        stored = dict(zip(self._spec.distinct, results, strict=True))
        return {name: stored[tracked] for name, tracked in self._spec.metrics}

    def _checked_state(self) -> State:
        if self._spec.precision != working_float().name:
            raise ValueError(
                f"This accumulator holds {self._spec.precision}, but JAX's x64 mode has changed "
                "since it was created. Use it in the mode that it was created in."
            )
        if stacked := jnp.shape(self._state.format_version):
            raise ValueError(
                f"This is a stack of {stacked} accumulators, as pmap and vmap return. Map the "
                "method over it, or after all_reduce take one: jax.tree.map(lambda x: x[0], acc)."
            )
        return self._state


def _by_cell(spec: Spec) -> Spec:
    """The spec that can take masks of single cells, which is the same one if its state can."""
    if spec.by_cell or not any(scope_of(x.column).has_columns for x in layout_of(spec).inputs):
        return spec
    wider = replace(spec, by_cell=True)
    return spec if updating.stored_shapes(wider) == updating.stored_shapes(spec) else wider


def _widened(spec: Spec, state: State) -> State:
    """Sums that were taken over all columns at once cannot be taken apart, so it must be empty."""
    used = state.has_local_rows | state.has_reduced_rows
    if not is_traced(used) and used:
        raise ValueError(
            "This batch has a mask or weights for single cells, but the earlier ones had not. "
            "Pass cell_masks=True to Accumulator.create."
        )
    empty = run(updating.empty, spec, state.bootstrap and state.bootstrap.key)
    return empty._replace(invalid=empty.invalid | used)


def _as_axes(axis_name: Hashable | None) -> tuple[Hashable, ...]:
    if isinstance(axis_name, tuple | list):
        return tuple(axis_name)
    return () if axis_name is None else (axis_name,)


def _needed_capacity(spec: Spec, capacity: int | None) -> int | None:
    needs_buffer = dict(zip(spec.distinct, layout_of(spec).needs_buffer, strict=True))
    ranked = [name for name, tracked in spec.metrics if needs_buffer[tracked]]
    if capacity is not None:
        capacity = check_count("capacity", capacity, most=MAX_ROWS)
    elif ranked:
        raise ValueError(
            f"To be exact, {ranked} must keep every row. Pass capacity=, the most unmasked rows "
            "after all merges. For an AUROC in constant memory use binned_auroc."
        )
    return capacity if ranked else None


def _flatten(acc: Accumulator) -> tuple[list[tuple[Any, Any]], storing.Static]:
    fields = stored_fields(acc._spec)
    children = [(jax.tree_util.DictKey(name), getattr(acc._state, name)) for name in fields]
    return children, storing.Static(acc._spec, acc._template)


def _unflatten(static: storing.Static, children: Any) -> Accumulator:
    state = State(**dict(zip(stored_fields(static.spec), children, strict=True)))
    state = storing.free_to_move(state) if static.template else state
    return Accumulator(static.spec, state, static.template)


jax.tree_util.register_pytree_with_keys(Accumulator, _flatten, _unflatten)
