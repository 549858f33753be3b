"""Subgroups as models of a study, each of which sees only its own rows."""

import itertools
from typing import NamedTuple

import numpy as np

from jaxmetrics._src.core.limits import check_cells
from jaxmetrics._src.inputs.padding import fine_bucket
from jaxmetrics._src.sampling.base import Sampler
from jaxmetrics._src.sampling.categories import CategorySampler

_MOST_SIZES = 3  # Each size is compiled apart.


class Subsets(NamedTuple):
    """Subgroups of like size share a table of their rows' places, which -1 fills up."""

    tables: list[np.ndarray]
    codes: np.ndarray  # Each row's subgroup.
    places: list[int]  # Where each subgroup stands when the tables are laid end to end.


def subsets_of(codes: np.ndarray, count: int, sampler: Sampler, in_place: bool) -> Subsets:
    """`codes` are -1 for masked rows. With `in_place`, no subgroup's rows are moved."""
    everyone = list(range(count))
    if isinstance(sampler, CategorySampler):  # The subgroup is the last digit of a category.
        return Subsets(
            [np.arange(sampler.size, dtype=np.int32).reshape(-1, count).T], codes, everyone
        )
    if in_place:
        check_cells("The subgroups' rows", count * len(codes), "Use fewer subgroups.")
        own = codes[None] == np.arange(count)[:, None]
        return Subsets([np.where(own, np.arange(len(codes), dtype=np.int32), -1)], codes, everyone)
    sizes = np.bincount(codes + 1, minlength=count + 1)
    rows = np.split(np.argsort(codes, kind="stable").astype(np.int32), np.cumsum(sizes)[:-1])[1:]
    tables, order = [], []
    for members in _by_size(sizes[1:]):
        width = fine_bucket(int(sizes[1:][members].max()))
        tables.append(
            np.stack(
                [np.pad(rows[i], (0, width - len(rows[i])), constant_values=-1) for i in members]
            )
        )
        order += members.tolist()
    return Subsets(tables, codes, np.argsort(order).tolist())


def _by_size(sizes: np.ndarray) -> list[np.ndarray]:
    """As few classes as keep the padding below half of the rows, largest first."""
    order = np.argsort(-sizes, kind="stable")
    ends = [0, len(sizes)]

    def room(ends: list[int]) -> int:
        return sum((b - a) * sizes[order[a]] for a, b in itertools.pairwise(sorted(ends)))

    while len(ends) <= _MOST_SIZES and room(ends) > 1.5 * sizes.sum() + 64 * len(sizes):
        ends.append(min(range(1, len(sizes)), key=lambda cut: room([*ends, cut])))
    return [order[a:b] for a, b in itertools.pairwise(sorted(set(ends)))]
