"""Addresses, and using the pages as a browser would."""

from html import unescape
from html.parser import HTMLParser

from django.contrib.admin.models import LogEntry
from django.utils.html import strip_tags

from django_delayqueue import Fail

APP = "/admin/django_delayqueue"
OVERVIEW = f"{APP}/queuestate/"
GROUPS = f"{OVERVIEW}groups/"
CAMPAIGNS = f"{OVERVIEW}campaigns/"
MESSAGES = f"{APP}/delayedmessage/"
ARCHIVE = f"{APP}/archivedmessage/"
ERRORS = f"{ARCHIVE}errors/"
SCHEDULES = f"{APP}/schedulestate/"
WORKERS = f"{APP}/workerrecord/"
OWN = "/ops/testapp/ownmessage/"


def page_of(row, name="change"):
    return f"{ARCHIVE if hasattr(row, 'outcome') else MESSAGES}{row.pk}/{name}/"


def text(response):
    assert response.status_code == 200
    return " ".join(
        unescape(strip_tags(response.text.replace("</td>", " ").replace("</th>", " "))).split()
    )


def keys(response):
    return [row.pKey for row in response.context["cl"].result_list]


def notices(response):
    return [str(message) for message in response.context["messages"]]


def log():
    return list(LogEntry.objects.order_by("pk").values_list("object_repr", "change_message"))


class _HiddenInputs(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.values, self._is_posted = {}, False
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        found = dict(attributes)
        if tag == "form":
            self._is_posted = found.get("method") == "post"
        if tag == "input" and self._is_posted and found.get("type") == "hidden":
            self.values.setdefault(found["name"], []).append(found.get("value", ""))


def submit(response, **fields):
    """Post the page's hidden inputs, and these, to its own address."""
    data = _HiddenInputs(response.text).values | fields
    return response.client.post(response.wsgi_request.get_full_path(), data, follow=True)


def choose(response, action, *names, everything=False):
    """Run an action on the rows of a list that have these keys, or else on its whole page."""
    ids = [r.pk for r in response.context["cl"].result_list if r.pKey in names or not names]
    return submit(
        response, action=action, index=0, _selected_action=ids, select_across=int(everything)
    )


def kill(queue, key, reason="no such order", payload=None, group=None):
    """Make a dead letter."""
    queue.offer(payload, key=key, priority=100, group=group)
    assert queue.poll().fail(Fail(reason))
