import pytest
from django.core.exceptions import FieldError
from django.db.models import Q

from django_delayqueue import Fail, InvalidArgument, Queue
from django_delayqueue.erasure import erase
from django_delayqueue.testing import drain
from tests.encryption.conftest import columns_with
from tests.task_backend import samples
from tests.task_backend.framework import backend
from tests.testapp.models import OwnMessage

pytestmark = pytest.mark.django_db(databases=["default", "other"])


def test_nothing_of_a_person_is_left_and_nothing_of_another_goes(settings):
    settings.TASKS = {"default": backend()}
    flows, parts = Queue("flows", keep=None), Queue("parts", keep=None, model=OwnMessage)
    leaves, polled = Queue("leaves", keep=None), Queue("polled")
    elsewhere = Queue("elsewhere", using="other")
    leaves.handler(lambda message: message.payload)

    @parts.handler
    def part(message):
        return message.gather("leaves", [leaves.child(message.payload)])

    @flows.handler
    def flow(message):
        name, ending = message.payload
        message.step("first", lambda: name)
        late = [parts.child(name, delay=3600)] * (ending != "succeeds")
        if ending == "fails":
            raise Fail(name)
        return message.gather("parts", [parts.child(name), *late])

    for name, person in (("alice", "user/7"), ("bob", "user/8")):
        for ending in ("succeeds", "waits", "fails"):
            flows.offer([name, ending], key=f"{person}/{ending}", group=person)
        polled.offer(name, group=person)
        elsewhere.offer(name, headers={"user": person})
        samples.add.using(group=person).enqueue(name, name)
    drain(raise_errors=False)
    flows.send_event("user/7/waits", "note", "alice")
    flows.send_event("user/8/waits", "note", "bob")
    running, before = polled.poll_many(2), columns_with("bob")
    assert columns_with("alice") == before > {"delayed_queue_step.result"}

    assert erase(Q(group="user/7") | Q(headers__user="user/7")) == 11

    assert columns_with("alice") == columns_with("user/7") == set()
    assert columns_with("bob") == before
    assert [message.ack() for message in running] == [False, True]
    assert [message.payload for message in elsewhere.poll_many(2)] == ["bob"]


def test_a_filter_that_chooses_nothing_or_does_not_fit_deletes_nothing():
    queue = Queue("jobs")
    queue.offer(1)

    for wrong in (Q(), "user/7"):
        with pytest.raises(InvalidArgument, match="a Q that chooses messages"):
            erase(wrong)
    with pytest.raises(FieldError):
        erase(Q(scheduledAt__isnull=False))
    assert queue.messages.count() == 1
