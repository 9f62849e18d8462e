import random
import re
from datetime import timedelta

import pytest
from django.db import connection
from django.test.utils import CaptureQueriesContext
from hypothesis import given, strategies

from django_delayqueue import Offer, Queue
from django_delayqueue.admin import changelist, index_ranges, search
from django_delayqueue.models import ArchivedMessage, DelayedMessage
from tests.admin.pages import ARCHIVE, MESSAGES, keys, kill, notices, text


@pytest.fixture
def each_state(queue, clock):
    queue.offer(1, key="retrying")
    queue.poll().fail(TimeoutError("The Gateway is slow"))
    queue.offer(1, key="running")
    queue.poll()
    queue.offer(1, key="due")
    queue.offer(1, key="scheduled", delay=timedelta(hours=3))
    queue.offer(1, key="held")
    DelayedMessage.objects.filter(pKey="held").hold()


@pytest.mark.usefixtures("each_state")
def test_filters(boss):
    Queue("jobs2").offer(1, key="other", delay=timedelta(days=30))
    for state in ("due", "scheduled", "running", "retrying", "held"):
        response = boss.get(MESSAGES, {"state": state, "queue": "jobs"})
        assert keys(response) == [state]
        assert f'dq-{state}">{state}<' in response.text
    assert keys(boss.get(MESSAGES, {"queue": "jobs2"})) == ["other"]
    assert keys(boss.get(MESSAGES, {"due": "later"})) == ["other"]
    span = {"after": "2031-03-01T14:00", "before": "2031-03-01T16:00"}
    assert keys(boss.get(MESSAGES, span)) == ["scheduled"]
    page = text(boss.get(MESSAGES))
    assert "in 3 hours" in page
    assert "TimeoutError: The Gateway is slow" in page


def test_search(boss, queue):
    queue.offer({"company_id": 3345, "customer": {"country": "DE"}}, key="order/3345")
    queue.offer({"company_id": "3345", "in": [7], "name": 'A "B" C'}, key="order/33456")
    queue.offer({"company_id": 1, "paid": True}, key="Order 100%=x", priority=1)
    queue.poll().fail("Connection Refused")
    both, third = {"order/3345", "order/33456"}, {"Order 100%=x"}
    for query, expected in {
        "order/3345": both,
        "key:order/3345": {"order/3345"},
        "Key:order/3345": {"order/3345"},
        "KEY:“Order 100%=x”": third,
        "„connection refused“ prefix:«Order»": third,
        "customer.country=“DE”": {"order/3345"},
        "prefix:Order": third,
        "Order 100%=x": third,
        'key:"Order 100%=x"': third,
        "3345": both,
        "ORDER/": both,
        "%": third,
        "refused connection": third,
        'error:"connection refused"': third,
        "error:order": set(),
        "company_id=3345": both,
        "company_id=3345 customer.country=DE": {"order/3345"},
        "customer.country=de": set(),
        "paid=true": third,
        "in.0=7": {"order/33456"},
        r'name="A \"B\" C"': {"order/33456"},
    }.items():
        assert set(keys(boss.get(MESSAGES, {"q": query}))) == expected, query


def test_a_search_that_finds_nothing_leads_to_a_looser_one(boss, queue):
    queue.offer(1, key="“order/3”")
    assert keys(boss.get(MESSAGES, {"q": search.term("key", "“order/3”")})) == ["“order/3”"]
    [(_, _, looser)] = boss.get(MESSAGES, {"q": "key:Order/3"}).context["cl"].hints
    assert keys(boss.get(MESSAGES + looser)) == ["“order/3”"]


@pytest.mark.parametrize("url", [MESSAGES, ARCHIVE])
def test_nonsense_gets_a_message(boss, queue, url):
    kill(queue, "dead")
    queue.offer({"a": 1})
    searches = ["=1", "a=", "a..b=1", "a.-1=1", "a.12345678901=1", 'key:"a', "\0", "x" * 501]
    for parameters in [
        *({"q": query} for query in [*searches, "a " * 11]),
        *({"after": time} for time in ("soon", "2031-02-30T10:00", "0001-01-01", "9999-12-31")),
        *({name: "x"} for name in ("state", "outcome", "due", "finished", "db", "nonsense")),
        *({"queue": name} for name in ("a|b", "\0", "x" * 200)),
        {"payload__json__a__regex": "("},
        {"_to_field": "payload"},
    ]:
        response = boss.get(url, parameters, follow=True)
        assert response.status_code == 200
        assert len(notices(response)) == 1, parameters
    for parameters in [{"p": "9" * 30}, {"p": "-1"}, {"o": "99.x"}, {"o": "7"}, {"queue": ""}]:
        assert len(keys(boss.get(url, parameters))) == 1


PIECES = [*"a.=\"\\ 0-_$%'é٣*[“”", "key:", "error:", "null", "1e999", "9" * 30, "a.", "a="]


def test_no_search_is_an_error(boss, queue):
    queue.offer({"a": {"a": [1]}})

    @given(strategies.lists(strategies.sampled_from(PIECES), max_size=6).map("".join))
    def check(query):
        for asked in (query, f"a={query}", f"{query}=1"):
            assert boss.get(MESSAGES, {"q": asked}).status_code == 200

    check()


@pytest.mark.parametrize("most_ranges", [200, 2])
def test_pages_follow_due_time_across_queues_and_priorities(boss, monkeypatch, most_ranges):
    monkeypatch.setattr(index_ranges, "MAX_RANGES", most_ranges)
    monkeypatch.setattr(changelist, "COUNT_LIMIT", 120)
    draw = random.Random(1).randrange
    for name in "ab":
        offers = [Offer(1, key=f"{name}{n}", delay=draw(40), priority=draw(3)) for n in range(160)]
        Queue(name).offer_batch(offers)
    DelayedMessage.objects.filter(pKey__endswith="7").hold()

    def walk(url):
        pages = [boss.get(url, {"p": number}) for number in (1, 2, 3, 4)]
        assert [page.context["cl"].total for page in pages] == ["120+", "220+", "320", "320"]
        return [key for page in pages for key in keys(page)]

    in_order = DelayedMessage.objects.order_by("scheduledAt", "pk")
    assert walk(MESSAGES) == [row.pKey for row in in_order]
    DelayedMessage.objects.all().cancel()
    assert walk(ARCHIVE) == [row.pKey for row in ArchivedMessage.objects.order_by("-pk")]


def test_a_list_says_when_it_has_not_looked_far_ahead(boss, queue, monkeypatch):
    monkeypatch.setattr(index_ranges, "LOOKAHEAD", 5)
    for key, lease in [("short", 30), ("long", 9000)]:
        queue.offer(1, key=key)
        queue.poll(lease=lease)
    queue.offer_batch(Offer(1, delay=100 + n) for n in range(10))
    near = boss.get(MESSAGES, {"state": "running"})
    assert keys(near) == ["short"]
    [(_, _, look_at_all)] = near.context["cl"].hints
    assert keys(boss.get(MESSAGES + look_at_all)) == ["short", "long"]


@pytest.mark.parametrize("url", [MESSAGES, ARCHIVE])
def test_a_list_makes_no_query_per_row_and_loads_no_payload(boss, queue, url):
    def queries(rows):
        queue.offer_batch(Offer(n) for n in range(rows))
        DelayedMessage.objects.all().cancel()
        queue.offer_batch(Offer(n) for n in range(rows))
        with CaptureQueriesContext(connection) as captured:
            assert len(keys(boss.get(url))) >= rows
        return [query["sql"] for query in captured]

    few, many = queries(1), queries(60)
    assert len(few) == len(many)
    # Only a task's call is read, from the start of its payload.
    rest = [re.sub(r"CASE WHEN .*? END AS .delayqueue_call.", "", sql) for sql in many]
    assert not any(connection.ops.quote_name("payload") in sql for sql in rest)
    assert {row.delayqueue_call for row in boss.get(url).context["cl"].result_list} == {None}


def test_text_outside_ascii_is_found_as_it_is_written(boss, queue):
    queue.offer(1, key="der Ärger")
    assert keys(boss.get(MESSAGES, {"q": "text:Ärger"})) == ["der Ärger"]


@pytest.mark.usefixtures("each_state")
def test_a_time_range_replaces_a_preset(boss):
    preset = boss.get(MESSAGES, {"due": "later", "queue": "jobs"})
    form = preset.text.partition('class="dq-span"')[2].partition("</form>")[0]
    assert re.findall(r'type="hidden" name="(\w+)"', form) == ["queue"]
    span = {"after": "2031-03-01T14:00", "before": "2031-03-01T16:00"}
    assert keys(boss.get(MESSAGES, {"due": "later", **span})) == ["scheduled"]
    DelayedMessage.objects.filter(pKey="due").cancel()
    both = {"finished": "earlier", "after": "2031-03-01T11:00"}
    assert keys(boss.get(ARCHIVE, both)) == ["due"]
    assert keys(boss.get(ARCHIVE, both | {"after": ""})) == []
