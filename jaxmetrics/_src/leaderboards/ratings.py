"""Ratings of models from a table of pairwise votes."""

import numbers
from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Literal

import jax
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Bool, Float

from jaxmetrics._src.core import backends
from jaxmetrics._src.core.limits import MAX_RESAMPLES, check_count
from jaxmetrics._src.core.types import Data, Key, PerRow, bind
from jaxmetrics._src.inputs.batch import read_column
from jaxmetrics._src.inputs.call import CallData, entry, entry_names
from jaxmetrics._src.inputs.columns import Column, common_length
from jaxmetrics._src.inputs.ids import HostIds, identity, on_device
from jaxmetrics._src.inputs.readers import DROP_MISSING, Reader, row_mask, row_weights
from jaxmetrics._src.intervals.methods import Alternative, IntervalRule
from jaxmetrics._src.leaderboards.bradley_terry import Votes
from jaxmetrics._src.leaderboards.rating_intervals import rate
from jaxmetrics._src.results.tables import listed
from jaxmetrics._src.results.types import Comparison


def ratings(
    key: Key,
    table: Data,
    *,
    first: Hashable,
    second: Hashable,
    outcome: Hashable,
    groups: PerRow | None = None,
    sample_weight: PerRow | None = None,
    anchor: Hashable | None = None,
    n_resamples: int = 9999,
    mask: PerRow | None = None,
    baseline: Hashable | None = None,
    correction: Literal["holm"] | None = "holm",
    confidence_level: float = 0.95,
    alternative: Alternative = "two-sided",
    batch: int | None = None,
    mesh: Mesh | None = None,
    progress: bool = False,
) -> Comparison:
    """Rate models from votes between two of them, by Bradley and Terry's model.

    A model that is 400 points ahead wins at odds of 10 to 1, and a tie is half a win for each. The
    ratings are those of a logistic regression with no penalty. A model that never loses, or never
    wins, has no such rating: it gets a finite one from a virtual tie, and a note says so. The
    options that are not described here are those of `compare`.

    Args:
        table: A dict of columns or a pandas, polars or Arrow table, with a row for each vote.
        first: The entry that names one of each vote's models.
        second: That of the other.
        outcome: That of the result: the first's share from 0 to 1, the winner's name, the name of
            the entry `first` or `second`, or text that starts with "tie".
        groups: Ids, or their entry, of votes that are drawn together, such as a prompt's.
        sample_weight: How much each vote counts. A row is one vote whatever its weight.
        anchor: The model whose rating is 1,000. By default that is the mean.

    Returns:
        A `Comparison` of the metric `"rating"`, which prints with the best model first.

    >>> votes = {"a": ["new"] * 44, "b": ["old"] * 44, "won": ["new"] * 40 + ["old"] * 4}
    >>> board = jm.ratings(0, votes, first="a", second="b", outcome="won", anchor="old")
    >>> print(f"{board.scores['new']['rating'].estimate:.0f}")
    1400
    """
    rule = IntervalRule.checked("auto", confidence_level, correction, alternative)
    n_resamples = check_count("n_resamples", n_resamples, most=MAX_RESAMPLES)
    if entry_names(table) is None or backends.is_tracing():
        raise ValueError(
            "ratings reads one table on the host, with a row for each vote: a dict of columns, or "
            "a pandas, polars or Arrow table. Call it outside jit."
        )
    for role, name in {"first": first, "second": second, "outcome": outcome}.items():
        if not isinstance(name, str | int | tuple):
            raise ValueError(f"{role} takes the name of one of the table's entries.")

    data = CallData([table], ["table"], sample_weight, mask)
    models, votes = _read_votes(data, first, second, outcome, groups)
    if anchor is not None and not (isinstance(anchor, Hashable) and anchor in models):
        raise ValueError(f"anchor is {anchor!r}, but must be one of {listed(models, repr)}.")
    return rate(
        key,
        votes,
        models,
        "rating",
        replace(rule, unit="rows" if groups is None else "groups"),
        n_resamples=n_resamples,
        anchor=None if anchor is None else models.index(anchor),
        baseline=baseline,
        batch=batch,
        mesh=mesh,
        progress=progress,
    )


def _read_votes(
    data: CallData, first: Hashable, second: Hashable, outcome: Hashable, groups: PerRow | None
) -> tuple[tuple[Hashable, ...], Votes]:
    """The models in their order, and the votes that count."""
    ids = [_ids(data, repr(name), entry(data.given, name)) for name in (first, second, outcome)]
    group_ids = [] if groups is None else [_ids(data, "groups", data.resolved(groups))]
    options = [x for x in (data.mask, data.sample_weight) if x]
    length = common_length([*(x.column for x in ids + group_ids), *options])

    counted = np.ones(length, bool)
    if data.mask:
        counted = _values(data.mask, Reader(bind(row_mask, ndim=1), "mask"), counted)
    weights = counted.astype(float)
    if data.sample_weight:
        weights *= _values(data.sample_weight, Reader(row_weights, "sample_weight"), counted)
    rows = np.flatnonzero(weights > 0)
    if not len(rows):
        raise ValueError("The table has no vote that is unmasked and has any weight.")
    for column in ids + group_ids:
        column.check_none_missing(counted, DROP_MISSING)

    names = np.fromiter((x for side in ids[:2] for x in side.in_order(counted)), object)
    models = HostIds.of("models", names).in_order()
    firsts, seconds, outcomes = (x.rows(rows) for x in ids)
    one, other = (x.places_among(models).astype(np.int64) for x in (firsts, seconds))
    itself = one == other
    if itself.any():
        raise ValueError(
            f"Row {rows[itself.argmax()]} sets {models[one[itself.argmax()]]!r} against itself, "
            "which says nothing of its rating. Remove such rows, or leave them out with mask=."
        )
    shares = _shares(outcomes, (first, second), models, (one, other), rows)
    units = _as_they_appear(group_ids[0].codes[rows]) if group_ids else np.arange(len(rows))
    return models, Votes(one, other, shares, weights[rows], units)


def _ids(data: CallData, name: str, given: PerRow) -> HostIds:
    data.shared.row_order.check(name, given)
    ids = HostIds.of(name, jax.device_get(given) if on_device(given) else given)
    _check_one_for_each_vote(ids.column)
    return ids


def _values(column: Column, reader: Reader, counted: Bool[np.ndarray, " rows"]) -> np.ndarray:
    column = replace(column, values=np.asarray(column.values)).squeezed()
    _check_one_for_each_vote(column)
    return read_column(column, reader, counted).resolve(None).value


def _check_one_for_each_vote(column: Column) -> None:
    if column.ndim != 1:
        raise ValueError(f"{column.name} has shape {column.shape}. Pass one value for each vote.")


def _as_they_appear(codes: np.ndarray) -> np.ndarray:
    """Numbered as `resamples` numbers groups, so that their spelling changes no draw."""
    _, first_rows, places = np.unique(codes, return_index=True, return_inverse=True)
    return np.argsort(np.argsort(first_rows))[places]


def _shares(
    outcomes: HostIds,
    sides: tuple[Hashable, Hashable],
    models: Sequence[Hashable],
    players: tuple[np.ndarray, np.ndarray],
    rows: np.ndarray,
) -> Float[np.ndarray, " votes"]:
    """The first model's share of each vote.

    An outcome can be both a model's name and a share or a side, as 1 is among numbered models.
    All of those are read in the one way that fits every row.
    """
    distinct, places = outcomes.distinct, {identity(x): i for i, x in enumerate(models)}
    # For each distinct outcome: the model that it names, and the share that it states.
    named, stated = np.full(len(distinct), -1), np.full(len(distinct), np.nan)
    if isinstance(distinct, np.ndarray) and distinct.dtype.kind == "f":
        # A judge's probabilities can all differ, and are too many to look at one by one.
        stated[:] = np.where((distinct > 0) & (distinct < 1), distinct, np.nan)
    for code in np.flatnonzero(np.isnan(stated)).tolist():
        value = identity(distinct[code])
        # True equals 1, but is never the name of a model that is numbered so.
        named[code] = -1 if isinstance(value, bool) else places.get(value, -1)
        stated[code] = _stated_share(value, sides, is_model=named[code] >= 0)

    winner, as_stated = named[outcomes.codes], stated[outcomes.codes]
    as_named = np.select([winner == players[0], winner == players[1]], [1.0, 0.0], np.nan)
    readings = [as_stated, np.where(winner >= 0, as_named, as_stated)]
    fitting = [x for x in readings if not np.isnan(x).any()]

    if not fitting:
        # Blame a row of the reading that fits most rows, which is by name if they are level.
        unread = [np.isnan(x) for x in reversed(readings)]
        vote = min(unread, key=np.count_nonzero).argmax()
        raise ValueError(
            f"{outcomes.name} is {outcomes.value(outcomes.codes[vote])!r} in row {rows[vote]}, a "
            f"vote between {models[players[0][vote]]!r} and {models[players[1][vote]]!r}. An "
            f"outcome is the first's share from 0 to 1, the winner's name, {sides[0]!r} or "
            f'{sides[1]!r}, or text that starts with "tie".'
        )
    differ = fitting[0] != fitting[-1]
    if differ.any():
        vote = differ.argmax()
        raise ValueError(
            f"{outcomes.name} is {outcomes.value(outcomes.codes[vote])!r} in row {rows[vote]}, "
            "which could name the winner, or be a share or a side. Give the models names that no "
            "outcome has, or pass booleans that are True where the first won."
        )
    return fitting[0]


def _stated_share(outcome: Hashable, sides: tuple[Hashable, Hashable], is_model: bool) -> float:
    """What an outcome means whoever played, or NaN."""
    if isinstance(outcome, numbers.Real):
        return float(outcome) if 0 <= float(outcome) <= 1 else np.nan
    if outcome in sides:
        return float(outcome == sides[0])
    is_tie = isinstance(outcome, str) and outcome.lower().startswith("tie")
    return 0.5 if is_tie and not is_model else np.nan
