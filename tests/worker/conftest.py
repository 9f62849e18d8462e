from textwrap import dedent

import pytest

PRELUDE = """
import asyncio, os, signal, time
from pathlib import Path
from django.db import transaction
from django_delayqueue import *
from tests.testapp.models import Effect

def gate(name="gate"):
    while not Path(name).exists():
        time.sleep(0.01)

def note(message, event="start"):
    record(event=event, key=message.key, attempt=message.attempt, pid=os.getpid(), at=time.time())
"""


@pytest.fixture
def declare(project):
    """Write queues.py. `note(message)` records a start, and `gate()` waits for `open_gate()`."""
    return lambda source, **settings: project.write(PRELUDE + dedent(source), **settings)


@pytest.fixture
def open_gate(project):
    return lambda name="gate": project.add_file(name, "")
