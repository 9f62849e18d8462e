"""Checking that the database is reachable and migrated before a command uses it."""

from collections.abc import Iterable

from django.core.management import CommandError
from django.db import DEFAULT_DB_ALIAS, Error, connections
from django.db.migrations.executor import MigrationExecutor

from ..storage.store import Store


def require_migrated(stores: Iterable[Store]) -> None:
    labels: dict[str, set[str]] = {}
    for store in stores:
        labels.setdefault(store.using, {"django_delayqueue"}).add(store.model._meta.app_label)
    for alias, apps in labels.items():
        try:
            executor = MigrationExecutor(connections[alias])
        except Error as error:
            raise CommandError(f"Cannot reach the database {alias!r}: {error}") from error
        targets = [node for node in executor.loader.graph.leaf_nodes() if node[0] in apps]
        if plan := executor.migration_plan(targets):
            flag = "" if alias == DEFAULT_DB_ALIAS else f" --database {alias}"
            raise CommandError(
                f"The migration {plan[0][0]} has not been applied. Run `manage.py migrate{flag}`."
            )
