"""`Accumulator`: metrics over many batches, equal to one call on all their rows.

A metric is a formula of summaries. Most summaries merge, as sums do, so an accumulator keeps their
running totals. One that sorts does not, so the rows that it reads are kept in a buffer. `compute`
then applies the formulas of a single call. For the mean of the batches [1, 2] and [6]:

    batch     total weight   total of the values   compute
    [1, 2]    2              3                     1.5
    [6]       3              9                     3.0

For intervals it keeps those totals once more for each replicate of a Poisson bootstrap.

An accumulator is a `Spec`, which is static, and a `State` of arrays. Each method here checks its
arguments and runs a compiled function of the two. Those are in the other files of this folder:

- `spec`: the plan, the names that its numbers are stored under, and a hash of their meaning.
- `state`: the arrays, and how two states merge, on one device or many.
- `reading`: a batch, checked against the example.
- `updating`: the state of no rows, and the state after one more batch.
- `drawing`: the Poisson bootstrap, which adds a batch to the replicates.
- `computing`: values and intervals, and why some are NaN.
- `storing`: checkpoints and pickles.
- `adapters`: what `jaxmetrics.nnx` and `jaxmetrics.clu` share.
"""

import copy
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool

from jaxmetrics._src.core.exporting import exportable
from jaxmetrics._src.core.limits import (
    MAX_NUMBERS,
    MAX_RESAMPLES,
    MAX_ROWS,
    check_choice,
    check_count,
)
from jaxmetrics._src.core.numerics import working_float
from jaxmetrics._src.core.programs import is_traced, run
from jaxmetrics._src.core.types import Data, Key, PerRow
from jaxmetrics._src.engine.callers import named_metrics
from jaxmetrics._src.engine.metric import Metrics
from jaxmetrics._src.intervals.methods import Alternative, IntervalRule
from jaxmetrics._src.intervals.reports import pairs_of
from jaxmetrics._src.results.types import Comparison, Intervals, logged
from jaxmetrics._src.sampling.bits import key_words
from jaxmetrics._src.streaming import computing, storing, updating
from jaxmetrics._src.streaming.computing import (
    SAME_KEY,
    as_scalars,
    check_comparable,
    check_state,
    report,
)
from jaxmetrics._src.streaming.reading import Update, read_update
from jaxmetrics._src.streaming.spec import (
    Examples,
    Settings,
    Spec,
    check_alike,
    fits_first_format,
    with_copied_options,
)
from jaxmetrics._src.streaming.state import (
    GroupDraws,
    State,
    all_reduce,
    is_mapped,
    merge_on_devices,
    stored_fields,
)


@dataclass(frozen=True, eq=False, repr=False)
class Accumulator:
    """Metrics over many batches, equal to one call on all their rows.

    It is an immutable pytree whose shapes and dtypes never change, so it serves as a `scan` carry
    and as a checkpoint. Later releases open its pickle too. Make one with `Accumulator.create`.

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
        grouped: bool = False,
    ) -> "Accumulator":
        """An accumulator that holds no rows yet.

        Args:
            metrics: A metric, a list of them, or a dict of name to metric: this package's own, or
                from `on`, `define_metric` or `derive`. Their options cannot be traced.
            data_like: A batch, or `ShapeDtypeStruct`s; for metrics from `on`, one table of them.
                It fixes the shape of a row, and whether predictions are labels or scores. Its
                values are not counted, and no class is learnt from them.
            capacity: The most unmasked rows after all merges. Metrics that sort need it: `auroc`,
                `average_precision`, those at a threshold that meets a target, `enrichment_factor`,
                `spearman`, `kendall`, `concordance_index`, `median_absolute_error`, `quantile` and
                `interquartile_mean`. So does `mean_over` with a name. The others ignore it.
            axis_name: The mapped axis, or a tuple of them, over which the rows are split.
            n_resamples: The number of Poisson bootstrap replicates to carry, for `intervals`.
            key: Their PRNG key or integer seed. Accumulators to be merged need different ones,
                unless they draw groups or the named units of `mean_over`: then they need the same.
            cell_masks: Whether masks or weights of `(rows, columns)` data will tell its cells
                apart, for which most metrics need a larger state. Without it the first such
                update changes the shapes, which `scan` and a checkpoint do not allow. Metrics made
                by `on` do not need this option.
            grouped: Whether each update takes `groups`, which the replicates then draw whole.
        """
        requested = {name: with_copied_options(x) for name, x in named_metrics(metrics).items()}
        examples = Examples.of(requested, data_like)
        if (n_resamples is None) != (key is None):
            raise ValueError("n_resamples and key go together. Pass both, or neither.")
        if n_resamples is not None:
            n_resamples = check_count("n_resamples", n_resamples, most=MAX_RESAMPLES)
        elif grouped:
            raise ValueError("grouped=True is for intervals. Pass n_resamples= and key= too.")
        first_format = not grouped and fits_first_format(requested.values(), examples)
        settings = Settings(
            examples,
            capacity,
            n_resamples,
            _as_axes(axis_name),
            working_float().name,
            first_format,
            bool(grouped),
        )
        spec = _with_capacity(Spec.of(requested, settings))
        # No checkpoint can exist of a state that is too large to make.
        if first_format and updating.state_size(spec) > MAX_NUMBERS:
            spec = _with_capacity(Spec.of(requested, settings._replace(first_format=False)))
        # Only a state in the first format can be too narrow for cell masks.
        spec = _by_cell(spec) if cell_masks or not spec.settings.first_format else spec
        state = run(updating.empty, spec, None if key is None else key_words(key))
        return cls(spec, state, _template=True)

    def update(
        self,
        *data: Data,
        sample_weight: PerRow | None = None,
        mask: PerRow | None = None,
        groups: PerRow | None = None,
    ) -> "Accumulator":
        """The accumulator with one more batch, of any number of rows.

        A scalar is one row, but a table's scalar entry stands for each unmasked row of its batch.
        A bad value raises in host data. In a JAX array it makes the metrics that read it NaN
        until `reset`, which `check` explains. The cost does not depend on `capacity` in a `scan`,
        or under `jit` with the accumulator donated; otherwise the buffer is copied.

        A grouped accumulator takes `groups`: an integer id for each row, or for each position of
        packed sequences. A group may span batches, devices and hosts.
        """
        state = self._checked_state()
        read = read_update(self._spec, Update(data, sample_weight, mask, groups))
        if read is None:
            return self
        spec, batch, ids = read
        by_cell = _by_cell(spec) if any(x.by_cell for x in batch.filters) else spec
        if by_cell is not spec:  # The batch is read again, for the wider state.
            wider = Accumulator(by_cell, _widened(by_cell, state))
            return wider.update(*data, sample_weight=sample_weight, mask=mask, groups=groups)
        return Accumulator(spec, run(updating.update, spec, state, batch, ids))

    def merge(self, other: "Accumulator") -> "Accumulator":
        """The accumulator of the rows of both, which must have been created alike."""
        if not isinstance(other, Accumulator):
            raise ValueError(
                f"merge takes an Accumulator, got {type(other).__name__}. For a batch use update."
            )
        check_alike(self._spec, other._spec, "merge")
        states = self._checked_state(), other._checked_state()
        keys = [x.bootstrap.key for x in states if isinstance(x.bootstrap, GroupDraws)]
        if keys and not is_traced(keys) and not np.array_equal(*jax.device_get(keys)):
            raise ValueError(
                f"Cannot merge grouped accumulators that have different keys. {SAME_KEY}"
            )
        merged = run(merge_on_devices, self._spec, *states)
        return Accumulator(self._spec.covering(other._spec.traits), merged)

    def all_reduce(self) -> "Accumulator":
        """The accumulator of the rows of all devices along `axis_name`, the same on each.

        Call it inside `shard_map` or `pmap`. The result can be updated and reduced again: rows
        that were reduced before still count once.
        """
        if not self._spec.settings.axes:
            raise ValueError("all_reduce needs an axis. Pass axis_name= to Accumulator.create.")
        if not is_mapped(self._spec.settings.axes):
            raise ValueError(
                f"all_reduce must run inside shard_map or pmap over {self._spec.settings.axes}. "
                "Under a plain jit, sharded batches are already counted whole: leave it out."
            )
        return Accumulator(self._spec, run(all_reduce, self._spec, self._checked_state()))

    def compute(self) -> dict[str, Any]:
        """The value of each metric on all the rows so far, by name. With no rows it is NaN."""
        return self._spec.by_name(run(computing.values, self._spec, self._checked_state()))

    def scalars(self) -> dict[str, float]:
        """`compute` as a flat dict of Python floats, for a logger.

        A metric with several values has a key for each, such as `"f1/2"`.
        """
        spec, state = self._spec, self._checked_state()
        values, remainders = jax.device_get(run(computing.values_and_remainders, spec, state))
        by_name = spec.by_name(list(zip(values, remainders, spec.traits, strict=True)))
        return logged(x for name, computed in by_name.items() for x in as_scalars(name, *computed))

    def check(self) -> None:
        """Raise a `ValueError` if bad input or a full buffer has made a metric NaN.

        It names each such metric and the likely cause. It waits for the device, so call it
        outside `jit`, as often as you log.
        """
        if not self._stack_shape:
            return check_state(self._spec, self._checked_state())
        for i in range(self._stack_shape[0]):
            try:
                self[i].check()
            except ValueError as error:
                raise ValueError(f"In accumulator {i} of the stack: {error}") from None

    def intervals(
        self,
        confidence_level: float = 0.95,
        *,
        method: Literal["auto", "expanded", "percentile", "basic"] = "auto",
        alternative: Alternative = "two-sided",
    ) -> Intervals:
        """The `Interval` of each metric, from the Poisson bootstrap.

        Every row, or every group, counts in every replicate an independent Poisson(1) number of
        times, the same for all metrics. Without groups, the ends are NaN after a merge of
        accumulators that shared a key.

        The default method is `bootstrap`'s `"expanded"`, without the allowances for skew and heavy
        tails, which need the rows.
        """
        check_choice("method", method, ("auto", "expanded", "percentile", "basic"))
        rule = IntervalRule.checked(method, confidence_level, None, alternative)
        return report([(self._spec, self._checked_state())], rule).intervals()

    @staticmethod
    def compare(
        accumulators: Mapping[str, "Accumulator"],
        baseline: str | None = None,
        correction: Literal["holm"] | None = "holm",
        *,
        confidence_level: float = 0.95,
        alternative: Alternative = "two-sided",
    ) -> Comparison:
        """The paired comparison of grouped accumulators, as `jaxmetrics.compare` gives it.

        They need the same metrics and key, and must have seen the same ids, in any order and
        batches. An example's index serves as its id, so a checkpoint is evaluated once, and can be
        compared with any later one. Inside `jit`, other keys or ids make the result NaN.

        >>> new = jm.Accumulator.create(jm.mean, [0.0], n_resamples=999, key=0, grouped=True)
        >>> best = new.update([3.0, 5.0, 4.0, 8.0], groups=[0, 1, 2, 3])
        >>> last = new.update([7.0, 2.0], groups=[3, 2]).update([2.0, 3.0], groups=[0, 1])
        >>> board = jm.Accumulator.compare({"best": best, "last": last})
        >>> print(board.differences["last", "best"]["mean"].estimate)
        -1.5
        """
        named = isinstance(accumulators, Mapping) and len(accumulators) > 0
        if not (named and all(isinstance(x, Accumulator) for x in accumulators.values())):
            raise ValueError("accumulators must be a dict of name to Accumulator, and not empty.")
        rule = IntervalRule.checked("auto", confidence_level, correction, alternative)
        pairs = pairs_of(list(accumulators), baseline, "accumulators")
        each = {name: (x._spec, x._checked_state()) for name, x in accumulators.items()}
        check_comparable(each)
        return report(list(each.values()), rule, list(each)).comparison(pairs)

    def reset(self) -> "Accumulator":
        """The accumulator as it was created, with the same key."""
        if self._stack_shape:
            return jax.vmap(Accumulator.reset)(self)
        bootstrap = self._checked_state().bootstrap
        state = run(updating.empty, self._spec, bootstrap and bootstrap.key)
        return Accumulator(self._spec, state, _template=True)

    @property
    def overflowed(self) -> Bool[Array, ""]:
        """Whether the rows exceeded `capacity`, which makes the exact rank metrics NaN."""
        state = self._checked_state()
        return run(_overflowed, self._spec.settings.capacity, state.buffer and state.buffer.filled)

    def __getitem__(self, index: int | slice | Array) -> "Accumulator":
        """One of a stack, as `vmap` makes for several seeds. `reset` and `check` take it whole."""
        if not self._stack_shape:
            raise TypeError("Only a stack of accumulators, as vmap returns, can be indexed.")
        # By NumPy where it can be, since JAX would take the last for any past the end.
        places = index if is_traced(index) else np.arange(self._stack_shape[0])[index]
        return jax.tree.map(lambda x: x[places], self)

    @property
    def _stack_shape(self) -> tuple[int, ...]:
        return jnp.shape(self._state.format_version)

    def __getstate__(self) -> dict[str, Any]:
        return storing.described(self._spec, storing.named_leaves(self))

    def __setstate__(self, stored: dict[str, Any]) -> None:
        acc = storing.restored(Accumulator.create, stored)
        vars(self).update(_spec=storing.widened(acc._spec, stored), _state=acc._state)
        self.__post_init__()

    # A copy shares its plan, where a pickle would trace the caller's functions again.

    def __copy__(self) -> "Accumulator":
        return replace(self)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Accumulator":
        return replace(self, _state=copy.deepcopy(self._state, memo))

    def __post_init__(self) -> None:
        storing.register_with_flax(Accumulator)

    def __repr__(self) -> str:
        settings, names = self._spec.settings, [x.name for x in self._spec.tracked]
        sizes = f"capacity={settings.capacity}, n_resamples={settings.n_resamples}"
        return f"Accumulator({names}, {sizes})"

    def _checked_state(self) -> State:
        """The state, unless it is a stack of them or JAX's precision has changed."""
        if self._spec.settings.precision != working_float().name:
            raise ValueError(
                f"This accumulator holds {self._spec.settings.precision}, but JAX's x64 mode has "
                "changed since it was created. Use it in the mode that it was created in."
            )
        if stacked := self._stack_shape:
            raise ValueError(
                f"This is a stack of {stacked} accumulators, as pmap and vmap return. Map the "
                "method over it, or take one with acc[i]."
            )
        return self._state


def _by_cell(spec: Spec) -> Spec:
    """The spec that can take masks of single cells, which is the same one if its state can."""
    if spec.settings.by_cell or not any(x.has_columns for x in spec.plan.inputs.scopes):
        return spec
    wider = spec.with_settings(by_cell=True)
    return spec if updating.stored_shapes(wider) == updating.stored_shapes(spec) else wider


def _widened(spec: Spec, state: State) -> State:
    """Sums that were taken over all columns at once cannot be taken apart, so it must be empty."""
    used = state.has_local_rows | state.has_reduced_rows
    if not is_traced(used) and jax.device_get(used):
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


def _overflowed(capacity: int | None, filled: Array | None) -> Bool[Array, ""]:
    return jnp.asarray(filled is not None and capacity is not None and filled > capacity)


def _with_capacity(spec: Spec) -> Spec:
    """With its capacity checked, or dropped if no metric needs one."""
    ranked = [x.name for x in spec.tracked if spec.layout.needs_buffer[x.output]]
    capacity = spec.settings.capacity
    if capacity is not None:
        capacity = check_count("capacity", capacity, most=MAX_ROWS)
    elif ranked:
        raise ValueError(
            f"To be exact, {ranked} must keep every row. Pass capacity=, the most unmasked rows "
            "after all merges. For an AUROC in constant memory use binned_auroc."
        )
    return spec.with_settings(capacity=capacity if ranked else None)


# --------------------------------------------------------------------------------------------------
# The accumulator as a pytree
# --------------------------------------------------------------------------------------------------


def _flatten(acc: Accumulator) -> tuple[list[tuple[Any, Any]], storing.Static]:
    fields = stored_fields(acc._spec)
    children = [(jax.tree_util.DictKey(name), getattr(acc._state, name)) for name in fields]
    return children, storing.Static(acc._spec, acc._template)


def _unflatten(static: storing.Static, children: Any) -> Accumulator:
    state = State(**dict(zip(stored_fields(static.spec), children, strict=True)))
    state = storing.free_to_move(state) if static.template else state
    return Accumulator(static.spec, state, static.template)


jax.tree_util.register_pytree_with_keys(Accumulator, _flatten, _unflatten)
exportable(Accumulator)

# A pickle names its class by this. Doctest then takes it for an import, unless it is listed.
Accumulator.__module__ = "jaxmetrics"
__test__ = {"Accumulator": Accumulator}
