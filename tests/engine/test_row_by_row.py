"""A `per_row` is refused if a row depends on other rows or on their number, and only then."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxmetrics as jm
from jaxmetrics._src.engine.metric import call_data
from jaxmetrics._src.engine.plan import plan_for
from tests.helpers import entry_points

pytestmark = pytest.mark.plumbing

RNG = np.random.default_rng(0)
DATA = {
    "y": RNG.random(5),
    "p": RNG.random(5),
    "label": RNG.integers(4, size=5),
    "logits": RNG.normal(size=(5, 4)),
    "tokens": RNG.integers(4, size=(5, 6)),
    "states": RNG.normal(size=(5, 6, 4)),
    "image": RNG.random((5, 8, 8, 3)),
    "wide": np.zeros((5, 7919), np.float32),
}
KNOTS, KERNEL = np.linspace(0, 1, 9), np.ones((3, 3, 3, 2), np.float32)
KEY = np.array([0, 1], np.uint32)


def planned(per_row):
    """On the entries of `DATA` that its parameters name. Nothing is compiled."""
    names = per_row.__code__.co_varnames[: per_row.__code__.co_argcount]
    metric = jm.define_metric("m", per_row)
    return plan_for([metric], call_data([metric], [DATA[name] for name in names]))


def numbers(x):
    return jnp.arange(len(x))


def convolved(image):
    return lax.conv_general_dilated(
        image, KERNEL, (1, 1), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC")
    )


def token_losses(tokens, states):
    flat = jax.nn.log_softmax(states.reshape(-1, 4))
    return -flat[numbers(flat), tokens.ravel()].reshape(tokens.shape)


def smoothed(x):
    return lax.scan(lambda level, x: (level / 2 + x,) * 2, 0 * x[0], x)[1]


def square_root(y):
    def is_far(x):
        return (abs(x * x - y) > 1e-3).any()

    return lax.while_loop(is_far, lambda x: (x + y / x) / 2, y + 1)


def with_unused_mean(y):
    jax.debug.print("{} {}", y.mean(), len(y))
    return y


HONEST = {
    "own rows": lambda label, logits: logits[jnp.arange(len(label)), label],
    "own rows by NumPy": lambda label, logits: logits[np.arange(len(label)), label],
    "own rows of a column": lambda logits: logits[np.arange(len(logits)), 0],
    "own rows, transposed": lambda label, logits: logits.T[label, numbers(label)],
    "own rows and positions": lambda tokens, states: states[
        numbers(tokens)[:, None], jnp.arange(6), tokens
    ],
    "indices": lambda tokens, states: states[*jnp.indices(tokens.shape), tokens],
    "a flat index": lambda label, logits: logits.ravel()[numbers(label) * 4 + label],
    "ogrid": lambda tokens, states: states[*jnp.ogrid[: len(tokens), :6], tokens],
    "an associative scan of columns": lambda logits: lax.associative_scan(jnp.add, logits, axis=1),
    "a flat kernel": lambda image: jax.scipy.signal.convolve(
        image[..., 0], np.ones((1, 3, 3)), "valid"
    ),
    "take": lambda y: jnp.take(y, numbers(y)),
    "take_along_axis": lambda label, logits: jnp.take_along_axis(logits, label[:, None], 1),
    "set in own rows": lambda label, logits: logits.at[numbers(label), label].set(-9).max(1),
    "set a column": lambda y, logits: logits.at[:, 0].set(y).at[:, 1:3].add(1),
    "vmap": lambda label, logits: jax.vmap(lambda i, x: x[i] - jnp.cumsum(x).mean())(label, logits),
    "vmap of bincount": lambda tokens: jax.vmap(partial(jnp.bincount, length=4))(tokens),
    "vmap of convolve": lambda logits: jax.vmap(jnp.convolve)(logits, logits[:, :2]),
    "vmap of interp": lambda y, logits: jax.vmap(jnp.interp)(y, jnp.sort(logits), logits),
    "vmap of a metric": lambda tokens, states: jax.vmap(jm.auroc)(tokens > 1, states[..., 0]),
    "one_hot": lambda label, logits: (jax.nn.one_hot(label, 4) * logits).sum(-1),
    "a table": lambda label: jnp.asarray(KNOTS)[label] + jnp.eye(4)[label, label],
    "interp": lambda y: jnp.interp(y, KNOTS, KNOTS**2),
    "searchsorted": lambda y: jnp.searchsorted(KNOTS, y) + jnp.digitize(y, KNOTS),
    "searchsorted by sorting": lambda y: jnp.searchsorted(KNOTS, y, method="sort"),
    "isin": lambda label: jnp.isin(label, np.array([1, 2])),
    "along columns": lambda logits: jnp.diff(jnp.roll(jnp.sort(logits).cumsum(1)[:, ::-1], 1, 1)),
    "of columns": lambda logits: (
        jnp.median(logits, 1) + logits.std(1) + lax.top_k(logits, 2)[0][:, 1]
    ),
    "a convolution": lambda image: convolved(image),
    "vmap of a convolution": lambda image: jax.vmap(lambda x: convolved(x[None])[0])(image),
    "pooling": lambda image: lax.reduce_window(image, 0.0, lax.add, (1, 2, 2, 1), (1,) * 4, "SAME"),
    "resize": lambda image: jax.image.resize(image, (len(image), 4, 4, 3), "linear"),
    "fft": lambda image: abs(jnp.fft.fft2(jnp.pad(image, [(0, 0), (1, 1), (0, 0), (0, 0)]))),
    "merged with positions": token_losses,
    "merged, positions first": lambda tokens: jnp.sin(tokens.T.ravel()).reshape(6, -1).T,
    "repeated": lambda y, tokens: (jnp.repeat(y, 6) * tokens.ravel()).reshape(-1, 6),
    "every other": lambda tokens: tokens.ravel()[1::2].reshape(-1, 3),
    "stacked": lambda y, p: jnp.stack([y, p]).max(0) + jnp.column_stack([y, p])[:, 1],
    "one after the other": lambda y, p: jnp.subtract(*jnp.split(jnp.exp(jnp.append(y, p)), 2)),
    "map": lambda logits: lax.map(lambda x: x.max() - x.mean(), logits),
    "map of numbers": lambda logits: lax.map(lambda i: logits[i].sum(), numbers(logits)),
    "map in batches": lambda y, logits: lax.map(
        lambda x: x[0] * x[1].sum(), (y, logits), batch_size=8
    ),
    "map of positions": lambda states: lax.map(
        jnp.sum, states.reshape(-1, 4), batch_size=4
    ).reshape(-1, 6),
    "a scan of positions": lambda logits: smoothed(logits.T).T,
    "until all converge": square_root,
    "products": lambda states: jnp.einsum("nij,nkj->nik", states, states @ np.eye(4)),
    "solve": lambda logits: jnp.linalg.solve(np.eye(4), logits.T).T,
    "determinants": lambda states: jnp.linalg.slogdet(states[:, :4])[1],
    "constants": lambda y: y * np.ones(len(y)) + jnp.full(len(y), 3.0) + jnp.ones_like(y),
    "constants from the host": lambda y: jnp.asarray(np.ones(len(y))) * jnp.array([2] * len(y)),
    "sums within rows": lambda tokens: jax.ops.segment_sum(
        tokens.ravel(), jnp.repeat(numbers(tokens), 6), len(tokens)
    ),
    "counts within rows": lambda tokens: jnp.bincount(
        (4 * numbers(tokens)[:, None] + tokens).ravel(), length=4 * len(tokens)
    ).reshape(-1, 4),
    "map in large batches": lambda label, logits: lax.map(
        lambda x: x[1][x[0]], (label, logits), batch_size=100
    ),
    "a key by number": lambda y: jax.vmap(lambda i: jax.random.uniform(jax.random.fold_in(KEY, i)))(
        numbers(y)
    ),
    "special functions": lambda y, label: jax.scipy.special.expi(y) + jnp.gcd(label, 6),
    "a constant for each column": lambda logits: logits * np.tile(KNOTS[:4], (len(logits), 1)),
    "noise": lambda y: y + jax.random.normal(KEY, y.shape),
    "a key for each row": lambda y: jax.vmap(jax.random.normal)(jax.random.split(KEY, len(y))),
    "a gradient": lambda logits: jax.grad(lambda x: jax.nn.logsumexp(x, 1).sum())(logits),
    "a callback": lambda y: jax.pure_callback(np.sin, y, y),
    "an unused mean": with_unused_mean,
    "as many columns as the prime": lambda wide: wide.mean(1),
}

MIXING = {
    "mean": lambda y: (y - y.mean()) ** 2,
    "max": lambda y: y / y.max(),
    "median": lambda y: y > jnp.median(y),
    "a rare use": lambda y: jnp.where(jnp.isnan(y), jnp.nanmean(y), y),
    "inside jit": lambda y: jax.jit(jax.nn.standardize)(y),
    "inside a custom derivative": lambda y: jax.checkpoint(jax.nn.log_softmax)(y),
    "softmax": lambda logits: jax.nn.softmax(logits, axis=0),
    "cumsum": lambda y: jnp.cumsum(y),
    "cummax": lambda y: lax.cummax(y),
    "associative scan": lambda y: lax.associative_scan(jnp.add, y),
    "sort": lambda y, p: abs(jnp.sort(y) - jnp.sort(p)),
    "ranks": lambda y: y.argsort().argsort(),
    "top_k": lambda y: lax.top_k(y, len(y))[0],
    "reversed": lambda y, p: y * p[::-1],
    "roll": lambda y: y - jnp.roll(y, 1),
    "roll of all numbers": lambda logits: jnp.roll(logits, 1),
    "roll by a traced number": lambda y: jnp.roll(y, jnp.ones((), int) * 2),
    "diff": lambda y: jnp.diff(y, prepend=0),
    "diff, padded": lambda y: jnp.pad(jnp.diff(y), (0, 1)),
    "gradient": lambda y: jnp.gradient(y),
    "shift": lambda y: lax.pad(y, 0.0, [(1, -1, 0)]),
    "the first": lambda y: y - y[0],
    "the last": lambda y: y - y[-1],
    "the first few": lambda y: y - y[:10].mean(),
    "the first, repeated": lambda y: jnp.full(y.shape, y[0]),
    "set the first": lambda y: y.at[0].set(0),
    "the row before": lambda y: y[numbers(y) - 1],
    "the row before, by NumPy": lambda y: y[np.roll(np.arange(len(y)), 1)],
    "the number before, merged": lambda logits: jnp.diff(logits.ravel(), append=0).reshape(-1, 4),
    "the row before, by map": lambda y: lax.map(lambda i: y[i - 1], numbers(y)),
    "a row by label": lambda label, logits: logits[label],
    "the mean of a class": lambda label, y: jax.ops.segment_sum(y, label, 4)[label],
    "sums into rows": lambda label, y: jax.ops.segment_sum(y, label, len(y)),
    "pairs": lambda y, p: (y[:, None] > p).mean(1),
    "contrastive": lambda logits: jnp.diag(jax.nn.log_softmax(logits @ logits.T)),
    "pairs by vmap": lambda y: jax.vmap(lambda x: (x > y).sum())(y),
    "pairs by map": lambda y: lax.map(lambda x: (x > y).sum(), y),
    "a product": lambda logits: logits @ (logits.T @ logits),
    "a moving average": lambda y: jnp.convolve(y, np.ones(3), "same"),
    "a moving maximum": lambda y: lax.reduce_window(y, -np.inf, lax.max, (3,), (1,), "SAME"),
    "fft": lambda y: abs(jnp.fft.fft(y)),
    "a scan": lambda y: smoothed(y),
    "a branch": lambda y: lax.cond(y.sum() > 0, jnp.sin, jnp.cos, y),
    "in a loop": lambda y: lax.fori_loop(0, 3, lambda _, x: x / x.sum(), y),
    "a reshape for a transpose": lambda logits: logits.reshape(4, -1).sum(0),
    "a transpose left out": lambda logits: logits.T.reshape(-1, 4),
    "interp in the data": lambda y, p: jnp.interp(y, p, y),
    "searchsorted in the data": lambda y, p: jnp.searchsorted(p, y),
    "shuffled": lambda y: jax.random.permutation(KEY, y),
    "whitened": lambda logits: jnp.linalg.qr(logits)[0],
    "a count": lambda y: y / jnp.ones_like(y).sum(),
    "as many columns as the prime": lambda wide: wide - wide.mean(0),
}

COUNTING = {
    "len": lambda y: y / len(y),
    "size": lambda logits: logits * np.log(logits.size - 1),
    "a limit": lambda y: y / min(len(y), 1000),
    "a power": lambda y: y ** len(y),
    "full": lambda y: jnp.full(y.shape, 1 / len(y)),
    "full by NumPy": lambda y: y * np.full(len(y), 1 / len(y)),
    "inside jit": lambda y: jax.jit(lambda x: x / x.shape[0])(y),
    "a branch": lambda y: y if len(y) < 1000 else -y,
    "the number itself": lambda y: numbers(y),
    "a discount": lambda y: y / jnp.log2(numbers(y) + 2),
    "a discount by NumPy": lambda y: y * 0.9 ** np.arange(len(y)),
    "linspace": lambda y: y * jnp.linspace(0, 1, len(y)),
    "every other": lambda y: jnp.where(numbers(y) % 2, y, 0),
    "a table by place": lambda y: y * jnp.asarray(KNOTS)[numbers(y)],
}


@pytest.mark.parametrize("name", HONEST)
def test_a_function_of_each_row_is_taken(name):
    assert planned(HONEST[name]).computation.outputs


def test_optax_s_losses_are_taken():
    optax = pytest.importorskip("optax")

    def losses(label, logits, y, p):
        return (
            optax.softmax_cross_entropy_with_integer_labels(logits, label),
            optax.safe_softmax_cross_entropy(logits, jax.nn.one_hot(label, 4)),
            optax.sigmoid_focal_loss(p, y) + optax.huber_loss(p, y),
            optax.cosine_distance(logits, logits)
            + optax.losses.multiclass_hinge_loss(logits, label),
        )

    def ctc(tokens, states):
        return optax.ctc_loss(states, 0.0 * tokens, tokens[:, :3], 0.0 * tokens[:, :3])

    assert planned(losses).computation.outputs
    assert planned(ctc).computation.outputs


@pytest.mark.parametrize("name", MIXING)
def test_a_row_may_not_depend_on_others(name):
    with pytest.raises(ValueError, match=r"per_row of m makes a row depend on other rows.*formula"):
        planned(MIXING[name])


@pytest.mark.parametrize("name", COUNTING)
def test_a_row_may_not_depend_on_the_number_of_rows(name):
    with pytest.raises(ValueError, match="per_row of m depends on the number of rows"):
        planned(COUNTING[name])


@pytest.mark.parametrize("entry", entry_points.ENTRY_POINTS)
def test_every_entry_point_refuses(entry):
    with pytest.raises(ValueError, match="by reduce_sum along them"):
        entry(jm.define_metric("v", MIXING["mean"]), np.arange(10.0, 15))


def test_the_cure_gives_the_variance():
    variance = jm.define_metric("v", lambda y: (y, y**2), lambda mean, square: square - mean**2)
    assert variance(np.arange(10.0, 15)) == 2
