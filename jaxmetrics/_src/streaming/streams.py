"""A record of the random streams that an accumulator drew from, to notice one used twice.

Rows that share their draws are resampled together, which makes an interval too wide or too
narrow. The record is a bottom-k sketch: it keeps the streams with the smallest fingerprints, so
any two records keep the same ones of those that they share.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int, UInt32

from jaxmetrics._src.core.exporting import exportable
from jaxmetrics._src.sampling.bits import derived_key

_KEPT = 64
_NONE = np.uint32(2**32 - 1)


def stream_of(key: UInt32[Array, " 2"], device: Int[Array, ""] | int) -> UInt32[Array, " 2"]:
    # The constant keeps it apart from the keys that `jax.random.split` makes of the same key.
    return derived_key(key, np.uint32(0xACC00001), device)


@exportable
class Streams(NamedTuple):
    fingerprint: UInt32[Array, " kept"]
    first_update: UInt32[Array, " kept"]
    last_update: UInt32[Array, " kept"]
    repeated: Bool[Array, ""]

    @classmethod
    def empty(cls) -> "Streams":
        zeros = jnp.zeros(_KEPT, jnp.uint32)
        return cls(zeros + _NONE, zeros, zeros, jnp.zeros((), bool))

    def including(
        self, stream: UInt32[Array, " 2"], update: UInt32[Array, ""], drew: Bool[Array, ""]
    ) -> "Streams":
        fingerprint = jnp.where(drew, jnp.minimum(stream[0], _NONE - 1), _NONE)
        return self.merge(Streams(fingerprint[None], update[None], update[None], self.repeated))

    def merge(self, other: "Streams") -> "Streams":
        theirs = other.fingerprint[None]
        same = (self.fingerprint[:, None] == theirs) & (theirs != _NONE)
        first = jnp.where(same, other.first_update[None], _NONE).min(axis=1)
        last = jnp.where(same, other.last_update[None], 0).max(axis=1)
        overlap = same.any(axis=1) & (first <= self.last_update) & (self.first_update <= last)
        known = (
            self.fingerprint,
            jnp.minimum(first, self.first_update),
            jnp.maximum(last, self.last_update),
        )
        new = jnp.where(same.any(axis=0), _NONE, other.fingerprint), *other[1:3]
        joined = jnp.concatenate([jnp.stack(known), jnp.stack(new)], axis=1)
        fingerprint, first, last = joined[:, jnp.argsort(joined[0])[:_KEPT]]
        return Streams(fingerprint, first, last, self.repeated | other.repeated | overlap.any())
