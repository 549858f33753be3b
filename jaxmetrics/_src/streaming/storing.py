"""How an accumulator is stored: in the checkpoints of Orbax and Flax, and in a pickle.

A checkpoint holds only the arrays, and is restored into an accumulator that the caller has created.

A pickle holds the call that creates the accumulator, and the arrays of its checkpoint.

It holds only Python's own containers, NumPy arrays, and what the caller passed in, such as a
function or the class of a named tuple. So it lasts for as long as the public names do. That of
`Accumulator.create({"loss": on(mean, "x", pooled=True)}, batch)` is

    {"version": 1,
     "metrics": {"loss": (("on", (("metric", "mean"), {}), ["x"], None, None), {"pooled": True})},
     "data_like": [{"x": <an array of no rows>}],
     "options": {"capacity": None, ...}, "x64": False, "widened": {},
     "arrays": {"format_version": 1, "sums/weight/high": ..., ...}}

where each metric is the call that makes it, and the options that are bound to the result. Later
releases must read all of this, so add to it but change no meaning.
"""

import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias

import jax
import numpy as np

from jaxmetrics._src.core.types import Tree
from jaxmetrics._src.engine.metric import Builtin, Metric, builtin_named
from jaxmetrics._src.inputs.call import NameList
from jaxmetrics._src.metrics.custom import Defined, Derived, define_metric, derive
from jaxmetrics._src.metrics.wrappers import MeanOver, On, Per, mean_over, on, per
from jaxmetrics._src.streaming.spec import Spec
from jaxmetrics._src.streaming.state import State

# --------------------------------------------------------------------------------------------------
# Checkpoints
# --------------------------------------------------------------------------------------------------


@dataclass(frozen=True)
class Static:
    """The part of an accumulator's pytree that is not arrays."""

    spec: Spec
    template: bool = field(compare=False)  # As `Accumulator._template`.


def free_to_move(state: State) -> State:
    """Orbax commits what it restores to its template's device, though the template was not.

    A batch on other devices could then not be added, and inside the caller's `jit` nothing of
    ours could move the state.
    """

    def is_pinned(x: Any) -> bool:
        concrete = isinstance(x, jax.Array) and not isinstance(x, jax.core.Tracer)
        return concrete and x.committed and x.devices() == {jax.local_devices()[0]}

    if is_pinned(state.format_version) and all(map(is_pinned, jax.tree.leaves(state))):
        return jax.device_put(jax.device_get(state))
    return state


def register_with_flax(kind: type) -> None:
    """`flax.serialization` looks inside no unknown pytree. Importing it would take a second."""
    if serialization := sys.modules.get("flax.serialization"):
        serialization.register_serialization_state(kind, named_leaves, from_named_leaves, True)


def named_leaves(tree: Any) -> dict[str, Any]:
    leaves = jax.tree.leaves_with_path(tree)
    return {jax.tree_util.keystr(path, simple=True, separator="/"): x for path, x in leaves}


def from_named_leaves(like: Any, stored: dict[str, Any]) -> Any:
    leaves = sys.modules["flax.serialization"].from_state_dict(named_leaves(like), stored)
    return jax.tree.unflatten(jax.tree.structure(like), leaves.values())


# --------------------------------------------------------------------------------------------------
# Pickles
# --------------------------------------------------------------------------------------------------


VERSION = 1
_FROM_A_LATER_RELEASE = "It may come from a later release of jaxmetrics: upgrade to open it."

MetricCall: TypeAlias = tuple[tuple[Any, ...], dict[str, Any]]


def described(spec: Spec, arrays: Mapping[str, Any]) -> dict[str, Any]:
    """What a pickle holds. `restored` and `widened` read it back."""
    settings, data_like = spec.settings, list(spec.settings.examples.data_like())
    if settings.examples.entries:
        data_like = [{str(k) if isinstance(k, NameList) else k: x for k, x in data_like[0].items()}]
    # What `Spec.covering` has changed, where floats have joined booleans.
    traits = spec.by_name(list(zip(spec.traits, spec.plan.traits, strict=True)))
    return {
        "version": VERSION,
        "metrics": {name: _call_of(metric) for name, metric in spec.metrics.items()},
        "data_like": data_like,
        "options": {
            "capacity": settings.capacity,
            "axis_name": settings.axes,
            "n_resamples": settings.n_resamples,
            "cell_masks": settings.by_cell,
            "grouped": settings.grouped,
        },
        "x64": settings.precision == "float64",
        "widened": {
            name: (now.bounds, now.higher_is_better, now.trials is not None)
            for name, (now, planned) in traits.items()
            if now != planned
        },
        # JAX's own arrays are pickled by a private name of JAX's.
        "arrays": {k: np.array(x) if isinstance(x, jax.Array) else x for k, x in arrays.items()},
    }


def restored(create: Callable[..., Tree], stored: Mapping[str, Any]) -> Tree:
    """What `create` makes, with the stored arrays. They stay on the host until they are used."""
    if stored["version"] != VERSION:
        raise ValueError(f"This accumulator was pickled in another format. {_FROM_A_LATER_RELEASE}")
    metrics = {name: _metric_of(call) for name, call in stored["metrics"].items()}
    key = None if stored["options"]["n_resamples"] is None else 0  # The arrays hold the true one.
    with jax.enable_x64(stored["x64"]):
        like = jax.eval_shape(
            lambda: create(metrics, *stored["data_like"], key=key, **stored["options"])
        )
    arrays, names = stored["arrays"], named_leaves(like)
    if unmatched := sorted(arrays.keys() ^ names.keys()):
        raise ValueError(
            f"This pickled accumulator differs in the arrays {unmatched} from one that is created "
            "with its metrics now. If a function of yours has changed, restore its earlier form."
        )
    return jax.tree.unflatten(jax.tree.structure(like), [arrays[name] for name in names])


def widened(spec: Spec, stored: Mapping[str, Any]) -> Spec:
    """The spec with the traits that `Spec.covering` had changed when it was pickled."""
    traits = list(spec.traits)
    for metric in spec.tracked:
        if metric.name in stored["widened"]:
            bounds, higher_is_better, has_trials = stored["widened"][metric.name]
            planned = traits[metric.output]
            traits[metric.output] = replace(
                planned,
                bounds=bounds,
                higher_is_better=higher_is_better,
                trials=planned.trials if has_trials else None,
            )
    return replace(spec, traits=tuple(traits))


def _call_of(metric: Metric) -> MetricCall:
    call: tuple[Any, ...]
    match metric:
        case Builtin():
            call = "metric", metric.name
        case On():
            names = [list(x.names) if isinstance(x, NameList) else x for x in metric.names]
            call = "on", _call_of(metric.inner), names, metric.mask, metric.sample_weight
        case Per(values=values, ids=ids):
            slices = dict(zip(values, ids, strict=True)) if values and ids else values
            call = "per", _call_of(metric.inner), metric.entry, slices
        case MeanOver():
            call = "mean_over", _call_of(metric.inner), metric.entry, metric.weight
        case Defined(traits=traits):
            declared = {"bounds": traits.bounds, "higher_is_better": traits.higher_is_better}
            call = "define_metric", metric.name, metric.per_row, metric.formula, declared
        case Derived(traits=traits):
            declared = {"bounds": traits.bounds, "higher_is_better": traits.higher_is_better}
            parts = list(map(_call_of, metric.metrics))
            call = "derive", metric.name, metric.formula, parts, declared
        case _:
            raise TypeError(f"{metric!r} is of a kind that a pickle cannot describe.")
    return call, dict(metric.options)


def _metric_of(stored: MetricCall) -> Metric:
    call, options = stored
    metric: Metric | None = None
    match call:
        case "metric", name:
            metric = builtin_named(name)
        case "on", inner, names, mask, sample_weight:
            metric = on(_metric_of(inner), *names, mask=mask, sample_weight=sample_weight)
        case "per", inner, name, values:
            metric = per(_metric_of(inner), name, values)
        case "mean_over", inner, name, weight:
            metric = mean_over(_metric_of(inner), name, weight=weight)
        case "define_metric", name, per_row, formula, declared:
            metric = define_metric(name, per_row, formula, **declared)
        case "derive", name, formula, parts, declared:
            metric = derive(name, formula, *map(_metric_of, parts), **declared)
    if metric is None:
        raise ValueError(f"This pickle holds an unknown metric, {call}. {_FROM_A_LATER_RELEASE}")
    return metric.bound(options)
