"""The experiment reports against alf-core 0.1.0, on the states that its design task leaves."""

import inspect
import warnings

import numpy as np
import pytest
from sklearn.datasets import load_breast_cancer, load_diabetes
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.preprocessing import scale

import jaxmetrics as jm

with warnings.catch_warnings(action="ignore"):  # beartype's, about alf-core's type hints.
    import alf_core as alf
    from alf_core.tasks import design_task
    from alf_core.utils.metrics import aggregate, regression

FUNCTIONS = ["auc_top_k", "compute_aggregate_metrics", "compute_experiment_summary"]


class Pool(alf.BaseDataset):
    def __init__(self, problem_type, features, labels):
        splits = {"train_ratio": 0.1, "validation_frac": 0, "test_ratio": 0.2}
        super().__init__(
            alf.BaseDatasetConfig(
                name="pool", modality="tabular", seed=0, problem_type=problem_type, **splits
            )
        )
        self.features, self.labels = scale(features), labels

    def load_dataset(self):
        candidates = [alf.Candidate(row, "tabular") for row in self.features]
        return alf.LabelledCandidates(candidates, self.labels)


class LinearModel(alf.BaseModel):
    def featurise(self, inputs):
        return np.array([candidate.data for candidate in inputs])

    def train(self, train_data, val_data=None):
        estimator = Ridge() if self.problem_type == "regression" else LogisticRegression()
        self.fitted = estimator.fit(self.featurise(train_data.candidates), train_data.labels)

    def predict(self, candidate_points):
        predict = getattr(self.fitted, "predict_proba", self.fitted.predict)
        return alf.Predictions(predict(self.featurise(candidate_points)))

    def sample(self, condition=None):
        raise NotImplementedError("Candidates come from the pool.")


class Greedy(alf.AcquisitionFunction):
    def __call__(self, search_candidates, state):
        means = state.surrogate.predict(search_candidates).means
        return alf.LabelledCandidates(search_candidates, means.reshape(len(means), -1)[:, -1])


class Summaries(alf.StateLogger):
    def __init__(self):
        self.logged = []

    def log(self, state, round_name=None):
        pass

    def log_summary(self, metrics, round_name):
        self.logged.append(metrics)


def run_design(problem_type="regression", *, rounds=6, batch=8, relabel=lambda y: y, loggers=()):
    load = load_diabetes if problem_type == "regression" else load_breast_cancer
    features, labels = load(return_X_y=True)
    pool = Pool(problem_type, features, relabel(labels))
    pool.setup()
    task = alf.DesignTask(acq_batch_size=batch, num_acq_rounds=rounds)
    state = task.setup(pool, alf.Surrogate(LinearModel()))
    with warnings.catch_warnings(action="ignore"):  # Of alf-core's other metrics, on small data.
        optimizer = alf.Optimizer(Greedy(), alf.DatasetSearch())
        task.run(state, list(loggers), optimizer, alf.Oracle(pool))
    return state


def outcome(function, *args, **kwargs):
    """The result or the error, and the warnings. Messages are cut to their opening words."""

    def opening(message):
        return str(message).replace(";", "").split()[:4]

    with warnings.catch_warnings(record=True, action="always") as caught:
        try:
            result = function(*args, **kwargs)
        except ValueError as error:
            result = {"ValueError": " ".join(opening(error))}
    return result, [(w.category, opening(w.message), w.filename == __file__) for w in caught]


def agreed(name, *args, tolerance=1e-12, **kwargs):
    ours, our_warnings = outcome(getattr(jm, name), *args, **kwargs)
    theirs, their_warnings = outcome(getattr(aggregate, name), *args, **kwargs)
    assert ours == pytest.approx(theirs, abs=tolerance)
    assert list(map(type, ours.values())) == list(map(type, theirs.values()))
    assert our_warnings == their_warnings
    return ours, our_warnings


@pytest.mark.parametrize("name", FUNCTIONS)
def test_the_parameters_are_the_same(name):
    ours, theirs = (inspect.signature(getattr(module, name)) for module in (jm, aggregate))
    assert list(ours.parameters) == list(theirs.parameters)


@pytest.mark.parametrize("problem_type", ["regression", "binary"])
@pytest.mark.parametrize(("rounds", "batch"), [(6, 8), (3, 2), (2, 40), (1, 8), (0, 8)])
def test_summary_of_a_design_task(problem_type, rounds, batch):
    state = run_design(problem_type, rounds=rounds, batch=batch)
    assert len(state.history) == rounds
    summary, warned = agreed("compute_experiment_summary", state=state)
    assert not warned
    assert 0.5 < summary["auc_top_k"] < 1 if rounds >= 2 else summary == {}


@pytest.mark.parametrize("best", [0, -5])
def test_a_best_label_that_is_not_positive(best):
    state = run_design(relabel=lambda y: y - y.max() + best)
    assert agreed("compute_experiment_summary", state) == ({}, [])


def test_negative_labels_warn():
    _, warned = agreed("compute_experiment_summary", run_design(relabel=lambda y: y - 270))
    assert [words[-1] for _, words, _ in warned] == ["negative"]


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.int64, 1e-12), (np.float32, 1e-6)])
def test_labels_of_other_dtypes(dtype, tolerance):
    state = run_design(relabel=lambda y: y.astype(dtype))
    assert agreed("compute_experiment_summary", state, tolerance=tolerance)[0]


@pytest.mark.parametrize("labels", [[], [np.nan]])
def test_both_refuse_an_empty_or_nan_first_round(labels):
    state = run_design(rounds=2)
    state.history[0].labels = np.array(labels)
    for module in (jm, aggregate):
        with pytest.raises(ValueError, match=r"empty|NaN"):
            module.compute_experiment_summary(state)


def test_the_design_task_logs_the_same_with_our_function_in_place(monkeypatch):
    summaries = Summaries()
    run_design(loggers=[summaries])
    monkeypatch.setattr(design_task, "compute_experiment_summary", jm.compute_experiment_summary)
    run_design(loggers=[summaries])
    theirs, ours = summaries.logged
    assert ours == pytest.approx(theirs, abs=1e-12)


@pytest.mark.parametrize("name", FUNCTIONS[:2])
@pytest.mark.parametrize("best", [1, 0.7, 0.0, -1.0, np.nan])
@pytest.mark.parametrize(
    "values", [[], [0.5], [0.1, 0.4, 0.7], [0, 1], [0, 1.2], [2, 3], [-3, 0.5], [-0.5, 0.2, 1.5]]
)
def test_results_errors_and_warnings_on_a_curve(name, values, best):
    by_position = agreed(name, np.array(values), best)
    assert agreed(name, round_values=np.array(values), best_value=best) == by_position


def test_curves_match_its_metrics_of_one_batch():
    labels = np.array([acquired.labels for acquired in run_design().history])
    top, hits = jm.top_k_mean_curve(labels), jm.hit_rate_curve(labels, labels[0, 0])
    for i in range(len(labels)):
        seen = labels[: i + 1].ravel()
        assert [top[i]] == pytest.approx([*regression.top_k_mean(seen, None, seen).values()])
        theirs = regression.hit_rate(seen, None, seen, labels[0, 0])
        assert [hits[i]] == pytest.approx([*theirs.values()])


@pytest.mark.parametrize(
    ("values", "best", "theirs"),
    [([0.5, np.nan], 1, np.nan), ([0.5, np.inf], 1, 1), ([0.5, 0.5], np.inf, 0)],
)
def test_difference_what_is_not_finite_is_refused(values, best, theirs):
    result, _ = outcome(aggregate.auc_top_k, np.array(values), best)
    assert result == pytest.approx({"auc_top_k": theirs}, nan_ok=True)
    with pytest.raises(ValueError, match="finite"):
        jm.auc_top_k(values, best)
    assert jm.compute_aggregate_metrics(values, best) == {}


def test_difference_rounding_does_not_warn_when_every_label_is_the_best():
    state = run_design(rounds=2, batch=3, relabel=lambda y: np.minimum(y, 100) / 1000)
    for acquired in state.history:
        acquired.labels = np.full(3, 0.1)
    with pytest.warns(UserWarning, match="exceed"):
        aggregate.compute_experiment_summary(state)
    assert jm.compute_experiment_summary(state) == {"auc_top_k": pytest.approx(1, abs=1e-15)}
