"""From a seed: wrapped metrics, a design and a container, and data sets that are hard on them."""

import datetime
import functools
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa

import jaxmetrics as jm
from tests.helpers import loops
from tests.helpers.catalogue import COLUMNS, POSITIONS, RANKED, TASKS, Case

# Rows have a site and a region, which are slices, and a user, who is in a team, which is in a half.
SLICES, USERS = 3, 12
WRAPPERS = "per", "per", "mean over rows", "mean over names", "mean over names", "derive"
DESIGNS = {}, {}, {"groups": "team"}, {"strata": "half"}, {"groups": "team", "strata": "half"}
UNIT_WEIGHTS = None, None, "rows", "stake"
NAMES = {1: ("prediction",), 2: ("truth", "prediction"), 3: ("truth", "event", "prediction")}
LISTS = "retrieval", "attempts"
REAL = "regression", "multioutput", "robust", "robust_columns", "values", "value_columns", "own"
ONE_SCORE_EACH = "binary", "binary_logits", "curves", "multilabel"

IDS = {  # Each keeps the order of the numbers that it names.
    "integers": lambda i: 1000 * i - 7,
    "strings": lambda i: f"id {i:02}",
    "dates": lambda i: datetime.date(1969, 12, 30) + datetime.timedelta(i),
    "categoricals": lambda i: f"id {i:02}",
}


class Container(NamedTuple):
    table: Callable
    column: Callable = list  # Of nested lists.
    categorical: Callable | None = None


CONTAINERS = {
    "lists": Container(dict),
    "NumPy": Container(dict, np.array),
    "JAX": Container(dict, lambda x: jnp.asarray(np.array(x))),
    "pandas": Container(pd.DataFrame, list, pd.Categorical),
    "polars": Container(pl.DataFrame, list, lambda x: pl.Series(x, dtype=pl.Enum(sorted({*x})))),
    "Arrow": Container(pa.table, list, lambda x: pa.array(pd.Categorical(x))),
}


def cosine(y, p, sample_weight):
    """It is undefined for a prediction of zeros, and 1 for a perfect one."""
    with np.errstate(invalid="ignore"):
        xy, xx, yy = (sample_weight @ x for x in (y * p, y * y, p * p))
        return xy / xx**0.5 / yy**0.5


# It is undefined for a prediction of zeros too, but 0 for a perfect one.
LOSS = jm.define_metric(
    "loss", lambda y, p: (abs(y - p), abs(p)), lambda e, size: jnp.where(size > 0, e / size, np.nan)
)
FUNCTIONS = (
    Case("cosine", functools.partial(cosine), cosine),
    Case("python_metric(cosine)", functools.partial(jm.python_metric(cosine)), cosine),
)
OWN = (
    *TASKS["own"].cases,
    Case("loss", functools.partial(LOSS), lambda y, p, w: w @ abs(y - p) / (w @ abs(p) or np.nan)),
    *FUNCTIONS,
)
# Names, positions, slices and units are drawn here, so the tasks that have them are not needed.
# Those of two classes are much alike, and are drawn less often.
PLAIN_TASKS = [
    task.where(lambda case: not case.is_bounds and "bounds" not in case.name)
    for name, task in (TASKS | {"own": replace(TASKS["own"], cases=OWN)}).items()
    if name not in ("named", "tokens", "pixels", "slices", "units")
    for _ in range(1 if name.startswith(("binary_", "pair")) else 3)
]


class Combination:
    """All that a compiled program depends on. Any number of data sets can then go through it."""

    def __init__(self, seed, entry_point):
        self.seed, self.entry_point, self.rng = seed, entry_point, np.random.default_rng(seed)
        pick = self.pick

        self.task = pick(PLAIN_TASKS)
        self.example = self.task.data()
        self.names = NAMES[len(self.example)]
        cases = [x for x in self.task.cases if entry_point != "accumulator" or x not in FUNCTIONS]
        metrics = [pick(list(dict.fromkeys(x.metric for x in cases))) for _ in range(2)]
        self.cases = [pick([x for x in cases if x.metric is metric]) for metric in metrics]

        self.container = "JAX" if entry_point == "jit" else pick(list(CONTAINERS))
        kinds = [x for x in IDS if x != "categoricals" or CONTAINERS[self.container].categorical]
        self.ids = "integers" if self.container == "JAX" else pick(kinds)
        self.can_learn_ids = self.container != "JAX" and entry_point != "accumulator"

        is_list = self.task.name in LISTS
        self.is_one_list = is_list and pick([False, True])
        is_flat = is_list or any(x in FUNCTIONS for x in self.cases)
        self.positions = 1 if is_flat else pick([1, 1, POSITIONS])
        has_cells = self.example[0].ndim == 2 and all(
            loops.average_of(x, x.read(*self.example)) for x in self.cases
        )
        by_position = ["position"] * (self.positions > 1)
        # What each of these columns has a value for. The call takes "mask" and "weight".
        self.grains = {"region": pick(["row", *by_position * (self.ids != "dates")])}
        self.grains |= {x: "row" for x in ("mask", "weight") if pick([False, True])}
        for name in ("own_mask", "own_weight"):
            if pick([False, False, True]):
                self.grains[name] = pick(by_position + 2 * has_cells * ["cell"] or ["row"])

        self.units, self.slices = set(), []
        self.looped = {f"metric {i}": self._wrapped(case) for i, case in enumerate(self.cases)}
        self.metrics = {name: x.metric for name, x in self.looped.items()}
        self.design = {} if entry_point in ("call", "jit") else dict(pick(DESIGNS))
        if entry_point in ("accumulator", "benchmark"):
            self.design.pop("strata", None)
        if {"user", "team"} <= self.units and not self.can_learn_ids:
            self.design["groups"] = "team"  # Only the host can tell which units hold the others.
        # A loop over single rows is slow. Past 2,048 rows, resamples are drawn in another way.
        self.rows = pick([18, 60] if None in self.units else [18, 60, 60, 60, 300, 300, 2100])

    def __str__(self):
        return (
            f"{self.entry_point} of the task {self.task.name!r}, {self.rows} rows by "
            f"{self.positions} positions, in {self.container} with {self.ids} as ids, drawn by "
            f"{self.design or 'row'}, with {self.grains}"
            + "".join(f"\n  {name}: {x.text}" for name, x in self.looped.items())
        )

    def pick(self, options):
        return options[self.rng.integers(len(options))]

    def filters(self, prefix=""):
        """The options that name the mask and the weights, of the call or of a metric."""
        names = {"mask": f"{prefix}mask", "sample_weight": f"{prefix}weight"}
        return {option: name for option, name in names.items() if name in self.grains}

    @property
    def keeps_sites_apart(self):
        """If so, their scales may differ by more than one sum of float32 squares could span."""
        by_site = self.entry_point in ("subgroups", "benchmark")
        return by_site or all("site" in x for x in self.slices)

    @functools.cached_property
    def jitted(self):
        return jax.jit(lambda x: {k: f(x, **self.filters()) for k, f in self.metrics.items()})

    def _wrapped(self, case):
        options = self.filters("own_")
        if self.positions > 1 and self.example[-1].ndim == 1:
            options["pooled"] = True
        looped = loops.on(case, self.example, self.names, self.is_one_list, **options)
        wrappers = [self.pick(WRAPPERS) for _ in range(self.pick([0, 1, 1, 2, 2]))]
        if self.is_one_list:
            wrappers = ["mean over names", *(x for x in wrappers[1:] if x != "mean over rows")]
        slices = []
        for wrapper in wrappers:
            if wrapper == "per":
                slices.append(self.pick([x for x in ("site", "region") if x not in slices]))
                listed = self.pick([(2, SLICES, 0, 1), (1, 2), *2 * self.can_learn_ids * [None]])
                values = listed and [IDS[self.ids](i) for i in listed]
                looped = loops.per(looped, slices[-1], listed or range(SLICES), values)
            elif wrapper == "derive":
                looped = loops.derive(looped)
            else:
                unit = None if wrapper == "mean over rows" else self.pick(["user", "user", "team"])
                self.units.add(unit)
                looped = loops.mean_over(looped, unit, self.pick(UNIT_WEIGHTS))
        self.slices.append(slices)
        return looped

    def data_set(self, number):
        """The clean rows that the loops take, with an entry for each observation."""
        rng, size = np.random.default_rng([self.seed, number]), self.rows * self.positions
        row = np.arange(size) // self.positions
        is_sure = row < SLICES  # These have every slice and are never masked, so shapes are fixed.

        def by_grain(name, values):
            grain = self.grains.get(name, "row")
            return values if grain == "cell" else values[:, 0][row if grain == "row" else ...]

        def lopsided(name, n):
            shares = rng.dirichlet(np.full(n, rng.choice([0.3, 3])))
            return np.where(is_sure, row, by_grain(name, rng.choice(n, (size, 1), p=shares)))

        rows = {name: lopsided(name, SLICES) for name in ("site", "region")}
        rows |= {"user": (user := lopsided("user", USERS)), "team": user // 2, "half": user // 6}
        rows |= {"factor": rng.integers(4, 9, size) / 4, "count": np.ones(size)}
        rows["stake"] = np.array([0.25, 0, 3, 1, 40, 0.5])[rows["team"]]
        for name in ("mask", "weight", "own_mask", "own_weight"):
            values = np.ones((size, COLUMNS), bool)
            if name in self.grains:
                values = (rng.random(values.shape) < rng.choice([0.5, 0.9])) | is_sure[:, None]
            if name in self.grains and "weight" in name:
                values = values * rng.integers(1, 12, values.shape) / rng.choice([4, 256], COLUMNS)
            rows[name] = by_grain(name, values)
        if "weight" in self.grains and self.keeps_sites_apart:
            rows["weight"] *= 2.0 ** rng.choice([0, 0, -36, 36], SLICES)[rows["site"]]

        data = self.task.data(size, seed=rng.integers(2**32))
        data = [x[:, 0] for x in data] if self.is_one_list else data
        rows |= zip(self.names, self._hardened(data, rows, rng), strict=True)
        shuffled = np.argsort(rng.permutation(self.rows)[row], kind="stable")
        return loops.where(rows, shuffled) | {"row": row}

    def _hardened(self, data, rows, rng):
        """Some users or sites are constant, and each site has a sign, an offset and a scale."""
        for x in data:
            ids = rows[rng.choice(["user", "site"])]
            for i in np.flatnonzero(rng.random(USERS) < rng.choice([0, 0.3])):
                x[ids == i] = x[rng.integers(len(x))]
        # Every number stays exact: in float64 if the package is given that, and else in float32.
        far = 4096 if self.container == "JAX" or self.task.name in ("own", "retrieval") else 2**30
        offsets = rng.choice([0, -3, -3, -10, 4096, -far], SLICES)[rows["site"]]
        least = -64 if self.keeps_sites_apart else -30
        powers = [0] if self.task.name == "own" else [0, 0, 0, least, -10, 10, 40]
        scales = (rng.choice([1, -1], SLICES) * 2.0 ** rng.choice(powers, SLICES))[rows["site"]]
        moved = [((x.T + offsets) * scales).T for x in data]
        if self.task.name == "own":
            moved[-1][rows["user"] == rng.integers(USERS)] = 0
        is_ranking = self.task.name in ONE_SCORE_EACH and all(
            x.metric in RANKED for x in self.cases
        )
        if is_ranking or self.task.name in ("retrieval", "survival"):
            return *data[:-1], moved[-1]
        return moved if self.task.name in REAL else data

    def table(self, rows):
        """The rows as a user would hold them, with NaN under the masks."""
        container, table = CONTAINERS[self.container], {}
        grains = self.grains | dict.fromkeys(["factor", *self.names], "position")
        for name, x in rows.items():
            if name in self.names and x.dtype.kind == "f":
                x = np.where(rows["own_mask"].T & rows["mask"], x.T, np.nan).T
            x = x.reshape(-1, self.positions, *x.shape[1:])
            x = x[:, 0] if grains.get(name, "row") == "row" or self.positions == 1 else x
            column = container.column
            if name in ("site", "region", "user", "half"):  # An accumulator's groups are integers.
                x = np.frompyfunc(IDS[self.ids], 1, 1)(x)
                if self.ids == "categoricals" and x.ndim == 1:
                    column = container.categorical
            table[name] = column(x.tolist())
        return container.table(table)
