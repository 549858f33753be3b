"""Time jaxmetrics beside its peers, and its options beside the plain call."""

import sys
from collections.abc import Iterator

from benchmarks import timing
from benchmarks.speed import contestants
from benchmarks.speed.races import Race, Rival, Target, races
from benchmarks.speed.referee import Contestant, check_estimates, check_intervals
from benchmarks.timing import Timing, duration

PHASES = {"cold": "first run", "second": "second run", "warm": "warm call", "peak": "memory"}
METHOD = """\
A pair of figures is followed by the second over the first. Each contestant ran in a process of its
own, from NumPy input, with percentile intervals unless it says `printed` or `default`, or is a
`benchmark`. A run is timed from its first call, without imports: the first run with an empty cache,
and the second with what the first left there. A warm call is the median of the later calls.
Estimates agreed to 1e-5, and the peers' intervals to within their sampling error."""


def _shrunk(race: Race) -> Race:
    """The race at a tiny size, in this process, where no target applies."""
    return race._replace(
        rows=3 if race.base.make is contestants.jaxmetrics_evaluate else 300,
        replicates=min(race.replicates, 30),
        rivals=[Rival(rival.contestant) for rival in race.rivals],
        processes=1,
        repeats=min(race.repeats, 1),
    )


def _scaled(time: Timing, factor: float) -> Timing:
    """What only the first call costs is not scaled."""
    first = time.cold + (factor - 1) * time.warm
    return time._replace(cold=first, second=first, warm=factor * time.warm)


def _times(ratio: float) -> str:
    return f"{ratio:,.0f}x" if ratio >= 99.95 else f"{ratio:.3g}x"


def _figure(phase: str, time: Timing) -> str:
    value = getattr(time, phase)
    if value is None:
        return ""
    return f"{value:.2f} GiB" if phase == "peak" else duration(value)


def _cell(phase: str, base: Timing, other: Timing) -> str:
    ours, theirs = getattr(base, phase), getattr(other, phase)
    if ours is None or theirs is None:
        return ""
    return f"{_figure(phase, base)}, {_figure(phase, other)}: **{_times(theirs / ours)}**"


def _verdict(target: Target, base: Timing, other: Timing) -> str:
    ratio = getattr(other, target.phase) / getattr(base, target.phase)
    met = ratio >= target.ratio if target.side == "at least" else ratio <= target.ratio
    return f"{PHASES[target.phase]} {target.side} {target.ratio:g}x: {'met' if met else 'MISSED'}"


def _run(race: Race, isolated: bool) -> Iterator[list[str]]:
    """Run one race, and give a row of the table for each installed rival, or one alone."""
    title = race.title.format(rows=race.rows, replicates=race.replicates)

    def run(contestant: Contestant, replicates: int) -> Timing:
        print(f"{title}: {contestant.label}", file=sys.stderr)
        sizes = race.rows, replicates, race.repeats
        if not isolated:
            return contestant.run(*sizes)
        times = [contestant.run_apart(*sizes) for _ in range(race.processes)]
        return sorted(times, key=lambda time: time.cold)[len(times) // 2]

    base = run(race.base, race.replicates)
    if not race.rivals:
        yield [title, *(_figure(phase, base) for phase in PHASES)]
    for contestant, targets, timed_on in race.rivals:
        if contestant.missing:
            continue
        label, replicates = contestant.label, timed_on or race.replicates
        other = run(contestant, replicates)
        if other.value.estimates.keys() <= base.value.estimates.keys() or not race.between_options:
            check_estimates(label, base.value, other.value)
        if not race.between_options:
            check_intervals(label, base.value, other.value, race.replicates, replicates)
        if timed_on:
            label += f" (scaled from {timed_on:,} replicates)"
            other = _scaled(other, race.replicates / timed_on)
        verdicts = "; ".join(_verdict(target, base, other) for target in targets)
        yield [title, label, *(_cell(phase, base, other) for phase in PHASES), verdicts]


def main() -> None:
    backend, device = timing.in_fresh_process(timing.device)
    known = races(on_cpu=backend == "cpu")
    parser = timing.options(__doc__)
    parser.add_argument("--only", nargs="+", choices=known, default=known, help="the rows to run")
    args = parser.parse_args()
    chosen = [_shrunk(known[name]) if args.quick else known[name] for name in args.only]

    beside_peers, beside_plain, alone = [], [], []
    for race in chosen:
        table = beside_plain if race.between_options else beside_peers if race.rivals else alone
        table.extend(_run(race, isolated=not args.quick))

    peers = [rival.contestant for race in chosen for rival in race.rivals]
    missing = {package for peer in peers for package in peer.missing}
    present = {package for peer in peers for package in peer.needs} - missing
    print(timing.environment(device, ["numpy", *sorted(present)]))
    for header, table in (
        (["work", "ours, and this peer", *PHASES.values(), "target"], beside_peers),
        (["work", "plain, and this option", *PHASES.values(), "target"], beside_plain),
        (["work", *PHASES.values()], alone),
    ):
        if table:
            print(f"\n{timing.markdown_table(header, table)}")
    print("\nA quick run in one process: the times mean nothing." if args.quick else f"\n{METHOD}")
    if missing:
        print(f"Peers were skipped for want of: {', '.join(sorted(missing))}.")


if __name__ == "__main__":
    main()
