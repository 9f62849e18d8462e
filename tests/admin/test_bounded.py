"""The lists and a message's pages read a bounded number of rows, however large the tables are."""

from django.contrib.admin.models import LogEntry
from django.db.models import F

from django_delayqueue import Groups, Offer, Queue
from django_delayqueue.admin import changelist, history, index_ranges, selection
from django_delayqueue.admin.reports import dead_letters
from django_delayqueue.core import clock
from django_delayqueue.db.store import bigint
from django_delayqueue.models import ArchivedMessage, DelayedMessage, LoggedKeys
from tests.admin.pages import ARCHIVE, ERRORS, MESSAGES, choose, kill, page_of
from tests.support.reading import analyse, multiply, reading, start_afresh

DOUBLINGS = 12
"""There are 4,096 rows in each state, so a page that reads all of any one is over the bound."""
BOUND = 3500
LIMIT = 50


def fill():
    queue = Queue("jobs", keep=None, groups=Groups(ordered=True))
    kill(queue, "dead")
    queue.offer(1, key="done")
    queue.poll().ack()
    for key in ("retrying", "running"):
        queue.offer(1, key=key)
    queue.poll().fail("no stock")
    queue.poll()
    queue.offer_batch(Offer(1, key=key, group=key) for key in ("due", "held", "blocked"))
    queue.offer(1, key="scheduled", delay=7200)
    queue.messages.filter(pKey="held").hold()
    queue.messages.filter(pKey="blocked").update(scheduledAt=clock.BLOCKED)
    multiply(DelayedMessage.objects.exclude(pKey__in=["running", "retrying"]), DOUBLINGS)
    multiply(ArchivedMessage.objects.all(), DOUBLINGS // 2)
    # A list sorts the rows of one millisecond by id, and no more than a batch finishes in one.
    ArchivedMessage.objects.update(finishedAt=bigint("finishedAt") - F("id"))
    multiply(ArchivedMessage.objects.all(), DOUBLINGS // 2)
    Queue("small").offer(1, key="one")
    LoggedKeys.objects.bulk_create(LoggedKeys(entry=0, digests="x") for _ in range(2**DOUBLINGS))
    analyse(DelayedMessage, ArchivedMessage, LoggedKeys)
    return queue


def test_each_page_reads_a_bounded_number_of_rows(boss, monkeypatch):
    for module in (changelist, selection, dead_letters):
        monkeypatch.setattr(module, "COUNT_LIMIT", LIMIT)
    monkeypatch.setattr(index_ranges, "LOOKAHEAD", LIMIT)
    monkeypatch.setattr(history, "KEY_LISTS_SEARCHED", LIMIT)
    start_afresh()
    queue = fill()
    states = ("due", "scheduled", "running", "retrying", "blocked", "held")
    lists = [
        *(f"{MESSAGES}?state={state}" for state in states),
        *(f"{MESSAGES}?{query}" for query in ("", "queue=jobs", "queue=small", "due=day")),
        *(f"{MESSAGES}?q={query}" for query in ("key:due", "group:due", "group:none", "runn")),
        *(f"{ARCHIVE}?{query}" for query in ("", "outcome=failed", "outcome=expired")),
        *(f"{ARCHIVE}?{query}" for query in ("queue=small", "finished=earlier", "q=key:dead")),
    ]
    rows = [*map(queue.read, states), *queue.history.filter(pKey__in=["dead", "done"])]
    others = [page_of(row, name) for row in rows for name in ("change", "history")]
    others += [ERRORS, f"{MESSAGES}add/", f"{MESSAGES}0/change/?of=jobs&key=done&since=0"]

    reads, pages = {}, {}
    for url in [*lists, *others]:
        reads[url] = reading(lambda url=url: pages.update({url: boss.get(url, follow=True)}))
        assert pages[url].status_code == 200
    for url, action in [
        (f"{MESSAGES}?", "reschedule"),
        (f"{MESSAGES}?state=held", "unhold"),
        (f"{MESSAGES}?queue=small", "cancel"),
        (f"{ARCHIVE}?outcome=failed", "retry"),
    ]:
        reads[url, action] = reading(lambda u=url, a=action: choose(pages[u], a, everything=True))
    assert not LogEntry.objects.exists()  # those were only the confirmations
    over = [f"{name}: {read!r}" for name, read in reads.items() if read.rows > BOUND]
    assert not over, "\n\n".join(over)
