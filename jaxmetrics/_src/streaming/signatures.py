"""What an accumulator's stored numbers mean. A hash of it is stored with them."""

import functools
import hashlib
import json
from collections.abc import Collection, Iterable

import numpy as np
from jaxtyping import UInt32

from jaxmetrics._src.engine.computation import Term
from jaxmetrics._src.streaming.layout import with_its_parts
from jaxmetrics._src.streaming.spec import Spec
from jaxmetrics._src.summaries.means import DefinedMeans
from jaxmetrics._src.summaries.wrappers import Sliced


def meaning(spec: Spec) -> dict[str, object]:
    settings, free = spec.settings, spec.free_axes
    always = {
        "metrics": [x.text for x in spec.by_slot],
        "row shapes": [x.row_shape[free.get(x.name, 1) - 1 :] for x in settings.examples.arguments],
        "capacity": settings.capacity,
        "n_resamples": settings.n_resamples,
        "precision": settings.precision,
    }
    # These are left out unless they are set, so that earlier checkpoints keep their hashes.
    optional = {
        "cell_masks": settings.by_cell,
        "grouped": settings.grouped,
        "namesakes": _namesakes(spec),
        "leaves": [tree.paths for tree in settings.examples.trees if tree],
    }
    return always | {name: value for name, value in optional.items() if value}


def _namesakes(spec: Spec) -> list[str]:
    """The caller's names for metrics whose sums nothing else tells apart."""
    outputs = spec.layout.computation.outputs
    return sorted(
        str(x.name)
        for x in spec.tracked
        if any(
            x.text == y.text and outputs[x.output].terms != outputs[y.output].terms
            for y in spec.tracked
        )
    )


@functools.lru_cache(maxsize=128)
def signatures(spec: Spec) -> UInt32[np.ndarray, "accepted 2"]:
    """The hash that is stored, and then any that an earlier release stored in its place."""
    now = meaning(spec)
    earlier = (
        [{name: x for name, x in now.items() if name != "namesakes"}] if "namesakes" in now else []
    )
    digests = (
        hashlib.sha256(json.dumps(x, sort_keys=True).encode()).digest() for x in (now, *earlier)
    )
    return np.stack([np.frombuffer(digest[:8], ">u4").astype(np.uint32) for digest in digests])


def check_alike(first: Spec, second: Spec, verb: str, ignored: Collection[str] = ()) -> None:
    """Refuse two accumulators whose numbers mean different things."""

    def described(spec: Spec) -> dict[str, object]:
        names = {x.name: x.text for x in spec.tracked}
        unset: dict[str, object] = {"cell_masks": False, "grouped": False, "leaves": []}
        return unset | meaning(spec) | {"names": names}

    ours, theirs = described(first), described(second)
    for what in (x for x in ours if x not in ("namesakes", *ignored)):
        if ours[what] != theirs[what]:
            raise ValueError(
                f"Cannot {verb} accumulators that differ in {what}: {ours[what]} against "
                f"{theirs[what]}. Create both with the same arguments"
                + ("." if first.draws_groups else ", apart from key.")
            )
    if not _same_per_row(first, second):
        raise ValueError(
            f"Cannot {verb} accumulators whose defined metrics share a name but not a per_row. "
            "Create both with the same metrics."
        )


def _same_per_row(first: Spec, second: Spec) -> bool:
    digests = [per_row_digests(x.layout.computation.terms) for x in (first, second)]
    if digests[0] != digests[1] and first.settings.examples != second.settings.examples:
        # A trace depends on the dtypes, so both are traced again on one example.
        again = (Spec.of(x.metrics, first.settings) for x in (first, second))
        digests = [per_row_digests(x.layout.computation.terms) for x in again]
    return digests[0] == digests[1]


def per_row_digests(terms: Iterable[Term]) -> list[str]:
    """Of the traces of the caller's functions among these terms."""
    terms = (x for term in terms for x in with_its_parts(term))
    summaries = (x.summary.inner if isinstance(x.summary, Sliced) else x.summary for x in terms)
    return [x.per_row.trace.digest for x in summaries if isinstance(x, DefinedMeans)]
