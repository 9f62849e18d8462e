import pytest
import time_machine
from django.urls import reverse
from django.utils import timezone

from django_delayqueue import Backoff, Fail, Queue
from django_delayqueue.core import encryption
from django_delayqueue.models import ArchivedMessage, DelayedMessage
from django_delayqueue.testing import drain
from tests.encryption.conftest import NEW, OLD, SECRET, columns_with
from tests.encryption.test_messages import redeclare, undeclare

pytestmark = pytest.mark.django_db


def refuse():
    raise LookupError(SECRET)


def start_flow(*, parent, child, **options):
    """Run a workflow of every sort of record, up to its wait for the event "go"."""
    flows = Queue("flows", encrypted=parent, keep=None, **options)
    parts = Queue("parts", encrypted=child)

    @parts.handler
    def part(message):
        if message.payload:
            return SECRET
        raise Fail(SECRET)

    @flows.handler
    def flow(message):
        good, bad = message.gather("all", [parts.child(1), parts.child(0)], return_exceptions=True)
        with pytest.raises(LookupError, match=SECRET):
            message.using(retry=Backoff(max_attempts=2, first=0)).step("refused", refuse)
        return [good, bad.error, message.step("own", lambda: SECRET), message.receive_event("go")]

    flows.offer(1, key="k")
    drain(raise_errors=False)
    ArchivedMessage.objects.in_queue(parts).delete()
    return flows


RESULT = [SECRET, f"Fail: {SECRET}", SECRET, SECRET]


@pytest.mark.parametrize(("parent", "child"), [(True, True), (True, False), (False, True)])
def test_records_and_childrens_results_are_encrypted_if_either_queue_is(parent, child):
    flows = start_flow(parent=parent, child=child)
    assert columns_with() == set()

    flows.send_event("k", "go", SECRET if parent else None)
    drain()

    assert columns_with() == set()
    assert flows.result("k").value == [*RESULT[:3], SECRET if parent else None]


def test_the_command_encrypts_a_waiting_workflow_and_moves_it_to_a_new_key(use_keys, command):
    use_keys(OLD)
    flows = start_flow(parent=False, child=False)
    flows.send_event("k", "go", SECRET)
    assert columns_with() == {"delayed_queue_step.result", "delayed_queue_child_result.result"}

    redeclare(flows, encrypted=True)
    command("encrypt")
    assert columns_with() == set()
    use_keys(NEW, OLD)
    command("encrypt")
    use_keys(NEW)

    assert columns_with(encryption.Key.of(OLD).head.decode()) == set()
    drain()
    assert flows.result("k").value == RESULT


@pytest.mark.parametrize("delivery", ["at-least-once", "exactly-once"])
def test_a_workflow_waits_for_the_key_of_an_event(use_keys, delivery, admin_client):
    use_keys(OLD)
    flows = start_flow(parent=True, child=True, delivery=delivery)
    page = reverse("admin:django_delayqueue_delayedmessage_change", args=[flows.read("k").pk])
    assert f"LookupError: {SECRET}" in admin_client.get(page).text
    use_keys(NEW, OLD)
    flows.send_event("k", "go", SECRET)

    use_keys(OLD)
    drain()
    row = flows.read("k")
    assert (row.attemptCount, row.failureCount) == (0, 0)
    assert row.lockOwner == "a missing encryption key"
    use_keys(NEW)
    assert admin_client.get(page).status_code == 200

    use_keys(NEW, OLD)
    with time_machine.travel(timezone.now()) as clock:
        clock.shift(61)
        drain()
    assert flows.result("k").value == RESULT


def test_an_event_is_encrypted_by_a_process_that_lacks_the_queue_or_as_it_moves_there():
    plain, secret = Queue("plain"), Queue("secret", encrypted=True)
    plain.offer(1, key="k")
    plain.send_event("k", "early", SECRET)
    assert plain.poll().move(secret)
    undeclare("secret")

    assert DelayedMessage.objects.send_event("secret", "k", "late", SECRET)
    assert columns_with() == set()


def test_a_dead_letter_whose_event_came_late_waits_for_it_again():
    flows = Queue("flows", encrypted=True, keep=None)
    flows.handler(lambda message: message.receive_event("go", timeout=0))
    flows.offer(1, key="k")
    drain(raise_errors=False)

    assert ArchivedMessage.objects.failed().requeue() == 1
    flows.send_event("k", "go", SECRET)
    drain()
    assert flows.result("k").value == SECRET
