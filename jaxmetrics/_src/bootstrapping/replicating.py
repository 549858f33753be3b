"""Compute the replicates, in chunks, on one device or many."""

import functools
import math
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh, PartitionSpec
from jaxtyping import Array, Float, UInt32
from tqdm.auto import tqdm

from jaxmetrics._src.bootstrapping.preparing import Setting
from jaxmetrics._src.bootstrapping.reading import Design
from jaxmetrics._src.bootstrapping.scoring import Prepared, Scorer, each_model, flat
from jaxmetrics._src.compiling import run
from jaxmetrics._src.plan import nan_unless
from jaxmetrics._src.resampling.bits import replicate_key
from jaxmetrics._src.summaries.sums import Histogram
from jaxmetrics._src.types import AnyArray


class Budget(NamedTuple):
    """Sizes in numbers handled, which is rows times replicates for most metrics."""

    chunk: int  # At once: what fits a CPU's cache, or fills an accelerator.
    memory: int  # At once, if each replicate made its own copy of all the prepared data.
    step: int  # Between two updates of the progress bar, which is also when Ctrl-C is seen.


# The one place where backends differ.
_CPU = Budget(chunk=2**19, memory=2**26, step=2**26)
_ACCELERATOR = Budget(chunk=2**26, memory=2**30, step=2**32)


@dataclass(frozen=True)
class Schedule:
    n_resamples: int
    batch: int | None = None
    mesh: Mesh | None = None
    progress: bool = False


def replicates(
    design: Design, setting: Setting, key: UInt32[AnyArray, " 2"], schedule: Schedule
) -> Float[Array, "at_least_n_resamples models outputs"]:
    total, mesh = schedule.n_resamples, schedule.mesh
    budget = _CPU if jax.default_backend() == "cpu" else _ACCELERATOR
    devices = 1 if mesh is None else mesh.size
    work = len(setting.weights) + _histogram_cells(design)
    held = max(
        sum(x.size // len(x) for x in jax.tree.leaves(family)) for family in setting.prepared
    )
    batch = schedule.batch or max(1, min(budget.chunk // work, budget.memory // held))
    chunks = math.ceil(total / (batch * devices))
    batch = math.ceil(total / (chunks * devices))
    if not schedule.progress:
        return run(_chunks, (design, mesh, chunks * devices, batch), setting, key, np.int32(0))

    if isinstance(setting.weights, jax.core.Tracer) or isinstance(key, jax.core.Tracer):
        raise ValueError("progress=True cannot show a bar inside jit or vmap. Leave it out there.")
    steps = math.ceil(total * max(work, held) * sum(map(len, setting.valid)) / budget.step)
    chunks = math.ceil(chunks / steps) * devices
    parts = []
    with tqdm(total=total, unit="replicate") as bar:
        for first in range(0, total, chunks * batch):
            part = run(_chunks, (design, mesh, chunks, batch), setting, key, np.int32(first))
            parts.append(part.block_until_ready())
            bar.update(min(len(part), total - first))
    return jnp.concatenate(parts)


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
        # Outside the loop, or every use of a key would work it out again.
        keys = lax.optimization_barrier(
            jax.vmap(jax.vmap(replicate_key, (None, 0)), (None, 0))(key, numbers)
        )
        values = lax.map(jax.vmap(functools.partial(_replicate, design, setting)), keys)
        values = values.reshape(mine * batch, *values.shape[2:])
        return values if mesh is None else lax.all_gather(values, mesh.axis_names, tiled=True)

    if mesh is None:
        return compute(setting, key, first)
    everywhere = PartitionSpec()
    spread = jax.shard_map(
        compute, mesh=mesh, in_specs=everywhere, out_specs=everywhere, check_vma=False
    )
    return spread(setting, key, first)


def _replicate(design: Design, setting: Setting, key: Array) -> Float[Array, "models outputs"]:
    counts, drawn = setting.sampler.draw(key)
    weights = setting.weigh(counts)
    # Only with weights can a replicate draw nothing that counts.
    anything = jnp.any(weights > 0) if design.weighted else True

    def score(scorer: Scorer, prepared: Prepared, valid: Array) -> Array:
        values = scorer.values(prepared, weights, drawn, replicate=True)
        return flat(nan_unless(valid & anything, values))

    families = zip(design.scorers, setting.prepared, setting.valid, strict=True)
    return jnp.concatenate(
        [each_model(functools.partial(score, scorer), *family) for scorer, *family in families]
    )
