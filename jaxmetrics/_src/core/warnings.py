"""Warnings that point at the caller's line."""

import os
import sys
import warnings
from pathlib import Path

_PACKAGE = str(Path(__file__).parents[2]) + os.sep


def warn(message: str) -> None:
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_code.co_filename.startswith(_PACKAGE):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, stacklevel=level)
