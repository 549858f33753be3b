"""How long `ratings` takes beside its peers, and how printing a benchmark grows with its models."""

import multiprocessing
import os
import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from benchmarks import timing

METHOD = """\
Each time is of a whole second call, from a pandas frame, in CPU seconds of a process of its own
and its children. The peers ran few replicates, and their time for those is scaled up. Their ratings
agreed with ours to 0.1 points. Memory is the peak of our whole process."""
SIDES = {"first": "model_a", "second": "model_b", "outcome": "winner"}


class Run(NamedTuple):
    seconds: float
    ratings: list[float]  # In the order of the models' names.
    gib: float = 0


def votes(count: int, models: int) -> Any:
    """A fifth are ties. A prompt has four votes on average."""
    import pandas as pd

    rng = np.random.default_rng(0)
    skills, first = rng.normal(0, 0.8, models), rng.integers(models, size=count)
    second = (first + rng.integers(1, models, count)) % models
    wins = rng.logistic(size=count) < skills[first] - skills[second]
    outcome = np.where(rng.random(count) < 0.2, 2, wins)
    names = np.array([f"model {i:03}" for i in range(models)], object)
    winner = np.array(["model_b", "model_a", "tie"], object)[outcome]
    table = {"model_a": names[first], "model_b": names[second], "winner": winner}
    return pd.DataFrame(table | {"prompt": rng.integers(count // 4, size=count)})


def cpu_seconds(work: Callable[[], Any]) -> tuple[float, Any]:
    def now() -> float:
        return time.process_time() + sum(os.times()[2:4])

    start, value = now(), work()
    return now() - start, value


def scaled(work: Callable[[int], Any], few: int, replicates: int) -> Run:
    """`work(replicates)` gives the ratings. What it takes with one replicate is not scaled."""
    work(1)
    (least, _), (most, ratings) = (cpu_seconds(partial(work, n)) for n in (1, 1 + few))
    return Run(least + max(most - least, 0) * (replicates - 1) / few, list(map(float, ratings)))


def ours(count: int, models: int, replicates: int, groups: str | None = None) -> Run:
    import jaxmetrics as jm

    def work() -> list[float]:
        board = jm.ratings(0, table, **SIDES, groups=groups, n_resamples=replicates)
        str(board)
        return [float(x["rating"].estimate) for x in board.scores.values()]

    table = votes(count, models)
    work()
    return Run(*cpu_seconds(work), timing.peak_gib())


def scikit_learn(count: int, models: int, replicates: int, summed: bool = False) -> Run:
    """A sparse row for each vote, and two for a tie. With `summed`, a row for each ordered pair."""
    import pandas as pd
    from scipy import sparse
    from sklearn.linear_model import LogisticRegression

    def fit(winner: np.ndarray, loser: np.ndarray, weight: np.ndarray) -> np.ndarray:
        if summed:
            weight = np.bincount(winner * models + loser, weight, models**2)
            winner, loser = np.divmod(np.arange(models**2), models)
        winner, loser, weight = (x[weight > 0] for x in (winner, loser, weight))
        sign = np.resize([1.0, -1.0], len(weight))  # It needs both classes.
        columns = np.stack([winner, loser], axis=1).ravel().astype(np.int32)
        starts = np.arange(0, len(columns) + 1, 2, dtype=np.int32)
        x = sparse.csr_array((np.outer(sign, [1, -1]).ravel(), columns, starts))
        regression = LogisticRegression(C=np.inf, fit_intercept=False, tol=1e-6, max_iter=1000)
        strengths = regression.fit(x, sign > 0, weight).coef_[0]
        return 1000 + 400 / np.log(10) * (strengths - strengths.mean())

    def work(replicates: int) -> np.ndarray:
        sides = pd.factorize(pd.concat([table.model_a, table.model_b]), sort=True)[0]
        share = table.winner.map({"model_a": 1, "model_b": 0, "tie": 0.5}).to_numpy(float)
        pairs, weight = (sides, np.roll(sides, count)), np.concatenate([share, 1 - share])
        rng = np.random.default_rng(0)
        for _ in range(replicates):
            counts = np.bincount(rng.integers(count, size=count), minlength=count)
            fit(*pairs, weight * np.tile(counts, 2))
        return fit(*pairs, weight)

    table = votes(count, models)
    return scaled(work, 20 if summed else 5, replicates)


def arena_rank(count: int, models: int, replicates: int) -> Run:
    """Its workers are started for each call, and must be spawned, since JAX does not fork."""
    from arena_rank.models.bradley_terry import BradleyTerry
    from arena_rank.utils.data_utils import PairDataset

    def work(replicates: int) -> np.ndarray:
        found = BradleyTerry(models).compute_ratings_and_cis(
            PairDataset.from_pandas(table),
            ci_method="bootstrap",
            num_bootstrap=replicates,
            n_jobs=1,
        )
        ratings = np.asarray(found["ratings"])[np.argsort(found["competitors"])]
        return 1000 + ratings - ratings.mean()

    multiprocessing.set_start_method("spawn", force=True)
    table = votes(count, models)
    return scaled(work, 8, replicates)


def in_python(python: str, *sizes: int) -> Run:
    """arena-rank pins an older JAX than ours, so it has an environment of its own."""
    call = "from benchmarks.speed.leaderboards import arena_rank; "
    call += f"seconds, ratings, _ = arena_rank{sizes}; print(seconds, *ratings)"
    seconds, *ratings = map(float, subprocess.check_output([python, "-c", call]).split())
    return Run(seconds, ratings)


def printing(counts: tuple[int, int]) -> list[float]:
    """`benchmark` and `print` of so many models' finished scores, on 10 tasks with 5 runs."""
    import jaxmetrics as jm

    def work(models: int) -> str:
        ids = dict(
            zip(("model", "task", "run"), np.indices((models, 10, 5)).reshape(3, -1), strict=True)
        )
        table = ids | {"score": np.random.default_rng(0).random(50 * models)}
        score = {"score": partial(jm.mean, higher_is_better=True)}
        return str(jm.benchmark(0, score, table, "score", model="model", task="task", run="run"))

    return [min(cpu_seconds(partial(work, n))[0] for _ in range(3)) for n in counts]


def verdict(target: str, is_met: bool) -> str:
    return f"{target}: {'met' if is_met else 'MISSED'}"


def main() -> None:
    parser = timing.options(__doc__)
    parser.add_argument("--arena-python", help="the Python of an environment with arena-rank")
    arguments = parser.parse_args()
    count, models, replicates = sizes = (5000, 4, 20) if arguments.quick else (10**6, 100, 1000)

    def run(function: Callable[..., Any], *args: Any) -> Any:
        print(function.__name__, *args, file=sys.stderr)
        return function(*args) if arguments.quick else timing.in_fresh_process(function, *args)

    print(timing.environment(run(timing.device)[1], ["scikit-learn"]))
    own = run(ours, *sizes)
    peers = {
        "a loop of scikit-learn's logistic regression": (run(scikit_learn, *sizes), 100),
        "the same, on votes that NumPy has summed by pair": (run(scikit_learn, *sizes, True), None),
    }
    if arguments.arena_python:
        peers["arena-rank's bootstrap"] = in_python(arguments.arena_python, *sizes), 1
    else:
        print("Skipped arena-rank, for want of --arena-python.")

    memory = verdict(f"{own.gib:.2f} GiB, under 1", own.gib < 1)
    rows = [["jaxmetrics", timing.duration(own.seconds), "", memory]]
    for label, (peer, least) in peers.items():
        if not np.allclose(peer.ratings, own.ratings, rtol=0, atol=0.1):
            raise SystemExit(f"{label} disagrees on the ratings.")
        ratio = peer.seconds / own.seconds
        target = verdict(f"at least {least}x", ratio >= least) if least else ""
        rows.append([label, f"{peer.seconds:,.1f} s", f"{ratio:,.1f}x", target])
    if not arguments.quick:
        grouped = run(ours, *sizes, "prompt")
        label = f"jaxmetrics, with the votes in {count // 4:,} groups"
        rows.append([label, timing.duration(grouped.seconds), "", f"{grouped.gib:.2f} GiB"])
    work = f"{count:,} votes, {models} models, {replicates:,} replicates"
    print(f"\n{timing.markdown_table([work, 'time', 'over ours', 'target'], rows)}\n\n{METHOD}")

    counts = (8, 16) if arguments.quick else (40, 400)
    few, many = run(printing, counts)
    target = verdict("At most 12x", many <= 12 * few)
    print(
        f"\nScoring and printing {counts[1]} models took {timing.duration(many)}, and {counts[0]} "
        f"took {timing.duration(few)}: {many / few:.1f}x. {target}."
    )


if __name__ == "__main__":
    main()
