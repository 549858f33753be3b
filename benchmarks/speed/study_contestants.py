"""Contestants for whole studies: by slice, by user, and over tasks and runs. See `contestants`."""

import itertools

import numpy as np

from benchmarks.speed.contestants import Answer, Work, classification


def _clicks(rows: int) -> dict[str, np.ndarray]:
    """A tenth as many users as rows. Each has two rows, and the rest go to them by Zipf's law."""
    rng, users = np.random.default_rng(2), rows // 10
    chances = 1 / np.arange(1, users + 1)
    more = rng.choice(users, rows - 2 * users, p=chances / chances.sum())
    user = rng.permutation(np.concatenate([np.arange(users), np.arange(users), more]))
    click, score = classification(rows)
    return {"click": click, "score": score.astype(np.float32), "user": user}


def auroc_by_user(rows, replicates, by_user=True) -> Work:
    """With no replicates, it is one call."""
    import jaxmetrics as jm

    table, metric = _clicks(rows), jm.on(jm.auroc, "click", "score")
    metric = jm.mean_over(metric, "user") if by_user else metric

    def work():
        found = (
            jm.bootstrap(0, metric, table, n_resamples=replicates).estimate
            if replicates
            else metric(table)
        )
        return Answer({"auroc by user" if by_user else "auroc": float(found)}, {})

    return work


def groupby_by_user(rows, _) -> Work:
    import pandas as pd
    from sklearn.metrics import roc_auc_score

    def of_user(own):
        return roc_auc_score(own.click, own.score) if own.click.nunique() == 2 else np.nan

    frame = pd.DataFrame(_clicks(rows))
    return lambda: Answer(
        {"auroc by user": frame.groupby("user")[["click", "score"]].apply(of_user).mean()}, {}
    )


def mean_of_users(rows, replicates) -> Work:
    import jaxmetrics as jm

    values = np.random.default_rng(0).random(rows // 10)
    return lambda: Answer(
        {"mean": float(jm.bootstrap(0, jm.mean, values, n_resamples=replicates).estimate)}, {}
    )


def auroc_in_slices(rows, replicates, slices=None, pairs=False) -> Work:
    import jaxmetrics as jm

    truth, score = classification(rows)
    table = {
        "y": truth,
        "p": score,
        "site": np.random.default_rng(2).integers(slices or 1, size=rows),
    }
    auroc = jm.on(jm.auroc, "y", "p")

    def work():
        if pairs:
            str(jm.subgroups(0, [auroc], table, by="site", n_resamples=replicates))
        else:
            str(
                jm.bootstrap(
                    0, jm.per(auroc, "site") if slices else auroc, table, n_resamples=replicates
                )
            )
        return Answer({}, {})

    return work


def _long_table(kind: str, rows: int):
    """With seeds, tasks of up to `rows` items. An exam has that many 0/1 scores for each model."""
    import pandas as pd

    rng, parts = np.random.default_rng(0), []
    if kind == "seeds":
        sizes, models, runs = np.geomspace(max(rows // 100, 100), rows, 20), 4, 5
    else:
        shares = rng.lognormal(0, 0.7, 57)
        sizes, models, runs = np.maximum(rows * shares / shares.sum(), 10), 8, 1
    for task, size in enumerate(sizes.round().astype(int)):
        truth, hardness = (rng.random(size) < 0.3).astype(np.int64), rng.normal(size=size)
        for model, run in itertools.product(range(models), range(runs)):
            logit = (
                (1 + model / 10 + rng.normal() / 20) * (2 * truth - 1)
                + hardness
                + rng.normal(size=size)
            )
            pred = 1 / (1 + np.exp(-logit)) if kind == "seeds" else ((logit > 0) == truth) * 1.0
            ids = {
                "task": f"task {task:02}",
                "model": f"model {model}",
                "seed": run,
                "id": np.arange(size),
            }
            parts.append(pd.DataFrame(ids | {"y": truth, "pred": pred}))
    return pd.concat(parts, ignore_index=True)


def _suite_answer(names, means) -> Answer:
    """The peers hold the runs fixed, so only the estimates, of the first model, are compared."""
    return Answer(dict(zip(names, map(float, means), strict=True)), {})


_METRICS = {"seeds": ("auroc", "mcc"), "exam": ("mean",)}


def benchmark(rows, replicates, kind, scale=1, copies=1, every_task=False) -> Work:
    """Printed. It has `scale` times the items, and `copies` of each task."""
    import pandas as pd

    import jaxmetrics as jm

    frame, metrics = _long_table(kind, scale * rows), [getattr(jm, name) for name in _METRICS[kind]]
    frame = pd.concat(frame.assign(task=frame.task + "'" * copy) for copy in range(copies))
    names, run = (("y", "pred"), "seed") if kind == "seeds" else (("pred",), None)

    def work():
        board = jm.benchmark(
            0,
            metrics,
            frame,
            *names,
            model="model",
            item="id",
            task="task",
            run=run,
            n_resamples=replicates,
        )
        str(board)
        if every_task:  # A task's intervals are found only when it is looked up.
            assert all(len(own.scores) for own in board.by_task.values())
        first = board.scores["model 0"]
        return (
            _suite_answer(first, [x.estimate for x in first.values()])
            if scale == copies == 1
            else Answer({}, {})
        )

    return work


def _tasks(frame):
    """Each task's truth, and its predictions by model, run and item."""
    for _, own in frame.groupby("task"):
        own = own.sort_values(["model", "seed", "id"])
        shape = own.model.nunique(), own.seed.nunique(), -1
        yield own.y.to_numpy().reshape(shape)[0, 0], own.pred.to_numpy().reshape(shape)


def _summarised(kind: str, values: np.ndarray) -> Answer:
    """From `(tasks, models, metrics, 1 + replicates)`: the ends of every score and pair."""
    values = np.concatenate([values, values.mean(axis=0, keepdims=True)])
    first, second = np.triu_indices(values.shape[1], 1)
    for own in (values, values[:, first] - values[:, second]):
        np.quantile(own[..., 1:], [0.025, 0.975], axis=-1)
    return _suite_answer(_METRICS[kind], values[-1, 0, :, 0])


def numpy_counts(rows, replicates, kind) -> Work:
    """All the replicates of a task at once. It ignores ties, which can only make it faster."""
    frame = _long_table(kind, rows)

    def auroc_and_mcc(counts, truth, pred):
        order = np.argsort(pred)
        ranked, positive = counts[:, order], truth[order] == 1
        below = np.cumsum(ranked * ~positive, axis=1)
        hits = ranked[:, positive]
        area = (
            np.einsum("ij,ij->i", hits, below[:, positive], dtype=float)
            / hits.sum(axis=1)
            / below[:, -1]
        )
        tn, fp, fn, tp = (counts @ np.eye(4, dtype=np.float32)[2 * truth + (pred > 0.5)]).T.astype(
            float
        )
        return area, (tp * tn - fp * fn) / np.sqrt((tp + fp) * (tp + fn) * (tn + fp) * (tn + fn))

    def of_task(rng, truth, pred):
        size = len(truth)
        draws = (
            rng.integers(size, size=(replicates, size))
            + size * np.arange(1, replicates + 1)[:, None]
        )
        counts = (
            np.bincount(draws.ravel(), minlength=(replicates + 1) * size)
            .reshape(-1, size)
            .astype(np.float32)
        )
        counts[0] = 1  # The data itself.
        if kind == "exam":
            return (pred[:, 0].astype(np.float32) @ counts.T / size)[:, None]
        return np.mean([[auroc_and_mcc(counts, truth, x) for x in runs] for runs in pred], axis=1)

    def work():
        rng = np.random.default_rng(0)
        return _summarised(kind, np.array([of_task(rng, *task) for task in _tasks(frame)]))

    return work


def sklearn_loop(rows, replicates, kind) -> Work:
    from sklearn.metrics import matthews_corrcoef, roc_auc_score

    frame = _long_table(kind, rows)

    def scores(truth, pred):
        each = [
            [(roc_auc_score(truth, x), matthews_corrcoef(truth, x > 0.5)) for x in runs]
            for runs in pred
        ]
        return np.mean(each, axis=1)

    def of_task(rng, truth, pred):
        """The data itself takes the place of one replicate, so that the time can be scaled."""
        draws = [
            np.arange(len(truth)),
            *rng.integers(len(truth), size=(replicates - 1, len(truth))),
        ]
        return np.stack([scores(truth[x], pred[..., x]) for x in draws], axis=-1)

    def work():
        rng = np.random.default_rng(0)
        return _summarised(kind, np.array([of_task(rng, *task) for task in _tasks(frame)]))

    return work
