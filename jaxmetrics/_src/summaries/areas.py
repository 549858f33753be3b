"""The areas under the ROC and precision-recall curves of one column of scores."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PyTree

from jaxmetrics._src.core.numerics import ratio, scale_of
from jaxmetrics._src.core.slices import OneSegment, Segmentation, Slices, Slicing
from jaxmetrics._src.core.units import Units
from jaxmetrics._src.inputs.readers import SortKeys
from jaxmetrics._src.summaries.base import Kernel, Reweighted, Summary
from jaxmetrics._src.summaries.packed.ranks import PackedAreaUnderRoc, PackedAveragePrecision
from jaxmetrics._src.summaries.pairs import count_pairs, count_sorted_pairs
from jaxmetrics._src.summaries.ranking import (
    RankedLabels,
    Score,
    sort_slices_with_labels,
    sort_with_labels,
    tie_starts,
)


class ScaledLabels(NamedTuple):
    ranked: RankedLabels
    # A pair's weight is a product of two, which very large or small weights would not survive.
    unit: Float[Array, "*slices"]
    slices: Slicing


@dataclass(frozen=True)
class AreaUnderRoc(Summary[ScaledLabels, Score]):
    def prepare(
        self, weights: Array, slices: Slicing, labels: Array, keys: SortKeys
    ) -> ScaledLabels:
        unit = 1 / scale_of(slices.largest(weights), headroom=16)
        return ScaledLabels(RankedLabels.of(labels, keys, slices), unit, slices)

    def finish(self, prepared: ScaledLabels, weights: Array) -> Score:
        (ranking, positive), unit, _ = prepared
        weights = ranking.arrange_weights(weights)
        support, whole = ranking.segments.total(jnp.stack([weights * positive, weights]))
        pairs = count_pairs(ranking, positive, weights * ranking.segments.spread(unit))
        return Score(pairs.area, support, ratio(support, whole))

    def for_replicates(self, prepared: ScaledLabels, units: Units) -> Kernel | Reweighted:
        if not units.packed:
            return super().for_replicates(prepared, units)
        ranked, unit, slices = prepared
        if units.weighted:
            units = replace(units, weights=units.weights * slices.spread(unit))
        return PackedAreaUnderRoc.of(ranked, units, unit)

    def unweighted(self, weights: Array, slices: Slicing, /, *inputs: PyTree) -> Score:
        labels, keys = inputs
        if keys.words.shape[1] > 1:
            return super().unweighted(weights, slices, *inputs)
        segments: Segmentation = OneSegment()
        if isinstance(slices, Slices):
            keys, labels, counted, segments = sort_slices_with_labels(
                keys, labels, weights > 0, slices
            )
        else:
            keys, labels, counted = sort_with_labels(keys, labels, weights > 0)
        positive, negative = counted & (labels == 1), counted & (labels == 0)
        pairs = count_sorted_pairs(tie_starts(keys.words, segments), positive, negative, segments)
        return Score(pairs.area, segments.total(positive.astype(weights.dtype)))


@dataclass(frozen=True)
class AveragePrecision(Summary[RankedLabels, Score]):
    needs_negatives: bool = False  # With only positive rows it is then undefined, and not 1.

    def prepare(
        self, weights: Array, slices: Slicing, labels: Array, keys: SortKeys
    ) -> RankedLabels:
        return RankedLabels.of(labels, keys, slices)

    def finish(self, prepared: RankedLabels, weights: Array) -> Score:
        ranking, positive = prepared
        weights, total = ranking.arrange_weights(weights), ranking.segments.total
        positives = weights * positive
        hits, misses = jax.vmap(ranking.at_or_above)(jnp.stack([positives, weights - positives]))
        # Summing the shortfall makes a perfect ranking exactly 1.
        shares = ratio(jnp.stack([hits, misses]), (hits + misses)[None], 0)
        found, shortfall = total(positives[None] * shares)
        area, support = ratio(found, found + shortfall), total(positives)
        if self.needs_negatives:
            area = jnp.where(total(weights - positives) > 0, area, jnp.nan)
        return Score(area, support, ratio(support, total(weights)))

    def for_replicates(self, prepared: RankedLabels, units: Units) -> Kernel | Reweighted:
        if not units.packed:
            return super().for_replicates(prepared, units)
        return PackedAveragePrecision.of(prepared, units, self.needs_negatives)

    def unweighted(self, weights: Array, slices: Slicing, /, *inputs: PyTree) -> Score:
        labels, keys = inputs
        if keys.words.shape[1] == 1 and not slices.shape:
            keys, labels, counted = sort_with_labels(keys, labels, weights > 0)
            weights = counted.astype(weights.dtype)
        return super().unweighted(weights, slices, labels, keys)
