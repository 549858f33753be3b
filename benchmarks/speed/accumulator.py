"""What an accumulator adds to a training step, and its speed and error beside metrax."""

import functools
import statistics
from collections.abc import Callable
from importlib import metadata

import jax
import jax.numpy as jnp
import numpy as np

import jaxmetrics as jm
from benchmarks import timing
from benchmarks.speed.large_batches import print_large_batches

CLASSES = 10
TARGET = 0.05
LOGITS = {"from_logits": True}
FOUR = [jm.accuracy, jm.f1, jm.mcc, functools.partial(jm.log_loss, **LOGITS)]


@functools.partial(jax.jit, donate_argnames="acc")
def train_step(layers, acc, x, y):
    """One step of gradient descent on a dense network."""

    def loss(layers):
        hidden = functools.reduce(lambda h, w: jax.nn.relu(h @ w), layers[:-1], x)
        logits = hidden @ layers[-1]
        return -jnp.take_along_axis(jax.nn.log_softmax(logits), y[:, None], 1).mean(), logits

    gradients, logits = jax.grad(loss, has_aux=True)(layers)
    layers = jax.tree.map(lambda w, slope: w - 1e-3 * slope, layers, gradients)
    return layers, None if acc is None else acc.update(y, logits)


def print_overhead(batch: int, width: int, steps: int) -> None:
    rng = np.random.default_rng(0)
    layers = [jnp.array(rng.normal(size=(width, n)) / width**0.5) for n in (width,) * 3]
    layers.append(layers[0][:, :CLASSES])
    x, y = jnp.array(rng.normal(size=(batch, width))), jnp.arange(batch) % CLASSES

    def create(metrics, **options):
        return jm.Accumulator.create(metrics, y, x[:, :CLASSES], **options)

    variants = {
        "nothing": None,
        "accuracy, F1, MCC and log loss": create(FOUR),
        "those and an exact AUROC, capacity 1,000,000": create(
            [*FOUR, functools.partial(jm.auroc, **LOGITS)], capacity=10**6
        ),
        "the four, with 100 bootstrap replicates": create(FOUR, n_resamples=100, key=0),
    }

    def step(label: str) -> None:
        _, variants[label] = jax.block_until_ready(train_step(layers, variants[label], x, y))

    # The variants take turns, so that a slow spell of the machine falls on all of them alike.
    seconds: dict[str, list[float]] = {label: [] for label in variants}
    for _ in range(steps):
        for label in rng.permutation(list(variants)):
            seconds[label].append(timing.measure(functools.partial(step, label), 0).cold)
    medians = {label: statistics.median(times) for label, times in seconds.items()}
    extra = {label: time / medians["nothing"] - 1 for label, time in medians.items()}
    rows = [[label, timing.duration(medians[label]), f"{extra[label]:+.1%}"] for label in variants]
    print(f"\nA dense network of width {width:,}, {batch} rows a step; the median of {steps}:\n")
    print(timing.markdown_table(["the step tracks", "time", "more than nothing"], rows))
    met = extra["accuracy, F1, MCC and log loss"] < TARGET
    print(f"\nTarget for the four, under {TARGET:.0%}: {'met' if met else 'MISSED'}.")


def epoch_with_jaxmetrics(metric: Callable) -> Callable:
    def epoch(truth, prediction):
        acc = jm.Accumulator.create({"it": metric}, truth[0], prediction[0], capacity=truth.size)
        acc, _ = jax.lax.scan(lambda acc, x: (acc.update(*x), None), acc, (truth, prediction))
        return jax.tree.leaves(acc.compute())[0]

    return epoch


def epoch_with_metrax(name: str) -> Callable:
    import metrax

    def of_batch(truth, prediction):
        return getattr(metrax, name).from_model_output(predictions=prediction, labels=truth)

    def epoch(truth, prediction):
        # Its `empty()` has other shapes than a batch's state, so it cannot start a scan.
        first, rest = of_batch(truth[0], prediction[0]), (truth[1:], prediction[1:])
        total, _ = jax.lax.scan(lambda total, x: (total.merge(of_batch(*x)), None), first, rest)
        return total.compute()

    return epoch


def print_beside_metrax(batches: int, batch: int, repeats: int) -> None:
    from sklearn.metrics import r2_score, roc_auc_score

    rng = np.random.default_rng(0)
    labels = (rng.random((batches, batch)) < 0.3).astype(np.int32)
    values, errors = rng.normal(size=(2, batches, batch))

    def probabilities(shift):
        return labels, (1 / (1 + np.exp(-(values + 1.5 * labels + shift)))).astype(np.float32)

    def readings(mean):
        return (mean + values).astype(np.float32), (mean + values + errors / 2).astype(np.float32)

    ranking = roc_auc_score, "AUCROC", [jm.auroc, jm.binned_auroc]
    cases = {
        "AUROC, probabilities near 0.3": (probabilities(-1), *ranking),
        "AUROC, probabilities near 0.002": (probabilities(-7), *ranking),
        "R², mean 0": (readings(0), r2_score, "RSQUARED", [jm.r2]),
        "R², mean 1,000": (readings(1000), r2_score, "RSQUARED", [jm.r2]),
    }
    rows = []
    for title, (data, oracle, theirs, ours) in cases.items():
        true = oracle(*(x.ravel().astype(float) for x in data))
        epochs = {f"metrax `{theirs}`": epoch_with_metrax(theirs)}
        epochs |= {f"`{metric.__name__}`": epoch_with_jaxmetrics(metric) for metric in ours}
        data, peer = jax.device_put(data), None
        for label, epoch in epochs.items():
            run = functools.partial(jax.jit(epoch), *data)
            time = timing.measure(lambda run=run: float(run()), repeats)
            peer = peer or time.warm
            speed = [timing.duration(time.warm), f"{peer / time.warm:.2g}x"]
            rows.append([title, label, *speed, f"{abs(time.value - true):.0e}"])
    print(f"\nAn epoch of {batches:,} batches of {batch:,} rows in a `scan`, and its result:\n")
    header = ["data", "metric", "warm", "speed-up on metrax", "error against scikit-learn"]
    print(timing.markdown_table(header, rows))


def main() -> None:
    quick = timing.options(__doc__).parse_args().quick
    peers = [name for name in ["google-metrax"] if any(metadata.distributions(name=name))]
    print(timing.environment(timing.device()[1], peers))
    print_overhead(*((16, 16, 3) if quick else (256, 1024, 300)))
    print_large_batches(quick, bool(peers))
    if peers:
        print_beside_metrax(*((2, 16, 1) if quick else (1000, 1024, 5)))
    else:
        print("\nSkipped metrax, for want of: google-metrax.")


if __name__ == "__main__":
    main()
