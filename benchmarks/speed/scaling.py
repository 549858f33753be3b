"""How the AUROC bootstrap's time grows with the rows, and the peak memory of a large bootstrap."""

import sys
from functools import partial
from pathlib import Path
from typing import NamedTuple

from benchmarks import timing
from benchmarks.speed import contestants
from benchmarks.speed.referee import (
    GATHER_AND_SORT,
    RAPIDSTATS_POISSON,
    SCIPY_AUROC,
    Contestant,
    check_estimates,
    ours,
    rapidstats,
)

METHOD = """\
Each figure is a whole warm call from NumPy input, in a process of its own, divided by the rows
and by the replicates (in brackets) plus one for the estimate. Estimates agreed to 1e-5."""


class Point(NamedTuple):
    replicates: int
    nanoseconds: float


Lines = dict[str, dict[int, Point]]


def _entrants(on_cpu: bool) -> dict[Contestant, tuple[int, ...]]:
    """The replicates for each size, ours first. Slow peers get few, to keep the run short."""
    many, few = (9_999, 2_000, 1_000, 1_000), (200, 20, 4, 2)
    return {
        ours("auroc"): many,
        rapidstats("auroc"): (1_000, 100, 20, 6),
        RAPIDSTATS_POISSON: (2_000, 500, 100, 20),
        SCIPY_AUROC: few,
        GATHER_AND_SORT: few if on_cpu else many,
    }


def _time_lines(entrants: dict[Contestant, tuple[int, ...]], quick: bool) -> Lines:
    lines: Lines = {contestant.label: {} for contestant in entrants}
    for i, rows in enumerate((200, 250) if quick else (10**4, 10**5, 10**6, 10**7)):
        reference = None
        for contestant, counts in entrants.items():
            print(f"{rows:,} rows: {contestant.label}", file=sys.stderr)
            replicates = 10 if quick else counts[i]
            work = partial(contestant.run, rows, replicates, repeats=3 if rows < 10**6 else 1)
            time = work() if quick else timing.in_fresh_process(work)
            reference = reference or time.value
            check_estimates(contestant.label, reference, time.value)
            lines[contestant.label][rows] = Point(
                replicates, 1e9 * time.warm / rows / (replicates + 1)
            )
    return lines


def _print_times(lines: Lines) -> None:
    own = lines["jaxmetrics"]
    header = ["ns per row and replicate", *(f"{rows:,} rows" for rows in own)]
    table = [
        [label, *(f"{p.nanoseconds:,.4g} ({p.replicates:,})" for p in points.values())]
        for label, points in lines.items()
    ]
    times = [point.nanoseconds for point in own.values()]
    spread = max(times) / min(times)
    print(f"\n{timing.markdown_table(header, table)}\n\n{METHOD}")
    print(
        f"Ours varies by {spread:.2f}x. Target, at most 3x: {'met' if spread <= 3 else 'MISSED'}."
    )


def _plot(lines: Lines, device: str, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 4.6), layout="constrained")
    ax = figure.subplots()
    for label, points in lines.items():
        times = [point.nanoseconds for point in points.values()]
        ax.loglog(list(points), times, "o-", label=label, lw=3 if label == "jaxmetrics" else 1.3)
    ax.set(xlabel="rows", ylabel="ns per row and replicate (lower is faster)")
    ax.set_title(f"AUROC bootstrap, warm, on {device}")
    ax.grid(alpha=0.3)
    figure.legend(loc="outside lower center", ncols=2, frameon=False)
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=130)
    print(f"The plot is in {path}.")


def _peak_gib(work: str, rows: int, replicates: int) -> float:
    import jaxmetrics as jm

    if work == "kendall":
        float(jm.kendall(*contestants.regression(rows)))
    elif work == "compare":
        models = {i: contestants.classification(rows, seed=i)[1] for i in range(replicates // 100)}
        str(
            jm.compare(
                0, [jm.auroc], contestants.classification(rows)[0], models, n_resamples=replicates
            )
        )
    else:
        data = contestants.classification(rows)
        str(jm.bootstrap(0, [jm.auroc, jm.log_loss], *data, n_resamples=replicates))
    return timing.peak_gib()


def _print_memory(quick: bool) -> None:
    cases = [
        ("AUROC and log loss", "bootstrap", 10**6, 200, 1.5),
        ("AUROC and log loss", "bootstrap", 10**6, 2_000, 1.5),
        ("`compare` of 100 models' AUROCs, printed", "compare", 100, 10_000, 1),
        ("one `kendall`", "kendall", 10**6, 0, 0.8),
    ]
    table = []
    for title, work, rows, replicates, most in [(*cases[-1][:2], 200, 0, 0.8)] if quick else cases:
        peak = timing.in_fresh_process(_peak_gib, work, rows, replicates)
        verdict = f"under {most} GiB: {'met' if peak < most else 'MISSED'}"
        table.append([title, f"{rows:,}", f"{replicates:,}", f"{peak:.2f} GiB", verdict])
    header = ["work", "rows", "replicates", "peak host memory of the whole process", "target"]
    print(f"\n{timing.markdown_table(header, table)}")


def main() -> None:
    quick = timing.options(__doc__).parse_args().quick
    backend, device = timing.in_fresh_process(timing.device)
    entrants = _entrants(on_cpu=backend == "cpu")
    present = {contestant: n for contestant, n in entrants.items() if not contestant.missing}
    print(timing.environment(device, sorted({p for peer in present for p in peer.needs})))
    for peer in entrants.keys() - present.keys():
        print(f"Skipped {peer.label}, for want of: {', '.join(peer.missing)}.")
    # First, because a process starts with its parent's peak.
    _print_memory(quick)
    lines = _time_lines(present, quick)
    _print_times(lines)
    _plot(lines, device, Path("build" if quick else "docs/images") / "scaling.png")


if __name__ == "__main__":
    main()
