"""What the tracing integrations share: OpenTelemetry's attributes, which Sentry uses too."""

import threading
from collections.abc import Sequence
from typing import Any

from ..core import registry
from ..core.kinds import template_of
from ..exceptions import Interrupted
from ..retry import Retry

SYSTEM = "django_delayqueue"
STEP_NAME, DESTINATION = f"messaging.{SYSTEM}.step", "messaging.destination.name"

NOT_FAILURES = (Retry, Interrupted)
"""A handler that raises one of these has not gone wrong."""


class Labels:
    """Turns any number of names into a bounded number, for spans' names and metrics' labels."""

    OTHER = "{other}"

    def __init__(self, most: int) -> None:
        self._most = most
        self._known: set[str] = set()
        self._lock = threading.Lock()

    def of(self, name: str) -> str:
        label = template_of(name)
        if label not in self._known:
            with self._lock:
                if len(self._known) >= self._most:
                    return self.OTHER
                self._known.add(label)
        return label


_queues, _steps = Labels(most=50), Labels(most=500)


def queue_label(name: str) -> str:
    """A queue's name if it is declared for good, or else one shared by queues named like it."""
    queue = registry.declared.get(name)
    return name if queue is not None and registry.is_settled(queue.kind) else _queues.of(name)


def step_label(name: str) -> str:
    return f"step {_steps.of(name)}"


def operation_attributes(operation: str) -> dict[str, Any]:
    return {
        "messaging.system": SYSTEM,
        "messaging.operation.name": operation,
        "messaging.operation.type": operation,
    }


def key_attributes(keys: Sequence[str]) -> dict[str, Any]:
    if len(keys) == 1:
        return {"messaging.message.id": keys[0]}
    return {"messaging.batch.message_count": len(keys)}
