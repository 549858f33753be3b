"""The same jobs, done by jaxmetrics and by each peer.

A contestant takes the numbers of rows and replicates, does its imports, makes its data, and
returns the work to time. Importing here, not at the top, keeps each process to one library.
"""

import runpy
from collections.abc import Callable
from importlib import metadata
from typing import NamedTuple

import numpy as np


class Answer(NamedTuple):
    estimates: dict[str, float]
    intervals: dict[str, tuple[float, float]]  # 95%, by percentiles unless stated.


Work = Callable[[], Answer]


def classification(rows: int, seed: int = 0) -> tuple[np.ndarray, np.ndarray]:
    """30% positives, and probabilities with an AUROC near 0.85. The seed varies only the latter."""
    truth = (np.random.default_rng(0).random(rows) < 0.3).astype(np.int64)
    logits = np.random.default_rng([1, seed]).normal(1.5 * truth - 1)
    return truth, 1 / (1 + np.exp(-logits))


def regression(rows: int) -> tuple[np.ndarray, np.ndarray]:
    truth, error = np.random.default_rng(0).normal(size=(2, rows))
    return truth, truth + 0.5 * error


def survival(rows: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Times in whole days, of which about half are censored, and risks with an index near 0.75."""
    rng = np.random.default_rng(0)
    risk = rng.normal(size=rows)
    failure, censoring = np.ceil(365 * rng.exponential([np.exp(-risk), np.ones(rows)]))
    return np.minimum(failure, censoring), failure <= censoring, risk


def _data_for(metric: str, rows: int) -> tuple[np.ndarray, ...]:
    if metric == "concordance_index":
        return survival(rows)
    if metric in ("r2", "spearman", "mse", "defined_mse"):
        return regression(rows)
    truth, probability = classification(rows)
    return truth, probability > 0.5 if metric == "mcc" else probability


def _data_sets(count: int) -> list[tuple[np.ndarray, np.ndarray]]:
    return [classification(100 + 4 * i, seed=i) for i in range(count)]


def _answer(metric, estimate, low, high) -> Answer:
    return Answer({metric: float(estimate)}, {metric: (float(low), float(high))})


def _report_answer(report, keys) -> Answer:
    return Answer(
        {}, {k: (float(report[k]["ci_lower"]), float(report[k]["ci_upper"])) for k in keys}
    )


def _numbered(reports) -> Answer:
    return Answer(
        {f"{k} {i}": v for i, report in enumerate(reports) for k, v in report.items()}, {}
    )


def jaxmetrics_bootstrap(rows, replicates, metric, units=None, **options) -> Work:
    import jaxmetrics as jm

    data = _data_for(metric, rows)
    options = {"n_resamples": replicates, "method": "percentile"} | options
    if metric == "defined_mse":
        metric, function = "mse", jm.define_metric("mse", lambda y, p: (y - p) ** 2)
    else:
        function = getattr(jm, metric)
    if units == "strata":
        options["strata"] = data[0]
    if units == "groups":
        options["groups"] = np.random.default_rng(2).integers(rows // 10, size=rows)

    def work():
        result = jm.bootstrap(0, function, *data, **options)
        return _answer(metric, result.estimate, result.low, result.high)

    return work


def jaxmetrics_mean(rows, replicates, by_map=False) -> Work:
    import jax.numpy as jnp

    import jaxmetrics as jm

    x = jnp.asarray(regression(rows)[0])

    def work():
        if by_map:
            draws = jm.resamples(0, rows, n_resamples=replicates)
            means = draws.map(lambda counts, key: jnp.average(x, weights=counts))
            result = jm.Interval.from_replicates(x.mean(), means)
        else:
            result = jm.bootstrap(0, jm.mean, x, n_resamples=replicates, method="percentile")
        return _answer("mean", result.estimate, result.low, result.high)

    return work


def _printed(result, scores) -> Answer:
    """Printing is part of the work, since a script would do it."""
    str(result)
    return Answer({name: float(x.estimate) for name, x in scores.items()}, {})


def jaxmetrics_few_metrics(rows, replicates, task) -> Work:
    import jaxmetrics as jm

    data, metrics = {
        "classification": (classification(rows), [jm.auroc, jm.f1, jm.mcc, jm.log_loss]),
        "regression": (regression(rows), [jm.r2, jm.mae, jm.spearman]),
    }[task]

    def work():
        result = jm.bootstrap(0, metrics, *data, n_resamples=replicates)
        return _printed(result, result)

    return work


def jaxmetrics_printed_compare(rows, replicates) -> Work:
    import jaxmetrics as jm

    metrics = [jm.auroc, jm.average_precision, jm.f1]
    truth = classification(rows)[0]
    predictions = {model: classification(rows, seed)[1] for seed, model in enumerate("abc")}

    def work():
        board = jm.compare(0, metrics, truth, predictions, n_resamples=replicates)
        return _printed(board, board.scores["a"])

    return work


def jaxmetrics_compare(rows, replicates, models) -> Work:
    import jax

    import jaxmetrics as jm

    truth = classification(rows)[0]
    predictions = {f"model {i}": classification(rows, seed=i)[1] for i in range(models)}

    def work():
        board = jm.compare(
            0, [jm.auroc], truth, predictions, n_resamples=replicates, method="percentile"
        )
        first = jax.block_until_ready(board.scores)["model 0"]["auroc"]
        return _answer("auroc", first.estimate, first.low, first.high)

    return work


def jaxmetrics_bootstrap_evaluate(rows, replicates) -> Work:
    import jaxmetrics as jm

    truth, probability = classification(rows)

    def work():
        report = jm.bootstrap_evaluate(probability, truth, "class", replicates)
        return _report_answer(report, report)

    return work


def jaxmetrics_auroc(rows, _) -> Work:
    import jax

    import jaxmetrics as jm

    data = jax.block_until_ready(jax.device_put(classification(rows)))
    return lambda: Answer({"auroc": float(jm.auroc(*data))}, {})


def jaxmetrics_call(rows, _, metric) -> Work:
    import jaxmetrics as jm

    function, data = getattr(jm, metric), _data_for("mcc", rows)
    return lambda: Answer({metric: float(function(*data))}, {})


def sklearn_call(rows, _, metric) -> Work:
    from sklearn import metrics

    function = {"f1": metrics.f1_score, "mcc": metrics.matthews_corrcoef}[metric]
    data = _data_for("mcc", rows)
    return lambda: Answer({metric: function(*data)}, {})


def jaxmetrics_evaluate(count, _) -> Work:
    import jaxmetrics as jm

    data_sets = _data_sets(count)
    return lambda: _numbered(jm.evaluate(p, truth, "class") for truth, p in data_sets)


def gather_and_sort(rows, replicates) -> Work:
    """The obvious AUROC bootstrap in JAX. It ignores ties, which can only make it faster."""
    import jax
    import jax.numpy as jnp

    def auroc(truth, score):
        positive = jax.lax.sort((score, truth), num_keys=1)[1].astype(float)
        below = jnp.cumsum(1 - positive)
        return jnp.sum(positive * below) / (positive.sum() * below[-1])

    @jax.jit
    def bootstrap(truth, score):
        def replicate(key):
            drawn = jax.random.randint(key, (rows,), 0, rows)
            return auroc(truth[drawn], score[drawn])

        keys = jax.random.split(jax.random.key(0), replicates)
        values = jax.lax.map(replicate, keys, batch_size=min(replicates, max(1, 2**26 // rows)))
        return auroc(truth, score), *jnp.percentile(values, jnp.array([2.5, 97.5]))

    data = classification(rows)
    return lambda: _answer("auroc", *bootstrap(*data))


def rapidstats_bootstrap(rows, replicates, metric, sampling="multinomial") -> Work:
    import rapidstats

    data = _data_for(metric, rows)
    bootstrap = rapidstats.Bootstrap(replicates, sampling_method=sampling, seed=0)
    run = {
        "auroc": bootstrap.roc_auc,
        "r2": bootstrap.r2,
        "mcc": lambda *data: bootstrap.confusion_matrix(*data).mcc,
    }[metric]

    def work():
        low, estimate, high = run(*data)
        return _answer(metric, estimate, low, high)

    return work


def scipy_bootstrap(rows, replicates, metric) -> Work:
    from scipy import stats
    from sklearn.metrics import roc_auc_score

    def spearman(x, y, axis=-1):
        ranks = stats.rankdata(x, axis=axis), stats.rankdata(y, axis=axis)
        return stats.pearsonr(*ranks, axis=axis).statistic

    data = _data_for(metric, rows)
    # SciPy vectorises a statistic that has an `axis` parameter.
    statistic = {"auroc": roc_auc_score, "spearman": spearman}[metric]

    def work():
        result = stats.bootstrap(
            data,
            statistic,
            paired=True,
            n_resamples=replicates,
            batch=max(1, 1_000_000 // rows),
            method="percentile",
            rng=0,
        )
        return _answer(metric, statistic(*data), *result.confidence_interval)

    return work


def _sklearn_scorer(only_auroc: bool = False) -> Callable[..., dict[str, float]]:
    from sklearn import metrics

    def auroc(truth, probability):
        return {"auroc": metrics.roc_auc_score(truth, probability)}

    def report(truth, probability):
        called = probability > 0.5
        counts = metrics.confusion_matrix(truth, called).ravel()
        return {
            "mcc": metrics.matthews_corrcoef(truth, called),
            "acc": metrics.accuracy_score(truth, called),
            "f1": metrics.f1_score(truth, called),
            "f1_weighted": metrics.f1_score(truth, called, average="weighted"),
            "precision": metrics.precision_score(truth, called),
            "recall": metrics.recall_score(truth, called),
            "log_loss": metrics.log_loss(truth, probability),
            **auroc(truth, probability),
            **dict(zip(("tn", "fp", "fn", "tp"), counts, strict=True)),
        }

    return auroc if only_auroc else report


def sklearn_loop(rows, replicates, only_auroc=False) -> Work:
    score = _sklearn_scorer(only_auroc)
    truth, probability = classification(rows)

    def work():
        rng = np.random.default_rng(0)
        draws = (rng.integers(rows, size=rows) for _ in range(replicates))
        scores = [score(truth[drawn], probability[drawn]) for drawn in draws]
        ends = {k: tuple(np.percentile([s[k] for s in scores], [2.5, 97.5])) for k in scores[0]}
        return Answer({}, ends)

    return work


def concordance_loop(rows, replicates, library) -> Work:
    if library == "lifelines":
        from lifelines.utils import concordance_index

        def index(time, event, risk):
            return concordance_index(time, -risk, event)
    else:
        from sksurv.metrics import concordance_index_censored

        def index(time, event, risk):
            return concordance_index_censored(event, time, risk)[0]

    data = survival(rows)
    estimate = index(*data)

    def work():
        rng = np.random.default_rng(0)
        draws = (rng.integers(rows, size=rows) for _ in range(replicates))
        scores = [index(*(x[drawn] for x in data)) for drawn in draws]
        return _answer("concordance_index", estimate, *np.percentile(scores, [2.5, 97.5]))

    return work


def sklearn_auroc(rows, _) -> Work:
    score, data = _sklearn_scorer(only_auroc=True), classification(rows)
    return lambda: Answer(score(*data), {})


def sklearn_evaluate(count, _) -> Work:
    score, data_sets = _sklearn_scorer(), _data_sets(count)
    return lambda: _numbered(score(*data) for data in data_sets)


def autopeptideml_bootstrap_evaluate(rows, replicates) -> Work:
    # Importing the package would need its heavy dependencies; this file needs none of them.
    path = metadata.distribution("autopeptideml").locate_file("autopeptideml/train/metrics.py")
    bootstrap_evaluate = runpy.run_path(str(path))["bootstrap_evaluate"]
    truth, probability = classification(rows)

    def work():
        np.random.seed(0)
        report = bootstrap_evaluate(probability, truth, "class", replicates)
        # On the other keys its code departs from its documentation: see docs/migration.md.
        return _report_answer(report, ("mcc", "acc", "f1", "tp", "tn", "fp", "fn"))

    return work
