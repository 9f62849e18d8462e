import pytest
from django.utils import timezone, translation

from django_delayqueue import Groups, Queue
from django_delayqueue.integrations import locale
from django_delayqueue.testing import drain

pytestmark = pytest.mark.once


@pytest.fixture(autouse=True)
def _locale(use):
    use("locale.LocaleMiddleware")


def active():
    return translation.gettext("January"), timezone.get_current_timezone_name()


def offer_in(queue, language, zone):
    with translation.override(language), timezone.override(zone):
        queue.offer(1)


@pytest.mark.parametrize("is_async", [False, True])
def test_a_handler_has_the_language_and_zone_of_its_offer(is_async):
    jobs, seen = Queue("jobs"), []

    async def note(message):
        seen.append(active())

    jobs.handler(note if is_async else lambda message: seen.append(active()))
    offer_in(jobs, "de", "Asia/Tokyo")
    offer_in(jobs, None, timezone.get_fixed_timezone(-330))
    jobs.offer(1)

    drain()

    assert seen == [("Januar", "Asia/Tokyo"), ("January", "-0530"), ("January", "UTC")]
    assert active() == ("January", "UTC")


def test_a_batch_has_one_locale_and_can_still_activate_each_messages_own():
    jobs, seen = Queue("jobs"), []

    @jobs.handler(batch=2)
    def handle(messages):
        seen.append(active()[0])
        for message in messages:
            with locale.override(message):
                seen.append(active()[0])

    for language in ("de", "fr", "fr", "fr"):
        offer_in(jobs, language, "UTC")
    drain()

    assert seen == ["Januar"] * 2 + ["janvier"] * 5


def test_a_debounced_burst_is_one_run_in_no_ones_locale():
    jobs, seen = Queue("jobs", groups=Groups(debounce=5)), []
    jobs.handler(batch=5)(lambda messages: seen.append((len(messages), active()[0])))
    for language in ("de", "fr", "de"):
        with translation.override(language):
            jobs.offer(1, group="one")

    drain(until=60)

    assert seen == [(3, "January")]
