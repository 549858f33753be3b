"""Every metric on every task with its main options, each with seeded data and a float64 oracle.

    task = TASKS["binary"]
    data = task.data(rows=64, seed=0)                    # (y_true, y_pred), with ties
    jm.bootstrap(0, task.functions(), *data)             # name -> function, all on that data
    task.expected(*data, sample_weight=w, mask=mask)     # name -> float64 value

`task.core()` keeps one case for each metric, and `task.where(...)` filters in other ways. The
metrics of the tasks "named", "slices" and "units" read a table, which `together.packed` makes of
the data. `task.per_slice()` and `task.over_units()` make such a task of any other.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace

import jax.numpy as jnp
import numpy as np
from scipy import special

import jaxmetrics as jm
from tests.helpers import oracles
from tests.helpers.together import ARGUMENTS

CLASSES = 4
COLUMNS = 3
CANDIDATES = 7
POSITIONS = 2
IDS = 6
SLICES = (4, 0, 9, 1, 2, 5)  # They are out of order, no row has the id 9, and 3 is in no slice.

WAPE = jm.define_metric(
    "wape", lambda y, p: (abs(y - p), abs(y)), lambda e, size: jnp.where(size > 0, e / size, np.nan)
)

AT_CUTS = (
    jm.recall_at_specificity,
    jm.specificity_at_recall,
    jm.precision_at_recall,
    jm.recall_at_precision,
    jm.choose_threshold,
    jm.enrichment_factor,
)
RANKED = (
    jm.auroc,
    jm.average_precision,
    jm.spearman,
    jm.interquartile_mean,
    jm.quantile,
    jm.concordance_index,
    jm.kendall,
    jm.median_absolute_error,
    *AT_CUTS,
)
SMOOTH = (jm.log_loss, jm.brier, jm.mse, jm.rmse, jm.mae, jm.r2, jm.pearson, jm.mean)


@dataclass(frozen=True)
class Case:
    name: str
    function: functools.partial
    reference: Callable  # Of what `read` gives, and weights. For `binned_auroc`, the exact AUROC.
    read: Callable = lambda *data: data  # It makes decisions or probabilities of any scores.

    def oracle(self, *arrays):
        """Of the data and positive weights."""
        return self.reference(*self.read(*arrays[:-1]), arrays[-1])

    @property
    def metric(self):
        return self.function.func

    @property
    def is_bounds(self):
        """It returns `(estimate, low, high)` around the oracle's value, rather than that value."""
        return self.metric is jm.binned_auroc

    @property
    def needs_buffer(self):
        return self.metric in RANKED and self.function.keywords.get("average") != "samples"

    def expected(self, *data, sample_weight=None, mask=None):
        weights = np.ones(len(data[0])) if sample_weight is None else np.asarray(sample_weight)
        kept = (weights > 0) & (True if mask is None else np.asarray(mask))
        data = [np.asarray(x)[kept] for x in (*data, weights.astype(float))]
        with oracles.quietly():
            value = self.oracle(*(x.astype(float) if x.dtype.kind == "f" else x for x in data))
        return np.asarray(value, float)

    def check(self, actual, expected, tolerance=2e-5):
        """Assert that this case's result agrees with the oracle's, NaN for NaN."""
        if self.is_bounds:
            _, low, high = map(np.asarray, actual)
            actual = np.where(np.isnan(expected), low, np.clip(expected, low, high))
        assert np.shape(actual) == np.shape(expected), self.name
        np.testing.assert_allclose(actual, expected, tolerance, tolerance / 10, err_msg=self.name)


@dataclass(frozen=True)
class Task:
    """A kind of data, and the cases that all take it."""

    name: str
    make: Callable
    cases: tuple[Case, ...]
    has_units: bool = False  # Whether the first array holds ids whose rows are drawn together.

    def data(self, rows=64, seed=0):
        """NumPy arrays. The floats are float64 values that float32 holds exactly."""
        data = self.make(np.random.default_rng(seed), rows)
        return tuple(x.astype(np.float32).astype(float) if x.dtype.kind == "f" else x for x in data)

    def functions(self):
        return {case.name: case.function for case in self.cases}

    def expected(self, *data, **rows):
        return {case.name: case.expected(*data, **rows) for case in self.cases}

    def row_counts(self, data, counts):
        """How often each row is drawn, if the rows or the units are drawn so often."""
        return counts[..., data[0]] if self.has_units else counts

    def expected_in_resample(self, data, row_counts):
        if not self.has_units:
            return self.expected(*data, sample_weight=row_counts)
        # Each copy of a unit is a unit of its own.
        copies, rows = np.nonzero(np.arange(row_counts.max())[:, None] < row_counts)
        ids, *others = (x[rows] for x in data)
        return self.expected(ids + IDS * copies, *others)

    def check(self, actual, expected, tolerance=2e-5):
        for case in self.cases:
            case.check(actual[case.name], expected[case.name], tolerance)

    def where(self, keep):
        return replace(self, cases=tuple(filter(keep, self.cases)))

    def core(self):
        """Only the first case of each metric, which has its default options."""
        first = {case.metric: case for case in reversed(self.cases)}
        return self.where(lambda case: first[case.metric] is case)

    def per_slice(self):
        return self._split(functools.partial(jm.per, values=SLICES), _in_slices)

    def over_units(self, weight=None):
        """`weight` may also be "ids", which are constant within a unit."""
        both = (functools.partial(f, weight=weight) for f in (jm.mean_over, _over_units))
        return replace(self._split(*both), has_units=True)

    def _split(self, wrapper, loop):
        """With a first array of ids, by which the wrapper splits each metric."""
        names = ARGUMENTS[: len(self.data(2))]

        def make(rng, rows):
            return rng.integers(IDS, size=rows), *self.make(rng, rows)

        def split(case):
            function = functools.partial(wrapper(jm.on(case.function, *names), "ids"))
            return Case(case.name, function, functools.partial(loop, case.oracle))

        return replace(self, make=make, cases=tuple(map(split, self.cases)))


def _each_alone(oracle, values, ids, *arrays):
    """The oracle on the rows of each of these ids, or NaN for one that has none."""
    found = [oracle(*(x[ids == i] for x in arrays)) if i in ids else None for i in values]
    return np.array([np.nan * np.asarray(oracle(*arrays)) if x is None else x for x in found])


def _in_slices(oracle, ids, *arrays):
    return _each_alone(oracle, SLICES, ids, *arrays)


def _over_units(oracle, ids, *arrays, weight):
    units, places = np.unique(ids, return_inverse=True)
    values = _each_alone(oracle, units, ids, *arrays).T
    weights = {None: 1, "rows": np.bincount(places, arrays[-1]), "ids": units % IDS}[weight]
    return (np.nansum(values * weights, -1) / np.sum(~np.isnan(values) * weights, -1)).T


def _case(metric, oracle, shared=None, **options):
    name = "-".join([metric.__name__, *(f"{key}={value}" for key, value in options.items())])
    return Case(name, functools.partial(metric, **(shared or {}), **options), oracle)


def _oracle(metric):
    return getattr(oracles, metric.__name__.removeprefix("binned_"))


def _classification(kind, shared, *, decide, probabilities=None, truth=np.asarray, threshold=None):
    """`decide`, `probabilities` and `truth` turn the data into what the oracles take."""
    classes = {"binary": 2, "multiclass": CLASSES, "multilabel": COLUMNS}[kind]
    default = "binary" if kind == "binary" else "macro"
    averages = ["micro", "weighted", None, *(["samples"] if kind == "multilabel" else [])]

    def case(metric, read, given=None, per_label=False, **options):
        oracle = _oracle(metric)
        oracle = oracles.over_labels(oracle) if per_label and kind == "multilabel" else oracle
        passed = (given or {}) | {k: v for k, v in options.items() if k != "threshold"}
        plain = _case(metric, functools.partial(oracle, **passed), shared, **options)
        return replace(plain, read=lambda y, x: (truth(y), read(x)))

    counted = {"classes": classes, "average": default}
    yield case(jm.accuracy, decide)
    for metric in (jm.balanced_accuracy, jm.mcc, jm.cohen_kappa):
        yield case(metric, decide, per_label=True)
    yield case(jm.confusion_matrix, decide, {"classes": classes})
    for metric in (jm.precision, jm.recall, jm.specificity, jm.f1):
        yield case(metric, decide, counted)
        for average in averages + (["macro"] if kind == "binary" else []):
            yield case(metric, decide, counted, average=average)
    for metric, options in ((jm.npv, {}), (jm.jaccard, {}), (jm.fbeta, {"beta": 2})):
        yield case(metric, decide, counted, **options)
        yield case(metric, decide, counted, average="weighted", **options)
    yield case(jm.cohen_kappa, decide, per_label=True, weights="quadratic")
    yield case(jm.confusion_matrix, decide, {"classes": classes}, normalize="true")
    for zero_division in (1.0, np.nan):
        yield case(jm.precision, decide, counted, zero_division=zero_division)
    yield case(jm.mcc, decide, per_label=True, zero_division=1.0)
    if threshold is not None:
        yield case(jm.f1, threshold, counted, threshold=0.25)
    if probabilities is None:
        return
    yield case(jm.perplexity, probabilities)
    for k in [] if kind == "multilabel" else (2, 1):
        yield case(jm.top_k_accuracy, probabilities, k=k)
    for metric in (jm.auroc, jm.average_precision, jm.binned_auroc):
        yield case(metric, probabilities, {"average": "macro"})
        for average in [] if kind == "binary" else averages:
            if not (metric is jm.binned_auroc and average == "samples"):
                yield case(metric, probabilities, average=average)
    for metric in [] if kind == "binary" else (jm.auroc, jm.average_precision):
        yield case(metric, probabilities, {"average": "macro"}, skip_undefined=True)
    for metric in (jm.log_loss, jm.brier, jm.calibration_error):
        yield case(metric, probabilities, per_label=True)
    yield case(jm.calibration_error, probabilities, per_label=True, n_bins=4)


def _with_oracle(metric, shared=None, **options):
    return _case(metric, functools.partial(_oracle(metric), **options), shared, **options)


def _soft(shared, probabilities=np.asarray, averaged=lambda oracle: oracle):
    for metric, oracle in ((jm.log_loss, oracles.soft_log_loss), (jm.brier, oracles.soft_brier)):
        case = _case(metric, averaged(oracle), shared, soft_labels=True)
        yield replace(case, read=lambda y, x: (y, probabilities(x)))


def _curves():
    targets = 0.0, 0.5, 0.9, 1.0
    yield _with_oracle(jm.recall_at_specificity, specificity=targets)
    yield _with_oracle(jm.specificity_at_recall, recall=0.75)
    yield _with_oracle(jm.precision_at_recall, recall=targets)
    yield _with_oracle(jm.recall_at_precision, precision=targets)
    yield _with_oracle(jm.choose_threshold)
    yield _with_oracle(jm.choose_threshold, specificity=targets)
    yield _with_oracle(jm.choose_threshold, recall=0.75)
    yield _with_oracle(jm.choose_threshold, precision=0.7)
    yield _with_oracle(jm.calibration_error, bin_edges=(0, 0.125, 0.3, 1))
    yield _with_oracle(jm.enrichment_factor, fraction=0.3)
    yield _with_oracle(jm.auroc, max_fpr=0.3)
    yield _with_oracle(jm.calibration_curve, n_bins=4)


def _class_curves():
    yield _with_oracle(jm.recall_at_specificity, specificity=(0.5, 0.8), average="weighted")
    yield _with_oracle(jm.precision_at_recall, recall=0.5, average=None)
    yield _with_oracle(jm.recall_at_precision, precision=0.5, average=None)
    for average in ("macro", "weighted"):
        oracle = functools.partial(oracles.one_vs_one, average=average)
        yield _case(jm.auroc, oracle, multi_class="ovo", average=average)


def _robust(**options):
    for metric in (jm.kendall, jm.mape, jm.median_absolute_error):
        yield _with_oracle(metric, **options)


def _retrieval():
    for metric in (jm.ndcg, jm.precision_at_k, jm.recall_at_k, jm.average_precision_at_k):
        yield _with_oracle(metric, k=3)
    yield _with_oracle(jm.hit_rate_at_k, k=2)
    yield _with_oracle(jm.ndcg, k=4, gain="exponential", ties="average")
    yield _with_oracle(jm.ndcg)
    yield _with_oracle(jm.mrr)
    yield _with_oracle(jm.mrr, k=2)


def _regression(*multioutputs):
    for metric in (jm.mse, jm.rmse, jm.mae, jm.r2, jm.pearson, jm.spearman):
        yield _case(metric, _oracle(metric))
        for multioutput in multioutputs:
            if multioutput != "variance_weighted" or metric is jm.r2:
                oracle = functools.partial(_oracle(metric), multioutput=multioutput)
                yield _case(metric, oracle, multioutput=multioutput)


def _over_positions(cases, **options):
    """The same metrics of data with an axis of positions, each of which has its row's weight."""

    def flattened(oracle, *arrays):
        *data, w = arrays
        return oracle(*(np.concatenate(x) for x in data), np.repeat(w, POSITIONS))

    for case in cases:
        function = functools.partial(case.function, **options)
        yield Case(case.name, function, functools.partial(flattened, case.oracle))


def _with_positions(make):
    return lambda rng, rows: [
        x.reshape(rows, POSITIONS, *x.shape[1:]) for x in make(rng, rows * POSITIONS)
    ]


def _own():
    yield _case(WAPE, lambda y, p, w: oracles.mae(y, p, w) / (w @ abs(y) / w.sum() or np.nan))
    yield _case(
        jm.derive("gap", lambda a, b: a - b, jm.rmse, jm.mae),
        lambda *data: oracles.rmse(*data) - oracles.mae(*data),
    )


def _named():
    yield _case(jm.on(jm.r2, "second", "first"), lambda y, p, w: oracles.r2(p, y, w))
    yield _case(jm.on(jm.mean, "second"), lambda y, p, w: oracles.mean(p, w))
    yield _case(jm.on(jm.spearman, "first", "second"), oracles.spearman)


def _to_split():
    """Sums, ranks and a metric of the caller's. In a slice or a unit, 0 / 0 is undefined."""
    f1 = functools.partial(oracles.f1, classes=2, average="binary", zero_division=np.nan)
    wape, _ = _own()
    cases = (
        _case(jm.f1, lambda y, p, w: f1(y, 1 * (p > 0.5), w)),
        _case(jm.auroc, oracles.auroc),
        wape,
    )
    return Task("split", lambda *size: [x.astype(float) for x in _probabilities(*size)], cases)


def _logits(rng, rows, *columns):
    y = (rng.random((rows, *columns)) < 0.4).astype(int)
    return y, np.round(4 * (rng.normal(size=y.shape) + 1.5 * y - 0.75)) / 4


def _probabilities(rng, rows, *columns):
    y, logits = _logits(rng, rows, *columns)
    return y, np.clip(np.round(32 * special.expit(logits)), 1, 31) / 32


def _pair(rng, rows):
    y, p = _probabilities(rng, rows)
    return y, np.stack([1 - p, p], axis=1)


def _pair_logits(rng, rows):
    y, logits = _logits(rng, rows)
    offset = rng.integers(-3, 4, rows)
    return y, np.stack([offset, offset + logits], axis=1)


def _coded(rng, rows):
    y, logits = _logits(rng, rows)
    return np.where(y, 2, 7), logits


def _binary_labels(rng, rows):
    y, logits = _logits(rng, rows)
    return y, (logits > 0).astype(int)


def _class_probabilities(rng, rows):
    y = rng.integers(CLASSES, size=rows)
    leaning = rng.dirichlet(np.ones(CLASSES), rows) * 0.8 + 0.2 * np.eye(CLASSES)[y]
    return y, (1 + rng.multinomial(32 - CLASSES, leaning)) / 32


def _class_logits(rng, rows):
    """Whole rows repeat: other ties between softmaxes would be down to rounding."""
    pool = rng.normal(size=(max(rows // 2, 1), CLASSES))
    logits = pool[rng.integers(len(pool), size=rows)]
    return (logits + rng.gumbel(size=logits.shape)).argmax(axis=1), logits


def _mixed_classes(rng, rows):
    """As mixup leaves them: each row is a mix of two classes, or all of one."""
    y, logits = _class_logits(rng, rows)
    share, one_hot = rng.integers(4, 9, (rows, 1)) / 8, np.eye(CLASSES)
    return share * one_hot[y] + (1 - share) * one_hot[rng.permutation(y)], logits


def _smoothed_labels(rng, rows):
    y, p = _probabilities(rng, rows, COLUMNS)
    return abs(y - rng.integers(4, size=y.shape) / 8), p


def _survival(rng, rows):
    risk = np.round(2 * rng.normal(size=rows)) / 2
    time = np.ceil(4 * rng.exponential(np.exp(-risk)))
    return time, (rng.random(rows) < 0.6).astype(int), risk


def _class_labels(rng, rows):
    """The last class never occurs."""
    y = rng.integers(CLASSES - 1, size=rows)
    return y, np.where(rng.random(rows) < 0.5, y, rng.integers(CLASSES - 1, size=rows))


def _real(rng, rows, *columns):
    y = np.round(8 * rng.normal(size=(rows, *columns))) / 4 + 3
    return y, y + np.round(4 * rng.normal(size=y.shape)) / 4


def _queries(rng, rows):
    relevance = rng.integers(1, 4, (rows, CANDIDATES)) * (rng.random((rows, CANDIDATES)) < 0.3)
    return relevance, np.round(2 * rng.normal(size=relevance.shape) + relevance) / 2


def _attempts(rng, rows):
    return ((rng.random((rows, CANDIDATES)) < rng.random((rows, 1))).astype(int),)


def _above(threshold, score=np.asarray):
    return lambda x: (score(x) > threshold).astype(int)


def _argmax(x):
    return x.argmax(axis=1)


def _second(x):
    return x[:, 1]


def _gap(x):
    return x[:, 1] - x[:, 0]


_OF_PROBABILITIES = {"decide": _above(0.5), "probabilities": np.asarray, "threshold": _above(0.25)}
_OF_LOGITS = {"decide": _above(0), "probabilities": special.expit, "threshold": _above(0.25)}
_LOCATION = [
    _case(metric, _oracle(metric))
    for metric in (jm.mean, jm.interquartile_mean, jm.std, jm.total, jm.maximum, jm.minimum)
]
_LOCATION += [_case(jm.mean, oracles.mean, bounds=(-50, 50), higher_is_better=False)]
_LOCATION += [_with_oracle(jm.quantile, q=q) for q in ((0.9, 0, 0.5, 0.3, 1), 0.75)]
_LOGITS = {"from_logits": True}
_OF_TOKENS = [
    case
    for case in _classification(
        "multiclass", _LOGITS, decide=_argmax, probabilities=lambda x: special.softmax(x, 1)
    )
    if case.name in ("accuracy", "f1", "perplexity", "top_k_accuracy-k=2", "auroc")
]

_TASKS = {
    "binary": (_probabilities, _classification("binary", {}, **_OF_PROBABILITIES)),
    "binary_logits": (
        _coded,
        _classification(
            "binary", _LOGITS | {"pos_label": 2}, truth=lambda y: 1 * (y == 2), **_OF_LOGITS
        ),
    ),
    "binary_labels": (_binary_labels, _classification("binary", {}, decide=np.asarray)),
    "pair": (
        _pair,
        _classification(
            "binary", {}, decide=_argmax, probabilities=_second, threshold=_above(0.25, _second)
        ),
    ),
    "pair_logits": (
        _pair_logits,
        _classification(
            "binary",
            _LOGITS,
            decide=_argmax,
            probabilities=lambda x: special.expit(_gap(x)),
            threshold=_above(0.25, _gap),
        ),
    ),
    "multiclass": (
        _class_probabilities,
        _classification("multiclass", {}, decide=_argmax, probabilities=np.asarray),
    ),
    "multiclass_logits": (
        _class_logits,
        _classification(
            "multiclass", _LOGITS, decide=_argmax, probabilities=lambda x: special.softmax(x, 1)
        ),
    ),
    "multiclass_labels": (
        _class_labels,
        _classification("multiclass", {"num_classes": CLASSES}, decide=np.asarray),
    ),
    "multilabel": (
        lambda rng, rows: _probabilities(rng, rows, COLUMNS),
        _classification("multilabel", {"multilabel": True}, **_OF_PROBABILITIES),
    ),
    "soft_classes": (_mixed_classes, _soft(_LOGITS, lambda x: special.softmax(x, 1))),
    "soft_labels": (_smoothed_labels, _soft({"multilabel": True}, averaged=oracles.over_labels)),
    "survival": (_survival, [_with_oracle(jm.concordance_index)]),
    "curves": (_probabilities, _curves()),
    "class_curves": (_class_probabilities, _class_curves()),
    "regression": (_real, _regression("raw_values")),
    "multioutput": (
        lambda rng, rows: _real(rng, rows, COLUMNS),
        _regression("raw_values", "variance_weighted", (1.0, 0.0, 3.0)),
    ),
    "robust": (_real, _robust()),
    "robust_columns": (
        lambda rng, rows: _real(rng, rows, COLUMNS),
        _robust(multioutput="raw_values"),
    ),
    "retrieval": (_queries, _retrieval()),
    "attempts": (_attempts, [_with_oracle(jm.pass_at_k, k=3)]),
    "values": (lambda rng, rows: _real(rng, rows)[:1], _LOCATION),
    "value_columns": (lambda rng, rows: _real(rng, rows, COLUMNS)[:1], _LOCATION),
    "own": (_real, _own()),
    "named": (_real, _named()),
    "tokens": (_with_positions(_class_logits), _over_positions(_OF_TOKENS)),
    "pixels": (_with_positions(_real), _over_positions(_regression(), pooled=True)),
}

TASKS = {name: Task(name, make, tuple(cases)) for name, (make, cases) in _TASKS.items()}
TASKS["slices"] = replace(_to_split().per_slice(), name="slices")
_WEIGHTED = tuple(
    replace(case, name=f"{case.name}-weight={weight}")
    for weight in ("rows", "ids")
    for case in _to_split().where(lambda case: case.metric is jm.f1).over_units(weight).cases
)
_UNITS = _to_split().over_units()
TASKS["units"] = replace(_UNITS, name="units", cases=_UNITS.cases + _WEIGHTED)
CASES = [(task, case) for task in TASKS.values() for case in task.cases]
