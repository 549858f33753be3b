"""An accumulator's values for a logger, and the reasons why some are NaN."""

import textwrap
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jaxmetrics._src.core.compiling import is_traced
from jaxmetrics._src.core.types import Label
from jaxmetrics._src.engine.recipe import Recipe
from jaxmetrics._src.inputs.readers import MISSING, Checks, apply_reader
from jaxmetrics._src.streaming.layout import layout_of
from jaxmetrics._src.streaming.spec import Spec
from jaxmetrics._src.streaming.state import State, is_foreign
from jaxmetrics._src.summaries.means import DefinedMeans


def as_scalars(name: str, value: Any, entry_names: Sequence[Label] | None) -> dict[str, float]:
    """Each number of a metric's value, under a path such as `"f1/2"`."""
    scalars = {}
    for path, leaf in jax.tree.leaves_with_path(value):
        fields = [jax.tree_util.keystr((key,), simple=True) for key in path]
        for index in np.ndindex(leaf.shape):
            places = (entry_names[i] if entry_names else i for i in index)
            scalars["/".join(map(str, (name, *fields, *places)))] = float(leaf[index])
    return scalars


def check_state(spec: Spec, state: State) -> None:
    if is_traced(state):
        raise ValueError("check() raises on the host. Return the accumulator from jit first.")
    if is_foreign(spec, state):
        raise ValueError(
            "Every metric is NaN: this state comes from a checkpoint of other metrics, options or "
            "shapes. Restore it into an accumulator that was created as the saved one was."
        )
    layout = layout_of(spec)
    invalid, sums = jax.device_get((state.invalid, state.sums))
    full = bool(state.buffer and state.buffer.overflowed)
    findings: dict[str, list[str]] = {}
    for name, tracked in spec.metrics:
        i = spec.distinct.index(tracked)
        own = [sums[layout.summed[t]] for t in layout.plan.formulas[i].terms if t in layout.summed]
        if invalid[i] or any(np.isnan(x).any() for x in jax.tree.leaves(own)):
            findings.setdefault(_likely_causes(spec, layout.recipes[i]), []).append(name)
        elif full and layout.needs_buffer[i]:
            cause = f"the buffer is full. Raise capacity, now {spec.capacity:,}, to hold every row."
            findings.setdefault(cause, []).append(name)
    if findings:
        lines = (f"{', '.join(map(repr, names))}: NaN because {x}" for x, names in findings.items())
        raise ValueError("\n".join(lines))


def _likely_causes(spec: Spec, recipe: Recipe) -> str:
    """A state records only that a check failed, so this lists the checks that its readers make."""
    causes = []
    for source in recipe.inputs:
        column, checks = source.column, Checks(source.column.name)
        row = np.zeros((1, *column.shape[1:]), column.values.dtype)
        apply_reader(checks, source.reader, row, source.operands)
        rare = (MISSING, "been compared", "a value too large", "only values too small")
        causes += [
            f"{column.name} had {x.cause}. {x.cure}"
            for x in checks.faults
            if not x.cause.startswith(rare)
        ]
        if checks.negatives:
            causes.append(f"{column.name} had more than two labels. Pass labels or num_classes.")
    if any(isinstance(use.summary, DefinedMeans) for use in recipe.uses):
        causes.append("per_row gave NaN or infinity, as for 0 / 0.")
    causes.append("An unmasked value was NaN, a weight negative, or a mask neither 0 nor 1.")
    if spec.axes:
        causes.append("Rows were added both inside and outside the mapped axis.")
    listed = textwrap.indent("\n".join(dict.fromkeys(causes)), "  - ")
    return f"of bad input since the last reset. The likely causes:\n{listed}"
