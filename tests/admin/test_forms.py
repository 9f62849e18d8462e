"""Forms open with what is there, change only what was changed, and speak people's words."""

import json
import re
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

import pytest
from hypothesis import given
from hypothesis import strategies as st

from django_delayqueue import JSON, Offer, Queue, Text
from django_delayqueue.admin import payloads
from django_delayqueue.models import ArchivedMessage, DelayedMessage
from tests.admin.pages import ARCHIVE, MESSAGES, choose, log, notices, page_of, submit, text

ADD = f"{MESSAGES}add/"
EXACT = '{"amount":12345678901234567.89,"rate":1.10,"big":1E3,"name":"Ada"}'


@dataclass
class Contact:
    name: str


def shown(response):
    """The values that a browser would post if nothing was touched."""
    form = response.context["form"]
    values = {field.name: field.field.widget.format_value(field.value()) for field in form}
    return {name: value.replace("\n", "\r\n") for name, value in values.items() if value}


@pytest.mark.parametrize("stored", [EXACT, ' {"a": "\\u00e9", "a" : -0.0}\r\n', '{"broken'])
def test_opening_and_saving_a_payload_changes_no_byte(boss, queue, stored):
    queue.offer(1, key="a")
    queue.messages.update(payload=stored.encode())
    form = boss.get(page_of(queue.read("a"), "edit"))
    assert "nothing was saved" in notices(submit(form, **shown(form)))[0]
    assert (queue.read("a").payload, log()) == (stored.encode(), [])


@pytest.mark.parametrize("schema", [None, Contact])
def test_what_was_not_edited_keeps_its_digits(boss, db, schema):
    queue = Queue("jobs", serializer=JSON(schema))
    submit(boss.get(ADD), queue="jobs", key="a", payload=EXACT)
    assert '"amount": 12345678901234567.89' in text(boss.get(page_of(queue.read("a"))))
    form = boss.get(page_of(queue.read("a"), "edit"))
    submit(form, payload=shown(form)["payload"].replace("Ada", "Bob"))
    assert queue.messages.get(payload__json__name="Bob").payload.decode() == EXACT.replace(
        "Ada", "Bob"
    )


def test_a_number_that_a_database_may_refuse_breaks_no_search(boss, queue):
    submit(boss.get(ADD), queue="jobs", payload='{"n": 1e-999999}')
    assert (queue.messages.count(), queue.messages.filter(payload__json__n=1).count()) == (1, 0)


@pytest.mark.once
@given(
    st.recursive(
        st.none() | st.integers() | st.text('"\\{}[]:, \né'),
        lambda inner: st.lists(inner) | st.dictionaries(st.text('"{['), inner),
    )
)
def test_json_is_laid_out_as_python_would(value):
    laid_out, _ = payloads.for_editing(Queue.of_kind("jobs|json"), json.dumps(value).encode())
    assert laid_out == json.dumps(value, indent=2, ensure_ascii=False)


def test_forms_open_with_current_values(boss, queue, settings):
    settings.TIME_ZONE = "Europe/Berlin"
    queue.offer_batch([Offer(1, key="a", delay=3630, priority=7), Offer(1, key="b")])
    listed = boss.get(MESSAGES, {"queue": "jobs"})
    assert shown(choose(listed, "prioritize", "a")) == {"priority": "7"}
    assert shown(choose(listed, "prioritize")) == shown(choose(listed, "reschedule")) == {}
    [link] = re.findall(r'href="([^"]*/add/\?[^"]*)"', listed.text)
    assert boss.get(link).context["form"]["queue"].value() == "jobs"

    form = choose(listed, "reschedule", "a")
    assert shown(form)["at"] == "2031-03-01T14:00"
    assert "either a new time or an offset" in text(submit(form, **shown(form)))
    submit(form, **shown(form), offset="1h")
    assert queue.read("a").scheduledAt == datetime(2031, 3, 1, 14, 0, 30, tzinfo=UTC)


@pytest.mark.parametrize(
    ("wrong", "said"),
    [
        ({"payload": '{"name": "Ada",\n x}'}, "not valid JSON: look at line 2, column 2."),
        ({"payload": ""}, "It is empty."),
        ({"payload": "{}"}, "payload lacks 'name'."),
        ({"payload": '{"name": 1}'}, "payload.name must be text, not a whole number."),
        ({"queue": "jobs|json", "payload": "NaN"}, "has NaN"),
        ({"queue": "jobs|text", "payload": "/w==", "is_base64": 1}, "it is not text."),
        ({"headers": "[1]"}, "Enter a JSON object."),
        ({"at": "2031-03-09"}, "Enter a date and time"),
    ],
)
def test_errors_are_in_peoples_words(boss, queue, wrong, said):
    Queue("contacts", serializer=JSON(Contact))
    Queue("jobs", serializer=Text())
    good = {"queue": "contacts", "payload": '{"name": "Ada"}'}
    page = text(submit(boss.get(ADD), **good | wrong))
    assert said in page
    assert "jobs (JSON) jobs (text)" in page
    assert not re.search(
        r"\wError|__init__|\|", page.partition("Add message")[2].partition("Home")[2]
    )
    assert not DelayedMessage.objects.exists()


def test_a_page_shows_the_format_and_the_context(boss, queue):
    queue.offer(1, key="a")
    page = text(boss.get(page_of(queue.read("a"))))
    assert ["Format JSON" in page, "jobs|json" in page, "Context" in page] == [True, False, False]
    queue.messages.update(context={"tenant": "acme"})
    queue.cancel("a")
    assert '"tenant": "acme"' in text(boss.get(page_of(ArchivedMessage.objects.get())))


def test_the_history_follows_a_message_and_has_actions_on_all_matches(boss, queue, clock):
    def history(row):
        entries = boss.get(page_of(row, "history")).context["action_list"]
        return [entry.get_change_message().partition(".")[0] for entry in entries]

    queue.offer_batch([Offer({"n": 1}, key="a"), Offer({"n": 2}, key="A")])
    submit(choose(boss.get(MESSAGES, {"q": "n=1"}), "hold", everything=True))
    submit(choose(boss.get(MESSAGES), "cancel", "a"))
    assert history(ArchivedMessage.objects.get()) == ["Hold", "Cancel"]
    clock.shift(timedelta(seconds=1))
    submit(choose(boss.get(ARCHIVE), "retry", everything=True))
    assert history(queue.read("a")) == ["Hold", "Cancel", "Retry"]
    assert "All that match ?q=n=…" in text(boss.get(page_of(queue.read("a"), "history")))
    assert history(queue.read("A")) == []
