"""The one place where backends differ. Nothing here changes a result.

A program is told which `platform` it is for, and `by_platform` picks the form of a step that suits
it. Inside the caller's own `jit` nobody knows the platform yet, so both forms are traced, and JAX
keeps one when it lowers them. `budget` says how much work a platform should take on at once.
Threads, which compile in the background and share out a CPU's replicates, come last.
"""

import contextlib
import functools
import os
import threading
from collections.abc import Callable, Hashable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple, TypeVar

import jax
from jax import lax
from jax.experimental.xla_metadata import set_xla_metadata
from jax.extend.backend import get_default_device
from jax.extend.core import get_opaque_trace_state
from jax.sharding import Mesh

Arrays = TypeVar("Arrays")

CPU, ACCELERATOR = "cpu", "accelerator"
# A context manager, and part of the key of JAX's own caches. None stands for not known.
platform = jax.make_user_context(None)

with jax.core.eval_context():
    _NO_TRACE = get_opaque_trace_state()

_barrier = jax.jit(lax.optimization_barrier)
# What is taken to be free on an accelerator that does not say, as when compiling ahead of time.
_ASSUMED_FREE_BYTES = 2**34


def is_tracing() -> bool:
    """Whether a transformation is under way, even if it has not touched the arrays at hand."""
    return bool(get_opaque_trace_state() != _NO_TRACE)


def platform_of(leaves: Iterable[object]) -> str | None:
    """Where JAX would run a program of these arrays."""
    if is_tracing():
        return platform.value
    placed = next((x for x in leaves if isinstance(x, jax.Array) and x.committed), None)
    place = default_place() if placed is None else next(iter(placed.devices()))
    device = place.devices.flat[0] if isinstance(place, Mesh) else place
    return CPU if device.platform == "cpu" else ACCELERATOR


def default_place() -> Mesh | jax.Device:
    """Where JAX runs a program if none of its arrays was put anywhere."""
    mesh = jax.sharding.get_mesh()
    return get_default_device() if mesh.empty else mesh


@contextlib.contextmanager
def in_float64() -> Iterator[None]:
    """For host data whose every digit counts. A TPU cannot read a float64's bits, so a CPU does."""
    on_tpu = jax.default_backend() == "tpu"
    device = jax.local_devices(backend="cpu")[0] if on_tpu else jax.default_device.value
    with jax.enable_x64(True), jax.default_device(device):
        yield


def by_platform(
    *arrays: object, cpu: Callable[..., Arrays], accelerator: Callable[..., Arrays]
) -> Arrays:
    """Call the one of two functions, with the same results, that suits where the work runs."""
    if platform.value is not None:
        return (cpu if platform.value == CPU else accelerator)(*arrays)

    def on(name: str, function: Callable[..., Arrays], *arrays: object) -> Arrays:
        with platform(name):
            return function(*arrays)

    return lax.platform_dependent(
        *arrays,
        cpu=functools.partial(on, CPU, cpu),
        default=functools.partial(on, ACCELERATOR, accelerator),
    )


def varying_axes(tree: object) -> frozenset[Hashable]:
    """The axes of a `shard_map` along which the types of these arrays say that they may differ."""
    return frozenset().union(*(jax.typeof(x).mat.varying for x in jax.tree.leaves(tree)))


def varying_over(axes: Iterable[Hashable], arrays: Arrays) -> Arrays:
    """Typed as differing along these axes, as a loop's carry must be from its first turn."""

    def cast(x: jax.Array) -> jax.Array:
        missing = tuple(axis for axis in axes if axis not in varying_axes(x))
        return lax.pcast(x, missing, to="varying") if missing else x

    return jax.tree.map(cast, arrays)


class Budget(NamedTuple):
    """Sizes in numbers handled, which is rows times replicates for most metrics."""

    chunk: int  # At once: what fits a CPU's cache, or fills an accelerator.
    memory: int  # At once, if each replicate made its own copy of all the prepared data.
    step: int  # Between two updates of the progress bar, which is also when Ctrl-C is seen.
    threads: int  # That each run chunks of their own, since one chunk is too small to share.


def budget() -> Budget:
    if (platform.value or jax.default_backend()) == CPU:
        return Budget(chunk=2**19, memory=2**28, step=2**29, threads=_usable_cores())
    # A number takes 4 to 32 bytes of temporaries, so at least 7/8 of what is free stays free for a
    # model. A power of two, or every change in the free memory would compile a new program.
    numbers = 1 << max(_free_bytes() // 256, 1).bit_length() - 1
    return Budget(chunk=min(numbers, 2**28), memory=2 * numbers, step=2**34, threads=1)


def _usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _free_bytes() -> int:
    """On the fullest device. Several processes must all choose alike, so they go by its size."""
    known = [x for d in jax.local_devices() if "bytes_limit" in (x := d.memory_stats() or {})]
    alone = jax.process_count() == 1
    free = (x["bytes_limit"] - x["bytes_in_use"] if alone else x["bytes_limit"] // 4 for x in known)
    return min(free, default=_ASSUMED_FREE_BYTES)


@jax.jit
def materialised(arrays: Arrays) -> Arrays:
    """The same arrays, each stored in memory by a pass of its own.

    The compiler would otherwise repeat that pass for each reader, or fuse it into a sum or a
    gather, where it is not vectorised. What stops that depends on the compiler and not on the
    step's form: without it, a CPU may never finish compiling an accelerator's form.
    """
    with platform(CPU if platform.value == CPU else None):
        return by_platform(arrays, cpu=_behind_a_call, accelerator=lax.optimization_barrier)


def _behind_a_call(arrays: Arrays) -> Arrays:
    """On a CPU, JAX 0.10 drops a barrier before it fuses, but keeps a call."""
    return set_xla_metadata(_barrier(arrays), inlineable="false")


def one_at_a_time(function: Callable[..., Arrays]) -> Callable[..., Arrays]:
    """On a CPU, a loop under `vmap`: a batched scatter's table of indices outgrows the cache."""
    looped = jax.custom_batching.sequential_vmap(function)
    return functools.partial(by_platform, cpu=looped, accelerator=function)


# --------------------------------------------------------------------------------------------------
# Threads
# --------------------------------------------------------------------------------------------------


Item = TypeVar("Item")
Returned = TypeVar("Returned")


def in_background(work: Callable[[], Returned]) -> Future[Returned]:
    """Start the work, on another thread if one can be had."""
    if _is_shutting_down():
        return finished(work())
    pool = ThreadPoolExecutor(1)
    future = pool.submit(work)
    pool.shutdown(wait=False)
    return future


def finished(result: Returned) -> Future[Returned]:
    future: Future[Returned] = Future()
    future.set_result(result)
    return future


def threaded_map(
    function: Callable[[Item], Returned], items: Iterable[Item], threads: int
) -> Iterator[Returned]:
    """`map`, with so many calls under way at once."""
    if _is_shutting_down():
        yield from map(function, items)
        return
    with ThreadPoolExecutor(threads) as pool:
        yield from pool.map(function, items)


def _is_shutting_down() -> bool:
    """Python starts no pool in `atexit`, or in a thread that has outlived the main one."""
    return not threading.main_thread().is_alive()
