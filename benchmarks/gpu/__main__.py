"""What XLA's compiler makes of four bootstraps for an H100.

Nothing is run, so these are counts and estimates, not measurements.
"""

import sys
from functools import partial

import jax

import jaxmetrics as jm
from benchmarks import timing
from benchmarks.gpu import h100

METRICS = {"auroc": "AUROC", "mcc": "MCC", "r2": "R²", "spearman": "Spearman"}
METHOD = f"""\
Counted from the optimised program: each kernel reads its operands and writes its results once,
and a loop of unknown length takes one turn. The time is that of those bytes at
{h100.BYTES_A_SECOND / 1e12} TB/s. It leaves out arithmetic, launches and waits, and any help from
the cache."""


def counts(metric: str, rows: int, replicates: int) -> list[str]:
    truth = jax.ShapeDtypeStruct((rows,), "int32" if metric in ("auroc", "mcc") else "float32")
    work = partial(jm.bootstrap, 0, getattr(jm, metric), n_resamples=replicates)
    program = h100.compile_for_h100(work, truth, jax.ShapeDtypeStruct((rows,), "float32"))
    moved = sum(step.runs * step.bytes_moved for step in program.kernels)
    return [
        f"{sum(step.runs for step in program.kernels):,}",
        f"{program.open_loops:,}",
        f"{program.compare_and_swaps:,}",
        f"{moved / rows / replicates:.3g}",
        f"{program.temporaries / 2**20:,.0f} MiB",
        timing.duration(moved / h100.BYTES_A_SECOND),
    ]


def main() -> None:
    quick = timing.options(__doc__).parse_args().quick
    if not h100.is_available():
        sys.exit("This needs JAX's CUDA plugin: run `python tasks.py h100`.")
    rows, replicates = (3_000, 100) if quick else (100_000, 10_000)
    chosen = list(METRICS.items())[: 1 if quick else None]
    table = [[name, *counts(metric, rows, replicates)] for metric, name in chosen]
    print(timing.environment("none; compiled for an H100"))
    print(f"\nDefault intervals, {rows:,} rows, {replicates:,} replicates:\n")
    header = ["metric", "kernels run", "loops of unknown length", "compare-and-swaps"]
    header += ["bytes a row and replicate", "temporaries", "time of those bytes"]
    print(f"{timing.markdown_table(header, table)}\n\n{METHOD}")


if __name__ == "__main__":
    main()
