"""The keywords that families of metrics share."""

from collections.abc import Mapping, Sequence
from typing import TypedDict

import numpy as np
from jax.typing import ArrayLike

from jaxmetrics._src.core.types import Data, Label, PerRow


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
