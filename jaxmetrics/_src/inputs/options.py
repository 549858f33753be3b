"""The keywords that families of metrics share."""

from collections.abc import Mapping, Sequence
from typing import TypedDict

import jax
import numpy as np
from jax.typing import ArrayLike

from jaxmetrics._src.core.programs import is_traced
from jaxmetrics._src.core.types import Data, Label, PerRow

GivenShares = float | Sequence[float] | np.ndarray | jax.Array


class RowOptions(TypedDict, total=False):
    """Of every metric."""

    sample_weight: PerRow | None
    mask: PerRow | None


class ValueOptions(RowOptions, total=False):
    """Of every metric whose observations may be the single entries of an array."""

    pooled: bool


class ScoreOptions(ValueOptions, total=False):
    """Of every metric of a classifier."""

    from_logits: bool
    pos_label: Label | None
    multilabel: bool
    labels: Data | None
    ignore_index: int | Sequence[int] | None


class DecisionOptions(ScoreOptions, total=False):
    """Of every metric of a classifier's decisions."""

    threshold: ArrayLike | None
    num_classes: int | None


FLAGS = ("from_logits", "multilabel", "pooled")  # False by default, where the others are None.


def flag(options: Mapping[str, object], name: str) -> bool:
    value = options.get(name, False)
    if not isinstance(value, bool | np.bool_):
        raise ValueError(f"{name} must be True or False, and static under jit; got {value!r}.")
    return bool(value)


def checked_shares(name: str, given: GivenShares) -> np.ndarray:
    """One number from 0 to 1, such as a target or a level, or a list that gives an entry each."""
    if is_traced(given):
        raise ValueError(f"{name} must be static under jit. For a curve, pass a NumPy array.")
    shares = np.asarray(given)
    numeric = shares.dtype.kind in "fiu" and shares.ndim <= 1 and shares.size
    if not (numeric and np.all((shares >= 0) & (shares <= 1))):
        raise ValueError(
            f"{name} must be a number from 0 to 1, or a list of them; got {given!r}. "
            f"For 90% pass {name}=0.9."
        )
    return shares if shares.dtype.kind == "f" else shares.astype(float)


def share_names(shares: np.ndarray) -> tuple[float, ...] | None:
    return tuple(float(f"{x:.6g}") for x in shares) if shares.ndim else None
