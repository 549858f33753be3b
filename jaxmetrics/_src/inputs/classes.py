"""Find the classes of host data as scikit-learn does: the sorted labels that occur."""

from typing import Any, TypeAlias

import numpy as np

from jaxmetrics._src.core.compiling import is_traced
from jaxmetrics._src.core.types import Label
from jaxmetrics._src.inputs.columns import is_floating, is_text
from jaxmetrics._src.inputs.scopes import Observed

Classes: TypeAlias = tuple[Label, ...]

_GLANCE = 64  # So many scores nearly always show that they are not labels.


def found_classes(*columns: Observed) -> Classes | None:
    """The labels of unmasked observations, with those that other models of the call have shown.

    It is None if they may not be learnt, cannot be seen from the host, or are not all labels.
    """
    parts = [own_classes(column) for column in columns]
    if any(part is None for part in parts):
        return None
    call, names = columns[0].call, tuple(column.name for column in columns)
    found = call.seen.setdefault((names, columns[0].scope.identity), set())
    found.update(*parts)
    if len({isinstance(label, str) for label in found}) > 1:
        raise ValueError(f"{' and '.join(names)} mix strings and numbers. Give them one type.")
    return tuple(sorted(found))


def own_classes(column: Observed) -> set[Label] | None:
    call = column.call
    if call is None or call.seen is None or not column.on_host:
        return None
    key = "classes", column.name, column.scope.identity
    if key not in call.cache:
        call.cache[key] = _distinct(column)
    return call.cache[key]


def _distinct(column: Observed) -> set[Label] | None:
    x, scope = np.asarray(column.values).ravel(), column.scope
    kept = None if column.missing is None else ~column.missing.ravel()
    if column.call.mask or scope.masks or scope.ignore_index is not None:
        if (counted := column.call.counted(scope)) is None:
            return None
        kept = counted.ravel() if kept is None else counted.ravel() & kept
    x = x if kept is None else x[kept]
    if is_floating(x):
        with np.errstate(invalid="ignore"):
            if any(np.any(part.astype(np.float64) % 1 != 0) for part in (x[:_GLANCE], x)):
                return None
        return {int(label) for label in np.unique(x.astype(np.float64))}
    # The two extremes are quicker to find than to sort, and usually they are all.
    if len(x) and not is_text(x) and int(most := x.max()) - int(least := x.min()) <= 1:
        return {least.item(), most.item()}
    return set(np.unique(x).tolist())


def checked_labels(labels: Any) -> Classes | None:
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


def checked_label(name: str, label: Any) -> Label:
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
