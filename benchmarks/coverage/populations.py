"""Simulated truth and predictions whose metrics have known values, for the coverage study."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import integrate, signal, stats

PREVALENCE = 0.3
ERROR_SCALE = 0.5
SHARED_WITHIN_GROUP = 0.5  # The correlation between two rows of a group.
GROUP_SIZES = (2, 4, 6, 8, 10)
QUANTILES = {"median": 0.5, "p95": 0.95}
SPECIFICITIES = tuple(np.linspace(0.05, 0.95, 19).round(2).tolist())

Noise = Callable[[], np.ndarray]  # Each call gives a new standard normal value for each row.


class Predictor:
    """A model of a truth that several models can share."""

    def data(self, noise: Noise) -> tuple[np.ndarray, np.ndarray]:
        truth = self.truth(noise)
        return truth, self.prediction(truth, noise)


@dataclass(frozen=True)
class Classifier(Predictor):
    """Normal scores, shifted for the positives, with the threshold half way between."""

    auroc: float = 0.85

    @property
    def shift(self) -> float:
        return np.sqrt(2) * stats.norm.ppf(self.auroc)

    def truth(self, noise: Noise) -> np.ndarray:
        return (noise() < stats.norm.ppf(PREVALENCE)).astype(np.int32)

    def prediction(self, truth: np.ndarray, noise: Noise) -> np.ndarray:
        return self.shift * (truth - 0.5) + noise()

    def true_values(self) -> dict[str, Any]:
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
            "accuracy": 1 - fp - (PREVALENCE - tp),
            "recall": tp / PREVALENCE,
            "roc": stats.norm.sf(stats.norm.ppf(SPECIFICITIES) - self.shift),
        }


@dataclass(frozen=True)
class Assays:
    """Columns of rare positives, in which half of the labels are missing, as in drug screens."""

    columns: int = 16
    rarest: float = 0.004
    commonest: float = 0.1

    def data(self, noise: Noise) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The truth, the scores and the mask. A column is drawn again until it has a positive."""

        def column(prevalence: float) -> tuple[np.ndarray, ...]:
            truth, known = noise() < stats.norm.ppf(prevalence), noise() > 0
            if not (truth & known).any():
                return column(prevalence)
            return truth, Classifier().prediction(truth, noise), known

        columns = map(column, np.geomspace(self.rarest, self.commonest, self.columns))
        return tuple(np.stack(x, axis=1) for x in zip(*columns, strict=True))


@dataclass(frozen=True)
class Regressor(Predictor):
    """Standard normal truth, and errors that are normal or have the heavier tails of a Laplace."""

    heavy_tails: bool = False

    def truth(self, noise: Noise) -> np.ndarray:
        return noise()

    def prediction(self, truth: np.ndarray, noise: Noise) -> np.ndarray:
        if self.heavy_tails:  # A sum of two products of normals is exactly Laplace.
            return truth + ERROR_SCALE * (noise() * noise() + noise() * noise()) / np.sqrt(2)
        return truth + ERROR_SCALE * noise()

    def true_values(self) -> dict[str, Any]:
        values = {"mse": ERROR_SCALE**2, "r2": 1 - ERROR_SCALE**2}
        if not self.heavy_tails:
            values["spearman"] = 6 / np.pi * np.arcsin(0.5 / np.hypot(1, ERROR_SCALE))
        return values


@dataclass(frozen=True)
class Survivors:
    """Log times that fall with a normal risk, censored by independent ones.

    `cutoff` is the mean log time of censoring: at 0 half of the subjects are censored.
    """

    correlation: float = 0.7
    cutoff: float = 0.0

    def data(self, noise: Noise) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        failure, censoring = noise(), noise() + self.cutoff
        risk = np.sqrt(1 - self.correlation**2) * noise() - self.correlation * failure
        return np.exp(np.minimum(failure, censoring)), failure <= censoring, risk

    def true_values(self) -> dict[str, Any]:
        """A pair is comparable if three differences are positive, and concordant if a fourth is.

        They are the second's failure, its censoring and the first's censoring, each less the
        first's failure, and then the first's risk less the second's.
        """
        covariance, r = np.eye(4) + 1, self.correlation
        covariance[3, :3] = covariance[:3, 3] = 2 * r, r, r
        means = np.array([0, self.cutoff, self.cutoff, 0])
        comparable, concordant = (
            stats.multivariate_normal(cov=covariance[:k, :k], seed=0).cdf(means[:k]) for k in (3, 4)
        )
        return {"concordance_index": concordant / comparable}


@dataclass(frozen=True)
class Latencies:
    """Log-normal values, with a long upper tail."""

    def data(self, noise: Noise) -> tuple[np.ndarray]:
        return (np.exp(noise()),)

    def true_values(self) -> dict[str, Any]:
        return {name: np.exp(stats.norm.ppf(q)) for name, q in QUANTILES.items()}


@dataclass(frozen=True)
class Forecaster:
    """Probabilities that are all `gap` above the true chances."""

    gap: float = 0.0

    def data(self, noise: Noise) -> tuple[np.ndarray, np.ndarray]:
        chance = (1 - self.gap) * stats.norm.cdf(noise())
        return (stats.norm.cdf(noise()) < chance).astype(np.int32), chance + self.gap

    def true_values(self) -> dict[str, Any]:
        return {"calibration_error": self.gap}


@dataclass(frozen=True)
class Guesser:
    """Equally common classes, decided rightly at one rate and otherwise as any other class."""

    classes: int
    accuracy: float

    def data(self, noise: Noise) -> tuple[np.ndarray, np.ndarray]:
        truth, other = (stats.norm.cdf(noise()) * (self.classes - i) // 1 for i in (0, 1))
        right = noise() < stats.norm.ppf(self.accuracy)
        guess = np.where(right, truth, (truth + 1 + other) % self.classes)
        return truth.astype(np.int32), guess.astype(np.int32)

    def true_values(self) -> dict[str, Any]:
        return dict.fromkeys(["accuracy", "macro_f1"], self.accuracy)


@dataclass(frozen=True)
class Graded:
    """Scores of 0 or 1 that are stored as floats, as in a CSV file."""

    rate: float

    def data(self, noise: Noise) -> tuple[np.ndarray]:
        return ((noise() < stats.norm.ppf(self.rate)).astype(float),)

    def true_values(self) -> dict[str, Any]:
        return {"mean": self.rate}


@dataclass(frozen=True)
class Runs:
    """Normal scores, such as those of training runs or folds."""

    def data(self, noise: Noise) -> tuple[np.ndarray]:
        return (noise(),)

    def true_values(self) -> dict[str, Any]:
        return {"mean": 0.0}


@dataclass(frozen=True)
class Rows:
    """Independent rows. Other designs draw them otherwise, and tell `bootstrap` how."""

    size: int

    def __str__(self) -> str:
        return f"{self.size:,} rows"

    @property
    def options(self) -> dict[str, Any]:
        return {}

    def noise(self, rng: np.random.Generator, data_sets: int) -> np.ndarray:
        return rng.normal(size=(data_sets, self.size))


@dataclass(frozen=True)
class Groups(Rows):
    passed: bool = True

    def __str__(self) -> str:
        return f"{self.size} groups" + ("" if self.passed else ", not passed")

    @property
    def ids(self) -> np.ndarray:
        return np.repeat(np.arange(self.size), np.resize(GROUP_SIZES, self.size))

    @property
    def options(self) -> dict[str, Any]:
        return {"groups": self.ids} if self.passed else {}

    def noise(self, rng: np.random.Generator, data_sets: int) -> np.ndarray:
        common = super().noise(rng, data_sets)[:, self.ids]
        own = rng.normal(size=common.shape)
        return np.sqrt(SHARED_WITHIN_GROUP) * common + np.sqrt(1 - SHARED_WITHIN_GROUP) * own


@dataclass(frozen=True)
class UnequalGroups(Groups):
    """Sizes by Zipf's law, so that the largest of 30 groups has a quarter of the rows."""

    def __str__(self) -> str:
        return f"{self.size} unequal groups"

    @property
    def ids(self) -> np.ndarray:
        return np.repeat(np.arange(self.size), 4 * self.size // np.arange(1, self.size + 1))


@dataclass(frozen=True)
class Weighted(Rows):
    """Log-normal weights, of which the largest tenth make up over half of the total."""

    def __str__(self) -> str:
        return f"{self.size:,} weighted rows"

    @property
    def options(self) -> dict[str, Any]:
        return {"sample_weight": stats.lognorm.ppf((np.arange(self.size) + 0.5) / self.size, 1.5)}


@dataclass(frozen=True)
class Strata(Rows):
    """`size` runs on each of several tasks, whose spreads differ threefold."""

    tasks: int = 10

    def __str__(self) -> str:
        return f"{self.tasks} strata of {self.size}"

    @property
    def options(self) -> dict[str, Any]:
        return {"strata": np.repeat(np.arange(self.tasks), self.size)}

    def noise(self, rng: np.random.Generator, data_sets: int) -> np.ndarray:
        task = np.linspace(-1, 1, self.tasks)[self.options["strata"]]
        return 5 * task + (1 + task / 2) * rng.normal(size=(data_sets, len(task)))


@dataclass(frozen=True)
class Series(Rows):
    """Rows in time order, each correlated with the one before."""

    block_size: int | None = 50
    correlation: float = 0.9

    def __str__(self) -> str:
        blocks = f"blocks of {self.block_size}" if self.block_size else "no blocks"
        return f"{self.size:,} in time order, {blocks}"

    @property
    def options(self) -> dict[str, Any]:
        return {"block_size": self.block_size}

    def noise(self, rng: np.random.Generator, data_sets: int) -> np.ndarray:
        shocks = super().noise(rng, data_sets)
        shocks[:, 1:] *= np.sqrt(1 - self.correlation**2)
        return signal.lfilter([1], [1, -self.correlation], shocks)
