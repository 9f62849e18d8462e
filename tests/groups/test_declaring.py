import pytest
from django.db import models
from django.test.utils import isolate_apps

from django_delayqueue import ConfigurationError, Groups, InvalidArgument, Queue
from django_delayqueue.checks import check_queues
from django_delayqueue.models import AbstractDelayedMessage, DelayedMessage
from tests.groups.helpers import payloads
from tests.testapp.models import Invoice, OwnMessage


@pytest.mark.once
@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"ordered": "yes"}, "True or False"),
        ({"concurrency": 0}, "concurrency must be a whole number"),
        ({"rate": "fast"}, "rate must look like"),
        ({"debounce": 0}, "debounce must be above zero"),
        ({"ordered": True, "on_failure": "skip"}, "on_failure must be one of"),
        ({"on_failure": "continue"}, "needs ordered=True"),
        ({"ordered": True, "concurrency": 2}, "one run at a time"),
        ({"debounce": 1, "concurrency": 2}, "one run at a time"),
        ({"ordered": True, "debounce": 1}, "choose one"),
        ({"max_wait": 5}, "needs debounce"),
        ({"debounce": 5, "max_wait": 4}, "at least as long"),
    ],
)
def test_options_that_make_no_sense_are_refused(options, cause):
    with pytest.raises(InvalidArgument, match=cause):
        Groups(**options)


@pytest.mark.once
@pytest.mark.parametrize("groups", [Groups, {"ordered": True}, True])
def test_groups_takes_an_object(groups):
    with pytest.raises(InvalidArgument, match="groups takes an object"):
        Queue("jobs", groups=groups)


@pytest.mark.parametrize(
    ("group", "cause"), [("", "empty"), (7, "a string"), ("x" * 201, "too long"), ("a\0", "NUL")]
)
def test_a_group_has_the_limits_of_a_key(db, group, cause):
    with pytest.raises(InvalidArgument, match=f"The group .*{cause}"):
        Queue("jobs").offer(0, group=group)


def test_names_are_compared_exactly(make_queue):
    queue, names = make_queue(ordered=True), ["a", "A", "á", "a ", "%", 'x",\\{}', "🙂" * 200]
    for name in [*names, *names]:
        queue.offer(name, group=name)

    first = queue.poll_many(99)

    assert payloads(first) == [message.group for message in first] == names
    assert [queue.messages.in_group(name).count() for name in names] == [2] * len(names)
    queue.ack(first)
    assert sorted(payloads(queue.poll_many(99))) == sorted(names)


def test_without_groups_it_is_only_a_label(db):
    queue = Queue("jobs", keep=60)
    for key in "abc":
        queue.offer(key, key=key, group="g")
    queue.drop("c")

    assert queue.ack(queue.poll_many(9)) == 2
    assert queue.history.in_group("g").count() == 2


def test_another_group_makes_an_offer_different(db, now):
    def offer(group):
        return Queue("jobs").offer(0, key="k", at=now, group=group).outcome

    assert list(map(offer, ["a", "a", "b", None])) == ["created", "ignored", "updated", "updated"]
    assert DelayedMessage.objects.get().group is None


def test_a_queued_model_cannot_have_groups(db):
    with pytest.raises(ConfigurationError, match="Queued model"):
        Queue("jobs", model=Invoice, groups=Groups())

    queue = Queue("jobs", model=Invoice._meta.label, groups=Groups())
    assert any("Queued model" in message.msg for message in check_queues())
    with pytest.raises(ConfigurationError, match="rows of Invoice"):
        queue.poll()


def test_every_table_of_messages_has_groups(db):
    queue = Queue("jobs", model=OwnMessage, groups=Groups(ordered=True))
    queue.offer(1, group="a")
    queue.offer(2, group="a")
    assert [each.payload for each in queue.poll_many(2)] == [1]


@pytest.mark.once
@pytest.mark.parametrize("name", ["group", "context", "campaign", "workflow"])
@isolate_apps("tests.testapp")
def test_a_field_that_would_hide_one_of_the_queues_is_refused(name):
    body = {"__module__": "tests.testapp.models", name: models.IntegerField()}
    with pytest.raises(ConfigurationError, match=f"Lesson.{name} hides .* RenameField"):
        type("Lesson", (AbstractDelayedMessage,), body)
