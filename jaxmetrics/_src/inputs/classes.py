"""Find the classes of host data as scikit-learn does: the sorted labels that occur."""

from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from jaxmetrics._src.core.programs import is_traced
from jaxmetrics._src.core.types import Data, Label
from jaxmetrics._src.inputs.arguments import Argument
from jaxmetrics._src.inputs.call import CallData, Scope, Source
from jaxmetrics._src.inputs.columns import is_floating, is_text
from jaxmetrics._src.inputs.facts import GLANCE

Classes: TypeAlias = tuple[Label, ...]


def found_classes(*arguments: Argument) -> Classes | None:
    """The labels of unmasked observations, with those that other models of the call have shown.

    It is None if they may not be learnt, cannot be seen from the host, or are not all labels.
    """
    first = arguments[0]
    return first.facts.ask(_SharedLabels(tuple(x.source for x in arguments), first.scope))


def own_classes(argument: Argument) -> frozenset[Label] | None:
    """`found_classes`, of this model alone."""
    return argument.facts.ask(_LabelsIn(argument.source, argument.scope))


@dataclass(frozen=True)
class _LabelsIn:
    source: Source
    scope: Scope

    def answer(self, data: CallData) -> frozenset[Label] | None:
        return data.once(self, lambda: _distinct(data.known_values(self.source, self.scope)))


@dataclass(frozen=True)
class _SharedLabels:
    sources: tuple[Source, ...]
    scope: Scope

    def answer(self, data: CallData) -> Classes | None:
        parts = [_LabelsIn(source, self.scope).answer(data) for source in self.sources]
        if None in parts:
            return None
        found = data.shared.labels.setdefault(self, set())
        found.update(*filter(None, parts))
        if len({isinstance(label, str) for label in found}) > 1:
            names = " and ".join(source.name for source in self.sources)
            raise ValueError(f"{names} mix strings and numbers. Give them one type.")
        return tuple(sorted(found))


def _distinct(values: np.ndarray | None) -> frozenset[Label] | None:
    if values is None:
        return None
    x = values.ravel()
    if is_floating(x):
        with np.errstate(invalid="ignore"):
            if any((part.astype(np.float64) % 1 != 0).any() for part in (x[:GLANCE], x)):
                return None
        return frozenset(int(label) for label in np.unique(x.astype(np.float64)))
    # The two extremes are quicker to find than to sort, and usually they are all.
    if len(x) and not is_text(x) and int(most := x.max()) - int(least := x.min()) <= 1:
        return frozenset({least.item(), most.item()})
    return frozenset(np.unique(x).tolist())


def checked_labels(labels: Data | None) -> Classes | None:
    if labels is None:
        return None
    listed: Any = [] if isinstance(labels, str) or is_traced(labels) else np.asarray(labels, object)
    classes = tuple(checked_label("Each of labels", label) for label in np.ravel(listed))
    kinds = {type(label) is str for label in classes}
    if len(kinds) != 1 or len(set(classes)) < len(classes) or np.ndim(listed) != 1:
        raise ValueError(
            "labels must list one or more different classes, all numbers or all strings, and be "
            f"static under jit; got {labels!r}."
        )
    return classes


def checked_label(name: str, label: object) -> Label:
    if isinstance(label, np.generic):
        label = label.item()
    if isinstance(label, str):
        return label
    if isinstance(label, int | float) and float(label).is_integer():
        return int(label)
    raise ValueError(
        f"{name} must be a whole number, a boolean or a string, and static under jit; "
        f"got {label!r}."
    )
