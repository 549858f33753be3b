"""Benchmarks of `speed`, of the intervals' `coverage`, and of what is compiled for a `gpu`.

Run each from the root of the checkout as `python -m benchmarks.<name>`.
"""
