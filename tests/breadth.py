"""How much of the catalogue a test takes. Every new program costs seconds to compile."""

import pytest
from hypothesis import settings

from tests.catalogue import TASKS

LONG = settings.default is settings.get_profile("long")


def over_tasks(tasks):
    tasks = list(tasks)
    return pytest.mark.parametrize("task", tasks, ids=[task.name for task in tasks])


def sampled(*names):
    """The default options of the named tasks, or everything in the long profile."""
    return over_tasks(TASKS.values() if LONG else (TASKS[name].core() for name in names))


every_task = over_tasks(
    task.core() if task.name == "multiclass_logits" and not LONG else task
    for task in TASKS.values()
)
