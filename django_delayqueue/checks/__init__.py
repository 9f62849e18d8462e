"""System checks. Those that need a connection run with `check --database`, and in the worker."""

from . import integrations, middleware, queues, schedules, setup

__all__ = ["integrations", "middleware", "queues", "schedules", "setup"]
