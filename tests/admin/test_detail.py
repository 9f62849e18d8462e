import base64
from dataclasses import dataclass
from datetime import timedelta

import pytest
from django.utils import timezone

from django_delayqueue import JSON, Bytes, Queue, Text
from django_delayqueue.models import DelayedMessage
from tests.admin.pages import MESSAGES, log, notices, page_of, submit, text

ADD = f"{MESSAGES}add/"


@dataclass
class Contact:
    name: str


def test_the_page_says_why_a_message_waits(boss, queue):
    queue.offer({"order": 3345}, key="a", headers={"trace": "t1"})
    envelope = queue.poll(owner="ada")
    envelope.progress(3, 4)
    running = text(boss.get(page_of(queue.read("a"))))
    for part in ("Holder ada", "Lease ends", "3 / 4", '"order": 3345', '"trace": "t1"'):
        assert part in running
    try:
        raise KeyError("email")
    except KeyError as error:
        envelope.fail(error)
    DelayedMessage.objects.all().reschedule(delay=timedelta(hours=3))
    queue.pause()
    assert "No live worker" not in text(boss.get(page_of(queue.read("a"))))  # it is polled
    queue.handler(print)
    with timezone.override("Asia/Tokyo"):
        page = text(boss.get(page_of(queue.read("a"))))
    for part in (
        "March 2, 2031, 00:00:00 JST (in 3 hours)",
        'raise KeyError("email")',
        "Its queue is paused.",
        "No live worker serves its queue.",
    ):
        assert part in page


@pytest.mark.parametrize(
    ("kind", "data", "shown"),
    [
        ("jobs|bytes", b"\x00\xffab", "0000 00 ff 61 62 ..ab"),
        ("jobs|json", b'{"a":', "cannot be decoded"),
        ("jobs|json", b"\xff", "cannot be decoded"),
        ("jobs|json", b'"\\ud800"', r"\ud800"),
        ("jobs|json", b"[" * 100_000, "cannot be decoded"),
        ("jobs|avro", b"abc", "no serializer for this queue's format, “avro”"),
        ("no separator", b"abc", "declares no serializer"),
        ("jobs|text", b"x" * 300_000, "only the beginning is shown"),
        ("jobs|task", b'{"task": "a.b", "args": [1], "kwargs": {"to": "x"}}', "a.b(1, to='x')"),
        ("jobs|task", b"[]", "[]"),
    ],
    ids=range(10),
)
def test_any_payload_can_be_seen_and_downloaded(boss, kind, data, shown):
    times = {"scheduledAt": 2**62, "scheduledAtInitially": 0, "createdAt": -1}
    odd = {"trail": [1, {"at": "x"}], "progress": [], "headers": [1]}
    row = DelayedMessage.objects.create(pKind=kind, pKey="a", payload=data, **times, **odd)
    page = boss.get(page_of(row))
    assert shown in text(page)
    assert len(page.content) < 50_000
    download = boss.get(page_of(row, "payload"))
    assert download.content == data
    assert download["Content-Disposition"].startswith("attachment")
    for url in (page_of(row, "edit"), MESSAGES, ADD, "/admin/django_delayqueue/queuestate/"):
        assert boss.get(url, follow=True).status_code == 200


@pytest.mark.parametrize("object_id", ["7", "x", "9" * 19, "9" * 40, "1-in-nowhere", "%C2%B2"])
def test_a_message_that_is_gone(boss, object_id):
    for page in ("change", "edit", "payload"):
        [notice] = notices(boss.get(f"{MESSAGES}{object_id}/{page}/", follow=True))
        assert "no longer here" in notice


def test_adding_goes_through_the_serializer_and_replaces_nothing(boss):
    contacts = Queue("contacts", serializer=JSON(Contact))
    form, given = boss.get(ADD), {"queue": "contacts", "key": "a", "payload": '{"name": "Ada"}'}
    for wrong in [{"payload": '{"name": 1}'}, {"payload": "{"}, {"headers": "[1]"}, {"queue": "x"}]:
        assert submit(form, **given | wrong).context["form"].errors, wrong
    submit(form, **given, priority=5, headers='{"by": "hand"}')
    again = submit(form, **given | {"payload": '{"name": "Bob"}'})
    assert "has a message with this key already" in text(again)
    assert contacts.read("a").priority == 5
    envelope = contacts.poll()
    assert (envelope.payload, envelope.headers) == (Contact("Ada"), {"by": "hand"})
    assert log() == [("contacts: a", "Added.")]


@pytest.mark.parametrize(
    ("serializer", "old", "typed", "new"),
    [
        (JSON(), {"n": 2**70}, {"payload": '{"n": 2}'}, {"n": 2}),
        (Text(), "\n a\n", {"payload": "a\r\nb"}, "a\nb"),
        (Text(), "a\r\n", {"payload": "b"}, "b"),
        (Bytes(), b"\0\xff", {"payload": base64.b64encode(b"\1").decode(), "is_base64": 1}, b"\1"),
    ],
)
def test_editing_changes_the_payload_alone(boss, serializer, old, typed, new):
    queue = Queue("jobs", serializer=serializer)
    queue.offer(old, key="a", priority=3)
    before = queue.read("a")
    form = boss.get(page_of(before, "edit"))
    submit(form, **form.context["form"].initial)
    assert queue.read("a").payload == before.payload
    assert notices(submit(form, **typed)) == ["The payload was changed."]
    after = queue.read("a")
    assert (after.priority, after.scheduledAt) == (3, before.scheduledAt)
    assert queue.poll().payload == new


@pytest.mark.parametrize("meanwhile", ["offered", "edited", "claimed"])
def test_a_stale_edit_saves_nothing(boss, queue, meanwhile):
    queue.offer(1, key="a")
    form = boss.get(page_of(queue.read("a"), "edit"))
    {
        "offered": lambda: queue.offer(2, key="a"),
        "edited": lambda: submit(form, payload="2"),
        "claimed": queue.poll,
    }[meanwhile]()
    current = queue.read("a")
    assert submit(form, payload="3").context["form"].non_field_errors()
    assert (queue.read("a").payload, queue.read("a").lockUuid) == (
        current.payload,
        current.lockUuid,
    )
