"""The one place where backends differ. Nothing here changes a result."""

import os
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
from jax import lax
from jax.experimental.xla_metadata import set_xla_metadata

Arrays = TypeVar("Arrays")

_barrier = jax.jit(lax.optimization_barrier)


class Budget(NamedTuple):
    """Sizes in numbers handled, which is rows times replicates for most metrics."""

    chunk: int  # At once: what fits a CPU's cache, or fills an accelerator.
    memory: int  # At once, if each replicate made its own copy of all the prepared data.
    step: int  # Between two updates of the progress bar, which is also when Ctrl-C is seen.
    threads: int  # That each run chunks of their own, since one chunk is too small to share.


def budget() -> Budget:
    if _on_cpu():
        return Budget(chunk=2**19, memory=2**28, step=2**29, threads=os.cpu_count() or 1)
    return Budget(chunk=2**26, memory=2**30, step=2**34, threads=1)


def written_out(arrays: Arrays) -> Arrays:
    """The same arrays, each stored in memory by a pass of its own.

    The compiler would otherwise repeat that pass for each reader, or fuse it into a sum or a
    gather, where it is not vectorised.
    """
    if _on_cpu():  # There, JAX 0.10 drops a barrier before it fuses, but keeps a call.
        return set_xla_metadata(_barrier(arrays), inlineable="false")
    return _barrier(arrays)


def one_at_a_time(function: Callable[..., Arrays]) -> Callable[..., Arrays]:
    """On a CPU, a loop under `vmap`: a batched scatter's table of indices outgrows the cache."""
    return jax.custom_batching.sequential_vmap(function) if _on_cpu() else function


def _on_cpu() -> bool:
    return jax.default_backend() == "cpu"
