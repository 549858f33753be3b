"""BCa's acceleration, from each row's influence instead of a jackknife."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from jaxmetrics._src.bootstrapping.preparing import Setting
from jaxmetrics._src.bootstrapping.scoring import Prepared, Scorer, each_model, flat
from jaxmetrics._src.numerics import ratio, safe_scale
from jaxmetrics._src.resampling.samplers import Sampler


def accelerations(
    scorers: Sequence[Scorer],
    setting: Setting,
    metrics: range,
    outputs: int,
    pairs: Int[Array, "pairs 2"] | None,
) -> Float[Array, "models+pairs outputs"]:
    """For the outputs of some of the metrics: of each model, then of each pair's difference."""
    sampler = setting.sampler
    weights = setting.weigh(sampler.observed())

    def influence(output: Array, scorer: Scorer, prepared: Prepared) -> Float[Array, " units"]:
        def value(weights: Array) -> Array:
            return flat(scorer.values(prepared, weights)[metrics.start : metrics.stop])[output]

        # A row's weight multiplies its count, and it is the count that is drawn.
        return sampler.centred(jax.grad(value)(weights) * setting.weights)

    def of_output(output: Array) -> Array:
        of_models = jnp.concatenate(
            [
                each_model(functools.partial(influence, output, scorer), prepared)
                for scorer, prepared in zip(scorers, setting.prepared, strict=True)
            ]
        )
        own = jax.vmap(functools.partial(_skew, sampler))(of_models)
        if pairs is None:
            return own
        paired = lax.map(lambda p: _skew(sampler, of_models[p[0]] - of_models[p[1]]), pairs)
        return jnp.concatenate([own, paired])

    return each_model(of_output, jnp.arange(outputs)).T


def _skew(sampler: Sampler, influence: Float[Array, " units"]) -> Float[Array, ""]:
    """`sum(u**3) / (6 sum(u**2)**1.5)`, and 0 where no influence is known."""
    u = influence / safe_scale(influence, headroom=0)
    squares = u * u * jnp.asarray(sampler.observed()).astype(u.dtype)
    skew = ratio(jnp.sum(squares * u), 6 * jnp.sum(squares) ** 1.5, 0)
    return jnp.where(jnp.isfinite(skew), skew, 0)
