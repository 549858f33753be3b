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
    between_options: bool = False  # Both sides are jaxmetrics, and their intervals may differ.


def _faster(ratio: float, phase: Literal["cold", "warm"] = "warm") -> tuple[Target]:
    return (Target(phase, "at least", ratio),)


def _costs(ratio: float, phase: Literal["warm", "compiling"] = "warm") -> tuple[Target]:
    return (Target(phase, "at most", ratio),)


def races(on_cpu: bool) -> dict[str, Race]:
    def sklearn(label, make):
        return Contestant(label, make, ("scikit-learn",))

    def auroc(rows, replicates):
        loop = sklearn("scikit-learn loop", partial(contestants.sklearn_loop, only_auroc=True))
        few = max(50, 2_000_000 // rows)
        rivals = [
            Rival(rapidstats("auroc"), _faster(20), 20_000_000 // rows),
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
    return {
        "auroc-10k": auroc(10_000, 9_999),
        "auroc-100k": auroc(100_000, 2_000 if on_cpu else 10_000),
        "mcc": Race(
            f"MCC, {sized}",
            100_000,
            9_999,
            ours("mcc"),
            [Rival(rapidstats("mcc", "rapidstats' confusion matrix"), _faster(30), 2_000)],
        ),
        "r2": Race(
            f"R², {sized}", 100_000, 2_000, ours("r2"), [Rival(rapidstats("r2"), _faster(1.5))]
        ),
        "spearman": Race(
            f"Spearman, {sized}",
            10_000,
            9_999,
            ours("spearman"),
            [Rival(scipy("spearman", "scipy.stats.bootstrap, vectorised"), _faster(15), 500)],
        ),
        "report": Race(
            f"`bootstrap_evaluate`, {sized}",
            10_000,
            1_000,
            report,
            [Rival(report_loop, _faster(100), 100), Rival(autopeptideml, (), 100)],
        ),
        "first-call": Race(
            f"The first `bootstrap_evaluate`, {sized}",
            1_000,
            1_000,
            report,
            [Rival(report_loop, _faster(5, "cold"))],
            repeats=0,
        ),
        "single": Race(
            "One `auroc`, {rows:,} rows already on the device",
            1_000_000,
            0,
            Contestant("jaxmetrics", contestants.jaxmetrics_auroc),
            [Rival(sklearn("scikit-learn", contestants.sklearn_auroc), _faster(3))],
        ),
        "lengths": Race(
            "`evaluate` on {rows:,} data sets of 100, 104, 108... rows",
            500,
            0,
            Contestant("jaxmetrics", contestants.jaxmetrics_evaluate),
            [Rival(sklearn("scikit-learn", contestants.sklearn_evaluate), _faster(2, "cold"))],
            repeats=1,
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
    """The race at a tiny size, where no target applies."""
    return race._replace(
        rows=3 if race.base.make is contestants.jaxmetrics_evaluate else 300,
        replicates=min(race.replicates, 30),
        rivals=[Rival(rival.contestant) for rival in race.rivals],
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
        work = partial(contestant.run, race.rows, replicates, race.repeats)
        return timing.in_fresh_process(work) if isolated else work()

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
    for race in chosen:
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
