"""A function of the caller's on a perfect prediction, for `mean_over` to compare with."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jaxtyping import PyTree

from jaxmetrics._src.core.numerics import namespace
from jaxmetrics._src.inputs.arguments import Arguments
from jaxmetrics._src.inputs.columns import is_text


def as_asked(function: Callable[..., PyTree], arguments: Arguments) -> Callable[..., PyTree]:
    """The function, or its form that predicts perfectly if the arguments ask for that.

    Only a function of a truth and a prediction has such a form. The perfect prediction is the
    truth itself, or one-hot where there is a score for each class.
    """
    if not (arguments.predicts_perfectly and len(arguments.columns) == 2):
        return function
    truth, prediction = arguments.columns
    comparable = is_text(truth) == is_text(prediction)
    fits = truth.given_shape in (prediction.given_shape, prediction.given_shape[:-1])
    return _OfPerfectPrediction(function) if comparable and fits else function


@dataclass(frozen=True)
class _OfPerfectPrediction:
    function: Callable[..., PyTree]

    def __call__(self, *args: Any, **options: object) -> PyTree:
        *bound, truth, prediction = args
        if isinstance(truth, np.ndarray):  # A Python function might refuse data it has never had.
            value = self.function(*args, **options)
            if not any(np.isnan(x).any() for x in jax.tree.leaves(value)):
                return value
        xp, perfect = namespace(truth), truth
        if prediction.size > truth.size:
            classes = xp.arange(prediction.shape[-1]).reshape(*(1,) * truth.ndim, -1)
            perfect = truth[..., None] == classes
        perfect = perfect.reshape(prediction.shape)
        perfect = perfect if is_text(perfect) else perfect.astype(prediction.dtype)
        return self.function(*bound, truth, perfect, **options)
