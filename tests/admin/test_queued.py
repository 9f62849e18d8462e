"""The mixin for a model that carries its own queue state."""

import pytest

from django_delayqueue import Backoff, Queue
from tests.admin.pages import OVERVIEW, log, notices, submit, text
from tests.testapp.models import Invoice

INVOICES = "/ops/testapp/invoice/"


@pytest.fixture
def invoices(db, clock):
    """Number 0 is not attempted, 1 succeeded, 2 failed for good, 3 is running and 4 is due."""
    queue = Queue("invoices", model=Invoice, retry=Backoff(max_attempts=1))
    ends = [None, lambda m: m.ack(), lambda m: m.fail("<b>bounced</b>"), lambda m: None]
    for number, end in enumerate(ends):
        invoice = Invoice.objects.create(number=number)
        if end:
            invoice.schedule()
            end(queue.poll())
    Invoice.objects.create(number=4).schedule()
    return queue


def numbers(response):
    return [row.number for row in response.context["cl"].result_list]


def act(client, action, *chosen):
    ids = Invoice.objects.filter(number__in=chosen).values_list("pk", flat=True)
    return submit(client.get(INVOICES), action=action, index=0, _selected_action=list(ids))


def test_the_list_shows_and_filters_by_state(boss, invoices):
    page = boss.get(INVOICES)
    assert "0 not attempted 0 - - 1 succeeded 1 - - 2 failed 1" in text(page)
    assert "&lt;b&gt;bounced" in page.text
    for state, found in {"succeeded": [1], "failed": [2], "running": [3], "due": [4]}.items():
        assert numbers(boss.get(INVOICES, {"queue_state": state})) == found


def test_a_bad_filter_is_no_server_error(boss, invoices):
    assert boss.get(INVOICES, {"queue_state": "delete"}, follow=True).status_code == 200
    assert Invoice.objects.count() == 5


def test_the_overview_links_to_the_models_own_list(boss, invoices):
    [row] = boss.get(OVERVIEW.replace("/admin/", "/ops/")).context["rows"]
    assert numbers(boss.get(row["cells"][0]["url"])) == [4]


def test_rows_are_sent_again_stopped_and_reordered_but_a_running_one_is_spared(boss, invoices):
    assert "1 message was left alone" in notices(submit(act(boss, "send_now", 1, 2, 3)))[1]
    act(boss, "stop", 4)
    submit(act(boss, "prioritize", 2), priority=5)
    assert [each.payload.number for each in invoices.poll_many(5)] == [2, 1]
    assert sorted(subject for subject, _ in log()) == ["1", "2", "2", "4"]


def test_a_stopped_row_says_so_and_keeps_its_time(boss, invoices, clock):
    invoice = Invoice.objects.get(number=0)
    invoice.schedule(delay=7200)
    due = invoice.scheduledAt
    assert "0 stopped 0 in 2 hours, if resumed" in text(act(boss, "stop", 0))
    submit(act(boss, "prioritize", 0), priority=5)
    assert numbers(boss.get(INVOICES, {"queue_state": "stopped"})) == [0]
    assert 0 not in numbers(boss.get(INVOICES, {"queue_state": "unattempted"}))
    assert "Resume would keep its time" in text(act(boss, "send_now", 0))
    assert notices(act(boss, "resume", 0, 1))[0] == "1 message has its time back."
    invoice.refresh_from_db()
    assert (invoice.scheduledAt, invoice.lockOwner) == (due, None)

    invoice.unschedule()
    clock.shift(7200)
    assert "will go out at once" in text(act(boss, "resume", 0))


def test_the_admins_own_actions_stay(boss, invoices):
    act(boss, "renumber", 4)
    assert Invoice.objects.filter(number=0).count() == 2


def test_a_stale_form_cannot_undo_a_claim(boss, invoices):
    url = f"{INVOICES}{Invoice.objects.get(number=4).pk}/change/"
    form = boss.get(url)
    assert "Next attempt: now" in text(form)
    message = invoices.poll()
    submit(form, id=message.key, number=40)
    assert Invoice.objects.get(number=40).is_running
    assert message.ack()


def test_a_viewer_has_no_actions(staff, invoices):
    viewer = staff("view_invoice")
    act(viewer, "stop", 4)
    assert invoices.messages.due().count() == 1
