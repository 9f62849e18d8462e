"""Each driver has its own way to show that a handler used it behind Django's back."""

from textwrap import dedent

import pytest

from django_delayqueue import Offer
from django_delayqueue.models import DelayedMessage
from tests.worker import test_database_sessions as sessions
from tests.worker.conftest import PRELUDE


def try_the_driver(project, **settings):
    handlers = "\n    Queue('jobs').handler(handle)\n    Queue('plain').handler(work)"
    source = sessions.TOOLS + sessions.WAYS + sessions.HARMLESS + handlers
    project.write(PRELUDE + dedent(source), **settings)
    sessions.try_each_twice(project, sessions.EVERYWHERE)

    DelayedMessage.objects.offer_batch("plain", map(Offer, range(3)))
    sessions.run_worker(project)
    assert len({each["line"] for each in project.records(seen=0)}) == 1


@pytest.mark.only_on("postgresql", "mariadb")
def test_only_a_changed_session_is_replaced(project):
    try_the_driver(project)


@pytest.mark.only_on("mysql")
def test_so_it_is_with_mysqls_own_connector(project):
    project.env["DJANGO_SETTINGS_MODULE"] = "settings"
    try_the_driver(project, database={"ENGINE": "mysql.connector.django"})
