"""What `benchmarks.speed` times, beside what, and the ratios that it aims for on a CPU."""

from functools import partial
from typing import Literal, NamedTuple

from benchmarks.speed import contestants, study_contestants
from benchmarks.speed.referee import (
    GATHER_AND_SORT,
    RAPIDSTATS_POISSON,
    SCIPY_AUROC,
    Contestant,
    ours,
    rapidstats,
    scipy,
)

Phase = Literal["cold", "second", "warm", "peak"]
SIZED = "{rows:,} rows, {replicates:,} replicates"


class Target(NamedTuple):
    phase: Phase
    side: Literal["at least", "at most"]
    ratio: float


class Rival(NamedTuple):
    contestant: Contestant
    targets: tuple[Target, ...] = ()
    timed_on: int | None = None  # Fewer replicates, for a slow peer whose time is then scaled.


class Race(NamedTuple):
    title: str
    rows: int
    replicates: int
    base: Contestant
    rivals: list[Rival]  # With none, the base is timed alone.
    repeats: int = 3
    processes: int = 1  # The one with the median first call counts.
    between_options: bool = False  # Both sides are jaxmetrics, and their results may differ.


def _faster(**ratios: float) -> tuple[Target, ...]:
    return tuple(Target(phase, "at least", ratio) for phase, ratio in ratios.items())


def _costs(**ratios: float) -> tuple[Target, ...]:
    return tuple(Target(phase, "at most", ratio) for phase, ratio in ratios.items())


def _sklearn(label: str, make) -> Contestant:
    return Contestant(label, make, ("scikit-learn",))


def _beside_peers(on_cpu: bool) -> dict[str, Race]:
    def race(title, rows, replicates, base, *rivals, **options):
        return Race(title, rows, replicates, base, list(rivals), **options)

    def auroc(rows, replicates):
        loop = _sklearn("scikit-learn loop", partial(contestants.sklearn_loop, only_auroc=True))
        few = max(50, 2_000_000 // rows)
        return race(
            f"AUROC, {SIZED}",
            rows,
            replicates,
            ours("auroc"),
            Rival(rapidstats("auroc"), _faster(warm=55, second=1), 20_000_000 // rows),
            Rival(RAPIDSTATS_POISSON, (), 50_000_000 // rows),
            Rival(SCIPY_AUROC, (), few),
            Rival(loop, (), few),
            # A few replicates would leave an accelerator idle.
            Rival(GATHER_AND_SORT, (), few if on_cpu else None),
        )

    def confusion_matrices(warm):
        peer = rapidstats("mcc", "rapidstats' confusion matrix")
        return Rival(peer, _faster(warm=warm, second=1), 2_000)

    def small_call(metric):
        base = Contestant("jaxmetrics", partial(contestants.jaxmetrics_call, metric=metric))
        peer = _sklearn("scikit-learn", partial(contestants.sklearn_call, metric=metric))
        rivals = [Rival(peer, _faster(warm=1))]
        return Race(f"One `{metric}`, {{rows:,}} rows on the host", 1_000, 0, base, rivals, 500)

    def concordance_loop(library):
        make = partial(contestants.concordance_loop, library=library)
        return Rival(Contestant(f"{library} loop", make, (library,)), _faster(warm=50), 30)

    autopeptideml = Contestant(
        "AutoPeptideML",
        contestants.autopeptideml_bootstrap_evaluate,
        ("autopeptideml", "scipy", "scikit-learn"),
    )
    return {
        "auroc-10k": auroc(10_000, 9_999),
        "auroc-100k": auroc(100_000, 2_000 if on_cpu else 10_000),
        "mcc": race(f"MCC, {SIZED}", 100_000, 9_999, ours("mcc"), confusion_matrices(10)),
        "mcc-kinds": Race(
            f"MCC with `pairable=False`, {SIZED}",
            100_000,
            9_999,
            ours("mcc", pairable=False),
            [confusion_matrices(400)],
            repeats=15,
        ),
        "r2": race(
            f"R², {SIZED}",
            100_000,
            2_000,
            ours("r2"),
            Rival(rapidstats("r2"), _faster(warm=6, second=1)),
        ),
        "spearman": race(
            f"Spearman, {SIZED}",
            10_000,
            9_999,
            ours("spearman"),
            Rival(
                scipy("spearman", "scipy.stats.bootstrap, vectorised"),
                _faster(warm=45, second=1),
                500,
            ),
        ),
        "concordance": Race(
            f"Concordance index, {SIZED}",
            10_000,
            9_999,
            ours("concordance_index"),
            [concordance_loop("lifelines"), concordance_loop("scikit-survival")],
        ),
        "report": race(
            f"`bootstrap_evaluate`, {SIZED}",
            10_000,
            1_000,
            Contestant("jaxmetrics", contestants.jaxmetrics_bootstrap_evaluate),
            Rival(
                _sklearn("scikit-learn loop", contestants.sklearn_loop), _faster(second=100), 100
            ),
            Rival(autopeptideml, (), 100),
        ),
        "single": race(
            "One `auroc`, {rows:,} rows already on the device",
            1_000_000,
            0,
            Contestant("jaxmetrics", contestants.jaxmetrics_auroc),
            Rival(_sklearn("scikit-learn", contestants.sklearn_auroc), _faster(warm=6, second=1)),
        ),
        "lengths": race(
            "`evaluate` on {rows:,} data sets of 100, 104, 108... rows",
            500,
            0,
            Contestant("jaxmetrics", contestants.jaxmetrics_evaluate),
            Rival(_sklearn("scikit-learn", contestants.sklearn_evaluate), _faster(second=1)),
            repeats=1,
        ),
        "small-f1": small_call("f1"),
        "small-mcc": small_call("mcc"),
    }


def _first_calls() -> dict[str, Race]:
    def alone(title, make, **options):
        base = Contestant("jaxmetrics", partial(make, **options))
        title += ", {rows:,} rows, printed"
        return Race(title, 1_000, 9_999, base, [], repeats=1, processes=3)

    few = contestants.jaxmetrics_few_metrics
    return {
        "first-bootstrap": alone("AUROC, F1, MCC and log loss", few, task="classification"),
        "first-regression": alone("R², MAE and Spearman", few, task="regression"),
        "first-compare": alone(
            "`compare` of 3 models by 3 metrics", contestants.jaxmetrics_printed_compare
        ),
    }


def _studies() -> dict[str, Race]:
    by_user = Contestant("jaxmetrics", study_contestants.auroc_by_user)
    groupby = Contestant(
        "pandas' groupby over scikit-learn",
        study_contestants.groupby_by_user,
        ("pandas", "scikit-learn"),
    )

    def suite(kind, rows, title, *rivals, repeats=1):
        base = Contestant("jaxmetrics", partial(study_contestants.benchmark, kind=kind))
        title += ", {replicates:,} replicates, printed"
        return Race(title, rows, 1_000, base, list(rivals), repeats)

    def peer(label, make, kind, needs):
        return Contestant(label, partial(make, kind=kind), ("pandas", needs))

    counts = partial(
        peer, "NumPy, vectorised by counts", study_contestants.numpy_counts, needs="numpy"
    )
    return {
        "users": Race(
            "AUROC by user, {rows:,} rows of a tenth as many users",
            1_000_000,
            0,
            by_user,
            [Rival(groupby, _faster(warm=200))],
            repeats=1,
        ),
        "suite": suite(
            "seeds",
            20_000,
            "`benchmark` of AUROC and MCC: 20 tasks of up to {rows:,} items, 4 models, 5 runs",
            Rival(counts(kind="seeds"), _faster(warm=7)),
            Rival(
                peer("scikit-learn loop", study_contestants.sklearn_loop, "seeds", "scikit-learn"),
                _faster(second=400),
                5,
            ),
        ),
        "exam": suite(
            "exam",
            17_000,
            "`benchmark` of a mean: 57 tasks, {rows:,} questions, 8 models",
            Rival(counts(kind="exam"), _faster(warm=1.5)),
            repeats=5,
        ),
    }


def _options() -> dict[str, Race]:
    def race(title, rows, replicates, base, *rivals, repeats=5):
        return Race(title, rows, replicates, base, list(rivals), repeats, between_options=True)

    def option(label, make, targets, **options):
        return Rival(Contestant(label, partial(make, **options)), targets)

    def bca(metric):
        return Rival(ours(metric, "BCa", method="bca"), _costs(warm=1.2))

    def tenfold(kind, rows):
        make = partial(study_contestants.benchmark, kind=kind)
        linear = _costs(warm=12, peak=12)
        return race(
            f"`benchmark` of the {kind}",
            rows,
            1_000,
            Contestant("jaxmetrics", make),
            option("ten times the items", make, linear, scale=10),
            option("ten times the tasks", make, linear, copies=10),
            option("every task looked up", make, (), every_task=True),
            repeats=1,
        )

    sliced = study_contestants.auroc_in_slices
    return {
        "defined": race(
            f"MSE, {SIZED}",
            100_000,
            2_000,
            ours("mse"),
            Rival(ours("defined_mse", "by `define_metric`"), _costs(warm=1.3)),
        ),
        "map": race(
            f"A mean, {SIZED}",
            100_000,
            9_999,
            Contestant("jaxmetrics", contestants.jaxmetrics_mean),
            option("by `Resamples.map`", contestants.jaxmetrics_mean, _costs(warm=3), by_map=True),
        ),
        "bca": race(f"AUROC, {SIZED}", 10_000, 9_999, ours("auroc"), bca("auroc")),
        "bca-mcc": race(f"MCC, {SIZED}", 10_000, 9_999, ours("mcc"), bca("mcc")),
        "units": race(
            f"AUROC, {SIZED}",
            10_000,
            9_999,
            ours("auroc"),
            Rival(ours("auroc", "`strata`, by class", units="strata"), _costs(warm=3)),
            Rival(ours("auroc", "`groups`, of about 10 rows", units="groups"), _costs(warm=3)),
        ),
        "models": race(
            f"AUROC, {SIZED}",
            10_000,
            1_000,
            ours("auroc"),
            option(
                "20 models, all pairs",
                contestants.jaxmetrics_compare,
                _costs(warm=20, cold=2),
                models=20,
            ),
        ),
        "slices": race(
            f"AUROC, default intervals, {SIZED}",
            10_000,
            9_999,
            Contestant("jaxmetrics", sliced),
            option("`per` 50 slices", sliced, _costs(warm=2), slices=50),
            option("20 `subgroups`, all pairs", sliced, _costs(warm=2.5), slices=20, pairs=True),
        ),
        "user-call": race(
            "One AUROC, {rows:,} rows",
            1_000_000,
            0,
            Contestant("jaxmetrics", partial(study_contestants.auroc_by_user, by_user=False)),
            option(
                "`mean_over` 100,000 users",
                study_contestants.auroc_by_user,
                _costs(warm=4, peak=1.5),
            ),
        ),
        "user-bootstrap": race(
            "A mean of a tenth of " + SIZED,
            1_000_000,
            9_999,
            Contestant("jaxmetrics", study_contestants.mean_of_users),
            option(
                "AUROC by user, of all the rows", study_contestants.auroc_by_user, _costs(warm=2)
            ),
            repeats=1,
        ),
        "suite-tenfold": tenfold("seeds", 20_000),
        "exam-tenfold": tenfold("exam", 17_000),
    }


def races(on_cpu: bool) -> dict[str, Race]:
    return _beside_peers(on_cpu) | _first_calls() | _studies() | _options()
