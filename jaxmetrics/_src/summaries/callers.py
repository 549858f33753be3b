"""The caller's own functions of the whole data, as summaries whose statistics are their values."""

import collections
import contextlib
import uuid
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, PyTree

from jaxmetrics._src.core.fingerprints import Held
from jaxmetrics._src.core.limits import check_fits
from jaxmetrics._src.core.numerics import TreeShape, along_rows
from jaxmetrics._src.core.slices import Slices, Slicing, Whole
from jaxmetrics._src.core.sums import take
from jaxmetrics._src.core.traces import BoundFunction, Trace
from jaxmetrics._src.core.units import UnitCounts
from jaxmetrics._src.summaries.base import Kernel, Need, Reweighted, Summary

# --------------------------------------------------------------------------------------------------
# The caller's own JAX function of the whole data, as a summary whose statistics are its value.
# --------------------------------------------------------------------------------------------------


NOT_ACCUMULATED = (
    "is not one of jaxmetrics' metrics, so there is no telling how its batches combine. Bind "
    "options with functools.partial rather than a lambda. If it is a mean over rows, track its "
    "value for each row with jaxmetrics.mean, or make it with define_metric or derive."
)


class FunctionData(NamedTuple):
    data: Sequence[Array]
    operands: Sequence[Array]
    counted: Bool[Array, " rows"]
    slices: Slicing


@dataclass(frozen=True)
class WholeFunction(Summary[FunctionData, PyTree]):
    """It is given the counts as weights if it is `weighted`, and otherwise the drawn rows."""

    trace: Trace
    weighted: bool
    function: BoundFunction = field(compare=False)

    @property
    def opaque(self) -> bool:
        return True

    def prepare(self, weights: Array, slices: Slicing, /, *inputs: Array) -> FunctionData:
        (data, operands), counted = self.function.split(inputs), weights > 0
        return FunctionData(_with_stand_ins(data, counted), operands, counted, slices)

    def finish(self, prepared: FunctionData, weights: Array) -> PyTree:
        data, operands, counted, slices = prepared
        if isinstance(slices, Whole):
            return self._value(data, operands, weights)
        cure = "Each slice takes a pass over all the rows: use define_metric or python_metric."
        check_fits("The slices of your function", slices.size * len(weights), cure)

        def of_slice(code: Array) -> PyTree:
            in_slice = slices.by_observation == code
            return self._value(
                _with_stand_ins(data, counted & in_slice), operands, jnp.where(in_slice, weights, 0)
            )

        return lax.map(of_slice, jnp.arange(slices.size, dtype=jnp.int32))

    def replicates(self, ready: Kernel | Reweighted, drawn: UnitCounts) -> PyTree:
        if self.weighted or not isinstance(ready, Reweighted):
            return super().replicates(ready, drawn)
        (data, operands, _, _), units = ready
        return jax.vmap(
            lambda rows: self._value([take(x, rows) for x in data], operands, units.weights)
        )(drawn.rows)

    @property
    def needs_draws(self) -> bool:
        return not self.weighted

    def refusal(self, needs: Sequence[Need]) -> str | None:
        if any(x.kind == "accumulating" for x in needs):
            return NOT_ACCUMULATED
        if self.weighted or not needs:
            return None
        return (
            "has no sample_weight parameter, so it is given the drawn rows, which does not work "
            f"with {' or '.join(x.words for x in needs)}. Add that parameter, and weight each "
            "row by it."
        )

    def _value(self, data: Sequence[Array], operands: Sequence[Array], weights: Array) -> PyTree:
        arguments = [*data, weights] if self.weighted else data
        value = self.trace.call(self.function, operands, *arguments)
        return jax.tree.map(lambda x: jnp.asarray(x).astype(weights.dtype), value)


def _with_stand_ins(data: Sequence[Array], counted: Bool[Array, " rows"]) -> list[Array]:
    """Rows that do not count copy one that does: a function may divide by a masked row's zero."""
    return [jnp.where(along_rows(counted, x), x, x[counted.argmax()][None]) for x in data]


# --------------------------------------------------------------------------------------------------
# The caller's Python function of NumPy arrays, which a program calls back on the host.
# --------------------------------------------------------------------------------------------------


_ONE_NUMBER = TreeShape(jax.tree.structure(0), ((),))

# JAX turns an exception in a callback into an error of its own, and keeps only the message. So the
# last few are kept here, under a mark that goes into the message.
_failures: collections.deque[tuple[str, Exception]] = collections.deque(maxlen=16)


@contextlib.contextmanager
def raising_callers_errors() -> Iterator[None]:
    """Raise the very exception that a Python metric raised, in place of JAX's report of it."""
    try:
        yield
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        for mark, failure in tuple(_failures):
            if mark in str(error):
                raise failure from None
        raise


class PythonData(NamedTuple):
    data: Sequence[Array]
    slices: Slicing


@dataclass(frozen=True)
class PythonFunction(Summary[PythonData, PyTree]):
    """It is called once for each resample and slice, with the rows that were drawn there."""

    function: Held
    options: tuple[tuple[str, Held], ...]
    dtypes: tuple[np.dtype | None, ...]  # Of the data that travels as bytes.
    weighted: bool  # It takes `sample_weight`.
    result: TreeShape = _ONE_NUMBER

    @property
    def opaque(self) -> bool:
        return True

    def prepare(self, weights: Array, slices: Slicing, /, *inputs: Array) -> PythonData:
        return PythonData(inputs, slices)

    def finish(self, prepared: PythonData, weights: Array) -> PyTree:
        return self._called(prepared, weights, jnp.ones(len(weights), jnp.int32), None)

    def replicates(self, ready: Kernel | Reweighted, drawn: UnitCounts) -> PyTree:
        assert isinstance(ready, Reweighted)
        counts, listed = jax.vmap(ready.units.counts)(drawn.counts), drawn.rows
        if listed is not None:  # Where rows are masked, the list is longer than the draws.
            draws = jnp.arange(listed.shape[1], dtype=jnp.int32)[None]
            total = drawn.counts.sum(axis=1, keepdims=True, dtype=jnp.int32)
            listed = jnp.where(draws < total, listed, -1)
        return self._called(ready.prepared, ready.units.weights, counts, listed)

    def refusal(self, needs: Sequence[Need]) -> str | None:
        words = {x.kind: x.words for x in needs}
        if "accumulating" in words:
            return NOT_ACCUMULATED
        if "influence" in words:
            needing = words["influence"]
            return f"is a Python function, so it has no derivative, which {needing} needs."
        if "weights" in words and not self.weighted:
            return "has no sample_weight parameter. Add one, or leave the weights out."
        return None

    def on_rows(self, data: Sequence[np.ndarray], weights: np.ndarray, rows: np.ndarray) -> PyTree:
        options = {name: held.value for name, held in self.options}
        more = {"sample_weight": weights[rows].astype(float)} if self.weighted else {}
        return self.function.value(*(x[rows] for x in data), **options, **more)

    def _called(
        self, prepared: PythonData, weights: Array, counts: Array, listed: Array | None
    ) -> PyTree:
        """The function's value under each row of `counts`, from one callback.

        `listed` is the drawn rows in their order, padded with -1, where that order matters. Floats
        cross as bytes, since the callback's thread may not share our x64 mode.
        """
        (data, slices), dtype = prepared, weights.dtype
        shape = *counts.shape[:-1], *slices.shape, self.result.size
        dtypes = [
            x.dtype if given is None else given for x, given in zip(data, self.dtypes, strict=True)
        ]
        data = [
            x if given is not None else x[..., None].view(np.uint8)
            for x, given in zip(data, self.dtypes, strict=True)
        ]
        codes = slices.by_observation if isinstance(slices, Slices) else None

        def on_host(*arrays: Array) -> np.ndarray:
            data, weights, counts, listed, codes = jax.tree.map(np.asarray, arrays)
            data = [x.view(given)[..., 0] for x, given in zip(data, dtypes, strict=True)]
            results = np.full(shape, np.nan, dtype)
            for i in np.ndindex(counts.shape[:-1]):
                if listed is None:
                    rows = np.repeat(np.arange(counts.shape[-1]), counts[i])
                else:  # Blocks must stay in the order in which they were drawn.
                    rows = listed[i][listed[i] >= 0]
                self._fill(results[i], data, weights.view(dtype), rows, codes)
            return results.view(np.uint8)

        arrays = data, lax.stop_gradient(weights).view(np.uint8), counts, listed, codes
        like = jax.ShapeDtypeStruct((*shape[:-1], shape[-1] * dtype.itemsize), np.uint8)
        as_bytes = jax.pure_callback(on_host, like, *arrays, vmap_method="sequential")
        return self.result.unflatten(as_bytes.view(dtype))

    def _fill(
        self,
        results: np.ndarray,
        data: Sequence[np.ndarray],
        weights: np.ndarray,
        rows: np.ndarray,
        codes: np.ndarray | None,
    ) -> None:
        """Write the function's value on these rows, or on each slice of them, into `results`."""
        rows = rows[weights[rows] > 0]
        by_slice = [(results, rows)]
        if codes is not None:
            rows = rows[np.argsort(codes[rows], kind="stable")]
            present, starts = np.unique(codes[rows], return_index=True)
            pairs = zip(present, np.split(rows, starts[1:]), strict=False)
            # The last slice holds the rows that are in none.
            by_slice = [
                (results[code], members) for code, members in pairs if code < len(results) - 1
            ]
        for result, members in by_slice:
            if len(members) == 0:
                continue
            try:
                values = self.result.structure.flatten_up_to(self.on_rows(data, weights, members))
                for leaf, value in zip(self.result.split(result), values, strict=True):
                    leaf[...] = value
            except Exception as error:
                mark = f"[python_metric {uuid.uuid4()}]"
                _failures.append((mark, error))
                raise RuntimeError(f"{error!r} {mark}") from error
