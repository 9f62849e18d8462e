"""System checks. Those that need a connection run with `check --database`, and in the worker."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from importlib.util import find_spec
from typing import Any

from django.apps import apps
from django.conf import settings
from django.core.checks import CheckMessage, Error, Tags, Warning, register
from django.db import DEFAULT_DB_ALIAS, connections, models, router

from . import db
from .core import conf, encryption, middleware, registry
from .cron import declaring
from .cron.declaring import Schedule
from .db.base import Server
from .db.columns import shape_of
from .db.store import Store, database_of
from .exceptions import ConfigurationError, DelayQueueError
from .models import AbstractDelayedMessage, DelayedMessage
from .models.columns import Claimable
from .models.indexes import KeyConstraint

# Settings and databases


@register()
def check_settings(**kwargs: object) -> list[CheckMessage]:
    found: list[CheckMessage] = [
        Error(problem, hint=hint, id="delayqueue.E001") for problem, hint in conf.problems()
    ]
    return found + [message for server in servers() for message in server.check_settings()]


@register(Tags.database)
def check_servers(databases: Sequence[str] | None = None, **kwargs: object) -> list[CheckMessage]:
    if any(conf.problems()):
        return []
    asked = [server for server in servers() if server.connection.alias in (databases or ())]
    return [message for server in asked for message in server.check_server()]


@register(deploy=True)
def check_deployment(**kwargs: object) -> list[CheckMessage]:
    return [message for server in servers() for message in server.check_deployment()]


def servers() -> list[Server]:
    """The servers of the databases that hold queues."""
    aliases = {database_of(None, DelayedMessage)}
    aliases |= {using for queue in registry.kinds.values() if (using := queue.spec.using)}
    known = [connections[alias] for alias in sorted(aliases) if alias in connections.settings]
    # A project with no DATABASES, such as one that only builds its static files, has a dummy.
    return [db.server(each) for each in known if each.vendor != "unknown"]


# Other packages that change how a project reaches its database


@register()
def check_tenants(**kwargs: object) -> list[CheckMessage]:
    config = apps.get_app_config("django_delayqueue")
    spellings = {config.name, f"{type(config).__module__}.{type(config).__name__}"}
    return [
        Error(
            f"django_delayqueue is in {setting}. Each tenant's offers go to a table in its own "
            "schema, where no worker looks.",
            hint="List it among the shared apps only, and drop its tables from the tenants' "
            "schemas, where they hide the shared ones. Name the tenant in each message.",
            id="delayqueue.E011",
        )
        for setting, listed in _tenant_apps().items()
        if spellings.intersection(listed)
    ]


def _tenant_apps() -> dict[str, Sequence[str]]:
    """django-tenants' lists of the apps that have tables in each tenant's schema, by setting."""
    if not getattr(settings, "HAS_MULTI_TYPE_TENANTS", False):
        return {"TENANT_APPS": getattr(settings, "TENANT_APPS", ())}
    return {
        f"TENANT_TYPES[{name!r}]": kind.get("APPS", ())
        for name, kind in getattr(settings, "TENANT_TYPES", {}).items()
        if name != getattr(settings, "PUBLIC_SCHEMA_NAME", "public")
    }


@register(Tags.database)
def check_engines(databases: Sequence[str] | None = None, **kwargs: object) -> list[CheckMessage]:
    return [
        Error(
            f"The database {each.alias!r} is MariaDB, but {each.settings_dict['ENGINE']} takes it "
            "for MySQL, and writes SQL that MariaDB refuses.",
            hint="Use the ENGINE django.db.backends.mysql, with mysqlclient.",
            id="delayqueue.E010",
        )
        for each in (server.connection for server in servers())
        if each.alias in (databases or ()) and _mistakes_mariadb(each)
    ]


def _mistakes_mariadb(connection: Any) -> bool:
    version = getattr(connection, "mysql_server_info", "")
    return "mariadb" in version.lower() and not connection.mysql_is_mariadb


# Middleware


@register()
def check_middleware(**kwargs: object) -> list[CheckMessage]:
    if any(conf.problems()):  # another check reports them
        return []
    try:
        if not middleware.installed():
            return []
    except ConfigurationError as error:
        return [Error(str(error), 'Correct DELAYQUEUE["MIDDLEWARE"].', id="delayqueue.E008")]
    shapes = {}
    for queue in registry.kinds.values():
        with suppress(LookupError, ValueError, AttributeError):  # `check_queues` reports these
            if model := queue.spec.own_model:
                shapes[model] = shape_of(model)
    return [
        Warning(
            "A Queued model has no column for the context that middleware fills in, so its rows "
            "arrive without one.",
            hint="If its handler needs none, silence this check.",
            obj=model,
            id="delayqueue.W005",
        )
        for model, shape in shapes.items()
        if not shape.has_keys
    ]


# Declarations and tables


@register()
def check_queues(**kwargs: object) -> list[CheckMessage]:
    found = [message for queue in registry.kinds.values() for message in _check_queue(queue)]
    for kind, handlers in registry.startup_handlers.items():
        if len(handlers) > 1:
            problem = f"{kind!r} has more than one handler: {', '.join(map(str, handlers))}."
            hint = "Keep one, or give each a queue of its own."
            found.append(Error(problem, hint, id="delayqueue.E004"))
    return found


def _check_queue(queue: registry.Declaration) -> Iterator[CheckMessage]:
    try:
        store = Store.of(queue)
        if not issubclass(store.model, Claimable):
            raise LookupError(f"{store.model.__name__} is not a table of messages.")
        if not store.shape.has_keys:
            registry.queue_on(store.model)
            spec = queue.spec
            if spec.delivery == "at-most-once" or queue.schedules or spec.groups or spec.encrypted:
                raise LookupError(
                    "A Queued model takes no groups, schedules, encryption or at-most-once "
                    "delivery."
                )
        for handler in queue.handlers:
            if handler.where is not None:
                store.checked_filter(handler.where)
    except (DelayQueueError, LookupError, ValueError) as error:
        hint = "Check the queue's `model` and `using`, and its handler's `where`."
        yield Error(str(error), hint=hint, obj=queue, id="delayqueue.E005")
        return
    if not router.allow_migrate_model(store.using, DelayedMessage):
        yield Error(
            f"The queue is in the database {store.using!r}, where a router keeps this app's tables "
            "from being created. A queue needs them beside its messages, for state and history.",
            hint=f"Let allow_migrate() accept 'django_delayqueue' there, and run `migrate "
            f"--database {store.using}`. If the router has already made it skip the app, first "
            "run `migrate django_delayqueue zero --fake` on that database.",
            obj=queue,
            id="delayqueue.E007",
        )
    if store.using != DEFAULT_DB_ALIAS:
        yield Warning(
            f"The queue is in the database {store.using!r}, so its offers and exactly-once "
            "handlers do not commit together with writes to 'default'.",
            hint=f"Use atomic(using={store.using!r}), or offer in on_commit(). "
            "Then add this check to SILENCED_SYSTEM_CHECKS.",
            obj=queue,
            id="delayqueue.W004",
        )


@register()
def check_encryption(**kwargs: object) -> list[CheckMessage]:
    names = sorted(registry.encrypted_names())
    if not names or find_spec("cryptography"):
        return []
    problem = f"The queue {names[0]!r} is encrypted, but cryptography is not installed."
    return [Error(problem, encryption.NEEDS_EXTRA, id="delayqueue.E012")]


@register(Tags.models)
def check_tables(**kwargs: object) -> list[CheckMessage]:
    return [
        Error(
            "This table of messages lacks its automatic id, its unique key or one of its indexes.",
            hint="Leave `id` as it is. Declare `class Meta(AbstractDelayedMessage.Meta)`, and add "
            "to its `indexes` and `constraints` instead of replacing them.",
            obj=model,
            id="delayqueue.E006",
        )
        for model in apps.get_models()
        if issubclass(model, AbstractDelayedMessage) and not _has_id_and_indexes(model)
    ]


@register(Tags.models)
def check_relations(**kwargs: object) -> list[CheckMessage]:
    return [
        Error(
            f"This points to {field.related_model.__name__}, a table of messages. A message's row "
            "is deleted when it finishes, without Django's cascade. So the message could not be "
            "acked, and would run again and again.",
            hint="Put the foreign key on the message instead, or store the message's key. If this "
            "one may outlive the row, give it db_constraint=False and on_delete=DO_NOTHING.",
            obj=field,
            id="delayqueue.E009",
        )
        for model in apps.get_models(include_auto_created=True)
        for field in model._meta.local_fields
        if isinstance(field, models.ForeignKey)
        and isinstance(field.related_model, type)  # or Django reports that it names no model
        and issubclass(field.related_model, AbstractDelayedMessage)
        and not _may_dangle(field)
    ]


def _may_dangle(key: Any) -> bool:
    return not key.db_constraint and key.remote_field.on_delete is models.DO_NOTHING


def _has_id_and_indexes(model: type[AbstractDelayedMessage]) -> bool:
    meta = (model._meta.concrete_model or model)._meta
    declared = [index.fields for index in meta.indexes]
    return (
        meta.pk is meta.auto_field
        and any(isinstance(each, KeyConstraint) for each in meta.constraints)
        and all(index.fields in declared for index in DelayedMessage._meta.indexes)
    )


# Schedules


@register()
def check_schedules(**kwargs: object) -> list[CheckMessage]:
    known = [schedule for queue in registry.kinds.values() for schedule in queue.schedules]
    found: list[CheckMessage] = []
    usable = []
    for schedule in dict.fromkeys([*declaring.from_startup, *known]):
        errors = list(_check_queue_of(schedule))
        found += errors
        usable += [] if errors else [schedule]
    hint = "Correct the declaration. Within a queue, each schedule needs a name of its own."
    return found + [Error(text, hint, id="delayqueue.E020") for text in declaring.problems(usable)]


def _check_queue_of(schedule: Schedule) -> Iterator[CheckMessage]:
    queue = schedule.queue
    if registry.kinds.get(queue.kind) is not queue:
        yield Error(
            f"The {schedule} is on a Queue that another of the same name has displaced.",
            hint="Declare the queue once, and import it where the schedule is declared.",
            id="delayqueue.E021",
        )
    try:
        has_keys = issubclass(queue.spec.own_model or DelayedMessage, AbstractDelayedMessage)
    except (LookupError, TypeError, ValueError):
        has_keys = False
    if not has_keys:
        yield Error(
            f"The {schedule} needs a table of messages to install its ticks in.",
            hint="Move it to a queue whose `model` is unset, or is an AbstractDelayedMessage.",
            id="delayqueue.E022",
        )
