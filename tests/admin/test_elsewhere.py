"""Queues in another database or in a project's own table, on a site of the project's own."""

import re

import pytest

from django_delayqueue import Queue
from django_delayqueue.models import ArchivedMessage
from tests.admin.pages import (
    ARCHIVE,
    ERRORS,
    MESSAGES,
    OVERVIEW,
    OWN,
    choose,
    keys,
    kill,
    notices,
    submit,
    text,
)
from tests.testapp.models import Effect, OwnMessage


def on_ops(url):
    return url.replace("/admin/", "/ops/")


@pytest.mark.django_db(databases=["default", "other"])
def test_a_queue_in_another_database(boss, queue):
    far = Queue("far", using="other")
    kill(far, "dead")
    far.offer(1, key="there")
    queue.offer(1, key="here")
    assert keys(boss.get(MESSAGES)) == ["here"]
    assert keys(boss.get(MESSAGES, {"db": "other"})) == ["there"]
    overview = boss.get(OVERVIEW)
    links = {cell["state"]: cell["url"] for cell in overview.context["rows"][0]["cells"]}
    assert keys(boss.get(links["dead"])) == ["dead"]

    listed = boss.get(links["due"])
    page = boss.get(listed.context["cl"].url_for_result(far.read("there")))
    submit(boss.get(page.context["edit_url"]), payload="2")
    submit(page, action="hold")
    assert "Hold." in text(boss.get(page.context["history_url"]))
    assert (far.read("there").payload, far.read("there").scheduledAt) == (b"2", None)
    assert (queue.read("here").payload, queue.poll().key) == (b"1", "here")

    [(_, group)] = boss.get(ERRORS).context["groups"]
    choose(boss.get(group), "retry")
    submit(boss.get(f"{MESSAGES}add/"), queue="far", key="new", payload="1")
    submit(overview, queue="far", action="pause")
    assert [far.has("dead"), far.has("new"), far.is_paused()] == [True, True, True]


def test_a_table_of_the_projects_own(boss):
    own, effect = Queue("own", model=OwnMessage), Effect.objects.create(key="the effect")
    given = {"queue": "own", "key": "a", "payload": "1", "own_effect": effect.pk}
    submit(boss.get(f"{OWN}add/"), **given, own_region="eu")
    own.offer(1, key="b", fields={"region": "us"})
    listed = boss.get(OWN, {"region": "eu"})
    assert keys(listed) == ["a"]
    assert "the effect" in text(boss.get(f"{OWN}{own.read('a').pk}/change/"))
    due = boss.get(on_ops(OVERVIEW)).context["rows"][0]["cells"][0]
    assert keys(boss.get(due["url"])) == ["a", "b"]

    submit(choose(listed, "cancel"))
    assert not own.has("a")
    choose(boss.get(on_ops(ARCHIVE)), "retry")
    assert (own.read("a").effect, own.read("a").region) == (effect, "eu")


@pytest.mark.django_db(transaction=True)
def test_a_retry_that_the_table_refuses_loses_nothing(boss):
    own, effect = Queue("own", model=OwnMessage), Effect.objects.create()
    own.offer(1, fields={"effect": effect})
    OwnMessage.objects.all().cancel()
    effect.delete()
    assert "1 message was left alone" in notices(choose(boss.get(ARCHIVE), "retry"))[0]
    assert ArchivedMessage.objects.count() == 1


def test_rows_that_get_queryset_hides_stay_hidden(boss):
    own = Queue("own", model=OwnMessage)
    own.offer(1, key="a")
    own.offer(1, key="b", fields={"region": "secret"})
    submit(choose(boss.get(OWN), "cancel", everything=True))
    assert (own.has("a"), own.has("b")) == (False, True)
    assert boss.get(f"{OWN}{own.read('b').pk}/payload/").status_code == 302


def test_a_custom_site_links_only_to_itself(boss, queue):
    kill(queue, "dead")
    queue.offer(1, key="a")
    detail = f"{MESSAGES}{queue.read('a').pk}/change/"
    for url in (OVERVIEW, MESSAGES, ARCHIVE, ERRORS, detail):
        links = re.findall(r'(?:href|action|src)="/(admin|ops)/', boss.get(on_ops(url)).text)
        assert set(links) == {"ops"}
