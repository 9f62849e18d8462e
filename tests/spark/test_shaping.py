"""Keys, times and fields, from the import's flags and from the helpers for DataFrames."""

import json
from collections import Counter
from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import pytest
import time_machine
from hypothesis import given
from hypothesis import strategies as st
from pyspark.errors import PySparkException
from pyspark.sql import functions as F

from django_delayqueue import Groups, InvalidArgument, Queue
from django_delayqueue.core import clock
from django_delayqueue.spark.files.layout import KeyTemplate, Timing
from django_delayqueue.spark.options import PipelineError
from django_delayqueue.spark.shaping import due_time, key_from

pytestmark = [pytest.mark.spark, pytest.mark.once]

BERLIN = ZoneInfo("Europe/Berlin")
HOUR = 3_600_000
PEOPLE = "shop,id,zone,Full Name\na,1,Asia/Tokyo,Ada\na,2,America/New_York,Bo\nb,1,+05:30,Cy\n"
TEMPLATE = "spring/{shop}/{id}"


def ms(*parts, zone=UTC):
    return clock.to_ms(datetime(*parts, tzinfo=zone))


def local(due_ms, zone=BERLIN):
    return datetime.fromtimestamp(due_ms / 1000, zone)


def test_one_time_is_read_in_each_rows_zone_under_a_composite_key(read):
    flags = {"key_template": KeyTemplate(TEMPLATE), "all_at": "2031-03-14 09:00"}
    rows = read(PEOPLE + "b,2,,Di\nb,3,EST,Ed\n,4,UTC,Flo\n", tz=None, tz_column="zone", **flags)
    assert [(row["key"], row["due_ms"]) for row in rows[:3]] == [
        ("spring/a/1", ms(2031, 3, 14, 0)),
        ("spring/a/2", ms(2031, 3, 14, 13)),
        ("spring/b/1", ms(2031, 3, 14, 3, 30)),
    ]
    assert json.loads(rows[0]["payload"]) == {"shop": "a", "id": "1", "full_name": "Ada"}
    causes = "The zone is empty", "the zone 'EST' as an offset", "The key's shop is empty"
    assert all(cause in row["problem"] for cause, row in zip(causes, rows[3:], strict=True))
    assert read(PEOPLE + "b,2,,Di\n", tz_column="zone", **flags)[3]["due_ms"] == ms(2031, 3, 14, 8)


@pytest.mark.parametrize(
    ("flags", "payload"),
    [
        ({}, {"customerid": "7", "e_mail": "a@b.c"}),
        ({"keep_names": True}, {"customerId": "7", "E-Mail": "a@b.c"}),
        ({"columns": ("E-Mail", "key")}, {"e_mail": "a@b.c", "key": "1"}),
        ({"rename": (("e-mail", "To"),)}, {"customerid": "7", "To": "a@b.c"}),
        ({"columns": ("key",), "rename": (("key", "customer"),)}, {"customer": "1"}),
    ],
)
def test_fields_are_chosen_and_named(read, flags, payload):
    [row] = read("Key,customerId, E-Mail\n1,7,a@b.c\n", **flags)
    assert json.loads(row["payload"]) == payload


def test_a_flag_that_would_lose_a_field_is_refused(read):
    assert "the same name" in read("key,a,b\n1,2,3\n", rename=(("a", "b"),))[0]["problem"]
    with pytest.raises(PipelineError, match=r"no column 'c'.* --columns"):
        read("key,a,b\n1,2,3\n", columns=("a", "c"))


@pytest.mark.parametrize("template", ["spring", "{}", "{id", "{id:>5}", "{id!r}"])
def test_a_template_names_columns_and_no_more(template):
    with pytest.raises(InvalidArgument, match="template"):
        KeyTemplate(template)


@pytest.mark.parametrize(
    ("spread", "quiet", "cause"),
    [
        ("4", None, "like 4h"),
        ("-1h", None, "zero or more"),
        ("32d", None, "up to 31 days"),
        *[(None, text, "like 21:00-08:00") for text in ("21:00", "8-8", "25-3", "22-24:30", "")],
    ],
)
def test_a_bad_spread_or_bad_quiet_hours_are_refused(spread, quiet, cause):
    with pytest.raises(InvalidArgument, match=cause):
        Timing.parse(spread, quiet)


def test_a_spread_is_even_stands_still_in_quiet_hours_and_never_changes():
    timing, start = Timing.parse("4h", "21:00-08:00"), ms(2031, 3, 29, 19, zone=BERLIN)
    due = [local(timing.apply(start, str(key), BERLIN, 0)) for key in range(4000)]
    hours = Counter((each.day, each.hour) for each in due)
    assert hours.keys() == {(29, 19), (29, 20), (30, 8), (30, 9)}  # the clocks change that night
    assert all(900 < count < 1100 for count in hours.values())
    assert Timing.parse(timedelta(hours=4), None).apply(0, "order/7", UTC, 0) == 12779538


@given(
    st.integers(ms(2031, 3, 27), ms(2031, 4, 7)) | st.integers(ms(2031, 10, 3), ms(2031, 11, 3)),
    st.integers(-48 * HOUR, 48 * HOUR),
    st.sampled_from(["Europe/Berlin", "Australia/Lord_Howe", "America/Havana"]).map(ZoneInfo),
    st.sampled_from(["21:00-08:00", "02:30-06:00", "00:00-02:15", "12-13", "9-24"]),
    st.sampled_from([None, "90m", "3d"]),
    st.text(max_size=3),
)
def test_nothing_goes_early_or_in_quiet_hours(due_ms, to_now, zone, quiet, spread, key):
    timing, now = Timing.parse(spread, quiet), due_ms + to_now
    shaped = timing.apply(due_ms, key, zone, now)
    goes_at, (start, end) = local(max(shaped, now), zone).time(), timing.quiet_hours
    assert shaped >= due_ms
    assert not (start <= goes_at < end if start < end else goes_at >= start or goes_at < end)


def test_rows_without_times_wait_only_while_it_is_quiet(read):
    timing = Timing.parse(None, "21-8")
    for hour, due_ms in (12, None), (23, ms(2031, 3, 15, 8, zone=BERLIN)):
        with time_machine.travel(datetime(2031, 3, 14, hour, tzinfo=BERLIN).timestamp()):
            assert read("key,n\na,1\n", timing=timing)[0]["due_ms"] == due_ms


def test_an_ordered_groups_messages_are_spread_together(read):
    Queue("mail", groups=Groups(ordered=True))
    flags = {"group": "shop", "all_at": "2031-03-14", "timing": Timing.parse("4h", None)}
    first, second, other = read(PEOPLE, key_template=KeyTemplate(TEMPLATE), **flags)
    assert first["due_ms"] == second["due_ms"] != other["due_ms"]


def test_the_helpers_give_what_the_flags_give(spark, read):
    how = {"spread": "4h", "quiet_hours": "11:00-15:00"}
    flags = {"key_template": KeyTemplate(TEMPLATE), "tz_column": "zone"}
    rows = read(PEOPLE, all_at="2031-03-14 09:00", timing=Timing.parse(*how.values()), **flags)
    names, *people = [line.split(",") for line in PEOPLE.splitlines()]
    frame = spark.createDataFrame(people, names).withColumn("key", key_from(TEMPLATE))
    nine = datetime(2031, 3, 14, 9)
    spellings = nine, F.lit("14.03.2031 09:00"), F.lit(str(nine)).cast("timestamp_ntz")
    columns = [due_time(at, tz=F.col("zone"), **how) for at in spellings]
    moment = due_time(F.timestamp_millis(F.lit(5 * HOUR + 1)), tz="Asia/Tokyo")
    found = frame.select("key", *map(F.unix_millis, [*columns, moment])).collect()
    assert list(map(tuple, found)) == [(r["key"], *[r["due_ms"]] * 3, 5 * HOUR + 1) for r in rows]

    with pytest.raises(PySparkException, match=r"key 'spring/a/2'.* never comes"):
        frame.select(due_time(datetime(2031, 3, 9, 2, 30), tz=F.col("zone"))).collect()
    with pytest.raises(InvalidArgument, match=r"pass col\('zone'\)"):
        due_time(nine, tz="zone")
