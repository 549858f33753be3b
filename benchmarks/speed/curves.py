"""Score many design experiments: one vmapped call against a NumPy loop over the runs.

Each run's labels become a top-10 mean curve, and the curve becomes its normalised area. Both
sides start from the same NumPy array and end with one, so transfers are in the times.
"""

import jax
import numpy as np

import jaxmetrics as jm
from benchmarks import timing

ROUNDS, K, BEST = 20, 10, 1.0


def score_with_jaxmetrics(labels: jax.Array) -> jax.Array:
    return jm.normalized_auc(jm.top_k_mean_curve(labels, k=K), BEST)


def score_by_carrying(labels: np.ndarray) -> float:
    """Linear in rounds: it keeps the k best, and never looks at an old round again."""
    best, curve = labels[0, :0], np.empty(len(labels))
    for i, new in enumerate(labels):
        best = np.concatenate([best, new])
        best.sort()
        best = best[-K:]
        curve[i] = best.sum() / len(best)
    return area(curve)


def score_all_rounds_at_once(labels: np.ndarray) -> float:
    """Quadratic in rounds, but with no Python loop inside a run."""
    rounds = len(labels)
    leaders = np.sort(labels, axis=1)[:, -K:]
    so_far = np.where(np.tri(rounds, dtype=bool)[:, :, None], leaders, -np.inf)
    best = np.sort(so_far.reshape(rounds, -1), axis=1)[:, -K:]
    return area(best.mean(axis=1, where=best > -np.inf))


def area(curve: np.ndarray) -> float:
    return min(max((curve.sum() - (curve[0] + curve[-1]) / 2) / (len(curve) - 1) / BEST, 0), 1)


def compare(runs: int, batch: int, repeats: int) -> list[str]:
    labels = np.random.default_rng(0).beta(2, 5, (runs, ROUNDS, batch)).astype(np.float32)
    score_all = jax.jit(jax.vmap(score_with_jaxmetrics))
    ours = timing.measure(lambda: np.asarray(score_all(labels)), repeats)
    loops = [
        timing.measure(lambda score=score: np.array([score(run) for run in labels]), repeats)
        for score in (score_by_carrying, score_all_rounds_at_once)
    ]
    for loop in loops:
        np.testing.assert_allclose(ours.value, loop.value, rtol=1e-5)
    seconds = [ours.cold, ours.warm, *(loop.warm for loop in loops)]
    ratios = [f"{loop.warm / ours.warm:.1f}x" for loop in loops]
    return [str(batch), *map(timing.duration, seconds), *ratios]


def main() -> None:
    quick = timing.options(__doc__).parse_args().quick
    runs, batches, repeats = (20, [8], 1) if quick else (1000, [1, 8, 32, 96], 9)
    print(timing.environment(timing.device()[1], ["numpy"]))
    print(f"{runs:,} runs of {ROUNDS} rounds, top {K}, float32. The values agree.\n")
    header = ["labels a round", "cold", "warm", "NumPy, carrying", "NumPy, all rounds at once"]
    header += ["speed-up on carrying", "on all at once"]
    print(timing.markdown_table(header, [compare(runs, batch, repeats) for batch in batches]))


if __name__ == "__main__":
    main()
