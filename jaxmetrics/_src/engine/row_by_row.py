"""Refuse a `per_row` in which a row depends on other rows, or on how many there are.

Such a function would see padding, masked rows or a part of the data, and is not run again on each
resample, so its value would be wrong at every entry point.

It is traced with a prime number of rows that divides none of its other lengths. An axis then runs
along the rows just if its length is a multiple of that prime, also after a reshape has merged the
rows with their positions. The equations are followed in order, and each array gets a `_Flow`, which
says what it holds. An honest equation keeps one such axis and does not work along it:

    y - y.mean()                  the sum has no axis of rows            mixed
    jnp.cumsum(y)                 it has, but works along it             mixed
    y[1:] - y[:-1]                parts that start at different rows     mixed
    y / len(y)                    a constant that fewer rows lack        counted
    x[jnp.arange(len(y)), y]      row numbers that pick their own row    row by row

Only what reaches the result is refused. A callback is taken on trust, and so is the condition of a
`while_loop`, which may well wait for all rows to converge.
"""

import enum
import functools
import itertools
import math
import operator
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import JaxprEqn, Literal

from jaxmetrics._src.core.traces import BoundFunction, Trace, occasion

_PRIMES = (7919, 7927, 7933, 7937)
_COMPARED = 64  # So many numbers of a constant show whether it changes with the rows.
# These only move numbers about.
_MOVING = {
    *("broadcast_in_dim", "concatenate", "convert_element_type", "copy", "device_put", "reshape"),
    *("slice", "split", "squeeze", "stack", "tile", "transpose", "unstack"),
}
# The parameter that names the axes along which a primitive works, if its shapes do not show it.
_WORKS_ALONG = {"sort": "dimension", "rev": "dimensions", "top_k": "axis"} | dict.fromkeys(
    ("cumsum", "cumprod", "cummax", "cummin", "cumlogsumexp"), "axis"
)
_MIXED_MESSAGE = (
    "{name} makes a row depend on other rows, by {cause} along them. It sees padding and batches, "
    "and is not run again for each resample, so its value would be wrong. Return the terms of "
    "each row and combine their means in formula, as a variance is of (y, y ** 2). Or pass a "
    "function of the whole data in place of define_metric."
)
_COUNTED_MESSAGE = (
    "{name} depends on the number of rows, or on a row's place among them. It sees padding and "
    "batches, so its value would be wrong. The metric divides by the number of rows itself. Pass "
    "anything else that goes by the row as one more data argument."
)


class _Kind(enum.IntEnum):
    """Of two arrays that meet, the later kind prevails."""

    PLAIN = enum.auto()  # Each number depends on its own row alone, or on none.
    NUMBERS = enum.auto()  # Each row's own number, as from `arange`.
    COUNTED = enum.auto()  # Anything else that depends on those numbers, or on their count.
    PART = enum.auto()  # Some of the rows, as `lax.map` cuts them into batches and a remainder.
    MIXED = enum.auto()


class _Flow(NamedTuple):
    """How an array of the jaxpr depends on the rows. The greater of two is the worse."""

    kind: _Kind = _Kind.PLAIN
    # Place i along the axis of rows belongs to row (i // stride) % rows. It is 0 if any will do.
    stride: int = 0
    start: int = 0  # Of a part, along that axis.
    cause: str = ""  # Of mixing.


def _mixed(cause: str) -> _Flow:
    return _Flow(_Kind.MIXED, cause=cause)


def check_row_by_row(name: str, function: BoundFunction, trace: Trace) -> None:
    """`trace` is of the function's operands and a few rows of its data."""
    shapes, structure = jax.tree.flatten(trace.arguments)
    _check(name, function, trace.digest, structure, *shapes)


@functools.lru_cache(maxsize=128)  # A function that has operands is planned at every call.
def _check(name: str, function: BoundFunction, digest: str, structure: Any, *shapes: Any) -> None:
    operands, *data = jax.tree.unflatten(structure, shapes)
    with occasion(digest):  # So that a jitted part reads the same values for both traces.
        lengths, known = _contents(Trace.of(function, name, (operands, *data)).jaxpr)
        rows = next(prime for prime in _PRIMES if all(n % prime for n in lengths))
        data = [jax.ShapeDtypeStruct((rows, *x.shape[1:]), x.dtype) for x in data]
        many = Trace.of(function, name, (operands, *data)).jaxpr

    for shape in (x.shape for x in many.out_avals):
        if shape[:1] != (rows,) or rows in shape[1:]:
            shown = ", ".join("rows" if n == rows else str(n) for n in shape)
            raise ValueError(
                f"{name} returned an array of shape ({shown}), but the rows must be its first "
                "axis, and no other. Leave the averaging to the metric, and put what follows it "
                "in formula."
            )
    inputs = [_Flow()] * len(operands) + [_Flow(stride=1)] * len(data)
    worst = max(_Walk(rows, known).through(many, inputs))
    if worst.kind >= _Kind.PART:
        raise ValueError(_MIXED_MESSAGE.format(name=name, cause=worst.cause or "a slice"))
    if worst.kind > _Kind.PLAIN:
        raise ValueError(_COUNTED_MESSAGE.format(name=name))


def _nested(closed: Any) -> Iterator[Any]:
    """A jaxpr, and all those inside it, with their constants."""
    yield closed
    for equation in getattr(closed, "jaxpr", closed).eqns:
        for value in equation.params.values():
            for inner in value if isinstance(value, tuple) else [value]:
                if hasattr(inner, "eqns"):
                    yield from _nested(inner)


def _contents(closed: Any) -> tuple[set[int], set[Hashable]]:
    """All the lengths of a jaxpr's axes, and all its operations and constants."""
    lengths, known = set[int](), set[Hashable]()
    for nested in _nested(closed):
        jaxpr = getattr(nested, "jaxpr", nested)
        atoms = [*jaxpr.invars, *jaxpr.outvars]
        atoms += (x for equation in jaxpr.eqns for x in (*equation.invars, *equation.outvars))
        lengths.update(*_shapes(atoms))
        known.update(map(_operation, jaxpr.eqns))
        for x in *getattr(nested, "consts", ()), *(x.val for x in atoms if isinstance(x, Literal)):
            if not isinstance(x, jax.Array):
                known.update(_first_numbers(x, count) for count in (1, _COMPARED))
    return lengths - {0}, known


def _operation(equation: JaxprEqn) -> Hashable:
    name = equation.primitive.name
    return name, equation.params["y"] if name == "integer_pow" else None


def _first_numbers(constant: Any, count: int) -> bytes:
    return np.asarray(constant).flat[:count].tobytes()


class _Walk(NamedTuple):
    """Follows a jaxpr's equations, and gives each result its flow from those of its inputs."""

    rows: int  # The prime.
    known: set[Hashable]  # The operations and constants that the function has with fewer rows.

    def axes(self, x: Any) -> list[int]:
        """Those of an array that run along the rows."""
        shape = getattr(getattr(x, "aval", x), "shape", ())
        return [axis for axis, n in enumerate(shape) if n and n % self.rows == 0]

    def through(self, closed: Any, inputs: Iterable[_Flow]) -> list[_Flow]:
        """The flows of a jaxpr's results."""
        jaxpr, constants = getattr(closed, "jaxpr", closed), getattr(closed, "consts", ())
        flows = dict(zip(jaxpr.constvars, map(self._constant, constants), strict=True))
        flows.update(zip(jaxpr.invars, inputs, strict=True))

        def of(x: Any) -> _Flow:
            return self._constant(x.val) if isinstance(x, Literal) else flows[x]

        for equation in jaxpr.eqns:
            results = self._equation(equation, list(map(of, equation.invars)))
            for x, flow in zip(equation.outvars, results, strict=True):
                size = math.prod(_shapes([x])[0])
                in_pairs = size and size % self.rows**2 == 0
                flows[x] = max(flow, _mixed("pairs")) if in_pairs else flow
        return list(map(of, jaxpr.outvars))

    def _constant(self, x: Any) -> _Flow:
        if isinstance(x, jax.core.Tracer) or (isinstance(x, jax.Array) and not self.axes(x)):
            return _Flow()
        values = np.asarray(x)
        if axes := self.axes(values):
            by_row = np.moveaxis(values, axes[0], -1)
            if (by_row == np.arange(by_row.shape[-1])).all(axis=-1).any():
                return _Flow(_Kind.NUMBERS)
            if (by_row != by_row[..., :1]).any():
                return _Flow(_Kind.COUNTED)
        is_known = _first_numbers(values, 1 if axes else _COMPARED) in self.known
        return _Flow() if is_known else _Flow(_Kind.COUNTED)

    def _equation(self, equation: JaxprEqn, flows: list[_Flow]) -> Sequence[_Flow]:
        name, params = equation.primitive.name, equation.params
        if name == "scan":
            return self._scan(equation, flows)
        if name == "while":
            body = flows[params["cond_nconsts"] :]
            return self._loop(
                params["body_jaxpr"], body, params["body_nconsts"], len(equation.outvars)
            )
        if name == "cond":
            branches = [self.through(x, flows[1:]) for x in params["branches"]]
            return [_met([flows[0], *results]) for results in zip(*branches, strict=True)]
        if params.get("name") == "searchsorted" and not self.axes(equation.invars[0]):
            return [_met(flows)]  # One of its methods sorts the rows, and then puts them back.
        for inner in (x for x in params.values() if hasattr(x, "eqns")):  # Such as `jit`.
            if _shapes(getattr(inner, "jaxpr", inner).invars) == _shapes(equation.invars):
                return self.through(inner, flows)
        if max(flows, default=_Flow()).kind is _Kind.MIXED:
            return [max(flows)] * len(equation.outvars)
        return [self._result(equation, flows, i) for i in range(len(equation.outvars))]

    def _scan(self, equation: JaxprEqn, flows: list[_Flow]) -> list[_Flow]:
        body, length = equation.params["jaxpr"], equation.params["length"]
        inner = getattr(body, "jaxpr", body)
        # What is not scanned or stacked has the same shape inside as outside.
        whole = sum(map(operator.eq, _shapes(equation.invars), _shapes(inner.invars)))
        carried = sum(map(operator.eq, _shapes(equation.outvars), _shapes(inner.outvars)))
        if length and length % self.rows == 0:
            flows[whole - carried : whole] = [_mixed("a loop's carry")] * carried
        return self._loop(body, flows, whole - carried, carried)

    def _loop(self, body: Any, flows: list[_Flow], fixed: int, carried: int) -> list[_Flow]:
        """Go round until nothing new reaches the carry, which follows the fixed inputs."""
        while True:
            results, before = self.through(body, flows), flows[fixed : fixed + carried]
            after = list(map(max, before, results))
            if after == before:
                return after + results[carried:]
            flows[fixed : fixed + carried] = after

    def _result(self, equation: JaxprEqn, flows: list[_Flow], index: int) -> _Flow:
        """The flow of one result of a primitive that holds no other jaxpr to follow."""
        name, inputs, result = equation.primitive.name, equation.invars, equation.outvars[index]
        flow, had_rows, axes = _met(flows), any(map(self.axes, inputs)), self.axes(result)
        if 0 in _shapes([result])[0]:
            return _Flow()
        if name == "iota":
            return _Flow(_Kind.NUMBERS if equation.params["dimension"] in axes else _Kind.PLAIN)
        if name == "concatenate" and axes and any(x.kind is _Kind.PART for x in flows):
            return self._joined(equation, flows)
        if flow.kind is _Kind.PART:
            return _mixed("a slice") if had_rows or axes else flow
        if had_rows:
            if name in ("slice", "split"):
                return self._cut(equation, flow, index)
            if name == "reshape":
                return self._reshaped(inputs[0], result, flow)
            if name.startswith(("gather", "scatter", "dynamic_")):
                return self._indexed(equation, flows)
            if not axes or set(_worked_along(equation)) & set(self.axes(inputs[0])):
                return _mixed(name)
        elif axes and name in ("slice", "concatenate", "pad"):  # As `linspace` pieces its own.
            return _Flow(_Kind.COUNTED)

        if name == "select_n" and flow.kind is _Kind.COUNTED and flows[1].kind is _Kind.NUMBERS:
            return flows[1]  # JAX's indexing adds the length to negative numbers.
        if name.startswith("random_") and flow.kind is _Kind.NUMBERS:
            return _Flow()  # Noise is no worse for being seeded by a row's number.
        is_arithmetic = name not in _MOVING and not _changes_nothing(equation)
        if is_arithmetic and (flow.kind is _Kind.NUMBERS or _operation(equation) not in self.known):
            return max(flow, flow._replace(kind=_Kind.COUNTED))
        return flow if had_rows and name != "conv_general_dilated" else flow._replace(stride=0)

    def _cut(self, equation: JaxprEqn, flow: _Flow, index: int) -> _Flow:
        """A slice either keeps something of every row, or is a part of the rows."""
        params, (axis, *_) = equation.params, self.axes(equation.invars[0])
        if equation.primitive.name == "slice":
            start, step = params["start_indices"][axis], (params["strides"] or {axis: 1})[axis]
        else:
            start, step = sum(params["sizes"][:index]) if params["axis"] == axis else 0, 1
        if self.axes(equation.outvars[index]) and start % self.rows < step:
            return flow._replace(stride=flow.stride // step)
        return _Flow(_Kind.PART, start=start) if flow.kind is _Kind.PLAIN else _Flow(_Kind.COUNTED)

    def _joined(self, equation: JaxprEqn, flows: list[_Flow]) -> _Flow:
        """Parts make up the rows again if each is back in its place."""
        sizes = [shape[equation.params["dimension"]] for shape in _shapes(equation.invars)]
        starts = itertools.accumulate(sizes[:-1], initial=0)
        in_place = flows == [_Flow(_Kind.PART, start=start) for start in starts]
        return _Flow() if in_place else _mixed("a shift")

    def _reshaped(self, before: Any, after: Any, flow: _Flow) -> _Flow:
        (old, *_), (new, *_) = self.axes(before), self.axes(after)
        # The distance between two rows in memory stays as it was.
        distance = flow.stride * math.prod(before.aval.shape[old + 1 :])
        stride, rest = divmod(distance, math.prod(after.aval.shape[new + 1 :]))
        if rest or after.aval.shape[new] % (max(stride, 1) * self.rows):
            return _mixed("a reshape")
        return flow._replace(stride=stride)

    def _indexed(self, equation: JaxprEqn, flows: list[_Flow]) -> _Flow:
        """An index into the rows must be each row's own number."""
        name, params, (array, *others) = equation.primitive.name, equation.params, equation.invars
        is_update = name.startswith(("scatter", "dynamic_update"))
        numbers: Any = params.get("dimension_numbers")
        for axis in self.axes(array):
            length = _shapes([array])[0][axis]
            if name.startswith("scatter"):
                is_picked = axis in numbers.scatter_dims_to_operand_dims
            else:
                sizes = _shapes(others)[0] if is_update else params["slice_sizes"]
                batched = getattr(numbers, "operand_batching_dims", ())
                is_picked = sizes[axis] < length and axis not in batched
            if is_picked:
                place = 1 if numbers else 1 + is_update + axis
                # A flat index, as `arange(rows) * classes + y`, is taken to stay within its row.
                is_flat = numbers and length > self.rows and flows[place].kind is _Kind.COUNTED
                if not (is_flat or flows[place].kind is _Kind.NUMBERS):
                    return _mixed("indexing")
                return _met(x._replace(stride=0) for i, x in enumerate(flows) if i != place)
        flow = _met(x._replace(stride=0) for x in flows)
        if not self.axes(equation.outvars[0]):
            return _mixed("indexing")
        return flow._replace(kind=_Kind.COUNTED) if flow.kind is _Kind.NUMBERS else flow


def _met(flows: Iterable[_Flow]) -> _Flow:
    """Of arrays that are combined place by place."""
    flows = list(flows)
    flow = max(flows, default=_Flow())
    if flow.kind is _Kind.MIXED:
        return flow
    if len({x.start for x in flows if x.kind is _Kind.PART}) > 1:
        return _mixed("a shift")
    strides = {x.stride for x in flows} - {0}
    if len(strides) > 1:
        return _mixed("a reshape")
    return flow._replace(stride=max(strides, default=0))


def _changes_nothing(equation: JaxprEqn) -> bool:
    """`arange(0, n, 1)` is traced as `0 + 1 * arange(n)`."""
    neutral = {"add": 0, "mul": 1}.get(equation.primitive.name)
    return any(isinstance(x, Literal) and np.all(x.val == neutral) for x in equation.invars)


def _worked_along(equation: JaxprEqn) -> Iterable[int]:
    """The axes of its first input along which it moves or combines numbers."""
    name, params = equation.primitive.name, equation.params
    if name in _WORKS_ALONG:
        return np.ravel(params[_WORKS_ALONG[name]]).tolist()
    if name in ("fft", "qr", "geqrf", "svd"):
        ndim = len(_shapes(equation.invars)[0])
        return range(ndim - (len(params["fft_lengths"]) if name == "fft" else 2), ndim)
    if hasattr(params.get("_prim"), "dimension"):  # The newest JAX's `searchsorted`.
        return [params["_prim"].dimension]
    if name == "pad":
        return [axis for axis, sides in enumerate(params["padding_config"]) if any(sides)]
    if name == "conv_general_dilated":
        numbers, kernel = params["dimension_numbers"], _shapes(equation.invars)[1]
        spatial = zip(numbers.lhs_spec[2:], numbers.rhs_spec[2:], strict=True)
        return [axis for axis, of_kernel in spatial if kernel[of_kernel] > 1]
    return [axis for axis, n in enumerate(params.get("window_dimensions", ())) if n > 1]


def _shapes(atoms: Iterable[Any]) -> list[tuple[int, ...]]:
    return [getattr(x.aval, "shape", ()) for x in atoms]
