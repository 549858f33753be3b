"""Time jaxmetrics beside its peers, and its options beside the plain bootstrap."""

import sys
from collections.abc import Iterator
from functools import partial
from typing import Literal, NamedTuple

from benchmarks import contestants, timing
from benchmarks.racing import (
    GATHER_AND_SORT,
    RAPIDSTATS_POISSON,
    SCIPY_AUROC,
    Contestant,
    check_estimates,
    check_intervals,
    ours,
    rapidstats,
    scipy,
)
from benchmarks.timing import Timing, duration

METHOD = """\
A ratio is the other's time over that of jaxmetrics (of the plain bootstrap, for an option).
Each contestant ran in a process of its own, from NumPy input, with percentile intervals unless
stated. Cold is the first call, with compiling and without imports. Warm is the median of later
calls. Compiling is cold less warm. The targets are set for a CPU.
The release is taken from the git history. A row that says `printed` has the default intervals.
Estimates agreed to 1e-5, and the peers' intervals to within their sampling error."""


class Target(NamedTuple):
    phase: Literal["cold", "warm", "compiling"]
    side: Literal["at least", "at most"]
    ratio: float

    def verdict(self, base: Timing, other: Timing) -> str:
        ratio = self._seconds(other) / self._seconds(base)
        met = ratio >= self.ratio if self.side == "at least" else ratio <= self.ratio
        measured = f" at {_times(ratio)}" if self.phase == "compiling" else ""
        return f"{self.phase}, {self.side} {self.ratio:g}x: {'met' if met else 'MISSED'}{measured}"

    def _seconds(self, time: Timing) -> float:
        return time.cold - time.warm if self.phase == "compiling" else getattr(time, self.phase)


class Rival(NamedTuple):
    contestant: Contestant
    targets: tuple[Target, ...] = ()
    timed_on: int | None = None  # Fewer replicates, for a slow peer whose time is then scaled.


class Race(NamedTuple):
    title: str
    rows: int
    replicates: int
    base: Contestant
    rivals: list[Rival]
    repeats: int = 3
    processes: int = 1  # The one with the median first call counts.
    between_options: bool = False  # Both sides are jaxmetrics, and their intervals may differ.


def _faster(ratio: float, phase: Literal["cold", "warm"] = "warm") -> tuple[Target]:
    return (Target(phase, "at least", ratio),)


def _release(base: Contestant, *targets: Target) -> Rival:
    return Rival(base.as_released, targets)


def _beats(warm: float) -> tuple[Target, ...]:
    """No peer may be quicker on a first call."""
    return _faster(warm) + _faster(1, "cold")


def _costs(ratio: float, phase: Literal["warm", "compiling"] = "warm") -> tuple[Target]:
    return (Target(phase, "at most", ratio),)


def races(on_cpu: bool) -> dict[str, Race]:
    def sklearn(label, make):
        return Contestant(label, make, ("scikit-learn",))

    def auroc(rows, replicates):
        loop = sklearn("scikit-learn loop", partial(contestants.sklearn_loop, only_auroc=True))
        few = max(50, 2_000_000 // rows)
        rivals = [
            Rival(rapidstats("auroc"), _beats(40), 20_000_000 // rows),
            Rival(RAPIDSTATS_POISSON, (), 50_000_000 // rows),
            Rival(SCIPY_AUROC, (), few),
            Rival(loop, (), few),
            # A few replicates would leave an accelerator idle.
            Rival(GATHER_AND_SORT, (), few if on_cpu else None),
        ]
        return Race(f"AUROC, {sized}", rows, replicates, ours("auroc"), rivals)

    def options(name, metric, rows, replicates, *rivals):
        title = f"{name}, {sized}"
        return Race(title, rows, replicates, ours(metric), list(rivals), 5, between_options=True)

    def bca(metric):
        return Rival(ours(metric, "BCa", method="bca"), _costs(1.2))

    sized = "{rows:,} rows, {replicates:,} replicates"
    report = Contestant("jaxmetrics", contestants.jaxmetrics_bootstrap_evaluate)
    report_loop = sklearn("scikit-learn loop", contestants.sklearn_loop)
    autopeptideml = Contestant(
        "AutoPeptideML",
        contestants.autopeptideml_bootstrap_evaluate,
        ("autopeptideml", "scipy", "scikit-learn"),
    )
    models = Contestant("20 models, all pairs", partial(contestants.jaxmetrics_compare, models=20))
    few = partial(contestants.jaxmetrics_few_metrics, task="classification")
    five = "auroc", "average_precision", "f1", "mcc", "log_loss"
    board = partial(contestants.jaxmetrics_leaderboard, data_sets=1, metrics=five[:3])

    def first_call(title, make, cached=False):
        base = Contestant("jaxmetrics", make, cached=cached)
        title += ", {rows:,} rows, printed" + ", in a second process with the cache" * cached
        rivals = [_release(base, *_faster(6 if cached else 2.5, "cold"))]
        return Race(title, 1_000, 9_999, base, rivals, repeats=0, processes=3)

    def against_release(title, rows, replicates, make, targets, repeats=3):
        base = Contestant("jaxmetrics", make)
        return Race(title, rows, replicates, base, [_release(base, *targets)], repeats)

    beside_release = {
        "first-bootstrap": first_call("AUROC, F1, MCC and log loss", few),
        "first-regression": first_call("R², MAE and Spearman", partial(few, task="regression")),
        "first-compare": first_call("`compare` of 3 models by 3 metrics", board),
        "cached": first_call("AUROC, F1, MCC and log loss", few, cached=True),
        "leaderboard": against_release(
            "`compare` of 3 models by 5 metrics, on 20 data sets of 200 to {rows:,} rows, printed",
            20_000,
            9_999,
            partial(board, data_sets=20, metrics=five),
            _faster(3, "cold"),
            repeats=0,
        ),
        "groups": against_release(
            f"Accuracy, F1, Brier and log loss in groups of 50, {sized}, printed",
            100_000,
            9_999,
            partial(few, task="additive", group_size=50),
            _faster(8),
            repeats=1,
        ),
        "many-models": against_release(
            f"`compare` of 16 models' AUROCs, {sized}",
            10_000,
            2_000,
            partial(contestants.jaxmetrics_compare, models=16),
            _faster(2),
        ),
    }
    beside_peers = {
        "auroc-10k": auroc(10_000, 9_999),
        "auroc-100k": auroc(100_000, 2_000 if on_cpu else 10_000),
        "mcc": Race(
            f"MCC, {sized}",
            100_000,
            9_999,
            ours("mcc"),
            [Rival(rapidstats("mcc", "rapidstats' confusion matrix"), _beats(30), 2_000)],
        ),
        "r2": Race(
            f"R², {sized}", 100_000, 2_000, ours("r2"), [Rival(rapidstats("r2"), _beats(6))]
        ),
        "spearman": Race(
            f"Spearman, {sized}",
            10_000,
            9_999,
            ours("spearman"),
            [Rival(scipy("spearman", "scipy.stats.bootstrap, vectorised"), _beats(40), 500)],
        ),
        "report": Race(
            f"`bootstrap_evaluate`, {sized}",
            10_000,
            1_000,
            report,
            [Rival(report_loop, _beats(100), 100), Rival(autopeptideml, (), 100)],
        ),
        "first-call": Race(
            f"The first `bootstrap_evaluate`, {sized}",
            1_000,
            1_000,
            report,
            [Rival(report_loop, _faster(15, "cold"))],
            repeats=0,
        ),
        "single": Race(
            "One `auroc`, {rows:,} rows already on the device",
            1_000_000,
            0,
            Contestant("jaxmetrics", contestants.jaxmetrics_auroc),
            [Rival(sklearn("scikit-learn", contestants.sklearn_auroc), _beats(6))],
        ),
        "lengths": Race(
            "`evaluate` on {rows:,} data sets of 100, 104, 108... rows",
            500,
            0,
            Contestant("jaxmetrics", contestants.jaxmetrics_evaluate),
            [Rival(sklearn("scikit-learn", contestants.sklearn_evaluate), _faster(2, "cold"))],
            repeats=1,
        ),
    }
    for race in beside_peers.values():
        race.rivals.append(_release(race.base))
    return {
        **beside_peers,
        **beside_release,
        "defined": options(
            "MSE",
            "mse",
            100_000,
            2_000,
            Rival(ours("defined_mse", "by `define_metric`"), _costs(1.3)),
        ),
        "bca": options("AUROC", "auroc", 10_000, 9_999, bca("auroc")),
        "bca-mcc": options("MCC", "mcc", 10_000, 9_999, bca("mcc")),
        "units": options(
            "AUROC",
            "auroc",
            10_000,
            9_999,
            Rival(ours("auroc", "`strata`, by class", units="strata"), _costs(3)),
            Rival(ours("auroc", "`groups`, of about 10 rows", units="groups"), _costs(3)),
        ),
        "models": options(
            "AUROC", "auroc", 10_000, 1_000, Rival(models, _costs(20) + _costs(2, "compiling"))
        ),
    }


def _shrunk(race: Race) -> Race:
    """The race at a tiny size, in this process, where no target or release applies."""
    return race._replace(
        rows=3 if race.base.make is contestants.jaxmetrics_evaluate else 300,
        replicates=min(race.replicates, 30),
        rivals=[Rival(rival.contestant) for rival in race.rivals if not rival.contestant.released],
        processes=1,
        repeats=min(race.repeats, 1),
    )


def _scaled(time: Timing, factor: float) -> Timing:
    """What only the first call costs is not scaled."""
    return Timing(time.value, time.cold + (factor - 1) * time.warm, factor * time.warm)


def _times(ratio: float) -> str:
    return f"{ratio:,.0f}x" if ratio >= 99.95 else f"{ratio:.3g}x"


def _cells(base: float | None, other: float | None) -> list[str]:
    if base is None or other is None:
        return ["", "", ""]
    return [duration(base), duration(other), f"**{_times(other / base)}**"]


def _run(race: Race, isolated: bool) -> Iterator[list[str]]:
    """Run one race, and give a row of the table for each rival that is installed."""
    title = race.title.format(rows=race.rows, replicates=race.replicates)

    def run(contestant: Contestant, replicates: int) -> Timing:
        print(f"{title}: {contestant.label}", file=sys.stderr)
        sizes = race.rows, replicates, race.repeats
        if not isolated:
            return contestant.run(*sizes)
        times = [contestant.run_apart(*sizes) for _ in range(race.processes)]
        return sorted(times, key=lambda time: time.cold)[len(times) // 2]

    base = run(race.base, race.replicates)
    for contestant, targets, timed_on in race.rivals:
        if contestant.missing:
            continue
        label, replicates = contestant.label, timed_on or race.replicates
        other = run(contestant, replicates)
        check_estimates(label, base.value, other.value)
        if not race.between_options:
            check_intervals(label, base.value, other.value, race.replicates, replicates)
        if timed_on:
            label += f" (scaled from {timed_on:,} replicates)"
            other = _scaled(other, race.replicates / timed_on)
        verdicts = "; ".join(target.verdict(base, other) for target in targets)
        yield [
            title,
            label,
            *_cells(base.warm, other.warm),
            *_cells(base.cold, other.cold),
            verdicts,
        ]


def _header(base: str, other: str) -> list[str]:
    times = [f"{phase}: {part}" for phase in ("warm", "cold") for part in (base, other, "ratio")]
    return ["work", other, *times, "target"]


def main() -> None:
    backend, device = timing.in_fresh_process(timing.device)
    known = races(on_cpu=backend == "cpu")
    parser = timing.options(__doc__)
    parser.add_argument("--only", nargs="+", choices=known, default=known, help="the rows to run")
    args = parser.parse_args()
    chosen = [_shrunk(known[name]) if args.quick else known[name] for name in args.only]

    tables: dict[bool, list[list[str]]] = {False: [], True: []}
    for race in (race for race in chosen if race.rivals):
        tables[race.between_options] += _run(race, isolated=not args.quick)

    peers = [rival.contestant for race in chosen for rival in race.rivals]
    missing = {package for peer in peers for package in peer.missing}
    present = {package for peer in peers for package in peer.needs} - missing
    print(timing.environment(device, ["numpy", *sorted(present)]))
    for between_options, names in (False, ("ours", "peer")), (True, ("plain", "option")):
        if tables[between_options]:
            print(f"\n{timing.markdown_table(_header(*names), tables[between_options])}")
    print("\nA quick run in one process: the times mean nothing." if args.quick else f"\n{METHOD}")
    if missing:
        print(f"Peers were skipped for want of: {', '.join(sorted(missing))}.")


if __name__ == "__main__":
    main()
