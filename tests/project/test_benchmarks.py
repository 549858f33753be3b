"""The benchmarks' own checks and arithmetic, on which the published ratios rest."""

import math

import pytest

from benchmarks.speed import __main__ as speed
from benchmarks.speed.contestants import Answer
from benchmarks.speed.referee import Contestant, check_estimates, check_intervals
from benchmarks.timing import Timing

pytestmark = pytest.mark.plumbing

REFERENCE = Answer({"auroc": 0.85}, {"auroc": (0.84, 0.86)})


@pytest.mark.parametrize("estimate", [0.8501, math.nan])
def test_another_estimate_stops_the_run(estimate):
    with pytest.raises(SystemExit, match="peer disagrees on auroc"):
        check_estimates("peer", REFERENCE, Answer({"auroc": estimate}, {}))


@pytest.mark.parametrize("ends", [(0.837, 0.86), (0.84, 0.857), (math.nan, 0.86)])
def test_another_interval_stops_the_run(ends):
    with pytest.raises(SystemExit, match="peer disagrees on auroc"):
        check_intervals("peer", REFERENCE, Answer({}, {"auroc": ends}), 9_999, 2_000)


def test_a_row_scales_a_slow_peer_but_not_its_start_up(monkeypatch):
    times = {"ours": Timing(REFERENCE, 2.0, 0.5), "peer": Timing(REFERENCE, 4.0, 1.0)}
    monkeypatch.setattr(Contestant, "run", lambda self, *_: times[self.label])
    targets = speed.Target("warm", "at least", 20), speed.Target("cold", "at most", 1.5)
    rivals = [
        speed.Rival(Contestant("peer", None), targets, timed_on=100),
        speed.Rival(Contestant("absent", None, needs=("not-installed",))),
    ]
    race = speed.Race("work", 10, 1_000, Contestant("ours", None), rivals)

    [row] = speed._run(race, isolated=False)

    assert row[1] == "peer (scaled from 100 replicates)"
    assert row[2:6] == ["2 s, 13 s: **6.5x**", "", "500 ms, 10 s: **20x**", ""]
    assert row[6] == "warm call at least 20x: met; first run at most 1.5x: MISSED"
