"""Compute the replicates, in chunks, on one device or many."""

import functools
import math
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh, PartitionSpec
from jaxtyping import Array, Float, UInt32
from tqdm.auto import tqdm

from jaxmetrics._src import backends
from jaxmetrics._src.bootstrapping.preparing import Setting
from jaxmetrics._src.bootstrapping.reading import Design
from jaxmetrics._src.bootstrapping.scoring import Prepared, Scorer, each_model, flat
from jaxmetrics._src.compiling import compiled, run
from jaxmetrics._src.resampling.bits import replicate_keys
from jaxmetrics._src.summaries.lanes import written_in_lanes
from jaxmetrics._src.summaries.sums import Histogram
from jaxmetrics._src.types import AnyArray

# A thread is started for no less work than this many full chunks.
_LEAST_CHUNKS = 4


@dataclass(frozen=True)
class Schedule:
    n_resamples: int
    batch: int | None = None
    mesh: Mesh | None = None
    progress: bool = False


def replicates(
    design: Design, setting: Setting, key: UInt32[AnyArray, " 2"], schedule: Schedule
) -> Float[Array, "at_least_n_resamples models outputs"]:
    traced = any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves((setting, key)))
    if traced and schedule.progress:
        raise ValueError("progress=True cannot show a bar inside jit or vmap. Leave it out there.")
    threads, steps, chunks, batch = _divided(design, setting, schedule, traced)
    static, total = (design, schedule.mesh, chunks, batch), schedule.n_resamples
    if steps == 1 and not schedule.progress:
        return run(_chunks, static, setting, key, np.int32(0))

    program = compiled(_chunks, static, setting, key, np.int32(0))

    def step(first: int) -> Array:
        return program(setting, key, np.int32(first)).block_until_ready()

    parts = []
    bar = tqdm(total=total, unit="replicate", disable=not schedule.progress)
    with bar, ThreadPoolExecutor(threads) as pool:
        for part in pool.map(step, range(0, total, chunks * batch)):
            parts.append(part)
            bar.update(min(len(part), total - bar.n))
    return jnp.concatenate(parts)


def _divided(
    design: Design, setting: Setting, schedule: Schedule, traced: bool
) -> tuple[int, int, int, int]:
    """The threads, the steps that they share, a step's chunks and a chunk's replicates."""
    total, budget = schedule.n_resamples, backends.budget()
    devices = 1 if schedule.mesh is None else schedule.mesh.size
    work = len(setting.weights) + _histogram_cells(design)
    held = max(work, *(sum(x.size // len(x) for x in jax.tree.leaves(p)) for p in setting.prepared))
    models = sum(map(len, setting.valid))
    batch = max(1, min(schedule.batch or budget.chunk // work, budget.memory // held))

    threads = 1
    # Programs that span devices must start in the same order on all of them.
    if not (traced or schedule.batch or schedule.mesh) and len(setting.weights.devices()) == 1:
        worthwhile = min(total * work * models // (_LEAST_CHUNKS * budget.chunk), total // batch)
        threads = max(1, min(budget.threads, budget.memory // (batch * held), worthwhile))
    steps = threads
    if schedule.progress:
        steps *= math.ceil(total * held * models / (budget.step * threads))
    chunks = math.ceil(total / (steps * batch * devices)) * devices
    return threads, steps, chunks, math.ceil(total / (steps * chunks))


def _histogram_cells(design: Design) -> int:
    summaries = [summary for summary, _ in design.scorers[0].plan.summaries]
    return sum(math.prod(s.shape) for s in summaries if isinstance(s, Histogram))


def _chunks(
    static: tuple[Design, Mesh | None, int, int], setting: Setting, key: Array, first: Array
) -> Float[Array, "replicates models outputs"]:
    design, mesh, chunks, batch = static

    def compute(setting: Setting, key: Array, first: Array) -> Array:
        mine = chunks if mesh is None else chunks // mesh.size
        first += 0 if mesh is None else lax.axis_index(mesh.axis_names) * mine * batch
        numbers = first + jnp.arange(mine * batch, dtype=jnp.int32).reshape(mine, batch)
        keys = replicate_keys(key, numbers)
        values = lax.map(jax.vmap(functools.partial(_replicate, design, setting)), keys)
        values = values.reshape(mine * batch, *values.shape[2:])
        return values if mesh is None else lax.all_gather(values, mesh.axis_names, tiled=True)

    if mesh is None:
        return compute(setting, key, first)
    everywhere = PartitionSpec()
    # Data on Explicit axes has put the same mesh in context, with its axes made Auto.
    context = jax.sharding.get_abstract_mesh()
    spread = jax.shard_map(
        compute,
        mesh=context if context.shape == mesh.shape else mesh,
        in_specs=everywhere,
        out_specs=everywhere,
        check_vma=False,
    )
    return spread(setting, key, first)


def _replicate(design: Design, setting: Setting, key: Array) -> Float[Array, "models outputs"]:
    counts, drawn = setting.sampler.draw(key)
    weights = counts.astype(setting.weights.dtype)
    if design.weighted or setting.sampler.counts_masked_rows:
        weights = written_in_lanes(setting.weigh(counts))
    # Only with weights can a replicate draw nothing that counts.
    anything = jnp.any(weights > 0) if design.weighted else True

    def score(scorer: Scorer, prepared: Prepared, valid: Array) -> Array:
        values = scorer.values(prepared, weights, drawn, replicate=True)
        # One select for all the outputs compiles sooner than `nan_unless`'s one for each metric.
        of_output = np.repeat(np.arange(len(values)), [value.size for value in values])
        return jnp.where((valid & anything)[of_output], flat(values), jnp.nan)

    families = zip(design.scorers, setting.prepared, setting.valid, strict=True)
    return jnp.concatenate(
        [each_model(functools.partial(score, scorer), *family) for scorer, *family in families]
    )
