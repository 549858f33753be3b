"""What tracking metrics adds to a step: its equations, its compile time and its running time.

Every time here is CPU time, of all threads together, which other work on the machine hardly
changes. `benchmarks.speed.accumulator` has an accumulated R² beside metrax.
"""

import functools
import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.extend
import jax.numpy as jnp
import numpy as np

import jaxmetrics as jm
from benchmarks import timing

FEW_DOMAINS, MANY_DOMAINS = 4, 200


class Sizes(NamedTuple):
    sequences: int
    tokens: int  # In each sequence.
    vocabulary: int
    n_resamples: int
    compilations: int
    calls: int


FULL, QUICK = Sizes(32, 512, 1024, 1000, 3, 30), Sizes(4, 8, 8, 8, 1, 1)


class Step(NamedTuple):
    """A function of the totals so far and a batch, with an example of each."""

    function: Callable[[Any, Any], Any]
    totals: Any
    batch: Any


class Compiled(NamedTuple):
    equations: int
    seconds: float  # To trace, lower and compile.


def equations(jaxpr: jax.extend.core.Jaxpr) -> int:
    """With those inside each call, loop and branch."""
    inner = (x for eqn in jaxpr.eqns for x in jax.extend.core.jaxprs_in_params(eqn.params))
    return len(jaxpr.eqns) + sum(map(equations, inner))


def equations_of(step: Step) -> int:
    return equations(jax.make_jaxpr(step.function)(step.totals, step.batch).jaxpr)


def cpu_seconds(work: Callable[[], Any]) -> float:
    start = time.process_time()
    jax.block_until_ready(work())
    return time.process_time() - start


def medians(works: Mapping[str, Callable[[], Any]], repeats: int) -> dict[str, float]:
    """The works take turns, so that a slow spell of the machine falls on all of them alike."""
    rounds = [{label: cpu_seconds(work) for label, work in works.items()} for _ in range(repeats)]
    return {label: statistics.median(x[label] for x in rounds) for label in works}


def compile_costs(steps: Mapping[str, Step], repeats: int) -> dict[str, Compiled]:
    def from_nothing(step: Step) -> None:
        jax.clear_caches()
        jax.jit(step.function).lower(step.totals, step.batch).compile()

    works = {label: functools.partial(from_nothing, step) for label, step in steps.items()}
    seconds = medians(works, repeats)
    return {label: Compiled(equations_of(step), seconds[label]) for label, step in steps.items()}


def running_times(steps: Mapping[str, Step], repeats: int) -> dict[str, float]:
    works = {
        label: functools.partial(jax.jit(step.function), step.totals, step.batch)
        for label, step in steps.items()
    }
    medians(works, 1)  # This round compiles.
    return medians(works, repeats)


def scalar_step(count: int) -> Step:
    batch = {f"scalar {i}": jnp.float32(i) for i in range(count)}
    acc = jm.Accumulator.create({name: jm.on(jm.mean, name) for name in batch}, batch)
    return Step(jm.Accumulator.update, acc, batch)


def pytree_steps(count: int) -> dict[str, Step]:
    def by_hand(totals, batch):
        sums, steps = totals
        return jax.tree.map(jnp.add, sums, batch), steps + 1

    batch = {f"scalar {i}": jnp.float32(i) for i in range(count)}
    return {
        "by hand": Step(by_hand, (batch, jnp.int32(0)), batch),
        "ours": Step(jm.Accumulator.update, jm.Accumulator.create(jm.mean, batch), batch),
    }


def token_batch(sizes: Sizes) -> dict[str, jax.Array]:
    rng, shape = np.random.default_rng(0), (sizes.sequences, sizes.tokens)
    batch = {
        "logits": rng.standard_normal((*shape, sizes.vocabulary), np.float32),
        "labels": rng.integers(sizes.vocabulary, size=shape),
        "bytes": rng.integers(1, 8, shape),
        "real": rng.random(shape) < 0.9,
    }
    return jax.device_put(batch)


def by_token(batch: Mapping[str, jax.Array]) -> dict[str, jax.Array]:
    """What a language model's step finds for each token, whoever then sums it."""
    logits, labels = batch["logits"], batch["labels"]
    loss = -jnp.take_along_axis(jax.nn.log_softmax(logits), labels[..., None], axis=-1)[..., 0]
    return {"loss": loss, "right": logits.argmax(axis=-1) == labels, "bytes": batch["bytes"]}


def step_by_hand(sizes: Sizes) -> Step:
    def step(totals, batch):
        real = batch["real"]
        sums = {name: jnp.where(real, x, 0).sum() for name, x in by_token(batch).items()}
        return jax.tree.map(jnp.add, totals, sums | {"tokens": real.sum()})

    totals = dict.fromkeys(["loss", "right", "bytes", "tokens"], np.float32(0))
    return Step(step, totals, token_batch(sizes))


def token_accumulator(sizes: Sizes, **options: Any) -> Any:
    loss, right, size = (jm.on(jm.mean, name, pooled=True) for name in ("loss", "right", "bytes"))
    metrics = {
        "loss": loss,
        "perplexity": jm.derive("perplexity", jnp.exp, loss),
        "accuracy": right,
        "bits per byte": jm.derive("bits", lambda nats, n: nats / n / np.log(2), loss, size),
    }
    return jm.Accumulator.create(metrics, jax.eval_shape(by_token, token_batch(sizes)), **options)


def token_step(sizes: Sizes, **options: Any) -> Step:
    def step(acc, batch):
        return acc.update(by_token(batch), mask=batch["real"])

    return Step(step, token_accumulator(sizes, **options), token_batch(sizes))


def group_steps(sizes: Sizes) -> dict[str, Step]:
    """The token losses are given, so that the time is that of the update alone."""
    batch, options = token_batch(sizes), {"n_resamples": sizes.n_resamples, "key": 0}
    table = jax.jit(by_token)(batch) | {"real": batch["real"]}
    plain, grouped = (token_accumulator(sizes, grouped=x, **options) for x in (False, True))
    # Documents end at random, about twice in a sequence.
    ends = np.random.default_rng(0).random(batch["real"].shape) < 2 / sizes.tokens
    documents = np.cumsum(ends).reshape(ends.shape)

    def update(acc, table):
        return acc.update(table, mask=table["real"], groups=table.get("document"))

    return {
        "none": Step(update, plain, table),
        "sequence": Step(update, grouped, table | {"document": jnp.asarray(documents[:, 0])}),
        "token": Step(update, grouped, table | {"document": jnp.asarray(documents)}),
    }


def domain_step(sizes: Sizes, domains: int | None) -> Step:
    batch = token_batch(sizes)
    batch["domain"] = jnp.asarray(np.random.default_rng(0).integers(domains or 1, size=sizes[0]))
    metrics = [
        jm.on(metric, "labels", "logits", mask="real", from_logits=True)
        for metric in (jm.perplexity, jm.accuracy)
    ]
    if domains:
        metrics = [jm.per(metric, "domain", values=range(domains)) for metric in metrics]
    return Step(jm.Accumulator.update, jm.Accumulator.create(metrics, batch), batch)


def verdict(value: float, most: float, unit: str = "x") -> str:
    return f"**{round(value, 2):g}{unit}**; at most {most:g}{unit}: " + (
        "met" if value <= most else "MISSED"
    )


def timed_row(work: str, ours: float, peer: str, theirs: float, most: float) -> list[str]:
    against = f"{peer}: {timing.duration(theirs)}"
    return [work, timing.duration(ours), against, verdict(ours / theirs, most)]


def scalar_rows(sizes: Sizes) -> list[list[str]]:
    ten = compile_costs({"ten": scalar_step(10)}, sizes.compilations)["ten"]
    further = (equations_of(scalar_step(20)) - ten.equations) / 10
    return [
        ["10 scalars: equations", f"{ten.equations}", "", verdict(ten.equations, 500, "")],
        ["each further scalar: equations", f"{further:g}", "", verdict(further, 25, "")],
        ["10 scalars: compiling", timing.duration(ten.seconds), "", ""],
    ]


def pytree_rows(sizes: Sizes) -> list[list[str]]:
    seconds = running_times(pytree_steps(20), 100 * sizes.calls)
    return [timed_row("a pytree of 20 scalars", seconds["ours"], "by hand", seconds["by hand"], 2)]


def token_rows(sizes: Sizes) -> list[list[str]]:
    work = "loss, perplexity, accuracy and bits per byte"
    resampled = f"the same with {sizes.n_resamples:,} resamples"
    steps = {
        "by hand": step_by_hand(sizes),
        work: token_step(sizes),
        resampled: token_step(sizes, n_resamples=sizes.n_resamples, key=0),
    }
    costs = compile_costs(steps, sizes.compilations)
    hand = costs["by hand"]
    return [
        timed_row(
            f"{label}: compiling {costs[label].equations:,} equations",
            costs[label].seconds,
            f"{hand.equations} by hand",
            hand.seconds,
            most,
        )
        for label, most in ((work, 2), (resampled, 4))
    ]


def group_rows(sizes: Sizes) -> list[list[str]]:
    seconds = running_times(group_steps(sizes), sizes.calls)
    work = f"an update with {sizes.n_resamples:,} resamples, and a group for each"
    return [
        timed_row(f"{work} {part}", seconds[part], "no groups", seconds["none"], 1.3)
        for part in ("sequence", "token")
    ]


def domain_rows(sizes: Sizes) -> list[list[str]]:
    steps = {"none": domain_step(sizes, None), "many": domain_step(sizes, MANY_DOMAINS)}
    seconds = running_times(steps, sizes.calls)
    many, few = equations_of(steps["many"]), equations_of(domain_step(sizes, FEW_DOMAINS))
    work = f"an update of perplexity and accuracy for {MANY_DOMAINS} domains"
    return [
        timed_row(work, seconds["many"], "no domains", seconds["none"], 1.3),
        ["the same: equations", f"{many}", f"{FEW_DOMAINS} domains: {few}", verdict(many / few, 1)],
    ]


def main() -> None:
    sizes = QUICK if timing.options(__doc__).parse_args().quick else FULL
    print(timing.environment(timing.device()[1]))
    parts = scalar_rows, pytree_rows, token_rows, group_rows, domain_rows
    rows = [row for part in parts for row in part(sizes)]
    shape = f"{sizes.sequences} sequences of {sizes.tokens} tokens, out of {sizes.vocabulary:,}"
    print(f"\nA batch is {shape}. Times are CPU time.\n")
    print(timing.markdown_table(["work", "jaxmetrics", "against", "target"], rows))


if __name__ == "__main__":
    main()
