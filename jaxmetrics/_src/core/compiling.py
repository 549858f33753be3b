"""How kernels are compiled: keyed by value, in a bounded cache, on any kind of mesh."""

import functools
import os
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any, TypeVar

import jax
import numpy as np
import platformdirs
from jax.experimental.compilation_cache import compilation_cache
from jax.sharding import NamedSharding, PartitionSpec

from jaxmetrics._src.core import backends

Result = TypeVar("Result")

_PROGRAMS_KEPT = 128


@dataclass(frozen=True)
class HashablePartial:
    """A function with keyword options. Unlike `functools.partial`, equal ones compare equal."""

    function: Callable[..., Any]
    options: tuple[tuple[str, Hashable], ...]

    def __call__(self, *args: Any) -> Any:
        return self.function(*args, **dict(self.options))


def bind(function: Callable[..., Any], **options: Hashable) -> HashablePartial:
    return HashablePartial(function, tuple(sorted(options.items())))


def run(kernel: Callable[..., Result], static: Hashable, *arrays: Any) -> Result:
    """Call `kernel(static, *arrays)`, compiled."""
    return _jitted(kernel, static, arrays)(*arrays)


def compiled(
    kernel: Callable[..., Result], static: Hashable, *arrays: Any
) -> Callable[..., Result]:
    """`run` for arrays like these, to be called from threads that lack this one's JAX settings."""
    executable, x64 = _jitted(kernel, static, arrays).lower(*arrays).compile(), jax.enable_x64.value

    def call(*arrays: Any) -> Result:
        with jax.enable_x64(x64):
            return executable(*arrays)

    return call


def _jitted(kernel: Callable[..., Any], static: Hashable, arrays: tuple[Any, ...]) -> Any:
    leaves, structure = jax.tree.flatten(arrays)
    shapes = tuple(getattr(x, "shape", ()) for x in leaves)
    return _program(kernel, static, backends.platform_of(leaves), structure, shapes)


@functools.lru_cache(maxsize=_PROGRAMS_KEPT)
def _program(
    kernel: Callable[..., Any], static: Hashable, platform: str | None, *signature: Hashable
) -> Any:
    # JAX holds an executable for as long as its function lives, so one function per signature
    # lets this cache free it.
    del signature

    def program(*arrays: Any) -> Any:
        with backends.platform(platform):
            return _with_auto_axes(functools.partial(kernel, static), arrays)

    program.__name__ = kernel.__name__
    return jax.jit(program)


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
    placed = [x for x in jax.tree.leaves(arrays) if isinstance(x, jax.Array) and x.committed]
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
