"""What older versions of cronsim get wrong: 2.6 refuses seconds, and up to 2.8 `1-1/2` is `1/2`."""

import pytest

from django_delayqueue import cron

pytestmark = pytest.mark.once


@pytest.mark.parametrize(
    ("expression", "minutes"),
    [
        ("30 */2 * * * *", [0.5, 2.5, 4.5]),
        ("1-1/2 * * * *", [1, 61, 121]),
    ],
)
def test_an_expression_ticks_when_it_says(queue, timeline, expression, minutes):
    queue.cron("tick", expression)
    cron.refresh([queue])
    assert timeline.installed(queue)[:3] == minutes
