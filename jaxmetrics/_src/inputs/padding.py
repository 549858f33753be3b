"""Masked rows added to host data, so that nearby lengths share a compiled program."""

from collections.abc import Callable
from dataclasses import replace
from typing import TypeVar

import jax
import numpy as np

from jaxmetrics._src.core.limits import cells
from jaxmetrics._src.core.numerics import pad_rows
from jaxmetrics._src.inputs.batch import Batch
from jaxmetrics._src.inputs.readings import Deferred, Reading

Batches = TypeVar("Batches")

_WIDE = 48  # Numbers for each row, past which much padding costs more than it saves.
_FREE_PADDING = 2**20  # So many numbers cost too little to matter.


def padded(batches: Batches, bucket: Callable[[int], int]) -> Batches:
    """Batches of one length, padded alike. Padding JAX arrays would compile for each length."""
    found, structure = jax.tree.flatten(batches, lambda node: isinstance(node, Batch))
    if any(isinstance(x, Deferred) for batch in found for x in batch.incoming):
        return batches
    rows = found[0].length
    width = max(cells(batch.incoming, axis=1) for batch in found)
    length = (fine_bucket if width > _WIDE else bucket)(rows)
    if (length - rows) * width > max(_FREE_PADDING, rows * width // 4):
        return batches

    def pad(batch: Batch) -> Batch:
        everything = (Reading(np.ones(rows, bool)),)
        filters = tuple(replace(x, masks=x.masks or everything) for x in batch.filters)
        inputs, filters = jax.tree.map(lambda x: pad_rows(x, length), (batch.inputs, filters))
        return replace(batch, inputs=inputs, filters=filters, length=length)

    return jax.tree.unflatten(structure, map(pad, found))


def coarse_bucket(length: int) -> int:
    """For a single evaluation, where a compilation costs more than many padded rows."""
    return next((size for size in (512, 4096, 16384) if length <= size), fine_bucket(length))


def fine_bucket(length: int) -> int:
    """For work that passes over the rows many times, where padding costs time and saves programs.

    Up to 2,048 rows it may double the length, up to 16,384 add a quarter, and then an eighth.
    """
    octave = 1 << (length - 1).bit_length()
    parts = next((n for most, n in ((2048, 1), (4096, 4), (16384, 8)) if length <= most), 16)
    step = max(octave // parts, 64)
    return -(-length // step) * step
