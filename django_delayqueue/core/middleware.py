"""Loading the project's middleware, and nesting its hooks."""

from __future__ import annotations

import inspect
import json
import logging
from contextlib import AbstractContextManager, ExitStack, nullcontext
from functools import cache, partial
from typing import TYPE_CHECKING, Any, cast

from django.core.signals import setting_changed
from django.dispatch import receiver
from django.utils.module_loading import import_string

from ..exceptions import ConfigurationError
from . import conf

if TYPE_CHECKING:
    from ..middleware import Middleware

logger = logging.getLogger("django_delayqueue")

AROUND = ("around_offer", "around_run", "around_step")
HOOKS = (*AROUND, "batch_key", "attempt_failed", "worker_stopped")


@cache
def installed() -> tuple[Middleware, ...]:
    """One object of each class, outermost first."""
    return tuple(map(_load, conf.options().MIDDLEWARE))


def around(hook: str, *arguments: object) -> ExitStack:
    """Enter one hook of every middleware, for a `with` statement to leave."""
    stack = ExitStack()
    try:
        for each in installed():
            manager = getattr(each, hook)(*arguments)
            if type(manager) is nullcontext:  # as from every hook that is not overridden
                continue
            if not hasattr(manager, "__enter__"):
                raise _not_a_context_manager(type(each), hook)
            manager.__enter__()
            stack.push(partial(_exit, manager))
    except BaseException:
        with stack:  # so that the hooks which have been entered see the exception
            raise
    return stack


def batch_key(queue: Any, stored_context: str | None) -> object:
    """Ask every middleware for a message's key. One that equals no other means: run it alone."""
    context, keys = json.loads(stored_context or "{}"), []
    for each in installed():
        try:
            keys.append(each.batch_key(queue, context if isinstance(context, dict) else {}))
        except Exception:
            logger.exception("%s.batch_key raised, so a message runs alone.", type(each).__name__)
            return object()
    return keys


def _exit(manager: AbstractContextManager[object], *exception: Any) -> None:
    # Its answer is dropped, because a failure that it swallowed would pass for a success.
    manager.__exit__(*exception)


def _load(path: str) -> Middleware:
    try:
        found = import_string(path)
    except ImportError as error:
        raise ConfigurationError(f"Cannot import the middleware {path!r}: {error}") from error
    if not (inspect.isclass(found) and all(hasattr(found, hook) for hook in HOOKS)):
        raise ConfigurationError(f"{path!r} is not a subclass of django_delayqueue.Middleware.")
    for hook in HOOKS:
        method = getattr(found, hook)
        if hook in AROUND and inspect.isgeneratorfunction(method):
            raise _not_a_context_manager(found, hook)
        if _is_async(inspect.unwrap(method)):
            raise ConfigurationError(
                f"{path}.{hook} is async. Make it a plain method, which serves async handlers too."
            )
    return cast("Middleware", found())


def _is_async(function: object) -> bool:
    return inspect.iscoroutinefunction(function) or inspect.isasyncgenfunction(function)


def _not_a_context_manager(middleware: type, hook: str) -> ConfigurationError:
    return ConfigurationError(
        f"{middleware.__module__}.{middleware.__qualname__}.{hook} gives no context manager. "
        "Decorate it with @contextmanager, and yield once."
    )


@receiver(setting_changed)
def _forget_installed(setting: str, **kwargs: object) -> None:
    if setting == "DELAYQUEUE":
        installed.cache_clear()
