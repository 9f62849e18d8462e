"""The sender of each signal is the Queue. A receiver that raises is logged and changes nothing."""

from django.dispatch import Signal

message_offered = Signal()
"""With `key` and `outcome`, inside the offer's transaction."""

message_started = Signal()
"""With `message`, just before its handler is called."""

message_succeeded = Signal()
"""With `message` and `result`, once the success is stored."""

message_retried = Signal()
"""With `message`, `exception` and `delay`, once the next attempt is stored."""

message_failed = Signal()
"""With `message` and `exception`, once the message is a dead letter."""
