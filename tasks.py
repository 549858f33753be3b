"""Run the project's tasks, in a virtual environment that this script sets up in the checkout."""

import argparse
import os
import shlex
import shutil
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent
ENVIRONMENT = ROOT / f".venv-{sys.version_info.major}.{sys.version_info.minor}"
PYTHON = ENVIRONMENT / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
BENCHMARKS = (
    "speed",
    "speed.scaling",
    "speed.accumulator",
    "speed.light_updates",
    "speed.curves",
    "speed.studies",
    "speed.leaderboards",
    "coverage",
)
PYTEST = "-m pytest -n auto --maxprocesses 4 --dist loadfile"


def tests(which: str) -> list[str]:
    """Numbers are tested under XLA's defaults. The rest save time with its optimiser off."""
    return [
        f"{PYTEST} -m '{which} and not plumbing and not examples'",
        f"{PYTEST} -m '{which} and plumbing' --hasty",
    ]


# Each task's extras, and its commands as arguments to Python.
TASKS = {
    "test": ("test", tests("not slow")),
    "slow": ("test", tests("slow")),
    "quickstart": ("quickstart", ["notebooks/quickstart.py"]),
    "lint": ("dev", ["-m ruff check", "-m ruff format --check", "-m mypy"]),
    "docs": ("dev", ["-m mkdocs build --strict"]),
    "examples": ("dev,examples", ["-m pytest -m examples tests/project/test_examples.py"]),
    "h100": (
        "test",
        [
            "-m pytest tests/core -k h100",
            "-m benchmarks.gpu {quick}",
        ],
    ),
    "benchmark": (
        "benchmark",
        [
            "-m pip install -qq --no-deps autopeptideml==2.1.0",
            *(f"-m benchmarks.{name} {{quick}}" for name in BENCHMARKS),
        ],
    ),
}


def python(arguments: str, **settings: str) -> None:
    print(f"$ python {arguments}", flush=True)
    # Or the first process to touch a GPU would take most of its memory from the others.
    variables = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", **os.environ, **settings}
    if status := subprocess.call([PYTHON, *shlex.split(arguments)], cwd=ROOT, env=variables):
        sys.exit(status)


def install_cuda_compiler() -> dict[str, str]:
    """The settings to use it. It stands apart, or JAX would look for a GPU in every other task."""
    ask = [PYTHON, "-c", "import jaxlib; print(jaxlib.__version__)"]
    version = subprocess.check_output(ask, text=True).strip()
    folder = f"{ENVIRONMENT.name}/cuda-{version}"
    if not (ROOT / folder).exists():
        plugin = " ".join(f"jax-cuda12-{name}=={version}" for name in ("plugin", "pjrt"))
        tools = "nvidia-cuda-nvcc-cu12 nvidia-nvjitlink-cu12 nvidia-cuda-runtime-cu12"
        python(f"-m pip install -qq --no-compile --no-deps --target {folder} {plugin} {tools}")
    return {
        "PYTHONPATH": str(ROOT / folder),
        "JAX_PLATFORMS": "cpu",
        "JAX_SKIP_CUDA_CONSTRAINTS_CHECK": "1",
        "REQUIRE_CUDA_PLUGIN": "1",
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="+", choices=TASKS)
    parser.add_argument("--quick", action="store_true", help="run the benchmarks at tiny sizes")
    args = parser.parse_args()

    extras = {TASKS[task][0] for task in args.tasks}
    if "benchmark" in args.tasks and sys.platform == "linux" and shutil.which("nvidia-smi"):
        extras.add("cuda")
    # Looking for pip, not Python, lets an interrupted set-up start again.
    if not shutil.which("pip", path=PYTHON.parent):
        venv.create(ENVIRONMENT, with_pip=True, symlinks=os.name != "nt")
    python(f"-m pip install -qq --no-compile --editable .[{','.join(sorted(extras))}]")
    for task in args.tasks:
        settings = install_cuda_compiler() if task == "h100" else {}
        for command in TASKS[task][1]:
            python(command.format(quick="--quick" if args.quick else ""), **settings)


if __name__ == "__main__":
    main()
