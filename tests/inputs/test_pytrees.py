"""Pytrees and nested tables give what the same arrays give when they are passed flat."""

import dataclasses
import pickle
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import jaxmetrics as jm

pytestmark = pytest.mark.plumbing

RNG = np.random.default_rng(0)
X, Z = RNG.normal(size=(2, 24)).astype(np.float32)
LABELS, SITE = np.arange(24) % 3, np.arange(24) // 12
FEW = {"n_resamples": 9, "method": "percentile"}


class Pair(NamedTuple):
    x: np.ndarray
    z: np.ndarray


@dataclasses.dataclass
class Output:
    loss: np.ndarray
    aux: object


def gap(x, z):
    return jnp.mean(x * z)


@pytest.mark.parametrize(
    ("tree", "unpack"),
    [
        ((X, Z), lambda d: d),
        ([X, Z], lambda d: d),
        (Pair(X, Z), lambda d: (d.x, d.z)),
        (
            {"x": X.tolist(), "in": [None, {"z": jnp.asarray(Z)}]},
            lambda d: (d["x"], d["in"][1]["z"]),
        ),
    ],
    ids=["tuple", "list", "named tuple", "nested"],
)
def test_a_function_is_given_the_drawn_rows_of_every_leaf(tree, unpack):
    result = jm.bootstrap(0, lambda d: gap(*unpack(d)), tree, **FEW)
    counts = jax.vmap(jm.resamples(0, 24).counts)(jnp.arange(9))
    assert result.n_units == 24
    np.testing.assert_allclose(result.replicates, counts @ (X * Z) / 24, 1e-5, 1e-6)


def test_a_long_list_of_arrays_is_still_rows():
    rows = list(np.stack([X, Z], axis=1))
    result = jm.bootstrap(0, lambda d: gap(d[:, 0], d[:, 1]), rows, **FEW)
    assert result.estimate == pytest.approx(gap(X, Z))


def test_a_python_function_takes_a_pytree_too():
    result = jm.bootstrap(0, jm.python_metric(lambda d: np.mean(d.x * d.z)), Pair(X, Z), **FEW)
    flat = jm.bootstrap(0, gap, X, Z, **FEW)
    np.testing.assert_allclose(result.replicates, flat.replicates, 1e-5, 1e-6)


def test_a_defined_metric_of_pytrees_works_at_every_entry_point():
    error = jm.define_metric("error", lambda y, p: abs(y[0] - p["a"]) + abs(y[1] - p["b"]))
    truth, guess = (X, Z), {"a": Z, "b": 0 * X}
    by_row = abs(X - Z) + abs(Z)
    assert error(truth, guess) == pytest.approx(by_row.mean())
    board = jm.compare(0, error, truth, {"far": guess, "right": {"a": X, "b": Z}}, **FEW)
    assert board.differences["far", "right"]["error"].estimate == pytest.approx(by_row.mean())
    by_site = jm.subgroups(0, error, truth, guess, by=SITE, **FEW)
    assert by_site.scores[1]["error"].estimate == pytest.approx(by_row[12:].mean())
    acc = jm.Accumulator.create(error, truth, guess)
    for rows in (slice(0, 1), slice(1, None)):
        acc = acc.update(*jax.tree.map(lambda x, rows=rows: x[rows], (truth, guess)))
    assert acc.scalars()["error"] == pytest.approx(by_row.mean())


def test_giving_up_does_not_pay_with_a_pytree():
    precision = jm.define_metric("p", lambda y, p: (y[0] * p[0], p[0]), jnp.divide)
    table = {"y": (np.ones(4),), "p": (np.array([1.0, 1, 0, 0]),), "user": [0, 0, 1, 1]}
    assert jm.mean_over(jm.on(precision, "y", "p"), "user")(table) == 0.5


def test_a_name_that_is_no_entry_is_a_path():
    table = Output(X, {"a.b": Pair(X, Z), 3: [X, {"real": Z > 0}], "site": SITE})
    assert jm.on(jm.mae, "loss", "aux.a.b.z")(table) == jm.mae(X, Z)
    assert jm.on(jm.mean, "aux.3.0")(table, mask="aux.3.1.real") == jm.mean(X, mask=Z > 0)
    assert jm.on(jm.mean, "a.b")({"a.b": X, "a": {"b": Z}}) == jm.mean(X)
    metric = jm.per(jm.on(jm.mean, "loss"), "aux.site", [0, 1])
    acc = jm.Accumulator.create(metric, table).update(table)
    np.testing.assert_allclose(acc.compute()["mean"], X.reshape(2, 12).mean(axis=1), 1e-5)
    assert list(jm.subgroups(0, jm.on(jm.mean, "loss"), table, by=["aux.site"], **FEW).scores) == [
        (0,),
        (1,),
    ]
    with pytest.raises(ValueError, match=r"no entry 'aux\.los'.*'aux\.a\.b\.z'"):
        jm.on(jm.mean, "aux.los")(table)


def test_a_list_of_names_is_an_array_with_a_column_each():
    scores = np.asarray(jax.nn.softmax(RNG.normal(size=(24, 3))), float)
    frame = pd.DataFrame(scores, columns=["p0", "p1", "p2"]).assign(y=LABELS).convert_dtypes()
    frame.loc[5, "p1"] = pd.NA
    metric, real = jm.on(jm.log_loss, "y", ["p0", "p1", "p2"]), np.arange(24) != 5
    expected = pytest.approx(float(jm.log_loss(LABELS, scores, mask=real)))
    assert metric(frame, mask=real) == expected
    with pytest.raises(ValueError, match=r"\['p0', 'p1', 'p2'\].*missing"):
        metric(frame)
    table = {"y": LABELS, **{f"p{i}": scores[:, i] for i in range(3)}}
    acc = jm.Accumulator.create(metric, jax.eval_shape(lambda: table))
    acc = jax.jit(lambda acc, table: acc.update(table, mask=real))(acc, table)
    assert pickle.loads(pickle.dumps(acc)).scalars()["log_loss"] == expected


@pytest.mark.parametrize("metric", [jm.mean, jm.total, jm.std, jm.maximum, jm.interquartile_mean])
def test_a_metric_of_values_has_an_entry_for_each_leaf(metric):
    tree = {"z": Z.reshape(12, 2), "v": {"x": X.reshape(12, 2)}}
    np.testing.assert_allclose(metric(tree), [metric(X), metric(Z)], 1e-5)


def test_intervals_name_the_leaves_for_a_logger():
    metrics = {"all": jm.on(jm.mean, "aux"), "by": jm.per(jm.on(jm.mean, "aux.x"), "site")}
    result = jm.bootstrap(0, metrics, {"aux": {"x": X}, "site": np.where(SITE, "b", "a")}, **FEW)
    assert result["all"].entry_names == ("x",)
    scalars = result.scalars()
    assert list(scalars)[::3] == ["all/x", "by/a", "by/b"]
    assert [scalars[f"by/b{end}"] for end in ("", "/low", "/high")] == [
        getattr(result["by"], name)[1] for name in ("estimate", "low", "high")
    ]


def logged(step):
    count = jnp.asarray(step + 257, jnp.int32)  # More than bfloat16 holds.
    return {"pi": step.astype(jnp.bfloat16), "v": {"l2": 2.0 * step}, "norms": [count, step > 0]}


def test_a_pytree_of_scalars_is_logged_from_a_scan():
    acc = jm.Accumulator.create({"train": jm.mean}, logged(jnp.int32(0)))
    acc, _ = jax.lax.scan(lambda acc, step: (acc.update(logged(step)), None), acc, jnp.arange(4))
    expected = {"train/norms/0": 258.5, "train/norms/1": 0.75, "train/pi": 1.5, "train/v/l2": 3}
    assert acc.scalars() == expected
    assert len(jax.tree.leaves(acc)) < 20


def test_a_table_s_pytree_of_scalars_stands_for_its_batch():
    metrics = {
        "mean": jm.on(jm.mean, "aux"),
        "sum": jm.on(jm.total, "aux"),
        "x": jm.on(jm.mean, "x"),
    }
    acc = jm.Accumulator.create(metrics, {"aux": {"kl": 0.0}, "x": X}, n_resamples=9, key=0)
    acc = acc.update({"aux": {"kl": 1.0}, "x": X[:6]}).update({"aux": {"kl": 5.0}, "x": X[6:]})
    assert acc.scalars() == pytest.approx({"mean/kl": 4, "sum/kl": 6, "x": X.mean()})
    assert np.isnan(acc.intervals()["mean"].low).all()


def test_one_bad_leaf_spoils_no_other():
    acc = jm.Accumulator.create(jm.mean, {"a": 0.0, "b": 0.0})
    scalars = acc.update({"a": jnp.float32(np.nan), "b": jnp.float32(2)}).scalars()
    assert np.isnan(scalars["mean/a"]) and scalars["mean/b"] == 2


def test_a_checkpoint_of_other_leaves_does_not_pass_for_this_one():
    saved = jm.Accumulator.create(jm.mean, {"a": 0.0, "b": 0.0}).update({"a": 1.0, "b": 2.0})
    other = jm.Accumulator.create(jm.mean, {"a": 0.0, "c": 0.0})
    restored = jax.tree.unflatten(jax.tree.structure(other), jax.tree.leaves(saved))
    assert np.isnan(restored.compute()["mean"]).all()
    with pytest.raises(ValueError, match="differ in leaves"):
        saved.merge(other)
    with pytest.raises(ValueError, match=r"another pytree.*\['a', 'b'\]"):
        saved.update({"a": 1.0, "c": 2.0})


def test_a_stack_of_accumulators_is_indexed_checked_and_reset():
    def of_seed(seed, x):
        return jm.Accumulator.create(jm.mean, x, n_resamples=9, key=seed).update(x)

    stack = jax.vmap(of_seed)(jnp.arange(3), jnp.stack([X, Z, X.copy() * np.nan]))
    assert [acc.scalars()["mean"] for acc in stack[:2]] == pytest.approx([X.mean(), Z.mean()])
    stack[:2].check()
    with pytest.raises(ValueError, match="In accumulator 2 of the stack: 'mean': NaN"):
        stack.check()
    again = stack.reset()[-2].update(jnp.asarray(Z))
    jax.tree.map(np.testing.assert_allclose, *map(jax.tree.leaves, (again, stack[1])))
    for past_the_end in (3, jnp.array(7)):
        with pytest.raises(IndexError):
            stack[past_the_end]
    with pytest.raises(TypeError, match="Only a stack"):
        again[0]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (
            lambda: jm.bootstrap(0, lambda d: d[0].sum(), (X, Z[1:])),
            "/1 has 23 rows, but .*/0 has 24",
        ),
        (lambda: jm.mean({"a": X, "b": 1.0}), r"x/b is float64\[1\], but x/a is float32\[24\]"),
        (lambda: jm.mean({"a": X, "id": ["u"] * 24}), "x/id is .*must all be numbers"),
        (lambda: jm.mean({"a/b": X, "a": {"b": Z}}), "have one path"),
        (
            lambda: jm.compare(0, jm.mean, None, {"A": {"a": X, "b": Z}, "B": {"b": Z, "c": X}}),
            r"\['a', 'b'\]\] for one model, and \[\['b', 'c'\]",
        ),
        (
            lambda: jm.bootstrap(0, {"x": jm.mean, "x/low": jm.mean}, X, **FEW).scalars(),
            "logged as 'x/low'",
        ),
        (
            lambda: (
                jm.Accumulator.create({"x": jm.mean, "x/a": jm.total}, {"a": X, "a/a": Z})
                .update({"a": X, "a/a": Z})
                .scalars()
            ),
            "logged as 'x/a/a'",
        ),
        (lambda: jm.mean({"a": None}), "holds no array"),
        (lambda: jm.mean(Output(X, Z)), r"a table with the entries \['loss', 'aux'\]"),
        (lambda: jm.mae({"a": X}, {"a": Z}), "Say which of them"),
    ],
)
def test_errors_name_the_leaf(call, message):
    with pytest.raises(ValueError, match=message):
        call()
