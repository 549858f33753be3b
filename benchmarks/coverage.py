"""How often 95% intervals hold the true value, and how often equal models are told apart.

The data is simulated, so the true values are known. Everything is seeded, and nothing is timed.
"""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import jax
import numpy as np
from scipy import integrate, stats

import jaxmetrics as jm
from benchmarks.timing import device, environment, markdown_table, options
from jaxmetrics._src.inference.intervals import IntervalRule, interval

PREVALENCE = 0.3
ERROR_SCALE = 0.5
SHARED_WITHIN_GROUP = 0.5  # The correlation between two rows of a group.
GROUP_SIZES = (2, 4, 6, 8, 10)
TARGET = (92, 97)
DATA_SETS_AT_ONCE = 10

Noise = Callable[[], np.ndarray]  # Each call gives a new standard normal value for each row.


@dataclass(frozen=True)
class Classifier:
    """Normal scores, shifted for the positives, with the threshold half way between."""

    auroc: float = 0.85
    metrics: tuple[str, ...] = ("auroc", "average_precision", "mcc", "f1")
    label: str = ""

    @property
    def shift(self) -> float:
        return np.sqrt(2) * stats.norm.ppf(self.auroc)

    def truth(self, noise: Noise) -> np.ndarray:
        return (noise() < stats.norm.ppf(PREVALENCE)).astype(np.int32)

    def prediction(self, truth: np.ndarray, noise: Noise) -> np.ndarray:
        return self.shift * (truth - 0.5) + noise()

    def true_values(self) -> dict[str, float]:
        def above(threshold: float) -> tuple[float, float]:
            hits, misses = stats.norm.sf(threshold, [self.shift / 2, -self.shift / 2])
            return PREVALENCE * hits, (1 - PREVALENCE) * misses

        def precision_at(recall: float) -> float:
            tp, fp = above(stats.norm.isf(recall, self.shift / 2))
            return tp / (tp + fp)

        tp, fp = above(0)
        called = tp + fp
        spreads = PREVALENCE * (1 - PREVALENCE) * called * (1 - called)
        return {
            "auroc": self.auroc,
            "average_precision": integrate.quad(precision_at, 0, 1)[0],
            "mcc": (tp - PREVALENCE * called) / np.sqrt(spreads),
            "f1": 2 * tp / (PREVALENCE + called),
        }


@dataclass(frozen=True)
class Regressor:
    """Standard normal truth, and errors that are normal or have the heavier tails of a Laplace."""

    heavy_tails: bool = False
    metrics: tuple[str, ...] = ("spearman", "mse", "r2")
    label: str = ""

    def truth(self, noise: Noise) -> np.ndarray:
        return noise()

    def prediction(self, truth: np.ndarray, noise: Noise) -> np.ndarray:
        if self.heavy_tails:  # A sum of two products of normals is exactly Laplace.
            return truth + ERROR_SCALE * (noise() * noise() + noise() * noise()) / np.sqrt(2)
        return truth + ERROR_SCALE * noise()

    def true_values(self) -> dict[str, float]:
        values = {"mse": ERROR_SCALE**2, "r2": 1 - ERROR_SCALE**2}
        if not self.heavy_tails:
            values["spearman"] = 6 / np.pi * np.arcsin(0.5 / np.hypot(1, ERROR_SCALE))
        return values


Model = Classifier | Regressor

USUAL = (Classifier(), Regressor())
HARD = (
    Classifier(0.95, ("auroc",), " of 0.95"),
    Classifier(0.99, ("auroc",), " of 0.99"),
    Regressor(True, ("mse",), ", Laplace errors"),
)
COMPARED = (Classifier(metrics=("auroc", "mcc")), Regressor(metrics=("mse",)))


@dataclass(frozen=True)
class Design:
    """`size` independent rows, or `size` groups of correlated rows."""

    size: int
    clustered: bool = False
    pass_groups: bool = False

    def __str__(self) -> str:
        if not self.clustered:
            return f"{self.size:,} rows"
        return f"{self.size} groups" + ("" if self.pass_groups else ", ignored")

    @property
    def is_halved(self) -> bool:
        """Whether half of the data sets will do, where they are costly and the answer is plain."""
        return self.size >= 1000 or (self.clustered and not self.pass_groups)

    @property
    def ids(self) -> np.ndarray:
        sizes = np.resize(GROUP_SIZES, self.size) if self.clustered else 1
        return np.repeat(np.arange(self.size), sizes)

    @property
    def groups(self) -> np.ndarray | None:
        return self.ids if self.pass_groups else None

    def noise(self, rng: np.random.Generator, data_sets: int) -> np.ndarray:
        shared = SHARED_WITHIN_GROUP if self.clustered else 0
        common = rng.normal(size=(data_sets, self.size))[:, self.ids]
        return np.sqrt(shared) * common + np.sqrt(1 - shared) * rng.normal(size=common.shape)


class Effort(NamedTuple):
    data_sets: int
    replicates: int
    seed: int


class Tally(NamedTuple):
    """Percentages of the data sets. An undefined interval does not hold the true value."""

    held: dict[str, float]  # By method. The others are for BCa.
    too_low: float
    too_high: float
    degenerate: float
    spread: float  # The median standard error, as a percentage of the estimate's true one.


def simulated(model: Model, design: Design, effort: Effort, models: int = 1) -> Iterator[tuple]:
    """Keys, truth and each model's predictions, for a few data sets at a time."""
    rng = np.random.default_rng([effort.seed, design.size, design.clustered])
    noise = functools.partial(design.noise, rng, DATA_SETS_AT_ONCE)
    for _ in range(effort.data_sets // (2 if design.is_halved else 1) // DATA_SETS_AT_ONCE):
        keys = rng.integers(2**32, size=(DATA_SETS_AT_ONCE, 2), dtype=np.uint32)
        truth = model.truth(noise)
        yield keys, truth, *(model.prediction(truth, noise) for _ in range(models))


def functions(metrics: tuple[str, ...]) -> list[Callable]:
    return [
        functools.partial(getattr(jm, name), **({"threshold": 0} if name in ("mcc", "f1") else {}))
        for name in metrics
    ]


@functools.cache
def bootstrapper(metrics: tuple[str, ...], design: Design, replicates: int) -> Callable:
    def one(key, *data):
        options = {"n_resamples": replicates, "groups": design.groups}
        return jm.bootstrap(key, functions(metrics), *data, **options)

    return jax.jit(jax.vmap(one))


@jax.jit
@jax.vmap
def ends_by_method(bca: jm.Interval) -> dict[str, tuple[jax.Array, jax.Array]]:
    """The other methods need only the replicates, so these are drawn once."""
    others = (
        interval(IntervalRule(m, 0.95), bca.estimate, bca.replicates)
        for m in ("percentile", "basic")
    )
    return {x.method: (x.low, x.high) for x in (bca, *others)}


delong_of_each = jax.jit(jax.vmap(jm.delong))


def coverage(model: Model, design: Design, effort: Effort) -> dict[str, Tally]:
    bootstrap = bootstrapper(model.metrics, design, effort.replicates)

    def study(keys, *data):
        found = bootstrap(keys, *data)
        ends = {name: ends_by_method(x) for name, x in found.items()}
        if "auroc" in found and not design.clustered:
            normal = delong_of_each(*data)
            ends["auroc"]["delong"] = normal.low, normal.high
        return {n: (ends[n], x.estimate, x.std_error, x.degenerate) for n, x in found.items()}

    outcomes = joined(study(*chunk) for chunk in simulated(model, design, effort))
    true = model.true_values()
    return {name + model.label: tally(true[name], *outcomes[name]) for name in model.metrics}


def joined(chunks: Iterator):
    return jax.tree.map(lambda *leaves: np.concatenate(leaves), *map(jax.device_get, chunks))


def tally(true: float, ends, estimates, std_errors, degenerate) -> Tally:
    return Tally(
        {m: 100 * np.mean((low <= true) & (true <= high)) for m, (low, high) in ends.items()},
        100 * np.mean(ends["bca"][1] < true),
        100 * np.mean(ends["bca"][0] > true),
        100 * np.mean(degenerate),
        100 * np.nanmedian(std_errors) / np.nanstd(estimates),
    )


def false_findings(model: Model, design: Design, effort: Effort) -> dict[str, list[float]]:
    """Among five equal models, the percentages of p-values under 0.05: of a pair, and of any."""

    @jax.jit
    @jax.vmap
    def study(key, truth, *predictions):
        models = dict(zip("abcde", predictions, strict=True))
        options = {"n_resamples": effort.replicates, "groups": design.groups}
        board = jm.compare(key, functions(model.metrics), truth, models, **options)
        return [
            {name: (d.p_value, d.p_adjusted, d.low, d.high) for name, d in pair.items()}
            for pair in board.differences.values()
        ]

    pairs, rates = joined(study(*chunk) for chunk in simulated(model, design, effort, 5)), {}
    for name in model.metrics:
        p, adjusted, low, high = np.stack([pair[name] for pair in pairs], axis=-1)
        findings = p < 0.05, (low > 0) | (high < 0), (p < 0.05).any(1), (adjusted < 0.05).any(1)
        rates[name] = [100 * found.mean() for found in findings]
    return rates


def report(title: str, header: list[str], rows: list[list[str]]) -> None:
    print(f"## {title}\n\n{markdown_table(header, rows)}\n", flush=True)


def report_coverage(title: str, models, designs, effort: Effort) -> list[list[str]]:
    """Print the table, and return the rows that explain where BCa falls outside the target."""
    columns = [
        {name: x for model in models for name, x in coverage(model, design, effort).items()}
        for design in designs
    ]

    def row(label: str, name: str, methods: tuple[str, ...]) -> list[str]:
        return [label, *(" / ".join(f"{c[name].held[m]:.1f}" for m in methods) for c in columns)]

    rows = [row(name, name, ("bca", "percentile", "basic")) for name in columns[0]]
    rows += [
        row(f"{name}, by DeLong", name, ("delong",))
        for name, x in columns[0].items()
        if "delong" in x.held
    ]
    report(f"{title}: BCa / percentile / basic", ["metric", *map(str, designs)], rows)
    return [
        [name, str(design), *(f"{value:.1f}" for value in (x.held["bca"], *x[1:]))]
        for design, column in zip(designs, columns, strict=True)
        for name, x in column.items()
        if not TARGET[0] <= x.held["bca"] <= TARGET[1]
    ]


def main() -> None:
    parser = options(__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--only", choices=["rows", "groups", "compare"], help="run one part")
    arguments = parser.parse_args()
    effort = Effort(*((20, 99) if arguments.quick else (2000, 999)), arguments.seed)
    grouped, ignored = Design(50, True, True), Design(50, True)
    parts = {
        "rows": (USUAL + HARD, [Design(30), Design(100), Design(1000)]),
        "groups": (USUAL, [Design(10, True, True), Design(20, True, True), grouped, ignored]),
        "compare": (COMPARED, [Design(30), Design(100), grouped, ignored]),
    }
    if arguments.quick:
        parts = dict.fromkeys(["rows", "compare"], (COMPARED[1:], [Design(30)]))
    if arguments.only:
        parts = {name: part for name, part in parts.items() if name == arguments.only}
    print(environment(device()[1]))
    print(
        f"{effort.data_sets:,} data sets (half as many at 1,000 rows and with groups ignored), "
        f"{effort.replicates:,} replicates of each.\n"
    )

    misses = []
    for name in ("rows", "groups"):
        if name in parts:
            misses += report_coverage(f"Coverage by {name}", *parts[name], effort)
    if misses:
        header = ["metric", "data", "held", "too low", "too high", "degenerate", "std error / true"]
        report(f"Where BCa holds less than {TARGET[0]}% or more than {TARGET[1]}%", header, misses)
    if "compare" in parts:
        models, designs = parts["compare"]
        rows = [
            [name, str(design), *(f"{rate:.1f}" for rate in rates)]
            for design in designs
            for model in models
            for name, rates in false_findings(model, design, effort).items()
        ]
        header = ["a pair's p", "a pair's interval", "any p", "any adjusted p"]
        report("False findings among five equal models", ["metric", "data", *header], rows)


if __name__ == "__main__":
    main()
