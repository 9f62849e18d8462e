from datetime import UTC, datetime, timedelta

from django_delayqueue.models import HourlyBreakdown, HourlyStatistic
from django_delayqueue.status.breakdowns import Total, summary
from tests.admin.pages import OVERVIEW, text

NEWEST = datetime(2024, 3, 10, tzinfo=UTC)


def store(dimension, name, hours_ago=0, queue="jobs", **figures):
    where = {"queue": queue, "hour": NEWEST - timedelta(hours=hours_ago)}
    HourlyStatistic.objects.get_or_create(**where, computedAt=NEWEST)
    HourlyBreakdown.objects.create(**where, dimension=dimension, name=name, **figures)


def test_a_campaign_is_counted_whole_and_the_rest_for_a_day(db):
    assert not any(summary().values())
    store("campaign", "autumn", 50, cancelled=4)
    store("campaign", "spring", 99, succeeded=5, latenessMax=70)
    store("campaign", "spring", succeeded=2, failed=1, retries=3, latenessMax=20)
    store("group", "old", 24, failed=9, latenessMax=999)
    store("group", "a", 23, failed=1, latenessMax=5)
    store("group", "b", failed=2)
    store("group", "c", queue="mail", succeeded=1, latenessMax=8)
    store("parent_queue", "flows", expired=6)

    found = summary()
    assert found.pop("campaigns") == [
        Total("spring", "jobs", 7, 1, 0, 0, 3, 70),
        Total("autumn", "jobs", 0, 0, 4, 0, 0, None),
    ]
    assert {name: [each.name for each in totals] for name, totals in found.items()} == {
        "failing_groups": ["b", "a"],
        "late_groups": ["c", "a"],
        "children": ["flows"],
    }
    assert [each.name for each in summary("jobs")["late_groups"]] == ["a"]


def test_the_overview_shows_them_as_text(boss, queue):
    store("campaign", "<b>spring", succeeded=1234, latenessMax=70)
    page = text(boss.get(OVERVIEW))
    assert "<b>spring jobs 1,234 0 0 0 0 70 ms" in page
    assert "Groups that failed most" not in page
