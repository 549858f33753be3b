"""A function of the caller's as the engine calls it: on leaves, or on a perfect prediction."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np
from jax.tree_util import PyTreeDef
from jaxtyping import PyTree

from jaxmetrics._src.core.numerics import namespace
from jaxmetrics._src.inputs.arguments import Arguments
from jaxmetrics._src.inputs.columns import is_text


def as_asked(function: Callable[..., PyTree], arguments: Arguments) -> Callable[..., PyTree]:
    """The function as one of the arguments' columns, predicting perfectly if they ask for that."""
    if arguments.predicts_perfectly and _has_perfect_prediction(arguments):
        function = _OfPerfectPrediction(function)
    return function if arguments.structure is None else _OfLeaves(function, arguments.structure)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class _OfLeaves:
    function: Callable[..., PyTree]
    structure: PyTreeDef = field(metadata={"static": True})

    def __call__(self, *args: Any, **options: object) -> PyTree:
        bound = len(args) - self.structure.num_leaves  # type: ignore[attr-defined]
        data = jax.tree.unflatten(self.structure, args[bound:])
        return self.function(*args[:bound], *data, **options)


def _has_perfect_prediction(arguments: Arguments) -> bool:
    """Only a function of a truth and a prediction has: the truth itself, or its one-hot form."""
    columns, structure = arguments.columns, arguments.structure
    data = columns if structure is None else jax.tree.unflatten(structure, columns)
    if len(data) != 2 or len(set(map(jax.tree.structure, data))) > 1:
        return False
    return all(
        is_text(truth) == is_text(prediction)
        and truth.given_shape in (prediction.given_shape, prediction.given_shape[:-1])
        for truth, prediction in zip(*map(jax.tree.leaves, data), strict=True)
    )


@dataclass(frozen=True)
class _OfPerfectPrediction:
    function: Callable[..., PyTree]

    def __call__(self, *args: Any, **options: object) -> PyTree:
        *bound, truth, prediction = args
        # A Python function might refuse data that it has never had.
        if isinstance(jax.tree.leaves(truth)[0], np.ndarray):
            value = self.function(*args, **options)
            if not any(np.isnan(x).any() for x in jax.tree.leaves(value)):
                return value
        return self.function(*bound, truth, jax.tree.map(_perfect, truth, prediction), **options)


def _perfect(truth: Any, prediction: Any) -> Any:
    perfect = truth
    if prediction.size > truth.size:
        classes = namespace(truth).arange(prediction.shape[-1]).reshape(*(1,) * truth.ndim, -1)
        perfect = truth[..., None] == classes
    perfect = perfect.reshape(prediction.shape)
    return perfect if is_text(perfect) else perfect.astype(prediction.dtype)
