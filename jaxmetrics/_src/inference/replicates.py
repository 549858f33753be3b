"""From a study to its replicates: prepare once, and then loop over chunks of resamples.

`prepare` does all the work that needs no counts. What is left for each chunk of replicates is
`_chunk`, at the end of this file:

    counts      = sampler.draw(frame, key, numbers)    how often each resample has each unit
    statistics  = summary.replicates(kernel, counts)   for each summary, of each model
    replicates  = formula(statistics)                  for each metric

Replicate r is drawn from the key and r alone. So the replicates can be divided in any way, and no
resample changes. They are divided twice:

- A *chunk* is computed at once. Its size, the batch, is set by the `Cost` of a replicate.
- A *step* is one call of the compiled loop over chunks. Threads share the steps, and a progress bar
  moves between them. With a mesh, each device takes an equal share of a step.
"""

import collections
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array, Float, Int, PyTree, UInt32
from tqdm.auto import tqdm

from jaxmetrics._src.core import backends
from jaxmetrics._src.core.backends import threaded_map
from jaxmetrics._src.core.limits import MAX_RESAMPLES, check_count, count_numbers
from jaxmetrics._src.core.loops import in_chunks, in_turn
from jaxmetrics._src.core.numerics import TreeShape
from jaxmetrics._src.core.programs import Effort, run, start_compiling
from jaxmetrics._src.core.sums import take
from jaxmetrics._src.core.types import AnyArray, bind
from jaxmetrics._src.core.units import LANES, UnitCounts, Units
from jaxmetrics._src.engine.computation import ByTerm, Computation
from jaxmetrics._src.inference.study import Design, PopulationData, Study
from jaxmetrics._src.inputs.batch import Batch, Filter, Rows
from jaxmetrics._src.sampling.categories import CategorySampler
from jaxmetrics._src.sampling.samplers import Codes, SamplingFrame

# --------------------------------------------------------------------------------------------------
# What is done once for all the replicates
# --------------------------------------------------------------------------------------------------


class Stack(NamedTuple):
    """Models that share a computation. Every array has a leading axis of models."""

    prepared: ByTerm  # What each summary's `finish` takes.
    units: tuple[Units, ...]  # Of each scope.
    kernels: ByTerm  # What each summary's `for_replicates` made of that.
    valid: tuple[Array, ...]  # For each metric, False if it met a bad value or there is no row.

    @property
    def size(self) -> int:
        return len(self.valid[0])


class Prepared(NamedTuple):
    """All that the estimates and the replicates read of the data. It stays on the device."""

    frame: SamplingFrame  # The units that can be drawn.
    stacks: list[Stack]


def prepare(study: Study) -> Prepared:
    """Find the units, arrange the rows as the sampler wants them, and prepare each summary."""
    return run(_prepare, study.design, study.stacks, study.population, effort=Effort.SET_UP)


def _prepare(design: Design, stacks: list[list[Batch]], population: PopulationData) -> Prepared:
    read = [
        in_turn(functools.partial(_read, computation), _stacked(batches))
        for computation, batches in zip(design.computations, stacks, strict=True)
    ]
    frame, _ = population.frame(design.sampler, stacks[0][0].length, _codes(design, read))
    prepared = []
    for computation, batches, (rows, sound) in zip(design.computations, stacks, read, strict=True):
        of_model = functools.partial(_prepare_model, design, computation, batches[0].filters, frame)
        prepared.append(in_turn(of_model, rows, sound))
    return Prepared(frame, prepared)


def _stacked(batches: Sequence[Batch]) -> Batch:
    return jax.tree.map(lambda *x: jnp.stack(x), *batches)


def prepare_on(frame: SamplingFrame, design: Design, batch: Batch) -> Stack:
    """Inside a program: one model's arrays of a `Stack`, for units that are known already."""
    (computation,) = design.computations
    return _prepare_model(design, computation, batch.filters, frame, *_read(computation, batch))


def _read(computation: Computation, batch: Batch) -> tuple[Rows, list[Array]]:
    """One model's rows, and for each metric whether they are free of bad values."""
    rows, findings = batch.rows()
    return rows, computation.validity(findings)


def _codes(design: Design, read: list[tuple[Rows, list[Array]]]) -> Codes:
    """The inputs that say of which kind a row is, if the sampler draws kinds and not rows."""
    if not isinstance(design.sampler, CategorySampler):
        return ()
    return tuple(
        (levels, of_model)
        for (rows, _), all_levels in zip(read, design.levels, strict=True)
        for levels, by_model in zip(all_levels, rows.values, strict=True)
        for of_model in by_model
        if levels
    )


def _prepare_model(
    design: Design,
    computation: Computation,
    filters: Sequence[Filter],
    frame: SamplingFrame,
    rows: Rows,
    sound: Sequence[Array],
) -> Stack:
    sampler = design.sampler
    valid = tuple(x & frame.sound & rows.mask.any() for x in sound)
    if (order := frame.order) is not None:
        rows = rows.map(lambda x: take(x, order))
    units = tuple(
        Units(
            weights,
            frame.of_row,
            sampler.size,
            weighted=not x.uniform,
            positions=len(weights) // len(rows.mask),
            packed=sampler.packs_counts,
        )
        for weights, x in zip(computation.weights(rows), filters, strict=True)
    )
    prepared = computation.prepare(rows, [x.weigh(sampler.observed(frame)) for x in units])
    return Stack(prepared, units, computation.for_replicates(prepared, units), valid)


def check_same_shapes(by_stack: Sequence[PyTree]) -> None:
    """Of the stacks' values, apart from their first axis of models."""
    if len({TreeShape.of(values, 1) for values in by_stack}) > 1:
        raise ValueError(
            "The models' metrics differ in shape. "
            "Give all the predictions the same classes or columns."
        )


# --------------------------------------------------------------------------------------------------
# The loop over replicates
# --------------------------------------------------------------------------------------------------


# A thread is started for no less work than this many full chunks.
_LEAST_CHUNKS = 4
# So many numbers in all repay the second or so that the compiler's best code takes to make.
_LONG_LOOP = 2**25


@dataclass(frozen=True)
class Schedule:
    """How many replicates to compute, and how: those of a whole call, or of one step."""

    n_resamples: int
    batch: int | None = None  # The most replicates in a chunk. None leaves it to `_batch_size`.
    mesh: Mesh | None = None  # The devices that share the replicates.
    progress: bool = False  # Whether to show a bar.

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


class Cost(NamedTuple):
    """Of one replicate, in numbers handled."""

    work: int  # That it passes over at a time.
    held: int  # If it made its own copy of all that it reads.
    passes: int = 1  # One for each model.
    least_batch: int = 1  # Fewer replicates at a time would each cost as much as so many.


# From some arrays, the key and the numbers of a chunk of replicates, to their stacked results.
Scorer: TypeAlias = Callable[[PyTree, Array, Array], PyTree]


def start_replicates(
    design: Design, prepared: Prepared, key: UInt32[AnyArray, " 2"], schedule: Schedule
) -> Callable[[], Float[AnyArray, "at_least_n_resamples models outputs"]]:
    """`start_loop` for the metrics of a study."""
    score = bind(_chunk, design=design)
    return start_loop(score, prepared, key, schedule, cost_of(design, prepared))


def start_loop(
    score: Scorer, arrays: PyTree, key: UInt32[AnyArray, " 2"], schedule: Schedule, cost: Cost
) -> Callable[[], PyTree]:
    """Start to compile the loop over replicates, and give the function that runs it.

    Its results may go on past `n_resamples`.
    """
    if backends.is_tracing():
        return _loop_in_callers_program(score, arrays, key, schedule, cost)
    if schedule.mesh is not None:
        arrays, key = jax.device_put((arrays, key), NamedSharding(schedule.mesh, PartitionSpec()))
    leaves = jax.tree.leaves(arrays)
    # Programs that span devices must start in the same order on all of them.
    on_one_device = all(len(x.devices()) == 1 for x in leaves if isinstance(x, jax.Array))
    may_thread = on_one_device and not (schedule.batch or schedule.mesh)
    with backends.platform(backends.platform_of(leaves)):
        batch = _batch_size(cost, schedule)
        threads = _thread_count(cost, schedule, batch) if may_thread else 1
        steps = _step_count(cost, schedule, threads)
    count = math.ceil(schedule.n_resamples / steps)
    is_long = schedule.n_resamples * cost.work * cost.passes >= _LONG_LOOP
    effort = Effort.LONG_LOOP if is_long else Effort.USUAL
    loop = score, Schedule(count, batch, schedule.mesh)
    compiled = start_compiling(_replicates, loop, arrays, key, np.int32(0), effort=effort)
    program = functools.partial(compiled, arrays, key)
    if steps == 1 and not schedule.progress:
        return functools.partial(program, np.int32(0))
    return functools.partial(_in_steps, program, schedule, count, threads)


def _loop_in_callers_program(
    score: Scorer, arrays: PyTree, key: UInt32[AnyArray, " 2"], schedule: Schedule, cost: Cost
) -> Callable[[], PyTree]:
    """`start_loop` under the caller's `jit` or `vmap`, where all the replicates are one step."""
    if schedule.progress:
        raise ValueError("progress=True cannot show a bar inside jit or vmap. Leave it out there.")

    def at_once(arrays: PyTree, key: Array) -> PyTree:
        loop = score, replace(schedule, batch=_batch_size(cost, schedule))
        return run(_replicates, loop, arrays, key, np.int32(0))

    # The platform is not known yet, and the size of a chunk depends on it.
    return lambda: backends.by_platform(arrays, key, cpu=at_once, accelerator=at_once)


def run_loops(
    loops: Sequence[tuple[Scorer, PyTree, Cost]], key: UInt32[AnyArray, " 2"], schedule: Schedule
) -> Iterator[np.ndarray]:
    """The `n_resamples` results of each of many loops, which share the threads and one bar.

    Only a loop that would keep a thread busy after the others have finished is cut into steps.
    """
    budget, total = backends.budget(), schedule.n_resamples
    work: dict[Scorer, int] = collections.Counter()  # Of the loops that share a program.
    for score, _, cost in loops:
        work[score] += total * cost.work * cost.passes
    share = max(sum(work.values()) // (2 * budget.threads), _LEAST_CHUNKS * budget.chunk)
    share = min(share, budget.step) if schedule.progress else share

    steps = []
    for number, (score, arrays, cost) in enumerate(loops):
        count = math.ceil(total / math.ceil(total * cost.work * cost.passes / share))
        loop = score, Schedule(count, _batch_size(cost, schedule))
        # Loops of few rows gain little from the best code, and there may be several to compile.
        effort = Effort.LONG_LOOP if work[score] >= 8 * _LONG_LOOP else Effort.USUAL
        program = start_compiling(_replicates, loop, arrays, key, np.int32(0), effort=effort)
        steps += [
            (number, functools.partial(program, arrays, key, np.int32(first)))
            for first in range(0, total, count)
        ]
    threads = min(budget.threads, *(budget.memory // x.held or 1 for *_, x in loops))
    results = threaded_map(lambda step: (step[0], jax.device_get(step[1]())), steps, threads)
    shown = tqdm(results, total=len(steps), unit="step") if schedule.progress else results
    for _, of_loop in itertools.groupby(shown, lambda result: result[0]):
        yield np.concatenate([of_step for _, of_step in of_loop])[:total]


def _in_steps(
    program: Callable[..., PyTree], schedule: Schedule, count: int, threads: int
) -> PyTree:
    """Call a program of `count` replicates until there are enough, and join them on the host."""

    def step(first: int) -> PyTree:
        return jax.device_get(program(np.int32(first)))

    by_step, total = [], schedule.n_resamples
    with tqdm(total=total, unit="replicate", disable=not schedule.progress) as bar:
        for of_step in threaded_map(step, range(0, total, count), threads):
            by_step.append(of_step)
            bar.update(min(count, total - bar.n))
    return jax.tree.map(lambda *x: np.concatenate(x), *by_step)


def _batch_size(cost: Cost, schedule: Schedule) -> int:
    """The most replicates in a chunk: the caller's choice or an efficient one, if it fits."""
    budget = backends.budget()
    efficient = max(budget.chunk // cost.work, cost.least_batch)
    return max(1, min(schedule.batch or efficient, budget.memory // cost.held))


def _thread_count(cost: Cost, schedule: Schedule, batch: int) -> int:
    """As many as have enough to do, and room for a chunk each."""
    total, budget = schedule.n_resamples, backends.budget()
    work = total * cost.work * cost.passes
    worthwhile = min(work // (_LEAST_CHUNKS * budget.chunk), total // batch)
    return max(1, min(budget.threads, budget.memory // (batch * cost.held), worthwhile))


def _step_count(cost: Cost, schedule: Schedule, threads: int) -> int:
    """The calls of the program: one for each thread, or enough to keep a progress bar moving."""
    if not schedule.progress:
        return threads
    handled = schedule.n_resamples * cost.held * cost.passes
    return threads * math.ceil(handled / (backends.budget().step * threads))


def cost_of(design: Design, prepared: Prepared) -> Cost:
    stacks = prepared.stacks
    work = _work(design, stacks[0])
    held = max(work, *(count_numbers(stack.prepared, axis=1) for stack in stacks))
    # One gather serves a word of replicates.
    least_batch = LANES if _gathers_counts(stacks[0]) else 1
    return Cost(work, held, sum(stack.size for stack in stacks), least_batch)


def _gathers_counts(stack: Stack) -> bool:
    return any(kernel.cost == "gathered rows" for kernel in stack.kernels.values())


def _work(design: Design, stack: Stack) -> int:
    """The numbers that a replicate passes over. Sums that are ready by the unit skip the rows."""
    terms, rows = design.computations[0].terms, [design.sampler.size]
    for i, kernel in stack.kernels.items():
        if kernel.cost != "units":
            rows.append(stack.units[terms[i].scope].weights.shape[1])
    return max(rows) + sum(term.summary.table_size for term in terms)


def _replicates(loop: tuple[Scorer, Schedule], arrays: PyTree, key: Array, first: Array) -> PyTree:
    """The program of one step: the schedule's `n_resamples` replicates, numbered from `first`."""
    score, schedule = loop
    count, batch, mesh = schedule.n_resamples, schedule.batch, schedule.mesh
    assert batch is not None
    if mesh is None:
        return in_chunks(lambda numbers: score(arrays, key, first + numbers), count, batch)

    def on_device(arrays: PyTree, key: Array, first: Array) -> PyTree:
        mine = math.ceil(count / mesh.size)
        first += lax.axis_index(mesh.axis_names) * mine
        values = _replicates((score, Schedule(mine, batch)), arrays, key, first)
        gathered = lax.all_gather(values, mesh.axis_names, tiled=True)
        return jax.tree.map(lambda x: x[:count], gathered)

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
    return spread(arrays, key, first)


def _chunk(
    prepared: Prepared, key: Array, numbers: Int[Array, " replicates"], *, design: Design
) -> Float[Array, "replicates models outputs"]:
    """Draw the resamples with these numbers, and score every model on them."""
    return score_drawn(design, prepared, design.sampler.draw(prepared.frame, key, numbers))


def score_drawn(
    design: Design, prepared: Prepared, drawn: UnitCounts
) -> Float[Array, "replicates models outputs"]:
    """Every model's metrics under the counts of a chunk of resamples."""

    def score(computation: Computation, kernels: ByTerm, valid: tuple[Array, ...]) -> Array:
        return computation.flat_replicates(computation.replicates(kernels, drawn), valid)

    stacks = zip(design.computations, prepared.stacks, strict=True)
    by_model = [
        in_turn(functools.partial(score, computation), x.kernels, x.valid)
        for computation, x in stacks
    ]
    check_same_shapes(by_model)
    return jnp.concatenate(by_model).swapaxes(0, 1)
