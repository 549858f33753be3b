"""Kernels for resamples whose counts are packed, eight to a word.

Each gives the statistics that its summary's `finish` would, and is tested against it.
"""
