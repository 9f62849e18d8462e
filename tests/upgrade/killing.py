"""Stops `migrate` at each of its statements, and runs it again. For a project's process."""

import itertools
import re
from contextlib import contextmanager, nullcontext

from django.apps import apps
from django.core.management import call_command
from django.db import connection, connections
from django.db.models.signals import pre_migrate

from django_delayqueue.apps import before_migrate

CHANGES = re.compile(r"\s*(ALTER|CREATE|DROP|RENAME|INSERT|UPDATE|DELETE)\b", re.IGNORECASE)


class Killed(BaseException):
    pass


def migrate(*target):
    call_command("migrate", *target, verbosity=0, skip_checks=True)


@contextmanager
def as_released():
    """Run migrations in Django's own way, as 0.1 and 0.2.0 did."""
    config = apps.get_app_config("django_delayqueue")
    assert pre_migrate.disconnect(before_migrate, sender=config)
    yield
    pre_migrate.connect(before_migrate, sender=config)


def migrate_until(statement, *target):
    """Lose the connection just before this change, as a killed process does. False if it ended."""
    seen = itertools.count()

    def kill(execute, sql, params, many, context):
        if CHANGES.match(sql) and next(seen) >= statement:
            raise Killed
        return execute(sql, params, many, context)

    try:
        with connection.execute_wrapper(kill):
            migrate(*target)
    except Killed:
        return True
    finally:
        connection.close()
        del connections["default"]  # Django may have left a transaction open in it
    return False


def schema():
    """Every table's columns, indexes and settings, in the database's own words."""
    with connection.cursor() as cursor:

        def rows(sql):
            cursor.execute(sql)
            return [str(row) for row in cursor.fetchall()]

        if connection.vendor == "sqlite":
            return sorted(rows("SELECT name, sql FROM sqlite_master"))
        if connection.vendor == "mysql":
            tables = connection.introspection.table_names()
            made = [rows(f"SHOW CREATE TABLE {table}")[0] for table in tables]
            return [re.sub(r" AUTO_INCREMENT=\d+", "", each) for each in made]
        ours = "relnamespace = 'public'::regnamespace"
        return sorted(
            rows(
                "SELECT table_name, column_name, data_type, character_maximum_length, is_nullable, "
                "column_default, collation_name FROM information_schema.columns "
                "WHERE table_schema = 'public'"
            )
            + rows(
                "SELECT relname, reloptions, indisvalid, pg_get_indexdef(indexrelid) "
                f"FROM pg_class LEFT JOIN pg_index ON oid = indexrelid WHERE {ours}"
            )
            + rows("SELECT conname, pg_get_constraintdef(oid) FROM pg_constraint")
        )


def kill_at_each_statement(app, before, name, first_run=nullcontext):
    """Take `app` from one migration to another once for each statement. Says how many there are."""
    with first_run():
        migrate(app, name)
    expected = schema()
    statement = 0
    while True:
        migrate(app, before)
        with first_run():
            if not migrate_until(statement, app, name):
                return statement
        migrate(app, name)
        differences = set(schema()) ^ set(expected)
        assert not differences, f"{name}, killed at statement {statement}: {differences}"
        statement += 1
