"""Compute the replicates, in chunks, on one device or many."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array, Float, Int, UInt32
from tqdm.auto import tqdm

from jaxmetrics._src.core import backends
from jaxmetrics._src.core.limits import MAX_RESAMPLES, cells, check_count
from jaxmetrics._src.core.loops import in_chunks, in_turn
from jaxmetrics._src.core.packing import LANES
from jaxmetrics._src.core.programs import Effort, run, start_compiling
from jaxmetrics._src.core.threads import threaded_map
from jaxmetrics._src.core.types import AnyArray
from jaxmetrics._src.engine.computation import ByTerm, Computation
from jaxmetrics._src.inference.prepared import Prepared, Stack, check_same_shapes
from jaxmetrics._src.inference.study import Design
from jaxmetrics._src.summaries.packed.blocks import Layout
from jaxmetrics._src.summaries.packed.features import UnitFeatures

# A thread is started for no less work than this many full chunks.
_LEAST_CHUNKS = 4
# So many numbers in all repay the second or so that the compiler's best code takes to make.
_LONG_LOOP = 2**25


@dataclass(frozen=True)
class Schedule:
    n_resamples: int
    batch: int | None = None
    mesh: Mesh | None = None
    progress: bool = False

    @classmethod
    def checked(
        cls, n_resamples: int, batch: int | None, mesh: Mesh | None, progress: bool
    ) -> Self:
        n_resamples = check_count("n_resamples", n_resamples, most=MAX_RESAMPLES)
        if batch is not None:
            batch = check_count("batch", batch, most=MAX_RESAMPLES)
        if not isinstance(mesh, Mesh | None):
            raise ValueError(
                f"mesh must be a jax.sharding.Mesh, as from jax.make_mesh; got {mesh!r}."
            )
        return cls(n_resamples, batch, mesh, bool(progress))


class _Division(NamedTuple):
    threads: int
    steps: int  # Calls of the program, which the threads share.
    batch: int  # The most replicates in a chunk.
    effort: Effort


class _Loop(NamedTuple):
    """The static part of one call of the program."""

    design: Design
    mesh: Mesh | None
    n_resamples: int
    batch: int


def start_replicates(
    design: Design, prepared: Prepared, key: UInt32[AnyArray, " 2"], schedule: Schedule
) -> Callable[[], Float[AnyArray, "at_least_n_resamples models outputs"]]:
    """Start to compile the loop over replicates, and give the function that runs it."""
    if backends.is_tracing():
        if schedule.progress:
            raise ValueError(
                "progress=True cannot show a bar inside jit or vmap. Leave it out there."
            )
        at_once = functools.partial(_in_one_call, design, schedule)
        return lambda: backends.by_platform(prepared, key, cpu=at_once, accelerator=at_once)

    if schedule.mesh is not None:
        everywhere = NamedSharding(schedule.mesh, PartitionSpec())
        prepared, key = jax.device_put((prepared, key), everywhere)
    with backends.platform(backends.platform_of(jax.tree.leaves(prepared))):
        division = _divided(design, prepared, schedule, traced=False)
    loop = _Loop(
        design, schedule.mesh, math.ceil(schedule.n_resamples / division.steps), division.batch
    )
    compiled = start_compiling(
        _replicates, loop, prepared, key, np.int32(0), effort=division.effort
    )
    program = functools.partial(compiled, prepared, key)
    if division.steps == 1 and not schedule.progress:
        return functools.partial(program, np.int32(0))
    return functools.partial(_in_steps, program, schedule, loop.n_resamples, division.threads)


def _in_one_call(design: Design, schedule: Schedule, prepared: Prepared, key: Array) -> Array:
    batch = _divided(design, prepared, schedule, traced=True).batch
    return run(
        _replicates,
        _Loop(design, schedule.mesh, schedule.n_resamples, batch),
        prepared,
        key,
        np.int32(0),
    )


def _in_steps(
    program: Callable[..., Array], schedule: Schedule, count: int, threads: int
) -> np.ndarray:
    def step(first: int) -> np.ndarray:
        return jax.device_get(program(np.int32(first)))

    parts, total = [], schedule.n_resamples
    with tqdm(total=total, unit="replicate", disable=not schedule.progress) as bar:
        for part in threaded_map(step, range(0, total, count), threads):
            parts.append(part)
            bar.update(min(len(part), total - bar.n))
    return np.concatenate(parts)


def _divided(design: Design, prepared: Prepared, schedule: Schedule, traced: bool) -> _Division:
    total, budget, stacks = schedule.n_resamples, backends.budget(), prepared.stacks
    work = _work(design, stacks[0])
    held = max(work, *(cells(stack.prepared, axis=1) for stack in stacks))
    models = sum(stack.size for stack in stacks)
    # One gather serves a word of replicates, so fewer at a time would each cost as much as all.
    efficient = max(budget.chunk // work, LANES if _gathers_counts(stacks[0]) else 1)
    batch = max(1, min(schedule.batch or efficient, budget.memory // held))

    threads = 1
    # Programs that span devices must start in the same order on all of them.
    if not (traced or schedule.batch or schedule.mesh) and len(stacks[0].valid[0].devices()) == 1:
        worthwhile = min(total * work * models // (_LEAST_CHUNKS * budget.chunk), total // batch)
        threads = max(1, min(budget.threads, budget.memory // (batch * held), worthwhile))
    steps = threads
    if schedule.progress:
        steps *= math.ceil(total * held * models / (budget.step * threads))
    effort = Effort.LONG_LOOP if total * work * models >= _LONG_LOOP else Effort.USUAL
    return _Division(threads, steps, batch, effort)


def _gathers_counts(stack: Stack) -> bool:
    parts = jax.tree.leaves(stack.kernels, lambda x: isinstance(x, Layout))
    return any(isinstance(x, Layout) and x.places is not None for x in parts)


def _work(design: Design, stack: Stack) -> int:
    """The numbers that a replicate passes over. Sums that are ready by the unit skip the rows."""
    terms, rows = design.computations[0].terms, [design.sampler.size]
    for i, ready in stack.kernels.items():
        parts = jax.tree.leaves(ready, lambda x: isinstance(x, UnitFeatures))
        if parts and not any(isinstance(x, UnitFeatures) for x in parts):
            rows.append(stack.units[terms[i].scope].weights.shape[1])
    return max(rows) + sum(term.summary.table_size for term in terms)


def _replicates(
    loop: _Loop, prepared: Prepared, key: Array, first: Array
) -> Float[Array, "replicates models outputs"]:
    design, mesh, count, batch = loop
    if mesh is None:
        return in_chunks(lambda n: _chunk(design, prepared, key, first + n), count, batch)

    def on_device(prepared: Prepared, key: Array, first: Array) -> Array:
        mine = math.ceil(count / mesh.size)
        first += lax.axis_index(mesh.axis_names) * mine
        values = _replicates(_Loop(design, None, mine, batch), prepared, key, first)
        return lax.all_gather(values, mesh.axis_names, tiled=True)[:count]

    everywhere = PartitionSpec()
    # Data on Explicit axes has put the same mesh in context, with its axes made Auto.
    context = jax.sharding.get_abstract_mesh()
    spread = jax.shard_map(
        on_device,
        mesh=context if context.shape == mesh.shape else mesh,
        in_specs=everywhere,
        out_specs=everywhere,
        check_vma=False,
    )
    return spread(prepared, key, first)


def _chunk(
    design: Design, prepared: Prepared, key: Array, numbers: Int[Array, " replicates"]
) -> Float[Array, "replicates models outputs"]:
    """Draw the resamples with these numbers, and score every model on them."""
    drawn = design.sampler.draw(prepared.frame, key, numbers)

    def score(computation: Computation, ready: ByTerm, valid: tuple[Array, ...]) -> Array:
        return computation.flat_replicates(computation.replicates(ready, drawn), valid)

    stacks = zip(design.computations, prepared.stacks, strict=True)
    by_model = [in_turn(functools.partial(score, own), x.kernels, x.valid) for own, x in stacks]
    check_same_shapes(by_model)
    return jnp.concatenate(by_model).swapaxes(0, 1)
