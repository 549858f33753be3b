"""Float64 references: scikit-learn and SciPy where they have the metric, else its definition.

Each takes clean arrays and positive weights `w`. Binary labels are 0/1 and scores probabilities.
"""

import contextlib
import functools
import itertools
import math
import warnings

import numpy as np
import pytrec_eval
import sklearn
from scipy import stats
from sklearn import metrics as sk


@contextlib.contextmanager
def quietly():
    """Without warnings of undefined values, and without scikit-learn's slow checks."""
    quickly = sklearn.config_context(assume_finite=True, skip_parameter_validation=True)
    with warnings.catch_warnings(action="ignore"), quickly:
        yield


def per_column(oracle):
    """One value for each column of the data."""
    return lambda *args, **options: np.array(
        [
            oracle(*columns, args[-1], **options)
            for columns in zip(*(x.reshape(len(x), -1).T for x in args[:-1]), strict=True)
        ]
    )


def over_labels(oracle):
    return lambda *args, **options: per_column(oracle)(*args, **options).mean()


def _constant(x):
    return np.all(x == x[0])


def accuracy(y, decided, w):
    return sk.accuracy_score(y, decided, sample_weight=w)


def balanced_accuracy(y, decided, w):
    return sk.balanced_accuracy_score(y, decided, sample_weight=w)


def _averaged(score):
    def oracle(y, decided, w, *, classes, average, zero_division=0.0, **more):
        labels = range(classes) if average is None else None
        options = {"average": average, "zero_division": zero_division, "labels": labels}
        return score(y, decided, sample_weight=w, **options, **more)

    return oracle


precision, recall, f1 = map(_averaged, (sk.precision_score, sk.recall_score, sk.f1_score))
fbeta, jaccard = map(_averaged, (sk.fbeta_score, sk.jaccard_score))


def specificity(y, decided, w, *, classes, average, zero_division=0.0):
    """The recall of "not this class"."""
    if average == "binary":
        return recall(
            1 - y, 1 - decided, w, classes=2, average=average, zero_division=zero_division
        )
    present = slice(None)
    if y.ndim == 1:
        present = present if average is None else np.union1d(y, decided)
        y, decided = np.eye(classes, dtype=int)[y], np.eye(classes, dtype=int)[decided]
    # Micro averages pool every class, whether or not it occurs.
    pooled = average if average in ("micro", "samples") else None
    values = recall(
        1 - y, 1 - decided, w, classes=classes, average=pooled, zero_division=zero_division
    )
    if average not in ("macro", "weighted"):
        return values
    values, support = values[present], (w @ y)[present]
    values, support = values[~np.isnan(values)], support[~np.isnan(values)]
    if not len(values):
        return np.nan
    return np.average(values, weights=support if average == "weighted" and support.any() else None)


def npv(y, decided, w, *, classes, average, zero_division=0.0):
    """Specificity with the two sides exchanged, but weighted by the truth's support."""
    if average != "weighted":
        options = {"classes": classes, "average": average, "zero_division": zero_division}
        return specificity(decided, y, w, **options)
    values = specificity(decided, y, w, classes=classes, average=None)
    support = w @ (np.eye(classes)[y] if y.ndim == 1 else y)
    return np.average(values, weights=support if support.any() else None)


def top_k_accuracy(y, p, w, *, k):
    """scikit-learn gives a tie to the higher index, so the classes are reversed for it."""
    p = np.stack([1 - p, p], axis=1) if p.ndim == 1 else p
    if p.shape[1] == 2:
        return accuracy(y, p.argmax(axis=1), w) if k == 1 else 1.0
    last = p.shape[1] - 1
    return sk.top_k_accuracy_score(
        last - y, p[:, ::-1], k=k, sample_weight=w, labels=range(last + 1)
    )


def mcc(y, decided, w, *, zero_division=0.0):
    if _constant(y) or _constant(decided):
        return zero_division
    return sk.matthews_corrcoef(y, decided, sample_weight=w)


def cohen_kappa(y, decided, w, *, zero_division=0.0, weights=None):
    if _constant(np.concatenate([y, decided])):
        return zero_division
    labels = range(max(*y, *decided) + 1)
    return sk.cohen_kappa_score(y, decided, sample_weight=w, weights=weights, labels=labels)


def confusion_matrix(y, decided, w, *, classes, normalize=None, zero_division=0.0):
    if y.ndim == 2:
        return per_column(confusion_matrix)(y, decided, w, classes=2, normalize=normalize)
    options = {"labels": range(classes), "normalize": normalize}
    matrix = sk.confusion_matrix(y, decided, sample_weight=w, **options)
    return np.where((normalize == "true") & ~matrix.any(1, keepdims=True), zero_division, matrix)


def _ranked(of_column):
    def oracle(y, scores, w, *, average=None, skip_undefined=False, **options):
        binary = functools.partial(of_column, **options)
        if scores.ndim == 1:
            return np.nan if skip_undefined and _constant(y) else binary(y, scores, w)
        y = np.eye(scores.shape[1], dtype=int)[y] if y.ndim == 1 else y
        if average == "micro":
            return binary(y.ravel(), scores.ravel(), np.repeat(w, y.shape[1]))
        if average == "samples":
            return np.average(per_column(binary)(y.T, scores.T, None), weights=w)
        if skip_undefined:  # As OGB's evaluator does.
            both = y.any(axis=0) & ~y.all(axis=0)
            if not both.any():
                return np.nan
            y, scores = y[:, both], scores[:, both]
        values, support = per_column(binary)(y, scores, w), w @ y
        if average == "weighted":
            used = support > 0
            return np.average(values[used], 0, support[used]) if used.any() else values[0] * np.nan
        return values if average is None else values.mean(axis=0)

    return oracle


@_ranked
def auroc(y, scores, w, max_fpr=None):
    return np.nan if _constant(y) else sk.roc_auc_score(y, scores, sample_weight=w, max_fpr=max_fpr)


def one_vs_one(y, scores, w, *, average):
    """scikit-learn takes no weights here, so its binary areas are put together as it does."""
    areas, weights = [], []
    for a, b in itertools.permutations(np.unique(y), 2):
        pair = (y == a) | (y == b)
        areas.append(auroc(y[pair] == a, scores[pair, a], w[pair]))
        weights.append(w[pair].sum() if average == "weighted" else 1)
    return np.average(areas, weights=weights) if areas else np.nan


@_ranked
def average_precision(y, scores, w):
    return sk.average_precision_score(y, scores, sample_weight=w) if y.any() else np.nan


def _best(values, reached, targets):
    return np.vectorize(lambda x: values[reached >= x - 1e-12].max())(targets)


@_ranked
def recall_at_specificity(y, scores, w, *, specificity):
    if _constant(y):
        return np.full(np.shape(specificity), np.nan)
    fpr, tpr, _ = sk.roc_curve(y, scores, sample_weight=w, drop_intermediate=False)
    return _best(tpr, 1 - fpr, specificity)


@_ranked
def specificity_at_recall(y, scores, w, *, recall):
    if _constant(y):
        return np.full(np.shape(recall), np.nan)
    fpr, tpr, _ = sk.roc_curve(y, scores, sample_weight=w, drop_intermediate=False)
    return _best(1 - fpr, tpr, recall)


@_ranked
def precision_at_recall(y, scores, w, *, recall):
    """Without scikit-learn's last point, which stands for no threshold."""
    if not y.any():
        return np.full(np.shape(recall), np.nan)
    precisions, recalls, _ = sk.precision_recall_curve(y, scores, sample_weight=w)
    return _best(precisions[:-1], recalls[:-1], recall)


@_ranked
def recall_at_precision(y, scores, w, *, precision):
    if not y.any():
        return np.full(np.shape(precision), np.nan)
    precisions, recalls, _ = sk.precision_recall_curve(y, scores, sample_weight=w)
    return _best(recalls, precisions, precision)


def choose_threshold(y, scores, w, **target):
    """Half way below the score of scikit-learn's best point. The first point admits no row."""
    if not y.any() or (y.all() and "precision" not in target):
        return np.full(np.shape(*target.values() or [0]), np.nan)
    fpr, recall, admitted = sk.roc_curve(y, scores, sample_weight=w, drop_intermediate=False)
    fpr = np.nan_to_num(fpr)
    hits, false_alarms = recall * (w @ y), fpr * (w @ (1 - y))
    rates = {"specificity": 1 - fpr, "recall": recall}
    rates["precision"] = np.append(1, hits[1:] / (hits + false_alarms)[1:])
    between = (admitted + np.append(admitted[1:], admitted[-1] - 2.0**-20)) / 2
    between[0] = admitted[1]
    if not target:
        return between[np.round(recall - fpr, 12).argmax()]
    ((name, targets),) = target.items()

    def chosen(least):
        reached = np.flatnonzero(rates[name] >= least - 1e-12)
        order = (recall, -fpr) if name == "recall" else (-fpr, recall)  # The last decides first.
        return between[reached[np.lexsort([np.round(x[reached], 12) for x in order])[-1]]]

    return np.vectorize(chosen)(targets)


@_ranked
def enrichment_factor(y, scores, w, *, fraction=0.01):
    """Read off the gains curve, whose straight segments share out a tie."""
    run = np.unique(-scores, return_inverse=True)[1]
    seen, found = (np.cumsum([0, *np.bincount(run, x)]) / x.sum() for x in (w, w * y))
    return np.interp(fraction, seen, found) / fraction


def log_loss(y, p, w):
    return sk.log_loss(y, p, sample_weight=w, labels=range(2 if p.ndim == 1 else p.shape[1]))


def perplexity(y, p, w):
    return np.exp(log_loss(y, p, w) if y.ndim == 1 else over_labels(log_loss)(y, p, w))


def brier(y, p, w):
    if p.ndim == 1:
        return sk.brier_score_loss(y, p, sample_weight=w, pos_label=1)
    return sk.brier_score_loss(y, p, sample_weight=w, labels=range(p.shape[1]))


def soft_log_loss(y, p, w):
    """Each row is one row of every class, weighted by its probability."""
    y = np.stack([1 - y, y], axis=1) if y.ndim == 1 else y
    rows, classes = np.nonzero(y)
    return log_loss(classes, p[rows], w[rows] * y[rows, classes])


def soft_brier(y, p, w):
    return mse(y, p, w) * (1 if y.ndim == 1 or y.shape[1] == 2 else y.shape[1])


def calibration_error(y, p, w, *, n_bins=15, bin_edges=None):
    if p.ndim == 2:
        y, p = y == p.argmax(axis=1), p.max(axis=1)
    bins = np.searchsorted(bin_edges[1:-1] if bin_edges else np.arange(1, n_bins) / n_bins, p)
    return np.abs(np.bincount(bins, w * (y - p))).sum() / w.sum()


def calibration_curve(y, p, w, *, n_bins=10):
    if p.ndim == 2:
        y, p = y == p.argmax(axis=1), p.max(axis=1)
    bins = np.searchsorted(np.arange(1, n_bins) / n_bins, p)
    return [np.bincount(bins, w * x, n_bins) / np.bincount(bins, w, n_bins) for x in (y, p)]


def _over_outputs(of_column):
    def oracle(y, predicted, w, *, multioutput="uniform_average"):
        values = per_column(of_column)(y, predicted, w)
        if multioutput == "raw_values":
            return values
        if multioutput == "uniform_average":
            return values.mean()
        if multioutput == "variance_weighted":
            multioutput = per_column(_variance)(y, w)
        weights = np.asarray(multioutput)
        used = weights > 0
        return np.average(values[used], weights=weights[used]) if used.any() else np.nan

    return oracle


def _variance(x, w):
    return 0.0 if _constant(x) else np.cov(x, aweights=w, ddof=0)


@_over_outputs
def mse(y, predicted, w):
    return sk.mean_squared_error(y, predicted, sample_weight=w)


@_over_outputs
def rmse(y, predicted, w):
    return sk.root_mean_squared_error(y, predicted, sample_weight=w)


@_over_outputs
def mae(y, predicted, w):
    return sk.mean_absolute_error(y, predicted, sample_weight=w)


@_over_outputs
def mape(y, predicted, w):
    return sk.mean_absolute_percentage_error(y, predicted, sample_weight=w)


def _without_rounding(w):
    """Twentieths are made whole, or rounding would decide if a total is exactly half."""
    twentieths = np.round(20 * w)
    if np.allclose(20 * w, twentieths, 1e-12, 0):
        return twentieths
    return w / 2.0 ** np.frexp(w.mean())[1]


@_over_outputs
def median_absolute_error(y, predicted, w):
    return sk.median_absolute_error(y, predicted, sample_weight=_without_rounding(w))


@_over_outputs
def r2(y, predicted, w):
    return np.nan if _constant(y) else sk.r2_score(y, predicted, sample_weight=w)


def _correlation(x, y, w, unweighted, transform):
    if _constant(x) or _constant(y):
        return np.nan
    if _constant(w):
        return unweighted(x, y).statistic
    (xx, xy), (_, yy) = np.cov(transform(x), transform(y), aweights=w, ddof=0)
    return xy / np.sqrt(xx * yy)


@_over_outputs
def pearson(y, predicted, w):
    return _correlation(y, predicted, w, stats.pearsonr, np.asarray)


@_over_outputs
def spearman(y, predicted, w):
    def midranks(x):
        run = np.unique(x, return_inverse=True)[1]
        tied = np.bincount(run, w)
        return (np.cumsum(tied) - tied / 2)[run]

    return _correlation(y, predicted, w, stats.spearmanr, midranks)


@_over_outputs
def kendall(y, predicted, w):
    if _constant(y) or _constant(predicted):
        return np.nan
    if _constant(w):
        return stats.kendalltau(y, predicted).statistic
    return stats.weightedtau(y, predicted, False, w.__getitem__, additive=False).statistic


def concordance_index(time, event, risk, w):
    """Over all pairs, since scikit-survival takes no weights. A test holds this to its value."""
    later = (time[:, None] < time) | ((time[:, None] == time) & (event == 0))
    pairs = np.outer(w * event, w) * later
    right = (risk[:, None] > risk) + (risk[:, None] == risk) / 2
    return (pairs * right).sum() / pairs.sum() if pairs.any() else np.nan


def _by_trec_eval(measure):
    def oracle(relevance, scores, w, *, k=None, present=None):
        """trec_eval breaks a tie by name, and these names put the less relevant first.

        A candidate with a score of -inf is judged, but is not in the run.
        """
        present = np.ones(scores.shape, bool) if present is None else present
        judged, run = {}, {}
        for i, kept in enumerate(present):
            names = [f"{99 - x:02}-{j}" for j, x in enumerate(relevance[i, kept])]
            ranks = stats.rankdata(scores[i, kept])  # It would narrow the scores to float32.
            judged[str(i)] = dict(zip(names, relevance[i, kept].tolist(), strict=True))
            listed = zip(names, ranks.tolist(), scores[i, kept], strict=True)
            run[str(i)] = {name: rank for name, rank, score in listed if score != -np.inf}
        cut = k or scores.shape[1]
        name = measure if measure == "recip_rank" else f"{measure}_{cut}"
        answered = {i: documents for i, documents in run.items() if documents}
        found = pytrec_eval.RelevanceEvaluator(judged, {name}).evaluate(answered)
        # A query with no answer scores 0, as with trec_eval's option -c.
        values = np.array([found[i][name] if i in answered else 0 for i in run])
        return np.average(values * (values >= 1 / cut if name == measure else 1), weights=w)

    return oracle


_ndcg, mrr, precision_at_k, recall_at_k, average_precision_at_k, hit_rate_at_k = map(
    _by_trec_eval, ("ndcg_cut", "recip_rank", "P", "recall", "map_cut", "success")
)


def ndcg(relevance, scores, w, *, gain="linear", ties="worst", **options):
    gains = 2**relevance - 1 if gain == "exponential" else relevance
    if ties == "average":
        if scores.shape[1] == 1:  # scikit-learn refuses a list of one.
            return mean(gains[:, 0] > 0, w)
        return sk.ndcg_score(gains, scores, sample_weight=w, **options)
    return _ndcg(gains, scores, w, **options)


def pass_at_k(passed, w, *, k):
    if min(map(len, passed)) < k:
        return np.nan
    chances = [1 - math.comb(len(x) - sum(x), k) / math.comb(len(x), k) for x in passed]
    return np.average(chances, weights=w)


def mean(x, w):
    return np.average(x, axis=0, weights=w)


def std(x, w):
    return np.sqrt(per_column(_variance)(x, w)).reshape(x.shape[1:])


def total(x, w):
    return w @ x


def maximum(x, w):
    return x.max(axis=0)


def minimum(x, w):
    return x.min(axis=0)


def quantile(x, w, *, q):
    return np.quantile(x, q, axis=0, weights=_without_rounding(w), method="inverted_cdf").T


def interquartile_mean(x, w):
    if x.ndim == 2:
        return per_column(interquartile_mean)(x, w)
    if np.all(w == np.round(w)) and w.sum() < 1e6:
        return stats.trim_mean(np.repeat(x, 4 * w.astype(int)), 0.25)
    order = np.argsort(x)
    quantiles = np.concatenate([[0], np.cumsum(w[order])]) / w.sum()
    return np.average(x[order], weights=np.diff(np.clip(quantiles, 0.25, 0.75)))
