"""The DELAYQUEUE setting."""

import difflib
import math
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields
from datetime import timedelta
from functools import cache
from typing import Any

from django.conf import settings
from django.core.signals import setting_changed
from django.dispatch import receiver

from ..exceptions import ConfigurationError


def _option(default: object, expected: str, accepts: Callable[[Any], bool]) -> Any:
    return field(default=default, metadata={"expected": expected, "accepts": accepts})


def _flag(default: bool) -> Any:
    return _option(default, "True or False", lambda value: isinstance(value, bool))


def _count(default: int, least: int) -> Any:
    expected = f"a whole number, {least} or more"
    return _option(default, expected, lambda value: type(value) is int and value >= least)


def _seconds(default: float) -> Any:
    return _option(
        default,
        "a timedelta or a number of seconds, above zero",
        lambda value: type(value) in (int, float) and 0 < value < math.inf,
    )


def _seconds_or_none(default: float) -> Any:
    seconds = _seconds(default).metadata
    expected = f"{seconds['expected']}, or None"
    return _option(default, expected, lambda value: value is None or seconds["accepts"](value))


def _is_paths(value: object) -> bool:
    return isinstance(value, list | tuple) and all(isinstance(path, str) for path in value)


def _is_secrets(value: object) -> bool:
    if not (isinstance(value, list | tuple) and value):
        return value is None
    return all(isinstance(each, str | bytes) and len(each) >= 32 for each in value)


@dataclass(frozen=True, repr=False)  # it may hold secrets
class Options:
    """Each option with its default, and what it accepts."""

    MAX_PAYLOAD_BYTES: int = _count(4 * 1024 * 1024, least=1)
    MAX_BATCH_SIZE: int = _count(2000, least=1)
    NOTIFY: bool = _flag(True)
    POLL_INTERVAL: float = _seconds(0.2)
    NOTIFIED_POLL_INTERVAL: float = _seconds(1.0)
    DB_RETRIES: int = _count(6, least=0)
    DB_RETRY_DELAY: float = _seconds(0.05)
    DB_RETRY_MAX_DELAY: float = _seconds(2.0)
    PRUNE_ONLY_EXPORTED: bool | None = _option(
        None, "True, False or None", lambda value: isinstance(value, bool | None)
    )
    SWEEP_INTERVAL: float | None = _seconds_or_none(60.0)
    METRICS: bool = _flag(True)
    KEEP_STATISTICS: float | None = _seconds_or_none(400 * 86_400.0)
    MAIL: Mapping[str, Any] | None = _option(
        None, "a dict of options", lambda value: isinstance(value, dict | None)
    )
    MIDDLEWARE: Sequence[str] = _option((), "a list of the dotted paths of classes", _is_paths)
    ENCRYPTION_KEYS: Sequence[str | bytes] | None = _option(
        None, "a list of random secrets of 32 characters or more, the newest first", _is_secrets
    )


def _given() -> Any:
    given = getattr(settings, "DELAYQUEUE", {})
    if not isinstance(given, dict):
        return given
    return {
        name: value.total_seconds() if isinstance(value, timedelta) else value
        for name, value in given.items()
    }


def problems() -> Iterator[tuple[str, str]]:
    """Yield what is wrong with the setting, each with a hint."""
    given = _given()
    if not isinstance(given, dict):
        yield "DELAYQUEUE is not a dict.", 'Write it like DELAYQUEUE = {"POLL_INTERVAL": 0.5}.'
        return
    known = {option.name: option.metadata for option in fields(Options)}
    for name, value in given.items():
        if name not in known:
            close = difflib.get_close_matches(str(name).upper(), known, n=1)
            hint = f"Did you mean {close[0]!r}?" if close else f"Use one of {', '.join(known)}."
            yield f"DELAYQUEUE has no option {name!r}.", hint
        elif not known[name]["accepts"](value):
            shown = "what it is now" if name == "ENCRYPTION_KEYS" else repr(value)
            yield f"DELAYQUEUE[{name!r}] cannot be {shown}.", f"Use {known[name]['expected']}."


@cache
def options() -> Options:
    """The checked setting. Raises ConfigurationError if it is wrong."""
    for problem, hint in problems():
        raise ConfigurationError(f"{problem} {hint}")
    return Options(**_given())


def celery_database() -> str | None:
    """The alias in Celery's broker URL, which may be empty. None if that broker is not ours."""
    url = getattr(settings, "CELERY_BROKER_URL", None) or getattr(settings, "BROKER_URL", None)
    scheme, _, alias = str(os.environ.get("CELERY_BROKER_URL") or url).partition("://")
    return alias.strip("/") if scheme == "delayqueue" else None


@receiver(setting_changed)
def _forget_options(setting: str, **kwargs: object) -> None:
    if setting == "DELAYQUEUE":
        options.cache_clear()
