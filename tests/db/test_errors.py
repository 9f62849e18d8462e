"""Each driver reports the server's errors in its own way."""

import pytest
from django.db import transaction

from django_delayqueue.models import DelayedMessage

COUNT_TRIES = """
from django.db import OperationalError, connection
from django_delayqueue.models import DelayedMessage

def note_failure(execute, *arguments):
    try:
        return execute(*arguments)
    except OperationalError:
        record(event="try")
        raise

try:
    with connection.execute_wrapper(note_failure):
        DelayedMessage.objects.offer("jobs", 2, key="held")
except OperationalError as error:
    record(event="raised", error=type(error.__cause__).__name__)
"""


@pytest.mark.only_on("postgresql")
@pytest.mark.parametrize("driver", ["psycopg", "psycopg2"])
def test_an_offer_past_the_statement_timeout_is_not_tried_again(project):
    project.write("", database={"OPTIONS": {"options": "-c statement_timeout=500"}})
    with transaction.atomic():
        DelayedMessage.objects.offer("jobs", 1, key="held")
        project.script(COUNT_TRIES)
    assert project.records() == [{"event": "try"}, {"event": "raised", "error": "QueryCanceled"}]
