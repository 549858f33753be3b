"""The cost of scoring tokens, pixels and search results, which `accumulator` prints."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

import jaxmetrics as jm
from benchmarks import timing


def _medians(works: dict[str, Callable[[], object]], repeats: int) -> list[float]:
    """Warm seconds. The works take turns, so that a slow spell falls on all of them alike."""
    seconds = [
        [
            timing.measure(lambda work=work: jax.block_until_ready(work()), 0).cold
            for work in works.values()
        ]
        for _ in range(1 + repeats)
    ]
    return np.median(seconds[1:], axis=0).tolist()


def _verdict(ratio: float, *, most: float) -> str:
    return f"**{ratio:.3g}x**; at most {most:g}x: {'met' if ratio <= most else 'MISSED'}"


def _timed_row(work: str, peer: str, ours: float, theirs: float, most: float) -> list[str]:
    return [
        work,
        timing.duration(ours),
        peer,
        timing.duration(theirs),
        _verdict(ours / theirs, most=most),
    ]


def language_rows(shape: tuple[int, int, int], repeats: int, with_metrax: bool) -> list[list[str]]:
    import optax

    logits = jax.random.normal(jax.random.key(0), shape, jnp.bfloat16)
    labels = jax.random.randint(jax.random.key(1), shape[:2], 0, shape[2])
    metrics = [jm.accuracy, functools.partial(jm.perplexity, from_logits=True)]
    plain = jm.Accumulator.create(metrics, labels, logits)
    resampled = jm.Accumulator.create(metrics, labels, logits, n_resamples=1000, key=0)

    def by_hand(labels, logits):
        losses = optax.softmax_cross_entropy_with_integer_labels(logits.astype("float32"), labels)
        return jnp.exp(losses.mean()), (logits.argmax(axis=-1) == labels).mean()

    def by_metrax(labels, logits):
        import metrax

        return metrax.Perplexity.from_model_output(logits, labels, from_logits=True)

    def compiled(function, *arrays):
        return functools.partial(jax.jit(function).lower(*arrays).compile(), *arrays)

    works = {
        "ours": compiled(jm.Accumulator.update, plain, labels, logits),
        "resampled": compiled(jm.Accumulator.update, resampled, labels, logits),
        "optax": compiled(by_hand, labels, logits),
    } | ({"metrax": compiled(by_metrax, labels, logits)} if with_metrax else {})
    found = works["ours"]().compute()
    np.testing.assert_allclose([found["perplexity"], found["accuracy"]], works["optax"](), 1e-4)
    ours, with_resamples, theirs, *of_metrax = _medians(works, repeats)
    held = [works[x].func.memory_analysis().temp_size_in_bytes / 2**20 for x in ("ours", "optax")]
    state = sum(x.nbytes for x in jax.tree.leaves(resampled)) / 2**20
    peer, title = (
        "Optax's cross-entropy and an argmax",
        f"accuracy and perplexity, bfloat16 {shape}",
    )
    return [
        _timed_row(title, peer, ours, theirs, 1.15),
        *(
            [
                title,
                timing.duration(ours),
                "metrax's perplexity alone",
                timing.duration(x),
                f"**{ours / x:.3g}x**",
            ]
            for x in of_metrax
        ),
        [
            "their temporaries",
            f"{held[0]:.3g} MiB",
            peer,
            f"{held[1]:.3g} MiB",
            _verdict(held[0] / held[1], most=1.15),
        ],
        _timed_row("the same with 1,000 resamples", "with none", with_resamples, ours, 1.1),
        ["their state", f"{state:.2g} MiB", "the limit", "1 MiB", _verdict(state, most=1)],
    ]


def vision_rows(shape: tuple[int, int, int], repeats: int, with_metrax: bool) -> list[list[str]]:
    classes = 21
    truth, predicted = jax.random.randint(jax.random.key(0), (2, *shape), 0, classes)

    @jax.jit
    def scatter_add(truth, predicted):
        return jnp.zeros((classes, classes), jnp.int32).at[truth, predicted].add(1)

    def update(metric):
        metric = functools.partial(metric, num_classes=classes, pooled=True)
        acc = jm.Accumulator.create({"it": metric}, truth, predicted)
        return functools.partial(jax.jit(jm.Accumulator.update), acc, truth, predicted)

    works = {
        "plain": functools.partial(scatter_add, truth, predicted),
        "confusion matrix": update(jm.confusion_matrix),
        "IoU": update(functools.partial(jm.jaccard, average="macro")),
    }
    if with_metrax:
        import metrax

        iou = functools.partial(
            metrax.IoU.from_model_output, num_classes=classes, target_class_ids=jnp.arange(classes)
        )
        works["metrax"] = functools.partial(jax.jit(iou), predicted, truth)
    np.testing.assert_array_equal(works["confusion matrix"]().compute()["it"], works["plain"]())
    plain, matrix, iou, *of_metrax = _medians(works, repeats)
    pixels = f"{truth.size:,} pixels"
    return [
        _timed_row(f"confusion matrix, {pixels}", "a plain scatter-add", matrix, plain, 1.5),
        _timed_row(f"IoU, {pixels}", "a plain scatter-add", iou, plain, 1.5),
        *(
            [
                f"IoU, {pixels}",
                timing.duration(iou),
                "metrax's",
                timing.duration(x),
                f"**{iou / x:.3g}x**",
            ]
            for x in of_metrax
        ),
    ]


def retrieval_rows(shape: tuple[int, int], repeats: int, dtype: str) -> list[list[str]]:
    from sklearn.metrics import ndcg_score

    rng = np.random.default_rng(0)
    relevance = (rng.integers(1, 4, shape) * (rng.random(shape) < 0.05)).astype(np.int32)
    scores = rng.normal(relevance).astype(dtype)
    ndcg = functools.partial(jm.ndcg, k=10)
    works = {
        "ours": lambda: ndcg(relevance, scores),
        "scikit-learn": lambda: ndcg_score(relevance, scores, k=10),
        "bootstrap": lambda: jm.bootstrap(0, ndcg, relevance, scores),
    }
    np.testing.assert_allclose(works["ours"](), works["scikit-learn"](), 1e-5)
    ours, theirs, resampled = _medians(works, repeats)
    title = f"NDCG@10, {shape[0]:,} queries of {shape[1]:,}, {dtype}"
    return [
        _timed_row(title, "scikit-learn", ours, theirs, 0.2),
        [
            "its bootstrap, of 9,999 replicates",
            timing.duration(resampled),
            "one call",
            timing.duration(ours),
            f"**{resampled / ours:.3g}x**",
        ],
    ]


def print_large_batches(quick: bool, with_metrax: bool) -> None:
    rows = language_rows(
        (2, 4, 100) if quick else (2, 128, 128_256), 1 if quick else 7, with_metrax
    )
    rows += vision_rows((2, 8, 8) if quick else (8, 500, 500), 1 if quick else 25, with_metrax)
    for dtype in ("float32", "float64"):
        rows += retrieval_rows((20, 30) if quick else (10_000, 1_000), 1 if quick else 3, dtype)
    print("\nOne jitted update on a large batch, and for NDCG one call from NumPy, warm:\n")
    print(timing.markdown_table(["work", "ours", "beside", "theirs", "ours over theirs"], rows))
