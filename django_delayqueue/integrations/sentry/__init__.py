"""Errors, queue spans and cron check-ins, for sentry-sdk 2 and 3."""

from importlib.util import find_spec

from ...exceptions import ConfigurationError

if find_spec("sentry_sdk") is None:
    raise ConfigurationError(
        "This middleware needs sentry-sdk: install django-delayqueue with its `sentry` extra."
    )

from .check_ins import CheckInMiddleware
from .reporting import SentryMiddleware

__all__ = ["CheckInMiddleware", "SentryMiddleware"]
