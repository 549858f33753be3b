"""Stored pickles look `DeLong` up here."""

from jaxmetrics._src.results.types import DeLong

__all__ = ["DeLong"]
