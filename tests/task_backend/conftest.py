import pytest

from tests.task_backend import samples
from tests.task_backend.framework import backend, signals


@pytest.fixture
def tasks(db, settings):
    """The sample tasks, on our backend."""
    settings.TASKS = {"default": backend()}
    samples.calls.clear()
    return samples


@pytest.fixture
def heard():
    """Each of the framework's signals, as its name, its sender and the status at that time."""
    events = []
    names = {getattr(signals, f"task_{name}"): name for name in ("enqueued", "started", "finished")}

    def receiver(signal, sender, task_result, **kwargs):
        events.append((names[signal], sender, task_result.status))

    for signal in names:
        signal.connect(receiver)
    yield events
    for signal in names:
        signal.disconnect(receiver)
