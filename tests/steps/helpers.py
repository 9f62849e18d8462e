import pytest

from django_delayqueue.models import ChildResult, DelayedMessage, Gather, Step
from django_delayqueue.testing import drain
from tests.testapp.models import GroupedMessage

on_both_tables = pytest.mark.parametrize("model", [DelayedMessage, GroupedMessage])
under_both_guarantees = pytest.mark.parametrize("delivery", ["at-least-once", "exactly-once"])


class Calls(list):
    """A step's function, which notes its argument and returns it."""

    def __call__(self, value=None):
        self.append(value)
        return value


def run(*queues, until=None):
    return drain(*queues, until=until, raise_errors=False)


def stored():
    """How many rows the tables of workflows have."""
    return sum(model.objects.count() for model in (Step, Gather, ChildResult))


def dead_letter(queue):
    return queue.history.failed().get().errorSummary
