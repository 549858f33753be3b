"""How often 95% intervals hold the true value, how wide they are, and how often tests mislead.

The data is simulated, so the true values are known. Everything is seeded, and nothing is timed.
"""

import itertools
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np
from scipy import stats

import jaxmetrics as jm
from benchmarks.coverage import leaderboards, studies
from benchmarks.coverage.populations import (
    QUANTILES,
    SPECIFICITIES,
    Classifier,
    Forecaster,
    Graded,
    Groups,
    Guesser,
    Latencies,
    Regressor,
    Rows,
    Runs,
    Series,
    Strata,
    Survivors,
    UnequalGroups,
    Weighted,
)
from benchmarks.coverage.simulation import Effort, Ends, summary
from benchmarks.timing import device, environment, markdown_table, options

METHODS = ("expanded", "bca")


class Case(NamedTuple):
    label: str
    model: Any
    metrics: tuple[str, ...]
    design: Rows
    share: float = 1  # Of the data sets, where they are costly.


RANKED, FITTED = ("auroc", "average_precision", "mcc", "f1"), ("spearman", "r2", "mse")
SIZES = (Rows(30), Rows(100), Rows(1000))
SUBGROUPS, LOPSIDED_SUBGROUPS = (30, 70, 200), (8, 192)
CLUSTERED = (Groups(6), Groups(10), Groups(20), Groups(50), Groups(50, passed=False))
UNEQUAL = (UnequalGroups(30), UnequalGroups(100), Weighted(200))


def usual(design: Rows) -> list[Case]:
    share = 0.5 if design.size >= 1000 else 1
    return [
        Case("", Classifier(), RANKED, design, share),
        Case("", Regressor(), FITTED, design, share),
        Case("of 0.95", Classifier(0.95), RANKED[:1], design, share),
        Case("of 0.99", Classifier(0.99), RANKED[:1], design, share),
        Case("with Laplace errors", Regressor(heavy_tails=True), ("mse",), design, share),
    ]


CASES = {
    "rows": [case for design in SIZES for case in usual(design)],
    "groups": [case for design in CLUSTERED for case in usual(design)[:2]],
    "unequal": [case for design in UNEQUAL for case in usual(design)[:2]],
    "proportions": [
        Case(
            "of 0.9",
            Classifier(stats.norm.cdf(2**0.5 * stats.norm.ppf(0.9))),
            ("recall",),
            Rows(27),
        ),
        *(
            Case(f"of {rate}", Guesser(2, rate), ("accuracy",), Rows(size))
            for size, rate in [(30, 0.5), (30, 0.9), (60, 0.02), (1000, 0.997)]
        ),
        *(Case(f"of 0/1 floats at {x}", Graded(x), ("mean",), Rows(20)) for x in (0.95, 0.7)),
    ],
    "quantiles": [Case("", Latencies(), tuple(QUANTILES), x) for x in (Rows(100), Groups(100))],
    "survival": [
        Case("with half censored", Survivors(), ("concordance_index",), Rows(100)),
        Case("with 85% censored", Survivors(cutoff=-1.5), ("concordance_index",), Rows(100)),
    ],
    "runs": [
        Case("", Runs(), ("mean",), design)
        for design in (Rows(3), Rows(5), Rows(10), Strata(3), Strata(5))
    ],
    "time": [
        Case("", Regressor(), ("mse",), Series(2000, None), 0.25),
        Case("", Regressor(), ("mse",), Series(2000), 0.5),
        Case("", Runs(), ("mean",), Series(2000), 0.5),
    ],
    "bias": [
        *(
            Case(f"of {gap}", Forecaster(gap), ("calibration_error",), Rows(1000), 0.25)
            for gap in (0, 0.03, 0.1)
        ),
        Case("of 1,000 classes", Guesser(1000, 0.7), ("macro_f1",), Rows(50_000), 0.05),
    ],
}
COMPARED = [
    Case("", model, metrics, design)
    for design in (Rows(30), Rows(100), Groups(10))
    for model, metrics in [(Classifier(), ("auroc", "mcc")), (Regressor(), ("mse",))]
] + [Case("", Runs(), ("mean",), Rows(5))]
COMPARED_UNEQUAL = [case._replace(design=x) for x in UNEQUAL[::2] for case in COMPARED[:2]]


def functions(metrics: tuple[str, ...], model: Any = None) -> dict[str, Callable]:
    def function(name: str) -> Callable:
        if isinstance(model, Guesser):
            bound = partial(jm.f1, average="macro") if name == "macro_f1" else jm.accuracy
            return partial(bound, num_classes=model.classes)
        if name in QUANTILES:
            return partial(jm.quantile, q=QUANTILES[name])
        decides = name in ("mcc", "f1", "recall", "accuracy")
        return partial(getattr(jm, name), threshold=0) if decides else getattr(jm, name)

    return {name: function(name) for name in metrics}


def simulated(study: Callable, draw: Callable, case: Case, effort: Effort) -> Any:
    """`study(seed, *data)` of many data sets, stacked. `draw(noise)` makes one."""
    rng = np.random.default_rng([effort.seed, *f"{case.model} {case.design}".encode()])
    found = [
        jax.device_get(study(int(rng.integers(2**31)), *draw(lambda: case.design.noise(rng, 1)[0])))
        for _ in range(max(1, round(effort.data_sets * case.share)))
    ]
    return jax.tree.map(lambda *leaves: np.stack(leaves), *found)


def columns(ends: dict[str, Ends], true: Any) -> list[str]:
    (held, width), (bca_held, bca_width) = (summary(ends[method], true) for method in METHODS)
    others = {name: summary(x, true) for name, x in ends.items() if name not in METHODS}
    peers = "; ".join(f"{name}: {x:.1f}, {width / own:.2f}" for name, (x, own) in others.items())
    return [f"{held:.1f}", f"{bca_held:.1f}", f"{width:.3g}", f"{width / bca_width:.2f}", peers]


HEADER = ["metric", "data", "default holds", "BCa holds", "width", "width / BCa's"]
HEADER += ["another: holds, width / its"]


def wilson(hits: Any, trials: Any) -> tuple[Any, Any]:
    z = stats.norm.ppf(0.975)
    half = z * (hits * (trials - hits) / trials + z**2 / 4) ** 0.5
    return tuple((hits + z**2 / 2 + side * half) / (trials + z**2) for side in (-1, 1))


def peers(
    name: str, design: Rows, key: Any, data: tuple, metric: Callable, replicates: int
) -> dict:
    """The ends by the textbook's method, where it has one, or from an accumulator."""
    if type(design) is not Rows:
        return {}
    if name == "auroc":
        found = jm.delong(*data)
        return {"DeLong": (found.low, found.high)}
    if name in ("recall", "accuracy") or (np.isin(data[0], (0, 1)).all() and name == "mean"):
        trials = data[0].sum() if name == "recall" else design.size
        return {"Wilson": wilson(metric(*data) * trials, trials)}
    if name == "mean":
        half = stats.t.ppf(0.975, design.size - 1) * data[0].std(ddof=1) / design.size**0.5
        return {"Student": (data[0].mean() - half, data[0].mean() + half)}
    if name in ("macro_f1", "calibration_error"):
        acc = jm.Accumulator.create({name: metric}, *data, n_resamples=replicates, key=key)
        found = acc.update(*data).intervals()[name]
        return {"accumulated": (found.low, found.high)}
    return {}


def bootstrapper(metrics: tuple[str, ...], model: Any, design: Rows, replicates: int) -> Callable:
    named = functions(metrics, model)

    def study(key, *data):
        ends = {name: peers(name, design, key, data, x, replicates) for name, x in named.items()}
        for method in METHODS:
            found = jm.bootstrap(
                key, named, *data, n_resamples=replicates, method=method, **design.options
            )
            for name, x in found.items():
                ends[name][method] = x.low, x.high
        return ends

    return study


def coverage(case: Case, effort: Effort) -> Iterator[list[str]]:
    replicates = effort.replicates // (5 if case.design.size > 10_000 else 1)
    study = bootstrapper(case.metrics, case.model, case.design, replicates)
    ends, true = simulated(study, case.model.data, case, effort), case.model.true_values()
    for name in case.metrics:
        yield [f"{name} {case.label}".strip(), str(case.design), *columns(ends[name], true[name])]


def contestants(models: list[Any], noise: Callable) -> tuple:
    """The truth, if there is one, and each model's predictions of it."""
    if isinstance(models[0], Runs):
        return None, *(noise() for _ in models)
    truth = models[0].truth(noise)
    return truth, *(model.prediction(truth, noise) for model in models)


def compared(case: Case, effort: Effort, key: Any, truth: Any, predictions: tuple, **more) -> list:
    board = jm.compare(
        key,
        functions(case.metrics),
        truth,
        dict(enumerate(predictions)),
        n_resamples=effort.replicates,
        **case.design.options,
        **more,
    )
    return list(board.differences.values())


def differences(case: Case, effort: Effort) -> Iterator[list[str]]:
    """The coverage of a better model's gain over the case's own."""

    def study(key, truth, *predictions):
        found = {m: compared(case, effort, key, truth, predictions, method=m)[0] for m in METHODS}
        return {n: {m: (x[n].low, x[n].high) for m, x in found.items()} for n in case.metrics}

    for pair in [(0.85, 0.95), (0.95, 0.99)]:
        worse, better = models = [Classifier(auroc) for auroc in pair]
        ends = simulated(study, partial(contestants, models), case, effort)
        for name in case.metrics:
            gain = better.true_values()[name] - worse.true_values()[name]
            label = f"{name}, at AUROCs of {pair[1]} and {pair[0]}"
            yield [label, str(case.design), *columns(ends[name], gain)]


def rates(p: np.ndarray, adjusted: np.ndarray) -> list[str]:
    """From p-values by data set and pair."""
    findings = p < 0.05, p < 0.001, (adjusted < 0.05).any(axis=1)
    return [f"{100 * x.mean():.2f}" for x in findings]


def p_values(pairs: list, metrics: tuple[str, ...]) -> dict[str, tuple]:
    def stacked(name: str, field: str) -> np.ndarray:
        return np.stack([getattr(pair[name], field) for pair in pairs])

    return {name: (stacked(name, "p_value"), stacked(name, "p_adjusted")) for name in metrics}


def false_findings(case: Case, effort: Effort) -> Iterator[list[str]]:
    """Among five equal models."""

    def study(key, truth, *predictions):
        return p_values(compared(case, effort, key, truth, predictions), case.metrics)

    found = simulated(study, partial(contestants, [case.model] * 5), case, effort)
    for name in case.metrics:
        yield [name, str(case.design), *rates(*found[name])]


def subgroup_findings(case: Case, effort: Effort) -> Iterator[list[str]]:
    """Among subgroups in which the model is equally good."""
    sizes = LOPSIDED_SUBGROUPS if isinstance(case.model, Graded) else SUBGROUPS
    by = np.repeat(np.arange(len(sizes)), sizes)

    def study(key, *data):
        metrics = functions(case.metrics)
        gaps = jm.subgroups(key, metrics, *data, by=by, n_resamples=effort.replicates)
        return p_values(list(gaps.differences.values()), case.metrics)

    found = simulated(study, case.model.data, case, effort)
    for name in case.metrics:
        yield [
            f"{name} {case.label}".strip(),
            f"{', '.join(map(str, sizes))} rows",
            *rates(*found[name]),
        ]


def disagreements(expected: int, effort: Effort) -> Iterator[list[str]]:
    """Exact rates, from every likely count of wins and losses. For power, 4 in 5 are wins."""
    rows, both_wrong = 200, 20

    def p_values(wins: int, losses: int) -> tuple[float, float]:
        outcome = np.repeat(range(4), [wins, losses, both_wrong, rows - wins - losses - both_wrong])
        models = {"new": np.isin(outcome, (0, 3)), "old": np.isin(outcome, (1, 3))}
        key = effort.seed + rows * wins + losses
        board = jm.compare(key, jm.accuracy, np.ones(rows, bool), models)
        tail = stats.binom.cdf(min(wins, losses) - np.array([0, 1]), wins + losses, 0.5)
        return float(board.differences["new", "old"]["accuracy"].p_value), tail.sum()

    def found(share_won: float) -> list[str]:
        wins, losses = np.indices((rows // 2, rows // 2))
        chance = stats.binom.pmf(wins + losses, rows, expected / rows)
        chance *= stats.binom.pmf(wins, wins + losses, share_won)
        likely = chance > 1e-6
        p = np.array([p_values(*counts) for counts in np.argwhere(likely).tolist()])
        return [f"{100 * x:.1f}" for x in chance[likely] @ (p < 0.05)]

    yield [f"{expected} expected", *found(0.5), *found(0.8)]


def bands(case: Case, effort: Effort) -> Iterator[list[str]]:
    """How often a band holds the whole ROC curve."""
    curve = partial(jm.recall_at_specificity, specificity=SPECIFICITIES)

    def study(key, *data):
        found = partial(jm.bootstrap, key, curve, *data, n_resamples=effort.replicates)
        both = (found(simultaneous=x, **case.design.options) for x in (True, False))
        return [(x.low, x.high) for x in both]

    true = case.model.true_values()["roc"]
    ends = simulated(study, case.model.data, case, effort)
    (held, width), (pointwise, narrower) = (summary(x, true) for x in ends)
    yield [str(case.design), f"{held:.1f}", f"{pointwise:.1f}", f"{width / narrower:.2f}"]


def parts() -> dict[str, tuple[str, list[str], Callable, list]]:
    """Each table's title, header, source of rows, and cases."""
    findings = ["metric", "data", "a pair's p < 0.05", "< 0.001", "any adjusted p < 0.05"]
    return {
        **{name: (f"Coverage: {name}", HEADER, coverage, cases) for name, cases in CASES.items()},
        "differences": ("Coverage: paired differences", HEADER, differences, COMPARED[:-1:2]),
        "bands": (
            f"Whole ROC curves, at {len(SPECIFICITIES)} points",
            ["data", "the band holds", "pointwise intervals hold", "width / theirs"],
            bands,
            [
                Case("", Classifier(), (), x, 0.5)
                for x in (Rows(100), Rows(300), Rows(1000), Groups(50))
            ],
        ),
        "subgroups": (
            "False findings among equal subgroups",
            findings,
            subgroup_findings,
            [case._replace(design=Rows(sum(SUBGROUPS))) for case in COMPARED[:2]]
            + [
                Case(
                    "of 0/1 floats at 0.85", Graded(0.85), ("mean",), Rows(sum(LOPSIDED_SUBGROUPS))
                )
            ],
        ),
        "disagreements": (
            "Two models' accuracy on 200 rows, beside McNemar's mid-p",
            ["disagreements", "equals told apart", "by mid-p", "power", "mid-p's power"],
            disagreements,
            [3, 4, 6, 10, 20, 40],
        ),
        "compare": (
            "False findings among five equal models",
            findings,
            false_findings,
            COMPARED_UNEQUAL + COMPARED,
        ),
        **studies.parts(),
        **leaderboards.parts(),
    }


def main() -> None:
    tables = parts()
    parser = options(__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--data-sets", type=int, default=1000)
    parser.add_argument("--only", choices=tables, nargs="+", help="run these parts")
    arguments = parser.parse_args()
    effort = Effort(*((20, 99) if arguments.quick else (arguments.data_sets, 999)), arguments.seed)
    print(environment(device()[1]))
    print(
        f"{effort.data_sets:,} data sets, or fewer from 1,000 rows, with {effort.replicates:,} "
        "replicates of each. Rates are in percent."
    )
    for name in arguments.only or (["runs", "compare", "suites"] if arguments.quick else tables):
        title, header, rows_of, cases = tables[name]
        chosen = cases[-1:] if arguments.quick else cases
        rows = itertools.chain.from_iterable(rows_of(case, effort) for case in chosen)
        print(f"\n## {title}\n\n{markdown_table(header, [])}")
        for row in rows:
            print(f"| {' | '.join(row)} |", flush=True)


if __name__ == "__main__":
    main()
