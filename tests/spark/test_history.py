import math
from collections import Counter, defaultdict
from contextlib import nullcontext
from datetime import UTC
from pathlib import Path

import pytest
from django.core.management import CommandError, call_command
from django.db import connection

from django_delayqueue import Queue
from django_delayqueue.core import clock
from django_delayqueue.lifecycle import prune
from django_delayqueue.models import ArchivedMessage, HourlyBreakdown, HourlyStatistic
from django_delayqueue.spark import register
from django_delayqueue.spark.history import History, alone
from django_delayqueue.testing import drain
from tests.spark.support import HOUR, after, archive, in_files, prune_after

pytestmark = pytest.mark.spark


def expected_statistics(messages):
    """The same figures, the plain way."""
    groups = defaultdict(list)
    for message in messages:
        hour = message.finishedAt.astimezone(UTC).replace(minute=0, second=0, microsecond=0)
        groups[message.queue_name, hour].append(message)
    expected = {}
    for key, group in groups.items():
        ran = [m for m in group if m.startedAt]
        firsts = [m for m in ran if m.attemptCount == 1]
        spans = {
            "lateness": [m.startedAt - max(m.scheduledAtInitially, m.createdAt) for m in firsts],
            "runTime": [m.finishedAt - m.startedAt for m in ran],
        }
        errors = Counter(m.errorSummary for m in group if m.errorSummary)
        commonest = sorted(errors.items(), key=lambda item: (-item[1], item[0]))[:5]
        expected[key] = {
            **{o: sum(m.outcome == o for m in group) for o in ArchivedMessage.Outcome.values},
            "retries": sum(m.attemptCount - 1 for m in ran),
            "errors": [{"error": error, "count": count} for error, count in commonest],
        }
        for name, values in spans.items():
            ms = sorted(max(value // clock.MILLISECOND, 0) for value in values)
            for percent in (50, 95, 99):
                rank = math.ceil(len(ms) * percent / 100)
                expected[key][f"{name}P{percent}"] = ms[rank - 1] if ms else None
    return expected


def expected_breakdown(messages):
    parts = defaultdict(lambda: defaultdict(list))
    for m in messages:
        hour = m.finishedAt.astimezone(UTC).replace(minute=0, second=0, microsecond=0)
        names = {"campaign": m.campaign, "group": m.group, "parent_queue": m.parentKind and "flows"}
        for dimension in filter(names.get, names):
            parts[m.queue_name, hour, dimension][names[dimension]].append(m)
    expected = {}
    for key, by_name in parts.items():
        figures = {name: figures_of(part) for name, part in sorted(by_name.items())}
        kept = set() if key[2] == "group" else set(figures)
        for column in ("failed", "latenessMax"):
            ranked = sorted(figures, key=lambda name: -(figures[name][column] or 0))
            kept |= {name for name in ranked[:5] if figures[name][column]}
        expected |= {(*key, name): figures[name] for name in kept}
    return expected


def figures_of(part):
    firsts = [m for m in part if m.attemptCount == 1]
    late = [m.startedAt - max(m.scheduledAtInitially, m.createdAt) for m in firsts]
    return {
        **{o: sum(m.outcome == o for m in part) for o in ArchivedMessage.Outcome.values},
        "retries": sum(max(m.attemptCount - 1, 0) for m in part),
        "latenessMax": max(max(late) // clock.MILLISECOND, 0) if late else None,
    }


def assert_statistics_of(messages):
    assert {
        (row.queue, row.hour, row.dimension, row.name): {n: getattr(row, n) for n in figures_of([])}
        for row in HourlyBreakdown.objects.all()
    } == expected_breakdown(messages)
    expected = expected_statistics(messages)
    names = next(iter(expected.values()))
    assert {
        (row.queue, row.hour): {name: getattr(row, name) for name in names}
        for row in HourlyStatistic.objects.all()
    } == expected


def test_history_goes_to_parquet_and_into_statistics(spark, pipeline, tmp_path):
    Queue("mail", keep=3600), Queue("007", keep=None), Queue("forgetful"), Queue("amnesiac")
    archive(1200)
    messages = list(ArchivedMessage.objects.order_by("id"))
    HourlyStatistic.objects.create(
        queue="mail", hour=min(expected_statistics(messages))[1], computedAt=0
    )
    folder = tmp_path / "history [1]"

    output = pipeline("run", folder)

    found = [
        (r["id"], r["queue"], r["key"], r["payload"], r["finished_at"], r["day"])
        for r in in_files(folder)
    ]
    assert sorted(found) == [
        (m.id, m.queue_name, m.pKey, m.payload, m.finishedAt, str(m.finishedAt.date()))
        for m in messages
    ]
    stays = [
        m.id for m in messages if m.queue_name == "007" or m.outcome in ("failed", "cancelled")
    ]
    left = ArchivedMessage.objects.filter(exportedAt__isnull=False).order_by("id")
    assert list(left.values_list("id", flat=True)) == stays
    assert f"Exported 1,200 messages to {folder}, and pruned {1200 - len(stays)}." in output
    assert prune.EXPORTED in prune.marks("default")
    [line] = [line for line in output.splitlines() if "no successes" in line]
    assert line.endswith(": 'amnesiac', 'forgetful'.")
    spring = figures_of([m for m in messages if (m.campaign, m.queue_name) == ("spring", "mail")])
    printed = ["spring", "mail", *[f"{figure:,}" for figure in spring.values()]]
    assert printed in map(str.split, output.splitlines())
    assert_statistics_of(messages)
    with alone(), pytest.raises(CommandError, match="Another export or stats is running"):
        pipeline("export", folder)


@pytest.mark.only_on("sqlite")
@pytest.mark.parametrize("step", ["export", "stats"])
@pytest.mark.once
def test_a_step_that_has_lost_its_lock_writes_nothing(spark, pipeline, tmp_path, monkeypatch, step):
    def lose_the_lock(*arguments, unexported=History.unexported):
        Path(f"{connection.settings_dict['NAME']}-pipeline").unlink()
        return unexported(*arguments)

    archive(5)
    monkeypatch.setattr(History, "unexported", lose_the_lock)
    with pytest.raises(CommandError, match=r"The lock .* was lost"):
        pipeline(step, tmp_path / "history")
    assert not (tmp_path / "history").exists()
    assert not HourlyStatistic.objects.exists()


@pytest.mark.once
def test_late_rows_are_counted_once_and_only_their_hours_again(
    spark, pipeline, tmp_path, monkeypatch
):
    archive(300)
    late = ArchivedMessage.objects.order_by("id").first()
    ArchivedMessage.objects.filter(pk=late.pk).delete()
    pipeline("run", tmp_path / "history")
    before = {row.pk: row.computedAt for row in HourlyStatistic.objects.all()}

    late.save()  # An id below every exported one, as a slow transaction leaves.
    archive(1, seed=1, hours=(30, 31), outcome="cancelled", startedAt=None, attemptCount=0)
    # As if an export had been killed between writing and marking.
    ArchivedMessage.objects.filter(pKey__endswith="7").update(exportedAt=None)
    assert "Computed 2 hours" in pipeline("stats", tmp_path / "history")
    assert_statistics_of(ArchivedMessage.objects.all())
    [again] = [
        r for r in HourlyStatistic.objects.filter(pk__in=before) if r.computedAt != before[r.pk]
    ]
    assert clock.to_ms(again.hour) == clock.to_ms(late.finishedAt) // HOUR * HOUR

    with monkeypatch.context() as patch:
        patch.setattr(History, "append", lambda *_: None)  # a disk that swallows files
        with pytest.raises(CommandError, match="Only 30 of 32 messages can be read back"):
            pipeline("export", tmp_path / "history")
    assert ArchivedMessage.objects.filter(exportedAt=None).count() == 32

    assert "Computed 0 hours" in pipeline("run", tmp_path / "history")
    ids = ArchivedMessage.objects.filter(exportedAt__isnull=False).values_list("id", flat=True)
    assert sorted(row["id"] for row in in_files(tmp_path / "history")) == sorted(ids)
    assert len(ids) == 301
    with pytest.raises(CommandError, match="holds none"):
        pipeline("stats", tmp_path / "elsewhere")
    archive(1, seed=9)
    with pytest.raises(CommandError, match="holds none"):
        pipeline("run", tmp_path / "misspelt")
    assert not (tmp_path / "misspelt").exists()


@pytest.mark.once
def test_children_are_joined_to_their_parent_live_and_in_the_files(spark, pipeline, tmp_path):
    parts, flows = Queue("parts", keep=None), Queue("flows", keep=None)
    parts.handler(lambda message: None)
    flows.handler(lambda message: message.gather("all", map(parts.child, range(message.payload))))
    flows.offer(2, key="a")
    drain(flows, parts)
    flows.offer(3, key="a")  # the key alone does not say which run a child belongs to
    drain(flows)
    flows.messages.update(campaign="spring")
    register(spark)

    def live(**options):
        return list(map(tuple, spark.read.format("delayqueue").load(**options).collect()))

    [(workflow,)] = live(campaign="spring", columns="workflow")
    children = live(queue="parts", columns="parent_queue,parent_key,parent_workflow")
    assert children == [("flows", "a", workflow)] * 3

    drain(flows, parts)
    pipeline("export", tmp_path)
    rows = in_files(tmp_path)
    sizes = {row["workflow"]: int(row["payload"]) for row in rows if row["queue"] == "flows"}
    assert Counter(row["parent_workflow"] for row in rows if row["queue"] == "parts") == sizes
    assert sorted(sizes.values()) == [2, 3]


@pytest.mark.parametrize(("setting", "kept"), [(None, [2, 0]), (True, [2, 2]), (False, [0, 0])])
def test_once_history_is_exported_pruning_waits_for_the_next_export(db, settings, setting, kept):
    settings.DELAYQUEUE = {"PRUNE_ONLY_EXPORTED": setting}
    jobs = Queue("jobs", keep=2)
    for key in "abc":
        jobs.offer(1, key=key)
        assert jobs.poll().ack()
    prune.mark("default", prune.EXPORTED)
    jobs.history.filter(pKey="a").update(exportedAt=clock.now_ms())

    with after(days=4):
        call_command("delayqueue", "health", "jobs")
    prune_after(days=6)
    assert jobs.history.count() == kept[0]
    alarm = pytest.raises(CommandError, match="jobs: its history has not been exported")
    with after(days=6), alarm if setting is None else nullcontext():
        call_command("delayqueue", "health", "jobs")
    prune_after(days=8)
    assert jobs.history.count() == kept[1]
