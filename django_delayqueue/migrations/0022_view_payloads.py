from typing import Any

from django.apps import apps as installed
from django.contrib.auth import get_permission_codename
from django.db import migrations
from django.db.models import Q

from ..models import AbstractDelayedMessage, ArchivedMessage


def grant(apps: Any, schema_editor: Any) -> None:
    """Let the users and groups who may change messages go on seeing payloads.

    It uses today's models. A dependency on auth's migrations would be broken in a project that
    installs that app only later.
    """
    model, using = installed.get_model("auth", "Permission"), schema_editor.connection.alias
    tables = schema_editor.connection.introspection.table_names()
    if model._meta.db_table not in tables:
        return
    permissions = model._base_manager.using(using)
    may_change = list(permissions.filter(_to_change_messages()).values_list("pk", flat=True))
    if not may_change:  # a new database, whose permissions are made once `migrate` has finished
        return
    content_types = installed.get_model("contenttypes", "ContentType")._base_manager.using(using)
    message, _ = content_types.get_or_create(app_label="django_delayqueue", model="delayedmessage")
    new, _ = permissions.get_or_create(
        content_type=message, codename="view_payloads", defaults={"name": "Can view payloads"}
    )
    holders: Any
    for holders in model._meta.related_objects:
        if holders.many_to_many and holders.through._meta.db_table in tables:
            grants = holders.through._base_manager.using(using)
            holder, held = holders.field.m2m_field_name(), holders.field.m2m_reverse_field_name()
            ids = grants.filter(**{f"{held}__in": may_change}).values_list(holder, flat=True)
            for id in set(ids):
                grants.get_or_create(**{f"{holder}_id": id, held: new})


def _to_change_messages() -> Q:
    """Matches the permission to change any table of messages, a project's own too."""
    found = Q()
    for model in installed.get_models():
        if issubclass(model, AbstractDelayedMessage | ArchivedMessage):
            codename = get_permission_codename("change", model._meta)
            found |= Q(content_type__app_label=model._meta.app_label, codename=codename)
    return found


class RunWhereUsersAre(migrations.RunPython):
    """Runs in the database or schema of the auth app, which need not be that of the queues."""

    def database_forwards(self, app_label: str, *args: Any, **kwargs: Any) -> None:
        if installed.is_installed("django.contrib.auth"):  # a router may look the app up
            super().database_forwards("auth", *args, **kwargs)


class Migration(migrations.Migration):
    dependencies = [("django_delayqueue", "0021_celery")]

    operations = [
        migrations.AlterModelOptions(
            name="delayedmessage",
            options={
                "permissions": [("view_payloads", "Can view payloads")],
                "verbose_name": "message",
                "verbose_name_plural": "messages",
            },
        ),
        RunWhereUsersAre(grant, migrations.RunPython.noop, hints={"model_name": "permission"}),
    ]
