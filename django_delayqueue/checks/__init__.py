"""System checks. Those that need a connection run with `check --database`, and in the worker."""

from . import queues, schedules, setup

__all__ = ["queues", "schedules", "setup"]
