"""An accumulator's values for a logger, and the reasons why some are NaN."""

import textwrap

import jax
import numpy as np
from jaxtyping import PyTree

from jaxmetrics._src.core.programs import is_traced, run
from jaxmetrics._src.engine.computation import Output
from jaxmetrics._src.engine.recipes import Traits
from jaxmetrics._src.inputs.readers import MISSING, Checks
from jaxmetrics._src.streaming.computing import splits_a_unit
from jaxmetrics._src.streaming.signatures import per_row_digests
from jaxmetrics._src.streaming.spec import Spec
from jaxmetrics._src.streaming.state import GroupDraws, State, is_foreign

SAME_KEY = "A group's counts follow from the key, so create grouped accumulators with the same one."


def as_scalars(
    name: str, value: PyTree, remainder: PyTree | None, traits: Traits
) -> dict[str, float]:
    """Each number of a metric's value, under a path such as `"f1/2"`."""
    if remainder is not None:
        value = jax.tree.map(
            lambda x, rest: x.astype(float) + np.nan_to_num(rest), value, remainder
        )
    scalars = {}
    for path, leaf in jax.tree.leaves_with_path(value):
        fields = [jax.tree_util.keystr((key,), simple=True) for key in path]
        by_axis = (*traits.slice_names, *[traits.entry_names] * leaf.ndim)
        for index in np.ndindex(leaf.shape):
            places = (names[i] if names else i for names, i in zip(by_axis, index, strict=False))
            scalars["/".join(map(str, (name, *fields, *places)))] = float(leaf[index])
    return scalars


def check_state(spec: Spec, state: State) -> None:
    if is_traced(state):
        raise ValueError("check() raises on the host. Return the accumulator from jit first.")
    on_host = jax.device_get(state._replace(buffer=None, bootstrap=None))
    if is_foreign(spec, on_host):
        raise ValueError(
            "Every metric is NaN: this state comes from a checkpoint of other metrics, options or "
            "shapes. Restore it into an accumulator that was created as the saved one was. Defined "
            "metrics that share a name must also keep the names that you track them under."
        )
    layout, capacity, names = spec.layout, spec.settings.capacity, dict(spec.layout.summed)
    full = bool(state.buffer and jax.device_get(state.buffer.filled) > state.buffer.capacity)
    findings: dict[str, list[str]] = {}
    for x in spec.tracked:
        output = layout.computation.outputs[x.output]
        sums = [on_host.sums[names[i]] for i in output.terms if i in names]
        if on_host.invalid[x.slot] or any(np.isnan(own).any() for own in jax.tree.leaves(sums)):
            findings.setdefault(_likely_causes(spec, output), []).append(x.name)
        elif full and layout.needs_buffer[x.output]:
            cause = f"the buffer is full. Raise capacity, now {capacity:,}, to hold every row."
            findings.setdefault(cause, []).append(x.name)
    if findings:
        lines = (f"{', '.join(map(repr, own))}: NaN because {x}" for x, own in findings.items())
        raise ValueError("\n".join(lines))
    check_groups(spec, state)


def check_groups(spec: Spec, state: State) -> None:
    """Raise if a grouped accumulator's replicates are no bootstrap. Inside `jit` they are NaN."""
    if not isinstance(state.bootstrap, GroupDraws) or is_traced(state):
        return
    if jax.device_get(state.bootstrap.spoiled):
        raise ValueError(f"The intervals are NaN, after a merge across keys. {SAME_KEY}")
    may_split = spec.settings.grouped or len(spec.plan.unit_ids) > 1
    if spec.plan.unit_ids and may_split and jax.device_get(run(splits_a_unit, spec, state)):
        raise ValueError(
            "The intervals are NaN, since the rows of one unit of mean_over were in different "
            "groups. A unit is drawn whole, so pass groups that join units and split none."
        )


def _likely_causes(spec: Spec, output: Output) -> str:
    """A state records only that a check failed, so this lists the checks that its readers make."""
    causes, data = [], spec.settings.examples.stand_ins()
    for source in (spec.plan.inputs.each[i] for own in output.inputs for i in own):
        column, reader = data.column(source.source), source.reader
        checks, tail = Checks(column.name), () if reader.squeezed else column.shape[reader.axes :]
        reader.apply(np.zeros((1, *tail), column.values.dtype), checks, source.operands)
        rare = (MISSING, "been compared", "a value too large", "only values too small")
        causes += [
            f"{column.name} had {x.cause}. {x.cure}"
            for x in checks.faults
            if not x.cause.startswith(rare)
        ]
        if checks.negatives:
            causes.append(f"{column.name} had more than two labels. Pass labels or num_classes.")
    if per_row_digests(spec.layout.computation.terms[i] for i in output.terms):
        causes.append("per_row gave NaN or infinity, as for 0 / 0.")
    causes.append("An unmasked value was NaN, a weight negative, or a mask neither 0 nor 1.")
    if spec.settings.axes:
        causes.append("Rows were added both inside and outside the mapped axis.")
    listed = textwrap.indent("\n".join(dict.fromkeys(causes)), "  - ")
    return f"of bad input since the last reset. The likely causes:\n{listed}"
