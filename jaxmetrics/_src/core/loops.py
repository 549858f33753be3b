"""Loops that compile their body once, and bound the memory that it takes.

`in_chunks` goes over replicates, and `in_turn` over models or columns. `each_apart` and
`alike_together` are two ways to map over a Python list: the second traces like items only once.
"""

import collections
import functools
import operator
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Int, PyTree

from jaxmetrics._src.core.backends import materialised
from jaxmetrics._src.core.types import Tree

# Copying larger arrays into a stack would cost more than compiling for each of them does.
_LARGEST_STACKED = 2**20
_FEW_MEMBERS = 4
# A loop's results may be allocated long before it starts, so over a few such arrays it is unrolled.
_VAST = 2**27


def in_chunks(function: Callable[[Int[Array, " size"]], Tree], count: int, most: int) -> Tree:
    """Join the results of `function` for the numbers below `count`, in equal chunks.

    It is the one loop over replicates. A chunk has at most `most` numbers, and the last may repeat
    its last: for a count of 5 and at most 3, the chunks are [0, 1, 2] and [3, 4, 4].
    """
    chunks = -(-count // max(most, 1))
    size = -(-count // chunks)
    numbers = jnp.minimum(jnp.arange(chunks * size, dtype=jnp.int32), count - 1)
    if chunks == 1:
        return function(numbers)
    stacked = lax.map(function, numbers.reshape(chunks, size))
    return jax.tree.map(lambda x: lax.collapse(x, 0, 2)[:count], stacked)


def in_turn(function: Callable[..., Tree], *stacked: object) -> Tree:
    """Map over a leading axis of models or columns, one at a time."""
    leaves = jax.tree.leaves(stacked)
    count, is_vast = len(leaves[0]), max(x.size for x in leaves) > _VAST
    if count > (_FEW_MEMBERS if is_vast else 1):
        return lax.map(lambda one: function(*materialised(one)), stacked)
    each = (function(*jax.tree.map(operator.itemgetter(i), stacked)) for i in range(count))
    first, *others = map(jax.tree.flatten, each)
    columns = zip(first[0], *(leaves for leaves, _ in others), strict=True)
    return jax.tree.unflatten(first[1], [jnp.stack(x) if others else x[0][None] for x in columns])


Mapper: TypeAlias = Callable[[Callable[..., Any], Iterable[tuple[Hashable, PyTree]]], list[Any]]


def each_apart(
    function: Callable[..., Tree], items: Iterable[tuple[Hashable, PyTree]]
) -> list[Tree]:
    """`function(static, arrays)` of each item."""
    return [function(*item) for item in items]


def alike_together(
    function: Callable[..., Tree], items: Iterable[tuple[Hashable, PyTree]]
) -> list[Tree]:
    """`each_apart`, where items that differ only in their arrays' values are traced once, stacked.

    So tracking one more scalar hardly lengthens the caller's training step.
    """
    items, groups = list(items), collections.defaultdict(list)
    for place, (static, arrays) in enumerate(items):
        leaves, structure = jax.tree.flatten(arrays)
        small = all(np.size(x) <= _LARGEST_STACKED for x in leaves)
        groups[(static, structure, *map(jax.typeof, leaves)) if small else place].append(place)
    results: dict[int, Tree] = {}
    for places in groups.values():
        static, members = items[places[0]][0], [items[place][1] for place in places]
        results.update(
            zip(places, _stacked(functools.partial(function, static), members), strict=True)
        )
    return [results[place] for place in range(len(items))]


def _stacked(function: Callable[[PyTree], Tree], members: Sequence[PyTree]) -> list[Tree]:
    """An array that all the members share is passed once."""
    structure = jax.tree.structure(members[0])
    by_leaf = list(zip(*map(jax.tree.leaves, members), strict=True))
    varies = [any(x is not arrays[0] for x in arrays) for arrays in by_leaf]
    if not any(varies):
        return [function(members[0])] * len(members)

    def of_leaves(*leaves: Array) -> Tree:
        return function(jax.tree.unflatten(structure, leaves))

    stacked = (
        jnp.stack(arrays) if differs else arrays[0]
        for arrays, differs in zip(by_leaf, varies, strict=True)
    )
    leaves, result = jax.tree.flatten(
        jax.vmap(of_leaves, [0 if x else None for x in varies])(*stacked)
    )
    # A CPU's compiler would copy all the arithmetic into the code that cuts out each member.
    if len(members) > _FEW_MEMBERS and all(x.size == len(members) for x in leaves):
        leaves = materialised(leaves)
    apart = [jnp.unstack(x) for x in leaves]
    return [jax.tree.unflatten(result, [x[i] for x in apart]) for i in range(len(members))]
