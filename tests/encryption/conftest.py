import io
from datetime import UTC, datetime

import pytest
from django.apps import apps
from django.core.management import call_command
from django.db import connection

from django_delayqueue.campaigns import publishing, staging
from django_delayqueue.models.pipeline import StagedChunk
from tests.cron.conftest import timeline  # noqa: F401

SECRET = "hunter2-marker"
OLD, NEW = "o" * 32, "n" * 32


def columns_with(marker=SECRET):
    """Every column of every table that holds the marker, read without the models' fields."""
    found = set()
    with connection.cursor() as cursor:
        for model in apps.get_models():
            if model._meta.managed and not model._meta.proxy:
                table = model._meta.db_table
                cursor.execute(f"SELECT * FROM {connection.ops.quote_name(table)}")
                names = [column[0] for column in cursor.description]
                for row in cursor.fetchall():
                    values = [bytes(v) if isinstance(v, memoryview) else v for v in row]
                    pairs = zip(names, values, strict=True)
                    found |= {f"{table}.{name}" for name, v in pairs if marker in repr(v)}
    if any(marker in repr(staging.Rows.of(chunk)) for chunk in StagedChunk.objects.all()):
        found.add("delayed_queue_staged.rest")
    return found


@pytest.fixture
def use_keys(settings):
    def use(*secrets):
        settings.DELAYQUEUE = {**getattr(settings, "DELAYQUEUE", {}), "ENCRYPTION_KEYS": secrets}

    return use


@pytest.fixture
def command(monkeypatch):
    """Runs a subcommand of `delayqueue`, and returns what it printed."""
    monkeypatch.setattr(publishing, "SINGLE_WRITER_PAUSE", 0)

    def run(*arguments):
        call_command("delayqueue", *arguments, stdout=(output := io.StringIO()), stderr=output)
        return output.getvalue()

    return run


@pytest.fixture
def now():
    return datetime(2031, 3, 1, 12, tzinfo=UTC)
