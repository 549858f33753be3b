"""How a function is run: compiled once for each kind of call, and kept in memory and on disk.

The functions all have the form `function(static, *arrays)`. `static` is a hashable value that says
what to compute, such as a plan's computation, and the arrays may be any pytrees.

- `run` is this package's `jax.jit`. Inside the caller's own transformation it is just that. Outside
  one it looks for the compiled program in memory, then on disk (see `disk_cache`), and only then
  compiles, with no more effort than the work will repay.
- `start_compiling` compiles on another thread, while the caller goes on.
- `on_host` leaves a little arithmetic to NumPy, unless it is traced.
- `placement_of` and `to_device` put the results of that where the caller's arrays are.
"""

import enum
import functools
import threading
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.backend import register_backend_cache
from jax.sharding import NamedSharding, PartitionSpec, Sharding
from jax.tree_util import PyTreeDef
from jaxtyping import Array

from jaxmetrics._src.core import backends, disk_cache
from jaxmetrics._src.core.backends import finished, in_background
from jaxmetrics._src.core.types import Tree

Returned = TypeVar("Returned")

PROGRAMS_KEPT = 128
_SMALL = 2**15  # Unoptimised code passes over so many numbers in a few milliseconds.

# JAX traces a function again whenever a setting that can change a trace has changed. So the trace
# of this empty function stands for all those settings.
_settings = jax.jit(lambda: None)


class Effort(enum.Enum):
    """How hard a CPU's compiler should work on a function."""

    SET_UP = enum.auto()  # It runs once, beside a loop over replicates that takes far longer.
    USUAL = enum.auto()
    LONG_LOOP = enum.auto()  # It runs for long enough to repay the best code.


class Program(NamedTuple):
    """A function with its static argument, called with the leaves of its arrays."""

    function: Callable[..., Any]
    static: Hashable
    structure: PyTreeDef  # Of the function's arrays.
    platform: str | None  # What it is compiled for. None if the caller's `jit` will decide.

    def __call__(self, *leaves: Array) -> Any:
        bound = functools.partial(self.function, self.static)
        with backends.platform(self.platform):
            return _with_auto_axes(bound, jax.tree.unflatten(self.structure, leaves))


def run(
    function: Callable[..., Returned],
    static: Hashable,
    *arrays: object,
    effort: Effort = Effort.USUAL,
) -> Returned:
    """Call `function(static, *arrays)`, compiled.

    Run one operation at a time, a bootstrap would take minutes, so `disable_jit` does not apply.
    """
    leaves, structure = jax.tree.flatten(arrays)
    program = Program(function, static, structure, backends.platform_of(leaves))
    # A seed, an index or data read on the host is meant to go to the device, so no guard minds.
    with jax.transfer_guard_host_to_device("allow"), jax.disable_jit(False):
        if backends.is_tracing():
            shapes = tuple(getattr(x, "shape", ()) for x in leaves)
            return _jitted(program, shapes)(program, *leaves)
        return _executable(program, leaves, effort, background=False).result()(*leaves)


def start_compiling(
    function: Callable[..., Returned], static: Hashable, *arrays: object, effort: Effort
) -> Callable[..., Returned]:
    """`run` for arrays like these, which compiles while the caller goes on. Not under `jit`.

    The result may be called from threads that lack this one's JAX settings.
    """
    leaves, structure = jax.tree.flatten(arrays)
    program = Program(function, static, structure, backends.platform_of(leaves))
    with jax.disable_jit(False):
        executable = _executable(program, leaves, effort, background=True)
    x64, debug_nans = jax.enable_x64.value, jax.debug_nans.value

    def call(*arrays: object) -> Returned:
        allowed = jax.transfer_guard_host_to_device("allow")
        with jax.enable_x64(x64), jax.debug_nans(debug_nans), jax.disable_jit(False), allowed:
            return executable.result()(*jax.tree.leaves(arrays))

    return call


def on_host(function: Callable[..., Returned], static: Hashable, *arrays: object) -> Returned:
    """`run` for a little arithmetic that is written for NumPy and JAX arrays alike.

    Unless it is traced, NumPy does it, in less time than compiling would take, and its results
    stay on the host.
    """
    if is_traced(arrays):
        return run(function, static, *arrays)
    with np.errstate(all="ignore"):
        return function(static, *jax.device_get(arrays))


def to_device(tree: Tree, placement: Sharding | None) -> Tree:
    """Results as JAX arrays. Traced ones are that already, and any that JAX would round stay."""
    if is_traced(tree):
        return tree
    if not jax.enable_x64.value and any(x.dtype == np.float64 for x in jax.tree.leaves(tree)):
        return jax.tree.map(lambda x: x if x.dtype == np.float64 else to_device(x, placement), tree)
    with jax.ensure_compile_time_eval():  # A result may be looked up inside the caller's `jit`.
        return jax.device_put(tree, placement)


def placement_of(tree: object) -> Sharding | None:
    """Where results of these arrays belong: on all their devices. None leaves them free to move."""
    placed = next(filter(_is_committed, jax.tree.leaves(tree)), None)
    if placed is None or not placed.is_fully_addressable:
        return None
    if isinstance(placed.sharding, NamedSharding):
        return NamedSharding(placed.sharding.mesh, PartitionSpec())
    return placed.sharding if len(placed.devices()) == 1 else None


def is_traced(tree: object) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


# --------------------------------------------------------------------------------------------------
# Finding or compiling a program
# --------------------------------------------------------------------------------------------------


@functools.lru_cache(maxsize=PROGRAMS_KEPT)
def _jitted(program: Program, shapes: Hashable) -> Callable[..., Any]:
    """JAX keeps what it made of a function while that lives, so each signature has its own.

    The program is passed again at each call, since an equal one may hold a newer function of the
    caller's, and it is that one which must be traced.
    """

    def call(program: Program, *leaves: Array) -> Any:
        return program(*leaves)

    call.__name__ = program.function.__name__
    return jax.jit(call, static_argnums=0)


@dataclass
class _Slot:
    """A program's place in memory. It starts empty, so that `lru_cache` needs only the key."""

    executable: Future[Callable[..., Any]] | None = None


@functools.lru_cache(maxsize=PROGRAMS_KEPT)
def _slot(*key: Hashable) -> _Slot:
    return _Slot()


register_backend_cache(_slot, "jaxmetrics' programs")  # So that `jax.clear_caches` frees them.


def _executable(
    program: Program, leaves: Sequence[object], effort: Effort, *, background: bool
) -> Future[Callable[..., Any]]:
    """From memory, or else from disk, or else from the compiler."""
    types, place = tuple(map(_type_of, leaves)), backends.default_place()
    slot = _slot(program, types, effort, place, _settings.trace().jaxpr)
    if slot.executable is not None:
        return slot.executable

    options = compiler_options(effort, leaves) if program.platform == backends.CPU else {}
    with backends.platform(program.platform):
        stored = disk_cache.entry_for((program, types, options, backends.budget()), place)

    def lower(*leaves: object) -> jax.stages.Lowered:
        def call(*leaves: Array) -> Any:
            return program(*leaves)

        call.__name__ = name
        return jax.jit(call, compiler_options=options).lower(*leaves)

    # JAX's own cache goes by the name too. What it holds for another release or other settings is
    # then not found, so that this program is compiled afresh, and can be saved.
    name = program.function.__name__ + (f"_{stored.path.name[:8]}" if stored else "")
    lowered = None
    if stored and stored.has_callers_code:
        lowered = lower(*leaves)  # Only the code that it gives can tell one function from another.
        stored = stored.for_code(lowered)
    if stored and (loaded := stored.load()):
        lower_again = (lambda *_: lowered) if lowered else lower
        slot.executable = finished(_OnTrial(loaded, stored, lower_again))
        return slot.executable

    def compiled(lowered: jax.stages.Lowered) -> Callable[..., Any]:
        try:
            executable = lowered.compile()
        except BaseException:
            slot.executable = None  # The next call tries again.
            raise
        if stored:
            stored.save(executable)
        is_fragile = background and "lapack_" in lowered.as_text()
        return _one_run_at_a_time(executable) if is_fragile else executable

    work = functools.partial(compiled, lowered or lower(*leaves))
    slot.executable = future = in_background(work) if background else finished(work())
    return future


def _one_run_at_a_time(executable: Callable[..., Any]) -> Callable[..., Any]:
    """A batch of linear algebra waits for XLA's other threads, so two runs can block each other."""
    lock = threading.Lock()

    def call(*leaves: object) -> Any:
        with lock:
            return jax.block_until_ready(executable(*leaves))

    return call


@dataclass
class _OnTrial:
    """A program from disk, which is trusted once it has run.

    A file can load and still not run. One that was saved from JAX's own cache lacks machine code.
    """

    executable: jax.stages.Compiled
    entry: disk_cache.CacheEntry  # Its file, which is deleted if the first run fails.
    lower: Callable[..., jax.stages.Lowered] | None  # None once the trial is over.

    def __call__(self, *leaves: object) -> Any:
        if (lower := self.lower) is None:
            return self.executable(*leaves)
        try:
            results = jax.block_until_ready(self.executable(*leaves))
        except jax.errors.JaxRuntimeError:
            self.entry.delete()
            self.executable = lower(*leaves).compile()
            results = self.executable(*leaves)
        self.lower = None
        return results


def _type_of(x: object) -> Hashable:
    """All that the compiler is told of an argument."""
    if isinstance(x, np.ndarray | np.generic):
        return x.shape, x.dtype
    if isinstance(x, jax.Array):
        key = jnp.issubdtype(x.dtype, jax.dtypes.prng_key)
        plain = x.shape, str(x.dtype) if key else x.dtype
        if x.committed or x.weak_type:
            return *plain, x.weak_type, x.committed and x.sharding
        return plain
    return type(x).__name__


def compiler_options(effort: Effort, leaves: Sequence[object]) -> dict[str, int | bool]:
    """For a CPU. Below `LONG_LOOP` they spare a half to four fifths of the compiling."""
    if effort is Effort.LONG_LOOP:
        return {"xla_cpu_prefer_vector_width": 512}
    small = effort is Effort.SET_UP and all(np.size(x) <= _SMALL for x in leaves)  # type: ignore[arg-type]
    options: dict[str, int | bool] = {"xla_backend_optimization_level": 0 if small else 1}
    if jax.__version_info__ < (0, 11):  # Later versions have only the slower code generator.
        options["xla_cpu_use_fusion_emitters"] = False
    return options


def _is_committed(x: object) -> bool:
    return isinstance(x, jax.Array) and not isinstance(x, jax.core.Tracer) and x.committed


def _with_auto_axes(function: Callable[..., Returned], arrays: tuple[object, ...]) -> Returned:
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
