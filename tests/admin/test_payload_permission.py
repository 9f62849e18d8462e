"""Whoever may not view payloads finds nothing of one on any page, and cannot guess at it."""

import re
from contextlib import suppress
from html import unescape
from importlib import import_module
from types import SimpleNamespace
from urllib.parse import urljoin, urlsplit

import pytest
from django.contrib.admin.models import LogEntry
from django.contrib.auth.models import Group, Permission, User
from django.db import connection

from django_delayqueue import Backoff, Fail, Groups, Queue
from django_delayqueue.admin import display
from django_delayqueue.models import DelayedMessage, StoredSchedule
from tests.admin import sites
from tests.admin.pages import (
    APP,
    ARCHIVE,
    ERRORS,
    MESSAGES,
    OWN,
    choose,
    keys,
    kill,
    log,
    notices,
    page_of,
    submit,
    text,
)
from tests.steps.helpers import run
from tests.task_backend.framework import backend
from tests.testapp.models import Invoice, OwnMessage

INVOICES = "/ops/testapp/invoice/"
PLACES = [
    *("payload", "header", "context", "progress", "error", "cause", "reason", "result", "dead"),
    *(
        "step",
        "caught",
        "event",
        "task",
        "celery",
        "stored",
        "own",
        "ownerror",
        "invoice",
        "search",
    ),
]


def marker(place):
    """It looks like the name of a class, as an error's class is shown."""
    return f"Hush{place}X"


def raised(place):
    try:
        raise KeyError(marker(place))
    except KeyError as error:
        return error


@pytest.fixture
def clerk(staff, clock):
    """May do everything with messages but see their payloads."""
    apps = ["django_delayqueue", "testapp"]
    allowed = Permission.objects.filter(content_type__app_label__in=apps)
    return staff(*allowed.exclude(codename="view_payloads").values_list("codename", flat=True))


@pytest.fixture
def marked(boss, queue, settings):
    settings.TASKS = {"default": backend()}
    queue.offer({"to": marker("payload")}, key="retrying", headers={"h": marker("header")})
    message = queue.poll()
    message.progress(1, 2)
    # Long, so that a list reads only the end of it.
    error = ValueError(f"{marker('error')}: x\n" * 200)
    error.__cause__ = raised("cause")
    message.fail(error)
    queue.messages.update(context={"c": marker("context")}, progress={"done": marker("progress")})
    queue.offer(1, key="done")
    queue.poll().ack(result=marker("result"))
    queue.offer(1, key="declined", delay=60)
    due = round(queue.read("declined").scheduledAt.timestamp() * 1000)
    declined = {"event": "declined", "at": 1, "due": due, "reason": marker("reason")}
    queue.messages.filter(pKey="declined").update(trail=[declined])
    kill(Queue("ordered", groups=Groups(ordered=True)), "dead", marker("dead"), group="g")

    def charge():
        raise raised("caught")

    flows = Queue("flows")

    @flows.handler
    def flow(message):
        message.step("first", str, marker("step"))
        with suppress(KeyError):
            message.step("second", charge)
        message.receive_event("paid")
        message.sleep("rest", 60)

    flows.offer(None, key="flow")
    flows.send_event("flow", "paid", marker("event"))
    run(flows)

    times = {"scheduledAt": 0, "scheduledAtInitially": 0, "createdAt": 0}
    for kind, payload in {
        "task": '{"task": "a.b", "args": ["%s"], "kwargs": {}}',
        "celery": '{"headers":{"task":"a.c","argsrepr":"(%s,)","kwargsrepr":"{}"}}',
    }.items():
        data = (payload % marker(kind)).encode()
        DelayedMessage.objects.create(pKind=f"default|{kind}", pKey=kind, payload=data, **times)
    StoredSchedule.objects.create(
        queue="jobs", name="s", cron="0 9 * * 1", payload=marker("stored")
    )

    own = Queue("own", model=OwnMessage)
    kill(own, "own dead", marker("ownerror"), marker("own"))
    own.offer(marker("own"), key="own")
    invoices = Queue("invoices", model=Invoice, retry=Backoff(max_attempts=1))
    Invoice.objects.create().schedule()
    invoices.poll().fail(raised("invoice"))

    listed = boss.get(MESSAGES, {"q": f"to={marker('payload')}"})
    submit(choose(listed, "prioritize", everything=True), priority=1)
    assert marker("payload") not in str(log())
    # As the last release wrote it.
    LogEntry.objects.update(object_repr=f"All that match ?q=to={marker('search')}")


def crawl(client):
    """Every page that links lead to. Of a list, only the first page that has each filter."""
    found, waiting = {}, ["/admin/django_delayqueue/", "/ops/testapp/"]
    while waiting:
        url = waiting.pop()
        path, query = urlsplit(url)[2:4]
        same = path, re.sub(r"=[^&]*", "", query.rpartition("&")[2] * ("since=" not in query))
        is_ours = re.match("/admin/django_delayqueue/|/ops/testapp/", path)
        if same in found or not is_ours:
            continue
        found[same] = page = client.get(url, follow=True)
        assert page.status_code in (200, 403), url
        waiting += [urljoin(url, unescape(to)) for to in re.findall('href="([^"#]+)', page.text)]
    return list(found.values())


def places_in(pages):
    """For each place whose marker is on any of the pages, one of their addresses."""
    return {
        place: page.wsgi_request.get_full_path()
        for page in pages
        for place in re.findall(r"Hush([a-z]+)X", page.text)
    }


@pytest.mark.once
@pytest.mark.usefixtures("marked")
def test_no_page_and_no_answer_to_a_button_has_a_marker(boss, clerk):
    assert set(places_in(crawl(boss))) == set(PLACES)

    pages = crawl(clerk)
    assert places_in(pages) == {}
    shown = " ".join(text(page) for page in pages if page.status_code == 200)
    for public in ("Last error ValueError", "KeyError", "a.b(…)", "a.c(…)", "retrying"):
        assert public in shown
    assert "taska.b(…)" in text(clerk.get(MESSAGES))

    answers = []
    for page in [page for page in pages if page.wsgi_request.path.endswith("/change/")]:
        for action in re.findall(r'<button[^>]* name="action" value="(\w+)"', page.text):
            answers.append(submit(page, action=action))
    assert len(answers) > 20
    assert places_in(answers) == {}


@pytest.mark.usefixtures("marked")
def test_no_search_filter_or_lookup_tells_a_right_guess_from_a_wrong_one(boss, clerk):
    def found(client, url, name, value):
        page = client.get(url, {name: value}, follow=True)
        return page.status_code == 200 and len(page.context["cl"].result_list)

    for url, name, pattern, place in [
        (MESSAGES, "q", "to=%s", "payload"),
        (MESSAGES, "q", "Error:%s", "error"),
        (MESSAGES, "q", "text:%s", "error"),
        (ARCHIVE, "q", "%s", "dead"),
        (ARCHIVE, "error", "Fail: %s", "dead"),
        (INVOICES, "lastError__contains", "%s", "invoice"),
        (f"{APP}/storedschedule/", "payload__contains", "%s", "stored"),
    ]:
        right, wrong = pattern % marker(place), pattern % "other"
        assert (found(boss, url, name, right), found(boss, url, name, wrong)) == (1, 0), right
        assert found(clerk, url, name, right) == found(clerk, url, name, wrong), right
    assert not found(clerk, ARCHIVE, "error_class", f"Fail: {marker('dead')}")
    assert "permission" in notices(clerk.get(MESSAGES, {"q": "to=x"}))[0]
    assert keys(clerk.get(MESSAGES, {"q": "trying"})) == ["retrying"]
    for page in ("payload", "edit"):
        assert clerk.get(page_of(Queue.named("jobs").read("retrying"), page)).status_code == 403


def test_a_list_cannot_be_sorted_by_error(boss, clerk, queue):
    for key, reason in [("a", "2"), ("b", "1"), ("c", "3")]:
        kill(queue, key, reason)
    assert keys(boss.get(ARCHIVE, {"o": 6})) == ["b", "a", "c"]
    assert keys(clerk.get(ARCHIVE, {"o": 6})) == ["c", "b", "a"]


@pytest.mark.usefixtures("marked")
def test_columns_that_a_project_has_listed_are_left_out_too(boss, clerk, monkeypatch):
    own, invoices = map(sites.site.get_model_admin, (OwnMessage, Invoice))
    monkeypatch.setattr(own, "list_display", ["key", "decoded_payload"])
    for option in ("list_filter", "search_fields", "readonly_fields"):
        monkeypatch.setattr(invoices, option, ["lastError"])
    monkeypatch.setattr(invoices, "list_display", ["number", "lastError"])
    urls = [OWN, INVOICES, f"{INVOICES}{Invoice.objects.get().pk}/change/"]
    assert set(places_in(map(boss.get, urls))) == {"own", "invoice"}
    assert places_in(map(clerk.get, urls)) == {}
    assert clerk.get(INVOICES, {"q": "other"}).context["cl"].result_count == 1


def test_dead_letters_are_grouped_and_retried_by_class(clerk, queue):
    for key in "abcde":
        kill(queue, key, f"no stock of {key}")
    for key, summary in [("c", "FailAgain"), ("d", "no class: here"), ("e", None)]:
        queue.history.filter(pKey=key).update(errorSummary=summary)
    groups = {group.error: url for group, url in clerk.get(ERRORS).context["groups"]}
    listed = {error: sorted(keys(clerk.get(url))) for error, url in groups.items()}
    assert listed == {"Fail": ["a", "b"], "FailAgain": ["c"], "Error": ["d"], "": ["e"]}
    submit(choose(clerk.get(groups["Fail"]), "retry", everything=True))
    assert queue.messages.count() == 2


@pytest.mark.once
@pytest.mark.parametrize(
    ("error", "expected"),
    [
        ('Traceback:\n  File "a", line 1\n    f()\nsocket.gaierror: Ada\nAda: 1\n', "gaierror"),
        ('  File "a"\nKeyError: 1\n\nThen:\n\nTraceback:\n  File "b"\na.<locals>.Own\n', "Own"),
        (f"{Fail.__module__}.Fail: Ada\nAda: 1", "Fail"),
        ("Ada was not found", "Error"),
        ("", None),
    ],
)
def test_the_class_of_an_error(error, expected):
    assert display.error_class(error) == expected


def test_the_migration_grants_it_to_those_who_may_change_messages(db):
    Permission.objects.filter(codename="view_payloads").delete()
    granted = ["change_delayedmessage", "change_archivedmessage", "change_ownmessage"]
    for codename in [*granted, "view_delayedmessage", "change_invoice"]:
        permission = Permission.objects.get(codename=codename)
        User.objects.create(username=codename).user_permissions.add(permission)
        Group.objects.create(name=codename).permissions.add(permission)
    migration = import_module("django_delayqueue.migrations.0022_view_payloads")
    for _ in range(2):
        migration.grant(None, SimpleNamespace(connection=connection))
    new = Permission.objects.get(codename="view_payloads")
    assert {user.username for user in new.user_set.all()} == set(granted)
    assert {group.name for group in new.group_set.all()} == set(granted)
    assert User.objects.get(username=granted[0]).has_perm("django_delayqueue.view_payloads")
