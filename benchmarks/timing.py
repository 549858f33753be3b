"""What the benchmarks share: their options, a stopwatch, fresh processes and the report's form."""

import argparse
import math
import multiprocessing
import os
import platform
import statistics
import sys
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ProcessPoolExecutor
from importlib import metadata
from typing import Any, NamedTuple


class Timing(NamedTuple):
    value: Any
    cold: float  # Seconds for the first call, compiling included.
    warm: float | None  # The median of the later calls, if there were any.
    second: float | None = None  # For the first call of a second process, which has the cache.
    peak: float | None = None  # The process's greatest memory, in GiB.


def options(description: str | None) -> argparse.ArgumentParser:
    os.environ["JAXMETRICS_CACHE"] = "0"  # Or an earlier run would shorten a first call.
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--quick", action="store_true", help="tiny sizes, to check that it runs")
    return parser


def measure(work: Callable[[], Any], repeats: int = 5) -> Timing:
    """Time a first call and `repeats` more. `work` must wait for its own result."""
    seconds = []
    for _ in range(1 + repeats):
        start = time.perf_counter()
        value = work()
        seconds.append(time.perf_counter() - start)
    return Timing(value, seconds[0], statistics.median(seconds[1:]) if repeats else None)


def peak_gib() -> float:
    """Of this process so far. It starts at its parent's."""
    if sys.platform == "win32":
        return math.nan
    import resource

    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak / (2**30 if sys.platform == "darwin" else 2**20)


def in_fresh_process(function: Callable[..., Any], *args: Any) -> Any:
    """Call `function` where nothing is compiled yet, and no other library's threads run."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *args).result()


def device() -> tuple[str, str]:
    """JAX's backend, and the kind of its first device."""
    import jax

    return jax.default_backend(), jax.devices()[0].device_kind


def environment(device_kind: str, packages: Iterable[str] = ()) -> str:
    """One line that names the machine and the versions."""
    versions = ", ".join(f"{p} {metadata.version(p)}" for p in ("jaxmetrics", "jax", *packages))
    return (
        f"Device: {device_kind}. Host: {platform.system()} {platform.machine()}, "
        f"{os.cpu_count()} cores. Python {platform.python_version()}, {versions}."
    )


def duration(seconds: float) -> str:
    return f"{seconds * 1e3:.3g} ms" if seconds < 0.9995 else f"{seconds:.3g} s"


def markdown_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows))
