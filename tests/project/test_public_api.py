"""The public names and signatures change only on purpose.

After a deliberate change, write the snapshot again with `python tests/project/test_public_api.py`,
in an environment that has the `test` and `flax` extras.
"""

import dataclasses
import importlib
import inspect
import pkgutil
import re
from pathlib import Path

import pytest

import jaxmetrics

SNAPSHOT = Path(__file__).with_name("public_api.txt")
REFERENCE = (Path(__file__).parents[2] / "docs" / "api.md").read_text("utf-8")
MODULES = ["jaxmetrics"] + [
    f"jaxmetrics.{module.name}"
    for module in pkgutil.iter_modules(jaxmetrics.__path__)
    if not module.name.startswith("_")
]
RESULT_TYPES = "result types"
SECTIONS = [*MODULES, RESULT_TYPES]


def public_objects(section):
    if section == "jaxmetrics.nnx":
        # Flax reaches into JAX, and so at times lags behind its newest release.
        pytest.importorskip("flax.nnx", exc_type=ImportError)
    if section == RESULT_TYPES:
        # Users receive these but do not import them. Their place in the reference is the promise.
        pattern = r"::: (\S+)\n +options:\n +members: \[(.*)\]"
        listed = {m: names.split(", ") for m, names in re.findall(pattern, REFERENCE)}
    else:
        listed = {section: sorted(importlib.import_module(section).__all__)}
    return {n: getattr(importlib.import_module(m), n) for m, names in listed.items() for n in names}


def signature(function):
    """Without annotations, whose printed form depends on the versions of Python and JAX."""
    parameters = inspect.signature(function).parameters.values()
    return inspect.Signature([p.replace(annotation=p.empty) for p in parameters])


def describe(name, thing):
    if not inspect.isclass(thing):
        yield f"{name}{signature(thing)}"
        return
    ours = [base for base in thing.__mro__ if base.__module__.startswith("jaxmetrics")]
    members = {member for base in ours for member in vars(base)}
    if dataclasses.is_dataclass(thing):
        members |= {field.name for field in dataclasses.fields(thing)}
    yield f"class {name}"
    if "._src." not in thing.__module__ and not dataclasses.is_dataclass(thing):
        yield f"    __init__{signature(thing.__init__)}"
    for member in sorted(member for member in members if not member.startswith("_")):
        value = getattr(thing, member, None)
        yield f"    {member}{signature(value) if inspect.isroutine(value) else ''}"


def snapshot(section):
    objects = public_objects(section).items()
    return [f"# {section}", *(line for name, thing in objects for line in describe(name, thing))]


@pytest.mark.parametrize("section", SECTIONS)
def test_names_and_signatures_match_the_snapshot(section):
    saved = [text.splitlines() for text in SNAPSHOT.read_text("utf-8").split("\n\n")]
    assert [lines[0] for lines in saved] == [f"# {name}" for name in SECTIONS]
    assert snapshot(section) == saved[SECTIONS.index(section)]


def test_the_package_exposes_only_its_export_list():
    visible = {name for name in vars(jaxmetrics) if not name.startswith("_")}
    submodules = {name.removeprefix("jaxmetrics.") for name in MODULES}
    assert visible - submodules == set(jaxmetrics.__all__)


@pytest.mark.parametrize("module", MODULES)
def test_every_public_module_is_in_the_reference(module):
    assert f"::: {module}" in REFERENCE.splitlines()


@pytest.mark.parametrize("section", SECTIONS)
def test_every_public_name_has_a_docstring(section):
    assert [name for name, thing in public_objects(section).items() if not thing.__doc__] == []


if __name__ == "__main__":
    sections = ("\n".join(snapshot(section)) for section in SECTIONS)
    SNAPSHOT.write_text("\n\n".join(sections) + "\n", "utf-8")
