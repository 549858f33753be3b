"""A release, taken from this repository's history, to be run beside the working tree."""

import io
import subprocess
import sys
import zipfile
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

FIRST, LAST = "374bbea", "14e72c3"
WITH_BENCHMARK = "6c212ee"  # The first that has `benchmark`.
_GIT = "git", "-C", str(Path(__file__).parents[1])


def is_available(commit: str) -> bool:
    """It is not in a shallow clone, or in a copy without its history."""
    try:
        return not subprocess.run([*_GIT, "cat-file", "-e", commit], capture_output=True).returncode
    except FileNotFoundError:
        return False


def with_release(commit: str, function: Callable[..., Any], *args: Any) -> Any:
    """Call `function` where `import jaxmetrics` finds the release. It needs a fresh process."""
    assert "jaxmetrics" not in sys.modules
    archive = subprocess.check_output([*_GIT, "archive", "--format=zip", commit, "jaxmetrics"])
    with TemporaryDirectory() as folder:
        zipfile.ZipFile(io.BytesIO(archive)).extractall(folder)
        sys.path.insert(0, folder)
        result = function(*args)
        assert sys.modules["jaxmetrics"].__file__.startswith(folder)
    return result
