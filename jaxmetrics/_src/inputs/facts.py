"""All that planning may know of a call's data.

A plan is made from the answers to a few questions, such as an argument's dtype or the labels in it.
A later call that gives the same answers needs the same plan, and so gets the one that was kept.
"""

from collections.abc import Hashable
from typing import NamedTuple, Protocol, TypeAlias, TypeVar

import jax
import numpy as np

from jaxmetrics._src.core.limits import MAX_ROWS, check_count
from jaxmetrics._src.core.numerics import along_rows
from jaxmetrics._src.core.programs import is_traced
from jaxmetrics._src.inputs.call import CallData, Scope, Source
from jaxmetrics._src.inputs.columns import is_text
from jaxmetrics._src.inputs.readers import reduced

Answer = TypeVar("Answer", bound=Hashable, covariant=True)

GLANCE = 64  # So many values nearly always show what kind of data it is not.


class Question(Protocol[Answer]):
    def answer(self, data: CallData) -> Answer: ...


# A question that is asked of every call that uses a plan. Its answer is a warning, or None.
DataWarning: TypeAlias = Question[str | None]


class Facts:
    """Answers the questions of one round of planning, and remembers them."""

    def __init__(self, data: CallData) -> None:
        self.data = data
        self.asked: list[tuple[Question[Hashable], Hashable]] = []
        self.data_warnings: list[DataWarning] = []

    def ask(self, question: Question[Answer]) -> Answer:
        answer = question.answer(self.data)
        if not any(type(x) is type(question) and x == question for x, _ in self.asked):
            self.asked.append((question, answer))
        return answer


class ColumnType(NamedTuple):
    row_shape: tuple[int, ...]
    dtype: np.dtype
    on_host: bool
    has_missing: bool


class TypeOf(NamedTuple):
    source: Source

    def answer(self, data: CallData) -> ColumnType:
        column = data.column(self.source)
        return ColumnType(
            column.shape[1:], column.values.dtype, column.on_host, column.missing is not None
        )


class RowsOf(NamedTuple):
    """Few metrics ask this, so that one plan serves data of any length."""

    source: Source

    def answer(self, data: CallData) -> int:
        return data.rows_at_once or len(data.column(self.source).values)


class SizeWithinLimit(NamedTuple):
    """It raises, unless the column's numbers could all be rows."""

    source: Source
    what: str

    def answer(self, data: CallData) -> None:
        check_count(self.what, data.column(self.source).values.size, least=0, most=MAX_ROWS)


class OnlyZerosAndOnes(NamedTuple):
    source: Source
    scope: Scope

    def answer(self, data: CallData) -> bool:
        values = data.column(self.source).values
        if not (data.is_complete and isinstance(values, np.ndarray)) or is_text(values):
            return False
        others = ~np.isin(values.flat[:GLANCE], (0, 1))
        if others.any() and not (data.mask or self.scope.masks):
            return False
        masks = [x.values for x in data.masks_of(self.scope)]
        if is_traced(masks):
            return False
        others = (values != 0) & (values != 1)
        for mask in jax.device_get(masks):
            others &= along_rows(reduced(mask != 0, self.scope.ndim), others)
        return not others.any()
