"""How kernels are compiled: keyed by value, in a bounded cache, on any kind of mesh."""

import enum
import functools
import math
import os
from collections.abc import Callable, Hashable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np
import platformdirs
from jax.experimental.compilation_cache import compilation_cache
from jax.sharding import NamedSharding, PartitionSpec

from jaxmetrics._src.core import backends

Result = TypeVar("Result")

_PROGRAMS_KEPT = 128
_SMALL = 2**15  # Unoptimised code passes over so many numbers in a few milliseconds.


@dataclass(frozen=True)
class HashablePartial:
    """A function with keyword options. Unlike `functools.partial`, equal ones compare equal."""

    function: Callable[..., Any]
    options: tuple[tuple[str, Hashable], ...]

    def __call__(self, *args: Any) -> Any:
        return self.function(*args, **dict(self.options))


def bind(function: Callable[..., Any], **options: Hashable) -> HashablePartial:
    return HashablePartial(function, tuple(sorted(options.items())))


class Effort(enum.Enum):
    """How hard a CPU's compiler should work on a kernel."""

    FULL = enum.auto()
    # For one that runs once beside a loop over replicates, in whose time its own is lost.
    SET_UP = enum.auto()


def run(kernel: Callable[..., Result], static: Hashable, *arrays: Any) -> Result:
    """Call `kernel(static, *arrays)`, compiled."""
    return _called(_find(kernel, static, arrays, Effort.FULL).jitted, arrays)


def run_set_up(kernel: Callable[..., Result], static: Hashable, *arrays: Any) -> Result:
    return _called(_find(kernel, static, arrays, Effort.SET_UP).jitted, arrays)


def compiling(
    kernel: Callable[..., Result], static: Hashable, *arrays: Any
) -> Callable[..., Result]:
    """`run` for arrays like these, which starts to compile now, beside whatever the caller does.

    The result may be called from threads that lack this one's JAX settings.
    """
    program, x64 = _find(kernel, static, arrays, Effort.FULL), jax.enable_x64.value
    if backends.is_tracing():
        return program.jitted
    traced = program.jitted.trace(*arrays)  # JAX gives the same trace under the same settings.
    placed = tuple(x.sharding if _is_committed(x) else None for x in jax.tree.leaves(arrays))
    key = traced.jaxpr, placed, jax.default_device.value
    if key not in program.executables:
        pool = ThreadPoolExecutor(1)
        program.executables[key] = pool.submit(traced.lower().compile)
        pool.shutdown(wait=False)
    executable = program.executables[key]

    def call(*arrays: Any) -> Result:
        with jax.enable_x64(x64):
            return _called(executable.result(), arrays)

    return call


def _called(program: Callable[..., Result], arrays: tuple[Any, ...]) -> Result:
    """A seed, an index or data read on the host is meant to go to the device, so no guard minds."""
    with jax.transfer_guard_host_to_device("allow"):
        return program(*arrays)


class _Program(NamedTuple):
    jitted: Any
    executables: dict[Hashable, Future[Any]]


def _find(kernel: Callable[..., Any], static: Hashable, arrays: Any, effort: Effort) -> _Program:
    leaves, structure = jax.tree.flatten(arrays)
    shapes = tuple(getattr(x, "shape", ()) for x in leaves)
    # JAX takes compiler options only for the outermost program.
    chosen = None if backends.is_tracing() else effort
    return _program(kernel, static, backends.platform_of(leaves), chosen, shapes, structure)


@functools.lru_cache(maxsize=_PROGRAMS_KEPT)
def _program(
    kernel: Callable[..., Any],
    static: Hashable,
    platform: str | None,
    effort: Effort | None,
    shapes: tuple[tuple[int, ...], ...],
    structure: Hashable,
) -> _Program:
    # JAX holds an executable for as long as its function lives, so one function per signature
    # lets this cache free it.
    def program(*arrays: Any) -> Any:
        with backends.platform(platform):
            return _with_auto_axes(functools.partial(kernel, static), arrays)

    program.__name__ = kernel.__name__
    options = None
    if effort and platform == backends.CPU:
        small = max(map(math.prod, shapes), default=0) <= _SMALL
        options = _cpu_options(optimised=effort is Effort.FULL or not small)
    return _Program(jax.jit(program, compiler_options=options), {})


def _cpu_options(*, optimised: bool) -> dict[str, Any]:
    """The one place for compiler options, which spare a half to four fifths of the compiling."""
    options: dict[str, Any] = {"xla_backend_optimization_level": 1 if optimised else 0}
    if jax.__version_info__ < (0, 11):  # Later versions have only the slower code generator.
        options["xla_cpu_use_fusion_emitters"] = False
    return options


def _is_committed(x: Any) -> bool:
    return isinstance(x, jax.Array) and x.committed


def _with_auto_axes(function: Callable[..., Any], arrays: tuple[Any, ...]) -> Any:
    """Let the compiler place the work, since sorts and scatters have no Explicit sharding rule."""
    for leaf in jax.tree.leaves(arrays):
        mesh = jax.typeof(leaf).sharding.mesh
        if mesh.explicit_axes:
            replicated = NamedSharding(mesh, PartitionSpec())
            with jax.sharding.use_abstract_mesh(mesh):
                return jax.sharding.auto_axes(
                    function, axes=mesh.explicit_axes, out_sharding=replicated
                )(*arrays)
    return function(*arrays)


def is_traced(tree: Any) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def run_light(kernel: Callable[..., Result], static: Hashable, *arrays: Any) -> Result:
    """`run` for a little arithmetic that is written against the array API.

    Unless it is traced, NumPy does it, in less time than compiling would take.
    """
    if is_traced(arrays):
        return run(kernel, static, *arrays)
    with np.errstate(all="ignore"):
        result = kernel(static, *jax.device_get(arrays))
    # Results stay beside data that was put on one device, and are free to move otherwise.
    placed = [x for x in jax.tree.leaves(arrays) if _is_committed(x)]
    devices = set().union(*(x.devices() for x in placed))
    return jax.device_put(result, devices.pop() if len(devices) == 1 else None)


def enable_compilation_cache(directory: str | os.PathLike[str] | None = None) -> None:
    """Keep compiled programs on disk, so that a later process need not compile them again.

    It points JAX's persistent cache at `directory`, by default `jaxmetrics` in the user's cache
    folder, and lets it keep programs however quickly they compiled. Call it before the first
    metric. It is the only function here that changes JAX's configuration, and it does so for the
    whole process.
    """
    directory = platformdirs.user_cache_dir("jaxmetrics") if directory is None else directory
    jax.config.update("jax_compilation_cache_dir", os.path.expanduser(directory))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    compilation_cache.reset_cache()  # JAX decides only once whether it has a cache.
