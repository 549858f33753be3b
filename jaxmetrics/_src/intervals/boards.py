"""From a benchmark's cells to its result. A task's own intervals are found when it is looked up."""

from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from jaxmetrics._src.intervals.reports import Report, Summarised, ValueLayout, pair_rows
from jaxmetrics._src.intervals.rule import IntervalRule
from jaxmetrics._src.intervals.suites import Cells, Suite
from jaxmetrics._src.results.benchmark import Benchmark, Pending, benchmark_of
from jaxmetrics._src.results.types import Comparison


class Scored(NamedTuple):
    """One metric of a benchmark."""

    cells: Cells
    rule: IntervalRule
    layout: ValueLayout


class Board(NamedTuple):
    suite: Suite
    metrics: Mapping[str, Scored]
    models: Sequence[Hashable]
    pairs: Sequence[tuple[Hashable, Hashable]]

    def result(self, tasks: Sequence[Hashable], n_dropped: int) -> Benchmark:
        """Without `tasks` there is just one, which has no name."""
        undefined = []
        for name, (cells, *_) in self.metrics.items() if tasks else ():
            is_undefined = np.isnan(self.suite.task_scores(cells)).any(axis=(1, 2))
            undefined += [(name, tasks[i]) for i in np.flatnonzero(is_undefined).tolist()]
        return benchmark_of(
            self._comparison(), Pending(tasks, self._of_task), n_dropped, tuple(undefined)
        )

    def _of_task(self, task: int) -> Comparison:
        metrics = {}
        for name, scored in self.metrics.items():
            suite, cells = self.suite.of_task(task, scored.cells)
            metrics[name] = scored._replace(cells=cells)
        return self._replace(suite=suite, metrics=metrics)._comparison()

    def _comparison(self) -> Comparison:
        rows = {model: i for i, model in enumerate(self.models)}
        pairs, summarised = pair_rows(rows, self.pairs), {}
        with np.errstate(all="ignore"):  # NaN marks what is undefined, and is no fault.
            for name, (cells, rule, layout) in self.metrics.items():
                differences = None if pairs is None else self.suite.differences(cells, rule, pairs)
                summarised[name] = Summarised(self.suite.scores(cells, rule), differences, layout)
        rules = [x.rule for x in self.metrics.values()]
        return Report(summarised, None).comparison(rows, self.pairs, rules)
