"""This app's model classes, for modules that are imported before the models exist.

`import django_delayqueue` must work before Django is set up, and the models import much of the
package. So import this module, not its names, and write `app_models.Step` inside a function.
"""

# mypy: implicit-reexport
# ruff: noqa: F401

from typing import TYPE_CHECKING

from django.apps import apps

if TYPE_CHECKING:
    from ..models import (
        ArchivedMessage,
        ChildResult,
        DelayedMessage,
        Gather,
        GroupPermit,
        KeyLease,
        Permit,
        QueueState,
        ScheduleState,
        Step,
        StoredSchedule,
        WorkerRecord,
    )
    from ..models.pipeline import BulkWrite, KeyMemory, PipelineMark, RememberedKey, StagedChunk
    from ..models.schedules import ScheduleRun
else:

    def __getattr__(name):
        try:
            globals()[name] = model = apps.get_registered_model("django_delayqueue", name)
        except LookupError as error:
            raise AttributeError(*error.args) from None
        return model
