"""Time and memory, beside peers in the same run.

`python -m benchmarks.speed` runs the `races`. Their jobs are in `contestants` and
`study_contestants`, and the `referee` times each and checks that they agree. These have tables of
their own, as `python -m benchmarks.speed.<name>`: `scaling`, `accumulator` (with `large_batches`),
`light_updates`, `curves`, `studies` and `leaderboards`.
"""
