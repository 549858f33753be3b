"""Sums that are exact for integers, such as a count of tokens, however large they grow."""

from dataclasses import dataclass
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, UInt32

from jaxmetrics._src.core.numerics import DoubleFloat, along_rows, nan_unless
from jaxmetrics._src.core.slices import Slicing
from jaxmetrics._src.core.units import UnitCounts, Units
from jaxmetrics._src.summaries.base import Kernel, Mergeable
from jaxmetrics._src.summaries.packed.features import Features, features_of
from jaxmetrics._src.summaries.sums import Terms

_WORD = 2.0**32
# Below this, a sum of floats is surely nearer to the truth than half a word.
_MOST = 2.0**48


class Addends(NamedTuple):
    terms: Terms
    words: UInt32[Array, "rows columns"]  # The values modulo 2**32, if they are whole.


class _TotalsKernel(NamedTuple):
    features: Features

    def statistics(self, drawn: UnitCounts) -> DoubleFloat:
        return DoubleFloat.of(self.features.statistics(drawn))


@dataclass(frozen=True)
class Totals(Mergeable[Addends, DoubleFloat]):
    """A sum of floats has the right first digits, and one of wrapping integers the right last."""

    def prepare(self, weights: Array, slices: Slicing, values: DoubleFloat) -> Addends:
        high, low = lax.stop_gradient(values)
        return Addends(Terms(values.high, slices), _last_word(high) + _last_word(jnp.round(low)))

    def finish(self, prepared: Addends, weights: Array) -> DoubleFloat:
        terms, words = prepared
        rough = terms.sums(weights)
        counts, near = lax.stop_gradient((weights, rough))
        exact = terms.slices.wrapped_totals(words * along_rows(_last_word(counts), words))
        missed = (exact - _last_word(near)).view(jnp.int32).astype(rough.dtype)
        is_whole = jnp.all(counts % 1 == 0) & jnp.all(terms.features % 1 == 0, axis=0)
        usable = jnp.broadcast_to(is_whole, near.shape) & (jnp.abs(near) < _MOST)
        return DoubleFloat(rough, jnp.where(usable, missed, 0))

    def for_replicates(self, prepared: Addends, units: Units) -> Kernel:
        return _TotalsKernel(features_of(units, prepared.terms.slices, prepared.terms.features))

    @property
    def keeps_void_columns(self) -> bool:
        return True

    def voided(self, statistics: DoubleFloat, intact: Array) -> DoubleFloat:
        return nan_unless(intact, statistics)

    def to_state(self, statistics: DoubleFloat) -> DoubleFloat:
        return statistics

    def from_state(self, state: DoubleFloat) -> DoubleFloat:
        return state


def _last_word(whole: Float[Array, "*shape"]) -> UInt32[Array, "*shape"]:
    """Whole numbers modulo 2**32."""
    word = jnp.fmod(jnp.abs(whole), _WORD).astype(jnp.uint32)
    return jnp.where(whole < 0, -word, word)
