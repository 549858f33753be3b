"""The resamples of a key, for the caller to map any function over."""

import functools
import numbers
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, jaxpr_as_fun, subjaxprs
from jax.sharding import Mesh
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Int, PyTree, UInt32

from jaxmetrics._src.core.backends import materialised
from jaxmetrics._src.core.limits import (
    MAX_RESAMPLES,
    MAX_ROWS,
    check_count,
    check_fits,
    count_numbers,
)
from jaxmetrics._src.core.programs import Effort, is_traced, placement_of, run, to_device
from jaxmetrics._src.core.sums import take_along_rows
from jaxmetrics._src.core.traces import Trace, jaxpr_of
from jaxmetrics._src.core.types import AnyArray, Key, PerRow, bind
from jaxmetrics._src.inference.replicates import Cost, Schedule, start_loop
from jaxmetrics._src.inference.study import PopulationData, sampler_for, sampling_ids
from jaxmetrics._src.inputs.call import CallData
from jaxmetrics._src.sampling.bits import fit_keys, key_words
from jaxmetrics._src.sampling.samplers import Sampler, SamplingFrame


def resamples(
    key: Key,
    n_rows: int,
    *,
    n_resamples: int = 9999,
    mask: PerRow | None = None,
    groups: PerRow | None = None,
    strata: PerRow | None = None,
    block_size: int | None = None,
) -> "Resamples":
    """The resamples that `bootstrap` draws of so many rows, with this key and these options.

    `bootstrap(key, metric, *data).replicates[r]` is `metric(*data, sample_weight=draws.counts(r))`
    wherever that is defined. Replicate `r` does not depend on `n_resamples`.

    >>> import jax.numpy as jnp
    >>> x = jnp.array([1.0, 2.0, 4.0, 9.0])
    >>> draws = jm.resamples(0, len(x), n_resamples=99)
    >>> means = draws.map(lambda counts, key: jnp.average(x, weights=counts))
    >>> print((means == jm.bootstrap(0, jm.mean, x, n_resamples=99).replicates).all())
    True
    """
    words, n_rows = key_words(key), check_count("n_rows", n_rows, most=MAX_ROWS)
    n_resamples = check_count("n_resamples", n_resamples, most=MAX_RESAMPLES)
    for name, given in {"mask": mask, "groups": groups, "strata": strata}.items():
        if isinstance(given, str):
            raise ValueError(
                f"resamples has no table, so {name} must be the column {given!r} itself."
            )
    data = CallData([], mask=mask)
    ids = sampling_ids(data, (), strata, groups)
    for column in filter(None, (data.mask, *ids.values())):
        if len(column.values) != n_rows:
            raise ValueError(
                f"{column.name} has {len(column.values)} rows, but n_rows is {n_rows}. Pass the "
                "number of rows, and one value for each of them."
            )
    population = PopulationData.of(n_rows, data.mask, ids)
    sampler = sampler_for(population, ids, n_rows, block_size, in_place=True)
    frame, kept = run(_frame, (sampler, n_rows), population, effort=Effort.SET_UP)
    return Resamples(n_rows, n_resamples, words, frame, kept, sampler)


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False, repr=False)
class Resamples:
    """What `resamples` returns. It is a pytree, and holds no counts until they are asked for.

    Attributes:
        n_rows: The length of a resample's counts.
        n_resamples: How many there are.
    """

    n_rows: int = field(metadata={"static": True})
    n_resamples: int = field(metadata={"static": True})
    _key: UInt32[AnyArray, " 2"]
    _frame: SamplingFrame
    _mask: Bool[Array, " rows"]
    _sampler: Sampler = field(metadata={"static": True})

    def counts(self, r: ArrayLike) -> Int[Array, " rows"]:
        """How often replicate `r` draws each row, which is 0 for a masked one. `r` may be traced.

        If a mask or ids in JAX arrays were bad, every count is -1, which any metric takes for NaN.
        """
        if isinstance(r, jax.Array) and (r.ndim or not jnp.issubdtype(r.dtype, jnp.integer)):
            raise ValueError("r must be one integer. For several replicates use jax.vmap or map.")
        if not is_traced(r):
            r = np.int32(check_count("r", _as_number(r), least=0, most=self.n_resamples - 1))
        return run(_counts_of_one, self._sampler, (self._frame, self._mask), self._key, r)

    def map(
        self,
        f: Callable[[Array, Array], PyTree],
        *,
        batch: int | None = None,
        mesh: Mesh | None = None,
        progress: bool = False,
    ) -> PyTree:
        """`f(counts, key)` of every replicate, with each array stacked along a first axis.

        `f` is a JAX function that may read any arrays, and returns any pytree. Each replicate has a
        key of its own, for fits that are random. Only `batch` replicates run at once, so memory
        does not grow with their number. The options are those of `bootstrap`.
        """
        schedule = Schedule.checked(self.n_resamples, batch, mesh, progress)
        trace, constants = _traced(f, self.n_rows)
        size = self.n_resamples * count_numbers(trace.result)
        check_fits("The results", size, "Return fewer numbers.")
        largest = max(self.n_rows, *_sizes(trace.jaxpr.jaxpr))
        score = bind(_fits, sampler=self._sampler, f=trace)
        arrays = self._frame, self._mask, constants
        results = start_loop(score, arrays, self._key, schedule, Cost(largest, largest))()
        results = jax.tree.map(
            lambda x: x if len(x) == self.n_resamples else x[: self.n_resamples], results
        )
        return to_device(results, placement_of(constants))

    def __repr__(self) -> str:
        return f"Resamples(n_rows={self.n_rows}, n_resamples={self.n_resamples})"


def _as_number(r: Any) -> object:
    return r if isinstance(r, numbers.Integral) or np.ndim(r) else np.asarray(r).item()


def _frame(static: tuple[Sampler, int], population: PopulationData) -> tuple[SamplingFrame, Array]:
    return population.frame(*static)


def _row_counts(
    sampler: Sampler,
    frame: SamplingFrame,
    mask: Array,
    key: Array,
    numbers: Int[Array, " replicates"],
) -> Int[Array, "replicates rows"]:
    assert frame.order is None, "The sampler must leave the rows in place."
    counts = sampler.draw(frame, key, numbers).counts.astype(jnp.int32)
    if frame.of_row is not None:
        counts = jnp.where(mask[None], take_along_rows(counts, frame.of_row), 0)
    return jnp.where(frame.sound, counts, -1)


def _counts_of_one(
    sampler: Sampler, population: tuple[SamplingFrame, Array], key: Array, r: Int[Array, ""]
) -> Int[Array, " rows"]:
    return _row_counts(sampler, *population, key, r.astype(jnp.int32)[None])[0]


def _fits(
    arrays: tuple[SamplingFrame, Array, list[Array]],
    key: Array,
    numbers: Array,
    *,
    sampler: Sampler,
    f: Trace,
) -> PyTree:
    frame, mask, constants = arrays
    counts = materialised(_row_counts(sampler, frame, mask, key, numbers))
    return jax.vmap(functools.partial(f.replay, constants))(counts, fit_keys(key, numbers))


def _traced(f: Callable[[Array, Array], PyTree], n_rows: int) -> tuple[Trace, list[AnyArray]]:
    """`f` as a function of the arrays that it reads too, so that new data compiles nothing.

    Tracing `f` finds those arrays, as the constants of its jaxpr. The `Trace` is then of that
    jaxpr, with the constants as its first argument. `f` itself runs only once.
    """

    def of_words(counts: Array, words: Array) -> PyTree:
        return f(counts, jax.random.wrap_key_data(words, impl="threefry2x32"))

    like = jax.ShapeDtypeStruct((n_rows,), jnp.int32), jax.ShapeDtypeStruct((2,), jnp.uint32)
    cure = (
        "Write it with jax.numpy, and use the counts as weights. For a function of NumPy or "
        "scikit-learn, loop over draws.counts(r)."
    )
    closed, result = jaxpr_of(of_words, like, "f", cure)
    if not jax.tree.leaves(result):
        raise ValueError("f returned no array. Return what it has fitted, as any pytree of arrays.")

    def of_constants(constants: Sequence[Array], *arguments: Array) -> PyTree:
        leaves = jaxpr_as_fun(ClosedJaxpr(closed.jaxpr, list(constants)))(*arguments)
        return jax.tree.unflatten(jax.tree.structure(result), leaves)

    constants = [x if isinstance(x, jax.Array) else np.asarray(x) for x in closed.consts]
    return Trace.of(of_constants, "f", (constants, *like)), constants


def _sizes(jaxpr: Jaxpr) -> Iterator[int]:
    """Of every array that a function makes."""
    yield from (getattr(x.aval, "size", 1) for equation in jaxpr.eqns for x in equation.outvars)
    for inner in subjaxprs(jaxpr):
        yield from _sizes(inner)
