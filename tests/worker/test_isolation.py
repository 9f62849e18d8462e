"""What goes wrong in one queue stays there."""

import pytest

from django_delayqueue.models import ArchivedMessage, DelayedMessage
from tests.support.waiting import wait_until

messages = DelayedMessage.objects


@pytest.mark.once
def test_a_claim_that_always_fails_stops_no_other_queue(project, declare):
    declare("""
        from datetime import date
        from django.db.models import Q

        Queue("broken").handler(where=Q(payload__json__day=date(2031, 3, 1)))(note)
        Queue("mail").handler(note)
    """)
    messages.offer("broken", {})
    project.worker().wait_for_log("Could not claim messages of 'broken'")

    for count in (1, 2, 3):
        messages.offer("mail", count)
        project.wait_for_records(count)

    assert messages.in_queue("broken").get().attemptCount == 0


@pytest.mark.once
@pytest.mark.only_on("postgresql", "mariadb", "mysql")
def test_a_database_that_is_down_costs_another_no_claim_ack_or_lease(
    project, declare, open_gate, server
):
    declare("""
        for name, using in (("far", "other"), ("near", "default")):
            @Queue(name, using=using, lease=2).handler
            def handle(message):
                note(message)
                gate(message.key)
    """)
    project.env["OTHER_DATABASE_URL"] = server.url
    project.manage("migrate", "django_delayqueue", "--database", "other")
    project.script("from django_delayqueue import Queue; Queue.named('far').offer(0, key='far')")
    worker = project.worker()
    project.wait_for_records(key="far")
    server.stop()
    open_gate("far")
    worker.wait_for_log("Could not store acks and renew leases in 'other'")

    messages.offer("near", 0, key="near")
    (start,) = project.wait_for_records(key="near")
    wait_until(lambda: messages.read("near", "near").scheduledAt.timestamp() > start["at"] + 4)
    open_gate("near")

    wait_until(lambda: not messages.exists())
    assert len(project.records(key="near")) == 1


@pytest.mark.once
def test_a_suspect_that_has_gone_holds_up_nothing(project, declare):
    declare("""
        Queue("jobs").handler(note)

        @Queue("reports").handler
        def report(message):
            note(message)
            gate("never opens")
    """)
    messages.offer("jobs", 0, key="suspect")
    messages.update(lapseCount=2)
    project.worker()
    wait_until(lambda: not messages.exists())
    messages.offer("reports", 0, key="long")
    project.wait_for_records(key="long")

    messages.offer("jobs", 0, key="fresh")

    assert project.wait_for_records(key="fresh")


@pytest.mark.once
def test_one_queues_timeout_does_not_bind_another(project, declare):
    declare("""
        import ctypes
        from django_delayqueue.worker.supervision import watchdog
        watchdog.FROZEN_PATIENCE = 1.5

        Queue("brief", timeout=0.1).handler(note)

        @Queue("patient", keep=None).handler
        def handle(message):
            ctypes.PyDLL(None).sleep(3)  # with the GIL
    """)
    messages.offer("patient", 0)

    assert project.worker("--burst").wait() == 0
    assert ArchivedMessage.objects.succeeded().get().attemptCount == 1
