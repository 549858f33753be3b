"""Compute the replicates, in chunks, on one device or many."""

import functools
import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array, Float, Int, UInt32
from tqdm.auto import tqdm

from jaxmetrics._src.core import backends
from jaxmetrics._src.core.compiling import compiling, run, run_light
from jaxmetrics._src.core.limits import MAX_RESAMPLES, cells, check_count
from jaxmetrics._src.core.loops import in_chunks, in_turn
from jaxmetrics._src.core.numerics import flat, namespace
from jaxmetrics._src.core.types import AnyArray
from jaxmetrics._src.engine.plan import ByTerm, Plan
from jaxmetrics._src.inference.preparing import Family, Prepared
from jaxmetrics._src.inference.study import Design
from jaxmetrics._src.summaries.sums import Features

# A thread is started for no less work than this many full chunks.
_LEAST_CHUNKS = 4


@dataclass(frozen=True)
class Schedule:
    n_resamples: int
    batch: int | None = None
    mesh: Mesh | None = None
    progress: bool = False

    @classmethod
    def checked(cls, n_resamples: Any, batch: Any, mesh: Any, progress: Any) -> Self:
        n_resamples = check_count("n_resamples", n_resamples, most=MAX_RESAMPLES)
        if batch is not None:
            batch = check_count("batch", batch, most=MAX_RESAMPLES)
        if not isinstance(mesh, Mesh | None):
            raise ValueError(
                f"mesh must be a jax.sharding.Mesh, as from jax.make_mesh; got {mesh!r}."
            )
        return cls(n_resamples, batch, mesh, bool(progress))


def replicates(
    design: Design, prepared: Prepared, key: UInt32[AnyArray, " 2"], schedule: Schedule
) -> Float[Array, "at_least_n_resamples models outputs"]:
    return upcoming_replicates(design, prepared, key, schedule)()


def upcoming_replicates(
    design: Design, prepared: Prepared, key: UInt32[AnyArray, " 2"], schedule: Schedule
) -> Callable[[], Array]:
    """Start to compile `replicates`, and give the function that computes them."""
    if backends.is_tracing():
        if schedule.progress:
            raise ValueError(
                "progress=True cannot show a bar inside jit or vmap. Leave it out there."
            )

        def at_once(prepared: Prepared, key: Array) -> Array:
            batch = _divided(design, prepared, schedule, traced=True)[2]
            static = design, schedule.mesh, schedule.n_resamples, batch
            return run(_replicates, static, prepared, key, np.int32(0))

        return lambda: backends.by_platform(prepared, key, cpu=at_once, accelerator=at_once)

    if schedule.mesh is not None:
        everywhere = NamedSharding(schedule.mesh, PartitionSpec())
        prepared, key = jax.device_put((prepared, key), everywhere)
    with backends.platform(backends.platform_of(jax.tree.leaves(prepared))):
        threads, steps, batch = _divided(design, prepared, schedule, traced=False)
    count = math.ceil(schedule.n_resamples / steps)
    static = design, schedule.mesh, count, batch
    program = functools.partial(
        compiling(_replicates, static, prepared, key, np.int32(0)), prepared, key
    )
    if steps == 1 and not schedule.progress:
        return functools.partial(program, np.int32(0))
    return functools.partial(_in_steps, program, schedule, count, threads)


def _in_steps(program: Callable[..., Array], schedule: Schedule, count: int, threads: int) -> Array:
    def step(first: int) -> Array:
        return program(np.int32(first)).block_until_ready()

    parts, total = [], schedule.n_resamples
    bar = tqdm(total=total, unit="replicate", disable=not schedule.progress)
    with bar, ThreadPoolExecutor(threads) as pool:
        for part in pool.map(step, range(0, total, count)):
            parts.append(part)
            bar.update(min(len(part), total - bar.n))
    return run_light(_joined, None, parts)


def _joined(_: None, parts: list[Any]) -> Any:
    return namespace(parts[0]).concatenate(parts)


def _divided(
    design: Design, prepared: Prepared, schedule: Schedule, traced: bool
) -> tuple[int, int, int]:
    """The threads, the steps that they share, and the most replicates in a chunk."""
    total, budget, families = schedule.n_resamples, backends.budget(), prepared.families
    weights = families[0].units[0].weights
    work = _work(design, families[0])
    held = max(work, *(cells(family.prepared, axis=1) for family in families))
    models = sum(family.size for family in families)
    batch = max(1, min(schedule.batch or budget.chunk // work, budget.memory // held))

    threads = 1
    # Programs that span devices must start in the same order on all of them.
    if not (traced or schedule.batch or schedule.mesh) and len(weights.devices()) == 1:
        worthwhile = min(total * work * models // (_LEAST_CHUNKS * budget.chunk), total // batch)
        threads = max(1, min(budget.threads, budget.memory // (batch * held), worthwhile))
    steps = threads
    if schedule.progress:
        steps *= math.ceil(total * held * models / (budget.step * threads))
    return threads, steps, batch


def _work(design: Design, family: Family) -> int:
    """The numbers that a replicate passes over. Sums that are ready by the unit skip the rows."""
    terms, rows = design.plans[0].terms, [design.sampler.size]
    for i, ready in family.ready.items():
        parts = jax.tree.leaves(ready, lambda x: isinstance(x, Features))
        if parts and not any(isinstance(x, Features) for x in parts):
            rows.append(family.units[terms[i].scope].weights.shape[1])
    return max(rows) + sum(term.summary.table_size for term in terms)


def _replicates(
    static: tuple[Design, Mesh | None, int, int], prepared: Prepared, key: Array, first: Array
) -> Float[Array, "replicates models outputs"]:
    design, mesh, count, batch = static
    if mesh is None:
        return in_chunks(lambda n: _chunk(design, prepared, key, first + n), count, batch)

    def on_device(prepared: Prepared, key: Array, first: Array) -> Array:
        mine = math.ceil(count / mesh.size)
        first += lax.axis_index(mesh.axis_names) * mine
        values = _replicates((design, None, mine, batch), prepared, key, first)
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
    drawn = design.sampler.draw(prepared.frame, key, numbers)

    def score(plan: Plan, ready: ByTerm, valid: tuple[Array, ...]) -> Array:
        values = jax.vmap(lambda x: flat(plan.values(x, valid, "replicate")))
        return values(plan.replicates(ready, drawn))

    families = zip(design.plans, prepared.families, strict=True)
    by_model = [in_turn(functools.partial(score, plan), x.ready, x.valid) for plan, x in families]
    if len({x.shape[1:] for x in by_model}) > 1:
        raise ValueError(
            "The models' metrics differ in shape. "
            "Give all the predictions the same classes or columns."
        )
    return jnp.concatenate(by_model).swapaxes(0, 1)
