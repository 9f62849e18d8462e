"""Checks on settings and databases."""

from collections.abc import Sequence
from typing import Any

from django.core.checks import CheckMessage, Error, Tags, register
from django.db import connections

from .. import dialects
from ..core import conf, registry
from ..dialects.base import Server
from ..models import DelayedMessage
from ..storage.store import database_of


@register()
def check_settings(**kwargs: Any) -> list[CheckMessage]:
    found: list[CheckMessage] = [
        Error(problem, hint=hint, id="delayqueue.E001") for problem, hint in conf.problems()
    ]
    return found + [message for server in servers() for message in server.check_settings()]


@register(Tags.database)
def check_servers(databases: Sequence[str] | None = None, **kwargs: Any) -> list[CheckMessage]:
    if any(conf.problems()):
        return []
    asked = [server for server in servers() if server.connection.alias in (databases or ())]
    return [message for server in asked for message in server.check_server()]


@register(deploy=True)
def check_deployment(**kwargs: Any) -> list[CheckMessage]:
    return [message for server in servers() for message in server.check_deployment()]


def servers() -> list[Server]:
    aliases = {database_of(None, DelayedMessage)}
    aliases |= {using for queue in registry.kinds.values() if (using := queue.spec.using)}
    known = [connections[alias] for alias in sorted(aliases) if alias in connections.settings]
    # A project with no DATABASES, such as one that only builds its static files, has a dummy.
    return [dialects.server(each) for each in known if each.vendor != "unknown"]
