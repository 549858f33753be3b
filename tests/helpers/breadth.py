"""How much of the catalogue a test takes. Every new program costs seconds to compile."""

import pytest
from hypothesis import settings

from tests.helpers.catalogue import TASKS

LONG = settings.default is settings.get_profile("long")


def over_tasks(tasks):
    tasks = list(tasks)
    return pytest.mark.parametrize("task", tasks, ids=[task.name for task in tasks])


def sampled(*tasks):
    """These tasks, of which a name stands for the default options. The long profile takes all."""
    chosen = (TASKS[task].core() if isinstance(task, str) else task for task in tasks)
    return over_tasks(TASKS.values() if LONG else chosen)


def only(name, *metrics):
    """A task with every option of a few metrics."""
    return TASKS[name].where(lambda case: case.metric in metrics)


every_task = over_tasks(
    task.core() if task.name == "multiclass_logits" and not LONG else task
    for task in TASKS.values()
)
