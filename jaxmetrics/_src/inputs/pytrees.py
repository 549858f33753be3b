"""Data that is a pytree: a caller's function gets it whole, and a metric of values stacks it.

Either way each leaf is read as a column of its own, so the rest of the package sees only arrays.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import jax
from jax.tree_util import PyTreeDef

from jaxmetrics._src.core.types import Data
from jaxmetrics._src.inputs.call import CallData, Source
from jaxmetrics._src.inputs.columns import Column, is_scalar, side_by_side


class Nesting(NamedTuple):
    """Where a pytree has its arrays."""

    structure: PyTreeDef
    paths: tuple[str, ...]  # Of each leaf, such as "v/l2".

    @classmethod
    def of(cls, tree: Data) -> Self:
        """A list of numbers is one array, unless scalars stand beside it."""
        leaves, structure = jax.tree.flatten_with_path(tree, _lists_numbers)
        if any(is_scalar(leaf) for _, leaf in leaves):
            leaves, structure = jax.tree.flatten_with_path(tree)
        paths = (jax.tree_util.keystr(path, simple=True, separator="/") for path, _ in leaves)
        return cls(structure, tuple(paths))

    def sources(self, whole: Source) -> tuple["Leaf", ...]:
        return tuple(Leaf(whole, self.structure, i, path) for i, path in enumerate(self.paths))


def trees_among(arguments: Sequence[Data], *, sequences: bool) -> tuple[Nesting | None, ...]:
    """The tree of each argument, or None for one that is a single array.

    A plain tuple or list is an array of rows, as in NumPy. With `sequences`, for a JAX function, a
    tuple of arrays is a pytree. So is a list of them, unless it could well be a list of rows.
    """
    lengths = {len(x) for x in arguments if getattr(x, "ndim", 0) and not isinstance(x, Column)}

    def is_tree(x: Data) -> bool:
        if type(x) not in (list, tuple):
            return not jax.tree_util.all_leaves([x]) and x is not None
        if not sequences or _lists_numbers(x):
            return False
        shapes = {getattr(item, "shape", None) for item in x}
        if isinstance(x, tuple) or len(shapes) > 1 or None in shapes:
            return True
        return len(x) not in lengths and (len(x[0]) in lengths or len(x) < len(x[0]))

    return tuple(Nesting.of(x) if is_tree(x) else None for x in arguments)


def _lists_numbers(x: Data) -> bool:
    """Whether it is a list or tuple, perhaps of others, that starts with a number."""
    if type(x) not in (list, tuple):
        return False
    first = next((item for item in x if item is not None), 0)
    return is_scalar(first) or _lists_numbers(first)


class TreesOf(NamedTuple):
    """The question of `trees_among`, for a plan."""

    sources: tuple[Source, ...]
    sequences: bool

    def answer(self, data: CallData) -> tuple[Nesting | None, ...]:
        if data.trees is not None:
            return tuple(data.trees.get(source) for source in self.sources)
        return trees_among([x.given(data) for x in self.sources], sequences=self.sequences)


@dataclass(frozen=True)
class Leaf(Source):
    whole: Source
    structure: PyTreeDef
    index: int
    path: str

    @property
    def name(self) -> str:
        return f"{self.whole.name}/{self.path}"

    def column(self, data: CallData) -> Column:
        return data.converted(self.name, self.given(data))

    def given(self, data: CallData) -> Data:
        def flatten() -> list[Data]:
            return self.structure.flatten_up_to(self.whole.given(data))  # type: ignore[attr-defined]

        return data.once((Leaf, self.whole), flatten)[self.index]


@dataclass(frozen=True)
class Stacked(Source):
    """The leaves of a pytree as one array, with a column for each."""

    whole: Source
    leaves: tuple[Leaf, ...]

    @property
    def name(self) -> str:
        return self.whole.name

    @property
    def parts(self) -> tuple[Source, ...]:
        return self.leaves

    def column(self, data: CallData) -> Column:
        named = {leaf.name: leaf.given(data) for leaf in self.leaves}
        if len(named) < len(self.leaves):
            paths = [leaf.path for leaf in self.leaves]
            raise ValueError(f"Two leaves of {self.name} have one path, in {paths}. Rename one.")
        for name, leaf in named.items():
            data.shared.row_order.check(name, leaf)
        return data.converted(self.name, side_by_side(named))
