"""What the tracing integrations share: OpenTelemetry's attributes, which Sentry uses too."""

from collections.abc import Sequence
from typing import Any

from ..exceptions import Interrupted
from ..retry import Retry

SYSTEM = "django_delayqueue"

NOT_FAILURES = (Retry, Interrupted)
"""A handler that raises one of these has not gone wrong."""


def operation_attributes(operation: str, queue: str) -> dict[str, Any]:
    return {
        "messaging.system": SYSTEM,
        "messaging.operation.name": operation,
        "messaging.operation.type": operation,
        "messaging.destination.name": queue,
    }


def key_attributes(keys: Sequence[str]) -> dict[str, Any]:
    if len(keys) == 1:
        return {"messaging.message.id": keys[0]}
    return {"messaging.batch.message_count": len(keys)}
